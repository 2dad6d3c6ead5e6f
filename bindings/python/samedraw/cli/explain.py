"""`samedraw explain`: the next token's candidates, stage by stage."""

import argparse
import math
from dataclasses import replace
from typing import Any

from rich.console import Console
from rich.text import Text

from samedraw.cli import prompts, report, terminal
from samedraw.cli.grammar import bitmask_for
from samedraw.cli.job import Request, read_requests
from samedraw.cli.model import CachedSequence, Model, ModelSpec, Vocabulary
from samedraw.cli.terminal import count, escape, percent, prose, quote
from samedraw.explanation import Explanation, Stage, explain


def run(args: argparse.Namespace) -> int:
    spec = ModelSpec.from_args(args)
    given = prompts.read_prompts(args)
    vocabulary = Vocabulary(spec.name)
    requests, options = read_requests(args, given, vocabulary)
    network = Model(spec, vocabulary.size)

    console = terminal.console()
    with terminal.json_results(wanted=args.json) as results:
        for request in requests:
            results.append(_explain(request, options, network, vocabulary, args))
            if not args.json:
                _print(console, request, args.output, results[-1])
    return 0


def _explain(
    request: Request,
    options: dict[str, Any],
    network: Model,
    vocabulary: Vocabulary,
    args: argparse.Namespace,
) -> dict[str, Any]:
    prompt_ids = request.prompt_token_ids
    output_ids = vocabulary.encode_after(prompt_ids, args.output)
    history = prompt_ids + output_ids
    if len(history) >= vocabulary.context:
        raise ValueError(f"the prompt and --output fill the context of {vocabulary.context}")
    watched = [_one_token(vocabulary, history, text) for text in args.token] + args.token_id
    grammar = request.grammar(vocabulary)
    if grammar is not None and not all(map(grammar.accept, output_ids)):
        raise ValueError("--output is not the start of a value that fits the JSON schema")
    text = request.detokenizer(vocabulary)
    text.read(output_ids)
    if text.stop_string is not None:
        raise ValueError(f"--output has the stop string {text.stop_string!r}, so no token follows")
    found = explain(
        CachedSequence(network).next_logits(history),
        request.runner_params(vocabulary),
        prompt_ids,
        output_ids,
        grammar_bitmask=bitmask_for([grammar], vocabulary.size),
        top_n=args.top,
        **options,
    )
    if not request.params.logits_processors:  # Any processor is then the thinking budget.
        found = _renamed(found, "logits_processors", "thinking_token_budget")
    return _data(request, found, watched, vocabulary)


def _renamed(found: Explanation, old: str, new: str) -> Explanation:
    stages = [replace(stage, name=new) if stage.name == old else stage for stage in found.stages]
    return replace(found, stages=stages)


def _one_token(vocabulary: Vocabulary, history: list[int], text: str) -> int:
    token_ids = vocabulary.encode_after(history, text)
    if len(token_ids) != 1:
        pieces = ", ".join(quote(vocabulary.token_bytes(token_id)) for token_id in token_ids)
        raise ValueError(f"--token {quote(text)} is {len(token_ids)} tokens, not one: {pieces}")
    return token_ids[0]


def _data(
    request: Request, found: Explanation, watched: list[int], vocabulary: Vocabulary
) -> dict[str, Any]:
    def token(token_id: int, stage: Stage) -> dict[str, Any]:
        probability = float(stage.probabilities[token_id])
        return report.token_names(token_id, vocabulary) | {"probability": probability}

    def removed(before: Stage, stage: Stage) -> list[dict[str, Any]]:
        return [token(i, before) for i, _ in before.top if stage.logits[i] == -math.inf]

    def outcome(token_id: int) -> dict[str, Any]:
        removed_by = found.removed_by(token_id)
        raw = float(found.stages[0].probabilities[token_id])
        return token(token_id, found.stages[-1]) | {
            "raw_probability": raw,
            "removed_by": removed_by,
        }

    stages = [
        {
            "name": stage.name,
            "num_kept": stage.num_kept,
            "mass": stage.mass,
            "top": [token(token_id, stage) for token_id, _ in stage.top],
            "removed_from_top": removed(before, stage),
        }
        for before, stage in zip([found.stages[0], *found.stages], found.stages, strict=False)
    ]
    return {
        "id": request.prompt.id,
        "prompt": request.prompt.content,
        "params": request.shown_params,
        "stages": stages,
        "tokens": [outcome(token_id) for token_id in watched],
        "drawn": None if found.token_id is None else outcome(found.token_id),
        "error": found.error,
    }


def _print(console: Console, request: Request, output: str, data: dict[str, Any]) -> None:
    terminal.heading(console, request.name)
    heading = [("prompt", prose(request.prompt.text))]
    heading += [("output", prose(output))] if output else []
    heading += [("params", Text(terminal.settings(data["params"]), style="dim"))]
    console.print(terminal.labelled(heading), "")

    table = terminal.table(
        "stage", "kept", "mass", "token", "prob", "", numeric=("kept", "mass", "prob")
    )
    for stage in data["stages"]:
        rows: list[list[str | Text]] = [
            [
                quote(bytes(token["bytes"])),
                percent(token["probability"]),
                terminal.bar(token["probability"], 30),
            ]
            for token in stage["top"]
        ]
        rows += [
            [Text(quote(bytes(token["bytes"])), style="red"), Text("out", style="red")]
            for token in stage["removed_from_top"]
        ]
        first, *others = rows or [[]]
        name = Text(stage["name"], style="bold")
        table.add_row(name, f"{stage['num_kept']:,}", percent(stage["mass"]), *first)
        for row in others:
            table.add_row("", "", "", *row)
        table.add_section()
    console.print(table)
    console.print("\nmass: the model's own probability for the tokens that are kept\n", style="dim")

    for token in data["tokens"]:
        console.print(_outcome_text(token))
    if drawn := data["drawn"]:
        among = count(data["stages"][-1]["num_kept"], "token")
        console.print(
            Text.assemble("Drew ", (quote(bytes(drawn["bytes"])), "bold"), f" from {among}.\n")
        )
    else:
        console.print(f"Nothing was drawn: {escape(data['error'])}.\n", style="red")


def _outcome_text(token: dict[str, Any]) -> Text:
    start = f" (id {token['token_id']}) starts at {token['raw_probability'] * 100:.3g}% and is "
    if token["removed_by"] is None:
        end = (f"kept, at {token['probability'] * 100:.3g}%", "green")
    else:
        end = (f"removed by {token['removed_by']}", "red")
    return Text.assemble((quote(bytes(token["bytes"])), "bold"), start, end, ".")
