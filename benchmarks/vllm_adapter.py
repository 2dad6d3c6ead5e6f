"""What the worker's adapter adds to `Runner.step`, in a running engine with a tiny model.

After `ci/vllm setup`, run `ci/vllm python cpu v1 benchmarks/vllm_adapter.py`, or for the V2 model
runner `ci/vllm python 0.36.0 v2 benchmarks/vllm_adapter.py`.
"""

import argparse
import statistics
import tempfile
import time

import harness
import torch
import vllm
from harness import engine as engines
from harness.models import TINY_VOCAB, save_tiny_model

from samedraw.bench.timing import micros

BATCHES = ((1, 16), (32, 16), (128, 16), (128, 7000))


def decoding_batch(engine, num_requests, history):
    """Step until every request decodes. Returns the adapter's step and its runner."""
    model_runner, batches = engines.model_runner(engine), []
    params = vllm.SamplingParams(top_p=0.9, frequency_penalty=0.1, ignore_eos=True, max_tokens=None)
    prompt = {"prompt_token_ids": [i % TINY_VOCAB for i in range(history)]}
    for i in range(num_requests):
        engine.add_request(str(i), prompt, params)
    if harness.RUNNER == "v2":
        sample = model_runner.sample
        model_runner.sample = lambda *args: (batches.append(args[1]), sample(*args))[1]
    while len(engine.step()) < num_requests:
        pass
    logits = torch.randn(num_requests, TINY_VOCAB)
    if harness.RUNNER == "v2":
        adapter = model_runner.sampler
        step = lambda: adapter(logits, batches[-1])  # noqa: E731
    else:
        adapter = model_runner._sample.__self__
        step = lambda: adapter.sample(logits, None)  # noqa: E731
    return step, adapter.requests.runner


def added_micros(step, runner, rounds):
    """The median time of `step`, less the part of it that is spent in `runner.step`."""
    inner, real_step = [], runner.step

    def timed_step(*args, **kwargs):
        start = time.perf_counter_ns()
        out = real_step(*args, **kwargs)
        inner.append((time.perf_counter_ns() - start) / 1000)
        return out

    runner.step = timed_step
    return statistics.median(micros(step) - inner[-1] for _ in range(rounds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=300)
    parser.add_argument(
        "--batch", type=int, nargs=2, action="append", metavar=("REQUESTS", "HISTORY")
    )
    args = parser.parse_args()

    lines = ["| Requests | History | Per step | Per request |", "|--:|--:|--:|--:|"]
    options = {"max_model_len": 8192, "max_num_seqs": 128, "max_num_batched_tokens": 8192}
    with tempfile.TemporaryDirectory() as folder:
        model = save_tiny_model(folder)
        for num_requests, history in args.batch or BATCHES:
            with engines.start(model, **options) as engine, torch.inference_mode():
                added = added_micros(*decoding_batch(engine, num_requests, history), args.rounds)
            cells = (num_requests, f"{history:,}", f"{added:.1f}", f"{added / num_requests:.2f}")
            lines.append(f"| {' | '.join(map(str, cells))} |")
    print(f"\nvLLM {vllm.__version__}, {harness.RUNNER}; microseconds that the adapter adds\n")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
