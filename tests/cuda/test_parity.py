"""The CUDA kernels give the CPU's bits, under the harness and on a GPU if there is one.

Results are compared by repr, which tells 0.0 from -0.0.
"""

import random

import pytest
import torch

from reference.cases import CASES, assert_expected_logprobs, case_grammar, case_logits
from reference.compare import Tally, check
from reference.engine import Engine
from reference.scenarios import LARGE_VOCABS, MEDIUM_VOCABS, Scenario, pack_bits
from samedraw import Runner, SamplingParams, Watermark, dp, sample, score


def assert_same(got, want, context):
    """Names the requests that differ, without printing whole vocabularies."""
    assert got.keys() == want.keys()
    different = [key for key in want if repr(got[key]) != repr(want[key])]
    assert not different, f"{context}: {different}"


def bits(tensors):
    return [None if t is None else t.cpu().contiguous().view(torch.int32).tolist() for t in tensors]


def run_case(case, device):
    runner = Runner(
        case["vocab_size"], device=device, eos_token_ids=case["eos_token_ids"], on_nan="mask"
    )
    for name, request in case["requests"].items():
        params = SamplingParams(**request["params"])
        runner.add_request(name, request["prompt"], params, request["output"])
    for step in case["steps"]:
        names = [name for name, rows in step["logits"].items() for _ in rows]
        logits = case_logits(case, [row for rows in step["logits"].values() for row in rows])
        mask = pack_bits([case_grammar(case, step, name) for name in names]).to(device)
        yield runner.step(
            list(step["logits"]),
            logits.to(device),
            mask if "grammar" in step else None,
            draft_token_ids=step.get("drafts"),
        ).tolists()


def test_worked_cases_hold(kernels):
    for index, case in enumerate(CASES):
        with kernels(index) as device:
            results = list(run_case(case, device))
        assert repr(results) == repr(list(run_case(case, "cpu"))), case["name"]
        for lists, step in zip(results, case["steps"], strict=True):
            for i, expected in enumerate(step["expect"].values()):
                assert lists.sampled_token_ids[i] == expected["tokens"], case["name"]
                wanted = expected.get("logprobs", [])
                for got, want in zip(lists.logprobs[i] or [], wanted, strict=True):
                    assert_expected_logprobs(want, got.logprob, got.rank, got.top, got.named)


def check_scenario(kernels, scenario):
    with kernels(scenario.seed) as device:
        engine = Engine(scenario, device=device).finish()
    assert_same(engine.transcripts, Engine(scenario).finish().transcripts, scenario)
    return engine


def test_many_controls_in_one_batch_agree_with_the_cpu(kernels):
    """Short enough for compute-sanitizer, which `ci/gpu` runs it under."""
    check_scenario(kernels, Scenario(7, 5003, num_requests=24, num_steps=2))


def test_mixed_batches_agree_with_the_cpu_and_with_float64(kernels):
    tally = Tally()
    for seed in range(60):
        engine = check_scenario(kernels, Scenario(seed, num_requests=5 + seed % 8))
        if seed < 12:
            check(engine, tally)
    tally.assert_excuses_are_rare()


# The longest row whose tiles fit shared memory, and a longer one.
@pytest.mark.parametrize("vocab_size", [294_912, 294_928])
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"top_p": 0.9},
        {"top_p": 0.9, "temperature": 0.7, "repetition_penalty": 1.1},
        {"top_p": 0.3, "temperature": 0.7},
        {"typical_p": 0.9, "return_entropy": True},
    ],
    ids=str,
)
def test_a_raw_and_an_edited_total_are_kept_apart(kernels, vocab_size, fields):
    logits = 4 * torch.randn(1, vocab_size, generator=torch.Generator().manual_seed(0)).bfloat16()

    def step(device):
        runner = Runner(vocab_size, device=device)
        runner.add_request("a", [393], SamplingParams(seed=1, logprobs=0, **fields))
        return repr(runner.step(["a"], logits.to(device)).tolists())

    with kernels(0) as device:
        got = step(device)
    assert got == step("cpu")


@pytest.mark.parametrize("vocab_size", [*MEDIUM_VOCABS, *LARGE_VOCABS, 294_929])
def test_long_rows_agree_with_the_cpu(kernels, vocab_size):
    for seed in vocab_size, vocab_size + 1:
        check_scenario(kernels, Scenario(seed, vocab_size, num_requests=8 + seed % 2, num_steps=2))


def test_drafts_idle_rows_and_resuming_change_nothing(kernels):
    for seed in range(100, 120):
        scenario, rng = Scenario(seed), random.Random(seed)
        expected = Engine(scenario).finish().transcripts
        with kernels(seed) as device:
            engine = Engine(scenario, device=device)
            while active := engine.active():
                chosen, drafts = rng.sample(active, rng.randint(1, len(active))), {}
                for req_id in chosen:
                    done = len(engine.transcripts[req_id].tokens)
                    ahead = expected[req_id].tokens[done:-1][: rng.randint(0, 3)]
                    drafts[req_id] = [rng.choice([token] * 3 + [0]) for token in ahead]
                    if done and rng.random() < 0.3:
                        engine.runner.remove_request(req_id)
                        engine.add(req_id)
                engine.step([None, *chosen], drafts)
        assert_same(engine.transcripts, expected, scenario)


def test_appending_and_rolling_back_agree_with_the_cpu(kernels):
    def run(scenario, device):
        engine, req_ids = Engine(scenario, device=device), list(scenario.requests)
        tokens = torch.tensor([scenario.common[:4]] * len(req_ids), device=device)
        engine.runner.append(req_ids, tokens, torch.arange(len(req_ids), device=device) % 5)
        engine.step(req_ids)
        for req_id in req_ids:
            engine.runner.truncate(req_id, len(engine.runner.output_token_ids(req_id)) // 2)
        engine.step(req_ids)
        return engine.transcripts

    for seed in range(200, 215):
        scenario = Scenario(seed)
        with kernels(seed) as device:
            got = run(scenario, device)
        assert_same(got, run(scenario, "cpu"), scenario)


@pytest.mark.parametrize(
    "fields",
    [
        {"repetition_penalty": 1.2, "frequency_penalty": 0.1, "no_repeat_ngram_size": 1},
        {
            "presence_penalty": 1,
            "penalty_last_n": 300,
            "dry_multiplier": 1,
            "dry_allowed_length": 0,
        },
        {"dry_multiplier": 1, "dry_allowed_length": 0, "dry_breaker_ids": [5], "typical_p": 0.9},
        {"repetition_detection": {"min_pattern_size": 9, "max_pattern_size": 900, "min_count": 2}},
    ],
    ids=str,
)
def test_long_appends_rollbacks_and_failing_agree_with_the_cpu(kernels, fields):
    generator = torch.Generator().manual_seed(0)
    text = torch.randint(1001, (1, 400), generator=generator).repeat(1, 3)
    logits = torch.randn(1, 1001, generator=generator).bfloat16()
    params = SamplingParams(seed=1, logprobs=900, logprobs_mode="processed_logits", **fields)

    def run(device):
        runner, results = Runner(1001, device=device), []
        runner.add_request("a", [1, 2], params)
        for change in (
            lambda: runner.append(["a"], text.to(device)),
            lambda: runner.truncate("a", 790),
            lambda: runner.truncate("a", 200),
            lambda: runner.fail_request("a", "by the engine"),
        ):
            change()
            results += [runner.step(["a"], logits.to(device)).tolists()]
            results += [runner.output_token_ids("a")]
        return repr(results)

    with kernels() as device:
        got = run(device)
    assert got == run("cpu")


@pytest.mark.parametrize("scheme", ["vllm", "sglang"])
def test_watermarks_agree_with_the_cpu_after_long_histories_and_drafts(kernels, scheme):
    """A few tokens lead, so that some contexts are new, some old, and some only in the drafts."""
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(40, 20001, generator=generator).bfloat16()
    logits[:, [5, 9000, 20000]] = 9
    text = torch.randint(6, 9000, (3000,), generator=generator).tolist()
    kinds = [{}, {"top_k": 4}, {"min_p": 1e-4}, {"typical_p": 0.9}, {"bad_words_token_ids": [[1]]}]
    ids = [str(i) for i in range(len(kinds))]

    def run(device, known=None):
        runner = Runner(20001, device=device, seed=1, watermark=watermark)
        for req_id, fields in zip(ids, kinds, strict=True):
            runner.add_request(req_id, [1], SamplingParams(**fields), [5, 5, *text, 5])
        size, got = 1 if known is None else 4, {req_id: [] for req_id in ids}
        for at in range(0, 8, size):
            rows = logits.view(5, 8, -1)[:, at : at + size].flatten(0, 1).to(device)
            drafts = known and {req_id: known[req_id][at : at + 3] for req_id in ids}
            lists = runner.step(ids, rows, draft_token_ids=drafts).tolists()
            for req_id, tokens in zip(ids, lists.sampled_token_ids, strict=True):
                got[req_id] += tokens
        return got

    watermark = Watermark(key=2**63 + 11, scheme=scheme, context_width=2)
    expected = run("cpu")
    with kernels() as device:
        assert run(device) == expected
        assert run(device, expected) == expected


def test_a_wide_top_n_agrees_with_the_cpu(kernels):
    logits = torch.randn(3, 3000, generator=torch.Generator().manual_seed(0))
    few_kept = SamplingParams(seed=1, logprobs=2000, top_k=9, logprobs_mode="processed_logprobs")
    params = [SamplingParams(seed=1, logprobs=2), few_kept, SamplingParams(seed=1, logprobs=1025)]

    def run(device):
        out = sample(logits.to(device), params, positions=[0] * 3)
        return repr(out.tolists()), bits(out.logprobs_tensors)

    with kernels() as device:
        got = run(device)
    assert got == run("cpu")


def test_outputs_merge_and_split_on_the_device(kernels):
    for seed in range(300, 310):
        scenario = Scenario(seed)
        req_ids = list(scenario.requests)
        shares = [req_ids[:3], req_ids[3:]]
        with kernels(seed) as device:
            parts = [Engine(scenario, device=device, req_ids=ids).step(ids) for ids in shares]
            merged = dp.merge(parts)
            pieces = dp.split(merged, shares)
        assert repr(merged.tolists()) == repr(Engine(scenario).step(req_ids).tolists())
        assert [piece.tolists() for piece in pieces] == [part.tolists() for part in parts]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_sample_and_score_agree_with_the_cpu(kernels, dtype):
    logits = (3 * torch.randn(11, 5003, generator=torch.Generator().manual_seed(0))).to(dtype)
    params = SamplingParams(top_p=0.9, seed=1, logprobs=3, return_sampling_mask=True)

    def run(device):
        out = sample(logits.to(device), params, positions=range(11))
        tokens, options = out.sampled_token_ids[:, 0], {"top_n": 4, "named_token_ids": [7, 5002]}
        return [
            *bits([tokens, *out.logprobs_tensors, out.kept_tensors.token_ids]),
            *bits(score(logits.to(device), tokens, temperature=0.7, **options)),
            *bits(score(logits.to(device), tokens, kept_token_ids=out.kept_tensors)),
        ]

    with kernels() as device:
        got = run(device)
    assert got == run("cpu")


def test_each_place_of_a_prompt_names_its_own_tokens_and_a_nan_scores_nan(kernels):
    logits = torch.randn(5, 1003, generator=torch.Generator().manual_seed(0))
    logits[2, 1002] = torch.nan
    params = SamplingParams(seed=1, prompt_logprob_token_ids=[[7, -1, 1002], [], [0], [5, 5]])

    def run(device):
        runner = Runner(1003, device=device)
        runner.add_request("a", [1, 2, 3, 4, 5], params)
        for start in 0, 2:
            runner.score_prompt("a", logits[start : start + 2].to(device), start)
        return runner.step(["a"], logits[4:].to(device)).tolists().prompt_logprobs

    with kernels() as device:
        got = run(device)
    assert_same(got, run("cpu"), "prompt logprobs")
    assert [entry.rank == 0 for entry in got["a"][1:]] == [False, False, True, False]


def test_every_half_precision_value_is_read_alike(kernels):
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int32).to(torch.int16)
    params = SamplingParams(temperature=0, logprobs=-1, logprobs_mode="raw_logits")
    for dtype in torch.bfloat16, torch.float16:
        logits = patterns.view(dtype)[None]
        with kernels() as device:
            out = sample(logits.to(device), params)
        assert bits(out.vocab_tensors) == bits(sample(logits, params).vocab_tensors)
        assert out.num_nans.item() == logits.isnan().sum()
