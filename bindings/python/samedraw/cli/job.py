"""Combine prompts, flags and a parameter file into checked requests for a runner."""

from __future__ import annotations

import argparse
import secrets
from dataclasses import dataclass, field
from typing import Any

from samedraw import Runner, SamplingParams
from samedraw.cli import flags
from samedraw.cli.files import read_object
from samedraw.cli.model import ModelSpec, Vocabulary
from samedraw.cli.prompts import Prompt, at
from samedraw.request_body import to_fields

_TEXT_LISTS = ("stop", "bad_words", "dry_sequence_breakers")
_ENGINE_ALIASES = {"stop_strings": "stop", "num_return_sequences": "n"}
_USUAL_THINK_MARKERS = ("<think>", "</think>")
_MAX_COMPLETIONS = 65536


@dataclass(frozen=True)
class Request:
    """One completion of one prompt."""

    prompt: Prompt
    prompt_token_ids: list[int]
    params: SamplingParams
    index: int = 0
    stop: tuple[str, ...] = ()
    name: str = ""  # Its heading in a terminal.


@dataclass(frozen=True)
class Job:
    """Everything that a rank needs in order to generate."""

    model: ModelSpec
    requests: list[Request]
    runner_options: dict[str, Any] = field(default_factory=dict)
    batch_size: int = 16
    num_drafts: int = 0


def read_defaults(args: argparse.Namespace) -> dict[str, Any]:
    """The settings of every prompt: the parameter file's, overridden by the flags."""
    from_file: dict[str, Any] = {}
    if args.params is not None:
        body = read_object(args.params)
        with at(args.params):
            from_file = _settings(body)
    return from_file | _settings(flags.given_settings(args))


def read_runner_options(args: argparse.Namespace, vocabulary: Vocabulary) -> dict[str, Any]:
    options: dict[str, Any] = {
        "eos_token_ids": vocabulary.eos_token_ids,
        "max_model_len": vocabulary.context,
    }
    start, end = args.think_start, args.think_end
    if not (start or end) and all(len(vocabulary.encode(m)) == 1 for m in _USUAL_THINK_MARKERS):
        start, end = _USUAL_THINK_MARKERS
    if not (start or end or args.think_closing):
        return options
    if not (start and end):
        raise ValueError("thinking needs both --think-start and --think-end")
    end_ids = vocabulary.encode(end)
    closing_ids = vocabulary.encode((args.think_closing or "").removesuffix(end)) + end_ids
    markers = {"think_start_ids": vocabulary.encode(start), "think_end_ids": end_ids}
    return options | markers | {"think_closing_ids": closing_ids}


def make_requests(
    prompts: list[Prompt],
    defaults: dict[str, Any],
    vocabulary: Vocabulary,
    runner_options: dict[str, Any],
    max_tokens: int | None = None,
) -> list[Request]:
    """The requests of all prompts. What a runner would refuse is refused now, with its place."""
    checker = Runner(vocabulary.size, max_num_reqs=1, **runner_options)
    requests = []
    for prompt in prompts:
        with at(prompt.place):
            settings = defaults | _settings(prompt.fields)
            if max_tokens is not None:
                settings.setdefault("max_tokens", max(max_tokens, settings.get("min_tokens", 0)))
            token_ids = prompt.token_ids(vocabulary, room=1)
            n, stop = settings.pop("n", 1), tuple(settings.pop("stop", ()))
            params = _params(settings, vocabulary)
            if params.thinking_token_budget is not None and "think_end_ids" not in runner_options:
                raise ValueError("thinking_token_budget needs --think-start and --think-end")
            checker.add_request(prompt.id, token_ids, params)
            checker.remove_request(prompt.id)
        for i in range(n):
            name = f"prompt {prompt.id}" + (f", completion {i + 1} of {n}" if n > 1 else "")
            requests.append(Request(prompt, token_ids, params.for_completion(i), i, stop, name))
    return requests


def _settings(body: dict[str, Any]) -> dict[str, Any]:
    """A body's sampling fields, checked, and beside them the fields that this engine handles."""
    body = {
        _ENGINE_ALIASES.get(key, key): value for key, value in body.items() if value is not None
    }
    settings = to_fields(body, ignore=("n", *_TEXT_LISTS))
    SamplingParams(**settings)
    if "n" in body:
        if isinstance(body["n"], bool) or body["n"] not in range(1, _MAX_COMPLETIONS + 1):
            raise ValueError(f"n must be an integer in [1, {_MAX_COMPLETIONS}], got {body['n']!r}")
        settings["n"] = int(body["n"])
    for name in body.keys() & _TEXT_LISTS:
        texts = [body[name]] if isinstance(body[name], str) else body[name]
        if not isinstance(texts, list) or not all(isinstance(t, str) and t for t in texts):
            raise ValueError(
                f"{name} must be text or a list of texts, none empty, got {body[name]!r}"
            )
        settings[name] = texts
    return settings


def _params(settings: dict[str, Any], vocabulary: Vocabulary) -> SamplingParams:
    fields = {name: value for name, value in settings.items() if name not in _TEXT_LISTS}
    if words := settings.get("bad_words"):
        # A word has other ids after a space than at the start of a line.
        spellings = [lead + word.lstrip(" ") for word in words for lead in ("", " ")]
        banned = [vocabulary.encode(spelling) for spelling in spellings if spelling]
        fields["bad_words_token_ids"] = [*fields.get("bad_words_token_ids", ()), *banned]
    if breakers := settings.get("dry_sequence_breakers"):
        ids = [i for i, piece in enumerate(vocabulary.pieces) if any(b in piece for b in breakers)]
        fields["dry_breaker_ids"] = sorted({*fields.get("dry_breaker_ids", ()), *ids})
    params = SamplingParams(**fields)
    if params.seed is None and params.temperature > 0:
        # Chosen here so that it can be shown, and any completion repeated with --seed.
        return params.replace(seed=secrets.randbits(31))
    return params
