"""The CPU's benchmarks beyond `samedraw bench`: other sizes, rows and controls, and scoring.

python benchmarks/cpu.py SUITE [SUITE ...]
"""

import argparse

from cpu_suites import calls, controls, growth, scoring, shapes

from samedraw.bench.report import run_suites
from samedraw.cli.flags import positive_int

SUITES = {
    "overhead": calls.overhead,
    "scaling": shapes.scaling,
    "cliffs": shapes.cliffs,
    "controls": controls.controls,
    "repeats": controls.repeats,
    "watermarks": controls.watermarks,
    "growth": growth.growth,
    "score": scoring.scoring,
    "gradient": scoring.gradient,
    "named-ids": scoring.named_ids,
    "hidden": scoring.hidden,
    "hidden-ranks": scoring.hidden_on_ranks,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("suites", nargs="+", choices=["all", *SUITES], metavar="SUITE", help="%(choices)s")
    add("--rounds", type=positive_int, default=21, help="timings behind each median (default: 21)")
    add(
        "--score-rows",
        type=positive_int,
        default=8192,
        help="rows in the suites that score; the default needs 12 GiB, and 16 for hidden",
    )
    add("--hidden-size", type=positive_int, default=896, help="the width in the hidden suites")
    add(
        "--hidden-dtype",
        choices=["float32", "bfloat16"],
        default="float32",
        help="their type; bfloat16 takes hours on a CPU with no instructions for it",
    )
    add("--json", action="store_true", help="print JSON in place of tables")
    args = parser.parse_args()
    names = SUITES if "all" in args.suites else args.suites
    run_suites({name: SUITES[name] for name in names}, args)


if __name__ == "__main__":
    main()
