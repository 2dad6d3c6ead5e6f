"""`samedraw check`: does a server sample rightly, and do two deployments agree?"""

from __future__ import annotations

import argparse
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import TaskID
from rich.text import Text

from samedraw.cli import terminal
from samedraw.cli.terminal import escape

if TYPE_CHECKING:
    from samedraw.check import Check, Comparison, Deployment, Report

_STYLES = {"proved": "green", "consistent": "cyan", "failed": "bold red", "not checked": "yellow"}
_MOST_PAIRS = 8


def run(args: argparse.Namespace) -> int:
    """Status 1 is kept for a fault in the server. Errors become ValueError, whose status is 2."""
    try:
        report = _check(args)
        _write_files(args, report)
    except (ValueError, TypeError):
        raise
    except Exception as error:
        raise ValueError(str(error) or type(error).__name__) from error
    if args.json:
        terminal.print_json(report.to_dict())
    else:
        _show(terminal.console(), report)
    return report.status


def _check(args: argparse.Namespace) -> Report:
    from samedraw import check

    files = [args.save, args.junit, args.html]
    given = [Path(one).resolve() for one in (args.target, args.against, *files) if one]
    for file in filter(None, files):
        if given.count(file.resolve()) > 1:
            raise ValueError(f"{file} is named twice, and would be overwritten")

    with terminal.progress_bar(quiet=args.quiet) as bar:
        tasks: dict[str, TaskID] = {}
        asking = bar.add_task("Finding out what the server offers", total=None)

        def progress(url: str, done: int, planned: int) -> None:
            if url not in tasks:
                bar.update(asking, visible=False)
                tasks[url] = bar.add_task(escape(url).replace("[", r"\["))
            bar.update(tasks[url], completed=done, total=planned)

        outputs = ("json", "junit", "html", "quiet")
        options = {name: value for name, value in vars(args).items() if name not in outputs}
        try:
            return check.run(progress=progress, **options)
        except check.CheckError as error:
            # Overwrite any earlier run's reports, which would be taken for this run's.
            _write_files(args, check.Report([], obstacles=[str(error)]))
            raise


def _write_files(args: argparse.Namespace, report: Report) -> None:
    if args.junit:
        _write_junit(args.junit, report)
    if args.html:
        from samedraw.cli.check_page import render

        args.html.write_text(render(report), encoding="utf-8")


def _show(console: Console, report: Report) -> None:
    for deployment in report.deployments:
        _show_deployment(console, deployment)
    if report.comparison:
        _show_comparison(console, report.comparison)
    for obstacle in report.obstacles:
        console.print(Text(escape(obstacle), style="yellow"))
    style = ("bold green", "bold red", "bold yellow")[report.status]
    console.print(Text(report.result.capitalize(), style=style))


def _show_deployment(console: Console, deployment: Deployment) -> None:
    """Checks with the same verdict and reason share a row, so that all fit on a screen."""
    terminal.heading(console, deployment.source)
    console.print(escape(deployment.description))
    groups: dict[tuple[str, str], list[Check]] = defaultdict(list)
    for verdict in ("proved", "consistent", "not checked", "failed"):
        for check in deployment.checks:
            if check.verdict == verdict:
                groups[verdict, check.reason].append(check)
    for (verdict, reason), checks in groups.items():
        console.print()
        title = Text(verdict.capitalize(), style=_STYLES[verdict])
        console.print(title + Text(f": {escape(reason)}" if reason else "", style="not dim"))
        console.print(terminal.Flow([Text(escape(check.name), style="dim") for check in checks]))
        if verdict == "failed":
            console.print(escape(f"{checks[0].detail}. To repeat it:"))
            console.print(escape(checks[0].request), soft_wrap=True)
    console.print(f"\n{deployment.overview}, over {terminal.count(deployment.tokens, 'token')}.\n")


def _show_comparison(console: Console, comparison: Comparison) -> None:
    terminal.heading(console, "Comparison")
    diverged = [pair for pair in comparison.pairs if pair.divergence is not None]
    pairs = sorted(comparison.failures or diverged, key=lambda pair: -pair.drift)
    if pairs:
        table = terminal.table("request", "verdict", "drift", "why", numeric=["drift"])
        for pair in pairs[:_MOST_PAIRS]:
            cells = (pair.name, pair.verdict, f"{pair.drift:.2g}", pair.explanation)
            table.add_row(*map(escape, cells))
        console.print(table)
    if len(pairs) > _MOST_PAIRS:
        console.print(f"and {len(pairs) - _MOST_PAIRS} more, which --html and --json list.\n")
    console.print(f"{comparison.overview}.\n")


def _write_junit(path: Path, report: Report) -> None:
    from samedraw.cli.junit import Case, write

    suites: dict[str, list[Case]] = {}
    for role, deployment in zip(("target", "against"), report.deployments, strict=False):
        cases = suites[f"{role}: {deployment.source}"] = []
        for check in deployment.checks:
            if check.verdict == "failed":
                details = f"{check.detail}\n{check.request}"
                cases.append(Case(check.name, "failed", check.reason, details))
            elif check.verdict == "not checked":
                cases.append(Case(check.name, "skipped", check.reason))
            else:
                message = f"{check.verdict} over {terminal.count(check.tokens, 'token')}"
                cases.append(Case(check.name, "passed", message))
    if comparison := report.comparison:
        failed = {pair.name for pair in comparison.failures}
        is_over = comparison.drift > comparison.limit
        suites["comparison"] = [
            Case("median drift", "failed" if is_over else "passed", comparison.overview),
            *(
                Case(
                    pair.name,
                    "failed" if pair.name in failed else "passed",
                    ": ".join(filter(None, (pair.verdict, pair.explanation))),
                    "\n".join(pair.shared_text + text for text in pair.texts),
                )
                for pair in comparison.pairs
            ),
        ]
    if report.obstacles:
        suites["run"] = [Case("is whole", "error", ". ".join(report.obstacles))]
    write(path, suites)
