"""A process group whose ranks all raise when a call fails on any one of them."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, NoReturn
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
import torch.distributed as dist

from samedraw import _C

_CPU = torch.device("cpu")
_gloo_groups: WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup] = WeakKeyDictionary()
_by_name: WeakValueDictionary[str, "Group"] = WeakValueDictionary()


class Traffic(NamedTuple):
    """A group's communication since it was made."""

    rounds: int
    """The calls in which the ranks exchanged messages."""
    collectives: int
    """The collective operations that those took."""
    bytes: int
    """What this rank sent to the others."""


class Group:
    """A process group for results and logits, and one on the CPU for sizes, ids and errors.

    Every `group` argument also takes a plain process group, or None for the default one.

    Args:
        process_group: By default torch's default group.
        cpu_group: The same ranks on the CPU. By default it is `process_group`, or if that has no
            CPU backend, a Gloo group that is made on first use.
    """

    def __init__(
        self,
        process_group: dist.ProcessGroup | None = None,
        cpu_group: dist.ProcessGroup | None = None,
    ) -> None:
        self._process_group = _checked(dist.group.WORLD if process_group is None else process_group)
        self._cpu_group = _on_cpu(self._process_group if cpu_group is None else _checked(cpu_group))
        self._natives: dict[torch.device, _C.Group] = {}
        self._busy = threading.Lock()
        self._name = f"samedraw {id(self)}"
        _by_name[self._name] = self
        self.rank: int = self._process_group.rank()
        """This process's rank within the group."""
        self.size: int = self._process_group.size()
        """The number of ranks."""

    @property
    def traffic(self) -> Traffic:
        """What this group has sent so far."""
        counts = [native.traffic() for native in self._natives.values()]
        return Traffic(*map(sum, zip((0, 0, 0), *counts, strict=True)))

    @property
    def default_device(self) -> torch.device:
        """The current GPU if the group has NCCL, else the CPU."""
        group, gpu = self._process_group, torch.device("cuda")
        if gpu not in group._device_types or group._get_backend(gpu).name() != "nccl":
            return _CPU
        return torch.device("cuda", torch.cuda.current_device())

    def native(self, device: torch.device) -> _C.Group:
        """Return the extension's group for the memory of `device`."""
        if device not in self._natives:
            self._natives[device] = _C.Group(self._cpu_group, self._process_group, str(device))
        return self._natives[device]

    def together(self) -> AbstractContextManager[None]:
        """Wrap a collective call. If it raises before it communicates, all ranks raise."""
        return _C.Turn(self._busy, self._sharing_errors())

    def alone(self, inner: AbstractContextManager[None]) -> AbstractContextManager[None]:
        """Wrap `inner` around a call whose errors stay on this rank. It still takes its turn."""
        return _C.Turn(self._busy, inner)

    def __reduce__(self) -> NoReturn:
        raise TypeError("cannot pickle or copy a Group: each process makes its own")

    @contextmanager
    def _sharing_errors(self) -> Iterator[None]:
        rounds = self.traffic.rounds
        try:
            yield
        except Exception as error:
            if self.traffic.rounds == rounds:
                message = (str(error) or repr(error)).encode(errors="backslashreplace")
                refused = isinstance(error, ValueError | TypeError)
                self.native(_CPU).abandon(message, refused, type(error).__name__)
            raise


AnyGroup = Group | dist.ProcessGroup | None


def name_of(group: AnyGroup) -> str:
    """A name that a torch operator can take in place of the group. The compiler can trace this."""
    if isinstance(group, Group):
        return group._name
    return "" if group is None else group.group_name


def find_group(name: str) -> Group:
    """Return the group that `name_of` gave this name."""
    if name in _by_name:
        return _by_name[name]
    c10d: Any = dist.distributed_c10d
    return Group(c10d._resolve_process_group(name) if name else None)


def as_group(group: AnyGroup) -> Group:
    return group if isinstance(group, Group) else Group(group)


def backend_name(group: dist.ProcessGroup, device: str) -> str:
    """Return the backend that carries a device's memory, or "" for none. C++ calls this."""
    kind = torch.device(torch.device(device).type)
    return group._get_backend(kind).name() if kind in group._device_types else ""


def _checked(group: object) -> dist.ProcessGroup:
    if group is None:
        raise ValueError("there is no process group: call torch.distributed.init_process_group")
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("this process is not a member of the group")
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a torch ProcessGroup, got {type(group).__name__}")
    return group


def _on_cpu(group: dist.ProcessGroup) -> dist.ProcessGroup:
    if _CPU in group._device_types:
        return group
    if group not in _gloo_groups:
        _gloo_groups[group] = _new_gloo_group(group)
    return _gloo_groups[group]


def _new_gloo_group(group: dist.ProcessGroup) -> dist.ProcessGroup:
    """Make a Gloo group of the same ranks, which find each other through `group`'s own store.

    `dist.new_group` would hang unless every process in the job called it, or all members had made
    the same number of groups before.
    """
    store = dist.PrefixStore("samedraw", group.get_group_store())  # type: ignore[attr-defined]
    timeout = group._get_backend(group._device_types[0]).options._timeout
    cpu_group = dist.ProcessGroup(store, group.rank(), group.size())
    gloo = dist.ProcessGroupGloo(store, group.rank(), group.size(), timeout)
    cpu_group._register_backend(_CPU, cpu_group.BackendType.GLOO, gloo)
    cpu_group._set_default_backend(cpu_group.BackendType.GLOO)
    return cpu_group
