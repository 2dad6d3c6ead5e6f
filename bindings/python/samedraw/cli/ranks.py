"""Run a job on one rank, on several local processes, or on the ranks that torchrun started."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist

from samedraw.cli.engine import Engine
from samedraw.cli.job import Job
from samedraw.cli.model import Model, Vocabulary
from samedraw.dp.launch import LocalRanks, Rank, process_group


@contextlib.contextmanager
def local_ranks(job: Job, vocabulary: Vocabulary, num_ranks: int) -> Iterator[Engine]:
    """This process's engine, as rank 0. The other ranks are child processes on loopback."""
    if num_ranks == 1:
        yield Engine(job, vocabulary, _load(job, vocabulary, 0))
        return
    if job.model.device.startswith("cuda") and (
        job.model.device != "cuda" or torch.cuda.device_count() < num_ranks
    ):
        raise ValueError(f"--dp {num_ranks} needs --device cuda and a GPU for each rank")
    with LocalRanks(num_ranks, here_is_rank_0=True) as ranks:
        # Loaded before the children load it, so that only one process downloads it.
        model = _load(job, vocabulary, 0)
        ranks.call(_child, job)
        with ranks.joined(_backend(job.model.device)):
            yield Engine(job, vocabulary, model)


@contextlib.contextmanager
def torchrun_rank(make_job: Callable[[], Job], device: str) -> Iterator[Engine | None]:
    """This rank's engine, or None if rank 0 could not make the job.

    Only rank 0 reads the input and chooses seeds, so the other hosts need no copy of the files.
    """
    with process_group(_backend(device)):
        shared: list[Job | None] = [None]
        try:
            if dist.get_rank() == 0:
                shared[0] = make_job()
        finally:
            dist.broadcast_object_list(shared, device=torch.device("cpu"))
        if (job := shared[0]) is None:
            yield None
            return
        vocabulary, local_rank = Vocabulary(job.model.name), int(os.environ.get("LOCAL_RANK", "0"))
        yield Engine(job, vocabulary, _load(job, vocabulary, local_rank))


def _backend(device: str) -> str:
    return "cpu:gloo,cuda:nccl" if device.startswith("cuda") else "gloo"


def _load(job: Job, vocabulary: Vocabulary, local_rank: int) -> Model:
    spec = job.model
    if spec.device == "cuda":
        torch.cuda.set_device(local_rank)
        spec = dataclasses.replace(spec, device=f"cuda:{local_rank}")
    return Model(spec, vocabulary.size)


def _child(rank: Rank, job: Job) -> None:
    vocabulary = Vocabulary(job.model.name)
    model = _load(job, vocabulary, rank.index)
    rank.join_group(_backend(job.model.device))
    for _ in Engine(job, vocabulary, model).steps():
        pass
