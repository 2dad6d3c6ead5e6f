"""The commands that run the sm_90 machine code: its counts, and generation with a real model."""

import json
import re
import runpy
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import emulation
from cuda.conftest import load_harness
from samedraw import Lists, SamplingParams, sample

ROOT = Path(__file__).parents[2]
COUNTS = ROOT / "benchmarks/gpu_counts.py"
DEMO = ROOT / "examples/gpu_demo.py"


@pytest.fixture
def library():
    return load_harness("sass")


def output_of(script, *arguments):
    command = [sys.executable, script, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.usefixtures("library")
def test_counts_cover_every_workload_and_their_profiles_add_up():
    options = "--vocab-size 20001 --steps 2 --profile function opcode --json"
    results = json.loads(output_of(COUNTS, *options.split()))
    assert {"greedy", "chat", "nucleus", "plain", "rollout", "full", "flat", "score"} <= {*results}
    for counts in results.values():
        assert counts["cycles"] == sum(launch["cycles"] for launch in counts["launches"])
        for launch in counts["launches"]:
            places = launch["profile"].values()
            total = sum(place["instructions_per_token"] for place in places)
            assert total == pytest.approx(launch["instructions_per_token"])
            assert 0 < sum(place["cycles"] for place in places) <= launch["cycles"]
            assert 0 < launch["code_bytes_touched"] <= launch["code_bytes"]
    greedy, plain, rollout = (
        results[name]["instructions_per_token"] for name in ("greedy", "plain", "rollout")
    )
    # A load brings 8 tokens. A draw hashes each of them, and a logprob sums their masses.
    assert 1 / 8 < greedy < plain < rollout


@pytest.mark.usefixtures("library")
def test_counts_take_drafts_edits_and_several_rows():
    options = "chat --vocab-size 5003 --dtype fp16 --rows 3 --steps 1 --drafts 2 --launches"
    table = output_of(COUNTS, *options.split(), "--edits", "penalties", "bias", "grammar")
    header, _, chat, *launches = table.splitlines()
    assert "Modelled cycles" in header
    assert chat.startswith("| chat |")
    assert launches


def counts_of(options, steps=4):
    return json.loads(output_of(COUNTS, *options.split(), "--steps", str(steps), "--json"))


@pytest.mark.usefixtures("library")
def test_long_passes_are_spread_and_common_requests_take_the_fast_path():
    """Either loss leaves the results as they are, and at least doubles the modelled cycles."""
    most = {"greedy": 6_000, "chat": 13_000, "plain": 11_500, "nucleus": 15_000, "rollout": 18_500}
    alone, drafted = (counts_of(" ".join(most) + more) for more in ("", " --drafts 3"))
    for name, cycles in most.items():
        assert alone[name]["cycles"] <= cycles, name
        assert drafted[name]["cycles"] <= 2.1 * alone[name]["cycles"], name
        assert len(alone[name]["launches"]) == (3 if name == "rollout" else 2)


@pytest.mark.usefixtures("library")
def test_a_batch_takes_few_instructions_for_each_token():
    """A step of up to four rows has kernels that take more instructions, and less time."""
    most = {"greedy": 5, "chat": 8, "plain": 22, "nucleus": 17, "rollout": 40}
    for name, counts in counts_of(" ".join(most) + " --rows 32", steps=1).items():
        assert counts["instructions_per_token"] <= most[name], name


@pytest.mark.usefixtures("library")
def test_more_rows_than_multiprocessors_run_two_blocks_on_each():
    counts = counts_of("greedy --rows 133 --vocab-size 2048", steps=1)["greedy"]
    assert counts["launches"][-1]["resident_blocks"] == 2


@pytest.mark.usefixtures("library")
def test_wide_cuts_long_prompts_and_shards_have_no_cliff():
    top_k = '{"top_k":1000,"top_p":0.95}'
    most = {"wide": 17_000, "flat": 42_000, "replay": 60_000, "presence": 20_000}
    most |= {"repetition": 23_000, top_k: 62_000}
    for name, counts in counts_of(" ".join(most).replace("{", "--params {")).items():
        assert counts["cycles"] <= most[name], name
    raising = '{"top_k":20,"repetition_penalty":0.9}'
    assert counts_of(f"--params {raising} --prompt-tokens 32768")[raising]["cycles"] <= 20_000
    most = {"chat": 32_000, "rollout": 43_000}
    for name, counts in counts_of(" ".join(most) + " --shard --vocab-size 75968").items():
        assert counts["cycles"] <= most[name], name


@pytest.mark.usefixtures("library")
def test_a_watermark_and_the_backward_pass_keep_their_cycles():
    assert counts_of("plain --watermark vllm")["plain"]["cycles"] <= 23_000
    assert counts_of("score-backward")["score-backward"]["cycles"] <= 6_000


@pytest.mark.usefixtures("library")
def test_counts_take_a_request_of_ones_own():
    request = '{"frequency_penalty":0.5}'
    short, long = (
        counts_of(f"--vocab-size 8192 --params {request} --output-tokens {length}")[request]
        for length in (1, 4000)
    )
    assert short["cycles"] < long["cycles"]


@pytest.mark.usefixtures("library")
def test_a_grammar_costs_no_second_read_by_one_block():
    plain, masked = (counts_of("greedy" + more)["greedy"] for more in ("", " --edits grammar"))
    assert masked["cycles"] < 1.7 * plain["cycles"]


@pytest.fixture
def kernel_listings(library):
    text = (emulation.FOLDERS["sass"] / "kernels.sass").read_text()
    names_and_code = re.split(r"\.section\s+\.text\.([^,]+),", text)[1:]
    return dict(zip(names_and_code[::2], names_and_code[1::2], strict=True))


def test_summaries_load_nothing_before_the_launch_ahead_of_them_has_ended(kernel_listings):
    summaries = [code for name, code in kernel_listings.items() if "summary_kernel" in name]
    assert summaries
    for code in summaries:
        assert re.search(r"\b(LDG?|ACQBULK|PREEXIT)\b", code)[1] == "ACQBULK"


def test_each_launch_ahead_of_the_sampling_fences_before_it_lets_the_next_start(kernel_listings):
    ahead = re.compile("(summary|watermark|total)_kernel")
    listings = [code for name, code in kernel_listings.items() if ahead.search(name)]
    assert len(listings) == 26
    for code in listings:
        assert re.search(r"MEMBAR\.\w+\.GPU((?!EXIT|BRA).)*PREEXIT", code, re.S)


def test_the_fast_paths_functions_are_in_the_code_that_a_launch_prefetches(kernel_listings):
    """All of `place_1` fits, so the order in which ptxas puts its functions does not matter."""
    unmarked = [code for name, code in kernel_listings.items() if "StepJobELb0" in name]
    assert len(unmarked) == 2
    for code in unmarked:
        functions = re.findall(r"^\$\S*\$(\S*):$.*?/\*([0-9a-f]+)\*/", code, re.M | re.S)
        places = [re.findall(r"place_\d", name) for name, _ in functions[:4]]
        assert places == [["place_1"]] * 3 + [["place_2"]]
        assert int(functions[3][1], 16) < 64 * 1024


def test_counting_fails_unless_the_results_are_the_cpus(library, monkeypatch):
    monkeypatch.syspath_prepend(COUNTS.parent)
    positions = iter([0, 1])

    def prepare(logits, _seed):
        options = {"params": SamplingParams(seed=1), "positions": [next(positions)]}
        return lambda: sample(logits, **options).tolists()

    run_step = runpy.run_path(str(COUNTS))["run_step"]
    with pytest.raises(RuntimeError, match="the machine code gave"):
        run_step(library, prepare, torch.zeros(1, 1000), 0)


@pytest.mark.model
@pytest.mark.usefixtures("library")
def test_a_real_model_sampled_by_the_machine_code_gives_the_cpus_text():
    shown = output_of(DEMO, "--emulate")
    assert '" Paris"' in shown
    assert "the sm_90 machine code" in shown
    assert "Tokens and logprobs equal the CPU's" in shown
    assert "kept sets equal the CPU's, on whole rows and from 2 shards" in shown


def test_the_gpu_demo_fails_when_lists_differ_or_requests_fail(monkeypatch):
    monkeypatch.syspath_prepend(DEMO.parent)
    check_equal = runpy.run_path(str(DEMO))["check_equal"]
    lists = Lists(["0"], [[1]], [None], [None], [0], {}, {})
    check_equal([lists], [lists])
    for others in ([replace(lists, sampled_token_ids=[[2]])], [], [lists, lists]):
        with pytest.raises(RuntimeError, match="differs"):
            check_equal([lists], others)
    failed = [replace(lists, errors={"0": "no token is left"})]
    with pytest.raises(RuntimeError, match="no token is left"):
        check_equal(failed, failed)
