"""The ranks that share a vocabulary, as the operators see them. Most calls have just one."""

from contextlib import AbstractContextManager, nullcontext

import torch
import torch.distributed as dist
from torch import Tensor

from samedraw import _C


class Ranks:
    """An operator's argument cannot be a group, so it has the group's name, or None."""

    def __init__(self, group_name: str | None) -> None:
        self._group = None
        if group_name is not None:
            from samedraw.dp.group import find_group  # samedraw.dp imports this package.

            self._group = find_group(group_name)
        self.size = 1 if self._group is None else self._group.size

    def together(self) -> AbstractContextManager[None]:
        """Wrap the work up to a round and that round, so that an error on one rank reaches all."""
        return nullcontext() if self._group is None else self._group.together()

    def native(self, device: torch.device) -> _C.Group | None:
        return None if self._group is None else self._group.native(device)

    def agree(self, call: str, values: dict[str, object]) -> None:
        """A round that raises on every rank unless all give the same values."""
        if group := self.native(torch.device("cpu")):
            _C.agree(group, call, [(name, str(value)) for name, value in values.items()])

    def sum(self, tensor: Tensor) -> None:
        """Replace the tensor with its sum over the ranks."""
        if self._group is not None:
            dist.all_reduce(tensor, group=self._group._process_group)
