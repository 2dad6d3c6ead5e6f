"""Checks every layout and device against one CPU rank, for `samedraw parity`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from samedraw._extension import info
from samedraw.dp.group import Group
from samedraw.dp.parity.drivers import DRIVERS
from samedraw.dp.parity.script import Script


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


def check_all(
    own_script: Script | None, devices: Sequence[str], layouts: Sequence[str], timeout: timedelta
) -> list[Result]:
    """Call this on every rank of the default group. Only rank 0 needs to pass the script.

    With no `devices` it checks all that every rank has, and with no `layouts` all layouts.
    """
    script = _all_gather(own_script)[0]
    have_gpus = all(_all_gather(num_gpus() > 0))
    tokens = sum(len(ids) for lists in script.expected for ids in lists.sampled_token_ids)
    results = []
    for device in dict.fromkeys(devices or (["cpu", "cuda"] if have_gpus else ["cpu"])):
        transport, group = ("gloo", Group()) if device == "cpu" else _on_gpus(have_gpus, timeout)
        for layout in dict.fromkeys(layouts or DRIVERS):
            seen = _all_gather(check(script, layout, group, device))
            first = next((f"rank {rank}, {text}" for rank, text in enumerate(seen) if text), None)
            results.append(
                Result(layout, device, transport, group.size, len(script.steps), tokens, first)
            )
    return results


def check(script: Script, layout: str, group: Group, device: str) -> str | None:
    """Return the first difference that this rank sees. Every rank runs the script to its end."""
    try:
        runner = DRIVERS[layout](group, device=device, **script.options())
        differences = list(script.differences(runner))
    except (ValueError, TypeError) as error:
        return f"a call was refused: {error}"
    return differences[0] if differences else None


def num_gpus() -> int:
    """How many of this host's GPUs samedraw can use."""
    return torch.cuda.device_count() if info()["cuda_archs"] else 0


def _all_gather(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _on_gpus(have_gpus: bool, timeout: timedelta) -> tuple[str, Group]:
    """NCCL needs a GPU for each rank. Ranks that share one use Gloo."""
    if not have_gpus:
        raise ValueError("--device cuda needs a GPU on every host, and samedraw built with CUDA")
    local_rank = int(os.environ.get("LOCAL_RANK", dist.get_rank()))
    torch.cuda.set_device(local_rank % num_gpus())
    if not all(_all_gather(local_rank < num_gpus() and info()["nccl"])):
        return "gloo", Group()
    return "nccl", Group(dist.new_group(backend="nccl", timeout=timeout), dist.group.WORLD)
