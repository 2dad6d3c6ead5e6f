"""A long seeded run in which requests arrive, finish, fail and move, with one runner's results."""

import dataclasses
import hashlib
import json
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from samedraw.dp.merged_batch import NewRequest
from samedraw.dp.parity.settings import SETTINGS, THINK_END, THINK_START, THINKING_FIELDS
from samedraw.lists import Lists
from samedraw.params import SamplingParams
from samedraw.runner import Runner
from samedraw.watermark import Watermark

LEAST_VOCAB_SIZE = 16
_MAX_REQUESTS = 12
_DTYPES = (torch.bfloat16, torch.float32, torch.float16)


class Step(NamedTuple):
    """Requests are removed, then added, then sampled. A row of logits is stored as its seed."""

    removed: list[str]
    added: list[NewRequest]
    prompt_rows: dict[str, list[int]]
    req_ids: list[str | None]
    drafts: dict[str, list[int]]
    rows: list[int]
    dtype: torch.dtype
    grammar: bool


@dataclass
class Script:
    """The steps, and the lists that a single runner on the CPU gave for each."""

    vocab_size: int
    seed: int
    steps: list[Step] = field(default_factory=list)
    expected: list[Lists] = field(default_factory=list)

    def options(self) -> dict[str, Any]:
        """Return `Runner`'s arguments, all but the device."""
        return {
            "vocab_size": self.vocab_size,
            "max_num_reqs": _MAX_REQUESTS,
            "eos_token_ids": [0],
            "seed": self.seed,
            "think_start_ids": [THINK_START],
            "think_end_ids": [THINK_END],
            "watermark": Watermark(key=7, context_width=2),
        }

    def digest(self) -> str:
        """A hash of every expected token and logprob, which separate machines can compare."""
        text = json.dumps([dataclasses.asdict(lists) for lists in self.expected], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()

    def differences(self, runner: Runner) -> Iterator[str]:
        """Run every step, and describe each one whose lists are not as expected."""
        for number, (step, expected) in enumerate(zip(self.steps, self.expected, strict=True)):
            self.update_requests(runner, step)
            lists = self.sample(runner, step)
            if difference := first_difference(lists, expected, "lists"):
                yield f"step {number}: {difference}"

    def update_requests(self, runner: Runner, step: Step) -> None:
        for req_id in step.removed:
            runner.remove_request(req_id)
        for request in step.added:
            runner.add_request(*request)
        for req_id, rows in step.prompt_rows.items():
            runner.score_prompt(req_id, self._logits(rows).to(runner.device, step.dtype), 0)

    def sample(self, runner: Runner, step: Step) -> Lists:
        logits = self._logits(step.rows).to(runner.device, step.dtype)
        bitmask = self._bitmask(step.rows).to(runner.device) if step.grammar else None
        return runner.step(step.req_ids, logits, bitmask, draft_token_ids=step.drafts).tolists()

    def _logits(self, rows: list[int]) -> Tensor:
        """Make a row from each seed. Some rows have NaNs.

        The values are small multiples of 1/8, which every host computes alike and every dtype
        holds exactly.
        """
        logits = np.empty((len(rows), self.vocab_size), np.float32)
        for row, seed in zip(logits, rows, strict=True):
            rng = np.random.default_rng(seed)
            row[:] = rng.integers(-64, 32, self.vocab_size, np.int8) / 8
            row[rng.integers(0, self.vocab_size, 12)] = rng.integers(32, 128, 12) / 8
            if seed % 10 == 0:
                row[:: 1 if seed % 70 == 0 else 3] = np.nan
        return torch.from_numpy(logits)

    def _bitmask(self, rows: list[int]) -> Tensor:
        words = np.empty((len(rows), (self.vocab_size + 31) // 32), np.int32)
        for row, seed in zip(words, rows, strict=True):
            row[:] = np.random.default_rng(seed).integers(-(2**31), 2**31, len(row))
        return torch.from_numpy(words)


class _ScriptWriter:
    """Writes each step from what the single runner has given so far."""

    def __init__(self, script: Script) -> None:
        self.script = script
        self.rng = random.Random(script.seed)
        self.runner = Runner(**script.options())
        self.requests: dict[str, NewRequest] = {}
        self.finished: set[str] = set()
        self.arrivals = 0

    def write_step(self) -> None:
        rng, script = self.rng, self.script
        # Some finished requests stay, and are stepped again as an engine that runs ahead would.
        done = [i for i in self.requests if i in self.finished and rng.random() < 0.7]
        moved = [i for i in self.requests if i not in self.finished and rng.random() < 0.1]
        for req_id in done:
            del self.requests[req_id]
        added = [
            self.requests[i]._replace(output_token_ids=self.runner.output_token_ids(i))
            for i in moved
        ]
        room = _MAX_REQUESTS - len(self.requests)
        added += [self._new_request() for _ in range(min(room, rng.choice([0, 0, 1, 1, 5])))]
        prompt_rows = {
            request.req_id: self._rows(len(list(request.prompt_token_ids)))
            for request in added
            if request.params.prompt_logprobs is not None and not request.output_token_ids
        }
        dtype, grammar = rng.choice(_DTYPES), rng.random() < 0.2
        step = Step(done + moved, added, prompt_rows, [], {}, [], dtype, grammar)
        script.update_requests(self.runner, step)

        share = rng.choice([0, 0.15, 0.8, 1, 1, 1])
        step.req_ids.extend(i for i in self.requests if rng.random() < share)
        step.req_ids.extend([None] * rng.choice([0, 0, 2]))
        rng.shuffle(step.req_ids)
        for entry in step.req_ids:
            rows = self._rows(1 if entry is None else rng.choice([1, 1, 1, 2, 4]))
            step.rows.extend(rows)
            if entry is not None and len(rows) > 1:
                step.drafts[entry] = self._drafts(entry, rows)
        lists = script.sample(self.runner, step)
        ends = zip(lists.req_ids, lists.finish_reasons, strict=True)
        self.finished.update(req_id for req_id, reason in ends if reason)
        script.steps.append(step)
        script.expected.append(lists)

    def _rows(self, count: int) -> list[int]:
        return [self.rng.getrandbits(32) for _ in range(count)]

    def _new_request(self) -> NewRequest:
        rng = self.rng
        fields: dict[str, Any] = {"max_tokens": rng.randint(1, 16), "watermark": False}
        fields["seed"] = rng.choice([None, rng.getrandbits(63)])
        # Each setting has its turn: alone at first, and then among others.
        turn, index = divmod(self.arrivals, len(SETTINGS))
        for setting in (*rng.sample(SETTINGS, rng.randint(0, 3) if turn else 0), SETTINGS[index]):
            fields |= setting
        length = 1 if "forced_bos_token_id" in fields else rng.randint(3, 6)
        prompt = [rng.randrange(self.script.vocab_size) for _ in range(length)]
        if not THINKING_FIELDS.isdisjoint(fields):
            prompt[-1] = THINK_START
        self.arrivals += 1
        request = NewRequest(f"request-{self.arrivals}", prompt, SamplingParams(**fields))
        self.requests[request.req_id] = request
        return request

    def _drafts(self, req_id: str, rows: list[int]) -> list[int]:
        """Random drafts, after a first one that will be accepted unless a grammar forbids it."""
        peek = self.runner.step([req_id], self.script._logits(rows[:1]), commit=False)
        guesses = [self.rng.randrange(self.script.vocab_size) for _ in rows[2:]]
        return [int(peek.sampled_token_ids[0, 0]), *guesses]


def write_script(vocab_size: int, num_steps: int, seed: int) -> Script:
    writer = _ScriptWriter(Script(vocab_size, seed))
    for _ in range(num_steps):
        writer.write_step()
    return writer.script


def first_difference(got: Any, expected: Any, path: str) -> str | None:
    """Name the innermost place where two values first differ, if any. A NaN equals a NaN."""
    if got == expected or all(isinstance(x, float) and math.isnan(x) for x in (got, expected)):
        return None
    parts: list[tuple[Any, Any, str]]
    if dataclasses.is_dataclass(got) and type(got) is type(expected):
        names = [item.name for item in dataclasses.fields(got)]
        parts = [(getattr(got, name), getattr(expected, name), f".{name}") for name in names]
    elif isinstance(got, dict) and isinstance(expected, dict):
        parts = [(got.get(key), expected.get(key), f"[{key!r}]") for key in got | expected]
    elif isinstance(got, list | tuple) and isinstance(expected, list | tuple):
        if len(got) != len(expected):
            return f"{path} has {len(got)} items, but should have {len(expected)}"
        parts = [(item, expected[i], f"[{i}]") for i, item in enumerate(got)]
    else:
        return f"{path} is {got!r:.200}, but should be {expected!r:.200}"
    found = (first_difference(part, other, path + place) for part, other, place in parts)
    return next(filter(None, found), None)
