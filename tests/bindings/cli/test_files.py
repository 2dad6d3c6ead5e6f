import io
import json
import sys
from pathlib import Path

import pytest

from samedraw import derive_seed
from samedraw.cli.files import read_object, read_records

RECORDS = [{"prompt": "Café\u2028☕", "seed": 1}, {"prompt": "two\nlines"}]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]
CLEAN = "\n".join(LINES) + "\n"


@pytest.fixture
def saved(tmp_path):
    def save(data, name="in.jsonl"):
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        return str(tmp_path / name)

    return save


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.rstrip(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\n \n" + CLEAN.replace("\n", " \t\n\n"),
        "\n\ufeff".join(LINES),
        "".join(LINES),
        f"// first\n{LINES[0]}  # second\n{LINES[1]}\n",
        ",\n".join(LINES),
        f"```json\n{CLEAN}```\n",
        f"[\n// first\n{LINES[0]},  # second\n{LINES[1]},\n]",
        json.dumps(RECORDS),
        "\ufeff".join(f"[{line}]" for line in LINES),
        json.dumps(RECORDS, indent=2),
        "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    ],
    ids=range(15),
)
def test_a_file_gives_the_same_records_however_it_was_saved(saved, text, encoding):
    assert [record for _, record in read_records(saved(text.encode(encoding)))] == RECORDS


def test_a_text_file_has_a_prompt_on_each_line(saved):
    path = saved("\ufeff one \r\n\r\n{two}\r\n", "in.txt")
    assert read_records(path) == [(f"{path}, line 1", " one "), (f"{path}, line 3", "{two}")]


def test_a_prompt_of_a_text_file_may_open_with_json(saved):
    prompt = '{"a": 1} is a JSON object with the key'
    assert [text for _, text in read_records(saved(f"{prompt}\nHi", "in.txt"))] == [prompt, "Hi"]


@pytest.mark.parametrize("text", ['"a"\n"b"', '"a", # one\n"b",\n', '[\n"a", # one\n"b"]'])
def test_bare_strings_are_records_with_their_lines(saved, text):
    path, first = saved(text), 1 + text.startswith("[")
    assert read_records(path) == [
        (f"{path}, line {first}", "a"),
        (f"{path}, line {first + 1}", "b"),
    ]


def test_a_dash_reads_stdin(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(CLEAN.encode("utf-16"))))
    assert read_records("-") == [("stdin, line 1", RECORDS[0]), ("stdin, line 2", RECORDS[1])]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (" \n", "is empty"),
        ('{}\r\n\r\n{"prompt": "a" "seed": 1}', "line 3: .*Expecting ',' .* column 16"),
        ('{}\n{"prompt": "a"\n{"prompt": "b"}', "line 2: not valid JSON: .* line 3 column 1"),
        ("{}\nTell me a story", r"line 2: found 'Tell me a story'.*\.txt"),
        ('{}\n{"seed": 1, "seed": 2}', "line 2: .*the key 'seed' appears twice"),
        ('{}\n{"seed": 1, }', "line 2: not valid JSON: .* line 2 column 1[13]"),
        ("[{},\n{}\n", "line 2: the array has no closing"),
        ('{}\n"Café"'.encode("cp1252"), "line 2: .* byte 0xe9 .* save the file as UTF-8"),
        ("{}\n" + "[" * 100_000, "line 2: .*recursion"),
    ],
    ids=range(9),
)
def test_a_broken_file_gets_the_line_and_the_cause(saved, data, message):
    with pytest.raises(ValueError, match=message):
        read_records(saved(data))


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("in.csv", '"prompt"\n"Hi"\n', "CSV is not read"),
        ("in", '"id","prompt"\n"1","Hi"\n', "line 1: .* CSV is not read"),
        ("in", '"id"\t"prompt"\n', "line 1: .* CSV is not read"),
        ("in", '"Hi";1\n', "line 1: .* CSV is not read"),
        ("in", '"Hi"\n"Say ""no"""\n', "line 2: .* CSV is not read"),
        ("in.txt", CLEAN, "holds JSON"),
        ("in.txt", LINES[0] + " # one", "holds JSON"),
        ("in.txt", "# prompts\n" + json.dumps(RECORDS, indent=2), "holds JSON"),
        ("in.txt", json.dumps(["a", "b"]), "holds JSON"),
        ("in.txt", json.dumps(["a", "b"], indent=2), "holds JSON"),
        ("in.txt", "日本\n語".encode("utf-16-le"), "UTF-8"),
        ("in.txt", "жди\nжди".encode("utf-16-le"), "UTF-16 with no BOM"),
        ("in.txt", "一二".encode("utf-16-le"), "UTF-16 with no BOM"),
        ("in.txt", "one\ufefftwo", "a BOM inside a line"),
    ],
    ids=range(14),
)
def test_a_file_that_would_be_misread_is_refused_with_the_cause(saved, name, data, message):
    with pytest.raises(ValueError, match=message):
        read_records(saved(data, name))


def test_joined_text_files_lose_their_boms(saved):
    path = saved("\ufeff[INST] one\n\ufeff\n\ufefftwo\n", "in.txt")
    assert [text for _, text in read_records(path)] == ["[INST] one", "two"]


def test_a_parameter_file_holds_one_object(saved):
    assert read_object(saved('{\n"top_k": 1\n}', "params.txt")) == {"top_k": 1}
    assert read_object(saved('{\r\n"top_k": 1\r\n}'.encode("utf-16"))) == {"top_k": 1}
    with pytest.raises(ValueError, match="expected one JSON object"):
        read_object(saved("{}\n{}"))


@pytest.mark.parametrize(
    "record",
    [
        "[user]Hi[assistant]",
        {"prompt": list(b"[user]Hi[assistant]")},
        {"prompt_token_ids": list(b"[user]Hi[assistant]"), "prompt": None},
        {"prompt_token_ids": [float(byte) for byte in b"[user]Hi[assistant]"]},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]},
        {
            "custom_id": "r",
            "method": "POST",
            "body": {"messages": [{"role": "user", "content": "Hi"}]},
        },
    ],
)
def test_every_form_of_record_gives_its_prompt(cli, tiny, saved, record):
    (got,) = cli.json(
        "generate", tiny.folder, "--prompts", saved(json.dumps(record)), "--max-tokens", 1
    )
    assert bytes(got["prompt_token_ids"]) == b"[user]Hi[assistant]"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"promt": "a"}', "found 'promt'"),
        ('{"prompt": 5}', "prompt must be text"),
        ('{"prompt": [999]}', "token id 999"),
        ('{"messages": "Hi"}', "messages must be a list"),
        ('{"messages": [{"role": "user", "content": [{"text": null}]}]}', "content must be text"),
        ('{"prompt": "a", "top-p": 0.5}', "did you mean 'top_p'"),
        ('{"prompt": "a", "temperature": "hot"}', "temperature"),
        ('{"prompt": "a", "temperature": NaN}', "temperature"),
        ('{"prompt": "a", "n": 0}', "n must be"),
        ('{"prompt": "a", "id": 1}', "the id '1' is also"),
        ("7", "expected JSON Lines"),
        ('{"messages": [{"role": "User ", "content": "a"}]}', "'User '; did you mean 'user'"),
    ],
)
def test_a_bad_record_gets_its_line(cli, tiny, saved, line, message):
    error = cli.error("generate", tiny.folder, "--prompts", saved('{"prompt": "a"}\n\n' + line))
    assert "in.jsonl, line 3: " in error
    assert message in error


def test_a_field_of_ones_own_is_an_error_unless_ignored(cli, tiny, saved):
    path = saved('{"prompt": "a", "remarks": "fine", "max_tokens": 1.0, "n": 2.0}')
    args = ("generate", tiny.folder, "--prompts", path)
    assert "unknown field 'remarks'" in cli.error(*args)
    assert [len(c["token_ids"]) for c in cli.json(*args, "--ignore-field", "remarks")] == [1, 1]


def test_the_files_of_the_first_release_give_the_requests_that_they_gave(cli, tiny):
    folder = Path(__file__).parents[1] / "released"
    files = ("--prompts", folder / "prompts.jsonl", "--params", folder / "params.json")
    expected = [json.loads(line) for line in (folder / "requests.jsonl").read_text().splitlines()]
    for row, request in enumerate(expected):  # The file's one seed is now spread over the rows.
        request["params"]["seed"] = derive_seed(1, row) if row else 1
    got = cli.json("generate", tiny.folder, *files)
    assert [{key: completion[key] for key in expected[0]} for completion in got] == expected
