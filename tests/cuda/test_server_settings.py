"""Parity on the settings that servers use: wide top-p, whole kept sets and long prompts."""

import pytest
import torch

from cuda.conftest import load_harness, on_harness
from dp.processes import on_ranks
from reference.scenarios import pack_bits
from samedraw import Runner, SamplingParams, Watermark, dp
from samedraw.bench.workloads import make_logits

REPLAY = {"logprobs_mode": "processed_logprobs", "return_sampling_mask": True}
TOP_PS = [
    {"top_p": 0.95},
    {"top_p": 0.7, "temperature": 0.7},
    {"top_p": 0.9, "temperature": 1.5, "logprobs": 1},
    {"top_p": 0.5, "temperature": 20},
    {"top_p": 0.2, "temperature": 3},
    {"top_p": 0.97, **REPLAY},
    {"top_p": 0.97, "temperature": 0.7, **REPLAY},
    {"top_p": 0.9, "return_sampling_mask": True, "max_kept_tokens": 17_000},
    # Its edit has run out, so the two paths see different arrays of tile maxima.
    {"top_p": 0.97, "temperature": 1.2, "return_sampling_mask": True, "min_tokens": 1},
    {"top_p": 0.99, "top_p_decay": 0.9, "temperature": 1.2, "return_entropy": True},
]
PENALTIES = [
    {"top_k": 20, "top_p": 0.8, "presence_penalty": 1.5},
    {"top_k": 20, "repetition_penalty": 1.05, "frequency_penalty": 0.2},
    {"top_p": 0.9, "temperature": 0.7, "repetition_penalty": 1.3},
    {"top_p": 0.9, "repetition_penalty": 0.7, "min_tokens": 9, "stop_token_ids": [1, 2]},
    {"top_k": 5, "repetition_penalty": 0.5, "presence_penalty": 2, "frequency_penalty": 2},
    {"repetition_penalty": 3, "logit_bias": dict.fromkeys(range(0, 4000, 3), 2.0)},
    {"repetition_penalty": 1.2, "dry_multiplier": 1, "dry_allowed_length": 0},
    {"temperature": 0, "repetition_penalty": 2, "bad_words_token_ids": [[7]]},
]


def rows_of(vocab_size, dtype):
    """Wide, middling and peaked rows, one that is all negative, and one of a few values."""
    rows = make_logits(3, vocab_size, torch.float32, slopes=[0.9, 1.3, 2.2])
    return torch.cat([rows, rows[1:2] - 60, rows[:1].round()]).to(dtype)


def transcript(runner, requests, logits, device, columns=slice(None), drafts=0):
    """Steps one request at a time, so that blocks share its row. Odd steps have a grammar."""
    vocab_size = logits.shape[1]
    generator = torch.Generator().manual_seed(0)
    mask = pack_bits([(torch.rand(vocab_size, generator=generator) < 0.7).numpy()] * (1 + drafts))
    likely = logits.float().topk(40).indices.flatten().tolist()
    prompt = torch.randint(vocab_size, (vocab_size // 3,), generator=generator).tolist()
    results = []
    for seed, fields in enumerate(requests):
        forced = {"trace_decode_token_ids": [likely[0]] * (23 + drafts)} if drafts else {}
        params = SamplingParams(seed=seed, **forced, **fields)
        runner.add_request("a", prompt + likely[::2], params, likely[:23])
        for step, row in enumerate(logits):
            out = runner.step(
                ["a"],
                row[columns].repeat(1 + drafts, 1).to(device),
                mask.to(device) if step % 2 else None,
                draft_token_ids={"a": [likely[0]] * drafts},
            )
            results.append(repr(out.tolists()))
        runner.remove_request("a")
    return results


def differences(got, expected):
    return [i for i, (one, other) in enumerate(zip(got, expected, strict=True)) if one != other]


def assert_parity(kernels, requests, logits, drafts=0):
    vocab_size = logits.shape[1]
    with kernels(vocab_size) as device:
        got = transcript(Runner(vocab_size, device=device), requests, logits, device, drafts=drafts)
    expected = transcript(Runner(vocab_size), requests, logits, "cpu", drafts=drafts)
    assert not differences(got, expected)


@pytest.mark.parametrize(("size", "dtype"), [(20_000, torch.bfloat16), (17_003, torch.float32)])
def test_wide_top_p_and_long_kept_sets(kernels, size, dtype):
    assert_parity(kernels, TOP_PS, rows_of(size, dtype))


@pytest.mark.parametrize(("size", "dtype"), [(20_000, torch.bfloat16), (17_003, torch.float16)])
def test_a_top_k_that_the_tile_maxima_cannot_bound(kernels, size, dtype):
    requests = [
        {"top_k": 1000, "top_p": 0.95},
        {"top_k": 300, "repetition_penalty": 1.2, "logprobs": 200},
        {"top_k": 5000, "temperature": 3, "logprobs": 3},
    ]
    assert_parity(kernels, requests, rows_of(size, dtype))


@pytest.mark.parametrize(
    ("size", "dtype", "drafts"),
    [(4112, torch.bfloat16, 0), (5003, torch.float16, 2), (4096, torch.float32, 0)],
)
def test_penalties_after_a_long_prompt(kernels, size, dtype, drafts):
    reporting = {"logprobs": 8, "logprobs_mode": "processed_logits"}
    requests = PENALTIES + [fields | reporting for fields in PENALTIES]
    assert_parity(kernels, requests, rows_of(size, dtype), drafts)


def differences_from_shards(rank, engine, size, drafts):
    requests = [{}, {"top_k": 500, "logprobs": 2}, *TOP_PS[:4], *PENALTIES]
    logits, half = rows_of(size, torch.bfloat16)[:4], size // 2
    options = {"watermark": Watermark(key=7, scheme="vllm")}
    requests = [fields | {"watermark": fields.get("top_k") == 20} for fields in requests]
    with on_harness(rank, engine) as device:
        runner = dp.ShardedRunner(size, layout="vocab", lockstep=True, **options)
        columns = slice(rank * half, (rank + 1) * half)
        got = transcript(runner, requests, logits, device, columns, drafts)
    expected = transcript(Runner(size, **options), requests, logits, "cpu", drafts=drafts)
    return differences(got, expected)


# The second shard starts on a word of the bitmaps, or inside one.
@pytest.mark.parametrize(("size", "drafts"), [(4160, 0), (4166, 2)])
@pytest.mark.parametrize("engine", ["harness", "sass"])
def test_two_shards_give_the_cpus_lists(engine, size, drafts):
    load_harness(engine)
    assert on_ranks(2, differences_from_shards, engine, size, drafts) == [[], []]
