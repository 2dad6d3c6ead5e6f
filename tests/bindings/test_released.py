"""What earlier releases saved still opens whole. They wrote the files in released/."""

import dataclasses
import json
import math
import pickle
from pathlib import Path

import pytest

from samedraw import Lists, Output, SamplingParams

FOLDER = Path(__file__).with_name("released")


def sample(release, name):
    """The object, and the plain data that it held when it was saved."""
    saved = json.loads((FOLDER / f"pickles-{release}.json").read_text())[name]
    holds = saved["holds"].replace(repr(max), "max")
    return pickle.loads(bytes.fromhex(saved["pickle"])), eval(holds, {"inf": math.inf})


@pytest.mark.parametrize(("release", "count"), [("0.1.0", 49), ("0.2.0", 53)])
def test_pickled_params_keep_every_field(release, count):
    params, fields = sample(release, "SamplingParams")
    assert len(fields) == count
    assert params.to_dict() == fields
    assert params == SamplingParams(**fields)
    assert params.fields_set == fields.keys()


@pytest.mark.parametrize("kind", [Output, Lists])
@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_pickled_results_keep_every_value(release, kind):
    saved, expected = sample(release, kind.__name__)
    assert isinstance(saved, kind)
    lists = dataclasses.asdict(saved.tolists() if kind is Output else saved)
    assert {name: lists[name] for name in expected} == expected


def test_pickled_watermarks_keep_their_keys_and_settings():
    for watermark, (settings, found) in zip(*sample("0.2.0", "Watermark"), strict=True):
        assert watermark.__getstate__() == settings
        assert watermark.detect(range(30), [1, 2]) == pytest.approx(found, rel=1e-12)
