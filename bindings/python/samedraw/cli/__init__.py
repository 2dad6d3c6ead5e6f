"""The `samedraw` command. Each subcommand is a module with `run`, imported only if it is run."""

import argparse
import difflib
import importlib
import io
import os
import re
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

import samedraw
from samedraw.cli import arguments

# Each command's description and arguments. Its code is the module of the same name.
COMMANDS = {
    "generate": ("Generate text with a Hugging Face model.", arguments.add_generate),
    "score": ("Score a text, or the labels that could follow it.", arguments.add_score),
    "explain": ("Show what each sampling stage does to the next token.", arguments.add_explain),
    "detect": ("Test texts for a watermark.", arguments.add_detect),
    "bench": ("Time the sampler against one read of the logits.", arguments.add_bench),
    "check": ("Check a running server, or compare two.", arguments.add_check),
    "parity": ("Check every layout and device against one CPU rank.", arguments.add_parity),
    "info": ("Show the versions, instruction set and GPU support.", arguments.add_info),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message} (see `{self.prog} --help`)")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> NoReturn:
        print(samedraw.__version__)  # Read only now, since that loads torch.
        parser.exit()


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status."""
    return report_errors(lambda: _dispatch(list(sys.argv[1:] if argv is None else argv)))


def report_errors(action: Callable[[], int]) -> int:
    """Run `action`, turning any failure into one line on stderr and an exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = action()
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if os.environ.get("SAMEDRAW_TRACEBACK") == "1":
            raise
        from samedraw.cli.terminal import escape  # Here, because rich would slow --help.

        cause = " ".join(str(error).split()) or type(error).__name__
        print(f"samedraw: error: {escape(cause)}", file=sys.stderr)
        return 2 if isinstance(error, ValueError | TypeError) else 1
    return status


def _dispatch(argv: list[str]) -> int:
    if argv[:1] == ["--"]:  # This ends torchrun's options, and some versions pass it on.
        argv = argv[1:]
    overview = _Parser(prog="samedraw", description="Exact, fast sampling for language models.")
    overview.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = overview.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (description, _) in COMMANDS.items():
        commands.add_parser(name, help=description)
    name = overview.parse_args(argv[:1] or ["--help"]).command

    description, add_arguments = COMMANDS[name]
    parser = _Parser(prog=f"samedraw {name}", description=description, allow_abbrev=False)
    add_arguments(parser)
    given = _with_hyphens(argv[1:])
    if any(re.match("--watermark(=|ing=|(-second)?-key(=|$))", arg) for arg in given):
        parser.error("a watermark's key goes in a file, named by --watermark-key-file")
    args, unknown = parser.parse_known_intermixed_args(given)
    if unknown:
        flags = re.findall(r"--[\w-]+", parser.format_help())
        flag = unknown[0].partition("=")[0]  # Without its value, which may be a key.
        nearest = difflib.get_close_matches(flag, flags, n=1, cutoff=0.7)
        hint = f"; did you mean {nearest[0]}?" if nearest else ""
        parser.error(f"unknown argument {flag!r}{hint}")
    return int(importlib.import_module(f"{__name__}.{name}").run(args))


def _with_hyphens(argv: list[str]) -> list[str]:
    """Accept --top_p for --top-p, since that is how the parameter is spelled everywhere else."""
    end = argv.index("--") if "--" in argv else len(argv)
    flag = re.compile(r"^--\w+(?==|$)")
    return [flag.sub(lambda m: m[0].replace("_", "-"), arg) for arg in argv[:end]] + argv[end:]
