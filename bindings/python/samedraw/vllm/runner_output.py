"""Turn a step's output into vLLM's `ModelRunnerOutput`."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence
from itertools import accumulate, count, islice
from typing import Any

import numpy as np
import torch
from vllm.v1.outputs import LogprobsLists, LogprobsTensors, ModelRunnerOutput, SamplingMaskLists

from samedraw import Lists, Output, TokenLogprobs

_HAS_INDEX = any(field.name == "req_id_to_index" for field in dataclasses.fields(ModelRunnerOutput))


def to_model_runner_output(
    out: Output | Lists, unfinished: Iterable[str] = ()
) -> ModelRunnerOutput:
    """Convert the output of `step`, `sample` or `dp.gather`, or its `tolists()`.

    vLLM's scheduler looks up every request that it scheduled, so name in `unfinished` those whose
    rows were idle because their prefill goes on. They, and failed requests, get no token.
    """
    lists = out if isinstance(out, Lists) else out.tolists()
    sampled = set(lists.req_ids)
    waiting = [req_id for req_id in unfinished if req_id not in sampled]
    req_ids = [*lists.req_ids, *waiting]
    entries = [request or [] for request in lists.logprobs] + [[] for _ in waiting]
    first_rows = list(accumulate(map(len, entries), initial=0))
    flat = [entry for request in entries for entry in request]

    fields: dict[str, Any] = {
        "req_ids": req_ids,
        "sampled_token_ids": [list(tokens) for tokens in lists.sampled_token_ids]
        + [[] for _ in waiting],
        "num_nans_in_logits": dict(zip(lists.req_ids, lists.num_nans, strict=True)),
    }
    if _HAS_INDEX:
        fields["req_id_to_index"] = {req_id: i for i, req_id in enumerate(req_ids)}
    if flat:
        fields["logprobs"] = LogprobsLists(*_table(flat), first_rows)
    if any(entry.kept_token_ids is not None for entry in flat):
        fields["sampling_masks"] = _masks(flat, first_rows)
    result = ModelRunnerOutput(**fields)
    for req_id, scores in lists.prompt_logprobs.items():
        _add_prompt(result, req_id, scores[1:])
    return result


def _table(
    entries: Sequence[TokenLogprobs | None], *, named_first: bool = True
) -> tuple[Any, Any, Any]:
    """Return ids, values and ranks. A row is its token, then its named tokens or else its top n."""
    rows = [
        [(entry.token_id, entry.logprob), *((named_first and entry.named) or entry.top)]
        if entry
        else []
        for entry in entries
    ]
    width = max([1, *map(len, rows)])
    ids = np.zeros((len(rows), width), dtype=np.int32)
    values = np.full((len(rows), width), -math.inf, dtype=np.float32)
    for i, row in enumerate(rows):
        if not row:
            continue
        row_ids, values[i, : len(row)] = zip(*row, strict=True)
        # vLLM keys a row by id, so padding must not repeat an id that has a value.
        taken = set(row_ids)
        ids[i] = (*row_ids, *islice((j for j in count() if j not in taken), width - len(row)))
    return ids, values, np.array([entry.rank if entry else 0 for entry in entries], dtype=np.int32)


def _masks(entries: Sequence[TokenLogprobs], first_rows: list[int]) -> SamplingMaskLists:
    sets = [sorted(entry.kept_token_ids or ()) for entry in entries]
    offsets = np.fromiter(accumulate(map(len, sets), initial=0), dtype=np.int64)
    token_ids = np.array([token for kept in sets for token in kept], dtype=np.int32)
    return SamplingMaskLists(token_ids, offsets, first_rows)


def _add_prompt(
    result: ModelRunnerOutput, req_id: str, scores: Sequence[TokenLogprobs | None]
) -> None:
    named = [[value for _, value in entry.named] for entry in scores if entry and entry.named]
    if named:
        result.prompt_token_id_logprobs_dict[req_id] = torch.tensor(named, dtype=torch.float32)
    if not named or any(entry and entry.top for entry in scores):
        table = _table(scores, named_first=False)
        result.prompt_logprobs_dict[req_id] = LogprobsTensors(*map(torch.from_numpy, table))
