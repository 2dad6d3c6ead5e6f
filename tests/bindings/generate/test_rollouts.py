"""Seeds, padded tensors and watermarks in the transformers adapter."""

import pytest
import torch

import samedraw
from samedraw import LimitError, SamplingParams, derive_seed
from tiny_generation import FULL, INPUT_IDS, ROLLOUT, ours


def test_torch_manual_seed_repeats_an_unseeded_run(model):
    def run(seed):
        torch.manual_seed(seed)
        return ours(model, do_sample=True).tolist()

    assert run(1) == run(1) != run(2)


def test_one_seed_is_spread_over_the_rows_and_a_rows_own_is_used_as_it_is(model):
    def run(rows, seeds, **options):
        given = [SamplingParams(seed=seed, ignore_eos=True) for seed in seeds]
        return ours(model, {"input_ids": INPUT_IDS[rows]}, sampling_params=given, **options)

    spread = [7, *(derive_seed(7, row) for row in (1, 2, 3))]
    copies = {"do_sample": True, "num_return_sequences": 2}
    one = {"sampling_params": SamplingParams(seed=7, ignore_eos=True)}
    expected = run([0, 0, 2, 2], spread)
    assert torch.equal(ours(model, {"input_ids": INPUT_IDS[[0, 0, 2, 2]]}, **one), expected)
    assert torch.equal(ours(model, {"input_ids": INPUT_IDS[[0, 2]]}, **one, **copies), expected)
    assert torch.equal(run([0, 2], [7, 7], **copies), run([0, 0, 2, 2], spread[:2] * 2))
    assert len(run([0, 0], [7, 7]).unique(dim=0)) == 1


def test_one_seed_for_many_prompts_gives_each_answer_its_share(model):
    params = SamplingParams(seed=1, temperature=1e6, allowed_token_ids=[3, 4, 5, 6], max_tokens=1)
    inputs = {"input_ids": torch.cartesian_prod(torch.arange(3, 23), torch.arange(3, 23))}
    counts = ours(model, inputs, sampling_params=params)[:, -1].bincount()[3:]
    assert (len(counts), counts.min() > 70) == (4, True)


def test_padded_tensors_hold_the_lists_and_rescore_to_the_same_bits(model):
    failing = ROLLOUT.replace(allowed_token_ids=[9], bad_words_token_ids=[[9]])
    params = [ROLLOUT, ROLLOUT.replace(max_tokens=5), failing]
    got = ours(model, sampling_params=params, return_padded=True, **FULL)
    token_ids, logprobs, entropy, kept = got.padded
    width = max(len(entry.kept_token_ids) for row in got.logprobs for entry in row)
    assert kept.shape == (3, 12, width)
    assert list(got.errors) == [2]
    for row, length in enumerate([12, 5, 0]):
        entries, rest = got.logprobs[row], 12 - length
        assert token_ids[row].tolist() == got.sequences[row, 5:].tolist()[:length] + [-100] * rest
        assert logprobs[row].tolist() == [entry.logprob for entry in entries] + [0] * rest
        sets = [entry.kept_token_ids for entry in entries] + [[]] * rest
        assert kept[row].tolist() == [one + [-1] * (width - len(one)) for one in sets]

    logits = torch.stack(got.logits, 1)
    again = samedraw.score(logits, token_ids, temperature=0.8, kept_token_ids=kept)
    assert torch.equal(again.logprobs, logprobs)
    assert torch.equal(again.entropy, entropy)


def test_padded_tensors_that_nobody_asked_for_are_none(model):
    params = SamplingParams(logprobs=0)
    assert ours(model, sampling_params=params, return_padded=True, **FULL).padded[2:] == (None,) * 2


def test_padded_sets_are_as_wide_as_the_longest_and_a_cut_one_raises(model):
    params = [ROLLOUT.replace(top_p=1, top_k=k, max_kept_tokens=50) for k in (2, 4, 3)]
    got = ours(model, sampling_params=params, return_padded=True, **FULL)
    assert got.padded.kept_token_ids.shape == (3, 12, 4)
    params[1] = params[1].replace(max_kept_tokens=3)
    with pytest.raises(LimitError, match="row 1 kept more than max_kept_tokens=3 at step 0"):
        ours(model, sampling_params=params, return_padded=True, **FULL)


@pytest.mark.parametrize("scheme", ["vllm", "sglang"])
def test_a_watermark_is_detected_in_each_sampled_row(model, scheme):
    watermark = samedraw.Watermark(key=7, scheme=scheme)
    options = {"runner_options": {"watermark": watermark}, "max_new_tokens": 60}
    params = [SamplingParams(seed=1, ignore_eos=True, watermark=on) for on in (True, True, False)]
    rows = ours(model, sampling_params=params, **options)[:, INPUT_IDS.shape[1] :]
    assert [watermark.detect(row).p_value < 1e-6 for row in rows] == [True, True, False]
    rows = ours(model, do_sample=True, min_new_tokens=60, **options)[:, INPUT_IDS.shape[1] :]
    assert max(watermark.detect(row).p_value for row in rows) < 1e-6
    with pytest.raises(ValueError, match="row 0 is greedy"):
        ours(model, **options)
    options["max_new_tokens"] = 12
    assert torch.equal(ours(model, sampling_params={"watermark": False}, **options), ours(model))


@pytest.mark.parametrize("params", [None, SamplingParams(seed=1)])
def test_completions_that_one_key_makes_equal_are_refused(model, params):
    def run(watermark, params=params, **options):
        options |= {"runner_options": {"watermark": watermark}, "do_sample": True}
        return ours(model, sampling_params=params, min_new_tokens=12, **options)

    one_key = samedraw.Watermark(key=7, scheme="sglang")
    with pytest.raises(ValueError, match="all completions of a prompt would be equal"):
        run(one_key, num_return_sequences=8)
    assert len(run(one_key).unique(dim=0)) == 3
    assert len(run(one_key, {"watermark": False}, num_return_sequences=8).unique(dim=0)) == 24
    assert len(run(samedraw.Watermark(key=7, alpha=0.1), num_return_sequences=8).unique(dim=0)) > 20
