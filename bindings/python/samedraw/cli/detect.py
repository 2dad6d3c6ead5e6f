"""`samedraw detect`: whether texts carry a key's watermark."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

from rich.text import Text

from samedraw.cli import terminal
from samedraw.cli.files import read_records
from samedraw.cli.model import Vocabulary
from samedraw.cli.prompts import errors_at
from samedraw.cli.watermark import read_watermark
from samedraw.request_body.layers import as_integers

_PREVIEW = 60


def run(args: argparse.Namespace) -> int:
    watermark = read_watermark(args)
    if watermark is None:
        raise ValueError("detect needs --watermark-key-file")
    if not 0 < args.threshold < 1:
        raise ValueError(f"--threshold must be between 0 and 1, got {args.threshold:g}")
    records = [(f"text {number}", text) for number, text in enumerate(args.texts, start=1)]
    if args.file is not None:
        records += read_records(args.file, text_per_line=False)
    if not records:
        raise ValueError("no text: give one after the model, or a file with --file")

    vocabulary = functools.cache(lambda: Vocabulary(args.model))  # Ids need no tokenizer.
    results, previews = [], []
    for number, (place, record) in enumerate(records, start=1):
        with errors_at(place):
            fields = _fields(record)
            token_ids = _token_ids(fields, vocabulary)
            found = watermark.detect(token_ids, _prompt_ids(fields, vocabulary, args))
        results.append(
            {"id": str(fields.get("id", number)), "num_tokens": len(token_ids)}
            | found._asdict()
            | {"watermarked": found.p_value <= args.threshold}
        )
        previews.append(str(fields.get("text", "")))
    if args.json:
        terminal.print_json(results)
    else:
        _print(results, previews, args.threshold)
    return 0


def _fields(record: object) -> dict[str, Any]:
    if isinstance(record, str):
        return {"text": record}
    if not isinstance(record, dict):
        raise TypeError(f'expected an object such as {{"text": "..."}}, got {record!r:.40}')
    return {name: value for name, value in record.items() if value is not None}


def _token_ids(fields: dict[str, Any], vocabulary: Callable[[], Vocabulary]) -> list[int]:
    """A record's ids, or else its text's, which need not be the tokens that were generated."""
    if isinstance(token_ids := fields.get("token_ids"), list):
        return list(as_integers(token_ids))
    if token_ids is None and isinstance(text := fields.get("text"), str):
        return vocabulary().encode(text)
    raise ValueError("expected token_ids, a list of integers, or else text, a string")


def _prompt_ids(
    fields: dict[str, Any], vocabulary: Callable[[], Vocabulary], args: argparse.Namespace
) -> Any:
    """A record's prompt. Its text is encoded only for SGLang's scheme, which alone reads it."""
    if "prompt_token_ids" in fields or args.watermark_scheme != "sglang":
        return as_integers(fields.get("prompt_token_ids", ()))
    prompt = as_integers(fields.get("prompt", []))
    return vocabulary().encode_prompt(prompt) if isinstance(prompt, str) else prompt


def _print(results: list[dict[str, Any]], previews: list[str], threshold: float) -> None:
    numeric = ("tokens", "contexts", "score", "p-value")
    table = terminal.table("id", *numeric, "watermark", "text", numeric=numeric)
    for result, text in zip(results, previews, strict=True):
        table.add_row(
            Text(terminal.escape(result["id"])),
            f"{result['num_tokens']:,}",
            f"{result['num_contexts']:,}",
            f"{result['score']:.1f}",
            f"{result['p_value']:.2g}" if result["p_value"] > 1e-300 else "<1e-300",
            Text("found", "bold green") if result["watermarked"] else Text("not found"),
            Text(terminal.escape(text[:_PREVIEW]) + "..." * (len(text) > _PREVIEW), "dim"),
        )
    console = terminal.console()
    console.print(table, "")
    note = f"An unmarked text is flagged with a chance of at most {threshold:g}."
    console.print(note, style="dim")
