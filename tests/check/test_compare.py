"""Two deployments."""

import re

import pytest
import torch

from check.faults import ignoring
from check.local import direct, run
from check.simulated import Simulated
from samedraw import check

STOCK = {"has_samedraw": False, "own_noise": True}


@pytest.fixture(autouse=True)
def _few_checks(only):
    only("temperature", "top_k", "greedy", "whole vocabulary", "prompt_logprobs")


def compare(first, second, **options):
    with direct(first=first, second=second):
        return check.run("http://first", against="http://second", **options)


def diverged(report):
    return [pair for pair in report.comparison.pairs if pair.divergence is not None]


class OtherModel(Simulated):
    def logits(self, history):
        return super().logits([history[-1], *history])


def test_equal_servers_are_identical_with_drafts_and_replicas():
    report = compare(Simulated(replicas=3, drafts=True), Simulated(), exact=True)
    assert report.passed, report
    assert {pair.verdict for pair in report.comparison.pairs} == {"identical"}
    assert report.comparison.drift == 0


def test_another_dtype_is_within_drift_and_is_compared_past_each_divergence():
    report = compare(Simulated(dtype=torch.bfloat16, drift=0.02), Simulated())
    assert report.passed, report
    assert {pair.verdict for pair in report.comparison.pairs} == {"within drift"}
    assert diverged(report)
    for pair in diverged(report):
        assert pair.texts[0] != pair.texts[1]
        margin, moved = re.search(r"won by (\S+); .* moved by (\S+)", pair.explanation).groups()
        assert 0 < float(margin) <= 2.2 * float(moved)
    assert any(pair.positions > pair.divergence + 1 for pair in diverged(report))


def test_exact_and_a_lower_limit_refuse_drift():
    sides = Simulated(dtype=torch.bfloat16), Simulated()
    assert compare(*sides, exact=True).status == 1
    assert compare(*sides, drift=0.005).comparison.failed


def test_a_wrong_model_passes_alone_and_is_different_from_the_right_one():
    report = compare(OtherModel(), Simulated())
    assert [deployment.failures for deployment in report.deployments] == [[], []]
    assert report.status == 1
    assert "past the limit" in report.comparison.failures[0].explanation


def test_a_divergence_that_one_side_drew_wrongly_is_different():
    report = compare(Simulated(), ignoring("top_k")(Simulated()))
    failures = report.comparison.failures
    assert {pair.name.split()[0] for pair in failures} == {"top_k"}
    assert "which the other side drew wrongly" in failures[0].explanation


def test_other_noise_is_not_a_difference_in_the_model():
    report = compare(Simulated(**STOCK), Simulated())
    assert report.passed, report
    assert all("different noise" in pair.explanation for pair in diverged(report))
    assert any(pair.positions > pair.divergence + 1 for pair in diverged(report))


def test_saved_runs_compare_as_their_servers_did(tmp_path):
    first, second = tmp_path / "first.jsonl", tmp_path / "second.jsonl"
    run(Simulated(dtype=torch.bfloat16), save=first, seed=5)
    run(Simulated(), save=second, seed=5)
    assert check.run(first, against=second).passed
    assert check.run(first, against=second, exact=True).status == 1
    assert run(Simulated(), against=second, exact=True).passed, "it takes the saved run's seed"
    assert run(OtherModel(), against=second).status == 1


def test_runs_with_different_seeds_cannot_be_compared(tmp_path):
    run(Simulated(), save=tmp_path / "run.jsonl")
    report = run(Simulated(), against=tmp_path / "run.jsonl", seed=1)
    assert report.status == 2
    assert "the same --seed" in report.obstacles[0]


def test_a_request_that_repeats_a_failure_sends_each_side_its_own_key(only, monkeypatch):
    only("top_k")
    variables = ("SAMEDRAW_API_KEY", "SAMEDRAW_AGAINST_API_KEY")
    for variable in variables:
        monkeypatch.setenv(variable, f"the value of {variable}")
    report = compare(*(ignoring("top_k")(Simulated()) for _ in variables))
    for deployment, variable in zip(report.deployments, variables, strict=True):
        assert f'"Authorization: Bearer ${variable}"' in deployment.failures[0].request
