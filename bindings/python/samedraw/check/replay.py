"""Run a reply's own logprobs through samedraw's sampler, so that no rule is written twice."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from samedraw.check.dialects import dialect_of
from samedraw.check.records import MASKED, Exchange, Mode, Row, Server
from samedraw.params import SamplingParams
from samedraw.sampling import sample

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]

TOLERANCE = 1e-3
"""How far a logprob in fp32 may be from the value that the server's sampler used."""
UNKNOWN_TOKEN = 2**30
"""Stands for a prompt token whose id is not known. It equals no token of the model."""
_FILTERS = ("top_k", "top_p", "min_p")
# What is still to be applied to values of each mode that is not raw.
_STILL_TO_APPLY = {
    "tempered_logprobs": ("seed", "filter_order", *_FILTERS),
    "processed_logprobs": ("seed",),
    "processed_logits": ("seed",),
}


class Outcome(NamedTuple):
    """What the sampler made of some rows."""

    tokens: Ints
    """The draw from each, or -1 where no token was left."""
    values: Floats
    """By default the logprobs that it drew from, which are -inf outside the kept set."""


class Replay:
    """One completion, as a table with a row for each position that can be judged.

    A closed probe's row is whole. An open one's lacks the unlikely tokens, but the winner of a
    Gumbel-max draw is also the winner of every subset that holds it.

    Args:
        server: The server that gave the reply.
        exchange: The probe and its reply.
        index: Which of its completions.
        raw_rows: The model's own logprobs by position, to use in place of the reply's.
    """

    def __init__(
        self,
        server: Server,
        exchange: Exchange,
        index: int = 0,
        raw_rows: Mapping[int, Row] | None = None,
    ) -> None:
        self.server, self.exchange, self.index = server, exchange, index
        self.probe = probe = exchange.probe
        self.choice = choice = exchange.choices[index]
        self.prompt = probe.prompt or [UNKNOWN_TOKEN] * max(choice.prompt_length, 1)
        self._mode: Mode = probe.mode if raw_rows is None else "raw_logprobs"
        if raw_rows is None:
            length = min(len(choice.tokens), len(choice.logprobs), len(choice.rows))
            rows = dict(enumerate(choice.rows[:length]))
        else:
            rows = dict(raw_rows)
        rows = {i: row for i, row in rows.items() if row and row.keys() >= set(probe.closed)}

        self.positions: Ints = np.array(list(rows), np.int64)
        self.tokens: Ints = np.array([choice.tokens[i] for i in rows], np.int64)
        self.ids = sorted({*self.tokens.tolist(), *(i for row in rows.values() for i in row)})
        """The token of each column."""
        self.column = {token: column for column, token in enumerate(self.ids)}
        self.drawn: Ints = np.searchsorted(self.ids, self.tokens)
        """The column of each row's drawn token."""
        self.values: Floats = np.full((len(rows), len(self.ids)), -np.inf)
        self.shown: Bools = np.zeros(self.values.shape, bool)
        """Which values the server would have shown whichever token it had drawn."""
        for place, (position, row) in enumerate(rows.items()):
            columns = [self.column[token] for token in row]
            self.values[place, columns] = list(row.values())
            self.shown[place, columns] = True
            if raw_rows is None and not probe.closed and choice.tokens[position] not in row:
                self.values[place, self.drawn[place]] = choice.logprobs[position]
        self.values[self.values <= MASKED] = -np.inf

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def is_exact(self) -> bool:
        """Whether the logprobs say which token had to be drawn.

        Of n completions only the first keeps the seed. Each front end has its rule for the others.
        """
        params = self.probe.params
        has_noise = self.server.replays and "seed" in params and self.index == 0
        return has_noise or params.get("temperature") == 0

    def at_drawn(self, table: NDArray[Any]) -> NDArray[Any]:
        """Each row's entry for the token that the server drew."""
        return table[np.arange(len(self)), self.drawn]

    def slack(self) -> Floats:
        """How far each value may be off. Some servers round their logprobs to 16 bits."""
        sizes = np.abs(np.where(np.isfinite(self.values), self.values, 0))
        is_rounded = self._mode.endswith("logprobs") and np.all(sizes == sizes.astype(np.float16))
        return np.maximum(sizes / 2**7 * is_rounded, TOLERANCE)

    def run(
        self,
        changes: Mapping[str, Any] | Sequence[Mapping[str, Any]] = {},
        *,
        values: Floats | None = None,
        places: Ints | None = None,
        mode: Mode = "processed_logprobs",
    ) -> Outcome:
        """Sample the rows, each with the history that the server had there.

        Args:
            changes: To the probe's parameters, for all rows or for each.
            values: To use in place of the reported ones.
            places: The rows of the table to sample, which may repeat. By default all.
            mode: What the outcome's values are.
        """
        places = np.arange(len(self)) if places is None else places
        values = self.values[places] if values is None else values
        each = [changes] if isinstance(changes, Mapping) else changes
        fields = [self._fields(one) for one in each]
        if not self.probe.closed and any(one.get("top_p") for one in fields):
            fields = fields * (len(places) // len(fields))
            seen = np.exp(self.values[places]).sum(axis=1).clip(min=1e-30)
            fields = [_for_part(one, mass) for one, mass in zip(fields, seen, strict=True)]
        report = {"logprob_token_ids": self.ids, "logprobs_mode": mode}
        params = [sampling_params(one | report) for one in fields]

        width = max(*self.ids, *self.server.words, self.server.eos or 0) + 2
        logits = torch.full((len(places), width), -math.inf)
        logits[:, self.ids] = torch.from_numpy(values).float()
        out = sample(
            logits,
            params * (len(places) // len(params)),  # A list, so that rows keep the one seed.
            [self.prompt] * len(places),
            [self.choice.tokens[:position] for position in self.positions[places]],
            stop=False,
            eos_token_ids=width - 1,  # A spare column: a length penalty needs some EOS token.
        )
        assert out.named_tensors is not None
        tokens = out.sampled_token_ids[:, 0].masked_fill(out.num_sampled == 0, -1)
        reported = out.named_tensors.logprobs.reshape(len(places), -1)
        return Outcome(tokens.long().numpy(), reported.double().numpy())

    def _fields(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        dialect = dialect_of(self.server)
        given = {**self.probe.params, **changes}
        fields = dialect.meaning({name: v for name, v in given.items() if v is not None})
        fields.setdefault("seed", 0)
        if (names := _STILL_TO_APPLY.get(self._mode)) is None:
            return fields
        rest = {name: fields[name] for name in names if name in fields}
        return rest | {"temperature": float(fields.get("temperature") != 0)}


def replays_of(server: Server, exchange: Exchange) -> list[Replay]:
    """A table for each completion that has any position to judge."""
    found = (Replay(server, exchange, index) for index in range(len(exchange.choices)))
    return [replay for replay in found if len(replay)]


def sampling_params(fields: Mapping[str, Any]) -> SamplingParams:
    """Read a probe's parameters, in which JSON has made the keys of a bias text."""
    given = dict(fields)
    if biases := given.get("logit_bias"):
        given["logit_bias"] = {int(token): bias for token, bias in biases.items()}
    return SamplingParams(**given)


def _for_part(fields: dict[str, Any], mass: float) -> dict[str, Any]:
    """Restate top-p as a share of the mass that a row shows. This needs a temperature of 1."""
    return fields | {"top_p": min(fields.get("top_p", math.inf) / mass, 1.0)}
