"""How each parameter's cost grows with its own size and with the history's length."""

import argparse
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samedraw.bench.report import Cell, Table
from samedraw.bench.timing import micros
from samedraw.bench.workloads import VOCAB_SIZE, make_logits, random_tokens
from samedraw.params import SamplingParams
from samedraw.runner import Runner
from samedraw.watermark import Watermark

_FACTOR = 10
# Growth is flagged at this many times what the job needs. Caches and logarithms stay under it.
_SLACK = 2.5
# A call that takes fewer microseconds than this is mostly noise.
_NOISE = 5
_HISTORY = 3_200
_MARKERS: dict[str, Any] = {"think_start_ids": [VOCAB_SIZE - 2], "think_end_ids": [VOCAB_SIZE - 1]}


def _random(length: int) -> Tensor:
    """Return even ids, so that no id of a parameter's list ends the request."""
    return 2 * random_tokens(length, VOCAB_SIZE // 2 - 1, torch.Generator().manual_seed(0))


def _nearly_one_token(length: int) -> Tensor:
    return (torch.arange(length) == length * 3 // 4).long()


class Case(NamedTuple):
    """A request whose history or whose own size is `n`."""

    fields: Callable[[int], dict[str, Any]]
    usual: int
    in_history: bool
    # Whether a step has to take longer as n grows.
    step_grows: bool
    make_tokens: Callable[[int], Tensor] = _random
    in_prompt: bool = False


def _sized(usual: int, fields: Callable[[int], dict[str, Any]], step_grows: bool = True) -> Case:
    return Case(fields, usual, False, step_grows)


def _over_history(step_grows: bool = False, **fields: Any) -> Case:
    return Case(lambda _n: fields, _HISTORY, True, step_grows)


def _ids(n: int) -> list[int]:
    return list(range(VOCAB_SIZE - 3, 0, -6))[:n]


CASES: dict[str, Case] = {
    "top_k": _sized(1000, lambda n: {"top_k": n, "keep_ties": True}),
    "logprobs": _sized(1000, lambda n: {"logprobs": n}),
    "logprob_token_ids": _sized(1000, lambda n: {"logprob_token_ids": _ids(n)}),
    "kept set": _sized(
        1000, lambda n: {"return_sampling_mask": True, "max_kept_tokens": n, "temperature": 5}
    ),
    "logit_bias": _sized(1000, lambda n: {"logit_bias": dict.fromkeys(_ids(n), 1.0)}),
    "allowed_token_ids": _sized(1000, lambda n: {"allowed_token_ids": _ids(n)}),
    "bad words": _sized(1000, lambda n: {"bad_words_token_ids": [[7, i] for i in _ids(n)]}),
    "stop_token_ids": _sized(1000, lambda n: {"stop_token_ids": _ids(n)}, False),
    "min_tokens": _sized(1000, lambda n: {"stop_token_ids": _ids(n), "min_tokens": 10**6}),
    "begin_suppress_tokens": _sized(1000, lambda n: {"begin_suppress_tokens": _ids(n)}, False),
    "length controls": _sized(
        1000,
        lambda n: {
            "stop_token_ids": _ids(n),
            "min_length": 10**6,
            "exponential_decay_length_penalty": (0, 1.01),
            "forced_bos_token_id": 2,
            "forced_eos_token_id": 3,
            "max_tokens": 10**6,
        },
    ),
    "forced tokens": _sized(1000, lambda n: {"trace_decode_token_ids": _ids(n)}, False),
    "DRY breakers": _sized(
        1000, lambda n: {"dry_multiplier": 1, "dry_breaker_ids": _ids(n)}, False
    ),
    "n-gram exemptions": _sized(
        1000, lambda n: {"no_repeat_ngram_size": 2, "no_repeat_ngram_exempt_ids": _ids(n)}, False
    ),
    "no control": _over_history(seed=1, max_tokens=10**6, ignore_eos=True),
    "filters": _over_history(
        top_p=0.99,
        min_p=1e-4,
        top_n_sigma=6,
        typical_p=0.99,
        epsilon_cutoff=1e-6,
        eta_cutoff=1e-6,
        p_less=True,
        top_h=0.99,
        xtc_probability=0.5,
        xtc_threshold=0.2,
        dynatemp_range=0.3,
        dynatemp_exponent=2,
        filter_order="llama.cpp",
    ),
    "entropy": _over_history(return_entropy=True, logprobs_mode="processed_logprobs"),
    "top_p decay": _over_history(top_p_decay=0.99, top_p_min=0.5, top_p_reset_id=VOCAB_SIZE - 1),
    "thinking budget": _over_history(thinking_token_budget=100, thinking_params={"top_k": 20}),
    "prompt_logprobs": _over_history(
        prompt_logprobs=20, prompt_logprob_start=1, prompt_logprob_token_ids=[1]
    )._replace(in_prompt=True),
    "penalties": _over_history(
        True, repetition_penalty=1.1, frequency_penalty=0.1, presence_penalty=0.1
    ),
    "penalties, last 64": _over_history(repetition_penalty=1.1, penalty_last_n=64),
    "DRY": _over_history(True, dry_multiplier=1, dry_base=1.5),
    "DRY, length 0": _over_history(True, dry_multiplier=1, dry_allowed_length=0),
    "DRY, last 64": _over_history(dry_multiplier=1, dry_penalty_last_n=64),
    "n-gram ban": _over_history(True, no_repeat_ngram_size=3),
    "n-gram ban, size 1": _over_history(True, no_repeat_ngram_size=1),
    "n-gram ban, last 64": _over_history(no_repeat_ngram_size=3, no_repeat_ngram_window=64),
    "repetition_detection": Case(
        lambda n: {
            "repetition_detection": {
                "min_pattern_size": n // 2 - 20,
                "max_pattern_size": n,
                "min_count": 2,
            }
        },
        _HISTORY,
        True,
        True,
        lambda n: torch.cat([_random(n // 8), _nearly_one_token(n - n // 8)]),
    ),
    "watermark": _over_history(True, watermark=True),
    "logits_processors": _over_history(True, logits_processors=[lambda _p, _o, row: row]),
}


def _costs(case: Case, n: int, logits: Tensor, rounds: int) -> dict[str, float]:
    """Return the median microseconds of each call, and the request's bytes."""
    params = SamplingParams(**case.fields(n))
    tokens = case.make_tokens(n if case.in_history else 64).int()
    prompt, output = tokens.tensor_split([len(tokens) - 1 if case.in_prompt else 1])
    watermark = Watermark(key=7, scheme="sglang") if "watermark" in case.fields(n) else None
    runner = Runner(VOCAB_SIZE, 1, seed=0, watermark=watermark, **_MARKERS)
    empty = runner.memory_bytes()
    samples = []
    for req_id in map(str, range(rounds)):
        add = micros(runner.add_request, req_id, prompt, params, () if case.in_prompt else output)
        held = runner.memory_bytes() - empty
        runner.truncate(req_id, 0)
        append = micros(runner.append, [req_id], output[None])
        runner.step([req_id], logits, commit=False)
        step = micros(runner.step, [req_id], logits)
        undo = micros(runner.truncate, req_id, len(runner.output_token_ids(req_id)) - 1)
        samples.append([add, step, undo, append, micros(runner.truncate, req_id, 0), held])
        runner.remove_request(req_id)
    names = ["add", "step", "undo 1", "append all", "undo all", "bytes"]
    return dict(zip(names, map(statistics.median, zip(*samples, strict=True)), strict=True))


def too_steep(case: Case, usual: dict[str, float], large: dict[str, float]) -> list[str]:
    """Return the measures that grew faster than linearly, or grew where they need not."""

    def needed(name: str) -> int:
        return 1 if name in ("step", "undo 1") and not case.step_grows else _FACTOR

    return [
        name for name in usual if large[name] > _SLACK * needed(name) * max(usual[name], _NOISE)
    ]


def growth(args: argparse.Namespace) -> Table:
    """Every parameter at a usual size and at ten times that."""
    logits = make_logits(1)
    rows: list[list[Cell]] = []
    for name, case in CASES.items():
        usual, large = (
            _costs(case, n, logits, args.rounds) for n in (case.usual, _FACTOR * case.usual)
        )
        what = f"{case.usual:,} {'tokens of history' if case.in_history else 'ids'}"
        cells = [f"{large[key]:,.0f} ({large[key] / usual[key]:.1f}x)" for key in usual]
        rows.append([name, what, *cells, ", ".join(too_steep(case, usual, large))])
    title = "µs and bytes at ten times the usual size, with the growth from the usual size"
    return Table(title, ["request", "usual size", *usual, "too steep"], rows)
