"""Logprobs in the layouts that vLLM's model runners pass on."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.functional import pad
from vllm.v1.outputs import LogprobsTensors

import samedraw

if TYPE_CHECKING:
    from samedraw import Output


def to_tensors(out: Output, num_named: int) -> LogprobsTensors | None:
    """Return one table, in which a row's named tokens (`num_named` at most) stand for its top n."""
    table = out.logprobs_tensors
    if table is None:
        return None
    ids, values, ranks = table
    named = out.named_tensors
    if named is None:
        return LogprobsTensors(ids, values, ranks)

    extra_columns = (0, max(0, 1 + num_named - ids.shape[1]))
    ids, values = pad(ids, extra_columns), pad(values, extra_columns, value=-math.inf)
    source = named.offsets[:-1, None] + torch.arange(num_named, device=ids.device)
    is_named = source < named.offsets[1:, None]
    source.clamp_(max=named.token_ids.numel() - 1)
    columns = slice(1, 1 + num_named)
    ids[:, columns] = torch.where(is_named, named.token_ids[source], ids[:, columns])
    values[:, columns] = torch.where(is_named, named.logprobs[source], values[:, columns])
    return LogprobsTensors(ids, values, ranks)


def score(
    logits: torch.Tensor, top_n: int, token_ids: torch.Tensor, **options: Any
) -> LogprobsTensors:
    """Score one given token per row, with the row's top n after it. `options` are `score`'s."""
    scores = samedraw.score(logits, token_ids, top_n=top_n, **options)
    ids, values = token_ids.to(torch.int32)[:, None], scores.logprobs[:, None]
    if scores.top_token_ids is not None and scores.top_logprobs is not None:
        ids = torch.cat((ids, scores.top_token_ids), dim=1)
        values = torch.cat((values, scores.top_logprobs), dim=1)
    return LogprobsTensors(ids, values, scores.ranks)
