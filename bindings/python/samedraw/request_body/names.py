"""Every name that a request body or a generation config may hold, by what a sampler does with it.

samedraw's own names are in `fields`. A name is in one table only.
"""

from typing import Any

from samedraw._brief import brief

# Objects whose fields are read as if they stood in the body itself.
WRAPPERS = ("extra_body", "vllm_xargs", "extra_args", "sampling_params", "custom_params")

RENAMED = {
    "max_completion_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "max_new_tokens": "max_tokens",
    "n_predict": "max_tokens",
    "min_new_tokens": "min_tokens",
    "repeat_penalty": "repetition_penalty",
    "repeat_last_n": "penalty_last_n",
    "sampling_seed": "seed",
    "temp": "temperature",
    "token_ids_logprob": "logprob_token_ids",
    "typ_p": "typical_p",
    "watermarking": "watermark",
}

# Names that need more than a new spelling, each with its kind of value, as in `Field.kind`.
TRANSLATED = {
    "bad_words": "texts",
    "bad_words_ids": "token_lists",
    "do_sample": "bool",
    "dry_sequence_breakers": "texts",
    "echo": "bool",
    "eos_token_id": "token_ids",
    "include": "texts",
    "n_probs": "int",
    "penalize_nl": "bool",
    "post_sampling_probs": "bool",
    "return_logprob": "bool",
    "samplers": "samplers",
    "sequence_bias": "sequence_bias",
    "suppress_tokens": "token_ids",
    "top_logprobs": "int",
    "top_logprobs_num": "int",
}
OTHER_NAMES = (*RENAMED, *TRANSLATED)

# They build the prompt or shape the reply. That is nothing to a sampler, but an engine must apply
# or refuse each of them.
FOR_THE_ENGINE = """
    add_generation_prompt add_special_tokens chat_template chat_template_kwargs
    continue_final_message documents forced_decoder_ids functions guided_whitespace_pattern
    image_data include_reasoning include_stop_str_in_output input input_ids instructions lora
    lora_path max_length messages modalities no_stop_trim output_attentions output_hidden_states
    output_logits output_scores previous_response_id prompt prompt_embeds reasoning
    reasoning_effort reasoning_format remove_invalid_values skip_special_tokens suffix text tools
    truncate_prompt_tokens truncation truncation_side verbosity
"""

# They change no token, for the reason that each group gives.
IRRELEVANT = {
    "transport and bookkeeping": """
        _commit_hash _from_model_config _original_object_hash api_key background id_slot
        max_tool_calls metadata model priority request_id rid safety_identifier service_tier slot_id
        store stream stream_interval stream_options transformers_version trust_remote_code user
    """,
    "the form of a server's reply": """
        detokenize output_kind parallel_tool_calls response_fields return_dict_in_generate
        return_legacy_cache return_progress return_token_ids return_tokens
        return_text_in_logprobs return_tokens_as_token_ids spaces_between_special_tokens
        timings_per_token
    """,
    "speed and memory": """
        assistant_confidence_threshold assistant_early_exit assistant_ensemble_weight
        assistant_lookbehind backend_sampling cache_config cache_implementation cache_prompt
        cache_salt speculative.n_max speculative.n_min speculative.p_min
        compile_config continuous_batching_config disable_compile guided_decoding_backend
        is_assistant kv_transfer_params low_memory max_cache_len max_matching_ngram_size
        n_cache_reuse num_assistant_tokens num_assistant_tokens_schedule prediction
        prefill_chunk_size prompt_cache_key prompt_cache_retention prompt_lookup_num_tokens
        speculation_type target_lookbehind use_cache use_mtp
    """,
    "settings of beam search, mirostat, adaptive-p, context shifts and media, which are off": """
        adaptive_decay diversity_penalty early_stopping length_penalty media_io_kwargs mirostat_eta
        mirostat_tau mm_processor_kwargs n_discard n_keep num_beam_groups
    """,
    "ids that no draw uses": "bos_token_id decoder_start_token_id pad_token_id",
    "samedraw always does this": "renormalize_logits",
}

MISSING_CONTROLS = """
    adaptive_target encoder_no_repeat_ngram_size encoder_repetition_penalty
    min_keep mirostat mirostat_mode smoothing_factor tfs tfs_z top_a watermarking_config
"""

# Names that change the result and that a sampler cannot honour, by the reason for refusing them.
_REFUSED = {
    "add one request per completion, with params.for_completion(i)": (
        "n n_cmpl best_of num_return_sequences"
    ),
    "text needs a tokenizer, so the engine matches it; stop_token_ids takes ids": (
        "stop stop_strings stop_regex n_indent"
    ),
    "the engine turns it into a grammar_bitmask": (
        "response_format structured_outputs structural_tag grammar json_schema tool_choice "
        "function_call guided_json guided_regex guided_choice guided_grammar regex ebnf"
    ),
    "it is a way of running the model, which is the engine's job": (
        "use_beam_search num_beams penalty_alpha dola_layers guidance_scale force_words_ids "
        "constraints token_healing max_time t_max_predict_ms beam_width"
    ),
    "prompt_logprobs and prompt_logprob_start ask for a prompt's scores": "logprob_start_len",
    "a function is given as one of logits_processors": "custom_logit_processor",
    "samedraw does not have this control": MISSING_CONTROLS,
}
REFUSED = {name: reason for reason, names in _REFUSED.items() for name in names.split()}

# The values at which a field has no effect. For a field not listed here, they are the empty ones.
_NO_OP_VALUES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("n", "n_cmpl", "best_of", "num_return_sequences"), (1,)),
    **dict.fromkeys(("num_beams", "beam_width"), (1,)),
    **dict.fromkeys(("guidance_scale", "encoder_repetition_penalty", "tfs", "tfs_z"), (1,)),
    **dict.fromkeys(("tool_choice", "function_call", "reasoning_format"), ("none", "auto")),
    "response_format": ({}, {"type": "text"}),
    "min_keep": (0, 1),
    "t_max_predict_ms": (0, -1),
    **dict.fromkeys(("adaptive_target", "logprob_start_len"), (-1,)),
    "include_reasoning": (True,),
    "modalities": ([], ["text"]),
    "truncation": ("disabled",),
    "verbosity": ("medium",),
}
_EMPTY_VALUES: tuple[Any, ...] = (0, "", [], (), {})

# They ask transformers for more tensors in its result, so only its adapter need heed them.
TENSOR_OUTPUTS = ("output_attentions", "output_hidden_states", "output_logits", "output_scores")
COMPLETIONS = ("n", "num_return_sequences", "n_cmpl")
STOP_STRINGS = ("stop", "stop_strings")
INCLUDE_STOP = ("include_stop_str_in_output", "no_stop_trim")
PROMPTS = ("prompt", "text", "messages", "input", "input_ids")
SCHEMAS = ("json_schema", "guided_json", "response_format", "structured_outputs")

# The names of one setting. A layer that has any of them hides all of them in the layers below.
SYNONYMS = [
    *(
        (field, *(name for name in RENAMED if RENAMED[name] == field))
        for field in dict.fromkeys(RENAMED.values())
    ),
    ("logprobs", "top_logprobs", "n_probs", "return_logprob", "top_logprobs_num"),
    ("logprobs_mode", "post_sampling_probs"),
    ("bad_words_token_ids", "bad_words_ids"),
    ("logit_bias", "sequence_bias"),
    ("tools", "functions"),
    ("reasoning_effort", "reasoning"),
    COMPLETIONS,
    STOP_STRINGS,
    INCLUDE_STOP,
    SCHEMAS,
]


def is_no_op(name: str, value: object) -> bool:
    """Whether `value` leaves the result as it would be without `name`."""
    return value in _NO_OP_VALUES.get(name, _EMPTY_VALUES)


def refusal(name: str, value: object, reason: str) -> ValueError:
    """The error for a field that cannot be applied."""
    if name == "watermarking_config":  # It holds a key.
        return ValueError(f"{name} cannot be honoured: {reason}")
    return ValueError(f"{name}={brief(value)} cannot be honoured: {reason}")
