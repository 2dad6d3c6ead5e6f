"""One request cannot take the others' memory, and the caller can end one alone."""

import math
import pickle
import random

import numpy as np
import pytest
import torch

from reference.request import Request
from reference.shortcuts import check_next, check_one, decode, start, step
from samedraw import LimitError, Runner, SamplingParams, dp, sample

ROW = [0.0, 3, 1, 2]


@pytest.mark.parametrize("prompt_length", [4000, 131_072])
def test_the_whole_vocabulary_for_a_long_prompt_is_refused_by_name(prompt_length):
    runner = Runner(128_256)
    empty = runner.memory_bytes()
    params = SamplingParams.from_dict({"echo": True, "logprobs": -1})
    with pytest.raises(
        LimitError, match=r"memory_limit is 1073741824: \d{10,} for prompt_logprobs"
    ):
        runner.add_request("a", [1] * prompt_length, params)
    assert (len(runner), runner.memory_bytes()) == (0, empty)


@pytest.mark.parametrize(
    "fields",
    [
        {"logprobs": -1},
        {"logprobs": 2000},
        {"return_sampling_mask": True},
        {"logprob_token_ids": [1] * 2000},
        {"bad_words_token_ids": [[1] * 4000]},
        {"prompt_logprobs": 200},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_memory_limit_counts_parameters_and_results(fields):
    Runner(5000, memory_limit=100_000).add_request("a", [1] * 10, SamplingParams(**fields))
    with pytest.raises(LimitError, match="memory_limit is 10000:"):
        Runner(5000, memory_limit=10_000).add_request("a", [1] * 10, SamplingParams(**fields))


def test_a_history_that_grows_past_memory_limit_fails_alone():
    runner = Runner(4, memory_limit=400)
    empty = runner.memory_bytes()
    runner.add_request("long", [0] * 98, SamplingParams())
    assert runner.memory_bytes() - empty == 400
    runner.add_request("short", [0], SamplingParams())
    steps = [runner.step(["long", "short"], torch.zeros(2, 4)).tolists() for _ in range(3)]
    assert [lists.finish_reasons for lists in steps] == [[None, None]] * 2 + [["error", None]]
    assert "memory_limit" in steps[-1].errors["long"]


@pytest.mark.parametrize("limit", [0, -1, 1.5, "1GB"])
def test_a_bad_memory_limit_is_refused(limit):
    with pytest.raises((ValueError, TypeError), match="memory_limit must be a number of bytes"):
        Runner(4, memory_limit=limit)


WIDE_VOCAB = 3000
WIDTHS = {"a": 3, "wide": 2500, "b": None, "all": -1, "wider": 2999}


def wide_step(req_ids, **options):
    """Each request has the same rows in any batch. "wide" has a draft that it accepts."""
    runner, rows = Runner(WIDE_VOCAB), []
    for req_id in req_ids:
        index = list(WIDTHS).index(req_id)
        fields = {"logprobs": WIDTHS[req_id], "seed": 1, "trace_decode_token_ids": [5]}
        if req_id == "wider":
            fields |= {"top_k": 40, "logprobs_mode": "processed_logits"}
        runner.add_request(req_id, [0], SamplingParams(**fields))
        generator = torch.Generator().manual_seed(index)
        rows.append(torch.randn(3 if req_id == "wide" else 1, WIDE_VOCAB, generator=generator))
    drafts = {"wide": [5, 6]} if "wide" in req_ids else None
    return runner.step(req_ids, torch.cat(rows), draft_token_ids=drafts, **options)


def assert_same_results(got, expected):
    assert got.tolists() == expected.tolists()
    assert all(map(torch.equal, got.logprobs_tensors, expected.logprobs_tensors))
    assert all(map(torch.equal, got.vocab_tensors, expected.vocab_tensors))


def test_a_wide_top_n_reads_as_it_does_in_a_padded_table():
    flat, padded = wide_step(list(WIDTHS)), wide_step(list(WIDTHS), logprobs_width=2999)
    assert flat.logprobs_tensors.logprobs.shape == (7, 3000)
    assert_same_results(flat, padded)
    assert_same_results(pickle.loads(pickle.dumps(flat)), padded)
    # After the kept tokens come the others, by id.
    ids, values, _ = (tensor[-1].tolist() for tensor in flat.logprobs_tensors)
    assert ids[41:] == sorted(set(range(WIDE_VOCAB)) - set(ids[1:41]))[:-1]
    assert set(values[41:]) == {-math.inf}


def test_flat_and_padded_outputs_merge_and_split_alike():
    whole, shares = wide_step(list(WIDTHS)), [["a", "wide"], ["b", "all", "wider"]]
    for width in None, 2999:
        parts = [wide_step(shares[0]), wide_step(shares[1], logprobs_width=width)]
        merged = dp.merge(parts)
        assert_same_results(merged, whole)
        assert [part.tolists() for part in dp.split(merged, shares)] == [
            part.tolists() for part in parts
        ]


def test_a_wide_top_n_does_not_widen_the_other_rows():
    def saved_bytes(top_n):
        params = [SamplingParams(logprobs=top_n)] + [SamplingParams(logprobs=1)] * 63
        return len(pickle.dumps(sample(torch.zeros(64, 20_000), params)))

    assert saved_bytes(19_999) <= saved_bytes(-1) + 100


@pytest.mark.parametrize("stepped", [False, True])
def test_a_prepared_output_has_room_for_its_widest_top_n_in_every_row(stepped):
    runner, logits = Runner(WIDE_VOCAB), torch.randn(2, WIDE_VOCAB)
    for req_id, top_n in {"a": 2000, "b": 2000, "c": 5, "d": None, "e": 2001}.items():
        runner.add_request(req_id, [0], SamplingParams(logprobs=top_n, temperature=0))
    out = (
        runner.step(["a", "d"], logits)
        if stepped
        else runner.run(runner.prepare(["a", "d"]), logits)
    )
    runner.prepare(["a", "d"], out=out)
    held = out.logprobs_tensors
    for req_ids in ["a", "b"], ["c", "d"]:
        runner.run(runner.prepare(req_ids, out=out), logits, out=out)
        fresh = runner.step(req_ids, logits, logprobs_width=2000)
        assert all(map(torch.equal, held, fresh.logprobs_tensors))
    with pytest.raises(ValueError, match="room for 2001 columns"):
        runner.prepare(["e", "d"], out=out)


def test_a_long_append_takes_no_memory_from_the_short_ones_beside_it():
    runner, req_ids = Runner(4), [str(i) for i in range(32)]
    for req_id in req_ids:
        runner.add_request(req_id, [0], SamplingParams())
    before = runner.memory_bytes()
    runner.append(req_ids, torch.ones(32, 10_000).int(), torch.tensor([10_000] + [1] * 31))
    assert runner.memory_bytes() - before < 2 * 4 * 10_000


def test_a_failed_request_ends_alone_with_its_message():
    runner = start(4, temperature=0)
    runner.add_request("b", [0], SamplingParams(temperature=0))
    earlier, batch = runner.step(["a"], torch.tensor([ROW])), runner.prepare(["a", "b"])
    runner.fail_request("a", "the grammar is \ud800 broken")
    for _ in range(2):
        lists = runner.run(batch, torch.tensor([ROW, ROW])).tolists()
        assert (lists.sampled_token_ids, lists.finish_reasons) == ([[], [1]], ["error", None])
        assert lists.errors == {"a": "the grammar is \\ud800 broken"}
    assert not earlier.tolists().errors
    assert runner.output_token_ids("a") == [1]
    runner.truncate("a", 1)
    assert decode(runner, ROW, 1) == [1]


def test_failing_needs_a_known_request_and_text():
    with pytest.raises(ValueError, match="unknown request 'b'"):
        start(4).fail_request("b", "why")
    with pytest.raises(TypeError, match="message must be a str"):
        start(4).fail_request("a", ValueError("why"))


@pytest.mark.parametrize("seed", range(40))
def test_repetition_is_found_where_the_model_finds_it_however_tokens_arrive(seed):
    rng = random.Random(seed)
    least = rng.choice([0, 1, 3, 30])
    rule = {
        "min_pattern_size": least,
        "max_pattern_size": least + rng.choice([2, 10, 1000]),
        "min_count": rng.choice([2, 3, 5]),
    }
    fields = {"repetition_detection": rule} | rng.choice([{}, {"dry_multiplier": 1}])
    pattern = [rng.randrange(4) for _ in range(least + rng.randint(1, 2))]
    text = [
        rng.randrange(4 if least > 3 else 50) for _ in range(rng.choice([5, 300]))
    ] + pattern * 6
    prompt = pattern * 2
    end = next(
        n for n in range(len(text) + 1) if Request(fields, prompt, text[:n], {}).finish_reason()
    )
    at_once, one_by_one = start(50, prompt, **fields), start(50, prompt, **fields)
    at_once.append(["a"], torch.tensor([text]))
    for token in text:
        one_by_one.append(["a"], torch.tensor([[token]]))
    for runner in at_once, one_by_one, start(50, prompt, text[:end], **fields):
        assert runner.output_token_ids("a") == text[:end]
        assert step(runner, [0.0] * 50).finish_reasons == ["repetition"]
        runner.truncate("a", end - 1)
        runner.append(["a"], torch.tensor([text[end - 1 :]]))
        assert runner.output_token_ids("a") == text[:end]


@pytest.mark.parametrize(
    "fields",
    [
        {"dry_multiplier": 0.7, "dry_allowed_length": 0},
        {"dry_multiplier": 0.7, "dry_allowed_length": 0, "dry_base": 1},
        {"dry_multiplier": 9, "dry_allowed_length": 0, "dry_breaker_ids": [2, 1000]},
        {"dry_multiplier": 1, "dry_allowed_length": 0, "dry_penalty_last_n": 100, "top_k": 900},
        {"dry_multiplier": 1, "dry_allowed_length": 0, "repetition_penalty": 2, "min_p": 1e-4},
        {"no_repeat_ngram_size": 1},
        {"no_repeat_ngram_size": 1, "no_repeat_ngram_exempt_ids": [2], "logit_bias": {3: 9}},
        {"no_repeat_ngram_size": 1, "no_repeat_ngram_window": 100, "bad_words_token_ids": [[9]]},
    ],
    ids=str,
)
def test_controls_that_reach_every_token_of_the_history_match_float64(fields):
    rng = np.random.default_rng(0)
    prompt = [-5, 1000, *rng.integers(1001, size=600), *rng.integers(5, size=200)]
    row = rng.normal(size=1001).astype(np.float32)
    row[prompt[2:5]] = [np.nan, -np.inf, -0.0]
    check_one(
        row,
        [int(i) for i in prompt],
        options={"on_nan": "mask"},
        logprobs=-1,
        logprobs_mode="processed_logits",
        seed=1,
        **fields,
    )


def test_a_long_append_stops_at_a_stop_token_and_skips_idle_rows():
    fields = {"frequency_penalty": 1, "dry_multiplier": 1, "stop_token_ids": [7], "seed": 1}
    fields |= {"logprobs": -1, "logprobs_mode": "processed_logits"}
    text, runner = [i * i % 7 for i in range(900)], start(8, **fields)
    runner.add_request("b", [0], SamplingParams(**fields))
    tokens = torch.tensor([[*text[:500], 7, *text[501:]], [99] * 900, text])
    runner.append(["b", None, "a"], tokens, torch.tensor([900, 900, 800]))
    assert runner.output_token_ids("b") == [*text[:500], 7]
    check_next(runner, Request(fields, [0], text[:800], {}), np.ones(8, np.float32))
