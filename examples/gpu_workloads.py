"""Generate under the settings that servers use, by the kernels, on whole rows and from shards.

This is the second half of gpu_demo.py.
"""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from samedraw import Lists, Runner, dp
from samedraw.bench.workloads import WORKLOADS
from samedraw.cli.model import CachedSequence, Model
from samedraw.dp.launch import LocalRanks, Rank

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import emulation

NAMES = ["wide", "replay", "presence", "repetition"]
PROMPT = "The keeper lit the lamp. The keeper watched the sea. The keeper saw a"
NUM_TOKENS = 12
NUM_RANKS = 2


def kernels_on(device: str) -> contextlib.AbstractContextManager[None]:
    """The context in which runners on `device` run the CUDA kernels."""
    if device == "cuda":
        return contextlib.nullcontext()
    return emulation.emulated_gpu(emulation.load("sass"))


def add_requests(runner: Runner | dp.ShardedRunner, prompt: list[int]) -> None:
    """The sampler also gets each workload's long history of random tokens. The model does not."""
    for seed, name in enumerate(NAMES):
        workload = WORKLOADS[name]
        ((filler, output),) = workload.histories(1, runner.vocab_size)
        params = workload.params.replace(seed=seed, logprobs=1)
        runner.add_request(name, filler + prompt, params, output)


def generate(model: Model, prompt: list[int], device: str) -> Iterator[tuple[Tensor, Lists]]:
    """Yield each step's logits and results. The model is fed the tokens that the kernels drew."""
    sequences = [CachedSequence(model) for _ in NAMES]
    unseen = [prompt] * len(NAMES)
    with kernels_on(device):
        runner = Runner(model.vocab_size, len(NAMES), device)
        add_requests(runner, prompt)
        for _ in range(NUM_TOKENS):
            rows = [one.next_logits(ids) for one, ids in zip(sequences, unseen, strict=True)]
            logits = torch.cat(rows).cpu()
            lists = runner.step(NAMES, logits.to(device)).tolists()
            unseen = lists.sampled_token_ids
            yield logits, lists


def on_the_cpu(prompt: list[int], steps: list[Tensor]) -> list[Lists]:
    runner = Runner(steps[0].shape[1], len(NAMES))
    add_requests(runner, prompt)
    return [runner.step(NAMES, logits).tolists() for logits in steps]


def from_shards(prompt: list[int], steps: list[Tensor], device: str) -> list[list[Lists]]:
    """Return each rank's results, when it has only its own columns of the same logits."""
    with LocalRanks(NUM_RANKS) as ranks:
        ranks.call(sample_shard, prompt, steps, device)
        return ranks.results()


def sample_shard(rank: Rank, prompt: list[int], steps: list[Tensor], device: str) -> list[Lists]:
    rank.join_group("gloo")
    vocab_size = steps[0].shape[1]
    padding = (0, -vocab_size % rank.size)
    with kernels_on(device):
        runner = dp.ShardedRunner(vocab_size, len(NAMES), device, layout="vocab")
        add_requests(runner, prompt)
        shards = (
            torch.nn.functional.pad(x, padding).chunk(rank.size, 1)[rank.index] for x in steps
        )
        return [runner.step(NAMES, shard.to(device)).tolists() for shard in shards]
