"""samedraw.sample, the stateless step."""

import pytest
import torch

from reference.engine import Engine
from reference.scenarios import Scenario
from samedraw import _C, Output, SamplingParams, sample
from samedraw.runner import runner_options

FLAT = torch.zeros(3, 5000)
SEEDED = SamplingParams(seed=5)


def tokens(*args, **keywords):
    return sample(*args, **keywords).sampled_token_ids[:, 0].tolist()


@pytest.mark.parametrize("seed", range(6))
def test_sample_equals_a_runners_step(seed):
    scenario = Scenario(seed, num_requests=12, without=["prompt_logprobs"])
    engine, req_ids = Engine(scenario), list(scenario.requests)
    requests = [scenario.seeded_request(req_id) for req_id in req_ids]
    logits, mask = engine.inputs(req_ids)
    got = sample(
        logits,
        [SamplingParams(**request.params) for request in requests],
        [request.prompt for request in requests],
        [request.output for request in requests],
        grammar_bitmask=mask,
        vocab_size=scenario.vocab_size,
        **scenario.options,
    ).tolists()
    expected = engine.step(req_ids).tolists()
    assert got.req_ids == [str(i) for i in range(12)]
    assert (got.sampled_token_ids, got.logprobs) == (expected.sampled_token_ids, expected.logprobs)
    assert (got.finish_reasons, got.num_nans) == (expected.finish_reasons, expected.num_nans)


@pytest.mark.parametrize("positions", [[0, 4, 99], torch.tensor([0, 4, 99])], ids=type)
def test_a_position_stands_in_for_a_history(positions):
    by_history = tokens(FLAT, SEEDED, [[1], [1] * 3, [1] * 100], [[], [2, 2], []])
    assert tokens(FLAT, SEEDED, positions=positions) == by_history
    assert len(set(by_history)) == 3


def test_a_seeded_row_needs_a_position_or_a_history():
    with pytest.raises(ValueError, match="position"):
        sample(FLAT, SEEDED)


def test_unseeded_rows_take_fresh_entropy():
    first, second = tokens(FLAT, SamplingParams()), tokens(FLAT, SamplingParams())
    assert first != second
    assert len(set(first)) > 1


def test_a_batch_may_be_larger_than_a_default_runner():
    assert tokens(torch.eye(700), SamplingParams(temperature=0)) == list(range(700))


@pytest.mark.parametrize(
    "keywords",
    [
        {"params": [SEEDED] * 2},
        {"prompt_token_ids": [[0]] * 2},
        {"output_token_ids": [[0]] * 4},
        {"positions": [0]},
        {"positions": [0, 1, -5]},
        {"failed_rows": {3: "too late"}},
    ],
    ids=lambda keywords: next(iter(keywords)),
)
def test_an_argument_that_does_not_fit_the_rows_is_refused_by_name(keywords):
    with pytest.raises(ValueError, match=next(iter(keywords))):
        sample(FLAT, **{"params": SamplingParams()} | keywords)


def test_an_unknown_keyword_is_refused_with_those_that_a_runner_takes():
    with pytest.raises(TypeError, match=r"unknown argument 'eos_token_id'.* eos_token_ids"):
        sample(FLAT, SamplingParams(), eos_token_id=[0])


def test_a_failed_row_has_the_callers_message_and_leaves_the_others_alone():
    whole = sample(FLAT, SEEDED, positions=[0, 1, 2]).tolists().sampled_token_ids
    lists = sample(FLAT, SEEDED, positions=[0, 1, 2], failed_rows={1: "bad body"}).tolists()
    assert lists.sampled_token_ids == [whole[0], [], whole[2]]
    assert (lists.finish_reasons, lists.errors) == ([None, "error", None], {"1": "bad body"})


def test_a_batch_may_be_empty():
    assert sample(torch.empty(0, 4), SEEDED).tolists().req_ids == []


@pytest.mark.parametrize("bad", [-5, "two"])
def test_a_row_of_an_engines_batch_whose_logprobs_is_bad_fails_alone(bad):
    options = runner_options(FLAT.shape[1], seed=0)
    columns = {"logprobs": [1, bad, 1]}
    rows = (columns, [{}, {}, {}], None, None, [0, 0, 0])
    lists = Output(_C.sample_columns(options, FLAT, *rows, None, None)).tolists()
    assert [len(tokens) for tokens in lists.sampled_token_ids] == [1, 0, 1]
    assert list(lists.errors) == ["1"]
    assert lists.errors["1"].startswith("logprobs must be")
