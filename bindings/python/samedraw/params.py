"""A request's sampling parameters."""

from __future__ import annotations

import copy
import difflib
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

from samedraw import _C
from samedraw._brief import brief
from samedraw._param_types import Attributes, Keywords
from samedraw.errors import ParameterTypeError
from samedraw.fields import FIELDS
from samedraw.request_body.names import REFUSED, RENAMED, TRANSLATED
from samedraw.request_body.translate import to_fields

if TYPE_CHECKING:
    from typing_extensions import Unpack


class SamplingParams(Attributes):
    """The parameters of one request, by keyword. None stands for a field's default.

    They are checked here, except that `add_request` checks token ids against the vocabulary. An
    instance never changes: `replace` makes a new one. Two are equal if their fields' values are.
    """

    __slots__ = ("_given", "_native", "fields_set")
    fields_set: frozenset[str]
    """The fields that were given a value, even their default one."""
    _given: dict[str, Any]  # The fields that differ from their defaults.
    _native: _C.Params

    def __init__(self, **keywords: Unpack[Keywords]) -> None:
        fields: dict[str, Any] = dict(keywords)
        for name in fields.keys() - FIELDS.keys():
            raise ParameterTypeError(f"SamplingParams has no field {brief(name)}{_hint_for(name)}")
        fields = {name: value for name, value in fields.items() if value is not None}
        if isinstance(fields.get("logits_processors"), Iterable):
            fields["logits_processors"] = list(fields["logits_processors"])
        native = _C.Params.read(fields)
        values = {name: native.get(name) for name in fields}
        # The extension holds these two in another form.
        if fields.get("logits_processors"):
            values["logits_processors"] = fields["logits_processors"]
        if isinstance(fields.get("filter_order"), str):
            values["filter_order"] = fields["filter_order"]
        given = {name: value for name, value in values.items() if value != FIELDS[name].default}
        object.__setattr__(self, "_native", native)
        object.__setattr__(self, "_given", given)
        object.__setattr__(self, "fields_set", frozenset(fields))

    @classmethod
    def from_dict(
        cls, body: Mapping[str, Any], *, ignore: Iterable[str] = (), tokenizer: Any = None
    ) -> SamplingParams:
        """Read an OpenAI, vLLM, SGLang or llama-server request body, or a generation config.

        A field that is unknown, or that is the engine's job, is refused unless it is in `ignore`.
        With a transformers `tokenizer`, bad words, DRY breakers and biases may be given as text.
        A `collections.ChainMap` is read as layers, such as a request over a server's defaults.
        """
        return cls(**to_fields(body, ignore=ignore, tokenizer=tokenizer))

    def to_dict(self) -> dict[str, Any]:
        """Return the fields that differ from their defaults."""
        return {name: getattr(self, name) for name in FIELDS if name in self._given}

    def replace(self, **fields: Unpack[Keywords]) -> SamplingParams:
        """Return a copy with some fields changed."""
        merged: dict[str, Any] = {**self._set_values(), **fields}
        params = type(self)(**merged)
        params._native.completion_index = self._native.completion_index
        return params

    def for_completion(self, index: int) -> SamplingParams:
        """Return the parameters of completion `index` of one prompt.

        Completion 0 keeps the seed, if there is one, and the others get `derive_seed(seed, index)`.
        """
        params = self.replace(seed=self._native.seed_for_completion(index))
        params._native.completion_index = int(index)
        return params

    def _set_values(self) -> dict[str, Any]:
        """The value of each field in `fields_set`."""
        return {name: FIELDS[name].default for name in sorted(self.fields_set)} | self._given

    if not TYPE_CHECKING:  # A type checker reads Attributes, and so catches a misspelt field.

        def __dir__(self) -> list[str]:
            return [*super().__dir__(), *FIELDS]

        def __getattr__(self, name: str) -> Any:
            if name not in FIELDS:
                raise AttributeError(f"SamplingParams has no field {name!r}")
            value = self._given.get(name, FIELDS[name].default)
            is_nested = FIELDS[name].kind in ("token_lists", "prompt_ids", "thinking_params")
            return copy.deepcopy(value) if is_nested else copy.copy(value)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"SamplingParams cannot be changed; use replace({name}=...)")

    def __eq__(self, other: object) -> bool:
        return self._given == other._given if isinstance(other, SamplingParams) else NotImplemented

    def __hash__(self) -> int:
        return hash(
            frozenset(item for item in self._given.items() if isinstance(item[1], int | float))
        )

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in self.to_dict().items())
        return f"SamplingParams({fields})"

    def __getstate__(self) -> dict[str, Any]:
        return {"fields": self._set_values(), "completion_index": self._native.completion_index}

    def __setstate__(self, state: dict[str, Any]) -> None:
        SamplingParams.__init__(self, **state["fields"])
        self._native.completion_index = state.get("completion_index", 0)


def _hint_for(name: str) -> str:
    """What to do about a keyword that is no field. Most are misspelt, or another engine's."""
    if name in REFUSED:
        return f": {REFUSED[name]}"
    if name in TRANSLATED:
        return "; SamplingParams.from_dict reads it"
    near = [RENAMED[name]] if name in RENAMED else difflib.get_close_matches(name, FIELDS, 1)
    return f"; did you mean {near[0]!r}?" if near else ""


def is_greedy(params: SamplingParams) -> bool:
    """Whether the request takes the likeliest token, and draws nothing, in every row."""
    while_thinking = (params.thinking_params or {}).get("temperature", 0)
    return bool(max(params.temperature, while_thinking) < 1e-5)


def native_params(params: object) -> _C.Params:
    """Return what the extension takes for `params`."""
    if not isinstance(params, SamplingParams):
        raise TypeError(f"params must be a samedraw.SamplingParams, got {type(params).__name__}")
    return params._native
