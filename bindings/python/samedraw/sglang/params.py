"""Turn an SGLang request, with its `custom_params`, into samedraw's parameters."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from samedraw import SamplingParams
from samedraw._adapter import ExtraControls
from samedraw.errors import ParameterError
from samedraw.params import is_greedy

if TYPE_CHECKING:
    from sglang.srt.managers.req import Req

EXTRAS = ExtraControls("SGLang")

# SGLang measures top-p on the whole distribution, not on what top-k or min-p leave.
_FILTER_ORDER = ("temperature", "top_n_sigma", "top_h", "top_p", "min_p", "top_k")
_PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")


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
    """Whether SGLang's own stage applies the penalties and `min_new_tokens`."""
    mask_params: SamplingParams | None = None
    """Those of a twin request, which draws the same tokens and reports the kept set's logprobs."""


def make_plan(
    req: Req, vocab_size: int, *, is_deterministic: bool = False, max_mask_tokens: int
) -> Plan:
    """Raises ValueError or TypeError for a request that cannot be served as it is written."""
    given = req.sampling_params
    if given.max_new_tokens == 0:
        refuse_controls(req, "max_new_tokens=0")
    extras = _read_controls(req)

    fields: dict[str, Any] = {
        "top_p": given.top_p,
        "min_p": given.min_p,
        "filter_order": _FILTER_ORDER,
        "seed": _seed(req, is_deterministic),
        "logit_bias": {int(token): bias for token, bias in (given.logit_bias or {}).items()},
        "logprobs_mode": "tempered_logprobs",
    }
    if given.top_k == 1:  # SGLang's own spelling of temperature 0.
        fields["temperature"] = 0.0
    else:
        top_k = given.top_k if given.top_k < vocab_size else 0
        fields.update(temperature=given.temperature, top_k=top_k)
    if req.return_logprob:
        fields["logprobs"] = req.logprob.top_logprobs_num
        fields["logprob_token_ids"] = req.logprob.token_ids_logprob or None

    # A penalty in custom_params asks for samedraw's meaning.
    scales_output = given.repetition_penalty != 1 and extras.keys().isdisjoint(
        (*_PENALTIES, "penalty_last_n")
    )
    has_more = bool(extras or given.frequency_penalty or given.presence_penalty or given.logit_bias)
    leaves_penalties = scales_output and has_more
    if not leaves_penalties:
        fields.update({name: getattr(given, name) for name in _PENALTIES})
        if given.min_new_tokens:
            fields.update(
                min_tokens=given.min_new_tokens, stop_token_ids=_stop_ids(req, vocab_size)
            )

    params = SamplingParams(**EXTRAS.merge(fields, extras))
    return Plan(
        params,
        hides_prompt=scales_output and not has_more,
        leaves_penalties=leaves_penalties,
        mask_params=_twin(params, vocab_size, max_mask_tokens)
        if req.return_sampling_mask
        else None,
    )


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


def _seed(req: Req, is_deterministic: bool) -> int | None:
    """SGLang's own choice, on which tensor-parallel ranks agree. There, -1 is a seed too."""
    seed: int | None = req.sampling_params.sampling_seed
    if seed is None:
        seed = 42 if is_deterministic else req.filler_seed
    return None if seed is None else seed % 2**64


def _stop_ids(req: Req, vocab_size: int) -> list[int]:
    ids = {*(req.sampling_params.stop_token_ids or ()), *(req.eos_token_ids or ())}
    if (tokenizer := req.tokenizer) is not None:
        ids.update(tokenizer.additional_stop_token_ids or (), [tokenizer.eos_token_id])
    return sorted(token for token in ids if token is not None and 0 <= token < vocab_size)


def _twin(params: SamplingParams, vocab_size: int, max_mask_tokens: int) -> SamplingParams:
    if is_greedy(params):  # Its processed logprobs would cover every token.
        params = params.replace(temperature=1, top_k=1, keep_ties=False, filter_order=["top_k"])
    is_bounded = 0 < params.top_k <= max_mask_tokens and not params.keep_ties
    # One token beyond the server's limit shows that the set is too long.
    width = params.top_k if is_bounded else max_mask_tokens + 1
    return params.replace(
        logprobs=min(width, vocab_size),
        logprob_token_ids=None,
        logprobs_mode="processed_logprobs",
    )
