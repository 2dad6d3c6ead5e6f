"""A request's parameters and history, and the rules that need no logits."""

from dataclasses import dataclass, field
from types import SimpleNamespace

DEFAULTS = {
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "seed": None,
    "repetition_penalty": 1.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "logit_bias": None,
    "allowed_token_ids": None,
    "bad_words_token_ids": None,
    "min_tokens": 0,
    "max_tokens": None,
    "stop_token_ids": None,
    "ignore_eos": False,
    "logprobs": None,
    "logprob_token_ids": None,
    "logprobs_mode": "raw_logprobs",
    "prompt_logprobs": None,
    "prompt_logprob_start": 0,
    "prompt_logprob_token_ids": None,
    "thinking_token_budget": None,
    "trace_decode_token_ids": None,
    "repetition_detection": None,
    "return_sampling_mask": False,
    "max_kept_tokens": None,
    "return_entropy": False,
    "logits_processors": None,
    "penalty_last_n": None,
    "no_repeat_ngram_size": 0,
    "no_repeat_ngram_window": None,
    "no_repeat_ngram_exempt_ids": None,
    "dry_multiplier": 0.0,
    "dry_base": 1.75,
    "dry_allowed_length": 2,
    "dry_penalty_last_n": -1,
    "dry_breaker_ids": None,
    "top_n_sigma": 0.0,
    "typical_p": 1.0,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
    "p_less": False,
    "keep_ties": False,
    "top_h": None,
    "watermark": True,
    "xtc_probability": 0.0,
    "xtc_threshold": 0.1,
    "dynatemp_range": 0.0,
    "dynatemp_exponent": 1.0,
    "top_p_decay": 1.0,
    "top_p_min": 1e-6,
    "top_p_reset_id": None,
    "filter_order": None,
    "thinking_params": None,
    "min_length": 0,
    "begin_suppress_tokens": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
}


def ends_with(tokens, suffix):
    return len(suffix) <= len(tokens) and tokens[len(tokens) - len(suffix) :] == list(suffix)


@dataclass
class Request:
    """`params` holds keywords of SamplingParams, and `options` keywords of Runner."""

    params: dict
    prompt: list = field(default_factory=lambda: [0])
    output: list = field(default_factory=list)
    options: dict = field(default_factory=dict)

    @property
    def p(self):
        """Every parameter as it stands for the next token, as an attribute."""
        replaced = self.params.get("thinking_params")
        if not replaced or self.thought is None:
            replaced = {}
        return SimpleNamespace(**{**DEFAULTS, **self.params, **replaced})

    @property
    def thought(self):
        """The tokens of the open think block, or None."""
        start, end = self.options["think_start_ids"], self.options["think_end_ids"]
        seen, thought = [], None
        for token in self.history:
            seen.append(token)
            if thought is not None:
                thought.append(token)
            if thought is not None and ends_with(thought, end):
                thought = None
            elif ends_with(seen, start):
                thought = []
        return thought

    @property
    def history(self):
        return self.prompt + self.output

    @property
    def position(self):
        return (len(self.history) - 1) % 2**32

    @property
    def wants_logprobs(self):
        p = self.p
        return p.logprobs is not None or bool(
            p.logprob_token_ids or p.return_entropy or p.return_sampling_mask
        )

    def after(self, tokens):
        return Request(self.params, self.prompt, self.output + list(tokens), self.options)

    def finish_reason(self):
        p, output = self.p, self.output
        if not self.options.get("stop", True):
            return None
        eos = () if p.ignore_eos else self.options.get("eos_token_ids", ())
        if output and output[-1] in [*eos, *(p.stop_token_ids or ())]:
            return "stop"
        if p.max_tokens is not None and len(output) >= p.max_tokens:
            return "length"
        if len(self.history) >= self.options.get("max_model_len", 2**20):
            return "length"
        if self.ends_thinking_at_loop and self.thought is not None:
            return None
        return "repetition" if self.ends_in_loop(len(output)) else None

    @property
    def ends_thinking_at_loop(self):
        return (self.params.get("repetition_detection") or {}).get("end_thinking", False)

    def ends_in_loop(self, length):
        """Whether the output's first `length` tokens do."""
        output, rule = self.output[:length], self.params.get("repetition_detection")
        return bool(rule) and any(
            size <= len(output) and ends_with(output, output[-size:] * rule["min_count"])
            for size in range(max(rule["min_pattern_size"], 1), rule["max_pattern_size"] + 1)
        )

    def forced_token(self):
        """The id that a control ties to the next position, or None."""
        p, length = self.p, len(self.history)
        most = self.options.get("max_model_len", 2**20)
        if p.max_tokens is not None:
            most = min(most, len(self.prompt) + p.max_tokens)
        if p.forced_eos_token_id is not None and length == most - 1:
            return p.forced_eos_token_id
        return p.forced_bos_token_id if length == 1 else None

    def decayed_top_p(self):
        p, age = self.p, 0
        for token in self.output:
            age = 0 if token == p.top_p_reset_id else age + 1
        return max(min(p.top_p, p.top_p_min), p.top_p * p.top_p_decay**age)

    def closing_token(self):
        """The id that a spent thinking budget, or a loop in a think block, forces next. Or None."""
        budget = self.p.thinking_token_budget
        if (budget is None and not self.ends_thinking_at_loop) or self.thought is None:
            return None
        thought, end, length = self.thought, self.options["think_end_ids"], len(self.output)
        looped = self.ends_thinking_at_loop and any(
            map(self.ends_in_loop, range(max(length - len(thought), 0), length + 1))
        )
        if not looped and (budget is None or len(thought) < budget):
            return None
        phrase = self.options.get("think_closing_ids") or end
        return phrase[max(n for n in range(len(phrase)) if ends_with(thought, phrase[:n]))]
