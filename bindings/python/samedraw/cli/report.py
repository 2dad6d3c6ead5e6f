"""Show completions and per-token logprobs, as tables or as data for JSON."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from samedraw import TokenLogprobs
from samedraw.cli import terminal
from samedraw.cli.engine import Completion, Engine
from samedraw.cli.model import Vocabulary
from samedraw.cli.terminal import count, escape, percent, prose, quote

_MOST_ALTERNATIVES = 20
_FINISHES = {
    "stop": "ended by a stop token",
    "length": "reached the length limit",
    "repetition": "ended by repetition",
}


def token_table(
    token_ids: Sequence[int],
    entries: Sequence[TokenLogprobs | None],
    vocabulary: Vocabulary,
    *,
    are_logits: bool = False,
    heading: str = "token",
) -> Table:
    """A row for each token, with only the columns that some token has a value for."""
    rows = [
        {
            heading: Text(quote(vocabulary.token_bytes(token_id)), style="bold"),
            "id": Text(str(token_id), "dim"),
        }
        | (_cells(entry, vocabulary, are_logits=are_logits) if entry else {})
        for token_id, entry in zip(token_ids, entries, strict=True)
    ]
    numeric = ("id", "logit", "logprob", "prob", "rank", "entropy", "kept")
    order = (heading, *numeric, "alternatives")
    headings = [name for name in order if any(name in row for row in rows)]
    table = terminal.table(*headings, numeric=numeric)
    for row in rows:
        table.add_row(*(row.get(name, "") for name in headings))
    return table


def _cells(
    entry: TokenLogprobs, vocabulary: Vocabulary, *, are_logits: bool
) -> dict[str, RenderableType]:
    def amount(value: float) -> str:
        return f"{value:.4g}" if are_logits else percent(math.exp(value))

    cells: dict[str, RenderableType] = {"rank": Text(f"{entry.rank:,}")}
    cells["logit" if are_logits else "logprob"] = Text(f"{entry.logprob:.4f}")
    if not are_logits:
        probability = math.exp(entry.logprob)
        colour = "green" if probability >= 0.5 else "yellow" if probability >= 0.05 else "red"
        cells["prob"] = Text(percent(probability), style=colour)
    if entry.entropy is not None:
        cells["entropy"] = Text(f"{entry.entropy:.3f}")
    if entry.kept_token_ids is not None:
        cells["kept"] = Text(f"{len(entry.kept_token_ids):,}{'+' if entry.kept_overflow else ''}")

    others = [pair for pair in entry.top if pair[0] != entry.token_id]
    shown = [(pair, "") for pair in others[:_MOST_ALTERNATIVES]]
    shown += [(pair, "magenta") for pair in entry.named if pair[0] >= 0]  # -1 is padding.
    items = [
        Text.assemble((quote(vocabulary.token_bytes(token_id)), style), " ", (amount(value), "dim"))
        for (token_id, value), style in shown
    ]
    if len(others) > _MOST_ALTERNATIVES:
        items.append(Text(f"and {len(others) - _MOST_ALTERNATIVES:,} more", style="dim"))
    if items:
        cells["alternatives"] = terminal.Flow(items)
    return cells


def token_names(token_id: int, vocabulary: Vocabulary) -> dict[str, Any]:
    """A token's id, text and bytes. A part of a character shows only in the bytes."""
    return {
        "token_id": token_id,
        "token": vocabulary.piece(token_id),
        "bytes": list(vocabulary.token_bytes(token_id)),
    }


def token_data(entry: TokenLogprobs | None, vocabulary: Vocabulary) -> dict[str, Any] | None:
    def pair(token_id: int, logprob: float) -> dict[str, Any]:
        return token_names(token_id, vocabulary) | {"logprob": logprob}

    if entry is None:
        return None
    data = pair(entry.token_id, entry.logprob) | {
        "rank": entry.rank,
        "top": [pair(*item) for item in entry.top],
        "named": [pair(*item) for item in entry.named],
    }
    if entry.entropy is not None:
        data["entropy"] = entry.entropy
    if entry.kept_token_ids is not None:
        data |= {"kept_token_ids": entry.kept_token_ids, "kept_overflow": entry.kept_overflow}
    return data


def completion_data(completion: Completion, vocabulary: Vocabulary) -> dict[str, Any]:
    def listed(entries: Sequence[TokenLogprobs | None] | None) -> list[Any] | None:
        return None if entries is None else [token_data(entry, vocabulary) for entry in entries]

    request = completion.request
    return {
        "id": request.prompt.id,
        "index": request.index,
        "prompt": request.prompt.content,
        "prompt_token_ids": request.prompt_token_ids,
        "params": request.shown_params,
        "text": completion.text,
        "token_ids": completion.token_ids,
        "finish_reason": completion.finish_reason,
        "stop_string": completion.stop_string,
        "error": completion.error,
        "num_nans": completion.num_nans,
        "logprobs": listed(completion.logprobs),
        "prompt_logprobs": listed(completion.prompt_logprobs),
    }


def print_completion(console: Console, completion: Completion, vocabulary: Vocabulary) -> None:
    request = completion.request
    terminal.heading(console, request.name)
    rows = [
        ("prompt", prose(request.prompt.text)),
        ("params", Text(terminal.settings(request.shown_params), style="dim")),
        ("output", prose(completion.text, style="bold")),
        ("", _outcome(completion)),
    ]
    console.print(terminal.labelled(rows))
    for heading, token_ids, entries in (
        ("prompt token", request.prompt_token_ids, completion.prompt_logprobs),
        ("token", completion.token_ids, completion.logprobs),
    ):
        if entries:
            logits = request.params.logprobs_mode.endswith("logits")
            console.print()
            console.print(
                token_table(token_ids, entries, vocabulary, are_logits=logits, heading=heading)
            )
    console.print()


def _outcome(completion: Completion) -> Text:
    notes = [count(len(completion.token_ids), "token")]
    if completion.accepted_drafts:
        notes.append(f"{completion.accepted_drafts:,} from drafts")
    if completion.num_nans:
        notes.append(count(completion.num_nans, "NaN logit"))
    if completion.error is not None:
        return Text(", ".join([*notes, f"failed: {escape(completion.error)}"]), style="red")
    if completion.stop_string is not None:
        notes.append(f"ended by {quote(completion.stop_string)}")
    else:
        notes.append(_FINISHES[str(completion.finish_reason)])
    return Text(", ".join(notes), style="dim")


def sampling_time(engine: Engine) -> str:
    microseconds = statistics.median(engine.sampling_seconds) * 1e6
    return f"{microseconds:,.0f} us per sampling step (median of {len(engine.sampling_seconds):,})"
