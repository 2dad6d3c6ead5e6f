import copy
import inspect
import pickle
from types import SimpleNamespace

import numpy as np
import pytest

from reference.request import DEFAULTS
from reference.scenarios import Scenario
from samedraw import Runner, SamplingParams, Watermark
from samedraw.fields import FIELDS
from samedraw.watermark import native_watermark

NAN, INF = float("nan"), float("inf")
BAD_VALUES = {
    "temperature": [-1e-9, 1e39, "1", [1], True],
    "top_k": [-2, 2.5, "5", NAN],
    "top_p": [0, 1.0001, -0.5],
    "min_p": [-0.1, 1.1],
    "seed": [2**64, -(2**63) - 1, 1.5],
    "repetition_penalty": [0, -1, 1e-60],
    "frequency_penalty": [1e39],
    "presence_penalty": [-1e39],
    "logit_bias": [{1: NAN}, {1: INF}, {1.5: 1}, {2**32 + 1: 1}, [1, 2]],
    "allowed_token_ids": [[], [-1], [1.5], "12", 3, [2**32 + 1]],
    "bad_words_token_ids": [[[]], [1, 2], [[-1]]],
    "min_tokens": [-1],
    "max_tokens": [0, -1],
    "stop_token_ids": [[-1]],
    "ignore_eos": ["no"],
    "logprobs": [-2, 1.5],
    "logprobs_mode": ["raw", 1],
    "prompt_logprobs": [-2],
    "prompt_logprob_start": [-1],
    "thinking_token_budget": [-2],
    "repetition_detection": [
        {"min_pattern_size": 3, "max_pattern_size": 2, "min_count": 2},
        {"min_pattern_size": 1, "max_pattern_size": 2, "min_count": 1},
        {"max_pattern_size": 2, "min_count": 2, "size": 1},
        5,
    ],
    "max_kept_tokens": [0],
    "logits_processors": [[3]],
    "penalty_last_n": [-2],
    "no_repeat_ngram_size": [-1],
    "no_repeat_ngram_window": [-2],
    "dry_multiplier": [-1],
    "dry_base": [0.9],
    "dry_allowed_length": [-1],
    "dry_penalty_last_n": [-2],
    "typical_p": [0, 1.1],
    "epsilon_cutoff": [-0.1, 1.1],
    "eta_cutoff": [-0.1, 1.1],
    "xtc_probability": [-0.1, 1.1],
    "xtc_threshold": [-0.1, 1.1],
    "dynatemp_range": [-1],
    "dynatemp_exponent": [-1],
    "top_p_decay": [0, 1.1],
    "top_p_min": [0, 1.1],
    "top_p_reset_id": [-2],
    "filter_order": [["top_k", "top_k"], 3],
}


def test_defaults_are_the_documented_ones():
    assert {name: getattr(SamplingParams(), name) for name in FIELDS} == DEFAULTS
    assert SamplingParams().to_dict() == {}


@pytest.mark.parametrize(
    ("name", "value"), [(name, v) for name, values in BAD_VALUES.items() for v in values], ids=str
)
def test_a_bad_value_is_refused_by_name(name, value):
    with pytest.raises((ValueError, TypeError), match=name):
        SamplingParams(**{name: value})


@pytest.mark.parametrize("name", [n for n, value in DEFAULTS.items() if isinstance(value, float)])
def test_a_float_must_be_finite(name):
    for value in (NAN, INF, -INF):
        with pytest.raises(ValueError, match=name):
            SamplingParams(**{name: value})


def test_an_error_gives_the_value_and_what_is_allowed():
    with pytest.raises(ValueError, match="top_p") as error:
        SamplingParams(top_p=1.75)
    assert "1.75" in str(error.value)
    assert FIELDS["top_p"].allowed in str(error.value)


@pytest.mark.parametrize("order", [["top_k", "mirostat"], "mirostat"])
def test_an_unknown_stage_or_preset_is_named(order):
    with pytest.raises(ValueError, match="mirostat"):
        SamplingParams(filter_order=order)


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("temprature", "did you mean 'temperature'"),
        ("max_new_tokens", "did you mean 'max_tokens'"),
        ("stop", "stop_token_ids takes ids"),
        ("n", "for_completion"),
        ("do_sample", "from_dict reads it"),
    ],
)
def test_an_unknown_field_is_named_with_what_to_do(name, hint):
    with pytest.raises(TypeError, match=f"no field '{name}'.*{hint}"):
        SamplingParams(**{name: 1})


def test_numpy_values_are_accepted():
    from_numpy = SamplingParams(
        temperature=np.float32(0.5),
        top_k=np.int64(3),
        seed=np.uint64(2**64 - 2),
        ignore_eos=np.True_,
        stop_token_ids=np.array([1, 2]),
        logit_bias={np.int32(1): np.float16(2)},
    )
    plain = {"temperature": 0.5, "top_k": 3, "seed": 2**64 - 2, "ignore_eos": True}
    assert from_numpy == SamplingParams(stop_token_ids=[1, 2], logit_bias={1: 2}, **plain)


def test_repetition_detection_may_be_an_object():
    rule = {"min_pattern_size": 1, "max_pattern_size": 4, "min_count": 3}
    as_object = SamplingParams(repetition_detection=SimpleNamespace(**rule))
    assert as_object == SamplingParams(repetition_detection=rule) != SamplingParams()


def test_params_cannot_be_changed():
    ids = [1, 2]
    params = SamplingParams(top_k=5, stop_token_ids=ids)
    ids.append(3)
    with pytest.raises(AttributeError):
        params.top_k = 6
    assert params.replace(top_k=6) == SamplingParams(top_k=6, stop_token_ids=[1, 2])
    assert params == SamplingParams(top_k=5, stop_token_ids=[1, 2])
    with pytest.raises(ValueError, match="top_k"):
        params.replace(top_k=-5)


def test_every_field_survives_pickle_copy_and_to_dict():
    used = set()
    for request in Scenario(0, 100, num_requests=300).requests.values():
        params = SamplingParams(**request.params)
        used |= params.to_dict().keys()
        assert pickle.loads(pickle.dumps(params)) == params
        assert copy.deepcopy(params) == params
        assert SamplingParams(**params.to_dict()) == params
    assert used == set(FIELDS), "a parameter is missing from the scenarios"


def test_a_field_that_is_given_its_default_still_counts_as_set():
    params = SamplingParams(temperature=1.0, top_k=3, min_p=None)
    assert params.fields_set == {"temperature", "top_k"}
    assert params == SamplingParams(top_k=3)
    assert pickle.loads(pickle.dumps(params)).fields_set == params.fields_set
    assert params.replace(top_k=None, top_p=1).fields_set == {"temperature", "top_p"}


def test_every_argument_of_a_runner_reaches_the_extension():
    class Recorder(Runner):
        def _make_native(self, options):
            self.options = options

    given = {name: 100 + i for i, name in enumerate(inspect.signature(Runner).parameters)}
    given |= {"device": "meta", "eos_token_ids": [1], "watermark": Watermark(key=7, scheme="vllm")}
    native = native_watermark(given["watermark"])
    assert Recorder(**given).options == given | {"watermark": native}
