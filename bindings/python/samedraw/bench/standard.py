"""The standard workloads: against PyTorch, by dtype, on a real model, and on two threads."""

import argparse
import statistics
from collections.abc import Callable

import torch
from torch import Tensor

from samedraw.bench import timing
from samedraw.bench.baseline import sort_sampler
from samedraw.bench.report import Cell, Table
from samedraw.bench.timing import Cost, Rotation, Step, micros
from samedraw.bench.workloads import ROWS, VOCAB_SIZE, WORKLOADS, make_logits
from samedraw.runner import Runner


def _costs(logits: Tensor, rounds: int) -> dict[str, Cost]:
    rows, vocab_size = logits.shape
    steps = {name: workload.stepper(rows, vocab_size) for name, workload in WORKLOADS.items()}
    return Rotation(logits).costs(steps, rounds)


def workloads(args: argparse.Namespace) -> Table:
    """Time and memory, beside a PyTorch sampler that sorts."""
    logits = make_logits()
    costs = _costs(logits, args.rounds)
    few = Rotation(logits, 8)  # the baseline is too slow for whole batches
    rows: list[list[Cell]] = []
    for name, workload in WORKLOADS.items():
        baseline = few.cost(sort_sampler(workload, few.rows, VOCAB_SIZE), 3)
        runner = Runner(VOCAB_SIZE, ROWS)
        runner.step(workload.add_to(runner, ROWS), logits)
        cost = costs[name]
        rows.append(
            [
                name,
                cost.micros,
                cost.reads,
                baseline.micros / cost.micros * cost.reads,
                f"{baseline.micros / cost.micros:,.0f}x",
                runner.memory_bytes() // ROWS,
                runner.scratch_bytes() // 1024,
            ]
        )
    columns = [
        "workload",
        "µs a row",
        "reads",
        "PyTorch reads",
        "speed-up",
        "bytes a request",
        "scratch KiB a thread",
    ]
    return Table(f"{ROWS} rows of {VOCAB_SIZE:,} bf16 logits, on one thread", columns, rows)


def _real_logits(name: str) -> Tensor:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    text = (
        "The lighthouse keeper had not spoken to anyone in eleven days. On the twelfth a boat "
        "came in through the fog, and the woman at its tiller asked him whether the harbour "
        "still froze in winter. He thought about it for a long while before he answered, "
        "because the truth depended on which year she meant, and on who had sent her to ask it."
    )
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    with torch.no_grad():
        logits: Tensor = AutoModelForCausalLM.from_pretrained(name)(tokens).logits
    # An odd last column would not fit the int32 view that a read takes.
    return logits[0, -ROWS:, : logits.shape[-1] // 2 * 2].bfloat16().contiguous()


def inputs(args: argparse.Namespace) -> Table:
    """The other dtypes, and a real model's logits."""
    columns = {
        "fp16": _costs(make_logits(dtype=torch.float16), args.rounds),
        "fp32": _costs(make_logits(dtype=torch.float32), args.rounds),
    }
    title = "Reads a row, for other logits"
    try:
        real = _real_logits(args.model)
    except (ImportError, OSError) as error:
        title += f" ({args.model} is missing: {str(error).splitlines()[0]})"
    else:
        columns[f"{args.model.split('/')[-1]} ({real.shape[1]:,} bf16)"] = _costs(real, args.rounds)
    rows: list[list[Cell]] = [
        [name, *(costs[name].reads for costs in columns.values())] for name in WORKLOADS
    ]
    return Table(title, ["workload", *columns], rows)


def _speed_up(stepper: Callable[[int], Step], logits: Tensor, rows: int, rounds: int) -> float:
    # Each count of threads has its own runner and copies, so that a pair of steps is the same work.
    sides = {n: (stepper(rows), Rotation(logits, rows)) for n in (1, 2)}

    def timed(count: int) -> float:
        step, batches = sides[count]
        with timing.threads(count):
            step(next(batches))  # wakes the threads
            return micros(step, next(batches))

    return statistics.median(timed(1) / timed(2) for _ in range(rounds))


def _mixed_stepper(rows: int) -> Step:
    runner = Runner(VOCAB_SIZE, rows, seed=0)
    ids = WORKLOADS["greedy"].add_to(runner, rows // 2, "cheap")
    ids += WORKLOADS["flat"].add_to(runner, rows // 2, "costly")
    return lambda batch: runner.step(ids, batch)


def threads(args: argparse.Namespace) -> Table:
    """What a second thread gives, for a batch and for one row."""
    logits = make_logits()
    rows: list[list[Cell]] = [
        [
            name,
            _speed_up(workload.stepper, logits, ROWS, args.rounds),
            _speed_up(workload.stepper, logits, 1, 10 * args.rounds),
        ]
        for name, workload in WORKLOADS.items()
    ]
    mixed = _speed_up(_mixed_stepper, logits, ROWS, args.rounds)
    rows.append(["half greedy, then half flat", mixed, None])
    return Table(
        "Speed on two threads, as a multiple of one", ["workload", f"{ROWS} rows", "1 row"], rows
    )
