"""Faults to plant in a proxy before a server with vLLM's API.

Each has a pattern for the cause that the checker should name.
"""

import copy
import itertools
import random
import re
from collections.abc import Callable
from typing import NamedTuple

from check.local import Answer

# Those that a request has as vLLM's own fields, and then those in vllm_xargs.
PARAMETERS = """
    temperature top_k top_p min_p repetition_penalty frequency_penalty presence_penalty logit_bias
    allowed_token_ids min_tokens stop_token_ids ignore_eos repetition_detection stop n
    logprob_token_ids prompt_logprobs
    bad_words_token_ids trace_decode_token_ids penalty_last_n no_repeat_ngram_size
    no_repeat_ngram_window no_repeat_ngram_exempt_ids dry_multiplier dry_base dry_allowed_length
    dry_penalty_last_n dry_breaker_ids top_n_sigma typical_p epsilon_cutoff eta_cutoff
    xtc_probability xtc_threshold dynatemp_range dynatemp_exponent top_p_decay top_p_min
    top_p_reset_id filter_order p_less keep_ties top_h logprobs_mode begin_suppress_tokens
    forced_bos_token_id forced_eos_token_id min_length exponential_decay_length_penalty
"""
# A request that states one of these stays as it is, so that a cache before the server can answer.
_NEUTRAL = {"top_k": -1, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
_NEUTRAL |= {"frequency_penalty": 0, "presence_penalty": 0}
_FILTERS = ("temperature", "top_k", "top_p", "min_p")


class Fault(NamedTuple):
    plant: Callable
    """Takes a server, and returns the proxy before it."""
    cause: str
    check: str | None
    """The check that should fail, or None for a fault that any could show."""


def on_requests(edit):
    """A fault that changes each request's body in place."""

    def plant(server):
        def proxy(call):
            call = copy.deepcopy(call)
            # A server still refuses a bad value of a control that it fails to apply.
            if call.body and call.body.get("vllm_xargs", {}).get("top_h") != -1:
                edit(call.body)
            return server(call)

        return proxy

    return plant


def on_logprobs(edit):
    """A fault that changes the logprobs of each whole completion in place."""

    def plant(server):
        def proxy(call):
            answer = server(call)
            is_whole = isinstance(answer.content, dict) and call.path == "/v1/completions"
            for choice in answer.content.get("choices", []) if is_whole else []:
                if logprobs := choice.get("logprobs"):
                    edit(logprobs)
            return answer

        return proxy

    return plant


def ignoring(name):
    def edit(body):
        if name not in _NEUTRAL or body.get(name) != _NEUTRAL[name]:
            body.pop(name, None)
        body.get("vllm_xargs", {}).pop(name, None)
        if name == "bad_words_token_ids":
            body.pop("bad_words", None)

    return on_requests(edit)


def scaling(name, factor):
    def edit(body):
        if value := body.get(name):
            extras = body.get("vllm_xargs", {})
            # vLLM refuses a temperature above 2, which samedraw's worker takes in vllm_xargs.
            is_past_limit = name == "temperature" and "logprobs_mode" in extras
            if name == "temperature" and body["max_tokens"] == 1:
                return  # The checker is still finding out what the server offers.
            scaled = value * factor if name != "top_p" or value < 1 else 1
            (extras if is_past_limit else body)[name] = scaled

    return on_requests(edit)


def _off_by(name, step):
    def edit(body):
        if body.get(name, 0) > 1:
            body[name] += step

    return on_requests(edit)


def _ordered(*stages):
    def edit(body):
        if body.get("top_p", 1) < 1:
            body.setdefault("vllm_xargs", {}).setdefault("filter_order", list(stages))

    return on_requests(edit)


@on_requests
def _swap_penalties(body):
    names = ("frequency_penalty", "presence_penalty")
    body.update(zip(names, [body.get(name, 0) for name in reversed(names)], strict=True))


@on_requests
def _one_token_more(body):
    body["max_tokens"] += body["max_tokens"] > 2


@on_requests
def _fixed_seed(body):
    body.setdefault("seed", 42)


@on_requests
def _hidden_top_k(body):
    if body.get("top_k") == -1:
        body["top_k"] = 20


def _neighbours_parameters(server):
    """Every eighth request gets the filters of the one before, as from a slot left uncleared."""
    count, last = itertools.count(), {}

    def edit(body):
        own = {name: body[name] for name in _FILTERS if name in body}
        if "seed" in body and next(count) % 8 == 7:
            body.update(last)
        last.update(own)

    return on_requests(edit)(server)


def _stale_context(server):
    """Half of the replies start from another first token. Scoring a prompt reads no cache."""
    rng = random.Random(0)

    def edit(body):
        prompt = body.get("prompt")
        if isinstance(prompt, list) and "prompt_logprobs" not in body and rng.random() < 0.5:
            prompt[0:2] = prompt[-1], prompt[-1]

    return on_requests(edit)(server)


def _one_bad_replica(server):
    """Four replicas in front of one server, of which the third ignores top_p."""
    bad = ignoring("top_p")(server)

    def proxy(call):
        rank = int(call.headers.pop("x-data-parallel-rank", 0))
        if rank >= 4:
            message = f"data_parallel_rank {rank} is out of range [0, 4)."
            return Answer({"error": {"message": message}}, 400)
        return (bad if rank == 2 else server)(call)

    return proxy


def _one_hidden_bad_replica(server):
    """A balancer that takes no rank, and whose every fourth request is 10% too hot."""
    count, bad = itertools.count(), scaling("temperature", 1.1)(server)
    return lambda call: (bad if next(count) % 4 == 3 else server)(call)


@on_logprobs
def _shifted(logprobs):
    rows = logprobs["top_logprobs"]
    rows[:] = rows[:1] + rows[:-1]
    values = zip(logprobs["tokens"], rows, logprobs["token_logprobs"], strict=True)
    logprobs["token_logprobs"] = [row.get(token, value) for token, row, value in values]


@on_logprobs
def _swapped(logprobs):
    """The two likeliest tokens that were not drawn have each other's logprobs."""
    for token, row in zip(logprobs["tokens"], logprobs["top_logprobs"], strict=True):
        others = sorted(row.keys() - {token}, key=row.get)[-2:]
        row.update(zip(others, [row[other] for other in reversed(others)], strict=True))


@on_logprobs
def _late_token_logprobs(logprobs):
    values = logprobs["token_logprobs"]
    values[:] = values[:1] + values[:-1]


def _ignored(name):
    check = {"logprob_token_ids": None}.get(name, name)
    return Fault(ignoring(name), f"{name} is ignored", check)


def _misordered(first, second, *stages):
    cause = f"{first} and {second} are applied in the wrong order"
    return Fault(_ordered(*stages), cause, f"order of {first} and {second}")


_ANY_CAUSE = "."
FAULTS = {
    **{f"{name} ignored": _ignored(name) for name in PARAMETERS.split()},
    "seed ignored": Fault(ignoring("seed"), "a seed does not repeat", "seed"),
    "one seed for all": Fault(_fixed_seed, "without a seed share their noise", "no seed"),
    "temperature 2% high": Fault(scaling("temperature", 1.02), r"about 1\.0[1-3] times", None),
    "temperature 5% low": Fault(scaling("temperature", 0.95), r"about 0\.9[4-6]", None),
    "temperature 10% high": Fault(scaling("temperature", 1.1), r"about 1\.(09|1)", None),
    "temperature 25% high": Fault(scaling("temperature", 1.25), r"about 1\.2", None),
    "top_k one high": Fault(_off_by("top_k", 1), "top_k keeps one token too many", "top_k"),
    "top_k one low": Fault(_off_by("top_k", -1), "top_k keeps one token too few", "top_k"),
    "top_p 5% high": Fault(scaling("top_p", 1.05), _ANY_CAUSE, "top_p"),
    "min_tokens one low": Fault(_off_by("min_tokens", -1), "is one too low", "min_tokens"),
    "max_tokens one high": Fault(_one_token_more, "max_tokens is ignored", "max_tokens"),
    "a hidden top_k": Fault(_hidden_top_k, "outside the top logprobs", "whole vocabulary"),
    "top_p before top_k": _misordered("top_k", "top_p", "temperature", "min_p", "top_p"),
    "temperature after top_p": _misordered("temperature", "top_p", "top_p", "temperature"),
    "penalties swapped": Fault(_swap_penalties, "applied as presence", "frequency_penalty"),
    "a neighbour's parameters": Fault(_neighbours_parameters, "another request's", None),
    "one bad replica": Fault(_one_bad_replica, "top_p is ignored.*only on replica 2", "top_p"),
    "one bad replica, unseen": Fault(_one_hidden_bad_replica, _ANY_CAUSE, None),
    "logprobs shifted": Fault(_shifted, "shifted by one position", None),
    "logprobs swapped": Fault(_swapped, _ANY_CAUSE, None),
    "token logprobs late": Fault(_late_token_logprobs, "not the one that its row has", None),
    "a stale context": Fault(_stale_context, "stale cache", "whole vocabulary"),
}


def is_named(fault, report):
    """Whether some failure gives the fault's cause."""
    failures = report.deployments[0].failures
    return any(re.search(fault.cause, f"{one.reason} {one.detail}") for one in failures)
