"""Write to a terminal or a pipe: escaping, strict JSON, tables and bars."""

from __future__ import annotations

import json
import math
import os
import sys
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

JSON_MINUS_INFINITY = -9999.0
_PIPE_WIDTH = 120
_JOINERS = "\u200c\u200d"  # Invisible, but part of the spelling of emoji and of several scripts.


def escape(text: str, keep: str = "") -> str:
    """Spell out the characters that a terminal would hide or obey, except those in `keep`."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


def prose(text: str, style: str = "") -> Text:
    """Running text: its lines, tabs, spaces and joiners stay, and other controls are escaped."""
    spaces = "".join(c for c in set(text) if unicodedata.category(c) == "Zs")
    return Text(escape(text, keep="\n\t" + _JOINERS + spaces), style=style)


def quote(token: str) -> str:
    """A token in quotes, so that its spaces and controls show."""
    return '"' + escape(token.replace("\\", "\\\\").replace('"', '\\"')) + '"'


def percent(probability: float) -> str:
    if 0 < probability < 0.001:
        return "<0.1%"
    return ">99.9%" if 0.9995 <= probability < 1 - 1e-9 else f"{probability:.1%}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def bar(fraction: float, width: int = 20) -> Text:
    whole, eighths = divmod(round(fraction * width * 8), 8)
    if not sys.stdout.encoding.lower().startswith("utf"):
        return Text("#" * whole, style="cyan")
    return Text("█" * whole + " ▏▎▍▌▋▊▉"[eighths].strip(), style="cyan")


def settings(fields: Mapping[str, Any]) -> str:
    """Parameters on one line, with long values cut short."""
    values = {
        name: escape(str(_plain(value) if name == "logits_processors" else value))
        for name, value in fields.items()
    }
    return " ".join(f"{name}={v if len(v) <= 40 else v[:37] + '...'}" for name, v in values.items())


def console() -> Console:
    piped = not sys.stdout.isatty() and "COLUMNS" not in os.environ
    return Console(markup=False, emoji=False, highlight=False, width=_PIPE_WIDTH if piped else None)


def table(*headings: str, numeric: Iterable[str] = ()) -> Table:
    """A light table, in which only the last column wraps."""
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for heading in headings:
        result.add_column(
            heading,
            justify="right" if heading in numeric else "left",
            no_wrap=heading != headings[-1],
            overflow="fold",
        )
    return result


def labelled(rows: Iterable[tuple[str, str | Text]]) -> Table:
    """Values in a column, each with a dim label at its left."""
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="dim", no_wrap=True)
    grid.add_column(overflow="fold")
    for label, value in rows:
        grid.add_row(label, value)
    return grid


def progress_bar(*, quiet: bool = False) -> Progress:
    """A bar on stderr that vanishes when done, and never shows in a pipe or a log."""
    return Progress(
        TextColumn("{task.description}"),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        disable=quiet or not sys.stderr.isatty(),
    )


def print_json(value: object) -> None:
    """Print JSON that any parser accepts: ASCII only, and no Infinity."""
    print(json.dumps(_plain(value), allow_nan=False, indent=2 if sys.stdout.isatty() else None))


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if callable(value):  # A logits processor.
        return f"{value.__module__}:{getattr(value, '__qualname__', type(value).__name__)}"
    if value == math.inf:
        return sys.float_info.max
    return JSON_MINUS_INFINITY if value == -math.inf else value
