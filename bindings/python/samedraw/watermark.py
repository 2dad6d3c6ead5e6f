"""Gumbel-max watermarks, in vLLM's scheme and SGLang's."""

import inspect
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from torch import Tensor

from samedraw import _C


class Detection(NamedTuple):
    """What `Watermark.detect` finds in a text."""

    score: float
    """The sum of -ln(1 - u) over the tokens that were scored, weighted over vLLM's two keys."""
    num_contexts: int
    """How many were scored: one for each distinct context."""
    p_value: float
    """The chance that a text which owes nothing to the key scores as high."""


class Watermark:
    """A secret key, and how it takes the seed's place in the draw. Pass it to `Runner`.

    Its repr and its errors never show a key. A pickle holds it, so that other processes can mark.

    Args:
        key: An integer in [0, 2^64). For one of SGLang's hexadecimal keys, pass `int(text, 16)`.
        scheme: The engine whose tokens and detector to match.
        context_width: How many of the last tokens the noise depends on, up to 64.
        max_history: A token whose context already came up within this many positions is not
            marked. 0 marks every token, and -1 is no limit. By default 8,192 for "vllm", and -1
            for "sglang".
        search_prompt: Whether the prompt's contexts count as having come up.
        second_key: Turns on SGLang's scheme of two keys.
        alpha: For "vllm", turns on its scheme of two keys, which both come from `key`, and is the
            chance of the second: 0.1 in vLLM. For "sglang" it is the chance of the first, 0.5 by
            default.
        max_probability: A row whose likeliest kept token is likelier gets the ordinary draw.
    """

    __slots__ = ("_native", "_settings")

    def __init__(
        self,
        *,
        key: int,
        scheme: Literal["vllm", "sglang"] = "vllm",
        context_width: int = 4,
        max_history: int | None = None,
        search_prompt: bool = False,
        second_key: int | None = None,
        alpha: float | None = None,
        max_probability: float = 1.0,
    ) -> None:
        always = {"scheme": scheme, "context_width": context_width}
        rarer = {
            "max_history": max_history,
            "search_prompt": search_prompt,
            "alpha": alpha,
            "max_probability": max_probability,
        }
        self._native = _C.Watermark({"key": key, "second_key": second_key} | always | rarer)
        self._settings: dict[str, Any] = always | {
            name: value for name, value in rarer.items() if value != _DEFAULTS[name]
        }

    @property
    def completions_differ(self) -> bool:
        """Whether the seed has a part in marked draws, so that `n` may be above 1."""
        return self._native.completions_differ()

    def detect(
        self, token_ids: Iterable[int] | Tensor, prompt_token_ids: Iterable[int] | Tensor = ()
    ) -> Detection:
        """Score a completion as the scheme's own detector does.

        The prompt matters only in SGLang's scheme, whose first contexts reach into it. Without it,
        the first `context_width` tokens are not scored there.
        """
        return Detection(*self._native.detect(token_ids, prompt_token_ids))

    def __repr__(self) -> str:
        keys = [f"{name}=<hidden>" for name in self._keys()]
        settings = [f"{name}={value!r}" for name, value in self._settings.items()]
        return f"Watermark({', '.join(keys + settings)})"

    def _keys(self) -> dict[str, int]:
        second = self._native.second_key
        return {"key": self._native.key} | ({} if second is None else {"second_key": second})

    def __getstate__(self) -> dict[str, Any]:
        return self._keys() | self._settings

    def __setstate__(self, state: dict[str, Any]) -> None:
        Watermark.__init__(self, **state)


_DEFAULTS = {name: one.default for name, one in inspect.signature(Watermark).parameters.items()}


def native_watermark(watermark: object) -> _C.Watermark | None:
    """Return what the extension takes for a `Watermark` or None."""
    if watermark is None:
        return None
    if not isinstance(watermark, Watermark):
        raise TypeError(f"watermark must be a samedraw.Watermark, got {type(watermark).__name__}")
    return watermark._native
