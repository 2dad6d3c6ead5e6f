"""What nvcc made of the kernels, and what a machine without a GPU is told."""

import re
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode

from samedraw import _C, Runner, info

# Anything approximate or flushed to zero; and arithmetic that names no rounding, which the
# assembler is free to fuse.
INEXACT = re.compile(r"\b\w+(?:\.\w+)*\.(?:approx|ftz|full)\b|\b(?:add|sub|mul|mad)\.f(?:32|64)\b")
LOGITS_PER_SEGMENT = 16  # a lane reads one segment or four, with its loads unrolled


@pytest.fixture(scope="module")
def ptx():
    if not info()["cuda_archs"]:
        pytest.skip("samedraw was built without CUDA")
    modules = re.findall(rb"\.version \d+\.\d+\n[^\0]+", Path(_C.__file__).read_bytes())
    return b"".join(modules).decode()


@pytest.mark.parametrize(
    "line", ["ex2.approx.f32 a, b;", "fma.rn.ftz.f32 a;", "div.full.f32 a;", "mul.f64 a, b, c;"]
)
def test_the_search_for_inexact_instructions_finds_them(line):
    assert INEXACT.search(line)


def test_the_kernels_use_only_exactly_rounded_arithmetic(ptx):
    for exact in "fma.rn.f32", "mul.rn.f64", "div.rn.f32", "div.rn.f64", "sqrt.rn.f64":
        assert exact in ptx
    assert not set(INEXACT.findall(ptx))


@pytest.mark.parametrize("segments", [1, 4])
@pytest.mark.parametrize("aligned", [True, False], ids=["aligned", "unaligned"])
@pytest.mark.parametrize(("dtype", "size"), [(0, 4), (1, 2), (2, 2)], ids=["fp32", "bf16", "fp16"])
def test_each_summary_kernel_reads_all_its_logits_16_bytes_at_a_time(
    ptx, dtype, size, aligned, segments
):
    name = rf"summary_kernelIL\w+?E{dtype}ELb{aligned:d}ELi{segments}E"
    (body,) = re.findall(rf"\.entry \w+{name}.*?^}}$", ptx, re.MULTILINE | re.DOTALL)
    loads = re.findall(r"ld\.global\.v4\.[ub]32", body)  # ordinary ones: see SegmentReader::fetch
    assert 16 * len(loads) >= segments * LOGITS_PER_SEGMENT * size


def test_asking_for_a_gpu_that_is_not_there_names_the_device():
    with FakeTensorMode():  # which leaves a pretended GPU behind where there is none
        torch.zeros(1)
    name = f"cuda:{torch.cuda.device_count()}"
    with pytest.raises(ValueError, match=f"device '{name}' is not available: ."):
        Runner(8, device=name)
