"""Runs the scripts of benchmarks/ briefly. Those that need a model or an engine are in ci/."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from samedraw import dp
from samedraw.bench.report import Table
from samedraw.fields import FIELDS

FOLDER = Path(__file__).parents[2] / "benchmarks"
GROWTH = runpy.run_path(str(FOLDER / "cpu_suites/growth.py"))


def output_of(script, arguments):
    command = [sys.executable, FOLDER / script, *arguments.split()]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def test_every_cpu_suite_gives_its_table():
    printed = output_of("cpu.py", "all --rounds 1 --score-rows 2 --hidden-size 8 --json")
    tables = {name: Table(**table) for name, table in json.loads(printed)["suites"].items()}
    for table in tables.values():
        assert {len(row) for row in table.rows} == {len(table.columns)}
    for name in "score", "gradient", "hidden":
        ours, theirs = tables[name].column("way")[:2]
        assert "samedraw" in ours
        assert "log_softmax" in theirs
    assert tables["named-ids"].column("way") == ["samedraw.score", "with 64 ids a row"]
    assert tables["hidden-ranks"].column("ranks") == ["1", "2"]
    assert min(tables["hidden-ranks"].column("MiB added on each")) > 0


def test_the_benchmark_of_ranks_counts_and_times_every_layout():
    printed = output_of("dp.py", "--ranks 2 --rows 4 --repeats 1")
    assert [printed.count(f"| Step: {layout} |") for layout in dp.LAYOUTS] == [2] * len(dp.LAYOUTS)


def test_the_growth_suite_has_every_parameter():
    assert {name for case in GROWTH["CASES"].values() for name in case.fields(100)} == set(FIELDS)


@pytest.mark.parametrize(
    ("case", "add", "flagged"),
    [("DRY", 120, []), ("DRY", 1000, ["add"]), ("no control", 120, ["step"])],
)
def test_growth_is_flagged_beyond_what_the_job_needs(case, add, flagged):
    usual, large = {"add": 10, "step": 10}, {"add": add, "step": 120}
    assert GROWTH["too_steep"](GROWTH["CASES"][case], usual, large) == flagged
