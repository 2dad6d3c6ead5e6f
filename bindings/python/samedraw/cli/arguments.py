"""The commands' arguments. Nothing here loads torch, so that --help is quick."""

import argparse
import functools
import os

from samedraw import _check_defaults as check_defaults
from samedraw.bench import SUITES
from samedraw.cli import flags
from samedraw.cli.flags import output_file
from samedraw.request_body.names import COMPLETIONS, STOP_STRINGS

DEFAULT_MAX_TOKENS = 64
DEFAULT_BATCH_SIZE = 16
# Not divided by the number of ranks, because a model's logits can depend on its thread count.
DEFAULT_THREADS = max(1, min(8, (os.cpu_count() or 1) // 4))
_SHARDED = ("rows", "replicated", "vocab")
PARITY_LAYOUTS = ("gather", "merged", *_SHARDED, *(f"{name}-lockstep" for name in _SHARDED))


def add_generate(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [PROMPT ...] [options]"
    parser.epilog = f"--max-tokens is {DEFAULT_MAX_TOKENS} unless a flag or a file sets it."
    _add_model(parser)
    _add_prompts(parser)
    group = parser.add_argument_group("generating")
    group.add_argument(
        "-n",
        *map(flags.flag, COMPLETIONS),
        type=flags.positive_int,
        metavar="N",
        help="completions of each prompt",
    )
    group.add_argument(
        *map(flags.flag, STOP_STRINGS),
        action="extend",
        type=flags.text_list("stop"),
        metavar="TEXT",
        help="end before this text",
    )
    group.add_argument(
        "--dp", type=flags.positive_int, metavar="N", help="share the requests among N processes"
    )
    group.add_argument(
        "--batch-size",
        type=flags.positive_int,
        default=DEFAULT_BATCH_SIZE,
        metavar="N",
        help="requests in progress on each rank (default: %(default)s)",
    )
    group.add_argument(
        "--drafts",
        type=flags.non_negative_int,
        default=0,
        metavar="N",
        help="verify up to N tokens a step, guessed from the text so far or by --draft-model",
    )
    group.add_argument(
        "--draft-model",
        metavar="MODEL",
        help="a smaller model with the same vocabulary, which guesses the --drafts",
    )
    group.add_argument(
        "--batch-processor",
        type=flags.function,
        metavar="MODULE:NAME",
        help="a function that gets each step's edited rows as one tensor, and returns them changed",
    )
    group.add_argument("--json", action="store_true", help="print a JSON array of completions")
    group.add_argument("--quiet", action="store_true", help="show no progress bar")
    flags.add_sampling_arguments(parser)


def add_score(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [TEXT ...] [options]"
    parser.epilog = (
        "A classifier, such as a reward model, needs no labels: its classes are shown. Where a "
        "reward is the logit of token 0, give --label-id 0."
    )
    _add_model(parser)
    _add_prompts(parser, "TEXT")
    group = parser.add_argument_group("scoring")
    _add_tokens(group, "--label", "score this as a continuation, not the text itself")
    group.add_argument(
        "--top", type=flags.non_negative_int, default=0, metavar="N", help="alternatives to show"
    )
    group.add_argument(
        "--temperature", "--temp", type=float, metavar="T", help="divide the logits by T"
    )
    group.add_argument("--json", action="store_true", help="print a JSON array of results")
    flags.add_nan_argument(parser)


def add_explain(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [PROMPT ...] [options]"
    _add_model(parser)
    _add_prompts(parser)
    group = parser.add_argument_group("explaining")
    _add_tokens(group, "--token", "say which stage removed this token")
    group.add_argument(
        "--output",
        default="",
        type=flags.text,
        metavar="TEXT",
        help="what was generated so far, which penalties count apart from the prompt",
    )
    group.add_argument(
        "--top",
        type=flags.non_negative_int,
        default=5,
        metavar="N",
        help="tokens to show at each stage (default: %(default)s)",
    )
    group.add_argument("--json", action="store_true", help="print a JSON array of explanations")
    flags.add_sampling_arguments(parser)


def add_detect(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [TEXT ...] --watermark-key-file FILE [options]"
    add = parser.add_argument
    add("model", metavar="MODEL", help="the name or folder of the model whose tokenizer to use")
    add("texts", nargs="*", default=[], metavar="TEXT", help="completions, without their prompts")
    add(
        "--file",
        metavar="FILE",
        help="JSON records with token_ids or text, as `generate --json` prints, or a .txt file "
        "that is one text; - is stdin",
    )
    add(
        "--threshold",
        type=float,
        default=0.01,
        metavar="P",
        help="flag a text whose p-value is at most this (default: %(default)s)",
    )
    add("--json", action="store_true", help="print a JSON array of results")
    flags.add_watermark_arguments(parser)


def _suite(name: str) -> str:
    if name not in ("all", *SUITES):
        raise argparse.ArgumentTypeError(
            f"choose all, or from {', '.join(SUITES)}, not {name!r}; the other suites run from "
            "samedraw's source folder, as `python benchmarks/cpu.py SUITE`"
        )
    return name


def add_bench(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "suites",
        nargs="*",
        type=_suite,
        metavar="SUITE",
        help=f"all, or some of: {', '.join(SUITES)} (default: workloads)",
    )
    parser.add_argument(
        "--rounds",
        type=flags.positive_int,
        default=21,
        help="timings behind each median (default: %(default)s)",
    )
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="gives the inputs suite its real logits",
    )
    parser.add_argument(
        "--chart",
        type=output_file,
        metavar="FILE",
        help="draw the workloads suite here (needs matplotlib)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of tables")


def add_check(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s TARGET [--against OTHER] [options]"
    parser.epilog = (
        "The exit status is 0 for a pass, 1 for a fault, and 2 if it could not check. An API key "
        "is read from SAMEDRAW_API_KEY, and for --against from SAMEDRAW_AGAINST_API_KEY."
    )
    parser.add_argument("target", metavar="TARGET", help="a server's URL, or a saved run")
    parser.add_argument(
        "--allow-unchecked",
        action="append",
        default=[],
        metavar="CHECK",
        help="pass without this check, such as one that the server refuses; may be repeated",
    )

    add = parser.add_argument_group("comparing").add_argument
    add("--against", metavar="OTHER", help="another URL or saved run, to check and compare with")
    add(
        "--drift",
        type=float,
        default=check_defaults.DRIFT,
        metavar="X",
        help="the most by which logprobs may differ, as a reply's median (default: %(default)s)",
    )
    add("--exact", action="store_true", help="demand the same tokens and the same bits")

    add = parser.add_argument_group("output").add_argument
    add("--save", type=output_file, metavar="FILE", help="keep the target's run, as JSON Lines")
    add("--json", action="store_true", help="print the report as JSON")
    add("--junit", type=output_file, metavar="FILE", help="write it as JUnit XML")
    add("--html", type=output_file, metavar="FILE", help="write it as one self-contained page")
    add("--quiet", action="store_true", help="show no progress bar")

    add = parser.add_argument_group("asking a server").add_argument
    add("--model", metavar="NAME", help="the model to ask for (default: the server's first)")
    add(
        "--engine",
        choices=check_defaults.ENGINES,
        help="for a server that does not say which it is",
    )
    add("--seed", type=int, metavar="N", help="picks the probes (default: a saved run's, or 0)")
    add(
        "--rounds",
        type=flags.positive_int,
        default=1,
        metavar="N",
        help="send N times as many probes, so that statistics find smaller faults",
    )
    add(
        "--concurrency",
        type=flags.positive_int,
        default=check_defaults.CONCURRENCY,
        metavar="N",
        help="the most requests in flight (default: %(default)s)",
    )
    add(
        "--timeout",
        type=float,
        default=check_defaults.TIMEOUT,
        metavar="SECONDS",
        help="the longest that one request may take (default: %(default)g)",
    )


def add_parity(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--ranks",
        "--dp",
        type=flags.positive_int,
        metavar="N",
        help="processes to start (default: one for each GPU, or 2; torchrun starts its own)",
    )
    add(
        "--device",
        action="append",
        choices=("cpu", "cuda"),
        help="may be repeated (default: all that every rank has)",
    )
    add("--layout", action="append", choices=PARITY_LAYOUTS, help="may be repeated (default: all)")
    add("--steps", type=flags.positive_int, default=100, help="default: %(default)s")
    add("--vocab-size", type=flags.positive_int, default=32003, help="default: %(default)s")
    add("--seed", type=int, default=0, help="default: %(default)s")
    add(
        "--timeout",
        type=flags.positive_int,
        default=300,
        help="seconds to wait for a rank (default: %(default)s)",
    )
    add("--json", action="store_true", help="print the results, versions and settings as JSON")
    add("--junit", type=output_file, metavar="FILE", help="write the results as JUnit XML")


def add_info(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def _add_tokens(group: argparse._ArgumentGroup, flag: str, purpose: str) -> None:
    """Add a flag that names tokens by their text, and one that names a token by its id."""
    add = functools.partial(group.add_argument, action="append", default=[])
    add(flag, type=flags.text, metavar="TEXT", help=f"{purpose}; mind the leading space")
    add(f"{flag}-id", type=flags.non_negative_int, metavar="ID", help="the same for a token id")


def _add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face model's name or folder")
    group = parser.add_argument_group("running the model")
    group.add_argument("--device", default="cpu", help="cpu (the default), cuda or cuda:N")
    group.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="of the weights (default: float32 on the CPU, else as saved)",
    )
    group.add_argument(
        "--threads",
        type=flags.positive_int,
        metavar="N",
        default=DEFAULT_THREADS,
        help="CPU threads of each rank; a model's logits can depend on it (default: %(default)s)",
    )


def _add_prompts(parser: argparse.ArgumentParser, noun: str = "PROMPT") -> None:
    parser.add_argument(
        "texts", nargs="*", default=[], metavar=noun, help="one or more, each in quotes"
    )
    group = parser.add_argument_group("input")
    group.add_argument(
        "--prompts",
        "--file",
        metavar="FILE",
        help="JSON Lines, a JSON array, or a .txt file with one on each line; - is stdin",
    )
    group.add_argument(
        "--ignore-field",
        action="append",
        default=[],
        metavar="NAME",
        help="skip this field of the files, such as a column of your own",
    )
    group.add_argument("--chat", action="store_true", help="send each as a user's chat message")
    group.add_argument("--system", metavar="TEXT", help="a system message; implies --chat")
