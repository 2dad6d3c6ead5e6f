"""Describes the build of the compiled extension."""

from typing import TypedDict

import torch

from samedraw import _C

__version__: str = _C.version
"""samedraw's version."""


class Info(TypedDict):
    """What `info` returns."""

    version: str
    """samedraw's version."""
    torch: str
    """The installed torch's version."""
    isa: str
    """The CPU instruction set in use, such as "avx2"."""
    cuda_archs: list[int]
    """The GPU architectures that were compiled, such as 90. Empty without CUDA."""
    nccl: bool
    """Whether ranks can use NCCL."""


def info() -> Info:
    """Describe this build: its versions, the CPU instruction set in use, and its GPU support."""
    return {
        "version": __version__,
        "torch": str(torch.__version__),
        "isa": _C.active_isa(),
        "cuda_archs": _C.cuda_archs(),
        "nccl": bool(_C.cuda_archs()) and torch.distributed.is_nccl_available(),
    }


def sampling_device(device: torch.device) -> torch.device:
    """Where to sample logits that are on `device`: there if this build can, else on the CPU."""
    return device if device.type == "cuda" and info()["cuda_archs"] else torch.device("cpu")
