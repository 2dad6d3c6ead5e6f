"""Bring a step's kept sets to the host, as vLLM's sampling masks.

A row has room for thousands of ids, but most sets are short. So only the head of each row is
copied at once, and whole rows only if some set turns out to be longer.
"""

from __future__ import annotations

import copy
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from vllm.v1.outputs import SamplingMaskLists

if TYPE_CHECKING:
    from samedraw import Output

HEAD = 2048


class SamplingMasks:
    """Has the two calls that vLLM makes on its `SamplingMaskTensors`."""

    def __init__(self, out: Output, first_rows: list[int] | None) -> None:
        native = self._native = out._native.snapshot()  # `kept_tensors` may wait for the device.
        ids: torch.Tensor = native.array("kept_ids")
        self._sizes: torch.Tensor = native.array("num_kept")
        self._starts = native.kept_offsets()
        self._first_rows = first_rows
        rooms = np.diff(self._starts)
        self._head_starts = [0, *np.minimum(rooms, HEAD).cumsum().tolist()]
        self._heads = ids
        if rooms.max() > HEAD:
            rows = pairwise(self._starts)
            self._heads = torch.cat([ids[at : min(end, at + HEAD)] for at, end in rows])

    @classmethod
    def of(cls, out: Output, first_rows: list[int] | None) -> SamplingMasks | None:
        """None if the step has no kept set, as when all of its rows are idle."""
        return None if out._native.array("kept_ids") is None else cls(out, first_rows)

    def to_cpu_nonblocking(self) -> SamplingMasks:
        """Start the copies. vLLM waits for them before it calls `tolists`."""
        on_host = copy.copy(self)  # The original keeps the device's memory for the copies.
        on_host._heads = self._heads.to("cpu", non_blocking=True)
        on_host._sizes = self._sizes.to("cpu", non_blocking=True)
        return on_host

    def tolists(self, _num_sampled: Any = None) -> SamplingMaskLists:
        """List each set by id, as vLLM does."""
        heads, sizes = self._heads.numpy(), np.minimum(self._sizes.numpy(), np.diff(self._starts))
        if sizes.max() > HEAD:
            whole, starts, _ = self._native.kept_lists()
            token_ids, offsets = whole.numpy(), np.array(starts)
        else:
            rows = zip(self._head_starts, sizes.tolist(), strict=False)
            token_ids = np.concatenate([heads[start : start + size] for start, size in rows])
            offsets = np.concatenate(([0], sizes.cumsum()))
        for start, end in pairwise(offsets.tolist()):
            token_ids[start:end].sort()
        return SamplingMaskLists(token_ids, offsets, self._first_rows)
