"""The controls of a think block: its own filters, and its end at a loop."""

import pickle
import random

import pytest
import torch

from reference.request import Request
from reference.shortcuts import as_logits, decode, kept, start
from samedraw import ParameterError, ParameterTypeError, Runner, SamplingParams, explain

ROW = [4, 3, 2, 1, 0]
MARKERS = {"think_start_ids": [3], "think_end_ids": [4]}
LOOP = {"min_pattern_size": 1, "max_pattern_size": 2, "min_count": 3, "end_thinking": True}


@pytest.mark.parametrize(("prompt", "size"), [([3], 3), ([0], 1), ([3, 0, 4], 1), ([4, 3, 1], 3)])
def test_thinking_params_apply_only_while_a_block_is_open(prompt, size):
    params = {"top_k": 1, "thinking_params": {"top_k": 3}}
    assert kept(ROW, prompt=prompt, options=MARKERS, **params) == [0, 1, 2][:size]


def test_fields_that_thinking_params_leave_out_are_inherited():
    params = {"min_p": 0.3, "top_k": 1, "thinking_params": {"top_k": 4, "top_p": None}}
    assert kept(ROW, prompt=[3], options=MARKERS, **params) == [0, 1]
    stages = explain(as_logits(ROW), SamplingParams(thinking_params={"top_p": 0.5}), [3], **MARKERS)
    assert [stage.name for stage in stages.stages] == ["raw", "temperature", "top_p"]


def test_a_draft_that_closes_the_block_changes_the_filters_within_the_step():
    params = {"top_k": 1, "thinking_params": {"top_k": 3}, "return_sampling_mask": True}
    runner = start(5, [3], options=MARKERS, **params)
    logits = as_logits([2, 1, 0, 0, 99], ROW)
    (entries,) = runner.step(["a"], logits, draft_token_ids={"a": [4]}).tolists().logprobs
    assert [entry.kept_token_ids for entry in entries] == [[4, 0, 1], [0]]


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"seed": 1}, ParameterError, "thinking_params cannot have 'seed'"),
        ({"presence_penalty": 1}, ParameterError, "cannot have 'presence_penalty'"),
        ({"top_p": 2}, ParameterError, "thinking_params: top_p must be"),
        ({"top_k": "3"}, ParameterTypeError, "top_k must be an integer"),
        ([("top_k", 3)], ParameterTypeError, "thinking_params must be a map"),
    ],
)
def test_other_fields_and_bad_values_are_refused_by_name(fields, error, message):
    with pytest.raises(error, match=message):
        SamplingParams(thinking_params=fields)


def test_the_new_fields_read_back_and_pickle():
    fields = {"thinking_params": {"top_k": 3, "filter_order": []}, "repetition_detection": LOOP}
    fields["exponential_decay_length_penalty"] = (2, 1.5)
    assert pickle.loads(pickle.dumps(SamplingParams(**fields))).to_dict() == fields


@pytest.mark.parametrize("fields", [{"thinking_params": {}}, {"repetition_detection": LOOP}])
def test_both_controls_are_refused_without_markers(fields):
    with pytest.raises(ParameterError, match=f"{next(iter(fields))}.* needs a runner with think_"):
        Runner(5).add_request("a", [3], SamplingParams(**fields))


@pytest.mark.parametrize("closing", [[4], [2, 1, 1, 1, 4]])
def test_a_loop_closes_the_block_and_the_next_one_ends_the_request(closing):
    options = MARKERS | {"think_closing_ids": closing}
    expected = [0, 0, 0, *closing, 0, 0, 0]
    for done in range(len(expected)):  # However much of it the request resumes from.
        runner = start(5, [3], expected[:done], options, temperature=0, repetition_detection=LOOP)
        assert decode(runner, ROW, 20) == expected[done:]
        assert runner.step(["a"], as_logits(ROW)).tolists().finish_reasons == ["repetition"]


def test_a_loop_closes_the_block_where_the_engine_does_the_stopping():
    runner = start(5, [3], [], MARKERS | {"stop": False}, temperature=0, repetition_detection=LOOP)
    assert decode(runner, ROW, 9) == [0, 0, 0, 4, 0, 0, 0, 0, 0]


@pytest.mark.parametrize("seed", range(60))
def test_appending_and_truncating_leave_the_state_that_the_history_implies(seed):
    """Appends of hundreds of tokens take the bulk path."""
    rng = random.Random(seed)
    options = {"think_start_ids": [3], "think_end_ids": [4, 2], "think_closing_ids": [1, 4, 2]}
    params = {"temperature": 0, "repetition_detection": LOOP | {"min_count": rng.choice([3, 6])}}
    runner, request = start(5, [3], [], options, **params), Request(params, [3], [], options)
    for _ in range(8):
        if rng.random() < 0.5 or request.finish_reason():
            length = max(len(request.output) - rng.choice([1, 2, 9, 150]), 0)
            runner.truncate("a", length)
            request = Request(params, [3], request.output[:length], options)
        else:
            tokens = rng.choices(range(5), [8, 3, 2, 1, 2], k=rng.choice([1, 4, 200]))
            runner.append(["a"], torch.tensor([tokens]))
            for token in tokens:
                request = request if request.finish_reason() else request.after([token])
        assert runner.output_token_ids("a") == request.output
        (tokens,) = runner.step(["a"], as_logits(ROW), commit=False).tolists().sampled_token_ids
        assert tokens == ([] if request.finish_reason() else [request.closing_token() or 0])
