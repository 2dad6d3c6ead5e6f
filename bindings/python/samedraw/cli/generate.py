"""`samedraw generate`: completions from a Hugging Face model, on one rank or several."""

import argparse
import os
import sys
import time

import samedraw
from samedraw.cli import prompts, ranks, report, terminal
from samedraw.cli.arguments import DEFAULT_MAX_TOKENS
from samedraw.cli.drafts import check_draft_model
from samedraw.cli.engine import Completion, Engine
from samedraw.cli.job import Job, Request, read_requests
from samedraw.cli.model import ModelSpec, Vocabulary
from samedraw.cli.terminal import count, escape
from samedraw.dp.launch import under_torchrun
from samedraw.params import is_greedy


def run(args: argparse.Namespace) -> int:
    if not under_torchrun():
        job, vocabulary = _make_job(args)
        with ranks.local_ranks(job, vocabulary, args.dp or 1) as engine:
            return _generate_and_report(engine, args)

    with ranks.torchrun_rank(lambda: _make_job(args)[0], args.device) as own_engine:
        if own_engine is None:
            return 0  # Rank 0 reports why. A failure here could get it killed before it does.
        if os.environ["RANK"] == "0":
            return _generate_and_report(own_engine, args)
        _generate(own_engine, quiet=True)
    return 0


def _make_job(args: argparse.Namespace) -> tuple[Job, Vocabulary]:
    if under_torchrun() and args.dp not in (None, int(os.environ["WORLD_SIZE"])):
        raise ValueError(f"--dp {args.dp} differs from torchrun's {os.environ['WORLD_SIZE']} ranks")
    if args.draft_model is not None and args.drafts == 0:
        raise ValueError("--draft-model needs --drafts, the number of tokens to guess each step")
    spec = ModelSpec.from_args(args)
    given = prompts.read_prompts(args)
    vocabulary = Vocabulary(spec.name)
    if args.draft_model is not None:
        check_draft_model(args.draft_model, vocabulary)
    requests, options = read_requests(args, given, vocabulary, DEFAULT_MAX_TOKENS)
    if "watermark" in options:
        _check_markable(requests)
    job = Job(
        spec,
        requests,
        options,
        args.batch_size,
        args.drafts,
        args.draft_model,
        args.batch_processor,
    )
    return job, vocabulary


def _check_markable(requests: list[Request]) -> None:
    for request in requests:
        params = request.params
        if params.watermark and is_greedy(params) and not request.settings.prompt_only:
            raise ValueError(
                f"{request.prompt.place}: a greedy completion cannot carry a watermark; give it a "
                'temperature, or opt it out with --no-watermark or "watermark": false'
            )


def _generate_and_report(engine: Engine, args: argparse.Namespace) -> int:
    """Generate, and print the completions that have finished, even after Ctrl-C or an error."""
    start = time.perf_counter()
    try:
        _generate(engine, quiet=args.quiet)
    finally:
        if finished := [completion for completion in engine.completions if completion.is_whole]:
            _report(finished, engine, time.perf_counter() - start, args)
    return 1 if any(completion.error is not None for completion in finished) else 0


def _generate(engine: Engine, *, quiet: bool) -> None:
    def tokens_expected() -> int:
        return sum(
            len(c.token_ids) if c.finish_reason else c.request.params.max_tokens or 0
            for c in engine.completions
        )

    with terminal.progress_bar(quiet=quiet) as progress:
        task = progress.add_task("tokens", total=tokens_expected())
        for lists in engine.steps():
            progress.advance(task, sum(map(len, lists.sampled_token_ids)))
            if any(lists.finish_reasons) and not progress.disable:
                progress.update(task, total=tokens_expected())


def _report(
    completions: list[Completion], engine: Engine, seconds: float, args: argparse.Namespace
) -> None:
    vocabulary = engine.vocabulary
    if args.json:
        terminal.print_json([report.completion_data(c, vocabulary) for c in completions])
    else:
        console = terminal.console()
        for completion in completions:
            report.print_completion(console, completion, vocabulary)
        tokens = count(sum(len(c.token_ids) for c in completions), "token")
        device = samedraw.info()["isa"] if engine.device.type == "cpu" else engine.device.type
        where = f"{count(engine.num_ranks, 'rank')} ({device})"
        totals = f"{tokens} in {seconds:.1f} s on {where}, {report.sampling_time(engine)}"
        console.print(totals, style="dim")
    for completion in completions:
        if completion.error is not None:
            message = escape(f"{completion.request.prompt.place}: {completion.error}")
            print(f"samedraw: error: {message}", file=sys.stderr)
    if len(completions) < (total := len(engine.completions)):
        print(f"samedraw: stopped after {len(completions)} of {total} completions", file=sys.stderr)
