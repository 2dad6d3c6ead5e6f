"""Apply or refuse the fields at the top of an HTTP body that vLLM does not have, and would drop."""

from __future__ import annotations

import dataclasses
from typing import Any

from samedraw import SamplingParams
from samedraw._adapter.extras import check_for_typos
from samedraw._brief import brief
from samedraw.errors import ParameterError, ParameterTypeError
from samedraw.request_body import names
from samedraw.request_body.translate import to_fields
from samedraw.vllm import thinking
from samedraw.vllm.params import EXTRAS

_LENGTH_NAMES = ("max_tokens", *(k for k, field in names.RENAMED.items() if field == "max_tokens"))

# Other engines' names for what vLLM itself does, each with vLLM's name.
_VLLMS_OWN = {
    **dict.fromkeys(("n_cmpl", "num_return_sequences"), "n"),
    **dict.fromkeys(("n_probs", "top_logprobs", "return_logprob", "top_logprobs_num"), "logprobs"),
    **dict.fromkeys(("grammar", "json_schema", "regex", "ebnf"), "structured_outputs"),
    **{f"guided_{kind}": "structured_outputs" for kind in ("json", "regex", "choice", "grammar")},
    **dict.fromkeys(names.WRAPPERS, "vllm_xargs"),
    "eos_token_id": "stop_token_ids",
    **dict.fromkeys(("num_beams", "beam_width"), "use_beam_search"),
    "no_stop_trim": "include_stop_str_in_output",
    "stop_strings": "stop",
}


def _unread(body: Any) -> dict[str, Any]:
    return {name: value for name, value in (body.model_extra or {}).items() if value is not None}


def max_tokens(body: Any, vllms_own: int, most: int) -> int:
    """Read the limit under other engines' names. One below 0 or above `most` becomes `most`."""
    given = {name: value for name, value in _unread(body).items() if name in _LENGTH_NAMES}
    if not given:
        return vllms_own
    for name, value in given.items():
        if type(value) is not int:
            raise ParameterTypeError(f"{name} must be an integer, got {brief(value)}")
    # As in the servers that have them, these two replace max_tokens. Any other names must agree.
    wanted: int | None = given.get("n_predict", given.get("max_completion_tokens"))
    if wanted is None:
        # vLLM fills in a default for its own field, which the client has not stated.
        fields = type(body).model_fields
        for name in fields.keys() & _LENGTH_NAMES:
            if (own := vars(body)[name]) not in (None, fields[name].default):
                given[name] = own
        if len(values := set(given.values())) > 1:
            raise ParameterError(f"max_tokens is given twice: {brief(given)}")
        (wanted,) = values
    return most if wanted < 0 else min(wanted, most)


def top_level_controls(body: Any) -> dict[str, Any]:
    """Return the fields that count as if they were in `vllm_xargs`. Others are left to vLLM."""
    controls, foreign = {}, []
    for name, value in _unread(body).items():
        field = names.RENAMED.get(name, name)
        if field == "max_tokens" or name == "echo":
            continue
        if name in _VLLMS_OWN or (name in names.REFUSED and name not in EXTRAS.checked):
            is_token_zero = name == "eos_token_id" and value == 0
            if is_token_zero or not names.is_no_op(name, value):
                raise _not_read(name, _VLLMS_OWN.get(name))
        elif field in EXTRAS.refused:
            if SamplingParams(**to_fields({name: value})).to_dict():
                raise _not_read(name, EXTRAS.own_fields.get(field), EXTRAS.refused[field])
        elif name in EXTRAS.checked or name == thinking.KEY:
            controls[name] = value
        else:
            foreign.append(name)
    check_for_typos(foreign, "the request")
    return controls | _added_to_rule(vars(body).get("repetition_detection"))


def _added_to_rule(rule: Any) -> dict[str, Any]:
    """Return the keys of `repetition_detection` that vLLM's class lacks."""
    if rule is None:
        return {}
    own = {field.name for field in dataclasses.fields(rule)}
    added = {name: value for name, value in vars(rule).items() if name not in own}
    for name in added.keys() - {thinking.KEY}:
        raise ParameterError(f"unknown key {brief(name)} in repetition_detection")
    return added


def check_beam_search(body: Any) -> None:
    """Refuse any control, since beam search never reads them."""
    # vLLM reads the session's id from the body itself.
    if dropped := {*top_level_controls(body), *(body.vllm_xargs or ())} - {"session_id"}:
        raise ParameterError(
            f"{brief(sorted(dropped))} cannot be combined with use_beam_search, "
            "which builds sampling parameters of its own"
        )


def _not_read(name: str, own: str | None, reason: str | None = None) -> ParameterError:
    if own not in (None, name):
        reason = f"vLLM's field for it is {own}"
    elif own == name or reason is None:
        reason = "this endpoint does not have it"
    return ParameterError(f"{name} cannot be honoured: {reason}")
