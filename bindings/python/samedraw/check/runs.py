"""Check a server or a saved run, and compare it with another."""

import contextlib
import os
from collections.abc import Collection, Iterator
from pathlib import Path

from samedraw import _check_defaults as defaults
from samedraw.check import saved
from samedraw.check.client import Client
from samedraw.check.compare import compare
from samedraw.check.discovery import discover
from samedraw.check.judge import REFUSED, Judge
from samedraw.check.records import CheckError, Engine, Run
from samedraw.check.report import (
    AGAINST_KEY_VARIABLE,
    KEY_VARIABLE,
    Check,
    Deployment,
    Report,
    describe,
)
from samedraw.check.session import Progress, Session

Source = str | os.PathLike[str]
# Unless some of these ran, a run has shown nothing about a server's draws.
_ESSENTIAL = ("temperature", "whole vocabulary")
_KEY_VARIABLES = (KEY_VARIABLE, AGAINST_KEY_VARIABLE)


def run(
    target: Source,
    *,
    against: Source | None = None,
    allow_unchecked: Collection[str] = (),
    save: Source | None = None,
    drift: float = defaults.DRIFT,
    exact: bool = False,
    model: str | None = None,
    engine: Engine | None = None,
    seed: int | None = None,
    rounds: int = 1,
    concurrency: int = defaults.CONCURRENCY,
    timeout: float = defaults.TIMEOUT,
    progress: Progress = lambda url, done, planned: None,
) -> Report:
    """Do what `samedraw check` does. Raises `CheckError` if there is nothing to report.

    An API key is read from SAMEDRAW_API_KEY, and for `against` from SAMEDRAW_AGAINST_API_KEY.

    Args:
        target: A server's URL, or a saved run.
        against: Another, which is checked too and compared with the target.
        allow_unchecked: The names of checks that may end as "not checked". Otherwise a run does not
            pass if the server refuses a check, or if most checks could not be decided.
        save: A file for the target's run, which is written as the replies arrive.
        drift: The most by which logprobs for one context may differ, as a median over a reply.
        exact: Demand that the two give the same bits.
        model: The model to ask for. By default the server's first.
        engine: "vllm", "sglang" or "llama.cpp", for a server that does not say which it is.
        seed: Picks the probes' prompts and seeds. By default a saved run's, or else 0.
        rounds: Send this many times as many probes, to find smaller faults by statistics.
        concurrency: The most requests in flight.
        timeout: The most seconds that one request may take.
        progress: Is called with a server's URL, and its requests answered and planned so far.
    """
    sources = [os.fspath(source) for source in (target, against) if source is not None]
    _check_arguments(sources, save, exact, engine)
    if not any(map(is_url, sources)) and (model, engine, seed, rounds) != (None, None, None, 1):
        raise CheckError("--model, --engine, --seed and --rounds are for a server, not a saved run")
    limits = {"drift": drift, "rounds": rounds, "concurrency": concurrency, "timeout": timeout}
    for name, value in limits.items():
        if not 0 < value < 1e6:
            raise CheckError(f"{name} must be above 0 and below a million, got {value}")

    loaded = {i: saved.load(Path(one)) for i, one in enumerate(sources) if not is_url(one)}
    if seed is None:
        seed = next((one.seed for one in loaded.values()), 0)
    clients = {
        i: Client(source, _KEY_VARIABLES[i], concurrency, timeout)
        for i, source in enumerate(sources)
        if i not in loaded
    }
    runs = loaded | {i: Run(discover(one, model, engine), seed) for i, one in clients.items()}
    judges = [Judge(runs[i], drift) for i in range(len(sources))]

    with contextlib.ExitStack() as stack:
        writer = saved.Writer(stack.enter_context(open(save, "wb")), runs[0]) if save else None
        sessions = {
            i: Session(client, judges[i], writer if i == 0 else None, progress)
            for i, client in clients.items()
        }
        for session in sessions.values():
            session.check(rounds)
        if sessions and against is not None:
            live = min(sessions)
            sessions[live].follow(runs[1 - live])
        if writer:
            writer.end(runs[0])

    names = [clients[i].url if i in clients else source for i, source in enumerate(sources)]
    allowed = {allow_unchecked} if isinstance(allow_unchecked, str) else set(allow_unchecked)
    return _report(names, judges, allowed, drift, exact)


def is_url(source: str) -> bool:
    return source.lower().startswith(("http://", "https://"))


def _check_arguments(
    sources: list[str], save: Source | None, exact: bool, engine: str | None
) -> None:
    if exact and len(sources) == 1:
        raise CheckError("--exact is for comparing two deployments: name one with --against")
    if engine not in (None, *defaults.ENGINES):
        raise CheckError(f"engine must be one of {', '.join(defaults.ENGINES)}, got {engine!r}")
    if save is None:
        return
    if not is_url(sources[0]):
        raise CheckError(f"--save is for a server's URL, and {sources[0]} is not one")
    if any(Path(save).resolve() == Path(source).resolve() for source in sources):
        raise CheckError(f"--save would overwrite {save}, which is the run to compare with")


def _report(
    names: list[str], judges: list[Judge], allowed: set[str], drift: float, exact: bool
) -> Report:
    report = Report([])
    for name, judge, key_variable in zip(names, judges, _KEY_VARIABLES, strict=False):
        run, checks = judge.run, judge.checks(key_variable)
        tokens = sum(len(choice.tokens) for one in run.exchanges for choice in one.choices)
        report.deployments.append(
            Deployment(name, describe(run.server), checks, tokens, run.unfinished)
        )
        if run.unfinished:
            report.obstacles.append(f"The run did not finish: {run.unfinished}")
        else:
            report.obstacles += _shortfalls(name, checks, judge.plan.expected, allowed)
    known = {check.name for side in report.deployments for check in side.checks}
    for unknown in sorted(allowed - known):
        report.obstacles.append(f"--allow-unchecked names {unknown!r}, which is not a check")
    if len(judges) == 2:
        try:
            report.comparison = compare(judges[0], judges[1], drift, exact)
        except CheckError as error:
            report.obstacles.append(f"There is no comparison, since {error}")
    return report


def _shortfalls(
    source: str, checks: list[Check], expected: set[str], allowed: set[str]
) -> Iterator[str]:
    """The ways in which a run checked too little to pass."""
    if all(one.verdict == "not checked" for one in checks if one.name in _ESSENTIAL):
        yield f"None of the draws of {source} could be checked"
        return
    unchecked = [one for one in checks if one.verdict == "not checked" and one.name not in allowed]
    advice = "To pass without a check, name it with --allow-unchecked"
    if refused := [one.name for one in unchecked if one.reason.startswith(REFUSED)]:
        yield f"{source} refused the checks {', '.join(map(repr, refused))}. {advice}"
    elif (missing := sum(one.name in expected for one in unchecked)) > len(expected) / 2:
        yield f"{missing} of the {len(expected)} checks of {source} were not decided. {advice}"
