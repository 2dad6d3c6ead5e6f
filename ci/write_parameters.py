"""Write what follows from the table in samedraw/params.h: the docs' table and Python's copies.

Run it after changing a parameter: `make build && .venv/bin/python ci/write_parameters.py`.
"""

import json
import re
import textwrap
from pathlib import Path

from samedraw import _C
from samedraw.fields import Field

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "parameters.md"
TYPES = ROOT / "bindings" / "python" / "samedraw" / "_param_types.py"
ROWS = TYPES.with_name("fields.json")
TABLE = re.compile(r"(?<=<!-- Written by ci/write_parameters.py -->\n\n)(\|.*\n)*")

# For each kind of field: the type that it accepts, and the type that it reads back as.
PYTHON_TYPES = {
    "float": ("SupportsFloat", "float"),
    "int": ("SupportsIndex", "int"),
    "bool": ("bool", "bool"),
    "token_ids": ("Iterable[SupportsIndex]", "list[int]"),
    "token_lists": ("Iterable[Iterable[SupportsIndex]]", "list[list[int]]"),
    "prompt_ids": (
        "Iterable[SupportsIndex] | Iterable[Iterable[SupportsIndex]]",
        "list[int] | list[list[int]]",
    ),
    "logit_bias": ("Mapping[int, float]", "dict[int, float]"),
    "logprobs_mode": ("str", "str"),
    "filter_order": ("str | Iterable[str]", "str | list[str]"),
    "repetition_detection": ("Mapping[str, int] | object", "dict[str, int]"),
    "thinking_params": ("Mapping[str, Any]", "dict[str, Any]"),
    "length_penalty": ("Sequence[float]", "tuple[int, float]"),
    "callables": ("Iterable[LogitsProcessor]", "list[LogitsProcessor]"),
}

TYPES_TEMPLATE = '''\
"""The fields of `SamplingParams` for type checkers. Written by ci/write_parameters.py."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, SupportsFloat, SupportsIndex, TypedDict

from torch import Tensor

LogitsProcessor = Callable[[list[int], list[int], Tensor], Tensor]


class Keywords(TypedDict, total=False):
    """What each field accepts. None stands for its default."""

{keywords}

class Attributes:
    """What each field reads back as."""

    __slots__ = ()

{attributes}'''


def table_row(field: Field) -> str:
    default = (
        f"{field.default:g}" if isinstance(field.default, float) else json.dumps(field.default)
    )
    default = {"null": "None", "false": "False", "true": "True"}.get(default, default)
    return f"| `{field.name}` | {default} | {field.allowed} | {field.help} |\n"


def keyword(field: Field) -> str:
    return f"    {field.name}: {PYTHON_TYPES[field.kind][0]} | None\n"


def attribute(field: Field) -> str:
    optional = " | None" if field.default is None else ""
    summary = textwrap.fill(
        f'"""{field.help}"""', 100, initial_indent="    ", subsequent_indent="    "
    )
    return f"    {field.name}: {PYTHON_TYPES[field.kind][1]}{optional}\n{summary}\n"


def current_files() -> dict[Path, str]:
    fields = [Field(*row) for row in _C.fields]
    table = "| Name | Default | Allowed | Effect |\n|---|---|---|---|\n"
    table += "".join(map(table_row, fields))
    page, places = TABLE.subn(lambda _: table, PAGE.read_text(encoding="utf-8"))
    if places != 1:
        raise ValueError(f"{PAGE} must mark one place for the table, and marks {places}")
    types = TYPES_TEMPLATE.format(
        keywords="".join(map(keyword, fields)), attributes="".join(map(attribute, fields))
    )
    rows = ",\n".join(json.dumps(field) for field in fields)
    return {PAGE: page, TYPES: types, ROWS: f"[\n{rows}\n]\n"}


if __name__ == "__main__":
    for path, content in current_files().items():
        path.write_text(content, encoding="utf-8")
