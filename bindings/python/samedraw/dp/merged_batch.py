"""For an engine in which one rank holds every rank's logits, and so samples for all of them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from samedraw import _C
from samedraw.dp.group import AnyGroup, as_group
from samedraw.dp.outputs import RankLists
from samedraw.params import SamplingParams, native_params
from samedraw.runner import Runner, TokenIds


class NewRequest(NamedTuple):
    """The arguments of `Runner.add_request`."""

    req_id: str
    """The request's id."""
    prompt_token_ids: TokenIds
    """Its prompt."""
    params: SamplingParams
    """Its parameters."""
    output_token_ids: TokenIds | None = ()
    """Its output so far, if it is resumed."""


class MergedBatch(NamedTuple):
    """All ranks' requests as one step, on the rank that samples."""

    req_ids: list[str | None]
    """All ranks' rows in rank order, for `Runner.step`."""
    draft_token_ids: dict[str, list[int]]
    """All ranks' drafts, for `Runner.step`."""
    req_ids_per_rank: list[list[str | None]]
    """Each rank's own rows, for `scatter`, which also finds `errors` there."""
    grammar_bitmask: Tensor | None
    """All ranks' masks on the runner's device, for `Runner.step`. None if no token is masked."""

    @property
    def errors(self) -> dict[str, str]:
        """The requests that `on_error="fail"` failed, with the causes."""
        per_rank = getattr(self.req_ids_per_rank, "errors", ())
        return {req_id: cause for errors in per_rank for req_id, cause in errors.items()}


def gather_requests(
    runner: Runner | None,
    req_ids: Sequence[str | None],
    added: Iterable[NewRequest] = (),
    removed: Iterable[str] = (),
    *,
    draft_token_ids: Mapping[str, TokenIds] | None = None,
    stride: int | None = None,
    group: AnyGroup = None,
    dst: int = 0,
    grammar_bitmask: Tensor | None = None,
    on_error: Literal["raise", "fail"] = "raise",
) -> MergedBatch | None:
    """Bring every rank's next step to `dst`, and apply their removals, then their additions.

    Args:
        runner: Holds all ranks' requests. Only `dst` needs one, and only it gets the batch.
        req_ids: This rank's rows, in order, with None for an idle one.
        added: This rank's new requests. Only those of `dst` may have logits processors.
        removed: The ids of requests that are done.
        draft_token_ids: This rank's drafts. Each takes a row after its request's.
        stride: Idle rows pad each rank to this many rows.
        group: By default torch's default group.
        dst: The rank that samples, counted within the group.
        grammar_bitmask: This rank's masks, with a row for each of its rows, drafts included.
        on_error: What follows from a bad arrival or draft, or an unknown or repeated id. "raise":
            every rank raises, and the runner is as it was. "fail": that request alone fails.
    """
    group = as_group(group)
    with group.together():
        native = getattr(runner, "_native", runner)
        if not isinstance(native, _C.Runner | None):
            raise TypeError(f"runner must be a Runner or None, got {type(runner).__name__}")
        if on_error not in ("raise", "fail"):
            raise ValueError(f"on_error must be 'raise' or 'fail', got {on_error!r}")
        fail = on_error == "fail"
        requests = [NewRequest(*request) for request in added]
        arrivals: list[tuple[str, object, _C.Params | str, object]] = [
            (req_id, prompt, _params_or_cause(params) if fail else native_params(params), output)
            for req_id, prompt, params, output in requests
        ]
        bitmask = grammar_bitmask.cpu() if isinstance(grammar_bitmask, Tensor) else grammar_bitmask
        merged = group.native(torch.device("cpu")).gather_requests(
            native, req_ids, draft_token_ids, arrivals, removed, stride, dst, bitmask, fail
        )
    if merged is None or runner is None:
        return None
    rows, drafts, per_rank, errors, bitmask = merged
    bitmask = None if bitmask is None else bitmask.to(runner.device)
    return MergedBatch(rows, drafts, RankLists(per_rank, errors), bitmask)


def _params_or_cause(params: SamplingParams) -> _C.Params | str:
    try:
        return native_params(params)
    except TypeError as error:
        return str(error)
