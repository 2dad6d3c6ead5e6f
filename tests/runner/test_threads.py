"""Calls on one runner from several threads."""

from concurrent.futures import ThreadPoolExecutor

import torch

from reference.shortcuts import decode, start
from samedraw import Runner, SamplingParams

VOCAB_SIZE = 20_000
ROW = torch.arange(VOCAB_SIZE).float().sin()
PARAMS = {"top_p": 0.9, "frequency_penalty": 0.5, "dry_multiplier": 1, "logprobs": 2}


def test_threads_that_share_a_runner_get_what_each_would_get_alone():
    runner = Runner(VOCAB_SIZE, max_num_reqs=4)

    def generate(seed):
        req_id, tokens = str(seed), []
        for _ in range(5):
            runner.add_request(req_id, [0], SamplingParams(seed=seed, **PARAMS), tokens)
            for _ in range(6):
                tokens += runner.step([req_id], ROW[None]).tolists().sampled_token_ids[0]
            runner.remove_request(req_id)
        return tokens

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(generate, range(8)))
    assert results == [decode(start(VOCAB_SIZE, seed=s, **PARAMS), ROW, 30) for s in range(8)]


def test_threads_that_step_one_request_take_turns():
    def unchanged(_prompt, _output, row):
        return row

    runner = start(VOCAB_SIZE, seed=1, logits_processors=[unchanged], **PARAMS)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: runner.step(["a"], ROW[None]), range(60)))
    assert runner.output_token_ids("a") == decode(start(VOCAB_SIZE, seed=1, **PARAMS), ROW, 60)


def test_a_processor_cannot_pull_its_request_from_under_the_step():
    def remove_it(_prompt, _output, row):
        runner.remove_request("a")
        return row

    runner = start(VOCAB_SIZE, logits_processors=[remove_it])
    assert runner.step(["a"], ROW[None]).tolists().finish_reasons == ["error"]
    assert "a" in runner
