"""Read the sampling fields of a request body or a generation config.

OpenAI, vLLM, SGLang, llama-server and transformers each have their own names. This module only
translates them; `SamplingParams` checks the values.
"""

import itertools
import math
import operator
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from samedraw._brief import brief
from samedraw._codec import Codec
from samedraw.errors import LimitError, ParameterError, ParameterTypeError
from samedraw.fields import FIELDS
from samedraw.request_body import names
from samedraw.request_body.layers import MergedBody, as_text_list, set_once
from samedraw.request_body.names import refusal

# Below the probability of any row's top token, so a filter with this mass keeps one token.
_LEAST_MASS = 1e-9
# Limits on the text in one field, which takes far longer to read than ids do.
_MAX_TEXTS = 10_000
_MAX_CHARACTERS = 200_000
_MAX_BREAKERS = 128  # Each is looked for in the whole vocabulary.
_TOKEN_ID = re.compile("0|-?[1-9][0-9]{0,99}")  # As a key of JSON. Any other key is text.
_LLAMA_NO_SEED = 2**32 - 1  # llama.cpp's -1, which its servers and clients write unsigned.
_RESPONSES_LOGPROBS = "message.output_text.logprobs"


class _Sampler(NamedTuple):
    """One of llama-server's samplers."""

    letter: str
    stage: str | None  # Its name in `filter_order`, or None if it is no filter.
    switches: tuple[str, ...]  # The fields that turn it on.


_LLAMA_SAMPLERS = {
    "penalties": _Sampler(
        "e", None, ("repetition_penalty", "frequency_penalty", "presence_penalty")
    ),
    "dry": _Sampler("d", None, ("dry_multiplier",)),
    "top_n_sigma": _Sampler("s", "top_n_sigma", ("top_n_sigma",)),
    "top_k": _Sampler("k", "top_k", ("top_k",)),
    "typ_p": _Sampler("y", "typical_p", ("typical_p",)),
    "top_p": _Sampler("p", "top_p", ("top_p",)),
    "min_p": _Sampler("m", "min_p", ("min_p",)),
    "xtc": _Sampler("x", "xtc", ("xtc_probability",)),
    "temperature": _Sampler("t", "temperature", ("temperature", "dynatemp_range")),
    # Default chains name these two. They are off, since the fields that turn them on are refused.
    "tfs_z": _Sampler("f", None, ()),
    "adaptive_p": _Sampler("a", None, ()),
}
_SAMPLER_LETTERS = {sampler.letter: name for name, sampler in _LLAMA_SAMPLERS.items()}
_SAMPLER_ALIASES = {
    **dict.fromkeys(("typical_p", "typical", "typ"), "typ_p"),
    "nucleus": "top_p",
    "tfs": "tfs_z",
    "temp": "temperature",
}


def to_fields(
    body: Mapping[str, Any], *, ignore: Iterable[str] = (), tokenizer: Any = None
) -> dict[str, Any]:
    """Return the keyword arguments of `SamplingParams` that `body` asks for.

    Nulls and fields that do not touch sampling are dropped, as are the names in `ignore`, which the
    caller handles itself. Any other field that cannot be honoured raises ValueError. Text needs
    `tokenizer`. A `ChainMap` is read as layers, of which the first overrides the others.
    """
    given = MergedBody(body, {ignore} if isinstance(ignore, str) else set(ignore))
    codec = None if tokenizer is None else Codec.of(tokenizer)
    if "max_completion_tokens" in given:  # OpenAI's newer name wins when a client sends both.
        given.pop("max_tokens", None)
    fields: dict[str, Any] = {}
    for name, value in given.items():
        if (field := names.RENAMED.get(name, name)) in FIELDS:
            set_once(fields, field, value, name)
        elif name in names.REFUSED and not names.is_no_op(name, value):
            raise refusal(name, value, names.REFUSED[name])
    for read in (_read_logprobs, _read_special_values, _read_token_lists, _read_samplers):
        read(given, fields)
    for read_text in (_read_bias, _read_bad_words, _read_breakers):
        read_text(given, fields, codec)
    if not given.flag("penalize_nl", default=True) and _is_on("penalties", fields):
        raise refusal("penalize_nl", False, "the penalties apply to line ends as to any token")
    is_greedy = not given.flag("do_sample", default=True)
    if is_greedy and not given.overrides("temperature", "do_sample"):
        fields["temperature"] = 0.0
    return fields


def _read_special_values(given: MergedBody, fields: dict[str, Any]) -> None:
    """Read the values outside samedraw's ranges to which another engine gives a meaning."""

    def number(name: str) -> float:
        value = fields.get(name)
        return value if isinstance(value, int | float) and value is not False else math.nan

    if number("max_tokens") == -1 or given.get("n_predict") == -2:
        del fields["max_tokens"]
    if number("max_tokens") == 0:
        if not (given.flag("echo") or "prompt_logprobs" in fields):
            raise refusal("max_tokens", 0, "without echo or prompt_logprobs, it must be 1 or more")
        fields["max_tokens"] = 1  # A prompt's scores arrive with a token, which the caller drops.
    if number("top_n_sigma") < 0:
        del fields["top_n_sigma"]
    if number("dry_base") < 1 and not fields.get("dry_multiplier"):
        del fields["dry_base"]
    if number("seed") == _LLAMA_NO_SEED:
        fields["seed"] = -1
    if number("thinking_token_budget") == -1:
        fields["thinking_token_budget"] = None
    if "min_new_tokens" in given and not given.overrides("min_length", "min_new_tokens"):
        fields.pop("min_length", None)  # As in transformers.
    if isinstance(forced := fields.get("forced_eos_token_id"), list) and len(forced) <= 1:
        fields["forced_eos_token_id"] = next(iter(forced), None)
    for name in ("top_p", "typical_p"):
        if number(name) == 0:
            fields[name] = _LEAST_MASS


def _read_logprobs(given: MergedBody, fields: dict[str, Any]) -> None:
    top, asked = given.get("top_logprobs"), given.get("logprobs")
    if isinstance(asked, bool):
        del fields["logprobs"]
    if asked is False and top:
        raise ParameterError(
            f"top_logprobs={brief(top)} needs logprobs to be true, but it is false"
        )
    for name in ("top_logprobs", "n_probs", "top_logprobs_num"):
        if given.get(name):
            set_once(fields, "logprobs", given[name], name)
    if given.flag("return_logprob"):
        fields.setdefault("logprobs", 0)
    is_included = _RESPONSES_LOGPROBS in as_text_list("include", given.get("include") or ())
    if asked is True or (is_included and (asked is None or given.overrides("include", "logprobs"))):
        fields.setdefault("logprobs", 0)
    if given.flag("post_sampling_probs"):
        set_once(fields, "logprobs_mode", "processed_logprobs", "post_sampling_probs")
    if given.flag("echo") and "logprobs" in fields:
        fields.setdefault("prompt_logprobs", fields["logprobs"])


def _pairs(name: str, value: object) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple) and all(
        isinstance(pair, list | tuple) and len(pair) == 2 for pair in value
    ):
        return [(key, bias) for key, bias in value]
    raise ParameterTypeError(
        f"{name} must map token ids to biases or list [id, bias] pairs, got {brief(value)}"
    )


def _read_bias(given: MergedBody, fields: dict[str, Any], codec: Codec | None) -> None:
    pairs = _pairs("logit_bias", fields.pop("logit_bias", ()))
    for sequence, bias in _pairs("sequence_bias", given.get("sequence_bias", ())):
        if not isinstance(sequence, list | tuple) or len(sequence) != 1:
            raise refusal("sequence_bias", sequence, "only sequences of one token can be biased")
        pairs.append((sequence[0], bias))
    # llama-server bans with false.
    pairs = [(_number_or_text(key), -math.inf if bias is False else bias) for key, bias in pairs]
    if codec is not None:
        _check_texts("logit_bias", [key for key, _ in pairs if isinstance(key, str)])
    biases: dict[int, Any] = {}
    for key, bias in pairs:
        if not isinstance(key, str):
            if (token_id := _bias_id(key)) in biases:
                raise ParameterError(f"logit_bias names token {token_id} twice")
            biases[token_id] = bias
    for key, bias in pairs:
        if isinstance(key, str):  # llama-server biases each token of a text, and biases add up.
            for token_id in _text_ids(key, codec):
                biases[token_id] = _sum(biases.get(token_id, 0), bias)
    if biases:
        fields["logit_bias"] = biases


def _bias_id(key: Any) -> int:
    if isinstance(key, list | dict):
        raise ParameterError(f"logit_bias keys must be token ids, got {brief(key)}")
    return _token_id("logit_bias", key)


def _text_ids(text: str, codec: Codec | None) -> set[int]:
    if codec is None or not (token_ids := codec.encode_inside(text)):
        raise ParameterError(f"logit_bias keys must be token ids, got {brief(text)}")
    return set(token_ids)


def _sum(*biases: Any) -> Any:
    for bias in biases:
        if type(bias) is bool or not isinstance(bias, int | float) or not abs(bias) < 2**128:
            return bias  # A ban stays one, and `SamplingParams` refuses what is no number.
    return sum(biases)


def _token_id(field: str, value: Any) -> int:
    """Check an id before it goes in a dict or a set, where huge integers can collide."""
    try:
        token_id = operator.index(value)
    except (TypeError, RuntimeError):  # The second is from a tensor with no values.
        token_id = None
    if token_id is None or isinstance(value, bool):
        raise ParameterTypeError(f"{field} must be {FIELDS[field].allowed}, got {brief(value)}")
    if not 0 <= token_id < 2**31:
        raise ParameterError(
            f"{field} has token id {brief(token_id)}, but ids must be in [0, vocab_size)"
        )
    return token_id


def _check_texts(name: str, texts: Collection[str], most: int = _MAX_TEXTS) -> None:
    if len(texts) > most:
        raise LimitError(f"{name} has {len(texts)} texts, but the limit is {most}")
    if (size := sum(map(len, texts))) <= _MAX_CHARACTERS:
        # A tokenizer that normalises makes up to 18 characters of one.
        counts = Counter(itertools.chain.from_iterable(texts))
        size = sum(n * len(unicodedata.normalize("NFKC", letter)) for letter, n in counts.items())
    if size > _MAX_CHARACTERS:
        raise LimitError(f"{name} has {size} characters, but the limit is {_MAX_CHARACTERS}")


def _number_or_text(key: Any) -> Any:
    return int(key) if isinstance(key, str) and _TOKEN_ID.fullmatch(key) else key


def _listed(source: Mapping[str, Any], name: str) -> list[Any]:
    value = source.get(name, ())
    if isinstance(value, str | Mapping) or not isinstance(value, Iterable):
        raise ParameterTypeError(f"{name} must be a list, got {brief(value)}")
    return list(value)


def _read_token_lists(given: MergedBody, fields: dict[str, Any]) -> None:
    banned = _listed(given, "bad_words_ids") + [[i] for i in _listed(given, "suppress_tokens")]
    if banned:
        fields["bad_words_token_ids"] = _listed(fields, "bad_words_token_ids") + banned
    if "eos_token_id" in given and not fields.get("ignore_eos"):
        eos = given["eos_token_id"]
        stops = _listed(fields, "stop_token_ids")
        eos_ids = eos if isinstance(eos, list | tuple) else [eos]
        # A client can choose integers that collide in a set, but not strings.
        stated = {str(_token_id("stop_token_ids", i)) for i in stops}
        more = [i for i in eos_ids if str(_token_id("stop_token_ids", i)) not in stated]
        fields["stop_token_ids"] = stops + more


def _read_bad_words(given: MergedBody, fields: dict[str, Any], codec: Codec | None) -> None:
    if not (words := as_text_list("bad_words", given.get("bad_words") or ())):
        return
    if codec is None:
        raise refusal("bad_words", words, "text needs a tokenizer; bad_words_token_ids takes ids")
    _check_texts("bad_words", words)
    banned = [token_ids for word in words for token_ids in codec.bad_word_ids(word)]
    fields["bad_words_token_ids"] = _listed(fields, "bad_words_token_ids") + banned


def _read_breakers(given: MergedBody, fields: dict[str, Any], codec: Codec | None) -> None:
    name, is_on = "dry_sequence_breakers", bool(fields.get("dry_multiplier"))
    if not (is_on or codec) or not (breakers := as_text_list(name, given.get(name) or ())):
        return
    if codec is None:
        raise refusal(name, breakers, "text needs a tokenizer; dry_breaker_ids takes ids")
    distinct = dict.fromkeys(breakers)
    _check_texts(name, distinct, _MAX_BREAKERS)
    found = [_token_id("dry_breaker_ids", i) for i in _listed(fields, "dry_breaker_ids")]
    for breaker in distinct:
        size, ids = len(codec.encode_inside(breaker)), codec.ids_containing(breaker)
        if is_on and (size > 1 or not ids):
            fault = f"is {size} tokens" if size > 1 else "is in no token"
            raise refusal(
                name, breakers, f"DRY breaks at single tokens, and {brief(breaker)} {fault}"
            )
        found += ids
    fields["dry_breaker_ids"] = [token_id for token_id, _ in itertools.groupby(sorted(found))]


def _is_on(sampler: str, fields: dict[str, Any]) -> bool:
    switches = _LLAMA_SAMPLERS[sampler].switches
    return any(fields.get(name) not in (None, FIELDS[name].default) for name in switches)


def _sampler_names(given: MergedBody) -> list[str]:
    chain = given["samplers"]
    if not isinstance(chain, str):
        words = _listed(given, "samplers")
    elif chain not in ("temp", "typ") and set(chain) <= _SAMPLER_LETTERS.keys():
        words = [_SAMPLER_LETTERS[letter] for letter in chain]
    else:
        words = chain.replace(";", " ").replace(",", " ").split()
    texts = (word if isinstance(word, str) else brief(word) for word in words)
    spelled = (text.lower().replace("-", "_") for text in texts)
    chosen = [_SAMPLER_ALIASES.get(word, word) for word in spelled]
    for name in chosen:
        if name not in _LLAMA_SAMPLERS:
            raise ParameterError(
                f"samplers names {brief(name)}; allowed: {', '.join(_LLAMA_SAMPLERS)}, "
                f"or their letters {''.join(_SAMPLER_LETTERS)}"
            )
    return chosen


def _read_samplers(given: MergedBody, fields: dict[str, Any]) -> None:
    """Turn llama-server's chain into a filter order. A sampler that is not in the chain is off."""
    if "samplers" not in given:
        return
    chain = _sampler_names(given)
    order: list[str] = []
    for name in chain:
        if stage := _LLAMA_SAMPLERS[name].stage:
            order.append(stage)
        elif order and _is_on(name, fields):
            raise refusal("samplers", given["samplers"], f"{name} always runs before the filters")
    for name, sampler in _LLAMA_SAMPLERS.items():
        if name not in chain:
            # Stated, so that they are off even where the caller has other settings underneath.
            off = (switch for switch in sampler.switches if not given.overrides(switch, "samplers"))
            fields |= {switch: FIELDS[switch].default for switch in off}
    if given.overrides("samplers", "filter_order"):
        del fields["filter_order"]
    if order and not given.overrides("filter_order", "samplers"):
        set_once(fields, "filter_order", order, "samplers")
