"""Logprobs and sampling masks, in the layouts that SGLang's scheduler reads."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch
from sglang.srt.layers.logits_processor import SamplingMaskOutput, SamplingMaskStatus
from sglang.srt.runtime_context import get_exec

if TYPE_CHECKING:
    from sglang.srt.layers.logits_processor import LogitsProcessorOutput
    from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo

    from samedraw import Output

_FLOOR = torch.finfo(torch.float32).min
"""What SGLang reports for a token that is ruled out. JSON has no -inf."""


def write(
    target: LogitsProcessorOutput,
    out: Output,
    counts: list[int],
    named: list[list[int]],
    width: int | None,
) -> None:
    """Write each row's logprob, with request i's top `counts[i]` and the logprobs of `named[i]`.

    `width` is the number of rows that each request has under speculation, and else None.
    """
    ids, values = _table(out)
    target.next_token_logprobs = _by_request(values[:, 0].clamp(min=_FLOOR), width)
    if width is not None:
        counts = [count for count in counts for _ in range(width)]
        named = [tokens for tokens in named for _ in range(width)]

    if any(counts):
        top_values = values[:, 1:].clamp(min=_FLOOR)
        top_ids = _distinct(ids[:, 1:], values[:, 1:])
        if len(set(counts)) > 1:
            target.next_token_top_logprobs_val = [top_values[i, :n] for i, n in enumerate(counts)]
            target.next_token_top_logprobs_idx = [top_ids[i, :n] for i, n in enumerate(counts)]
        else:
            target.next_token_top_logprobs_val = top_values
            target.next_token_top_logprobs_idx = top_ids

    if (flat := out.named_tensors) is not None:
        sizes = [len(row) for row in named]
        values = flat.logprobs.clamp(min=_FLOOR)
        target.next_token_token_ids_logprobs_val = list(torch.split(values, sizes))
        target.next_token_token_ids_logprobs_idx = named


def masks(twins: Output, info: SamplingBatchInfo, width: int | None) -> SamplingMaskOutput:
    """A top n of processed logprobs is the kept set, followed by -inf."""
    asking = info.sampling_mask_batch_indices
    ids, values = (_by_request(part, width)[asking] for part in _table(twins))
    kept = values[..., 1:]
    lengths = (kept > -math.inf).sum(dim=-1, dtype=torch.int32)
    is_cut = lengths > get_exec().features.sampling_mask_max_tokens
    statuses = torch.where(is_cut, int(SamplingMaskStatus.OVERFLOW), int(SamplingMaskStatus.OK))
    with_support = info.sampling_support_logprobs_capture_indices
    return SamplingMaskOutput(
        token_ids=ids[..., 1:].contiguous(),
        lengths=lengths,
        selected_logprobs=values[..., 0].contiguous(),
        support_logprobs=None if with_support is None else kept[with_support],
        statuses=statuses.to(torch.int32),
        num_accept_tokens=None if width is None else twins.num_sampled[asking].clamp(min=1),
    )


def _by_request(rows: torch.Tensor, width: int | None) -> torch.Tensor:
    return rows if width is None else torch.unflatten(rows, 0, (-1, width))


def _distinct(ids: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Give the places at -inf ids that the row lacks, since replies are keyed by token."""
    width, is_padding = ids.shape[1], values == -math.inf
    columns = ids.clamp(max=width).masked_fill_(is_padding, width).long()
    is_taken = ids.new_zeros(len(ids), width + 1).scatter_(1, columns, 1)
    free_first = is_taken[:, :width].argsort(dim=1, stable=True)
    return torch.where(is_padding, free_first.flip(1), ids)


def _table(out: Output) -> tuple[torch.Tensor, torch.Tensor]:
    """Ids and values, with the sampled token first. A step of idle rows has none of its own."""
    if (table := out.logprobs_tensors) is not None:
        return table.logprob_token_ids, table.logprobs
    ids = out.sampled_token_ids.view(-1, 1)
    return ids, torch.zeros_like(ids, dtype=torch.float32)
