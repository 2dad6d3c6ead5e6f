import dataclasses
import json
import multiprocessing
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from dp.processes import torchrun
from samedraw import Lists
from samedraw.cli.job import Job, make_requests
from samedraw.cli.model import ModelSpec, Vocabulary
from samedraw.cli.prompts import Prompt
from samedraw.cli.ranks import local_ranks

DEMO = Path(__file__).parents[3] / "examples" / "demo.py"
LINES = [
    {"prompt": "abab", "logprobs": 2, "prompt_logprobs": 1, "max_tokens": 3},
    {"prompt": "b", "n": 2, "allowed_token_ids": [97, 98], "stop": "aab"},
    {"prompt": "c", "top_k": 4, "return_sampling_mask": True, "return_entropy": True},
]


@pytest.fixture
def args(tiny, tmp_path):
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, LINES)))
    options = ["--seed", "1", "--max-tokens", "12", "--batch-size", "1", "--drafts", "2"]
    return ["generate", tiny.folder, "--prompts", str(tmp_path / "in.jsonl"), *options]


def test_three_local_ranks_print_what_one_does(cli, args):
    assert cli.json(*args, "--dp", 3) == cli.json(*args)
    assert not multiprocessing.active_children()


def test_torchrun_prints_once_what_one_rank_does(cli, args):
    done = torchrun(*args, "--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == cli.json(*args)


def test_a_rank_that_dies_is_named(tiny, set_threads):
    vocabulary = Vocabulary(tiny.folder)
    requests = make_requests([Prompt("1", "", "a", {"ignore_eos": True})], {}, vocabulary, {}, 500)

    def generate_and_kill():
        with local_ranks(Job(ModelSpec(tiny.folder), requests), vocabulary, 2) as engine:
            steps = engine.steps()
            assert next(steps).req_ids == ["0"]  # Rank 1 has no request, and still takes part.
            (child,) = multiprocessing.active_children()
            child.kill()
            child.join()
            list(steps)

    with pytest.raises(RuntimeError, match="rank 1 failed: its process ended"):
        generate_and_kill()


def test_the_demo_falls_back_to_the_next_model(tiny, tmp_path):
    first_that_loads = runpy.run_path(str(DEMO))["first_that_loads"]
    assert first_that_loads([str(tmp_path), tiny.folder]).name == tiny.folder


def test_the_demo_fails_when_lists_differ():
    check_equal = runpy.run_path(str(DEMO))["check_equal"]
    lists = Lists(["0"], [[1]], [None], [None], [0], {}, {})
    for gathered in ([dataclasses.replace(lists, sampled_token_ids=[[2]])], [], [lists, lists]):
        with pytest.raises(RuntimeError, match="differs"):
            check_equal([lists], gathered)


@pytest.mark.model
def test_the_demo_shows_a_real_models_text_equal_on_two_ranks():
    done = subprocess.run([sys.executable, DEMO], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert '" Paris"' in done.stdout
    assert "The gathered lists equal the single rank's" in done.stdout
