"""Refuse a request before any of it is computed. The front end and the scheduler both ask here."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from samedraw.errors import ParameterError
from samedraw.params import is_greedy
from samedraw.vllm import params as request_params
from samedraw.vllm import support

if TYPE_CHECKING:
    from vllm.config import VllmConfig

    from samedraw import SamplingParams


def check_request(request: Any, config: VllmConfig) -> None:
    """Raise ValueError or TypeError if the worker could not serve the request as it is written.

    `request` is an `EngineCoreRequest` or the scheduler's `Request`.
    """
    if (given := request.sampling_params) is None:
        return
    prompt = request.prompt_token_ids or []
    params = request_params.convert(given, config, given.seed, len(prompt))
    if given.n > 1:
        _check_completions(given.n, params, config)
    runner = request_params.make_runner(config, 1, "cpu")
    # A custom processor runs after the masks, and may undo them.
    if not _may_mask_all(params, runner.vocab_size) or support.has_custom_processors(config):
        runner.add_request("check", [], params)
        return
    runner.add_request("check", prompt, params)
    logits = torch.zeros(1, runner.vocab_size, dtype=torch.float32, device="cpu")
    for cause in runner.step(["check"], logits).tolists().errors.values():
        raise ParameterError(cause)


def _check_completions(count: int, params: SamplingParams, config: VllmConfig) -> None:
    watermark = request_params.watermark(config)
    if watermark is None or watermark.completions_differ:
        return
    if params.watermark and not is_greedy(params):
        raise ParameterError(
            f"n={count} cannot be combined with this server's watermark, whose one key would give "
            "every completion the same noise; set watermarking to false, or serve with two keys "
            "(dual_key_gumbel, with alpha between 0 and 1)"
        )


def _may_mask_all(params: SamplingParams, vocab_size: int) -> bool:
    """Whether the masks could rule out every token. Only then is a trial step worth its cost."""
    given = params._given
    num_named = len(given.get("logit_bias", ())) + len(given.get("bad_words_token_ids", ()))
    return "allowed_token_ids" in given or num_named >= vocab_size
