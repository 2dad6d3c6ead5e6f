"""Mixed batches against float64, token for token. SAMEDRAW_TEST_ROUND picks other seeds."""

import os

import numpy as np
import pytest

from reference.compare import Tally, check
from reference.engine import Engine
from reference.scenarios import LARGE_VOCABS, MEDIUM_VOCABS, SHAPES, SMALL_VOCABS, Scenario
from reference.shortcuts import check_one

FIRST_SEED = 10**7 * int(os.environ.get("SAMEDRAW_TEST_ROUND", "0"))
EVERYTHING = {"logprobs": 3, "return_entropy": True, "return_sampling_mask": True}


@pytest.mark.parametrize(
    ("vocab_sizes", "repeats", "num_steps", "share"),
    [(SMALL_VOCABS, 20, 8, 0.005), (MEDIUM_VOCABS, 16, 5, 0.01), (LARGE_VOCABS, 6, 3, 0.02)],
    ids=["small", "medium", "large"],
)
def test_mixed_batches_match_float64(vocab_sizes, repeats, num_steps, share):
    tally = Tally()
    for vocab_size in vocab_sizes:
        for i in range(repeats):
            scenario = Scenario(FIRST_SEED + 20 * vocab_size + i, vocab_size, num_steps=num_steps)
            check(Engine(scenario).finish(), tally)
    tally.assert_excuses_are_rare(share)


@pytest.mark.parametrize(
    "params",
    [
        {"top_k": 4096},
        {"top_k": 4097},
        {"top_k": 15000, "top_p": 0.93},
        {"top_p": 0.61, "temperature": 20},
        {"min_p": 1e-6, "top_p": 0.83},
        {"typical_p": 0.43},
        {"typical_p": 0.81, "top_k": 9000, "top_p": 0.77, "filter_order": ["typical_p"]},
        {"top_n_sigma": 3.1, "temperature": 2},
        {"epsilon_cutoff": 1e-6, "eta_cutoff": 2e-3},
        {"top_k": 50, "keep_ties": True, "top_p": 0.83},
        {"top_k": 9000, "keep_ties": True, "min_p": 1e-9},
        {"top_h": 0.61, "temperature": 3},
        {"p_less": True},
        {"p_less": True, "temperature": 5, "top_k": 3000},
        {"xtc_probability": 1, "xtc_threshold": 4e-5, "top_p": 0.71, "filter_order": ["xtc"]},
        {"dynatemp_range": 0.5, "top_k": 12000, "filter_order": "llama.cpp"},
    ],
    ids=str,
)
def test_cuts_among_thousands_of_tokens_match_float64(params):
    tally, rng = Tally(), np.random.default_rng(FIRST_SEED)
    params = params | EVERYTHING | {"logprobs_mode": "processed_logprobs"}
    for seed, shape in enumerate(SHAPES.values()):
        row = shape(rng, 20011).astype(np.float32)
        check_one(row, options={"on_nan": "mask"}, tally=tally, seed=seed, **params)
    assert tally.excused <= 1
