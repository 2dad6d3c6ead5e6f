"""Where a request to each engine sets each of samedraw's fields.

A field that is not listed goes in the engine's free-form mapping: vLLM's `vllm_xargs`, or SGLang's
`custom_params`. A listed field is refused there, for the reason that the table gives.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

Engine = Literal["vLLM", "SGLang"]


class Own(NamedTuple):
    """The engine acts on the field too, so a request gives it as the engine's own `name`."""

    name: str


class Row(NamedTuple):
    """For each engine: its own field, why no request can set this one, or None for the mapping."""

    vllm: Own | str | None
    sglang: Own | str | None


_NO_PLACE = "the engine's replies have no place for it"
_MASKS_FLAG = "vLLM returns kept sets when it is started with --return-sampling-mask"

PLACES = {
    "seed": Row(Own("seed"), Own("sampling_seed")),
    "max_tokens": Row(Own("max_tokens"), Own("max_new_tokens")),
    "min_tokens": Row(Own("min_tokens"), Own("min_new_tokens")),
    "stop_token_ids": Row(Own("stop_token_ids"), Own("stop_token_ids")),
    "ignore_eos": Row(Own("ignore_eos"), Own("ignore_eos")),
    "logprobs": Row(Own("logprobs"), Own("top_logprobs_num")),
    "logprob_token_ids": Row(Own("logprob_token_ids"), Own("token_ids_logprob")),
    "prompt_logprobs": Row(Own("prompt_logprobs"), Own("logprob_start_len")),
    "prompt_logprob_start": Row(Own("prompt_logprob_start"), Own("logprob_start_len")),
    "prompt_logprob_token_ids": Row(Own("prompt_logprob_token_ids"), Own("token_ids_logprob")),
    "watermark": Row(Own("watermarking"), Own("watermark")),
    "repetition_detection": Row(Own("repetition_detection"), None),
    "return_sampling_mask": Row(_MASKS_FLAG, Own("return_sampling_mask")),
    "max_kept_tokens": Row(_MASKS_FLAG, "SGLang's limit is --sampling-mask-max-tokens"),
    "return_entropy": Row(_NO_PLACE, _NO_PLACE),
    "logits_processors": Row(
        "code cannot travel with a request; see vLLM's --logits-processors",
        Own("custom_logit_processor"),
    ),
}

MAPPINGS: dict[Engine, str] = {"vLLM": "vllm_xargs", "SGLang": "custom_params"}

# Names that samedraw knows, but that mean something else in the mapping. vLLM's own code reads
# eos_token_id there, and anyone might use "include".
NOT_OURS: dict[Engine, tuple[str, ...]] = {
    "vLLM": ("eos_token_id", "include"),
    "SGLang": ("include",),
}


def own_fields(engine: Engine) -> dict[str, str]:
    """Give the engine's own name for each field that it acts on too."""
    return {field: place.name for field, place in _column(engine).items() if isinstance(place, Own)}


def refusals(engine: Engine) -> dict[str, str]:
    """Say why each listed field cannot be set in the engine's mapping."""
    advice = "{} acts on it too, so give it as {}, a field of the request itself"
    return {
        field: advice.format(engine, place.name) if isinstance(place, Own) else place
        for field, place in _column(engine).items()
        if place is not None
    }


def _column(engine: Engine) -> dict[str, Own | str | None]:
    return {field: row.vllm if engine == "vLLM" else row.sglang for field, row in PLACES.items()}
