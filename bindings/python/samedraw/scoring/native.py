"""Hands tensors to the extension, in the types and on the devices that it reads."""

from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from samedraw import _C
from samedraw.runner import runner_options
from samedraw.scoring.given import Given, Options
from samedraw.scoring.ids import IGNORED, PADDING
from samedraw.scoring.scores import RowScores

Rows = slice | Tensor
"""Some of a call's rows: a range, or their indices."""
ALL_ROWS = slice(None)
_CPU = torch.device("cpu")
_INT32 = torch.iinfo(torch.int32)
_Part = TypeVar("_Part", Tensor, Tensor | None)


def on_host(tensor: Tensor) -> bool:
    """Whether the values can be checked without a wait."""
    return tensor.is_cpu


def taken(tensor: _Part, rows: Rows) -> _Part:
    """Some rows of a tensor. None stays None."""
    if tensor is None:
        return None
    if isinstance(rows, slice):
        return tensor[rows]
    return tensor.index_select(0, moved(rows, tensor.device))


def moved(tensor: _Part, device: torch.device, dtype: torch.dtype | None = None) -> _Part:
    """A contiguous tensor on `device`, with no wait for a GPU that it goes to. None stays None."""
    if tensor is None:
        return None
    return tensor.to(device, dtype, non_blocking=device != _CPU).resolve_neg().contiguous()


class Sets(NamedTuple):
    """Row r has the set `ids[starts[r]:ends[r]]`."""

    ids: Tensor
    starts: Tensor
    ends: Tensor

    @classmethod
    def on(cls, device: torch.device, ids: Tensor, offsets: Tensor) -> "Sets":
        offsets = moved(offsets, _CPU if offsets.is_cpu else device, torch.int64)
        ids, starts, ends = cls(ids, offsets[:-1], offsets[1:]).take(ALL_ROWS)
        ids = _narrow(moved(ids, device), "kept_token_ids")
        return cls(ids, moved(starts, device), moved(ends, device))

    def take(self, rows: Rows) -> "Sets":
        """The sets of some rows. On the host, the ids before and after those sets are dropped."""
        starts, ends = taken(self.starts, rows), taken(self.ends, rows)
        if not on_host(starts):
            return Sets(self.ids, starts, ends)
        if not len(starts):
            return Sets(self.ids[:0], starts, ends)
        first, last = max(int(starts.min()), 0), max(int(ends.max()), 0)
        return Sets(self.ids[first:last], starts - first, ends - first)


class Ready(NamedTuple):
    """`Given`, as the extension reads it."""

    token_ids: Tensor
    temperatures: Tensor | None
    named_ids: Tensor | None
    sets: Sets | None

    @classmethod
    def of(cls, given: Given, device: torch.device, options: Options) -> "Ready":
        """Bring the arguments to the host for checking, unless the call must not wait for a GPU."""

        def home(tensor: Tensor) -> torch.device:
            return device if options.differentiable and not tensor.is_cpu else _CPU

        tokens, temperatures, named, kept_ids, offsets, cut = given
        tokens = _narrow(moved(tokens, home(tokens)), "token_ids")
        if temperatures is not None:
            temperatures = moved(temperatures, home(temperatures))
        if named is not None:
            named = _narrow(moved(named, home(named)), "named_token_ids")
        if kept_ids is None or offsets is None:
            return cls(tokens, temperatures, named, None)
        if cut is not None:
            cut = moved(cut, home(cut), torch.bool)
            if on_host(cut) and on_host(tokens):
                if len(rows := (cut & (tokens != IGNORED)).nonzero()):
                    cause = f"the set of token {int(rows[0])} was cut at max_kept_tokens"
                    raise ValueError(f"kept_token_ids: {cause}")
            else:  # The kernel gives NaN for a token of -1.
                tokens = moved(tokens, device)
                tokens = tokens.masked_fill(moved(cut, device) & (tokens != IGNORED), -1)
        return cls(tokens, temperatures, named, Sets.on(home(kept_ids), kept_ids, offsets))

    def take(self, rows: Rows) -> "Ready":
        tokens, temperatures, named, sets = self
        return Ready(
            taken(tokens, rows),
            taken(temperatures, rows),
            taken(named, rows),
            None if sets is None else sets.take(rows),
        )


def score(
    logits: Tensor, ready: Ready, options: Options, group: _C.Group | None = None
) -> tuple[RowScores, int]:
    """Return the scores, and the token id of the first column of `logits`."""
    tokens, temperatures, named, sets = ready
    kept_ids, starts, ends = sets or (None, None, None)
    stats, set_stats = (
        torch.empty(len(tokens), words, dtype=torch.int32, device=logits.device)
        for words in (_C.row_stats_words, 0 if sets is None else _C.set_stats_words)
    )
    scores, first_id = _C.score(
        runner_options(options.vocab_size, device=logits.device, on_nan=options.on_nan),
        _matrices(logits),
        tokens,
        temperatures,
        named,
        kept_ids,
        starts,
        ends,
        [
            part is not None and not on_host(part)
            for part in (tokens, temperatures, named, kept_ids)
        ],
        options.top_n,
        options.raw_logits,
        options.entropy_over == "vocabulary",
        stats,
        None if sets is None else set_stats,
        group,
        logits.shape[-1],
    )
    ids, values = scores.array("ids"), scores.array("values")

    def others(table: Tensor, name: str) -> Tensor:
        if named is None:
            return table[:, 1:]
        cells = scores.array(name) if named.numel() else table.new_empty(0)
        return torch.cat([table[:, 1:], cells.view(named.shape)], 1)

    other_ids, other_values = others(ids, "named_ids"), others(values, "named_values")
    ranks, entropy = scores.array("ranks"), scores.array("entropy")
    rows = RowScores(values[:, 0], ranks, entropy, other_ids, other_values, stats, set_stats)
    return rows, first_id


class Upstream(NamedTuple):
    """What the forward pass saved, and the loss's gradients with respect to its results."""

    stats: Tensor
    set_stats: Tensor
    kept_ids: Tensor | None
    kept_offsets: Tensor | None
    other_ids: Tensor
    other_values: Tensor
    by_logprob: Tensor | None
    """The loss's gradient with respect to the logprobs. Every name with `by_` reads this way."""
    by_entropy: Tensor | None
    by_others: Tensor | None


class Gradient:
    """Writes the gradient with respect to any rows and columns of the logits.

    It covers `rows` of the call, and `of` counts its own `rows` among those.
    """

    def __init__(self, upstream: Upstream, options: Options, rows: Rows = ALL_ROWS) -> None:
        device = upstream.stats.device
        self._options = options
        self._stats = moved(taken(upstream.stats, rows), device)
        self._set_stats = self._sets = None
        if upstream.kept_ids is not None and upstream.kept_offsets is not None:
            self._set_stats = moved(taken(upstream.set_stats, rows), device)
            self._sets = Sets.on(device, upstream.kept_ids, upstream.kept_offsets).take(rows)
        self._by_logprob = moved(taken(upstream.by_logprob, rows), device)
        self._by_entropy = moved(taken(upstream.by_entropy, rows), device)
        self._others: tuple[Tensor, Tensor, Tensor] | None = None
        if upstream.by_others is not None and upstream.by_others.numel():
            ids, values = taken(upstream.other_ids, rows), taken(upstream.other_values, rows)
            # Neither padding nor a value of -inf depends on the logits.
            constant = (ids == PADDING) | (values == -torch.inf)
            ids, order = ids.masked_fill(constant, PADDING).sort(stable=True)
            by_others = taken(upstream.by_others, rows).masked_fill(constant, 0).gather(1, order)
            self._others = ids.contiguous(), by_others.contiguous(), by_others.sum(1)

    def of(self, logits: Tensor, first_id: int, rows: slice = ALL_ROWS) -> Tensor:
        out = logits.new_empty(logits.shape)
        ids, by_others, total = (taken(part, rows) for part in self._others or [None] * 3)
        kept_ids, starts, ends = (None,) * 3 if self._sets is None else self._sets.take(rows)
        _C.score_gradient(
            runner_options(self._options.vocab_size, device=logits.device),
            _matrices(logits),
            first_id,
            logits.shape[-1],
            out,
            self._stats[rows],
            taken(self._set_stats, rows),
            kept_ids,
            starts,
            ends,
            self._options.raw_logits,
            self._options.entropy_over == "vocabulary",
            taken(self._by_logprob, rows),
            taken(self._by_entropy, rows),
            0 if ids is None else ids.shape[1],
            ids,
            by_others,
            total,
        )
        return out


def _matrices(logits: Tensor) -> list[Tensor]:
    """Split into views of two dimensions, as few as the strides allow."""
    try:
        return [logits.detach().view(logits.shape[:-1].numel(), logits.shape[-1])]
    except RuntimeError:
        return [matrix for part in logits for matrix in _matrices(part)]


def _narrow(ids: Tensor, name: str) -> Tensor:
    """Return ids as int32. On the host, one that does not fit is refused."""
    if ids.dtype == torch.int32:
        return ids
    if not on_host(ids) or not ids.numel():
        # Clamped, so that an id outside the vocabulary does not wrap into it.
        return ids.long().clamp(_INT32.min, _INT32.max).int()
    array = ids.numpy()
    narrow = array.astype(np.int32)
    if (wrong := array[narrow != array]).size:
        raise ValueError(f"{name} has token id {wrong[0]}, which is outside the vocabulary")
    return torch.from_numpy(narrow)
