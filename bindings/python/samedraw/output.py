"""A step's results as tensors on the logits' device."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.utils._mode_utils import no_dispatch

from samedraw import _C
from samedraw._tensors import integers
from samedraw.lists import Lists


class LogprobsTensors(NamedTuple):
    """vLLM's layout: a row per row of logits, with the sampled token first and then the top n.

    Columns past a request's own n hold id 0 and -inf. So does a row that reports nothing, whose
    rank is 0.
    """

    logprob_token_ids: Tensor
    """int32 `[rows, 1 + n]`."""
    logprobs: Tensor
    """fp32 `[rows, 1 + n]`: those tokens' values."""
    selected_token_ranks: Tensor
    """int32 `[rows]`: the sampled token's rank, from 1."""


class FlatLogprobs(NamedTuple):
    """Row r of the logits has the slice `offsets[r]:offsets[r + 1]`."""

    token_ids: Tensor
    """All rows' tokens, one row after another."""
    logprobs: Tensor
    """Those tokens' values."""
    offsets: Tensor
    """int64 `[rows + 1]`."""


class KeptSets(NamedTuple):
    """Row r of the logits was drawn from `token_ids[offsets[r]:offsets[r + 1]]`.

    `overflow[r]` says that the set was cut at `max_kept_tokens`. Ids after the last set are 0.
    """

    token_ids: Tensor
    """All rows' kept tokens, one row after another."""
    offsets: Tensor
    """int64 `[rows + 1]`."""
    overflow: Tensor | None = None
    """bool `[rows]`. A step always gives it. None says that no set was cut."""

    @classmethod
    def from_lengths(cls, token_ids: ArrayLike | Tensor, lengths: ArrayLike | Tensor) -> "KeptSets":
        """Return the whole sets that lie end to end in `token_ids`, and have these lengths.

        `lengths` may have any shape. A length of 0 stands for a token that has no set. They must
        add up to the number of ids, which is not checked on a GPU or when compiled.
        """
        ids, sizes = integers(token_ids, "token_ids"), integers(lengths, "lengths")
        if ids.dim() != 1:
            raise ValueError(f"token_ids must have one dimension, got shape {list(ids.shape)}")
        offsets = torch.nn.functional.pad(sizes.flatten().long().cumsum(0), (1, 0))
        readable = offsets.is_cpu and not torch.compiler.is_compiling()
        if readable and (total := int(offsets[-1])) != len(ids):
            raise ValueError(f"lengths add up to {total}, but there are {len(ids)} token_ids")
        return cls(ids, offsets)


class Output:
    """One step's results. `tolists` waits for the device, and later steps change nothing.

    A step that is given it as `out` takes turns with the threads that read it. Tensors that were
    taken from it earlier share its memory, and that step may overwrite them. A backward pass that
    still needs one then raises, as after any change in place.
    """

    __slots__ = ("_lent", "_native")

    def __init__(self, native: _C.Output) -> None:
        self._native = native
        self._lent: dict[str, Tensor] = {}

    def __getstate__(self) -> bytes:
        """Pickling waits for the device. The copy is on the CPU, and later releases can open it."""
        return self._native.to_bytes()

    def __setstate__(self, saved: bytes) -> None:
        Output.__init__(self, _C.Output(saved))

    def __repr__(self) -> str:
        return f"Output(req_ids={self.req_ids!r})"

    @property
    def req_ids(self) -> list[str | None]:
        """The step's entries, with None for an idle row."""
        return self._native.req_ids()

    @property
    def sampled_token_ids(self) -> Tensor:
        """int32 `[entries, 1 + most drafts]`. Every id is valid; `num_sampled` of them count."""
        return cast(Tensor, self._lend(self._native, "token_ids"))

    @property
    def num_sampled(self) -> Tensor:
        """int32 `[entries]`."""
        return cast(Tensor, self._lend(self._native, "num_sampled"))

    @property
    def num_nans(self) -> Tensor:
        """int32 `[entries]`: the NaNs in the rows that were sampled."""
        return cast(Tensor, self._lend(self._native, "num_nans"))

    @property
    def logprobs_tensors(self) -> LogprobsTensors | None:
        """None if no request asks for logprobs. With a `logprobs` above 1,024, reads may copy."""
        array = partial(self._lend, self._native.padded())
        ids = array("ids")
        return None if ids is None else LogprobsTensors(ids, array("values"), array("ranks"))

    @property
    def entropy(self) -> Tensor | None:
        """fp32 `[rows]`, 0 for the rows that do not ask for it. None if none does."""
        return cast("Tensor | None", self._lend(self._native, "entropy"))

    @property
    def named_tensors(self) -> FlatLogprobs | None:
        """The values of each row's `logprob_token_ids`."""
        return self._flat("named", _C.Output.named_offsets)

    @property
    def vocab_tensors(self) -> FlatLogprobs | None:
        """The whole vocabulary, best first, for each row with `logprobs=-1`."""
        return self._flat("vocab", _C.Output.vocab_offsets)

    @property
    def kept_tensors(self) -> KeptSets | None:
        """The kept set of each row with `return_sampling_mask`.

        On a GPU this waits for the step, to learn the sets' sizes, unless every request's `top_k`
        or `max_kept_tokens` is 16,384 or less.
        """
        if self._native.array("kept_ids") is None:
            return None
        return self._native.read_on_device(self._kept_sets)

    def tolists(self) -> Lists:
        """Copy the results to the host, as plain data. It does not wait for later steps."""
        return self._native.tolists()

    def _kept_sets(self) -> KeptSets | None:
        cells = self._native.array("kept_ids")
        if cells is None:  # Another thread has just overwritten this output.
            return None
        if cells.is_cuda and not self._native.has_kept_bitmaps():
            return self._compacted_kept_sets(cells)
        if cells.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "kept_tensors can be captured in a graph only if every request's top_k or "
                "max_kept_tokens is 16384 or less"
            )
        ids, offsets, overflow = self._native.kept_lists()
        flags = torch.tensor(overflow, dtype=torch.bool, device="cpu")
        return KeptSets(
            ids.to(cells.device), _to_device(offsets, cells.device), flags.to(cells.device)
        )

    def _compacted_kept_sets(self, ids: Tensor) -> KeptSets:
        sizes = self._native.array("num_kept")
        # Each row has room for its longest possible set. This compacts them with an index of fixed
        # size, because a boolean mask would make the host wait for the device.
        starts = _to_device(self._native.kept_offsets(), ids.device)
        room = starts.diff()
        offsets = torch.cat([starts[:1], torch.minimum(sizes, room).cumsum(0)])
        places = torch.arange(len(ids), device=ids.device)
        rows = torch.searchsorted(offsets, places, right=True) - 1
        sources = (starts[rows] + places - offsets[rows]).clamp(max=len(ids) - 1)
        return KeptSets(ids[sources] * (places < offsets[-1]), offsets, sizes > room)

    def _lend(self, native: _C.Output, name: str) -> Any:
        """Return a result as a tensor, or None if the step has no such result.

        All tensors of one name share a version counter, so that `_will_change` reaches them all.
        """
        array = native.array(name)
        if array is None or array.is_inference():
            return array
        with no_dispatch():
            first = self._lent.setdefault(name, array)
            if first is not array:
                first.data = array  # This keeps the counter.
            return first.detach()

    def _will_change(self) -> None:
        """Tell autograd that the tensors taken from this output are about to be overwritten."""
        torch.autograd.graph.increment_version(list(self._lent.values()))

    def _flat(self, name: str, offsets_of: Callable[[_C.Output], list[int]]) -> FlatLogprobs | None:
        native = self._native.snapshot()
        offsets = offsets_of(native)
        end = offsets[-1]
        if end == 0:
            return None
        ids, values = self._lend(native, f"{name}_ids"), self._lend(native, f"{name}_values")
        return FlatLogprobs(ids[:end], values[:end], _to_device(offsets, ids.device))


def _to_device(values: list[int], device: torch.device) -> Tensor:
    host = torch.tensor(values, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
    return host.to(device, non_blocking=True)
