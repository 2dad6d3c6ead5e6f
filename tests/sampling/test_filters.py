"""Each filter on a row small enough to work out by hand."""

import numpy as np
import pytest

from reference.filters import STAGES
from reference.noise import uniform
from reference.shortcuts import as_logits, kept, processed, start

P = np.log([0.40, 0.30, 0.15, 0.10, 0.05])
ALL = [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({"top_k": 2}, [0, 1]),
        ({"top_k": -1}, ALL),
        ({"top_p": 0.71}, [0, 1, 2]),
        ({"min_p": 0.3}, [0, 1, 2]),
        ({"min_p": 1}, [0]),
        ({"typical_p": 0.25}, [1]),
        ({"typical_p": 0.4}, [0, 1]),
        ({"epsilon_cutoff": 0.2}, [0, 1]),
        ({"epsilon_cutoff": 0.9}, [0]),
        ({"eta_cutoff": 0.2}, [0, 1, 2]),
        ({"top_h": 0.6}, [0, 1]),
        ({"top_h": 0.01}, [0]),
        ({"top_h": 1}, ALL),
        ({"p_less": True}, [0, 1]),
        ({"p_less": True, "top_k": 2}, [0]),
        ({"xtc_probability": 1, "xtc_threshold": 0.12}, [2, 3, 4]),
        ({"xtc_probability": 1, "xtc_threshold": 0.35}, ALL),
        ({"xtc_threshold": 0.12}, ALL),
        ({"temperature": 0, "top_k": 1, "xtc_probability": 1, "typical_p": 0.25}, ALL),
        ({"temperature": 9, "top_p": 0.69}, [0, 1, 2, 3]),
        ({"temperature": 9, "top_p": 0.69, "filter_order": "llama.cpp"}, [0, 1]),
        ({"min_p": 0.3, "top_p": 0.8}, [0, 1]),
        ({"min_p": 0.3, "top_p": 0.8, "filter_order": "transformers"}, [0, 1, 2]),
        ({"xtc_probability": 1, "xtc_threshold": 0.12, "top_k": 2}, [1]),
        (
            {"xtc_probability": 1, "xtc_threshold": 0.12, "top_k": 2, "filter_order": ["xtc"]},
            [2, 3],
        ),
    ],
    ids=str,
)
def test_filters_keep_the_band_that_their_rules_give(params, expected):
    assert kept(P, **params) == expected


def test_top_n_sigma_measures_the_finite_logits_only():
    assert kept([4, 3, 2, 1, 0], top_n_sigma=1) == [0, 1]
    row = [4, 3, 2, 1, 0, -np.inf, np.nan]
    assert kept(row, options={"on_nan": "mask"}, top_n_sigma=1, temperature=5) == [0, 1]


def test_top_n_sigma_is_not_upset_by_a_large_offset():
    assert kept(np.array([4, 3, 2, 1, 0]) + 1e7, top_n_sigma=1) == [0, 1]


@pytest.mark.parametrize(
    "params",
    [
        {"epsilon_cutoff": 0.9},
        {"eta_cutoff": 0.9},
        {"min_p": 1},
        {"typical_p": 0.01},
        {"p_less": True},
    ],
    ids=str,
)
def test_threshold_filters_do_not_split_a_tie_for_the_top(params):
    assert kept([0, 9, 9, 0, 9], **params) == [1, 2, 4]


@pytest.mark.parametrize("size", [10, 1000, 10_000, 128_000])
@pytest.mark.parametrize("tenths", [1, 3, 5, 7])
def test_top_p_on_equal_logits_stops_exactly_where_it_is_reached(size, tenths):
    assert kept(np.ones(size), top_p=tenths / 10) == list(range(size * tenths // 10))


def test_typical_p_keeps_its_mass_when_a_huge_temperature_makes_all_tokens_alike():
    ids = kept(-np.arange(1000), temperature=1e30, typical_p=0.3)
    assert len(ids) >= 300
    assert ids == list(range(ids[0], ids[-1] + 1))


def test_tokens_too_unlikely_to_have_mass_stay_while_no_filter_is_on():
    assert kept([0, -500, -3e38]) == [0, 1, 2]


def test_greedy_starts_just_below_a_temperature_of_1e_minus_5():
    assert processed([1, 0], temperature=0.99e-5)[0] == 1
    assert processed([1, 0], temperature=1e-5)[0] == pytest.approx(1e5)


@pytest.mark.parametrize(("size", "threshold"), [(2, 0.5), (10, 0.1), (5000, 0.0002), (7, 0)])
def test_xtc_counts_a_token_that_is_exactly_at_its_threshold(size, threshold):
    assert kept([1] * size, xtc_probability=1, xtc_threshold=threshold) == [size - 1]


def test_xtc_at_threshold_0_counts_a_token_whose_probability_underflows():
    assert kept([0, -1000], xtc_probability=1, xtc_threshold=0) == [1]


def test_min_p_keeps_a_token_that_is_exactly_at_its_threshold():
    for gap in np.arange(1, 64) / 64:
        assert kept([0, -gap, -2], min_p=np.exp(-gap)) == [0, 1]


def test_top_n_sigma_keeps_all_tokens_at_plus_infinity():
    assert kept([np.inf, 1, np.inf], top_n_sigma=1) == [0, 2]


def test_xtc_acts_when_its_own_coin_says_so():
    acted = [kept(P, seed=s, xtc_probability=0.3, xtc_threshold=0.12) != ALL for s in range(100)]
    assert acted == [uniform(s, 0, 0, hash_seed=1)[0] < 0.3 for s in range(100)]
    assert 15 < sum(acted) < 45


@pytest.mark.parametrize(
    ("row", "params", "temperature"),
    [
        (P, {}, 1.3651),
        ([*P, -np.inf], {}, 1.3651),
        (P, {"dynatemp_exponent": 2}, 1.2484),
        ([1, 1, 1], {}, 1.5),
        ([1, -np.inf], {}, 1),
        (P, {"top_k": 1, "filter_order": "llama.cpp"}, 1),
        ([1, -200], {"temperature": 0.25}, 1e-5),
        ([1, -200], {"dynatemp_exponent": 0}, 1.5),
    ],
)
def test_dynamic_temperature_follows_the_entropy(row, params, temperature):
    scaled = processed(row, dynatemp_range=0.5, **params)[0]
    assert row[0] / scaled == pytest.approx(temperature, rel=1e-4)


def test_top_p_decays_to_its_minimum_and_starts_again_after_the_reset_id():
    params = {"top_p": 0.9, "top_p_decay": 0.5, "top_p_min": 0.2, "top_p_reset_id": 7}
    output = [1, 1, 1, 1, 7, 1]
    sizes = [len(kept([0] * 200, prompt=[7, 1], output=output[:n], **params)) for n in range(7)]
    assert sizes == [180, 90, 45, 40, 40, 180, 90]


def test_a_partial_filter_order_is_completed_in_the_default_order():
    row = np.random.default_rng(0).normal(0, 2, 300)
    params = {"temperature": 2, "top_k": 90, "top_p": 0.9, "min_p": 0.02, "typical_p": 0.8}
    full = list(dict.fromkeys(["top_p", *STAGES]))
    assert kept(row, filter_order=["top_p"], **params) == kept(row, filter_order=full, **params)
    assert kept(row, filter_order=["top_p"], **params) != kept(row, **params)


def test_trace_ends_with_the_processed_logits_and_changes_nothing():
    params = {"temperature": 0.7, "top_k": 4, "typical_p": 0.6, "repetition_penalty": 1.5}
    runner = start(5, **params)
    _, last = runner.trace("a", as_logits(P)[0])[-1]
    assert last.tolist() == list(processed(P, **params))
    assert runner.output_token_ids("a") == []
