"""Make `--worker-cls samedraw.vllm.Worker` the only switch.

A vLLM worker can neither refuse a request nor fail one, so samedraw also needs a check in the front
end and a scheduler. vLLM calls `register` in each of its processes, through the
`vllm.general_plugins` entry point. An engine with any other worker is left as it is.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from samedraw._adapter import hooks
from samedraw.vllm import support

if TYPE_CHECKING:
    from vllm.config import VllmConfig


@functools.cache
def register() -> None:
    """Have vLLM call `configure` on each engine configuration that selects samedraw's worker."""
    from vllm.engine.arg_utils import EngineArgs

    hooks.wrap(EngineArgs, "create_engine_config", _create_config)


def _create_config(stock: Callable[..., Any], engine_args: Any, *args: Any, **kwargs: Any) -> Any:
    if not support.is_our_worker(engine_args.worker_cls):
        return stock(engine_args, *args, **kwargs)
    support.check_release()
    config = stock(engine_args, *args, **kwargs)
    configure(config)
    return config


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
