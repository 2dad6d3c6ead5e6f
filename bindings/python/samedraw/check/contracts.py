"""What must hold of any reply, whatever was drawn: its logprobs' form, its end and its text."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from samedraw.check.records import MASKED, Choice, Probe, Server
from samedraw.check.replay import sampling_params
from samedraw.sampling import sample

_ENDING_FIELDS = ("max_tokens", "stop_token_ids", "ignore_eos", "repetition_detection")
ENDING_CHECKS = (*_ENDING_FIELDS, "stop", "stop, streamed")
"""The checks that are decided by where a reply ends, with no need of the server's noise."""
_MASS_SLACK = 0.03  # Enough for logprobs in 16 bits.


def logprobs_fault(server: Server, probe: Probe, choice: Choice) -> str | None:
    """What is wrong with the token and the top or named logprobs, if anything is."""
    tokens, rows = choice.tokens, choice.rows
    if not len(tokens) == len(choice.logprobs) == len(rows):
        return "there is not one logprob for each token"
    is_named = shows_named(server, probe)
    for token, value, row in zip(tokens, choice.logprobs, rows, strict=True):
        if is_named and not row.keys() >= set(probe.closed):
            return "logprob_token_ids is ignored"
        if not probe.closed and len(row) != server.top and not probe.mode.startswith("processed"):
            return f"there are {len(row)} top logprobs where {server.top} were asked for"
        if not math.isclose(row.get(token, value), value, rel_tol=1e-2, abs_tol=1e-3):
            return "a token's logprob is not the one that its row has for it"
        if not probe.closed and token not in row and value > min(row.values(), default=0) + 1e-3:
            return "the top logprobs leave out a token that is likelier than the last of them"
        mass = sum(math.exp(min(shown, 1)) for shown in row.values() if shown > MASKED)
        is_whole = is_named and not probe.mode.startswith("raw")
        if probe.mode.endswith("logprobs") and (
            mass > 1 + _MASS_SLACK or (is_whole and mass < 1 - _MASS_SLACK and token in row)
        ):
            return "the logprobs are not normalised"
    return None


def shows_named(server: Server, probe: Probe) -> bool:
    """Whether a reply's logprobs are those of the tokens that the probe named, and not a top n."""
    has_them = server.engine != "sglang" or probe.route == "native"
    return bool(probe.closed) and server.names_tokens and has_them


def prompt_fault(probe: Probe, choice: Choice) -> str | None:
    """What is wrong with the form of the prompt's logprobs, if anything is."""
    rows = choice.prompt_rows
    if not rows:
        return "prompt_logprobs is ignored"
    if len(rows) != len(probe.prompt):
        return "there is not one logprob for each token of the prompt"
    if any(token not in row for token, row in zip(probe.prompt[1:], rows[1:], strict=True)):
        return "the prompt's logprobs are not those of its tokens"
    return None


def expected_end(
    server: Server, params: Mapping[str, Any], tokens: list[int]
) -> tuple[int, str] | None:
    """The length at which a `Runner` ends an output that starts with `tokens`, and its reason."""
    if not tokens:
        return None
    fields = {name: params.get(name) for name in _ENDING_FIELDS}
    width = max(*tokens, *server.words, server.eos or 0) + 1
    reasons = (
        sample(
            torch.zeros(1, width).expand(len(tokens), width),
            sampling_params(fields | {"temperature": 0, "trace_decode_token_ids": tokens}),
            [[0]] * len(tokens),
            [tokens[:length] for length in range(len(tokens))],
            eos_token_ids=server.eos,
        )
        .tolists()
        .finish_reasons
    )
    return next(((i, reason) for i, reason in enumerate(reasons, 1) if reason), None)


def ending_fault(server: Server, probe: Probe, choice: Choice) -> tuple[str, str] | None:
    """The check to blame for a reply that ends at the wrong place, and the cause."""
    params, length = probe.params, len(choice.tokens)
    end = expected_end(server, params, choice.tokens)
    if end is None:
        # An open reply may end at another EOS token of the model's.
        if choice.finish == "stop" and (probe.stop or not probe.closed):
            return None
        if params.get("ignore_eos") and server.eos in choice.tokens[-1:]:
            return "ignore_eos", "ignore_eos is ignored"
        return "max_tokens", "a reply ends before max_tokens for no reason"
    at, reason = end
    if at < length:
        name = {"length": "max_tokens", "repetition": "repetition_detection"}.get(reason)
        name = name or ("stop_token_ids" if "stop_token_ids" in params else "ignore_eos")
        return name, "EOS does not end a reply" if name == "ignore_eos" else f"{name} is ignored"
    if reason == "repetition" and server.engine == "sglang":
        reason = "length"  # Its API has no such reason.
    may_be_either = length == params.get("max_tokens") and choice.finish in ("stop", "length")
    if choice.finish != reason and not (may_be_either and (reason != "length" or _may_stop(probe))):
        return probe.check, f"the finish reason is {choice.finish!r} where it should be {reason!r}"
    return None


def shows_ending(probe: Probe, choice: Choice) -> bool:
    """Whether a reply that ends rightly would have ended elsewhere without the probe's control."""
    is_full = len(choice.tokens) == probe.params.get("max_tokens")
    return is_full == bool(probe.params.get("ignore_eos"))


def text_fault(server: Server, probe: Probe, choice: Choice) -> str | None:
    """What is wrong with a completion's text, which must be its tokens' up to a stop string."""
    if not all(server.words.get(token) for token in choice.tokens):
        return None
    whole = "".join(server.words[token] for token in choice.tokens)
    stop = probe.stop
    if stop and stop in choice.text:
        return "stop is ignored" if choice.finish != "stop" else "the text holds its stop string"
    if stop and server.engine == "llama.cpp" and choice.finish == "stop":
        return None  # It drops the stop string's tokens from the reply.
    if stop and (stop in whole) != (choice.finish == "stop"):
        return "a reply does not end where its stop string is"
    expected = whole.partition(stop)[0] if stop else whole
    if choice.text.strip() != expected.strip():
        return "the text is not that of the tokens"
    return None


def _may_stop(probe: Probe) -> bool:
    return bool(probe.stop) or not probe.closed
