"""The worker: vLLM's own for the platform, with samedraw attached once the model has loaded."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import vllm
from vllm.platforms import current_platform

import samedraw
from samedraw.vllm import drafting, model_runner_v1, model_runner_v2, support

if TYPE_CHECKING:
    from samedraw.vllm.requests import Requests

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

    _releasable: Requests | None = None
    """The requests, if their runner may give up its scratch memory during sleep."""

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        """Load the model as vLLM does, then take over its model runner's sampling."""
        config = self.vllm_config
        if not support.draws_tokens(config):
            super().load_model(*args, **kwargs)
            return
        if config.scheduler_config.scheduler_cls != support.SCHEDULER_NAME:
            raise RuntimeError(
                "samedraw.vllm.Worker needs samedraw's vLLM plugin, which did not run. If "
                "VLLM_PLUGINS is set, add samedraw to it; if you build the VllmConfig yourself, "
                "pass it to samedraw.vllm.plugin.configure"
            )
        model_runner = self.model_runner
        samedraw.Runner(1, 1, model_runner.device)  # Raises if this build cannot use the device.
        is_v2 = hasattr(model_runner, "req_states")
        if is_v2:
            model_runner_v2.load_without_stock_edits(model_runner)
        super().load_model(*args, **kwargs)
        requests = (model_runner_v2 if is_v2 else model_runner_v1).attach(model_runner, config)
        if requests is None:
            return
        if not drafting.is_probabilistic(config):  # A drafter's graphs hold the runner's memory.
            self._releasable = requests
        if getattr(config.speculative_config, "rejection_sample_method", None) == "block":
            support.logger.info(
                "samedraw's verification of drafts, also lossless, replaces block verification"
            )
        support.logger.info(
            "samedraw %s samples for vLLM %s (%s model runner, %s)",
            samedraw.info()["version"],
            vllm.__version__,
            "V2" if is_v2 else "V1",
            model_runner.device,
        )

    def sleep(self, *args: Any, **kwargs: Any) -> None:
        """Give samedraw's scratch memory back to torch, whose cache vLLM then empties."""
        if self._releasable is not None:
            self._releasable.release_scratch()
        super().sleep(*args, **kwargs)

    def wake_up(self, tags: list[str] | None = None) -> None:
        """Reserve the scratch memory again, when the KV cache comes back."""
        super().wake_up(tags)
        if self._releasable is not None and (tags is None or "kv_cache" in tags):
            self._releasable.runner.reserve()
