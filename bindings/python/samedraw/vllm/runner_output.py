"""Turn a step's output into vLLM's `ModelRunnerOutput`."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence
from itertools import accumulate, count, islice
from typing import Any

import numpy as np
import torch
from vllm.v1 import outputs
from vllm.v1.outputs import LogprobsLists, LogprobsTensors, ModelRunnerOutput

from samedraw import Lists, Output, TokenLogprobs
from samedraw.vllm.failures import NoToken

_FIELDS = {field.name for field in dataclasses.fields(ModelRunnerOutput)}


def to_model_runner_output(
    out: Output | Lists, unfinished: Iterable[str] = ()
) -> ModelRunnerOutput:
    """Convert the output of `step`, `sample` or `dp.gather`, or its `tolists()`.

    vLLM's scheduler looks up every request that it scheduled, so name in `unfinished` those whose
    prefill goes on. They, and failed requests, get no token. Give a `Runner` None for their rows,
    since a runner counts whatever it samples as output.
    """
    lists = out if isinstance(out, Lists) else out.tolists()
    results = zip(lists.sampled_token_ids, lists.logprobs, strict=True)
    rows = dict(zip(lists.req_ids, results, strict=True))
    rows.update(dict.fromkeys(unfinished, ([], None)))
    entries = [request or [] for _, request in rows.values()]
    first_rows = list(accumulate(map(len, entries), initial=0))
    flat = [entry for request in entries for entry in request]

    fields: dict[str, Any] = {
        "req_ids": list(rows),
        "sampled_token_ids": [
            NoToken(lists.errors[req_id]) if req_id in lists.errors and not tokens else list(tokens)
            for req_id, (tokens, _) in rows.items()
        ],
        "num_nans_in_logits": dict(zip(lists.req_ids, lists.num_nans, strict=True)),
    }
    if "req_id_to_index" in _FIELDS:
        fields["req_id_to_index"] = {req_id: i for i, req_id in enumerate(rows)}
    if flat:
        fields["logprobs"] = LogprobsLists(*_table(flat), first_rows)
    if any(entry.kept_token_ids is not None for entry in flat):
        _require("sampling_masks", "return_sampling_mask")
        fields["sampling_masks"] = _masks(entries)
    result = ModelRunnerOutput(**fields)
    for req_id, scores in lists.prompt_logprobs.items():
        if rows[req_id][0]:
            _add_prompt(result, req_id, [entry for entry in scores if entry])
    return result


def _require(field: str, parameter: str) -> None:
    if field not in _FIELDS:
        raise ValueError(f"this release of vLLM has no place for the results of {parameter}")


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


def _masks(entries: Sequence[Sequence[TokenLogprobs]]) -> Any:
    # Each request has at least one set, since 0.30 finds a set by its request's index.
    each = [[sorted(one.kept_token_ids or ()) for one in request] or [[]] for request in entries]
    sets = [kept for request in each for kept in request]
    offsets = np.fromiter(accumulate(map(len, sets), initial=0), dtype=np.int64)
    token_ids = np.array([token for kept in sets for token in kept], dtype=np.int32)
    return outputs.SamplingMaskLists(token_ids, offsets, [0, *accumulate(map(len, each))])


def _add_prompt(result: ModelRunnerOutput, req_id: str, scores: Sequence[TokenLogprobs]) -> None:
    """vLLM's tables have no rows for the places before the first that is scored."""
    named = [[value for _, value in entry.named] for entry in scores]
    if width := max(map(len, named), default=0):
        _require("prompt_token_id_logprobs_dict", "prompt_logprob_token_ids")
        rows = [row + [-math.inf] * (width - len(row)) for row in named]
        result.prompt_token_id_logprobs_dict[req_id] = torch.tensor(rows, dtype=torch.float32)
    if not width or any(entry.top for entry in scores):
        table = _table(scores, named_first=False)
        result.prompt_logprobs_dict[req_id] = LogprobsTensors(*map(torch.from_numpy, table))
