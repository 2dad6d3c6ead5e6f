"""Sampling across ranks, with the results that a single runner would give."""

from samedraw.dp.group import Group, Traffic
from samedraw.dp.outputs import gather, merge, scatter, split

__all__ = ["Group", "Traffic", "gather", "merge", "scatter", "split"]
