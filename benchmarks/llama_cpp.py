"""Times llama.cpp's sampler chain against samedraw, on the workloads that it has.

micromamba create -p build/llama -c conda-forge 'llama.cpp=*=cpu*'
python benchmarks/llama_cpp.py build/llama/lib/libllama.so
"""

import argparse
import ctypes
import os
import statistics
import subprocess
import tempfile
from pathlib import Path

import torch
from torch import Tensor

from samedraw import SamplingParams
from samedraw.bench.report import Cell, Table
from samedraw.bench.timing import Rotation, Step, micros
from samedraw.bench.workloads import VOCAB_SIZE, WORKLOADS, make_logits

ROWS = 16
Pointer = ctypes.c_void_p


def build_loop() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "llama_rows.so")
        source = Path(__file__).with_name("llama_rows.cpp")
        flags = ["-O3", "-march=native", "-shared", "-fPIC"]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", library], check=True)
        return ctypes.CDLL(str(library))


def llama_step(llama: ctypes.CDLL, loop: ctypes.CDLL, params: SamplingParams) -> Step:
    def make(name: str, *arguments: object) -> Pointer:
        function = getattr(llama, f"llama_sampler_{name}")
        function.restype = Pointer
        return Pointer(function(*arguments))

    # top-k goes first, which keeps the same tokens and is llama.cpp's fastest order.
    at_least_one = ctypes.c_size_t(1)
    samplers = [
        (params.top_k > 0, "top_k", params.top_k),
        (params.temperature != 1, "temp", ctypes.c_float(params.temperature)),
        (params.min_p > 0, "min_p", ctypes.c_float(params.min_p), at_least_one),
        (params.top_p < 1, "top_p", ctypes.c_float(params.top_p), at_least_one),
        (True, "dist", 0),
    ]
    chain = make("chain_init", ctypes.c_bool(True))  # its one option, no_perf
    for used, name, *arguments in samplers if params.temperature else [(True, "greedy")]:
        if used:
            llama.llama_sampler_chain_add(chain, make(f"init_{name}", *arguments))

    def step(logits: Tensor) -> Tensor:
        tokens = torch.empty(len(logits), dtype=torch.int32)
        rows, out = Pointer(logits.data_ptr()), Pointer(tokens.data_ptr())
        loop.sample_rows(llama.llama_sampler_apply, chain, rows, *logits.shape, out)
        return tokens

    return step


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("library", nargs="?", default="libllama.so")
    parser.add_argument("--rounds", type=int, default=12)
    args = parser.parse_args()
    try:
        llama = ctypes.CDLL(args.library)
    except OSError as error:
        raise SystemExit(f"llama.cpp is missing: {error}") from None
    torch.set_num_threads(1)
    loop, logits = build_loop(), make_logits()
    greedy = llama_step(llama, loop, SamplingParams(temperature=0))(logits.float())
    if not torch.equal(greedy.long(), logits.argmax(-1)):
        raise SystemExit("this llama.cpp lays out its candidates in another way")

    wide, narrow = Rotation(logits.float(), ROWS), Rotation(logits, ROWS)
    rows: list[list[Cell]] = []
    for name in "greedy", "min-p", "chat", "plain", "nucleus", "flat":
        theirs = llama_step(llama, loop, WORKLOADS[name].params)
        ours = WORKLOADS[name].stepper(ROWS)
        rounds = [
            (micros(theirs, next(wide)), micros(ours, next(narrow)), micros(ours, next(wide)))
            for _ in range(args.rounds)
        ]
        peer, bf16, fp32 = (statistics.median(times) for times in zip(*rounds, strict=True))
        rows.append([name, peer / ROWS, peer / bf16, peer / fp32])
    columns = ["workload", "llama.cpp, µs a row", "speed-up from bf16", "speed-up from fp32"]
    print(
        Table(
            f"Against llama.cpp, which takes {VOCAB_SIZE:,} fp32 logits", columns, rows
        ).markdown()
    )


if __name__ == "__main__":
    main()
