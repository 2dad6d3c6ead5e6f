"""The fields of `SamplingParams` for type checkers. Written by ci/write_parameters.py."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, SupportsFloat, SupportsIndex, TypedDict

from torch import Tensor

LogitsProcessor = Callable[[list[int], list[int], Tensor], Tensor]


class Keywords(TypedDict, total=False):
    """What each field accepts. None stands for its default."""

    temperature: SupportsFloat | None
    top_k: SupportsIndex | None
    top_p: SupportsFloat | None
    min_p: SupportsFloat | None
    seed: SupportsIndex | None
    repetition_penalty: SupportsFloat | None
    frequency_penalty: SupportsFloat | None
    presence_penalty: SupportsFloat | None
    logit_bias: Mapping[int, float] | None
    allowed_token_ids: Iterable[SupportsIndex] | None
    bad_words_token_ids: Iterable[Iterable[SupportsIndex]] | None
    min_tokens: SupportsIndex | None
    max_tokens: SupportsIndex | None
    stop_token_ids: Iterable[SupportsIndex] | None
    ignore_eos: bool | None
    logprobs: SupportsIndex | None
    logprob_token_ids: Iterable[SupportsIndex] | None
    logprobs_mode: str | None
    prompt_logprobs: SupportsIndex | None
    prompt_logprob_start: SupportsIndex | None
    prompt_logprob_token_ids: Iterable[SupportsIndex] | Iterable[Iterable[SupportsIndex]] | None
    thinking_token_budget: SupportsIndex | None
    trace_decode_token_ids: Iterable[SupportsIndex] | None
    repetition_detection: Mapping[str, int] | object | None
    return_sampling_mask: bool | None
    max_kept_tokens: SupportsIndex | None
    return_entropy: bool | None
    logits_processors: Iterable[LogitsProcessor] | None
    penalty_last_n: SupportsIndex | None
    no_repeat_ngram_size: SupportsIndex | None
    no_repeat_ngram_window: SupportsIndex | None
    no_repeat_ngram_exempt_ids: Iterable[SupportsIndex] | None
    dry_multiplier: SupportsFloat | None
    dry_base: SupportsFloat | None
    dry_allowed_length: SupportsIndex | None
    dry_penalty_last_n: SupportsIndex | None
    dry_breaker_ids: Iterable[SupportsIndex] | None
    top_n_sigma: SupportsFloat | None
    typical_p: SupportsFloat | None
    epsilon_cutoff: SupportsFloat | None
    eta_cutoff: SupportsFloat | None
    xtc_probability: SupportsFloat | None
    xtc_threshold: SupportsFloat | None
    dynatemp_range: SupportsFloat | None
    dynatemp_exponent: SupportsFloat | None
    top_p_decay: SupportsFloat | None
    top_p_min: SupportsFloat | None
    top_p_reset_id: SupportsIndex | None
    filter_order: str | Iterable[str] | None
    p_less: bool | None
    keep_ties: bool | None
    top_h: SupportsFloat | None
    watermark: bool | None
    thinking_params: Mapping[str, Any] | None
    min_length: SupportsIndex | None
    begin_suppress_tokens: Iterable[SupportsIndex] | None
    forced_bos_token_id: SupportsIndex | None
    forced_eos_token_id: SupportsIndex | None
    exponential_decay_length_penalty: Sequence[float] | None


class Attributes:
    """What each field reads back as."""

    __slots__ = ()

    temperature: float
    """Divides the logits. Below 1e-5 the request is greedy."""
    top_k: int
    """Keeps the k likeliest tokens. 0 and -1 are off."""
    top_p: float
    """Keeps the fewest likeliest tokens whose probabilities add up to this."""
    min_p: float
    """Keeps the tokens that are at least this fraction as likely as the top one."""
    seed: int | None
    """Fixes the draws. Without it, or with -1, they are new each time, unless the runner has a
    seed."""
    repetition_penalty: float
    """Divides the positive logits, and multiplies the others, of tokens in the prompt or output."""
    frequency_penalty: float
    """Is subtracted from a token's logit once for each time that the output has it."""
    presence_penalty: float
    """Is subtracted from the logit of each token that the output has."""
    logit_bias: dict[int, float] | None
    """Adds a number to the logits of some token ids."""
    allowed_token_ids: list[int] | None
    """Masks every other token."""
    bad_words_token_ids: list[list[int]] | None
    """Token sequences that the output may not contain."""
    min_tokens: int
    """Masks EOS and stop ids until the output is this long."""
    max_tokens: int | None
    """Ends the request when the output is this long."""
    stop_token_ids: list[int] | None
    """Tokens that end the request."""
    ignore_eos: bool
    """Goes on after an EOS token."""
    logprobs: int | None
    """Reports the sampled token's logprob and those of the n likeliest. -1 is the whole
    vocabulary."""
    logprob_token_ids: list[int] | None
    """Reports the logprobs of these tokens."""
    logprobs_mode: str
    """The distribution that reported values come from."""
    prompt_logprobs: int | None
    """Like logprobs, for the prompt's tokens."""
    prompt_logprob_start: int
    """The first prompt token that is scored."""
    prompt_logprob_token_ids: list[int] | list[list[int]] | None
    """Reports the logprobs of these tokens at each scored position of the prompt, or of each one's
    own."""
    thinking_token_budget: int | None
    """Forces the end marker once this many tokens follow an open start marker."""
    trace_decode_token_ids: list[int] | None
    """Tokens that the output starts with, in place of draws, with their true logprobs."""
    repetition_detection: dict[str, int] | None
    """Ends the request when the output ends in min_count copies of a pattern of such a size. With
    end_thinking, such a loop in a think block only closes the block."""
    return_sampling_mask: bool
    """Reports the set of tokens that each token was drawn from."""
    max_kept_tokens: int | None
    """Cuts a reported set to its first so many tokens, and flags it. By default none is cut."""
    return_entropy: bool
    """Reports the entropy, in nats, of the distribution that logprobs_mode names."""
    logits_processors: list[LogitsProcessor] | None
    """Functions (prompt ids, output ids, fp32 row) -> row that run after the built-in edits."""
    penalty_last_n: int | None
    """Makes all three penalties count the last n tokens, prompt included. -1 is all of them."""
    no_repeat_ngram_size: int
    """Masks tokens that would repeat an n-gram of this size. 0 is off."""
    no_repeat_ngram_window: int | None
    """Bans only the n-grams that start within this many tokens of the end."""
    no_repeat_ngram_exempt_ids: list[int] | None
    """Tokens that the n-gram ban never masks."""
    dry_multiplier: float
    """Penalises tokens that would extend a repeat (DRY). 0 is off."""
    dry_base: float
    """Multiplies DRY's penalty for each further token of a repeat."""
    dry_allowed_length: int
    """The length of repeat at which DRY's penalty starts."""
    dry_penalty_last_n: int
    """How many of the last tokens DRY searches. -1 is all of them."""
    dry_breaker_ids: list[int] | None
    """Tokens that end a repeat, and that DRY never penalises."""
    top_n_sigma: float
    """Keeps the logits within this many standard deviations of the top one. 0 is off."""
    typical_p: float
    """Keeps the tokens whose surprise is nearest the entropy, up to this much probability."""
    epsilon_cutoff: float
    """Drops tokens whose probability is below this."""
    eta_cutoff: float
    """Drops tokens whose probability is below min(eta, sqrt(eta) * exp(-entropy))."""
    xtc_probability: float
    """How often XTC drops all but the last of the tokens that reach xtc_threshold."""
    xtc_threshold: float
    """The probability from which XTC counts a token as a top choice."""
    dynatemp_range: float
    """Moves the temperature by up to this much: down for peaked rows, up for flat ones."""
    dynatemp_exponent: float
    """The power of the normalised entropy that sets the dynamic temperature."""
    top_p_decay: float
    """Multiplies top_p after each output token."""
    top_p_min: float
    """Where top_p's decay stops."""
    top_p_reset_id: int | None
    """The token after which top_p's decay starts again."""
    filter_order: str | list[str] | None
    """The order of the filters. Those left out follow in the default order."""
    p_less: bool
    """Keeps the tokens whose probability is at least the sum of all the squared probabilities."""
    keep_ties: bool
    """Makes top_k keep every token that is tied with the k-th, as transformers does."""
    top_h: float | None
    """Keeps the likeliest tokens while their part of the first 100's entropy is at most this."""
    watermark: bool
    """Applies the runner's watermark, if it has one."""
    thinking_params: dict[str, Any] | None
    """A temperature and filters that replace the request's own while a think block is open."""
    min_length: int
    """Masks EOS and stop ids until the prompt and output together are this long."""
    begin_suppress_tokens: list[int] | None
    """Tokens that the output cannot start with."""
    forced_bos_token_id: int | None
    """Is forced as the history's second token, after a decoder's start token."""
    forced_eos_token_id: int | None
    """Is forced as the last token that max_tokens, or else max_model_len, allows."""
    exponential_decay_length_penalty: tuple[int, float] | None
    """(start, factor): after start output tokens, EOS and stop ids grow likelier by that factor."""
