"""End a request that got no token, alone and with its cause.

SGLang has no way for a row to fail. So a failed row carries a placeholder token, and its request
is ended before the placeholder becomes output.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import TYPE_CHECKING, Any

from sglang.srt.managers.auxiliary_output import CompositeHostAuxiliaryOutput
from sglang.srt.managers.req_types import FINISH_ABORT
from sglang.srt.utils.device import async_d2h

from samedraw import _C
from samedraw._adapter import cause_of
from samedraw._adapter.hooks import wrap
from samedraw.sglang.support import logger

if TYPE_CHECKING:
    import torch
    from sglang.srt.managers.req import Req

    from samedraw import Output
    from samedraw._adapter import Metrics, RequestTable

_FAULTS, _REFUSALS = "samedraw_faults", "samedraw_refusals"


@dataclass
class Outcome:
    """Which of a step's requests failed. It reaches the host as an auxiliary output of SGLang's."""

    faults: torch.Tensor
    """For each request, the code of its failure, or 0."""
    refusals: dict[int, str]
    """The causes that the host already knows, by the request's place in the batch."""

    @classmethod
    def of(cls, out: Output, names: Sequence[str | None], table: RequestTable) -> Outcome:
        faults = out._native.array("fault")
        if out.sampled_token_ids.shape[1] > 1:
            # The drafts before a failed row are output, and may end the request. If they do not,
            # its next step gives no token, and reports the failure.
            faults = faults.masked_fill(out.num_sampled > 0, 0)
        known = table.refusals
        return cls(faults, {i: known[name] for i, name in enumerate(names) if name in known})

    def copy_to_host(self, copy: Callable[[torch.Tensor], torch.Tensor]) -> Outcome:
        return Outcome(copy(self.faults), self.refusals)

    def consume(self, batch: Any, commits: Any) -> None:
        """SGLang calls this once it has committed the tokens, which is too late for `causes`."""

    def causes(self) -> dict[int, str]:
        """Say why each request failed. The copy to the host must be complete."""
        return {
            i: self.refusals.get(i) or _C.describe_fault(code)
            for i, code in enumerate(self.faults.tolist())
            if code
        }


def end_failed_requests(scheduler: Any, metrics: Metrics | None) -> None:
    """Look for failures wherever the scheduler commits a step's tokens."""
    processor = scheduler.batch_result_processor

    def failed(batch: Any, result: Any) -> Iterator[tuple[Req, FINISH_ABORT]]:
        if (outcome := _host_outcome(result)) is None:
            return
        # While a result has any auxiliary output, SGLang holds back replies and KV transfers.
        result.auxiliary_host_output = _split(result.auxiliary_host_output)[1]
        for i, cause in outcome.causes().items():
            req = batch.reqs[i]
            if processor.still_in_batch(req) and req.beam_group is None:
                logger.error("Request %s ends with an error: %s", req.rid, cause)
                if metrics is not None:
                    metrics.count_failure("refused" if i in outcome.refusals else cause_of(cause))
                status = HTTPStatus.INTERNAL_SERVER_ERROR
                yield req, FINISH_ABORT(cause, status, "InternalServerError")

    def prefill(stock: Callable[..., Any], self: Any, batch: Any, result: Any) -> None:
        for req, reason in failed(batch, result):
            req.request_discard(reason)
        stock(self, batch, result)

    def decode(stock: Callable[..., Any], self: Any, batch: Any, result: Any) -> None:
        for req, reason in failed(batch, result):
            self.resolve_output_ids(result, batch)  # A grammar would replace the reason later.
            req.request_finish(reason)
            req.finished_len = len(req.output_ids)
        stock(self, batch, result)

    def can_stream_early(stock: Callable[..., Any], self: Any, result: Any, batch: Any) -> bool:
        if not stock(self, result, batch):
            return False
        outcome = _host_outcome(result)
        return outcome is None or not outcome.causes()

    # The processor is frozen, so its class is changed.
    wrap(type(processor), "process_batch_result_prefill", prefill)
    wrap(type(processor), "process_batch_result_decode", decode)
    wrap(type(processor), "_can_emit_before_retire", can_stream_early)
    wrap(type(scheduler), "process_batch_result_disagg_prefill", prefill)


def relay_failures(scheduler: Any) -> None:
    """Send each step's failures with its tokens, so that all pipeline ranks end the same requests.

    SGLang's own relay of auxiliary outputs reaches the first rank only.
    """

    def send(stock: Callable[..., Any], result: Any, batch: Any) -> Any:
        if (output := result.logits_output) is None:
            return stock(result, batch)
        whole = output.auxiliary_device_output
        outcome, output.auxiliary_device_output = _split(whole)
        tensors = stock(result, batch)
        # Seeing an auxiliary output, a prefill server waits for the result before it sends the
        # first token on. Otherwise it could send a placeholder.
        output.auxiliary_device_output = whole
        if outcome is not None:
            tensors.update({_FAULTS: outcome.faults, _REFUSALS: tuple(outcome.refusals.items())})
        return tensors

    def receive(stock: Callable[..., Any], batch: Any, metadata: Any, received: Any) -> Any:
        result = stock(batch, metadata, received)
        if (faults := received.tensors.get(_FAULTS)) is not None:
            outcome = Outcome(async_d2h(faults), dict(received.tensors[_REFUSALS]))
            parts = (outcome, *_parts(result.auxiliary_host_output))
            result.auxiliary_host_output = CompositeHostAuxiliaryOutput(parts)
        return result

    wrap(scheduler, "_pp_prepare_tensor_dict", send)
    wrap(scheduler, "_pp_prep_batch_result", receive)


def _host_outcome(result: Any) -> Outcome | None:
    outcome, _ = _split(getattr(result, "auxiliary_host_output", None))  # An embedding has none.
    if outcome is not None and result.copy_done is not None:
        result.copy_done.synchronize()
    return outcome


def _parts(auxiliary: Any) -> tuple[Any, ...]:
    """SGLang holds auxiliary outputs as None, as the only one, or as a composite of several."""
    return () if auxiliary is None else getattr(auxiliary, "outputs", (auxiliary,))


def _split(auxiliary: Any) -> tuple[Outcome | None, Any]:
    """Return the outcome among a result's auxiliary outputs, and the others, in SGLang's form."""
    parts = _parts(auxiliary)
    outcome = next((part for part in parts if isinstance(part, Outcome)), None)
    others = tuple(part for part in parts if part is not outcome)
    return outcome, type(auxiliary)(others) if len(others) > 1 else next(iter(others), None)
