"""Scores given tokens from a tensor-parallel rank's part of the vocabulary."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from samedraw import _C
from samedraw.dp.group import AnyGroup, as_group, find_group, name_of
from samedraw.scoring.from_hidden import layer_sources, read_layer, scores_of_layer
from samedraw.scoring.from_logits import scores_of_logits
from samedraw.scoring.given import EntropyOver, OnNan, read_call
from samedraw.scoring.ids import Kept, Named
from samedraw.scoring.ranks import Ranks
from samedraw.scoring.scores import Scores


def score(
    logits: Tensor,
    token_ids: Tensor | Sequence[Any],
    *,
    vocab_size: int,
    group: AnyGroup = None,
    temperature: float | Tensor | None = None,
    top_n: int = 0,
    named_token_ids: Named | None = None,
    kept_token_ids: Kept | None = None,
    entropy_over: EntropyOver = "kept",
    raw_logits: bool = False,
    on_nan: OnNan = "fail",
    differentiable: bool | None = None,
) -> Scores:
    """Return on every rank what `samedraw.score` gives for the whole rows, bit for bit.

    No logits move. Every rank must pass the same arguments apart from `logits`, with ids of the
    whole vocabulary, and compute the same loss. The backward pass then gives each rank its own
    columns of the gradient, with no communication. The arguments that are not listed here are
    those of `samedraw.score`.

    Args:
        logits: This rank's columns, which follow those of the ranks before it. Ranks may have
            different numbers of them.
        token_ids: Integers shaped like `logits` without its last dimension.
        vocab_size: The whole vocabulary. Columns past it are padding.
        group: By default torch's default group.
    """
    group, reading = _joined(group)
    with reading:
        call = read_call(
            {"logits": logits},
            token_ids,
            temperature=temperature,
            top_n=top_n,
            named_token_ids=named_token_ids,
            kept_token_ids=kept_token_ids,
            entropy_over=entropy_over,
            raw_logits=raw_logits,
            vocab_size=_whole(vocab_size),
            on_nan=on_nan,
            differentiable=differentiable,
            group=name_of(group),
        )
    return scores_of_logits(*call)


def score_hidden(
    hidden: Tensor,
    weight: Tensor,
    token_ids: Tensor | Sequence[Any],
    *,
    vocab_size: int,
    group: AnyGroup = None,
    reduce_hidden_grad: bool = True,
    bias: Tensor | None = None,
    softcap: float | None = None,
    logits_dtype: torch.dtype | None = None,
    temperature: float | Tensor | None = None,
    top_n: int = 0,
    named_token_ids: Named | None = None,
    kept_token_ids: Kept | None = None,
    entropy_over: EntropyOver = "kept",
    raw_logits: bool = False,
    on_nan: OnNan = "fail",
    differentiable: bool | None = None,
) -> Scores:
    """Return on every rank what `samedraw.score_hidden` gives for the whole output layer.

    No logits move, and no rank holds more than a chunk of its own. Every rank must pass the same
    arguments apart from `weight` and `bias`, and compute the same loss. The arguments that are not
    listed here are those of `samedraw.score_hidden`.

    Args:
        hidden: `[..., width]`, the same on every rank.
        weight: This rank's rows of the layer, which follow those of the ranks before it. Their
            gradient stays on this rank.
        token_ids: Integers `[...]`, of the whole vocabulary.
        vocab_size: The whole vocabulary. Rows past it are padding.
        group: By default torch's default group.
        reduce_hidden_grad: Sum the gradient of `hidden` over the ranks. False leaves each rank its
            own part, for a trainer that sums them itself, as under sequence parallelism.
        bias: This rank's part of the layer's bias.
    """
    group, reading = _joined(group)
    with reading:
        sources, given, options = read_call(
            layer_sources(hidden, weight, bias),
            token_ids,
            temperature=temperature,
            top_n=top_n,
            named_token_ids=named_token_ids,
            kept_token_ids=kept_token_ids,
            entropy_over=entropy_over,
            raw_logits=raw_logits,
            vocab_size=_whole(vocab_size),
            on_nan=on_nan,
            differentiable=differentiable,
            group=name_of(group),
        )
        layer, head = read_layer(sources, softcap, logits_dtype, reduce_hidden_grad)
    return scores_of_layer(layer, head, given, options)


class _GroupRanks(Ranks):
    def __init__(self, group_name: str) -> None:
        self._group = find_group(group_name)
        self.size = self._group.size

    def together(self) -> AbstractContextManager[None]:
        return self._group.together()

    def native(self, device: torch.device) -> _C.Group:
        return self._group.native(device)

    def agree(self, call: str, values: dict[str, object]) -> None:
        texts = [(name, str(value)) for name, value in values.items()]
        _C.agree(self.native(torch.device("cpu")), call, texts)

    def sum(self, tensor: Tensor) -> None:
        dist.all_reduce(tensor, group=self._group._process_group)


Ranks.of_group = _GroupRanks


def _joined(group: AnyGroup) -> tuple[AnyGroup, AbstractContextManager[None]]:
    """Return the group to hold during a call, and a context in which a bad argument fails all."""
    if torch.compiler.is_compiling():
        return group, nullcontext()
    group = as_group(group)
    return group, group.together()


def _whole(vocab_size: int | None) -> int:
    if vocab_size is None:
        raise TypeError("vocab_size must be the size of the whole vocabulary, got None")
    return vocab_size
