"""Turns arguments into tensors that the extension can read.

The extension itself calls the functions from `is_hollow` on, by name.
"""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils._mode_utils import no_dispatch  # A mode's own results may have no memory.

from samedraw import _C

_INT32 = torch.iinfo(torch.int32)


def plain(tensor: Any, name: str) -> Tensor:
    """Check that an argument is a tensor, and unwrap a subclass such as a replicated `DTensor`.

    The subclass is returned as it is if unwrapping would cut it off from autograd.
    """
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
    if is_compiling():
        return tensor
    inner: Tensor = _C.plain_tensor(tensor, name)
    detaches = torch.is_grad_enabled() and tensor.requires_grad and not inner.requires_grad
    return tensor if detaches else inner


def integers(ids: Any, name: str) -> Tensor:
    """Return a tensor, an array or nested lists of integers as a tensor."""
    if isinstance(ids, Tensor):
        tensor = plain(ids, name)
    elif is_compiling():
        tensor = torch.as_tensor(ids, device="cpu")
    else:
        try:
            array = np.array(ids)
            tensor = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"{name} must be an array of integers: {error}") from None
    dtype = tensor.dtype
    if tensor.numel() and (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool):
        raise TypeError(f"{name} must hold integers, got {dtype}")
    return tensor


def _dispatches_itself(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_hollow(tensor: Tensor) -> bool:
    """Whether a subclass has no storage. A fake tensor warns if it is asked for its pointer."""
    if not _dispatches_itself(tensor):
        return False
    try:
        storage = tensor.untyped_storage()
        return storage.device.type == "meta" or storage.data_ptr() == 0
    except RuntimeError:
        return True


def values_of(tensor: Tensor) -> Tensor | Exception:
    """For a tensor with no memory of its own, return one with its values, or the error to raise."""
    kind = type(tensor).__name__
    if tensor.is_nested or tensor.layout != torch.strided:
        return ValueError(f"must be a dense tensor, got a sparse or nested {kind}")
    if tensor.is_quantized:
        return TypeError(f"must not be quantized, but has dtype {tensor.dtype}")
    if _dispatches_itself(tensor):
        inner = _unwrap(tensor)
        return inner if isinstance(inner, Tensor) else TypeError(f"is of type {kind}, {inner}")
    if tensor._is_zerotensor():
        with no_dispatch():
            return tensor.clone()
    if tensor.device.type not in ("cpu", "cuda", "meta"):
        return ValueError(f"is on device {tensor.device}, which samedraw cannot read")
    cause = "its storage was freed or shrunk, or it is inside a torch.func transform"
    if tensor.is_meta:
        cause = "it is on device meta"
    return ValueError(f"is a {kind} with no values in memory: {cause}")


def _unwrap(tensor: Tensor) -> Tensor | str:
    """Return the tensor inside a distributed one, or the reason why there is none.

    This never starts a collective, since the other ranks may not be making the same call.
    """
    if dist.is_available():
        from torch.distributed._functional_collectives import AsyncCollectiveTensor
        from torch.distributed.tensor import DTensor

        if isinstance(tensor, AsyncCollectiveTensor):
            return tensor.wait()
        if isinstance(tensor, DTensor):
            mesh, placements = tensor.device_mesh, tensor.placements
            if mesh.get_coordinate() is None:
                return "whose mesh does not include this rank"
            if all(one.is_replicate() or mesh.size(i) == 1 for i, one in enumerate(placements)):
                return tensor.to_local()
            return (
                f"with placements {placements}, so this rank has only a part of it: pass "
                "full_tensor(), or to_local() to a ShardedRunner with that layout"
            )
    return "which holds no values of its own: pass a plain torch.Tensor"


def contiguous(tensor: Tensor) -> Tensor:
    with no_dispatch():
        return tensor.detach().resolve_neg().contiguous()


def on_host(tensor: Tensor) -> Tensor:
    with no_dispatch():
        return tensor.resolve_neg().cpu()


def narrowed(ids: Tensor) -> Tensor:
    """Return int32, clamped so that an id outside the vocabulary does not wrap into it."""
    with no_dispatch():
        return ids.clamp(_INT32.min, _INT32.max).int()


def next_result(as_floats: bool) -> Tensor:
    """Take the tensor of int32 that the extension has just made in torch's memory."""
    with no_dispatch():
        words: Tensor = torch.ops.samedraw._next_result.default()
        return words.view(torch.float32) if as_floats else words
