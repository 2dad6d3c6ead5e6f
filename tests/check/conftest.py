import pytest

from samedraw.check import controls
from samedraw.check.report import AGAINST_KEY_VARIABLE, KEY_VARIABLE

collect_ignore = ["servers"]  # `ci/check` runs these, each in its engine's environment.


@pytest.fixture(autouse=True)
def _no_keys(monkeypatch):
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    monkeypatch.delenv(AGAINST_KEY_VARIABLE, raising=False)


@pytest.fixture
def only(monkeypatch):
    """`only(*checks)` makes a run send just those checks' probes, which takes a tenth as long."""
    everything = controls.Controls.__iter__

    def restrict(*checks):
        monkeypatch.setattr(
            controls.Controls,
            "__iter__",
            lambda self: (control for control in everything(self) if control.check in checks),
        )

    return restrict
