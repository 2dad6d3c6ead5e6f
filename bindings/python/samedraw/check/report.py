"""The results, as plain data."""

import dataclasses
import json
import math
import shlex
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal

from samedraw.check.dialects import DIALECTS
from samedraw.check.records import Request, Server

KEY_VARIABLE = "SAMEDRAW_API_KEY"
AGAINST_KEY_VARIABLE = "SAMEDRAW_AGAINST_API_KEY"
Verdict = Literal["proved", "consistent", "failed", "not checked"]
Likeness = Literal["identical", "within drift", "different"]


@dataclass
class Check:
    """One parameter, route or promise of one server."""

    name: str
    """Such as "top_p" or "chat"."""
    verdict: Verdict
    """Replay proves. Statistics, and rows that are seen only in part, are at best consistent."""
    tokens: int = 0
    """How many tokens were as they should be."""
    reason: str = ""
    """A failure's likely cause, or why there was no check."""
    detail: str = ""
    """Where a failure showed."""
    request: str = ""
    """A `curl` command that sends the request in which it showed."""


@dataclass
class Deployment:
    """The checks of one server or saved run."""

    source: str
    """The URL or the file."""
    description: str
    """The engine and the model, and how its draws were judged."""
    checks: list[Check]
    """Every check, also those that did not run."""
    tokens: int
    """How many tokens the server generated."""
    unfinished: str | None
    """Why the run ended early, if it did."""

    @property
    def failures(self) -> list[Check]:
        """The checks that failed."""
        return [check for check in self.checks if check.verdict == "failed"]

    @property
    def overview(self) -> str:
        """How many checks have each verdict."""
        counts = Counter(check.verdict for check in self.checks)
        order: tuple[Verdict, ...] = ("failed", "proved", "consistent", "not checked")
        return ", ".join(f"{counts[verdict]} {verdict}" for verdict in order if counts[verdict])


@dataclass
class Pair:
    """Two deployments' replies to one request."""

    name: str
    """The probe's."""
    verdict: Likeness
    """Identical replies have the same tokens, and the same bits in every logprob."""
    drift: float
    """The median, over the positions compared, of the largest change in a logprob."""
    positions: int
    """How many were compared."""
    divergence: int | None
    """The position of the first token that differs."""
    explanation: str
    """Why they differ."""
    shared_text: str
    """The text before the divergence."""
    texts: tuple[str, str]
    """Each side's text from there on."""


@dataclass
class Comparison:
    """Two deployments, request by request."""

    pairs: list[Pair]
    """The requests that both answered."""
    drift: float
    """The median over all positions."""
    limit: float
    """The most drift that passes."""
    exact: bool
    """Whether only identical replies pass."""

    @property
    def failures(self) -> list[Pair]:
        """The pairs that do not pass."""
        passing = ("identical",) if self.exact else ("identical", "within drift")
        return [pair for pair in self.pairs if pair.verdict not in passing]

    @property
    def failed(self) -> bool:
        """Whether any pair fails, or all together drift too far."""
        return bool(self.failures) or self.drift > self.limit

    @property
    def overview(self) -> str:
        """How many pairs have each verdict, and the drift."""
        counts = Counter(pair.verdict for pair in self.pairs)
        order: tuple[Likeness, ...] = ("different", "within drift", "identical")
        parts = ", ".join(f"{counts[verdict]} {verdict}" for verdict in order if counts[verdict])
        limit = "equal bits are demanded" if self.exact else f"the limit is {self.limit:g}"
        return f"{parts}. The median drift is {self.drift:.2g}, and {limit}"


@dataclass
class Report:
    """What `run` found. `assert report.passed, report` prints every failure."""

    deployments: list[Deployment]
    """The target, and then what it was compared with."""
    comparison: Comparison | None = None
    """None without `against`."""
    obstacles: list[str] = field(default_factory=list)
    """What kept the check from being whole."""

    @property
    def status(self) -> int:
        """The command's exit status: 0 for a pass, 1 for a fault, 2 if it could not check."""
        differs = self.comparison is not None and self.comparison.failed
        if differs or any(deployment.failures for deployment in self.deployments):
            return 1
        return 2 if self.obstacles else 0

    @property
    def passed(self) -> bool:
        """Whether the check ran to its end and found no fault."""
        return self.status == 0

    @property
    def result(self) -> str:
        """The status in words."""
        return ("passed", "failed", "could not check")[self.status]

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` prints. An infinite drift is None."""

        def strict(items: list[tuple[str, Any]]) -> dict[str, Any]:
            return {name: None if value == math.inf else value for name, value in items}

        fields = dataclasses.asdict(self, dict_factory=strict)
        return {"result": self.result, "status": self.status, **fields}

    def __repr__(self) -> str:
        lines = [f"samedraw check {self.result}", *self.obstacles]
        for deployment in self.deployments:
            lines.append(f"{deployment.source}: {deployment.overview}")
            lines += [f"  {check.name}: {check.reason}" for check in deployment.failures]
        if self.comparison:
            lines.append(f"Compared: {self.comparison.overview}")
            lines += [f"  {pair.name}: {pair.explanation}" for pair in self.comparison.failures]
        return "\n".join(line.encode("unicode_escape").decode() for line in lines)


def describe(server: Server) -> str:
    engine = DIALECTS[server.engine].title + (" with samedraw" if server.has_samedraw else "")
    replicas = f" on {server.replicas} replicas" if server.replicas > 1 else ""
    method = "replay" if server.replays else "statistics"
    return f"{engine}, serving {server.model}{replicas}. Draws are judged by {method}."


def curl(server: Server, request: Request, key_variable: str) -> str:
    words = ["curl", server.url + request.path, "-H", "Content-Type: application/json"]
    for name, value in request.headers.items():
        words += ["-H", f"{name}: {value}"]
    key = f' -H "Authorization: Bearer ${key_variable}"' if server.needs_key else ""
    body = json.dumps(request.body, separators=(",", ":"))
    return f"{shlex.join(words)}{key} -d {shlex.quote(body)}"
