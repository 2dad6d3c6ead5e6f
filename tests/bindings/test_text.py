import copy
import gc
import math
import random
import weakref

import pytest
import torch

transformers = pytest.importorskip("transformers")

from tokenizers import AddedToken, normalizers  # noqa: E402

import small_tokenizers  # noqa: E402
from samedraw import Runner, SamplingParams  # noqa: E402
from samedraw.text import Codec, Detokenizer, ThinkingMarkers  # noqa: E402

PARTS = [*small_tokenizers.WORDS, *"aB <>/:.\n\t", "🦊", " 🦊", "日本", "e\u0301", "Ans", "Hi"]
SEEDS = range(150)


@pytest.fixture(params=small_tokenizers.KINDS, ids=lambda kind: kind.__name__)
def kind(request):
    return request.param


@pytest.fixture
def codec(kind):
    return Codec.of(kind())


def random_text(rng, most=8):
    return "".join(rng.choices(PARTS, k=rng.randint(1, most)))


def whole_text(codec, token_ids, skip=True):
    """The tokenizer's own decoding, which is right for a whole document."""
    return codec.tokenizer.decode(token_ids, skip_special_tokens=skip)


def special(codec, text):
    return codec.tokenizer.convert_tokens_to_ids(text)


def streamed(text, token_ids):
    """The chunks that a client would be sent, joined, and how many tokens they took."""
    chunks = []
    for token_id in token_ids:
        if text.stop_string is None:
            chunks.append(text.push(token_id))
    return "".join([*chunks, text.finish()]), len(chunks)


def test_a_reply_of_bytes_after_a_prompt_of_bytes_is_whole(codec):
    prompt = codec.encode("Hi 🦊\n", special_tokens=True)
    text = Detokenizer(codec, torch.tensor(prompt))
    assert [text.push(byte) for byte in torch.tensor([*"🦊".encode()])] == ["", "", "", "🦊"]


def test_a_continuation_adds_exactly_its_text(codec):
    for seed in SEEDS:
        rng = random.Random(seed)
        before = codec.encode("x" + random_text(rng), special_tokens=True)
        before += [special(codec, "</s>")] * (seed % 3 == 0)
        text = random_text(rng)
        after = codec.encode_after(before, text)
        assert whole_text(codec, before + after) == whole_text(codec, before) + text, seed
        assert codec.spell(codec.encode_inside(text)) == text.encode(), seed


@pytest.mark.parametrize("start", ["", "<s>", "Hi", "Hi<think>"])
@pytest.mark.parametrize("text", [" so</think>Yes", "</think> B</s>a<think><think>\n", " Hi", "Hi"])
def test_text_around_added_tokens_is_exact_too(kind, start, text):
    codec = Codec(kind("<think>", "</think>"))
    before = codec.encode(start)
    after = codec.encode_after(before, text)
    assert Detokenizer(codec, before, skip_special_tokens=False).read(after) == text
    assert (special(codec, "</think>") in after) == ("</think>" in text)


def test_a_text_that_the_tokenizer_cannot_spell_is_refused_but_can_be_banned(kind):
    tokenizer = copy.deepcopy(kind())
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    codec = Codec(tokenizer)
    for before in [], codec.encode("a"):
        with pytest.raises(ValueError, match="cannot spell 'Yes': it gives 'yes'"):
            codec.encode_after(before, "Yes")
    assert [codec.spell(ids) for ids in codec.bad_word_ids("Yes")] == [b"yes", b" yes"]


def test_a_codec_keeps_no_text_and_no_tokenizer_of_its_callers(kind):
    class Text(str):
        __slots__ = ("__weakref__",)

    tokenizer, text = copy.deepcopy(kind()), Text("Paris")
    codec = Codec.of(tokenizer)
    codec.encode_after(codec.encode("a"), text), codec.encode_inside(text)
    codec.ids_containing(text), codec.vocabulary.clear()
    assert Codec.of(tokenizer).vocabulary[:1] == [b"\0"]
    text, kept = weakref.ref(text), weakref.ref(tokenizer)
    assert text() is None
    del tokenizer, codec
    gc.collect()
    assert kept() is None


def test_tokens_that_are_added_later_are_seen(kind):
    tokenizer = copy.deepcopy(kind())
    size = len(Codec.of(tokenizer).vocabulary)
    tokenizer.add_tokens([AddedToken("<new>", normalized=False)])
    assert Detokenizer(tokenizer, [97]).read([size]) == "<new>"
    assert Codec.of(tokenizer).ids_containing("<new") == [size]


def test_a_continuation_has_the_tokens_of_the_whole_text_where_nothing_merges(codec):
    before = codec.encode("Answer:")
    assert before + codec.encode_after(before, " B") == codec.encode("Answer: B")
    assert codec.encode_after([special(codec, "<s>")], "Hi") == codec.encode("Hi")


@pytest.mark.parametrize("skip", [True, False])
def test_the_prompt_and_the_stream_make_the_whole_text_wherever_they_meet(codec, skip):
    for seed in SEEDS:
        rng = random.Random(seed)
        parts = [random_text(rng, 3) + rng.choice(["", *small_tokenizers.SPECIALS]) for _ in "abc"]
        ids = codec.encode("".join(parts), special_tokens=skip)
        cut = rng.randrange(len(ids))
        start = Detokenizer(codec, skip_special_tokens=skip)
        shown = "".join(map(start.push, ids[:cut]))
        rest = Detokenizer(codec, ids[:cut], skip_special_tokens=skip)
        assert shown + streamed(rest, ids[cut:])[0] == whole_text(codec, ids, skip), seed


def test_any_ids_lose_only_their_bad_bytes(codec):
    size = len(codec.tokenizer)
    for seed in SEEDS:
        rng = random.Random(seed)
        ids = [*(rng.randrange(size + 2) for _ in range(12)), *"🦊".encode()[: seed % 5]]
        rng.shuffle(ids) if seed % 2 else None
        text = Detokenizer(codec, codec.encode("Hi 🦊"), skip_special_tokens=False)
        assert streamed(text, ids)[0] == codec.spell(ids).decode(errors="replace"), seed


def test_a_stray_byte_spoils_no_neighbour(codec):
    ids = [*"🦊\n".encode(), 0xF0, *"\n🦊".encode(), 0xE2]
    assert Detokenizer(codec, codec.encode("a")).read(ids) == "🦊\n\ufffd\n🦊\ufffd"


@pytest.mark.parametrize("include", [False, True])
def test_a_stream_ends_at_its_first_stop_and_never_takes_text_back(codec, include):
    prompt = codec.encode("a")
    for seed in SEEDS:
        rng = random.Random(seed)
        whole = random_text(rng, 12)
        starts = [rng.randrange(len(whole)) for _ in range(2)]
        stops = [whole[i : i + rng.randint(1, 4)] + rng.choice(["", "", "#"]) for i in starts]
        ids = codec.encode_inside(whole)
        expected = whole, len(ids)
        if found := [(whole.find(stop), len(stop)) for stop in stops if stop in whole]:
            start, size = min(found, key=sum)
            end = len(whole[: start + size].encode())
            count = next(n for n in range(len(ids) + 1) if len(codec.spell(ids[:n])) >= end)
            expected = whole[: start + size * include], count
        text = Detokenizer(codec, prompt, stops, include_stop=include)
        assert streamed(text, ids) == expected, seed
        assert text.text == expected[0]


@pytest.mark.parametrize(
    ("stops", "expected"),
    [(["Answer", "sw"], " the An"), (["Answer", "wer"], " the "), (["wer", "Answer"], " the Ans")],
)
def test_the_first_stop_to_be_complete_wins_whatever_the_tokens(codec, stops, expected):
    for ids in codec.encode_inside(" the Answer: B"), list(b" the Answer: B"):
        assert Detokenizer(codec, codec.encode("x"), stops).read(ids) == expected


@pytest.mark.parametrize(
    ("stop", "expected"), [("<|tool|>", "ab"), ("b<|tool|>c", "a"), ("bc", "a"), ("d", "abc")]
)
def test_a_stop_string_may_spell_or_straddle_a_skipped_token(codec, stop, expected):
    ids = [special(codec, "<s>"), *b"ab", special(codec, "<|tool|>"), *b"cde"]
    assert streamed(Detokenizer(codec, codec.encode("x"), stop), ids)[0] == expected


def test_the_prompt_is_no_part_of_a_stop_and_an_ended_text_takes_no_more(codec):
    text = Detokenizer(codec, codec.encode("a"), "ab")
    assert text.read(b"bab") == "b"
    with pytest.raises(ValueError, match="already ended, at 'ab'"):
        text.push(97)


def test_the_table_of_bytes_is_each_tokens_own(codec):
    assert codec.vocabulary == [codec.token_bytes(i) for i in range(len(codec.tokenizer))]
    assert codec.vocabulary[:256] == [bytes([byte]) for byte in range(256)]
    assert {b" Paris", "\ufffd".encode(), b"</s>"} <= set(codec.vocabulary)
    assert codec.token_bytes(-1) == codec.token_bytes(9999) == b""


def test_a_tokenizer_that_is_written_in_python_works_too():
    codec = Codec(transformers.ByT5Tokenizer())
    prompt = codec.encode("Hi")
    assert Detokenizer(codec, prompt, "c").read(codec.encode_after(prompt, " abc")) == " ab"


def test_a_bad_word_is_banned_with_and_without_its_space(codec):
    params = SamplingParams.from_dict({"bad_words": ["Paris", " 🦊"]}, tokenizer=codec.tokenizer)
    spelled = [codec.spell(ids).decode() for ids in params.bad_words_token_ids]
    assert spelled == ["Paris", " Paris", "🦊", " 🦊"]
    assert [len(ids) for ids in params.bad_words_token_ids[:2]] == [1, 1]


@pytest.mark.parametrize("sent", [["\n", ":"], '["\\n", ":"]', '["\n", ":"]', '"\\n", ":"'])
def test_every_token_that_holds_a_breaker_breaks(codec, sent):
    body = {"dry_multiplier": 1, "dry_sequence_breakers": sent, "dry_breaker_ids": [1]}
    ids = SamplingParams.from_dict(body, tokenizer=codec).dry_breaker_ids
    pieces = [whole_text(codec, [i]) for i in range(len(codec.tokenizer))]
    assert ids == [1, *(i for i, piece in enumerate(pieces) if "\n" in piece or ":" in piece)]


@pytest.mark.parametrize("breaker", ["[THINK]", "🦊", "ink"])
def test_a_breaker_that_spans_tokens_is_refused_if_dry_is_on(kind, breaker):
    body = {"dry_sequence_breakers": [breaker]}
    SamplingParams.from_dict(body, tokenizer=kind())
    with pytest.raises(ValueError, match=r"DRY breaks at single tokens, and .* is \d tokens"):
        SamplingParams.from_dict(body | {"dry_multiplier": 1}, tokenizer=kind())
    params = SamplingParams.from_dict(body | {"dry_multiplier": 1}, tokenizer=kind(breaker))
    assert kind(breaker).convert_tokens_to_ids(breaker) in params.dry_breaker_ids


def test_a_bias_may_be_on_text(codec):
    params = SamplingParams.from_dict({"logit_bias": [[" Paris", 2], ["7", 1]]}, tokenizer=codec)
    assert params.logit_bias == {codec.vocabulary.index(b" Paris"): 2, 7: 1}


@pytest.mark.parametrize("key", [" 1", "1_0", "+1", "01", "1\n", "\u0661"], ids=ascii)
def test_only_plain_digits_are_an_id_in_a_bias(codec, key):
    params = SamplingParams.from_dict({"logit_bias": {key: 2}}, tokenizer=codec)
    assert params.logit_bias == dict.fromkeys(codec.encode_inside(key), 2)
    with pytest.raises(ValueError, match="keys must be token ids"):
        SamplingParams.from_dict({"logit_bias": {key: 2}})


def test_the_biases_of_texts_that_share_a_token_add_up(codec):
    x, y, z = codec.encode_inside("xyz")
    body = {"logit_bias": [["xy", 1], ["yz", 2], ["z", False], [x, 4]]}
    expected = {x: 5, y: 3, z: -math.inf}
    assert SamplingParams.from_dict(body, tokenizer=codec).logit_bias == expected
    for bad in "1", True, None, 10**400, math.nan:
        with pytest.raises((ValueError, TypeError), match="logit_bias"):
            SamplingParams.from_dict({"logit_bias": {"xy": bad, "yx": 1}}, tokenizer=codec)


def think(codec, prompt, budget, *, begun=(), closing="", steps=12):
    """What a model writes that always wants an "x", after the tokens `begun`."""
    markers = ThinkingMarkers(codec, "<think>", "</think>", closing)
    runner = Runner(len(codec.tokenizer), **markers.runner_options)
    params = markers.applied_to(SamplingParams(temperature=0, thinking_token_budget=budget))
    runner.add_request("a", codec.encode(prompt), params, list(begun))
    logits = torch.zeros(1, runner.vocab_size).index_fill(1, torch.tensor([ord("x")]), 1)
    for _ in range(steps):
        runner.step(["a"], logits)
    return codec.spell(runner.output_token_ids("a")).decode().rstrip("x")


@pytest.mark.parametrize("added", [(), ("<think>", "</think>")], ids=["text", "tokens"])
@pytest.mark.parametrize(
    ("prompt", "budget", "expected"),
    [
        ("Reply: <think>", 0, "</think>"),
        ("<think>", 2, "xx</think>"),
        ("Reply: <think>aa", 3, "x</think>"),
        ("<think>Easy. </think>\nThe capital of France is", 0, ""),
        ("<think>a</think> <think>\n", 0, "</think>"),
        ("No thinking", 0, ""),
    ],
)
def test_a_budget_finds_its_markers_however_they_are_spelled(kind, added, prompt, budget, expected):
    codec = Codec.of(kind(*added))
    assert bool(ThinkingMarkers(codec, "<think>", "</think>").runner_options) == bool(added)
    if added and "aa" in prompt and kind is small_tokenizers.sentencepiece:
        budget += 1  # This tokenizer puts a space after an added token.
    assert think(codec, prompt, budget) == expected


def test_forcing_goes_on_from_what_the_model_has_begun_in_any_tokens(codec):
    closing = "Done 🦊"
    whole = (closing + "</think>").encode()
    for size in range(len(whole) + 1):
        got = think(codec, "a <think>", size, begun=whole[:size], closing=closing, steps=20)
        assert got == whole.decode()


def test_a_closing_text_that_would_reopen_the_thinking_is_refused(codec):
    with pytest.raises(ValueError, match="cannot contain the start marker"):
        ThinkingMarkers(codec, "<think>", "</think>", "no more <think>")
