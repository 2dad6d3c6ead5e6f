import math

import pytest
import torch

import samedraw
from samedraw import SamplingParams

P = [0.40, 0.30, 0.15, 0.10, 0.05]
LOGITS = torch.tensor(P).log()


def test_each_stage_reports_what_survives_it():
    found = samedraw.explain(LOGITS, SamplingParams(min_p=0.2, top_k=3, top_p=0.8, seed=1))
    stages = {stage.name: stage for stage in found.stages}
    assert (found.stages[0].num_kept, found.stages[0].mass) == (5, pytest.approx(1))
    for name, num_kept, mass in [("min_p", 4, 0.95), ("top_k", 3, 0.85), ("top_p", 2, 0.70)]:
        assert (stages[name].num_kept, stages[name].mass) == (num_kept, pytest.approx(mass))
    assert stages["top_p"].top == [(0, pytest.approx(4 / 7)), (1, pytest.approx(3 / 7))]
    assert [found.removed_by(i) for i in range(5)] == [None, None, "top_p", "top_k", "min_p"]
    assert "70.00%" in str(found)


def test_stages_follow_the_filter_order():
    params = SamplingParams(temperature=0.5, top_k=4, min_p=0.3, filter_order="llama.cpp")
    names = [stage.name for stage in samedraw.explain(LOGITS, params).stages]
    assert names[-3:] == ["top_k", "min_p", "temperature"]


def test_a_filter_that_drops_the_top_token_is_named():
    found = samedraw.explain(LOGITS, SamplingParams(typical_p=0.25))
    assert (found.removed_by(0), found.removed_by(1), found.token_id) == ("typical_p", None, 1)


def test_history_and_grammar_reach_the_edits():
    found = samedraw.explain(
        LOGITS,
        SamplingParams(no_repeat_ngram_size=3),
        [1, 2, 3],
        [1, 2],
        grammar_bitmask=torch.tensor([0b11110], dtype=torch.int32),
    )
    assert "grammar" in found.removed_by(0)
    assert "ngram" in found.removed_by(3)
    assert [token_id for token_id, _ in found.stages[-1].top] == [1, 2, 4]


@pytest.mark.parametrize("seed", range(5))
def test_the_last_stage_and_the_draw_are_the_samplers(seed):
    logits = torch.randn(1, 1000, generator=torch.Generator().manual_seed(seed)).mul(3).bfloat16()
    params = SamplingParams(
        temperature=1.3, top_p=0.9, repetition_penalty=1.5, seed=seed, return_sampling_mask=True
    )
    found = samedraw.explain(logits, params, [1, 2, 3], top_n=1000)
    (sampled,) = samedraw.sample(logits, params, [[1, 2, 3]]).tolists().logprobs[0]
    assert found.token_id == sampled.token_id
    assert [token_id for token_id, _ in found.stages[-1].top] == list(sampled.kept_token_ids)


def test_an_emptied_row_is_explained_not_raised():
    found = samedraw.explain(
        LOGITS, SamplingParams(allowed_token_ids=[1], logit_bias={1: -math.inf})
    )
    assert found.token_id is None
    assert found.error
    assert (found.stages[-1].num_kept, found.stages[-1].mass, found.stages[-1].top) == (0, 0, [])


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"one row.*\[2, 5\]"):
        samedraw.explain(torch.zeros(2, 5), SamplingParams())
    with pytest.raises(ValueError, match="token id -1"):
        samedraw.explain(LOGITS, SamplingParams()).removed_by(-1)
