"""The decoding loop that transformers calls in place of its own."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from samedraw.errors import ParameterError
from samedraw.params import SamplingParams, is_greedy
from samedraw.text import Codec, Detokenizer
from samedraw.transformers import whisper
from samedraw.transformers.call import Call
from samedraw.transformers.padded import check_padded, to_padded
from samedraw.transformers.processors import split_processors
from samedraw.transformers.rows import check_conflicts, read_rows, with_defaults
from samedraw.transformers.sampler import Sampler
from samedraw.transformers.stopping import Stopping

# transformers gives a custom loop no assistant model. That changes the speed, not the distribution.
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

    `sampling_params` is one for all, or one for each prompt or returned sequence. A field that it
    leaves unset comes from the call, and then from the model's saved config. A dict is read as a
    request body, whose fields that are text need `sampling_tokenizer`. `runner_options` go to
    `Runner`.

    With `return_dict_in_generate`, the result also has `logprobs`, `finish_reasons` and `errors`.
    Without it, a row that fails raises RuntimeError. `return_padded` adds `padded`, a
    `PaddedLogprobs`.
    """
    config, options = generation_config, runner_options or {}
    if (mode := config.get_generation_mode().value) not in _MODES:
        raise ValueError(
            f"samedraw samples or decodes greedily, but the generation config asks for {mode}"
        )
    call, segment = Call.of(config), whisper.Segment.of(config)
    model_kwargs.pop("tokenizer", None)  # Only `stop_strings` needed it, before this call.
    codec = None if sampling_tokenizer is None else Codec.of(sampling_tokenizer)
    num_rows, prompt_len = input_ids.shape

    copies = segment.copies if segment else config.num_return_sequences or 1
    num_prompts = segment.num_prompts if segment else num_rows // copies
    given = SamplingParams() if sampling_params is None else sampling_params
    all_rows = read_rows(given, num_prompts, copies, codec)
    check_conflicts(all_rows, call)
    row_numbers = segment.rows(num_rows) if segment else range(num_rows)
    rows = [all_rows[number] for number in row_numbers]

    row_fields = {name for row in all_rows for name in row.params.fields_set}
    processors = split_processors(logits_processor, config, row_fields)
    stopping = Stopping(stopping_criteria, config, call, prompt_len)
    # transformers' default top-k of 50 applies only to a call without `sampling_params`.
    stated = call.stated | {"top_k"} if sampling_params is None else call.stated
    params = [
        stopping.applied_to(with_defaults(row, processors.edits, config, stated)) for row in rows
    ]
    if return_padded:
        if not config.return_dict_in_generate:
            raise ValueError("return_padded needs return_dict_in_generate=True")
        if segment:
            raise ValueError("Whisper rebuilds the result, so it cannot have return_padded")
        check_padded(params)
    if options.get("watermark") is not None:
        _check_markable(params)

    mask_name = "decoder_attention_mask" if model.config.is_encoder_decoder else "attention_mask"
    prompts = _prompts(input_ids, model_kwargs.get(mask_name))
    texts = {
        index: Detokenizer(codec, prompts[index], row.stop, min_tokens=own.min_tokens)
        for index, (row, own) in enumerate(zip(rows, params, strict=True))
        if row.stop
    }
    has_errors = config.return_dict_in_generate and not (
        segment and whisper.may_drop_fields(config)
    )
    sampler = Sampler(
        prompts,
        params,
        texts,
        processors,
        config,
        options,
        num_token_ids=None if codec is None else codec.num_ids,
        ends_at_error=not has_errors,
    )
    greedy = copy.copy(config)
    greedy.do_sample = False
    greedy.max_length = prompt_len + max(own.max_tokens or 0 for own in params)
    if segment:  # Whisper's decoder has no further positions.
        greedy.max_length = min(greedy.max_length, model.config.max_target_positions)
    _grow_static_cache(model, config, greedy.max_length, num_rows, model_kwargs)
    result = model._sample(  # The loop whose signature a custom one must follow.
        input_ids,
        logits_processor=type(logits_processor)([sampler]),
        stopping_criteria=stopping.criteria(sampler.finish_reasons, greedy.max_length),
        generation_config=greedy,
        **model_kwargs,
    )
    if sampler.errors and not has_errors:
        row, message = min(sampler.errors.items())
        raise RuntimeError(f"samedraw cannot sample row {row_numbers[row]}: {message}")
    if not config.return_dict_in_generate:
        return result
    if config.output_scores:
        result["scores"] = tuple(sampler.scores[: len(result["scores"])])
    if segment:
        whisper.add_fields(result, sampler.logprobs, sampler.finish_reasons, sampler.errors)
        return result
    result["logprobs"] = sampler.logprobs
    result["finish_reasons"] = sampler.finish_reasons
    result["errors"] = sampler.errors
    if return_padded:
        steps = result.sequences.shape[1] - prompt_len
        result["padded"] = to_padded(sampler.logprobs, params[0], steps, result.sequences.device)
    return result


def _check_markable(params: list[SamplingParams]) -> None:
    for row, own in enumerate(params):
        if own.watermark and is_greedy(own):
            raise ParameterError(
                f"row {row} is greedy, so it cannot carry the runner's watermark; give "
                "do_sample=True, or opt it out with watermark=False in sampling_params"
            )


def _grow_static_cache(
    model: Any, config: Any, max_length: int, num_rows: int, model_kwargs: dict[str, Any]
) -> None:
    """A static cache is sized for the config's length, which a row's `max_tokens` may exceed."""
    if max_length > config.max_length and "static" in (config.cache_implementation or ""):
        embeds = model_kwargs.get("inputs_embeds")
        length = max_length + (0 if embeds is None else embeds.shape[1])
        model_kwargs.pop("cache", None)
        batch_size = num_rows // (config.num_return_sequences or 1)
        model._prepare_cache_for_generation(
            config, model_kwargs, config.get_generation_mode(), batch_size, length
        )


def _prompts(input_ids: torch.Tensor, mask: torch.Tensor | None) -> list[list[int]]:
    """Each row without its padding, which would move the position and feed the penalties."""
    if mask is None or mask.ndim != 2 or input_ids.shape[1] == 0:
        return input_ids.tolist()
    mask = mask[:, -input_ids.shape[1] :].to(input_ids.device, torch.bool)
    return [row[real].tolist() for row, real in zip(input_ids, mask, strict=True)]
