"""Generating with a watermark, and `samedraw detect`."""

import json

import pytest

from samedraw import Watermark

KEY = 0x1D2C5680A1B3F7E5
SECOND_KEY = 0x6B231E500C168403
LETTERS = ",".join(map(str, range(97, 123)))


@pytest.fixture
def key_file(tmp_path):
    def write(content, encoding="utf-8"):
        (tmp_path / "key").write_text(content, encoding)
        return "--watermark-key-file", tmp_path / "key"

    return write


def generating(tiny):
    return "generate", tiny.folder, "ab", "--seed", 1, "--temp", 2, "--allowed-token-ids", LETTERS


@pytest.mark.parametrize(("scheme", "key"), [("vllm", f"{KEY}\n"), ("sglang", f"{KEY:X}")])
def test_generated_text_is_detected_from_its_ids_and_from_its_text(
    cli, tiny, tmp_path, key_file, scheme, key
):
    flags = *key_file(key), "--watermark-scheme", scheme, "--watermark-context-width", 3
    printed = cli.text(*generating(tiny), *flags, "--json")
    (marked,), (bare,) = json.loads(printed), cli.json(*generating(tiny))
    assert cli.json(*generating(tiny), *flags, "--no-watermark")[0]["text"] == bare["text"]
    assert cli.json(*generating(tiny), *flags, "--drafts", 3)[0]["text"] == marked["text"]

    (tmp_path / "out.json").write_text(printed)
    args = "detect", tiny.folder, marked["text"], bare["text"], "--file", tmp_path / "out.json"
    found, table = cli.json(*args, *flags), cli.text(*args, *flags)
    assert [result["watermarked"] for result in found] == [True, False, True]
    watermark = Watermark(key=KEY, scheme=scheme, context_width=3)
    expected = watermark.detect(marked["token_ids"], marked["prompt_token_ids"])._asdict()
    assert found[2] == {"id": "1", "num_tokens": 64, **expected, "watermarked": True}
    assert ["not found" in line for line in table.splitlines()[2:5]] == [False, True, False]
    assert not any(r["watermarked"] for r in cli.json(*args, *flags, "--threshold", 1e-200))
    shown = printed + table + cli.text(*generating(tiny), *flags)
    assert str(KEY) not in shown
    assert f"{KEY:x}" not in shown.lower()


def test_a_text_file_gets_one_verdict(cli, tiny, tmp_path, key_file):
    essay = "A title\n\nThe first line.\nAnd the second."
    (tmp_path / "essay.txt").write_text(essay + "\n")
    args = "detect", tiny.folder, *key_file(str(KEY))
    (found,) = cli.json(*args, "--file", tmp_path / "essay.txt")
    assert [found] == cli.json(*args, essay)
    assert found["num_tokens"] == len(essay)


def test_a_records_prompt_may_be_text(cli, tiny, tmp_path, key_file):
    (tmp_path / "in.jsonl").write_text('{"prompt": "ab", "text": "cdefgh"}')
    flags = *key_file("7"), "--watermark-scheme", "sglang", "--file", tmp_path / "in.jsonl"
    expected = Watermark(key=7, scheme="sglang").detect(list(b"cdefgh"), list(b"ab"))
    assert cli.json("detect", tiny.folder, *flags)[0]["score"] == expected.score


def test_two_ranks_mark_as_one_does(cli, tiny, key_file):
    args = *generating(tiny), "cd", "--max-tokens", 12
    marked = cli.json(*args, *key_file(str(KEY)))
    assert cli.json(*args, *key_file(str(KEY)), "--dp", 2) == marked != cli.json(*args)


def test_ids_need_no_tokenizer_and_a_key_may_be_saved_in_any_encoding(cli, tmp_path, key_file):
    (tmp_path / "ids.jsonl").write_text('{"id": "x", "token_ids": [5, 6.0, 7]}')
    args = "detect", tmp_path / "no model", "--file", tmp_path / "ids.jsonl"
    (found,) = cli.json(*args, *key_file(f" 0x{KEY:x}\r\n", "utf-16"))
    assert (found["id"], found["score"]) == ("x", Watermark(key=KEY).detect([5, 6, 7]).score)


def test_a_greedy_request_is_refused_unless_it_opts_out(cli, tiny, key_file):
    args = "generate", tiny.folder, "a", "--temp", 0, "--max-tokens", 4
    assert "greedy completion cannot carry a watermark" in cli.error(*args, *key_file("1"))
    (got,) = cli.json(*args, *key_file("1"), "--no-watermark")
    assert got["text"] == cli.json(*args)[0]["text"]


@pytest.mark.parametrize("scheme", ["vllm", "sglang"])
def test_completions_that_one_key_makes_equal_are_refused(cli, tiny, key_file, scheme):
    args = *generating(tiny), "-n", 8, *key_file("1"), "--watermark-scheme", scheme
    assert "prompt 1: n is above 1" in cli.error(*args)
    assert len({c["text"] for c in cli.json(*args, "--no-watermark", "--max-tokens", 8)}) == 8


@pytest.mark.parametrize("scheme", ["vllm", "sglang"])
def test_two_keys_mark_and_are_detected_and_neither_is_shown(cli, tiny, tmp_path, key_file, scheme):
    flags = *key_file(hex(KEY)), "--watermark-scheme", scheme, "--watermark-alpha", 0.25
    watermark = {"key": KEY, "scheme": scheme, "alpha": 0.25}
    if scheme == "sglang":
        (tmp_path / "second").write_text(f"{SECOND_KEY:x}")
        flags += "--watermark-second-key-file", tmp_path / "second"
        flags += "--watermark-max-probability", 0.99
        watermark["second_key"] = SECOND_KEY
    n = 3 if scheme == "vllm" else 1
    printed = cli.text(*generating(tiny), *flags, "-n", n, "--json")
    (tmp_path / "out.json").write_text(printed)
    found = cli.json("detect", tiny.folder, "--file", tmp_path / "out.json", *flags)
    texts = {(*c["token_ids"],): c["prompt_token_ids"] for c in json.loads(printed)}
    assert [result["watermarked"] for result in found] == [True] * n
    assert [result["score"] for result in found] == [
        Watermark(**watermark).detect(*text).score for text in texts.items()
    ]
    shown = (printed + json.dumps(found) + cli.text(*generating(tiny), *flags)).lower()
    assert not [key for key in (KEY, SECOND_KEY) if str(key) in shown or f"{key:x}" in shown]


def test_mistakes_are_named_without_the_key(cli, tiny, tmp_path, key_file):
    def refused(cause, *args):
        message = cli.error(*args)
        assert cause in message
        assert str(KEY)[:8] not in message

    generate, detect = ("generate", tiny.folder, "a"), ("detect", tiny.folder, "a")
    refused("a watermark needs --watermark-key-file", *generate, "--watermark")
    refused("scheme needs --watermark-key-file", *generate, "--watermark-scheme", "vllm")
    refused("detect needs --watermark-key-file", *detect)
    refused("must name a text file", *detect, "--watermark-key-file", KEY)
    refused("unknown argument '--key'", *generate, f"--key={KEY}")
    second = *key_file("1"), "--watermark-second-key-file", KEY
    refused("a second key needs --watermark-scheme sglang", *detect, *second)
    refused("second-key-file must name", *detect, *second, "--watermark-scheme", "sglang")
    refused("alpha", *detect, *key_file("1"), "--watermark-alpha", KEY)
    for flag in "--watermark-key", "--watermark", "--watermark-second-key":
        refused("key goes in a file", *generate, f"{flag}={KEY}")
    refused("must hold a decimal integer", *detect, *key_file(f"key={KEY}"))
    refused("up to 16 hexadecimal", *detect, *key_file(str(KEY)), "--watermark-scheme", "sglang")
    refused("an integer in [0, 2^64)", *detect, *key_file(f"{KEY}0"))
    refused("context_width must be in", *detect, *key_file("1"), "--watermark-context-width", KEY)
    refused("--threshold must be between", *detect, *key_file("1"), "--threshold", 1)
    refused("no text", *detect[:2], *key_file("1"))
    for record, cause in ('{"prompt": "a"}', "expected token_ids"), ('{"token_ids": [-3]}', "-3"):
        (tmp_path / "in.jsonl").write_text(record)
        refused(cause, *detect, *key_file("1"), "--file", tmp_path / "in.jsonl")
