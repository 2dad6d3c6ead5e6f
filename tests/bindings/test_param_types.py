import runpy
from pathlib import Path

from samedraw.fields import FIELDS

ROOT = Path(__file__).parents[2]


def test_the_docs_table_and_the_types_follow_the_definition():
    files = runpy.run_path(str(ROOT / "ci" / "write_parameters.py"))["current_files"]()
    for path, content in files.items():
        assert all(name in content for name in FIELDS)
        assert path.read_text(encoding="utf-8") == content, "run ci/write_parameters.py"
