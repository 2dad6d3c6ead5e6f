"""What the adapters for vLLM and SGLang share."""

import math

import pytest
import torch

from samedraw import Runner, SamplingParams
from samedraw._adapter import ExtraControls, cause_of, hooks, read_on_nan
from samedraw._adapter.places import PLACES
from samedraw.fields import FIELDS


def test_the_table_lists_only_real_fields():
    assert PLACES.keys() <= FIELDS.keys()


@pytest.mark.parametrize(
    ("engine", "given", "message"),
    [
        ("vLLM", {"max_new_tokens": 1}, "in vllm_xargs: vLLM acts on it too, .* as max_tokens,"),
        ("SGLang", {"max_tokens": 1}, "in custom_params: SGLang acts .* as max_new_tokens,"),
        ("SGLang", {"seed": 1}, "give it as sampling_seed,"),
        ("vLLM", {"return_sampling_mask": True}, "--return-sampling-mask"),
    ],
)
def test_a_refusal_says_where_the_field_goes_in_that_engine(engine, given, message):
    with pytest.raises(ValueError, match=message):
        ExtraControls(engine).read(given)


@pytest.mark.parametrize("engine", ["vLLM", "SGLang"])
def test_a_field_outside_the_table_is_read(engine):
    assert ExtraControls(engine).read({"typ_p": 0.5, "a_connectors": 1}) == {"typical_p": 0.5}


def test_a_flag_that_vllms_mapping_has_made_a_number_is_a_flag():
    read = ExtraControls("vLLM").read({"keep_ties": 1, "p_less": 0, "top_k": 1})
    assert SamplingParams(**read) == SamplingParams(keep_ties=True, top_k=1)


def broken(*_):
    raise ValueError("found a NaN")


@pytest.mark.parametrize(
    ("fields", "row", "cause"),
    [
        ({}, [math.nan] * 3, "nan"),
        ({"allowed_token_ids": [0]}, [-math.inf, 0, 0], "no_token"),
        ({}, [math.nan, 1, 0], "nan"),
        ({"logits_processors": [broken]}, [0, 0, 0], "processor"),
    ],
)
def test_each_failure_is_counted_under_its_cause(fields, row, cause):
    runner = Runner(3)
    runner.add_request("a", [0], SamplingParams(**fields))
    out = runner.step(["a"], torch.tensor([row], dtype=torch.float32))
    assert cause_of(out.tolists().errors["a"]) == cause


def test_a_full_history_is_counted_as_a_limit():
    runner = Runner(3, stop=False, max_model_len=2)
    runner.add_request("a", [0], SamplingParams())
    errors = [runner.step(["a"], torch.zeros(1, 3)).tolists().errors for _ in range(3)]
    assert cause_of(errors[-1]["a"]) == "limit"


def test_on_nan_fails_unless_the_operator_asks_for_the_mask():
    assert [read_on_nan(value, "x") for value in (None, "fail", "mask")] == ["fail", "fail", "mask"]
    with pytest.raises(ValueError, match="x must be 'fail' or 'mask', got 'skip'"):
        read_on_nan("skip", "x")


class Engine:
    def step(self, batch, *, dry_run=False):
        return batch


def test_a_hook_gets_the_original_and_the_calls_arguments():
    engine = Engine()
    hooks.wrap(engine, "step", lambda stock, batch, **options: stock(batch + 1, **options) * 2)
    assert engine.step(1, dry_run=True) == 4


@pytest.mark.parametrize(
    ("name", "stand_in", "fault"),
    [
        ("run", lambda *_: None, "Engine.run is gone"),
        ("step", lambda **_: None, "Engine.step has other arguments: batch, dry_run"),
        ("step", lambda batch: None, "Engine.step has other arguments: batch, dry_run"),
    ],
)
def test_a_hook_that_would_not_hold_is_refused_by_name(name, stand_in, fault):
    with pytest.raises(RuntimeError, match=fault):
        hooks.replace(Engine(), name, stand_in)
