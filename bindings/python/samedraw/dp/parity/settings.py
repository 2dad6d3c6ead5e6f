"""The settings of the run's requests. Together they give every parameter an effect."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

THINK_START, THINK_END = 6, 7
THINKING_FIELDS = frozenset(("thinking_token_budget", "thinking_params"))


def favour_last_token(prompt: Sequence[int], output: Sequence[int], row: Tensor) -> Tensor:
    """A logits processor whose result is exact on every device."""
    row[[*prompt, *output][-1]] += 20
    return row


# Among a few tokens the history repeats, which the controls that read it need.
_FEW = {"allowed_token_ids": [8, 9, 10, 11], "temperature": 4, "max_tokens": 16}
_WIDE = {"temperature": 3, "logprobs": 0, "logprobs_mode": "processed_logprobs"}
_REPORTED = _FEW | {"logprobs": 4, "logprobs_mode": "processed_logits"}
_ENDS = {"logit_bias": {2: 30.0}, "stop_token_ids": [2], "max_tokens": 16}

SETTINGS: tuple[dict[str, Any], ...] = (
    {"temperature": 0},
    {"temperature": 0.7, "top_k": 50, "top_p": 0.9},
    {"temperature": 20, "top_p": 0.5},
    {"min_p": 0.05, "return_sampling_mask": True},
    {"return_sampling_mask": True, "max_kept_tokens": 3},
    {"watermark": True, "temperature": 3, "max_tokens": 16},
    _WIDE | {"top_k": 30, "keep_ties": True},
    _WIDE | {"top_n_sigma": 2.0, "top_h": 0.8},
    _WIDE | {"typical_p": 0.6, "dynatemp_range": 1.0, "dynatemp_exponent": 2.0},
    _WIDE | {"epsilon_cutoff": 0.01},
    _WIDE | {"eta_cutoff": 0.1},
    _WIDE | {"p_less": True},
    _WIDE | {"top_p": 0.8, "filter_order": "llama.cpp"},
    _REPORTED | {"xtc_probability": 0.5, "xtc_threshold": 0.2},
    _REPORTED | {"top_p": 0.99, "top_p_decay": 0.5, "top_p_min": 0.6, "top_p_reset_id": 8},
    _REPORTED | {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": 0.25},
    _REPORTED | {"presence_penalty": 2.0, "penalty_last_n": 2},
    _REPORTED | {"dry_multiplier": 0.8, "dry_base": 3.0, "dry_allowed_length": 0},
    _REPORTED
    | {"dry_multiplier": 2.0, "dry_allowed_length": 1}
    | {"dry_penalty_last_n": 6, "dry_breaker_ids": [8]},
    _REPORTED | {"bad_words_token_ids": [[8], [9, 9]], "begin_suppress_tokens": [10]},
    _REPORTED
    | {"no_repeat_ngram_size": 1, "no_repeat_ngram_window": 2, "no_repeat_ngram_exempt_ids": [8]},
    _ENDS | {"min_tokens": 3},
    _ENDS | {"min_length": 9},
    {"stop_token_ids": [2], "exponential_decay_length_penalty": (1, 3.0), "max_tokens": 16},
    {"logit_bias": {0: 30.0}, "ignore_eos": True, "max_tokens": 4},
    {
        "allowed_token_ids": [8, 9],
        "repetition_detection": {"min_pattern_size": 1, "max_pattern_size": 2, "min_count": 2},
        "max_tokens": 16,
    },
    {"forced_bos_token_id": 12, "forced_eos_token_id": 13, "max_tokens": 3},
    {"trace_decode_token_ids": [14, 15, 14], "logprobs": 1},
    {"thinking_token_budget": 2, "max_tokens": 6},
    {"thinking_params": {"temperature": 30, "top_k": 20}},
    {"logits_processors": [favour_last_token]},
    {"logprobs": 5, "return_entropy": True},
    {"logprobs": -1, "top_k": 7, "logprobs_mode": "processed_logprobs"},
    {"logprob_token_ids": [0, 5], "logprobs_mode": "raw_logits"},
    {"prompt_logprobs": 2},
    {"prompt_logprobs": 0, "prompt_logprob_start": 2, "prompt_logprob_token_ids": [1, 5]},
)
