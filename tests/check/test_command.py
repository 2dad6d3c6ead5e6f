"""The command, over HTTP on loopback: its reports, and servers that misbehave."""

import json
import socket
import threading
import time
from html.parser import HTMLParser

import httpx
import pytest
from junitparser import JUnitXml

from check.faults import ignoring
from check.local import Answer, serving
from check.simulated import Simulated
from samedraw.check import client
from samedraw.cli import main

HOSTILE = "<script>alert(1)</script>\x1b[2J\x00]]>[bold]"
KEY = "sk-very-secret"


@pytest.fixture(autouse=True)
def _few_checks(only):
    only("temperature", "top_p", "completions, streamed")


def on_probes(answer):
    """A server that is right until the probes, which have seeds, begin."""
    server = Simulated()
    return lambda call: answer(call, server) if "seed" in (call.body or {}) else server(call)


def command(server, *flags):
    with serving(server) as url:
        return main(["check", url, *map(str, flags)])


def test_a_right_server_passes_under_an_openai_clients_url(capsys):
    with serving(Simulated()) as url:
        assert main(["check", f"{url}/v1/"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert "top_p" in lines[lines.index("Proved") + 1]
    assert lines[-1] == "Passed"


def test_each_report_has_the_fault_and_the_comparison(capsys, tmp_path):
    junit, page = tmp_path / "junit.xml", tmp_path / "page.html"
    with serving(Simulated()) as other:
        flags = ["--against", other, "--json", "--junit", junit, "--html", page]
        assert command(ignoring("top_p")(Simulated()), *flags) == 1

    report = json.loads(capsys.readouterr().out)
    target, against = ({c["name"]: c for c in side["checks"]} for side in report["deployments"])
    assert (report["result"], target["top_p"]["reason"]) == ("failed", "top_p is ignored")
    assert against["top_p"]["verdict"] == "proved"

    suites = [{case.name: case for case in suite} for suite in JUnitXml.fromfile(str(junit))]
    assert suites[0]["top_p"].result[0].message == "top_p is ignored"
    assert "curl " in suites[0]["top_p"].result[0].text
    assert suites[1]["top_p"].is_passed
    assert suites[1]["watermark"].is_skipped
    assert not suites[2]["top_p 0"].is_passed

    assert "top_p is ignored" in page.read_text()
    assert '<mark class="second">' in page.read_text()


def test_a_servers_text_stays_text_and_the_key_is_in_no_output(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("SAMEDRAW_API_KEY", KEY)
    server, seen = Simulated(), {"target": set(), "other": set()}

    def hostile(call):
        seen["target"].add(call.headers.get("authorization"))
        echo = f"{HOSTILE} {call.headers['authorization']}"
        if call.path == "/v1/models":
            return Answer({"data": [{"id": echo}]})
        if call.body.get("top_p") == 0.7:
            return Answer({"error": {"message": echo}}, 500)
        answer = server(call)
        if "seed" in call.body and not call.body.get("stream"):
            answer.content["choices"][0]["text"] = echo
        return answer

    def other(call):
        seen["other"].add(call.headers.get("authorization"))
        return server(call)

    files = {flag: tmp_path / flag for flag in ("save", "junit", "html")}
    with serving(other) as url:
        flags = [f"--{flag}={path}" for flag, path in files.items()]
        assert command(hostile, "--against", url, *flags) == 1
    assert seen == {"target": {f"Bearer {KEY}"}, "other": {None}}

    printed = "".join(capsys.readouterr())
    assert "\\x1b[2J\\x00]]>[bold]" in printed
    for text in (printed, *(path.read_text() for path in files.values())):
        assert "[key]" in text
        assert not any(part in text for part in (KEY, "\x1b", "\x00"))
    assert JUnitXml.fromfile(str(files["junit"])).failures == 1

    tags, parser = set(), HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.add(tag)
    parser.feed(files["html"].read_text())
    assert tags.isdisjoint({"script", "link", "img", "iframe"})


def test_a_dead_server_is_named_and_leaves_an_earlier_file_alone(capsys, tmp_path):
    (file := tmp_path / "run.jsonl").write_text("earlier")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        assert main(["check", url, "--save", str(file)]) == 2
    assert f"{url} cannot be reached" in capsys.readouterr().err
    assert file.read_text() == "earlier"


def test_an_earlier_report_does_not_stand_for_a_server_that_cannot_be_checked(tmp_path):
    junit, page = tmp_path / "junit.xml", tmp_path / "page.html"
    page.write_text("passed")
    assert command(lambda call: Answer({}, 503), "--junit", junit, "--html", page) == 2
    assert JUnitXml.fromfile(str(junit)).errors == 1
    assert "is not ready" in page.read_text()


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (Answer({}, 401), "wants an API key: put it in SAMEDRAW_API_KEY"),
        (Answer({}, 503), "is not ready"),
        (Answer({}, 302, {"Location": "/elsewhere"}), "redirects elsewhere"),
        (Answer({"detail": "Not Found"}, 404), "/v1/models answered 404"),
        (Answer(b"<html>"), "sent a reply that cannot be read: Invalid JSON"),
        (Answer({"data": []}), "does not have the model"),
        (Answer({"data": [{"id": "x"}], "choices": [{"text": "y"}]}), "gave no token ids"),
    ],
)
def test_a_server_that_cannot_be_checked_gets_one_line(answer, message, capsys):
    assert command(lambda call: answer) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def cut_stream(call, server):
    answer = server(call)
    return Answer(answer.data[:-30]) if call.body.get("stream") else answer


def not_a_number(call, server):
    answer = server(call)
    if not call.body.get("stream"):
        answer.content["choices"][0]["logprobs"]["token_logprobs"][0] = float("nan")
    return answer


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (cut_stream, "cut a streamed reply short"),
        (not_a_number, "should be a finite number"),
        (lambda *_: Answer(b"{", headers={"Content-Length": 99}), "broke off a reply"),
        (lambda *_: Answer(b" " * (client.LARGEST_REPLY + 1)), "more than 16 MiB"),
        (lambda *_: Answer({}, 429), "try a lower --concurrency"),
    ],
)
def test_a_run_that_breaks_off_is_saved_with_the_reason(answer, message, capsys, tmp_path):
    file, junit = tmp_path / "run.jsonl", tmp_path / "junit.xml"
    assert command(on_probes(answer), "--save", file, "--json", "--concurrency", 1) == 2
    assert message in json.loads(capsys.readouterr().out)["obstacles"][0]
    assert main(["check", str(file), "--junit", str(junit)]) == 2
    assert JUnitXml.fromfile(str(junit)).errors == 1


def test_a_connection_that_is_reset_is_tried_again(monkeypatch):
    request, resets = client.Client._request, [httpx.ReadError("reset")]

    async def reset_once(*arguments):
        if resets:
            raise resets.pop()
        return await request(*arguments)

    monkeypatch.setattr(client.Client, "_request", reset_once)
    assert command(Simulated()) == 0
    assert resets == []


def test_a_server_that_never_answers_is_given_up_on(capsys):
    done = threading.Event()
    try:
        assert command(lambda call: done.wait() and Answer({}), "--timeout", 0.2) == 2
    finally:
        done.set()
    assert "within the --timeout of 0.2 s" in capsys.readouterr().err


def test_no_more_requests_are_in_flight_than_asked_and_no_proxy_is_used(monkeypatch):
    server, flying, counts = Simulated(), [], []

    def counting(call):
        flying.append(call)
        counts.append(len(flying))
        time.sleep(0.002)
        answer = server(call)
        flying.pop()
        return answer

    proxied = []
    with serving(lambda call: proxied.append(call) or Answer({})) as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy)
        monkeypatch.setenv("http_proxy", proxy)
        monkeypatch.delenv("NO_PROXY", raising=False)
        monkeypatch.delenv("no_proxy", raising=False)
        assert command(counting, "--concurrency", 3) == 0
    assert max(counts) <= 3
    assert proxied == []


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["URL", "--exact"], "--against"),
        (["URL", "--drift", "nan"], "drift must be above 0"),
        (["URL", "--model", "other"], "It has: tables"),
        (["URL", "--html", "missing/page.html"], "cannot write a file"),
        (["URL", "--html", "same", "--junit", "same"], "named twice"),
        (["URL/?key=secret"], "no password, query or fragment"),
        (["missing.jsonl"], "neither a file nor a URL"),
        (["run.jsonl", "--save", "copy.jsonl"], "--save is for a server's URL"),
        (["run.jsonl", "--rounds", "4"], "for a server, not a saved run"),
    ],
)
def test_a_bad_argument_gets_one_line(flags, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with serving(Simulated()) as url:
        assert main(["check", *(flag.replace("URL", url) for flag in flags)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert "secret" not in line
