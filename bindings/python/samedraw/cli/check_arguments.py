"""The arguments of `check`. Nothing here loads torch, so that --help is quick."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from samedraw import _check_defaults as defaults
from samedraw.cli import flags


def output_file(value: str) -> Path:
    """A file to write. A bad one is refused now, and not once the work is done."""
    path = Path(value)
    place = path if path.exists() else path.parent
    if path.is_dir() or not (path.parent.is_dir() and os.access(place, os.W_OK)):
        raise argparse.ArgumentTypeError(f"cannot write a file at {value!r}")
    return path


def add_check(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s TARGET [--against OTHER] [options]"
    parser.epilog = (
        "The exit status is 0 for a pass, 1 for a fault, and 2 if it could not check. An API key "
        "is read from SAMEDRAW_API_KEY, and for --against from SAMEDRAW_AGAINST_API_KEY."
    )
    parser.add_argument("target", metavar="TARGET", help="a server's URL, or a saved run")

    add = parser.add_argument_group("comparing").add_argument
    add("--against", metavar="OTHER", help="another URL or saved run, to check and compare with")
    add(
        "--drift",
        type=float,
        default=defaults.DRIFT,
        metavar="X",
        help="the most by which logprobs may differ, as a reply's median (default: %(default)s)",
    )
    add("--exact", action="store_true", help="demand the same tokens and the same bits")

    add = parser.add_argument_group("output").add_argument
    add("--save", type=output_file, metavar="FILE", help="keep the target's run, as JSON Lines")
    add("--json", action="store_true", help="print the report as JSON")
    add("--junit", type=output_file, metavar="FILE", help="write it as JUnit XML")
    add("--html", type=output_file, metavar="FILE", help="write it as one self-contained page")
    add("--quiet", action="store_true", help="show no progress bar")

    add = parser.add_argument_group("asking a server").add_argument
    add("--model", metavar="NAME", help="the model to ask for (default: the server's first)")
    add("--engine", choices=defaults.ENGINES, help="for a server that does not say which it is")
    add("--seed", type=int, metavar="N", help="picks the probes (default: a saved run's, or 0)")
    add(
        "--rounds",
        type=flags.positive_int,
        default=1,
        metavar="N",
        help="send N times as many probes, so that statistics find smaller faults",
    )
    add(
        "--concurrency",
        type=flags.positive_int,
        default=defaults.CONCURRENCY,
        metavar="N",
        help="the most requests in flight (default: %(default)s)",
    )
    add(
        "--timeout",
        type=float,
        default=defaults.TIMEOUT,
        metavar="SECONDS",
        help="the longest that one request may take (default: %(default)g)",
    )
