"""A scheduler's requests, kept in a `Runner`.

A request's name there is its slot in SGLang's tables, so the runner can never be full. The
scheduler's calls only take notes. The runner is changed when a step is sampled, so that the change
is queued on that step's CUDA stream.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from samedraw._adapter import RequestTable
from samedraw.sglang.support import logger

if TYPE_CHECKING:
    from sglang.srt.managers.req import Req

    from samedraw import Runner
    from samedraw.sglang.params import Plan

NAMES_PER_SLOT = 3
"""A request, its twin (see `Plan.mask_params`), and a filler (see `Requests.with_fillers`)."""


def _name(req: Req) -> str:
    return str(req.kv.req_pool_idx)


def _twin_of(name: str) -> str:
    return f"{name}/mask"


class Plans:
    """How each request is served. `checker` is a small CPU runner with the sampler's settings.

    Every pipeline rank makes the plans, so that all refuse the same requests.
    """

    def __init__(self, checker: Runner, make_plan: Callable[[Req], Plan]) -> None:
        self._checker, self._make_plan = checker, make_plan
        self._plans: weakref.WeakKeyDictionary[Req, Plan] = weakref.WeakKeyDictionary()

    def get(self, req: Req) -> Plan:
        """Raises ValueError or TypeError for a request that cannot be served."""
        if req not in self._plans:
            plan = self._make_plan(req)
            self._checker.add_request("check", [], plan.params)
            self._checker.remove_request("check")
            self._plans[req] = plan
        return self._plans[req]

    def find(self, req: Req) -> Plan | None:
        """Return None for a request that cannot be served."""
        with contextlib.suppress(TypeError, ValueError):
            return self.get(req)
        return None

    def leaves_penalties(self, req: Req) -> bool:
        """Whether SGLang has to keep this request's penalty tables."""
        plan = self.find(req)
        return plan is not None and plan.leaves_penalties


class Requests(RequestTable):
    """The table, which takes SGLang's `Req` objects. Only the last pipeline rank has one."""

    def __init__(self, runner: Runner, plans: Plans) -> None:
        super().__init__(runner, logger)
        self._plans = plans
        self._owners: dict[str, Req] = {}
        self._outdated: set[str] = set()

    def named_ids(self, name: str | None) -> list[int]:
        """The tokens whose logprobs a row reports."""
        if name is None or name in self.refusals:
            return []
        return self._plans.get(self._owners[name]).params.logprob_token_ids or []

    def note_admitted(self, reqs: Sequence[Req]) -> None:
        """Each prefill chunk admits its request, and so does resuming after a retraction."""
        for req in reqs:
            name = _name(req)
            self._owners[name] = req
            self._outdated.add(name)

    def note_released(self, req: Req) -> None:
        """A request has ended. One that was retracted first stays until its slot is reused."""
        if self._owners.get(name := _name(req)) is req:
            del self._owners[name]
            self._outdated.add(name)

    def names(
        self, reqs: Sequence[Req], is_final: Sequence[bool] | None = None
    ) -> list[str | None]:
        """Bring the runner up to date, and name a step's requests.

        An unfinished prefill gets None, and so does a request that was never admitted or has ended.
        """
        for outdated in self._outdated:
            self.remove(outdated)
            self.remove(_twin_of(outdated))
        self._outdated.clear()
        names: list[str | None] = []
        for i, req in enumerate(reqs):
            name = _name(req)
            is_sampled = (is_final is None or is_final[i]) and self._owners.get(name) is req
            is_ready = is_sampled and (name in self.runner or self._start(name))
            names.append(name if is_ready else None)
        return names

    def twins(self, names: Sequence[str | None]) -> list[str | None]:
        """Name the requests that report these requests' sampling masks."""
        twins = (name and _twin_of(name) for name in names)
        return [twin if twin in self.runner else None for twin in twins]

    def with_fillers(self, names: Sequence[str | None]) -> list[str | None]:
        """Put a failed request in the place of each None, since an idle row cannot have drafts."""
        return [name or self._filler(i) for i, name in enumerate(names)]

    def _filler(self, index: int) -> str:
        if (name := f"{index}/filler") not in self.runner:
            self._refuse(name, "SGLang ran a request that it had not admitted")
        return name

    def _start(self, name: str) -> bool:
        """Add a request at its first step, when no token is in flight and `output_ids` is whole."""
        req = self._owners[name]
        plan = self._plans.find(req)
        if plan is None and req.to_finish is not None:  # It was refused as it was queued.
            return False
        prompt = req.origin_input_ids
        if plan is not None and plan.hides_prompt:
            prompt = [-1] * len(prompt)  # These take up their positions, and match nothing.
        self.admit(name, lambda: self._plans.get(req).params, prompt, req.output_ids)
        if plan is not None and (twin := plan.mask_params) is not None:
            self.admit(_twin_of(name), lambda: twin, prompt, req.output_ids)
        return True
