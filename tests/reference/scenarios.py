"""Seeded batches in which every request has its own kind of row and its own parameters.

    scenario = Scenario(seed=3, vocab_size=50257)
    engine = Engine(scenario, make_runner=Runner, device="cpu").finish()  # reference.engine
    check(engine, Tally())                                                # reference.compare

A row depends only on its request and step, so any schedule, rank or device sees the same logits.
"""

import random
from functools import cache

import numpy as np
import torch

from reference.filters import STAGES
from reference.noise import derived_seed
from reference.request import Request
from samedraw import Watermark

SMALL_VOCABS = (1, 2, 3, 5, 16, 17, 31, 33, 100, 127, 128, 129, 257, 1000)
MEDIUM_VOCABS = (4095, 4097, 5003, 8192, 12289)
LARGE_VOCABS = (32000, 50257, 65024, 128256, 151937)
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
MODES = (
    "raw_logprobs",
    "raw_logits",
    "tempered_logprobs",
    "processed_logprobs",
    "processed_logits",
)


def _zipf(rng, n):
    ranks = rng.permutation(n) + 1
    return 20 - rng.uniform(1.1, 2.5) * np.log(ranks) + rng.normal(0, 0.3, n)


def _sprinkle(rng, x, values, share):
    return np.where(rng.random(len(x)) < share, rng.choice(values, len(x)), x)


SHAPES = {
    "zipf": _zipf,
    "normal": lambda rng, n: rng.normal(0, rng.choice([1, 3]), n),
    "peaked": lambda rng, n: rng.normal(0, 1, n) + 25 * (np.arange(n) == rng.integers(n)),
    "flat": lambda rng, n: rng.normal(rng.choice([0, -7, 100]), rng.choice([1e-3, 0.1]), n),
    "tied": lambda rng, n: rng.integers(-2, rng.choice([0, 3]), n) * 0.75,
    "constant": lambda rng, n: np.full(n, rng.choice([0.0, -3.5, 1000.0])),
    "sorted": lambda rng, n: np.linspace(-4, 4, n) * rng.choice([-1, 1, 10]),
    "masked": lambda rng, n: _sprinkle(rng, _zipf(rng, n), [-np.inf], rng.choice([0.3, 0.97])),
    "nan": lambda rng, n: _sprinkle(rng, rng.normal(0, 2, n), [np.nan, -np.nan, -np.inf], 0.2),
    "inf": lambda rng, n: _sprinkle(rng, rng.normal(0, 2, n), [np.inf], rng.choice([2 / n, 0.3])),
    "huge": lambda rng, n: rng.uniform(-1, 1, n) * rng.choice([6e4, 1e20, 3.3e38]),
    "floored": lambda rng, n: _sprinkle(rng, rng.normal(0, 2, n), [-1e4, -1e9, -3.3e38], 0.5),
    "tiny": lambda rng, n: rng.choice([0.0, -0.0, 1e-40, -1e-40, 6e-8, -6e-8, 1e-30], n),
}


def discourage_last_token(_prompt, output, row):
    """A logits processor that works on tensors and arrays alike, and pickles."""
    row[output[-1] if output else 0] -= 1.5
    return row


def _controls(rng, vocab_size, common):
    """Each control's chance of being used, and a random setting of it."""
    one = rng.choice

    def ids(most):
        pool = sorted({*common, *(rng.randrange(vocab_size) for _ in range(most))})
        return rng.sample(pool, rng.randint(1, min(most, len(pool))))

    def words():
        return [rng.choices(common, k=rng.randint(1, 3)) for _ in range(rng.randint(1, 4))]

    whole = -1 if vocab_size < 20000 or rng.random() < 0.2 else 300
    temperatures = [0, 0, 1e-5, 1e-3, 0.3, 0.6, 0.7, 1.3, 2, 20, 1e4, 1e30]
    biases = [-np.inf, -100, -1.5, 0.25, 0.25, 3, 3, 100]
    orders = ["llama.cpp", "transformers", rng.sample(STAGES, rng.randint(1, len(STAGES)))]
    pattern = {"min_pattern_size": one([1, 2]), "max_pattern_size": one([2, 5])}
    return [
        (0.7, {"temperature": one(temperatures)}),
        (0.8, {"seed": one([rng.randrange(100), rng.getrandbits(64), -2 - rng.getrandbits(62)])}),
        (0.35, {"top_k": one([-1, 1, 2, 7, 50, 129, 1000, 5000, 40000, vocab_size - 1])}),
        (0.4, {"top_p": one([1e-9, 0.1, 0.5, 0.8, 0.9, 0.95, 0.999])}),
        (0.2, {"min_p": one([1e-8, 1e-3, 0.05, 0.3, 0.9, 1])}),
        (0.25, {"repetition_penalty": one([0.5, 1.1, 1.3, 2, 1e30])}),
        (0.25, {"frequency_penalty": one([-0.3, 0.1, 0.7, 2])}),
        (0.25, {"presence_penalty": one([-1, 0.4, 1.5])}),
        (0.15, {"penalty_last_n": one([-1, 0, 1, 3, 16, 64])}),
        (0.2, {"logit_bias": {token: one(biases) for token in ids(one([3, 300]))}}),
        (0.1, {"allowed_token_ids": ids(one([3, 40, 600]))}),
        (0.15, {"bad_words_token_ids": words()}),
        (0.15, {"min_tokens": rng.randint(1, 5)}),
        (0.1, {"max_tokens": rng.randint(5, 12)}),
        (0.1, {"stop_token_ids": ids(2)}),
        (0.4, {"ignore_eos": True}),
        (0.7, {"logprobs": one([0, 0, 1, 5, 20, whole])}),
        (0.25, {"logprob_token_ids": ids(6)}),
        (0.8, {"logprobs_mode": one(MODES)}),
        (0.3, {"return_entropy": True}),
        (0.3, {"return_sampling_mask": True, "max_kept_tokens": one([1, 9, None, 10000])}),
        (0.08, {"prompt_logprobs": one([0, 3]), "prompt_logprob_start": one([0, 0, 1, 3])}),
        (0.03, {"prompt_logprobs": 1, "prompt_logprob_token_ids": ids(3)}),
        (0.1, {"thinking_token_budget": one([0, 1, 3, 6])}),
        (0.08, {"trace_decode_token_ids": ids(6)}),
        (0.08, {"repetition_detection": pattern | {"min_count": one([2, 3])}}),
        (0.04, {"logits_processors": [discourage_last_token] * one([1, 2])}),
        (
            0.15,
            {
                "no_repeat_ngram_size": one([1, 2, 3, 5]),
                "no_repeat_ngram_window": one([None, None, 5, 20]),
                "no_repeat_ngram_exempt_ids": one([None, ids(2)]),
            },
        ),
        (
            0.2,
            {
                "dry_multiplier": one([0.3, 0.8, 5]),
                "dry_base": one([1, 1.1, 1.75, 1.75, 1e10]),
                "dry_allowed_length": one([0, 1, 2, 2, 4]),
                "dry_penalty_last_n": one([-1, -1, 0, 6, 40]),
                "dry_breaker_ids": one([None, ids(2)]),
            },
        ),
        (0.12, {"top_n_sigma": one([0.3, 1.1, 2.5, 6])}),
        (0.15, {"typical_p": one([0.01, 0.21, 0.55, 0.93])}),
        (0.1, {"epsilon_cutoff": one([1e-7, 3e-4, 0.021, 0.6])}),
        (0.1, {"eta_cutoff": one([1e-7, 3e-4, 0.021, 0.6])}),
        (0.12, {"xtc_probability": one([0.5, 1]), "xtc_threshold": one([3e-6, 0.011, 0.11])}),
        (0.12, {"dynatemp_range": one([0.3, 1.5]), "dynatemp_exponent": one([0.5, 1, 2])}),
        (
            0.08,
            {
                "top_p_decay": one([0.6, 0.97]),
                "top_p_min": one([1e-6, 0.33]),
                "top_p_reset_id": one([None, one(common)]),
            },
        ),
        (0.25, {"filter_order": one(orders)}),
        (0.08, {"p_less": True}),
        (0.2, {"keep_ties": True}),
        (0.08, {"top_h": one([0.13, 0.61, 0.97, 1])}),
    ]


def _contextual_controls(rng, request, common):
    """The same for the controls that need a certain runner, or another control."""
    one, options, params = rng.choice, request.options, request.params
    controls = [
        (0.08, {"min_length": len(request.prompt) + rng.randint(1, 5)}),
        (0.08, {"begin_suppress_tokens": rng.sample(common, 2)}),
        (0.15, {"forced_bos_token_id": one(common)}),
        (0.08, {"forced_eos_token_id": one(common), "max_tokens": rng.randint(5, 7)}),
    ]
    if options["eos_token_ids"] or "stop_token_ids" in params:
        penalty = rng.randint(0, 3), one([0.5, 1.25, 3])
        controls.append((0.15, {"exponential_decay_length_penalty": penalty}))
    if "think_start_ids" in options:
        replaced = one([{"top_k": 3}, {"top_k": 0, "top_p": 0.9}, {"min_p": 0.05}, {"top_p": 1}])
        loop = {"min_pattern_size": 1, "max_pattern_size": 3, "min_count": 2, "end_thinking": True}
        controls.append((0.15, {"thinking_params": replaced | {"temperature": one([0, 0.6, 2])}}))
        controls.append((0.1, {"repetition_detection": loop}))
    return controls


def repetitive(rng, alphabet, length):
    """Tokens in which earlier stretches keep coming back."""
    tokens = []
    while len(tokens) < length:
        start = rng.randrange(len(tokens) + 1)
        tokens += [*tokens[start : start + rng.choice([0, 3, 10, 300])], rng.choice(alphabet)]
    return tokens[:length]


def pack_bits(allowed):
    """Rows of booleans as a grammar bitmask. The spare bits of the last word are set."""
    allowed = np.asarray(allowed, bool)
    allowed = np.pad(allowed, [(0, 0), (0, -allowed.shape[1] % 32)], constant_values=True)
    return torch.from_numpy(np.packbits(allowed, axis=1, bitorder="little").view(np.int32))


class Scenario:
    """`requests` maps ids to `Request`s, and `options` holds the Runner's keywords.

    `without` names parameters to leave out (or "grammar"), and `params` is given to every request.
    """

    def __init__(
        self,
        seed,
        vocab_size=None,
        *,
        num_requests=8,
        num_steps=6,
        shapes=tuple(SHAPES),
        prompt_lengths=(0, 1, 4, 12, 60, 300),
        without=(),
        params=None,
    ):
        rng = random.Random(seed)
        self.seed, self.num_steps = seed, num_steps
        self.vocab_size = vocab_size or rng.choice(SMALL_VOCABS)
        self.dtype = rng.choice(DTYPES)
        self._padding, self._margin = rng.choice([0, 0, 1, 64]), rng.choice([0, 0, 3])
        # Histories, id lists and the likeliest tokens share a few ids, so that the controls bite.
        self.common = [self.vocab_size - 1, *(rng.randrange(self.vocab_size) for _ in range(5))]
        self.options = {
            "seed": rng.getrandbits(63),
            "eos_token_ids": rng.sample(self.common, rng.choice([0, 0, 1])),
        }
        distinct = sorted(set(self.common))
        if len(distinct) >= 4:
            a, b, c, d = rng.sample(distinct, 4)
            start, end = rng.choice([([a], [b]), ([a, b], [c]), ([a], [b, c]), ([a, b], [b, c])])
            self.options |= {"think_start_ids": start, "think_end_ids": end}
            self.options["think_closing_ids"] = rng.choice([[], [d, d, *end]])
        else:
            without = [*without, "thinking_token_budget"]
        self.requests, self._traits = {}, {}
        for index in range(num_requests):
            self.requests[f"r{index}"] = self._request(rng, prompt_lengths, without, params or {})
            has_grammar = rng.random() < 0.15 and "grammar" not in without
            self._traits[f"r{index}"] = index, rng.choice(shapes), rng.random() < 0.6, has_grammar
        if "watermark" not in without and rng.random() < 0.3:
            self.mark(rng)
        self.options["on_nan"] = rng.choice(["mask", "mask", "fail"])
        for request in self.requests.values():
            for chance, setting in _contextual_controls(rng, request, self.common):
                if rng.random() < chance and setting.keys().isdisjoint([*without, *(params or ())]):
                    request.params |= setting
        self.row = cache(self._row)

    def mark(self, rng, scheme=None):
        """Gives the runner a watermark, and takes some requests out of it."""
        settings = {
            "key": rng.getrandbits(64),
            "scheme": scheme or rng.choice(["vllm", "sglang"]),
            "context_width": rng.choice([1, 1, 2, 2, 3, 4, 5]),
            "max_history": rng.choice([None, None, None, 0, 1, 3]),
            "search_prompt": rng.random() < 0.25,
        }
        for request in self.requests.values():
            request.params["watermark"] = rng.random() < 0.8
        if rng.random() < 0.4:
            settings["alpha"] = rng.choice([0.1, 0.5])
            settings["second_key"] = rng.getrandbits(64) if settings["scheme"] == "sglang" else None
        self.options["watermark"] = Watermark(**settings, max_probability=rng.choice([1, 1, 0.613]))
        return self

    def __repr__(self):
        return f"Scenario({self.seed}, {self.vocab_size}) in {self.dtype}"

    def _request(self, rng, prompt_lengths, without, fixed):
        params, busyness = {}, rng.choice([0.4, 1, 1, 2])
        for chance, setting in _controls(rng, self.vocab_size, self.common):
            if rng.random() < chance * busyness and not setting.keys() & set(without):
                params |= setting
        if "typical_p" in params and params.get("temperature") == 1e30:
            params["temperature"] = 1e4  # Or all distances are within the tolerance of each other.
        length = 5 if "prompt_logprobs" in params else rng.choice(prompt_lengths)
        placeholders = rng.choice([[], [], [-200, self.vocab_size]])
        history = repetitive(rng, self.common + placeholders, length)
        output = repetitive(rng, self.common, rng.choice([0, 0, 0, 1, 4]))
        return Request(params | fixed, history, output, self.options)

    def seeded_request(self, req_id):
        """The request, with the seed that the runner derives if it has none."""
        request = self.requests[req_id]
        params = {"seed": derived_seed(self.options["seed"], req_id)} | request.params
        return Request(params, request.prompt, request.output, request.options)

    def _rng(self, req_id, step, purpose):
        return np.random.default_rng([self.seed, self._traits[req_id][0], step % 2**32, purpose])

    def _row(self, req_id, step):
        """The logits for a request's step, as fp32 values that the dtype holds exactly."""
        _, shape, favour_common, _ = self._traits[req_id]
        rng = self._rng(req_id, step, 0)
        x = SHAPES[shape](rng, self.vocab_size)
        if favour_common and shape in ("zipf", "normal", "masked", "nan", "floored"):
            x[self.common] = np.nanmax([*x[:64], 0]) + rng.normal(6, 1.5, len(self.common))
        return torch.from_numpy(x).to(self.dtype).float().numpy()

    def grammar(self, req_id, step):
        """None, or True for each token that the request's grammar allows at this step."""
        if not self._traits[req_id][3]:
            return None
        rng = self._rng(req_id, step, 1)
        allowed = rng.random(self.vocab_size) < rng.choice([0.002, 0.5, 0.99])
        allowed[rng.choice(self.common, 2)] = True
        return allowed

    def scores_prompt(self, req_id):
        request = self.requests[req_id]
        return request.p.prompt_logprobs is not None and not request.output

    def prompt_rows(self, req_id):
        return [self.row(req_id, -1 - i) for i in range(len(self.requests[req_id].prompt) - 1)]

    def tensor(self, rows, device="cpu"):
        """Rows as logits: at times misaligned and strided, with padding that must be ignored."""
        end = self._margin + self.vocab_size + self._padding
        wide = torch.full((len(rows), end + self._margin), torch.inf, dtype=self.dtype)
        wide[:, 1::2] = torch.nan
        for target, row in zip(wide, rows, strict=True):
            if row is not None:
                target[self._margin : self._margin + self.vocab_size] = torch.from_numpy(row)
        return wide.to(device)[:, self._margin : end]

    def inputs(self, entries, device="cpu"):
        """Logits and bitmask (or None) for entries that are (request id, step), or None if idle."""
        logits = self.tensor([entry and self.row(*entry) for entry in entries], device)
        masks = [entry and self.grammar(*entry) for entry in entries]
        if all(mask is None for mask in masks):
            return logits, None
        everything = np.ones(self.vocab_size, bool)
        return logits, pack_bits([everything if m is None else m for m in masks]).to(device)
