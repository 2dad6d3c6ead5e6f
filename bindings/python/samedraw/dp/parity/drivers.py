"""A driver for each data-parallel layout: a `Runner` that shares its work in that way.

Every rank is given the whole step. A driver keeps only what an engine's rank would have, and
returns all ranks' results in the order given. Only `add_request`, `remove_request`, `score_prompt`
and `step` are shared like this.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from samedraw.dp.group import Group
from samedraw.dp.merged_batch import MergedBatch, NewRequest, gather_requests
from samedraw.dp.outputs import gather, scatter, split
from samedraw.dp.sharded_runner import LAYOUTS, ShardedRunner
from samedraw.output import Output
from samedraw.runner import Runner

ReqIds = Sequence[str | None]
Drafts = Mapping[str, list[int]] | None


def _rows_of(req_ids: ReqIds, drafts: Drafts, wanted: ReqIds) -> list[int]:
    """Return where the rows of `wanted` are in a step. An idle one gets row 0."""
    rows: dict[str | None, range] = {}
    end = 0
    for req_id in req_ids:
        start, end = end, end + 1 + (len(drafts.get(req_id, ())) if drafts and req_id else 0)
        rows[req_id] = range(start, end)
    return [row for req_id in wanted for row in (rows[req_id] if req_id else [0])]


def _take(matrix: Tensor | None, rows: list[int]) -> Tensor | None:
    return None if matrix is None else matrix[rows]


class _RunnerPerRank(Runner):
    """Assigns requests to ranks unevenly. A request that is added again usually changes rank."""

    def __init__(self, group: Group, *args: Any, **options: Any) -> None:
        self.group = group
        with group.together():  # Or the other ranks would wait for one that has failed.
            super().__init__(*args, **options)
        self._owners: dict[str, int] = {}
        self._arrivals = 0

    def _assign_owner(self, req_id: str, *, on_rank_0: bool = False) -> bool:
        """Give a new request its rank, and return whether that is this rank."""
        self._arrivals += 1
        self._owners[req_id] = 0 if on_rank_0 else self._arrivals * 2 // 3 % self.group.size
        return self._owners[req_id] == self.group.rank

    def _own(self, req_ids: ReqIds, drafts: Drafts) -> tuple[ReqIds, Drafts]:
        """This rank's part of a step. Idle rows go to the last rank."""
        rank, last = self.group.rank, self.group.size - 1
        own = [i for i in req_ids if (self._owners[i] if i else last) == rank]
        return own, {i: tokens for i, tokens in (drafts or {}).items() if i in own}

    def _step(self, ids: ReqIds, drafts: Drafts, logits: Tensor, bitmask: Tensor | None) -> Output:
        with self.group.together():
            return super().step(ids, logits, bitmask, draft_token_ids=drafts)

    def _gathered(self, part: Output, req_ids: ReqIds) -> Output:
        return split(gather(part, self.group), [req_ids])[0]


class GatherDriver(_RunnerPerRank):
    """Each rank samples its own requests."""

    def add_request(self, req_id: str, *args: Any, **kwargs: Any) -> None:
        if self._assign_owner(req_id):
            with self.group.together():
                super().add_request(req_id, *args, **kwargs)

    def remove_request(self, req_id: str) -> None:
        if self._owners.pop(req_id) == self.group.rank:
            super().remove_request(req_id)

    def score_prompt(self, req_id: str, logits: Tensor, start: int = 0) -> None:
        if req_id in self:
            with self.group.together():
                super().score_prompt(req_id, logits, start)

    def step(
        self, req_ids: ReqIds, logits: Tensor, grammar_bitmask: Tensor | None = None, **options: Any
    ) -> Output:
        drafts = options.get("draft_token_ids")
        own, own_drafts = self._own(req_ids, drafts)
        rows = _rows_of(req_ids, drafts, own)
        out = self._step(own, own_drafts, logits[rows], _take(grammar_bitmask, rows))
        return self._gathered(out, req_ids)


class MergedDriver(_RunnerPerRank):
    """Rank 0 samples for all. The other ranks hold no requests."""

    def __init__(self, group: Group, *args: Any, **options: Any) -> None:
        super().__init__(group, *args, **options)
        self._added: list[NewRequest] = []
        self._removed: list[str] = []

    def add_request(self, *args: Any, **kwargs: Any) -> None:
        request = NewRequest(*args, **kwargs)
        if self._assign_owner(request.req_id, on_rank_0=bool(request.params.logits_processors)):
            self._added.append(request)

    def remove_request(self, req_id: str) -> None:
        unsent = [request for request in self._added if request.req_id != req_id]
        if self._owners.pop(req_id) == self.group.rank and len(unsent) == len(self._added):
            self._removed.append(req_id)
        self._added = unsent

    def score_prompt(self, req_id: str, logits: Tensor, start: int = 0) -> None:
        if self._send([]):
            with self.group.together():
                super().score_prompt(req_id, logits, start)

    def step(
        self, req_ids: ReqIds, logits: Tensor, grammar_bitmask: Tensor | None = None, **options: Any
    ) -> Output:
        out = per_rank = None
        drafts = options.get("draft_token_ids")
        own, own_drafts = self._own(req_ids, drafts)
        bitmask = _take(grammar_bitmask, _rows_of(req_ids, drafts, own))
        batch = self._send(
            own, draft_token_ids=own_drafts, stride=len(logits), grammar_bitmask=bitmask
        )
        if batch:
            logits = logits[_rows_of(req_ids, drafts, batch.req_ids)]
            out = self._step(batch.req_ids, batch.draft_token_ids, logits, batch.grammar_bitmask)
            per_rank = batch.req_ids_per_rank
        return self._gathered(scatter(out, per_rank, self.group, device=self.device), req_ids)

    def _send(self, own: ReqIds, **options: Any) -> MergedBatch | None:
        added, removed, self._added, self._removed = self._added, self._removed, [], []
        return gather_requests(self, own, added, removed, group=self.group, **options)


class ShardedDriver(ShardedRunner):
    """Takes whole logits, and samples from this rank's part. Only rank 0 is told the seed."""

    def __init__(self, group: Group, *args: Any, **options: Any) -> None:
        if group.rank != 0:
            options["seed"] = None
        super().__init__(*args, group=group, **options)

    def score_prompt(self, req_id: str, logits: Tensor | None, start: int = 0) -> None:
        if logits is None or (self.layout == "rows" and self.owner(req_id) != self.group.rank):
            super().score_prompt(req_id, None, start)
        else:
            super().score_prompt(req_id, self._own_columns(logits), start)

    def step(
        self, req_ids: ReqIds, logits: Tensor, grammar_bitmask: Tensor | None = None, **options: Any
    ) -> Output:
        if self.layout == "rows":
            own = [i for i in req_ids if i and self.owner(i) == self.group.rank]
            rows = _rows_of(req_ids, options.get("draft_token_ids"), own)
            logits, grammar_bitmask = logits[rows], _take(grammar_bitmask, rows)
        return super().step(req_ids, self._own_columns(logits), grammar_bitmask, **options)

    def _own_columns(self, logits: Tensor) -> Tensor:
        """This rank's slice. The padding is +inf, which would win every draw if it were read."""
        if self.layout != "vocab":
            return logits
        rank, size = self.group.rank, self.group.size
        width = -(-logits.shape[1] // (8 * size)) * 8
        padded = torch.nn.functional.pad(
            logits, (0, width * size - logits.shape[1]), value=torch.inf
        )
        return padded[:, rank * width : (rank + 1) * width]


# Each takes a group, and then `Runner`'s arguments.
DRIVERS: dict[str, Callable[..., Runner]] = {
    "gather": GatherDriver,
    "merged": MergedDriver,
    **{layout: partial(ShardedDriver, layout=layout) for layout in LAYOUTS},
    **{
        f"{layout}-lockstep": partial(ShardedDriver, layout=layout, lockstep=True)
        for layout in LAYOUTS
    },
}
