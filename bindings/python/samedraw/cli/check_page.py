"""The report of `check` as one HTML page, which has no script and loads nothing."""

import math
from collections import Counter
from typing import NamedTuple

import jinja2

from samedraw.check import Comparison, Report
from samedraw.cli.terminal import escape

_LEAST_POWER, _MOST_POWER = -7, 1
_BINS_A_POWER = 3


class _Bar(NamedTuple):
    """A bar of the drift's histogram, in percent of the chart's width and height."""

    left: float
    height: float
    requests: int
    is_over: bool


def render(report: Report) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("samedraw.cli", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: escape(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    bins = (_MOST_POWER - _LEAST_POWER) * _BINS_A_POWER
    return environment.get_template("check_page.html").render(
        report=report,
        bars=_bars(report.comparison, bins) if report.comparison else [],
        bar_width=100 / bins,
        place=_place,
        ticks=[10.0**power for power in range(_LEAST_POWER + 1, _MOST_POWER)],
    )


def _place(drift: float) -> float:
    """Where a drift is on the chart's logarithmic axis, in percent."""
    power = math.log10(min(max(drift, 10**_LEAST_POWER), 10**_MOST_POWER))
    return 100 * (power - _LEAST_POWER) / (_MOST_POWER - _LEAST_POWER)


def _bars(comparison: Comparison, bins: int) -> list[_Bar]:
    counts = Counter(
        min(int(_place(pair.drift) / 100 * bins), bins - 1) for pair in comparison.pairs
    )
    tallest, limit = max(counts.values()), _place(comparison.limit)
    return [
        _Bar(100 * i / bins, 100 * count / tallest, count, 100 * (i + 0.5) / bins > limit)
        for i, count in sorted(counts.items())
    ]
