"""End a request that is bad or could not be sampled, and no other.

A worker reports a failure by giving no token to a request whose prefill is complete. If it knows
the cause, that list of tokens is a `NoToken`.
"""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.request import RequestStatus

from samedraw.vllm import admission, support, thinking
from samedraw.vllm.failures import FAILED, REFUSED, NoToken

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.outputs import ModelRunnerOutput
    from vllm.v1.request import Request

# For a failure whose cause only another rank knows, or that a plugin's worker does not give.
_UNKNOWN_CAUSE = "no token is left to sample, or the logits hold a NaN"


def Scheduler(vllm_config: VllmConfig, **kwargs: Any) -> Any:
    """Build the scheduler that vLLM would have used, extended to end failed requests."""
    scheduling = copy.copy(vllm_config.scheduler_config)
    scheduling.scheduler_cls = support.additions(vllm_config).get(support.OWN_SCHEDULER_KEY)
    base = scheduling.get_scheduler_cls()
    return type(base.__name__, (_EndsRequests, base), {})(vllm_config=vllm_config, **kwargs)


class _EndsRequests:
    """A mixin for any of vLLM's schedulers. A request's last output leaves with the next step's."""

    requests: dict[str, Any]
    finish_requests: Any
    vllm_config: VllmConfig

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._last_outputs: list[tuple[int, EngineCoreOutput]] = []
        # For each step in flight, the requests that it leaves with more to prefill.
        self._unfinished_prefills: dict[int, set[str]] = {}

    def add_request(self, request: Request) -> None:
        """Check each request here too, since a front end may not be Python, or lack the plugin."""
        # Even a bad request is added, so that a KV connector frees what it holds for it.
        super().add_request(request)  # type: ignore[misc]
        if not support.is_selected(self.vllm_config):  # A plugin's own worker samples.
            return
        try:
            admission.check_request(request, self.vllm_config)
            if request.sampling_params is not None and thinking.loop_rule(request.sampling_params):
                thinking.spare_while_thinking(request, self.vllm_config)
        except (TypeError, ValueError, RuntimeError) as error:
            self._end_request(request.request_id, REFUSED, str(error))

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        step = super().schedule(*args, **kwargs)  # type: ignore[misc]
        requests = self.requests
        if unfinished := {i for i in step.num_scheduled_tokens if requests[i].is_prefill_chunk}:
            self._unfinished_prefills[id(step)] = unfinished
        return step

    def update_from_output(
        self, step: SchedulerOutput, output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        unfinished = self._unfinished_prefills.pop(id(step), set())
        failures = [] if all(output.sampled_token_ids) else self._failures(output, unfinished)
        replies = super().update_from_output(step, output)  # type: ignore[misc]
        for request, num_computed_tokens, cause in failures:
            # After a failed load of the KV cache, vLLM discards the output and goes back.
            if request.num_computed_tokens >= num_computed_tokens:
                self._end_request(request.request_id, FAILED, cause)
        return self._with_last_outputs(replies)

    def _failures(
        self, output: ModelRunnerOutput, unfinished: set[str]
    ) -> list[tuple[Request, int, str]]:
        """Each request that should have a token and has none, with its progress and the cause."""
        failures = []
        for req_id, tokens in zip(output.req_ids, output.sampled_token_ids, strict=True):
            if tokens or req_id in unfinished or (request := self.requests.get(req_id)) is None:
                continue
            # vLLM asserts that a prompt's scores come with a token.
            output.prompt_logprobs_dict.pop(req_id, None)
            getattr(output, "prompt_token_id_logprobs_dict", {}).pop(req_id, None)
            # A step from before a preemption is sampled again once the request has resumed.
            if not getattr(request, "num_stale_output_tokens", 0):
                cause = tokens.cause if isinstance(tokens, NoToken) else _UNKNOWN_CAUSE
                failures.append((request, request.num_computed_tokens, cause))
        return failures

    def _end_request(self, req_id: str, code: str, cause: str) -> None:
        if (request := self.requests.get(req_id)) is None or request.is_finished():
            return
        support.logger.error("Request %s ends with an error: %s", req_id, cause)
        self.finish_requests(req_id, RequestStatus.FINISHED_ERROR)
        output = EngineCoreOutput(
            request_id=req_id,
            new_token_ids=[],
            finish_reason=request.get_finished_reason(),
            stop_reason=cause,
            events=request.take_events(),
            trace_headers=request.trace_headers,
            num_nans_in_logits=request.num_nans_in_logits,
        )
        if support.outputs_carry_errors():
            from vllm.outputs import RequestError

            output.error = RequestError(code=code, message=cause)
        self._last_outputs.append((request.client_index, output))

    def _with_last_outputs(self, replies: dict[int, Any]) -> dict[int, EngineCoreOutputs]:
        for client, output in self._last_outputs:
            reply = replies.setdefault(client, EngineCoreOutputs())
            reply.outputs.append(output)
            # From 0.36 on, one table has the logprobs of all outputs, and a first row for each.
            if (table := getattr(reply, "packed_logprobs", None)) is not None:
                table.cu_num_generated_tokens.append(len(table.logprobs))
        self._last_outputs.clear()
        return replies
