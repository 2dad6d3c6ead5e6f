"""Flattens a request body, checks its names, and merges it over the bodies that it overrides.

Layers are merged as they were written. Translating each one first would lose values that only
mean "off", and settings that depend on each other across layers.
"""

import contextlib
import difflib
import json
from collections import ChainMap
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from samedraw._brief import brief
from samedraw.errors import LimitError, ParameterError, ParameterTypeError
from samedraw.fields import FIELDS
from samedraw.request_body import names

_SUGGESTED = (*FIELDS, *names.RENAMED, *names.TRANSLATED, *names.REFUSED)
_KNOWN = {*_SUGGESTED, *" ".join([names.FOR_THE_ENGINE, *names.IRRELEVANT.values()]).split()}
_QUOTABLE = {*_KNOWN, *names.WRAPPERS}
# transformers saves a generation config with these. A model may add keys of its own to one.
_CONFIG_KEYS = {"transformers_version", "_from_model_config"}
_TYPO_SIMILARITY = 0.85
# Each is compared with every known name, to catch a misspelling.
_MAX_FOREIGN_NAMES = 256
_MAX_WRAPPER_DEPTH = 16
_KINDS = {name: FIELDS[names.RENAMED.get(name, name)].kind for name in (*FIELDS, *names.RENAMED)}
_KINDS |= names.TRANSLATED
_OTHER_COLLECTIONS = (
    "thinking_params",
    "length_penalty",
    "logit_bias",
    "sequence_bias",
    "filter_order",
    "samplers",
    "repetition_detection",
)


class MergedBody(dict[str, Any]):
    """The fields in effect in a body, or a `ChainMap` of bodies, under their original names.

    Nulls and the names in `ignore` are left out, and an unknown name raises ValueError.
    """

    def __init__(self, body: Mapping[str, Any], ignore: Collection[str] = ()) -> None:
        self._priorities: dict[str, int] = {}
        for priority, given in enumerate(body.maps[::-1] if isinstance(body, ChainMap) else [body]):
            layer = _known_fields(flatten(given, ignore))
            had_logprobs = self.get("logprobs", False) is not False
            for group in names.SYNONYMS:
                stated = layer.keys() & group
                # OpenAI's `logprobs: true` and `top_logprobs` may come from different layers.
                if stated and not (stated == {"logprobs"} and layer["logprobs"] is True):
                    for name in group:
                        self.pop(name, None)
                if stated == {"top_logprobs"} and had_logprobs:
                    layer["logprobs"] = True
            self.update(layer)
            self._priorities |= dict.fromkeys(layer, priority)

    def names_of(self, field: str) -> list[str]:
        """The names under which `field` is given."""
        return [name for name in self if names.RENAMED.get(name, name) == field]

    def overrides(self, field: str, name: str) -> bool:
        """Whether `field`, under any of its names, is set in a higher layer than `name` is."""
        priorities = (self._priorities[key] for key in self.names_of(field))
        return name in self and any(priority > self._priorities[name] for priority in priorities)

    def integer(self, name: str, *, least: int) -> int | None:
        value = as_integers(self.get(name))
        if value is not None and (type(value) is not int or value < least):
            raise ParameterError(f"{name} must be an integer, {least} or more, got {brief(value)}")
        return value

    def flag(self, name: str, *, default: bool = False) -> bool:
        value = self.get(name, default)
        if value not in (True, False):
            raise ParameterTypeError(f"{name} must be true or false, got {brief(value)}")
        return bool(value)

    def one_of(self, synonyms: Iterable[str], default: Any = None) -> Any:
        """The value of a setting that has several names."""
        found: dict[str, Any] = {}
        given = [name for name in synonyms if name in self]
        for name in given:
            set_once(found, given[0], self[name], name)
        return next(iter(found.values()), default)


def flatten(
    body: object, ignore: Collection[str], what: str = "a request body", depth: int = 0
) -> dict[str, Any]:
    """Return a body's fields, together with those inside `extra_body` and its like."""
    if depth > _MAX_WRAPPER_DEPTH:
        raise ParameterError(f"{what} is nested more than {_MAX_WRAPPER_DEPTH} deep")
    if not isinstance(body, Mapping):
        raise ParameterTypeError(f"{what} must be a JSON object, got {type(body).__name__}")
    flat: dict[str, Any] = {}
    for name, value in body.items():
        if value is None or name in ignore:
            continue
        if name in names.WRAPPERS:
            entries = flatten(value, ignore, name, depth + 1)
        elif name == "text" and isinstance(value, Mapping):  # OpenAI's Responses API.
            inner = {"response_format" if key == "format" else key: v for key, v in value.items()}
            entries = flatten(inner, ignore, name, depth + 1)
        elif names.RENAMED.get(name, name) == "watermark":
            entries = _watermark_switch(name, value)
        else:
            entries = {name: value}
        for inner_name, inner_value in entries.items():
            set_once(flat, inner_name, inner_value, name)
    return flat


def _watermark_switch(name: str, value: object) -> dict[str, bool]:
    """Reduce a flag or SGLang's object to a bool, so that no later error can quote a key in it."""
    if isinstance(value, Mapping):
        if any(item is not None for field, item in value.items() if field != "enabled"):
            raise ParameterError(
                f"{name} can hold only 'enabled': the key and the context's width are the runner's"
            )
        value = value.get("enabled")
    if value is not None and not isinstance(value, bool):
        raise ParameterTypeError(f"{name} must be true or false")
    return {} if value is None else {name: value}


def set_once(fields: dict[str, Any], field: str, value: Any, source: str) -> None:
    """Set a field, or raise if another of its names has given it a different value."""
    try:
        differs = field in fields and fields[field] != value
    except RecursionError:
        differs = True
    if differs:
        first, second = (name if name in _QUOTABLE else brief(name) for name in (field, source))
        raise ParameterError(
            f"{first} is given twice: as {brief(fields[field])}, and by {second} as {brief(value)}"
        )
    fields[field] = value


def as_integers(value: Any, depth: int = 2) -> Any:
    """Turn 12.0 into 12, also in lists of lists. Floats from 2^53 up have lost digits, and stay."""
    if isinstance(value, list) and depth > 0:
        return [as_integers(item, depth - 1) for item in value]
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    return value


def from_json_text(value: Any) -> Any:
    """Parse a list or map that a client sent as JSON text. Other values are returned as given."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value, strict=False)
    return value


def as_text_list(name: str, value: object) -> list[str]:
    """Return a list of texts that was sent as a list, as JSON text, or as its only text."""
    if isinstance(value, str):
        parsed = from_json_text(value)
        if name == "dry_sequence_breakers" and value.startswith('"'):
            parsed = from_json_text(f"[{value}]")  # text-generation-webui leaves the brackets out.
        is_list = isinstance(parsed, list) and all(isinstance(text, str) for text in parsed)
        # "[]" is something that a model may write, so it can be a stop string or a bad word.
        if is_list and (parsed or name == "dry_sequence_breakers"):
            value = parsed
        else:
            value = [value] if value else []
    if not isinstance(value, list | tuple) or not all(isinstance(t, str) and t for t in value):
        raise ParameterError(
            f"{name} must be text or a list of texts, none empty, got {brief(value)}"
        )
    return list(value)


def check_foreign_names(foreign: Collection[str], what: str) -> None:
    """Refuse more unknown names than can be checked for misspellings quickly."""
    if len(foreign) > _MAX_FOREIGN_NAMES:
        raise LimitError(
            f"{what} has {len(foreign)} unknown fields, but the limit is {_MAX_FOREIGN_NAMES}"
        )


def _known_fields(layer: dict[str, Any]) -> dict[str, Any]:
    is_config = not _CONFIG_KEYS.isdisjoint(layer) and layer.keys().isdisjoint(names.PROMPTS)
    unknown = [name for name in layer if name not in _KNOWN]
    if is_config:
        check_foreign_names(unknown, "the generation config")
    for name in unknown:
        if not (is_config and _is_models_own(str(name))):
            nearest = difflib.get_close_matches(str(name).lower(), _SUGGESTED, n=1)
            hint = f"; did you mean {nearest[0]!r}?" if nearest else ""
            raise ParameterError(f"unknown field {brief(name)}{hint}")
    return {name: _parsed(name, value) for name, value in layer.items() if name in _KNOWN}


def _parsed(name: str, value: Any) -> Any:
    kind = _KINDS.get(name)
    if kind in ("int", "token_ids", "token_lists", "prompt_ids"):
        return as_integers(from_json_text(value))
    return from_json_text(value) if kind in _OTHER_COLLECTIONS else value


def _is_models_own(name: str) -> bool:
    """Whether a config's unknown name is a model's own, as `user_token_id` is, and not a typo."""
    if name.endswith("_token_id"):
        return name + "s" not in _KNOWN
    return not difflib.get_close_matches(name.lower(), _SUGGESTED, n=1, cutoff=_TYPO_SIMILARITY)
