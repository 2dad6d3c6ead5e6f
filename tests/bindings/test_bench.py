import json

import pytest
import torch

from samedraw import Runner, score
from samedraw.bench.baseline import sort_sampler
from samedraw.bench.report import Table
from samedraw.bench.workloads import WORKLOADS, make_logits
from samedraw.cli import main


def samedraws_logprobs(workload, logits):
    """The distribution that samedraw draws each row from."""
    runner = Runner(logits.shape[1])
    asking = workload.plus(logprobs=-1, logprobs_mode="processed_logprobs")
    out = runner.step(asking.add_to(runner, len(logits)), logits)
    ids, values = out.vocab_tensors.token_ids, out.vocab_tensors.logprobs
    return values.view_as(logits).gather(1, ids.view_as(logits).argsort()).double()


@pytest.mark.parametrize("name", [name for name in WORKLOADS if name != "greedy"])
def test_the_baseline_draws_from_samedraws_distribution(name):
    logits, draws = make_logits(32, 1000, torch.float32), 200
    logprobs = samedraws_logprobs(WORKLOADS[name], logits)
    step = sort_sampler(WORKLOADS[name], *logits.shape)
    torch.manual_seed(0)
    results = [step(logits) for _ in range(draws)]
    tokens = torch.cat([one[0] if isinstance(one, tuple) else one for one in results], 1)

    # The drawn tokens' mean logprob is minus the entropy, within five standard errors.
    p, finite = logprobs.exp(), logprobs.nan_to_num(neginf=0)
    mean = (p * finite).sum(1, keepdim=True)
    variance = (p * (finite - mean) ** 2).sum()
    assert (logprobs.gather(1, tokens) - mean).sum().abs() < 5 * (draws * variance).sqrt()


def test_the_greedy_baseline_takes_samedraws_tokens():
    workload, logits = WORKLOADS["greedy"], make_logits(32, 1000, torch.float32)
    ours = workload.stepper(*logits.shape)(logits).sampled_token_ids[:, 0]
    assert sort_sampler(workload, *logits.shape)(logits).tolist() == ours.tolist()


@pytest.mark.parametrize("name", ["rollout", "full"])
def test_the_baseline_reports_samedraws_logprobs(name):
    workload, logits = WORKLOADS[name], make_logits(32, 1000, torch.float32)
    tokens, logprobs, ranks, top = sort_sampler(workload, *logits.shape)(logits)
    ours = score(logits, tokens[:, 0], top_n=5)
    torch.testing.assert_close(logprobs[:, 0], ours.logprobs)
    assert ranks.tolist() == ours.ranks.tolist()
    assert top.indices.tolist() == ours.top_token_ids[:, : workload.params.logprobs].tolist()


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
    [
        (["nope"], "'nope'"),
        (["hidden", "--score-rows", "2"], "python benchmarks/cpu.py SUITE"),
        (["--rounds", "0"], "--rounds"),
        (["threads", "--chart", "x"], "--chart"),
    ],
)
def test_bad_arguments_are_named_before_anything_runs(capsys, arguments, cause):
    assert main(["bench", *arguments]) != 0
    printed = capsys.readouterr()
    assert cause in printed.err
    assert not printed.out


@pytest.mark.parametrize("suite", ["inputs", "threads"])
def test_the_other_suites_report_every_workload(capsys, tmp_path, suite):
    no_model = str(tmp_path / "missing")
    assert main(["bench", suite, "--rounds", "1", "--model", no_model, "--json"]) == 0
    table = Table(**json.loads(capsys.readouterr().out)["suites"][suite])
    assert set(table.column("workload")) >= WORKLOADS.keys()
    assert {len(row) for row in table.rows} == {len(table.columns)}
