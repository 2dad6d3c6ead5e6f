"""Make `--sampling-backend samedraw` the only switch, and refuse what it cannot serve.

SGLang calls `register` in each of its processes, through the `sglang.srt.plugins` entry point. An
engine with any other backend is left as it is.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from samedraw._adapter.hooks import wrap
from samedraw.sglang.support import BACKEND, check_settings, check_watermark


def register() -> None:
    """Add the backend, and a check of the settings of each engine that selects it."""
    from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
    from sglang.srt.layers.sampler import register_sampler_backend

    register_sampler_backend(BACKEND, _make_sampler)
    # Check twice: before SGLang acts on a refused setting, and after a model may have implied one.
    for step in ("validate_removed_options", "handle_model_capability_adjustments"):
        register_resolution_hook(step)(_resolve)


def _resolve(server_args: Any, step: Callable[[Any], None]) -> None:
    from sglang.srt.arg_groups.overrides import declare_resolution, resolving_view

    step(server_args)
    if server_args.sampling_backend != BACKEND:  # `server_args` has what the operator gave.
        return
    check_settings(resolving_view(server_args))
    _replace_watermark_check()
    # --device cpu and --enable-deterministic-inference would each select "pytorch" instead.
    declare_resolution(server_args, "samedraw", sampling_backend=BACKEND)


@functools.cache
def _replace_watermark_check() -> None:
    from sglang.srt.arg_groups import validation_hook
    from sglang.srt.arg_groups.overrides import resolving_view

    def check(stock: Callable[[Any], None], server_args: Any) -> None:
        settings = resolving_view(server_args)
        if settings.sampling_backend == BACKEND and settings.enable_watermark:
            check_watermark(settings)
        else:
            stock(server_args)

    wrap(validation_hook, "check_watermark_server_args", check)


def _make_sampler() -> Any:
    """Called in each scheduler's process, before its model loads.

    A backend's sampler sees neither requests nor unedited logits, so samedraw takes the place of
    the pipeline around it. SGLang's own sampler is left to score prompts.
    """
    from sglang.srt.layers.sampler import Sampler

    from samedraw.sglang.scheduler import install

    install()
    return Sampler()
