"""Read prompt and parameter files as editors, shells and other programs save them."""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# Between records: space, commas, the BOMs of joined files, comments and Markdown fences.
_SEPARATORS = re.compile(r"(?:[\s,\ufeff]+|(?://|#|```).*)*")
# An object's first key, alone or in an array, or an array of strings.
_JSON_START = re.compile(r'(\[\s*)?\{\s*"[^"]*"\s*:|\[\s*".*"\s*(\]\s*\Z|,\n)')
# What follows a quoted cell of a table: a doubled quote, or the row's next cell.
_NEXT_CELL = re.compile(r'"| *[,;\t][ \t]*[^\s#/]')
_FORMATS = "expected JSON Lines, or plain text in a .txt file; CSV is not read"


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
    if "\0" in text or (_is_plain_text(path) and encoding.endswith(("-le", "-be"))):
        raise ValueError(f"{_name(path)} has NULs, as UTF-16 with no BOM does; save it as UTF-8")
    return re.sub(r"\r*\n|\r", "\n", text)


def read_records(path: str, *, text_per_line: bool = True) -> list[tuple[str, Any]]:
    """Return (place, record) for each record of a file. The place is for error messages.

    A .txt file has a text on each line, or is one text. Any other file holds JSON: one value after
    another, or arrays of them.
    """
    if path.lower().endswith((".csv", ".tsv")):  # A quoted column, header and all, is valid JSON.
        raise ValueError(f"{path}: {_FORMATS}")
    text = read_text(path)
    if not _is_plain_text(path):
        records = list(_json_records(path, text))
    elif _is_json(text):
        raise ValueError(f"{path} holds JSON, but a .txt file is plain text; name it *.jsonl")
    elif not text_per_line:
        records = [(path, text.replace("\ufeff", "").rstrip("\n"))] if text.strip() else []
    elif re.search("[^\n\ufeff]\ufeff", text):
        raise ValueError(f"{path} has a BOM inside a line; were two files joined there?")
    else:
        lines = enumerate(text.replace("\ufeff", "").split("\n"), start=1)
        records = [(f"{path}, line {number}", line) for number, line in lines if line.strip()]
    if not records:
        raise ValueError(f"{_name(path)} is empty")
    return records


def read_object(path: str) -> dict[str, Any]:
    """The one JSON object in a file, whatever its name."""
    values = [value for _, value in _json_records(path, read_text(path))]
    if len(values) != 1 or not isinstance(values[0], dict):
        raise ValueError(f"{_name(path)}: expected one JSON object in the file")
    return values[0]


def _json_records(path: str, text: str) -> Iterator[tuple[str, Any]]:
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    line, start, end, in_array = 1, 0, 0, False
    while (position := _skip(text, end)) < len(text):
        line, start = line + text.count("\n", start, position), position
        place = f"{_name(path)}, line {line}"
        # An array is read item by item, since comments may stand between its records.
        if text[start] == ("]" if in_array else "["):
            in_array, end = not in_array, start + 1
            continue
        if text[start] not in '{["':
            raise ValueError(f"{place}: found {text[start : start + 20]!r}, but {_FORMATS}")
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{place}: not valid JSON: {error}") from None
        if isinstance(value, str) and not in_array and _NEXT_CELL.match(text, end):
            raise ValueError(f"{place}: found several cells, but {_FORMATS}")
        yield place, value
    if in_array:
        raise ValueError(f"{_name(path)}, line {line}: the array has no closing ]")


def _is_json(text: str) -> bool:
    """Whether a text opens with a record, and not with a prompt that quotes one and goes on."""
    start = _skip(text, 0)
    if not _JSON_START.match(text, start):
        return False
    try:
        _, end = json.JSONDecoder().raw_decode(text, start)
    except (ValueError, RecursionError):
        return True
    return not re.match(r"[ \t,.:;]*\w", text[end:])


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


def _is_plain_text(path: str) -> bool:
    return path.lower().endswith(".txt")
