"""Counts the instructions that the sm_90 machine code runs, and models its cycles, without a GPU.

Each workload runs on rows of several slopes, and must give the CPU's results. Instructions are
warp instructions times 32, over tokens, in all launches. Cycles are the sum, over a step's
launches, of the busiest multiprocessor's. Both are means over the steps. Cycles are modelled: they
compare versions of the kernels, and are no timing. The estimate in microseconds adds DRAM and a
cost for each launch: see gpu_estimate.py.
"""

import argparse
import ctypes
import json
import math
import os
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import torch
import torch.distributed as dist
from gpu_estimate import estimate_micros
from torch import Tensor

from samedraw import Runner, SamplingParams, dp, score
from samedraw.bench.workloads import SLOPES, WORKLOADS, Workload, make_logits
from samedraw.cli import report_errors

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import emulation

MULTIPROCESSORS = 132  # an H100 SXM
THREADS_PER_MULTIPROCESSOR = 2048
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
PLACES = ("function", "line", "opcode")
BIASED_TOKENS = 100

Launch = dict[str, Any]
# Makes ready for a step on some logits, and returns a function that takes it.
Prepare = Callable[[Tensor, int], Callable[[], object]]


def with_edits(workload: Workload, edits: list[str], vocab_size: int) -> Workload:
    if "penalties" in edits:
        full = WORKLOADS["full"]
        names = "repetition_penalty", "frequency_penalty", "presence_penalty"
        params = workload.params.replace(**{name: getattr(full.params, name) for name in names})
        workload = Workload(params, full.prompt_length, full.output_length)
    if "bias" in edits:
        ids = range(0, vocab_size, math.ceil(vocab_size / BIASED_TOKENS))
        workload = workload.plus(logit_bias={token: (-1.0) ** i for i, token in enumerate(ids)})
    return workload


def grammar_bitmask(rows: int, vocab_size: int) -> Tensor:
    """Allows a random half of the tokens, so that no tile is wholly in or out."""
    generator = torch.Generator().manual_seed(0)
    shape = (rows, math.ceil(vocab_size / 32))
    return torch.randint(-(2**31), 2**31, shape, generator=generator).to(torch.int32)


def as_asked(workload: Workload, args: argparse.Namespace) -> Workload:
    """A workload with what the flags add to it."""
    workload = with_edits(workload, args.edits, args.vocab_size)
    lengths = {"prompt_length": args.prompt_tokens, "output_length": args.output_tokens}
    workload = replace(workload, **{name: n for name, n in lengths.items() if n is not None})
    return workload.marked(args.watermark) if args.watermark else workload


def sampling(
    workload: Workload,
    requests: int,
    vocab_size: int,
    num_drafts: int = 0,
    mask: Tensor | None = None,
    shard: bool = False,
) -> Prepare:
    positions = num_drafts + 1
    drafts: dict[int, dict[str, list[int]]] = {}
    make_runner = partial(dp.ShardedRunner, layout="vocab", lockstep=True) if shard else Runner

    def start(seed: int) -> tuple[Runner, list[str]]:
        runner = make_runner(vocab_size, requests, seed=seed, watermark=workload.watermark)
        return runner, workload.add_to(runner, requests)

    def prepare(logits: Tensor, seed: int) -> Callable[[], object]:
        if num_drafts and seed not in drafts:
            # A request accepts the drafts that it would have drawn itself. The CPU comes first.
            runner, ids = start(seed)
            steps = [runner.step(ids, logits, mask).tolists() for _ in range(num_drafts)]
            drafts[seed] = {
                req_id: [step.sampled_token_ids[i][0] for step in steps]
                for i, req_id in enumerate(ids)
            }
        runner, ids = start(seed)
        rows = logits.repeat_interleave(positions, 0)
        masks = None if mask is None else mask.repeat_interleave(positions, 0)
        batch = runner.prepare(ids, draft_token_ids=drafts.get(seed))
        if masks is not None:
            runner.run(batch, rows, masks, commit=False)  # takes the scratch memory for masks

        def step() -> object:
            lists = runner.run(batch, rows, masks).tolists()
            if any(len(tokens) != positions for tokens in lists.sampled_token_ids):
                raise RuntimeError(f"a request did not give {positions} tokens: {lists}")
            return lists

        return step

    return prepare


def scoring(logits: Tensor, _seed: int) -> Callable[[], object]:
    tokens = logits.topk(3).indices[:, -1]
    return lambda: [
        part.tolist() for part in score(logits, tokens, differentiable=True) if part is not None
    ]


def backward(logits: Tensor, _seed: int) -> Callable[[], object]:
    logits = logits.detach().requires_grad_()
    scores = score(logits, logits.topk(3).indices[:, -1], differentiable=True)
    loss = (scores.logprobs + scores.entropy).sum()
    return lambda: hash(torch.autograd.grad(loss, logits)[0].float().numpy().tobytes())


PASSES = {"score": scoring, "score-backward": backward}


def load_interpreter() -> ctypes.CDLL:
    emulation.build("sass")
    return emulation.load("sass")


def make_batches(rows: int, steps: int | None, vocab_size: int, dtype: torch.dtype) -> list[Tensor]:
    """The logits of each step, whose rows' slopes are evenly spread. By default, 8 rows or more."""
    steps = steps or math.ceil(8 / rows)
    count = rows * steps
    slopes = [SLOPES[0] + (SLOPES[1] - SLOPES[0]) * (row + 0.5) / count for row in range(count)]
    logits = make_logits(count, vocab_size, dtype, slopes=slopes)
    return [logits[step::steps].clone() for step in range(steps)]


def read_batches(path: Path, rows: int, dtype: torch.dtype) -> list[Tensor]:
    logits = torch.load(path, map_location="cpu")
    if not isinstance(logits, Tensor) or logits.ndim != 2 or len(logits) < rows:
        raise ValueError(f"{path} must hold a tensor of logits with at least {rows} rows")
    return [batch.to(dtype).clone() for batch in logits.split(rows) if len(batch) == rows]


def run_step(library: ctypes.CDLL, prepare: Prepare, logits: Tensor, seed: int) -> list[Launch]:
    library.sass_stop_timing.restype = ctypes.c_char_p
    expected = prepare(logits, seed)()
    with emulation.emulated_gpu(library):
        library.sass_set_multiprocessors(MULTIPROCESSORS)
        Runner(8)  # the first runner checks the GPU, with launches that are not to be counted
        step = prepare(logits, seed)
        library.sass_start_timing()
        try:
            got = step()
        finally:
            launches: list[Launch] = json.loads(library.sass_stop_timing())
    if repr(got) != repr(expected):
        raise RuntimeError(f"the machine code gave {got}, and the CPU gave {expected}")
    return launches


def summarize_launch(runs: list[Launch], tokens: int, by: list[str]) -> Launch:
    """The means for one launch of a step, from its run in each step."""
    first = runs[0]
    if "line" in by and not any(line for _, line, *_ in first["places"]):
        raise ValueError(
            "the kernels have no line numbers: delete cuda_*.o from the build folder, and "
            "run this again with NVCC_APPEND_FLAGS=-lineinfo CCACHE_DISABLE=1"
        )
    instructions: Counter[str] = Counter()
    waits: Counter[str] = Counter()
    for run in runs:
        for *place, count, cycles in run["places"]:
            name = " ".join(place[PLACES.index(part)] or "?" for part in by)
            instructions[name] += 32 * count / tokens / len(runs)
            waits[name] += cycles / len(runs)
    summary = {name: value for name, value in first.items() if name != "places"} | {
        "instructions_per_token": instructions.total(),
        "cycles": mean(run["cycles"] for run in runs),
        "code_bytes_touched": mean(run["code_bytes_touched"] for run in runs),
        "occupancy": first["resident_blocks"] * first["threads"] / THREADS_PER_MULTIPROCESSOR,
        "waves": math.ceil(first["blocks"] / (first["resident_blocks"] * MULTIPROCESSORS)),
    }
    if by:
        summary["profile"] = {
            name: {"instructions_per_token": count, "cycles": waits[name]}
            for name, count in instructions.most_common()
        }
    return summary


def summarize(steps: list[list[Launch]], tokens: int, by: list[str]) -> dict[str, Any]:
    launches = [summarize_launch(list(runs), tokens, by) for runs in zip(*steps, strict=True)]
    totals = ("instructions_per_token", "cycles", "code_bytes_touched")
    return {name: sum(launch[name] for launch in launches) for name in totals} | {
        "micros": mean(map(estimate_micros, steps)),
        "most_cycles": max(sum(launch["cycles"] for launch in step) for step in steps),
        "registers": max(launch["registers"] for launch in launches),
        "occupancy": min(launch["occupancy"] for launch in launches),
        "waves": launches[-1]["waves"],
        "launches": launches,
    }


def print_table(results: dict[str, Any], with_launches: bool, most_places: int) -> None:
    def print_row(name: str, counts: dict[str, Any]) -> None:
        cells = [name, f"{counts['instructions_per_token']:.2f}", f"{counts['cycles']:,.0f}"]
        cells += ["", "", "", "", f"{counts['micros']:.1f}" if "micros" in counts else ""]
        if "registers" in counts:
            cells[3:6] = (
                str(counts["registers"]),
                f"{counts['occupancy']:.1%}",
                str(counts["waves"]),
            )
            cells[6] = f"{counts['code_bytes_touched'] / 1024:.0f}"
        print("| " + " | ".join(cells) + " |")

    print(
        "| Workload | Instructions a token | Modelled cycles | Registers | Occupancy | Waves "
        "| KiB of code touched | Estimated µs |\n|---|" + "--:|" * 7
    )
    for name, counts in results.items():
        print_row(name, counts)
        for launch in counts["launches"] if with_launches else []:
            print_row(f"- {launch['kernel']}, {launch['blocks']} blocks", launch)
            places = launch.get("profile", {})
            share = {
                place: max(part[key] / launch[key] for key in part)
                for place, part in places.items()
            }
            for place in sorted(places, key=share.__getitem__, reverse=True)[:most_places]:
                print_row(f"- - {place}", places[place])


def parse_arguments() -> argparse.Namespace:
    names = [*WORKLOADS, *PASSES]
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", metavar="WORKLOAD", help=f"default: all of {', '.join(names)}")
    add(
        "--params",
        action="append",
        default=[],
        metavar="JSON",
        help="a request of your own, as an object of SamplingParams' fields; may be repeated",
    )
    add("--prompt-tokens", type=int, help="random tokens in each prompt; default: the workload's")
    add("--output-tokens", type=int, help="the same for the output so far")
    add("--json", action="store_true", help="print JSON in place of a table")
    add("--dtype", choices=DTYPES, default="bf16")
    add("--vocab-size", type=int, default=151_936)
    add(
        "--logits",
        type=Path,
        metavar="FILE",
        help="a [rows, vocabulary] tensor from torch.save, such as a model's. Steps take its rows "
        "in turn, and it sets --vocab-size",
    )
    add("--rows", type=int, default=1, help="requests in a step")
    add("--steps", type=int, help="steps to take the mean of; default: enough for 8 rows")
    add("--drafts", type=int, default=0, help="drafts for each request, all of which it accepts")
    add(
        "--edits",
        nargs="+",
        default=[],
        choices=["penalties", "bias", "grammar"],
        help=f"add the penalties and history of `full`, a bias on {BIASED_TOKENS} tokens, or a "
        "mask that allows half the tokens",
    )
    add("--watermark", choices=["vllm", "sglang"], help="mark the requests, after 512 tokens")
    add(
        "--shard",
        action="store_true",
        help='step in layout "vocab", on a group of one whose shard has --vocab-size tokens',
    )
    add("--launches", action="store_true", help="add a row for each launch to the table")
    add(
        "--profile",
        nargs="+",
        default=[],
        choices=PLACES,
        help="split each launch by these. Its cycles are those of the first warp of the block "
        "that ends last. Lines need kernels built with NVCC_APPEND_FLAGS=-lineinfo",
    )
    add("--top", type=int, default=20, help="how many rows of each profile the table shows")
    args = parser.parse_args()
    for name in set(args.workloads) - set(names):
        parser.error(f"unknown workload {name!r}; choose from {', '.join(names)}")
    if (
        args.rows < 1
        or (args.steps is not None and args.steps < 1)
        or args.drafts < 0
        or args.vocab_size < 8
    ):
        parser.error("--rows and --steps must be 1 or more, --drafts 0, and --vocab-size 8")
    lengths = [n for n in (args.prompt_tokens, args.output_tokens) if n is not None]
    if min(lengths, default=0) < 0:
        parser.error("--prompt-tokens and --output-tokens must be 0 or more")
    if args.drafts or args.edits or args.watermark or args.shard or lengths:
        if PASSES.keys() & args.workloads:
            parser.error("score takes no drafts, edits, history, watermark or shard")
        names = list(WORKLOADS)
    chosen = args.workloads or ([] if args.params else names)
    args.workloads = {name: WORKLOADS.get(name) for name in chosen}
    for text in args.params:
        try:
            args.workloads[text] = Workload(SamplingParams(**json.loads(text)))
        except (ValueError, TypeError) as error:
            parser.error(f"--params must be a JSON object of parameters, got {text!r}: {error}")
    return args


def main() -> int:
    args = parse_arguments()
    library = load_interpreter()
    if args.shard:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

    if args.logits:
        batches = read_batches(args.logits, args.rows, DTYPES[args.dtype])[: args.steps]
        args.vocab_size = batches[0].shape[1]
    else:
        batches = make_batches(args.rows, args.steps, args.vocab_size, DTYPES[args.dtype])
    tokens = args.rows * (args.drafts + 1) * args.vocab_size
    mask = grammar_bitmask(args.rows, args.vocab_size) if "grammar" in args.edits else None
    step = args.rows, args.vocab_size, args.drafts, mask, args.shard
    results = {}
    for name, workload in args.workloads.items():
        prepare = sampling(as_asked(workload, args), *step) if workload else PASSES[name]
        steps = [run_step(library, prepare, batch, seed) for seed, batch in enumerate(batches)]
        results[name] = summarize(steps, tokens, args.profile)
    if args.json:
        print(json.dumps(results, indent=2))
    else:
        print_table(results, args.launches or bool(args.profile), args.top)
    return 0


if __name__ == "__main__":
    sys.exit(report_errors(main))
