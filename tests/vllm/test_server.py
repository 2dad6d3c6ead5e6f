"""`vllm serve MODEL --worker-cls samedraw.vllm.Worker`, through the `openai` client."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
import torch
from harness import WORKER
from harness.models import SMOLLM
from harness.server import serve
from transformers import AutoTokenizer

import samedraw

pytestmark = [pytest.mark.server, pytest.mark.model]

PROMPT = "My favourite colours are red and blue and"
CHAT = [{"role": "user", "content": "Name a city in France."}]
EOS = 2
WORDS = (" red", " blue", " green", " and", " yellow", " I")


def complete(server, prompt=PROMPT, xargs=None, **fields):
    body = {"max_tokens": 8, "return_token_ids": True, "return_tokens_as_token_ids": True} | fields
    reply = server.client.completions.create(
        model=server.model, prompt=prompt, extra_body=body | {"vllm_xargs": xargs}
    )
    return reply.choices[0] if len(reply.choices) == 1 else reply.choices


def chat(server, **fields):
    body = {"max_tokens": 8} | fields
    return server.client.chat.completions.create(
        model=server.model, messages=CHAT, extra_body=body
    ).choices[0]


def at_once(*calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        return [future.result() for future in [pool.submit(call) for call in calls]]


def greedy_answers(server):
    text = complete(server, temperature=0, logprobs=3, echo=True)
    message = chat(server, temperature=0, logprobs=True, top_logprobs=3)
    tops = [
        {top.token: top.logprob for top in entry.top_logprobs} for entry in message.logprobs.content
    ]
    return (text.text, message.message.content), [*text.logprobs.top_logprobs[1:], *tops]


@pytest.fixture(scope="module")
def stock_answers(tmp_path_factory):
    with serve(SMOLLM, tmp_path_factory.mktemp("stock") / "log") as stock:
        assert "samples for vLLM" not in stock.log.read_text()
        return greedy_answers(stock)


@pytest.fixture(scope="module")
def server(stock_answers, tmp_path_factory):
    # Without the variable that keeps the tests' other engines in one process.
    defaults = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    log = tmp_path_factory.mktemp("server") / "log"
    with serve(SMOLLM, log, "--worker-cls", WORKER, environment=defaults) as running:
        yield running


@pytest.fixture(scope="module")
def ids():
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    words = {word: tokenizer.encode(word)[0] for word in WORDS}
    return {**words, "eos": EOS, "prompt": tokenizer.encode(PROMPT)}


def named_values(choice, token_ids):
    """[tokens, len(token_ids)], from a reply to `logprob_token_ids`."""
    rows = [[top[f"token_id:{i}"] for i in token_ids] for top in choice.logprobs.top_logprobs]
    values = torch.tensor(rows, dtype=torch.float64)
    return values.masked_fill(values <= -9999, -math.inf)  # JSON's stand-in for -inf


def test_the_server_says_so_once_and_listens_on_loopback_only(server):
    assert server.log.read_text().count("samples for vLLM") == 1
    assert server.listening_addresses() == {"127.0.0.1"}


def test_greedy_text_and_logprobs_match_stock_vllms(server, stock_answers):
    texts, logprobs = greedy_answers(server)
    assert texts == stock_answers[0]
    assert len(logprobs) > 16
    assert logprobs == [pytest.approx(top, abs=1e-4) for top in stock_answers[1]]


def test_each_token_is_samedraws_draw_from_the_reported_logits(server, ids):
    allowed = [ids[word] for word in WORDS]
    fields = {"seed": 11, "temperature": 2.0, "allowed_token_ids": allowed}
    choice = complete(
        server,
        xargs={"logprobs_mode": "raw_logits"},
        logprobs=0,
        logprob_token_ids=allowed,
        max_tokens=16,
        **fields,
    )
    logits = torch.zeros(16, max(allowed) + 1)
    logits[:, allowed] = named_values(choice, allowed).float()
    positions = [len(ids["prompt"]) - 1 + i for i in range(16)]
    expected = samedraw.sample(logits, samedraw.SamplingParams(**fields), positions=positions)
    assert choice.token_ids == expected.sampled_token_ids[:, 0].tolist()
    assert len(set(choice.token_ids)) > 2


def test_seeded_requests_repeat_at_any_position_and_beside_unseeded_ones(server):
    def seeded():
        return complete(server, seed=5, top_p=0.9).token_ids

    def unseeded():
        return complete(server, temperature=1.5).token_ids

    def in_chat():
        return chat(server, seed=5, temperature=1.5).message.content

    alone, chat_alone = seeded(), in_chat()
    first, other, second, another, message = at_once(seeded, unseeded, seeded, unseeded, in_chat)
    assert (first, second, message) == (alone, alone, chat_alone)
    assert other != another
    batch = complete(server, ["Hi", PROMPT, "Why", PROMPT], seed=5, top_p=0.9)
    assert batch[1].token_ids == batch[3].token_ids == alone
    pair = complete(server, seed=5, top_p=0.9, n=2)
    second = complete(server, seed=samedraw.derive_seed(5, 1), top_p=0.9)
    assert pair[0].token_ids == alone != pair[1].token_ids == second.token_ids


def test_each_control_has_its_exact_effect_and_leaks_to_no_neighbour(server, ids):
    named = [ids[word] for word in (*WORDS, "eos")]
    red, blue, green, and_, *_ = named
    forced = [green, and_, green, and_, red]
    controls = {
        "none": {},
        "repetition": {"repetition_penalty": 2.0},
        "frequency": {"frequency_penalty": 0.5, "presence_penalty": 0.25},
        "bias": {"logit_bias": {blue: 3.0, red: -1.5}},
        "min_p": {"min_p": 0.05, "allowed_token_ids": named},
        "allowed": {"allowed_token_ids": forced},
        "bad_words": {"bad_words": [" yellow", " and blue"]},
        "min_tokens": {"min_tokens": 2},
    }

    def values(mode, fields):
        # Forced tokens give every request the same history, and so the same raw logits.
        xargs = {"trace_decode_token_ids": forced, "logprobs_mode": mode}
        choice = complete(
            server, xargs=xargs, max_tokens=5, logprobs=0, logprob_token_ids=named, **fields
        )
        assert choice.token_ids == forced
        return named_values(choice, named)

    raw = values("raw_logits", {})
    calls = (
        lambda fields=fields: values("processed_logits", fields) for fields in controls.values()
    )
    got = dict(zip(controls, at_once(*calls), strict=True))

    counts = torch.tensor([[forced[:step].count(i) for i in named] for step in range(5)])
    seen = (counts > 0) | torch.tensor([i in ids["prompt"] for i in named])
    banned = {name: torch.zeros_like(seen) for name in ("bad_words", "min_tokens")}
    banned["bad_words"][:, 4], banned["bad_words"][[2, 4], 1] = True, True
    banned["min_tokens"][:2, -1] = True
    banned["min_p"] = raw < raw.amax(1, keepdim=True) + math.log(0.05)
    banned["allowed"] = torch.tensor([i not in forced for i in named]).expand(5, -1)
    expected = {
        "none": raw,
        "repetition": torch.where(seen, torch.where(raw > 0, raw / 2, raw * 2), raw),
        "frequency": raw - 0.5 * counts - 0.25 * (counts > 0),
        "bias": raw + torch.tensor([-1.5, 3, 0, 0, 0, 0, 0]),
        **{name: raw.masked_fill(mask, -math.inf) for name, mask in banned.items()},
    }
    torch.testing.assert_close(got, expected, atol=1e-3, rtol=0)


def test_min_tokens_holds_off_the_end(server):
    choice = complete(server, logit_bias={EOS: 100}, min_tokens=3, seed=1)
    assert (choice.token_ids.index(EOS), choice.finish_reason) == (3, "stop")


def test_controls_that_vllm_lacks_travel_in_vllm_xargs(server):
    looping = {"prompt": "one two three one two three one two three one", "temperature": 0}
    assert complete(server, **looping).text.startswith(" two three one")
    for xargs in ({"no_repeat_ngram_size": 2}, {"dry_multiplier": 5.0}):
        assert not complete(server, xargs=xargs, **looping).text.startswith(" two")
    best = complete(server, temperature=0).token_ids
    assert complete(server, xargs={"temperature": 9.0, "top_n_sigma": 1e-6}).token_ids == best
    xtc = {"xtc_probability": 1.0, "xtc_threshold": 0.01, "filter_order": "llama.cpp"}
    assert complete(server, xargs=xtc, top_k=2, max_tokens=1).token_ids != best[:1]


def test_logprobs_0_differs_from_none(server):
    none, zero, two = at_once(
        *(lambda n=n: complete(server, seed=1, logprobs=n) for n in (None, 0, 2))
    )
    assert none.logprobs is None
    assert [len(top) for top in zero.logprobs.top_logprobs] == [1] * 8
    assert all(len(top) >= 2 for top in two.logprobs.top_logprobs)
    assert zero.logprobs.token_logprobs == pytest.approx(two.logprobs.token_logprobs, abs=1e-3)


def test_structured_output_fits_its_schema(server):
    city = {"enum": ["Paris", "Lyon"]}
    schema = {
        "type": "object",
        "properties": {"city": city},
        "required": ["city"],
        "additionalProperties": False,
    }
    shape = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    message = chat(server, seed=2, temperature=0.3, max_tokens=40, response_format=shape).message
    assert json.loads(message.content)["city"] in city["enum"]


def test_a_reward_query_gets_a_raw_logit_in_a_small_reply(server, small_model):
    body = {
        "prompt": PROMPT,
        "max_tokens": 1,
        "logprobs": 0,
        "logprob_token_ids": [0],
        "return_tokens_as_token_ids": True,
        "vllm_xargs": {"logprobs_mode": "raw_logits"},
    }
    reply = httpx.post(f"{server.url}/v1/completions", json=body, timeout=120, trust_env=False)
    assert len(reply.content) < 2000
    model, tokenizer = small_model
    expected = model(**tokenizer(PROMPT, return_tensors="pt")).logits[0, -1, 0].item()
    got = reply.json()["choices"][0]["logprobs"]["top_logprobs"][0]["token_id:0"]
    assert got == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("ask", [complete, lambda server, xargs: chat(server, vllm_xargs=xargs)])
def test_a_bad_request_gets_a_400_with_the_reason(server, ask):
    with pytest.raises(openai.BadRequestError, match=r"xtc_probability.*1\.5"):
        ask(server, xargs={"xtc_probability": 1.5})


def test_a_request_with_no_token_left_ends_with_an_error_and_the_others_go_on(server, ids):
    def neighbour():
        return complete(server, seed=3, max_tokens=16).token_ids

    def doomed():
        with pytest.raises(openai.InternalServerError, match="masks and edits removed them all"):
            complete(server, allowed_token_ids=[ids[" red"]], bad_words=[" red red"])

    alone = neighbour()
    assert at_once(neighbour, doomed)[0] == alone == neighbour()
    assert "masks and edits removed them all" in server.log.read_text()
