"""SGLang on loopback, with samedraw and stock."""

import runpy
from pathlib import Path

import pytest

from samedraw import check
from samedraw.check.controls import NOT_PROBED

runpy.run_path(str(Path(__file__).parents[2] / "sglang" / "conftest.py"))  # Paths and variables.
from harness.models import save_tiny_model  # noqa: E402
from sglang_servers import SAMEDRAW, serve  # noqa: E402

pytestmark = pytest.mark.server


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny_model")
    save_tiny_model(folder, family="qwen3")
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    return str(folder)


def with_verdict(report, verdict):
    return {one.name for one in report.deployments[0].checks if one.verdict == verdict}


def test_with_samedraw_it_is_proved(tiny_model, tmp_path):
    with serve(tiny_model, tmp_path, *SAMEDRAW) as server:
        report = check.run(server.url)
    assert report.passed, report
    assert with_verdict(report, "not checked") == NOT_PROBED.keys()


def test_stock_it_is_consistent_but_for_its_seeds(tiny_model, tmp_path):
    """Its seeded noise goes by rank if any row of the batch has a filter, and else by token."""
    with serve(tiny_model, tmp_path) as server:
        report = check.run(server.url)
    assert not report.obstacles
    assert with_verdict(report, "failed") <= {"seed"}, report
    penalties = {"repetition_penalty", "frequency_penalty", "presence_penalty"}
    assert with_verdict(report, "consistent") >= {"temperature", "top_p", "chat", *penalties}
