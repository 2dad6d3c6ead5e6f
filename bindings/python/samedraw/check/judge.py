"""Gather a run's evidence by check, and give each check its verdict."""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import NamedTuple

from samedraw.check import contracts, seeds
from samedraw.check.causes import Causes
from samedraw.check.controls import NOT_PROBED
from samedraw.check.draws import ALARM, Draws, log_evidence
from samedraw.check.drift import RawRows, exceeds, gaps_from_raw
from samedraw.check.plan import Plan, needs_raw_rows
from samedraw.check.records import Choice, Exchange, Run
from samedraw.check.replay import replays_of
from samedraw.check.report import Check, curl

# The checks that have no probes of their own, but read all the others'.
_SHARED = ("distribution", "logprobs", "logprob_token_ids", "context")
REFUSED = "the server refused it: "
"""How the reason of a refused check starts."""
_NO_REPEAT = "a seed does not repeat a reply"


class _Fault(NamedTuple):
    cause: str
    """Empty for a token that cannot be right, whose cause takes the whole run to find."""
    exchange: Exchange
    detail: str = ""


@dataclass
class _Tally:
    """The evidence for one check."""

    tokens: int = 0
    """How many tokens were as they should be."""
    is_exact: bool = True
    """Whether replay proved them all."""
    faults: list[_Fault] = field(default_factory=list)
    refusal: str | None = None
    """The server's message, if it refused a probe."""
    unusable: str | None = None
    """Why a reply that the server did give cannot be judged."""
    against: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    """The evidence against each fault, of which 1 rules it out. A pass needs that for the first."""


class Judge:
    """Judges a run, which may still grow. Each reply is replayed only once."""

    def __init__(self, run: Run, drift_limit: float) -> None:
        self.run, self._limit = run, drift_limit
        self.plan = Plan(run.server, run.seed)
        self._draws: dict[str, list[Draws]] = {}
        self._endings: dict[tuple[str, int], tuple[str, str] | None] = {}
        self._tallies: dict[str, _Tally] = {}

    def draws_of(self, exchange: Exchange) -> list[Draws]:
        """The evidence in each completion of a reply, unless its logprobs are malformed."""
        server, probe = self.run.server, exchange.probe
        if probe.name not in self._draws:
            self._draws[probe.name] = [
                Draws(replay)
                for replay in replays_of(server, exchange)
                if not contracts.logprobs_fault(server, probe, replay.choice)
            ]
        return self._draws[probe.name]

    def undecided(self) -> list[str]:
        """The checks that have not failed, and that more replies could make sharper."""
        self._gather()
        return [
            name
            for name, tally in self._tallies.items()
            if tally.tokens
            and not (tally.faults or tally.refusal or tally.unusable)
            and any(weight < 1 for weight in tally.against.values())
        ]

    def checks(self, key_variable: str) -> list[Check]:
        """Every check with its verdict. A failure's `curl` reads its key from `key_variable`."""
        self._gather()
        plan = self.plan
        causes = Causes(
            [draws for one in self._exchanges() for draws in self._draws.get(one.probe.name, [])]
        )
        shared = [name for name in _SHARED if name not in plan.left_out]
        names = dict.fromkeys([*plan.checks, *shared, *self._tallies])
        checks = [self._verdict(name, causes, key_variable) for name in names]
        skipped = (plan.left_out | NOT_PROBED).items()
        return checks + [Check(n, "not checked", reason=r) for n, r in skipped if n not in names]

    def _verdict(self, name: str, causes: Causes, key_variable: str) -> Check:
        tally = self._tallies[name]
        if tally.faults:
            cause, exchange, detail = min(tally.faults, key=lambda fault: not fault.cause)
            cause = cause or causes.of(name)
            where = ". ".join(filter(None, (detail, self._spread(tally))))
            request = curl(self.run.server, exchange.request, key_variable)
            return Check(name, "failed", tally.tokens, cause, where, request)
        required, weight = next(iter(tally.against.items()), ("", 1))
        if tally.tokens and weight >= 1 and not tally.refusal:
            return Check(name, "proved" if tally.is_exact else "consistent", tally.tokens)
        if tally.refusal:
            reason = REFUSED + tally.refusal
        elif tally.unusable:
            reason = f"a reply cannot be judged: {tally.unusable}"
        elif tally.tokens:
            reason = f"too few tokens could have shown that {required}"
        else:
            reason = "the run has no reply with the logprobs that it needs"
        return Check(name, "not checked", tally.tokens, reason)

    def _spread(self, tally: _Tally) -> str:
        """How many requests a fault touched, and whether all were on some of the replicas."""
        probes = {fault.exchange.probe.name: fault.exchange.probe for fault in tally.faults}
        everywhere = {
            fault.exchange.probe.replica for one in self._tallies.values() for fault in one.faults
        }
        text = f"It showed in {len(probes)} request{'s' * (len(probes) > 1)}"
        if None not in everywhere and len(everywhere) < self.run.server.replicas:
            text += f", and only on replica {', '.join(sorted(map(str, everywhere)))}"
        return text

    def _own_draws(self, check: str) -> list[Draws]:
        own = (one for one in self._exchanges() if one.probe.check == check)
        return [draws for one in own for draws in self.draws_of(one)]

    def _exchanges(self) -> list[Exchange]:
        """The run's exchanges, in an order that does not depend on which reply came first."""
        return sorted(self.run.exchanges, key=lambda one: (len(one.probe.name), one.probe.name))

    def _gather(self) -> None:
        """Fill the tallies anew from all the replies so far."""
        self._tallies = defaultdict(_Tally)
        raw_rows = RawRows(self.run.exchanges)
        for exchange in self._exchanges():
            probe, tally = exchange.probe, self._tallies[exchange.probe.check]
            for rule in probe.wrong_rules:
                tally.against.setdefault(rule.cause, 0)
            # The check that lacks its evidence if there is no reply to judge.
            lacking = self._tallies["context"] if probe.rescores and not probe.closed else tally
            if exchange.status >= 500 and exchange.status != HTTPStatus.NOT_IMPLEMENTED:
                cause = f"the server failed with status {exchange.status}: {exchange.error}"
                tally.faults.append(_Fault(cause, exchange))
            elif exchange.status != 200:
                lacking.refusal = exchange.error or f"status {exchange.status}"
            elif exchange.error:
                lacking.unusable = exchange.error
            elif len(exchange.choices) != probe.n:
                cause = "n is ignored" if exchange.choices else "a reply has no completion"
                tally.faults.append(_Fault(cause, exchange))
            elif not probe.rescores:
                for index, choice in enumerate(exchange.choices):
                    self._add_form(exchange, choice)
                    self._add_ending(exchange, index)
                self._add_draws(exchange)
                if needs_raw_rows(probe):
                    self._add_values(exchange, raw_rows)
        self._add_uneven_refusals()
        self._add_likelihoods()
        self._add_repeats()
        self._add_independence("no seed", "requests without a seed share their noise")
        self._add_independence("n", "the completions of one request share their noise")

    def _add_form(self, exchange: Exchange, choice: Choice) -> None:
        server, probe = self.run.server, exchange.probe
        is_named = contracts.shows_named(server, probe)
        tally = self._tallies["logprob_token_ids" if is_named else "logprobs"]
        tally.is_exact = server.replays
        tally.tokens += len(choice.tokens)
        if cause := contracts.logprobs_fault(server, probe, choice):
            tally.faults.append(_Fault(cause, exchange))
        if probe.scores_prompt and (cause := contracts.prompt_fault(probe, choice)):
            self._tallies[probe.check].faults.append(_Fault(cause, exchange))
        if probe.route == "completions" and (cause := contracts.text_fault(server, probe, choice)):
            self._tallies[probe.check].faults.append(_Fault(cause, exchange))

    def _add_ending(self, exchange: Exchange, index: int) -> None:
        probe, choice = exchange.probe, exchange.choices[index]
        tally = self._tallies[probe.check]
        if (probe.name, index) not in self._endings:
            fault = contracts.ending_fault(self.run.server, probe, choice)
            self._endings[probe.name, index] = fault
        if fault := self._endings[probe.name, index]:
            self._tallies[fault[0]].faults.append(_Fault(fault[1], exchange))
        elif probe.check in contracts.ENDING_CHECKS:
            tally.tokens += max(len(choice.tokens), 1)
            for rule in probe.wrong_rules:
                tally.against[rule.cause] += contracts.shows_ending(probe, choice)

    def _add_draws(self, exchange: Exchange) -> None:
        probe, tally = exchange.probe, self._tallies[exchange.probe.check]
        for draws in self.draws_of(exchange):
            replay = draws.replay
            if draws.refuted is not None:
                position, token = replay.positions[draws.refuted], replay.tokens[draws.refuted]
                right = draws.right.tokens[draws.refuted]
                instead = f"should be {right}" if replay.is_exact else "is outside the kept set"
                detail = f"Token {position} of {probe.name!r} is {token}, and {instead}"
                tally.faults.append(_Fault("", exchange, detail))
            if probe.check not in contracts.ENDING_CHECKS:
                tally.tokens += draws.count
                tally.is_exact &= replay.is_exact and bool(probe.closed)
                for cause, weight in draws.against.items():
                    tally.against[cause] += weight

    def _add_values(self, exchange: Exchange, raw_rows: RawRows) -> None:
        """Hold a reply's logprobs to those that a second request gave for the same tokens."""
        server, probe, raw = self.run.server, exchange.probe, raw_rows.along(exchange)
        gaps = list(gaps_from_raw(server, exchange, raw).values())
        if not gaps:
            return
        tally = self._tallies[probe.check if probe.closed else "context"]
        if probe.check not in contracts.ENDING_CHECKS:
            tally.is_exact = False
        rules = probe.wrong_rules if probe.closed else []
        wrong = {
            rule.cause: list(gaps_from_raw(server, exchange, raw, rule.changes).values())
            for rule in rules
            if not rule.extra_kept
        }
        if not exceeds(gaps, self._limit):
            tally.tokens += 0 if probe.closed else len(gaps)
            for cause, others in wrong.items():
                tally.against[cause] += exceeds(others, self._limit)
            return
        if probe.closed:
            fitting = (cause for cause in wrong if not exceeds(wrong[cause], self._limit))
            cause = next(fitting, "the logprobs do not follow the request's parameters")
        else:
            cause = "a reply's logprobs are not those of its context, as from a stale cache"
        drift = statistics.median(gaps)
        detail = (
            f"A second pass over {probe.name!r} moves them by {drift:.2g}, past {self._limit:g}"
        )
        tally.faults.append(_Fault(cause, exchange, detail))

    def _add_uneven_refusals(self) -> None:
        """Fail a check that one replica refuses and others take, since replicas must agree."""
        routed = [one for one in self._exchanges() if one.probe.replica is not None]
        answering: dict[str, set[int | None]] = defaultdict(set)
        for exchange in routed:
            if exchange.status == 200:
                answering[exchange.probe.check].add(exchange.probe.replica)
        for exchange in routed:
            probe = exchange.probe
            if answering[probe.check] and probe.replica not in answering[probe.check]:
                error = exchange.error or f"status {exchange.status}"
                cause = f"a replica refuses what the others take: {error}"
                self._tallies[probe.check].faults.append(_Fault(cause, exchange))

    def _add_likelihoods(self) -> None:
        """Run the statistical tests. A repeat is left out, since its noise is not independent."""
        ratios: dict[tuple[str, str], list[tuple[float, Exchange]]] = defaultdict(list)
        pooled = self._tallies["distribution"]
        pooled.is_exact = False
        for exchange in self._exchanges():
            probe = exchange.probe
            for draws in [] if probe.rescores or probe.repeats else self.draws_of(exchange):
                pooled.tokens += draws.count if draws.for_tilts else 0
                for check, own in (
                    (probe.check, draws.for_rules),
                    ("distribution", draws.for_tilts),
                ):
                    for cause, ratio in own.items():
                        ratios[check, cause].append((ratio, exchange))
        evidence = {key: log_evidence([ratio for ratio, _ in own]) for key, own in ratios.items()}
        for check, cause in sorted(evidence, key=evidence.__getitem__, reverse=True):
            if evidence[check, cause] > ALARM:
                _, clearest = max(ratios[check, cause], key=lambda pair: pair[0])
                digits = evidence[check, cause] / math.log(10)
                detail = f"That makes the tokens 10^{digits:.0f} times as likely"
                self._tallies[check].faults.append(_Fault(cause, clearest, detail))

    def _add_repeats(self) -> None:
        """Test that a request which is sent twice with one seed gets the same reply."""
        draws = {one.replay.probe.name: one for one in self._own_draws("seed")}
        pairs = [
            (draws[name], second)
            for second in draws.values()
            if (name := second.replay.probe.repeats) in draws
        ]
        if not draws:
            return
        tally = self._tallies["seed"]
        tally.against[_NO_REPEAT] = 0
        if not pairs:
            return
        shared, ratios = zip(*(seeds.weigh_repeat(*pair) for pair in pairs), strict=True)
        tally.against[_NO_REPEAT] = max(
            seeds.weigh_against_luck(first, length, len(pairs))
            for (first, _), length in zip(pairs, shared, strict=True)
        )
        if log_evidence(list(ratios)) > ALARM:
            for (first, second), length, ratio in zip(pairs, shared, ratios, strict=True):
                if ratio > 0:
                    cause = f"{_NO_REPEAT}, though the logprobs are the same"
                    detail = f"Sent twice, {first.replay.probe.name!r} differs at token {length}"
                    tally.faults.append(_Fault(cause, second.replay.exchange, detail))

    def _add_independence(self, check: str, cause: str) -> None:
        """Test that the replies of `check` do not share their noise."""
        groups: dict[str, list[Draws]] = defaultdict(list)
        for draws in self._own_draws(check):
            groups[draws.replay.probe.name if check == "n" else ""].append(draws)
        if not groups:
            return
        tally = self._tallies[check]
        pairs = sum(len(group) ** 2 for group in groups.values())
        is_shown = any(seeds.could_show_twin(group, pairs) for group in groups.values())
        tally.against = defaultdict(float, {cause: float(is_shown)} | tally.against)
        for group in groups.values():
            if twin := seeds.find_twin(group, pairs):
                tally.faults.insert(0, _Fault(cause, twin.replay.exchange))
