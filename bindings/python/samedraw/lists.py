"""A step's results as plain data."""

from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length", "repetition", "error"]


class CutKeptSet(list[int]):
    """The start of a kept set that was longer than `max_kept_tokens`. `score` refuses one."""

    __slots__ = ()


@dataclass(slots=True)
class TokenLogprobs:
    """What a request asked to know about one token. Values are logits in the two logits modes."""

    token_id: int
    """The sampled token, or the prompt's."""
    logprob: float
    """Its value in the reported distribution, which `logprobs_mode` names."""
    rank: int
    """How many tokens are at least as high as this one."""
    top: list[tuple[int, float]] = field(default_factory=list)
    """The top n, best first, without those at -inf."""
    named: list[tuple[int, float]] = field(default_factory=list)
    """The values of `logprob_token_ids`, in their order."""
    entropy: float | None = None
    """The reported distribution's entropy in nats, with `return_entropy`."""
    kept_token_ids: list[int] | None = None
    """The tokens that this one was drawn from: best first, but a set of over 4,096 may go by id."""
    kept_overflow: bool = False
    """Whether `kept_token_ids` was cut at `max_kept_tokens`."""


@dataclass(slots=True)
class Lists:
    """Each list has an element per request. Idle rows are left out."""

    req_ids: list[str]
    """The requests, in the step's order."""
    sampled_token_ids: list[list[int]]
    """Each one's new tokens: several if drafts were accepted, and none if it had ended."""
    logprobs: list[list[TokenLogprobs] | None]
    """An entry for each new token, or None for a request that asks for none."""
    finish_reasons: list[FinishReason | None]
    """None for a request that goes on."""
    num_nans: list[int]
    """The NaNs in the rows that were sampled."""
    errors: dict[str, str] = field(default_factory=dict)
    """A message for each request whose reason is "error"."""
    prompt_logprobs: dict[str, list[TokenLogprobs | None]] = field(default_factory=dict)
    """An element per prompt token, in the step that gives the request's first token."""
