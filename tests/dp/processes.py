"""Runs a function on real processes, joined by Gloo on loopback."""

import importlib.util
import multiprocessing
import os
import subprocess
import sys
import tempfile
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

KILLED = "killed"
_SECONDS = 600

# The server imports torch once, and each rank is a fork of it.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["pytest", "samedraw.dp.parity"])

# torchrun's store would listen on every interface. It reuses this one, which is on loopback.
_TORCHRUN = """
import socket, sys
from torch.distributed import TCPStore, run
listener = socket.create_server(("127.0.0.1", 0))
port = listener.getsockname()[1]
store = TCPStore("127.0.0.1", port, 1, True, multi_tenant=True, master_listen_fd=listener.detach())
run.main(["--nproc-per-node=2", f"--master-port={port}", "-m", "samedraw", "--", *sys.argv[1:]])
"""


def torchrun(*args):
    """Runs the samedraw command on two ranks."""
    command = [sys.executable, "-c", _TORCHRUN]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run(
        [*command, *args], capture_output=True, text=True, env=environment, timeout=600, check=False
    )


def join_group(store, rank, size, backend="gloo"):
    timeout = timedelta(seconds=_SECONDS / 2)
    dist.init_process_group(backend, Path(store).as_uri(), timeout, size, rank)


def on_ranks(size, function, *args, backend="gloo"):
    """Returns what a module's `function(rank, *args)` gives on each rank, or KILLED."""
    with tempfile.TemporaryDirectory() as folder:
        job = (function.__code__.co_filename, function.__name__, args)
        processes, pipes = [], []
        try:
            for rank in range(size):
                pipe, far_end = _context.Pipe(duplex=False)
                group = (f"{folder}/store", rank, size, backend)
                processes.append(_context.Process(target=_rank, args=(job, group, far_end)))
                processes[-1].start()
                far_end.close()
                pipes.append(pipe)
            outcomes = [_outcome(pipe) for pipe in pipes]
        finally:
            for process in processes:
                process.kill()
                process.join()
    failures = [f"rank {rank}: {value}" for rank, (ok, value) in enumerate(outcomes) if not ok]
    assert not failures, "\n".join(failures)
    return [value for _, value in outcomes]


def _outcome(pipe):
    assert pipe.poll(_SECONDS), "a rank hangs"
    try:
        return pipe.recv()
    except EOFError:
        return True, KILLED


def _rank(job, group, pipe):
    path, name, args = job
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    try:
        spec = importlib.util.spec_from_file_location("on_a_rank", path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        if "nccl" in group[3]:
            torch.cuda.set_device(group[1])
        join_group(*group)
        pipe.send((True, getattr(module, name)(group[1], *args)))
    except BaseException:
        pipe.send((False, traceback.format_exc()))
