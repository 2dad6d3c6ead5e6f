"""What the torch operators share. `torch.compile` calls an operator without tracing into it."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from samedraw import _C
from samedraw.scoring.given import Given, Options
from samedraw.scoring.native import Upstream
from samedraw.scoring.scores import RowScores

# An operator takes no tuples, so its schema lists the fields of `Given`, `Upstream` and `Options`.
_OPTIONS = (
    "int top_n, bool raw_logits, SymInt vocab_size, str entropy_over, str on_nan, "
    "bool differentiable, str? group"
)
GIVEN_AND_OPTIONS = (
    "Tensor token_ids, Tensor? temperatures, Tensor? named_ids, Tensor? kept_ids, "
    f"Tensor? kept_offsets, Tensor? kept_cut, {_OPTIONS}"
)
UPSTREAM_AND_OPTIONS = (
    "Tensor stats, Tensor set_stats, Tensor? kept_ids, Tensor? kept_offsets, Tensor other_ids, "
    f"Tensor other_values, Tensor? by_logprob, Tensor? by_entropy, Tensor? by_others, {_OPTIONS}"
)
ROW_SCORES = ", ".join(["Tensor"] * len(RowScores._fields))

_Tensors = TypeVar("_Tensors", Given, Upstream)


def _no_second_derivative(*_: Any) -> NoReturn:
    raise RuntimeError("samedraw's scores have no second derivative")


def define(
    schema: str,
    run: Callable[..., Any],
    shapes: Callable[..., Any],
    setup_context: Callable[..., None] | None = None,
    backward: Callable[..., Any] = _no_second_derivative,
) -> None:
    """Define `torch.ops.samedraw.NAME`. torch's `custom_op` would import the slow compiler."""
    name, bracket, rest = schema.partition("(")
    name = f"samedraw::{name}"
    # The operators allocate memory of their own, which a CUDA graph cannot hold.
    torch.library.define(name, bracket + rest, tags=(torch.Tag.cudagraph_unsafe,))
    torch.library.impl(name, "default", run)
    torch.library.register_fake(name, shapes)
    torch.library.register_autograd(name, backward, setup_context=setup_context)


def split_arguments(
    kind: type[_Tensors], arguments: Sequence[Any]
) -> tuple[_Tensors, Options, Sequence[Any]]:
    """Regroup an operator's flat arguments as a `kind`, the `Options`, and the rest."""
    middle = len(kind._fields)
    end = middle + len(Options._fields)
    return kind(*arguments[:middle]), Options(*arguments[middle:end]), arguments[end:]


def host_number(number: int) -> Tensor:
    """A number as an operator's result, which its backward pass can read without a wait."""
    return torch.full((), number, dtype=torch.int64, device="cpu")


def empty_scores(like: Tensor, given: Given, options: Options) -> RowScores:
    def empty(dtype: torch.dtype, *columns: int) -> Tensor:
        return like.new_empty((given.token_ids.shape[0], *columns), dtype=dtype)

    top_n = torch.sym_min(options.top_n, options.vocab_size)  # type: ignore[no-untyped-call]
    others = top_n + given.num_named()
    return RowScores(
        logprobs=empty(torch.float32),
        ranks=empty(torch.int32),
        entropy=empty(torch.float32),
        other_ids=empty(torch.int32, others),
        other_values=empty(torch.float32, others),
        stats=empty(torch.int32, _C.row_stats_words),
        set_stats=empty(torch.int32, 0 if given.kept_ids is None else _C.set_stats_words),
    )


def save(
    ctx: Any, tensors: Sequence[Tensor | None], given: Given, options: Options, scores: RowScores
) -> None:
    """Keep what `saved` returns: the operator's own `tensors`, and what every gradient needs."""
    ctx.options = options
    ctx.set_materialize_grads(False)
    sets, others = (given.kept_ids, given.kept_offsets), (scores.other_ids, scores.other_values)
    ctx.save_for_backward(*tensors, scores.stats, scores.set_stats, *sets, *others)


def saved(ctx: Any, gradients: Sequence[Any]) -> tuple[Sequence[Any], Upstream, Options]:
    """Return what `save` kept, with the `gradients` of the operator's results."""
    *tensors, stats, set_stats, kept_ids, offsets, ids, values = ctx.saved_tensors
    by = RowScores.first_of(gradients)
    upstream = Upstream(
        stats, set_stats, kept_ids, offsets, ids, values, by.logprobs, by.entropy, by.other_values
    )
    return tensors, upstream, ctx.options


def _empty_sets(ids: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    return ids.new_empty(ids.shape), offsets.new_empty(offsets.shape)


def _copy_sets(ids: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Copy kept sets, up to the last one's end. The compiler would optimise a plain clone away."""
    used = slice(max(int(offsets[-1]), 0) if offsets.is_cpu else None)
    own_ids, own_offsets = _empty_sets(ids, offsets)
    own_ids[used] = ids[used]
    return own_ids, own_offsets.copy_(offsets)


define("copy_sets(Tensor ids, Tensor offsets) -> (Tensor, Tensor)", _copy_sets, _empty_sets)
