import math

import numpy as np
import pytest
import torch

from reference.compare import assert_close
from reference.edits import FP32_MAX
from reference.scenarios import MODES
from reference.shortcuts import check_one, report, start

ROW = [2, 1, 0, -1]
INF = np.inf


def test_with_top_k_1_the_processed_logprob_is_0_and_the_raw_one_is_not():
    assert report(ROW, top_k=1, logprobs=0, logprobs_mode="processed_logprobs").logprob == 0
    assert_close(report(ROW, top_k=1, logprobs=0).logprob, -0.440189699)


def test_a_reward_score_comes_back_without_the_rest_of_the_vocabulary():
    logits = torch.full((1, 128_256), 3, dtype=torch.bfloat16)
    logits[0, 0] = -21.75
    runner = start(128_256, max_tokens=1, logprob_token_ids=[0], logprobs_mode="raw_logits")
    out = runner.step(["a"], logits)
    (entry,) = out.tolists().logprobs[0]
    assert (entry.named, entry.top) == ([(0, -21.75)], [])
    assert out.named_tensors.logprobs.tolist() == [-21.75]
    assert out.vocab_tensors is None


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("temperature", [1e-5, 1, 3e38])
@pytest.mark.parametrize(
    "row", [[FP32_MAX, -FP32_MAX, 0], [-FP32_MAX] * 3, [INF, 1, -INF], [1e-45, 0, -1e-45]], ids=str
)
def test_extreme_values_saturate_and_stay_accurate(row, temperature, mode):
    asked = {"logprobs": -1, "logprob_token_ids": [0, 1, 2], "return_entropy": True}
    check_one(row, seed=1, temperature=temperature, logprobs_mode=mode, **asked)


@pytest.mark.parametrize("gap", [9, 12, 15, 16.5, 17, 17.5, 18, 20, 25])
def test_a_long_tail_counts_in_the_normaliser_and_the_entropy(gap):
    """Tiles that hold one high token beside low ones are the worst case for integer masses."""
    for peaks in (slice(5, 6), slice(5, None, 128)):
        row = np.full(151_936, -gap, np.float32)
        row[peaks] = 0
        check_one(row, temperature=0, logprobs=1, return_entropy=True)


def test_order_and_rank_go_by_logits_that_division_would_merge():
    row = [1, 1 + 2**-23, 1]
    params = {"temperature": 3e38, "logprobs_mode": "processed_logprobs"}
    entry = report(row, logprobs=3, trace_decode_token_ids=[1], **params)
    assert (entry.rank, [token for token, _ in entry.top]) == (1, [1, 0, 2])


def test_minus_zero_ties_with_zero():
    entry = report([-0.0, 0.0], temperature=0, logprobs=2, logprobs_mode="raw_logits")
    assert (entry.token_id, entry.rank) == (0, 2)
    assert math.copysign(1, entry.logprob) == 1


@pytest.mark.parametrize(
    ("mode", "outcomes"),
    [("raw_logprobs", 8), ("raw_logits", 8), ("tempered_logprobs", 7), ("processed_logprobs", 3)],
)
def test_entropy_is_that_of_the_stage_that_the_mode_names(mode, outcomes):
    entry = report([0] * 8, top_k=3, logit_bias={0: -INF}, return_entropy=True, logprobs_mode=mode)
    assert_close(entry.entropy, math.log(outcomes))


@pytest.mark.parametrize(("cap", "expected"), [(2, [3, 1]), (3, [3, 1, 2]), (4, [3, 1, 2])])
def test_a_kept_set_past_its_cap_gives_its_first_ids_and_a_flag(cap, expected):
    entry = report([0, 2, 2, 3], top_k=3, return_sampling_mask=True, max_kept_tokens=cap)
    assert (entry.kept_token_ids, entry.kept_overflow) == (expected, cap < 3)


@pytest.mark.parametrize("n", [127, 129, 4096, 4097, 9000])
def test_a_wide_top_n_is_in_order_among_ties(n):
    row = np.random.default_rng(n).integers(0, 6, 20_011)
    check_one(row, seed=1, logprobs=n)
    check_one(row, seed=1, logprobs=n, top_k=5000, logprobs_mode="processed_logprobs")
