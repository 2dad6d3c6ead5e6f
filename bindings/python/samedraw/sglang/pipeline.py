"""samedraw in the place of SGLang's `SamplingPipeline`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from sglang.srt.managers.auxiliary_output import append_auxiliary_output
from sglang.srt.sampling.grammar_mask import build_grammar_mask
from sglang.srt.utils.async_probe import sanitize_nan_logits

from samedraw.sglang.step import bitmask_of, draw
from samedraw.sglang.verify import Verify

if TYPE_CHECKING:
    from sglang.srt.layers.logits_processor import LogitsProcessorOutput
    from sglang.srt.managers.req import Req
    from sglang.srt.managers.schedule_batch import ScheduleBatch
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch
    from sglang.srt.sampling.verify_rows import VerifyRows

    from samedraw.sglang.requests import Requests


class Pipeline:
    """What a `ModelRunner` calls to sample, and a speculative worker to verify drafts."""

    def __init__(self, requests: Requests, stock: Any) -> None:
        self.requests = requests
        self.launched: Sequence[Req] = ()
        """The requests of the next `sample`, whose batch has only ids, which need not be unique."""
        # A batch that only scores its prompts draws nothing.
        self.compute_logprobs_only = stock.compute_logprobs_only

    def sample(
        self,
        logits_output: LogitsProcessorOutput,
        forward_batch: ForwardBatch,
        *,
        observer: Any,
        graph_token_ids: None,
        uncommitted_output_ids: list[list[int]] | None = None,
    ) -> torch.Tensor:
        """Return a token for each row, and write the rest to `logits_output`."""
        logits, info = logits_output.next_token_logits, forward_batch.sampling_info
        if not forward_batch.rids:  # An idle data-parallel rank runs an empty batch.
            return torch.empty(0, dtype=torch.int64, device=logits.device)
        reqs, self.launched = self.launched, ()
        names = self.requests.names(reqs, forward_batch.extend_is_final_cpu)

        sanitize_nan_logits(logits, "sampler: model logits")  # Only under SGLang's own variables.
        if info.penalties is not None:  # Only the rows whose plan leaves them to SGLang.
            info.penalties.apply(logits)
        is_observed = observer is not None and observer.is_active(info)
        observed = observer.before_grammar(logits, info) if is_observed else None
        grammars = build_grammar_mask(info.grammars, vocab_size=info.vocab_size, device=info.device)
        out = draw(
            self.requests,
            names,
            forward_batch,
            logits_output,
            logits,
            bitmask=bitmask_of(grammars, logits, info.vocab_size),
            uncommitted=uncommitted_output_ids,
        )
        token_ids = out.sampled_token_ids[:, 0].long()
        if info.penalties is not None:
            info.penalties.commit(token_ids)
        if observed is not None:
            logits_output.auxiliary_device_output = append_auxiliary_output(
                logits_output.auxiliary_device_output, observer.after_sample(observed, token_ids)
            )
        return token_ids

    def bind_verify(self, batch: ScheduleBatch, rows: VerifyRows) -> Verify:
        """A worker calls this before the forward pass over its drafts."""
        return Verify(self.requests, batch, rows)
