"""Start an SGLang server, send it requests, and say what its replies should be."""

import contextlib
import json
import os
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import torch
from harness.models import TINY_EOS, TINY_VOCAB
from harness.server import run_server
from transformers import AutoModelForCausalLM

import samedraw

HERE = Path(__file__).parent
SAMEDRAW = ("--sampling-backend", "samedraw")


@contextlib.contextmanager
def serve(model, folder, *flags, **environment):
    command = [str(HERE / "serve_on_loopback.py"), "serve", "--model-path", model, *flags]
    command += ["--device", "cpu", "--attention-backend", "torch_native", "--dtype", "float32"]
    command += ["--max-total-tokens", "4096", "--context-length", "256"]
    command += ["--max-running-requests", "16"]
    path = os.pathsep.join(filter(None, (str(HERE), os.getenv("PYTHONPATH"))))
    environment |= {"PYTHONPATH": path, "SAMEDRAW_TEST_FOLDER": str(folder)}
    # Ranks would use the NCCL that comes with torch, even on the CPU, if they could load it.
    environment["SGLANG_NCCL_SO_PATH"] = os.devnull
    with run_server(model, folder / "log", command, environment) as server:
        assert server.listening_addresses() == {"127.0.0.1"}
        yield server


def post(server, body, route="generate"):
    return httpx.post(f"{server.url}/{route}", json=body, timeout=600, trust_env=False)


def generate_all(server, bodies):
    """Send all at once, so that they share batches."""
    with ThreadPoolExecutor(len(bodies)) as pool:
        replies = list(pool.map(lambda body: post(server, body), bodies))
    assert [reply.text for reply in replies if not reply.is_success] == []
    return [reply.json() for reply in replies]


def stream(server, body):
    lines = post(server, body | {"stream": True}).text.splitlines()
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


def assert_same(ours, theirs):
    """Tokens are equal, and logprobs are as close as two batchings of the model leave them."""
    assert ours["output_ids"] == theirs["output_ids"]
    assert ours["meta_info"]["finish_reason"] == theirs["meta_info"]["finish_reason"]
    for kind in ("token", "top", "token_ids"):
        name = f"output_{kind}_logprobs"
        got, wanted = (_pairs(reply["meta_info"].get(name) or []) for reply in (ours, theirs))
        np.testing.assert_allclose(got, wanted, atol=2e-3, rtol=0, err_msg=name)


def _pairs(entries):
    """(value, id) for each entry. Any token will do where all that are left are ruled out."""
    if entries and not isinstance(entries[0][0], float | int | None):
        entries = [entry for place in entries for entry in place]
    return [
        (value, token if value > np.finfo(np.float32).min else -1) for value, token, _ in entries
    ]


def greedy_bodies(count):
    """Requests for the tiny model in SGLang's own fields, each of which a third of them use."""
    rng = random.Random(0)

    def ids(n):
        return rng.sample(range(TINY_VOCAB), n)

    def some(choices):
        return {name: choose() for name, choose in choices.items() if rng.random() < 1 / 3}

    params = {
        "repetition_penalty": lambda: rng.choice([0.5, 1.8]),
        "frequency_penalty": lambda: rng.choice([-1.5, 0.7]),
        "presence_penalty": lambda: rng.choice([-2.0, 1.0]),
        "logit_bias": lambda: {str(token): rng.uniform(-4, 6) for token in [TINY_EOS, *ids(8)]},
        "min_new_tokens": lambda: 4,
        "stop_token_ids": lambda: ids(30),
    }
    logprobs = {"top_logprobs_num": lambda: rng.choice([1, 5]), "token_ids_logprob": lambda: ids(3)}
    bodies = []
    for i in range(count):
        fields = {"temperature": 0, "max_new_tokens": rng.randint(6, 14)} | some(params)
        if i % 5 == 0:
            fields["regex"] = "[a-c]{20}"
        body = {"input_ids": ids(rng.randint(1, 60)), "sampling_params": fields}
        bodies.append(body | ({"return_logprob": True} | some(logprobs) if i % 3 else {}))
    return bodies


CONTROLS = [
    {},
    {"dry_multiplier": 3.0, "dry_allowed_length": 0, "xtc_probability": 0.5, "xtc_threshold": 0.02},
    {"no_repeat_ngram_size": 1, "typical_p": 0.7},
    {"repetition_penalty": 3.0, "penalty_last_n": 5, "top_p": 0.9, "top_p_decay": 0.8},
]


def seeded_bodies(count):
    """Requests with samedraw's controls, whose draws depend on their position and history."""
    rng = random.Random(1)
    return [
        {
            "input_ids": rng.sample(range(TINY_VOCAB), rng.randint(1, 60)),
            "sampling_params": {
                "sampling_seed": i,
                "temperature": 1.25,
                "max_new_tokens": 16,
                "ignore_eos": True,
                "custom_params": CONTROLS[i % len(CONTROLS)],
            },
        }
        for i in range(count)
    ]


@torch.no_grad()
def seeded_tokens(model_folder, bodies, watermark=None):
    """What a `Runner` draws for each of `seeded_bodies`, from transformers' logits."""
    model, results = AutoModelForCausalLM.from_pretrained(model_folder), []
    for body in bodies:
        given, prompt = body["sampling_params"], body["input_ids"]
        runner = samedraw.Runner(TINY_VOCAB, watermark=watermark)
        fields = {"seed": given["sampling_seed"], "temperature": given["temperature"]}
        runner.add_request("a", prompt, samedraw.SamplingParams(**fields, **given["custom_params"]))
        for _ in range(given["max_new_tokens"]):
            tokens = torch.tensor([prompt + runner.output_token_ids("a")])
            runner.step(["a"], model(tokens).logits[:, -1])
        results.append(runner.output_token_ids("a"))
    return results
