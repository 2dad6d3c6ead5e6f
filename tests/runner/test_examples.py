"""Drafts and grammars with a real model, through the examples that show them."""

import json
import runpy
from pathlib import Path

import jsonschema
import pytest

from samedraw import SamplingParams

pytestmark = pytest.mark.model


def load(name):
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / name))


def test_prompt_lookup_gives_the_same_tokens_in_fewer_passes(small_model):
    (plain, plain_passes), (drafted, passes) = load("prompt_lookup.py")["main"](*small_model)
    assert [entry.token_id for entry in drafted] == [entry.token_id for entry in plain]
    assert passes < plain_passes == len(plain)
    # The model rounds differently when it is given several rows, so its logits are only close.
    assert [e.logprob for e in drafted] == pytest.approx([e.logprob for e in plain], abs=1e-3)


@pytest.mark.parametrize(
    "params", [{"temperature": 0}, {"temperature": 50, "min_tokens": 500}], ids=str
)
def test_xgrammar_masks_give_json_that_fits_the_schema(small_model, params):
    example = load("json_grammar.py")
    text = example["generate"](*small_model, "Name an animal.", SamplingParams(seed=1, **params))
    jsonschema.validate(json.loads(text), example["SCHEMA"])
