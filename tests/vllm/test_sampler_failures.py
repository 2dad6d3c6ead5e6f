"""What `samedraw.vllm.Sampler` refuses, which rows fail, and which batches go to its fallback."""

import math
import sys
from types import SimpleNamespace

import pytest
import torch
import vllm
from harness.models import TINY_VOCAB
from harness.sampler_inputs import metadata, penalised, random_logits, request

from samedraw.vllm import Sampler


@pytest.mark.parametrize("option", [{"on_error": "log"}, {"on_nan": 0}, {"use_fp64_gumbel": True}])
def test_a_bad_option_is_refused(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        Sampler(**option)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"seeds": [1, 2]}, "seeds and positions must be given together"),
        ({"seeds": [1], "positions": [0, 0]}, "logits has 2 rows, but seeds has 1"),
        ({"requests": [None]}, "logits has 2 rows, but requests has 1"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        Sampler()(random_logits(2), metadata(2), **arguments)


def test_a_negative_id_that_is_no_token_in_flight_is_refused():
    with pytest.raises(ValueError, match="output_token_ids has token id -2"):
        Sampler()(random_logits(1), penalised(torch.tensor([[0]]), [[-2]]))


@pytest.mark.parametrize(
    ("extra_args", "cause"),
    [
        ({"dry_multipler": 1}, "did you mean 'dry_multiplier'"),
        ({"typical_p": 7}, "typical_p must be"),
        ({"dry_breaker_ids": [TINY_VOCAB]}, "dry_breaker_ids"),
        ({"thinking_token_budget": 1}, "thinking_token_budget"),
        ({"bad_words": ["a"]}, "needs a tokenizer"),
    ],
)
def test_a_row_with_bad_controls_raises_or_fails_alone(log, extra_args, cause):
    requests = [request(), request(req_id="bad", extra_args=extra_args)]
    with pytest.raises(RuntimeError, match=rf"Row 1 \(request bad\) failed: .*{cause}"):
        Sampler()(random_logits(2), metadata(2), requests=requests)
    out = Sampler(on_error="fail")(random_logits(2), metadata(2), requests=requests)
    assert out.num_sampled.tolist() == [1, 0]
    (line,) = log.getvalue().splitlines()
    assert line.startswith("Row 1 (request bad) failed")
    assert cause in line


def test_a_row_with_no_token_left_is_reported_and_its_id_is_valid(log):
    banned = torch.zeros(2, TINY_VOCAB, dtype=torch.bool)
    banned[0], banned[1, :-1] = True, True
    out = Sampler(on_error="fail")(random_logits(2), metadata(2, allowed_token_ids_mask=banned))
    assert out.num_sampled.tolist() == [0, 1]
    assert log.getvalue().startswith("Row 0 failed, and its token id is a placeholder: ")
    assert 0 <= out.sampled_token_ids[0] < TINY_VOCAB
    assert out.sampled_token_ids[1] == TINY_VOCAB - 1


def test_a_nan_fails_its_row_unless_that_is_padding_or_nans_are_masked():
    logits, greedy = torch.tensor([[0, 1, 2], [math.nan, 1, 0]]), metadata(2, all_greedy=True)
    with pytest.raises(RuntimeError, match=r"Row 1 failed: .*NaN"):
        Sampler()(logits, greedy)
    assert Sampler()(logits, greedy, requests=[request(), None]).sampled_token_ids[0] == 2
    assert Sampler(on_nan="mask")(logits, greedy).sampled_token_ids.tolist() == [[2], [1]]


@pytest.mark.parametrize("top_n", [None, 1, -1])
def test_a_row_with_a_bad_value_fails_alone(top_n):
    batch = metadata(2, temperature=torch.tensor([math.inf, 0]), max_num_logprobs=top_n)
    out = Sampler(on_error="fail")(torch.tensor([1.0, 3, 2]).expand(2, -1), batch)
    assert (out.num_sampled.tolist(), out.sampled_token_ids[1]) == ([0, 1], 1)


@pytest.mark.parametrize("seed", [1.5, 2**64, -(2**63) - 1])
def test_a_row_with_a_bad_seed_fails_alone_and_keeps_its_columns_of_logprobs(log, seed):
    batch = metadata(2, max_num_logprobs=3, logprob_token_ids={1: [4]})
    out = Sampler(on_error="fail")(
        random_logits(2), batch, seeds=[seed, 2**64 - 1], positions=[0, 0]
    )
    assert out.num_sampled.tolist() == [0, 1]
    assert out.logprobs_tensors.logprobs.shape == (2, 4)
    assert "placeholder: seed must be a 64-bit integer" in log.getvalue()


def test_a_custom_logits_processor_sends_the_batch_to_the_fallback(monkeypatch, log):
    batch = metadata(2, logitsprocs=SimpleNamespace(all=[type("Mine", (), {})()]))
    theirs = vllm.v1.outputs.SamplerOutput(torch.tensor([[5], [6]]), None)
    sampler = Sampler(
        fallback=lambda _, given, *__: theirs if given is batch else None, on_error="fail"
    )
    out = sampler(random_logits(2), batch)
    assert (out.sampled_token_ids.tolist(), out.num_sampled.tolist()) == ([[5], [6]], [1, 1])

    requests = [request(extra_args={"for_mine": 1}), request(extra_args={"typical_p": 0.5})]
    assert sampler(random_logits(2), batch, requests=requests).num_sampled.tolist() == [1, 0]
    assert "typical_p cannot be honoured: vLLM samples, because of" in log.getvalue()
    out = sampler(random_logits(2), batch, seeds=[3, None], positions=[0, 0])
    assert out.num_sampled.tolist() == [0, 1]
    assert "its seed cannot be honoured" in log.getvalue()

    monkeypatch.setitem(sys.modules, "vllm.v1.sample.sampler", None)
    with pytest.raises(RuntimeError, match="cannot run the logits processor Mine"):
        Sampler()(random_logits(1), batch)
