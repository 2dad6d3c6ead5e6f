"""Reads token ids in the forms that trainers hold them: tensors, arrays and nested lists."""

from collections.abc import Iterable, Iterator, Sequence, Sized
from itertools import chain, islice
from numbers import Number
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.compiler import is_compiling

from samedraw import _C
from samedraw._brief import brief
from samedraw._tensors import integers, plain
from samedraw.lists import CutKeptSet

IGNORED = -100
PADDING = -1


class FlatSets(Protocol):
    """Sets end to end, as in `KeptSets` and in vLLM's `SamplingMaskLists`."""

    @property
    def token_ids(self) -> Any: ...
    @property
    def offsets(self) -> Any: ...


Kept = FlatSets | Tensor | NDArray[Any] | Sequence[Any]
Named = Tensor | NDArray[Any] | Iterable[Any]


def read_named(named: Named, shape: torch.Size) -> Tensor:
    """Return a row of ids for each token of a tensor of that shape."""
    name = "named_token_ids"
    if _is_array(named):
        ids = integers(named, name)
    elif is_compiling():
        ids = integers(list(named), name)
    else:
        items = list(named) if isinstance(named, Iterator | np.ndarray) else named
        if isinstance(items, list | tuple) and items and not _is_id(items[0]):
            flat, lists = _joined(items, shape, name)
            sizes = torch.from_numpy(np.array([len(one) for one in lists]))
            filled = torch.arange(int(sizes.max()), device="cpu") < sizes[:, None]
            ids = torch.full_like(filled, PADDING, dtype=torch.int64)
            ids.masked_scatter_(filled, flat.long())
        else:
            ids = integers(_C.token_ids_from(items, name), name)
    return ids.expand(shape.numel(), -1) if ids.dim() == 1 else _by_token(ids, shape, name)


def read_kept(kept: Kept, shape: torch.Size) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the sets end to end, their offsets, and which were cut, if any may have been."""
    name, count = "kept_token_ids", shape.numel()
    cut: Tensor | None = None
    if _is_array(kept):
        padded = _by_token(integers(kept, name), shape, name)
        ids = padded.reshape(-1)
        offsets = torch.arange(count + 1, device=padded.device) * padded.shape[1]
    elif hasattr(kept, "offsets") and hasattr(kept, "token_ids"):
        ids = integers(kept.token_ids, name).reshape(-1)
        offsets = integers(kept.offsets, name).reshape(-1)
        if (overflow := getattr(kept, "overflow", None)) is not None:
            cut = plain(torch.as_tensor(overflow), name).reshape(-1)
    else:
        ids, sets = _joined(kept, shape, name)
        offsets = torch.from_numpy(np.cumsum([0, *map(len, sets)]))
        cut = torch.from_numpy(np.array([isinstance(one, CutKeptSet) for one in sets], bool))
    for found in offsets.shape[0] - 1, count if cut is None else cut.shape[0]:
        if found != count:
            raise ValueError(f"{name} has {found} sets, but there are {count} tokens")
    return ids, offsets, cut


def _is_array(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return is_compiling() or value.dtype != object
    return isinstance(value, Tensor)


def _is_id(value: object) -> bool:
    return isinstance(value, Number) or getattr(value, "ndim", None) == 0


def _by_token(ids: Tensor, shape: torch.Size, name: str) -> Tensor:
    """Return an array `[..., k]` as a matrix with a row for each token."""
    count = shape.numel()
    if ids.dim() == 0 or (ids.shape[:-1] != shape and ids.shape[:-1] != (count,)):
        raise ValueError(
            f"{name} has shape {list(ids.shape)}, but must have that of token_ids, "
            f"{list(shape)}, and one more dimension"
        )
    return ids.reshape(count, ids.shape[-1])


def _joined(nested: Any, shape: torch.Size, name: str) -> tuple[Tensor, list[Any]]:
    """Return the ids of each token's list end to end, and those lists. None is an empty one."""
    try:
        lists = [() if one is None else one for one in _flattened(list(nested), shape, name)]
        if not all(isinstance(one, Sized) for one in lists):
            raise TypeError
        ids = list(chain.from_iterable(lists))
    except TypeError:
        raise TypeError(
            f"{name} must hold a list of ids for each token, got {brief(nested)}"
        ) from None
    flat = integers(ids, name)
    if flat.dim() != 1:
        raise ValueError(f"{name} is nested deeper than token_ids: {list(shape)}")
    return flat, lists


def _flattened(lists: Sequence[Any], shape: tuple[int, ...], name: str) -> Sequence[Any]:
    """Return a list for each token, from such a list or from lists nested like the tokens."""

    def holds_lists(item: Any) -> bool:
        return item is not None and any(not _is_id(one) for one in islice(item, 1))

    if len(shape) < 2 or not any(map(holds_lists, lists)):
        return lists
    for depth, length in enumerate(shape):
        groups = [lists] if depth == 0 else lists
        if any(not isinstance(group, Sized) or len(group) != length for group in groups):
            raise ValueError(f"{name} is nested, but not as token_ids is: {list(shape)}")
        lists = list(chain.from_iterable(groups))
    return lists
