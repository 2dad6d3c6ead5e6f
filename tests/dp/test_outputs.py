import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from dp.processes import on_ranks
from reference.engine import Engine
from reference.scenarios import Scenario
from samedraw import Runner, SamplingParams, dp, sample


def tensors(out):
    """Every tensor as lists, without the unused end of the kept ids."""
    kept = out.kept_tensors
    groups = (
        (out.sampled_token_ids, out.num_sampled, out.num_nans),
        None if out.entropy is None else [out.entropy],
        out.logprobs_tensors,
        out.named_tensors,
        out.vocab_tensors,
        kept and kept._replace(token_ids=kept.token_ids[: kept.offsets[-1]]),
    )
    return out.req_ids, [group and [tensor.tolist() for tensor in group] for group in groups]


@pytest.mark.parametrize("seed", range(10))
def test_merging_splitting_and_pickling_keep_every_tensor_and_list(seed):
    scenario = Scenario(seed, num_requests=12)
    ids = list(scenario.requests)
    shares = [[*ids[:seed], None], [], ids[seed:]]
    drafts = {ids[0]: scenario.common[:2], ids[-1]: scenario.common[:1]}
    whole = Engine(scenario).step([i for share in shares for i in share], drafts)
    parts = [
        Engine(scenario).step(share, {i: drafts[i] for i in share if i in drafts})
        for share in shares
    ]
    pieces = dp.split(whole, shares)
    assert [piece.tolists() for piece in pieces] == [part.tolists() for part in parts]
    for copy in (dp.merge(parts), dp.merge(pieces), pickle.loads(pickle.dumps(whole))):
        assert copy.tolists() == whole.tolists()
        assert tensors(copy) == tensors(whole)


def saved_step():
    runner = Runner(4, seed=0)
    shown = {"temperature": 0, "logprobs_mode": "raw_logits", "logprob_token_ids": [3]}
    extras = {"return_entropy": True, "return_sampling_mask": True, "prompt_logprobs": 1}
    runner.add_request("é", [0, 2], SamplingParams(logprobs=1, max_tokens=2, **shown, **extras))
    runner.add_request("all", [], SamplingParams(logprobs=-1, **shown))
    runner.add_request("dead", [], SamplingParams())
    logits = torch.tensor([[0, 3, -torch.inf, 3]] * 4 + [[torch.nan] * 4])
    runner.score_prompt("é", torch.tensor([[4.0, 3, 2, 1]]))
    return runner.step(["é", None, "all", "dead"], logits, draft_token_ids={"é": [1]})


def test_a_pickle_from_the_first_release_still_opens():
    out = pickle.loads(bytes.fromhex(Path(__file__).with_name("output-0.1.0.hex").read_text()))
    lists = out.tolists()
    assert lists.sampled_token_ids == [[1, 1], [1], []]
    assert lists.logprobs[1][0].top == [(1, 3), (3, 3), (0, 0)]
    assert lists.prompt_logprobs["é"][1].rank == 3
    assert lists == saved_step().tolists()
    assert tensors(out) == tensors(saved_step())


def test_a_pickle_from_a_later_format_says_to_upgrade():
    saved = pickle.dumps(saved_step()).replace(b"samedraw output\x01", b"samedraw output\x04")
    with pytest.raises(ValueError, match=r"has format 4.*upgrade"):
        pickle.loads(saved)


def test_stateless_outputs_merge_as_if_all_rows_were_sampled_at_once():
    logits, params = torch.randn(5, 9), SamplingParams(temperature=0, logprobs=1)
    merged = dp.merge(sample(rows, params) for rows in logits.split([2, 0, 3]))
    assert merged.tolists() == sample(logits, params).tolists()


def test_gather_without_a_process_group_says_what_to_call():
    with pytest.raises(ValueError, match="init_process_group"):
        dp.gather(saved_step())


def greedy_step(rank, rows):
    runner, ids = Runner(8), [f"{rank}-{row}" for row in range(rows)]
    for req_id in ids:
        runner.add_request(req_id, [], SamplingParams(temperature=0, logprobs=5 if rank else None))
    return runner.step(ids, torch.eye(8)[[rank] * rows])


def gather_in_a_subgroup(rank):
    pair = dist.new_group([1, 2])
    if rank == 0:
        with pytest.raises(ValueError, match="not a member"):
            dp.gather(greedy_step(rank, 1), pair)
        return None
    out = dp.gather(greedy_step(rank, 1), pair, dst=1)
    return out and out.tolists().sampled_token_ids


def test_dst_counts_within_its_group_and_alone_gets_the_result():
    assert on_ranks(3, gather_in_a_subgroup) == [None, None, [[1], [2]]]


def gather_in_a_group_with_no_cpu_backend(rank):
    group = dist.new_group(backend="cuda:gloo")
    dist.new_group([0])  # The ranks are now in different numbers of groups.
    runner = Runner(4)
    runner.add_request(str(rank), [], SamplingParams())
    return dp.gather(runner.step([str(rank)], torch.zeros(1, 4)), group).req_ids


def test_a_group_for_gpus_alone_gets_a_twin_on_the_cpu():
    assert on_ranks(2, gather_in_a_group_with_no_cpu_backend) == [["0", "1"]] * 2


def count_collectives(rank):
    counts = []
    for rows in (0, 2, 128):
        before = dist.group.WORLD._get_sequence_number_for_group()
        tokens = dp.gather(greedy_step(rank, rows)).tolists().sampled_token_ids
        assert tokens == [[0]] * rows + [[1]] * rows
        counts.append(dist.group.WORLD._get_sequence_number_for_group() - before)
    return counts


def test_gather_takes_at_most_two_collectives_by_torchs_own_count():
    assert on_ranks(2, count_collectives) == [[1, 1, 2]] * 2
