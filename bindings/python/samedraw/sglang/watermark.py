"""SGLang's `--enable-watermark`, drawn by the runner. No message here shows a key."""

from __future__ import annotations

from typing import Any

from sglang.srt.sampling.watermarking.gumbel.adapter import request_enabled

from samedraw import Watermark
from samedraw.errors import ParameterError


def make_watermark(features: Any) -> Watermark | None:
    """Return the watermark that the server's `--watermark-config` describes."""
    if not features.enable_watermark:
        return None
    options: dict[str, Any] = {}
    if features.watermark_key_b is not None:
        options["second_key"] = int(features.watermark_key_b, 16)
        options["alpha"] = features.watermark_mixing_probability
    if features.watermark_max_probability < 1:
        options["max_probability"] = features.watermark_max_probability
    return Watermark(
        key=int(features.watermark_key, 16),
        scheme="sglang",
        context_width=features.watermark_context_window,
        **options,
    )


def is_marked(given: Any, features: Any) -> bool:
    """Whether the server's policy watermarks a request. `given` is SGLang's `SamplingParams`."""
    if not features.enable_watermark or not request_enabled(given, features=features):
        return False
    if (own := given.watermark) is None:
        return True
    if own.key is not None or own.context_window not in (None, features.watermark_context_window):
        raise ParameterError(
            "a request cannot have a watermark key or context_window of its own: "
            "samedraw marks all requests with the server's"
        )
    return True
