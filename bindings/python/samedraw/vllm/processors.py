"""Run vLLM's custom logits processors as a step's batch processor, when a request needs them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt
import torch

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.input_batch import InputBatch

    from samedraw.runner import BatchProcessor


def custom_processors(processors: Any) -> list[Any]:
    """Leave out vLLM's built-in processors, whose work samedraw's own edits do."""
    built_in = ("vllm.v1.worker.", "vllm.v1.sample.logits_processor.builtin")
    return [one for one in processors if not type(one).__module__.startswith(built_in)]


class V2Processors:
    """A V2 sampler's custom processors. Each one's `add_request` says whether it applies."""

    def __init__(self, sampler: Any) -> None:
        self._processors = custom_processors(sampler.logits_processors)
        self._applies = np.zeros((len(self._processors), sampler.req_states.max_num_reqs), bool)
        for processor, applies in zip(self._processors, self._applies, strict=True):
            _record_answers(processor, applies)

    def for_step(
        self, batch: InputBatch, is_prefilling: npt.NDArray[np.bool_], rows: torch.Tensor | None
    ) -> BatchProcessor | None:
        """Return the callable for this batch, or None if no request in it needs one.

        Under adaptive verification, `rows` has the batch's row for each row that the callable gets.
        """
        if not self._processors:
            return None
        needed = self._applies[:, batch.idx_mapping_np[~is_prefilling]].any(axis=1)
        if not needed.any():
            return None
        from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext

        order = slice(None) if rows is None else rows
        inputs = batch.logits_indices[order]
        context = LogitsContext(
            expanded_idx_mapping=batch.expanded_idx_mapping[order],
            idx_mapping=batch.idx_mapping,
            idx_mapping_np=batch.idx_mapping_np,
            expanded_local_pos=batch.expanded_local_pos[order],
            input_ids=batch.input_ids[inputs],
            pos=batch.positions[inputs],
            seq_lens_upper_bound_np=batch.seq_lens_cpu_upper_bound.numpy(),
        )

        def process(logits: torch.Tensor) -> torch.Tensor:
            for i in np.flatnonzero(needed):
                logits = self._processors[i].apply(logits, context)
            return logits

        return process


def _record_answers(processor: Any, applies: npt.NDArray[np.bool_]) -> None:
    add_request = processor.add_request

    def recording(slot: int, params: Any) -> bool:
        applies[slot] = answer = bool(add_request(slot, params))
        return answer

    processor.add_request = recording


class V1Processors:
    """A V1 model runner's custom processors. vLLM tells them of each change to its batch."""

    def __init__(self, model_runner: Any) -> None:
        self._model_runner = model_runner
        processors = model_runner.input_batch.logitsprocs
        self._before_temperature = custom_processors(processors.non_argmax_invariant)
        self._after_temperature = custom_processors(processors.argmax_invariant)

    def for_step(self) -> BatchProcessor | None:
        """Return the callable for the current batch, or None if it is known to need none."""
        before = [one for one in self._before_temperature if not _is_idle(one)]
        after = [one for one in self._after_temperature if not _is_idle(one)]
        if not before and not after:
            return None
        batch = self._model_runner.input_batch
        batch.update_async_output_token_ids()  # Processors read the lists of output ids.
        temperature = batch.sampling_metadata.temperature  # None if all requests are greedy.

        def process(rows: torch.Tensor) -> torch.Tensor:
            for processor in before:
                rows = processor.apply(rows)
            return _apply_tempered(after, rows, temperature) if after else rows

        return process


def _is_idle(processor: Any) -> bool:
    """Only vLLM's wrapper of per-request processors tells whether any request has one."""
    apply = type(processor).apply
    return apply.__qualname__ == "AdapterLogitsProcessor.apply" and not processor.req_info


def _apply_tempered(
    processors: list[Any], rows: torch.Tensor, temperature: torch.Tensor | None
) -> torch.Tensor:
    """Give processors the rows divided by their temperatures, and undo that in what they change."""
    scale = 1.0 if temperature is None else temperature.where(temperature > 0, 1.0)[:, None]
    tempered = rows / scale
    processed = tempered.clone()
    for processor in processors:
        processed = processor.apply(processed)
    return rows.where(processed == tempered, processed * scale)
