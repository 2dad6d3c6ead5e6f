"""A field at the top of an HTTP body that vLLM does not have is applied or refused."""

import pytest
import vllm
from harness import WORKER
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.exceptions import VLLMValidationError

from samedraw.vllm import front_end

ENDPOINTS = {
    "completions": (CompletionRequest, {"prompt": "Hi"}),
    "chat": (ChatCompletionRequest, {"messages": [{"role": "user", "content": "Hi"}]}),
    "responses": (ResponsesRequest, {"input": "Hi"}),
}


@pytest.fixture(scope="module", autouse=True)
def hooks(tiny_model):
    options = {"enforce_eager": True, "worker_cls": WORKER, "max_model_len": 100}
    vllm.EngineArgs(tiny_model, **options).create_engine_config()


def params_of(endpoint, **fields):
    kind, required = ENDPOINTS[endpoint]
    return kind.model_validate(required | fields).to_sampling_params(16, {})


@pytest.mark.parametrize("endpoint", ENDPOINTS)
@pytest.mark.parametrize(
    ("fields", "max_tokens"),
    [
        ({"max_new_tokens": 40}, 40),
        ({"max_new_tokens": 40, "max_tokens": 40}, 40),
        ({"max_new_tokens": 400}, 100),
        ({"n_predict": -1, "max_tokens": 3}, 100),
        ({"max_new_tokens": None}, 16),
    ],
)
def test_other_names_for_the_length_are_applied(endpoint, fields, max_tokens):
    assert params_of(endpoint, **fields).max_tokens == max_tokens


@pytest.mark.parametrize(
    ("setting", "value", "max_tokens"),
    [
        ("generation_config", "auto", 40),
        ("generation_config", "a/folder", 20),
        ("override_generation_config", {"max_new_tokens": 20}, 20),
    ],
)
def test_a_default_length_is_a_limit_only_if_the_operator_set_it(
    monkeypatch, setting, value, max_tokens
):
    monkeypatch.setattr(front_end._model, setting, value)
    body = CompletionRequest.model_validate({"prompt": "Hi", "max_new_tokens": 40})
    assert body.to_sampling_params(16, {"max_tokens": 20}).max_tokens == max_tokens


def test_one_endpoints_name_for_the_length_is_applied_on_the_others():
    assert params_of("responses", max_tokens=7).max_tokens == 7
    assert params_of("completions", max_completion_tokens=7, max_tokens=3).max_tokens == 7
    assert params_of("chat", max_output_tokens=7).max_tokens == 7


@pytest.mark.parametrize("endpoint", ENDPOINTS)
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dry_multipler": 1}, "unknown field 'dry_multipler' .* did you mean 'dry_multiplier'"),
        ({"max_new_tokens": 40, "max_tokens": 3}, "max_tokens is given twice"),
        ({"max_new_tokens": "40"}, "max_new_tokens must be an integer"),
        ({"min_new_tokens": 4}, "min_new_tokens .* field for it is min_tokens"),
        ({"return_entropy": True}, "return_entropy .* no place for it"),
        ({"eos_token_id": 0}, "eos_token_id .* field for it is stop_token_ids"),
        ({"guided_regex": "a+"}, "guided_regex .* field for it is structured_outputs"),
        ({"extra_body": {"top_k": 1}}, "extra_body .* field for it is vllm_xargs"),
        ({"guidance_scale": 2}, "guidance_scale .* does not have it"),
    ],
)
def test_what_would_be_dropped_is_refused(endpoint, fields, message):
    with pytest.raises(VLLMValidationError, match=message):
        params_of(endpoint, **fields)


@pytest.mark.parametrize("endpoint", ENDPOINTS)
def test_values_that_mean_unset_and_a_gateways_own_fields_are_passed_over(endpoint):
    idle = {"min_new_tokens": 0, "return_entropy": False, "num_beams": 1, "extra_body": {}}
    params = params_of(endpoint, **idle, a_gateways_tag="x", typ_p=0.5)
    assert params.extra_args == {"typ_p": 0.5}


@pytest.mark.parametrize("endpoint", ["completions", "chat"])
def test_end_thinking_is_taken_out_of_repetition_detection(endpoint):
    rule = {"max_pattern_size": 1, "min_count": 3, "end_thinking": True}
    params = params_of(endpoint, repetition_detection=rule)
    assert (params.extra_args, params.repetition_detection.min_count) == ({"end_thinking": True}, 3)
    with pytest.raises(VLLMValidationError, match="unknown key 'end_thought'"):
        params_of(endpoint, repetition_detection={"end_thought": True})
