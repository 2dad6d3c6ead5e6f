import math

import pytest
import torch

from reference.drafting import ProcessingEngine
from reference.engine import Engine
from reference.scenarios import Scenario, pack_bits
from reference.shortcuts import as_logits, start
from samedraw import Runner, SamplingParams

FALLING = as_logits([4, 3, 2, 1])


@pytest.mark.parametrize("seed", range(25))
def test_a_processor_that_changes_nothing_changes_no_bit(seed):
    scenario = Scenario(seed)
    got, want = ProcessingEngine(scenario).finish(), Engine(scenario).finish()
    assert repr(got.transcripts) == repr(want.transcripts)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_it_gets_every_row_after_the_edits_and_before_the_filters(dtype):
    params = {"temperature": 0.5, "top_k": 1, "logit_bias": {3: 0.25}, "frequency_penalty": 1}
    runner = start(4, options={"on_nan": "mask"}, **params)
    runner.add_request("own", [0], SamplingParams(logits_processors=[lambda _p, _o, row: -row]))
    runner.add_request("ended", [0], SamplingParams(max_tokens=1), [1])
    logits = torch.tensor([[4, 3, math.nan, 1, 99]] * 7, dtype=dtype)
    mask = pack_bits([[0, 1, 1, 1]] + [[1] * 4] * 6)
    seen = []
    runner.step(
        ["a", None, "own", "ended"],
        logits,
        mask,
        draft_token_ids=torch.tensor([[1], [0], [-1], [0]]),
        num_drafts=[1, 0, 1, 1],
        batch_processor=lambda rows: seen.append(rows) or rows,
    )
    (rows,), inf = seen, math.inf
    assert rows.dtype == torch.float32
    assert rows.tolist() == [
        [-inf, 3, -inf, 1.25],
        [4, 2, -inf, 1.25],
        [0] * 4,
        [-4, -3, inf, -1],
        *[[0] * 4] * 3,
    ]


@pytest.mark.parametrize(
    "negate",
    [
        torch.neg,
        torch.Tensor.neg_,
        lambda rows: -rows.double().requires_grad_(),
        lambda rows: (-rows).T.contiguous().T,
    ],
    ids=["new", "in place", "double with a gradient", "strided"],
)
def test_the_filters_and_processed_logprobs_follow_it_and_raw_ones_do_not(negate):
    runner = start(4, top_k=1, temperature=0.5, logprobs=0, logprobs_mode="processed_logits")
    runner.add_request("b", [0], SamplingParams(top_k=1, logprobs=0, logprobs_mode="raw_logits"))
    logits = FALLING.repeat(2, 1)
    lists = runner.step(["a", "b"], logits, batch_processor=negate).tolists()
    assert [(entry.token_id, entry.logprob) for (entry,) in lists.logprobs] == [(3, -2), (3, 1)]
    assert torch.equal(logits, FALLING.repeat(2, 1))


def test_a_row_that_it_empties_fails_alone():
    runner = start(4, temperature=0)
    runner.add_request("b", [0], SamplingParams(temperature=0))
    spoil = as_logits([math.nan] * 4, [math.nan, 0, 0, 0])
    lists = runner.step(["a", "b"], FALLING.expand(2, -1), batch_processor=spoil.add).tolists()
    assert (lists.sampled_token_ids, lists.finish_reasons) == ([[], [1]], ["error", None])


def test_one_batch_runs_with_it_and_without():
    runner = start(4, temperature=0)
    batch = runner.prepare([None, "a"])
    for processor, token in (torch.neg, 3), (None, 0), (torch.neg, 3):
        out = runner.run(batch, FALLING.expand(2, -1), commit=False, batch_processor=processor)
        assert out.tolists().sampled_token_ids == [[token]]


def test_a_bad_processor_fails_the_call_and_changes_no_request():
    runner = start(4, temperature=0, presence_penalty=9)
    for error, message, processor in (
        (ZeroDivisionError, "division", lambda _: 1 / 0),
        (TypeError, "batch_processor must be a callable", "neg"),
        (ValueError, "must return a tensor, got NoneType", lambda _: None),
        (ValueError, r"of shape \[2, 4\], got \[4\]", lambda rows: rows[0]),
        (TypeError, "must return floats, got torch.bool", lambda rows: rows > 0),
        (ValueError, "cannot call its own runner", lambda _: len(runner)),
    ):
        with pytest.raises(error, match=message):
            runner.step(
                ["a"], FALLING.expand(2, -1), draft_token_ids={"a": [0]}, batch_processor=processor
            )
    assert runner.step(["a"], FALLING).tolists().sampled_token_ids == [[0]]


SPOILERS = {
    "set_": lambda tensor: tensor.set_(torch.zeros(1, dtype=tensor.dtype)),
    "data": lambda tensor: setattr(tensor, "data", torch.zeros_like(tensor)),
    "zero_": torch.Tensor.zero_,
    "grow": lambda tensor: tensor.resize_(2 * tensor.numel()),
    "free": lambda tensor: tensor.untyped_storage().resize_(0),
}


def large_step(runner, before_draw, with_batch_processor):
    """Its logits are large enough that freeing them unmaps their pages."""
    logits = torch.zeros(2, 2**22 + 2**20)[:, :1000]
    logits[0, 7] = logits[1, 9] = 5
    tensors = [logits, torch.full((2, 32), -1, dtype=torch.int32), torch.tensor([[7]]).int()]

    def spoil(*arguments):
        for tensor in tensors:
            before_draw(tensor)
        return arguments[-1]

    own = None if with_batch_processor else [spoil]
    runner.add_request("a", [0], SamplingParams(temperature=0, logprobs=0, logits_processors=own))
    keywords = {"draft_token_ids": tensors[2], "num_drafts": [1]}
    keywords["batch_processor"] = spoil if with_batch_processor else None
    del logits
    return runner.step(["a"], *tensors[:2], **keywords).tolists()


@pytest.mark.parametrize("name", SPOILERS)
def test_it_may_do_anything_to_the_steps_own_tensors(name):
    expected = large_step(Runner(1000), lambda _: None, True)
    assert expected.sampled_token_ids == [[7, 9]]
    assert large_step(Runner(1000), SPOILERS[name], True) == expected


@pytest.mark.parametrize("name", ["set_", "data"])
def test_a_requests_own_processor_may_replace_their_storage(name):
    assert large_step(Runner(1000), SPOILERS[name], False).sampled_token_ids == [[7, 9]]


def test_a_requests_own_processor_that_frees_them_fails_the_call():
    runner = Runner(1000)
    with pytest.raises(RuntimeError, match="freed or resized the memory"):
        large_step(runner, SPOILERS["free"], False)
    assert runner.output_token_ids("a") == []


@pytest.mark.parametrize(
    "view",
    [torch.t, lambda rows: rows[1:2].expand(4, 4), lambda rows: rows.as_strided((4, 4), (1, 1), 2)],
    ids=["transposed", "expanded", "overlapping"],
)
def test_it_may_return_any_view_of_its_rows(view):
    runner, logits = Runner(4), torch.randperm(16).reshape(4, 4).float()
    for req_id in "abcd":
        runner.add_request(req_id, [0], SamplingParams(temperature=0))
    out = runner.step([*"abcd"], logits, batch_processor=view)
    assert out.sampled_token_ids[:, 0].tolist() == view(logits).argmax(1).tolist()
