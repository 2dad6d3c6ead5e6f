"""One request and one row, for tests of a single rule."""

import numpy as np
import torch

from reference.compare import Tally, check_row
from reference.request import Request
from reference.row import Row
from reference.scenarios import pack_bits
from samedraw import Runner, SamplingParams


def as_logits(*rows):
    return torch.from_numpy(np.array(rows, np.float32))


def start(vocab_size, prompt=(0,), output=(), options=None, **params):
    """A runner that holds one request, "a"."""
    runner = Runner(vocab_size, 4, **(options or {}))
    runner.add_request("a", list(prompt), SamplingParams(**params), list(output))
    return runner


def step(runner, row, **keywords):
    """The lists of one step of request "a"."""
    return runner.step(["a"], as_logits(row), **keywords).tolists()


def decode(runner, row, num_steps):
    """The tokens of several steps of request "a" on the same row."""
    return [token for _ in range(num_steps) for token in step(runner, row).sampled_token_ids[0]]


def report(row, **request):
    """The TokenLogprobs of one row. Takes `start`'s keywords."""
    return step(start(len(row), **request), row).logprobs[0][0]


def kept(row, **request):
    return report(row, return_sampling_mask=True, **request).kept_token_ids


def processed(row, **request):
    """x / T of every token, or -inf where it is out."""
    values = np.full(len(row), -np.inf)
    for token, value in report(row, logprobs=-1, logprobs_mode="processed_logits", **request).top:
        values[token] = value
    return values


def check_next(runner, request, row, tally=None, grammar=None):
    """Steps request "a", whose state should be `request`, against the model. Returns the token.

    Without a tally, no tolerance on a cut or a draw may be needed.
    """
    mask = None if grammar is None else pack_bits([grammar])

    def probe(params):
        twin = start(len(row), request.prompt, request.output, request.options, **params)
        return step(twin, row, grammar_bitmask=mask).logprobs[0][0]

    lists, counts = step(runner, row, grammar_bitmask=mask), tally or Tally()
    (token,), logprobs = lists.sampled_token_ids[0], lists.logprobs[0]
    check_row(Row(row, request, grammar), token, logprobs and logprobs[0], probe, counts)
    assert tally or not counts.excused
    return token


def check_one(row, prompt=(0,), output=(), options=None, tally=None, **params):
    """`check_next` for a new request."""
    request = Request(params, list(prompt), list(output), options or {})
    return check_next(start(len(row), prompt, output, options, **params), request, row, tally)
