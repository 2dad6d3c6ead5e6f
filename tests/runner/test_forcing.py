"""Thinking budgets, forced tokens and logits processors."""

import numpy as np
import pytest
import torch

from reference.compare import assert_close
from reference.shortcuts import as_logits, decode, processed, report, start, step
from samedraw import SamplingParams

ROW = [9, 0, 0, 0, 0, 0]
THINK = {"think_start_ids": [1, 2], "think_end_ids": [3, 4]}


@pytest.mark.parametrize(
    ("prompt", "budget", "expected"),
    [
        ([1, 2], 2, [0, 0, 3, 4, 0]),
        ([1, 2], 0, [3, 4, 0, 0, 0]),
        ([1, 2, 5, 5, 5], 2, [3, 4, 0, 0, 0]),
        ([1, 2, 5, 3], 2, [4, 0, 0, 0, 0]),
        ([1, 2, 5, 5, 1, 2], 2, [0, 0, 3, 4, 0]),
        ([1, 2, 3, 4, 1, 2, 5], 2, [0, 3, 4, 0, 0]),
        ([1, 2, 3, 4], 0, [0] * 5),
        ([2, 1], 0, [0] * 5),
    ],
)
def test_a_spent_budget_forces_the_end_marker(prompt, budget, expected):
    runner = start(6, prompt, options=THINK, temperature=0, thinking_token_budget=budget)
    assert decode(runner, ROW, 5) == expected


def test_a_closing_phrase_stands_in_for_the_marker():
    options = THINK | {"think_closing_ids": [5, 5, 0, 3, 4]}
    runner = start(6, [1, 2], options=options, temperature=0, thinking_token_budget=1)
    assert decode(runner, ROW, 7) == [0, 5, 5, 0, 3, 4, 0]


def test_a_forced_marker_has_its_true_raw_logprob():
    entry = report(ROW, prompt=[1, 2], options=THINK, thinking_token_budget=0, logprobs=0)
    assert (entry.token_id, entry.rank) == (3, 6)
    assert_close(entry.logprob, as_logits(ROW).log_softmax(1)[0, 3])


def test_traced_tokens_are_emitted_and_then_sampling_resumes():
    assert decode(start(6, temperature=0, trace_decode_token_ids=[4, 5]), ROW, 4) == [4, 5, 0, 0]
    resumed = start(6, output=[4], temperature=0, trace_decode_token_ids=[4, 5])
    assert decode(resumed, ROW, 2) == [5, 0]


def test_a_traced_token_has_its_true_logprob_and_rank_even_when_filtered_out():
    params = {"trace_decode_token_ids": [2], "top_k": 1, "logprobs": 0}
    raw = report([2, 1, 0, -1], **params)
    assert raw.rank == 3
    assert_close(raw.logprob, -2.4401897)
    filtered = report([2, 1, 0, -1], logprobs_mode="processed_logprobs", **params)
    assert (filtered.token_id, filtered.logprob, filtered.rank) == (2, -np.inf, 4)


def test_processors_see_the_history_and_the_edited_row_in_turn():
    calls = []

    def double(prompt, output, row):
        calls.append((list(prompt), list(output), row.dtype, row.tolist()))
        return row * 2

    edits = {"logit_bias": {1: 1}, "bad_words_token_ids": [[2]], "temperature": 4}
    row = processed([1, 2, 3], prompt=[7, 1], output=[0], logits_processors=[double] * 2, **edits)
    assert calls == [
        ([7, 1], [0], torch.float32, [1, 3, -np.inf]),
        ([7, 1], [0], torch.float32, [2, 6, -np.inf]),
    ]
    assert list(row) == [1, 3, -np.inf]


def test_a_processor_that_writes_its_row_leaves_the_logits_and_raw_values_alone():
    def spoil_the_best(_prompt, _output, row):
        row[0] = np.nan
        return row

    logits = as_logits([3, 2, 1])
    params = {"temperature": 0, "logprobs": 1, "logprobs_mode": "raw_logits"}
    lists = start(3, logits_processors=[spoil_the_best], **params).step(["a"], logits).tolists()
    assert (lists.sampled_token_ids, lists.logprobs[0][0].top) == ([[1]], [(0, 3)])
    assert logits.tolist() == [[3, 2, 1]]


def explode(_prompt, _output, _row):
    raise KeyError("no such state")


@pytest.mark.parametrize(
    ("processor", "message"),
    [
        (explode, "no such state"),
        (lambda _prompt, _output, _row: None, "processor"),
        (lambda _prompt, _output, row: row[:2], "processor"),
    ],
    ids=["raises", "returns nothing", "returns too little"],
)
def test_a_broken_processor_fails_its_own_request_alone(processor, message):
    runner = start(6, logits_processors=[processor])
    runner.add_request("b", [0], SamplingParams(temperature=0))
    lists = runner.step(["a", "b"], as_logits(ROW, ROW)).tolists()
    assert (lists.sampled_token_ids, lists.finish_reasons) == ([[], [0]], ["error", None])
    assert message in lists.errors["a"]
    assert step(runner, ROW).errors == lists.errors


def test_an_interrupt_in_a_processor_abandons_the_whole_step():
    def interrupt(_prompt, _output, _row):
        raise KeyboardInterrupt

    runner = start(6, temperature=0)
    runner.add_request("b", [0], SamplingParams(logits_processors=[interrupt]))
    with pytest.raises(KeyboardInterrupt):
        runner.step(["a", "b"], as_logits(ROW, ROW))
    assert runner.output_token_ids("a") == []
    assert decode(runner, ROW, 1) == [0]
