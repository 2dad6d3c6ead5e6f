"""A call's logprobs and kept sets as the padded tensors that trainers hold."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from samedraw.errors import LimitError
from samedraw.lists import TokenLogprobs
from samedraw.params import SamplingParams

IGNORED, PADDING = -100, -1  # As `score` reads them.


class PaddedLogprobs(NamedTuple):
    """A row for each sequence and a column for each step, on the device of the sequences.

    `score` takes `token_ids` and `kept_token_ids` as they are.
    """

    token_ids: Tensor
    """int64 `[rows, steps]`: the new tokens, and -100 after a row's last."""
    logprobs: Tensor
    """fp32 `[rows, steps]`: their values in the row's `logprobs_mode`, and 0 after its last."""
    entropy: Tensor | None
    """The same for `return_entropy`, or None."""
    kept_token_ids: Tensor | None
    """int32 `[rows, steps, k]`, padded with -1 to the longest set; None without
    `return_sampling_mask`."""


def check_padded(params: Sequence[SamplingParams]) -> None:
    """Refuse rows that would leave a gap in a tensor, where it would pass for a value."""
    for row, own in enumerate(params):
        if own.logprobs is None and not (
            own.return_sampling_mask or own.return_entropy or own.logprob_token_ids
        ):
            raise ValueError(
                f"return_padded needs logprobs, but row {row} asks for none; "
                "give sampling_params with logprobs=0"
            )
    for name in ("return_entropy", "return_sampling_mask"):
        if len({getattr(own, name) for own in params}) > 1:
            raise ValueError(f"return_padded needs {name} in all rows' sampling_params, or in none")


def to_padded(
    rows: Sequence[list[TokenLogprobs] | None],
    params: SamplingParams,
    steps: int,
    device: torch.device,
) -> PaddedLogprobs:
    """`params` are any one row's, since `check_padded` has found that all ask for the same."""
    entries = [entry for row in rows for entry in row or ()]
    is_token = np.arange(steps) < np.array([len(row or ()) for row in rows])[:, None]

    def table(field: str, dtype: type[np.generic], padding: int = 0) -> Tensor:
        values = np.full(is_token.shape, padding, dtype)
        values[is_token] = [getattr(entry, field) for entry in entries]
        return torch.from_numpy(values).to(device)

    kept = None
    if params.return_sampling_mask:
        sets = [entry.kept_token_ids or () for entry in entries]
        ids = np.full((*is_token.shape, max([1, *map(len, sets)])), PADDING, np.int32)
        for row, step, entry, one in zip(*is_token.nonzero(), entries, sets, strict=True):
            if entry.kept_overflow:
                raise LimitError(
                    f"return_padded needs whole kept sets, but row {row} kept more than "
                    f"max_kept_tokens={len(one)} at step {step}; leave that limit out"
                )
            ids[row, step, : len(one)] = one
        kept = torch.from_numpy(ids).to(device)
    return PaddedLogprobs(
        table("token_id", np.int64, IGNORED),
        table("logprob", np.float32),
        table("entropy", np.float32) if params.return_entropy else None,
        kept,
    )
