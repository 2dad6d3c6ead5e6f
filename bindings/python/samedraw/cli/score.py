"""`samedraw score`: a text's logprobs and perplexity, or the odds of what could follow it."""

import argparse
import functools
import math
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import torch
from rich.console import Console
from rich.text import Text

import samedraw
from samedraw import Scores, TokenLogprobs
from samedraw.cli import prompts, report, terminal
from samedraw.cli.engine import NAN_MESSAGE
from samedraw.cli.job import read_defaults, read_on_nan, with_settings
from samedraw.cli.model import CachedSequence, Model, ModelSpec, Vocabulary
from samedraw.cli.prompts import Prompt, errors_at
from samedraw.cli.settings import Settings
from samedraw.cli.terminal import count, percent, prose, quote
from samedraw.request_body.names import refusal

_LARGEST_EXPONENT = math.log(sys.float_info.max)
_APPLIED = ("temperature", "logprobs", "prompt_logprobs")
# These are accepted, since they only pick a token from a row or say when to stop.
_NO_PART_IN_A_SCORE = ("seed", "watermark", "max_tokens", "stop_token_ids", "ignore_eos")

_Score = Callable[..., Scores]  # `_score`, with the settings of one text.


@dataclass(frozen=True)
class _Label:
    label: str
    token_ids: list[int]
    logit: float | None  # Raw; a label of several tokens has none.
    logprob: float


def run(args: argparse.Namespace) -> int:
    spec = ModelSpec.from_args(args)
    texts = prompts.read_prompts(args)
    vocabulary = Vocabulary(spec.name)
    if (largest := max(args.label_id, default=0)) >= vocabulary.size:
        raise ValueError(f"--label-id {largest} is outside [0, {vocabulary.size})")
    given = list(with_settings(texts, read_defaults(args, vocabulary), vocabulary))
    encoded = [_encode(text, settings, vocabulary, args) for text, settings in given]
    on_nan = read_on_nan(args, given)
    network = Model(spec, vocabulary.size, allow_classifier=True)
    if network.class_names and (args.label or args.label_id):
        raise ValueError(f"{spec.name} is a classifier with labels of its own; leave out --label")
    if args.top and (network.class_names or args.label or args.label_id):
        raise ValueError("--top shows the alternatives to a text's tokens, and labels have none")

    console = terminal.console()
    with terminal.json_results(wanted=args.json) as results:
        for (text, settings), (token_ids, labels) in zip(given, encoded, strict=True):
            params = settings.params
            score = functools.partial(_score, text, on_nan, params.temperature)
            result: dict[str, Any] = {"id": text.id, "text": text.content, "token_ids": token_ids}
            if network.class_names or labels:
                scored = _score_labels(network, token_ids, labels, score)
                results.append(result | {"labels": _label_data(scored)})
                if not args.json:
                    _print_labels(console, text, results[-1]["labels"])
            else:
                asked = (params.prompt_logprobs, params.logprobs, args.top)
                top_n = next(number for number in asked if number is not None)
                entries = _score_tokens(network, token_ids, score, top_n)
                tokens = [report.token_data(entry, vocabulary) for entry in entries]
                results.append(result | _totals(entries) | {"logprobs": tokens})
                if not args.json:
                    _print_tokens(console, text, results[-1], entries, vocabulary)
    return 0


def _check_applied(settings: Settings) -> None:
    """Refuse the fields that a reader would expect to see in a score, and would not."""
    passed_over = settings.params.to_dict() | {"json_schema": settings.schema}
    for name, value in passed_over.items():
        if value is not None and name not in (*_APPLIED, *_NO_PART_IN_A_SCORE):
            reason = "score applies only temperature and logprobs (--ignore-field NAME skips it)"
            raise refusal(name, value, reason)


def _encode(
    text: Prompt, settings: Settings, vocabulary: Vocabulary, args: argparse.Namespace
) -> tuple[list[int], dict[str, list[int]]]:
    with errors_at(text.place):
        _check_applied(settings)
        token_ids = text.token_ids(vocabulary, settings.prompt_options)
        # Some tokenizers strip the end of a text. Its last space then goes with the label.
        has_space = isinstance(text.content, str) and text.content.endswith(" ")
        gap = " " if has_space and not vocabulary.spell(token_ids).endswith(b" ") else ""
        labels = {
            label: vocabulary.encode_after(token_ids, label and gap + label) for label in args.label
        }
        for token_id in args.label_id:
            if [token_id] not in labels.values():
                piece = vocabulary.piece(token_id)
                labels[f"{piece} ({token_id})" if piece in labels else piece] = [token_id]
        for label, label_ids in labels.items():
            if not label_ids:
                raise ValueError(f"the label {label!r} has no tokens")
            if len(token_ids) + len(label_ids) - 1 > vocabulary.context:
                raise ValueError(f"the label {label!r} does not fit the model's context")
    return token_ids, labels


def _score(
    text: Prompt, on_nan: Any, temperature: float, logits: torch.Tensor, ids: list[int], top_n: int
) -> Scores:
    targets = torch.tensor(ids, device=logits.device)
    scores = samedraw.score(logits, targets, temperature=temperature, top_n=top_n, on_nan=on_nan)
    if scores.logprobs.isnan().any():
        raise RuntimeError(f"{text.place}: {NAN_MESSAGE}")
    return scores


def _score_tokens(
    network: Model, token_ids: list[int], score: _Score, top_n: int
) -> list[TokenLogprobs | None]:
    entries: list[TokenLogprobs | None] = [None]  # Nothing predicts the first token.
    for start, logits in CachedSequence(network).feed_chunks(token_ids[:-1]):
        targets = token_ids[start + 1 : start + 1 + len(logits)]
        width = logits.shape[1]
        scores = score(logits, targets, width if top_n == -1 else min(top_n, width))
        for row, token_id in enumerate(targets):
            top = []
            if scores.top_token_ids is not None and scores.top_logprobs is not None:
                ids, values = scores.top_token_ids[row].tolist(), scores.top_logprobs[row].tolist()
                top = [pair for pair in zip(ids, values, strict=True) if pair[1] > -math.inf]
            logprob, rank = float(scores.logprobs[row]), int(scores.ranks[row])
            entries.append(
                TokenLogprobs(token_id, logprob, rank, top, [], float(scores.entropy[row]))
            )
    return entries


def _totals(entries: list[TokenLogprobs | None]) -> dict[str, Any]:
    values = [entry.logprob for entry in entries if entry is not None]
    total = math.fsum(values)
    perplexity = math.exp(min(-total / len(values), _LARGEST_EXPONENT)) if values else None
    return {"num_scored": len(values), "logprob": total, "perplexity": perplexity}


def _score_labels(
    network: Model, token_ids: list[int], labels: dict[str, list[int]], score: _Score
) -> list[_Label]:
    def scored(label: str, ids: list[int], logits: torch.Tensor) -> _Label:
        logprob = math.fsum(score(logits, ids, 0).logprobs.tolist())
        raw = logits[0, ids[0]].double().nan_to_num(-math.inf, math.inf, -math.inf)
        return _Label(label, ids, float(raw) if len(ids) == 1 else None, logprob)

    if network.class_names:
        logits = network.classify(token_ids)
        return [scored(name, [index], logits) for index, name in enumerate(network.class_names)]
    sequence = CachedSequence(network, can_rewind=any(len(ids) > 1 for ids in labels.values()))
    first_row = sequence.next_logits(token_ids)
    results = []
    for label, ids in labels.items():
        later_rows = [sequence.feed(ids[:-1])] if len(ids) > 1 else []
        sequence.rewind(len(ids) - 1)
        results.append(scored(label, ids, torch.cat([first_row, *later_rows])))
    return results


def _label_data(labels: list[_Label]) -> list[dict[str, Any]]:
    logprobs = torch.tensor([label.logprob for label in labels], dtype=torch.float64)
    shares = logprobs.softmax(dim=0).nan_to_num(0.0).tolist()
    return [
        asdict(label) | {"probability": math.exp(label.logprob), "share": share}
        for label, share in zip(labels, shares, strict=True)
    ]


def _print_labels(console: Console, text: Prompt, labels: list[dict[str, Any]]) -> None:
    terminal.heading(console, f"text {text.id}")
    console.print(terminal.labelled([("text", prose(text.text))]), "")
    numeric = ("raw logit", "logprob", "prob", *(["among labels"] if len(labels) > 1 else []))
    table = terminal.table("label", *numeric, "", numeric=numeric)
    for label in labels:
        logit = "" if label["logit"] is None else f"{label['logit']:.4f}"
        share: list[str | Text] = (
            [percent(label["share"]), terminal.bar(label["share"])] if len(labels) > 1 else []
        )
        name = Text(quote(label["label"]), style="bold")
        table.add_row(name, logit, f"{label['logprob']:.4f}", percent(label["probability"]), *share)
    console.print(table, "")


def _print_tokens(
    console: Console,
    text: Prompt,
    result: dict[str, Any],
    entries: list[TokenLogprobs | None],
    vocabulary: Vocabulary,
) -> None:
    terminal.heading(console, f"text {text.id}")
    console.print(report.token_table(result["token_ids"], entries, vocabulary), "")
    if result["perplexity"] is None:
        console.print("The text is one token, and nothing predicts the first token.\n")
        return
    detail = (
        f" over {count(result['num_scored'], 'token')}, total logprob {result['logprob']:.4f}\n"
    )
    console.print(
        Text.assemble((f"perplexity {result['perplexity']:.6g}", "bold"), (detail, "dim"))
    )
