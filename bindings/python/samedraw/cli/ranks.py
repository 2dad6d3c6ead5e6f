"""Run a job on one rank, on several local processes, or on the ranks that torchrun started."""

from __future__ import annotations

import contextlib
import dataclasses
import multiprocessing
import os
import signal
import tempfile
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist

from samedraw.cli.engine import Engine
from samedraw.cli.job import Job
from samedraw.cli.model import Model, Vocabulary

_EXIT_SECONDS = 30


def under_torchrun() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))


@contextlib.contextmanager
def local_ranks(job: Job, vocabulary: Vocabulary, num_ranks: int) -> Iterator[Engine]:
    """This process's engine, as rank 0. The other ranks are child processes on loopback."""
    if num_ranks == 1:
        yield Engine(job, vocabulary, _load(job, 0))
        return
    if job.model.device.startswith("cuda") and (
        job.model.device != "cuda" or torch.cuda.device_count() < num_ranks
    ):
        raise ValueError(f"--dp {num_ranks} needs --device cuda and a GPU for each rank")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as cleanup:
        group = {"init_method": f"file://{folder}/store", "world_size": num_ranks}
        children, pipes = [], []
        for rank in range(1, num_ranks):
            pipe, child_end = context.Pipe()
            child = context.Process(target=_child, args=(rank, group, child_end), daemon=True)
            child.start()
            child_end.close()
            cleanup.callback(child.join)
            cleanup.callback(child.kill)
            children.append(child)
            pipes.append(pipe)
        model = _load(job, 0)
        _start_children(pipes, job)
        with process_group(job.model.device, rank=0, **group):
            try:
                yield Engine(job, vocabulary, model)
            except RuntimeError as error:  # A collective only knows that a peer has gone.
                raise RuntimeError(_first_failure(pipes) or str(error)) from error
        for child in children:
            child.join(_EXIT_SECONDS)


@contextlib.contextmanager
def torchrun_rank(make_job: Callable[[], Job], device: str) -> Iterator[Engine | None]:
    """This rank's engine, or None if rank 0 could not make the job.

    Only rank 0 reads the input and chooses seeds, so the other hosts need no copy of the files.
    """
    with process_group(device):
        shared: list[Job | None] = [None]
        try:
            if dist.get_rank() == 0:
                shared[0] = make_job()
        finally:
            dist.broadcast_object_list(shared, device=torch.device("cpu"))
        job, local_rank = shared[0], int(os.environ.get("LOCAL_RANK", "0"))
        yield Engine(job, Vocabulary(job.model.name), _load(job, local_rank)) if job else None


@contextlib.contextmanager
def process_group(device: str, **options: Any) -> Iterator[None]:
    """Join the default process group, with a backend for `device` and one for the CPU."""
    backend = "cpu:gloo,cuda:nccl" if device.startswith("cuda") else "gloo"
    with _muted_stdout():  # torch 2.10's Gloo reports its connections there, ahead of any JSON.
        dist.init_process_group(backend, **options)
    try:
        yield
    finally:
        dist.destroy_process_group()


@contextlib.contextmanager
def _muted_stdout() -> Iterator[None]:
    saved = os.dup(1)
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
    try:
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def _load(job: Job, local_rank: int) -> Model:
    spec = job.model
    if spec.device == "cuda":
        torch.cuda.set_device(local_rank)
        spec = dataclasses.replace(spec, device=f"cuda:{local_rank}")
    return Model(spec)


def _start_children(pipes: list[Connection], job: Job) -> None:
    """Hand out the job, and wait until every child has its model, so that joining cannot hang."""
    for pipe in pipes:
        with contextlib.suppress(OSError):  # A child that has ended is reported below.
            pipe.send(job)
    for rank, pipe in enumerate(pipes, start=1):
        if failure := _read_status(rank, pipe):
            raise RuntimeError(failure)


def _first_failure(pipes: list[Connection]) -> str | None:
    failures = (_read_status(rank, pipe) for rank, pipe in enumerate(pipes, 1) if pipe.poll())
    return next(filter(None, failures), None)


def _read_status(rank: int, pipe: Connection) -> str | None:
    try:
        failure = pipe.recv()
    except (EOFError, OSError):
        failure = "its process ended"
    return failure and f"rank {rank} failed: {failure}"


def _child(rank: int, group: dict[str, Any], pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Rank 0 ends its children.
    with contextlib.ExitStack() as cleanup, contextlib.suppress(BrokenPipeError):
        try:
            job = pipe.recv()
            vocabulary, model = Vocabulary(job.model.name), _load(job, rank)
            pipe.send(None)
            cleanup.enter_context(process_group(job.model.device, rank=rank, **group))
            for _ in Engine(job, vocabulary, model).steps():
                pass
        except Exception as error:  # Sent before the group closes, so rank 0 finds the cause.
            pipe.send(str(error) or type(error).__name__)
