"""Divides the logits processors of a `generate` call between transformers and samedraw."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

# transformers' processors that are one of samedraw's parameters, in the order in which both apply
# them: class name -> (the config's field, the attribute that holds its value).
_EDITS = {
    "RepetitionPenaltyLogitsProcessor": ("repetition_penalty", "penalty"),
    "NoRepeatNGramLogitsProcessor": ("no_repeat_ngram_size", "ngram_size"),
    "MinLengthLogitsProcessor": ("min_length", "min_length"),
    "MinNewTokensLengthLogitsProcessor": ("min_new_tokens", "min_new_tokens"),
}
_FILTERS = {
    "TemperatureLogitsWarper": ("temperature", "temperature"),
    "TopHLogitsWarper": ("top_h", "top_h"),
    "TopKLogitsWarper": ("top_k", "top_k"),
    "TopPLogitsWarper": ("top_p", "top_p"),
    "MinPLogitsWarper": ("min_p", "min_p"),
    "TypicalLogitsWarper": ("typical_p", "mass"),
    "EpsilonLogitsWarper": ("epsilon_cutoff", "epsilon"),
    "EtaLogitsWarper": ("eta_cutoff", "epsilon"),
}
# These count positions with the batch's padding, so they stay with transformers if they can.
_BY_POSITION = {
    "ForcedBOSTokenLogitsProcessor": "forced_bos_token_id",
    "ForcedEOSTokenLogitsProcessor": "forced_eos_token_id",
    "ExponentialDecayLengthPenalty": "exponential_decay_length_penalty",
    "SuppressTokensAtBeginLogitsProcessor": "begin_suppress_tokens",
}
FILTER_FIELDS = tuple(field for field, _ in _FILTERS.values())
EDIT_FIELDS = ("repetition_penalty", "no_repeat_ngram_size", *_BY_POSITION.values())
# If a row sets the key, these settings of the config change their meaning for that row. So samedraw
# applies them, since a processor of transformers' treats all rows alike.
_ALSO_OUTDATES = {
    # `min_tokens` may raise the length limit, and so move the forced EOS.
    "min_tokens": ("min_length", "min_new_tokens", "forced_eos_token_id"),
    "min_length": ("min_new_tokens",),
    "max_tokens": ("forced_eos_token_id",),
}


class Processors(NamedTuple):
    before: list[Any]
    """What transformers runs ahead of samedraw's edits."""
    after: list[Any]
    """What it runs between samedraw's filters and the draw."""
    edits: dict[str, Any]
    """The config's edits that are left to samedraw. So are all of its filters and lengths."""


def split_processors(processors: list[Any], config: Any, row_fields: Collection[str]) -> Processors:
    """Take from `processors` those that samedraw applies in their place.

    An edit stays with transformers if a processor that stays comes after it, which keeps their
    order. But samedraw always takes an edit in `row_fields`, which some row sets for itself.
    """
    rest = list(processors)
    if config.renormalize_logits:  # It changes no token, so only the reported scores get it.
        rest.pop()
    after = [] if config.watermarking_config is None else [rest.pop()]
    for field in reversed(FILTER_FIELDS if config.do_sample else ()):
        if rest and _field_of(rest[-1], config, _FILTERS) == field:
            rest.pop()

    by_rows = {*row_fields, *(name for key in row_fields for name in _ALSO_OUTDATES.get(key, ()))}
    before: list[Any] = []
    taken = []
    for processor in reversed(rest):
        edit = _field_of(processor, config, _EDITS)
        name = edit or _BY_POSITION.get(type(processor).__name__)
        if (edit and not before) or (name in by_rows and getattr(config, name) is not None):
            taken.append(name)
        else:
            before.insert(0, processor)
    return Processors(before, after, {n: getattr(config, n) for n in EDIT_FIELDS if n in taken})


def _field_of(processor: Any, config: Any, table: dict[str, tuple[str, str]]) -> str | None:
    """The field of the config that `processor` applies, unless the caller made it otherwise."""
    if (name := type(processor).__name__) not in table:
        return None
    field, attribute = table[name]
    value = getattr(config, field)
    is_from_config = (
        value is not None
        and math.isclose(getattr(processor, attribute), value, rel_tol=1e-6)
        and getattr(processor, "min_tokens_to_keep", 1) == 1
        and getattr(processor, "filter_value", -math.inf) == -math.inf
        and not isinstance(getattr(processor, "prompt_ignore_length", None), int)
    )
    return field if is_from_config else None
