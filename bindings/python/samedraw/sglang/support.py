"""Which releases and settings of SGLang samedraw serves."""

from __future__ import annotations

import logging
import os
from typing import Any, Literal

from samedraw import _C
from samedraw._adapter import major_minor, read_on_nan

BACKEND = "samedraw"
RELEASE = (1, 0)
# The speculative algorithms whose workers let the sampling pipeline choose the tokens.
# NEXTN is a model's own MTP layers.
ALGORITHMS = (
    "EAGLE",
    "EAGLE3",
    "NEXTN",
    "FROZEN_KV_MTP",
    "STANDALONE",
    "NGRAM",
    "DFLASH",
    "DSPARK",
)
_OWN_VERIFICATION = "leave it out: samedraw verifies drafts by its own rule, which is also lossless"

logger = logging.getLogger("sglang.samedraw")


def check_settings(settings: Any) -> None:
    """Raise ValueError, with their names, for the settings under which samedraw cannot sample."""
    from sglang import __version__
    from sglang.srt.environ import envs
    from sglang.srt.utils.common import get_bool_env_var

    refused = {
        f"SGLang {__version__}, which is older than {'.'.join(map(str, RELEASE))}": (
            major_minor(__version__) < RELEASE
        ),
        f"--device {settings.device}": settings.device not in (None, "cpu", "cuda"),
        "--device cuda: samedraw was built without CUDA. Install it again with nvcc on the PATH": (
            settings.device == "cuda" and not _C.cuda_archs()
        ),
        "--dllm-algorithm": settings.dllm_algorithm is not None,
        "--rl-on-policy-target": settings.rl_on_policy_target is not None,
        "SGLANG_RETURN_ORIGINAL_LOGPROB": get_bool_env_var("SGLANG_RETURN_ORIGINAL_LOGPROB"),
        "SGLANG_SYNC_TOKEN_IDS_ACROSS_TP": envs.SGLANG_SYNC_TOKEN_IDS_ACROSS_TP.get(),
    }
    if (algorithm := settings.speculative_algorithm) is not None:
        refused |= {
            f"--speculative-algorithm {algorithm}": algorithm.upper() not in ALGORITHMS,
            "--speculative-accept-threshold-single below 1": (
                settings.speculative_accept_threshold_single < 1
            ),
            "--speculative-accept-threshold-acc below 1": (
                settings.speculative_accept_threshold_acc < 1
            ),
            f"--speculative-use-rejection-sampling ({_OWN_VERIFICATION})": (
                settings.speculative_use_rejection_sampling
            ),
            f"--speculative-use-block-verification ({_OWN_VERIFICATION})": (
                settings.speculative_use_block_verification
            ),
            "--enable-nvidia-megakernel under speculation": settings.enable_nvidia_megakernel,
            "SGLANG_SIMULATE_ACC_LEN": envs.SGLANG_SIMULATE_ACC_LEN.get() > 0,
        }
    _raise_for(refused)
    on_nan()


def check_watermark(settings: Any) -> None:
    """Stands in for SGLang's check of `--enable-watermark`, which allows only its own samplers."""
    from sglang.srt.environ import envs
    from sglang.srt.sampling.watermarking.runtime import check_watermark_algorithm_args

    is_gumbel = settings.watermark_algorithm == "gumbel"
    _raise_for(
        {
            f"--watermark-algorithm {settings.watermark_algorithm}": not is_gumbel,
            "--enable-watermark with no key in --watermark-config": (
                is_gumbel and settings.watermark_key is None
            ),
            # SGLang refuses these two as well.
            "--enable-watermark and --enable-custom-logit-processor": (
                settings.enable_custom_logit_processor
            ),
            "--enable-watermark and SGLANG_RUST_SERVER": envs.SGLANG_RUST_SERVER.get(),
        }
    )
    check_watermark_algorithm_args(settings)


def on_nan() -> Literal["fail", "mask"]:
    """Return the runner's `on_nan`. SGLang has no flag for a plugin's settings."""
    return read_on_nan(os.environ.get("SAMEDRAW_ON_NAN") or None, "SAMEDRAW_ON_NAN")


def warn_if_untested() -> None:
    """A newer release starts, unless it lacks one of the methods that the adapter wraps."""
    from sglang import __version__

    if major_minor(__version__) > RELEASE:
        logger.warning("samedraw has not been tested with SGLang %s", __version__)


def refusal(what: str) -> ValueError:
    """The error for an engine that must not start."""
    return ValueError(f"--sampling-backend {BACKEND} cannot be combined with {what}")


def _raise_for(refused: dict[str, bool]) -> None:
    if names := [name for name, applies in refused.items() if applies]:
        raise refusal(", ".join(names))
