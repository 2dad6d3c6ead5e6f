"""samedraw's series in an engine's own `/metrics`."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, Literal, get_args

import samedraw

Cause = Literal["refused", "nan", "no_token", "processor", "limit", "other"]

# A phrase from each message of `Lists.errors`. The first that matches gives the cause.
_PHRASES: dict[str, Cause] = {
    "a logits processor failed": "processor",
    "every logit is NaN or -inf": "nan",  # A model that has broken down gives whole rows of NaN.
    "no token is left to sample": "no_token",
    "NaN": "nan",
    "the history has reached": "limit",
}


def cause_of(message: str) -> Cause:
    """Classify why a step failed a request. Only the adapter knows that a request was refused."""
    return next((cause for phrase, cause in _PHRASES.items() if phrase in message), "other")


class Metrics:
    """The series, in Prometheus's default registry. Build one in a process that counts failures.

    Args:
        labels: The engine's own labels, such as its model's name, which every series gets.
    """

    def __init__(self, labels: Mapping[str, str]) -> None:
        info, failed = _collectors(*labels)
        info.labels(**labels, version=samedraw.__version__).set(1)
        # Each series starts at 0, so that a rate sees its first failure.
        self._failed = {cause: failed.labels(**labels, cause=cause) for cause in get_args(Cause)}

    def count_failure(self, cause: Cause) -> None:
        """Count one request."""
        self._failed[cause].inc()


@functools.cache  # A name can be registered only once, and a process may start several engines.
def _collectors(*label_names: str) -> tuple[Any, Any]:
    # The client reads PROMETHEUS_MULTIPROC_DIR on import, which an engine sets as it starts.
    from prometheus_client import Counter, Gauge

    info = Gauge(
        "samedraw_info",
        "Is 1 where samedraw samples for the engine.",
        [*label_names, "version"],
        multiprocess_mode="max",
    )
    failed = Counter(
        "samedraw_failed_requests_total",
        "Requests that samedraw refused, or ended with an error.",
        [*label_names, "cause"],
    )
    return info, failed
