"""What a decode step and the verification of drafts share. Nothing here waits for the device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from sglang.srt.sampling.custom_logit_processor import apply_custom_logit_processor

from samedraw.sglang import logprobs
from samedraw.sglang.failures import Outcome

if TYPE_CHECKING:
    from sglang.srt.constrained.base_grammar_backend import GrammarMask
    from sglang.srt.layers.logits_processor import LogitsProcessorOutput
    from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo

    from samedraw import Output
    from samedraw.runner import BatchProcessor
    from samedraw.sglang.requests import Requests


def draw(
    requests: Requests,
    names: list[str | None],
    batch: Any,
    target: LogitsProcessorOutput,
    logits: torch.Tensor,
    *,
    bitmask: torch.Tensor | None,
    uncommitted: Sequence[list[int]] | None,
    drafts: torch.Tensor | None = None,
) -> Output:
    """Sample a step, and write its logprobs, sampling masks and failures to `target`.

    Args:
        requests: The table.
        names: Each request's name in it.
        batch: A `ForwardBatch` or a `ScheduleBatch`, which says what is to be reported.
        target: The forward pass's output.
        logits: A row for each request, and one more for each of its drafts.
        bitmask: The grammars' mask of those rows.
        uncommitted: For custom logit processors, each row's output that `req.output_ids` lacks.
        drafts: `[requests, d]`, under speculation.
    """
    info, runner = batch.sampling_info, requests.runner
    width = None if drafts is None else drafts.shape[1] + 1
    options: dict[str, Any] = {"batch_processor": _processor(info, width or 1, uncommitted)}
    if drafts is not None:
        options.update(draft_token_ids=drafts, num_drafts=[drafts.shape[1]] * len(names))

    def step(entries: list[str | None]) -> tuple[list[str | None], Output]:
        entries = entries if drafts is None else requests.with_fillers(entries)
        return entries, runner.step(entries, logits, bitmask, **options)

    entries, out = step(names)
    target.auxiliary_device_output = Outcome.of(out, entries, requests)
    if batch.return_logprob:
        named = [requests.named_ids(name) for name in names]
        logprobs.write(target, out, batch.top_logprobs_nums, named, width)
    if info.sampling_mask_batch_indices is not None:
        _, kept = step(requests.twins(names))
        target.sampling_mask_output = logprobs.masks(kept, info, width)
    return out


def bitmask_of(
    grammars: GrammarMask | None, logits: torch.Tensor, vocab_size: int
) -> torch.Tensor | None:
    """Return the grammars' bitmask. A mask of another form, such as Outlines', is applied here."""
    if grammars is None or grammars.vocab_mask is None:
        return None
    mask: torch.Tensor = grammars.vocab_mask
    if mask.dtype == torch.int32 and 32 * mask.shape[1] >= vocab_size:
        return mask
    grammars.apply(logits)
    return None


def _processor(info: SamplingBatchInfo, width: int, uncommitted: Any) -> BatchProcessor | None:
    if not info.facts.custom_logit_processor:
        return None

    def process(rows: torch.Tensor) -> torch.Tensor:
        apply_custom_logit_processor(
            rows, info, rows_per_request=width, uncommitted_output_ids=uncommitted
        )
        return rows

    return process
