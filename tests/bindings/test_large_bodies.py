"""The work that a request body can cause, counted in comparisons and calls."""

import copy
import difflib
import sys
import tracemalloc
from types import SimpleNamespace

import pytest

from samedraw import SamplingParams
from samedraw.errors import LimitError, ParameterError

pytest.importorskip("transformers")

from tokenizers import normalizers

import small_tokenizers
from samedraw.text import Codec, Detokenizer

from_dict = SamplingParams.from_dict
SIZE = 2000


@pytest.fixture
def counted():
    """An integer type that counts its comparisons."""

    class Counted(int):
        comparisons = 0
        __hash__ = int.__hash__

        def __eq__(self, other):
            Counted.comparisons += 1
            return int(self) == other

    return Counted


@pytest.fixture
def codec():
    return Codec(small_tokenizers.byte_level())


def test_eos_ids_are_not_compared_with_every_stop_id(counted):
    stops, eos = [*map(counted, range(SIZE))], [*map(counted, range(SIZE // 2, 2 * SIZE))]
    params = from_dict({"stop_token_ids": stops, "eos_token_id": eos})
    assert counted.comparisons <= 3 * SIZE
    assert params.stop_token_ids == [*range(2 * SIZE)]


@pytest.mark.parametrize(
    "body",
    [
        lambda ids: {"logit_bias": [[i, 1] for i in ids]},
        lambda ids: {"sequence_bias": [[[i], 1] for i in ids]},
        lambda ids: {"stop_token_ids": ids, "eos_token_id": ids[::-1]},
        lambda ids: {"dry_breaker_ids": ids, "dry_sequence_breakers": ["a"]},
    ],
)
def test_huge_ids_with_one_hash_are_refused_before_they_collide(body, counted, codec):
    ids = [counted(sys.hash_info.modulus * (i + 1)) for i in range(SIZE)]
    with pytest.raises(ParameterError, match=f"has token id {sys.hash_info.modulus},"):
        from_dict(body(ids), tokenizer=codec)
    assert counted.comparisons <= SIZE


def test_a_config_cannot_have_any_number_of_names_checked_for_misspellings(monkeypatch):
    def config(size):
        return {"_from_model_config": True} | {f"own_{i}": 1 for i in range(size)}

    assert from_dict(config(256)) == SamplingParams()
    monkeypatch.delattr(difflib, "get_close_matches")
    with pytest.raises(LimitError, match="has 257 unknown fields, but the limit is 256"):
        from_dict(config(257))


def test_the_vocabulary_is_searched_once_for_each_of_a_limited_number_of_breakers(codec):
    searched, search = [], codec.ids_containing
    codec.ids_containing = lambda text: searched.append(text) or search(text)
    from_dict({"dry_sequence_breakers": ["a", "\n"] * SIZE}, tokenizer=codec)
    with pytest.raises(LimitError, match="has 129 texts, but the limit is 128"):
        from_dict({"dry_sequence_breakers": [*map(str, range(129))]}, tokenizer=codec)
    assert searched == ["a", "\n"]


@pytest.mark.parametrize("name", ["bad_words", "logit_bias"])
def test_too_much_text_is_refused_before_any_is_tokenized(name, codec):
    def body(texts):
        return {name: texts if name == "bad_words" else dict.fromkeys(texts, 1)}

    codec.tokenizer = None
    with pytest.raises(LimitError, match=f"{name} has 10001 texts, but the limit is 10000"):
        from_dict(body([f"w{i}" for i in range(10_001)]), tokenizer=codec)
    with pytest.raises(LimitError, match=f"{name} has 200001 characters, but the limit is 200000"):
        from_dict(body(["a" * 100_000, "b" * 100_001]), tokenizer=codec)
    with pytest.raises(LimitError, match=f"{name} has 3600000 characters"):  # Once normalised.
        from_dict(body(["\ufdfa" * 200_000]), tokenizer=codec)
    biases = from_dict({"logit_bias": {str(i): 1 for i in range(50_000)}}, tokenizer=codec)
    assert len(biases.logit_bias) == 50_000


@pytest.mark.parametrize("normalizer", [None, normalizers.Lowercase()])
def test_a_bad_word_is_tokenized_once_with_a_space_and_once_without(normalizer):
    codec = Codec(copy.deepcopy(small_tokenizers.byte_level()))
    codec.backend.normalizer = normalizer
    from_dict({"bad_words": ["first"]}, tokenizer=codec)
    texts, encode = [], codec.tokenizer.encode
    codec.tokenizer = SimpleNamespace(
        encode=lambda text, **options: texts.append(text) or encode(text, **options)
    )
    from_dict({"bad_words": ["Paris"]}, tokenizer=codec)
    assert texts == ["\nParis", "\n Paris"]


def traced(call):
    """The bytes that `call` keeps, and the most that it holds at once."""
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()


def test_a_codec_does_not_keep_long_texts(codec):
    def send(first):
        for i in range(first, first + 5):
            text = f"{i}" * 10_000
            from_dict({"bad_words": [text], "dry_sequence_breakers": [text]}, tokenizer=codec)

    send(0)
    assert traced(lambda: send(5))[0] < 20_000


def lines_run(call):
    count = 0

    def trace(_frame, _event, _argument):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(before)
    return count


@pytest.mark.parametrize("token", ["a", "</s>"])
def test_a_token_costs_the_detokenizer_no_more_late_than_early(token, codec):
    token_id = codec.tokenizer.convert_tokens_to_ids(token)
    text = Detokenizer(codec, stop=["b" * 10**5, "ab"])
    costs = [lines_run(lambda: text.push(token_id)) for _ in range(500)]
    assert costs[-1] == costs[10]


def test_the_detokenizer_does_not_copy_its_whole_text_for_a_token(codec):
    text, [token_id] = Detokenizer(codec, stop="b"), codec.encode("think")
    for _ in range(5000):
        text.push(token_id)
    assert traced(lambda: text.push(token_id))[1] < 5000
    assert text.text == "think" * 5001
