import copy
import json
import math
import re
import shutil
from collections import Counter
from unittest import mock

import pytest
import torch

from samedraw import Runner, SamplingParams, derive_seed, sample
from samedraw.cli.drafts import look_up_drafts
from samedraw.cli.model import CachedSequence


def force(text):
    return "--trace-decode-token-ids=" + ",".join(map(str, text.encode()))


@pytest.fixture
def generate(cli, tiny):
    return lambda *args: cli.json("generate", tiny.folder, *args)


def test_greedy_tokens_and_logprobs_are_the_models(generate, tiny):
    (got,) = generate("Hello", "--temperature", 0, "--max-tokens", 8, "--logprobs", 2)
    expected = tiny.logits([*b"Hello", *got["token_ids"]])[4:-1].log_softmax(dim=1).topk(2)
    assert got["token_ids"] == expected.indices[:, 0].tolist()
    values = [[pair["logprob"] for pair in entry["top"]] for entry in got["logprobs"]]
    torch.testing.assert_close(torch.tensor(values), expected.values.float(), atol=1e-4, rtol=0)
    assert (len(got["token_ids"]), got["finish_reason"]) == (8, "length")


def test_seeded_tokens_are_the_librarys(generate, tiny):
    (got,) = generate("Hi", "--seed", 5, "--top_p", 0.9, "--dry-multiplier", 1, "--max-tokens", 6)
    params, output = SamplingParams(seed=5, top_p=0.9, dry_multiplier=1), []
    for _ in range(6):
        row = tiny.logits([*b"Hi", *output])[-1:].float()
        output += sample(row, params, [list(b"Hi")], [output]).tolists().sampled_token_ids[0]
    assert got["token_ids"] == output


def test_the_seed_shown_repeats_each_of_n_completions(generate):
    first, second = generate("Hi", "-n", 2, "--max-tokens", 12)
    assert (second["index"], second["params"]["seed"]) == (
        1,
        derive_seed(first["params"]["seed"], 1),
    )
    (again,) = generate("Hi", "--seed", second["params"]["seed"], "--max-tokens", 12)
    assert again["token_ids"] == second["token_ids"]


@pytest.mark.parametrize(("error", "status"), [(KeyboardInterrupt, 130), (MemoryError, 1)])
@pytest.mark.parametrize("command", ["generate", "score", "explain"])
def test_what_had_finished_is_printed_when_a_run_is_cut_short(
    cli, tiny, monkeypatch, command, error, status
):
    flags = {"generate": ("--batch-size", 1, "--max-tokens", 2), "score": (), "explain": ()}[
        command
    ]
    args = (command, tiny.folder, "aa", "bb", "~~", *flags, "--temperature", 0)
    expected, feed = cli.json(*args), CachedSequence.feed

    def feed_until_the_third(sequence, token_ids, **options):
        if token_ids == [ord("~")]:
            raise error
        return feed(sequence, token_ids, **options)

    monkeypatch.setattr(CachedSequence, "feed", feed_until_the_third)
    got, out, _ = cli.run(*args, "--json")
    assert (got, json.loads(out)) == (status, expected[:2])
    assert " 2 ─" in cli.run(*args)[1]


def test_one_seed_for_many_prompts_gives_each_answer_its_share(generate):
    even = ("--allowed-token-ids", "97,98,99,100", "--temperature", 1e6, "--max-tokens", 1)
    answers = Counter(c["text"] for c in generate(*["a", "b"] * 100, "--seed", 1, *even))
    assert answers.keys() == set("abcd")
    assert min(answers.values()) > 30


def test_a_shared_seed_is_spread_and_a_lines_own_is_used_as_it_is(generate, tmp_path):
    lines = [{"n": 2}, {"seed": 7}, {}, {"sampling_seed": 7, "n": 2, "prompt": ["a", "b"]}]
    (tmp_path / "in.jsonl").write_text("\n".join(json.dumps({"prompt": "a"} | x) for x in lines))
    got = generate("--prompts", tmp_path / "in.jsonl", "--seed", 1, "--max-tokens", 1)
    assert [c["params"]["seed"] for c in got] == [
        *(1, derive_seed(1, 1), 7, derive_seed(1, 3)),
        *(7, derive_seed(7, 1), derive_seed(7, 2), derive_seed(7, 3)),
    ]


def test_the_controls_that_are_tied_to_a_position_are_flags(generate):
    flags = ("--logit-bias", "97=90,98=60,257=120", "--temp", 0, "--begin-suppress-tokens", 97)
    (got,) = generate("xy", *flags, "--min-length", 5)
    assert got["token_ids"] == [98, 97, 97, 257]
    (got,) = generate("x", *flags, "--min-length", 70, "--forced-bos-token-id", 99)
    assert bytes(got["token_ids"]) == b"cb" + b"a" * 67
    flags = ("--logit-bias", "97=90", "--temp", 0)
    (got,) = generate("x", *flags, "--forced-eos-token-id", 257, "--max-tokens", 3)
    assert (got["token_ids"], got["finish_reason"]) == ([97, 97, 257], "stop")
    (got,) = generate("x", *flags, "--exponential-decay-length-penalty", "2,1e6")
    assert got["token_ids"] == [97, 97, 97, 257]


def test_the_controls_of_thinking_are_flags(cli, generate, tiny):
    markers = ("--think-start", "<s>", "--think-end", "</s>", "--ignore-eos")
    loop = "--repetition-detection", "max_pattern_size=1,min_count=3,end_thinking=true"
    (got,) = generate("<s>", *markers, *loop, "--logit-bias", "97=90", "--temp", 0)
    assert got["token_ids"] == [97, 97, 97, 257, 97, 97, 97]
    assert got["finish_reason"] == "repetition"
    inside = "--thinking-params", "top_k=3,temperature=.5"
    got = cli.json("explain", tiny.folder, "<s>", "<s></s>", *markers, "--top-k", 1, *inside)
    assert [one["stages"][-1]["num_kept"] for one in got] == [3, 1]
    for name, flags in ("end_thinking", loop), ("thinking_params", inside):
        args = "generate", tiny.folder, "a", *flags
        assert f"{name} needs --think-start" in cli.error(*args)
        as_text = "--think-start", "[[", "--think-end", "]]"
        assert f"{name} needs thinking markers that are each" in cli.error(*args, *as_text)


def test_a_nan_fails_its_request_unless_it_is_masked(cli, generate, tiny, tmp_path):
    shutil.copytree(tiny.folder, tmp_path / "nan")
    broken = copy.deepcopy(tiny.model)
    broken.lm_head.weight.data[0] = math.nan
    broken.save_pretrained(tmp_path / "nan")
    args = "generate", tmp_path / "nan", "--temp", 0, "--max-tokens", 2, "a"
    status, _, error = cli.run(*args)
    assert (status, "NaN" in error) == (1, True)
    (expected,) = generate(*args[2:], "--suppress-tokens", 0)
    (tmp_path / "p.json").write_text('{"remove_invalid_values": true}')
    for flags in ("--on-nan", "mask"), ("--params", tmp_path / "p.json"):
        (got,) = cli.json(*args, *flags)
        assert (got["token_ids"], got["num_nans"]) == (expected["token_ids"], 2)
    assert "needs --on-nan mask" in cli.error(*args, *flags, "--on-nan", "fail")

    status, out, error = cli.run(*args, "bc", "--prompt-logprobs", 0, "--max-tokens", 0, "--json")
    assert (status, json.loads(out)[1]["finish_reason"]) == (1, "error")
    assert re.search("prompt 2: .*NaN", error)
    for labels in (), ("--label", "c"):
        scoring = "score", tmp_path / "nan", "ab", *labels
        status, _, error = cli.run(*scoring, "--json")
        assert (status, "prompt 1: the model gave a NaN" in error) == (1, True)
    (got,) = cli.json(*scoring, "--on-nan", "mask")
    expected = tiny.logits(b"ab")[-1, 1:].log_softmax(0)[ord("c") - 1]
    assert got["labels"][0]["logprob"] == pytest.approx(float(expected), abs=1e-4)


def test_the_batch_size_changes_nothing(generate):
    args = ("a", "bb", "ccc", "--seed", 1, "--max-tokens", 6, "--logprobs", 1)
    assert generate(*args, "--batch-size", 2) == generate(*args)


def test_a_line_overrides_flags_which_override_the_parameter_file(generate, tmp_path):
    (tmp_path / "p.json").write_text('{"top_k": 1, "top_p": 0.25, "max_new_tokens": 2}')
    (tmp_path / "in.jsonl").write_text('{"prompt": "a"}\n{"id": "x", "prompt": "b", "top_k": 3}')
    args = ("--params", tmp_path / "p.json", "--prompts", tmp_path / "in.jsonl")
    got = generate(*args, "--top-k", 2, "--seed", 1)
    shared = {"top_p": 0.25, "max_tokens": 2, "seed": 1}
    assert [(c["id"], c["params"]) for c in got] == [
        ("1", shared | {"top_k": 2}),
        ("x", shared | {"top_k": 3, "seed": derive_seed(1, 1)}),
    ]


@pytest.mark.parametrize(
    ("args", "text", "num_tokens"),
    [
        (["--stop", "cd"], "é ab", 7),
        (["--stop", "d", "--stop", "b"], "é a", 5),
        (["--stop", "é"], "", 2),
        (["--stop", r"\n"], "é abcd", 8),
        (["--stop", "a", "--min-tokens", 5], "é abcd\n", 9),
        (["--stop-token-ids", ord("c")], "é ab", 6),
    ],
)
def test_text_ends_before_the_first_stop(generate, args, text, num_tokens):
    (got,) = generate("x", force("é abcd\nab"), "--logprobs", 0, *args)
    assert (got["text"], got["finish_reason"]) == (text, "stop")
    assert len(got["token_ids"]) == len(got["logprobs"]) == num_tokens


def test_a_bad_word_is_never_completed(generate):
    args = (
        "x",
        "--allowed-token-ids",
        "97,98",
        "--temperature",
        50,
        "--seed",
        1,
        "--max-tokens",
        30,
    )
    assert "aa" in generate(*args)[0]["text"]
    assert "aa" not in generate(*args, "--bad-words", "aa")[0]["text"]


def test_breakers_as_text_become_ids(generate):
    args = ("--dry-multiplier", 1, "--dry-sequence-breakers", r"\n", "--dry-sequence-breakers", ":")
    assert generate("x", *args, "--max-tokens", 1)[0]["params"]["dry_breaker_ids"] == [10, 58]


def test_the_thinking_budget_forces_the_closing_phrase(generate):
    markers = ("--think-start", "(", "--think-end", ")", "--think-closing", "ok")
    args = ("--thinking-token-budget", 3, "--logit-bias", "97=100", "--max-tokens", 8)
    assert generate("x(", *markers, *args)[0]["text"] == "aaaok)aa"


def test_prompt_logprobs_span_chunks_and_are_the_models(generate, tiny):
    prompt = "The quick brown fox. " * 26
    (got,) = generate(prompt, "--prompt-logprobs", 0, "--max-tokens", 1)
    ids = torch.tensor(list(prompt.encode()))
    expected = tiny.logits(ids.tolist())[:-1].log_softmax(dim=1).gather(1, ids[1:, None])
    assert got["prompt_logprobs"][0] is None
    values = [entry["logprob"] for entry in got["prompt_logprobs"][1:]]
    assert values == pytest.approx(expected.flatten().tolist(), abs=1e-3)


def test_drafts_save_steps_and_change_no_token(cli, tiny, generate):
    args = ("abab", "xyz", "--allowed-token-ids", "97,98", "--seed", 3, "--max-tokens", 40)
    assert generate(*args, "--drafts", 3) == generate(*args)
    assert "from drafts" in cli.text("generate", tiny.folder, *args, "--drafts", 3)


def test_a_model_that_drafts_for_itself_has_every_draft_accepted(cli, tiny, generate):
    args = ("abab", "--seed", 3, "--max-tokens", 20, "--ignore-eos", "--frequency-penalty", 1)
    drafting = ("--drafts", 3, "--draft-model", tiny.folder)
    assert generate(*args, *drafting) == generate(*args)
    assert "15 from drafts" in cli.text("generate", tiny.folder, *args, *drafting)


def test_another_draft_model_gives_its_own_drafts_and_changes_no_token(
    tiny, generate, tmp_path, monkeypatch
):
    other = copy.deepcopy(tiny.model)
    other.lm_head.weight.data *= 0.5
    other.config.max_position_embeddings = 30  # It stops drafting there.
    shutil.copytree(tiny.folder, tmp_path, dirs_exist_ok=True)
    other.save_pretrained(tmp_path)
    propose, histories = Runner.propose, []

    def checked(runner, req_ids, logits, drafts, **options):
        histories.append([*b"abab", *runner.output_token_ids(req_ids[0]), *drafts[0].tolist()])
        expected = 0.5 * tiny.logits(histories[-1])[-1:].float()
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
        return propose(runner, req_ids, logits, drafts, **options)

    monkeypatch.setattr(Runner, "propose", checked)
    args = ("abab", "--seed", 3, "--max-tokens", 40, "--ignore-eos")
    (got,) = generate(*args, "--drafts", 3, "--draft-model", tmp_path)
    assert [got] == generate(*args)
    text = [*b"abab", *got["token_ids"]]
    assert {history == text[: len(history)] for history in histories} == {True, False}
    assert max(map(len, histories)) == 30


def test_a_draft_model_needs_drafts_and_the_same_vocabulary(cli, tiny, tiny_spaced):
    args = ("generate", tiny.folder, "a", "--draft-model", tiny_spaced.folder)
    assert "needs --drafts" in cli.error(*args)
    assert "does not have the vocabulary" in cli.error(*args, "--drafts", 2)


def test_a_batch_processor_changes_the_targets_rows_and_the_drafters(cli, tiny, generate):
    args = ("ab", "--temperature", 0, "--max-tokens", 8, "--batch-processor", "torch:neg")
    text = [*b"ab"]
    for _ in range(8):
        text.append(tiny.logits(text)[-1].argmin().item())
    assert generate(*args)[0]["token_ids"] == text[2:]
    with mock.patch.object(Runner, "step", autospec=True, side_effect=Runner.step) as step:
        (drafted,) = generate(*args, "--drafts", 3, "--draft-model", tiny.folder)
    assert (drafted["token_ids"], step.call_count) == (text[2:], 2)
    for name, cause in ("torch:pi", "expected a function"), ("torch:nge", "no attribute 'nge'"):
        assert cause in cli.error("generate", tiny.folder, "a", "--batch-processor", name)


def test_drafts_come_from_the_latest_longest_match():
    assert look_up_drafts([1, 2, 3, 9, 2, 4, 1, 2], 2) == [3, 9]
    assert look_up_drafts([1, 5, 1, 6, 1], 4) == [6, 1]
    assert look_up_drafts([1, 2, 3], 4) == []


def test_generation_ends_at_the_models_context(generate):
    (got,) = generate("a" * 637, "--allowed-token-ids", 97, "--drafts", 8)
    assert (got["text"], got["finish_reason"]) == ("aaa", "length")


def test_chat_and_empty_prompts_become_the_right_ids(generate):
    (chat,) = generate("Hi", "--system", "S", "--max-tokens", 1)
    assert bytes(chat["prompt_token_ids"]) == b"[system]S[user]Hi[assistant]"
    assert generate("", "--max-tokens", 1)[0]["prompt_token_ids"] == [256]


def test_json_spells_minus_infinity_as_a_number(generate):
    args = (
        "--logit-bias",
        "5=-inf",
        "--logprob-token-ids",
        5,
        "--logprobs-mode",
        "processed_logprobs",
    )
    (got,) = generate("x", *args, "--max-tokens", 1)
    assert got["logprobs"][0]["named"][0]["logprob"] == got["params"]["logit_bias"]["5"] == -9999.0


def test_control_characters_never_reach_the_terminal(cli, tiny):
    args = ("\x07bell[red]", force("\x1b[2J\r\u202e\x9b"), "--max-tokens", 10, "--logprobs", 20)
    shown = cli.text("generate", tiny.folder, *args, "--prompt-logprobs", 1)
    assert r"\x1b[2J\r\u202e\x9b" in shown
    assert r"\x07bell[red]" in shown
    assert shown.replace("\n", "").isprintable()


def test_the_table_shows_each_token_with_its_logprob(cli, tiny, generate):
    args = ("x", force("a"), "--max-tokens", 1, "--logprobs", 1, "--return-entropy")
    (entry,) = generate(*args)[0]["logprobs"]
    rows = [line.split() for line in cli.text("generate", tiny.folder, *args).splitlines()]
    (row,) = (row for row in rows if row[:2] == ['"a"', "97"])
    assert float(row[2]) == pytest.approx(entry["logprob"], abs=1e-4)
    assert (int(row[4]), float(row[5])) == (
        entry["rank"],
        pytest.approx(entry["entropy"], abs=1e-3),
    )


def test_a_failed_request_is_reported_and_the_others_finish(cli, tiny, tmp_path):
    lines = [
        {"prompt": "a", "allowed_token_ids": [1], "logit_bias": {1: -math.inf}},
        {"prompt": "b"},
    ]
    path = tmp_path / "in.jsonl"
    path.write_text("\n".join(map(json.dumps, lines)))
    args = ("--prompts", path, "--max-tokens", 2, "--ignore-eos", "--json")
    status, out, err = cli.run("generate", tiny.folder, *args)
    assert status == 1
    assert [c["finish_reason"] for c in json.loads(out)] == ["error", "length"]
    assert err.startswith(f"samedraw: error: {path}, line 1: ")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "no prompt"),
        (["x", "--top-p", 2], "top_p"),
        (["x", "--top-k", "many"], "--top-k"),
        (["x", "--filter-order", "top_k,top_q"], "top_q"),
        (["x", "--allowed-token-ids", 258], "258"),
        (["x", "--thinking-token-budget", 3], "--think-start"),
        (["x", "--think-start", "("], "--think-end"),
        (["x", "--dp", 0], "--dp"),
        (["x", "--device", "gpu"], "--device must be"),
        (["x", "--device", "cuda:99"], "cuda:99"),
        (["x", "--stop", ""], "stop must be"),
        (["x", "--temprature", 1], "did you mean --temperature"),
        (["x" * 640], "640 tokens"),
        (["\udcff"], "not valid Unicode"),
        (["--prompts", "missing.jsonl"], "cannot read missing.jsonl"),
    ],
)
def test_bad_input_gets_one_line_that_names_it(cli, tiny, args, message):
    assert message in cli.error("generate", tiny.folder, *args)


def test_what_is_not_a_language_model_is_refused(cli, tiny_classifier, tmp_path):
    assert "no config.json" in cli.error("generate", tmp_path, "x")
    assert "is a classifier" in cli.error("generate", tiny_classifier.folder, "x")
