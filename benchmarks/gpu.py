"""Times a step on a GPU, beside PyTorch's sort path and, if it is installed, FlashInfer.

Prints a Markdown table of microseconds per step. `--device cpu` only checks the script itself.
"""

import argparse
import itertools
import statistics
import time

import torch

from samedraw import Runner
from samedraw.bench.baseline import sort_sampler
from samedraw.bench.workloads import WORKLOADS, make_logits

STEPS = 20
REPEATS = 7


def rotating_inputs(rows, vocab_size, device):
    """A batch for each step, so that none finds its logits in the cache."""
    batch = make_logits(rows, vocab_size).to(device)
    return [batch.roll(step, 1) for step in range(STEPS)]


def replay_time(step, inputs):
    """The device's time for a step, from a graph of many that starts with an empty L2 cache."""
    step(inputs[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for logits in inputs:
            step(logits)
    filler = torch.empty(2**28, dtype=torch.uint8, device="cuda")
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    times = []
    for _ in range(REPEATS):
        filler.zero_()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(1000 * start.elapsed_time(end) / len(inputs))
    return statistics.median(times)


def call_time(step, inputs):
    """The time for a step that is called from Python: the slower of the host and the device."""
    wait = torch.cuda.synchronize if inputs[0].is_cuda else torch.cpu.synchronize
    times = []
    for _ in range(REPEATS):
        wait()
        start = time.perf_counter()
        for logits in inputs:
            step(logits)
        wait()
        times.append(1e6 * (time.perf_counter() - start) / len(inputs))
    return statistics.median(times)


def captured_run(workload, rows, vocab_size, device):
    """A `run` that commits, with room in the histories for every replay."""
    runner = Runner(vocab_size, rows, device, seed=0)
    req_ids = workload.add_to(runner, rows)
    for _ in range(1 + STEPS * REPEATS):
        batch = runner.prepare(req_ids)
    return lambda logits: runner.run(batch, logits)


def flashinfer_sampler(params):
    """From logits, as the others are timed. None for a workload that it has no sampler for."""
    try:
        from flashinfer import sampling
    except ImportError:
        return None
    if params.temperature == 0 or params.logprobs is not None:
        return None

    def step(logits):
        probs = (logits.float() / params.temperature).softmax(-1)
        if params.top_k:
            return sampling.top_k_top_p_sampling_from_probs(probs, params.top_k, params.top_p)
        if params.top_p < 1:
            return sampling.top_p_sampling_from_probs(probs, params.top_p)
        if params.min_p:
            return sampling.min_p_sampling_from_probs(probs, params.min_p)
        return sampling.sampling_from_probs(probs)

    return step


def measure(workload, inputs, device):
    rows, vocab_size = inputs[0].shape
    device_time = call_time if device == "cpu" else replay_time
    flashinfer = None if device == "cpu" else flashinfer_sampler(workload.params)
    times = [
        device_time(captured_run(workload, rows, vocab_size, device), inputs),
        call_time(workload.stepper(rows, vocab_size, device), inputs),
        device_time(sort_sampler(workload, rows, vocab_size, device), inputs),
    ]
    cells = [f"{value:.1f}" for value in times]
    try:
        return [*cells, f"{device_time(flashinfer, inputs):.1f}" if flashinfer else "not run"]
    except Exception as error:  # It compiles its kernels at first use, which can fail in many ways.
        return [*cells, f"failed: {type(error).__name__}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 32, 128])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--vocab-size", type=int, default=151_936)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU")

    name = torch.cuda.get_device_name() if args.device == "cuda" else "CPU"
    print(f"{name}, torch {torch.__version__}, {args.vocab_size:,} bf16 logits, microseconds\n")
    print("| Workload | Rows | samedraw | samedraw, from Python | PyTorch sort | FlashInfer |")
    print("|---|---|---|---|---|---|")
    inputs = {rows: rotating_inputs(rows, args.vocab_size, args.device) for rows in args.rows}
    for workload, rows in itertools.product(args.workloads, args.rows):
        cells = measure(WORKLOADS[workload], inputs[rows], args.device)
        print("|", " | ".join([workload, str(rows), *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
