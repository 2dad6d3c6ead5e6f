"""What each further control costs."""

import argparse
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from samedraw.bench.report import Cell, Table
from samedraw.bench.timing import Rotation, Step
from samedraw.bench.workloads import (
    ROWS,
    VOCAB_SIZE,
    WORKLOADS,
    MakeHistory,
    Workload,
    make_logits,
    random_tokens,
)
from samedraw.runner import Runner

_HISTORY = 32_768
_DRY: dict[str, Any] = {"dry_multiplier": 0.8}
_NGRAM: dict[str, Any] = {"no_repeat_ngram_size": 3}

_CONTROLS: dict[str, dict[str, Any]] = {
    "penalty_last_n 64": {"penalty_last_n": 64, "repetition_penalty": 1.1},
    "no_repeat_ngram_size 3": _NGRAM,
    "dry_multiplier 0.8": _DRY,
    "top_n_sigma 1": {"top_n_sigma": 1.0},
    "typical_p 0.9": {"typical_p": 0.9},
    "epsilon_cutoff 3e-4": {"epsilon_cutoff": 3e-4},
    "eta_cutoff 3e-4": {"eta_cutoff": 3e-4},
    "keep_ties": {"top_k": 50, "keep_ties": True},
    "top_h 0.6": {"top_h": 0.6},
    "p_less": {"p_less": True},
    "xtc_probability 1": {"xtc_probability": 1.0},
    "dynatemp_range 0.5": {"dynatemp_range": 0.5},
    "top_p_decay 0.99": {"top_p_decay": 0.99, "top_p_min": 0.5},
    "filter_order llama.cpp": {"filter_order": "llama.cpp"},
}


def controls(args: argparse.Namespace) -> Table:
    """Each control, added to the chat workload and alone."""
    batches = Rotation(make_logits())
    chat, plain = (replace(WORKLOADS[name], prompt_length=2048) for name in ("chat", "plain"))
    rows: list[list[Cell]] = []
    for name, fields in _CONTROLS.items():
        workloads = [chat, chat.plus(**fields), plain.plus(**fields)]
        costs = batches.costs({i: one.stepper() for i, one in enumerate(workloads)}, args.rounds)
        rows.append([name, costs[1].reads - costs[0].reads, costs[2].reads])
    columns = ["control", "added to chat", "alone"]
    return Table("Reads a row, with 2,048 tokens of history", columns, rows)


def watermarks(args: argparse.Namespace) -> Table:
    """A marked row's cost over an unmarked one's."""
    batches = Rotation(make_logits())
    rows: list[list[Cell]] = []
    for name, length in ("plain", 512), ("plain", _HISTORY), ("chat", 512), ("nucleus", 512):
        bare = replace(WORKLOADS[name], output_length=length)
        workloads = [bare, bare.marked("sglang"), bare.marked("vllm")]
        costs = batches.costs({i: _peeking(one) for i, one in enumerate(workloads)}, args.rounds)
        rows.append([name, f"{length:,}", *(costs[i].micros / costs[0].micros for i in (1, 2))])
    columns = ["workload", "output tokens", "sglang", "vllm"]
    return Table("A marked row's time, over an unmarked one's", columns, rows)


def _peeking(workload: Workload) -> Step:
    """Commit no token: equal rows would soon repeat a context, which is not marked."""
    return workload.stepper(commit=False)


def _cycle(period: int) -> MakeHistory:
    def make(length: int, vocab_size: int, generator: torch.Generator) -> Tensor:
        return random_tokens(period, vocab_size, generator)[torch.arange(length) % period]

    return make


def _continuing(texts: list[Tensor], fields: dict[str, Any]) -> Step:
    """Force each text's own next tokens, since a drawn one would end its repetition."""
    runner = Runner(VOCAB_SIZE, ROWS, seed=0)
    ids = [str(row) for row in range(ROWS)]
    for req_id, text in zip(ids, texts, strict=True):
        params = WORKLOADS["chat"].params.replace(trace_decode_token_ids=text[_HISTORY:], **fields)
        runner.add_request(req_id, text[:_HISTORY], params)
    return lambda logits: runner.step(ids, logits)


def repeats(args: argparse.Namespace) -> Table:
    """DRY and n-gram bans over long histories."""
    texts: dict[str, MakeHistory] = {
        "random": random_tokens,
        "one token": _cycle(1),
        "a cycle of 7": _cycle(7),
        "a cycle of 1,000": _cycle(1000),
        "two tokens at random": lambda length, _, generator: random_tokens(length, 2, generator),
    }
    batches = Rotation(make_logits())
    rows: list[list[Cell]] = []
    for name, make in texts.items():
        generator = torch.Generator().manual_seed(0)
        text = [make(_HISTORY + args.rounds + 1, VOCAB_SIZE, generator) for _ in range(ROWS)]
        steps = {i: _continuing(text, fields) for i, fields in enumerate([{}, _DRY, _NGRAM])}
        costs = batches.costs(steps, args.rounds)
        rows.append([name, *(costs[i].micros - costs[0].micros for i in (1, 2))])
    title = "µs a row added to chat, with 32,768 tokens of history"
    return Table(title, ["history", "DRY", "n-gram ban"], rows)
