"""`samedraw bench`: costs as multiples of one read of the same logits, timed in the same run."""

import argparse
import importlib.util

from samedraw.bench import SUITES, standard
from samedraw.bench.report import draw_chart, run_suites


def run(args: argparse.Namespace) -> int:
    """Run the chosen suites."""
    names = SUITES if "all" in args.suites else args.suites or ["workloads"]
    if args.chart and "workloads" not in names:
        raise ValueError("--chart draws the workloads suite, which was not chosen")
    if args.chart and not importlib.util.find_spec("matplotlib"):
        raise ValueError("--chart needs matplotlib: pip install matplotlib")
    tables = run_suites({name: getattr(standard, name) for name in names}, args)
    if args.chart:
        draw_chart(tables["workloads"], args.chart)
    return 0
