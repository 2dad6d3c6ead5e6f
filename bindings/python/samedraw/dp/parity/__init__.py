"""`samedraw parity`: every layout and device against one CPU rank, alone or under torchrun."""

import argparse
import dataclasses
import json
import multiprocessing
import os
import tempfile
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from rich.console import Console
from rich.table import Table

import samedraw
from samedraw.cli.flags import positive_int
from samedraw.cli.ranks import process_group, under_torchrun
from samedraw.dp.group import Group
from samedraw.dp.parity.drivers import DRIVERS
from samedraw.dp.parity.script import LEAST_VOCAB_SIZE, Script, write_script


@dataclass
class Result:
    """One layout on one device. `difference` is the first on the lowest rank that saw any."""

    layout: str
    device: str
    transport: str
    ranks: int
    steps: int
    tokens: int
    difference: str | None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--ranks",
        "--dp",
        type=positive_int,
        metavar="N",
        help="processes to start (default: one for each GPU, or 2; torchrun starts its own)",
    )
    add(
        "--device",
        action="append",
        choices=("cpu", "cuda"),
        help="may be repeated (default: all that every rank has)",
    )
    add("--layout", action="append", choices=DRIVERS, help="may be repeated (default: all)")
    add("--steps", type=positive_int, default=100, help="default: %(default)s")
    add("--vocab-size", type=positive_int, default=32003, help="default: %(default)s")
    add("--seed", type=int, default=0, help="default: %(default)s")
    add(
        "--timeout",
        type=positive_int,
        default=300,
        help="seconds to wait for a rank (default: %(default)s)",
    )
    add("--json", action="store_true", help="print the results as JSON")


def run(args: argparse.Namespace) -> int:
    if args.vocab_size < LEAST_VOCAB_SIZE:
        raise ValueError(f"--vocab-size must be {LEAST_VOCAB_SIZE} or more, got {args.vocab_size}")
    if under_torchrun():
        if args.ranks not in (None, int(os.environ["WORLD_SIZE"])):
            raise ValueError(
                f"--ranks {args.ranks} differs from torchrun's {os.environ['WORLD_SIZE']} ranks"
            )
        results = _check_all(args, _script(args) if os.environ["RANK"] == "0" else None)
    else:
        results = _check_on_local_ranks(args)
    if not under_torchrun() or os.environ["RANK"] == "0":
        _report(results, args.json)
    return 1 if any(result.difference for result in results) else 0


def check(script: Script, layout: str, group: Group, device: str) -> str | None:
    """Return the first difference that this rank sees. Every rank plays the script to its end."""
    try:
        sampler = DRIVERS[layout](group, device=device, **script.options())
        differences = list(script.differences(sampler))
    except (ValueError, TypeError) as error:
        return f"a call was refused: {error}"
    return differences[0] if differences else None


def _script(args: argparse.Namespace) -> Script:
    return write_script(args.vocab_size, args.steps, args.seed)


def _gpus() -> int:
    return torch.cuda.device_count() if samedraw.info()["cuda_archs"] else 0


def _from_all(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _check_all(args: argparse.Namespace, own_script: Script | None, **group: Any) -> list[Result]:
    """Run on every rank, of which the first brings the script."""
    timeout = timedelta(seconds=args.timeout)
    with process_group("cpu", timeout=timeout, **group):
        script = _from_all(own_script)[0]
        have_gpus = all(_from_all(_gpus() > 0))
        tokens = sum(len(ids) for lists in script.expected for ids in lists.sampled_token_ids)
        results = []
        for device in dict.fromkeys(args.device or (["cpu", "cuda"] if have_gpus else ["cpu"])):
            transport, ranks = (
                ("gloo", Group()) if device == "cpu" else _on_gpus(have_gpus, timeout)
            )
            for layout in dict.fromkeys(args.layout or DRIVERS):
                seen = _from_all(check(script, layout, ranks, device))
                first = next(
                    (f"rank {rank}, {text}" for rank, text in enumerate(seen) if text), None
                )
                results.append(
                    Result(layout, device, transport, ranks.size, len(script.steps), tokens, first)
                )
        return results


def _on_gpus(have_gpus: bool, timeout: timedelta) -> tuple[str, Group]:
    """NCCL needs a GPU for each rank. Ranks that share one use Gloo."""
    if not have_gpus:
        raise ValueError("--device cuda needs a GPU on every host, and samedraw built with CUDA")
    local_rank = int(os.environ.get("LOCAL_RANK", dist.get_rank()))
    torch.cuda.set_device(local_rank % _gpus())
    if not all(_from_all(local_rank < _gpus() and samedraw.info()["nccl"])):
        return "gloo", Group()
    return "nccl", Group(dist.new_group(backend="nccl", timeout=timeout), dist.group.WORLD)


def _check_on_local_ranks(args: argparse.Namespace) -> list[Result]:
    if "cuda" in (args.device or ()) and not _gpus():
        raise ValueError("--device cuda needs a GPU, and samedraw built with CUDA")
    size, script = args.ranks or _gpus() or 2, _script(args)
    multiprocessing.set_forkserver_preload([__name__])  # torch is imported once for all ranks
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(  # type: ignore[attr-defined, no-untyped-call]
            _local_rank, (size, Path(folder), args, script), size, start_method="forkserver"
        )
        return [Result(**row) for row in json.loads(Path(folder, "results").read_text())]


def _local_rank(
    rank: int, size: int, folder: Path, args: argparse.Namespace, script: Script
) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    os.environ["LOCAL_RANK"] = str(rank)
    torch.set_num_threads(max(torch.get_num_threads() // size, 1))
    group = {"init_method": (folder / "store").as_uri(), "rank": rank, "world_size": size}
    results = _check_all(args, script if rank == 0 else None, **group)
    if rank == 0:
        (folder / "results").write_text(_as_json(results))


def _as_json(results: list[Result]) -> str:
    return json.dumps([dataclasses.asdict(result) for result in results])


def _report(results: list[Result], as_json: bool) -> None:
    if as_json:
        print(_as_json(results))
        return
    table = Table("layout", "device", "transport", "ranks", "steps", "tokens", "result", box=None)
    for result in results:
        cells = map(str, dataclasses.astuple(result)[:-1])
        table.add_row(*cells, "[red]DIFFERS" if result.difference else "[green]same")
    Console().print(table)
    if first := next((result for result in results if result.difference), None):
        print(f"First difference, in {first.layout} on {first.device}: {first.difference}")
    else:
        print("Every result equals that of one rank on the CPU.")
