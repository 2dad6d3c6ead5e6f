"""A flag for every sampling parameter, made from `FIELDS`, and the types of flags' values."""

import argparse
import json
import os
import pkgutil
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from samedraw.cli.files import read_object
from samedraw.fields import FIELDS, Field
from samedraw.request_body.layers import as_text_list
from samedraw.request_body.names import RENAMED, TRANSLATED

_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\"}


def text(value: str) -> str:
    r"""Text in which \n, \r and \t stand for characters that are hard to type in a shell."""
    return re.sub(r"\\([nrt\\])", lambda match: _ESCAPES[match[1]], value)


def text_list(name: str) -> Callable[[str], list[str]]:
    """The type of a flag that takes one text, or a JSON list of them."""

    def read(value: str) -> list[str]:
        found = as_text_list(name, value)
        return [text(value)] if found == [value] or not value else found

    read.__name__ = "text"  # argparse names the type in its complaint.
    return read


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def positive_int(value: str) -> int:
    return _int_from(1, value)


def non_negative_int(value: str) -> int:
    return _int_from(0, value)


def _int_from(least: int, value: str) -> int:
    if not value.strip().isdecimal() or int(value) < least:
        raise argparse.ArgumentTypeError(f"expected an integer, {least} or more, got {value!r}")
    return int(value)


def function(value: str) -> Callable[..., Any]:
    """The type of a function that is named as MODULE:NAME."""
    try:
        found: Callable[..., Any] = pkgutil.resolve_name(value)
    except (ImportError, AttributeError, ValueError) as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if not callable(found):
        raise argparse.ArgumentTypeError(f"expected a function as MODULE:NAME, got {value!r}")
    return found


def output_file(value: str) -> Path:
    """The type of a file to write. A bad one is refused now, and not once the work is done."""
    path = Path(value)
    place = path if path.exists() else path.parent
    if path.is_dir() or not (path.parent.is_dir() and os.access(place, os.W_OK)):
        raise argparse.ArgumentTypeError(f"cannot write a file at {value!r}")
    return path


def _items(value: str) -> list[str]:
    return value.replace(",", " ").split()


def _ids(value: str) -> list[int]:
    return [int(item) for item in _items(value)]


def _pairs(value: str) -> list[list[str]]:
    return [re.split("[=:]", item) for item in _items(value)]


def _named_numbers(value: str) -> dict[str, Any]:
    """Read NAME=X pairs. A value is true, false or a number, even one like .5 that JSON lacks."""
    return {
        name: json.loads(item) if item.isalnum() else float(item) for name, item in _pairs(value)
    }


def _filter_order(value: str) -> str | list[str]:
    return value if value in ("llama.cpp", "transformers") else _items(value)


def _schema(value: str) -> Any:
    try:
        return json.loads(value) if value.lstrip().startswith("{") else read_object(value)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


# How each kind of field is typed: its placeholder, an example, and how to read it.
_FORMS: dict[str, tuple[str, str, Callable[[str], Any]]] = {
    "float": ("X", "0.5", float),
    "int": ("N", "5", int),
    "token_ids": ("ID,...", "11,12", _ids),
    "prompt_ids": ("ID,...", "11,12", _ids),
    "token_lists": ("ID,...;...", "11,12;13", lambda v: [_ids(part) for part in v.split(";")]),
    "logit_bias": ("ID=X,...", "11=2.5,12=-inf", lambda v: [[i, float(x)] for i, x in _pairs(v)]),
    "logprobs_mode": ("MODE", "raw_logits", str),
    "filter_order": ("ORDER", "top_k,temperature", _filter_order),
    "repetition_detection": ("NAME=N,...", "max_pattern_size=8,min_count=3", _named_numbers),
    "thinking_params": ("NAME=X,...", "temperature=0.6,top_k=20", _named_numbers),
    "length_penalty": ("START,FACTOR", "20,1.1", lambda v: [*map(json.loads, _items(v))]),
    "samplers": ("CHAIN", "'top_k;temperature'", str),
    "sequence_bias": ("JSON", "[[[11], 2.5]]", json.loads),
    "callables": (
        "MODULE:NAME,...",
        "my_module:my_function",
        lambda v: [*map(function, _items(v))],
    ),
}


def add_sampling_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling parameters (lists and maps may also be JSON)")
    group.add_argument(
        "--params",
        metavar="FILE",
        help="a JSON request body or generation_config.json; flags override it",
    )
    for field in FIELDS.values():
        names = [field.name, *(name for name in RENAMED if RENAMED[name] == field.name)]
        _add(group, names, field.kind, _help(field))

    group = parser.add_argument_group("sampling parameters as text")
    for name, help_text in (
        ("bad_words", "ban this text's usual tokens, not every spelling; repeat the flag for more"),
        ("dry_sequence_breakers", "tokens with this text end a repeat for DRY"),
    ):
        read = text_list(name)
        group.add_argument(flag(name), action="extend", type=read, metavar="TEXT", help=help_text)
    for name, help_text in (
        ("think_start", "opens thinking (default: <think>, if that is one token)"),
        ("think_end", "closes thinking (default: </think>, likewise)"),
        ("think_closing", "forced ahead of the end marker when the budget runs out"),
    ):
        group.add_argument(flag(name), type=text, metavar="TEXT", help=help_text)
    group.add_argument(
        "--json-schema",
        type=_schema,
        metavar="SCHEMA",
        help="write JSON that fits this schema, given as JSON or as a file; needs xgrammar",
    )

    add_nan_argument(parser)
    add_watermark_arguments(parser)

    group = parser.add_argument_group("other engines' parameters, read as in a request body")
    for name, kind in TRANSLATED.items():
        if kind != "texts":
            _add(group, [name], kind, None)


def add_nan_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--on-nan",
        choices=("fail", "mask"),
        help="whether a NaN logit is an error, or its token is left out (default: fail)",
    )


def add_watermark_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("watermark")
    group.add_argument(
        "--watermark-key-file",
        metavar="FILE",
        help="holds the secret key: decimal for vllm, hexadecimal for sglang; - is stdin",
    )
    group.add_argument(
        "--watermark-scheme", choices=("vllm", "sglang"), help="whose to match (default: vllm)"
    )
    group.add_argument(
        "--watermark-context-width",
        type=positive_int,
        metavar="N",
        help="tokens that the noise depends on (default: 4)",
    )
    group.add_argument(
        "--watermark-second-key-file", metavar="FILE", help="turns on sglang's scheme of two keys"
    )
    group.add_argument(
        "--watermark-alpha",
        type=float,
        metavar="P",
        help="for vllm, turns on its scheme of two keys, and is the chance of the second (0.1 in "
        "vLLM); for sglang, the chance of the first (default: 0.5)",
    )
    group.add_argument(
        "--watermark-max-probability",
        type=float,
        metavar="P",
        help="leave a token unmarked where the likeliest one is likelier than this",
    )


def given_settings(args: argparse.Namespace) -> dict[str, Any]:
    """The flags that were given, as a request body."""
    names = (*FIELDS, *TRANSLATED, "n", "stop", "json_schema")
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}


def _add(
    group: argparse._ArgumentGroup, names: list[str], kind: str, help_text: str | None
) -> None:
    if kind == "bool":
        group.add_argument(*map(flag, names), action=argparse.BooleanOptionalAction, help=help_text)
    else:
        metavar = _FORMS[kind][0]
        group.add_argument(*map(flag, names), type=_reader(kind), metavar=metavar, help=help_text)


def _help(field: Field) -> str:
    words = [field.help]
    if field.kind in ("logprobs_mode", "filter_order"):
        words.append(f"Allowed: {field.allowed}.")
    if field.kind != "bool" and field.default:
        default = f"{field.default:g}" if field.kind == "float" else field.default
        words.append(f"Default: {default}.")
    return " ".join(words).replace("%", "%%")


def _reader(kind: str) -> Callable[[str], Any]:
    _, example, read = _FORMS[kind]

    def reader(value: str) -> Any:
        try:
            return json.loads(value) if value.lstrip().startswith(("[", "{")) else read(value)
        except ValueError:
            message = f"expected a value such as {example}, got {value!r}"
            raise argparse.ArgumentTypeError(message) from None

    return reader
