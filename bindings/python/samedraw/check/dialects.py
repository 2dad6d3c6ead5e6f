"""How each engine takes a probe, and where its rules differ from samedraw's defaults.

Every request states all the common fields, since a server fills in the rest from its model.
"""

import json
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from samedraw.check.records import Closure, Engine, Probe, Request, Server
from samedraw.fields import FIELDS

CHAT_MESSAGES = [{"role": "user", "content": "Tell me about the sea."}]
_NEUTRAL = {
    "temperature": 1.0,
    "top_k": -1,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
}
_COMMON = frozenset((*_NEUTRAL, "seed", "logit_bias", "max_tokens", "ignore_eos"))


class Dialect(ABC):
    title: ClassVar[str]
    owner: ClassVar[str]
    """Its `owned_by` in /v1/models."""
    own_fields: ClassVar[frozenset[str]]
    """The parameters that it takes without samedraw."""
    filter_order: ClassVar[list[str]]
    closures: ClassVar[tuple[Closure, ...]] = ("logit_bias",)
    """The fields that may confine a reply to a few tokens, in the order to try them."""
    closing_bias: ClassVar[float] = 300.0
    """The `logit_bias` that does so."""
    tops: ClassVar[tuple[int, ...]] = (20, 5)
    """The numbers of top logprobs to try."""
    scores_prompts: ClassVar[bool] = True

    def __init__(self, server: Server) -> None:
        self.server = server

    @abstractmethod
    def request(self, probe: Probe) -> Request: ...

    def tokenize(self, text: str) -> Request:
        """A request for the text's tokens. It uses /v1/completions, which every gateway passes."""
        body = {"model": self.server.model, "prompt": text, "max_tokens": 1}
        return Request(path="/v1/completions", body=body | {"return_token_ids": True})

    def takes(self, field: str) -> bool:
        return field in self.own_fields or (self.server.has_samedraw and field in FIELDS)

    def meaning(self, params: dict[str, Any]) -> dict[str, Any]:
        """The fields with which a `Runner` does what this engine should do with `params`."""
        return {"filter_order": self.filter_order} | params

    def _fields(self, probe: Probe) -> dict[str, Any]:
        """The probe's parameters, with the field that closes its vocabulary."""
        fields: dict[str, Any] = _NEUTRAL | probe.params
        if probe.closed and self.server.closure == "allowed_token_ids":
            fields.setdefault("allowed_token_ids", probe.closed)
        elif probe.closed:
            biases = {str(token): 0 for token in probe.closed} | fields.get("logit_bias", {})
            lift = self.closing_bias - max(biases.values())
            fields["logit_bias"] = {token: bias + lift for token, bias in biases.items()}
        return fields

    def _take_extras(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Remove samedraw's own controls from `fields`, and return them."""
        return {name: _flat(fields.pop(name)) for name in sorted(fields.keys() - self.own_fields)}

    def _openai(self, probe: Probe, fields: dict[str, Any], top: int) -> Request:
        body: dict[str, Any] = {"model": self.server.model}
        if probe.route == "chat":
            path = "/v1/chat/completions"
            body |= {"messages": CHAT_MESSAGES, "logprobs": True, "top_logprobs": top}
        else:
            path = "/v1/completions"
            body |= {"prompt": probe.prompt, "logprobs": top}
        if probe.stream:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        if probe.n > 1:
            body["n"] = probe.n
        if probe.stop:
            body["stop"] = [probe.stop]
        return Request(path=path, body=body | fields)


class Vllm(Dialect):
    title = "vLLM"
    owner = "vllm"
    own_fields = _COMMON | {
        "allowed_token_ids",
        "bad_words_token_ids",
        "min_tokens",
        "repetition_detection",
        "stop_token_ids",
    }
    filter_order: ClassVar[list[str]] = ["temperature", "min_p", "top_k", "top_p"]
    closures = ("allowed_token_ids", "logit_bias")
    closing_bias = 100.0  # vLLM clamps a bias to this.

    def request(self, probe: Probe) -> Request:
        server, fields = self.server, self._fields(probe)
        extras = self._take_extras(fields)
        if server.has_samedraw:
            if not probe.scores_prompt:  # A prompt's logprobs follow the server's own mode.
                extras["logprobs_mode"] = probe.mode
            if max(fields.get("logit_bias", {}).values(), default=0) > self.closing_bias:
                extras["logit_bias"] = _flat(fields.pop("logit_bias"))
        if words := fields.pop("bad_words_token_ids", None):
            if server.has_samedraw:
                extras["bad_words_token_ids"] = _flat(words)
            else:
                fields["bad_words"] = [server.words[token].strip() for (token,) in words]
        fields |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
        fields["watermarking"] = False
        if extras:
            fields["vllm_xargs"] = extras
        if probe.scores_prompt:
            fields["prompt_logprobs"] = server.top
        is_named = bool(probe.closed) and server.names_tokens
        if is_named:
            fields["logprob_token_ids"] = probe.closed
        request = self._openai(probe, fields, 0 if is_named else server.top)
        if probe.replica is not None:
            request.headers["X-data-parallel-rank"] = str(probe.replica)
        return request


class Sglang(Dialect):
    """SGLang's API. Only /generate gives the ids of top logprobs, and takes named tokens."""

    title = "SGLang"
    owner = "sglang"
    own_fields = _COMMON | {"min_tokens", "stop_token_ids"}
    filter_order: ClassVar[list[str]] = ["temperature", "top_p", "min_p", "top_k"]
    _RENAMED: ClassVar[dict[str, str]] = {
        "max_tokens": "max_new_tokens",
        "min_tokens": "min_new_tokens",
        "seed": "sampling_seed",
    }

    def request(self, probe: Probe) -> Request:
        server, fields = self.server, self._fields(probe)
        extras = self._take_extras(fields)
        if server.has_samedraw and probe.mode.startswith("raw"):
            # SGLang's own penalty would change the raw logits, so samedraw's is used.
            extras["repetition_penalty"] = fields.pop("repetition_penalty")
        if server.has_samedraw and probe.mode != server.mode:
            extras["logprobs_mode"] = probe.mode
        if extras:
            fields["custom_params"] = extras
        routing = {} if probe.replica is None else {"routed_dp_rank": probe.replica}
        if probe.route != "native":
            if probe.route == "completions":
                fields["return_token_ids"] = True
            return self._openai(probe, fields | routing, len(probe.closed))
        params = {self._RENAMED.get(name, name): value for name, value in fields.items()}
        body = {"input_ids": probe.prompt, "sampling_params": params, "return_logprob": True}
        if probe.closed:
            body["token_ids_logprob"] = probe.closed
        else:
            body["top_logprobs_num"] = server.top
        if probe.scores_prompt:
            body["logprob_start_len"] = 0
        return Request(path="/generate", body=body | routing)


class LlamaCpp(Dialect):
    """llama-server's API. It takes no named tokens, so a long top n must hold the closed ones."""

    title = "llama-server"
    owner = "llamacpp"
    own_fields = _COMMON | {
        "dry_allowed_length",
        "dry_base",
        "dry_multiplier",
        "dry_penalty_last_n",
        "dynatemp_exponent",
        "dynatemp_range",
        "filter_order",
        "penalty_last_n",
        "top_n_sigma",
        "typical_p",
        "xtc_probability",
        "xtc_threshold",
    }
    # Top-k comes first, to remove the tokens that a closing bias only makes unlikely.
    filter_order: ClassVar[list[str]] = [
        "top_k",
        "top_n_sigma",
        "typical_p",
        "top_p",
        "min_p",
        "xtc",
        "temperature",
    ]
    tops = (128,)
    scores_prompts = False
    _RENAMED: ClassVar[dict[str, str]] = {
        "repetition_penalty": "repeat_penalty",
        "penalty_last_n": "repeat_last_n",
    }

    def tokenize(self, text: str) -> Request:
        return Request(path="/tokenize", body={"content": text, "add_special": True})

    def meaning(self, params: dict[str, Any]) -> dict[str, Any]:
        fields = super().meaning(params)
        if fields.get("penalty_last_n") is None:
            fields["penalty_last_n"] = -1
        if fields.get("ignore_eos"):
            fields["bad_words_token_ids"] = [[self.server.eos]]
        return fields

    def request(self, probe: Probe) -> Request:
        defaults = {name: FIELDS[name].default for name in sorted(self.own_fields - _COMMON)}
        fields = defaults | self._fields(probe)
        fields["top_k"] = probe.params.get("top_k", len(probe.closed))
        fields["penalty_last_n"] = probe.params.get("penalty_last_n", -1)
        fields.setdefault("seed", -1)
        order = fields.pop("filter_order") or self.filter_order
        chain = ["penalties", "dry", *order]
        fields["samplers"] = ["typ_p" if name == "typical_p" else name for name in chain]
        fields["mirostat"] = 0
        renamed = {self._RENAMED.get(name, name): value for name, value in fields.items()}
        return self._openai(probe, renamed, self.server.top)


DIALECTS: dict[Engine, type[Dialect]] = {"vllm": Vllm, "sglang": Sglang, "llama.cpp": LlamaCpp}


def dialect_of(server: Server) -> Dialect:
    return DIALECTS[server.engine](server)


def _flat(value: Any) -> Any:
    """A nested value as JSON text, since `vllm_xargs` and `custom_params` take only flat ones."""
    is_nested = isinstance(value, dict) or (isinstance(value, list) and isinstance(value[0], list))
    return json.dumps(value) if is_nested else value
