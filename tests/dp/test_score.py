"""dp.score gives one rank's bits and gradient from any split of the vocabulary."""

import pytest
import torch

from dp.processes import on_ranks
from reference.gradients import results_and_gradient, split_problems
from samedraw import Runner, SamplingParams, dp, score
from samedraw.scoring import native


def differences(rank):
    group = dp.Group()
    return [
        name
        for name, (columns, logits, tokens, options) in split_problems(rank, group.size).items()
        if results_and_gradient(dp.score, logits[..., columns], tokens, group=group, **options)
        != results_and_gradient(score, logits, tokens, columns, **options)
    ]


@pytest.mark.parametrize("size", [1, 2, 3, 8])
def test_any_number_of_ranks_gives_one_ranks_bits_and_its_columns_of_the_gradient(size):
    assert on_ranks(size, differences) == [[]] * size


def prompt_scores(runner, logits):
    params = SamplingParams(seed=1, prompt_logprob_token_ids=[[7, -1, 2], [], [0]])
    runner.add_request("a", [1, 2, 3, 4], params)
    runner.score_prompt("a", logits[:3])
    return runner.step(["a"], logits[3:]).tolists().prompt_logprobs["a"]


def prompt_scores_agree(rank):
    logits = torch.arange(32.0).view(4, 8).sin()
    sharded = dp.ShardedRunner(8, layout="vocab")
    got = prompt_scores(sharded, logits[:, 4 * rank : 4 * rank + 4])
    return got == prompt_scores(Runner(8), logits)


def test_each_place_of_a_prompt_may_name_its_own_tokens_on_shards():
    assert all(on_ranks(2, prompt_scores_agree))


def traffic_and_faults(rank):
    group, results = dp.Group(), {}
    for columns in 10, 100_000:
        before = group.traffic.bytes
        logits = torch.zeros(64, columns, requires_grad=True)
        dp.score(logits, [0] * 64, vocab_size=columns * 2, group=group).logprobs.sum().backward()
        results[columns] = group.traffic.bytes - before
    wrong = {
        "token_ids": {"token_ids": [rank]},
        "temperature": {"temperature": 1 + rank},
        "kept_token_ids": {"kept_token_ids": [[0, 1 + rank]]},
        "top_n": {"top_n": rank},
        "named_token_ids": {"named_token_ids": [[rank]]},
        "entropy_over": {"entropy_over": ["kept", "vocabulary"][rank]},
        "on_nan": {"on_nan": ["fail", "mask"][rank]},
        "6 columns on all ranks together": {"vocab_size": 7},
        "rank 1.*dtype": {"logits": torch.zeros(1, 3, dtype=[torch.float32, torch.int32][rank])},
    }
    arguments = {"logits": torch.zeros(1, 3), "token_ids": [0], "vocab_size": 6, "group": group}
    for cause, changes in wrong.items():
        with pytest.raises((ValueError, TypeError), match=cause.removeprefix("rank 1.*" * rank)):
            dp.score(**arguments | changes)
    native.on_host = lambda _: False
    unseen = arguments | {"logits": torch.zeros(3, 3), "token_ids": torch.tensor([0, 0, rank])}
    temperature = torch.tensor([1, 1 + rank, 1])
    results["NaN"] = dp.score(**unseen, temperature=temperature).logprobs.isnan().tolist()
    return results


def test_no_logits_move_and_ranks_that_disagree_all_learn_of_it():
    for results in on_ranks(2, traffic_and_faults):
        assert results[10] == results[100_000] == 4096 + 64 * 48
        assert results["NaN"] == [False, True, True]
