"""Tensors as callers really hold them."""

import numpy as np
import pytest
import torch

from reference.engine import Engine
from reference.scenarios import Scenario, pack_bits
from reference.shortcuts import start
from samedraw import Runner, SamplingParams, sample

PARAMS = SamplingParams(seed=3, top_p=0.9, logprobs=3, repetition_penalty=1.5)
LOGITS = torch.arange(4 * 300).reshape(4, 300).float().sin()
VIEWS = {
    "transposed": lambda x: x.T.contiguous().T,
    "every other column": lambda x: x.repeat_interleave(2, 1)[:, ::2],
    "last position of a sequence": lambda x: torch.stack([x * 0, x], 1)[:, -1],
    "misaligned": lambda x: torch.cat([x[:, :1], x], 1)[:, 1:],
    "requires grad": lambda x: x.clone().requires_grad_() * 1,
    "a parameter": torch.nn.Parameter,
    "negated lazily": lambda x: torch._neg_view(-x),
}


def lists(logits, **keywords):
    return sample(logits, PARAMS, [[1, 2]] * len(logits), **keywords).tolists()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("view", VIEWS)
def test_a_view_gives_what_its_values_give(view, dtype):
    assert lists(VIEWS[view](LOGITS.to(dtype))) == lists(LOGITS.to(dtype))


def test_rows_may_share_their_memory():
    assert lists(LOGITS[0].expand(4, -1)) == lists(LOGITS[0].repeat(4, 1))


def test_a_bitmask_may_be_any_view():
    mask = pack_bits(LOGITS > 0.5)
    expected = lists(LOGITS.masked_fill(LOGITS <= 0.5, -torch.inf)).sampled_token_ids
    for view in ("transposed", "every other column", "misaligned"):
        assert lists(LOGITS, grammar_bitmask=VIEWS[view](mask)).sampled_token_ids == expected


def test_outputs_ignore_torchs_modes_and_defaults():
    expected = lists(LOGITS)
    with torch.inference_mode():
        assert lists(LOGITS.clone()) == expected
    with torch.device("meta"):
        assert lists(LOGITS) == expected


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_is_read_exactly(dtype, each_isa):
    logits = torch.arange(-(2**15), 2**15).short().view(dtype)[None]
    largest = torch.finfo(torch.float32).max
    expected = logits[0].float().nan_to_num(-np.inf, largest, -np.inf)
    for _ in each_isa():
        runner = start(
            2**16,
            options={"on_nan": "mask"},
            temperature=0,
            logprobs=-1,
            logprobs_mode="raw_logits",
        )
        out = runner.step(["a"], logits)
        assert torch.equal(out.vocab_tensors.logprobs, expected[out.vocab_tensors.token_ids.long()])
        assert len(out.vocab_tensors.token_ids.unique()) >= (expected > -np.inf).sum()
        assert out.num_nans.item() == logits.isnan().sum()


@pytest.mark.parametrize("seed", range(4))
def test_the_callers_tensors_are_never_written(seed):
    engine = Engine(Scenario(seed, 1000, num_requests=32))
    inputs = engine.inputs(engine.active())
    before = [tensor.clone(memory_format=torch.contiguous_format) for tensor in inputs]
    engine.runner.step(engine.active(), *inputs)
    for old, new in zip(before, inputs, strict=True):
        assert torch.equal(old.view(torch.int16), new.contiguous().view(torch.int16))


@pytest.mark.parametrize("convert", [tuple, np.array, torch.tensor], ids=lambda f: f.__name__)
def test_token_ids_may_be_any_sequence_of_integers(convert):
    runner = Runner(300)
    runner.add_request("a", convert([1, 2]), PARAMS, convert([7, 8]))
    expected = sample(LOGITS[:1], PARAMS, [[1, 2]], [[7, 8]]).tolists().logprobs
    assert runner.step(["a"], LOGITS[:1]).tolists().logprobs == expected


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_append_takes_as_many_tokens_as_each_count_says(dtype):
    runner = start(9)
    runner.add_request("b", [0], SamplingParams())
    tokens = torch.tensor([[1, 7], [2, -1], [3, -1]], dtype=dtype).T
    runner.append(["a", "b"], tokens, torch.tensor([3, 1], dtype=dtype))
    assert [runner.output_token_ids(req_id) for req_id in "ab"] == [[1, 2, 3], [7]]


def test_a_batch_of_more_than_2_to_the_31_elements_is_right_in_its_last_row():
    rows, vocab_size = 8200, 2**18
    logits = torch.empty(rows, vocab_size, dtype=torch.bfloat16)  # Idle rows are never paged in.
    logits[-1] = torch.arange(vocab_size).float().sin()
    runner = Runner(vocab_size, max_num_reqs=rows)
    runner.add_request("0", [1, 2], PARAMS)
    assert runner.step([None] * (rows - 1) + ["0"], logits).tolists() == lists(logits[-1:].clone())
