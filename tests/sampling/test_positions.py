"""The controls that are tied to a position, beside transformers' own processors."""

import math

import pytest
import torch
import transformers

from reference.shortcuts import as_logits, decode, kept, processed, start, step
from samedraw import ParameterError

ROW = [4, 3, 2, 1, 0]
EOS = {"eos_token_ids": [0]}


@pytest.mark.parametrize("prompt", [[2], [2, 3, 3]])
@pytest.mark.parametrize("seed", range(5))
def test_every_row_is_that_of_transformers_processors(prompt, seed):
    most = len(prompt) + 9
    processors = transformers.LogitsProcessorList(
        [
            transformers.NoRepeatNGramLogitsProcessor(1),
            transformers.MinLengthLogitsProcessor(6, 0),
            transformers.ForcedBOSTokenLogitsProcessor(2),
            transformers.ForcedEOSTokenLogitsProcessor(most, 3),
            transformers.ExponentialDecayLengthPenalty((3, 1.3), 0, len(prompt)),
            transformers.SuppressTokensAtBeginLogitsProcessor([4, 5], max(len(prompt), 2)),
        ]
    )
    params = {
        "no_repeat_ngram_size": 1,
        "min_length": 6,
        "forced_bos_token_id": 2,
        "forced_eos_token_id": 3,
        "max_tokens": 9,
        "exponential_decay_length_penalty": (3, 1.3),
        "begin_suppress_tokens": [4, 5],
    }
    output = []
    for row in torch.randn(9, 20, generator=torch.Generator().manual_seed(seed)):
        (expected,) = processors(torch.tensor([prompt + output]), row[None].clone())
        got = processed(row.tolist(), prompt=prompt, output=output, options=EOS, **params)
        torch.testing.assert_close(torch.tensor(got).float(), expected)
        output.append(int(expected[1:].argmax()) + 1)


def test_a_forced_token_wins_over_every_mask_and_keeps_its_raw_logprob():
    params = {"forced_bos_token_id": 4, "allowed_token_ids": [1], "logit_bias": {4: -math.inf}}
    runner = start(5, logprobs=0, **params)
    (entry,) = step(runner, ROW).logprobs[0]
    assert entry.token_id == 4
    assert entry.logprob == pytest.approx(as_logits(ROW).log_softmax(1)[0, 4].item())
    assert decode(runner, ROW, 2) == [1, 1]


def test_eos_is_forced_at_max_model_len_and_behind_drafts():
    options = {"eos_token_ids": [4], "max_model_len": 4}
    runner = start(5, options=options, temperature=0, min_tokens=9, forced_eos_token_id=4)
    lists = runner.step(["a"], as_logits(ROW, ROW, ROW), draft_token_ids={"a": [0, 0]}).tolists()
    assert (lists.sampled_token_ids, lists.finish_reasons) == ([[0, 0, 4]], ["stop"])


def test_a_length_penalty_leaves_infinite_logits_alone_and_does_not_overflow_to_nan():
    far = {"output": [1] * 500, "options": {"eos_token_ids": [0, 2]}}
    assert kept([-math.inf, 1, 0], exponential_decay_length_penalty=(0, 9), **far) == [1, 2]
    assert kept([math.inf, 1, 0], exponential_decay_length_penalty=(0, 0.5), **far) == [0]


def test_a_length_penalty_does_not_favour_an_eos_that_is_ignored():
    params = {"exponential_decay_length_penalty": (0, 9), "temperature": 0, "ignore_eos": True}
    assert decode(start(5, options={"eos_token_ids": [1]}, **params), ROW, 3) == [0, 0, 0]


@pytest.mark.parametrize(
    "fields",
    [
        {"forced_bos_token_id": 5},
        {"forced_eos_token_id": 5},
        {"begin_suppress_tokens": [5]},
        {"min_length": -1},
        {"exponential_decay_length_penalty": (1, 0)},
        {"exponential_decay_length_penalty": (1, 2, 3)},
        {"exponential_decay_length_penalty": (1, 2)},  # with no token that ends the request
    ],
    ids=str,
)
def test_a_bad_value_is_refused_by_name(fields):
    with pytest.raises(ParameterError, match=next(iter(fields))):
        start(5, **fields)
