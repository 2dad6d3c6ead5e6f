"""The draw: its distribution, its stream, and the hash's extreme values."""

import numpy as np
import pytest
import torch

from reference.noise import derived_seed, token_hash
from reference.request import Request
from reference.row import Row
from reference.shortcuts import as_logits, check_one, decode, start
from samedraw import Runner, SamplingParams

BOUNDARY_HASHES = [0, 1, 255, 2**24, 2**31 - 1, 2**31, 2**32 - 257, 2**32 - 2, 2**32 - 1]


def draw_many(logits, count, **params):
    """Draws from one row, for 250 consecutive seeds at consecutive positions."""
    runner, req_ids = Runner(len(logits)), [str(i) for i in range(250)]
    for seed, req_id in enumerate(req_ids):
        runner.add_request(req_id, [0], SamplingParams(seed=seed, **params))
    steps = [runner.step(req_ids, logits.expand(250, -1)) for _ in range(count // 250)]
    return torch.cat([out.sampled_token_ids[:, 0] for out in steps]).numpy().astype(np.int64)


def probabilities(logits, **params):
    request = Request(params | {"seed": 0, "logprobs_mode": "processed_logprobs"})
    row = Row(logits.float().numpy(), request)
    return np.exp(row.stage(row.band).values)


def assert_fits(outcomes, p):
    """Pearson's chi-square test, at a significance of 1e-4."""
    observed, expected = np.bincount(outcomes, minlength=len(p)), p * len(outcomes)
    assert not observed[p == 0].any()
    observed, expected = observed[p > 0], expected[p > 0]
    assert expected.min() >= 5
    statistic = ((observed - expected) ** 2 / expected).sum()
    halves = torch.tensor([len(expected) - 1, statistic]) / 2
    assert torch.special.gammaincc(*halves) > 1e-4


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"temperature": 3},
        {"temperature": 0.6, "top_p": 0.9},
        {"top_k": 17, "min_p": 0.05},
        {"typical_p": 0.5},
        {"xtc_probability": 1, "xtc_threshold": 0.02},
    ],
    ids=str,
)
def test_draws_follow_the_kept_distribution(params):
    logits = torch.from_numpy(np.random.default_rng(1).uniform(0, 4, 150)).bfloat16()
    assert_fits(draw_many(logits, 100_000, **params), probabilities(logits, **params))


def test_the_far_tail_gets_its_share():
    """Each tail token has a probability below 2^-24, which a 24-bit uniform could not reach."""
    logits = torch.full((131_072,), -17.0, dtype=torch.bfloat16)
    logits[70_000] = 0
    groups = np.arange(len(logits)) // 32_768
    groups[70_000] = 4
    assert_fits(groups[draw_many(logits, 25_000)], np.bincount(groups, probabilities(logits)))


@pytest.mark.parametrize("lag", [1, 250], ids=["next seed", "next position"])
def test_neighbouring_draws_are_independent(lag):
    pairs = draw_many(torch.zeros(8), 50_000).reshape(-1, 2, lag)
    assert_fits((8 * pairs[:, 0] + pairs[:, 1]).ravel(), np.full(64, 1 / 64))


def seed_for(wanted, token):
    """The seed that gives `token` this hash at position 0, by running MurmurHash3 backwards."""

    def rotate(x, bits):
        return (x << bits | x >> (32 - bits)) % 2**32

    def divide(x, odd):
        return x * pow(odd, -1, 2**32) % 2**32

    h = divide(wanted ^ wanted >> 16, 0xC2B2AE35)
    h = divide(h ^ h >> 13 ^ h >> 26, 0x85EBCA6B)
    h = h ^ h >> 16 ^ 16
    for word in (token, 0, 0, 0):
        block = rotate(word * 0xCC9E2D51 % 2**32, 15) * 0x1B873593 % 2**32
        h = rotate(divide(h - 0xE6546B64, 5), 19) ^ block
    seed = divide(rotate(divide(h, 0x1B873593), 17), 0xCC9E2D51)
    assert token_hash(seed, 0, token) == wanted
    return seed


@pytest.fixture(scope="module")
def hot_row():
    """A 65,024-token row, and its tokens in order, split at the nucleus of T 20 and top_p 0.5."""
    logits = torch.from_numpy(np.random.default_rng(2).normal(0, 3, 65_024)).bfloat16()
    row = Row(logits.float().numpy(), Request({"temperature": 20, "top_p": 0.5}))
    return logits, row.order[: row.band.end], row.order[row.band.end :]


def test_a_hot_row_never_leaves_its_nucleus(hot_row):
    logits, inside, _ = hot_row
    assert np.isin(draw_many(logits, 5000, temperature=20, top_p=0.5), inside).all()


@pytest.mark.parametrize("wanted", BOUNDARY_HASHES)
def test_a_boundary_hash_never_leaves_the_nucleus(hot_row, wanted, each_isa):
    logits, inside, outside = hot_row
    for token in (inside[0], inside[-1], outside[0]):
        params = {"seed": seed_for(wanted, int(token)), "temperature": 20, "top_p": 0.5}
        row = Row(logits.float().numpy(), Request(params))
        (expected,) = row.contenders(row.band)
        assert expected in inside
        if wanted == 0:
            assert (expected == token) == (token in inside)
        for _ in each_isa():
            out = start(len(logits), **params).step(["a"], logits[None])
            assert out.sampled_token_ids.item() == expected


@pytest.mark.parametrize("wanted", BOUNDARY_HASHES)
@pytest.mark.parametrize("token", [0, 299])
def test_a_boundary_hash_scores_as_in_float64(wanted, token, each_isa):
    """The rival's logit is set a hair above the point at which it would win, then below it."""
    seed, rival = seed_for(wanted, token), 150
    noise = -np.log(-np.log1p(-(token_hash(seed, 0, [token, rival]) + 0.5) / 2**32))
    for margin, winner in ((2e-4, rival), (-2e-4, token)):
        row = np.full(300, -np.inf)
        row[token], row[rival] = 0, noise[0] - noise[1] + margin
        for _ in each_isa():
            assert check_one(row, seed=seed) == winner


@pytest.mark.parametrize("seed", [0, 2**32, 2**63, 2**64 - 2, -2, -(2**63)])
@pytest.mark.parametrize("prompt", [[], [0], [-1] * 70_000], ids=len)
def test_the_stream_takes_all_bits_of_the_seed_and_the_position(seed, prompt):
    check_one(np.zeros(5000), prompt, seed=seed)


@pytest.mark.parametrize("seed", [None, -1])
@pytest.mark.parametrize("req_id", ["a", "", "requête-7"])
def test_a_request_without_a_seed_takes_one_from_the_runner_and_its_id(seed, req_id):
    runner, row = Runner(5000, seed=11), np.zeros(5000)
    runner.add_request(req_id, [0], SamplingParams(seed=seed))
    token = runner.step([req_id], as_logits(row)).sampled_token_ids.item()
    assert token == check_one(row, seed=derived_seed(11, req_id))


def test_runners_without_a_seed_differ_and_can_be_replayed():
    first, second, row = start(5000), start(5000), np.zeros(5000)
    tokens = decode(first, row, 8)
    assert tokens != decode(second, row, 8)
    assert tokens == decode(start(5000, seed=first.seed_of("a")), row, 8)
