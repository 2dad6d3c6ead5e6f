"""A runner whose requests are shared out among the ranks of a group."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, NoReturn, TypeVar, cast, get_args

import torch
from torch import Tensor

from samedraw import _C
from samedraw.dp.group import AnyGroup, Group, as_group
from samedraw.runner import Runner, TokenIds

Layout = Literal["rows", "replicated", "vocab"]
LAYOUTS: tuple[Layout, ...] = get_args(Layout)
"""The values that `ShardedRunner` takes for `layout`."""

_Method = TypeVar("_Method", bound=Callable[..., Any])


def _collective(method: _Method) -> _Method:
    @functools.wraps(method)
    def call(self: "ShardedRunner", *args: Any, **kwargs: Any) -> Any:
        with self.group.together():
            return method(self, *args, **kwargs)

    return cast(_Method, call)


def _agreed(method: _Method) -> _Method:
    """Like `_collective`, except that in lockstep an error stays on the rank that has it."""

    @functools.wraps(method)
    def call(self: "ShardedRunner", *args: Any, **kwargs: Any) -> Any:
        group = self.group
        with group.alone(_noting_errors(self._native)) if self.lockstep else group.together():
            return method(self, *args, **kwargs)

    return cast(_Method, call)


@contextmanager
def _noting_errors(native: _C.ShardedRunner) -> Iterator[None]:
    try:
        yield
    except BaseException:
        native.note_refused_call()
        raise


class ShardedRunner(Runner):
    """Has `Runner`'s arguments and methods, and shares the work of each step among ranks.

    Every rank makes the same calls with the same request ids, and gets the whole result in the
    order given. If a call is bad on any rank, or the ranks disagree, all of them raise before any
    request changes. Rank 0's seed is everyone's. `len`, `in`, `owner`, `seed_of`,
    `output_token_ids` and the sizes of memory, which are this rank's, involve no other rank.

    Args:
        group: By default torch's default group.
        layout: What this rank's logits are. "rows": its own requests' rows, in the order given.
            "replicated": all rows. "vocab": all rows, but only its equal slice of the padded
            columns. A grammar bitmask has a whole row for each of these rows.
        lockstep: The ranks do not compare their calls beforehand, so requests come and go with no
            message, and a CUDA graph can capture `run`. A bad call raises on its own rank. Ranks
            that have made different calls get an error at their next step.
    """

    _native: _C.ShardedRunner

    def __init__(
        self,
        vocab_size: int,
        max_num_reqs: int = 256,
        device: str | torch.device = "cpu",
        eos_token_ids: TokenIds | int | None = (),
        seed: int | None = None,
        *,
        group: AnyGroup = None,
        layout: Layout = "rows",
        lockstep: bool = False,
        **options: Any,
    ) -> None:
        self.group: Group = as_group(group)
        """The ranks that share the requests."""
        self.layout: Layout = layout
        """What this rank's logits are."""
        self.lockstep: bool = lockstep
        """Whether the ranks trust each other to make the same calls."""
        with self.group.together():
            super().__init__(vocab_size, max_num_reqs, device, eos_token_ids, seed, **options)

    def _make_native(self, options: dict[str, Any]) -> _C.ShardedRunner:
        group = self.group.native(torch.device(options["device"]))
        return _C.ShardedRunner(options, group, str(self.layout), self.lockstep)

    def owner(self, req_id: str) -> int:
        """Return the rank for a request's whole rows: the one with the fewest when it was added."""
        return self._native.owner(req_id)

    def propose(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Raise `NotImplementedError`: only a `Runner` proposes."""
        raise NotImplementedError("a ShardedRunner cannot propose drafts")

    def prepare_proposal(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Raise `NotImplementedError`, as `propose` does."""
        self.propose()

    add_request = _agreed(Runner.add_request)
    remove_request = _agreed(Runner.remove_request)
    fail_request = _agreed(Runner.fail_request)
    step = _agreed(Runner.step)
    prepare = _agreed(Runner.prepare)
    run = _agreed(Runner.run)
    append = _agreed(Runner.append)
    truncate = _agreed(Runner.truncate)
    reserve = _agreed(Runner.reserve)

    @_collective
    def score_prompt(self, req_id: str, logits: Tensor | None, start: int = 0) -> None:
        """As in `Runner`. Except in the "vocab" layout, all ranks but the owner may pass None."""
        super().score_prompt(req_id, self._or_no_rows(req_id, logits), start)

    @_collective
    def trace(
        self, req_id: str, logits: Tensor | None, grammar_bitmask: Tensor | None = None
    ) -> list[tuple[str, Tensor]]:
        """As in `Runner`. Except in the "vocab" layout, all ranks but the owner may pass None."""
        return super().trace(req_id, self._or_no_rows(req_id, logits), grammar_bitmask)

    def _or_no_rows(self, req_id: str, logits: Tensor | None) -> Tensor:
        if logits is not None:
            return logits
        if self.layout == "vocab" or self.owner(req_id) == self.group.rank:
            raise TypeError(f"this rank must pass its logits for request {req_id!r}")
        return torch.empty(0, self.vocab_size, dtype=torch.float32, device=self.device)
