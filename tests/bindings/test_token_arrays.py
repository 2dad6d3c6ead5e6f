"""Token ids that come in an array or a tensor."""

import array
import tracemalloc

import numpy as np
import pytest
import torch

from samedraw import Runner, SamplingParams, sample
from samedraw.errors import ParameterTypeError

IDS = [5, 0, 127, 64, 5]
NUMPY_TYPES = ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "longlong", ">i4", "O"]
TORCH_TYPES = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
FORMS = {
    **{f"numpy {name}": np.array(IDS, name) for name in NUMPY_TYPES},
    **{f"torch {name}": torch.tensor(IDS, dtype=getattr(torch, name)) for name in TORCH_TYPES},
    "a list": IDS,
    "a list of mixed types": [*IDS[:-1], np.int16(IDS[-1])],
    "reversed": np.array(IDS[::-1])[::-1],
    "a field of records": np.array([(0, i) for i in IDS], "i1, i4")["f1"],
    "array.array": array.array("H", IDS),
    "a column": torch.tensor([IDS, IDS]).T.contiguous()[:, 1],
    "negated lazily": torch._neg_view(-torch.tensor(IDS)),
}


def read(ids):
    return SamplingParams(trace_decode_token_ids=ids).trace_decode_token_ids


@pytest.mark.parametrize("form", FORMS)
def test_every_integer_type_and_stride_gives_the_same_ids(form):
    assert read(FORMS[form]) == IDS


@pytest.mark.parametrize("convert", [list, np.array, torch.tensor])
def test_an_id_beyond_32_bits_does_not_wrap_into_the_vocabulary(convert):
    with pytest.raises(ValueError, match="has token id 4294967297,"):
        read(convert([1, 2**32 + 1]))
    params = SamplingParams(repetition_penalty=2, logprobs=-1, logprobs_mode="processed_logits")
    out = sample(torch.ones(1, 3), params, convert([[2, 2**32 + 1]]))
    assert out.tolists().logprobs[0][0].top == [(0, 1), (1, 1), (2, 0.5)]


NOT_IDS = [[1, True], np.ones(2), np.ones(2, bool), np.array(1), b"ab"]
NOT_IDS += [torch.ones(2), torch.ones(2, dtype=torch.bool), np.ma.array([1, 2], mask=[0, 1])]


@pytest.mark.parametrize("value", NOT_IDS, ids=repr)
def test_an_array_of_anything_else_is_refused(value):
    with pytest.raises(ParameterTypeError, match="must be a list of token ids"):
        read(value)


@pytest.mark.parametrize("convert", [list, np.array, torch.tensor])
def test_a_batch_in_place_of_one_list_is_named(convert):
    with pytest.raises(ParameterTypeError, match=r"has a list in place of a token id: \[1, 2\]"):
        read(convert([[1, 2]]))


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_no_python_object_is_made_for_an_id(convert):
    ids, params = convert(np.arange(1000, 101_000)), SamplingParams()
    runner, logits = Runner(2**17), torch.zeros(2, 2**17)
    tracemalloc.start()
    try:
        runner.add_request("a", ids, params, ids)
        sample(logits, params, ids.reshape(2, -1), ids.reshape(2, -1))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < len(ids)  # A list alone has 8 bytes for each.
    assert runner.output_token_ids("a") == ids.tolist()
