"""The worker: vLLM's own for the platform, with samedraw attached once the model has loaded."""

from __future__ import annotations

from typing import Any

import vllm
from vllm.platforms import current_platform

import samedraw
from samedraw.vllm import model_runner_v1, model_runner_v2, support

support.check_release(vllm.__version__)

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as PlatformWorker
elif current_platform.is_cuda():
    from vllm.v1.worker.gpu_worker import Worker as PlatformWorker
else:
    raise RuntimeError(
        f"samedraw.vllm.Worker runs on CUDA and CPU, not on {current_platform.device_name}; "
        "a plugin that samples on the host can use samedraw.vllm.Sampler"
    )


class Worker(PlatformWorker):  # type: ignore[misc]
    """Pass `--worker-cls samedraw.vllm.Worker` to make vLLM sample through samedraw."""

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        """Load the model as vLLM does, then take over its model runner's sampling."""
        config = self.vllm_config
        reason = support.left_to_vllm(config)
        if reason is None and config.scheduler_config.scheduler_cls != support.SCHEDULER_NAME:
            raise RuntimeError(
                "samedraw.vllm.Worker needs samedraw's vLLM plugin, which did not run. If "
                "VLLM_PLUGINS is set, add samedraw to it; if you build the VllmConfig yourself, "
                "pass it to samedraw.vllm.plugin.configure"
            )
        super().load_model(*args, **kwargs)
        if reason is not None:
            support.logger.warning("samedraw leaves sampling to vLLM, because of %s", reason)
            return
        is_v2 = hasattr(self.model_runner, "req_states")
        adapter = model_runner_v2 if is_v2 else model_runner_v1
        if adapter.attach(self.model_runner, config):
            support.logger.info(
                "samedraw %s samples for vLLM %s (%s model runner, %s)",
                samedraw.info()["version"],
                vllm.__version__,
                "V2" if is_v2 else "V1",
                self.model_runner.device,
            )
