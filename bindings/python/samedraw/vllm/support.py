"""Which releases and settings of vLLM samedraw serves.

The front end, the scheduler and the workers are separate processes. Each reads the answer off the
same `VllmConfig`, so they agree without talking.
"""

from __future__ import annotations

import functools
import importlib
import logging
from importlib import metadata
from typing import TYPE_CHECKING, Any, Literal

from samedraw._adapter import major_minor, read_on_nan
from samedraw._brief import brief

if TYPE_CHECKING:
    from vllm.config import VllmConfig

OLDEST, NEWEST = (0, 32), (0, 36)
_WORKER_NAMES = ("samedraw.vllm.Worker", "samedraw.vllm.worker.Worker")
SCHEDULER_NAME = "samedraw.vllm.Scheduler"

# samedraw's keys in `--additional-config`. The plugin sets the last one.
ON_NAN_KEY, VOCAB_SHARDS_KEY = "samedraw_on_nan", "samedraw_vocab_shards"
OWN_SCHEDULER_KEY = "samedraw_base_scheduler"

# These keep the target's distribution, as samedraw's verification does. The others change it.
_LOSSLESS_VERIFICATION = ("standard", "block")
_WATERMARKS = ("gumbel", "dual_key_gumbel")
_WIDEST_CONTEXT = 64

# A child of vLLM's logger, so that it follows the server's logging settings.
logger = logging.getLogger("vllm.samedraw")


def release() -> tuple[int, ...]:
    """The installed vLLM's major and minor version."""
    import vllm

    return major_minor(vllm.__version__)


def check_release() -> None:
    """Refuse a release that is too old. A newer one starts if samedraw's hooks attach to it."""
    import vllm

    tested = "it was tested with {}.{} to {}.{}".format(*OLDEST, *NEWEST)
    if release() < OLDEST:
        raise RuntimeError(f"samedraw does not support vLLM {vllm.__version__}; {tested}")
    if release() > NEWEST:
        logger.warning("samedraw is untested with vLLM %s; %s", vllm.__version__, tested)


@functools.cache
def is_our_worker(name: str) -> bool:
    """Whether a `worker_cls` is samedraw's worker, or a class that derives from it."""
    if name in _WORKER_NAMES:
        return True
    if not isinstance(name, str) or name == "auto" or name.startswith("vllm."):
        return False
    module, _, class_name = name.rpartition(".")
    try:
        cls = getattr(importlib.import_module(module), class_name)
    except (ImportError, AttributeError, ValueError):  # vLLM needs it only where workers run.
        return False
    return any(f"{base.__module__}.{base.__name__}" in _WORKER_NAMES for base in cls.__mro__)


def draws_tokens(config: VllmConfig) -> bool:
    """False for a pooling model and for an encoder's instance, where samedraw has no work."""
    return config.model_config.runner_type == "generate" and not config.is_mm_encoder_only


def is_selected(config: VllmConfig) -> bool:
    """Whether samedraw's worker samples for the engine."""
    return is_our_worker(config.parallel_config.worker_cls) and draws_tokens(config)


def outputs_carry_errors() -> bool:
    """Whether the scheduler can give the front end an error to raise, as it can from 0.33 on."""
    from vllm.v1.engine import EngineCoreOutput

    return "error" in EngineCoreOutput.__struct_fields__


def additions(config: VllmConfig) -> dict[str, Any]:
    """The engine's `--additional-config`, which code may also set to an object of its own."""
    given = config.additional_config
    return given if isinstance(given, dict) else {}


def on_nan(config: VllmConfig) -> Literal["fail", "mask"]:
    """What a NaN in a request's logits does."""
    return read_on_nan(additions(config).get(ON_NAN_KEY), ON_NAN_KEY)


def check_settings(config: VllmConfig) -> None:
    """Raise ValueError, with their names, for the settings under which samedraw cannot sample."""
    _check_additions(config)
    model, speculation = config.model_config, config.speculative_config
    refused = {
        "a diffusion model": model.is_diffusion,
        "--use-fp64-gumbel (samedraw has one kind of noise)": model.use_fp64_gumbel,
    }
    if (watermark := config.watermark_config) is not None:
        algorithm, width = watermark.algorithm, watermark.context_width
        refused[f"the watermark algorithm {algorithm!r}"] = algorithm not in _WATERMARKS
        refused[f"the watermark's prf {watermark.prf!r}"] = watermark.prf != "philox"
        refused[f"a watermark's context_width of {width} (the most is {_WIDEST_CONTEXT})"] = (
            width > _WIDEST_CONTEXT
        )
    if speculation is not None:
        method = speculation.rejection_sample_method
        refused[f"rejection_sample_method={method!r} (it changes the distribution)"] = (
            method not in _LOSSLESS_VERIFICATION
        )
    if names := [name for name, applies in refused.items() if applies]:
        raise refusal(", ".join(names))


def refusal(what: str) -> ValueError:
    """The error for an engine that must not start."""
    return ValueError(f"samedraw.vllm.Worker cannot be combined with {what}")


def _check_additions(config: VllmConfig) -> None:
    given = additions(config)
    for key in given.keys() - {ON_NAN_KEY, VOCAB_SHARDS_KEY, OWN_SCHEDULER_KEY}:
        if str(key).startswith("samedraw"):
            raise ValueError(
                f"unknown key {brief(key)} in --additional-config; "
                f"samedraw's are {ON_NAN_KEY} and {VOCAB_SHARDS_KEY}"
            )
    on_nan(config)
    if not isinstance(shards := given.get(VOCAB_SHARDS_KEY, False), bool):
        raise ValueError(f"{VOCAB_SHARDS_KEY} must be true or false, got {brief(shards)}")


def has_custom_processors(config: VllmConfig) -> bool:
    """Whether the engine has logits processors from its command line or from a package."""
    return bool(config.model_config.logits_processors) or _has_installed_processors()


@functools.cache
def _has_installed_processors() -> bool:
    return bool(metadata.entry_points(group="vllm.logits_processors"))
