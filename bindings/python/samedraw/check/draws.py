"""What one completion's tokens say about the sampler: by replay, or else by likelihood."""

import math
from typing import Any

import numpy as np

from samedraw.check.records import WrongRule
from samedraw.check.replay import Bools, Floats, Outcome, Replay

FALSE_ALARM_RATE = 1e-6
"""The most that the chance can be that statistics fail a run of a right server."""
MOST_TESTS = 1000
"""That chance is shared among this many statistical tests."""
ALARM = math.log(MOST_TESTS / FALSE_ALARM_RATE)
"""The log of the likelihood ratio at which a test fails."""

_TOKENS_TO_RULE_OUT = 2
_ODDS_TO_RULE_OUT = math.log(1000)
_TEMPERATURE_FACTORS = (0.5, 0.67, 0.8, 0.9, 0.95, 1.05, 1.1, 1.25, 1.5, 2)
_TAIL_FACTORS = {
    "tokens outside the top logprobs are never drawn, as under a filter that no request set": 0,
    "tokens outside the top logprobs are drawn too seldom": 0.5,
    "tokens outside the top logprobs are drawn too often": 2,
}
_NUDGES = 64


class Draws:
    """The evidence in one completion, for the right rule and against the probe's wrong rules."""

    def __init__(self, replay: Replay) -> None:
        self.replay = replay
        self.right = replay.run()
        self._steady = self._steady_rows()
        kept = np.isfinite(self.right.values)
        # The rows that statistics use: the server's kept set is certain, and shows its token.
        self._counted = self._steady & replay.at_drawn(kept & replay.shown)
        if replay.is_exact:
            self._matched = self.right.tokens == replay.tokens
        else:
            self._matched = replay.at_drawn(kept)

        self.count = int(self._matched.sum())
        """How many tokens are as they should be."""
        self.refuted = next(
            (int(place) for place in np.flatnonzero(~self._matched) if not self._may_be(place)),
            None,
        )
        """The first row whose token cannot be right."""
        self.against: dict[str, float] = {}
        """The weight against each of the probe's wrong rules. A total of 1 rules it out."""
        self.for_rules: dict[str, float] = {}
        """The log of each wrong rule's likelihood over the right one's."""
        for rule in replay.probe.wrong_rules:
            self._weigh(rule)
        self.for_tilts = self._tilts()
        """The same for a wrong temperature or a wrong tail, which any probe can show."""

    def under(self, rule: WrongRule) -> Outcome:
        """What a server with that fault would have made of the same rows."""
        if not rule.extra_kept:
            return self.replay.run(rule.changes)
        sizes = np.isfinite(self.right.values).sum(axis=1) + rule.extra_kept
        each = [rule.changes | {"top_k": max(int(size), 1)} for size in sizes]
        return self.replay.run(each)

    def misses(self, outcome: Outcome) -> int:
        """How many tokens could not have come from `outcome`."""
        replay = self.replay
        if replay.is_exact:
            return int((self._steady & (outcome.tokens != replay.tokens)).sum())
        return int((self._steady & np.isinf(replay.at_drawn(outcome.values))).sum())

    def surprise(self, outcome: Outcome) -> float:
        """How unlikely the tokens are under an outcome that misses none. Under replay, 0."""
        own = self.replay.at_drawn(outcome.values)[self._steady]
        return 0.0 if self.replay.is_exact else -float(own.sum())

    def log_chances(self) -> Floats:
        """The logprob of each output token, or 0 where that is not known."""
        chances = np.zeros(len(self.replay.choice.tokens))
        own = self.replay.at_drawn(self.right.values)
        chances[self.replay.positions] = np.where(self._counted, own, 0)
        return chances

    def _steady_rows(self) -> Bools:
        """The rows whose kept set depends neither on rounding nor on a rule for ties."""
        replay = self.replay
        steady = np.ones(len(replay), bool)
        if replay.is_exact and replay.server.has_samedraw:
            return steady  # Its rule for ties is the replay's.
        ramp = np.linspace(-1, 1, len(replay.ids)) * replay.slack()
        for outcome in (
            replay.run(values=replay.values + ramp),
            replay.run(values=replay.values - ramp),
            replay.run({"keep_ties": True}),
        ):
            steady &= (np.isinf(outcome.values) == np.isinf(self.right.values)).all(axis=1)
        return steady

    def _may_be(self, place: Any) -> bool:
        """Whether some rounding of a row would give its token, as at a near tie or a cut's edge."""
        replay = self.replay
        column = replay.drawn[place]
        if not self._steady[place]:
            return bool(np.isfinite(replay.values[place, column]))
        nudges = np.random.default_rng(0).uniform(-1, 1, (_NUDGES, len(replay.ids)))
        nudges[0] = -1
        nudges[0, column] = 1
        values = replay.values[place] + nudges * replay.slack()[place]
        outcome = replay.run(values=values, places=np.full(_NUDGES, place))
        if replay.is_exact:
            return bool((outcome.tokens == replay.tokens[place]).any())
        return bool(np.isfinite(outcome.values[:, column]).any())

    def _weigh(self, rule: WrongRule) -> None:
        replay, wrong = self.replay, self.under(rule)
        if replay.is_exact:
            misses = self._matched & self._steady & (wrong.tokens != replay.tokens)
            self.against[rule.cause] = int(misses.sum()) / _TOKENS_TO_RULE_OUT
        else:
            self.for_rules[rule.cause] = self._log_ratio(wrong.values)
            self.against[rule.cause] = -self.for_rules[rule.cause] / _ODDS_TO_RULE_OUT

    def _log_ratio(self, wrong: Floats) -> float:
        """The log likelihood of the tokens under `wrong`, less that under the right rule.

        Both are conditional on each token being one that its row shows.
        """
        replay = self.replay
        right, wrong = (
            replay.at_drawn(log_softmax(np.where(replay.shown, values, -np.inf)))[self._counted]
            for values in (self.right.values, wrong)
        )
        return float((wrong - right).sum())

    def _tilts(self) -> dict[str, float]:
        """The log likelihood ratios of wrong temperatures, and of wrong odds outside the top n."""
        replay, params = self.replay, self.replay.probe.params
        ratios = {}
        if not replay.is_exact:
            for factor in _TEMPERATURE_FACTORS:
                ratios[temperature_cause(factor)] = self._log_ratio(self.right.values / factor)
        is_plain = params.keys() <= {"seed", "max_tokens"} and not replay.probe.closed
        if is_plain and replay.probe.mode.endswith("logprobs"):
            rest = 1 - np.exp(np.where(replay.shown, replay.values, -np.inf)).sum(axis=1)
            is_clear = (rest > 0.02) & (rest < 1)  # A smaller rest may be all rounding.
            unseen = ~replay.at_drawn(replay.shown)[is_clear]
            for cause, factor in _TAIL_FACTORS.items():
                odds = np.where(unseen, factor, 1) / (1 + (factor - 1) * rest[is_clear])
                with np.errstate(divide="ignore"):
                    ratios[cause] = float(np.log(odds).sum())
        return ratios


def temperature_cause(factor: float) -> str:
    if factor > 1:
        return f"temperature is about {factor:.3g} times too high"
    return f"temperature is about {factor:.3g} times what it should be"


def log_softmax(values: Floats) -> Floats:
    """The log-softmax of each row. A row that is all -inf stays so."""
    totals = np.logaddexp.reduce(values, axis=-1, keepdims=True)
    result: Floats = values - np.where(np.isfinite(totals), totals, 0)
    return result


def log_evidence(ratios: list[float]) -> float:
    """Join the completions' log likelihood ratios for one wrong rule.

    The rule may hold for all of them, or for a quarter, as when one replica is bad. For a right
    server either product has a mean of at most 1, so by Ville's inequality their average passes
    1 / a with a chance of at most a, however long the run.
    """
    for_some = np.logaddexp(math.log(0.75), math.log(0.25) + np.array(ratios)).sum()
    return float(np.logaddexp(sum(ratios), for_some)) - math.log(2)
