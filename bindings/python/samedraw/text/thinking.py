"""Thinking budgets for markers that are given as text."""

import bisect
import functools
import itertools
import math
from typing import Any

from torch import Tensor

from samedraw._codec import Codec
from samedraw.errors import ParameterError
from samedraw.params import SamplingParams


def needs_markers(params: SamplingParams) -> str | None:
    """The name of a control in `params` that acts on a model's thinking, if there is one."""
    if params.thinking_params:
        return "thinking_params"
    if (params.repetition_detection or {}).get("end_thinking"):
        return "end_thinking"
    return None if params.thinking_token_budget is None else "thinking_token_budget"


class ThinkingMarkers:
    """The texts that open and close a model's thinking.

    A runner matches markers by their ids, which is right only if each is a token of its own.
    Ordinary text has other ids after a space or before a line end, so for such markers the budget
    is a logits processor that reads the text. `closing` is forced ahead of the end marker.
    """

    def __init__(self, tokenizer: Any, start: str, end: str, closing: str = "") -> None:
        codec = self._codec = Codec.of(tokenizer)
        start_ids, end_ids = codec.encode_inside(start), codec.encode_inside(end)
        self._closing_ids = codec.encode_inside(closing.removesuffix(end)) + end_ids
        self._start, self._end = codec.spell(start_ids), codec.spell(end_ids)
        self._closing = codec.spell(self._closing_ids)
        if not (self._start and self._end):
            raise ValueError(f"the thinking markers {start!r} and {end!r} must both have tokens")
        if self._start in self._closing or self._end in self._closing[:-1]:
            raise ValueError(
                f"the closing text {self._closing.decode(errors='replace')!r} cannot contain the "
                f"start marker {start!r}, or the end marker {end!r} before its end"
            )
        self.runner_options: dict[str, list[int]] = {}
        """The arguments that `Runner` needs."""
        if codec.tokenizer.get_added_vocab().keys() >= {start, end}:
            self.runner_options = {
                "think_start_ids": start_ids,
                "think_end_ids": end_ids,
                "think_closing_ids": self._closing_ids,
            }

    def applied_to(self, params: SamplingParams) -> SamplingParams:
        """Return the parameters to add to a runner that was made with `runner_options`."""
        if self.runner_options or (control := needs_markers(params)) is None:
            return params
        if params.thinking_token_budget is None or control != "thinking_token_budget":
            raise ParameterError(f"{control} needs thinking markers that are each an added token")
        processor = functools.partial(self._close, params.thinking_token_budget)
        return params.replace(
            thinking_token_budget=None,
            logits_processors=[processor, *(params.logits_processors or ())],
        )

    def _close(
        self, budget: int, prompt_ids: list[int], output_ids: list[int], row: Tensor
    ) -> Tensor:
        """A logits processor that forces the closing text once the thinking has used its budget."""
        pieces = [self._codec.token_bytes(token_id) for token_id in (*prompt_ids, *output_ids)]
        before, opened, thought = b"".join(pieces).rpartition(self._start)
        if not opened or self._end in thought:
            return row
        ends = list(itertools.accumulate(map(len, pieces)))
        num_thought = len(pieces) - 1 - bisect.bisect_left(ends, len(before + opened))
        if num_thought < budget:
            return row
        forced = self._next_closing_id(thought)
        masked = row.new_full(row.shape, -math.inf)
        masked[forced] = row[forced]
        return masked

    def _next_closing_id(self, thought: bytes) -> int:
        """The next token to force. `thought` may already end with a part of the closing text."""
        codec, ids = self._codec, self._closing_ids
        planned = {len(codec.spell(ids[:i])): token_id for i, token_id in enumerate(ids)}
        for num_written in range(len(self._closing) - 1, 0, -1):
            if not thought.endswith(self._closing[:num_written]):
                continue
            if num_written in planned:
                return planned[num_written]
            # The model began it with other tokens, so take the longest one that fits.
            rest = self._closing[num_written:]
            fits = [i for i, data in enumerate(codec.vocabulary) if data and rest.startswith(data)]
            if fits:
                return max(fits, key=lambda i: (len(codec.vocabulary[i]), i))
        return ids[0]
