import json

import pytest
from junitparser import JUnitXml

import samedraw
from dp.processes import torchrun
from samedraw.cli import arguments, main, parity
from samedraw.dp.parity.drivers import DRIVERS

SMALL = ["parity", "--steps", "12", "--vocab-size", "100", "--device", "cpu"]


def test_alone_it_starts_ranks_and_prints_a_row_for_each_layout(capsys):
    assert main([*SMALL, "--ranks", "3"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:-1]]
    assert [row[0] for row in rows] == list(DRIVERS)
    assert {(*row[1:5], row[-1]) for row in rows} == {("cpu", "gloo", "3", "12", "same")}


@pytest.mark.parametrize(("archs", "cause"), [([], "built without CUDA"), ([90], "finds no GPU")])
def test_a_gpu_that_cannot_be_used_is_refused_with_the_cause(archs, cause, capsys, monkeypatch):
    monkeypatch.setattr(parity, "info", lambda: {"cuda_archs": archs})
    monkeypatch.setattr(parity, "num_gpus", lambda: 0)
    assert main([*SMALL[:-1], "cuda"]) != 0
    assert cause in capsys.readouterr().err


def test_the_flag_offers_every_layout():
    assert list(arguments.PARITY_LAYOUTS) == list(DRIVERS)


def test_a_difference_is_printed_and_fails_the_command(capsys, monkeypatch, tmp_path):
    script = parity.write_script(100, 12, 0)
    script.expected[3].errors["ghost"] = "boo"
    monkeypatch.setattr(parity, "write_script", lambda *_: script)
    assert main([*SMALL, "--layout", "vocab", "--junit", str(tmp_path / "junit.xml")]) == 1
    ((case,),) = JUnitXml.fromfile(str(tmp_path / "junit.xml"))
    assert case.name == "vocab on cpu"
    assert "lists.errors['ghost']" in case.result[0].message
    printed = capsys.readouterr().out
    assert "DIFFERS" in printed
    assert "in vocab on cpu: rank 0, step 3: lists.errors['ghost'] is None" in printed


def test_under_torchrun_only_rank_0_prints():
    done = torchrun(*SMALL, "--json")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert [(row["ranks"], row["difference"]) for row in report["results"]] == [(2, None)] * 8
    assert report["settings"] == {"seed": 0, "steps": 12, "vocab_size": 100}
    assert report["versions"]["version"] == samedraw.__version__
    assert report["digest"] == parity.write_script(100, 12, 0).digest()


@pytest.mark.parametrize("flags", [["--vocab-size", "3"], ["--ranks", "0"], ["--layout", "x"]])
def test_a_bad_flag_gets_one_line_that_names_it(flags, capsys):
    assert main(["parity", *flags]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert flags[0] in line
