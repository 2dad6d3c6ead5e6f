"""Every layout, on real processes, against one runner and against the float64 model."""

import dataclasses
import math
import random
from functools import partial

import pytest
import torch

from dp.processes import on_ranks
from reference.compare import Tally, check
from reference.engine import Engine
from reference.scenarios import Scenario
from samedraw import Runner, dp, info
from samedraw.dp import parity
from samedraw.dp.parity.drivers import DRIVERS
from samedraw.dp.parity.script import first_difference, write_script
from samedraw.fields import FIELDS


@pytest.fixture(scope="module")
def script():
    return write_script(vocab_size=211, num_steps=120, seed=5)


def differences(_rank, script, device="cpu"):
    return {layout: parity.check(script, layout, dp.Group(), device) for layout in DRIVERS}


@pytest.mark.parametrize("size", [1, 2, 3, 4, 8])
def test_every_layout_gives_one_runners_lists_over_a_long_run(size, script):
    assert on_ranks(size, differences, script) == [dict.fromkeys(DRIVERS)] * size


@pytest.mark.skipif(not (info()["nccl"] and torch.cuda.is_available()), reason="NCCL needs a GPU")
@pytest.mark.parametrize("backend", ["nccl", "cpu:gloo,cuda:nccl"])
def test_every_layout_on_nccl_gives_the_cpus_lists(backend, script):
    size = torch.cuda.device_count()
    found = on_ranks(size, differences, script, "cuda", backend=backend)
    assert found == [dict.fromkeys(DRIVERS)] * size


def test_the_long_run_has_every_kind_of_event(script):
    steps, lists = script.steps, script.expected
    added = [request for step in steps for request in step.added]
    tokens = [token for one in lists for request in one.logprobs for token in request or ()]
    assert {reason for one in lists for reason in one.finish_reasons} >= {"stop", "length", "error"}
    assert {request.params.seed is None for request in added} == {True, False}
    assert any(request.output_token_ids for request in added), "a request moves"
    assert {0, 1, 8} <= {len(step.req_ids) for step in steps}
    assert any(None in step.req_ids for step in steps)
    assert {0, 1, 2} <= {len(ids) for one in lists for ids in one.sampled_token_ids}
    assert any(one.prompt_logprobs for one in lists)
    assert {token.kept_overflow for token in tokens if token.kept_token_ids} == {True, False}
    assert any(token.named for token in tokens)
    assert any(token.entropy for token in tokens)


def without(name, request):
    """`watermark` is on by default, and a prompt that is scored needs some `prompt_logprobs`."""
    if name not in request.params.fields_set:
        return request
    other = {"watermark": False, "prompt_logprobs": 1}.get(name)
    return request._replace(params=request.params.replace(**{name: other}))


def test_every_parameter_changes_some_result_of_the_commands_run():
    whole = write_script(vocab_size=211, num_steps=100, seed=0)
    idle = []
    for name in FIELDS:
        steps = [s._replace(added=[without(name, one) for one in s.added]) for s in whole.steps]
        changed = dataclasses.replace(whole, steps=steps)
        if not next(changed.differences(Runner(**whole.options())), None):
            idle.append(name)
    assert idle == []


def test_the_digest_is_the_same_on_every_instruction_set_and_follows_each_bit(each_isa):
    (digest,) = {write_script(211, 40, 0).digest() for _ in each_isa()}
    script = write_script(211, 40, 0)
    entry = next(e[0] for lists in script.expected for e in lists.logprobs if e)
    entry.logprob = math.nextafter(entry.logprob, -1000)
    assert script.digest() != digest


def rows_checked_against_the_model(_rank, layout):
    tally = Tally()
    for seed in range(6):
        make_runner = partial(DRIVERS[layout], dp.Group())
        check(Engine(Scenario(seed, num_steps=4), make_runner).finish(), tally)
    return tally.rows


@pytest.mark.parametrize("layout", DRIVERS)
def test_every_rank_gets_the_float64_models_results(layout):
    assert min(on_ranks(3, rows_checked_against_the_model, layout)) > 80


def marked_transcripts(make_runner=Runner):
    scenarios = (
        Scenario(seed, num_steps=9).mark(random.Random(seed), scheme)
        for seed, scheme in enumerate(["vllm", "sglang"] * 3)
    )
    return [repr(Engine(scenario, make_runner).finish().transcripts) for scenario in scenarios]


def marked_in_every_layout(_rank):
    return {name: marked_transcripts(partial(make, dp.Group())) for name, make in DRIVERS.items()}


def test_every_layout_gives_one_runners_watermarked_tokens():
    expected = dict.fromkeys(DRIVERS, marked_transcripts())
    assert on_ranks(2, marked_in_every_layout) == [expected] * 2


def test_a_wrong_result_is_found_and_named():
    script = write_script(vocab_size=211, num_steps=8, seed=5)
    step = next(i for i, lists in enumerate(script.expected) if any(lists.sampled_token_ids[:1]))
    tokens = script.expected[step].sampled_token_ids[0]
    tokens[0] += 1
    text = f"lists.sampled_token_ids[0][0] is {tokens[0] - 1}, but should be {tokens[0]}"
    assert on_ranks(2, differences, script) == [dict.fromkeys(DRIVERS, f"step {step}: {text}")] * 2


def test_a_difference_is_traced_through_lists_and_dicts():
    assert (
        first_difference({"a": [1]}, {"a": [1, 2]}, "x") == "x['a'] has 1 items, but should have 2"
    )
    assert first_difference({}, {"a": "b"}, "x") == "x['a'] is None, but should be 'b'"
    assert first_difference([(1, float("nan"))], [(1, float("nan"))], "x") is None
    assert first_difference([(1, math.nan)], [(1, 0.0)], "x") == "x[0][1] is nan, but should be 0.0"


def differences_if_rank_1_lacks_its_device(rank, script):
    return differences(rank, script, "cpu" if rank == 0 else "cuda:99")


def test_a_device_that_one_rank_lacks_is_named_on_every_rank(script):
    cause = "device 'cuda:99' is not available"
    seen = on_ranks(2, differences_if_rank_1_lacks_its_device, script)
    for found, expected in zip(seen, (f"rank 1: {cause}", cause), strict=True):
        assert {layout: text for layout, text in found.items() if expected not in text} == {}
