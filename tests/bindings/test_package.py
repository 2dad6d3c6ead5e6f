"""The package imports its names on first use. Each test needs an interpreter that has none yet."""

import subprocess
import sys


def run(script):
    subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.DEVNULL)


def test_help_loads_nothing_slow():
    run("""
import contextlib, sys
from samedraw.cli import COMMANDS, main
for command in ([], *([name] for name in COMMANDS)):
    with contextlib.suppress(SystemExit):
        main([*command, "--help"])
        raise AssertionError("--help did not exit")
assert not {"torch", "numpy", "transformers", "rich"} & sys.modules.keys()
""")


def test_every_released_name_is_there_whatever_is_imported_first():
    run("""
from samedraw import _C
from samedraw.explanation import Stage
import samedraw
assert samedraw.explain.__name__ == "explain" and callable(samedraw.explain)
assert type(samedraw) is type(_C) and callable(samedraw.text.Codec)
assert samedraw.fields.FIELDS["top_k"] == samedraw.fields.Field(*_C.fields[1])
assert set(samedraw.__all__) <= set(dir(samedraw)) and not hasattr(samedraw, "sampel")
from samedraw import *
assert callable(dp.gather) and callable(transformers.generate) and __version__ == _C.version
from samedraw.transformers import sampling_device
""")
