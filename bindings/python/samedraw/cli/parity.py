"""`samedraw parity`: every layout and device against one CPU rank, alone or under torchrun."""

import argparse
import dataclasses
import importlib
import json
import os
import platform
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
from rich.console import Console
from rich.table import Table

from samedraw._extension import info
from samedraw.dp.launch import LocalRanks, Rank, process_group, under_torchrun
from samedraw.dp.parity import Result, check_all, num_gpus
from samedraw.dp.parity.script import LEAST_VOCAB_SIZE, Script, write_script


def run(args: argparse.Namespace) -> int:
    if args.vocab_size < LEAST_VOCAB_SIZE:
        raise ValueError(f"--vocab-size must be {LEAST_VOCAB_SIZE} or more, got {args.vocab_size}")
    if args.junit:
        importlib.import_module("samedraw.cli.junit")  # A missing extra shows before the work.
    is_first = not under_torchrun() or os.environ["RANK"] == "0"
    script = write_script(args.vocab_size, args.steps, args.seed) if is_first else None
    results = (_on_torchruns_ranks if under_torchrun() else _on_local_ranks)(args, script)
    if script is not None:
        _report(args, results, script.digest())
    return 1 if any(result.difference for result in results) else 0


def _on_torchruns_ranks(args: argparse.Namespace, script: Script | None) -> list[Result]:
    if args.ranks not in (None, size := int(os.environ["WORLD_SIZE"])):
        raise ValueError(f"--ranks {args.ranks} differs from torchrun's {size} ranks")
    timeout = timedelta(seconds=args.timeout)
    with process_group("gloo", timeout=timeout):
        return check_all(script, args.device or (), args.layout or (), timeout)


def _on_local_ranks(args: argparse.Namespace, script: Script | None) -> list[Result]:
    if "cuda" in (args.device or ()) and not num_gpus():
        cause = "torch finds no GPU" if info()["cuda_archs"] else "samedraw was built without CUDA"
        raise ValueError(f"--device cuda cannot be used: {cause}")
    with LocalRanks(args.ranks or num_gpus() or 2, preload=[__name__]) as ranks:
        ranks.call(_local_rank, args, script)
        results: list[Result] = ranks.results()[0]
    return results


def _local_rank(rank: Rank, args: argparse.Namespace, script: Script) -> list[Result]:
    os.environ["LOCAL_RANK"] = str(rank.index)
    torch.set_num_threads(max(torch.get_num_threads() // rank.size, 1))
    timeout = timedelta(seconds=args.timeout)
    rank.join_group("gloo", timeout=timeout)
    own_script = script if rank.index == 0 else None
    return check_all(own_script, args.device or (), args.layout or (), timeout)


def _report(args: argparse.Namespace, results: list[Result], digest: str) -> None:
    if args.junit:
        _write_junit(args.junit, results, digest)
    if args.json:
        report = {
            "digest": digest,
            "versions": {**info(), "numpy": np.__version__, "python": platform.python_version()},
            "settings": {name: getattr(args, name) for name in ("seed", "steps", "vocab_size")},
            "results": [dataclasses.asdict(result) for result in results],
        }
        print(json.dumps(report))
        return
    table = Table("layout", "device", "transport", "ranks", "steps", "tokens", "result", box=None)
    for result in results:
        cells = map(str, dataclasses.astuple(result)[:-1])
        table.add_row(*cells, "[red]DIFFERS" if result.difference else "[green]same")
    Console().print(table)
    if first := next((result for result in results if result.difference), None):
        print(f"First difference, in {first.layout} on {first.device}: {first.difference}")
    else:
        print(f"Every result equals that of one rank on the CPU, whose digest is {digest}")


def _write_junit(path: Path, results: list[Result], digest: str) -> None:
    from samedraw.cli.junit import Case, write

    cases = [
        Case(
            f"{result.layout} on {result.device}",
            "failed" if result.difference else "passed",
            result.difference or f"digest {digest}",
        )
        for result in results
    ]
    write(path, {f"parity on {results[0].ranks} ranks": cases})
