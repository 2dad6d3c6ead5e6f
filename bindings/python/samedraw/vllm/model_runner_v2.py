"""Attach samedraw to vLLM's V2 model runner, or to the standalone CPU runner, which has its calls.

The model runner and its drafters read temperatures, seeds and counts off the sampler, so vLLM's
sampler stays behind the adapter and is still told of every request. Its edits are removed.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt
import torch

from samedraw import Runner
from samedraw._adapter import hooks
from samedraw.dp import ShardedRunner
from samedraw.vllm import adaptive, draft_kernels, drafting, failures, speculators, vocab_shards
from samedraw.vllm.kept_sets import SamplingMasks
from samedraw.vllm.processors import V2Processors, custom_processors
from samedraw.vllm.requests import Requests
from samedraw.vllm.support import refusal

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.worker.gpu.input_batch import InputBatch

_STOCK_SAMPLERS = ("Sampler", "CPUSampler", "GPUWatermarkSampler", "CPUWatermarkSampler")


def load_without_stock_edits(model_runner: Any) -> None:
    """Make `load_model` free the tables of vLLM's own biases, penalties and bad words.

    They can take gigabytes, and they raise, which ends the engine, for a request that outgrows
    them. Sleep mode's pool gives back only what is freed while it is open, so they are freed at
    the end of the method that builds the sampler.
    """

    def build_sampler(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        stock(*args, **kwargs)
        if type(sampler := model_runner.sampler).__name__ in _STOCK_SAMPLERS:
            sampler.logits_processors = custom_processors(sampler.logits_processors)
            sampler.penalties_state = SimpleNamespace(output_bin_counts=None)

    builder = "_init_runtime_state"  # New in 0.36. Before that, `load_model` builds the sampler.
    hooks.wrap(
        model_runner, builder if hasattr(model_runner, builder) else "load_model", build_sampler
    )


def attach(model_runner: Any, config: VllmConfig) -> Requests | None:
    """Make `model_runner` sample through samedraw. None if this pipeline rank never samples."""
    if model_runner.sampler is None:
        return None
    if (name := type(model_runner.sampler).__name__) not in _STOCK_SAMPLERS:
        raise refusal(f"{name}, which is this model's own sampler")
    in_shards = vocab_shards.are_used(model_runner, config)
    runner_class = vocab_shards.runner_class() if in_shards else Runner
    adapter = Adapter(model_runner.sampler, config, model_runner.device, runner_class)
    if in_shards:
        vocab_shards.attach(model_runner, adapter.requests.runner)

    def add_requests(stock: Callable[..., Any], step: SchedulerOutput) -> None:
        stock(step)
        for new in step.scheduled_new_reqs:
            if new.sampling_params is not None:
                adapter.add_history(new.req_id, new.sampling_params, new.prefill_token_ids)

    def remove_request(stock: Callable[..., Any], req_id: str) -> Any:
        adapter.requests.remove(req_id)
        return stock(req_id)

    def sample_and_commit(
        stock: Callable[..., Any], hidden_states: torch.Tensor, batch: InputBatch, *args: Any
    ) -> Any:
        # Another rank may sample a request's next token, so every rank keeps every history.
        result = stock(hidden_states, batch, *args)
        gathered = result[0]
        adapter.requests.runner.append(
            batch.req_ids, gathered.sampled_token_ids, gathered.num_sampled
        )
        return result

    if adapter.is_sharded:
        hooks.wrap(model_runner, "sample", sample_and_commit)
    hooks.wrap(model_runner, "add_requests", add_requests)
    hooks.wrap(model_runner, "_remove_request", remove_request)
    model_runner.sampler = adapter
    failures.attach(model_runner, adapter.requests.take_step)
    if getattr(model_runner, "rejection_sampler", None) is not None:
        model_runner.rejection_sampler = _Verifier(model_runner.rejection_sampler, adapter)
    if drafting.is_probabilistic(config):
        speculators.attach(model_runner, adapter.requests.runner)
    return adapter.requests


class Adapter:
    """Samples in place of `stock`, and passes every other call and attribute on to it."""

    def __init__(
        self,
        stock: Any,
        config: VllmConfig,
        device: torch.device,
        runner_class: Callable[..., Runner],
    ) -> None:
        self.is_sharded = bool(config.parallel_config.enable_batch_sharded_sampling)
        self.requests = Requests(
            config, device, commit=not self.is_sharded, runner_class=runner_class
        )
        self._stock = stock
        self._processors = V2Processors(stock)
        self._output_type = sys.modules[stock.__call__.__module__].SamplerOutput
        self._max_num_tokens = config.num_speculative_tokens + 1
        max_num_reqs = stock.req_states.max_num_reqs
        self._none_rejected = torch.zeros(max_num_reqs, dtype=torch.int32, device=device)
        self._none_prefilling = np.zeros(max_num_reqs, bool)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)

    def add_request(self, slot: int, params: Any) -> None:
        """Tell vLLM's sampler of a request. Its table is int64, so a larger seed is wrapped."""
        if params.seed is not None and not -(2**63) <= params.seed < 2**63:
            params = copy.copy(params)
            params.seed = (params.seed + 2**63) % 2**64 - 2**63
        self._stock.add_request(slot, params)

    def add_history(self, req_id: str, params: Any, token_ids: list[int]) -> None:
        """Take a request that vLLM has just given a slot. `token_ids` is its prompt and output."""
        states = self._stock.req_states
        slot = states.req_id_to_index[req_id]
        seed = params.seed
        if seed is None and isinstance(self.requests.runner, ShardedRunner):
            # vLLM's seed comes from NumPy's global state. If any code on one rank drew from that,
            # the ranks would leave lockstep for good.
            seed = self.requests.next_seed()
        elif seed is None:
            seed = int(_on_host(self._stock.sampling_states, "seeds")[slot])
        prompt_len = int(_on_host(states, "prompt_len")[slot])
        output = token_ids[prompt_len:]
        prompt = token_ids[:prompt_len] if len(output) else token_ids
        self.requests.add(req_id, params, seed, prompt, output)

    def __call__(
        self, logits: torch.Tensor, batch: InputBatch, invalid_drafts: torch.Tensor | None = None
    ) -> Any:
        """Sample a batch and verify its drafts. `invalid_drafts` flags rows that must not match."""
        states = self._stock.req_states
        if batch.req_ids[0] not in states.req_id_to_index:
            # Start-up profiling. vLLM's sampler reserves more memory than samedraw will use.
            return self._stock(logits, batch)
        is_prefilling = self._none_prefilling[: batch.num_reqs]
        if batch.has_prefill:
            prefill_lens = _on_host(states, "prefill_len")[batch.idx_mapping_np]
            is_prefilling = batch.seq_lens_cpu_upper_bound.numpy()[: batch.num_reqs] < prefill_lens
        has_drafts = logits.shape[0] > batch.num_reqs
        drafts = num_drafts = first_rows = None
        if has_drafts:
            first_rows = batch.cu_num_logits_np.tolist()
            num_drafts = (np.diff(batch.cu_num_logits_np) - 1).tolist()
            drafts = draft_kernels.read_drafts(
                batch, states.prefill_len.gpu, invalid_drafts, self._max_num_tokens - 1
            )
        rows = None
        if has_drafts and len(logits) < batch.cu_num_logits_np[-1]:
            rows = adaptive.source_rows(batch)
            logits = logits[rows]
        processor = self._processors.for_step(batch, is_prefilling, rows)
        out, table = self.requests.step(
            batch.req_ids, is_prefilling, logits, drafts, num_drafts, processor=processor
        )

        counts_nans, num_nans = self._stock.compute_nans, None
        if has_drafts:
            # The gather of a sharded batch sums a request's NaNs over its rows.
            tokens, num_sampled, num_rejected, num_nans = draft_kernels.write_results(
                out, batch, self._max_num_tokens, nans_by_row=self.is_sharded and counts_nans
            )
            table = table and table._replace(cu_num_generated_tokens=first_rows)
        else:
            tokens, num_sampled = out.sampled_token_ids.long(), _aligned(out.num_sampled)
            num_rejected = self._none_rejected[: batch.num_reqs]
        if counts_nans and num_nans is None:
            num_nans = _aligned(out.num_nans) if self.is_sharded else out.num_nans
        if self.is_sharded and table is not None:  # The gather reads the table in a kernel.
            table = type(table)(*map(_aligned, table[:3]), *table[3:])
        return self._output_type(
            sampled_token_ids=tokens,
            logprobs_tensors=table,
            num_nans=num_nans,
            num_sampled=num_sampled,
            num_rejected=num_rejected,
            sampling_mask_tensors=SamplingMasks.of(out, first_rows),
        )


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    """Triton compiles a kernel of vLLM's anew when an argument is first off a 16-byte boundary."""
    return tensor if tensor.data_ptr() % 16 == 0 else tensor.clone()


def _on_host(states: Any, name: str) -> npt.NDArray[Any]:
    """The host's view of a per-slot table, which the standalone CPU runner keeps as a tensor."""
    table = getattr(states, name)
    view: npt.NDArray[Any] = table.numpy() if isinstance(table, torch.Tensor) else table.np
    return view


class _Verifier:
    """Takes the rejection sampler's place."""

    def __init__(self, stock: Any, adapter: Adapter) -> None:
        self._stock = stock
        self._adapter = adapter

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)

    def __call__(
        self,
        logits: torch.Tensor,
        batch: InputBatch,
        _draft_logits: Any = None,
        invalid_drafts: torch.Tensor | None = None,
    ) -> Any:
        return self._adapter(logits, batch, invalid_drafts)
