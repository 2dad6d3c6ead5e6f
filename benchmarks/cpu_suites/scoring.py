"""What scoring costs in time and memory, with and without a gradient."""

import argparse
import importlib
import importlib.util
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from samedraw import dp
from samedraw.bench.report import Cell, Table
from samedraw.bench.timing import micros
from samedraw.bench.workloads import make_logits
from samedraw.dp.launch import LocalRanks, Rank
from samedraw.scoring import score, score_hidden

VOCAB_SIZE = 151_936
# PyTorch's path holds 22 bytes for each logit, so it cannot take as many rows as the others.
MOST_GRADIENT_ROWS = 512
# As many ids as top-k distillation names at each position.
NAMED_IDS = 64

Way = Callable[[], object]
Forward = Callable[[], Sequence[Tensor]]
Pair = tuple[Tensor, Tensor]


def _status_mib(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def _measure(way: Way) -> tuple[float, float | None]:
    """Microseconds, and how far the process's resident memory rose. Only Linux tells that."""
    try:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    except OSError:
        return micros(way), None
    before = _status_mib("VmRSS")
    return micros(way), _status_mib("VmHWM") - before


def _compare(title: str, ways: dict[str, Way], count: int, rounds: int, given: float = 0) -> Table:
    """The ways take turns. `given` is the MiB of the results that every one must make."""
    runs = list(zip(*([*map(_measure, ways.values())] for _ in range(rounds)), strict=True))
    times = [statistics.median(took for took, _ in own) for own in runs]
    rows: list[list[Cell]] = []
    for name, took, own in zip(ways, times, runs, strict=True):
        peaks = [peak - given for _, peak in own if peak is not None]
        rows.append([name, took / count, took / times[0], max(peaks, default=None)])
    return Table(title, ["way", "µs a row", "time, as a multiple", "MiB added"], rows)


def _rollout(count: int) -> Pair:
    """Logits, and tokens that were drawn from them."""
    distinct = make_logits(64, VOCAB_SIZE)
    drawn = torch.multinomial(
        distinct.float().softmax(-1), 1, generator=torch.Generator().manual_seed(0)
    )
    logits, tokens = (one.repeat(-(-count // 64), 1)[:count] for one in (distinct, drawn))
    return logits, tokens[:, 0]


def _from_trl(name: str) -> Callable[..., Any] | None:
    if not importlib.util.find_spec("trl"):
        return None
    function: Callable[..., Any] = getattr(importlib.import_module("trl.trainer.utils"), name)
    return function


def scoring(args: argparse.Namespace) -> Table:
    """`score` against log_softmax and gather, and against TRL."""
    logits, tokens = _rollout(args.score_rows)

    def by_torch(dtype: torch.dtype) -> Way:
        return lambda: logits.log_softmax(-1, dtype=dtype).gather(1, tokens[:, None])

    ways = {
        "samedraw.score, with ranks and entropy": lambda: score(logits, tokens),
        "log_softmax in fp32, and gather": by_torch(torch.float32),
        "log_softmax in bf16, and gather": by_torch(torch.bfloat16),
    }
    if by_trl := _from_trl("selective_log_softmax"):
        ways["TRL, in bf16"] = lambda: by_trl(logits, tokens)
    title = f"Scoring {len(logits):,} rows of {VOCAB_SIZE:,} bf16 logits"
    return _compare(title, ways, len(logits), 3)


def _in_fp32(logits: Tensor, tokens: Tensor) -> Pair:
    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    return logprobs.gather(1, tokens[:, None])[:, 0], -(logprobs.exp() * logprobs).sum(-1)


def _both_passes(forward: Forward, sources: Sequence[Tensor]) -> Way:
    return lambda: torch.autograd.grad(sum(part.mean() for part in forward()), sources)  # type: ignore[arg-type]


def _by_samedraw(logits: Tensor, tokens: Tensor, named: Tensor | None = None) -> list[Tensor]:
    scores = score(logits, tokens, named_token_ids=named)
    parts = scores.logprobs, scores.entropy, scores.named_logprobs
    return [part for part in parts if part is not None]


def _compare_gradients(logits: Tensor, forwards: dict[str, Forward], rounds: int) -> Table:
    logits.requires_grad_()
    ways = {name: _both_passes(forward, [logits]) for name, forward in forwards.items()}
    title = (
        f"Logprobs, entropy and their gradient for {len(logits):,} rows of {VOCAB_SIZE:,} bf16 "
        "logits. Memory is beyond the logits and their gradient"
    )
    return _compare(title, ways, len(logits), rounds, logits.nbytes / 2**20)


def gradient(args: argparse.Namespace) -> Table:
    """Logprobs and entropy, forward and backward, against PyTorch and TRL."""
    logits, tokens = _rollout(min(args.score_rows, MOST_GRADIENT_ROWS))
    forwards: dict[str, Forward] = {
        "samedraw.score": lambda: _by_samedraw(logits, tokens),
        "log_softmax in fp32": lambda: _in_fp32(logits, tokens),
    }
    if by_trl := _from_trl("selective_log_softmax_and_entropy"):
        forwards["TRL, in bf16"] = lambda: by_trl(logits, tokens)
    return _compare_gradients(logits, forwards, 3)


def named_ids(args: argparse.Namespace) -> Table:
    """What each row's own named ids add to both passes.

    This is apart from `gradient`, whose other ways free so much memory that they slow the next.
    """
    logits, tokens = _rollout(min(args.score_rows, MOST_GRADIENT_ROWS))
    likeliest = logits.topk(NAMED_IDS).indices
    forwards: dict[str, Forward] = {
        "samedraw.score": lambda: _by_samedraw(logits, tokens),
        f"with {NAMED_IDS} ids a row": lambda: _by_samedraw(logits, tokens, likeliest),
    }
    return _compare_gradients(logits, forwards, 15)


def _layer(args: argparse.Namespace, columns: int) -> tuple[Tensor, Tensor, Tensor]:
    """Hidden states, so many rows of an output layer, and tokens of the whole vocabulary."""
    random, dtype = torch.Generator().manual_seed(0), getattr(torch, args.hidden_dtype)
    states = torch.randn(args.score_rows, args.hidden_size, generator=random).to(dtype)
    tokens = torch.randint(VOCAB_SIZE, [args.score_rows], generator=random)
    weight = torch.randn(columns, args.hidden_size, generator=random)
    weight = weight.mul_(3 / args.hidden_size**0.5).to(dtype)
    return states.requires_grad_(), weight.requires_grad_(), tokens


def _layer_title(args: argparse.Namespace) -> str:
    return (
        f"Logprobs and their gradients for {args.score_rows:,} hidden states of "
        f"{args.hidden_size:,} {args.hidden_dtype} values, and a vocabulary of {VOCAB_SIZE:,}. "
        "Memory includes the gradients"
    )


def hidden(args: argparse.Namespace) -> Table:
    """`score_hidden` against an output layer and log_softmax, forward and backward."""
    states, weight, tokens = _layer(args, VOCAB_SIZE)
    half = tokens.masked_fill(torch.arange(len(tokens)) % 2 == 1, -100)

    def plain() -> list[Tensor]:
        logprobs = (states @ weight.T).log_softmax(-1, dtype=torch.float32)
        return [logprobs.gather(1, tokens[:, None])]

    forwards = {
        "samedraw.score_hidden": lambda: [score_hidden(states, weight, tokens).logprobs],
        "linear, and log_softmax in fp32": plain,
        "samedraw.score_hidden, half ignored": lambda: [
            score_hidden(states, weight, half).logprobs
        ],
    }
    ways = {name: _both_passes(forward, [states, weight]) for name, forward in forwards.items()}
    return _compare(_layer_title(args), ways, len(tokens), 1)


def _peak_on_a_rank(rank: Rank, args: argparse.Namespace) -> float | None:
    rank.join_group("gloo")
    torch.set_num_threads(1)
    states, weight, tokens = _layer(args, VOCAB_SIZE // rank.size)

    def forward() -> list[Tensor]:
        return [dp.score_hidden(states, weight, tokens, vocab_size=VOCAB_SIZE).logprobs]

    return _measure(_both_passes(forward, [states, weight]))[1]


def hidden_on_ranks(args: argparse.Namespace) -> Table:
    """The memory that `dp.score_hidden` takes on each rank, when one and two share the layer."""
    layer = {name: getattr(args, name) for name in ("score_rows", "hidden_size", "hidden_dtype")}
    peaks = {}
    for size in 1, 2:
        with LocalRanks(size) as ranks:
            ranks.call(_peak_on_a_rank, argparse.Namespace(**layer))
            measured = [peak for peak in ranks.results() if peak is not None]
        peaks[size] = max(measured, default=None)
    rows: list[list[Cell]] = [
        [str(size), peak, peak / peaks[1] if peak and peaks[1] else None]
        for size, peak in peaks.items()
    ]
    return Table(
        _layer_title(args), ["ranks", "MiB added on each", "as a share of one rank's"], rows
    )
