"""The ranks that share a vocabulary, as the operators see them."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import ClassVar

import torch
from torch import Tensor

from samedraw import _C


class Ranks:
    """One rank by itself. `samedraw.dp` has the subclass for a group, and sets `of_group`."""

    of_group: ClassVar[Callable[[str], "Ranks"]]
    size = 1

    @staticmethod
    def named(group_name: str | None) -> "Ranks":
        """The ranks of the group with this name, since an operator cannot take the group itself."""
        return Ranks() if group_name is None else Ranks.of_group(group_name)

    def together(self) -> AbstractContextManager[None]:
        """Wrap a collective and the work before it, so that an error on one rank reaches all."""
        return nullcontext()

    def native(self, device: torch.device) -> _C.Group | None:
        """Return the extension's group for the memory of `device`."""
        return None

    def agree(self, call: str, values: dict[str, object]) -> None:
        """Raise on every rank, unless all give the same values."""

    def sum(self, tensor: Tensor) -> None:
        """Replace the tensor with its sum over the ranks."""
