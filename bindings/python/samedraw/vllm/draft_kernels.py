"""Move between the V2 model runner's layout of drafts and samedraw's, in one launch each way.

The kernels are in Triton, which V2 needs anyway. Their outputs are fresh tensors, and so are
aligned. That matters because Triton compiles vLLM's kernels anew for each alignment that they meet.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from vllm.triton_utils import tl, triton

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.input_batch import InputBatch

    from samedraw import Output


def read_drafts(
    batch: InputBatch, prefill_lens: torch.Tensor, invalid: torch.Tensor | None, width: int
) -> torch.Tensor:
    """Return int32 `[requests, width]`, with -1 where no token may match.

    The drafts are read from the model's inputs, because under async scheduling the host has only
    -1. `invalid` flags the rows of logits whose input the grammar has refused.
    """
    drafts: torch.Tensor = batch.input_ids.new_empty((batch.num_reqs, width), dtype=torch.int32)
    _read_drafts[(batch.num_reqs,)](
        drafts,
        batch.input_ids,
        batch.positions,
        batch.logits_indices,
        batch.cu_num_logits,
        batch.idx_mapping,
        prefill_lens,
        invalid,
        WIDTH=width,
        BLOCK=triton.next_power_of_2(width),
    )
    return drafts


def write_results(
    out: Output, batch: InputBatch, width: int, *, nans_by_row: bool
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """Return the tokens as int64 `[requests, width]`, and how many were sampled and rejected.

    With `nans_by_row` the last result has each request's NaNs at its first row of logits.
    """
    sampled, rows = out.sampled_token_ids, int(batch.cu_num_logits_np[-1])
    tokens = sampled.new_empty((batch.num_reqs, width), dtype=torch.int64)
    num_sampled, num_rejected = sampled.new_empty(batch.num_reqs), sampled.new_empty(batch.num_reqs)
    num_nans = sampled.new_empty(rows) if nans_by_row else None
    _write_results[(batch.num_reqs,)](
        sampled,
        out.num_sampled,
        out.num_nans,
        sampled.shape[1],
        batch.cu_num_logits,
        tokens,
        num_sampled,
        num_rejected,
        num_nans,
        WIDTH=width,
        BLOCK=triton.next_power_of_2(width),
    )
    return tokens, num_sampled, num_rejected, num_nans


@triton.jit  # type: ignore[untyped-decorator]
def _read_drafts(
    drafts: tl.tensor,
    input_ids: tl.tensor,
    positions: tl.tensor,
    token_of_row: tl.tensor,
    first_rows: tl.tensor,
    slots: tl.tensor,
    prefill_lens: tl.tensor,
    invalid: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    request = tl.program_id(0)
    first = tl.load(first_rows + request)
    columns = tl.arange(0, BLOCK)
    rows = first + 1 + columns
    # vLLM pads the step that ends a prefill with drafts that nothing proposed.
    position = tl.load(positions + tl.load(token_of_row + first))
    is_decoding = position >= tl.load(prefill_lens + tl.load(slots + request))
    is_draft = (rows < tl.load(first_rows + request + 1)) & is_decoding
    if invalid is not None:
        is_draft = is_draft & (tl.load(invalid + rows, mask=is_draft, other=0) == 0)
    inputs = input_ids + tl.load(token_of_row + rows, mask=is_draft, other=0)
    ids = tl.load(inputs, mask=is_draft, other=-1)
    tl.store(drafts + request * WIDTH + columns, ids, mask=columns < WIDTH)


# An output's arrays share one block, in which their alignment changes with the batch.
@triton.jit(  # type: ignore[untyped-decorator]
    do_not_specialize=["sampled", "counts", "nans", "stride"]
)
def _write_results(
    sampled: tl.tensor,
    counts: tl.tensor,
    nans: tl.tensor,
    stride: tl.tensor,
    first_rows: tl.tensor,
    tokens: tl.tensor,
    num_sampled: tl.tensor,
    num_rejected: tl.tensor,
    nans_by_row: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    request = tl.program_id(0)
    columns = tl.arange(0, BLOCK)
    ids = tl.load(sampled + request * stride + columns, mask=columns < stride, other=0)
    tl.store(tokens + request * WIDTH + columns, ids.to(tl.int64), mask=columns < WIDTH)
    first = tl.load(first_rows + request)
    num_rows = tl.load(first_rows + request + 1) - first
    count = tl.load(counts + request)
    tl.store(num_sampled + request, count)
    tl.store(num_rejected + request, tl.where(count > 0, num_rows - count, 0))
    if nans_by_row is not None:
        own = tl.where(columns == 0, tl.load(nans + request), 0)
        tl.store(nans_by_row + first + columns, own, mask=columns < num_rows)
