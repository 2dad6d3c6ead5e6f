"""Both passes of `score_hidden`, a chunk of logits at a time.

The forward pass takes some rows whole. The backward pass needs only each row's saved numbers, so it
takes a few columns of many rows, and the weight's gradient needs no copy in fp32. Both passes build
their chunks from the same tiles, since a matrix product of another shape may round differently.
Both leave out the rows whose token is ignored.
"""

import zlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from samedraw.scoring import native
from samedraw.scoring.given import Given, Options
from samedraw.scoring.ids import IGNORED
from samedraw.scoring.native import ALL_ROWS, Ready, Rows, Upstream, moved, taken
from samedraw.scoring.ranks import Ranks
from samedraw.scoring.scores import RowScores

TILE_ROWS = 512
TILE_COLUMNS = 8192
BACKWARD_ROWS = 8 * TILE_ROWS


class Layer(NamedTuple):
    """The tensors that the logits are computed from."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None

    def empty_gradients(self, wanted: list[bool]) -> tuple[Tensor, ...]:
        """Uninitialised gradients of the three. One that is not wanted has no elements."""
        return tuple(
            tensor.new_empty(tensor.shape)
            if want and tensor is not None
            else self.hidden.new_empty(0)
            for tensor, want in zip(self, wanted, strict=True)
        )


class Head(NamedTuple):
    """How the logits are computed from a `Layer`."""

    softcap: float | None
    dtype: torch.dtype
    reduces_hidden: bool
    """Whether the backward pass sums the gradient of the hidden states over the ranks."""


def forward(
    layer: Layer, head: Head, given: Given, options: Options
) -> tuple[RowScores, int, Tensor]:
    """Return the scores, the token id of the weight's first row, and a host mask of scored rows."""
    ranks, device = Ranks.named(options.group), layer.hidden.device
    group = ranks.native(device)
    with ranks.together():
        ready = Ready.of(given, device, options)
        # Read from `given`, since `ready` may have moved the ids to a GPU, which would mean a wait.
        scored = given.token_ids.cpu().long() != IGNORED
        rows = _rows_of(scored)
        ready, hidden = ready.take(rows), taken(layer.hidden, rows).to(head.dtype)
        # Ranks that differed on these would wait for a collective that the others never start.
        digest = zlib.crc32(scored.numpy().tobytes())
        shared = {
            "which token_ids are -100": f"{len(hidden)} scored, with digest {digest}",
            "whether the gradient of hidden is reduced": head.reduces_hidden,
            "the shape of hidden": list(layer.hidden.shape),
            "softcap": None if head.softcap is None else float(head.softcap),
        }
        ranks.agree("score_hidden", shared)
    with ranks.together():  # A chunk of no rows finds where this rank's tokens start.
        no_logits = hidden.new_empty(0, len(layer.weight))
        no_scores, first_id = native.score(no_logits, ready.take(slice(0)), options, group)
    size = _num_tokens(layer, options, first_id)
    weight, bias = layer.weight[:size], taken(layer.bias, slice(size))
    parts, memory = [no_scores], None
    for chunk in _slices(len(hidden), TILE_ROWS):
        with ranks.together():
            if memory is None:
                memory = hidden.new_empty(chunk.stop, size)
            logits = _logits(Layer(hidden[chunk], weight, bias), head, _tile_columns(ranks), memory)
            parts.append(native.score(logits, ready.take(chunk), options, group)[0])
    scores = RowScores(
        *(_spread(torch.cat(one), rows, len(scored)) for one in zip(*parts, strict=True))
    )
    top_n = scores.other_values.shape[1] - given.num_named()
    if top_n and not isinstance(rows, slice):
        scores.other_values[:, :top_n].masked_fill_(moved(~scored, device)[:, None], -torch.inf)
    return scores, first_id, scored


def backward(
    layer: Layer,
    head: Head,
    upstream: Upstream,
    options: Options,
    first_id: int,
    scored: Tensor,
    wanted: list[bool],
) -> tuple[Tensor, ...]:
    """Return the gradients of the layer's tensors. Each is summed in fp32, and then rounded."""
    ranks, rows = Ranks.named(options.group), _rows_of(scored)
    gradient = native.Gradient(upstream, options, rows)
    hidden = taken(layer.hidden, rows).to(head.dtype)
    size, step = _num_tokens(layer, options, first_id), _tile_columns(ranks)
    no_gradient, by_weight, by_bias = layer.empty_gradients([False, *wanted[1:]])
    by_weight[size:], by_bias[size:] = 0, 0
    by_hidden = hidden.new_zeros(hidden.shape if wanted[0] else 0, dtype=torch.float32)
    memory = hidden.new_empty(min(len(hidden), BACKWARD_ROWS), min(size, step))
    for columns in _slices(size, step):
        weight, bias = layer.weight[columns].to(head.dtype), taken(layer.bias, columns)
        weight_sum = torch.zeros_like(by_weight[columns], dtype=torch.float32)
        bias_sum = torch.zeros_like(by_bias[columns], dtype=torch.float32)
        for chunk in _slices(len(hidden), BACKWARD_ROWS):
            logits = _logits(Layer(hidden[chunk], weight, bias), head, step, memory)
            by_logits = gradient.of(logits, first_id + columns.start, chunk)
            if head.softcap is not None:
                tanh = logits.div_(head.softcap)
                torch.ops.aten.tanh_backward(by_logits, tanh, grad_input=by_logits)
            if wanted[0]:
                by_hidden[chunk] += by_logits @ weight
            if wanted[1]:
                weight_sum += by_logits.T @ hidden[chunk]
            if wanted[2]:
                bias_sum += by_logits.sum(0)
            del by_logits
        by_weight[columns], by_bias[columns] = weight_sum, bias_sum
    if not wanted[0]:
        return no_gradient, by_weight, by_bias
    if head.reduces_hidden:
        ranks.sum(by_hidden)
    return _spread(by_hidden.to(layer.hidden.dtype), rows, len(scored)), by_weight, by_bias


def _logits(layer: Layer, head: Head, tile_columns: int, memory: Tensor) -> Tensor:
    """Compute a chunk of logits into `memory`, tile by tile. The chunk starts where a tile does."""
    out = memory[: len(layer.hidden), : len(layer.weight)]
    room = out.new_empty(out[:TILE_ROWS, :tile_columns].numel())
    for across in _slices(len(layer.weight), tile_columns):
        weight = layer.weight[across].to(head.dtype)
        bias = None if layer.bias is None else layer.bias[across].to(head.dtype)
        for down in _slices(len(layer.hidden), TILE_ROWS):
            hidden = layer.hidden[down]
            tile = room[: len(hidden) * len(weight)].view(len(hidden), len(weight))
            torch.ops.aten.linear(hidden, weight, bias, out=tile)
            if head.softcap is not None:
                tile.div_(head.softcap).tanh_().mul_(head.softcap)
            out[down, across] = tile
    return out


def _tile_columns(ranks: Ranks) -> int:
    """A tile's width. Ranks split a layer to save memory, so their tiles are narrower too."""
    return TILE_COLUMNS if ranks.size == 1 else TILE_COLUMNS // 2


def _num_tokens(layer: Layer, options: Options, first_id: int) -> int:
    """How many rows of the weight are not padding."""
    return min(len(layer.weight), options.vocab_size - first_id)


def _slices(length: int, step: int) -> Iterator[slice]:
    return (slice(start, min(start + step, length)) for start in range(0, length, step))


def _rows_of(scored: Tensor) -> Rows:
    return ALL_ROWS if scored.all() else scored.nonzero()[:, 0]


def _spread(values: Tensor, rows: Rows, count: int) -> Tensor:
    """Put the values of `rows` back among `count` rows, with 0 in the others."""
    if isinstance(rows, slice):
        return values
    zeros = values.new_zeros(count, *values.shape[1:])
    return zeros.index_copy_(0, moved(rows, values.device), values)
