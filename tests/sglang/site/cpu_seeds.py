"""The hash behind stock SGLang's seeded draws, whose compiled kernel has no package for CPUs."""

import runpy
from pathlib import Path

import numpy as np
import torch

_token_hash = runpy.run_path(str(Path(__file__).parents[2] / "reference/noise.py"))["token_hash"]


def _murmur_hash32(seeds, positions, columns):
    rows = zip(seeds.tolist(), positions.tolist(), strict=True)
    return torch.from_numpy(np.stack([_token_hash(*row, columns.numpy()) for row in rows]))


def install():
    name = "sgl_kernel::murmur_hash32_cpu"
    torch.library.define(name, "(Tensor seeds, Tensor positions, Tensor columns) -> Tensor")
    torch.library.impl(name, "cpu", _murmur_hash32)
