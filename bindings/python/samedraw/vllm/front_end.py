"""Hooks in vLLM's Python front end, so that a request is applied in full or refused.

They are installed once in a process, by the first engine there that has samedraw's worker.
"""

from __future__ import annotations

import contextlib
import functools
import pkgutil
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING, Any

from vllm.exceptions import GenerationError, VLLMValidationError

from samedraw._brief import brief
from samedraw.request_body.names import MISSING_CONTROLS, RENAMED, is_no_op
from samedraw.vllm import admission, params, support

if TYPE_CHECKING:
    from vllm.config import VllmConfig

COMPLETION = "vllm.entrypoints.openai.completion.protocol:CompletionRequest"
CHAT = "vllm.entrypoints.openai.chat_completion.protocol:ChatCompletionRequest"
RESPONSES = "vllm.entrypoints.openai.responses.protocol:ResponsesRequest"
TRANSCRIPTION = "vllm.entrypoints.speech_to_text.transcription.protocol:TranscriptionRequest"
TRANSLATION = "vllm.entrypoints.speech_to_text.translation.protocol:TranslationRequest"

# What a body may hold beside vLLM's own fields. The names of OpenAI's and vLLM's fields are left
# out, since an endpoint that lacks one of those is vLLM's concern.
_CONTROLS = frozenset((*params.EXTRAS.names, *MISSING_CONTROLS.split())) - {
    *params.EXTRAS.refused,
    *(name for name, field in RENAMED.items() if field in params.EXTRAS.refused),
    "echo",
    "top_logprobs",
}
# llama-server's names for what vLLM itself does, with vLLM's.
_VLLMS_OWN = {
    "grammar": "structured_outputs",
    "json_schema": "structured_outputs",
    "n_cmpl": "n",
    "n_probs": "logprobs",
}

_max_model_len = 0  # A request's body does not know its engine, but an HTTP server has only one.


def hook(config: VllmConfig) -> None:
    """Install the hooks, for the engine of `config`."""
    global _max_model_len
    _max_model_len = config.model_config.max_model_len
    _install()


@functools.cache
def _install() -> None:
    _wrap("vllm.v1.engine.input_processor:InputProcessor", "process_inputs", _process_inputs)
    for body in (COMPLETION, CHAT, RESPONSES):
        _wrap(body, "to_sampling_params", _to_sampling_params)
    for body in (COMPLETION, CHAT, TRANSCRIPTION, TRANSLATION):
        _wrap(body, "to_beam_search_params", _to_beam_search_params)
    if not support.outputs_carry_errors():
        _wrap("vllm.v1.engine.async_llm:AsyncLLM", "generate", _generate)


def _wrap(path: str, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a class's method with `wrapper`, which takes the original as its first argument."""
    cls = pkgutil.resolve_name(path)
    stock = getattr(cls, name)

    @functools.wraps(stock)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, *args, **kwargs)

    setattr(cls, name, method)


def _process_inputs(stock: Callable[..., Any], processor: Any, *args: Any, **kwargs: Any) -> Any:
    """Check what vLLM has made of the request, in which its bad words have become ids."""
    request = stock(processor, *args, **kwargs)
    if support.is_selected(processor.vllm_config):
        try:
            admission.check_request(request, processor.vllm_config)
        except (TypeError, ValueError) as error:
            raise VLLMValidationError(str(error)) from None
    return request


def _top_level_controls(body: Any) -> dict[str, Any]:
    """The controls that llama.cpp's clients put beside vLLM's fields, and that vLLM would drop."""
    given = {name: value for name, value in (body.model_extra or {}).items() if value is not None}
    for name, field in _VLLMS_OWN.items():
        if name in given and not is_no_op(name, given.pop(name)):
            raise VLLMValidationError(f"{name} cannot be honoured: vLLM's field for it is {field}")
    return {name: value for name, value in given.items() if name in _CONTROLS}


def _max_tokens(body: Any, max_tokens: int, defaults: dict[str, Any] | None) -> int:
    """Apply `n_predict`, which in llama-server replaces `max_tokens`. Below 0 it is no limit."""
    if (wanted := (body.model_extra or {}).get("n_predict")) is None:
        return max_tokens
    if type(wanted) is not int:
        raise VLLMValidationError(f"n_predict must be an integer, got {brief(wanted)}")
    most: int = min((defaults or {}).get("max_tokens") or _max_model_len, _max_model_len)
    return most if wanted < 0 else min(wanted, most)


def _to_sampling_params(
    stock: Callable[..., Any], body: Any, max_tokens: int, defaults: dict[str, Any] | None = None
) -> Any:
    result = stock(body, _max_tokens(body, max_tokens, defaults), defaults)
    if controls := _top_level_controls(body):
        result.extra_args = controls | (result.extra_args or {})
    return result


def _to_beam_search_params(
    stock: Callable[..., Any], body: Any, max_tokens: int, defaults: dict[str, Any] | None = None
) -> Any:
    # vLLM reads the session's id from the body itself.
    if dropped := {*_top_level_controls(body), *(body.vllm_xargs or ())} - {"session_id"}:
        raise VLLMValidationError(
            f"{brief(sorted(dropped))} cannot be combined with use_beam_search, "
            "which builds sampling parameters of its own"
        )
    return stock(body, _max_tokens(body, max_tokens, defaults), defaults)


async def _generate(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
    """Raise a failed request's cause, as vLLM itself does from 0.33 on."""
    async with contextlib.aclosing(stock(*args, **kwargs)) as outputs:
        async for output in outputs:
            for completion in output.outputs:
                if completion.finish_reason == "error" and completion.stop_reason:
                    raise GenerationError(str(completion.stop_reason))
            yield output
