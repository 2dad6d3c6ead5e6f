"""Whether equal seeds give equal replies, and whether replies without them are independent."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from samedraw.check.draws import ALARM, Draws

_CHANCE_UNSEEDED = 0.2
_LEAST_CHANCE = 1e-6
_ODDS_AGAINST_LUCK = 1000


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the start that two outputs share."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(first), len(second)))


def weigh_repeat(first: Draws, second: Draws) -> tuple[int, float]:
    """Return how many tokens two replies to one request share, and the evidence against the seed.

    If the seed holds, both have the same noise, and a draw can differ only because the
    distributions do. The chance of that is at most their L1 distance times the number of tokens.
    That bound also holds for an engine whose noise goes by rank, if both rows have the same ranks.

    The evidence is a log likelihood ratio, for a sampler that often uses new noise.
    """
    ours, theirs = first.replay, second.replay
    shared = common_length(ours.choice.tokens, theirs.choice.tokens)
    if ours.ids != theirs.ids:
        return shared, 0.0
    evidence = 0.0
    positions, *places = np.intersect1d(ours.positions, theirs.positions, return_indices=True)
    for position, place, other in zip(positions, *places, strict=True):
        p, q = np.exp(first.right.values[place]), np.exp(second.right.values[other])
        bound = len(p) * float(np.abs(p - q).sum()) + _LEAST_CHANCE
        same_ranks = np.array_equal(p.argsort(kind="stable"), q.argsort(kind="stable"))
        if position > shared or bound >= _CHANCE_UNSEEDED or not same_ranks:
            continue
        if position == shared:
            evidence += math.log(_CHANCE_UNSEEDED / bound)
        else:
            evidence += math.log((1 - _CHANCE_UNSEEDED) / (1 - bound))
    return shared, evidence


def weigh_against_luck(first: Draws, shared: int, pairs: int) -> float:
    """How surely a shared start is no accident. 1 is 1,000 to 1 against, over all `pairs`."""
    return -float(first.log_chances()[:shared].sum()) / math.log(_ODDS_AGAINST_LUCK * pairs)


def find_twin(group: Sequence[Draws], pairs: int) -> Draws | None:
    """Return a reply that shares a longer start with another than chance could explain."""
    for first, second in itertools.combinations(group, 2):
        shared = common_length(first.replay.choice.tokens, second.replay.choice.tokens)
        if -first.log_chances()[:shared].sum() > ALARM + math.log(pairs):
            return second
    return None


def could_show_twin(group: Sequence[Draws], pairs: int) -> bool:
    """Whether `find_twin` would find one if all the replies had the same noise."""
    surprises = [-draws.log_chances().sum() for draws in group[:-1]]
    return max(surprises, default=0) > ALARM + math.log(pairs)
