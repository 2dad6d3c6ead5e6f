"""`gather_requests`: its bitmasks, its rounds, and requests that fail alone."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from dp.processes import on_ranks
from samedraw import Runner, SamplingParams, dp

VOCAB = 40
GREEDY = SamplingParams(temperature=0)


def new(req_id, params=GREEDY, prompt=(1,)):
    return dp.NewRequest(req_id, prompt, params)


def step(runner, req_ids, *changes, **options):
    """Token 39 wins every row. Returns this rank's lists, and on rank 0 the batch."""
    batch = dp.gather_requests(runner, req_ids, *changes, **options)
    out = per_rank = None
    if batch:
        rows, drafts, per_rank, _ = batch
        logits = torch.arange(VOCAB).float().repeat(len(rows) + sum(map(len, drafts.values())), 1)
        out = runner.step(rows, logits, batch.grammar_bitmask, draft_token_ids=drafts)
    return dp.scatter(out, per_rank, options.get("group")).tolists(), batch


def masked_steps(rank):
    runner, own = Runner(VOCAB), f"of {rank}"
    only = [[1 << 3, 0, 99], [-1, -1, 99], [0, 1 << 1, 99]]  # 3, any, 33; a word of padding
    bitmask = torch.tensor(only, dtype=torch.int32) if rank == 1 else None
    options = {"draft_token_ids": {own: [3, 39]}, "stride": 4}
    lists, _ = step(runner, [own], [new(own)], grammar_bitmask=bitmask, **options)
    for rows, words, cause in (
        (1, 2, r"rank 1: .* \[1, 2\], but the step has 3"),
        (3, 1, "1 words"),
        (3, 64, "rank 1: .* must be packed"),
    ):
        bad = torch.zeros(rows, words, dtype=torch.int32) if rank == 1 else None
        with pytest.raises(ValueError, match=cause):
            step(runner, [own], grammar_bitmask=bad, **options)
    _, batch = step(runner, [own], grammar_bitmask=torch.full((1, 2), -1, dtype=torch.int32))
    return lists.sampled_token_ids, batch and batch.grammar_bitmask


def test_each_ranks_bitmask_masks_its_own_rows():
    assert on_ranks(3, masked_steps) == [([[39]], None), ([[3, 39, 33]], None), ([[39]], None)]


def failing_steps(rank):
    runner = Runner(VOCAB, max_num_reqs=4)
    step(runner, [], [new(f"old {rank}")])
    added = [
        new("range", SamplingParams(logit_bias={VOCAB: 1})),
        new("type", {"temperature": 0}),
        new("prompt", prompt="text"),
        new("processor", SamplingParams(logits_processors=[print])),
        new("old 0"),
        new("good"),
        new("draft"),
        new("one too many"),
    ]
    ids = ["range", "old 1", "type", "unknown", "good", "draft", "old 0"]
    changes = (ids, added, ["never added"]) if rank == 1 else (["old 0"],)
    drafts = {"range": [1, 2], "good": [39], "draft": [VOCAB]} if rank == 1 else None
    lists, batch = step(runner, *changes, draft_token_ids=drafts, on_error="fail")
    results = zip(lists.sampled_token_ids, lists.finish_reasons, strict=True)
    return dict(zip(lists.req_ids, results, strict=True)), lists.errors, batch and batch.errors


def test_with_on_error_fail_a_bad_request_fails_alone_and_its_rank_learns_why():
    (first, no_errors, all_errors), (second, errors, _) = on_ranks(2, failing_steps)
    causes = {
        "range": "logit_bias",
        "type": "params must be a samedraw.SamplingParams",
        "prompt": "prompt_token_ids",
        "processor": "cannot travel",
        "old 0": "already added",
        "one too many": "the runner is full",
        "unknown": "unknown request",
        "draft": "draft_token_ids has token id 40",
    }
    assert (first, no_errors) == ({"old 0": ([39], None)}, {})
    survivors = {"old 1": ([39], None), "good": ([39, 39], None)}
    assert second == survivors | dict.fromkeys(causes, ([], "error"))
    assert {
        req_id: errors[req_id] for req_id in causes if causes[req_id] not in errors[req_id]
    } == {}
    assert "unknown request" in all_errors.pop("never added")
    assert all_errors == errors


def count_rounds(rank):
    runner, own, group, rounds = Runner(VOCAB), f"of {rank}", dp.Group(), []
    for on_error in "raise", "fail":
        for call in ([own], [new(own)]), ([own],), ([],), ([], [], [own]):
            before = group.traffic.rounds
            step(runner, *call, group=group, on_error=on_error)
            rounds.append(group.traffic.rounds - before)
    return rounds


def test_a_step_takes_two_rounds_unless_the_ranks_must_wait_to_raise_together():
    assert on_ranks(2, count_rounds) == [[3, 2, 3, 2, 2, 2, 2, 2]] * 2


def test_the_example_of_a_plugins_model_runner_runs():
    script = Path(__file__).parents[2] / "examples/plugin_model_runner.py"
    shown = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    results = dict(line.split(": ", 1) for line in shown.stdout.splitlines())
    assert len(ast.literal_eval(results["rank 0, chat"])) == 3
    assert [token < 10 for token in ast.literal_eval(results["rank 1, digits"])] == [True] * 5
    assert "logit_bias" in results["rank 1, bad"]
