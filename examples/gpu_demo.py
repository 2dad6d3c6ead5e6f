"""Generate with a real model, sampled by the CUDA kernels, and check the CPU gives the same bits.

Where there is no GPU, the kernels' sm_90 machine code runs in the tests' emulator.
"""

import argparse
import copy
import itertools
import json
import sys
from pathlib import Path

import demo
import gpu_workloads
import torch

import samedraw
from samedraw.cli import report, report_errors, terminal
from samedraw.cli.engine import Engine
from samedraw.cli.job import Job, make_requests
from samedraw.cli.model import Model, ModelSpec, Vocabulary
from samedraw.text import Detokenizer

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import emulation

REQUESTS = [
    *demo.REQUESTS,
    ("The moon has no air, so", {"logprobs": 0, "max_tokens": 16}),
    (
        "Tick, tock. Tick, tock. Tick, tock. Tick,",
        {"temperature": 0.6, "top_p": 0.95, "prompt_logprobs": 1, "max_tokens": 12},
    ),
]


def choose_sampler(emulate: bool) -> tuple[str, str]:
    """Its description, and its device."""
    if not emulate and torch.cuda.is_available():
        return torch.cuda.get_device_name(), "cuda"
    emulation.build("sass")
    return "the sm_90 machine code, emulated", "cpu"


def generate(engine: Engine, title: str) -> list[samedraw.Lists]:
    with terminal.progress_bar() as progress:
        most_steps = max(fields["max_tokens"] for _, fields in REQUESTS)
        return list(progress.track(engine.steps(), most_steps, description=title))


def check_equal(on_cpu: list[samedraw.Lists], by_kernels: list[samedraw.Lists]) -> None:
    """By repr, which tells 0.0 from -0.0."""
    for step, (expected, got) in enumerate(itertools.zip_longest(on_cpu, by_kernels)):
        if repr(expected) != repr(got):
            raise RuntimeError(f"step {step} differs: the CPU gave {expected}; the kernels, {got}")
        if expected.errors:
            raise RuntimeError(f"requests failed at step {step}: {expected.errors}")


def check_workloads(model: Model, vocabulary: Vocabulary, device: str) -> None:
    console = terminal.console()
    terminal.heading(console, "the settings that servers use")
    prompt = vocabulary.encode_prompt(gpu_workloads.PROMPT)
    logits, whole = map(list, zip(*gpu_workloads.generate(model, prompt, device), strict=True))
    texts = []
    for row, name in enumerate(gpu_workloads.NAMES):
        tokens = [token for lists in whole for token in lists.sampled_token_ids[row]]
        texts.append((name, json.dumps(Detokenizer(vocabulary, prompt).read(tokens))))
    sets = [entry.kept_token_ids for lists in whole for (entry,) in lists.logprobs]
    texts.append(("longest kept set", f"{max(len(ids or ()) for ids in sets):,} tokens"))
    console.print(terminal.labelled([("prompt", json.dumps(gpu_workloads.PROMPT)), *texts]))
    on_cpu = gpu_workloads.on_the_cpu(prompt, logits)
    for by_kernels in whole, *gpu_workloads.from_shards(prompt, logits, device):
        check_equal(on_cpu, by_kernels)
    console.print(
        "\nTokens, logprobs and kept sets equal the CPU's, on whole rows and from "
        f"{gpu_workloads.NUM_RANKS} shards.",
        style="bold green",
    )


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", nargs="?", help=f"a name or folder; default: {', else '.join(demo.MODELS)}")
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="default: float32")
    add("--emulate", action="store_true", help="use the emulator even if there is a GPU")
    args = parser.parse_args(argv)

    sampler, device = choose_sampler(args.emulate)
    vocabulary = demo.first_that_loads([args.model] if args.model else demo.MODELS)
    options = {"eos_token_ids": vocabulary.eos_token_ids}
    prompts = demo.seeded_prompts(REQUESTS)
    # The model runs on one thread of the CPU both times, so both samplers see the same logits.
    spec = ModelSpec(vocabulary.name, dtype=args.dtype, threads=1)
    job = Job(spec, make_requests(prompts, {}, vocabulary, options), options, num_drafts=2)
    model = Model(spec, vocabulary.size)
    sending_to_device = copy.copy(model)
    sending_to_device.device = torch.device(device)

    with gpu_workloads.kernels_on(device):
        engine = Engine(job, vocabulary, sending_to_device)
        by_kernels = generate(engine, "steps by the kernels")
    console = terminal.console()
    for completion in engine.completions:
        report.print_completion(console, completion, vocabulary)
    on_cpu = generate(Engine(job, vocabulary, model), "steps on the CPU")

    terminal.heading(console, "the kernels against the CPU")
    drafts = sum(completion.accepted_drafts for completion in engine.completions)
    summary = [("model", spec.name), ("sampled by", sampler), ("accepted drafts", str(drafts))]
    console.print(terminal.labelled(summary))
    check_equal(on_cpu, by_kernels)
    tokens = sum(len(completion.token_ids) for completion in engine.completions)
    console.print(
        f"\nTokens and logprobs equal the CPU's: {len(on_cpu)} steps, {tokens} tokens.",
        style="bold green",
    )
    check_workloads(model, vocabulary, device)
    return 0


if __name__ == "__main__":
    sys.exit(report_errors(main))
