"""Reads a call's arguments. For tensors, `torch.compile` can trace all of it."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.compiler import is_compiling

from samedraw import _C
from samedraw._brief import brief
from samedraw._tensors import integers, plain
from samedraw.scoring.ids import Kept, Named, read_kept, read_named

EntropyOver = Literal["kept", "vocabulary"]
OnNan = Literal["fail", "mask"]

# Gathering a layer by hand would give each rank the gradient of its own batch alone.
_FOR_A_LAYER = (
    "under FSDP2, call score_hidden inside the forward of the module that holds the layer, where "
    "it is whole and its gradient is reduced; for a tensor-parallel layer, pass to_local() to "
    "dp.score_hidden"
)
_FOR_A_DTENSOR = {
    "logits": "pass to_local() to dp.score if it is split by vocabulary, and otherwise to score",
    "hidden": "pass to_local() with this rank's token_ids, or redistribute it to Replicate()",
    "weight": _FOR_A_LAYER,
    "bias": _FOR_A_LAYER,
}


class Given(NamedTuple):
    """The arguments that differ by row, flattened to rows, on the caller's devices."""

    token_ids: Tensor
    temperatures: Tensor | None
    named_ids: Tensor | None
    """`[rows, k]`."""
    kept_ids: Tensor | None
    """The sets end to end."""
    kept_offsets: Tensor | None
    kept_cut: Tensor | None
    """Which sets were cut at `max_kept_tokens`."""

    def num_named(self) -> int:
        return 0 if self.named_ids is None else self.named_ids.shape[1]


class Options(NamedTuple):
    """The arguments that are the same for all rows."""

    top_n: int
    raw_logits: bool
    vocab_size: int
    entropy_over: str
    on_nan: str
    differentiable: bool
    group: str | None
    """The name of the group whose ranks share the vocabulary, if any do."""


def read_call(
    sources: dict[str, Tensor],
    token_ids: Tensor | Sequence[Any],
    *,
    temperature: float | Tensor | None,
    top_n: int,
    named_token_ids: Named | None,
    kept_token_ids: Kept | None,
    entropy_over: str,
    raw_logits: bool,
    vocab_size: int | None,
    on_nan: str,
    differentiable: bool | None,
    group: str | None = None,
) -> tuple[dict[str, Tensor], Given, Options]:
    """Check the arguments of any of the four calls that score, and sort them for an operator.

    `sources` are the tensors that may get a gradient, by name. The first has the rows. No keyword
    has a default here, so that a caller cannot forget to pass one on.
    """
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        raise RuntimeError("torch.jit.trace cannot record samedraw's scores: use torch.compile")
    if differentiable is not False:
        _refuse_other_derivatives(sources, temperature)
    if differentiable is None:
        differentiable = any(_gets_gradient(tensor) for tensor in sources.values())
    _refuse_parts(sources, differentiable)
    sources = {name: plain(tensor, name) for name, tensor in sources.items()}
    if not differentiable:
        sources = {name: tensor.detach() for name, tensor in sources.items()}

    name, rows = next(iter(sources.items()))
    tokens = integers(token_ids, "token_ids")
    shape = tokens.shape
    if rows.dim() == 0 or shape != rows.shape[:-1]:
        raise ValueError(
            f"token_ids has shape {list(shape)}, but {name} has shape {list(rows.shape)}; "
            f"they must agree except for the last dimension of {name}"
        )
    temperatures = None if temperature is None else _temperatures(temperature, shape)
    named = None if named_token_ids is None else read_named(named_token_ids, shape)
    ids = offsets = cut = None
    if kept_token_ids is not None:
        ids, offsets, cut = read_kept(kept_token_ids, shape)
        # Autograd will not save a tensor from inference mode, and the compiler cannot tell one.
        if differentiable and (is_compiling() or ids.is_inference() or offsets.is_inference()):
            ids, offsets = torch.ops.samedraw.copy_sets(ids, offsets)

    if vocab_size is None:
        vocab_size = sources["weight"].shape[0] if "weight" in sources else rows.shape[-1]
    options = Options(
        top_n=_int32(top_n, "top_n"),
        raw_logits=bool(raw_logits),
        vocab_size=_int32(vocab_size, "vocab_size"),
        entropy_over=_one_of(entropy_over, "entropy_over", "kept", "vocabulary"),
        on_nan=_one_of(on_nan, "on_nan", "fail", "mask"),
        differentiable=bool(differentiable),
        group=group,
    )
    return sources, Given(tokens.reshape(-1), temperatures, named, ids, offsets, cut), options


def _gets_gradient(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled()


def _refuse_other_derivatives(sources: dict[str, Tensor], temperature: object) -> None:
    if _gets_gradient(temperature):
        raise ValueError("temperature requires a gradient, but would get none: detach it")
    for name, value in (*sources.items(), ("temperature", temperature)):
        if not isinstance(value, Tensor):
            continue
        if unpack_dual(value).tangent is not None:  # type: ignore[no-untyped-call]
            raise NotImplementedError(
                f"{name} has a forward-mode tangent, but scores have only a backward pass"
            )


def _refuse_parts(sources: dict[str, Any], differentiable: bool) -> None:
    """Refuse a DTensor if this rank would have only a part of its values, or of its gradient."""
    distributed = {name: one for name, one in sources.items() if hasattr(one, "device_mesh")}
    for name, tensor in distributed.items():
        mesh, placements = tensor.device_mesh, tensor.placements
        spread = [one for i, one in enumerate(placements) if mesh.size(i) > 1]
        # Unless the hidden states are a DTensor too, each rank may have a batch of its own.
        own_batch = "hidden" in sources and "hidden" not in distributed
        if not all(one.is_replicate() for one in spread):
            part = "it"
        elif spread and own_batch and differentiable and _gets_gradient(tensor):
            part = "its gradient"
        else:
            continue
        advice = _FOR_A_DTENSOR[name]
        if any(one.is_partial() for one in spread):
            advice = "redistribute it to Replicate(), which adds up the ranks' parts"
        raise TypeError(
            f"{name} is of type DTensor, with placements {placements}, so this rank has only a "
            f"part of {part}: {advice}"
        )


def _int32(value: int, name: str) -> int:
    return value if is_compiling() else _C.int32_from(value, name)


def _one_of(value: str, name: str, first: str, second: str) -> str:
    if not isinstance(value, str) or value not in (first, second):
        raise ValueError(f"{name} must be {first!r} or {second!r}, got {brief(value)}")
    return value


def _temperatures(temperature: float | Tensor, shape: torch.Size) -> Tensor:
    device = torch.device("cpu")
    if isinstance(temperature, Tensor):
        temperature = plain(temperature, "temperature").detach()
        device = temperature.device
    try:
        values = torch.as_tensor(temperature, dtype=torch.float64, device=device)
        return values.broadcast_to(shape).reshape(-1)
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(
            f"temperature must be a number, or a tensor that broadcasts to {list(shape)}, "
            f"got {brief(temperature)}"
        ) from None
