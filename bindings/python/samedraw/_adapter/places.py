"""Where a request to each engine sets each of samedraw's fields.

A field that is not listed goes in the engine's free-form mapping: vLLM's `vllm_xargs`, or SGLang's
`custom_params`. A listed field is refused there, for the reason that the table gives.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

Engine = Literal["vLLM", "SGLang"]


class Own(NamedTuple):
    """The engine acts on the field too, so a request sets the engine's own field `name`."""

    name: str


class Row(NamedTuple):
    """A field's place in each engine: an `Own`, why it cannot be set, or None for the mapping."""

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
