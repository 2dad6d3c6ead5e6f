import copy
import math
from collections import ChainMap

import pytest
import torch

from samedraw import SamplingParams, sample
from samedraw.fields import FIELDS
from samedraw.request_body import names as body_names

from_dict = SamplingParams.from_dict


def test_an_openai_chat_body_is_read_as_sent():
    body = {
        "model": "m",
        "messages": [{"role": "user", "content": "Hi"}],
        "temperature": 0.7,
        "top_p": None,
        "n": 1,
        "stop": None,
        "stream": True,
        "stream_options": {"include_usage": True},
        "logit_bias": {"50256": -100, "7": 2.5},
        "logprobs": True,
        "top_logprobs": 3,
        "max_tokens": 9,
        "max_completion_tokens": 20,
        "response_format": {"type": "text"},
        "tool_choice": "auto",
        "user": "u",
    }
    sent = copy.deepcopy(body)
    expected = SamplingParams(
        temperature=0.7, logit_bias={50256: -100, 7: 2.5}, logprobs=3, max_tokens=20
    )
    assert from_dict(body) == expected
    assert body == sent


def test_a_llama_server_body_is_read_as_sent():
    body = {
        "prompt": "Hi",
        "n_predict": -1,
        "temperature": 0.8,
        "top_k": 40,
        "top_n_sigma": -1.0,
        "repeat_penalty": 1.1,
        "repeat_last_n": 64,
        "n_probs": 2,
        "post_sampling_probs": True,
        "logit_bias": [[3, 1.0], [4, False]],
        "mirostat": 0,
        "mirostat_tau": 5.0,
        "min_keep": 0,
        "grammar": "",
        "stop": [],
        "dry_multiplier": 0.0,
        "dry_sequence_breakers": ["\n", ":"],
        "cache_prompt": True,
        "seed": -1,
    }
    assert from_dict(body) == SamplingParams(
        temperature=0.8,
        top_k=40,
        repetition_penalty=1.1,
        penalty_last_n=64,
        logprobs=2,
        logprobs_mode="processed_logprobs",
        logit_bias={3: 1.0, 4: -math.inf},
    )


def test_an_sglang_body_is_read_as_sent():
    body = {
        "text": "Hi",
        "rid": "a",
        "sampling_params": {
            "max_new_tokens": 8,
            "top_k": -1,
            "sampling_seed": 3,
            "no_stop_trim": True,
            "regex": None,
            "custom_params": {"typical_p": 0.5},
        },
        "return_logprob": True,
        "logprob_start_len": -1,
        "top_logprobs_num": 2,
        "token_ids_logprob": [5],
    }
    assert from_dict(body) == SamplingParams(
        max_tokens=8, top_k=-1, seed=3, typical_p=0.5, logprobs=2, logprob_token_ids=[5]
    )
    assert from_dict(ChainMap({"return_logprob": False}, body)).logprobs is None
    assert from_dict(ChainMap({"seed": 4}, body)).seed == 4


def test_a_generation_config_is_read_as_saved():
    body = {
        "_from_model_config": True,
        "bos_token_id": 1,
        "eos_token_id": [2, 9],
        "do_sample": True,
        "max_length": 4096,
        "max_new_tokens": 30,
        "min_new_tokens": 2,
        "temperature": 0.6,
        "bad_words_ids": [[5, 6]],
        "suppress_tokens": [7],
        "sequence_bias": [[[8], -1.5]],
        "transformers_version": "5.0.0",
    }
    assert from_dict(body) == SamplingParams(
        temperature=0.6,
        max_tokens=30,
        min_tokens=2,
        stop_token_ids=[2, 9],
        bad_words_token_ids=[[5, 6], [7]],
        logit_bias={8: -1.5},
    )


def test_every_key_of_transformers_generation_config_is_known():
    transformers = pytest.importorskip("transformers")
    errors = []
    for name in transformers.GenerationConfig().to_dict():
        try:
            from_dict({name: 1})
        except (ValueError, TypeError) as error:
            errors.append(str(error))
    assert [error for error in errors if "unknown" in error] == []


@pytest.mark.parametrize(
    ("body", "fields"),
    [
        ({"logprobs": True}, {"logprobs": 0}),
        ({"logprobs": True, "top_logprobs": 0}, {"logprobs": 0}),
        ({"logprobs": False, "top_logprobs": 0}, {}),
        ({"logprobs": 0}, {"logprobs": 0}),
        ({"logprobs": 1}, {"logprobs": 1}),
        ({"top_logprobs": 4}, {"logprobs": 4}),
        ({"n_probs": 0}, {}),
        (
            {"eos_token_id": [2.0], "bad_words_ids": [[3.0]], "n_predict": 4.0},
            {"stop_token_ids": [2], "bad_words_token_ids": [[3]], "max_tokens": 4},
        ),
        ({"include": ["message.output_text.logprobs"]}, {"logprobs": 0}),
        ({"top_n_sigma": -0.5, "thinking_token_budget": -1, "dry_base": 0}, {}),
        ({"top_a": 0, "tfs": 1, "mirostat_mode": 0, "adaptive_target": -1.0, "stop": ""}, {}),
        (
            {"echo": True, "max_tokens": 0, "logprobs": 1},
            {"max_tokens": 1, "logprobs": 1, "prompt_logprobs": 1},
        ),
        (
            {"stop_token_ids": "[1, 2]", "logit_bias": '{"3": 1}', "samplers": '["top_k"]'},
            {"stop_token_ids": [1, 2], "logit_bias": {3: 1}, "filter_order": ["top_k"]},
        ),
        ({"dry_multiplier": 1, "dry_sequence_breakers": "[]"}, {"dry_multiplier": 1}),
        ({"_from_model_config": True, "user_token_id": 195, "eot_token_id": 196}, {}),
        ({"seed": 2**32 - 1}, {}),
        ({"forced_eos_token_id": [2], "begin_suppress_tokens": []}, {"forced_eos_token_id": 2}),
        ({"min_length": 56, "min_new_tokens": 5}, {"min_tokens": 5}),
        (
            {"thinking_params": '{"top_k": 3}', "exponential_decay_length_penalty": "[2, 1.5]"},
            {"thinking_params": {"top_k": 3}, "exponential_decay_length_penalty": (2, 1.5)},
        ),
        ({"return_logprob": True, "top_logprobs_num": 0}, {"logprobs": 0}),
        ({"transformers_version": "4", "chat_format": "chatml", "top_k": 2}, {"top_k": 2}),
        (
            {"samplers": "edkypmxt", "top_n_sigma": 1, "dry_multiplier": 1},
            {
                "filter_order": ["top_k", "typical_p", "top_p", "min_p", "xtc", "temperature"],
                "dry_multiplier": 1,
            },
        ),
        ({"samplers": "top-k;Nucleus;temp"}, {"filter_order": ["top_k", "top_p", "temperature"]}),
        ({"samplers": "temp"}, {"filter_order": ["temperature"]}),
        ({"samplers": "kd", "dry_multiplier": 0}, {"filter_order": ["top_k"]}),
        ({"top_k": 40.0, "top_logprobs": 2.0}, {"top_k": 40, "logprobs": 2}),
        ({"echo": True, "logprobs": 2}, {"logprobs": 2, "prompt_logprobs": 2}),
        ({"do_sample": False, "temperature": 0.6}, {"temperature": 0}),
        ({"eos_token_id": 2, "ignore_eos": True}, {"ignore_eos": True}),
        (
            {"extra_body": {"top_k": 5, "vllm_xargs": {"typical_p": 0.5}}},
            {"top_k": 5, "typical_p": 0.5},
        ),
        ({"repeat_penalty": 1.5, "repetition_penalty": 1.5}, {"repetition_penalty": 1.5}),
        (
            {"samplers": ["dry", "typ_p", "top_k", "temperature"], "top_k": 5, "top_p": 0.5},
            {"filter_order": ["typical_p", "top_k", "temperature"], "top_k": 5},
        ),
    ],
)
def test_other_spellings_mean_the_same(body, fields):
    assert from_dict(body) == SamplingParams(**fields)


@pytest.mark.parametrize(("name", "kept"), [("top_p", [0]), ("typical_p", [1])])
def test_a_mass_of_zero_keeps_one_token(name, kept):
    logits = torch.tensor([[0.40, 0.30, 0.15, 0.10, 0.05]]).log()
    params = from_dict({name: 0, "return_sampling_mask": True})
    assert sample(logits, params).tolists().logprobs[0][0].kept_token_ids == kept


@pytest.mark.parametrize(
    ("upper", "lower", "fields"),
    [
        ({"ignore_eos": True}, {"eos_token_id": 2}, {"ignore_eos": True}),
        ({"ignore_eos": False}, {"eos_token_id": 2, "ignore_eos": True}, {"stop_token_ids": [2]}),
        ({"stop_token_ids": [1]}, {"eos_token_id": 2}, {"stop_token_ids": [1, 2]}),
        ({"n_predict": -1}, {"max_new_tokens": 5}, {}),
        ({"max_tokens": 2}, {"max_completion_tokens": 5}, {"max_tokens": 2}),
        ({"max_tokens": None}, {"max_tokens": 5}, {"max_tokens": 5}),
        ({"logprobs": False}, {"logprobs": True, "top_logprobs": 3}, {}),
        ({"logprobs": True}, {"top_logprobs": 3}, {"logprobs": 3}),
        ({"logprobs": 1}, {"logprobs": True, "top_logprobs": 3}, {"logprobs": 1}),
        ({"top_logprobs": 0}, {"logprobs": 3}, {"logprobs": 0}),
        ({"top_logprobs": 2}, {"logprobs": False}, {"logprobs": 2}),
        ({"n_probs": 0}, {"logprobs": 3}, {}),
        ({"echo": True}, {"logprobs": 1}, {"logprobs": 1, "prompt_logprobs": 1}),
        ({"echo": False}, {"echo": True, "logprobs": 1}, {"logprobs": 1}),
        ({"do_sample": True}, {"do_sample": False, "temperature": 0.5}, {"temperature": 0.5}),
        ({"temp": 0.5}, {"do_sample": False}, {"temperature": 0.5}),
        ({"do_sample": False}, {"temperature": 0.5}, {"temperature": 0}),
        ({"post_sampling_probs": False}, {"logprobs_mode": "processed_logprobs"}, {}),
        ({"num_beams": 1, "n": 1}, {"num_beams": 4, "num_return_sequences": 4}, {}),
        ({"bad_words_ids": [[1]]}, {"suppress_tokens": [2]}, {"bad_words_token_ids": [[1], [2]]}),
        ({"samplers": "k"}, {"top_p": 0.5, "filter_order": ["xtc"]}, {"filter_order": ["top_k"]}),
        (
            {"top_p": 0.5, "filter_order": ["xtc"]},
            {"samplers": "k", "min_p": 0.5},
            {"top_p": 0.5, "filter_order": ["xtc"]},
        ),
        (
            {"samplers": "p"},
            {"samplers": "k", "top_p": 0.5},
            {"top_p": 0.5, "filter_order": ["top_p"]},
        ),
    ],
)
def test_layers_are_merged_before_they_are_translated(upper, lower, fields):
    assert from_dict(ChainMap(upper, lower)) == SamplingParams(**fields)


def test_a_name_is_in_one_table_only():
    words = " ".join([body_names.FOR_THE_ENGINE, *body_names.IRRELEVANT.values()]).split()
    names = [*FIELDS, *body_names.RENAMED, *body_names.TRANSLATED, *body_names.REFUSED, *words]
    assert sorted(names) == sorted(set(names))


@pytest.mark.parametrize("envelope", body_names.WRAPPERS)
def test_every_name_that_touches_sampling_is_applied_or_refused(envelope):
    examples = {"bool": True, "int": 2, "token_ids": [2], "token_lists": [[2]], "texts": ["a"]}
    examples |= {"samplers": "k", "sequence_bias": [[[2], 1]], "float": 0.5}
    kinds = {name: FIELDS[field].kind for name, field in body_names.RENAMED.items()}
    body = {name: examples[kind] for name, kind in (kinds | body_names.TRANSLATED).items()}
    body |= {"do_sample": False, "watermarking": False, "include": ["message.output_text.logprobs"]}
    body |= dict.fromkeys(body_names.REFUSED, 7)
    needs = {"echo": {"logprobs": 1}, "dry_sequence_breakers": {"dry_multiplier": 1}}
    body["penalize_nl"], needs["penalize_nl"] = False, {"presence_penalty": 1}
    for name, value in body.items():
        base = needs.get(name, {})
        if name in (*body_names.REFUSED, "bad_words", "dry_sequence_breakers", "penalize_nl"):
            shown = "" if name == "watermarking_config" else "=.*"  # That one holds a key.
            with pytest.raises(ValueError, match=f"^{name}{shown} cannot be honoured"):
                from_dict(base | {envelope: {name: value}})
        else:
            assert from_dict(base | {envelope: {name: value}}) != from_dict(base), name


def test_every_parameter_is_accepted_under_its_own_name():
    assert from_dict({name: field.default for name, field in FIELDS.items()}) == SamplingParams()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n", 2),
        ("stop", "\n"),
        ("stop", ["END"]),
        ("bad_words", ["no"]),
        ("num_beams", 4),
        ("use_beam_search", True),
        ("response_format", {"type": "json_object"}),
        ("tool_choice", "required"),
        ("mirostat", 2),
        ("adaptive_target", 0.5),
        ("guidance_scale", 3),
        ("stop_regex", "a+"),
    ],
)
def test_what_a_sampler_cannot_honour_is_refused_unless_ignored(name, value):
    with pytest.raises(ValueError, match=f"^{name}=.* cannot be honoured"):
        from_dict({name: value})
    assert from_dict({name: value, "top_k": 3}, ignore=[name]) == SamplingParams(top_k=3)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"temprature": 1}, "unknown field 'temprature'; did you mean 'temperature'"),
        ({"topP": 1}, "unknown field 'topP'; did you mean 'top_p'"),
        ({"vllm_xargs": {"zzz": 1}}, "unknown field 'zzz'$"),
        ({"repeat_penalty": 1.1, "repetition_penalty": 1.2}, "repetition_penalty is given twice"),
        ({"logprobs": False, "top_logprobs": 2}, "top_logprobs=2 needs logprobs"),
        ({"logit_bias": {"Hello": 1}}, "token ids, got 'Hello'"),
        ({"logit_bias": [[1, 2], [1, 3]]}, "token 1 twice"),
        ({"logit_bias": 5}, "logit_bias must map"),
        ({"sequence_bias": [[[1, 2], 1.0]]}, "one token"),
        ({"do_sample": "false"}, "do_sample must be true or false"),
        ({"samplers": ["top_q"]}, "'top_q'"),
        ({"samplers": ["top_k", "dry"], "dry_multiplier": 1}, "dry always runs before"),
        ({"dry_multiplier": 1, "dry_sequence_breakers": ["\n"]}, "dry_breaker_ids"),
        ({"samplers": "kq"}, "or their letters edskypmxt"),
        ({"max_tokens": 0}, "without echo or prompt_logprobs"),
        ({"stop_token_id": 2}, "did you mean 'stop_token_ids'"),
        ({"transformers_version": "4", "temprature": 1}, "did you mean 'temperature'"),
        ({"pad_token_id": 0, "topK": 1}, "did you mean 'top_k'"),
        ({"chat_format": "chatml"}, "unknown field 'chat_format'"),
        ({"pad_token_id": 0, "bos_token_id": 1, "smoothing_curve": 2}, "'smoothing_curve'"),
        ({"transformers_version": "4", "prompt": "a", "smoothing_curve": 2}, "'smoothing_curve'"),
        ({"think_end_token_id": 3}, "unknown field 'think_end_token_id'"),
        ({"top_p": 2}, "top_p"),
        ({"top_p": "0.5"}, "top_p"),
        ({"top_k": 1.5}, "top_k"),
        ({"seed": 1e18}, "seed"),
        ([], "must be a JSON object, got list"),
    ],
)
def test_a_bad_body_names_its_fault(body, message):
    with pytest.raises((ValueError, TypeError), match=message):
        from_dict(body)


@pytest.mark.parametrize("chain", ["kfpa", ["top_k", "tfs_z", "top_p", "adaptive_p"]])
def test_a_chain_may_name_samplers_that_are_off(chain):
    body = {"samplers": chain, "tfs_z": 1, "penalize_nl": False, "slot_id": -1, "image_data": []}
    assert SamplingParams.from_dict(body) == SamplingParams(filter_order=["top_k", "top_p"])
    with pytest.raises(ValueError, match=r"^tfs_z=0\.5 cannot"):
        SamplingParams.from_dict(body | {"tfs_z": 0.5})


def test_line_ends_cannot_be_spared_from_a_penalty():
    body = {"repeat_penalty": 1.5, "penalize_nl": True}
    assert SamplingParams.from_dict(body) == SamplingParams(repetition_penalty=1.5)
    with pytest.raises(ValueError, match=r"^penalize_nl=False cannot"):
        SamplingParams.from_dict(body | {"penalize_nl": False})


def test_logprobs_false_and_include_override_each_other_by_layer():
    off, on = {"logprobs": False}, {"include": ["message.output_text.logprobs"]}
    assert SamplingParams.from_dict(ChainMap(off, on)).logprobs is None
    assert SamplingParams.from_dict(ChainMap(on, off)).logprobs == 0
