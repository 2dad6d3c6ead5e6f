"""The decoding loop that transformers calls in place of its own."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from samedraw.params import SamplingParams, is_greedy
from samedraw.text import Detokenizer
from samedraw.transformers.outer_call import GenerateCall
from samedraw.transformers.padded import check_padded, to_padded
from samedraw.transformers.processors import CONTROLS, is_from_config, split_processors
from samedraw.transformers.rows import Row, overridden, read_rows
from samedraw.transformers.sampler import Sampler
from samedraw.transformers.stopping import Stopping

# Assistants are left out of a custom loop, which changes the speed and not the distribution.
_MODES = ("greedy_search", "sample", "assisted_generation")

RowParams = SamplingParams | Mapping[str, Any]


def generate(
    model: Any,
    input_ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    *,
    sampling_params: RowParams | Sequence[RowParams] | None = None,
    sampling_tokenizer: Any = None,
    runner_options: Mapping[str, Any] | None = None,
    return_padded: bool = False,
    **model_kwargs: Any,
) -> Any:
    """The decoding loop to pass as `custom_generate`. Its keywords are given to `model.generate`.

    `sampling_params` (one, or one for each prompt or returned sequence) replaces the generation
    config's temperature, filters and repetition controls. A dict is read as a request body, whose
    fields that are text need `sampling_tokenizer`. `runner_options` go to `Runner`.

    With `return_dict_in_generate`, the result also has `logprobs`, `finish_reasons` and `errors`.
    `return_padded` adds `padded`, a `PaddedLogprobs`.
    """
    if (mode := generation_config.get_generation_mode().value) not in _MODES:
        raise ValueError(
            f"samedraw samples or decodes greedily, but the generation config asks for {mode}"
        )
    # It comes last and changes no token, so it is applied to the reported scores alone.
    processors = [p for p in logits_processor if type(p).__name__ != "LogitNormalization"]
    call = GenerateCall.find(model, len(input_ids), generation_config.num_return_sequences or 1)
    stopping = Stopping(stopping_criteria, generation_config, input_ids.shape[1])
    if sampling_params is None:
        processors, from_config = split_processors(processors, generation_config)
        rows = [Row(from_config)] * len(input_ids)
    else:
        processors = [p for p in processors if not is_from_config(p, generation_config)]
        rows = read_rows(sampling_params, call, sampling_tokenizer)
        _warn_of_conflicts([row.params for row in rows], call, stopping, generation_config, model)
    params = [stopping.applied_to(row.params) for row in rows]
    if return_padded:
        if not generation_config.return_dict_in_generate:
            raise ValueError("return_padded needs return_dict_in_generate=True")
        if call.is_whisper:
            raise ValueError("Whisper rebuilds the result, so it cannot have return_padded")
        check_padded(params)
    options = runner_options or {}
    if options.get("watermark") and any(p.watermark and is_greedy(p) for p in params):
        warnings.warn("greedy rows carry no watermark", stacklevel=2)

    mask_name = "decoder_attention_mask" if model.config.is_encoder_decoder else "attention_mask"
    prompts = _prompts(input_ids, model_kwargs.get(mask_name))
    texts = {
        index: Detokenizer(sampling_tokenizer, prompts[index], stop, min_tokens=own.min_tokens)
        for index, ((_, stop), own) in enumerate(zip(rows, params, strict=True))
        if stop
    }
    sampler = Sampler(prompts, params, texts, processors, generation_config, options)
    greedy = copy.copy(generation_config)
    greedy.do_sample = False
    result = model._sample(  # The loop whose signature a custom one must follow.
        input_ids,
        logits_processor=type(logits_processor)([sampler]),
        stopping_criteria=stopping.criteria(sampler.finish_reasons),
        generation_config=greedy,
        **(call.loop_arguments | model_kwargs),
    )
    for row, message in sampler.errors.items():
        warnings.warn(f"samedraw ended row {row} early: {message}", RuntimeWarning, stacklevel=2)
    if not generation_config.return_dict_in_generate:
        return result
    if generation_config.output_scores:
        result["scores"] = tuple(sampler.scores[: len(result["scores"])])
    if call.is_whisper:
        from samedraw.transformers.whisper import (
            for_splitting,  # Here, since it needs transformers.
        )

        return for_splitting(result, sampler.logprobs, sampler.finish_reasons, sampler.errors)
    result["logprobs"] = sampler.logprobs
    result["finish_reasons"] = sampler.finish_reasons
    result["errors"] = sampler.errors
    if return_padded:
        steps = result.sequences.shape[1] - input_ids.shape[1]
        result["padded"] = to_padded(sampler.logprobs, params[0], steps, result.sequences.device)
    return result


def _warn_of_conflicts(
    params: list[SamplingParams], call: GenerateCall, stopping: Stopping, config: Any, model: Any
) -> None:
    fields = (field for field, _ in CONTROLS.values())
    for setting in overridden(params, fields, call, config, model.generation_config):
        warnings.warn(f"sampling_params replaces generate's {setting}", stacklevel=3)
    least, most = stopping.min_new_tokens, stopping.max_new_tokens
    for name in ("max_tokens", "min_tokens"):
        if (wanted := max(getattr(p, name) or 0 for p in params)) > most:
            warnings.warn(
                f"sampling_params has {name}={wanted}, but generate ends after {most} new tokens; "
                "raise max_new_tokens",
                stacklevel=3,
            )
    if (shortest := min(p.max_tokens or least for p in params)) < least:
        warnings.warn(
            f"sampling_params has max_tokens={shortest}, which ends a row before generate's "
            f"minimum of {least} new tokens",
            stacklevel=3,
        )


def _prompts(input_ids: torch.Tensor, mask: torch.Tensor | None) -> list[list[int]]:
    """Each row without its padding, which would move the position and feed the penalties."""
    if mask is None or mask.ndim != 2 or input_ids.shape[1] == 0:
        return input_ids.tolist()
    mask = mask[:, -input_ids.shape[1] :].to(input_ids.device, torch.bool)
    return [row[real].tolist() for row, real in zip(input_ids, mask, strict=True)]
