"""Read V1's `SamplingMetadata` as columns of `SamplingParams`' fields.

Only attributes and class names are used, so a plugin's own copy of these classes works too.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

_PENALTIES = {
    "repetition_penalty": ("repetition_penalties", 1.0),
    "frequency_penalty": ("frequency_penalties", 0.0),
    "presence_penalty": ("presence_penalties", 0.0),
}
# vLLM accepts any positive double for these, which its fp32 tensors may hold as 0 or inf.
_POSITIVE = ("top_p", "repetition_penalty")
_TINY, _HUGE = torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max
_KNOWN_PROCESSORS = ("LogitBiasLogitsProcessor", "MinPLogitsProcessor", "MinTokensLogitsProcessor")


class Batch:
    """The rows' fields, and as much of their histories as those need.

    The extension reads these lists directly, since making a `SamplingParams` takes as long as
    sampling a row. Nothing is kept between steps, so rows may move and lists may change.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.columns: dict[str, list[Any]] = {}
        """For some fields, every row's value."""
        self.own: list[dict[str, Any]] = [{} for _ in range(size)]
        """Each row's other fields. These take precedence."""
        self.prompts: list[Any] = [None] * size
        self.outputs: list[Sequence[int] | None] = [None] * size
        """These may have -1 for tokens in flight, which the extension drops."""
        self.positions = [0] * size
        self.refusals: dict[int, str] = {}

    def add_column(self, name: str, values: list[Any]) -> None:
        """Set a field in every row. `values` may go on past the last row."""
        if len(values) < self.size:
            raise ValueError(f"logits has {self.size} rows, but {name} has {len(values)} entries")
        if name in _POSITIVE:
            values = [_TINY if x < _TINY else _HUGE if x > _HUGE else x for x in values]
        self.columns[name] = values[: self.size]


def unreadable_part(metadata: Any, *, has_requests: bool) -> str | None:
    """Name what in `metadata`, if anything, only vLLM's sampler can run."""
    for processor in metadata.logitsprocs.all:
        if type(processor).__name__ not in _KNOWN_PROCESSORS:
            return f"the logits processor {type(processor).__name__}"
    budgets = getattr(metadata, "thinking_budget_state_holder", None)
    has_budget = budgets is not None and budgets.has_tracked_requests()
    return "a thinking budget" if has_budget and not has_requests else None


def read_markers(metadata: Any) -> dict[str, Any]:
    """Return the model's thinking markers, as `Runner` takes them."""
    budgets = getattr(metadata, "thinking_budget_state_holder", None)
    if budgets is None:
        return {}
    return {
        "think_start_ids": budgets.think_start_token_ids,
        "think_end_ids": budgets.think_end_token_ids,
    }


def read_batch(metadata: Any, requests: Sequence[Any], *, after_drafts: bool) -> Batch:
    """Describe each row. With `after_drafts`, a row's drafts count as its output.

    A row that has a request takes its history and position from there.
    """
    batch = Batch(len(requests))
    if metadata.all_greedy:
        batch.add_column("temperature", [0.0] * batch.size)
    else:
        temperatures = metadata.temperature.tolist()
        batch.add_column("temperature", [0.0 if x < 0.0 else x for x in temperatures])
        for name in ("top_k", "top_p"):
            if (values := getattr(metadata, name)) is not None:
                batch.add_column(name, values.tolist())
    _read_history(batch, metadata, requests, after_drafts=after_drafts)
    for processor in metadata.logitsprocs.all:
        _read_processor(batch, processor)
    return batch


def read_bitmask(metadata: Any, logits: torch.Tensor) -> torch.Tensor | None:
    """Pack the mask of `allowed_token_ids`, in which True means banned, as a grammar bitmask."""
    if metadata.allowed_token_ids_mask is None:
        return None
    banned = metadata.allowed_token_ids_mask[: logits.shape[0]].cpu().numpy()
    bits = ~np.packbits(banned, axis=1, bitorder="little")
    words = np.pad(bits, ((0, 0), (0, -bits.shape[1] % 4))).view("<i4")
    return torch.from_numpy(words).to(logits.device)


def _read_history(
    batch: Batch, metadata: Any, requests: Sequence[Any], *, after_drafts: bool
) -> None:
    bad_words = metadata.bad_words_token_ids
    readers = set(bad_words)
    if not metadata.no_penalties:
        for name, (attribute, off) in _PENALTIES.items():
            batch.add_column(name, getattr(metadata, attribute).tolist())
            readers.update([i for i, value in enumerate(batch.columns[name]) if value != off])
    drafts = metadata.spec_token_ids if after_drafts else None
    for i, request in enumerate(requests):
        if request is not None:
            prompt, params = request.prompt_token_ids, request.sampling_params
            length = len(prompt or ()) + len(request.output_token_ids)
            if drafts:
                length += len(drafts[i])
            batch.positions[i] = length - 1 if length else 0
            if params.extra_args or params.thinking_token_budget is not None:
                batch.prompts[i] = prompt or None
                readers.add(i)
    for i in readers:
        request = requests[i]
        output = metadata.output_token_ids[i] if request is None else request.output_token_ids
        batch.outputs[i] = output = [*output, *drafts[i]] if drafts else output
        if words := bad_words.get(i):
            # Async scheduling leaves -1 for a token in flight, so drop the words that span it.
            batch.own[i]["bad_words_token_ids"] = [
                word for word in words if len(word) == 1 or -1 not in output[1 - len(word) :]
            ]
    penalties = enumerate(batch.columns.get("repetition_penalty", ()))
    if lacking := [i for i, penalty in penalties if penalty != 1.0 and batch.prompts[i] is None]:
        # vLLM pads these with an id past the vocabulary. NumPy is quicker than torch to take a row.
        prompts = metadata.prompt_token_ids
        places: Sequence[int] = lacking
        if isinstance(prompts, torch.Tensor):
            if not prompts.is_cpu:  # Copy only the rows that are needed.
                prompts, places = prompts[lacking], range(len(lacking))
            prompts = prompts.numpy(force=True)
        for i, place in zip(lacking, places, strict=True):
            batch.prompts[i] = prompts[place]


def _read_processor(batch: Batch, processor: Any) -> None:
    name = type(processor).__name__
    if name == "MinPLogitsProcessor" and processor.min_p_count:
        batch.add_column("min_p", processor.min_p_cpu[: batch.size].tolist())
    elif name == "LogitBiasLogitsProcessor":
        for i, biases in processor.biases.items():
            batch.own[i]["logit_bias"] = biases
    elif name == "MinTokensLogitsProcessor":
        # The processor lists a row only for as long as its output is too short. So any minimum
        # above the output's length will do, even a length that counts tokens in flight.
        for i, (_, _, stop_token_ids, *_) in processor.min_toks.items():
            length = 0 if (output := batch.outputs[i]) is None else len(output)
            batch.own[i].update(min_tokens=length + 1, stop_token_ids=[*stop_token_ids])
