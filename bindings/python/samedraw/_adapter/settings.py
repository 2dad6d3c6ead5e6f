"""Start-up settings that the vLLM and SGLang adapters read alike."""

from __future__ import annotations

import re
from typing import Literal

from samedraw._brief import brief


def major_minor(version: str) -> tuple[int, ...]:
    """Return an engine's release, such as (0, 36) for "0.36.1rc2"."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def read_on_nan(value: object, setting: str) -> Literal["fail", "mask"]:
    """Return `Runner`'s `on_nan`. `value` is None where the operator did not give `setting`."""
    if value is None or value == "fail":
        return "fail"
    if value == "mask":
        return "mask"
    raise ValueError(f"{setting} must be 'fail' or 'mask', got {brief(value)}")
