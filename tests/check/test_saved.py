"""Saved runs: whole, cut short, damaged, and from earlier releases."""

import json
import re
from pathlib import Path

import pytest

from check.local import run
from check.simulated import Simulated
from samedraw import check

SAMPLES = Path(__file__).with_name("saved")


@pytest.fixture
def file(tmp_path, only):
    only("temperature", "top_p")
    path = tmp_path / "run.jsonl"
    run(Simulated(), save=path)
    return path


def test_a_saved_run_gets_the_verdicts_that_its_server_got(tmp_path, only):
    only("top_k", "logit_bias", "seed", "whole vocabulary", "logprobs_mode")
    live = run(Simulated(), save=tmp_path / "run.jsonl")
    assert check.run(tmp_path / "run.jsonl").deployments[0].checks == live.deployments[0].checks


def test_a_run_that_version_1_saved_is_still_judged():
    report = check.run(SAMPLES / "version-1.jsonl")
    (deployment,) = report.deployments
    verdicts = {one.name: one.verdict for one in deployment.checks}
    assert "SmolLM2" in deployment.description
    assert deployment.unfinished is None
    assert (verdicts["temperature"], verdicts["top_k"]) == ("proved", "proved")
    assert verdicts["context"] == "consistent"
    assert report.status == 2, "the sample has the probes of only a few checks"
    unsent = [name for name in verdicts if verdicts[name] == "not checked"]
    assert check.run(SAMPLES / "version-1.jsonl", allow_unchecked=unsent).passed


@pytest.mark.parametrize(
    "change",
    [
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: data.replace(b"\n", b"\n\n"),
        bytes.rstrip,
    ],
    ids=["byte order mark", "CRLF", "blank lines", "no last newline"],
)
def test_a_file_that_was_passed_around_reads_the_same(file, change):
    before = check.run(file).to_dict()
    file.write_bytes(change(file.read_bytes()))
    assert check.run(file).to_dict() == before


def test_an_interrupted_run_keeps_what_it_had_and_does_not_pass(tmp_path):
    def interrupt(url, done, planned):
        if done == 20:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(Simulated(), save=tmp_path / "run.jsonl", progress=interrupt)
    report = check.run(tmp_path / "run.jsonl")
    assert len((tmp_path / "run.jsonl").read_text().splitlines()) == 21
    assert report.status == 2
    assert report.obstacles == ["The run did not finish: the saved run was cut short"]
    assert "proved" in report.deployments[0].overview


def test_a_last_line_that_was_cut_is_left_out(file):
    file.write_bytes(file.read_bytes()[:-100])
    assert check.run(file).status == 2


def with_line_2(change):
    def damage(text):
        lines = text.splitlines()
        record = json.loads(lines[1])
        change(record)
        return "\n".join([lines[0], json.dumps(record), *lines[2:]])

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: "", "not a run that `samedraw check --save` wrote"),
        (lambda text: '{"result": "passed"}', "not a run that"),
        (lambda text: text.replace('"version":1', '"version":2'), "version 2.*upgrade"),
        (lambda text: text.replace('{"probe"', '"probe"', 1), "line 2 is damaged"),
        (lambda text: re.sub(r"\n.*", "", text, count=1), r"damaged: it has \d+ replies of"),
        (lambda text: re.sub(r"(\n.*)", r"\1\1", text, count=1), r"it has \d+ replies of"),
        (lambda text: text + text, "comes after the run's end"),
        (with_line_2(lambda r: r["choices"][0].update(tokens=[2**40])), "line 2.*tokens.0"),
        (with_line_2(lambda r: r["probe"]["params"].update(top_p=7)), "line 2.*top_p"),
    ],
)
def test_a_damaged_file_is_named_with_its_fault(file, damage, message):
    file.write_text(damage(file.read_text()))
    with pytest.raises(check.CheckError, match=f"run.jsonl: .*{message}"):
        check.run(file)


def test_saving_never_overwrites_the_run_to_compare_with(file):
    before = file.read_bytes()
    with pytest.raises(check.CheckError, match="would overwrite"):
        run(Simulated(), against=file, save=file)
    assert file.read_bytes() == before
