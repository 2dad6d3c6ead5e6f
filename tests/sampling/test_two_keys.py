"""Watermarks with two keys, and the completions of one prompt under any watermark."""

import pickle

import numpy as np
import pytest
import torch

from reference.shortcuts import as_logits, start, step
from reference.watermark import coin, subkey, variates
from samedraw import ParameterError, Runner, SamplingParams, Watermark, sample

KEY, SECOND = 0x9D2C5680A1B3F7E5, 0x51ED270B9A7C3F11
VLLM = {"key": KEY, "alpha": 0.1}
SGLANG = {"key": KEY, "second_key": SECOND, "scheme": "sglang"}
ROW = np.log([0.40, 0.30, 0.15, 0.10, 0.05])


def complete(watermark, group, steps=40, prompt=(1, 2)):
    runner = Runner(1000, watermark=watermark)
    for i, params in enumerate(group):
        runner.add_request(str(i), prompt, params)
    ids = [str(i) for i in range(len(group))]
    for row in torch.randn(steps, 1, 1000, generator=torch.Generator().manual_seed(0)):
        runner.step(ids, row.expand(len(ids), -1))
    return [runner.output_token_ids(req_id) for req_id in ids]


def test_vllms_subkeys_have_their_published_values_and_mark_as_one_key_does():
    keys = subkey(7, b"key_a"), subkey(7, b"key_b")
    assert keys == (0x306FBB8B37A4D7FD, 0x6B231E500C168403)
    group = [SamplingParams(seed=1)]
    for alpha, name in enumerate([b"key_a", b"key_b"]):
        for key in 7, KEY:
            alone = complete(Watermark(key=subkey(key, name)), group)
            assert complete(Watermark(key=key, alpha=alpha), group) == alone


def test_sglangs_worked_example():
    assert coin(7, 8, [1, 2, 3, 4]) == 0x8C7D1779
    watermark = Watermark(key=7, second_key=8, scheme="sglang")
    runner = start(5, [1, 2, 3, 4], options={"watermark": watermark})
    assert step(runner, ROW).sampled_token_ids == [[1]]


@pytest.mark.parametrize("settings", [VLLM, SGLANG], ids=["vllm", "sglang"])
def test_marked_text_is_detected_and_unmarked_text_is_not(settings):
    watermark = Watermark(**settings)
    marked, bare = complete(watermark, [SamplingParams(seed=1, watermark=w) for w in (True, False)])
    assert watermark.detect(marked).p_value < 1e-20
    assert watermark.detect(bare).p_value > 1e-3


@pytest.mark.parametrize("alpha", [0, 0.1, 0.5, 0.77])
@pytest.mark.parametrize("length", [1, 2, 30, 3000])
def test_vllms_p_value_is_the_tail_of_a_gamma_with_the_sums_variance(alpha, length):
    watermark = Watermark(key=KEY, alpha=alpha, context_width=1)
    tokens = np.random.default_rng(length).permutation(10_000)[:length].tolist()
    score, count, p_value = watermark.detect(tokens)
    if length <= 30:
        expected = sum(
            -weight * np.log1p(-variates({"key": subkey(KEY, name)}, [before], token)[0])
            for weight, name in [(1 - alpha, b"key_a"), (alpha, b"key_b")]
            for before, token in zip([-1, *tokens], tokens, strict=False)
        )
        assert score == pytest.approx(expected)
    scaled = torch.tensor([count, score], dtype=torch.float64) / ((1 - alpha) ** 2 + alpha**2)
    assert p_value == pytest.approx(torch.special.gammaincc(*scaled).item(), rel=1e-7)


def test_under_vllms_two_keys_the_completions_of_a_prompt_differ():
    watermark = Watermark(**VLLM, context_width=1)
    group = [SamplingParams(seed=1, trace_decode_token_ids=[5]).for_completion(i) for i in range(8)]
    assert watermark.completions_differ
    assert len({tuple(tokens) for tokens in complete(watermark, group)}) == 8


@pytest.mark.parametrize(
    "settings", [{"key": KEY}, {"key": KEY, "scheme": "sglang"}, SGLANG, VLLM | {"alpha": 1}]
)
def test_further_completions_that_would_be_equal_are_refused_unless_they_opt_out(settings):
    watermark, second = Watermark(**settings), SamplingParams().for_completion(1)
    assert not watermark.completions_differ
    for params in second, second.replace(top_k=5), pickle.loads(pickle.dumps(second)):
        with pytest.raises(ParameterError, match=r"n is above 1.*watermark=False"):
            complete(watermark, [params])
    allowed = [second.replace(watermark=False), second.replace(temperature=0)]
    assert all(complete(watermark, [SamplingParams().for_completion(0), *allowed], 1))


@pytest.mark.parametrize(
    ("most", "top_p", "distinct"), [(0.45, 1, 1), (0.35, 1, 5), (0.45, 0.6, 2)]
)
def test_a_row_whose_top_token_is_above_max_probability_gets_the_seeds_draw(most, top_p, distinct):
    watermark = Watermark(**SGLANG, max_probability=most)
    group = [SamplingParams(seed=seed, top_p=top_p) for seed in range(200)]
    out = sample(as_logits(*[ROW] * 200), group, [[1]] * 200, [[]] * 200, watermark=watermark)
    assert len(out.sampled_token_ids.unique()) == distinct


@pytest.mark.parametrize("placeholder", [-200, 1000, 2**30])
def test_a_placeholder_is_the_same_context_to_the_sampler_and_the_detector(placeholder):
    watermark, prompt = Watermark(key=KEY, scheme="sglang"), [1, placeholder]
    runner = start(1000, prompt, options={"watermark": watermark})
    (tokens,) = step(runner, [0] * 1000).sampled_token_ids
    best = max(range(1000), key=lambda token: watermark.detect([token], prompt).score)
    assert tokens == [best]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"second_key": SECOND}, "takes no second_key"),
        ({"scheme": "sglang", "alpha": 0.5}, "alpha needs a second_key"),
        ({"alpha": SECOND}, r"alpha must be in \[0, 1\]"),
        (SGLANG | {"alpha": 1}, r"alpha must be in \(0, 1\)"),
        (SGLANG | {"second_key": str(SECOND)}, "second_key must be an integer"),
        (SGLANG | {"second_key": -SECOND}, "second_key must be an integer"),
        ({"max_probability": SECOND}, "max_probability must be in"),
    ],
)
def test_a_bad_setting_is_refused_without_a_key(settings, message):
    with pytest.raises((TypeError, ValueError), match=message) as caught:
        Watermark(**{"key": KEY} | settings)
    assert str(SECOND)[:6] not in str(caught.value)


def test_a_repr_hides_both_keys_and_a_pickle_keeps_them():
    watermark = Watermark(**SGLANG, alpha=0.25)
    assert repr(watermark) == (
        "Watermark(key=<hidden>, second_key=<hidden>, scheme='sglang', context_width=4, alpha=0.25)"
    )
    assert pickle.loads(pickle.dumps(watermark)).detect(range(50)) == watermark.detect(range(50))
