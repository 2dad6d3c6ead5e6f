"""Read samedraw's controls from the free-form mapping that an engine's requests carry."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

from samedraw._adapter import places
from samedraw.errors import ParameterError
from samedraw.fields import FIELDS
from samedraw.request_body.layers import check_foreign_names
from samedraw.request_body.names import MISSING_CONTROLS, OTHER_NAMES, REFUSED, is_no_op
from samedraw.request_body.translate import to_fields

_TEXT_NAMES = frozenset(("bad_words", "dry_sequence_breakers"))
_LONGEST_TYPO = 2 * max(map(len, FIELDS))


@functools.lru_cache(maxsize=1024)
def _nearest_field(name: str) -> str | None:
    """Cached, since a search takes 0.2 ms and a KV connector's keys come with every request."""
    return next(iter(difflib.get_close_matches(name.lower(), FIELDS, n=1, cutoff=0.85)), None)


def _restored(name: str, value: Any) -> Any:
    """The type of vLLM's mapping has no booleans, so over HTTP true arrives as 1."""
    is_flag = name in FIELDS and FIELDS[name].kind == "bool"
    return bool(value) if is_flag and type(value) is int and value in (0, 1) else value


def check_for_typos(foreign: Collection[str], place: str) -> None:
    """Refuse an unknown name that is so close to a field's name that it must be a typo."""
    check_foreign_names(foreign, place)
    for name in foreign:
        if len(text := str(name)) <= _LONGEST_TYPO and (nearest := _nearest_field(text)):
            raise ParameterError(f"unknown field {name!r} in {place}; did you mean {nearest!r}?")


class ExtraControls:
    """Reads one engine's mapping, in which the engine and its other plugins have keys too."""

    def __init__(self, engine: places.Engine) -> None:
        self._engine, self._place = engine, places.MAPPINGS[engine]
        self.own_fields: dict[str, str] = {}
        """The engine's own name for each field that it acts on too."""
        self.refused: dict[str, str] = {}
        """The fields that cannot be set in the mapping, with the reasons."""
        for field, row in places.PLACES.items():
            place = row.vllm if engine == "vLLM" else row.sglang
            if isinstance(place, places.Own):
                self.own_fields[field] = place.name
                self.refused[field] = (
                    f"{engine} acts on it too, so give it as {place.name}, "
                    "a field of the request itself"
                )
            elif place is not None:
                self.refused[field] = place
        self.names = frozenset((*FIELDS, *OTHER_NAMES)).difference(places.NOT_OURS[engine])
        """The keys that are samedraw's."""
        self.checked = self.names | set(MISSING_CONTROLS.split())
        """`names`, and the controls of other engines that samedraw lacks, and so refuses."""

    def read(
        self,
        given: Mapping[str, Any] | None,
        load_tokenizer: Callable[[], Any] = lambda: None,
        *,
        has_processors: bool = False,
    ) -> dict[str, Any]:
        """Return the fields that `given` sets. `load_tokenizer` is called only if one is text.

        An unknown key is passed over, unless it looks like a typo of a field's name. With
        `has_processors` that is passed over too, since a custom logits processor may read it.
        """
        if not given:
            return {}
        if not has_processors:
            self._check_foreign(given)
        names = self.names if has_processors else self.checked
        own = {name: _restored(name, value) for name, value in given.items() if name in names}
        if not own:
            return {}
        fields = to_fields(own, tokenizer=None if _TEXT_NAMES.isdisjoint(own) else load_tokenizer())
        for name in (*own, *fields):
            if name in self.refused:
                raise self._refusal(name, self.refused[name])
        return fields

    @staticmethod
    def merge(fields: Mapping[str, Any], extras: Mapping[str, Any]) -> dict[str, Any]:
        """Lay `extras` over a request's own fields. Bad words add up, and all else is replaced."""
        merged = {**fields, **extras}
        name = "bad_words_token_ids"
        if words := [*(fields.get(name) or ()), *(extras.get(name) or ())]:
            merged[name] = words
        return merged

    def _check_foreign(self, given: Mapping[str, Any]) -> None:
        foreign = given.keys() - self.checked
        check_for_typos(foreign, self._place)
        for name in foreign:
            if name in REFUSED and given[name] and not is_no_op(name, given[name]):
                raise self._refusal(
                    name, f"it is {self._engine}'s job, so give it as a field of the request itself"
                )

    def _refusal(self, name: str, reason: str) -> ParameterError:
        return ParameterError(f"{name} cannot be set in {self._place}: {reason}")
