"""End a request that could not be sampled, and no other.

`ModelRunnerOutput` has no field for errors, and vLLM's gather of sharded batches would drop a new
one. So a worker reports a failure by giving no token to a request whose prefill is complete.
"""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.request import RequestStatus

from samedraw.vllm.support import OWN_SCHEDULER_KEY, logger

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.outputs import ModelRunnerOutput

NO_TOKEN = "no token could be sampled: the masks leave none, or the worker refused the request"


def Scheduler(vllm_config: VllmConfig, **kwargs: Any) -> Any:
    """Build the scheduler that vLLM would have used, extended to end failed requests."""
    scheduling = copy.copy(vllm_config.scheduler_config)
    additions = vllm_config.additional_config
    scheduling.scheduler_cls = (
        additions.get(OWN_SCHEDULER_KEY) if isinstance(additions, dict) else None
    )
    base = scheduling.get_scheduler_cls()
    return type(base.__name__, (_EndsFailedRequests, base), {})(vllm_config=vllm_config, **kwargs)


class _EndsFailedRequests:
    requests: dict[str, Any]
    finish_requests: Any

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        # For each step in flight, the requests that it leaves with more to prefill.
        self._unfinished_prefills: dict[int, set[str]] = {}

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        step = super().schedule(*args, **kwargs)  # type: ignore[misc]
        requests = self.requests
        if unfinished := {i for i in step.num_scheduled_tokens if requests[i].is_prefill_chunk}:
            self._unfinished_prefills[id(step)] = unfinished
        return step

    def update_from_output(
        self, step: SchedulerOutput, output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        unfinished = self._unfinished_prefills.pop(id(step), ())
        failed = []
        if not all(output.sampled_token_ids):
            rows = zip(output.req_ids, output.sampled_token_ids, strict=True)
            req_ids = [req_id for req_id, tokens in rows if not tokens and req_id not in unfinished]
            failed = self.finish_requests(req_ids, RequestStatus.FINISHED_ERROR)

        replies: dict[int, EngineCoreOutputs] = super().update_from_output(step, output)  # type: ignore[misc]
        for request in failed:
            logger.error("Request %s ends with an error: %s", request.request_id, NO_TOKEN)
            replies.setdefault(request.client_index, EngineCoreOutputs()).outputs.append(
                EngineCoreOutput(
                    request_id=request.request_id,
                    new_token_ids=[],
                    finish_reason=request.get_finished_reason(),
                    stop_reason=NO_TOKEN,
                    events=request.take_events(),
                    trace_headers=request.trace_headers,
                )
            )
        return replies
