import json

import pytest
import torch

from samedraw import Runner, score
from samedraw.bench import SUITES
from samedraw.bench.baseline import sort_sampler
from samedraw.bench.growth import CASES, too_steep
from samedraw.bench.report import Table
from samedraw.bench.workloads import WORKLOADS, make_logits
from samedraw.cli import main
from samedraw.fields import FIELDS

CHECKED_ABOVE = {"workloads", "score", "gradient", "hidden", "named-ids", "hidden-ranks"}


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
    [(["nope"], "'nope'"), (["--rounds", "0"], "--rounds"), (["score", "--chart", "x"], "--chart")],
)
def test_bad_arguments_are_named_before_anything_runs(capsys, arguments, cause):
    assert main(["bench", *arguments]) != 0
    printed = capsys.readouterr()
    assert cause in printed.err
    assert not printed.out


def test_the_suites_that_score_compare_samedraw_with_pytorch(capsys):
    suites = ["score", "gradient", "hidden"]
    assert main(["bench", *suites, "--score-rows", "2", "--hidden-size", "8", "--json"]) == 0
    for table in json.loads(capsys.readouterr().out)["suites"].values():
        ours, theirs = Table(**table).column("way")[:2]
        assert "samedraw" in ours
        assert "log_softmax" in theirs


def test_the_suite_of_named_ids_compares_them_with_none(capsys):
    assert main(["bench", "named-ids", "--score-rows", "2", "--json"]) == 0
    table = Table(**json.loads(capsys.readouterr().out)["suites"]["named-ids"])
    assert table.column("way") == ["samedraw.score", "with 64 ids a row"]


def test_the_suite_of_ranks_reports_the_memory_of_one_and_of_two(capsys):
    assert main(["bench", "hidden-ranks", "--score-rows", "2", "--hidden-size", "8", "--json"]) == 0
    table = Table(**json.loads(capsys.readouterr().out)["suites"]["hidden-ranks"])
    assert table.column("ranks") == ["1", "2"]
    assert min(table.column("MiB added on each")) > 0


@pytest.mark.parametrize("suite", sorted(SUITES.keys() - CHECKED_ABOVE))
def test_every_other_suite_runs(capsys, tmp_path, suite):
    no_model = str(tmp_path / "missing")
    assert main(["bench", suite, "--rounds", "1", "--model", no_model, "--json"]) == 0
    table = Table(**json.loads(capsys.readouterr().out)["suites"][suite])
    assert {len(row) for row in table.rows} == {len(table.columns)}


def test_the_growth_suite_has_every_parameter():
    assert {name for case in CASES.values() for name in case.fields(100)} == set(FIELDS)


def test_growth_is_flagged_beyond_what_the_job_needs():
    usual = {"add": 10, "step": 10}
    assert too_steep(CASES["DRY"], usual, {"add": 120, "step": 120}) == []
    assert too_steep(CASES["DRY"], usual, {"add": 1000, "step": 120}) == ["add"]
    assert too_steep(CASES["no control"], usual, {"add": 120, "step": 120}) == ["step"]
