"""A driver for Triton that compiles for sm_90, and launches in the interpreter of machine code.

Tensors are on the CPU. Launches must be timed, since only then do a grid's blocks run together.
"""

import ctypes
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

H100 = SimpleNamespace(
    multi_processor_count=132,
    warp_size=32,
    regs_per_multiprocessor=65_536,
    shared_memory_per_multiprocessor=228 << 10,
    max_threads_per_multi_processor=2048,
)
SCALARS = {
    "i1": ctypes.c_int8,
    "i32": ctypes.c_int32,
    "i64": ctypes.c_int64,
    "fp32": ctypes.c_float,
}


def disassemble(cubin: bytes) -> bytes:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.nvdisasm.path, "--print-instruction-encoding", file.name]
        return subprocess.run(command, capture_output=True, check=True).stdout


class Driver:
    """The calls that Triton makes on its active driver."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self.library = library
        self.utils = self
        library.sass_load.restype = library.sass_launch.restype = ctypes.c_char_p

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, _device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", 90, H100.warp_size)

    def get_device_properties(self, _device: int) -> dict[str, int]:
        return {"max_shared_mem": 227 << 10}

    def load_binary(self, name: str, cubin: bytes, _shared: int, _device: int) -> tuple[Any, ...]:
        """Return a module, a kernel, its registers, its spills and its most threads."""
        kernel, registers = ctypes.c_void_p(), ctypes.c_int()
        results = ctypes.byref(kernel), ctypes.byref(registers)
        if error := self.library.sass_load(disassemble(cubin), name.encode(), *results):
            raise RuntimeError(f"cannot load {name}: {error.decode()}")
        return kernel, kernel, registers.value, 0, 1024

    def launcher_cls(self, source: Any, metadata: Any) -> Any:
        def launch(x: int, y: int, z: int, _stream: int, kernel: Any, *rest: Any) -> None:
            given = zip(source.signature.values(), rest[4:], strict=True)  # after four hooks
            values = [
                ctypes.c_void_p(value.data_ptr()) if kind[0] == "*" else SCALARS[kind](value)
                for kind, value in given
                if kind != "constexpr"
            ]
            values += [ctypes.c_void_p(), ctypes.c_void_p()]  # Triton's two scratch buffers
            pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
            threads = metadata.num_warps * H100.warp_size
            if error := self.library.sass_launch(
                kernel, x, y, z, threads, metadata.shared, pointers
            ):
                raise RuntimeError(f"{metadata.name} failed: {error.decode()}")

        return launch


@contextmanager
def emulated_triton(library: ctypes.CDLL) -> Iterator[None]:
    """In here Triton's kernels run in the interpreter, and tensors claim to be on an H100."""
    triton.runtime.driver.set_active(Driver(library))
    with (
        mock.patch.object(torch.Tensor, "is_cuda", True, create=True),
        mock.patch.object(torch.cuda, "get_device_properties", return_value=H100),
    ):
        yield
