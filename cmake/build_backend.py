"""scikit-build-core, building for the torch that is already installed if there is one.

The extension works with one minor version of torch. Left alone, pip would hide the installed one
from the build, download the newest and build for that.
"""

import os
import subprocess
import sys

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403

FIND_TORCH = "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"


def find_torch():
    """torch's folder, in the build environment or else in the one that pip installs to."""
    # pip isolates a build with these variables.
    outer = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONNOUSERSITE")}
    for environment in (os.environ, outer):
        found = subprocess.run(
            [sys.executable, "-c", FIND_TORCH], env=environment, capture_output=True, text=True
        )
        if found.returncode == 0:
            return found.stdout.strip()
    return ""


os.environ["SAMEDRAW_TORCH_DIR"] = find_torch()
MISSING = [] if os.environ["SAMEDRAW_TORCH_DIR"] else ["torch>=2.10"]


def get_requires_for_build_wheel(config_settings=None):
    return build.get_requires_for_build_wheel(config_settings) + MISSING


def get_requires_for_build_editable(config_settings=None):
    return build.get_requires_for_build_editable(config_settings) + MISSING
