"""vLLM's V1 sampler against samedraw, on the benchmark's workloads and one thread.

After `ci/vllm setup`, run `ci/vllm python cpu v1 benchmarks/vllm_sampler.py`.
"""

import argparse

import torch
import vllm
from vllm.v1.sample.logits_processor import BatchUpdate, LogitsProcessors, MinPLogitsProcessor
from vllm.v1.sample.metadata import SamplingMetadata
from vllm.v1.sample.sampler import Sampler as StockSampler

from samedraw.bench.timing import Rotation, threads
from samedraw.bench.workloads import ROWS, VOCAB_SIZE, WORKLOADS, Workload, make_logits
from samedraw.vllm import Sampler


def make_metadata(workload: Workload) -> SamplingMetadata:
    """What vLLM's input batch hands its sampler for a batch of these requests."""
    params = workload.params
    prompts, outputs = zip(*workload.histories(ROWS, VOCAB_SIZE), strict=True)
    penalties = (params.repetition_penalty, params.frequency_penalty, params.presence_penalty)
    is_greedy, is_penalised = params.temperature == 0, penalties != (1, 0, 0)

    scheduling = argparse.Namespace(scheduler_config=argparse.Namespace(max_num_seqs=ROWS))
    min_p = MinPLogitsProcessor(scheduling, torch.device("cpu"), is_pin_memory=False)
    added = [(row, vllm.SamplingParams(min_p=params.min_p), None, []) for row in range(ROWS)]
    min_p.update_state(BatchUpdate(batch_size=ROWS, removed=[], added=added, moved=[]))

    def each(value, dtype=torch.float32):
        return torch.full((ROWS,), value, dtype=dtype)

    return SamplingMetadata(
        temperature=None if is_greedy else each(params.temperature),
        all_greedy=is_greedy,
        all_random=not is_greedy,
        top_p=each(params.top_p) if params.top_p < 1 else None,
        top_k=each(params.top_k, torch.int32) if params.top_k > 0 else None,
        generators={},
        max_num_logprobs=params.logprobs,
        no_penalties=not is_penalised,
        prompt_token_ids=torch.tensor(prompts) if is_penalised else None,
        repetition_penalties=each(params.repetition_penalty),
        frequency_penalties=each(params.frequency_penalty),
        presence_penalties=each(params.presence_penalty),
        output_token_ids=list(outputs) if is_penalised else [],
        allowed_token_ids_mask=None,
        bad_words_token_ids={},
        logitsprocs=LogitsProcessors([min_p]),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds

    rotation, stock, drop_in = Rotation(make_logits()), StockSampler(), Sampler()
    print(f"vLLM {vllm.__version__}; microseconds per row, and vLLM's time over samedraw's\n")
    print("| Workload | vLLM's `Sampler` | `Runner` | Ratio | `samedraw.vllm.Sampler` | Ratio |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, workload in WORKLOADS.items():
        if workload.params.return_sampling_mask:
            continue  # The metadata cannot ask for kept sets.
        metadata = make_metadata(workload)
        steps = {
            "stock": lambda logits, metadata=metadata: stock(logits, metadata),
            "runner": workload.stepper(),
            "drop-in": lambda logits, metadata=metadata: drop_in(logits, metadata),
        }
        with threads(1), torch.inference_mode():
            theirs, *ours = (cost.micros for cost in rotation.costs(steps, rounds).values())
        cells = " | ".join(f"{micros:,.0f} | {theirs / micros:,.1f}" for micros in ours)
        print(f"| {name} | {theirs:,.0f} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
