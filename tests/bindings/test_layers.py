"""The package's imports go one way. Those inside functions count, and so do those for types."""

import ast
import graphlib
from pathlib import Path

import pytest

import samedraw

ROOT = Path(samedraw.__file__).parent

# What each folder may import, beside itself. "core" is the modules at the top of the package.
MAY_IMPORT = {
    "fields": set(),
    "errors": set(),
    "_brief": set(),
    "_codec": {"_brief"},
    "request_body": {"fields", "errors", "_brief", "_codec"},
    "core": {"fields", "errors", "_brief", "request_body"},
    "text": {"core", "errors", "_brief", "_codec"},
    "scoring": {"core", "_brief"},
    "dp": {"core", "errors", "scoring"},
    "bench": {"core"},
    "check": {"core", "fields"},
    "transformers": {"_adapter", "core", "fields", "errors", "request_body", "text"},
    "_adapter": {"core", "fields", "errors", "_brief", "request_body"},
    "sglang": {"_adapter", "core", "errors"},
    "vllm": {"_adapter", "core", "fields", "errors", "_brief", "request_body", "text", "dp"},
    "cli": {"core", "fields", "errors", "request_body", "text"}
    | {"dp", "bench", "check", "transformers"},
}


def module_name(path):
    return ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__")


FILES = {module_name(path): path for path in ROOT.rglob("*.py")}
# These two only point to the others.
MODULES = FILES.keys() - {"samedraw", "samedraw.__main__"}


def imports(module):
    def visit(node):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                yield inner if inner in FILES else node.module
        else:
            for child in ast.iter_child_nodes(node):
                yield from visit(child)

    return set(visit(ast.parse(FILES[module].read_text(encoding="utf-8")))) & MODULES


def layer(module):
    name = module.split(".")[1]
    return name if name in MAY_IMPORT or (ROOT / name).is_dir() else "core"


@pytest.mark.parametrize("name", sorted({layer(module) for module in MODULES}))
def test_a_folder_imports_only_the_layers_below_it(name):
    allowed = {name, *MAY_IMPORT[name]}
    own = [module for module in MODULES if layer(module) == name]
    assert not [(a, b) for a in own for b in imports(a) if layer(b) not in allowed]


def test_no_modules_import_each_other_in_a_circle():
    graph = {module: imports(module) for module in MODULES}
    assert "samedraw.request_body.translate" in graph["samedraw.params"]
    graphlib.TopologicalSorter(graph).prepare()  # A CycleError names the circle.
