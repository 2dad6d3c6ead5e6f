"""vLLM on loopback: with samedraw on one engine and on two, and stock."""

import pytest
from harness import WORKER
from harness.models import SMOLLM, save_tiny_model
from harness.server import serve

from check.faults import FAULTS, is_named
from check.local import forwarding, serving
from samedraw import check
from samedraw.check.controls import NOT_PROBED

pytestmark = pytest.mark.server
SAMEDRAW = ("--worker-cls", WORKER)


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny_model")
    save_tiny_model(folder)
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    return str(folder)


def unchecked(report):
    checks = report.deployments[0].checks
    return {one.name: one.reason for one in checks if one.verdict == "not checked"}


def test_one_engine_and_two_are_proved_and_agree(tiny_model, tmp_path):
    with serve(tiny_model, tmp_path / "one.log", *SAMEDRAW) as server:
        one = check.run(server.url, save=tmp_path / "one.jsonl")
    assert one.passed, one
    assert unchecked(one) == NOT_PROBED

    flags = ("--data-parallel-size", "2", "--api-server-count", "1", "--no-async-scheduling")
    with serve(tiny_model, tmp_path / "two.log", *SAMEDRAW, *flags) as server:
        assert server.listening_addresses() == {"127.0.0.1"}
        two = check.run(server.url, against=tmp_path / "one.jsonl", drift=0.001)
    assert two.passed, two
    assert "on 2 replicas" in two.deployments[0].description
    assert len(two.comparison.pairs) > 100


def test_stock_vllm_is_consistent_but_for_its_top_logprobs(tiny_model, tmp_path):
    """Under V1, one request's logprob_token_ids replace the top logprobs of its whole batch."""
    with serve(tiny_model, tmp_path / "log") as server:
        report = check.run(server.url)
    (deployment,) = report.deployments
    (failure,) = deployment.failures
    assert (failure.name, report.obstacles) == ("logprobs", []), report
    assert "top logprobs where 20 were asked for" in failure.reason
    consistent = {one.name for one in deployment.checks if one.verdict == "consistent"}
    assert consistent >= {"temperature", "top_p", "repetition_penalty", "seed", "chat", "n"}


@pytest.mark.model
def test_a_real_model_passes_and_a_default_run_names_every_planted_fault(tmp_path):
    with serve(SMOLLM, tmp_path / "log", *SAMEDRAW, "--dtype", "bfloat16") as server:
        report = check.run(server.url)
        assert report.passed, report
        assert unchecked(report) == NOT_PROBED
        forward, missed = forwarding(server.url), {}
        for name, fault in FAULTS.items():
            with serving(fault.plant(forward)) as url:
                report = check.run(url)
            print(name, report)
            if report.status != 1 or not is_named(fault, report):
                missed[name] = report
    assert missed == {}
