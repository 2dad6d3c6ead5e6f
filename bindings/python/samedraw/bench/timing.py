"""Times functions side by side, on logits that are not in cache."""

import contextlib
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

K = TypeVar("K")
Step = Callable[[Tensor], object]

# Several times a large last-level cache.
_ROTATED_BYTES = 256 << 20


class Cost(NamedTuple):
    """The median cost of a row."""

    micros: float
    reads: float


def read(logits: Tensor) -> object:
    """Read the logits once, about as fast as memory allows."""
    return logits.view(torch.int32).numpy().max()


@contextlib.contextmanager
def threads(count: int) -> Iterator[None]:
    """Use this many of torch's threads."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def micros(action: Callable[..., object], *arguments: object) -> float:
    """Time one call."""
    start = time.perf_counter_ns()
    action(*arguments)
    return (time.perf_counter_ns() - start) / 1000


class Rotation:
    """Batches of `rows` rows, from enough copies of `logits` to outgrow the caches."""

    def __init__(self, logits: Tensor, rows: int | None = None) -> None:
        self.rows = rows or len(logits)
        total = max(_ROTATED_BYTES // logits[0].nbytes, self.rows)
        pool = logits.repeat(-(-total // len(logits)), 1)
        self._batches = itertools.cycle(
            torch.split(pool[: len(pool) // self.rows * self.rows], self.rows)
        )

    def __next__(self) -> Tensor:
        return next(self._batches)

    def costs(self, steps: Mapping[K, Step], rounds: int) -> dict[K, Cost]:
        """Time each step right after a read, in turns, so that the machine's noise cancels."""
        samples: dict[K, list[Cost]] = {name: [] for name in steps}
        for step in steps.values():
            step(next(self))
        for _ in range(rounds):
            for name, step in steps.items():
                one_read = micros(read, next(self))
                took = micros(step, next(self))
                samples[name].append(Cost(took / self.rows, took / one_read))
        return {
            name: Cost(*map(statistics.median, zip(*costs, strict=True)))
            for name, costs in samples.items()
        }

    def cost(self, step: Step, rounds: int) -> Cost:
        """Time one step."""
        return self.costs({None: step}, rounds)[None]
