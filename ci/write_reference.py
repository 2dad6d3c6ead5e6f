"""Write docs/reference/ from the Python docstrings and the public C++ headers.

With --check it writes nothing, and fails if a page is out of date. Either way it fails if a public
Python name has no docstring.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import griffe
import tree_sitter
import tree_sitter_cpp

ROOT = Path(__file__).parents[1]
PAGES = ROOT / "docs" / "reference"
INCLUDE = ROOT / "include"
MODULES = (
    "samedraw",
    "samedraw.check",
    "samedraw.dp",
    "samedraw.text",
    "samedraw.transformers",
    "samedraw.vllm",
)
ALIASES = (
    "runner.TokenIds",
    "runner.Drafts",
    "runner.DraftCounts",
    "lists.FinishReason",
    "dp.group.AnyGroup",
    "dp.outputs.ReqIdsPerRank",
    "dp.sharded_runner.Layout",
    "transformers.loop.RowParams",
)

PYTHON_START = """\
# Python reference

<!-- Written by ci/write_reference.py from the docstrings. -->

These are the public names. [Parameters](../parameters.md) has the fields of `SamplingParams`."""

CPP_START = """\
# C++ reference

<!-- Written by ci/write_reference.py from the headers. -->

These are the declarations of the public headers, without bodies and private members. Where a header
has a table as a macro, you see what it expands to.
[C++](../cpp.md) shows how to use them, and [Parameters](../parameters.md) describes the members of
`SamplingParams`."""


def python_page() -> str:
    package = griffe.load("samedraw", search_paths=[ROOT / "bindings" / "python"])
    parts = [PYTHON_START]
    for path in MODULES:
        module = package.modules_collection[path]
        parts += [f"## `{path}`", *description(module)]
        for name in map(str, module.exports):
            if f"{path}.{name}" not in MODULES:
                parts += [f"### `{name}`", *python_object(module[name])]
    aliases = "".join(f"{package[path].name} = {package[path].value}\n" for path in ALIASES)
    parts += ["## Other types in these signatures", f"```py\n{aliases}```"]
    parts += ["### `Stage`", *python_object(package["explanation.Stage"])]
    return "\n\n".join(parts) + "\n"


def python_object(item: griffe.Object) -> Iterator[str]:
    if item.is_attribute:
        yield from description(item)
        return
    decorators = item.labels & {"classmethod", "staticmethod"}
    yield "```py\n" + "".join(f"@{name}\n" for name in decorators) + signature(item) + "\n```"
    yield from description(item)
    members = [member for name, member in item.members.items() if not name.startswith("_")]
    methods = [member for member in members if member.is_function]
    # An override that only wraps its base's method is described there.
    attributes = [m for m in members if m.is_attribute and not is_wrapper(m)]
    if attributes:
        yield attribute_table(attributes)
    for method in methods:
        yield f"#### `{item.name}.{method.name}`"
        yield from python_object(method)


def is_wrapper(attribute: griffe.Attribute) -> bool:
    return str(attribute.value).endswith(f".{attribute.name})") and not attribute.docstring


def signature(item: griffe.Class | griffe.Function) -> str:
    start, end = f"def {item.name}", ""
    if item.is_class:
        bases = ", ".join(str(base) for base in item.bases if "._" not in base.canonical_path)
        start = f"class {item.name}"
        if not has_public_constructor(item):
            return f"{start}({bases})" if bases else start
        end = f"  # derived from {bases}" if bases else ""
    elif item.returns is not None:
        end = f" -> {item.returns}"
    arguments = list(parameters(item))
    if len(line := f"{start}({', '.join(arguments)}){end}") <= 100:
        return line
    return start + "(\n" + "".join(f"    {argument},\n" for argument in arguments) + f"){end}"


def has_public_constructor(item: griffe.Class) -> bool:
    """False for plain data, whose fields are listed, and for what only the extension makes."""
    is_own = "__init__" in item.members and "dataclass" not in item.labels
    return is_own and not any(str(p.annotation).startswith("_C.") for p in item.parameters)


def parameters(item: griffe.Class | griffe.Function) -> Iterator[str]:
    kinds = griffe.ParameterKind
    only_keywords = False
    for parameter in item.parameters:
        if parameter.name in ("self", "cls"):
            continue
        stars = {kinds.var_positional: "*", kinds.var_keyword: "**"}.get(parameter.kind, "")
        if parameter.kind is kinds.keyword_only and not only_keywords:
            yield "*"
        only_keywords |= bool(stars) or parameter.kind is kinds.keyword_only
        default = "" if stars or parameter.default is None else f" = {parameter.default}"
        yield f"{stars}{parameter.name}: {parameter.annotation}{default}"


def description(item: griffe.Object) -> Iterator[str]:
    if not item.docstring:
        sys.exit(f"{item.canonical_path} is public, and needs a docstring")
    for section in item.docstring.parse("google", warnings=False):
        if section.kind is griffe.DocstringSectionKind.text:
            yield section.value
        elif section.kind is griffe.DocstringSectionKind.parameters:
            yield "\n".join(f"- `{p.name}`: {one_line(p.description)}" for p in section.value)
        else:
            sys.exit(f"{item.canonical_path}: a {section.kind.value} section cannot be shown")


def attribute_table(attributes: list[griffe.Attribute]) -> str:
    lines = ["| Attribute | Type | Meaning |", "|---|---|---|"]
    for item in attributes:
        kind = f"`{item.annotation}`" if item.annotation else ""
        cells = (f"`{item.name}`", kind, one_line(" ".join(description(item))))
        lines.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    return "\n".join(lines)


def one_line(text: str) -> str:
    return " ".join(text.split())


def cpp_page() -> str:
    headers = sorted(INCLUDE.rglob("*.h"))
    sources = [path.read_text(encoding="utf-8") for path in headers]
    parser = tree_sitter.Parser(tree_sitter.Language(tree_sitter_cpp.language()))
    parts = [CPP_START]
    for path, source, code in zip(headers, sources, preprocessed(sources), strict=True):
        name = path.relative_to(INCLUDE).as_posix()
        root = parser.parse(code.encode()).root_node
        if "(ERROR" in str(root):  # Not has_error, which a default argument of {} sets.
            sys.exit(f"{name} cannot be parsed")
        summary = re.sub(r"(?m)^// ?", "", source.partition("#pragma once")[0]).strip()
        parts += [f"## `<{name}>`", re.sub(r"<[\w/.]+>", r"`\g<0>`", summary)]
        for namespace in root.children:
            if namespace.type == "namespace_definition":
                parts.append(f"```cpp\n{formatted(declarations(namespace))}```")
    return "\n\n".join(filter(None, parts)) + "\n"


def preprocessed(sources: list[str]) -> list[str]:
    """Each header with its comments, with macros expanded, and without what it includes."""
    divider = "\nNEXT_HEADER\n"
    text = re.sub(r"(?m)^#(include|pragma once).*|\b__extension__ ", "", divider.join(sources))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "all.h")
        path.write_text(text, encoding="utf-8")
        code = run("c++", "-E", "-C", "-nostdinc", "-w", "-xc++", "-imacros", path, path)
    return re.sub(r"(?m)^# \d+ .*", "", code).split(divider)


def declarations(node: tree_sitter.Node) -> str:
    """The node's source, without function bodies, private members and comments on macros."""
    source, start = node.text, node.start_byte
    pieces, position, is_private = [], start, False
    for child in node.children:
        if child.type == "access_specifier":
            is_private = child.text == b"private"
        gap = source[position - start : child.start_byte - start].decode()
        position = child.end_byte
        if node.type == "function_definition" and child.type == "compound_statement":
            pieces.append(";")
        elif child.type == "}" or not (is_private or is_left_out(child)):
            pieces += [gap, declarations(child)]
    return "".join(pieces) if node.children else source.decode()


def is_left_out(node: tree_sitter.Node) -> bool:
    if node.type != "comment":
        return node.type in ("field_initializer_list", "static_assert_declaration")
    # A comment with nothing directly after or beside it belonged to a macro.
    before, after = node.prev_sibling, node.next_sibling
    if before is not None and before.end_point.row == node.start_point.row:
        return False
    return after is None or after.start_point.row > node.end_point.row + 1 or is_left_out(after)


def formatted(code: str) -> str:
    tool = Path(sys.executable).with_name("clang-format")
    return run(tool, f"--style=file:{ROOT / '.clang-format'}", text=code + "\n")


def run(*command: str | Path, text: str = "") -> str:
    return subprocess.check_output(command, input=text, encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if a page is out of date")
    only_check = parser.parse_args().check
    for name, page in {"python.md": python_page(), "cpp.md": cpp_page()}.items():
        path = PAGES / name
        if not only_check:
            path.write_text(page, encoding="utf-8")
        elif not path.exists() or path.read_text(encoding="utf-8") != page:
            sys.exit(f"{path.relative_to(ROOT)} is out of date: run make format")


if __name__ == "__main__":
    main()
