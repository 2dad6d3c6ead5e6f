"""The requests and logits that the benchmarks use."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from samedraw.params import SamplingParams
from samedraw.runner import Runner
from samedraw.watermark import Watermark

VOCAB_SIZE = 128_256
ROWS = 64
SLOPES = (1.1, 2.5)

MakeHistory = Callable[[int, int, torch.Generator], Tensor]


def random_tokens(length: int, vocab_size: int, generator: torch.Generator) -> Tensor:
    """Return tokens that are nearly all distinct, which is the costliest case for penalties."""
    return torch.randint(vocab_size, (length,), generator=generator)


@dataclass(frozen=True)
class Workload:
    """What every request of a batch looks like."""

    params: SamplingParams
    prompt_length: int = 1
    output_length: int = 0
    make_history: MakeHistory = random_tokens
    watermark: Watermark | None = None

    def plus(self, **fields: Any) -> "Workload":
        """Return this workload with more parameters."""
        return replace(self, params=self.params.replace(**fields))

    def marked(self, scheme: Literal["vllm", "sglang"]) -> "Workload":
        """Return this workload under a watermark, with an output that gives it a context."""
        watermark = Watermark(key=7, scheme=scheme)
        return replace(self, output_length=self.output_length or 512, watermark=watermark)

    def is_penalised(self) -> bool:
        """Whether the requests have any of the three penalties."""
        params = self.params
        return bool(
            params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty
        )

    def histories(self, rows: int, vocab_size: int) -> list[tuple[list[int], list[int]]]:
        """Return a prompt and an output for each row."""
        generator = torch.Generator().manual_seed(0)
        length = self.prompt_length + self.output_length
        tokens = [self.make_history(length, vocab_size, generator).tolist() for _ in range(rows)]
        return [(one[: self.prompt_length], one[self.prompt_length :]) for one in tokens]

    def add_to(self, runner: Runner, rows: int, prefix: str = "") -> list[str]:
        """Add `rows` requests, and return their ids."""
        ids = [f"{prefix}{row}" for row in range(rows)]
        for req_id, (prompt, output) in zip(
            ids, self.histories(rows, runner.vocab_size), strict=True
        ):
            runner.add_request(req_id, prompt, self.params, output)
        return ids

    def stepper(
        self, rows: int = ROWS, vocab_size: int = VOCAB_SIZE, device: str = "cpu", **options: Any
    ) -> Callable[[Tensor], object]:
        """Return a function that steps a batch of these requests."""
        runner = Runner(vocab_size, rows, device, seed=0, watermark=self.watermark)
        ids = self.add_to(runner, rows)
        return lambda logits: runner.step(ids, logits, **options)


_CHAT = SamplingParams(temperature=0.7, top_k=50, top_p=0.9)
_FULL = _CHAT.replace(
    logprobs=5, repetition_penalty=1.1, frequency_penalty=0.1, presence_penalty=0.1
)
_REPLAY = SamplingParams(top_p=0.97, logprobs_mode="processed_logprobs", return_sampling_mask=True)
_LONG_CHAT = Workload(
    SamplingParams(temperature=0.7, top_k=20, top_p=0.8), prompt_length=32_768, output_length=512
)

WORKLOADS = {
    "greedy": Workload(SamplingParams(temperature=0)),
    "min-p": Workload(SamplingParams(min_p=0.05)),
    "chat": Workload(_CHAT),
    "plain": Workload(SamplingParams()),
    "nucleus": Workload(SamplingParams(temperature=0.6, top_p=0.95)),
    "rollout": Workload(SamplingParams(logprobs=0)),
    "full": Workload(_FULL, prompt_length=2048, output_length=512),
    "flat": Workload(SamplingParams(temperature=20, top_p=0.5)),
    "wide": Workload(SamplingParams(top_p=0.95)),
    "replay": Workload(_REPLAY),
    "presence": _LONG_CHAT.plus(presence_penalty=1.5),
    "repetition": _LONG_CHAT.plus(repetition_penalty=1.05),
}


def make_logits(
    rows: int = ROWS,
    vocab_size: int = VOCAB_SIZE,
    dtype: torch.dtype = torch.bfloat16,
    seed: int = 0,
    slopes: Sequence[float] | None = None,
) -> Tensor:
    """Return shuffled rows of 20 - s ln(rank) + N(0, 0.3). By default s is uniform in `SLOPES`."""
    generator = torch.Generator().manual_seed(seed)
    log_ranks = torch.arange(1, vocab_size + 1).log()
    logits = torch.empty(rows, vocab_size, dtype=dtype)
    for i, row in enumerate(logits):
        drawn = SLOPES[0] + (SLOPES[1] - SLOPES[0]) * torch.rand((), generator=generator)
        slope = drawn if slopes is None else slopes[i]
        values = 20 - slope * log_ranks + 0.3 * torch.randn(vocab_size, generator=generator)
        row.copy_(values[torch.randperm(vocab_size, generator=generator)])
    return logits
