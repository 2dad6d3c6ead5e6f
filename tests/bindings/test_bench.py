import json

import pytest
import torch

from samedraw import Runner
from samedraw.bench.baseline import sort_sampler
from samedraw.bench.report import Table
from samedraw.bench.workloads import WORKLOADS, make_logits
from samedraw.cli import main


@pytest.mark.parametrize("name", WORKLOADS)
def test_the_baseline_draws_from_the_set_that_samedraw_keeps(name):
    workload, logits = WORKLOADS[name], make_logits(32, 3000, torch.float32)
    runner = Runner(3000)
    ids = workload.plus(return_sampling_mask=True).add_to(runner, len(logits))
    lists = runner.step(ids, logits).tolists()
    torch.manual_seed(0)
    result = sort_sampler(workload, *logits.shape)(logits)
    tokens = (result[0] if isinstance(result, tuple) else result).flatten().tolist()
    for token, (ours,) in zip(tokens, lists.logprobs, strict=True):
        assert token in ([ours.token_id] if name == "greedy" else ours.kept_token_ids)


def test_a_table_lines_up_and_rounds_by_size():
    table = Table("Costs", ["case", "µs"], [["a", 1.234], ["long name", 12345.6], ["c", None]])
    assert table.markdown().splitlines()[2:] == [
        "| case      |     µs |",
        "| --------- | -----: |",
        "| a         |   1.23 |",
        "| long name | 12,346 |",
        "| c         |        |",
    ]


def test_the_default_suite_reports_every_workload_and_draws_its_chart(capsys, tmp_path):
    chart = tmp_path / "chart.png"
    assert main(["bench", "--rounds", "1", "--json", "--chart", str(chart)]) == 0
    table = Table(**json.loads(capsys.readouterr().out)["suites"]["workloads"])
    assert table.column("workload") == list(WORKLOADS)
    assert min(table.column("reads") + table.column("bytes a request")) > 0
    assert chart.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["nope"], "'nope'"), (["--rounds", "0"], "--rounds"), (["score", "--chart", "x"], "--chart")],
)
def test_bad_arguments_are_named_before_anything_runs(capsys, arguments, cause):
    assert main(["bench", *arguments]) != 0
    printed = capsys.readouterr()
    assert cause in printed.err
    assert not printed.out
