"""Follows the caller's rows through Whisper's `generate`.

Whisper runs the loop for each segment and fallback temperature, on the rows that still need it, and
does not say which those are. It splits each result into a dict for each row. It then keeps those
dicts in its segments, or stacks the fields that it knows into a new result.
"""

from __future__ import annotations

import inspect
from dataclasses import dataclass, field
from typing import Any

from samedraw._adapter import hooks
from samedraw.transformers.call import Call, Method, is_loop


@dataclass
class Segment:
    """The segment that Whisper is decoding. It travels on the generation config, as `Call` does."""

    num_prompts: int
    copies: int
    """How many sequences each prompt returns."""
    first_rows: list[int]
    """The returned sequences that have this segment."""
    verdicts: list[bool] = field(default_factory=list)
    """For each row of each run so far, whether it must be tried at the next temperature."""

    @staticmethod
    def of(config: Any) -> Segment | None:
        return getattr(config, "_samedraw_segment", None)

    def rows(self, count: int) -> list[int]:
        """The returned sequence of each of this run's `count` rows."""
        rows, verdicts = self.first_rows, self.verdicts
        while verdicts:
            run, verdicts = verdicts[: len(rows)], verdicts[len(rows) :]
            rows = [row for row, again in zip(rows, run, strict=True) if again]
        return rows + rows[-1:] * (count - len(rows))  # A static cache pads the batch.


@dataclass
class _TensorLikeList:
    """A list that supports `value[row].cpu()`, which is how Whisper splits a field."""

    values: Any

    def __getitem__(self, row: int) -> _TensorLikeList:
        return _TensorLikeList(self.values[row])

    def cpu(self) -> Any:
        return self.values


def add_fields(
    result: Any, logprobs: list[Any], finish_reasons: list[str | None], errors: dict[int, str]
) -> None:
    """Put the three fields in the loop's result, in the form that Whisper can split."""
    result["logprobs"] = _TensorLikeList(logprobs)
    result["finish_reason"] = _TensorLikeList(finish_reasons)
    result["error"] = _TensorLikeList([errors.get(row) for row in range(len(logprobs))])


def may_drop_fields(config: Any) -> bool:
    """Whether Whisper asks the loop for a dict for its own use, and may return bare tensors."""
    return config.logprob_threshold is not None or bool(config.return_token_timestamps)


def install(loop: Method) -> None:
    from transformers.models.whisper.generation_whisper import WhisperGenerationMixin as Whisper

    def note_settings(
        original: Method, model: Any, /, generation_config: Any, *rest: Any, **kwargs: Any
    ) -> Any:
        config, model_kwargs = original(model, generation_config, *rest, **kwargs)
        if is_loop(kwargs.get("custom_generate"), loop):
            Call.attach(config, model, generation_config, kwargs)
        return config, model_kwargs

    def note_segment(original: Method, model: Any, *args: Any, **given: Any) -> Any:
        if is_loop(given.get("kwargs", {}).get("custom_generate"), loop):
            config, prompts = given["generation_config"], given["batch_size"]
            copies = len(given["seek"]) // prompts  # `seek` has an entry for each copy.
            config._samedraw_segment = Segment(prompts, copies, list(given["batch_idx_map"]))
            first, *fallbacks = given["temperatures"]
            if first is not None:
                call = Call.of(config)
                call.keywords["temperature"] = (first, *fallbacks) if fallbacks else first
                call.stated.add("do_sample")  # Whisper takes that from the temperature.
        return original(model, *args, **given)

    def note_verdict(original: Method, *args: Any, **named: Any) -> Any:
        again, skip = original(*args, **named)
        config = inspect.signature(original).bind(*args, **named).arguments["generation_config"]
        if (segment := Segment.of(config)) is not None:
            segment.verdicts.append(bool(again))
        return again, skip

    def stack_fields(
        original: Method, model: Any, seek_outputs: Any, *rest: Any, **named: Any
    ) -> Any:
        result, rows = original(model, seek_outputs, *rest, **named), seek_outputs
        if "finish_reason" in rows[0]:
            result["logprobs"] = [row["logprobs"] for row in rows]
            result["finish_reasons"] = [row["finish_reason"] for row in rows]
            result["errors"] = {i: row["error"] for i, row in enumerate(rows) if row["error"]}
        return result

    hooks.wrap(Whisper, "_prepare_generation_config", note_settings)
    hooks.wrap(Whisper, "generate_with_fallback", note_segment)
    hooks.wrap(Whisper, "_need_fallback", note_verdict)
    hooks.wrap(Whisper, "_stack_split_outputs", stack_fields)
