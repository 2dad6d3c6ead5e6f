"""End a request whose output loops. SGLang does the stopping, and has no such rule of its own."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from sglang.srt.managers.req_types import FINISH_LENGTH

from samedraw import Runner, SamplingParams
from samedraw._adapter.hooks import replace

if TYPE_CHECKING:
    from sglang.srt.managers.req import Req

_ID = "watched"


def stop_at_loop(req: Req, rule: Any, make_runner: Callable[..., Runner]) -> None:
    """Apply the `repetition_detection` `rule` whenever SGLang decides whether `req` has finished.

    The sampler's runner stops nothing, so the request's output is fed to one of its own on the CPU.
    """
    if "update_finish_state" in vars(req):  # It is queued again, after a retraction.
        return
    stock = type(req).update_finish_state
    req = weakref.proxy(req)  # The request will hold `update`, so avoid a reference cycle.
    runner = make_runner(1, stop=True)
    params = SamplingParams(temperature=0, repetition_detection=rule)
    num_seen = None

    def has_looped(num_new: int) -> bool:
        nonlocal num_seen
        if num_seen == len(req.output_ids) - num_new:
            runner.append([_ID], torch.tensor([req.output_ids[num_seen:].tolist()]))
        else:  # These are its first tokens, or SGLang has started it again.
            if _ID in runner:
                runner.remove_request(_ID)
            runner.add_request(_ID, req.origin_input_ids, params, req.output_ids)
        num_seen = len(req.output_ids)
        any_logits = torch.zeros(1, runner.vocab_size, dtype=torch.bfloat16)
        return not runner.step([_ID], any_logits, commit=False).num_sampled

    def update(new_accepted_len: int = 1) -> None:
        is_live = req.to_finish is None and not req.finished()
        stock(req, new_accepted_len)
        if is_live and new_accepted_len and has_looped(new_accepted_len):
            length = len(runner.output_token_ids(_ID))
            if not req.finished() or length < (req.finished_len or len(req.output_ids)):
                req.finished_reason, req.finished_len = FINISH_LENGTH(length), length

    replace(req, "update_finish_state", update)
