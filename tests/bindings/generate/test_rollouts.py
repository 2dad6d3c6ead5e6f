"""Seeds, padded tensors and watermarks in the transformers adapter."""

import pytest
import torch

import samedraw
from samedraw import SamplingParams
from tiny_generation import FULL, INPUT_IDS, ROLLOUT, ours

pytestmark = pytest.mark.filterwarnings("ignore:sampling_params replaces")


def test_torch_manual_seed_repeats_an_unseeded_run(model):
    def run(seed):
        torch.manual_seed(seed)
        return ours(model, do_sample=True).tolist()

    assert run(1) == run(1) != run(2)


def test_returned_sequences_use_consecutive_seeds(model):
    one = {"input_ids": INPUT_IDS[:1]}
    both = ours(
        model, one, sampling_params=SamplingParams(seed=7), do_sample=True, num_return_sequences=2
    )
    second = ours(model, one, sampling_params=SamplingParams(seed=8))[0].tolist()
    assert both[0].tolist()[: len(second)] != second == both[1].tolist()[: len(second)]


def test_padded_tensors_hold_the_lists_and_rescore_to_the_same_bits(model):
    failing = ROLLOUT.replace(allowed_token_ids=[9], bad_words_token_ids=[[9]])
    params = [ROLLOUT, ROLLOUT.replace(max_tokens=5), failing]
    with pytest.warns(RuntimeWarning, match="row 2"):
        got = ours(model, sampling_params=params, return_padded=True, **FULL)
    token_ids, logprobs, entropy, kept, overflow = got.padded
    width = max(len(entry.kept_token_ids) for row in got.logprobs for entry in row)
    assert kept.shape == (3, 12, width)
    assert not overflow.any()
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
    assert ours(model, sampling_params=params, return_padded=True, **FULL).padded[2:] == (None,) * 3


def test_a_cut_set_is_flagged_and_its_padded_row_cannot_be_scored(model):
    params = [ROLLOUT.replace(top_k=4), ROLLOUT.replace(top_p=1, max_kept_tokens=4), ROLLOUT]
    got = ours(model, sampling_params=params, return_padded=True, **FULL)
    token_ids, logprobs, _, kept, overflow = got.padded
    assert overflow.tolist() == [[cut] * 12 for cut in (False, True, False)]

    def rescored(token_ids):
        logits = torch.stack(got.logits, 1)
        return samedraw.score(logits, token_ids, temperature=0.8, kept_token_ids=kept).logprobs

    with pytest.raises(ValueError, match="token 12 is empty"):
        rescored(token_ids)
    without_cut = rescored(token_ids.masked_fill(overflow, -100))
    assert torch.equal(without_cut, logprobs.masked_fill(overflow, 0))


@pytest.mark.parametrize("scheme", ["vllm", "sglang"])
def test_a_watermark_is_detected_in_each_sampled_row(model, scheme):
    watermark = samedraw.Watermark(key=7, scheme=scheme)
    options = {"runner_options": {"watermark": watermark}, "max_new_tokens": 60}
    params = [SamplingParams(seed=1, ignore_eos=True, watermark=on) for on in (True, True, False)]
    rows = ours(model, sampling_params=params, **options)[:, INPUT_IDS.shape[1] :]
    assert [watermark.detect(row).p_value < 1e-6 for row in rows] == [True, True, False]
    rows = ours(model, do_sample=True, min_new_tokens=60, **options)[:, INPUT_IDS.shape[1] :]
    assert max(watermark.detect(row).p_value for row in rows) < 1e-6
    with pytest.warns(UserWarning, match="greedy rows carry no watermark"):
        ours(model, **options | {"max_new_tokens": 1})
