"""Sampling across ranks, with the results that a single runner would give."""

from samedraw.dp.group import Group, Traffic
from samedraw.dp.merged_batch import MergedBatch, NewRequest, gather_requests
from samedraw.dp.outputs import gather, merge, scatter, split
from samedraw.dp.scoring import score, score_hidden
from samedraw.dp.sharded_runner import LAYOUTS, ShardedRunner

__all__ = [
    "LAYOUTS",
    "Group",
    "MergedBatch",
    "NewRequest",
    "ShardedRunner",
    "Traffic",
    "gather",
    "gather_requests",
    "merge",
    "scatter",
    "score",
    "score_hidden",
    "split",
]
