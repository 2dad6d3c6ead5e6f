"""What every rank sees when one of them makes a bad call, disagrees, stalls or dies."""

import os
import signal
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from dp.processes import KILLED, join_group, on_ranks
from samedraw import Runner, SamplingParams, Watermark, dp

VOCAB = 24
PARAMS = SamplingParams(logprobs=2, frequency_penalty=0.5)
IDS = ["a", "b", "c"]
KEY = 987654321987654321
OTHER_KEY = "rank 1: its watermark's key differs from rank 0's"


def logits_at(step, rows=3):
    return torch.randn(rows, VOCAB, generator=torch.Generator().manual_seed(step))


def filled(runner, ids=IDS):
    for req_id in ids:
        runner.add_request(req_id, [1], PARAMS)
    return runner


def one_output(req_id, vocab_size=VOCAB):
    return filled(Runner(vocab_size), [req_id]).step([req_id], logits_at(0, 1))


def bad_calls(rank, runner):
    """Each cause, and a call that is bad on rank 1 alone."""

    def pick(good, bad):
        return bad if rank == 1 else good

    def sliced(logits):
        return dp.ShardedRunner(VOCAB, layout="vocab").step([None], logits)

    x, out, tokens = logits_at(0), one_output(f"of {rank}"), torch.ones(3, 1, dtype=torch.int32)
    twin = filled(dp.ShardedRunner(VOCAB, seed=1, layout="replicated"))
    shards = filled(dp.ShardedRunner(VOCAB, layout="vocab"))
    new = [dp.NewRequest(f"new {rank}", [], PARAMS)]
    processed = [dp.NewRequest("p", [], SamplingParams(logits_processors=[print]))]
    return {
        "logits has 2 rows, but layout 'replicated' needs 3": lambda: runner.step(
            IDS, pick(x, x[:2])
        ),
        "logits must have dtype": lambda: runner.step(IDS, pick(x, x.double())),
        "missing 1 required": lambda: runner.step(*pick((IDS, x), (IDS,))),
        "unknown request 'd'": lambda: runner.step(pick(IDS, ["a", "b", "d"]), x),
        "'b' is repeated": lambda: runner.step(pick(IDS, ["a", "b", "b"]), x),
        "grammar_bitmask has shape": lambda: runner.step(IDS, x, pick(None, tokens[:, :0])),
        "disagree on req_ids: rank 0 has 3 entries ['a', 'b', 'c'], but rank 1 has": (
            lambda: runner.step(pick(IDS, IDS[::-1]), x)
        ),
        "disagree on which ShardedRunner": lambda: pick(runner, twin).step(IDS, x),
        "'a', 'b'], but rank 1 has ...": lambda: runner.prepare(
            [*[None] * 99, *pick(["a", "b"], ["b", "a"])]
        ),
        "disagree on the drafts": lambda: runner.step(IDS[:2], x, draft_token_ids={"a": [rank]}),
        "disagree on commit": lambda: runner.step(IDS, x, commit=rank != 1),
        "disagree on the call: rank 0 has step, but rank 1 has gather": pick(
            lambda: runner.step(IDS, x), lambda: dp.gather(out)
        ),
        "disagree on req_id: rank 0 has 'a'": lambda: runner.remove_request(pick("a", "b")),
        "disagree on prompt_token_ids": lambda: runner.add_request("d", [rank], PARAMS),
        "disagree on params": lambda: runner.add_request("d", [], pick(PARAMS, SamplingParams())),
        "output_token_ids has token id 99": lambda: runner.add_request("d", [], PARAMS, [99]),
        "rank 1: token_ids has token id 99": lambda: runner.append(IDS, tokens * pick(1, 99)),
        "disagree on token_ids": lambda: shards.append(IDS, tokens * pick(1, 2)),
        "output_len must be in [0, 0]": lambda: runner.truncate("b", 50),
        "cannot be captured": lambda: runner.prepare(IDS, out=pick(None, out)),
        "ranks disagree on vocab_size: rank 0 has 24, but rank 1 has 20": (
            lambda: dp.ShardedRunner(pick(VOCAB, 20))
        ),
        "disagree on eos_token_ids": lambda: dp.ShardedRunner(VOCAB, eos_token_ids=[rank]),
        "the watermark: rank 0 has vllm with context_width 4, but rank 1 has none": (
            lambda: dp.ShardedRunner(VOCAB, watermark=pick(Watermark(key=KEY), None))
        ),
        "context_width 4, but rank 1 has sglang with context_width 4": lambda: dp.ShardedRunner(
            VOCAB, watermark=Watermark(key=KEY, scheme=pick("vllm", "sglang"))
        ),
        OTHER_KEY: lambda: dp.ShardedRunner(VOCAB, watermark=Watermark(key=pick(KEY, KEY + 2**63))),
        "alpha 0.1, but rank 1 has vllm with context_width 4, alpha 0.10000001": (
            lambda: dp.ShardedRunner(
                VOCAB, watermark=Watermark(key=KEY, alpha=pick(0.1, 0.10000001))
            )
        ),
        "rank 1: it has a seed, but rank 0 has none": lambda: dp.ShardedRunner(
            VOCAB, seed=pick(None, 5)
        ),
        "disagree on layout": lambda: dp.ShardedRunner(VOCAB, layout=pick("rows", "vocab")),
        "disagree on lockstep": lambda: dp.ShardedRunner(VOCAB, lockstep=pick(False, True)),
        "layout must be one of": lambda: dp.ShardedRunner(VOCAB, layout=pick("rows", "cols")),
        "disagree on the number of columns": lambda: sliced(x[:1, : pick(8, 9)]),
        "disagree on the dtype": lambda: sliced(pick(x, x.half())[:1, :8]),
        "logits has 7 columns on each of 3 ranks": lambda: sliced(x[:1, : pick(8, 7)]),
        "disagree on vocab_size": lambda: dp.gather(one_output(f"{rank}", pick(VOCAB, 20))),
        "out must be the Output": lambda: dp.gather(pick(out, out.tolists())),
        "'twice' is in both rank 0 and rank 1": lambda: dp.gather(one_output("twice"), dst=2),
        "disagree on dst": lambda: dp.gather(out, dst=pick(0, None)),
        "dst must be in [0, 2], got 3": lambda: dp.gather(out, dst=pick(0, 3)),
        "rank 1: scatter's src has no out": lambda: dp.scatter(None, None, src=1),
        "rank 1: request 'x' is not in out": lambda: dp.scatter(out, [["x"], [], []], src=1),
        "has 1 lists, but the group has 3": lambda: dp.scatter(out, [[]], src=1),
        "needs a runner on dst": lambda: dp.gather_requests(None, [], dst=1),
        "2 rows, but stride is 1": lambda: dp.gather_requests(
            Runner(VOCAB), pick([], [None, None]), stride=1
        ),
        "requests of rank 1: unknown request 'x'": lambda: dp.gather_requests(
            Runner(VOCAB), [], new, pick([], ["x"])
        ),
        "the runner is full": lambda: dp.gather_requests(Runner(VOCAB, 2), [], new),
        "cannot travel": lambda: dp.gather_requests(Runner(VOCAB), [], pick([], processed)),
    }


def make_bad_calls(rank):
    runner = filled(dp.ShardedRunner(VOCAB, seed=1, layout="replicated"))
    errors = {}
    for cause, call in bad_calls(rank, runner).items():
        try:
            errors[cause] = f"returned {call()}"
        except (ValueError, TypeError) as error:
            errors[cause] = str(error)
    runner.add_request("d", [1], PARAMS)
    return errors, runner.step([*IDS, "d"], logits_at(1, 4)).tolists()


def test_a_bad_call_on_one_rank_raises_on_all_names_the_cause_and_changes_nothing():
    ids = [*IDS, "d"]
    expected = filled(Runner(VOCAB, seed=1), ids).step(ids, logits_at(1, 4)).tolists()
    for errors, lists in on_ranks(3, make_bad_calls):
        assert {cause: text for cause, text in errors.items() if cause not in text} == {}
        assert errors[OTHER_KEY] == OTHER_KEY
        assert str(KEY) not in repr(errors)
        assert lists == expected


def interrupt_a_step(rank):
    def interrupt(_prompt, _output, _row):
        raise KeyboardInterrupt

    runner = filled(dp.ShardedRunner(VOCAB, layout="replicated"), ["a"])
    runner.add_request("b", [1], SamplingParams(logits_processors=[interrupt]))
    first = KeyboardInterrupt if rank == 1 else RuntimeError
    with pytest.raises(first):
        runner.step(["a", "b"], logits_at(0, 2), commit=False)
    unchanged = runner.output_token_ids("a")
    with pytest.raises(first):
        runner.step(["a", "b"], logits_at(0, 2))
    with pytest.raises(RuntimeError, match="Make a new ShardedRunner"):
        runner.step(["a"], logits_at(0, 1))
    return unchanged, filled(dp.ShardedRunner(VOCAB), ["a"]).output_token_ids("a")


def test_a_step_that_only_some_ranks_committed_ends_the_runner_but_not_the_group():
    assert on_ranks(2, interrupt_a_step) == [([], [])] * 2


def play(runner, steps, outputs, rank=0, size=1):
    for step in steps:
        logits, layout = logits_at(step), getattr(runner, "layout", None)
        if layout == "rows":
            logits = logits[[runner.owner(req_id) == rank for req_id in IDS]]
        elif layout == "vocab":
            logits = logits.chunk(size, dim=1)[rank]
        lists = runner.step(IDS, logits).tolists()
        for req_id, tokens in zip(IDS, lists.sampled_token_ids, strict=True):
            outputs[req_id] += tokens
    return outputs


def lose_a_rank(rank, layout, lockstep, store):
    """Rank 0, which chose the seed and owns a request, dies after five steps."""
    runner = filled(dp.ShardedRunner(VOCAB, layout=layout, lockstep=lockstep))
    outputs = play(runner, range(5), {req_id: [] for req_id in IDS}, rank, 3)
    dist.barrier()
    if rank == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="lost touch with its group"):
            play(runner, [5], outputs, rank, 3)

    seeds = {req_id: runner.seed_of(req_id) for req_id in IDS}
    del runner
    dist.destroy_process_group()
    join_group(store, rank - 1, 2)
    runner = dp.ShardedRunner(VOCAB, layout=layout)
    for req_id in IDS:
        runner.add_request(req_id, [1], PARAMS.replace(seed=seeds[req_id]), outputs[req_id])
    return seeds, play(runner, range(5, 10), outputs, rank - 1, 2)


@pytest.mark.parametrize("lockstep", [False, True])
@pytest.mark.parametrize("layout", dp.LAYOUTS)
def test_a_killed_ranks_requests_go_on_exactly_on_a_new_group(layout, lockstep, tmp_path):
    dead, *survivors = on_ranks(3, lose_a_rank, layout, lockstep, tmp_path / "store")
    seeds, one = survivors[0][0], Runner(VOCAB)
    for req_id in IDS:
        one.add_request(req_id, [1], PARAMS.replace(seed=seeds[req_id]))
    expected = play(one, range(10), {req_id: [] for req_id in IDS})
    assert dead == KILLED
    assert survivors == [(seeds, expected)] * 2


def wait_for_a_silent_rank(rank):
    impatient = dist.new_group()
    dist.barrier()
    impatient.set_timeout(timedelta(seconds=1))
    error = None
    if rank != 2:
        with pytest.raises(RuntimeError) as raised:
            dp.gather(one_output(f"{rank}"), impatient)
        error = str(raised.value)
    dist.barrier()
    return error


def test_a_rank_that_never_calls_gives_the_others_an_error_at_the_groups_timeout():
    errors = on_ranks(3, wait_for_a_silent_rank)[:2]
    assert all("lost touch with its group" in error for error in errors)
    assert any("1000ms" in error for error in errors)


def interrupt_everywhere(_rank):
    """Raises KeyboardInterrupt before each bytecode of a call in turn, and keeps the tracebacks."""
    runner, interrupts = filled(dp.ShardedRunner(VOCAB)), []

    def trace(frame, _event, _argument):
        nonlocal countdown
        frame.f_trace_opcodes = True
        countdown -= 1
        if countdown < 0:
            raise KeyboardInterrupt
        return trace

    while True:
        countdown = len(interrupts)
        sys.settrace(trace)
        try:
            runner.truncate("a", 0)
        except KeyboardInterrupt as interrupt:
            interrupts.append(interrupt)
        else:
            break
        finally:
            sys.settrace(None)
        runner.truncate("a", 0)
    with runner.group.together(), pytest.raises(RuntimeError, match="in another call"):
        runner.truncate("a", 0)
    return len(interrupts)


def test_an_interrupt_at_any_point_of_a_call_leaves_the_group_free():
    assert on_ranks(1, interrupt_everywhere)[0] > 50
