"""Turn a vLLM request, with its `vllm_xargs`, into samedraw's parameters."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from samedraw import Runner, SamplingParams, Watermark
from samedraw._adapter import ExtraControls
from samedraw.errors import ParameterError
from samedraw.request_body.translate import to_fields
from samedraw.vllm import support, thinking

if TYPE_CHECKING:
    import torch
    import vllm
    from vllm.config import VllmConfig

_SAME_NAMES = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
    "logit_bias",
    "allowed_token_ids",
    "bad_words_token_ids",
    "thinking_token_budget",
    "trace_decode_token_ids",
)
# The fields that samedraw's worker leaves to vLLM's scheduler and model runners.
_ENGINE_NAMES = ("seed", "max_tokens", "ignore_eos", "prompt_logprobs", "repetition_detection")

EXTRAS = ExtraControls("vLLM")


def make_runner(
    config: VllmConfig,
    max_num_reqs: int,
    device: torch.device | str,
    runner_class: Callable[..., Runner] = Runner,
) -> Runner:
    """Build a runner for the engine's model. vLLM's scheduler does the stopping."""
    # Async scheduling runs ahead of the scheduler, and so past the end of a request.
    run_ahead = 2 * (config.num_speculative_tokens + 1)
    return runner_class(
        config.model_config.get_vocab_size(),
        max_num_reqs,
        device,
        seed=0,  # Never used: the adapters give each request a seed.
        stop=False,
        max_model_len=config.model_config.max_model_len + run_ahead,
        watermark=watermark(config),
        on_nan=support.on_nan(config),
        **thinking.markers(config),
    )


def watermark(config: VllmConfig) -> Watermark | None:
    """The engine's watermark, if it has one."""
    if (settings := config.watermark_config) is None:
        return None
    scope, most = settings.deduplicate_contexts, settings.deduplicate_contexts_max_history
    return Watermark(
        key=settings.key,
        context_width=settings.context_width,
        max_history=0 if scope == "none" else most or -1,
        search_prompt=scope == "all",
        alpha=settings.alpha if settings.algorithm == "dual_key_gumbel" else None,
    )


def _wants_watermark(params: vllm.SamplingParams, settings: Any) -> bool:
    """vLLM clears a greedy request's flag, but a temperature in `vllm_xargs` may yet undo that."""
    is_enforced: bool = getattr(settings, "enforce", False)  # New in 0.34.
    return params.watermarking is not False or params._watermarking_skipped or is_enforced


def to_sampling_params(vllm_params: vllm.SamplingParams, tokenizer: Any = None) -> SamplingParams:
    """Convert a request's parameters, with samedraw's controls in `extra_args`, for a `Runner`.

    Stop strings, grammars and `n` stay with vLLM. So does stopping, under `Runner(stop=False)`.
    Raises ValueError or TypeError for a request that cannot be served.

    Args:
        vllm_params: As the model runner gets them.
        tokenizer: The model's, for bad words and DRY breakers that are still text.
    """
    stop_ids = {*(vllm_params.stop_token_ids or ()), vllm_params.eos_token_id} - {None}
    fields = {
        "stop_token_ids": sorted(stop_ids),
        **_given(vllm_params, _ENGINE_NAMES),
        **_sampling_fields(vllm_params),
    }
    if getattr(vllm_params, "watermarking", None) is not None:
        fields["watermark"] = _wants_watermark(vllm_params, None)
    fields |= _prompt_fields(vllm_params)
    if vllm_params.bad_words and vllm_params.bad_words_token_ids is None:
        # vLLM's front end has not seen this request, and so has not turned them into ids.
        fields |= to_fields({"bad_words": vllm_params.bad_words}, tokenizer=tokenizer)
    return SamplingParams(**EXTRAS.merge(fields, plugins_controls(vllm_params, tokenizer)))


def plugins_controls(
    params: vllm.SamplingParams, tokenizer: Any, room: int | None = None
) -> dict[str, Any]:
    """Read `extra_args` for a plugin's own worker. `room` is what the context leaves for output."""
    if thinking.loop_rule(params):
        raise ParameterError(
            f"{thinking.KEY} needs samedraw's worker: vLLM's own scheduler ends a request at a loop"
        )
    return _with_ending(EXTRAS.read(params.extra_args, lambda: tokenizer), params, room)


def _with_ending(
    controls: dict[str, Any], params: vllm.SamplingParams, room: int | None
) -> dict[str, Any]:
    """Add where and how vLLM will end the request, for the controls that act on its end."""
    if controls.keys() & {"min_length", "exponential_decay_length_penalty"}:
        controls["stop_token_ids"] = sorted(params.all_stop_token_ids)
    if "forced_eos_token_id" in controls:
        limits = (limit for limit in (params.max_tokens, room) if limit is not None)
        controls["max_tokens"] = min(limits, default=None)
    return controls


def _prompt_fields(params: vllm.SamplingParams) -> dict[str, Any]:
    """The fields for prompt logprobs. vLLM's start is the row before the first scored token."""
    fields = _given(params, ("prompt_logprob_token_ids",))
    if start := getattr(params, "prompt_logprob_start", None):
        # Before 0.34, the start applies only to `prompt_logprob_token_ids`.
        if params.prompt_logprobs is not None and support.release() < (0, 34):
            raise ParameterError("prompt_logprob_start cannot be combined with prompt_logprobs")
        fields["prompt_logprob_start"] = start + 1
    return fields


def _given(params: vllm.SamplingParams, names: tuple[str, ...]) -> dict[str, Any]:
    """The fields that are set. An older release lacks some."""
    return {name: value for name in names if (value := getattr(params, name, None)) is not None}


def _sampling_fields(params: vllm.SamplingParams) -> dict[str, Any]:
    """The request's own fields that decide its tokens and their logprobs."""
    fields = _given(params, _SAME_NAMES)
    if params.min_tokens:
        fields.update(
            min_tokens=params.min_tokens, stop_token_ids=sorted(params.all_stop_token_ids)
        )
    if params.logprob_token_ids:
        fields.update(logprobs=0, logprob_token_ids=params.logprob_token_ids)
    elif params.logprobs is not None:
        fields["logprobs"] = params.logprobs
    return fields


def convert(
    params: vllm.SamplingParams, config: VllmConfig, seed: int | None, prompt_len: int
) -> SamplingParams:
    """Return what the worker needs of `params`. Raises ValueError or TypeError if it is bad."""
    model = config.model_config
    fields = _sampling_fields(params) | {"seed": seed, "logprobs_mode": model.logprobs_mode}
    if config.watermark_config is not None:
        fields["watermark"] = _wants_watermark(params, config.watermark_config)
    if fields.get("logprobs") == -1:
        # vLLM wants the whole vocabulary as a top n, in the same table as everyone else's.
        fields["logprobs"] = model.get_vocab_size()
    extras = EXTRAS.read(
        params.extra_args,
        lambda: _tokenizer(model),
        has_processors=support.has_custom_processors(config),
    )
    extras = _with_ending(extras, params, room=max(1, model.max_model_len - prompt_len))
    fields["repetition_detection"] = thinking.loop_rule(params)
    result = SamplingParams(**EXTRAS.merge(fields, extras))

    scores_prompt = (
        params.prompt_logprobs is not None or params.prompt_logprob_token_ids is not None
    )
    if scores_prompt and gives_logits(result.logprobs_mode) != gives_logits(model.logprobs_mode):
        raise ParameterError(
            f"logprobs_mode={result.logprobs_mode!r} cannot be combined with prompt logprobs, "
            f"which follow the server's --logprobs-mode {model.logprobs_mode}"
        )
    if model.return_sampling_mask:
        # vLLM insists on a top_k and a temperature, which bound the set unless extras undo them.
        may_widen = {"temperature", "top_k", "keep_ties", "thinking_params"}
        is_bounded = params.top_k > 0 and may_widen.isdisjoint(extras)
        limit = min(params.top_k, model.get_vocab_size()) if is_bounded else model.get_vocab_size()
        result = result.replace(return_sampling_mask=True, max_kept_tokens=limit)
    return result


def _tokenizer(model_config: Any) -> Any:
    """The model's tokenizer, which vLLM loads once in a process, or None if it runs without one."""
    from vllm.tokenizers import cached_tokenizer_from_config

    return cached_tokenizer_from_config(model_config)


def gives_logits(logprobs_mode: str) -> bool:
    """Whether the mode's values are logits, not logprobs."""
    return logprobs_mode.endswith("_logits")
