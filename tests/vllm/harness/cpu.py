"""What vLLM needs changed to run, on an x86 CPU, modes that it keeps for other hardware.

None of it touches sampling through samedraw.
"""

import functools
import tempfile
import uuid

import torch
from vllm.distributed.device_communicators.cpu_communicator import _CPUSHMDistributed
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.executor import uniproc_executor
from vllm.v1.sample.ops import topk_topp_sampler


@functools.cache
def adapt():
    check = CpuPlatform.check_and_update_config

    def keep_async_scheduling(config):
        wanted = config.scheduler_config.async_scheduling
        check(config)
        config.scheduler_config.async_scheduling = wanted

    CpuPlatform.check_and_update_config = staticmethod(keep_async_scheduling)
    # A second engine in one process would register them again, which fails once Numba is loaded.
    if register := getattr(CpuPlatform, "register_triton_kernel_overrides", None):  # After 0.30.
        CpuPlatform.register_triton_kernel_overrides = staticmethod(functools.cache(register))
    # Triton's interpreter cannot run vLLM's top-k and top-p kernel, so vLLM uses its PyTorch twin.
    topk_topp_sampler.HAS_TRITON = False
    # From 0.36 on a CPU has a kernel of its own for them, which the borrowed build lacks.
    topk_topp_sampler.apply_top_k_top_p_cpu = topk_topp_sampler.apply_top_k_top_p_pytorch
    # The shared-memory gather takes no integers, which batch-sharded sampling sends.
    _CPUSHMDistributed.all_gather_into_tensor = staticmethod(
        torch.distributed.all_gather_into_tensor
    )
    # 0.25 would start a TCP store, which listens on every interface. Later releases use a file.
    uniproc_executor.get_distributed_init_method = lambda *_: (
        f"file://{tempfile.gettempdir()}/samedraw-test-{uuid.uuid4()}"
    )
