"""derive_seed, and which requests share their noise."""

import numpy as np
import pytest
import torch

from samedraw import Runner, SamplingParams, derive_seed, sample

VOCAB = 1000
PROMPT = [1, 2, 3]


def mix(x):
    x = (x + 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def as_the_manual_says(*parts):
    state = 0
    for part in parts:
        text = part.encode() if isinstance(part, str) else None
        for word in (0, part % 2**64) if text is None else (len(text) + 1, *text):
            state = mix(state ^ word)
    return state >> 1


@pytest.mark.parametrize(
    ("parts", "seed"),
    [
        ((0,), 6017775124710473527),
        (("run-7", 3, 1), 7264193025701121516),
        ((-1, "é"), 7540560858727859775),
    ],
)
def test_derived_seeds_never_change(parts, seed):
    assert derive_seed(*parts) == as_the_manual_says(*parts) == seed


def test_the_type_order_and_division_of_parts_all_count():
    lists = [(1,), ("1",), ("\x01",), (1, 0), (0, 1), (1, ""), ("",), ("", ""), (0,), (0, 0)]
    lists += [("ab", "c"), ("a", "bc"), ("abc",), ("\0",), (2**63,), (2**32,)]
    assert len({derive_seed(*parts) for parts in lists}) == len(lists)
    assert derive_seed(np.int32(3), torch.tensor(4), 2**64 - 1) == derive_seed(3, 4, -1)


def test_neighbouring_parts_give_seeds_that_are_far_apart_and_differ_in_half_their_bits():
    seeds = np.array([derive_seed(step, row) for step in range(100) for row in range(100)])
    assert seeds.dtype == np.int64
    assert seeds.min() >= 0
    assert np.diff(np.sort(seeds)).min() > 2**24
    flips = (seeds[1:] ^ seeds[:-1])[:, None] >> np.arange(63) & 1
    assert np.abs(flips.mean(0) - 0.5).max() < 0.025


@pytest.mark.parametrize("part", [1.0, None, True, b"a", [1], 2**64, -(2**63) - 1], ids=repr)
def test_other_parts_are_refused(part):
    error = ValueError if type(part) is int else TypeError
    with pytest.raises(error, match="each part of a seed must be a str or a 64-bit integer"):
        derive_seed(1, part)


def test_no_parts_are_refused():
    with pytest.raises(ValueError, match="at least one part"):
        derive_seed()


def complete(runner, requests):
    for req_id, params in requests.items():
        runner.add_request(req_id, PROMPT, params)
    for _ in range(4):
        runner.step(list(requests), torch.zeros(len(requests), VOCAB))
    completions = [tuple(runner.output_token_ids(req_id)) for req_id in requests]
    for req_id in requests:
        runner.remove_request(req_id)
    return completions


@pytest.mark.parametrize(("seed", "distinct"), [(None, 5), (3, 1)])
def test_an_id_that_is_used_again_has_new_noise_unless_the_runner_has_a_seed(seed, distinct):
    runner = Runner(VOCAB, seed=seed)
    assert runner.seed == seed
    assert len({complete(runner, {"slot-0": SamplingParams()})[0] for _ in range(5)}) == distinct


@pytest.mark.parametrize(("runner_seed", "own"), [(None, None), (3, None), (3, 9), (None, -2)])
def test_seed_of_repeats_a_request_on_any_runner(runner_seed, own):
    runner = Runner(VOCAB, seed=runner_seed)
    runner.add_request("a", PROMPT, SamplingParams(seed=own))
    seed = runner.seed_of("a")
    for _ in range(4):
        runner.step(["a"], torch.zeros(1, VOCAB))
    assert own is None or seed == own % 2**64
    expected = [tuple(runner.output_token_ids("a"))]
    assert complete(Runner(VOCAB), {"b": SamplingParams(seed=seed)}) == expected
    with pytest.raises(ValueError, match="unknown request 'b'"):
        runner.seed_of("b")


def test_the_completions_of_neighbouring_seeds_all_differ():
    params = SamplingParams(seed=7, top_k=2)
    assert params.for_completion(0) == params
    assert params.for_completion(3) == params.replace(seed=derive_seed(7, 3))
    assert SamplingParams().for_completion(3).seed is None
    group = {
        f"{s} {i}": SamplingParams(seed=s).for_completion(i) for s in range(10) for i in range(4)
    }
    assert len(set(complete(Runner(VOCAB), group))) == 40


@pytest.mark.parametrize(("own", "options"), [(1, {}), (None, {"seed": 1})], ids=["row", "call"])
def test_sample_refuses_a_seed_that_has_no_position(own, options):
    logits, params = torch.zeros(1, VOCAB), SamplingParams(seed=own)
    for drawing in params, params.replace(temperature=0, thinking_params={"temperature": 1}):
        with pytest.raises(ValueError, match="row 0 has a seed, so it needs positions"):
            sample(logits, drawing, **options)
    assert sample(logits, params.replace(temperature=0), **options).sampled_token_ids == 0
    draws = [sample(logits, params, positions=[at], **options) for at in range(9)]
    assert len({out.sampled_token_ids.item() for out in draws}) > 5


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"presence_penalty": 1}, "penalties"),
        ({"min_tokens": 3}, "min_tokens"),
        ({"max_tokens": 3}, "max_tokens"),
        ({"dry_multiplier": 1}, "dry"),
        ({"bad_words_token_ids": [[1, 2]]}, "bad_words"),
        ({"no_repeat_ngram_size": 2}, "no_repeat_ngram"),
        ({"top_p_decay": 0.9}, "top_p_decay"),
        ({"trace_decode_token_ids": [1]}, "trace_decode_token_ids"),
        ({"begin_suppress_tokens": [1]}, "position_edits"),
        ({"repetition_detection": {"max_pattern_size": 2, "min_count": 2}}, "repetition_detection"),
        ({"logits_processors": [lambda _prompt, _output, row: row]}, "logits_processors"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_sample_refuses_a_position_in_place_of_a_history_that_a_control_reads(fields, name):
    logits, params = torch.zeros(1, VOCAB), SamplingParams(**fields)
    for prompts in None, [PROMPT]:
        with pytest.raises(ValueError, match=f"row 0 has {name}, so a position is not enough"):
            sample(logits, params, prompts, positions=[50])
    assert sample(logits, params, [PROMPT], positions=[2]).num_sampled == 1
    assert sample(logits, params, [PROMPT], [[7]], positions=[50]).num_sampled == 1


@pytest.mark.parametrize(
    "fields",
    [
        {"min_length": 9},
        {"forced_bos_token_id": 2},
        {"repetition_penalty": 2},
        {"dry_multiplier": 1},
    ],
    ids=str,
)
def test_sample_refuses_a_position_in_place_of_a_prompt_that_a_control_reads(fields):
    logits = torch.zeros(1, VOCAB)
    with pytest.raises(ValueError, match="it needs its prompt_token_ids"):
        sample(logits, SamplingParams(**fields), None, [[7]], positions=[50])
    assert (
        sample(logits, SamplingParams(min_tokens=3), None, [[7]], positions=[50]).num_sampled == 1
    )


def test_one_seed_for_all_rows_is_spread_over_those_at_one_position():
    params, logits = SamplingParams(seed=1), torch.zeros(400, 4)
    tokens = sample(logits, params, positions=[0] * 400).sampled_token_ids
    assert 70 < tokens.flatten().bincount().min() < 100
    spread = [params.for_completion(i) for i in range(400)]
    assert tokens.equal(sample(logits, spread, positions=[0] * 400).sampled_token_ids)
    assert len(sample(logits, [params] * 400, positions=[0] * 400).sampled_token_ids.unique()) == 1
    apart = [sample(logits, given, positions=range(400)) for given in (params, [params] * 400)]
    assert apart[0].tolists() == apart[1].tolists()


def test_a_position_is_enough_for_controls_that_read_no_history():
    params = SamplingParams(bad_words_token_ids=[[0]], logit_bias={1: 50}, stop_token_ids=[1])
    assert sample(torch.zeros(1, VOCAB), params, positions=[50]).sampled_token_ids == 1
