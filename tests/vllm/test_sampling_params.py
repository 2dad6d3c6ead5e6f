"""`to_sampling_params`, which takes a plugin from vLLM's parameters to a `Runner`."""

import pytest
import torch
import vllm
from transformers import AutoTokenizer
from vllm.sampling_params import RepetitionDetectionParams

import samedraw
from samedraw.vllm import support, to_sampling_params


def converted(tokenizer=None, **fields):
    return to_sampling_params(vllm.SamplingParams(**fields), tokenizer).to_dict()


def test_vllms_own_fields_carry_over():
    fields = {
        "temperature": 0.5,
        "top_k": 5,
        "top_p": 0.75,
        "min_p": 0.125,
        "seed": 3,
        "repetition_penalty": 1.5,
        "frequency_penalty": 0.25,
        "presence_penalty": -0.5,
        "logit_bias": {4: 2.0},
        "allowed_token_ids": [1, 4],
        "max_tokens": 9,
        "stop_token_ids": [1],
        "ignore_eos": True,
        "logprobs": -1,
        "prompt_logprobs": 2,
        "thinking_token_budget": 6,
    }
    assert converted(**fields) == fields
    assert converted(max_tokens=None, stop=["."], n=2) == {}
    assert converted(logprob_token_ids=[3]) == {
        "max_tokens": 16,
        "logprobs": 0,
        "logprob_token_ids": [3],
    }


@pytest.mark.parametrize(
    ("fields", "output"),
    [
        ({}, [2]),
        ({"ignore_eos": True}, [2] * 5),
        ({"min_tokens": 2}, [1, 1, 2]),
        ({"ignore_eos": True, "repetition_detection": RepetitionDetectionParams(1, 1, 3)}, [2] * 3),
    ],
)
def test_a_runner_stops_where_vllm_would(fields, output):
    params = vllm.SamplingParams(temperature=0, max_tokens=5, **fields)
    params.update_from_generation_config({}, eos_token_id=2)
    runner = samedraw.Runner(3)
    runner.add_request("a", [0], to_sampling_params(params))
    for _ in range(6):
        runner.step(["a"], torch.arange(3.0)[None])
    assert runner.output_token_ids("a") == output


def test_extra_args_add_controls_and_replace_fields():
    extras = {"dry_multiplier": 0.5, "repeat_penalty": 2, "temperature": 3, "kv_transfer_params": 1}
    assert converted(temperature=0.5, max_tokens=None, extra_args=extras) == {
        "temperature": 3,
        "repetition_penalty": 2,
        "dry_multiplier": 0.5,
    }


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"extra_args": {"dry_multipler": 1}}, "did you mean 'dry_multiplier'"),
        ({"extra_args": {"typical_p": 7}}, "typical_p must be"),
        ({"extra_args": {"seed": 7}}, "seed cannot be set in vllm_xargs"),
        ({"extra_args": {"dry_multiplier": 1, "dry_sequence_breakers": ["a"]}}, "tokenizer"),
        ({"bad_words": ["a"]}, "tokenizer"),
        (
            {
                "extra_args": {"end_thinking": True},
                "repetition_detection": RepetitionDetectionParams(1, 1, 3),
            },
            "end_thinking needs samedraw's worker",
        ),
    ],
)
def test_what_cannot_be_served_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        converted(**fields)


def test_text_is_read_with_the_tokenizer(tiny_model):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    a, b = tokenizer.convert_tokens_to_ids(["a", "b"])
    fields = converted(tokenizer, bad_words=["a"], extra_args={"bad_words": ["b"]})
    assert [word for word in fields["bad_words_token_ids"] if len(word) == 1] == [[a], [b]]


@pytest.mark.skipif(
    not hasattr(vllm.SamplingParams, "prompt_logprob_start"), reason="this release lacks the field"
)
def test_ids_to_score_in_the_prompt_start_at_the_same_token():
    fields = {"prompt_logprob_token_ids": [[5, 6], [7, -1]], "prompt_logprob_start": 1}
    assert converted(max_tokens=None, **fields) == {
        "prompt_logprob_token_ids": [[5, 6], [7, -1]],
        "prompt_logprob_start": 2,
    }
    if support.release() < (0, 34):
        with pytest.raises(ValueError, match="cannot be combined with prompt_logprobs"):
            converted(prompt_logprobs=1, **fields)
    else:
        assert converted(prompt_logprobs=1, prompt_logprob_start=1)["prompt_logprob_start"] == 2
