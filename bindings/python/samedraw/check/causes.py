"""Name the fault behind tokens that cannot be right, by finding a wrong rule that draws them."""

import functools
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from samedraw.check.controls import edges, ignored
from samedraw.check.draws import Draws, temperature_cause
from samedraw.check.records import Probe, WrongRule
from samedraw.check.replay import Outcome

_SAMPLE = 6
_ROUGH_FACTORS = 1.08 ** np.arange(-9, 10)
_FINE_FACTORS = 1.01 ** np.arange(-6, 7)
_NOT_CONTROLS = ("seed", "max_tokens")
_Suspect = Callable[[Draws], Outcome]


class Causes:
    """Explains the completions of one run that have a token which cannot be right."""

    def __init__(self, everything: Sequence[Draws]) -> None:
        self._all = everything
        self._failed: dict[str, list[Draws]] = {}
        for draws in everything:
            if draws.refuted is not None:
                self._failed.setdefault(draws.replay.probe.check, []).append(draws)

    def of(self, check: str) -> str:
        """The likely cause for a check that has a refuted completion."""
        failed = self._failed[check][:_SAMPLE]
        replay = failed[0].replay
        if replay.probe.closed and not set(replay.tokens.tolist()) <= set(replay.probe.closed):
            return f"{replay.server.closure} is ignored"
        if replay.is_exact and self._common_cause:
            return self._common_cause
        if own := self._fitting[check]:
            # Over a few tokens a wrong rule may fit by chance. The real one fits other checks too.
            return max(own, key=lambda cause: sum(cause in one for one in self._fitting.values()))
        if all(map(self._has_a_neighbours_parameters, failed)):
            return "a request was sampled with another request's parameters"
        if replay.is_exact:
            return "a token is not the one that its own logprobs call for"
        return "a token was drawn that the request's parameters rule out"

    @functools.cached_property
    def _fitting(self) -> dict[str, list[str]]:
        """For each check, the causes that would give all its failures, the likeliest first."""
        orders = {
            rule.cause: rule
            for draws in self._all
            for rule in draws.replay.probe.wrong_rules
            if rule.changes.get("filter_order")
        }
        return {
            check: _that_fit([*_own_suspects(failed[0].replay.probe), *orders.values()], failed)
            for check, failed in self._failed.items()
        }

    @functools.cached_property
    def _common_cause(self) -> str | None:
        """A fault that explains the failures of many checks, such as a wrong temperature."""
        failed = [one for own in self._failed.values() for one in own if _is_telling(one)]
        if len({draws.replay.probe.check for draws in failed}) < 3:
            return None
        some = failed[:: max(len(failed) // _SAMPLE // 2, 1)]
        if not _misses(some, lambda draws: draws.replay.run({"temperature": None})):
            return "temperature is ignored"
        shifted = min(_misses(some, functools.partial(_shift, by=by)) for by in (1, -1))
        if shifted <= _misses(some, lambda draws: draws.right) / 10:
            return "the logprobs are shifted by one position"

        @functools.cache
        def misses(factor: float) -> int:
            return _misses(some, functools.partial(_at_temperature_times, factor=factor))

        near = min(_ROUGH_FACTORS, key=misses) * _FINE_FACTORS
        if (fewest := min(map(misses, near))) <= misses(1.0) / 4:
            return temperature_cause(statistics.median(f for f in near if misses(f) == fewest))
        other_seed = _misses(some, lambda draws: draws.replay.run({"seed": 2**40}))
        if misses(1.0) > 0.8 * other_seed:
            return "the draws do not follow from the seed and the logprobs"
        return None

    def _has_a_neighbours_parameters(self, draws: Draws) -> bool:
        """Whether some other probe's parameters give exactly this reply.

        There are so many probes that one would explain a wrong token or two by chance, so the reply
        must have at least three.
        """
        if not draws.replay.is_exact or draws.misses(draws.right) < 3:
            return False
        own = dict.fromkeys(_controls(draws.replay.probe))
        others = {one.replay.probe.check: _controls(one.replay.probe) for one in self._all}
        return any(not draws.misses(draws.replay.run(own | other)) for other in others.values())


def _that_fit(rules: list[WrongRule], failed: list[Draws]) -> list[str]:
    """The causes of the rules that give all these replies, the likeliest first."""
    surprises = {}
    for rule in rules:
        outcomes = [(draws, draws.under(rule)) for draws in failed[:_SAMPLE]]
        if not any(draws.misses(outcome) for draws, outcome in outcomes):
            surprises[rule.cause] = sum(draws.surprise(outcome) for draws, outcome in outcomes)
    return sorted(surprises, key=surprises.__getitem__)


def _own_suspects(probe: Probe) -> Iterator[WrongRule]:
    yield from probe.wrong_rules
    yield from map(ignored, _controls(probe))
    if top_k := probe.params.get("top_k"):
        for rule in edges("top_k"):
            yield WrongRule(cause=rule.cause, changes={"top_k": top_k + rule.extra_kept})


def _controls(probe: Probe) -> dict[str, Any]:
    return {name: value for name, value in probe.params.items() if name not in _NOT_CONTROLS}


def _misses(some: Sequence[Draws], suspect: _Suspect) -> int:
    return sum(draws.misses(suspect(draws)) for draws in some)


def _is_telling(draws: Draws) -> bool:
    """Whether replay would show a change of its temperature, or a shift of its logprobs."""
    probe = draws.replay.probe
    is_raw = probe.mode.startswith("raw") and bool(probe.closed) and len(draws.replay) > _SAMPLE
    return draws.replay.is_exact and is_raw and bool(probe.params.get("temperature"))


def _at_temperature_times(draws: Draws, factor: float) -> Outcome:
    return draws.replay.run({"temperature": draws.replay.probe.params["temperature"] * factor})


def _shift(draws: Draws, by: int) -> Outcome:
    """Replay with the rows of logprobs moved by `by` positions.

    That leaves the position at one end with no row of its own, so its token counts as right.
    """
    replay = draws.replay
    outcome = replay.run(values=np.roll(replay.values, by, axis=0))
    wrapped = 0 if by > 0 else -1
    outcome.tokens[wrapped] = replay.tokens[wrapped]
    return outcome
