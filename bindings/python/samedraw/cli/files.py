"""Read prompt and parameter files as editors, shells and other programs save them."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# Between records: space, commas, the BOMs of joined files, comments and Markdown fences.
_SEPARATORS = re.compile(r"(?:[\s,\ufeff]+|(?://|#|```).*)*")


def read_text(path: str) -> str:
    """The text of a file, or of stdin for "-", in UTF-8, -16 or -32, with plain line ends."""
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).expanduser().read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    encoding = json.detect_encoding(data)
    try:
        return _plain_line_ends(data.decode(encoding))
    except UnicodeDecodeError as error:
        before = _plain_line_ends(error.object[: error.start].decode(encoding, errors="replace"))
        raise ValueError(
            f"{_place(path, before, len(before))}: byte 0x{error.object[error.start]:02x} is not "
            f"valid {encoding.removesuffix('-sig').upper()}; save the file as UTF-8"
        ) from None


def read_records(path: str) -> list[tuple[str, Any]]:
    """Each record of a file, after the place where it starts.

    A .txt file has a record on each line. Any other holds JSON: one value after another, on one
    line each or not, or a single array of them.
    """
    text = read_text(path)
    if path.lower().endswith(".txt"):
        lines = enumerate(text.split("\n"), start=1)
        records = [(f"{path}, line {number}", line) for number, line in lines if line.strip()]
    else:
        records = list(_json_records(path, text))
    if not records:
        raise ValueError(f"{_name(path)} is empty")
    return records


def read_object(path: str) -> dict[str, Any]:
    """The one JSON object in a file."""
    (place, value), *others = read_records(path)
    if others or not isinstance(value, dict):
        raise ValueError(
            f"{others[0][0] if others else place}: expected one JSON object in the file"
        )
    return value


def _json_records(path: str, text: str) -> Iterator[tuple[str, Any]]:
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    position = _skip(text, 0)
    in_array = text.startswith("[", position)
    position += in_array
    line, counted = 1, 0
    while (position := _skip(text, position)) < len(text):
        if in_array and text[position] == "]":
            position, in_array = position + 1, False
            continue
        line, counted = line + text.count("\n", counted, position), position
        place = f"{_name(path)}, line {line}"
        try:
            value, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise ValueError(f"{place}: {_describe(error, line, position)}") from None
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{place}: {error}") from None
        yield place, value
    if in_array:
        raise ValueError(f"{_place(path, text, len(text.rstrip()))}: the array has no closing ]")


def _describe(error: json.JSONDecodeError, line: int, start: int) -> str:
    found = error.doc[error.pos :].partition("\n")[0][:20]
    if error.pos == start:
        return f"expected JSON, found {found!r} (plain text goes in a file named *.txt)"
    where = f"line {error.lineno}, " if error.lineno != line else ""
    cause = error.msg[0].lower() + error.msg[1:].removesuffix(" at")
    if found.startswith(("}", "]")) and error.doc[: error.pos].rstrip().endswith(","):
        cause = f"trailing comma before {found[0]}"
    return f"invalid JSON: {cause} at {where}column {error.colno}"


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"the key {key!r} appears twice")
        result[key] = value
    return result


def _skip(text: str, position: int) -> int:
    match = _SEPARATORS.match(text, position)
    return match.end() if match else position


def _plain_line_ends(text: str) -> str:
    return re.sub(r"\r*\n|\r", "\n", text)


def _name(path: str) -> str:
    return "stdin" if path == "-" else path


def _place(path: str, text: str, position: int) -> str:
    line = text.count("\n", 0, position) + 1
    return f"{_name(path)}, line {line}"
