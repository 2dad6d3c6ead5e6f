"""Fuzzes `SamplingParams.from_dict` with JSON bodies, through atheris. It takes libFuzzer's flags.

A body must be refused with the usual errors, or give parameters that read back as themselves. Its
time and memory must be within a budget that is linear in its size. A few bytes of input can stand
for a long list or a deep one, since small bodies would hide any faster growth.
"""

import gc
import json
import math
import sys
import time
import tracemalloc
from collections import ChainMap
from pathlib import Path
from types import FunctionType

import atheris

sys.path.insert(0, str(Path(__file__).parents[1]))

import small_tokenizers
from samedraw import SamplingParams
from samedraw.errors import ParameterTypeError
from samedraw.fields import FIELDS
from samedraw.request_body import names
from samedraw.text import Codec

# A fixed part, and a part for each byte of JSON. The time includes that of the coverage counters.
SECONDS = (1.0, 50e-6)
BYTES = (2**22, 400)
LONGEST = 30_000

NAMES = [*FIELDS, *names.OTHER_NAMES, *names.REFUSED, *names.WRAPPERS, "text", "format", "tools"]
NAMES += ["bos_token_id", "own_token_id", "min_pattern_size", "max_pattern_size", "min_count"]
NUMBERS = [-2, -1, 0, 1, 2, 0.5, 12.0, 2**22, 2**31, 2**53, 2**63, 2**64, 10**400, 1e308, 1e-320]
NUMBERS += [math.inf, -math.inf, math.nan]
TEXTS = ["", "a", "\n", " Paris", "\ud800", "\0", "7", "9" * 5000, "[", "[]", '"a", "b"', "kpt"]
TEXTS += ["top_k", "temperature", "penalties", "dry", "llama.cpp", "raw_logits"]
STEPS = [0, 1, -1, 1.0, 2**16, sys.hash_info.modulus]
USUAL = {
    "float": [1, 0.5, 0, -1],
    "int": [1, 5, 0, -1, -2],
    "bool": [True, False],
    "token_ids": [[1, 2], [2, 2.0], "[3]"],
    "token_lists": [[[1, 2], [3]]],
    "prompt_ids": [[1, 2], [[1, -1], [3]]],
    "logit_bias": [{"1": -5}, [[2, False]], {" Paris": 1}],
    "sequence_bias": [[[[1], 2.0]]],
    "logprobs_mode": ["raw_logits", "processed_logprobs"],
    "filter_order": ["llama.cpp", ["top_p", "top_k"]],
    "samplers": ["edkt", "top_k;temp", ["min_p", "penalties"]],
    "repetition_detection": [{"max_pattern_size": 2, "min_count": 2}],
    "texts": [["a", "\n"], "Paris", "message.output_text.logprobs"],
}
CODEC = Codec(small_tokenizers.byte_level())


class Bodies:
    """Builds JSON values from the fuzzer's bytes, and counts about how long their text is."""

    def __init__(self, data):
        self.input = atheris.FuzzedDataProvider(data)
        self.size = 0

    def pick(self, options):
        return self.input.PickValueInList(options)

    def number(self, most):
        return self.input.ConsumeIntInRange(0, most)

    def counted(self, value):
        self.size += len(json.dumps(value)) + 1
        return value

    def scalar(self):
        kinds = [
            lambda: self.number(300),
            lambda: self.pick([None, False, True]),
            lambda: self.pick(NUMBERS),
            lambda: self.pick(TEXTS),
            self.input.ConsumeFloat,
            lambda: self.input.ConsumeUnicode(self.number(12)),
        ]
        return self.pick(kinds)()

    def name(self):
        return self.counted(str(self.scalar()) if self.number(63) == 63 else self.pick(NAMES))

    def long(self):
        """Many ids, biases, names or letters. Most runs stay short, to leave time for others."""
        count = self.number(LONGEST if self.number(15) == 15 and self.size < 10**6 else 40)
        first, step, item = self.number(LONGEST), self.pick(STEPS), self.scalar()
        if len(str(item)) > 20:
            item = 1
        ids = [first + step * i for i in range(count)]
        kinds = [
            lambda: ids,
            lambda: [str(i) for i in ids],
            lambda: [[i] for i in ids],
            lambda: [[i, item] for i in ids],
            lambda: [[[i], item] for i in ids],
            lambda: {str(i): item for i in ids},
            lambda: {f"{item}{i}": 1 for i in ids},
            lambda: [item] * count,
            lambda: str(item) * count,
        ]
        value = self.pick(kinds)()
        return self.counted(json.dumps(value) if self.number(7) == 7 else value)

    def deep(self, depth):
        value, name = self.value(depth), self.pick([None, "text", *names.WRAPPERS])
        for _ in range(self.number(1200)):
            value = [value] if name is None else {name: value}
            self.size += 2
        return value

    def fields(self, depth):
        """Most values are ones that their field takes, so that later checks are reached."""
        chosen = [self.name() for _ in range(self.number(6))]
        return {
            name: self.value(depth) if self.number(3) == 3 else self.usual(name) for name in chosen
        }

    def usual(self, name):
        field = FIELDS.get(names.RENAMED.get(name, name))
        kind = names.TRANSLATED.get(name) if field is None else field.kind
        return self.counted(self.pick(USUAL.get(kind, [None])))

    def value(self, depth):
        if depth == 0 or self.number(2) == 0:
            return self.counted(self.scalar())
        kinds = [
            lambda: [self.value(depth - 1) for _ in range(self.number(4))],
            lambda: self.fields(depth - 1),
            lambda: self.deep(depth - 1),
            self.long,
        ]
        return self.pick(kinds)()


def read(body, tokenizer):
    try:
        return SamplingParams.from_dict(body, tokenizer=tokenizer)
    except (ValueError, ParameterTypeError) as error:
        # Python's own errors, such as UnicodeEncodeError, do not name the field.
        if type(error) is not ValueError and type(error).__module__ != "samedraw.errors":
            raise
        message = str(error).encode()  # A server must be able to send it.
        assert 0 < len(message) < 2000, f"a message of {len(message)} bytes"
        assert b"\0" not in message
        return None


def check(data):
    bodies = Bodies(data)
    tokenizer = bodies.pick([None, CODEC])
    layers = [bodies.fields(3) for _ in range(1 + bodies.number(1))]
    body = ChainMap(*layers) if len(layers) > 1 else layers[0]
    start = time.process_time()
    params = read(body, tokenizer)
    seconds = time.process_time() - start
    tracemalloc.start()  # It slows Python several times, so it has a run of its own.
    read(body, tokenizer)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert seconds < SECONDS[0] + SECONDS[1] * bodies.size, f"{seconds} s for {bodies.size} bytes"
    assert peak < BYTES[0] + BYTES[1] * bodies.size, f"{peak} bytes held for {bodies.size}"
    assert params is None or SamplingParams.from_dict(params.to_dict()) == params


def instrument():
    """Adds coverage counters. atheris's import hook has no effect on an editable install."""
    for item in gc.get_objects():
        if type(item) is FunctionType and str(item.__module__).startswith("samedraw"):
            atheris.instrument_func(item)


if __name__ == "__main__":
    instrument()
    # These two limits only catch what `check` cannot: the extension's memory, beside torch's, and a
    # hang. Long bodies are mutated less often, or they would take nearly all the time.
    flags = ["-rss_limit_mb=2048", "-timeout=60", "-entropic_scale_per_exec_time=1"]
    atheris.Setup([*sys.argv, *flags], check)
    atheris.Fuzz()
