"""How the cost grows with a step's sizes, and what the worst rows cost."""

import argparse
from dataclasses import replace

import torch
from torch import Tensor

from samedraw.bench.report import Cell, Table
from samedraw.bench.timing import Rotation
from samedraw.bench.workloads import ROWS, VOCAB_SIZE, WORKLOADS, Workload, make_logits
from samedraw.params import SamplingParams


def _with_history(distinct: int, length: int) -> Workload:
    def make(_: int, vocab_size: int, generator: torch.Generator) -> Tensor:
        tokens = torch.randperm(vocab_size, generator=generator)[:distinct]
        return tokens[torch.arange(length) % max(distinct, 1)]

    penalised = WORKLOADS["chat"].plus(
        repetition_penalty=1.1, frequency_penalty=1e-3, presence_penalty=0.1
    )
    return replace(penalised, prompt_length=0, output_length=length, make_history=make)


def scaling(args: argparse.Namespace) -> Table:
    """Rows, history and vocabulary, each varied alone."""
    chat, logits = WORKLOADS["chat"], make_logits()
    rows: list[list[Cell]] = []
    for count in 1, 8, 64, 512, 2560:
        cost = Rotation(logits, count).cost(chat.stepper(count), max(3, args.rounds * 8 // count))
        rows.append([f"chat, {count:,} row{'s' * (count > 1)}", *cost])
    histories = {
        f"penalised chat, {length:,} tokens of {distinct:,} kinds": _with_history(
            distinct, length
        ).stepper()
        for distinct, length in [(0, 0), (512, 512), (512, 8192), (512, 131_072), (10_000, 10_000)]
    }
    rows += [[name, *cost] for name, cost in Rotation(logits).costs(histories, args.rounds).items()]
    for size in 1 << 15, 1 << 17, 1 << 20:
        batches = Rotation(make_logits(16, size))
        steps = {name: WORKLOADS[name].stepper(16, size) for name in ("chat", "rollout", "flat")}
        rows += [
            [f"{name}, vocabulary {size:,}", *cost]
            for name, cost in batches.costs(steps, args.rounds).items()
        ]
    return Table("Scaling", ["case", "µs a row", "reads"], rows)


def _sparse_grammar() -> Tensor:
    allowed = (
        torch.rand(ROWS, VOCAB_SIZE // 32, 32, generator=torch.Generator().manual_seed(0)) < 0.01
    )
    return (allowed << torch.arange(32)).sum(-1).int()


def cliffs(args: argparse.Namespace) -> Table:
    """Awkward rows, under every workload."""
    logits = make_logits()
    outlier = logits.clone()
    outlier[:, 1000] = 1e30
    cases: dict[str, tuple[Tensor, Tensor | None]] = {
        "ordinary": (logits, None),
        "all ties": (torch.ones_like(logits), None),
        "ascending": (logits.sort().values, None),
        "descending": (logits.sort(descending=True).values, None),
        "one huge outlier": (outlier, None),
        "99% masked": (logits, _sparse_grammar()),
    }
    workloads = {**WORKLOADS, "top_k of half": Workload(SamplingParams(top_k=VOCAB_SIZE // 2))}
    rows: list[list[Cell]] = []
    for case, (values, mask) in cases.items():
        steps = {
            name: workload.stepper(grammar_bitmask=mask) for name, workload in workloads.items()
        }
        costs = Rotation(values).costs(steps, max(3, args.rounds // 3))
        rows.append([case, *(cost.reads for cost in costs.values())])
    return Table("Reads a row, for awkward rows", ["row", *workloads], rows)
