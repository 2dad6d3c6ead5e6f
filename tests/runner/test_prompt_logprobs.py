import math
import pickle
from itertools import pairwise

import numpy as np
import pytest
import torch

from reference.compare import assert_close, check_prompt
from reference.request import Request
from reference.shortcuts import start, step
from samedraw import LimitError, ParameterError, Runner, SamplingParams

VOCAB_SIZE = 333
PROMPT = [5, 332, 0, 17, -200, 17, 128, 9, 200]
LOGITS = torch.from_numpy(np.random.default_rng(0).normal(0, 3, (9, VOCAB_SIZE))).bfloat16()
PARAMS = {"prompt_logprobs": 3, "prompt_logprob_token_ids": [7, 1], "seed": 1}


def scored(chunks, runner=None, **params):
    runner = start(VOCAB_SIZE, PROMPT, **PARAMS | params) if runner is None else runner
    for begin, end in chunks:
        runner.score_prompt("a", LOGITS[begin:end], begin)
    return step(runner, LOGITS[-1].float()).prompt_logprobs["a"]


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"prompt_logprobs": 0},
        {"prompt_logprobs": -1},
        {"prompt_logprob_start": 6},
        {"logprobs_mode": "raw_logits"},
        {"logprobs_mode": "processed_logprobs", "temperature": 0.3, "top_k": 1},
        {"repetition_penalty": 2, "logit_bias": {17: 5}},
    ],
    ids=str,
)
def test_prompt_logprobs_are_raw_values_of_the_next_token(params):
    request = Request(PARAMS | params, PROMPT)
    check_prompt(request, LOGITS.float().numpy(), scored([(0, 8)], **params))


OWN = [[7, 1], [], [332, -1, 332], [4], [5], [-1], [6, 0], [9]]


@pytest.mark.parametrize("start_at", [0, 3])
def test_each_place_may_name_its_own_tokens(start_at):
    first = max(start_at, 1)
    params = {"prompt_logprob_token_ids": OWN[first - 1 :], "prompt_logprob_start": start_at}
    entries = scored([(4, 8), (0, 3), (3, 4)], prompt_logprobs=None, **params)
    logprobs = torch.nn.functional.pad(LOGITS.double().log_softmax(1), (0, 1), value=-torch.inf)
    for place, entry in enumerate(entries):
        if place < first or PROMPT[place] < 0:
            assert entry is None
            continue
        ids = OWN[place - 1]
        assert [token for token, _ in entry.named] == ids
        assert_close([value for _, value in entry.named], logprobs[place - 1, ids])


def test_each_places_tokens_may_be_an_array_and_survive_pickling():
    ids = [[1, 2], [3, -1]]
    for given in np.array(ids), torch.tensor(ids), map(tuple, ids), [*torch.tensor(ids)]:
        params = SamplingParams(prompt_logprob_token_ids=given)
        assert pickle.loads(pickle.dumps(params)).prompt_logprob_token_ids == ids
    for given in torch.tensor([1, 2]), [*torch.tensor([1, 2])], range(1, 3):
        assert SamplingParams(prompt_logprob_token_ids=given).prompt_logprob_token_ids == [1, 2]
    runner = start(VOCAB_SIZE, PROMPT, prompt_logprob_token_ids=OWN)
    runner.score_prompt("a", LOGITS[:8], 0)
    out = runner.step(["a"], LOGITS[-1:])
    assert pickle.loads(pickle.dumps(out)).tolists() == out.tolists()


@pytest.mark.parametrize(
    ("lists", "cause"),
    [
        (OWN[1:], "has 7 lists, but the prompt has 8 scored tokens"),
        ([[VOCAB_SIZE], *OWN[1:]], "has token id 333"),
        ([[-2], *OWN[1:]], "has token id -2"),
    ],
)
def test_lists_that_do_not_fit_the_prompt_are_refused(lists, cause):
    with pytest.raises(ParameterError, match=f"prompt_logprob_token_ids {cause}"):
        start(VOCAB_SIZE, PROMPT, prompt_logprob_token_ids=lists)


def test_one_long_list_counts_against_the_memory_limit_at_every_place():
    params = SamplingParams(prompt_logprob_token_ids=[[0] * 10**6, *[[]] * 10**5])
    with pytest.raises(LimitError, match="memory_limit"):
        Runner(VOCAB_SIZE).add_request("a", [0] * (10**5 + 2), params)


@pytest.mark.parametrize(("on_nan", "value"), [("fail", math.nan), ("mask", -0.3133)])
def test_a_prompts_row_with_nan_scores_nan_unless_the_runner_masks_it(on_nan, value):
    runner = Runner(3, on_nan=on_nan)
    runner.add_request("a", [0, 1, 1], SamplingParams(**PARAMS | {"prompt_logprob_token_ids": [1]}))
    runner.score_prompt("a", torch.tensor([[math.nan, 1, 0], [-math.inf, 1, 0]]))
    _, first, second = runner.step(["a"], torch.zeros(1, 3)).tolists().prompt_logprobs["a"]
    assert (first.token_id, first.named[0][0]) == (1, 1)
    assert first.top == (second.top if on_nan == "mask" else [])
    got = first.logprob, first.named[0][1], second.logprob
    assert got == pytest.approx((value, value, -0.3133), abs=5e-5, nan_ok=True)


def test_every_chunking_gives_the_same_bits():
    expected = scored([(0, 9)])
    for pattern in range(2**8):
        cuts = [0, *(i + 1 for i in range(8) if pattern >> i & 1), 9]
        assert scored(pairwise(cuts)) == expected


def test_chunks_may_come_again_overlap_or_be_out_of_order():
    assert scored([(4, 8), (0, 3), (0, 3), (2, 5), (3, 3)]) == scored([(0, 8)])


def test_removing_a_request_drops_its_scores_and_they_can_be_given_again():
    expected, runner = scored([(0, 8)]), start(VOCAB_SIZE, PROMPT, **PARAMS)
    runner.score_prompt("a", LOGITS[:6], 0)
    for chunks, entries in (([(6, 8)], [None] * 7 + expected[7:]), ([(0, 2), (2, 8)], expected)):
        runner.remove_request("a")
        runner.add_request("a", PROMPT, SamplingParams(**PARAMS))
        assert scored(chunks, runner) == entries


def test_prompt_logprobs_arrive_once_with_the_first_token():
    runner = start(VOCAB_SIZE, PROMPT, **PARAMS)
    assert len(scored([(0, 8)], runner)) == len(PROMPT)
    assert step(runner, LOGITS[0].float()).prompt_logprobs == {}
    resumed = start(VOCAB_SIZE, PROMPT, [1], **PARAMS)
    assert step(resumed, LOGITS[0].float()).prompt_logprobs == {}


@pytest.mark.model
def test_prompt_logprobs_match_log_softmax_on_a_real_model(small_model):
    model, tokenizer = small_model
    prompt = tokenizer.encode("Tides rise twice a day because the Moon pulls on the oceans.")
    logits = model(torch.tensor([prompt])).logits[0]
    runner = start(logits.shape[1], prompt, prompt_logprobs=4)
    for begin in range(0, len(prompt), 5):
        runner.score_prompt("a", logits[begin : begin + 5], begin)
    first, *entries = runner.step(["a"], logits[-1:]).tolists().prompt_logprobs["a"]
    assert first is None
    for entry, token, row in zip(entries, prompt[1:], logits.double().log_softmax(1), strict=False):
        assert_close(entry.logprob, row[token])
        assert entry.rank == (row >= row[token]).sum()
        assert [i for i, _ in entry.top] == row.topk(4).indices.tolist()
        assert_close([value for _, value in entry.top], row.topk(4).values)
    assert len(entries) == len(prompt) - 1


def test_a_later_chunk_does_not_change_an_earlier_output():
    runner = start(VOCAB_SIZE, PROMPT, **PARAMS)
    runner.score_prompt("a", LOGITS[:4], 0)
    early = runner.step(["a"], LOGITS[-1:], commit=False)
    assert scored([(4, 8)], runner) == scored([(0, 8)])
    assert early.tolists().prompt_logprobs["a"] == scored([(0, 4)])


def test_prompt_logprobs_can_be_given_again_after_a_rollback_to_the_prompt():
    runner = start(VOCAB_SIZE, PROMPT, **PARAMS)
    expected = scored([(0, 8)], runner)
    runner.truncate("a", 0)
    assert scored([(0, 8)], runner) == expected


def test_prompt_logprobs_do_not_arrive_with_a_later_token():
    runner = start(VOCAB_SIZE, PROMPT, **PARAMS)
    runner.score_prompt("a", LOGITS[:8], 0)
    runner.append(["a"], torch.tensor([[1]]))
    assert step(runner, LOGITS[0].float()).prompt_logprobs == {}
