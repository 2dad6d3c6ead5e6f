"""What Python adds to a step."""

import argparse
import statistics
import timeit
from collections.abc import Callable

import torch

from samedraw.bench.report import Cell, Table
from samedraw.bench.workloads import WORKLOADS, make_logits
from samedraw.runner import Runner


def _repeated(action: Callable[[], object], calls: int, rounds: int) -> float:
    """Microseconds a call, with the garbage collector on, as it is in an engine."""
    times = timeit.repeat(action, "import gc; gc.enable()", repeat=rounds, number=calls)
    return statistics.median(times) / calls * 1e6


def overhead(args: argparse.Namespace) -> Table:
    """A step with next to no kernel, and `tolists`."""
    tiny = Runner(4, 1)
    one, row = WORKLOADS["greedy"].add_to(tiny, 1), torch.zeros(1, 4)
    wide = Runner(50_000, 256)
    out = wide.step(WORKLOADS["chat"].plus(logprobs=5).add_to(wide, 256), make_logits(256, 50_000))
    rows: list[list[Cell]] = [
        [
            "a step of one row of 4 logits",
            _repeated(lambda: tiny.step(one, row), 1000, args.rounds),
        ],
        ["tolists of 256 rows with 5 logprobs", _repeated(out.tolists, 50, args.rounds)],
    ]
    return Table("Calls from Python", ["call", "µs"], rows)
