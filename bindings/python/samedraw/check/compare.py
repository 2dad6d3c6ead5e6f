"""Compare two deployments, request by request."""

import math
import statistics
from collections.abc import Iterator

import numpy as np

from samedraw.check.drift import RawRows, exceeds, gap, gap_for, gaps_from_raw
from samedraw.check.judge import Judge
from samedraw.check.records import CheckError, Choice, Exchange, Run
from samedraw.check.replay import Replay
from samedraw.check.report import Comparison, Likeness, Pair
from samedraw.check.seeds import common_length

_MARGINS = np.geomspace(1e-6, 32, 256)
_SAME_LOGPROBS = 1e-6
_SIDES = ("the target", "the other side")


def common_requests(first: Run, second: Run) -> Iterator[tuple[Exchange, Exchange]]:
    """The requests that both answered, and that should have the same reply."""
    others = {one.probe.name: one for one in second.exchanges if one.choices}
    for ours in sorted(first.exchanges, key=lambda one: one.probe.name):
        probe, theirs = ours.probe, others.get(ours.probe.name)
        if not (ours.choices and theirs and "seed" in probe.params) or probe.repeats:
            continue
        if all(
            getattr(probe, name) == getattr(theirs.probe, name)
            for name in ("prompt", "params", "closed", "stop")
        ):
            yield ours, theirs


def directly_compared(ours: Exchange, theirs: Exchange) -> int:
    """How many positions of two replies have the same context, and logprobs of one kind."""
    modes = (ours.probe.mode, theirs.probe.mode)
    if modes[0] != modes[1] and not all(mode.startswith("raw") for mode in modes):
        return 0
    return common_length(ours.choices[0].tokens, theirs.choices[0].tokens) + 1


def compare(first: Judge, second: Judge, limit: float, exact: bool) -> Comparison:
    comparer = _Comparer(first, second, limit)
    pairs = [
        pair
        for ours, theirs in common_requests(first.run, second.run)
        for index in range(min(len(ours.choices), len(theirs.choices)))
        if (pair := comparer.pair(ours, theirs, index))
    ]
    if not pairs:
        raise CheckError(
            "the two runs have no request in common: "
            "they need the same --seed, and models with the same tokenizer"
        )
    return Comparison(pairs, statistics.median(comparer.all_gaps), limit, exact)


class _Comparer:
    def __init__(self, first: Judge, second: Judge, limit: float) -> None:
        self._judges, self._limit = (first, second), limit
        self._raw_rows = RawRows(first.run.exchanges), RawRows(second.run.exchanges)
        self.all_gaps: list[float] = []
        servers = first.run.server, second.run.server
        same_engine = servers[0].engine == servers[1].engine
        self._same_noise = servers[0].replays == servers[1].replays and (
            same_engine or servers[0].replays
        )
        self._same_rules = same_engine and servers[0].has_samedraw == servers[1].has_samedraw

    def pair(self, ours: Exchange, theirs: Exchange, index: int) -> Pair | None:
        a, b = ours.choices[index], theirs.choices[index]
        shared = common_length(a.tokens, b.tokens)
        divergence = None if a.tokens == b.tokens else shared
        direct = []
        if directly_compared(ours, theirs):
            rows = zip(a.rows[: shared + 1], b.rows, strict=False)
            direct = [gap_for(ours.probe, x, y) if x and y else math.nan for x, y in rows]
        prompt_rows = zip(a.prompt_rows[1:], b.prompt_rows[1:], strict=False)
        gaps = [one for one in direct if not math.isnan(one)]
        gaps += [gap(x, y, may_mask=0) for x, y in prompt_rows]
        if index == 0:
            gaps += self._rescored(0, ours, len(direct)) + self._rescored(1, theirs, len(direct))
        if not gaps:
            return None
        self.all_gaps += gaps
        drift = statistics.median(gaps)

        verdict: Likeness = "identical" if a == b else "within drift"
        explanation = "" if a == b else f"The same tokens, with a drift of {drift:.2g}"
        if divergence is not None:
            moved = direct[shared] if shared < len(direct) else math.nan
            is_explained, explanation = self._explain(ours, theirs, index, shared, moved)
            verdict = verdict if is_explained else "different"
        if exceeds(gaps, self._limit):
            verdict = "different"
            past = f"The logprobs are {drift:.2g} apart, which is past the limit"
            explanation = past if divergence is None else f"{past}. {explanation}"
        name = ours.probe.name + (f", completion {index}" if index else "")
        start = self._shared_text(a, b, divergence)
        rest = (a.text[len(start) :], b.text[len(start) :])
        return Pair(name, verdict, drift, len(gaps), divergence, explanation, start, rest)

    def _rescored(self, side: int, exchange: Exchange, start: int) -> list[float]:
        """The gaps past a divergence, where the other side was fed this side's tokens."""
        raw = self._raw_rows[1 - side].along(exchange)
        later = {position: row for position, row in raw.items() if position >= start}
        return list(gaps_from_raw(self._judges[side].run.server, exchange, later).values())

    def _explain(
        self, ours: Exchange, theirs: Exchange, index: int, position: int, moved: float
    ) -> tuple[bool, str]:
        """Whether drift accounts for the first token that differs, and how."""
        start = f"They part at token {position}"
        a, b = ours.choices[index].tokens, theirs.choices[index].tokens
        if position in (len(a), len(b)):
            return not self._same_rules, f"{start}, where one ends and the other goes on"
        for side, judge, exchange in zip(_SIDES, self._judges, (ours, theirs), strict=True):
            for draws in judge.draws_of(exchange):
                refuted = None if draws.refuted is None else draws.replay.positions[draws.refuted]
                if draws.replay.index == index and refuted == position:
                    return False, f"{start}, which {side} drew wrongly"
        replay = Replay(self._judges[0].run.server, ours, index)
        same_noise = self._same_noise and (index == 0 or self._same_rules)
        if not same_noise and ours.probe.params.get("temperature") != 0:
            return True, f"{start}, since the two draw with different noise"
        if moved <= _SAME_LOGPROBS and not replay.is_exact:
            return False, f"{start}, though the logprobs and the seed are the same"
        if margin := _margin(replay, position, b[position]):
            start += f", which was won by {margin:.2g}"
        return True, start if math.isnan(moved) else f"{start}; the logprobs moved by {moved:.2g}"

    def _shared_text(self, a: Choice, b: Choice, divergence: int | None) -> str:
        """The text before the divergence.

        If the tokens' texts are not known, it ends at the first character that differs.
        """
        if divergence is None:
            return a.text
        words = self._judges[0].run.server.words
        start = "".join(words.get(token) or "\0" for token in a.tokens[:divergence])
        if not (a.text.startswith(start) and b.text.startswith(start)):
            start = a.text[: common_length(a.text, b.text)]
        return start


def _margin(replay: Replay, position: int, rival: int) -> float | None:
    """How much a rival's logit had to gain on the winner's for the draw to change."""
    places = np.flatnonzero(replay.positions == position)
    if not (replay.is_exact and len(places) and rival in replay.column):
        return None
    values = np.tile(replay.values[places[0]], (len(_MARGINS), 1))
    values[:, replay.column[rival]] += _MARGINS / 2
    values[:, replay.drawn[places[0]]] -= _MARGINS / 2
    changed = replay.run(values=values, places=places.repeat(len(_MARGINS))).tokens == rival
    return float(_MARGINS[changed.argmax()]) if changed.any() else None
