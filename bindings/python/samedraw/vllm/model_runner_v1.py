"""Attach samedraw to vLLM's V1 model runner (releases up to 0.33).

`SamplingMetadata` has no request ids, seeds or positions, so the adapter takes over the model
runner's `_sample` and follows the scheduler's outputs itself. vLLM's sampler stays in place for
start-up profiling, where it reserves more memory than samedraw will use.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt
import torch
from vllm.distributed import get_pp_group
from vllm.v1.outputs import LogprobsTensors, SamplerOutput

from samedraw._adapter import hooks
from samedraw.vllm import drafting, failures, logprobs, support, vocab_shards
from samedraw.vllm.params import gives_logits
from samedraw.vllm.processors import V1Processors
from samedraw.vllm.requests import Requests

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.spec_decode.metadata import SpecDecodeMetadata

_NO_TOKEN = -1
_EMBEDDING_ONLY = -1  # Stands for a prompt position that was given as an embedding.


def attach(model_runner: Any, config: VllmConfig) -> Requests | None:
    """Make `model_runner` sample through samedraw. None if this pipeline rank never samples."""
    if not (get_pp_group().is_last_rank or model_runner.broadcast_pp_output):
        return None
    vocab_shards.are_used(model_runner, config)  # Always False. Raises if shards were asked for.
    adapter = Adapter(model_runner, config)
    hooks.wrap(model_runner, "_update_states", adapter.update_states)
    hooks.replace(model_runner, "_sample", adapter.sample)
    failures.attach(model_runner, adapter.take_step)
    if drafting.is_probabilistic(config):
        drafting.attach_v1(model_runner, adapter.requests.runner)

    # Prompt logprobs make these two calls in turn. One pass of `score` does the work of both.
    raw_logits = gives_logits(config.model_config.logprobs_mode)
    model_runner.sampler.compute_logprobs = lambda logits: logits
    model_runner.sampler.gather_logprobs = lambda logits, top_n, token_ids: logprobs.score(
        logits, top_n, token_ids, raw_logits=raw_logits, on_nan=support.on_nan(config)
    )
    return adapter.requests


class Adapter:
    """Stands in for two methods of the model runner."""

    def __init__(self, model_runner: Any, config: VllmConfig) -> None:
        self.requests = Requests(config, model_runner.device)
        self._model_runner = model_runner
        self._processors = V1Processors(model_runner)
        self._may_roll_back = config.kv_transfer_config is not None
        self._seeds: dict[str, int] = {}
        self._num_sampled: torch.Tensor | None = None
        # Row n has an upper bound for each id of a request that sampled n tokens, and turns the
        # unused ids into -1. The first id stays: the next step may start before a failure is seen.
        counts = torch.arange(config.num_speculative_tokens + 2, device=model_runner.device)
        is_used = counts[:-1] < counts.clamp(min=1)[:, None]
        self._caps = torch.where(is_used, torch.iinfo(torch.int32).max, _NO_TOKEN).int()

    def update_states(self, stock: Callable[..., Any], step: SchedulerOutput) -> Any:
        """Mirror the scheduler's additions and removals."""
        states, cached = self._model_runner.requests, step.scheduled_cached_reqs
        if self._may_roll_back:  # After a failed load of the KV cache, the scheduler drops output.
            for req_id, output_len in zip(cached.req_ids, cached.num_output_tokens, strict=True):
                if output_len < len(states[req_id].output_token_ids):
                    self.requests.roll_back(req_id, output_len)
        result = stock(step)

        for req_id in step.finished_req_ids:
            self.requests.remove(req_id)
            self._seeds.pop(req_id, None)
        for req_id in step.preempted_req_ids or ():
            self.requests.remove(req_id)
        for new in step.scheduled_new_reqs:
            seed = new.sampling_params.seed
            self._seeds[new.req_id] = self.requests.next_seed() if seed is None else seed
            self._add(states[new.req_id])
        for req_id in cached.resumed_req_ids:
            self._add(states[req_id])
        return result

    def _add(self, state: Any) -> None:
        prompt = state.prompt_token_ids or [_EMBEDDING_ONLY] * state.num_prompt_tokens
        seed = self._seeds[state.req_id]
        self.requests.add(state.req_id, state.sampling_params, seed, prompt, state.output_token_ids)

    def sample(self, logits: torch.Tensor, drafts: SpecDecodeMetadata | None) -> SamplerOutput:
        """Do the work of both the sampler and the rejection sampler."""
        batch = self._model_runner.input_batch
        is_prefilling = self._model_runner.discard_request_mask.np[: batch.num_reqs]
        # vLLM rewinds the generators of unfinished prefills, which a CPU generator cannot do.
        batch.generators.clear()
        if drafts is None or drafts.max_spec_len == 0:
            processor = self._processors.for_step()  # V1 has none under speculation.
            out, table = self.requests.step(
                batch.req_ids, is_prefilling, logits, processor=processor
            )
            self._num_sampled = out.num_sampled.to("cpu", non_blocking=True)
            return SamplerOutput(out.sampled_token_ids, table)

        counts, width = np.array(drafts.num_draft_tokens), drafts.max_spec_len
        is_row = np.arange(width + 1) <= counts[:, None]
        if is_row.all():
            dense = drafts.draft_token_ids.view(-1, width)
        else:  # A column past a request's drafts repeats an earlier id, and is not read.
            sources = np.maximum(is_row[:, 1:].cumsum() - 1, 0)
            index = torch.tensor(sources, device="cpu", pin_memory=logits.is_cuda)
            dense = drafts.draft_token_ids[index.to(logits.device, non_blocking=True)]
        out, table = self.requests.step(
            batch.req_ids, is_prefilling, logits, dense.view(-1, width), drafts.num_draft_tokens
        )
        num_sampled = out.num_sampled
        self._num_sampled = num_sampled.to("cpu", non_blocking=True)
        caps = self._caps[:, : width + 1].index_select(0, num_sampled)
        tokens = torch.minimum(out.sampled_token_ids, caps)
        return SamplerOutput(tokens, table and _RaggedLogprobs.of(table, is_row.ravel()))

    def take_step(self) -> failures.Step | None:
        """Return the latest step, once. V1 passes on a token even for a request that failed."""
        step = self.requests.take_step()
        return step and step._replace(num_sampled=self._num_sampled)


class _RaggedLogprobs(LogprobsTensors):  # type: ignore[misc]
    """A table with a row for each row of logits, which vLLM takes for a padded one.

    vLLM's mask for `filter` assumes that every request has the most drafts. `_is_row` says which of
    those rows exist.
    """

    _is_row: npt.NDArray[np.bool_]

    @classmethod
    def of(cls, table: LogprobsTensors, is_row: npt.NDArray[np.bool_]) -> _RaggedLogprobs:
        ragged = cls(*table)
        ragged._is_row = is_row
        return ragged

    def to_cpu_nonblocking(self) -> _RaggedLogprobs:
        return self.of(super().to_cpu_nonblocking(), self._is_row)

    def filter(self, mask: npt.NDArray[np.bool_]) -> LogprobsTensors:
        return super().filter(mask[self._is_row])
