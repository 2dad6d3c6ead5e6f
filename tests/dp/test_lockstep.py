"""What lockstep sends, and what ranks that drift apart are told."""

import contextlib

import pytest
import torch

from dp.processes import on_ranks
from samedraw import Runner, SamplingParams, dp, info

VOCAB = 24
PARAMS = SamplingParams(top_p=0.9, logprobs=2)
IDS = [str(number) for number in range(40)]
LOGITS = torch.randn(len(IDS), VOCAB, generator=torch.Generator().manual_seed(0))


def filled(runner):
    for req_id in IDS:
        runner.add_request(req_id, [1], PARAMS)
    return runner


def started(layout, **options):
    return filled(dp.ShardedRunner(VOCAB, seed=1, layout=layout, lockstep=True, **options))


def share(runner, req_ids):
    logits, rank = LOGITS[: len(req_ids)], runner.group.rank
    if runner.layout == "rows":
        return logits[[runner.owner(req_id) == rank for req_id in req_ids]]
    if runner.layout == "replicated":
        return logits
    width = -(-VOCAB // runner.group.size)
    return torch.nn.functional.pad(logits, (0, VOCAB))[:, rank * width : (rank + 1) * width]


def step(runner, req_ids=IDS, **options):
    return runner.step(req_ids, share(runner, req_ids), **options)


def between_steps(runner):
    runner.remove_request("0")
    runner.add_request("0", [2], PARAMS)
    runner.append(["1"], torch.tensor([[3, 4]]))
    runner.truncate("1", 1)
    runner.fail_request("2", "why")
    runner.reserve()
    with pytest.raises(ValueError, match="unknown request"):
        runner.remove_request("none")
    return runner.output_token_ids("1")


def count_traffic(_rank, layout):
    group = dp.Group()
    runner = started(layout, group=group)
    out = step(runner)
    before = group.traffic
    output = between_steps(runner)
    batch = runner.prepare(IDS, out=out)
    assert group.traffic == before
    lists = runner.run(batch, share(runner, IDS), out=out).tolists()
    after = group.traffic
    return output, lists, after.rounds - before.rounds, after.collectives - before.collectives


@pytest.mark.parametrize(("layout", "collectives"), [("rows", 1), ("replicated", 1), ("vocab", 2)])
def test_only_steps_send_and_they_have_no_round(layout, collectives):
    one = filled(Runner(VOCAB, seed=1))
    one.step(IDS, LOGITS)
    expected = between_steps(one), one.step(IDS, LOGITS).tolists(), 0, collectives
    assert on_ranks(2, count_traffic, layout) == [expected] * 2


def refused_step(runner):
    with contextlib.suppress(TypeError):
        runner.step(IDS, None)


# What rank 1 alone does before its step, and then the ids and the options of that step.
DRIFTS = {
    "an arrival": (lambda runner: runner.add_request("new", [], PARAMS), IDS, {}),
    "a truncation": (lambda runner: runner.truncate("3", 0), IDS, {}),
    "a refused step": (refused_step, IDS, {}),
    "the order": (len, IDS[::-1], {}),
    "fewer rows": (len, IDS[:1], {}),
    "no rows": (len, [], {}),
    "commit": (len, IDS, {"commit": False}),
    "logprobs_width": (len, IDS, {"logprobs_width": 900}),
}


def drift(rank, layout):
    errors = {}
    for name, (before, req_ids, options) in DRIFTS.items():
        runner = started(layout)
        if rank == 1:
            before(runner)
        with pytest.raises(RuntimeError) as raised:
            step(runner, req_ids, **options) if rank == 1 else step(runner)
        errors[name] = str(raised.value).split(":")[0], runner.output_token_ids("5")
    return errors


@pytest.mark.parametrize("layout", dp.LAYOUTS)
def test_ranks_that_drift_apart_are_told_so_and_commit_nothing(layout):
    expected = dict.fromkeys(DRIFTS, ("the ranks have drifted apart", []))
    assert on_ranks(2, drift, layout) == [expected] * 2


def append_other_tokens(rank, layout):
    """They differ further back than a step looks."""
    runner = started(layout)
    runner.append(["1"], torch.tensor([[rank, *[3] * 300]]))
    with pytest.raises(RuntimeError, match="drifted apart"):
        step(runner)


@pytest.mark.parametrize("layout", ["replicated", "vocab"])
def test_appended_tokens_are_part_of_the_digest(layout):
    on_ranks(2, append_other_tokens, layout)


def pass_other_drafts(rank, layout, lockstep):
    """Typical-p makes request "a" one that its owner samples."""
    runner = dp.ShardedRunner(VOCAB, seed=1, layout=layout, lockstep=lockstep)
    runner.add_request("a", [1], SamplingParams(typical_p=0.9))
    runner.add_request("b", [1], SamplingParams(typical_p=0.9))
    logits = share(runner, ["a", "a", "b"])
    drafts = torch.tensor([[7 - rank], [0]])
    lists = runner.step(["a", "b"], logits, draft_token_ids=drafts, num_drafts=[1, 0]).tolists()
    return lists, runner.output_token_ids("a")


@pytest.mark.parametrize(
    ("layout", "lockstep"),
    [("rows", True), ("replicated", True), ("vocab", True), ("vocab", False)],
)
def test_ranks_whose_drafts_differ_all_fail_that_request_alone(layout, lockstep):
    first, second = on_ranks(2, pass_other_drafts, layout, lockstep)
    assert first == second
    lists, output = first
    assert (lists.finish_reasons, output) == (["error", None], [])
    assert "drifted apart" in lists.errors["a"]


ORDERS = [IDS, IDS[::-1], [None, *IDS[1:]]]


def replay(_rank, layout):
    runner = started(layout, device="cuda")
    logits, batch, graph = share(runner, IDS).cuda(), runner.prepare(IDS), torch.cuda.CUDAGraph()
    runner.run(batch, logits, commit=False)  # NCCL connects at its first transfer.
    with torch.cuda.graph(graph):
        out = runner.run(batch, logits)
    lists = []
    for req_ids in ORDERS:
        runner.prepare(req_ids, out=out)
        graph.replay()
        lists.append(out.tolists())
    return lists


@pytest.mark.skipif(not (info()["nccl"] and torch.cuda.is_available()), reason="NCCL needs a GPU")
@pytest.mark.parametrize("layout", ["replicated", "vocab"])
def test_a_graph_replays_a_step_with_its_nccl_transfers(layout):
    one, size = filled(Runner(VOCAB, seed=1)), torch.cuda.device_count()
    expected = [one.step(req_ids, LOGITS).tolists() for req_ids in ORDERS]
    assert on_ranks(size, replay, layout, backend="nccl") == [expected] * size
