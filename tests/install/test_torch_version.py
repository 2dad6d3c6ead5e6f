"""ci/install also swaps torch for real, and runs the command that the error gives."""

import json
import subprocess
import sys
from importlib import metadata

import pytest

from samedraw._torch_version import how_to_rebuild

OTHER_TORCH = """
import sys, types
sys.modules["torch"] = types.SimpleNamespace(__version__="2.1.0+cpu")
try:
    import samedraw
except ImportError as error:
    print(error)
assert "samedraw._C" not in sys.modules
"""


def test_another_torch_is_refused_before_the_extension_loads():
    message = subprocess.check_output([sys.executable, "-c", OTHER_TORCH], text=True)
    assert "but torch 2.1.0+cpu is installed" in message
    assert "--no-build-isolation" in message.splitlines()[1]


@pytest.mark.parametrize(
    ("origin", "source"),
    [
        ({"url": "file:///src", "dir_info": {}}, "file:///src"),
        ({"url": "file:///src", "dir_info": {"editable": True}}, "--editable file:///src"),
        ({"url": "file:///a;b/samedraw.tar.gz"}, "'file:///a;b/samedraw.tar.gz'"),
        (
            {"url": "file:///src", "vcs_info": {"vcs": "git", "commit_id": "abc"}},
            "git+file:///src@abc",
        ),
        ({"url": "file:///samedraw.whl"}, "."),
        (None, "."),
    ],
)
@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_the_command_rebuilds_the_installed_source(origin, source, installer, tmp_path):
    (tmp_path / "INSTALLER").write_text(installer + "\n")
    if origin:
        (tmp_path / "direct_url.json").write_text(json.dumps(origin))
    advice, command = how_to_rebuild(metadata.PathDistribution(tmp_path)).splitlines()
    assert command.endswith(f"--no-deps --force-reinstall --no-cache-dir {source}")
    assert command.split()[0] == ("uv" if installer == "uv" else sys.executable)
    assert ("source folder" in advice) == (source == ".")
