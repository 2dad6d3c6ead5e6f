"""Settings that an operator gives to either adapter."""

from __future__ import annotations

from typing import Literal

from samedraw._brief import brief


def read_on_nan(value: object, setting: str) -> Literal["fail", "mask"]:
    """Return `Runner`'s `on_nan`. `value` is None where the operator did not give `setting`."""
    if value is None or value == "fail":
        return "fail"
    if value == "mask":
        return "mask"
    raise ValueError(f"{setting} must be 'fail' or 'mask', got {brief(value)}")
