"""Request bodies in prompt and parameter files: each field is applied, refused or irrelevant."""

import json
import re
import sys

import pytest

from samedraw.cli import settings
from samedraw.fields import FIELDS
from samedraw.request_body import names as body_names
from samedraw.text import Codec

USER = {"role": "user", "content": "Hi"}
CHAT = {"prompt": None, "messages": [USER]}
TOOL = {"name": "weather", "parameters": {"type": "object"}}
CALL = {"type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
SCHEMA = {"enum": [[1], [2]]}


def says(text):
    return {"trace_decode_token_ids": list(text.encode()), "max_tokens": len(text.encode())}


@pytest.fixture
def command(tiny_spaced, tmp_path):
    """The arguments that run some lines, over some flags, over a parameter file."""

    def arguments(*lines, flags=(), file=None, name="generate"):
        (tmp_path / "in.jsonl").write_text(
            "\n".join(json.dumps({"prompt": "Hi"} | x) for x in lines)
        )
        (tmp_path / "p.json").write_text(json.dumps({"max_tokens": 3, "seed": 1} | (file or {})))
        params = () if name == "score" else ("--params", tmp_path / "p.json")
        return name, tiny_spaced.folder, "--prompts", tmp_path / "in.jsonl", *params, *flags

    return arguments


@pytest.fixture
def run(cli, command, tiny_spaced):
    def completions(*lines, **options):
        got = cli.json(*command(*lines, **options))
        decode = tiny_spaced.tokenizer.decode
        return [c | {"sent": decode(c.get("prompt_token_ids") or c["token_ids"])} for c in got]

    return completions


# For each field that the command applies: a body with it, a key of the result, and its value.
APPLIED = {
    "prompt": ({"prompt": "Answer"}, "sent", "<s> Answer"),
    "text": ({"prompt": None, "text": "Answer"}, "sent", "<s> Answer"),
    "input_ids": ({"prompt": None, "input_ids": [97]}, "sent", "a"),
    "no_stop_trim": (says("abc") | {"stop": "b", "no_stop_trim": True}, "text", "ab"),
    "remove_invalid_values": ({"remove_invalid_values": False}, "error", None),
    "messages": (CHAT, "sent", "[user]Hi</s> [assistant]"),
    "input": ({"prompt": None, "input": "Hi"}, "sent", "[user]Hi</s> [assistant]"),
    "instructions": ({"instructions": "S"}, "sent", "[system]S</s> [user]Hi</s> [assistant]"),
    "add_generation_prompt": (CHAT | {"add_generation_prompt": False}, "sent", "[user]Hi</s>"),
    "add_special_tokens": ({"add_special_tokens": False}, "sent", "Hi"),
    "chat_template": (CHAT | {"chat_template": "{{ messages[0].content }}!"}, "sent", "Hi!"),
    "chat_template_kwargs": (
        CHAT | {"chat_template_kwargs": {"mood": "calm"}},
        "sent",
        "[user]Hi</s> [assistant]calm",
    ),
    "continue_final_message": (
        {
            "prompt": None,
            "messages": [USER, {"role": "assistant", "content": "Well,"}],
            "continue_final_message": True,
        },
        "sent",
        "[user]Hi</s> [assistant]Well,",
    ),
    "documents": (
        CHAT | {"documents": [{"text": "D"}]},
        "sent",
        "[documents]D[user]Hi</s> [assistant]",
    ),
    "tools": (
        CHAT | {"tools": [{"type": "function", "function": TOOL}]},
        "sent",
        "[tools]weather[user]Hi</s> [assistant]",
    ),
    "functions": (CHAT | {"functions": [TOOL]}, "sent", "[tools]weather[user]Hi</s> [assistant]"),
    "reasoning": (CHAT | {"reasoning": {"effort": "low"}}, "sent", "[user]Hi</s> [assistant]low"),
    "reasoning_effort": (CHAT | {"reasoning_effort": "low"}, "sent", "[user]Hi</s> [assistant]low"),
    "truncate_prompt_tokens": ({"prompt": "xyz", "truncate_prompt_tokens": 2}, "sent", "yz"),
    "truncation_side": ({"truncate_prompt_tokens": 1, "truncation_side": "right"}, "sent", "<s>"),
    "max_length": (says("abcdef") | {"max_tokens": None, "max_length": 7}, "text", "abcde"),
    "stop": (says("abc") | {"stop": "b"}, "text", "a"),
    "stop_strings": (says("abc") | {"stop_strings": '["c", "b"]'}, "text", "a"),
    "include_stop_str_in_output": (
        says("abc") | {"stop": "b", "include_stop_str_in_output": True},
        "text",
        "ab",
    ),
    "skip_special_tokens": (
        {"logit_bias": {"<|tool|>": 100}, "max_tokens": 1, "skip_special_tokens": False},
        "text",
        "<|tool|>",
    ),
    **{name: ({name: 3}, "index", 2) for name in body_names.COMPLETIONS},
    "best_of": ({"n": 2, "best_of": 2}, "index", 1),
    **{
        name: ({name: value, "max_tokens": 9}, "text", "[2]")
        for name, value in {
            "json_schema": {"const": [2]},
            "guided_json": json.dumps({"const": [2]}),
            "structured_outputs": {"json": {"const": [2]}},
            "response_format": {"type": "json_schema", "json_schema": {"schema": {"const": [2]}}},
        }.items()
    },
}
NOT_THE_SAMPLERS = [*body_names.FOR_THE_ENGINE.split(), *body_names.REFUSED]


@pytest.mark.parametrize("envelope", [None, "extra_body"])
def test_fields_that_are_applied_do_what_they_say(run, envelope):
    pytest.importorskip("xgrammar")
    lines = []
    for name, (body, _, _) in APPLIED.items():
        moved = {name: None, envelope: {name: body[name]}} if envelope else {}
        lines.append({"id": name} | body | moved)
    got = {completion["id"]: completion for completion in run(*lines)}
    assert {name: got[name][key] for name, (_, key, _) in APPLIED.items()} == {
        name: expected for name, (_, _, expected) in APPLIED.items()
    }


def test_every_other_field_that_could_matter_is_refused_by_name(tiny_spaced):
    codec = Codec.of(tiny_spaced.tokenizer)
    for name in set(NOT_THE_SAMPLERS) - {*APPLIED, *FIELDS, *body_names.TENSOR_OUTPUTS}:
        shown = "" if name == "watermarking_config" else "=7"  # That one holds a key.
        with pytest.raises(ValueError, match=f"^{name}{shown} cannot be honoured"):
            settings.Settings.read({"json_schema": SCHEMA, "extra_body": {name: 7}}, codec)


def test_the_irrelevant_fields_change_nothing(run):
    names = " ".join(body_names.IRRELEVANT.values()).split()
    names += [*body_names.TENSOR_OUTPUTS, "guided_whitespace_pattern"]  # There is no schema.
    assert run(dict.fromkeys(names, 7)) == run({})


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ({"tools": [TOOL]}, "tools=.* give messages, or --chat"),
        ({"continue_final_message": True}, "continue_final_message=.* give messages"),
        (CHAT | {"tools": [TOOL], "chat_template": "x"}, "template leaves tools out"),
        (CHAT | {"chat_template": "{{ raise_exception('no') }}"}, "chat template failed: no"),
        (CHAT | {"continue_final_message": True, "add_generation_prompt": True}, "not compatible"),
        (CHAT | {"chat_template_kwargs": "calm"}, "chat_template_kwargs must be an object"),
        ({"prompt": None, "messages": [{"role": "user", "content": None}]}, "content must be text"),
        ({"prompt": [97], "instructions": "S"}, "instructions cannot be added"),
        (CHAT | {"reasoning": {"max_tokens": 9}}, "takes only its effort"),
        ({"add_special_tokens": "no"}, "add_special_tokens must be true or false"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens must be"),
        ({"max_length": 2}, "max_length=2 .* the prompt has 2 tokens"),
        ({"max_tokens": 0}, "without echo"),
        ({"prompt": [1, "a"]}, "prompt must be text or a list of token ids, or a list of those"),
        ({"prompt": None, "prompt_token_ids": ["97"]}, "prompt_token_ids must be a list of token"),
        ({"n": 2, "n_cmpl": 3}, "n is given twice"),
        ({"dry_multiplier": 1, "dry_sequence_breakers": ["[THINK]"]}, "is 7 tokens"),
        ({"json_schema": {"type": "strang"}}, "schema cannot be compiled: .*strang"),
        ({"json_schema": SCHEMA, "ignore_eos": True}, "ignore_eos=True cannot be honoured"),
        ({"structured_outputs": {"regex": "a+"}}, "takes json or json_object"),
        ({"response_format": {"type": "yaml"}}, "its type must be"),
    ],
)
def test_a_field_that_cannot_apply_is_refused_with_its_line(cli, command, line, message):
    if "json_schema" in line:
        pytest.importorskip("xgrammar")
    assert re.search(f"line 2: .*{message}", cli.error(*command({}, line)))


def test_a_shared_option_of_the_template_needs_some_chat(cli, command, run):
    file = {"chat_template_kwargs": {"mood": "calm"}}
    assert [c["sent"][-4:] for c in run({}, CHAT, file=file)] == ["> Hi", "calm"]
    assert "give messages" in cli.error(*command({}, file=file))


def test_text_fields_in_an_envelope_are_applied(run):
    body = {"logit_bias": {" Paris": 100, " B": 50}, "max_tokens": 1}
    got = run(body, body | {"extra_body": {"bad_words": ["Paris"]}})
    assert [completion["text"] for completion in got] == [" Paris", " B"]


def test_a_batch_of_prompts_is_a_request_for_each(run):
    got = run({"prompt": [[97], [98, 99]]}, {"id": "t", "prompt": ["a", "b"]}, {"prompt": [[97]]})
    assert [(c["id"], c["prompt"]) for c in got] == [
        ("1.1", [97]),
        ("1.2", [98, 99]),
        ("t.1", "a"),
        ("t.2", "b"),
        ("3", [97]),
    ]


def test_a_message_that_only_calls_a_tool_reaches_the_template(run):
    messages = [USER, {"role": "assistant", "content": None, "tool_calls": [CALL]}]
    messages.append({"role": "tool", "tool_call_id": "1", "content": "Sun"})
    (got,) = run({"prompt": None, "messages": messages})
    assert got["sent"] == "[user]Hi</s> [assistant](Oslo)</s> [tool]Sun</s> [assistant]"


def test_a_prompt_that_is_cut_to_fit_leaves_room_for_the_output(run):
    (got,) = run({"prompt": [97] * 99, "truncate_prompt_tokens": -1, "ignore_eos": True})
    assert (len(got["prompt_token_ids"]), len(got["token_ids"])) == (61, 3)


def test_echo_with_no_tokens_gives_the_prompts_scores_alone(run):
    body = {"prompt": "Hi B", "echo": True, "logprobs": 1}
    got, one = run(body | {"max_tokens": 0}, body | {"max_tokens": 1})
    assert (got["token_ids"], got["text"], got["finish_reason"]) == ([], "", "length")
    assert got["params"]["max_tokens"] == 0
    assert got["prompt_logprobs"] == one["prompt_logprobs"]
    assert (len(got["prompt_logprobs"]), len(one["token_ids"])) == (3, 1)
    (from_flag,) = run(body, flags=("--max-tokens", 0))
    assert from_flag | {"id": "1"} == got


def test_ignore_eos_overrides_a_generation_configs_eos(run):
    file = {"eos_token_id": [98], "user_token_id": 5, "transformers_version": "5"}
    assert run(says("abc"), file=file)[0]["text"] == "a"
    assert run(says("abc"), file=file, flags=["--ignore-eos"])[0]["text"] == "abc"


def test_a_lines_off_values_override_the_flags(run):
    flags = ("--max-tokens", 2, "--logprobs", 1, "--top-n-sigma", 1, "--stop", "a", "--ignore-eos")
    line = {"max_tokens": -1, "logprobs": False, "top_n_sigma": -1, "stop": []}
    (got,) = run(says("a") | line, flags=flags)
    assert got["params"].keys() == {"seed", "ignore_eos", "trace_decode_token_ids"}
    assert (len(got["token_ids"]), got["logprobs"]) == (62, None)


def test_a_fault_is_blamed_on_the_file_only_if_it_is_there(cli, command, run):
    assert "p.json: top_p" in cli.error(*command({}, file={"top_p": 2}))
    assert "error: top_p" in cli.error(*command({}, flags=("--top-p", 2)))
    assert run({}, file={"top_p": 2}, flags=("--top-p", 0.5))[0]["params"]["top_p"] == 0.5
    assert run({}, file={"num_beams": 4}, flags=("--ignore-field", "num_beams"))


def test_shared_settings_are_worked_out_once(run, monkeypatch):
    calls = []
    read, find = settings.Settings.read, Codec.ids_containing
    monkeypatch.setattr(settings.Settings, "read", lambda *a: calls.append("read") or read(*a))
    monkeypatch.setattr(Codec, "ids_containing", lambda *a: calls.append(a[1]) or find(*a))
    flags = ("--dry-multiplier", 1, "--dry-sequence-breakers", '["\\n", ":"]', "--max-tokens", 1)
    run(*({"prompt": str(i), "top_k": 1 + i % 2} for i in range(10)), flags=flags)
    assert calls == ["read", "\n", ":", "read", "read"]


@pytest.mark.parametrize("name", ["generate", "explain"])
def test_flags_take_the_names_that_bodies_do(cli, command, name):
    body = {"temp": 0.5, "n_predict": 2, "repeat_penalty": 1.5, "samplers": "kt", "n_probs": 1}
    body |= {"suppress_tokens": [3], "eos_token_id": 4, "typ_p": 0.5}
    flags = [word for key, value in body.items() for word in (f"--{key}", value)]
    (got,) = cli.json(*command({}, flags=flags, name=name))
    assert [got] == cli.json(*command(body, name=name))
    assert got["params"]["temperature"] == 0.5


def test_score_reads_the_fields_of_a_line_too(cli, command, run):
    line = {"prompt": "Hi the", "add_special_tokens": False, "temp": 2, "logprobs": 2, "seed": 1}
    (got,) = run(line, name="score")
    assert got["sent"] == "Hi the"
    flags = ("--temp", 2, "--top", 2)
    assert [got] == run(
        {"prompt": "Hi the", "add_special_tokens": False}, flags=flags, name="score"
    )
    assert "did you mean 'temperature'" in cli.error(*command({"temprature": 2}, name="score"))


@pytest.mark.parametrize(
    "line",
    [
        {"completion": "b"},
        {"top_k": 1},
        {"logit_bias": {"97": 5}},
        {"logprob_token_ids": [97]},
        {"logprobs_mode": "raw_logits"},
        {"json_schema": SCHEMA},
        {"grammar": "x"},
    ],
    ids=min,
)
def test_score_refuses_a_field_that_it_would_pass_over(cli, command, line):
    assert re.search(
        f"line 1: (unknown field ')?{min(line)}", cli.error(*command(line, name="score"))
    )
    expected = cli.text(*command({"max_tokens": 5, "n": 2, "stop": "a"}, name="score"))
    assert cli.text(*command(line, flags=("--ignore-field", min(line)), name="score")) == expected


def test_no_command_passes_over_a_flag_or_a_stop_string(cli, command):
    assert "--top shows" in cli.error(
        *command({}, flags=("--top", 2, "--label", "a"), name="score")
    )
    assert "--system cannot" in cli.error(*command({"prompt": [97]}, flags=("--system", "S")))
    explaining = command({"stop": "b"}, flags=("--output", "abc"), name="explain")
    assert "--output has the stop string 'b'" in cli.error(*explaining)


def test_tools_that_may_not_be_called_need_no_place_in_the_template(run):
    (got,) = run(CHAT | {"tools": [TOOL], "chat_template": "x", "tool_choice": "none"})
    assert got["sent"] == "x"


def test_a_body_of_the_responses_api_has_its_format_in_text(run):
    pytest.importorskip("xgrammar")
    text = {"format": {"type": "json_schema", "name": "a", "schema": {"const": [2]}}}
    body = {"prompt": None, "input": "Hi", "max_output_tokens": 9, "truncation": "disabled"}
    body["seed"] = 1
    held, free, plain = run(
        body | {"text": text}, body | {"text": {"format": {"type": "text"}}}, body
    )
    assert held["text"] == "[2]"
    assert free["text"] == plain["text"] != "[2]"


def test_a_schema_holds_its_own_requests_and_no_others(cli, command, run, tmp_path):
    pytest.importorskip("xgrammar")
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    free = {"response_format": {"type": "text"}, "prompt": "abab", "allowed_token_ids": [97, 98]}
    flags = ("--json-schema", tmp_path / "schema.json", "--max-tokens", 9, "--drafts", 2)
    other, *held = run(free, {"n": 8, "temperature": 9}, flags=flags)
    assert {(c["text"], c["finish_reason"]) for c in held} == {("[1]", "stop"), ("[2]", "stop")}
    assert [other] == run(free, flags=("--max-tokens", 9))
    flags = ("--json-schema", json.dumps(SCHEMA), "--output", "[", "--token", "1", "--token", "3")
    (got,) = cli.json(*command({}, flags=flags, name="explain"))
    assert [token["removed_by"] for token in got["tokens"]] == [None, "grammar"]


@pytest.mark.parametrize(
    ("line", "fate"),
    [
        ({"response_format": {"type": "json_object"}}, None),
        ({"json_schema": {}}, None),
        ({"json_schema": {"properties": {"a": {"type": "integer"}}, "type": "object"}}, "grammar"),
    ],
)
def test_an_object_has_any_keys_unless_its_schema_names_them(cli, command, line, fate):
    pytest.importorskip("xgrammar")
    (got,) = cli.json(*command(line, flags=("--output", '{"', "--token", "z"), name="explain"))
    assert got["tokens"][0]["removed_by"] == fate


def test_a_schema_without_xgrammar_says_what_to_install(cli, command, monkeypatch):
    monkeypatch.setitem(sys.modules, "xgrammar", None)
    status, _, error = cli.run(*command({"json_schema": SCHEMA}))
    assert (status, "pip install xgrammar" in error) == (1, True)
