"""What each stage of sampling does to one row of logits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from samedraw._tensors import plain
from samedraw.params import SamplingParams
from samedraw.runner import Runner


@dataclass(frozen=True, eq=False)
class Stage:
    """The row as one stage leaves it."""

    name: str
    """The parameter or step, such as "top_p". The first is "raw"."""
    num_kept: int
    """How many tokens are left."""
    mass: float
    """The share of the model's own probability that the kept tokens have."""
    top: list[tuple[int, float]]
    """The likeliest kept tokens, with their probabilities now."""
    logits: torch.Tensor = field(repr=False)
    """The row as `Runner.trace` gives it."""
    probabilities: torch.Tensor = field(repr=False)
    """The softmax of `logits`."""


@dataclass(frozen=True, eq=False)
class Explanation:
    """The stages that ran, in order, and the token that was drawn, or why none could be."""

    stages: list[Stage]
    """The row after each stage."""
    token_id: int | None
    """The token that was drawn, or None."""
    error: str | None = None
    """Why no token could be drawn."""

    def removed_by(self, token_id: int) -> str | None:
        """The name of the stage that removed a token, or None if it can be drawn."""
        vocab_size = len(self.stages[0].logits)
        if not 0 <= token_id < vocab_size:
            raise ValueError(f"token id {token_id} is outside [0, {vocab_size})")
        remover = None
        for stage in reversed(self.stages):  # A logits processor can bring a token back.
            if stage.logits[token_id] > -math.inf:
                break
            remover = stage.name
        return remover

    def __str__(self) -> str:
        width = max(len(stage.name) for stage in self.stages)
        lines = [f"{'stage':<{width}}  {'kept':>9}  {'mass':>7}  top tokens"]
        for stage in self.stages:
            top = ", ".join(f"{token_id}: {probability:.1%}" for token_id, probability in stage.top)
            lines.append(f"{stage.name:<{width}}  {stage.num_kept:>9,}  {stage.mass:>7.2%}  {top}")
        return "\n".join([*lines, self.error or f"drawn: {self.token_id}"])


def explain(
    logits: torch.Tensor,
    params: SamplingParams,
    prompt_token_ids: Sequence[int] = (),
    output_token_ids: Sequence[int] = (),
    *,
    grammar_bitmask: torch.Tensor | None = None,
    vocab_size: int | None = None,
    top_n: int = 5,
    **runner_options: Any,
) -> Explanation:
    """Trace one row, `[vocab]` or `[1, vocab]`, through the sampler's own pipeline.

    `runner_options`, such as `eos_token_ids`, go to `Runner`.
    """
    logits = plain(logits, "logits")
    if logits.ndim == 0 or logits.shape[:-1] not in ((), (1,)):
        raise ValueError(f"logits must be one row, [vocab] or [1, vocab], got {list(logits.shape)}")
    if top_n < 0:
        raise ValueError(f"top_n must be 0 or more, got {top_n}")
    # Every device gives the same result, and the stages are read on the host.
    row = logits.detach().cpu().reshape(1, -1)
    bitmask = None
    if grammar_bitmask is not None:
        bitmask = plain(grammar_bitmask, "grammar_bitmask").cpu().reshape(1, -1)
    runner = Runner(row.shape[1] if vocab_size is None else vocab_size, 1, **runner_options)
    runner.add_request("0", prompt_token_ids, params, output_token_ids)
    trace = runner.trace("0", row, bitmask)
    if not trace:
        raise ValueError("output_token_ids has already finished the request, so no token follows")
    lists = runner.step(["0"], row, bitmask).tolists()

    raw = _probabilities(trace[0][1])
    stages = [_stage(name, values, raw, top_n) for name, values in trace]
    return Explanation(stages, next(iter(lists.sampled_token_ids[0]), None), lists.errors.get("0"))


def _probabilities(logits: torch.Tensor) -> torch.Tensor:
    largest = torch.finfo(torch.float32).max
    return logits.double().clamp(max=largest).softmax(dim=0).nan_to_num(0.0)


def _stage(name: str, logits: torch.Tensor, raw: torch.Tensor, top_n: int) -> Stage:
    kept = logits > -math.inf
    num_kept = int(kept.sum())
    probabilities = _probabilities(logits)
    top_ids = logits.argsort(descending=True, stable=True)[: min(top_n, num_kept)]
    top = list(zip(top_ids.tolist(), probabilities[top_ids].tolist(), strict=True))
    return Stage(name, num_kept, min(float(raw[kept].sum()), 1.0), top, logits, probabilities)
