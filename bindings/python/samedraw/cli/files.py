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
_JSON_START = re.compile(r'(\[\s*)?\{\s*"[^"]*"\s*:|\[\s*".*"\s*(\]\s*\Z|,\n)')
_NEXT_CELL = re.compile(r'"|[ \t]*[,;\t][ \t]*[^\s#/]')


def read_text(path: str) -> str:
    """The text of a file, or of stdin for "-", with plain line ends."""
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).expanduser().read_bytes()
        encoding = json.detect_encoding(data)
        text = data.decode(encoding)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{_name(path)}, line {line}: {error}; save the file as UTF-8") from None
    # Without a BOM, only JSON's first character tells the order of UTF-16's bytes.
    if "\0" in text or (is_plain_text(path) and encoding.endswith(("-le", "-be"))):
        raise ValueError(f"{_name(path)} has NULs, as UTF-16 with no BOM does; save it as UTF-8")
    return re.sub(r"\r*\n|\r", "\n", text)


def is_plain_text(path: str) -> bool:
    return path.lower().endswith(".txt")


def read_records(path: str, *, text_per_line: bool = True) -> list[tuple[str, Any]]:
    """Each record of a file, after the place where it starts.

    A .txt file has a text on each line, or is one text. Any other file holds JSON: one value after
    another, or a single array of them.
    """
    if path.lower().endswith((".csv", ".tsv")):
        raise ValueError(f"{path}: tables are not read; save it as JSON Lines, or as a .txt file")
    text = read_text(path)
    if not is_plain_text(path):
        records = list(_json_records(path, text))
    elif _JSON_START.match(text, _skip(text, 0)):
        raise ValueError(f"{path} holds JSON, but a .txt file is plain text; name it *.jsonl")
    elif text_per_line:
        records = list(_lines(path, text))
    else:
        records = [(path, text.replace("\ufeff", "").rstrip("\n"))] if text.strip() else []
    if not records:
        raise ValueError(f"{_name(path)} is empty")
    return records


def read_object(path: str) -> dict[str, Any]:
    """The one JSON object in a file, whatever its name."""
    match list(_json_records(path, read_text(path))):
        case [(_, dict(value))]:
            return value
        case [_, (place, _), *_] | [(place, _)]:
            raise ValueError(f"{place}: expected one JSON object in the file")
    raise ValueError(f"{_name(path)} is empty")


def _lines(path: str, text: str) -> Iterator[tuple[str, str]]:
    for number, line in enumerate(text.split("\n"), start=1):
        place, own = f"{path}, line {number}", line.lstrip("\ufeff")
        if "\ufeff" in own:
            raise ValueError(f"{place}: a BOM inside the line; were two files joined there?")
        if own.strip():
            yield place, own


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
            hint = " (plain prompts go in a .txt file)" if error.pos == position else ""
            raise ValueError(f"{place}: not valid JSON: {error}{hint}") from None
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{place}: {error}") from None
        if isinstance(value, str) and not in_array and _NEXT_CELL.match(text, position):
            raise ValueError(f"{place}: this is a table's row, as in CSV; save it as JSON Lines")
        yield place, value
    if in_array:
        raise ValueError(f"{_name(path)}, line {line}: the array has no closing ]")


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


def _name(path: str) -> str:
    return "stdin" if path == "-" else path
