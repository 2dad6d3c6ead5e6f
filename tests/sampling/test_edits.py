"""Each edit on a row small enough to work out by hand."""

import numpy as np
import pytest
import torch

from reference.edits import FP32_MAX
from reference.shortcuts import kept, processed, start, step

INF = np.inf


def masked(size=6, **request):
    return sorted(set(range(size)) - set(kept([0] * size, **request)))


def test_bias_comes_before_the_repetition_penalty():
    assert list(processed([-1, 1], logit_bias={0: 3}, repetition_penalty=2)) == [1, 1]


def test_edits_round_to_fp32_one_at_a_time():
    x = np.float32(1e8) + np.float32(3)
    row = processed(
        [1e8, 0], output=[0], logit_bias={0: 3}, frequency_penalty=-3, presence_penalty=-3
    )
    assert row[0] == x == 1e8


def test_a_nan_that_an_edit_makes_is_out_and_is_not_counted():
    lists = step(start(2, temperature=0, logit_bias={0: -INF}), [INF, 1])
    assert (lists.sampled_token_ids, lists.num_nans) == ([[1]], [0])


def test_an_edit_that_overflows_takes_all_the_mass():
    assert kept([3e38, 3.2e38], logit_bias={0: 3e38}) == [0]


@pytest.mark.parametrize(
    ("last_n", "expected"),
    [(3, [0.25, -0.25, 2]), (-1, [-0.25, -0.25, 2]), (0, [2, 2, 2]), (None, [1, 0.25, 2])],
)
def test_penalty_last_n_counts_prompt_and_output_alike(last_n, expected):
    penalties = {"repetition_penalty": 2, "frequency_penalty": 0.5, "presence_penalty": 0.25}
    row = processed([2, 2, 2], prompt=[0, 0, 1], output=[1], penalty_last_n=last_n, **penalties)
    assert list(row) == expected


def test_placeholders_in_a_prompt_fill_a_window_and_match_nothing():
    row = processed([2, 2], prompt=[0, 1, -200, 2], penalty_last_n=3, repetition_penalty=2)
    assert list(row) == [2, 1]
    assert masked(prompt=[9, 3, 9], no_repeat_ngram_size=2) == []
    assert not processed([0] * 4, prompt=[9, 1, 2, 9, 1], dry_multiplier=1).any()


def test_bad_words_look_at_the_output_only():
    words = [[1, 2], [0, 1, 3], [5]]
    assert masked(prompt=[0, 1], bad_words_token_ids=words) == [5]
    assert masked(prompt=[0], output=[1], bad_words_token_ids=words) == [2, 5]
    assert masked(output=[0, 1], bad_words_token_ids=words) == [2, 3, 5]


def test_min_tokens_masks_eos_even_when_it_is_ignored():
    options = {"eos_token_ids": [4]}
    assert masked(options=options, min_tokens=1, ignore_eos=True, stop_token_ids=[2]) == [2, 4]


def test_min_tokens_gives_way_when_only_stop_ids_are_finite():
    row = [-INF, 1, np.nan, 2]
    assert kept(row, options={"on_nan": "mask"}, min_tokens=3, stop_token_ids=[1, 3]) == [3, 1]


def test_a_bitmask_is_read_lowest_bit_first_and_may_be_too_wide():
    mask = torch.tensor([[-(2**31) + 2, 1 + 2**20, -1]], dtype=torch.int32)
    lists = step(start(40, return_sampling_mask=True), [0] * 40, grammar_bitmask=mask)
    assert lists.logprobs[0][0].kept_token_ids == [1, 31, 32]


@pytest.mark.parametrize("columns", [40, 64])
def test_a_mask_with_a_column_for_each_token_is_not_taken_for_a_bitmask(columns):
    mask = torch.zeros(1, columns, dtype=torch.int32)
    mask[0, 1] = 1  # As a bitmask, this would allow token 32.
    with pytest.raises(ValueError, match="must be packed: 32 tokens in each of 2 words"):
        step(start(40), [0] * 40, grammar_bitmask=mask)


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({"no_repeat_ngram_size": 3}, [3]),
        ({"no_repeat_ngram_size": 1}, [1, 2, 3]),
        ({"no_repeat_ngram_size": 4}, []),
        ({"no_repeat_ngram_size": 9}, []),
        ({"no_repeat_ngram_size": 3, "no_repeat_ngram_window": 5}, [3]),
        ({"no_repeat_ngram_size": 3, "no_repeat_ngram_window": 4}, []),
        ({"no_repeat_ngram_size": 3, "no_repeat_ngram_exempt_ids": [3]}, []),
    ],
    ids=str,
)
def test_a_token_that_would_repeat_an_ngram_is_masked(params, expected):
    assert masked(prompt=[1, 2, 3], output=[1, 2], **params) == expected


@pytest.mark.parametrize(
    ("params", "loss"),
    [
        ({}, 1.4),
        ({"dry_breaker_ids": [0]}, 0.8),
        ({"dry_breaker_ids": [1]}, 0),
        ({"dry_breaker_ids": [3]}, 0),
        ({"dry_penalty_last_n": 6}, 0.8),
        ({"dry_penalty_last_n": 0}, 0),
        ({"dry_allowed_length": 4}, 0),
        ({"dry_allowed_length": 1, "dry_base": 3}, 7.2),
    ],
    ids=str,
)
def test_dry_lowers_the_token_that_would_extend_a_repeat(params, loss):
    row = processed([0] * 5, prompt=[0, 1, 2, 3, 0, 1, 2], dry_multiplier=0.8, **params)
    assert row == pytest.approx([0, 0, 0, -loss, 0], rel=1e-6)


@pytest.mark.parametrize(("multiplier", "loss"), [(2**-100, 2.0**27), (4, FP32_MAX)])
def test_dry_caps_its_exponent_and_its_loss(multiplier, loss):
    row = processed([0, 0], prompt=[1] * 500, dry_multiplier=multiplier, dry_base=2)
    assert list(row) == [0, -loss]


def test_dry_measures_a_repeat_of_a_thousand_tokens_in_full():
    base = 1 + 2**-7
    row = processed([0, 0], prompt=[1] * 1003, dry_multiplier=1, dry_base=base)
    assert list(row) == pytest.approx([0, -(base**1000)], rel=1e-6)
