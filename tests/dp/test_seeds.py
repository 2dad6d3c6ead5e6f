"""The noise of requests that get no seed from their caller, on several ranks."""

import pytest
import torch

from dp.processes import on_ranks
from samedraw import Runner, SamplingParams, dp

LOGITS = torch.zeros(1, 1000)


def complete(runner, params, logits):
    runner.add_request("slot-0", [1], params)
    for _ in range(4):
        runner.step(["slot-0"], logits)
    result = runner.seed_of("slot-0"), runner.output_token_ids("slot-0")
    runner.remove_request("slot-0")
    return result


def arrivals_on(rank, layout, lockstep):
    runner = dp.ShardedRunner(1000, layout=layout, lockstep=lockstep)
    assert runner.seed is None
    logits = LOGITS.chunk(2, dim=1)[rank] if layout == "vocab" else LOGITS
    return [complete(runner, SamplingParams(), logits) for _ in range(3)]


@pytest.mark.parametrize(("layout", "lockstep"), [("replicated", False), ("vocab", True)])
def test_every_arrival_has_new_noise_on_all_ranks_alike(layout, lockstep):
    first, second = on_ranks(2, arrivals_on, layout, lockstep)
    assert first == second
    assert len({tuple(tokens) for _, tokens in first}) == 3
    for seed, tokens in first:
        assert complete(Runner(1000), SamplingParams(seed=seed), LOGITS) == (seed, tokens)
