"""`score_hidden`: scores from hidden states and an output layer, and the operators behind it."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samedraw._brief import brief
from samedraw.scoring import chunks
from samedraw.scoring.chunks import Head, Layer
from samedraw.scoring.given import EntropyOver, Given, OnNan, Options, read_call
from samedraw.scoring.ids import Kept, Named
from samedraw.scoring.native import Upstream
from samedraw.scoring.operators import (
    GIVEN_AND_OPTIONS,
    ROW_SCORES,
    UPSTREAM_AND_OPTIONS,
    define,
    empty_scores,
    host_number,
    save,
    saved,
    split_arguments,
)
from samedraw.scoring.ranks import Ranks
from samedraw.scoring.scores import RowScores, Scores

_DTYPES = torch.float32, torch.bfloat16, torch.float16


def score_hidden(
    hidden: Tensor,
    weight: Tensor,
    token_ids: Tensor | Sequence[Any],
    *,
    bias: Tensor | None = None,
    softcap: float | None = None,
    logits_dtype: torch.dtype | None = None,
    temperature: float | Tensor | None = None,
    top_n: int = 0,
    named_token_ids: Named | None = None,
    kept_token_ids: Kept | None = None,
    entropy_over: EntropyOver = "kept",
    raw_logits: bool = False,
    vocab_size: int | None = None,
    on_nan: OnNan = "fail",
    differentiable: bool | None = None,
) -> Scores:
    """Return `score` of `linear(hidden, weight, bias)`, without holding all those logits at once.

    The arguments that are not listed here are those of `score`.

    Args:
        hidden: `[..., width]`: what the output layer would be given.
        weight: That layer's `[columns, width]`.
        token_ids: Integers `[...]`. A token of -100 costs no product. To find those, the call
            waits for a GPU that holds the ids.
        bias: That layer's `[columns]`. The three may be any mix of fp32, bf16 and fp16, and each
            one's gradient has its own dtype.
        softcap: Turn each logit x into `softcap * tanh(x / softcap)`, as Gemma 2 does.
        logits_dtype: The dtype to multiply in, even under autocast. By default it is autocast's,
            or else the one that the three share, or else fp32.
    """
    sources, given, options = read_call(
        layer_sources(hidden, weight, bias),
        token_ids,
        temperature=temperature,
        top_n=top_n,
        named_token_ids=named_token_ids,
        kept_token_ids=kept_token_ids,
        entropy_over=entropy_over,
        raw_logits=raw_logits,
        vocab_size=vocab_size,
        on_nan=on_nan,
        differentiable=differentiable,
    )
    layer, head = read_layer(sources, softcap, logits_dtype)
    if options.vocab_size > layer.weight.shape[0]:
        raise ValueError(f"weight has {weight.shape[0]} rows, but vocab_size is {vocab_size}")
    return scores_of_layer(layer, head, given, options)


def layer_sources(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> dict[str, Tensor]:
    sources = {"hidden": hidden, "weight": weight}
    if bias is not None:
        sources["bias"] = bias
    if isinstance(weight, Tensor) and weight.dim() != 2:
        raise ValueError(f"weight must have shape [columns, width], got {list(weight.shape)}")
    return sources


def read_layer(
    sources: dict[str, Tensor],
    softcap: float | None,
    dtype: torch.dtype | None,
    reduce_hidden_grad: bool = False,
) -> tuple[Layer, Head]:
    """Check the tensors that `read_call` returned, and find the dtype of the logits."""
    device = sources["hidden"].device
    if dtype is None and torch.is_autocast_enabled(device.type):
        # One cast of the whole layer, as autocast makes, is quicker than one for each chunk.
        low = torch.get_autocast_dtype(device.type)
        sources = {name: tensor.to(low) for name, tensor in sources.items()}
    hidden, weight, bias = sources["hidden"], sources["weight"], sources.get("bias")
    for name, tensor in sources.items():
        if tensor.dtype not in _DTYPES:
            raise TypeError(
                f"{name} must have dtype float32, bfloat16 or float16, got {tensor.dtype}"
            )
        if tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}, but hidden is on {device}")
    if weight.shape[1] != hidden.shape[-1]:
        raise ValueError(
            f"weight must have shape [columns, {hidden.shape[-1]}], got {list(weight.shape)}"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias must have shape [{weight.shape[0]}], got {list(bias.shape)}")
    if softcap is not None and not (isinstance(softcap, int | float) and 0 < softcap < math.inf):
        raise ValueError(f"softcap must be None or a number above 0, got {brief(softcap)}")
    if dtype is None:
        alike = all(tensor.dtype == hidden.dtype for tensor in sources.values())
        dtype = hidden.dtype if alike else torch.float32
    if dtype not in _DTYPES:
        raise TypeError(
            f"logits_dtype must be None or torch's float32, bfloat16 or float16, got {brief(dtype)}"
        )
    reduces = bool(reduce_hidden_grad) and hidden.requires_grad and torch.is_grad_enabled()
    return Layer(hidden, weight, bias), Head(softcap, dtype, reduces)


def scores_of_layer(layer: Layer, head: Head, given: Given, options: Options) -> Scores:
    """Run a call that `read_call` and `read_layer` have read."""
    hidden, weight, bias = layer
    matrix = hidden.reshape(given.token_ids.shape[0], hidden.shape[-1])
    results = torch.ops.samedraw.score_hidden(matrix, weight, bias, *given, *options, *head)
    return RowScores.first_of(results).shaped(hidden.shape[:-1], given.num_named())


def _score_hidden(*arguments: Any) -> tuple[Tensor, ...]:
    layer = Layer(*arguments[:3])
    given, options, head = split_arguments(Given, arguments[3:])
    with torch.autocast(layer.hidden.device.type, enabled=False):
        scores, first_id, scored = chunks.forward(layer, Head(*head), given, options)
    return *scores, host_number(first_id), scored


def _score_shapes(hidden: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    given, options, _ = split_arguments(Given, arguments[2:])
    scored = torch.empty(hidden.shape[0], dtype=torch.bool, device="cpu")
    return *empty_scores(hidden, given, options), host_number(0), scored


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    given, options, ctx.head = split_arguments(Given, inputs[3:])
    ctx.wanted = [tensor is not None and tensor.requires_grad for tensor in inputs[:3]]
    ctx.ranks = Ranks.named(options.group)  # Keeps the group alive until the backward pass.
    save(ctx, [*inputs[:3], *output[-2:]], given, options, RowScores.first_of(output))


def _backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
    tensors, upstream, options = saved(ctx, gradients)
    results = torch.ops.samedraw.score_hidden_backward(
        *tensors, *upstream, *options, *ctx.head, ctx.wanted
    )
    wanted = (result if want else None for result, want in zip(results, ctx.wanted, strict=True))
    return *wanted, *[None] * len(Given._fields + Options._fields + Head._fields)


def _score_hidden_backward(*arguments: Any) -> tuple[Tensor, ...]:
    layer, (first_id, scored) = Layer(*arguments[:3]), arguments[3:5]
    upstream, options, (*head, wanted) = split_arguments(Upstream, arguments[5:])
    with torch.autocast(layer.hidden.device.type, enabled=False):
        return chunks.backward(layer, Head(*head), upstream, options, int(first_id), scored, wanted)


_LAYER = "Tensor hidden, Tensor weight, Tensor? bias"
_HEAD = "float? softcap, ScalarType dtype, bool reduces_hidden"
define(
    f"score_hidden({_LAYER}, {GIVEN_AND_OPTIONS}, {_HEAD}) -> ({ROW_SCORES}, Tensor, Tensor)",
    _score_hidden,
    _score_shapes,
    _save,
    _backward,
)
define(
    f"score_hidden_backward({_LAYER}, Tensor first_id, Tensor scored, {UPSTREAM_AND_OPTIONS}, "
    f"{_HEAD}, bool[] wanted) -> (Tensor, Tensor, Tensor)",
    _score_hidden_backward,
    lambda *arguments: Layer(*arguments[:3]).empty_gradients(arguments[-1]),
)
