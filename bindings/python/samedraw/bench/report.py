"""Runs suites, and shows their results as Markdown, as JSON and as a chart."""

import argparse
import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from samedraw._extension import info
from samedraw.bench.timing import threads

Cell = str | float | None


@dataclass(frozen=True)
class Table:
    """Results, with a name in each row's first cell."""

    title: str
    columns: list[str]
    rows: list[list[Cell]]

    def markdown(self) -> str:
        """Return a table that also reads well in a terminal."""
        cells = [self.columns, *([_text(cell) for cell in row] for row in self.rows)]
        first, *widths = (max(3, *map(len, column)) for column in zip(*cells, strict=True))
        lines = [[row[0].ljust(first), *map(str.rjust, row[1:], widths)] for row in cells]
        lines.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in widths)])
        return "\n".join([self.title, "", *(f"| {' | '.join(line)} |" for line in lines)])

    def column(self, name: str) -> list[Cell]:
        """Return one column's cells."""
        return [row[self.columns.index(name)] for row in self.rows]


def _text(cell: Cell) -> str:
    if cell is None or isinstance(cell, str):
        return cell or ""
    if isinstance(cell, int) or abs(cell) >= 100:
        return f"{cell:,.0f}"
    return f"{cell:.1f}" if abs(cell) >= 10 else f"{cell:.2f}"


def run_suites(
    suites: Mapping[str, Callable[[argparse.Namespace], Table]], args: argparse.Namespace
) -> dict[str, Table]:
    """Run each suite on one thread, and print its table, or all as JSON under `args.json`."""
    about = info()
    if not args.json:
        print(f"samedraw {about['version']}, {about['isa']}, torch {about['torch']}.")
        print("A read is the time that NumPy takes to find the maximum of the same bytes.")
    tables = {}
    for name, suite in suites.items():
        with threads(1):
            tables[name] = suite(args)
        if not args.json:
            print(f"\n{tables[name].markdown()}", flush=True)
    if args.json:
        print(json.dumps({"info": about, "suites": tables}, default=asdict))
    return tables


def draw_chart(table: Table, path: Path) -> None:
    """Draw the workloads' table as bars on a logarithmic scale."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 4), layout="constrained")
    axes = figure.subplots()
    places = range(len(table.rows))
    for label, column, color, shift in (
        ("samedraw", "reads", "#1f6feb", -0.2),
        ("PyTorch with a sort", "PyTorch reads", "#afb8c1", 0.2),
    ):
        values = [float(cell or 0) for cell in table.column(column)]
        bars = axes.barh(
            [place + shift for place in places], values, 0.38, color=color, label=label
        )
        axes.bar_label(bars, [_text(value) for value in values], padding=3, fontsize=8)
    axes.set_yticks(places, [str(name) for name in table.column("workload")])
    axes.invert_yaxis()
    axes.set(
        xscale="log",
        xlim=(0.5, None),
        xlabel="Time per row, in reads of its logits (less is better)",
    )
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)
