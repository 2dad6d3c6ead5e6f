"""Read the sampling fields of a request body or a generation config.

OpenAI, vLLM, llama-server and transformers each have their own names. This module only
translates them; `SamplingParams` checks the values.
"""

from __future__ import annotations

import difflib
import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

_ENVELOPES = ("extra_body", "vllm_xargs", "extra_args")

_RENAMED = {
    "max_completion_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "max_new_tokens": "max_tokens",
    "n_predict": "max_tokens",
    "min_new_tokens": "min_tokens",
    "repeat_penalty": "repetition_penalty",
    "repeat_last_n": "penalty_last_n",
    "temp": "temperature",
    "typ_p": "typical_p",
}

# Names that need more than a new spelling. Each is read by one of the functions below.
_TRANSLATED = """
    bad_words_ids do_sample dry_sequence_breakers echo eos_token_id n_probs post_sampling_probs
    samplers sequence_bias suppress_tokens top_logprobs
"""

OTHER_NAMES = (*_RENAMED, *_TRANSLATED.split())

MISSING_CONTROLS = """
    begin_suppress_tokens encoder_no_repeat_ngram_size encoder_repetition_penalty
    exponential_decay_length_penalty forced_bos_token_id forced_decoder_ids forced_eos_token_id
    min_keep mirostat tfs_z top_h watermarking_config
"""

# Transport, prompt building, output formatting, and settings of features that are refused below.
_UNRELATED = """
    _commit_hash _from_model_config _original_object_hash add_generation_prompt add_special_tokens
    assistant_confidence_threshold assistant_early_exit assistant_ensemble_weight
    assistant_lookbehind bos_token_id cache_config cache_implementation cache_prompt cache_salt
    chat_template chat_template_kwargs compile_config continue_final_message
    continuous_batching_config decoder_start_token_id detokenize disable_compile diversity_penalty
    documents early_stopping functions guided_decoding_backend guided_whitespace_pattern id_slot
    include include_reasoning include_stop_str_in_output input instructions is_assistant
    kv_transfer_params length_penalty lora low_memory max_cache_len max_length
    max_matching_ngram_size media_io_kwargs messages metadata mirostat_eta mirostat_tau
    mm_processor_kwargs modalities model n_cache_reuse n_discard n_keep num_assistant_tokens
    num_assistant_tokens_schedule num_beam_groups output_attentions output_hidden_states output_kind
    output_logits output_scores pad_token_id parallel_tool_calls prediction prefill_chunk_size
    previous_response_id priority prompt prompt_cache_key prompt_cache_retention prompt_embeds
    prompt_lookup_num_tokens reasoning reasoning_effort reasoning_format remove_invalid_values
    renormalize_logits request_id response_fields return_dict_in_generate return_legacy_cache
    return_progress return_token_ids return_tokens return_tokens_as_token_ids safety_identifier
    service_tier skip_special_tokens spaces_between_special_tokens speculation_type store stream
    stream_options suffix target_lookbehind timings_per_token tools transformers_version
    truncate_prompt_tokens truncation_side trust_remote_code use_cache use_mtp user verbosity
"""

# Names that change the result and that a sampler cannot honour, by the reason for refusing them.
_REFUSED = {
    "add one request per completion, with params.for_completion(i)": (
        "n n_cmpl best_of num_return_sequences"
    ),
    "text needs a tokenizer, so the engine matches it; stop_token_ids takes ids": (
        "stop stop_strings n_indent"
    ),
    "text needs a tokenizer; bad_words_token_ids takes ids": "bad_words",
    "the engine turns it into a grammar_bitmask": (
        "response_format structured_outputs structural_tag grammar json_schema tool_choice "
        "function_call guided_json guided_regex guided_choice guided_grammar"
    ),
    "it is a way of running the model, which is the engine's job": (
        "use_beam_search num_beams penalty_alpha dola_layers guidance_scale force_words_ids "
        "constraints token_healing max_time t_max_predict_ms"
    ),
    "it counts the prompt too; min_tokens counts the output": "min_length",
    "samedraw does not have this control": MISSING_CONTROLS,
}
_REASONS = {name: reason for reason, names in _REFUSED.items() for name in names.split()}

# The values with which a refused name asks for nothing, where those are not the empty ones.
_IDLE_VALUES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("n", "n_cmpl", "best_of", "num_return_sequences", "num_beams"), (1,)),
    **dict.fromkeys(("guidance_scale", "encoder_repetition_penalty", "tfs_z"), (1,)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    "response_format": ({}, {"type": "text"}),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id"), ([],)),
    "min_keep": (0, 1),
    "t_max_predict_ms": (0, -1),
}
_EMPTY_VALUES: tuple[Any, ...] = (0, "", [], (), {})

# llama-server's samplers: each one's filter stage (None for an edit), and the fields that it uses.
_LLAMA_SAMPLERS = {
    "penalties": (None, ("repetition_penalty", "frequency_penalty", "presence_penalty")),
    "dry": (None, ("dry_multiplier",)),
    "top_n_sigma": ("top_n_sigma", ("top_n_sigma",)),
    "top_k": ("top_k", ("top_k",)),
    "typ_p": ("typical_p", ("typical_p",)),
    "top_p": ("top_p", ("top_p",)),
    "min_p": ("min_p", ("min_p",)),
    "xtc": ("xtc", ("xtc_probability",)),
    "temperature": ("temperature", ("temperature", "dynatemp_range")),
}


def to_fields(body: Mapping[str, Any], *, ignore: Iterable[str] = ()) -> dict[str, Any]:
    """Return the keyword arguments of `SamplingParams` that `body` asks for.

    Nulls and fields that do not touch sampling are dropped, as are the names in `ignore`, which the
    caller handles itself. Any other field that cannot be honoured raises ValueError.
    """
    from samedraw.params import FIELDS  # Here, because that module imports this one.

    given = _flatten(body, {ignore} if isinstance(ignore, str) else set(ignore))
    known = {*FIELDS, *OTHER_NAMES}
    for name, value in given.items():
        if name not in known:
            _check_harmless(name, value, known)

    if "max_completion_tokens" in given:  # OpenAI's newer name wins when a client sends both.
        given.pop("max_tokens", None)
    fields: dict[str, Any] = {}
    for name, value in given.items():
        if (field := _RENAMED.get(name, name)) in FIELDS:
            _put(fields, field, _whole(value) if FIELDS[field].kind == "int" else value, name)
    for read in (_read_off_values, _read_logprobs, _read_bias, _read_token_lists, _read_samplers):
        read(given, fields)
    if not _flag(given, "do_sample", default=True):
        fields["temperature"] = 0.0
    if given.get("dry_sequence_breakers") and fields.get("dry_multiplier"):
        reason = "text needs a tokenizer; dry_breaker_ids takes ids"
        raise _refusal("dry_sequence_breakers", given["dry_sequence_breakers"], reason)
    return fields


def _flatten(body: object, ignore: Collection[str], what: str = "a request body") -> dict[str, Any]:
    if not isinstance(body, Mapping):
        raise TypeError(f"{what} must be a JSON object, got {type(body).__name__}")
    flat: dict[str, Any] = {}
    for name, value in body.items():
        if value is None or name in ignore:
            continue
        entries = _flatten(value, ignore, name) if name in _ENVELOPES else {name: value}
        for inner_name, inner_value in entries.items():
            _put(flat, inner_name, inner_value, name)
    return flat


def _put(fields: dict[str, Any], field: str, value: Any, source: str) -> None:
    if field in fields and fields[field] != value:
        raise ValueError(
            f"{field} is given twice: as {fields[field]!r}, and by {source} as {value!r}"
        )
    fields[field] = value


def _whole(value: object) -> object:
    """JSON has one kind of number, and some writers spell 12 as 12.0. Past 2^53 digits are lost."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    return value


def _refusal(name: str, value: object, reason: str) -> ValueError:
    return ValueError(f"{name}={value!r:.60} cannot be honoured: {reason}")


def _check_harmless(name: str, value: object, known: Collection[str]) -> None:
    if name in _REASONS:
        if value not in _IDLE_VALUES.get(name, _EMPTY_VALUES):
            raise _refusal(name, value, _REASONS[name])
    elif name not in _UNRELATED.split():
        nearest = difflib.get_close_matches(str(name).lower(), [*known, *_REASONS], n=1)
        hint = f"; did you mean {nearest[0]!r}?" if nearest else ""
        raise ValueError(f"unknown field {name!r}{hint}")


def _flag(given: Mapping[str, Any], name: str, *, default: bool = False) -> bool:
    value = given.get(name, default)
    if value not in (True, False):
        raise TypeError(f"{name} must be true or false, got {value!r}")
    return bool(value)


def _read_off_values(given: Mapping[str, Any], fields: dict[str, Any]) -> None:
    """Drop what llama-server's clients send for "off" and "no limit"."""
    if fields.get("max_tokens") == -1 or given.get("n_predict") == -2:
        del fields["max_tokens"]
    if fields.get("top_n_sigma") == -1:
        del fields["top_n_sigma"]


def _read_logprobs(given: Mapping[str, Any], fields: dict[str, Any]) -> None:
    top, asked = given.get("top_logprobs"), given.get("logprobs")
    if isinstance(asked, bool):
        del fields["logprobs"]
    if asked is False and top:
        raise ValueError(f"top_logprobs={top!r} needs logprobs to be true, but it is false")
    for name in ("top_logprobs", "n_probs"):
        if given.get(name):
            _put(fields, "logprobs", _whole(given[name]), name)
    if asked is True:
        fields.setdefault("logprobs", 0)
    if _flag(given, "post_sampling_probs"):
        _put(fields, "logprobs_mode", "processed_logprobs", "post_sampling_probs")
    if _flag(given, "echo") and "logprobs" in fields:
        fields.setdefault("prompt_logprobs", fields["logprobs"])


def _pairs(name: str, value: object) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple) and all(
        isinstance(pair, list | tuple) and len(pair) == 2 for pair in value
    ):
        return [(key, bias) for key, bias in value]
    raise TypeError(
        f"{name} must map token ids to biases or list [id, bias] pairs, got {value!r:.60}"
    )


def _read_bias(given: Mapping[str, Any], fields: dict[str, Any]) -> None:
    pairs = _pairs("logit_bias", fields.pop("logit_bias", ()))
    for sequence, bias in _pairs("sequence_bias", given.get("sequence_bias", ())):
        if not isinstance(sequence, list | tuple) or len(sequence) != 1:
            raise _refusal("sequence_bias", sequence, "only sequences of one token can be biased")
        pairs.append((sequence[0], bias))
    biases: dict[Any, Any] = {}
    for key, bias in pairs:
        try:
            token_id = int(key) if isinstance(key, str) else key
            repeated = token_id in biases
        except (TypeError, ValueError):
            raise ValueError(f"logit_bias keys must be token ids, got {key!r}") from None
        if repeated:
            raise ValueError(f"logit_bias names token {token_id} twice")
        biases[token_id] = -math.inf if bias is False else bias  # llama-server bans with false.
    if biases:
        fields["logit_bias"] = biases


def _listed(source: Mapping[str, Any], name: str) -> list[Any]:
    value = source.get(name, ())
    if isinstance(value, str | Mapping) or not isinstance(value, Iterable):
        raise TypeError(f"{name} must be a list, got {value!r:.60}")
    return list(value)


def _read_token_lists(given: Mapping[str, Any], fields: dict[str, Any]) -> None:
    banned = _listed(given, "bad_words_ids") + [[i] for i in _listed(given, "suppress_tokens")]
    if banned:
        fields["bad_words_token_ids"] = _listed(fields, "bad_words_token_ids") + banned
    if "eos_token_id" in given and not fields.get("ignore_eos"):
        eos = given["eos_token_id"]
        stops = _listed(fields, "stop_token_ids")
        eos_ids = eos if isinstance(eos, list | tuple) else [eos]
        fields["stop_token_ids"] = stops + [i for i in eos_ids if i not in stops]


def _read_samplers(given: Mapping[str, Any], fields: dict[str, Any]) -> None:
    """Turn llama-server's chain into a filter order. A sampler that is not in the chain is off."""
    if "samplers" not in given:
        return
    chain = given["samplers"]
    names = chain.split(";") if isinstance(chain, str) else _listed(given, "samplers")
    names = ["typ_p" if name == "typical_p" else str(name) for name in names]
    order: list[str] = []
    for name in names:
        if name not in _LLAMA_SAMPLERS:
            raise ValueError(f"samplers names {name!r}; allowed: {', '.join(_LLAMA_SAMPLERS)}")
        stage, switches = _LLAMA_SAMPLERS[name]
        if stage:
            order.append(stage)
        elif order and any(switch in fields for switch in switches):
            raise _refusal("samplers", chain, f"{name} always runs before the filters")
    for name, (_, switches) in _LLAMA_SAMPLERS.items():
        if name not in names:
            # None, so that they are off even where the caller has other settings underneath.
            fields.update(dict.fromkeys(switches))
    if order:
        _put(fields, "filter_order", order, "samplers")
