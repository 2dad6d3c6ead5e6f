"""Kept sets are whole unless a request limits them, and long ones cost a bit for each token."""

import json
import pickle

import pytest
import torch

from samedraw import Runner, SamplingParams, dp, sample, score

VOCAB = 40_001
KEPT = SamplingParams(logprobs_mode="processed_logprobs", return_sampling_mask=True)
LOGITS = torch.randn(1, VOCAB, generator=torch.Generator().manual_seed(0)).bfloat16()
BEST_FIRST = LOGITS[0].argsort(descending=True, stable=True).tolist()


def with_finite(count):
    """The row with only its best `count` tokens left."""
    return LOGITS.index_fill(1, torch.tensor(BEST_FIRST[count:], dtype=torch.long), -torch.inf)


def entry_of(out):
    return out.tolists().logprobs[0][0]


@pytest.mark.parametrize("count", [1, 4096, 4097, VOCAB])
def test_a_set_is_whole_and_keeps_its_order_up_to_4096(count):
    out = sample(with_finite(count), KEPT)
    expected = BEST_FIRST[:count] if count <= 4096 else sorted(BEST_FIRST[:count])
    for copy in out, pickle.loads(pickle.dumps(out)), dp.merge([out]):
        assert (entry_of(copy).kept_token_ids, entry_of(copy).kept_overflow) == (expected, False)
        assert [part.tolist() for part in copy.kept_tensors] == [expected, [0, count], [False]]


def test_a_long_set_scores_the_samplers_logprob_after_a_trip_through_json():
    entry = entry_of(sample(LOGITS, KEPT.replace(top_p=0.9)))
    kept = json.loads(json.dumps([entry.kept_token_ids]))
    assert len(kept[0]) > 4096
    again = score(LOGITS, torch.tensor([entry.token_id]), kept_token_ids=kept)
    assert again.logprobs.item() == entry.logprob


@pytest.mark.parametrize(("limit", "arrange"), [(16_384, list), (16_385, sorted)])
def test_a_limit_cuts_a_set_to_its_best_tokens_and_flags_it(limit, arrange):
    out = sample(LOGITS, KEPT.replace(max_kept_tokens=limit))
    for copy in out, pickle.loads(pickle.dumps(out)):
        assert entry_of(copy).kept_token_ids == arrange(BEST_FIRST[:limit])
        assert entry_of(copy).kept_overflow
        assert copy.kept_tensors.overflow.tolist() == [True]


@pytest.mark.parametrize("limit", [None, VOCAB])
def test_short_sets_take_no_room_for_the_vocabulary(limit):
    out = sample(with_finite(1).expand(128, -1), KEPT.replace(max_kept_tokens=limit))
    assert out.kept_tensors.token_ids.untyped_storage().nbytes() == 128 * 4
    assert out._native.array("kept_ids").numel() == 128 * 4096
    assert len(pickle.dumps(out)) < 128 * 100


def test_rows_after_drafts_have_sets_of_either_form():
    runner = Runner(VOCAB)
    runner.add_request("a", [0], KEPT.replace(trace_decode_token_ids=BEST_FIRST[:1]))
    logits = torch.cat([LOGITS, with_finite(3), with_finite(5000), LOGITS])
    out = runner.step([None, "a"], logits, draft_token_ids={"a": [BEST_FIRST[0], BEST_FIRST[-1]]})
    for copy in out, pickle.loads(pickle.dumps(out)):
        ids, offsets, _ = copy.kept_tensors
        assert offsets.tolist() == [0, 0, 3, 5003, 5003]
        assert ids.tolist() == BEST_FIRST[:3] + sorted(BEST_FIRST[:5000])


@pytest.mark.parametrize("vocab_size", [131_073, 294_929])
def test_a_bitmap_that_is_longer_than_4096_cells_holds_the_last_token(vocab_size):
    kept = [*range(0, vocab_size - 1, 7), vocab_size - 1]
    logits = torch.full((2, vocab_size), -torch.inf)
    logits[0, kept] = logits[1, -2:] = 0
    out = sample(logits, KEPT)
    for copy in out, pickle.loads(pickle.dumps(out)):
        sets = [row[0].kept_token_ids for row in copy.tolists().logprobs]
        assert sets == [kept, [vocab_size - 2, vocab_size - 1]]
