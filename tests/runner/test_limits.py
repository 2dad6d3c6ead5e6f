"""At each stated limit the results are right, and past it the call is refused."""

import numpy as np
import pytest
import torch

from reference.shortcuts import check_one, decode, start, step
from samedraw import Runner, SamplingParams

MAX_VOCAB_SIZE = MAX_LIST_SIZE = 2**22
MAX_DRAFTS = 1024


def test_the_largest_vocabulary_is_accurate_where_masses_lose_the_most():
    row = np.full(MAX_VOCAB_SIZE, -27.75, np.float32)  # Just too low to have any mass.
    row[-1] = 0
    check_one(row, temperature=0, logprobs=0, return_entropy=True)


def test_the_largest_vocabulary_does_not_overflow_the_sum_of_masses():
    params = {"top_p": 0.5, "return_entropy": True, "logprobs_mode": "processed_logprobs"}
    check_one(np.zeros(MAX_VOCAB_SIZE, np.float32), seed=1, **params)


@pytest.mark.parametrize(
    ("name", "limit"),
    [("vocab_size", MAX_VOCAB_SIZE), ("max_num_reqs", 2**20), ("max_model_len", 2**28)],
)
def test_a_runner_past_a_limit_is_refused_with_that_limit(name, limit):
    with pytest.raises(ValueError, match=f"{name}.*{limit}"):
        Runner(**{"vocab_size": 4, name: limit + 1})


def test_a_list_may_reach_its_limit_and_no_more():
    ids = [0] * MAX_LIST_SIZE
    assert step(start(4, stop_token_ids=ids), [99, 0, 0, 0]).finish_reasons == ["stop"]
    with pytest.raises(ValueError, match=f"stop_token_ids.*{MAX_LIST_SIZE}"):
        SamplingParams(stop_token_ids=[*ids, 0])


def test_drafts_may_reach_their_limit_and_no_more():
    def verify(count):
        logits = torch.tensor([0.0, 1]).expand(count + 1, -1)
        return start(2, temperature=0).step(["a"], logits, draft_token_ids={"a": [1] * count})

    assert verify(MAX_DRAFTS).tolists().sampled_token_ids == [[1] * (MAX_DRAFTS + 1)]
    with pytest.raises(ValueError, match=f"drafts.*{MAX_DRAFTS}"):
        verify(MAX_DRAFTS + 1)


@pytest.mark.parametrize("huge", [2**31, 2**32 + 1, 10**30])
def test_counts_beyond_any_history_do_not_wrap_around(huge):
    names = ["top_k", "max_tokens", "dry_allowed_length", "no_repeat_ngram_size", "penalty_last_n"]
    rule = {"min_pattern_size": 1, "max_pattern_size": huge, "min_count": huge}
    common, row = {"seed": 1, "frequency_penalty": 0.5}, [0, 1, 2, 3]
    counts = dict.fromkeys(names, huge) | {"dry_multiplier": 9, "repetition_detection": rule}
    expected = decode(start(4, penalty_last_n=-1, **common), row, 20)
    assert decode(start(4, **counts, **common), row, 20) == expected
