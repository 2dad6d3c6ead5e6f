"""Send a live server its probes, in waves, until each check is decided."""

import random
from collections.abc import Callable, Iterable

from samedraw.check.client import Client, Response
from samedraw.check.compare import common_requests, directly_compared
from samedraw.check.dialects import dialect_of
from samedraw.check.judge import Judge
from samedraw.check.records import CheckError, Exchange, Probe, Run
from samedraw.check.replies import Reader
from samedraw.check.saved import Writer

Progress = Callable[[str, int, int], None]
_MOST_DOUBLINGS = 3


class Session:
    """Adds a server's replies to the run of `judge`. A failure to reach it ends the run there."""

    def __init__(
        self, client: Client, judge: Judge, writer: Writer | None, progress: Progress
    ) -> None:
        self._client, self._judge, self._writer, self._progress = client, judge, writer, progress
        self._run, self._plan = judge.run, judge.plan
        self._rng = random.Random(self._run.seed)
        self._planned = 0

    def check(self, rounds: int) -> None:
        """Send every probe to every replica, and then more for the checks that are undecided."""
        copies = range(rounds * max(2, self._run.server.replicas))
        checks = self._plan.checks
        for _ in range(1 + _MOST_DOUBLINGS):
            replies = self.send(self._plan.probes(copies, checks))
            self.send(self._plan.follow_ups(replies))
            checks = self._judge.undecided()
            copies = range(copies.stop, 2 * copies.stop)

    def follow(self, other: Run) -> None:
        """Feed this server the other's tokens, so that they can be compared past a divergence."""
        self.send(
            probe.model_copy(update={"name": f"other side's {probe.name}", "check": "context"})
            for ours, theirs in common_requests(self._run, other)
            for probe in self._plan.rescoring(
                theirs, directly_compared(ours, theirs), may_trace=True
            )
        )

    def send(self, wanted: Iterable[Probe]) -> list[Exchange]:
        """Send probes, shuffled so that unlike requests share batches and reuse slots."""
        run, probes = self._run, sorted(wanted, key=lambda probe: probe.name)
        if run.unfinished:
            return []
        self._rng.shuffle(probes)
        self._planned += len(probes)
        requests = [dialect_of(run.server).request(probe) for probe in probes]
        reader, before = Reader(self._client, run.server), len(run.exchanges)

        def receive(index: int, response: Response) -> None:
            run.exchanges.append(reader.exchange(probes[index], requests[index], response))
            if self._writer:
                self._writer.add(run.exchanges[-1])
            self._progress(run.server.url, len(run.exchanges), self._planned)

        try:
            self._client.send(requests, receive)
        except CheckError as error:
            run.unfinished = str(error)
        return run.exchanges[before:]
