"""Turn an SGLang request, with its `custom_params`, into samedraw's parameters."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from samedraw import SamplingParams, derive_seed
from samedraw._adapter import ExtraControls
from samedraw.errors import ParameterError
from samedraw.params import is_greedy

if TYPE_CHECKING:
    from sglang.srt.managers.req import Req

EXTRAS = ExtraControls("SGLang")

# SGLang measures top-p on the whole distribution, not on what top-k or min-p leave.
_FILTER_ORDER = ("temperature", "top_n_sigma", "top_h", "top_p", "min_p", "top_k")
_PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")
_RAW_MODES = ("raw_logprobs", "raw_logits")
_ACT_ON_STOP_IDS = ("min_tokens", "min_length", "exponential_decay_length_penalty")

_BUDGETS: weakref.WeakKeyDictionary[Req, int | None] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Plan:
    """How a request is served.

    SGLang's repetition penalty counts the output only, and comes after the other two penalties and
    before the bias. samedraw's counts the prompt too, and comes at another place. The two agree if
    it is the only edit and the runner is not shown the prompt. Otherwise SGLang applies it.
    """

    params: SamplingParams
    hides_prompt: bool = False
    leaves_penalties: bool = False
    """Whether SGLang's own code applies the penalties and `min_new_tokens`."""
    mask_params: SamplingParams | None = None
    """The parameters of its twin: a second request that draws alike, and reports the kept sets."""


def make_plan(
    req: Req,
    vocab_size: int,
    *,
    is_deterministic: bool = False,
    is_marked: bool = False,
    max_mask_tokens: int,
) -> Plan:
    """Raises ValueError or TypeError for a request that cannot be served as it is written."""
    given = req.sampling_params
    # With n above 1, SGLang itself sends the prompt ahead with max_new_tokens=0, to cache it.
    if given.max_new_tokens == 0 and given.n == 1:
        refuse_controls(req, "max_new_tokens=0")
    extras = _read_controls(req)

    fields: dict[str, Any] = {
        "top_p": given.top_p,
        "min_p": given.min_p,
        "filter_order": _FILTER_ORDER,
        "seed": _seed(req, is_deterministic),
        "logit_bias": {int(token): bias for token, bias in (given.logit_bias or {}).items()},
        "logprobs_mode": "tempered_logprobs",
        "watermark": is_marked,
        **_temperature_and_top_k(given, extras, vocab_size),
    }
    if req.return_logprob:
        fields["logprobs"] = req.logprob.top_logprobs_num
        fields["logprob_token_ids"] = req.logprob.token_ids_logprob or None

    # A penalty in custom_params asks for samedraw's meaning.
    scales_output = given.repetition_penalty != 1 and extras.keys().isdisjoint(
        (*_PENALTIES, "penalty_last_n")
    )
    edits = given.frequency_penalty or given.presence_penalty or given.logit_bias
    # A watermark's context reaches into the prompt.
    has_more = bool(extras.keys() - {"logprobs_mode"} or edits or is_marked)
    leaves_penalties = scales_output and has_more
    if leaves_penalties and req.return_logprob and extras.get("logprobs_mode") in _RAW_MODES:
        raise ParameterError(
            f"{extras['logprobs_mode']} would include this request's penalties, which SGLang "
            "applies first; give repetition_penalty in custom_params, where it counts the prompt"
        )
    if not leaves_penalties:
        fields.update({name: getattr(given, name) for name in _PENALTIES})
        fields["min_tokens"] = given.min_new_tokens

    fields = EXTRAS.merge(fields, extras)
    if any(fields.get(name) for name in _ACT_ON_STOP_IDS):
        fields["stop_token_ids"] = _stop_ids(req, vocab_size)
    if fields.get("forced_eos_token_id") is not None:
        fields["max_tokens"] = _BUDGETS.get(req, given.max_new_tokens) or None
    if "top_k" in (thinking := fields.get("thinking_params") or {}) and not fields["temperature"]:
        # A greedy request asks to sample inside the block.
        fields["thinking_params"] = {"temperature": given.temperature, **thinking}
    params = SamplingParams(**fields)
    if given.n > 1 and not is_greedy(params):
        _refuse_equal_completions(given, is_deterministic, is_marked)
    return Plan(
        params,
        hides_prompt=scales_output and not has_more,
        leaves_penalties=leaves_penalties,
        mask_params=_twin(params, vocab_size, max_mask_tokens)
        if req.return_sampling_mask
        else None,
    )


def note_budget(req: Req) -> None:
    """Keep a request's `max_new_tokens`, which a prefill server is about to lower to 1."""
    _BUDGETS.setdefault(req, req.sampling_params.max_new_tokens)


def refuse_controls(req: Req, mode: str) -> None:
    """Raise if a request that SGLang serves without its sampler has samedraw's controls."""
    if extras := _read_controls(req):
        raise ParameterError(
            f"{', '.join(extras)} in custom_params cannot be honoured: "
            f"with {mode}, SGLang does not call the sampler"
        )


def _read_controls(req: Req) -> dict[str, Any]:
    return EXTRAS.read(
        req.sampling_params.custom_params,
        lambda: req.tokenizer,
        has_processors=req.custom_logit_processor is not None,
    )


def _temperature_and_top_k(given: Any, extras: dict[str, Any], vocab_size: int) -> dict[str, Any]:
    """SGLang spells temperature 0 as top_k 1 at temperature 1, and takes any top_k 1 as greedy."""
    is_literal = given.temperature != 1 and not extras.keys().isdisjoint(("temperature", "top_k"))
    if given.top_k == 1 and not is_literal:
        return {"temperature": 0.0}
    return {
        "temperature": given.temperature,
        "top_k": given.top_k if given.top_k < vocab_size else 0,
    }


def _seed(req: Req, is_deterministic: bool) -> int:
    """Return the seed that SGLang would use, on which all ranks agree. In SGLang -1 is a seed."""
    seed: int | None = req.sampling_params.sampling_seed
    if seed is None:
        seed = 42 if is_deterministic else req.filler_seed
    # A request that the scheduler built itself has no filler seed.
    return derive_seed(req.rid) if seed is None else seed % 2**64


def _refuse_equal_completions(given: Any, is_deterministic: bool, is_marked: bool) -> None:
    if is_marked:
        raise ParameterError(
            f"n={given.n} completions would be equal under SGLang's watermark, in which the seed "
            'has no part; send "watermark": {"enabled": false}, or n=1'
        )
    if is_deterministic and given.sampling_seed is None:
        raise ParameterError(
            f"n={given.n} completions would be equal, since --enable-deterministic-inference "
            "gives each the seed 42; send a seed, from which each gets its own"
        )


def _stop_ids(req: Req, vocab_size: int) -> list[int]:
    ids = {*(req.sampling_params.stop_token_ids or ()), *(req.eos_token_ids or ())}
    if (tokenizer := req.tokenizer) is not None:
        ids.update(tokenizer.additional_stop_token_ids or (), [tokenizer.eos_token_id])
    return sorted(token for token in ids if token is not None and 0 <= token < vocab_size)


def _twin(params: SamplingParams, vocab_size: int, max_mask_tokens: int) -> SamplingParams:
    """Ask for enough top processed logprobs to cover the kept set, in a think block or outside."""
    thinking: Any = params.thinking_params or {}
    own = params.replace(thinking_params=None)
    outside, inside = _filters_of_twin(own), _filters_of_twin(own.replace(**thinking))
    # One token beyond the server's limit shows that the set is too long.
    width = max(
        filters["top_k"]
        if 0 < filters["top_k"] <= max_mask_tokens and not filters["keep_ties"]
        else max_mask_tokens + 1
        for filters in (outside, inside)
    )
    return params.replace(
        **outside,
        thinking_params=thinking | inside if thinking else None,
        logprobs=min(width, vocab_size),
        logprob_token_ids=None,
        logprobs_mode="processed_logprobs",
    )


def _filters_of_twin(params: SamplingParams) -> dict[str, Any]:
    only_top = {"temperature": 1, "top_k": 1, "keep_ties": False, "filter_order": ["top_k"]}
    # A greedy request's processed logprobs would cover every token.
    return only_top if is_greedy(params) else {name: getattr(params, name) for name in only_top}
