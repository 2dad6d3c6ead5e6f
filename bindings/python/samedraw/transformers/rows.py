"""Reads `sampling_params`, and fills in what each row leaves to the generation config."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from samedraw.errors import ParameterError
from samedraw.fields import FIELDS
from samedraw.params import SamplingParams, is_greedy
from samedraw.request_body.layers import MergedBody, as_text_list
from samedraw.request_body.names import (
    COMPLETIONS,
    STOP_STRINGS,
    TENSOR_OUTPUTS,
    is_no_op,
    refusal,
)
from samedraw.request_body.translate import to_fields
from samedraw.transformers.call import Call
from samedraw.transformers.processors import EDIT_FIELDS, FILTER_FIELDS

_FOR_GENERATE = ("max_length", "remove_invalid_values", "forced_decoder_ids", *TENSOR_OUTPUTS)
# Like a seed, these affect only a random draw, so a row that sets one means to sample.
_FOR_SAMPLING = {
    *FILTER_FIELDS,
    "top_n_sigma",
    "xtc_probability",
    "dynatemp_range",
    "p_less",
}


class Row(NamedTuple):
    params: SamplingParams
    stop: tuple[str, ...] = ()
    do_sample: bool = False  # A dict may say so, and leave the temperature to the config.


def read_rows(given: Any, num_prompts: int, copies: int, tokenizer: Any) -> list[Row]:
    """Return a row for each returned sequence. Each prompt returns `copies` sequences.

    `given` is one entry for all, or a list with an entry for each prompt or for each sequence.
    One entry's seed is spread over all the sequences that it serves.
    """
    is_list = isinstance(given, list | tuple)
    entries = [_read(entry, tokenizer) for entry in (given if is_list else [given])]
    total = num_prompts * copies
    if is_list and len(entries) not in (num_prompts, total):
        raise ValueError(f"sampling_params has {len(entries)} entries for {num_prompts} prompts")
    rows = []
    for entry in entries:
        for index in range(total // len(entries)):
            seed = entry.params.for_completion(index).seed
            params = entry.params.for_completion(index % copies).replace(seed=seed)
            rows.append(entry._replace(params=params) if index else entry)
    return rows


def _read(entry: object, tokenizer: Any) -> Row:
    if isinstance(entry, SamplingParams):
        row = Row(entry)
    elif isinstance(entry, Mapping):
        given = MergedBody(entry)
        for name in given.keys() & _FOR_GENERATE:
            if not is_no_op(name, given[name]):
                raise refusal(name, given[name], "give it to generate, not in sampling_params")
        if (n := given.one_of(COMPLETIONS, 1)) != 1:
            raise refusal("n", n, "give num_return_sequences to generate instead")
        if any(given[name] == 0 for name in given.names_of("max_tokens")):
            raise refusal("max_tokens", 0, "generate always makes a token; use samedraw.score")
        stop = as_text_list("stop", given.one_of(STOP_STRINGS, ()))
        if stop and tokenizer is None:
            raise refusal("stop", stop, "text needs sampling_tokenizer")
        params = SamplingParams.from_dict(entry, ignore=STOP_STRINGS, tokenizer=tokenizer)
        row = Row(params, (*stop,), given.flag("do_sample"))
    else:
        raise TypeError(
            f"sampling_params must be SamplingParams, a dict or a list of them, got {entry!r}"
        )
    if row.params.prompt_logprobs is not None or row.params.prompt_logprob_token_ids:
        raise ValueError("generate keeps no prompt logits for prompt_logprobs; use samedraw.score")
    return row


def with_defaults(row: Row, edits: dict[str, Any], config: Any, stated: set[str]) -> SamplingParams:
    """The row's parameters, with `edits` and the config's filters where it has none of its own."""
    params, own = row.params, row.params.fields_set
    if "temperature" in own:
        samples = not is_greedy(params)
    elif row.do_sample or config.do_sample:
        samples = True
    else:
        means_to = params.seed is not None or not own.isdisjoint(_FOR_SAMPLING)
        samples = means_to and "do_sample" not in stated
    filters = {
        name: value
        for name in (FILTER_FIELDS if samples or params.thinking_params else ())
        if name not in own and (value := getattr(config, name)) not in (None, FIELDS[name].default)
    }
    if "top_k" not in stated:
        filters.pop("top_k", None)
    defaults = to_fields(edits | filters | ({} if samples else {"temperature": 0}))
    if filters.keys() - {"temperature"}:
        defaults |= {"filter_order": "transformers", "keep_ties": "top_k" in filters}
    return params.replace(**{name: value for name, value in defaults.items() if name not in own})


def check_conflicts(rows: list[Row], call: Call) -> None:
    """Refuse a keyword of the call that every row replaces, since it would then be ignored."""

    def replaces(params: SamplingParams, name: str, value: Any) -> bool:
        if name == "do_sample":
            return "temperature" in params.fields_set and is_greedy(params) == bool(value)
        if name not in params.fields_set:
            return False
        if name == "top_k":  # 0 and -1 are both off.
            return bool(max(params.top_k, 0) != value)
        if name == "temperature" and isinstance(value, tuple):  # Whisper's, to fall back on.
            return True
        return bool(getattr(params, name) != getattr(SamplingParams.from_dict({name: value}), name))

    if call.keywords.get("do_sample") is False and all(
        row.do_sample and "temperature" not in row.params.fields_set for row in rows
    ):
        raise ParameterError(
            "generate's do_sample=False conflicts with do_sample=True in sampling_params; "
            "set it in one place"
        )
    filters = () if call.keywords.get("do_sample") is False else FILTER_FIELDS
    for name in ("do_sample", *filters, *EDIT_FIELDS):
        value = call.keywords.get(name)
        if value is not None and all(replaces(row.params, name, value) for row in rows):
            field = "temperature" if name == "do_sample" else name
            raise ParameterError(
                f"generate's {name}={value!r} conflicts with {field}="
                f"{getattr(rows[0].params, field)!r} in sampling_params; set it in one place"
            )
