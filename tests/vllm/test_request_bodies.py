"""What a client sends over HTTP is applied or refused. The server has the tiny model."""

import json
import re

import httpx
import pytest
from harness import WORKER
from harness.models import save_with_nan
from harness.server import serve
from prometheus_client.parser import text_string_to_metric_families

import samedraw

pytestmark = pytest.mark.server

# Left alone, it repeats "a".
BODY = {"max_tokens": 6, "temperature": 0, "logit_bias": {"64": 60, "65": 30}}
CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
LOOP = {"max_pattern_size": 1, "min_count": 3, "end_thinking": True}
NAN_TOKEN = 200
TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    flags = ("--worker-cls", WORKER, "--chat-template", TEMPLATE)
    with serve(
        save_with_nan(tiny_model, folder / "model", NAN_TOKEN),
        folder / "log",
        *flags,
        environment={"VLLM_COMPUTE_NANS_IN_LOGITS": "1"},
    ) as running:
        assert running.listening_addresses() == {"127.0.0.1"}
        yield running


@pytest.fixture(scope="module")
def post(server):
    with httpx.Client(base_url=f"{server.url}/v1", timeout=120, trust_env=False) as client:
        yield lambda path="completions", **fields: client.post(
            path, json=({"prompt": "Hi"} if path == "completions" else {}) | BODY | fields
        )


def text(reply):
    assert reply.status_code == 200, reply.text
    (choice,) = reply.json()["choices"]
    return choice["message"]["content"] if "message" in choice else choice["text"]


def error(reply):
    return reply.status_code, reply.json()["error"]["message"]


@pytest.mark.parametrize(
    "controls",
    [
        {"dry_multiplier": 100},
        {"repeat_penalty": 3, "repeat_last_n": 1},
        {
            "xtc_probability": 1,
            "xtc_threshold": 0.1,
            "temperature": 2,
            "logit_bias": {64: 60, 65: 57},
            "seed": 1,
        },
    ],
)
def test_llama_cpps_controls_at_the_top_level_act_as_in_vllm_xargs(post, controls):
    own = {name: controls.pop(name) for name in (*BODY, "seed") if name in controls}
    got = text(post(**own, **controls))
    assert got == text(post(**own, vllm_xargs=controls)) != text(post(**own))
    assert got == text(post("chat/completions", **CHAT, **own, **controls))


def test_a_llama_cpp_clients_whole_body_is_served(post):
    idle = {
        "mirostat": 0,
        "mirostat_tau": 5,
        "tfs_z": 1,
        "min_keep": 0,
        "n_probs": 0,
        "grammar": "",
    }
    idle |= {"cache_prompt": True, "typical_p": 1, "top_n_sigma": -1, "dynatemp_range": 0}
    idle |= {"samplers": ["penalties", "dry", "top_k", "top_p", "xtc"], "dry_multiplier": 100}
    assert "b" in text(post(**idle, dry_sequence_breakers=[":", "*"]))
    assert text(post(**idle, dry_sequence_breakers=["a"], n_predict=20)) == "a" * 20
    assert text(post(dry_multiplier=100, vllm_xargs={"dry_multiplier": 0})) == "a" * 6


def test_a_flag_in_vllm_xargs_is_served(post):
    assert text(post(vllm_xargs={"keep_ties": True})) == "a" * 6


def test_n_predict_stops_at_the_end_of_the_context(post):
    assert text(post(prompt="x" * 250, max_tokens=1, n_predict=2**40)) == "a" * 6
    assert text(post(prompt="x" * 250, max_tokens=1, n_predict=-1)) == "a" * 6


def test_the_responses_endpoint_takes_controls_at_the_top_level(post):
    status, message = error(post("responses", input="Hi", typical_p=7))
    assert (status, message.split()[0]) == (400, "typical_p")


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"xtc_probability": 2}, "xtc_probability must be"),
        ({"dry_multipler": 2}, "did you mean 'dry_multiplier'"),
        ({"repetition_detection": LOOP}, "end_thinking needs .*think_start_ids"),
        ({"mirostat": 2}, "does not have this control"),
        ({"grammar": 'root ::= "a"'}, "structured_outputs"),
        ({"n_predict": "3"}, "n_predict must be an integer"),
        ({"allowed_token_ids": [64], "bad_words": ["a"]}, "no token is left"),
        ({"use_beam_search": True, "vllm_xargs": {"dry_multiplier": 1}}, "dry_multiplier.*beam"),
        ({"use_beam_search": True, "repeat_penalty": 2}, "repeat_penalty.*beam"),
    ],
)
def test_what_cannot_be_honoured_gets_a_400(post, fields, reason):
    for reply in (post(**fields), post("chat/completions", **CHAT, **fields)):
        status, message = error(reply)
        assert status == 400
        assert re.search(reason, message)


def test_beam_search_without_controls_is_served(post):
    reply = post(use_beam_search=True, n=2, max_tokens=2, vllm_xargs={"session_id": "s"})
    assert len(reply.json()["choices"]) == 2


def test_a_failed_requests_client_gets_the_cause(post):
    doomed = {"allowed_token_ids": [64], "no_repeat_ngram_size": 1}
    cause = "no token is left to sample: the request's masks and edits removed them all"
    assert error(post(**doomed)) == (500, cause)
    *_, last, done = post(**doomed, stream=True).text.strip().split("\n\n")
    assert json.loads(last.removeprefix("data: "))["error"]["message"] == cause
    assert done == "data: [DONE]"
    assert text(post()) == "a" * 6


def test_metrics_have_the_version_and_failed_requests_by_cause(server, post):
    def read():
        page = httpx.get(f"{server.url}/metrics", trust_env=False).text
        samples = (s for family in text_string_to_metric_families(page) for s in family.samples)
        return {
            (s.name, s.labels.get("cause") or s.labels.get("version")): s.value
            for s in samples
            if s.name.startswith(("samedraw", "vllm:corrupted")) and "created" not in s.name
        }

    before = read()
    assert before["samedraw_info", samedraw.__version__] == 1
    assert error(post(typical_p=7))[0] == 400
    assert error(post(allowed_token_ids=[64], no_repeat_ngram_size=1))[0] == 500
    status, message = error(post(prompt=[NAN_TOKEN]))
    assert (status, "NaN" in message) == (500, True)
    assert text(post()) == "a" * 6
    assert {key: value - before[key] for key, value in read().items() if value != before[key]} == {
        ("samedraw_failed_requests_total", "refused"): 1,
        ("samedraw_failed_requests_total", "no_token"): 1,
        ("samedraw_failed_requests_total", "nan"): 1,
        ("vllm:corrupted_requests_total", None): 1,
    }
