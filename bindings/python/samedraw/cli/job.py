"""Combine prompts, flags and a parameter file into checked requests for a runner."""

import argparse
import secrets
from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from samedraw import Runner, SamplingParams
from samedraw.cli import flags
from samedraw.cli.arguments import DEFAULT_BATCH_SIZE
from samedraw.cli.files import read_object
from samedraw.cli.grammar import Grammar
from samedraw.cli.model import ModelSpec, Vocabulary
from samedraw.cli.prompts import Prompt, errors_at
from samedraw.cli.settings import Settings
from samedraw.cli.watermark import read_watermark
from samedraw.params import is_greedy
from samedraw.request_body.layers import MergedBody, flatten
from samedraw.runner import BatchProcessor
from samedraw.text import Detokenizer, ThinkingMarkers
from samedraw.text.thinking import needs_markers

_USUAL_THINK_MARKERS = ("<think>", "</think>")

Markers = tuple[str, str, str]  # What starts thinking, what ends it, and the closing words.


@dataclass(frozen=True)
class Request:
    """One completion of one prompt."""

    prompt: Prompt
    prompt_token_ids: list[int]
    params: SamplingParams
    settings: Settings
    index: int = 0
    name: str = ""  # Its heading in a terminal.
    markers: Markers | None = None

    @property
    def shown_params(self) -> dict[str, Any]:
        return self.params.to_dict() | ({"max_tokens": 0} if self.settings.prompt_only else {})

    def runner_params(self, vocabulary: Vocabulary) -> SamplingParams:
        if self.markers is None or not needs_markers(self.params):
            return self.params
        return ThinkingMarkers(vocabulary, *self.markers).applied_to(self.params)

    def grammar(self, vocabulary: Vocabulary) -> Grammar | None:
        return None if self.settings.schema is None else Grammar(vocabulary, self.settings.schema)

    def detokenizer(self, vocabulary: Vocabulary) -> Detokenizer:
        return Detokenizer(
            vocabulary,
            self.prompt_token_ids,
            self.settings.stop,
            min_tokens=self.params.min_tokens,
            include_stop=self.settings.include_stop,
            skip_special_tokens=self.settings.skip_special_tokens,
        )


@dataclass(frozen=True)
class Job:
    """Everything that a rank needs in order to generate."""

    model: ModelSpec
    requests: list[Request]
    runner_options: dict[str, Any] = field(default_factory=dict)
    batch_size: int = DEFAULT_BATCH_SIZE
    num_drafts: int = 0
    draft_model: str | None = None
    batch_processor: BatchProcessor | None = None


def read_defaults(args: argparse.Namespace, vocabulary: Vocabulary) -> ChainMap[str, Any]:
    """The settings of every prompt: the flags, over the parameter file."""

    def error_in(*layers: dict[str, Any]) -> str | None:
        try:
            # max_tokens=0 needs echo, which the lines of the prompt file may still turn on.
            Settings.read(ChainMap(*layers, {"echo": True}), vocabulary)
        except (ValueError, TypeError) as error:
            return str(error)
        return None

    from_flags, from_file = flags.given_settings(args), {}
    if getattr(args, "params", None) is not None:
        body = read_object(args.params)
        with errors_at(args.params):
            from_file = flatten(body, args.ignore_field)
    if (message := error_in(from_flags, from_file)) is not None:
        raise ValueError(
            message if message == error_in(from_flags) else f"{args.params}: {message}"
        )
    return ChainMap(from_flags, from_file)


def read_markers(args: argparse.Namespace, vocabulary: Vocabulary) -> Markers | None:
    """The flags' thinking markers, or else the usual ones if the model has them as tokens."""
    start, end = args.think_start, args.think_end
    if not (start or end) and all(
        len(vocabulary.encode_inside(marker)) == 1 for marker in _USUAL_THINK_MARKERS
    ):
        start, end = _USUAL_THINK_MARKERS
    if not (start or end or args.think_closing):
        return None
    if not (start and end):
        raise ValueError("thinking needs both --think-start and --think-end")
    return start, end, args.think_closing or ""


def read_requests(
    args: argparse.Namespace,
    prompts: list[Prompt],
    vocabulary: Vocabulary,
    max_tokens: int | None = None,
) -> tuple[list[Request], dict[str, Any]]:
    """The requests that a command line asks for, and the options of their runner."""
    defaults, markers = read_defaults(args, vocabulary), read_markers(args, vocabulary)
    options: dict[str, Any] = {
        "eos_token_ids": vocabulary.eos_token_ids,
        "max_model_len": vocabulary.context,
        **({} if markers is None else ThinkingMarkers(vocabulary, *markers).runner_options),
    }
    if (watermark := read_watermark(args)) is not None:
        options["watermark"] = watermark
    requests = make_requests(prompts, defaults, vocabulary, options, max_tokens, markers)
    on_nan = read_on_nan(args, [(request.prompt, request.settings) for request in requests])
    return requests, options | {"on_nan": on_nan}


def read_on_nan(args: argparse.Namespace, given: list[tuple[Prompt, Settings]]) -> str:
    """The runner's `on_nan`. It serves all prompts, so they must agree on remove_invalid_values."""
    masking = [prompt for prompt, settings in given if settings.masks_nan]
    on_nan = args.on_nan or ("mask" if len(masking) == len(given) else "fail")
    if masking and on_nan != "mask":
        raise ValueError(f"{masking[0].place}: remove_invalid_values needs --on-nan mask")
    return on_nan


def with_settings(
    prompts: list[Prompt], defaults: Mapping[str, Any], vocabulary: Vocabulary
) -> Iterator[tuple[Prompt, Settings]]:
    """Each prompt with its settings, which are read once for all lines that have equal fields."""
    shared = defaults.maps if isinstance(defaults, ChainMap) else [dict(defaults)]
    has_chat = any(prompt.is_chat for prompt in prompts)
    known: dict[str, Settings] = {}
    for prompt in prompts:
        with errors_at(prompt.place):
            if (key := repr(prompt.fields)) not in known:
                known[key] = Settings.read(ChainMap(prompt.fields, *shared), vocabulary)
            if not prompt.is_chat:  # Shared options of a template may be meant for other lines.
                prompt.own_options().check_needs_no_chat()
            if not has_chat:
                known[key].prompt_options.check_needs_no_chat()
        yield prompt, known[key]


def make_requests(
    prompts: list[Prompt],
    defaults: Mapping[str, Any],
    vocabulary: Vocabulary,
    runner_options: dict[str, Any],
    max_tokens: int | None = None,
    markers: Markers | None = None,
) -> list[Request]:
    """The requests of all prompts. What a runner would refuse is refused now, with its place."""
    checker = Runner(vocabulary.size, max_num_reqs=1, **runner_options)
    can_think = markers is not None or "think_end_ids" in runner_options
    requests: list[Request] = []
    for prompt, settings in with_settings(prompts, defaults, vocabulary):
        with errors_at(prompt.place):
            wanted = settings.params.max_tokens or (0 if settings.has_max_tokens else max_tokens)
            token_ids = prompt.token_ids(
                vocabulary, settings.prompt_options, room=1, wanted_room=wanted or 1
            )
            params = settings.params_for(len(token_ids), max_tokens)
            if (control := needs_markers(params)) and not can_think:
                raise ValueError(f"{control} needs --think-start and --think-end")
            if settings.asks_for_watermark and "watermark" not in runner_options:
                raise ValueError("a watermark needs --watermark-key-file")
            n = settings.n
            # Completions that were given one seed each derive their own from it, by their place
            # among those of the record, or of the whole run if the seed is not the record's.
            has_own_seed = MergedBody(prompt.fields).names_of("seed")
            first_row = prompt.index * n if has_own_seed else len(requests)
            if params.seed is None and not is_greedy(params):
                # Chosen here so that it can be shown, and any completion repeated with --seed.
                params, first_row = params.replace(seed=secrets.randbits(31)), 0
            for i in range(n):
                name = f"prompt {prompt.id}" + (f", completion {i + 1} of {n}" if n > 1 else "")
                own = params.for_completion(i).replace(
                    seed=params.for_completion(first_row + i).seed
                )
                requests.append(Request(prompt, token_ids, own, settings, i, name, markers))
            requests[-1].grammar(vocabulary)  # Refuses a bad schema.
            checker.add_request(prompt.id, token_ids, requests[-1].runner_params(vocabulary))
            checker.remove_request(prompt.id)
    return requests
