"""A NaN among the logits is a model's fault, and must not pass for a result."""

import math

import pytest
import torch

from reference.shortcuts import as_logits, start, step
from samedraw import Runner, SamplingParams, sample

ROW = [math.nan, 1, 0]


@pytest.mark.parametrize(
    "params",
    [{}, {"temperature": 0}, {"top_p": 0.9, "logprobs": 1}, {"allowed_token_ids": [1]}],
    ids=str,
)
def test_a_row_with_nan_fails_its_request_alone(params):
    runner = start(3, **params)
    runner.add_request("b", [0], SamplingParams(temperature=0))
    lists = runner.step(["a", "b"], as_logits(ROW, [0, 1, 0])).tolists()
    assert (lists.sampled_token_ids, lists.finish_reasons) == ([[], [1]], ["error", None])
    assert lists.num_nans == [1, 0]
    assert "the model gave NaN logits" in lists.errors["a"]
    assert sample(as_logits(ROW), SamplingParams(**params)).tolists().finish_reasons == ["error"]


def test_on_nan_mask_samples_from_the_other_tokens():
    lists = step(start(3, options={"on_nan": "mask"}, temperature=0, logprobs=0), ROW)
    assert (lists.sampled_token_ids, lists.num_nans) == ([[1]], [1])
    assert lists.logprobs[0][0].logprob == pytest.approx(-0.3133, abs=1e-4)


def test_nan_in_padding_an_idle_row_or_after_a_rejected_draft_harms_nothing():
    runner = start(2, temperature=0)
    logits = as_logits([math.nan] * 3, [0, 1, math.nan], ROW)
    lists = runner.step([None, "a"], logits, draft_token_ids={"a": [0]}).tolists()
    assert (lists.sampled_token_ids, lists.num_nans, lists.errors) == ([[1]], [0], {})


def test_the_tokens_before_a_row_with_nan_are_kept():
    out = start(3, temperature=0).step(["a"], as_logits([0, 1, 0], ROW), draft_token_ids={"a": [1]})
    assert (out.tolists().sampled_token_ids, out.tolists().finish_reasons) == ([[1]], ["error"])


def test_a_drafters_nan_fails_no_request():
    runner = start(3, temperature=0)
    assert runner.propose(["a"], as_logits(ROW)).tolist() == [0]
    assert step(runner, [0, 0, 1]).sampled_token_ids == [[2]]


def test_a_processor_does_not_hide_nan():
    out = start(3).step(["a"], as_logits(ROW), batch_processor=torch.zeros_like)
    assert "NaN" in out.tolists().errors["a"]


@pytest.mark.parametrize(("value", "error"), [("raise", ValueError), (None, TypeError)])
def test_another_value_of_on_nan_is_refused(value, error):
    with pytest.raises(error, match="on_nan must be 'fail' or 'mask'"):
        Runner(3, on_nan=value)
