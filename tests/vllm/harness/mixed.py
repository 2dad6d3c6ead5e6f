"""Random mixed requests for the tiny model, in vLLM's own fields."""

import random

import vllm

from harness.models import TINY_VOCAB


def mixed_requests(count, seed, **fixed):
    """Return {name: (prompt, params)}. About a third of the requests use each field."""
    rng = random.Random(seed)

    def ids(n):
        return rng.sample(range(TINY_VOCAB), n)

    choices = {
        "temperature": lambda: rng.choice([0.0, 0.5, 1.5]),
        "top_k": lambda: rng.choice([1, 5, 40]),
        "top_p": lambda: rng.choice([0.3, 0.9]),
        "min_p": lambda: rng.choice([0.02, 0.3]),
        "repetition_penalty": lambda: rng.choice([0.6, 1.4]),
        "frequency_penalty": lambda: rng.choice([-1.5, 0.5]),
        "presence_penalty": lambda: rng.choice([-2.0, 0.7]),
        "logit_bias": lambda: {token: rng.uniform(-4, 4) for token in ids(8)},
        "allowed_token_ids": lambda: [64, 65, 66, *rng.sample(range(100, 200), 5)],
        "bad_words": lambda: ["a", "bc", "cb"],
        "min_tokens": lambda: 4,
        "stop_token_ids": lambda: [65],
        "logprobs": lambda: rng.choice([0, 1, 5]),
        "logprob_token_ids": lambda: ids(rng.choice([1, 7])),
    }
    requests = {}
    for i in range(count):
        fields = {
            name: choose() for name, choose in choices.items() if rng.random() < 1 / 3
        } | fixed
        if fields.get("logprob_token_ids"):
            fields.pop("logprobs", None)
        params = vllm.SamplingParams(
            seed=rng.randrange(-(2**63), 2**63), max_tokens=rng.randint(4, 14), **fields
        )
        requests[f"r{i}"] = ({"prompt_token_ids": ids(rng.randint(1, 40))}, params)
    return requests
