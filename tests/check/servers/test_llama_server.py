"""conda-forge's llama-server on loopback. `ci/check` names the program in LLAMA_SERVER."""

import os

import pytest
from harness.server import run_server

from check.faults import ignoring, on_requests
from check.local import forwarding, serving
from check.servers import tiny_gguf
from samedraw import check

pytestmark = pytest.mark.server
EXECUTE = "import os, sys; os.execv(sys.argv[1], sys.argv[1:])"


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    tiny_gguf.write(model := str(folder / "tiny.gguf"))
    command = [os.environ["LLAMA_SERVER"], "-m", model, "-t", "1", "-np", "4", "-c", "2048"]
    with run_server(model, folder / "log", ["-c", EXECUTE, *command], None) as server:
        assert server.listening_addresses() == {"127.0.0.1"}
        yield server.url


def test_it_is_consistent_in_all_that_it_takes(url):
    report = check.run(url)
    assert report.passed, report
    consistent = {one.name for one in report.deployments[0].checks if one.verdict == "consistent"}
    assert consistent >= {"repetition_penalty", "dry_base", "top_n_sigma", "filter_order", "seed"}


@on_requests
def temperature_first(body):
    body["samplers"] = sorted(body.get("samplers", []), key=lambda name: name in ("top_p", "min_p"))


def test_faults_before_it_are_named(url, only):
    only("temperature", "dry_multiplier", "order of temperature and top_p")
    with serving(temperature_first(ignoring("dry_multiplier")(forwarding(url)))) as proxy:
        failures = check.run(proxy).deployments[0].failures
    assert {one.reason for one in failures} >= {
        "dry_multiplier is ignored",
        "temperature and top_p are applied in the wrong order",
    }


def test_a_reply_that_leaves_out_part_of_a_character_is_not_judged(url, only):
    @on_requests
    def accented(body):
        """Token 3 + b is the byte b, and the penalty makes the two take turns."""
        if body.get("max_tokens") == 24:
            body.update(logit_bias={3 + 0xC3: 5000, 3 + 0xA9: 4950}, frequency_penalty=100)

    only("temperature", "whole vocabulary")
    with serving(accented(forwarding(url))) as proxy:
        report = check.run(proxy)
    assert report.passed, report
    (whole,) = (one for one in report.deployments[0].checks if one.name == "whole vocabulary")
    assert "in the middle of a character" in whole.reason
