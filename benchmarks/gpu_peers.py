"""Other projects' GPU samplers, for `gpu.py`. Each starts from the logits, as samedraw does.

A peer takes a workload, rows, a vocabulary size and a device. It returns a step, or None if it
has no sampler for that workload.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from samedraw.bench.timing import Step
from samedraw.bench.workloads import Workload

Peer = Callable[[Workload, int, int, str], Step | None]


def flashinfer_sampler(workload: Workload, _rows: int, _vocab: int, _device: str) -> Step | None:
    from flashinfer import sampling

    params = workload.params
    reports = params.logprobs is not None or params.return_sampling_mask
    if params.temperature == 0 or reports or workload.is_penalised():
        return None

    def step(logits: Tensor) -> object:
        probs = (logits.float() / params.temperature).softmax(-1)
        if params.top_k:
            return sampling.top_k_top_p_sampling_from_probs(probs, params.top_k, params.top_p)
        if params.top_p < 1:
            return sampling.top_p_sampling_from_probs(probs, params.top_p)
        if params.min_p:
            return sampling.min_p_sampling_from_probs(probs, params.min_p)
        return sampling.sampling_from_probs(probs)

    return step


class VllmResults(NamedTuple):
    tokens: Tensor
    logprobs: Tensor | None = None
    num_kept: Tensor | None = None


def vllm_sampler(
    workload: Workload, rows: int, vocab_size: int, device: str, seeds: Sequence[int] = ()
) -> Callable[[Tensor], VllmResults]:
    """The kernels that vLLM 0.36's V2 sampler launches for seeded requests, in its order."""
    from vllm.v1.sample.ops.topk_topp_triton import apply_top_k_top_p_triton, reserve_workspace
    from vllm.v1.worker.gpu.input_batch import get_num_sampled_and_rejected
    from vllm.v1.worker.gpu.sample import gumbel, logprob, min_p, output, penalties

    params = workload.params

    def each(value: float, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.full((rows,), value, dtype=dtype, device=device)

    slots = torch.arange(rows, dtype=torch.int32, device=device)
    signed = [seed - (seed >> 63 << 64) for seed in seeds or range(rows)]
    row_seeds = torch.tensor(signed, device=device)
    length = workload.prompt_length + workload.output_length
    all_positions, lengths = each(length - 1, torch.int64), each(length, torch.int32)
    logits_indices = slots.long()
    first_rows = torch.arange(rows + 1, dtype=torch.int32, device=device)
    temperatures, min_ps = each(params.temperature), each(params.min_p)
    top_ks = each(params.top_k, torch.int32) if params.top_k > 0 else None
    top_ps = each(params.top_p) if params.top_p < 1 else None
    zeros = each(0, torch.int32)
    tables = penalty_tables(workload, rows, vocab_size, device) if workload.is_penalised() else ()
    is_scaled = params.temperature not in (0, 1)
    is_processed = is_scaled or tables or params.min_p > 0 or params.top_k > 0 or params.top_p < 1
    reserve_workspace(slots.device, rows, vocab_size)

    def step(logits: Tensor) -> VllmResults:
        positions, input_ids = all_positions[logits_indices], zeros[logits_indices]
        x = logits.to(torch.float32, copy=True) if is_processed else logits
        if tables:
            penalties.apply_penalties(x, slots, input_ids, zeros, *tables)
        if is_scaled:
            gumbel.apply_temperature(x, slots, temperatures)
        if params.min_p:
            min_p.apply_min_p(x, slots, min_ps)
        if top_ks is not None or top_ps is not None:
            x = apply_top_k_top_p_triton(x, top_ks, top_ps)
        tokens = gumbel.gumbel_sample(
            x, slots, temperatures, row_seeds, positions, apply_temperature=False, is_drafting=False
        )
        counts, _ = get_num_sampled_and_rejected(
            torch.empty_like(slots), lengths, first_rows, slots, lengths, single_token=True
        )
        if params.logprobs is None and not params.return_sampling_mask:
            return VllmResults(tokens)
        stage = x if params.logprobs_mode == "processed_logprobs" else logits
        scores = logprob.compute_topk_scores(stage, params.logprobs or 0, tokens).logprobs[:, 0]
        if not params.return_sampling_mask:
            return VllmResults(tokens, scores)
        masks = output.SamplingMaskTensors.from_logits(x, slots, counts, params.top_k or vocab_size)
        return VllmResults(tokens, scores, masks.counts)

    return step


def penalty_tables(workload: Workload, rows: int, vocab_size: int, device: str) -> list[Tensor]:
    """The three penalties, a bitmap of each prompt and the counts of each output."""
    in_prompt = torch.zeros(rows, -(-vocab_size // 32), 32, dtype=torch.int32)
    counts = torch.zeros(rows, vocab_size, dtype=torch.int32)
    for row, (prompt, output) in enumerate(workload.histories(rows, vocab_size)):
        in_prompt[row].view(-1)[prompt] = 1
        counts[row] = torch.tensor(output, dtype=torch.long).bincount(minlength=vocab_size)
    bitmaps = (in_prompt << torch.arange(32)).sum(-1).to(torch.int32)
    names = "repetition_penalty", "frequency_penalty", "presence_penalty"
    amounts = [torch.full((rows,), getattr(workload.params, name)) for name in names]
    return [table.to(device) for table in (*amounts, bitmaps, counts)]
