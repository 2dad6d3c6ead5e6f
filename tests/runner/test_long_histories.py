"""State that is kept incrementally must equal a rescan, through growth and rollbacks."""

import random

import numpy as np
import pytest
import torch

from reference.request import Request
from reference.scenarios import repetitive
from reference.shortcuts import as_logits, check_next, start

VOCAB_SIZE = 300
OPTIONS = {"think_start_ids": [1, 2], "think_end_ids": [3, 0], "think_closing_ids": [7, 7, 3, 0]}
REPORT = {"seed": 1, "logprobs": -1, "logprobs_mode": "processed_logits"}
PENALTIES = {"repetition_penalty": 1.2, "frequency_penalty": 0.01, "presence_penalty": 0.3}
CONTROLS = [
    PENALTIES,
    PENALTIES | {"penalty_last_n": 37},
    PENALTIES | {"penalty_last_n": -1},
    {"dry_multiplier": 0.8},
    {"dry_multiplier": 0.8, "dry_base": 1.03, "dry_allowed_length": 5},
    {"dry_multiplier": 0.8, "dry_base": 1, "dry_allowed_length": 1},
    {"dry_multiplier": 0.8, "dry_penalty_last_n": 90, "dry_breaker_ids": [4, 250]},
    {"no_repeat_ngram_size": 2, "no_repeat_ngram_exempt_ids": [1]},
    {"no_repeat_ngram_size": 1, "no_repeat_ngram_window": 9},
    {"no_repeat_ngram_size": 30, "no_repeat_ngram_window": 90},
    {"no_repeat_ngram_size": 200},
    {"no_repeat_ngram_size": 12, "dry_multiplier": 2, "dry_penalty_last_n": 500} | PENALTIES,
    {"thinking_token_budget": 4},
    {"top_p": 0.99, "top_p_decay": 0.9, "top_p_min": 0.3, "top_p_reset_id": 2},
    {"bad_words_token_ids": [[0, 1, 2, 0, 1, 2], [1, 1], [2, 0]]},
]
TEXTS = {
    "one token": lambda _rng, n: [1] * n,
    "a short cycle": lambda _rng, n: [i % 3 for i in range(n)],
    "phrases": lambda rng, n: repetitive(rng, range(5), n),
    "a wide alphabet": lambda rng, n: repetitive(rng, range(VOCAB_SIZE - 50), n // 2) * 2,
}


def wander(params, text, prompt_length, num_moves):
    """Appends, samples, drafts and rolls back at random, and checks every row that is sampled."""
    rng, row = random.Random(prompt_length), np.linspace(2, -2, VOCAB_SIZE, dtype=np.float32)
    text = text(rng, prompt_length + 4000)
    request = Request(params | REPORT, text[:prompt_length], [], OPTIONS)
    runner = start(VOCAB_SIZE, request.prompt, options=OPTIONS, **request.params)
    for _ in range(num_moves):
        upcoming = text[len(request.history) :][: rng.choice([1, 2, 7, 150])]
        move = rng.choice(["append", "append", "truncate", "try drafts"])
        if move == "append":
            runner.append(["a"], torch.tensor([upcoming]))
            request = request.after(upcoming)
        elif move == "truncate":
            del request.output[max(len(request.output) - rng.choice([1, 3, 40, 400]), 0) :]
            runner.truncate("a", len(request.output))
        else:
            logits = as_logits(row, row, row)
            logits[range(len(upcoming[:2])), upcoming[:2]] = 1e4
            drafts = {"a": upcoming[:2]}
            runner.step(
                ["a"], logits[: len(upcoming[:2]) + 1], draft_token_ids=drafts, commit=False
            )
        token = check_next(runner, request, row)
        if rng.random() < 0.2:
            request = request.after([token])
        else:
            runner.truncate("a", len(request.output))
    assert runner.output_token_ids("a") == request.output


@pytest.mark.parametrize("text", TEXTS)
@pytest.mark.parametrize("params", CONTROLS, ids=str)
def test_state_equals_a_rescan_through_appends_and_rollbacks(params, text):
    wander(params, TEXTS[text], prompt_length=20, num_moves=30)


@pytest.mark.parametrize("text", TEXTS)
@pytest.mark.parametrize("params", [CONTROLS[3], CONTROLS[10], CONTROLS[11]], ids=str)
def test_state_equals_a_rescan_after_32768_tokens(params, text):
    wander(params, TEXTS[text], prompt_length=32_768, num_moves=5)


def test_counts_and_matches_survive_each_growth_of_the_history():
    text = [i % 5 for i in range(1500)]
    params = REPORT | PENALTIES | {"dry_multiplier": 1, "dry_base": 1.001}
    runner, row = start(5, text[:7], **params), as_logits([1] * 5)
    for end in range(8, len(text), 7):
        runner.append(["a"], torch.tensor([text[7 + len(runner.output_token_ids("a")) : end]]))
        resumed = start(5, text[:7], text[7:end], **params)
        got, expected = (one.step(["a"], row, commit=False) for one in (runner, resumed))
        assert got.tolists() == expected.tolists()


@pytest.mark.parametrize("vocab_size", [1, 2, 3, 512, 513, 128_256])
@pytest.mark.parametrize("window", [None, 1, 700, -1])
def test_an_added_history_is_counted_as_one_that_grew(vocab_size, window):
    rng = random.Random(vocab_size)
    ids = [0, vocab_size - 1, *(rng.randrange(vocab_size) for _ in range(300))]
    prompt, output = rng.choices([*ids, -1, vocab_size], k=400), rng.choices(ids, k=400)
    params = REPORT | PENALTIES | {"penalty_last_n": window}
    grown = start(vocab_size, [], **params) if window else start(vocab_size, prompt, **params)
    if window:  # A window counts the prompt like the output, so every token can come singly.
        prompt = [token for token in prompt if 0 <= token < vocab_size]
    for token in [*(prompt if window else ()), *output]:
        grown.append(["a"], torch.tensor([[token]]))
    added, row = start(vocab_size, prompt, output, **params), torch.ones(1, vocab_size)
    got, expected = (one.step(["a"], row).vocab_tensors for one in (added, grown))
    assert torch.equal(got.token_ids, expected.token_ids)
    assert torch.equal(got.logprobs, expected.logprobs)
