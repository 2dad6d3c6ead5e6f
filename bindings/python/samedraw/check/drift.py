"""How far two sets of logprobs for the same context are apart."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from samedraw.check.draws import log_softmax
from samedraw.check.records import MASKED, Exchange, Probe, Row, Server
from samedraw.check.replay import UNKNOWN_TOKEN, Replay

_FEW_POSITIONS = 6
_OFFSETS = np.arange(-150, 60, 0.25)


def gap(first: Row, second: Row, *, may_mask: int) -> float:
    """The largest change among the tokens that both rows show, each normalised over those.

    Rows with no such token are infinitely far apart. So are rows in which more than `may_mask`
    tokens are at -inf on one side only.
    """
    both = [(first[token], second[token]) for token in first.keys() & second.keys()]
    finite = [pair for pair in both if min(pair) > MASKED]
    if not finite or sum(min(pair) <= MASKED < max(pair) for pair in both) > may_mask:
        return math.inf
    ours, theirs = log_softmax(np.array(finite).T)
    return float(np.abs(ours - theirs).max())


def gap_for(probe: Probe, first: Row, second: Row) -> float:
    """The gap between two rows in a probe's mode, on the scale of the model's own logits."""
    if probe.mode.startswith("raw"):
        return gap(first, second, may_mask=0)
    # Drift can move a filter's cut, but not a mask.
    may_mask = 2 if probe.mode.startswith("processed") else 0
    return gap(first, second, may_mask=may_mask) * float(probe.params.get("temperature") or 1)


def exceeds(gaps: Sequence[float], limit: float) -> bool:
    """Whether the median gap is past the limit. A median of few gaps is allowed three times it."""
    return statistics.median(gaps) > limit * (3 if len(gaps) < _FEW_POSITIONS else 1)


class RawRows:
    """The logprobs that a run's rescoring probes fetched, by their context."""

    def __init__(self, exchanges: Iterable[Exchange]) -> None:
        self._rows: dict[tuple[tuple[int, ...], tuple[int, ...]], Row] = {}
        for exchange in exchanges:
            probe = exchange.probe
            if probe.rescores and exchange.choices:
                choice = exchange.choices[0]
                text = (*probe.prompt, *choice.tokens)
                scored = enumerate(choice.prompt_rows)
                drawn = enumerate(choice.rows, len(probe.prompt))
                for length, row in scored if probe.scores_prompt else drawn:
                    self._rows.setdefault((tuple(probe.closed), text[:length]), row)

    def along(self, exchange: Exchange) -> dict[int, Row]:
        """The rows for the positions of a reply, where there are any."""
        probe, choice = exchange.probe, exchange.choices[0]
        keys = [
            (tuple(probe.closed), (*probe.prompt, *choice.tokens[:position]))
            for position in range(min(len(choice.tokens), len(choice.rows)))
        ]
        return {i: self._rows[key] for i, key in enumerate(keys) if self._rows.get(key)}


def gaps_from_raw(
    server: Server, exchange: Exchange, raw: Mapping[int, Row], changes: Mapping[str, Any] = {}
) -> dict[int, float]:
    """By position, how far a reply's logprobs are from those that `raw` calls for."""
    probe, reported = exchange.probe, exchange.choices[0].rows
    if probe.mode.startswith("raw"):
        shown = {i: row for i, row in raw.items() if row and reported[i]}
        return {i: gap_for(probe, reported[i], row) for i, row in shown.items()}
    replay = Replay(server, exchange, raw_rows=raw)
    fields = dict(changes)
    mode = fields.pop("logprobs_mode", probe.mode)
    # The repetition penalty needs the logits' offset, so each is tried.
    needs_offset = (probe.params | fields).get("repetition_penalty")
    offsets = _OFFSETS if needs_offset and server.engine == "sglang" else np.zeros(1)
    if len(offsets) > 1:
        replay.prompt = [UNKNOWN_TOKEN]  # SGLang's counts the output only.

    gaps = {}
    for place, position in enumerate(replay.positions.tolist()):
        values = replay.values[place] + offsets[:, None]
        tried = replay.run(fields, values=values, places=np.full(len(offsets), place), mode=mode)
        columns = np.flatnonzero(replay.shown[place])
        ids = [replay.ids[column] for column in columns]
        rows = (dict(zip(ids, row, strict=True)) for row in tried.values[:, columns].tolist())
        gaps[position] = min(gap_for(probe, reported[position], row) for row in rows)
    return gaps
