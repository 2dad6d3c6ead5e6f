"""Hooks in vLLM's Python front end, which check requests, seed completions and count failures.

They are installed once in a process, by the first engine there that has samedraw's worker.
"""

from __future__ import annotations

import contextlib
import functools
import pkgutil
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING, Any

from pydantic.dataclasses import rebuild_dataclass
from vllm.exceptions import GenerationError, VLLMValidationError
from vllm.sampling_params import RepetitionDetectionParams
from vllm.v1.engine import FinishReason

from samedraw import SamplingParams
from samedraw._adapter import Metrics, cause_of, hooks
from samedraw.vllm import admission, bodies, support
from samedraw.vllm.failures import REFUSED

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

_COMPLETION = "vllm.entrypoints.openai.completion.protocol:CompletionRequest"
_CHAT = "vllm.entrypoints.openai.chat_completion.protocol:ChatCompletionRequest"
_RESPONSES = "vllm.entrypoints.openai.responses.protocol:ResponsesRequest"
_TRANSCRIPTION = "vllm.entrypoints.speech_to_text.transcription.protocol:TranscriptionRequest"
_TRANSLATION = "vllm.entrypoints.speech_to_text.translation.protocol:TranslationRequest"

# These belong to the newest engine. A request's body does not know its engine, but an HTTP server
# has only one.
_model: ModelConfig
_metrics: Metrics


def hook(config: VllmConfig) -> None:
    """Install the hooks, for the engine of `config`."""
    global _model, _metrics
    _model = config.model_config
    _metrics = Metrics({"model_name": _model.served_model_name})
    _install()


@functools.cache
def _install() -> None:
    def wrap(path: str, name: str, around: Callable[..., Any]) -> None:
        hooks.wrap(pkgutil.resolve_name(path), name, around)

    wrap("vllm.v1.engine.input_processor:InputProcessor", "process_inputs", _process_inputs)
    wrap("vllm.v1.engine.output_processor:OutputProcessor", "process_outputs", _process_outputs)
    wrap("vllm.v1.engine.parallel_sampling:ParentRequest", "get_child_info", _get_child_info)
    for body in (_COMPLETION, _CHAT, _RESPONSES, _TRANSCRIPTION, _TRANSLATION):
        wrap(body, "to_sampling_params", _to_sampling_params)
    for body in (_COMPLETION, _CHAT, _TRANSCRIPTION, _TRANSLATION):
        wrap(body, "to_beam_search_params", _to_beam_search_params)
    if not support.outputs_carry_errors():
        wrap("vllm.v1.engine.async_llm:AsyncLLM", "generate", _generate)
    _keep_unknown_keys_of_repetition_detection()


def _keep_unknown_keys_of_repetition_detection() -> None:
    """vLLM's class would drop `end_thinking` while a body is parsed, before any hook sees it."""
    RepetitionDetectionParams.__pydantic_config__["extra"] = "allow"
    rebuild_dataclass(RepetitionDetectionParams, force=True)
    for body in (_COMPLETION, _CHAT):
        pkgutil.resolve_name(body).model_rebuild(force=True)


def _checked(check: Callable[..., Any], *args: Any) -> Any:
    """Call `check`, and turn its refusal into a 400."""
    try:
        return check(*args)
    except (TypeError, ValueError) as error:
        _metrics.count_failure("refused")
        raise VLLMValidationError(str(error)) from None


def _process_inputs(stock: Callable[..., Any], processor: Any, *args: Any, **kwargs: Any) -> Any:
    """Check what vLLM has made of the request, in which its bad words have become ids."""
    request = stock(processor, *args, **kwargs)
    if support.is_selected(processor.vllm_config) and request.sampling_params is not None:
        _checked(admission.check_request, request, processor.vllm_config)
        # For `_get_child_info`, since the process may have other engines too.
        request.sampling_params.is_for_samedraw = True
    return request


def _get_child_info(stock: Callable[..., Any], parent: Any, index: int) -> tuple[str, Any]:
    """Derive each completion's seed. With vLLM's seed + i, nearby seeds would share completions."""
    req_id, params = stock(parent, index)
    given = parent.sampling_params
    if given.seed is not None and getattr(given, "is_for_samedraw", False):
        params.seed = SamplingParams(seed=given.seed).for_completion(index).seed
    return req_id, params


def _process_outputs(
    stock: Callable[..., Any],
    processor: Any,
    outputs: list[Any],
    engine_core_timestamp: float | None = None,
    iteration_stats: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    for output in outputs:
        # Of the outputs that end in an error, only samedraw's have a reason.
        if output.finish_reason is FinishReason.ERROR and output.stop_reason:
            _count_failure(processor, output, engine_core_timestamp, iteration_stats)
    return stock(processor, outputs, engine_core_timestamp, iteration_stats, *args, **kwargs)


def _count_failure(processor: Any, output: Any, timestamp: float | None, stats: Any) -> None:
    error = getattr(output, "error", None)
    if error is not None and error.code == REFUSED:
        _metrics.count_failure("refused")
        return
    _metrics.count_failure(cause_of(str(output.stop_reason)))
    state = processor.request_states.get(output.request_id)
    if error is not None and state is not None and state.queue is not None:
        # vLLM takes a request whose error it raises for one that never ran, and would leave it out
        # of its own metrics, such as vllm:corrupted_requests_total.
        processor._update_stats_from_output(state, output, timestamp, stats)
        processor._update_stats_from_finished(state, output.finish_reason, stats)


def _to_sampling_params(
    stock: Callable[..., Any], body: Any, max_tokens: int, defaults: dict[str, Any] | None = None
) -> Any:
    max_tokens = _checked(bodies.max_tokens, body, max_tokens, _most_tokens(defaults))
    result = stock(body, max_tokens, defaults)
    if controls := _checked(bodies.top_level_controls, body):
        result.extra_args = controls | (result.extra_args or {})
    return result


def _to_beam_search_params(
    stock: Callable[..., Any], body: Any, max_tokens: int, defaults: dict[str, Any] | None = None
) -> Any:
    _checked(bodies.check_beam_search, body)
    max_tokens = _checked(bodies.max_tokens, body, max_tokens, _most_tokens(defaults))
    return stock(body, max_tokens, defaults)


def _most_tokens(defaults: dict[str, Any] | None) -> int:
    """As in vLLM, the operator's length is a limit, and the model's own only a default."""
    if _model.generation_config in ("auto", "vllm"):
        limit = _model.override_generation_config.get("max_new_tokens")
    else:
        limit = (defaults or {}).get("max_tokens")
    context: int = _model.max_model_len
    return min(limit or context, context)


async def _generate(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
    """Raise a failed request's cause, as vLLM itself does from 0.33 on."""
    async with contextlib.aclosing(stock(*args, **kwargs)) as outputs:
        async for output in outputs:
            for completion in output.outputs:
                if completion.finish_reason == "error" and completion.stop_reason:
                    raise GenerationError(str(completion.stop_reason))
            yield output
