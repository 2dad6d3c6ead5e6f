"""The tensors that a step returns, and their lists."""

import copy
import pickle

import numpy as np
import pytest
import torch

from reference.compare import assert_close
from reference.engine import Engine
from reference.scenarios import Scenario
from reference.shortcuts import as_logits, start
from samedraw import Runner, SamplingParams, dp, sample

INF = np.inf
ROW = [1, 4, 2, 3]


def step_of(*requests, rows=None, **keywords):
    """One greedy step that reports raw logits. None is an idle row."""
    runner = Runner(4, on_nan="mask")
    req_ids = [None if r is None else str(i) for i, r in enumerate(requests)]
    for req_id, params in zip(req_ids, requests, strict=True):
        if params is not None:
            params = SamplingParams(**{"temperature": 0, "logprobs_mode": "raw_logits"} | params)
            runner.add_request(req_id, [0], params)
    return runner.step(req_ids, as_logits(*rows or [ROW] * len(requests)), **keywords)


def test_idle_rows_have_valid_ids_in_the_tensors_and_no_place_in_the_lists():
    out = step_of({}, None, {})
    assert (out.sampled_token_ids.dtype, out.sampled_token_ids.shape) == (torch.int32, (3, 1))
    assert 0 <= out.sampled_token_ids[1] < 4
    assert out.num_sampled.tolist() == [1, 0, 1]
    assert (out.tolists().req_ids, out.tolists().logprobs) == (["0", "2"], [None, None])


def test_tensors_that_nobody_asked_for_are_none():
    out = step_of({})
    extras = (out.logprobs_tensors, out.named_tensors, out.vocab_tensors, out.kept_tensors)
    assert (*extras, out.entropy) == (None,) * 5


def test_a_step_may_have_no_rows():
    out = Runner(4).step([], torch.empty(0, 4))
    assert (len(out.sampled_token_ids), out.tolists().req_ids) == (0, [])


def test_logprobs_tensors_have_the_sampled_token_first_and_the_widest_top_n():
    ids, values, ranks = step_of({"logprobs": 1}, None, {"logprobs": 2}).logprobs_tensors
    assert ids.tolist() == [[1, 1, 0], [0, 0, 0], [1, 1, 3]]
    assert values.tolist() == [[4, 4, -INF], [-INF] * 3, [4, 4, 3]]
    assert ranks.tolist() == [1, 0, 1]
    assert values.dtype == torch.float32


def test_the_lowest_masked_ids_fill_a_top_n_that_has_too_few_finite_tokens():
    out = step_of({"logprobs": 3}, rows=[[-INF, 5, np.nan, -INF]])
    assert out.logprobs_tensors.logprob_token_ids.tolist() == [[1, 1, 0, 2]]
    assert out.logprobs_tensors.logprobs.tolist() == [[5, 5, -INF, -INF]]
    assert out.tolists().logprobs[0][0].top == [(1, 5)]


def test_logprobs_width_fixes_the_shape_but_not_the_lists():
    wide, natural = step_of({"logprobs": 1}, logprobs_width=3), step_of({"logprobs": 1})
    assert wide.logprobs_tensors.logprobs.shape == (1, 4)
    assert wide.tolists() == natural.tolists()


def test_named_whole_vocabulary_and_kept_results_are_flat():
    kept = {"return_sampling_mask": True, "temperature": 1, "top_k": 3, "max_kept_tokens": 2}
    out = step_of({"logprob_token_ids": [3, 0]}, {"logprobs": -1}, kept)
    assert out.logprobs_tensors.logprobs.shape == (3, 1)
    assert [t.tolist() for t in out.named_tensors] == [[3, 0], [3, 1], [0, 2, 2, 2]]
    assert [t.tolist() for t in out.vocab_tensors] == [[1, 3, 2, 0], [4, 3, 2, 1], [0, 0, 4, 4]]
    assert [t.tolist() for t in out.kept_tensors] == [[1, 3], [0, 0, 0, 2], [0, 0, 1]]


def test_entropy_has_a_value_for_each_row():
    out = step_of({}, {"return_entropy": True}, rows=[ROW, [0] * 4])
    assert out.entropy.shape == (2,)
    assert_close(out.entropy[1], np.log(4))


def test_with_drafts_logprobs_have_a_row_for_each_row_of_logits():
    out = step_of({"logprobs": 0}, {"logprobs": 0}, rows=[ROW] * 4, draft_token_ids={"0": [1, 0]})
    assert out.sampled_token_ids.shape == (2, 3)
    assert out.num_sampled.tolist() == [2, 1]
    assert out.logprobs_tensors.logprobs.tolist() == [[4], [4], [-INF], [4]]


@pytest.mark.parametrize("seed", range(4))
def test_an_output_outlives_later_steps_and_its_runner(seed):
    engine = Engine(Scenario(seed, 100, num_requests=24))
    out = engine.step([None, *engine.active()[1:]])
    lists, tokens = copy.deepcopy(out.tolists()), out.sampled_token_ids.clone()
    engine.finish()
    for req_id in engine.transcripts:
        engine.runner.remove_request(req_id)
    del engine
    assert out.tolists() == lists
    assert torch.equal(out.sampled_token_ids, tokens)
    assert pickle.loads(pickle.dumps(lists)) == lists


@pytest.mark.parametrize("seed", range(4))
def test_a_pickled_output_has_the_same_tensors_and_lists(seed):
    engine = Engine(Scenario(seed, 100, num_requests=24))
    req_ids = engine.active()[1:]
    out = engine.step([None, *req_ids], {req_ids[0]: [1, 2]})
    again = pickle.loads(pickle.dumps(out))
    assert (again.req_ids, again.tolists()) == (out.req_ids, out.tolists())
    names = ["sampled_token_ids", "num_sampled", "num_nans", "entropy"]
    for name in names + [f"{kind}_tensors" for kind in ("logprobs", "named", "vocab")]:
        torch.testing.assert_close(getattr(again, name), getattr(out, name), rtol=0, atol=0)
    ids, offsets, overflow = out.kept_tensors
    end = offsets[-1]  # A pickle may leave out the unused room after the last set.
    copied = again.kept_tensors
    torch.testing.assert_close((copied[0][:end], *copied[1:]), (ids[:end], offsets, overflow))


def test_a_pickled_output_keeps_a_processors_error():
    out = step_of({"logits_processors": [lambda *_: 1 / 0]})
    assert "division by zero" in pickle.loads(pickle.dumps(out)).tolists().errors["0"]


def test_pickled_stateless_outputs_still_merge():
    out = pickle.loads(pickle.dumps(sample(as_logits(ROW), SamplingParams())))
    assert dp.merge([out, out]).req_ids == ["0", "1"]


@pytest.mark.parametrize(
    "params",
    [
        {"logprob_token_ids": [777]},
        {"logprobs": -1},
        {"logprobs": 2},
        {"return_sampling_mask": True, "temperature": 1, "top_k": 2},
    ],
    ids=str,
)
def test_a_pickle_with_an_id_just_past_the_vocabulary_is_refused(params):
    row = np.zeros(1000)
    row[[5, 777]] = 99, 9
    saved = pickle.dumps(start(1000, **params).step(["a"], as_logits(row)))
    old, new = (np.int32(token).tobytes() for token in (777, 1000))
    assert saved.count(old) == 1
    with pytest.raises(ValueError, match="token id 1000"):
        pickle.loads(saved.replace(old, new))


def test_a_pickle_with_more_tokens_than_rows_is_refused():
    saved = pickle.dumps(start(1000, allowed_token_ids=[777]).step(["a"], torch.zeros(1, 1000)))
    old, new = (np.array([777, count], np.int32).tobytes() for count in (1, 2))
    assert saved.count(old) == 1
    with pytest.raises(ValueError, match="2 tokens from 1 rows"):
        pickle.loads(saved.replace(old, new))


def test_a_given_output_is_overwritten_in_place():
    params = {"seed": 1, "logprobs": 2, "return_sampling_mask": True, "top_p": 0.8}
    reused, fresh = start(4, **params), start(4, **params)
    out = reused.step(["a"], as_logits(ROW))
    fresh.step(["a"], as_logits(ROW))
    tokens = out.sampled_token_ids
    for row in ([9, 0, 0, 0], [0, 1, 1, 0], [np.nan] * 4):
        reused.run(reused.prepare(["a"]), as_logits(row), out=out)
        expected = fresh.step(["a"], as_logits(row))
        assert out.tolists() == expected.tolists()
        assert torch.equal(tokens, expected.sampled_token_ids)
        assert torch.equal(out.logprobs_tensors.logprobs, expected.logprobs_tensors.logprobs)


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize(
    "take",
    [
        lambda out: out.sampled_token_ids[:, 0],
        lambda out: out.logprobs_tensors.logprobs.detach(),
        lambda out: out.named_tensors.logprobs,
        lambda out: out.entropy,
    ],
)
def test_a_backward_pass_that_needs_a_tensor_which_out_overwrote_raises(take, inference):
    runner, logits = Runner(8), torch.zeros(1, 8)
    params = SamplingParams(logprobs=0, logprob_token_ids=[1], return_entropy=True)
    runner.add_request("a", [1], params)
    out, weight = runner.step(["a"], logits), torch.ones((), requires_grad=True)
    for _ in range(2):
        first, second = ((weight * take(out)).sum() for _ in range(2))
        first.backward()
        with torch.inference_mode(inference):
            runner.step(["a"], logits, out=out)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            second.backward()
