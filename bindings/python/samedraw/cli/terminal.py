"""Write to a terminal or a pipe: escaping, strict JSON, tables and bars."""

import contextlib
import json
import math
import os
import shutil
import sys
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from rich import box
from rich.console import Console, ConsoleOptions, RenderResult
from rich.measure import Measurement
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

JSON_MINUS_INFINITY = -9999.0
_PIPE_WIDTH = 120
_LEAST_WIDTH = 80  # Long lines that the terminal wraps read better than crushed columns.
_WIDEST_CELL = 24
_JOINERS = "\u200c\u200d"  # Invisible, but part of the spelling of emoji and of several scripts.


def escape(text: str, keep: str = "") -> str:
    """Spell out the characters that a terminal would hide or obey, except those in `keep`."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


def prose(text: str, style: str = "") -> Text:
    """Running text: its lines, tabs, spaces and joiners stay, and other controls are escaped."""
    spaces = "".join(c for c in set(text) if unicodedata.category(c) == "Zs")
    return Text(escape(text, keep="\n\t" + _JOINERS + spaces), style=style)


def quote(token: str | bytes) -> str:
    """A token in quotes, so that its spaces, controls and parts of characters show."""
    data = token.encode(errors="surrogatepass") if isinstance(token, str) else token
    data = data.replace(b"\\", b"\\\\").replace(b'"', b'\\"')
    return '"' + escape(data.decode(errors="backslashreplace")) + '"'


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
    width = _PIPE_WIDTH if piped else max(shutil.get_terminal_size().columns, _LEAST_WIDTH)
    return Console(markup=False, emoji=False, highlight=False, width=width)


def heading(console: Console, title: str) -> None:
    console.rule(Text(escape(title), style="bold"), align="left", style="dim")


class Flow:
    """Items side by side. Lines break between items, never at the spaces inside a token."""

    def __init__(self, items: list[Text]) -> None:
        self._items = items

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        widths = [item.cell_len for item in self._items]
        return Measurement(max(widths), sum(widths) + 2 * (len(widths) - 1))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        line = self._items[0]
        for item in self._items[1:]:
            if line.cell_len + 2 + item.cell_len > options.max_width:
                yield line
                line = item
            else:
                line = Text.assemble(line, "  ", item)
        yield line


class _TrimmedTable(Table):
    """A table whose lines end where their text does, which suits copying and pipes."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        parts = super().__rich_console__(console, options)
        for segments in Segment.split_lines(p for p in parts if isinstance(p, Segment)):
            line = Text.assemble(*((part.text, part.style or "") for part in segments))
            line.rstrip()
            yield line


def table(*headings: str, numeric: Iterable[str] = ()) -> Table:
    """A light table, in which numbers never wrap and the last column takes the spare width."""
    result = _TrimmedTable(
        box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1)
    )
    for name in headings:
        result.add_column(
            name,
            justify="right" if name in numeric else "left",
            no_wrap=name in numeric,
            max_width=None if name == headings[-1] else _WIDEST_CELL,
            overflow="fold",
        )
    return result


def labelled(rows: Iterable[tuple[str, str | Text]]) -> Table:
    """Values in a column, each with a dim label at its left."""
    grid = _TrimmedTable.grid(padding=(0, 2))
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


@contextlib.contextmanager
def json_results(*, wanted: bool) -> Iterator[list[dict[str, Any]]]:
    """A list to fill. If JSON is wanted, what it holds is printed at the end, also after Ctrl-C."""
    results: list[dict[str, Any]] = []
    try:
        yield results
    finally:
        if wanted and results:
            print_json(results)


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
