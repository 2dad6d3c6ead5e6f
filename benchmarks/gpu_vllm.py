"""Estimates samedraw's and vLLM's time for a step, from their machine code, without a GPU.

vLLM must be installed: `ci/vllm python 0.36.0 v1 benchmarks/gpu_vllm.py`. Both samplers get the
same logits, requests and seeds, and must give the same tokens. The kernels that vLLM leaves to
torch are not interpreted. Each counts as a launch that moves its tensors' bytes in no cycles.
"""

import argparse
import ctypes
import json
import os
import sys
from statistics import mean
from typing import Any

import gpu_counts
import torch
from emulated_triton import emulated_triton
from gpu_counts import Launch
from gpu_estimate import estimate_micros
from gpu_peers import VllmResults, vllm_sampler
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from samedraw import Lists, Runner
from samedraw.bench.workloads import WORKLOADS, Workload
from samedraw.cli import report_errors

VOCAB_SIZE = 151_936


class LaunchLog(TorchDispatchMode):
    """Lists the interpreter's launches and torch's operations, in order."""

    def __init__(self, library: ctypes.CDLL) -> None:
        super().__init__()
        self.library = library
        self.launches: list[Launch] = []
        library.sass_start_timing()

    def collect(self) -> None:
        self.launches += json.loads(self.library.sass_stop_timing())

    def __torch_dispatch__(self, operation: Any, _types: Any, args: Any = (), kwargs: Any = None):
        result = operation(*args, **kwargs or {})
        if not operation.is_view and "empty" not in operation.name():
            self.collect()
            tensors = {id(x): x for x in tree_leaves([args, result]) if isinstance(x, Tensor)}
            touched = sum(x.nbytes for x in tensors.values())
            self.launches.append(
                {"kernel": operation.name(), "cycles": 0, "bytes_touched": touched}
            )
            self.library.sass_start_timing()
        return result


def check_results(got: VllmResults, expected: Lists) -> None:
    """vLLM's sums are of floats, so its logprobs and the sizes of its sets may differ a little."""
    tokens = [row[0] for row in expected.sampled_token_ids]
    if got.tokens.tolist() != tokens:
        raise RuntimeError(f"vLLM's kernels gave {got.tokens.tolist()}, and samedraw {tokens}")
    entries = [row[0] for row in expected.logprobs if row]
    if got.logprobs is not None:
        logprobs = torch.tensor([entry.logprob for entry in entries])
        torch.testing.assert_close(got.logprobs, logprobs, atol=1e-3, rtol=0)
    if got.num_kept is not None:
        sizes = torch.tensor([len(entry.kept_token_ids or ()) for entry in entries])
        torch.testing.assert_close(got.num_kept.float(), sizes.float(), atol=1, rtol=0.01)


def vllm_step(library: ctypes.CDLL, workload: Workload, logits: Tensor, seed: int) -> list[Launch]:
    rows, vocab_size = logits.shape
    runner = Runner(vocab_size, rows, seed=seed)
    ids = workload.add_to(runner, rows)
    step = vllm_sampler(workload, rows, vocab_size, "cpu", [runner.seed_of(one) for one in ids])
    with emulated_triton(library), LaunchLog(library) as log:
        try:
            got = step(logits)
        finally:
            log.collect()
    check_results(got, runner.step(ids, logits).tolists())
    return log.launches


def cells_for(steps: list[list[Launch]]) -> list[str]:
    micros = mean(map(estimate_micros, steps))
    cycles = mean(sum(launch["cycles"] for launch in step) for step in steps)
    return [str(max(map(len, steps))), f"{cycles / 1000:,.1f}", f"{micros:,.1f}"]


def ratio(ours: list[list[Launch]], theirs: list[list[Launch]], by_launch: bool) -> str:
    one, other = (
        mean(estimate_micros(step, by_launch=by_launch) for step in steps)
        for steps in (ours, theirs)
    )
    return f"{other / one:.1f}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 32, 256])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--vocab-size", type=int, default=VOCAB_SIZE)
    args = parser.parse_args()
    if min(args.rows) < 1 or args.vocab_size < 8:
        parser.error("--rows must be 1 or more, and --vocab-size 8")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # vLLM then keeps Triton, though it finds no driver
    library = gpu_counts.load_interpreter()

    print(
        "| Workload | Rows | samedraw: launches | thousands of cycles | µs | vLLM: launches "
        "| thousands of cycles | µs | Ratio | with a fixed time a step |\n|---|" + "--:|" * 9
    )
    for rows in args.rows:
        batches = gpu_counts.make_batches(rows, None, args.vocab_size, torch.bfloat16)
        for name in args.workloads:
            workload = WORKLOADS[name]
            prepare = gpu_counts.sampling(workload, rows, args.vocab_size)
            seeded = list(enumerate(batches))
            ours = [gpu_counts.run_step(library, prepare, x, seed) for seed, x in seeded]
            theirs = [vllm_step(library, workload, x, seed) for seed, x in seeded]
            ratios = [ratio(ours, theirs, by_launch) for by_launch in (True, False)]
            cells = [name, str(rows), *cells_for(ours), *cells_for(theirs), *ratios]
            print("|", " | ".join(cells), "|", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(report_errors(main))
