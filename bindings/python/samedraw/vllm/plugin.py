"""Make `--worker-cls samedraw.vllm.Worker` the only switch.

A vLLM worker can neither refuse a request nor fail one, so samedraw also needs a check in the front
end and a scheduler. vLLM calls `register` in each of its processes, through the
`vllm.general_plugins` entry point. An engine with any other worker is left as it is.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from samedraw.vllm import support

if TYPE_CHECKING:
    from vllm.config import VllmConfig


@functools.cache
def register() -> None:
    """Have vLLM call `configure` on each engine configuration that selects samedraw's worker."""
    from vllm.engine.arg_utils import EngineArgs

    create = EngineArgs.create_engine_config

    @functools.wraps(create)
    def create_engine_config(self: EngineArgs, *args: Any, **kwargs: Any) -> VllmConfig:
        if not support.is_our_worker(self.worker_cls):
            return create(self, *args, **kwargs)
        support.check_release()
        config = create(self, *args, **kwargs)
        configure(config)
        return config

    EngineArgs.create_engine_config = create_engine_config


def configure(config: VllmConfig) -> None:
    """Check `config`, add samedraw's scheduler to it, and check requests in this process."""
    from samedraw.vllm import front_end

    if not support.draws_tokens(config):
        return
    support.check_settings(config)
    front_end.hook(config)
    scheduling = config.scheduler_config
    if scheduling.scheduler_cls == support.SCHEDULER_NAME:
        return
    if (own := scheduling.scheduler_cls) is not None:
        name = own if isinstance(own, str) else f"{own.__module__}.{own.__name__}"
        config.additional_config[support.OWN_SCHEDULER_KEY] = name
    scheduling.scheduler_cls = support.SCHEDULER_NAME
