"""tests/golden.txt pins the stream. golden_test.cpp reads the same file, for builds with no Python.

After adding a case, record it with `PYTHONPATH=tests .venv/bin/python tests/runner/test_golden.py`.
"""

import json
import struct
from pathlib import Path

import numpy as np
import pytest
import torch

from reference.compare import Tally, check_prompt, check_row
from reference.noise import derived_seed, mix
from reference.request import Request
from reference.row import Row
from samedraw import Runner, SamplingParams, Watermark
from samedraw.fields import FIELDS

PATH = Path(__file__).parents[1] / "golden.txt"
LINES = PATH.read_text().splitlines()
CASES = {line: LINES[i + 1] for i, line in enumerate(LINES[:-1]) if line.startswith(">")}
NUM_TOKENS, PROMPT_LENGTH = 6, 24
PROMPT = [mix(i) % 3 for i in range(PROMPT_LENGTH)]


def bits(value):
    return struct.unpack("<I", struct.pack("<f", value))[0]


def digest(entry):
    """Of everything but the token and its own logprob."""
    words = [
        entry.rank,
        bits(entry.entropy or 0),
        entry.kept_overflow,
        *(entry.kept_token_ids or ()),
    ]
    for token, value in entry.top + entry.named:
        words += [token, bits(value)]
    state = 0
    for word in words:
        state = mix(state ^ word)
    return state % 2**32


class Case:
    def __init__(self, line):
        inputs, self.params = (
            {name: json.loads(value) for name, value in (item.split("=") for item in part.split())}
            for part in line[1:].split("|")
        )
        if bias := self.params.get("logit_bias"):
            self.params["logit_bias"] = dict(bias)
        self.inputs = {"dtype": "float32", "unit": 0.125} | inputs
        self.size = inputs["vocab_size"]
        self.options = {"seed": 99, "eos_token_ids": inputs.get("eos", []), "on_nan": "mask"}
        if self.size > 8:
            self.options |= {"think_start_ids": [1], "think_end_ids": [7, 8]}
        if scheme := inputs.get("scheme"):
            names = inputs.keys() & {"key", "context_width", "second_key", "alpha"}
            self.options["watermark"] = Watermark(scheme=scheme, **{n: inputs[n] for n in names})

    def hashes(self, position, count):
        return mix(np.arange(count, dtype=np.uint64) + np.uint64(position << 32))

    def row(self, position):
        """Each step of 12 levels halves the number of tokens, and ids 0 to 2 are lifted."""
        h = self.hashes(position, self.size)
        level = 12 * sum(h % 2**k == 0 for k in range(1, 21)) + ((h >> 56) % 12).astype(np.int64)
        level[:3] = np.minimum(level[:3] + 12 * self.size.bit_length(), 255)
        x = level - 128.0
        if self.inputs["dtype"] == "float32":
            x += (h >> 32) % 2**16 / 2**16
        x *= self.inputs["unit"]
        if hole := self.inputs.get("holes"):
            x[(h >> 48) % 7 == 0] = float(hole)
        return x.astype(np.float32)

    def logits(self, positions):
        rows = np.array([self.row(position) for position in positions])
        return torch.from_numpy(rows).to(getattr(torch, self.inputs["dtype"]))

    def bitmask(self, positions):
        if not self.inputs.get("grammar"):
            return None
        words = np.array([self.hashes(position, (self.size + 31) // 32) for position in positions])
        return torch.from_numpy((words >> 24).astype(np.uint32).view(np.int32))

    def run(self):
        """The prompt's TokenLogprobs, the output's, and the finish reason."""
        runner = Runner(self.size, **self.options)
        runner.add_request("a", PROMPT, SamplingParams(**{"logprobs": 0} | self.params))
        if "prompt_logprobs" in self.params:
            runner.score_prompt("a", self.logits(range(PROMPT_LENGTH)), 0)
        prompt, output, reason, drafts = [], [], None, self.inputs.get("drafts", [])
        while len(output) < NUM_TOKENS and not reason:
            at = [PROMPT_LENGTH - 1 + len(output) + i for i in range(len(drafts) + 1)]
            out = runner.step(
                ["a"], self.logits(at), self.bitmask(at), draft_token_ids={"a": drafts}
            )
            lists = out.tolists()
            prompt += lists.prompt_logprobs.get("a", [])
            output += lists.logprobs[0]
            reason = lists.finish_reasons[0]
        return prompt, output, reason

    def result(self):
        prompt, output, reason = self.run()
        entries = [entry for entry in prompt + output if entry]
        words = [f"{e.token_id}:{bits(e.logprob):x}:{digest(e):x}" for e in entries]
        return " ".join(["=", *words, *([reason] if reason else [])])


@pytest.mark.parametrize("line", CASES)
def test_every_instruction_set_gives_the_recorded_bits(line, each_isa):
    for _ in each_isa():
        assert Case(line).result() == CASES[line]


def test_the_recorded_results_are_those_of_float64():
    def no_excuse(_params):
        raise AssertionError("a golden case must not depend on a tolerance")

    for line in CASES:
        case = Case(line)
        prompt, output, reason = case.run()
        params = {"logprobs": 0, "seed": derived_seed(case.options["seed"], "a")} | case.params
        request = Request(params, PROMPT, [], case.options)
        if prompt:
            check_prompt(request, [case.row(i) for i in range(PROMPT_LENGTH)], prompt)
        for entry in output:
            mask = case.bitmask([request.position])
            if mask is not None:
                mask = (
                    np.unpackbits(mask.numpy().view(np.uint8), count=case.size, bitorder="little")
                    > 0
                )
            row = Row(case.row(request.position), request, mask)
            check_row(row, entry.token_id, entry, no_excuse, Tally())
            request = request.after([entry.token_id])
        assert reason == request.finish_reason()


def test_every_parameter_has_a_recorded_case():
    assert set(FIELDS) - {name for line in CASES for name in Case(line).params} == {
        "logits_processors"
    }


if __name__ == "__main__":
    lines = []
    for text, following in zip(LINES, [*LINES[1:], ""], strict=True):
        is_new = text.startswith(">") and not following.startswith("=")
        lines += [text, Case(text).result()] if is_new else [text]
    PATH.write_text("\n".join(lines) + "\n")
