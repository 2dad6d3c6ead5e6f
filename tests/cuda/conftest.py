import ctypes
import os
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import pytest
import torch

from samedraw import _C, info

ORDERS = ("forward", "reversed", "shuffled")


@cache
def load_harness():
    build = Path(__file__).parents[2] / os.environ.get("SAMEDRAW_BUILD_DIR", "build/dev")
    path = build / "tests/cuda/libharness_backend.so"
    if not path.exists():
        pytest.skip(f"{path} is not built; `make test` builds it, unless SAMEDRAW_CUDA=OFF")
    library = ctypes.CDLL(str(path))
    library.harness_factory.restype = ctypes.c_void_p
    library.harness_launches.restype = ctypes.c_int64
    return library


@contextmanager
def on_harness(seed=0):
    """Runners that are made in here run the CUDA kernels on CPU tensors, in the seed's order."""
    library, set_factory = load_harness(), ctypes.CDLL(_C.__file__).samedraw_set_backend_factory
    launches = library.harness_launches()
    set_factory(ctypes.c_void_p(library.harness_factory(seed % len(ORDERS))))
    try:
        yield "cpu"
    finally:
        set_factory(None)
    assert library.harness_launches() > launches


@contextmanager
def on_gpu(_seed=0):
    yield "cuda"


@pytest.fixture
def gpu():
    """Skips a test that needs a real GPU where there is none, unless one is demanded."""
    stop = pytest.fail if os.environ.get("SAMEDRAW_REQUIRE_GPU") else pytest.skip
    if not torch.cuda.is_available():
        stop("needs a GPU")
    if not info()["cuda_archs"]:
        stop("samedraw was built without CUDA")


@pytest.fixture(params=["harness", pytest.param("gpu", marks=pytest.mark.gpu)])
def kernels(request):
    """`with kernels(seed) as device` gives a device on which the CUDA kernels run."""
    if request.param == "harness":
        return on_harness
    request.getfixturevalue("gpu")
    return on_gpu
