"""What a line, the flags and a parameter file ask for. Each field is applied or refused."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from samedraw import ParameterError, SamplingParams
from samedraw.cli.encoding import PromptOptions
from samedraw.request_body.layers import MergedBody, as_text_list, from_json_text
from samedraw.request_body.names import (
    COMPLETIONS,
    INCLUDE_STOP,
    SCHEMAS,
    STOP_STRINGS,
    is_no_op,
    refusal,
)
from samedraw.text import Codec

_MAX_COMPLETIONS = 65536
_ANY_OBJECT = {"type": "object", "additionalProperties": True}

_REFUSED = {
    "truncation": "the command truncates with truncate_prompt_tokens",
    "stop_regex": "the command stops at plain text only",
    "instructions": "it belongs beside a line's prompt; use --system for all of them",
    **dict.fromkeys(
        ("include_reasoning", "reasoning_format"), "the command prints thinking as it comes"
    ),
    **dict.fromkeys(
        (
            "forced_decoder_ids",
            "image_data",
            "lora",
            "lora_path",
            "modalities",
            "previous_response_id",
            "prompt_embeds",
            "suffix",
            "verbosity",
        ),
        "the command does not have this feature",
    ),
    **dict.fromkeys(
        ("grammar", "guided_choice", "guided_grammar", "guided_regex", "structural_tag"),
        "the command's only grammars are JSON schemas",
    ),
    **dict.fromkeys(("regex", "ebnf"), "the command's only grammars are JSON schemas"),
    **dict.fromkeys(("tool_choice", "function_call"), "the command cannot force a call of a tool"),
}


@dataclass(frozen=True)
class Settings:
    """A request body as this command reads it."""

    params: SamplingParams
    prompt_options: PromptOptions
    n: int
    stop: tuple[str, ...]
    include_stop: bool
    skip_special_tokens: bool
    schema: str | None  # A JSON schema, as text.
    prompt_only: bool  # No tokens are wanted, only the prompt's scores.
    has_max_tokens: bool  # A limit was given, if only -1, so the default does not apply.
    max_length: int | None  # transformers' limit, which counts the prompt.
    asks_for_watermark: bool  # The body says so itself. True by default does not count.
    masks_nan: bool  # transformers' remove_invalid_values.

    @classmethod
    def read(cls, body: Mapping[str, Any], codec: Codec) -> Settings:
        """Read one body, or a `ChainMap` of them."""
        try:
            given = MergedBody(body)
        except ParameterError as error:
            raise ValueError(f"{error} (--ignore-field NAME skips a field)") from None
        for name, value in given.items():
            if name in _REFUSED and not is_no_op(name, value):
                raise refusal(name, value, _REFUSED[name])
        n = given.one_of(COMPLETIONS, 1)
        if isinstance(n, bool) or n not in range(1, _MAX_COMPLETIONS + 1):
            raise ValueError(f"n must be an integer in [1, {_MAX_COMPLETIONS}], got {n!r}")
        # best_of has no effect when it equals n.
        own = (*COMPLETIONS, *STOP_STRINGS, *SCHEMAS, *["best_of"] * (given.get("best_of") == n))
        params = SamplingParams.from_dict(body, ignore=own, tokenizer=codec)
        schema = _schema(given)
        for name, value in (
            ("ignore_eos", params.ignore_eos),
            ("trace_decode_token_ids", params.trace_decode_token_ids),
            ("guided_whitespace_pattern", given.get("guided_whitespace_pattern")),
        ):
            if schema is not None and value:
                raise refusal(name, value, "a JSON schema decides which tokens may come")

        limits = given.names_of("max_tokens")
        max_length = given.integer("max_length", least=1)
        if not all(given.overrides("max_length", name) for name in limits):
            max_length = None
        return cls(
            params,
            PromptOptions.read(given),
            int(n),
            tuple(as_text_list("stop", given.one_of(STOP_STRINGS, ()))),
            any(map(given.flag, INCLUDE_STOP)),
            given.flag("skip_special_tokens", default=True),
            schema,
            # `from_dict` turns a limit of 0 into 1.
            prompt_only=params.max_tokens == 1
            and max_length is None
            and 1 not in (given[name] for name in limits),
            has_max_tokens=bool(limits),
            max_length=max_length,
            asks_for_watermark=params.watermark and bool(given.names_of("watermark")),
            masks_nan=given.flag("remove_invalid_values"),
        )

    def params_for(self, prompt_len: int, default_max_tokens: int | None) -> SamplingParams:
        """The parameters, with their limit for a prompt of this length."""
        if self.max_length is not None:
            if self.max_length <= prompt_len:
                raise refusal("max_length", self.max_length, f"the prompt has {prompt_len} tokens")
            return self.params.replace(max_tokens=self.max_length - prompt_len)
        if self.has_max_tokens or default_max_tokens is None:
            return self.params
        least = max(self.params.min_tokens, self.params.min_length - prompt_len)
        return self.params.replace(max_tokens=max(default_max_tokens, least))


def _schema(given: MergedBody) -> str | None:
    """The JSON schema that the output must fit, under llama-server's, vLLM's or OpenAI's name."""
    found = set()
    for name in SCHEMAS:
        value = from_json_text(given.get(name))
        if value is None or (name != "json_schema" and is_no_op(name, value)):
            continue
        schema = value
        if name == "response_format" and isinstance(value, dict):
            if value.get("type") not in ("json_object", "json_schema"):
                raise refusal(name, value, "its type must be text, json_object or json_schema")
            holder = value.get("json_schema") or value
            schema = holder.get("schema", _ANY_OBJECT) if isinstance(holder, dict) else holder
        elif name == "structured_outputs" and isinstance(value, dict):
            asked = {key for key, item in value.items() if not is_no_op(key, item)}
            if asked - {"json", "json_object", "disable_any_whitespace"}:
                raise refusal(name, value, "the command takes json or json_object in it")
            if not asked & {"json", "json_object"}:
                continue
            schema = from_json_text(value["json"]) if "json" in asked else _ANY_OBJECT
        if schema == "":
            continue
        if not isinstance(schema, dict):
            raise TypeError(f"{name} must hold a JSON schema, an object, got {value!r:.60}")
        found.add(json.dumps(schema))
    if len(found) > 1:
        raise ValueError(f"{' and '.join(n for n in SCHEMAS if n in given)} give different schemas")
    return next(iter(found), None)
