"""What vLLM needs changed to run, on an x86 CPU, modes that it keeps for other hardware.

None of it touches sampling through samedraw.
"""

import functools

from vllm.platforms.cpu import CpuPlatform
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
    CpuPlatform.register_triton_kernel_overrides = staticmethod(
        functools.cache(CpuPlatform.register_triton_kernel_overrides)
    )
    # Triton's interpreter cannot run vLLM's top-k and top-p kernel, so vLLM uses its PyTorch twin.
    topk_topp_sampler.HAS_TRITON = False
