"""The model's thinking markers, and `end_thinking`, for which vLLM's scheduler must hold back.

That scheduler ends a request at the first loop that its `repetition_detection` finds. With
`end_thinking`, a loop inside a think block only makes the worker close the block.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from samedraw._adapter import hooks
from samedraw._brief import brief
from samedraw.errors import ParameterError, ParameterTypeError

if TYPE_CHECKING:
    import vllm
    from vllm.config import VllmConfig
    from vllm.v1.request import Request

KEY = "end_thinking"
"""Its name in `extra_args`, since vLLM's own `repetition_detection` has no place for it."""


def markers(config: VllmConfig) -> dict[str, Any]:
    """Return the markers as `Runner` takes them, or none if the engine has no reasoning config."""
    if (reasoning := config.reasoning_config) is None or not reasoning.enabled:
        return {}
    closing, end = reasoning.reasoning_end_token_ids, reasoning.natural_reasoning_end_token_ids
    # Thinking ends at the model's own marker, so nothing is forced after that.
    lead = next((i for i in range(len(closing)) if closing[i : i + len(end)] == end), len(closing))
    return {
        "think_start_ids": reasoning.reasoning_start_token_ids,
        "think_end_ids": end,
        "think_closing_ids": closing[:lead] + end,
    }


def loop_rule(params: vllm.SamplingParams) -> dict[str, Any] | None:
    """Return samedraw's `repetition_detection`, if the request asks for `end_thinking`."""
    flag = (params.extra_args or {}).get(KEY)
    if flag not in (None, False, True):
        raise ParameterTypeError(f"{KEY} must be true or false, got {brief(flag)}")
    if not flag:
        return None
    if (rule := params.repetition_detection) is None:
        raise ParameterError(f"{KEY} needs the request's repetition_detection")
    sizes = ("max_pattern_size", "min_pattern_size", "min_count")
    return {name: getattr(rule, name) for name in sizes} | {KEY: True}


def spare_while_thinking(request: Request, config: VllmConfig) -> None:
    """Keep the scheduler from ending `request` at a loop inside a think block."""
    _hook_scheduler()
    found = markers(config)
    request.samedraw_markers = found["think_start_ids"], found["think_end_ids"]


@functools.cache  # At the first such request, since the hook is called for every token.
def _hook_scheduler() -> None:
    from vllm.v1.core.sched import scheduler
    from vllm.v1.request import RequestStatus

    def check_stop(stock: Callable[..., bool], request: Request, *args: Any) -> bool:
        status = request.status
        if not stock(request, *args):
            return False
        own = getattr(request, "samedraw_markers", None)
        is_loop = request.status == RequestStatus.FINISHED_REPETITION
        if own and is_loop and _is_thinking(list(request.all_token_ids), *own):
            request.status, request.stop_reason = status, None
            return False
        return True

    hooks.wrap(scheduler, "check_stop", check_stop)


def _is_thinking(history: list[int], start: list[int], end: list[int]) -> bool:
    """Whether the last marker in `history` is the start marker."""
    for stop in range(len(history), 0, -1):
        for marker in (end, start):
            if history[stop - len(marker) : stop] == marker:
                return marker is start
    return False
