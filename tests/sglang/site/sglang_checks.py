"""Requests that several servers get, and what must hold of their replies."""

import math

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from sglang.srt.sampling.custom_logit_processor import DisallowedTokensLogitsProcessor
from sglang_servers import assert_same, generate_all, greedy_bodies, post, seeded_bodies, stream

import samedraw

PROCESSORS = ("--enable-custom-logit-processor",)
CHUNKED = ("--chunked-prefill-size", "16")
GREEDY, SEEDED = greedy_bodies(48), seeded_bodies(16)
NO_TOKEN = "no token is left to sample"
# It has no token left at its third step.
DOOMED = {"custom_params": {"allowed_token_ids": [64, 65], "no_repeat_ngram_size": 1}}


def first_step(**params):
    """A request that reports the distribution of its one token, before and after the filters."""
    return {
        "text": "Hello",
        "sampling_params": {"max_new_tokens": 1, "top_k": 100} | params,
        "return_logprob": True,
        "top_logprobs_num": 4,
        "return_sampling_mask": True,
        "sampling_logprobs_mode": "support",
    }


FILTERED = [
    first_step(temperature=0),
    first_step(temperature=0.5, top_k=7),
    first_step(temperature=1.5, top_k=20, top_p=0.2),
    first_step(temperature=0.7, top_p=0.6, min_p=0.05),
    first_step(top_k=5, regex="[a-c]"),
]
WITH_PROCESSOR = {
    "text": "Hello",
    "custom_logit_processor": DisallowedTokensLogitsProcessor.to_str(),
    "return_logprob": True,
    "sampling_params": {
        "temperature": 0,
        "max_new_tokens": 6,
        "custom_params": {"token_ids": list(range(10, 257))},
    },
}
UNSAMPLED = [
    {"text": "Hello", "sampling_params": {"max_new_tokens": 4, "beam_width": 2}},
    {
        "text": "Hello",
        "sampling_params": {"max_new_tokens": 0},
        "return_logprob": True,
        "token_ids_logprob": [3, 4],
    },
]


def check_mixed_load(server, stock, drawn):
    replies = generate_all(server, GREEDY + SEEDED)
    for ours, theirs in zip(replies, stock["greedy"], strict=False):
        assert_same(ours, theirs)
    assert [reply["output_ids"] for reply in replies[len(GREEDY) :]] == drawn
    return replies


def check_failure(server, **params):
    chunks = stream(server, {"text": "x", "sampling_params": DOOMED | params})
    reason = chunks[-1]["meta_info"]["finish_reason"]
    assert (reason["type"], reason["status_code"]) == ("abort", 500)
    assert NO_TOKEN in reason["message"]
    assert sorted(chunks[-1]["output_ids"]) == [64, 65]  # The placeholder is not among them.


def check_masks(server):
    body = first_step(max_new_tokens=8, top_k=4, frequency_penalty=2, ignore_eos=True)
    reply = post(server, body | {"sampling_logprobs_mode": "selected"}).json()
    info = reply["meta_info"]
    for i, token in enumerate(reply["output_ids"]):
        top = {token: math.exp(value) for value, token, _ in info["output_top_logprobs"][i]}
        assert info["output_token_sampling_mask"][i] == list(top)
        assert info["output_token_sampling_logprobs"][i] == pytest.approx(
            math.log(top[token] / sum(top.values())), abs=1e-5
        )


def check_metrics(server):
    """One refusal and one failure count once each, however many ranks see them."""

    def read():
        text = httpx.get(f"{server.url}/metrics", trust_env=False, follow_redirects=True).text
        samples = [s for family in text_string_to_metric_families(text) for s in family.samples]
        versions = [(s.labels["version"], s.value) for s in samples if s.name == "samedraw_info"]
        assert versions == [(samedraw.__version__, 1)]
        name = "samedraw_failed_requests_total"
        return sorted((s.labels["cause"], s.value) for s in samples if s.name == name)

    before = read()
    check_failure(server)
    bad = {"text": "x", "sampling_params": {"custom_params": {"typical_p": 7}}}
    assert post(server, bad).status_code == 400
    assert read() == [(cause, n + (cause in ("no_token", "refused"))) for cause, n in before]


def check_reasoning_controls(server):
    """The server has Qwen3's markers. With "a" biased, a greedy request is stuck on it."""

    def generate(prompt, **controls):
        params = {"temperature": 0, "max_new_tokens": 30, "logit_bias": {"64": 90}}
        body = {"text": prompt, "sampling_params": params | {"custom_params": controls}}
        reply = post(server, body).json()
        return reply["text"], reply["meta_info"]["finish_reason"]["type"]

    loop = {"max_pattern_size": 1, "min_count": 3}
    assert generate("<think>", repetition_detection=loop) == ("aaa", "length")
    closing = loop | {"end_thinking": True}
    assert generate("<think>", repetition_detection=closing) == ("aaa</think>aaa", "length")

    hot = {"thinking_params": {"temperature": 1000}, "thinking_token_budget": 8}
    text, _ = generate("<think>", **hot, allowed_token_ids=list(range(94)))
    thought, answer = text.split("</think>")
    assert (len(set(thought)) > 3, answer) == (True, "a" * 14)
