"""What each check sends: for every parameter, settings under which a fault in it would show."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from samedraw.check.dialects import dialect_of
from samedraw.check.records import Mode, Server, WrongRule

_NO_PLACE = "OpenAI's API has no place for it"
_NEEDS_MARKERS = "it needs the model's thinking markers, which a server does not tell"
_NEEDS_FLAG = "kept sets need a server that was started for them"
NOT_PROBED = {
    "logits_processors": _NO_PLACE,
    "return_entropy": _NO_PLACE,
    "prompt_logprob_start": _NO_PLACE,
    "prompt_logprob_token_ids": _NO_PLACE,
    "return_sampling_mask": _NEEDS_FLAG,
    "max_kept_tokens": _NEEDS_FLAG,
    "thinking_token_budget": _NEEDS_MARKERS,
    "thinking_params": _NEEDS_MARKERS,
    "watermark": "it needs the server's key: use `samedraw detect`",
}
"""The parameters that no probe can check, each with the reason."""


@dataclass
class Control:
    """The settings of one kind of probe."""

    check: str
    params: dict[str, Any]
    wrong_rules: list[WrongRule]
    closed: list[int]
    """The only tokens that its replies may hold, or none for the whole vocabulary."""
    length: int | None = None
    """Its `max_tokens`, if not the usual."""
    prompt_length: int | None = None
    """How many tokens of the passage follow its first in the prompt, if not the usual few."""
    prompt_end: list[int] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)
    """More fields of its `Probe`."""


def ignored(name: str) -> WrongRule:
    return WrongRule(cause=f"{name} is ignored", changes={name: None})


def edges(name: str) -> list[WrongRule]:
    """The ways in which a filter can be off by one."""
    return [
        WrongRule(cause=f"{name} keeps one token too {word}", changes={name: None}, extra_kept=n)
        for word, n in (("many", 1), ("few", -1))
    ]


class Controls:
    """The probes for one server. Each has a temperature that spreads the draws over its tokens."""

    def __init__(self, server: Server) -> None:
        self._server, self._dialect = server, dialect_of(server)
        # Without a closed vocabulary these are only names, for the list of what was not checked.
        self._words = list(server.words) or list(range(12))
        self._is_raw = server.has_samedraw or server.mode.startswith("raw")

    def __iter__(self) -> Iterator[Control]:
        yield from self._temperature()
        yield from self._filters()
        yield from self._penalties()
        yield from self._masks()
        yield from self._forced_tokens()
        yield from self._endings()
        yield from self._modes()
        yield from self._routes()
        yield from self._ordinary()

    def _field(self, name: str, size: int = 12, /, *others: WrongRule, **params: Any) -> Control:
        """A probe of one parameter, over the first `size` words."""
        rules = [ignored(name), *others]
        return Control(name, {"temperature": 1.5} | params, rules, self._words[:size])

    def _cut(self, name: str, **params: Any) -> Control:
        """A probe of a filter that keeps the likeliest tokens, with mass at its edge."""
        return self._field(name, 12, *edges(name), **{"temperature": 2.0} | params)

    def _temperature(self) -> Iterator[Control]:
        yield self._field("temperature", temperature=2.0)
        yield self._field("temperature", temperature=0.6)
        greedy = WrongRule(cause="temperature 0 is not greedy", changes={"temperature": 1.0})
        yield Control("greedy", {"temperature": 0}, [greedy], self._words, length=12)
        dynamic = {"temperature": 1.0, "dynatemp_range": 3.0}
        yield self._field("dynatemp_range", **dynamic)
        yield self._field("dynatemp_exponent", **dynamic, dynatemp_exponent=4.0)
        seed = WrongRule(cause="seed is ignored", changes={"seed": 2**40})
        rules = [seed] if self._server.replays else []
        yield Control("seed", {"temperature": 2.0}, rules, self._words, length=16)
        yield Control("no seed", {"temperature": 2.0, "seed": None}, [], self._words)

    def _filters(self) -> Iterator[Control]:
        yield self._cut("top_k", top_k=4)
        yield self._cut("top_p", top_p=0.7)
        yield self._cut("min_p", min_p=0.3)
        yield self._cut("top_n_sigma", top_n_sigma=1.2)
        yield self._cut("top_h", top_h=0.6)
        yield self._cut("epsilon_cutoff", epsilon_cutoff=0.08)
        yield self._cut("eta_cutoff", eta_cutoff=0.4)
        yield self._cut("p_less", p_less=True)
        yield self._field("typical_p", typical_p=0.5)
        # Whether XTC acts on a row is a random choice, which only replay can repeat.
        yield self._field("xtc_probability", xtc_probability=0.5 if self._server.replays else 1.0)
        yield self._field("xtc_threshold", xtc_probability=1.0, xtc_threshold=0.25)
        yield self._field("top_p_decay", top_p=0.95, top_p_decay=0.9)
        yield self._field("top_p_min", top_p=0.95, top_p_decay=0.5, top_p_min=0.8)
        first = self._words[0]
        reset = {"top_p": 0.99, "top_p_decay": 0.6, "top_p_reset_id": first}
        yield self._field("top_p_reset_id", 4, **reset, logit_bias={str(first): 1.0})
        # So large a bias rounds the logits to whole numbers, of which many are equal.
        rounding = {str(token): 1.5 * 2**23 for token in self._words}
        ties = self._field("keep_ties", top_k=3, keep_ties=True, logit_bias=rounding)
        yield replace(ties, options={"mode": "raw_logits"})
        yield from self._orders()

    def _orders(self) -> Iterator[Control]:
        order = self._dialect.filter_order

        def swapped(first: str, second: str) -> list[str]:
            return [{first: second, second: first}.get(stage, stage) for stage in order]

        def probe(first: str, second: str, **params: Any) -> Control:
            cause = f"{first} and {second} are applied in the wrong order"
            rule = WrongRule(cause=cause, changes={"filter_order": swapped(first, second)})
            check = f"order of {first} and {second}"
            return Control(check, {"temperature": 2.0} | params, [rule], self._words)

        yield probe("top_k", "top_p", top_k=4, top_p=0.6)
        yield probe("min_p", "top_p", min_p=0.3, top_p=0.6)
        if self._is_raw:
            yield probe("temperature", "top_p", top_p=0.7)
        own_order = swapped("temperature", "top_p")
        yield self._field("filter_order", temperature=2.0, top_p=0.7, filter_order=own_order)

    def _penalties(self) -> Iterator[Control]:
        for name, other, value in (
            ("frequency_penalty", "presence_penalty", 0.7),
            ("presence_penalty", "frequency_penalty", 1.8),
        ):
            changes = {name: None, other: value}
            mistaken = WrongRule(cause=f"{name} is applied as {other}", changes=changes)
            yield self._field(name, 12, mistaken, **{name: value})
        yield self._repetition_penalty()
        yield self._field("penalty_last_n", 6, presence_penalty=2.0, penalty_last_n=2)
        yield self._field("dry_multiplier", 3, dry_multiplier=1.5)
        yield self._field("dry_base", 3, dry_multiplier=0.4, dry_base=5.0)
        yield self._field("dry_allowed_length", 4, dry_multiplier=1.5, dry_allowed_length=1)
        yield self._field("dry_penalty_last_n", 3, dry_multiplier=2.0, dry_penalty_last_n=6)
        yield self._field("dry_breaker_ids", 3, dry_multiplier=2.0, dry_breaker_ids=self._words[:1])

    def _repetition_penalty(self) -> Control:
        """The penalty scales logits, and logprobs differ from those by an unknown offset."""
        server = self._server
        control = self._field("repetition_penalty", repetition_penalty=1.8)
        if server.has_samedraw or server.mode == "raw_logits":
            control.options["mode"] = "raw_logits"
        elif server.engine != "sglang":
            # With every word in the prompt and every logit on one side of 0, the offset cancels.
            bias = -100.0 if server.closure == "allowed_token_ids" else 100.0
            control.params["logit_bias"] = dict.fromkeys(map(str, self._words), bias)
            control.prompt_end = self._words
        return control

    def _masks(self) -> Iterator[Control]:
        words = self._words
        biases = {str(token): 2.0 - i % 3 * 2 for i, token in enumerate(words)}
        yield self._field("logit_bias", logit_bias=biases)
        yield self._field("allowed_token_ids", allowed_token_ids=words[1::2])
        banned = [[words[0]], [words[2]]]
        if self._server.has_samedraw:  # vLLM's own field takes text, which may split otherwise.
            banned.append([words[1], words[3]])
        yield self._field("bad_words_token_ids", 5, bad_words_token_ids=banned)
        # So short a reply cannot use up the words that may follow any one.
        yield replace(self._field("no_repeat_ngram_size", no_repeat_ngram_size=2), length=14)
        recent = {"no_repeat_ngram_size": 1, "no_repeat_ngram_window": 5}
        yield self._field("no_repeat_ngram_window", **recent)
        yield self._field(
            "no_repeat_ngram_exempt_ids", **recent, no_repeat_ngram_exempt_ids=words[:6]
        )
        yield replace(
            self._field("begin_suppress_tokens", begin_suppress_tokens=words[:9]), length=2
        )

    def _forced_tokens(self) -> Iterator[Control]:
        words = self._words
        yield self._field("trace_decode_token_ids", trace_decode_token_ids=words[::-1])
        first = self._field("forced_bos_token_id", forced_bos_token_id=words[-1])
        yield replace(first, length=2, prompt_length=0)
        yield replace(self._field("forced_eos_token_id", forced_eos_token_id=words[-1]), length=4)

    def _endings(self) -> Iterator[Control]:
        words = self._words
        yield Control("max_tokens", {}, [], [], length=3)
        yield self._field("stop_token_ids", stop_token_ids=words[:3])
        eager = {"stop_token_ids": words[:1], "logit_bias": {str(words[0]): 20.0}}
        off_by_one = [
            WrongRule(cause=f"min_tokens is one too {word}", changes={"min_tokens": 6 + n})
            for word, n in (("high", 1), ("low", -1))
        ]
        yield self._field("min_tokens", 12, *off_by_one, **eager, min_tokens=6)
        yield self._field("min_length", **eager, min_length=16)
        late = {"stop_token_ids": words[:1], "logit_bias": {str(words[0]): -40.0}}
        name = "exponential_decay_length_penalty"
        yield replace(self._field(name, **late, **{name: [4, 1.2]}), options={"mode": "raw_logits"})
        pattern = {"min_pattern_size": 1, "max_pattern_size": 2, "min_count": 3}
        yield self._field("repetition_detection", 2, repetition_detection=pattern)
        eos = self._server.eos
        ending = {"logit_bias": {str(eos or 0): 60.0}, "ignore_eos": True}
        closed = [*words[:2], eos or 0]
        yield Control("ignore_eos", ending, [ignored("ignore_eos")], closed, length=4)

    def _modes(self) -> Iterator[Control]:
        modes: tuple[Mode, ...] = ("tempered_logprobs", "processed_logprobs", "processed_logits")
        rule = WrongRule(cause="logprobs_mode is ignored", changes={"logprobs_mode": "raw_logits"})
        for mode in modes:
            params = {"temperature": 2.0, "frequency_penalty": 1.0, "top_k": 8}
            yield Control("logprobs_mode", params, [rule], self._words, 8, options={"mode": mode})

    def _routes(self) -> Iterator[Control]:
        """Probes of each endpoint, since each has its own code for parameters and logprobs."""
        params = {"temperature": 2.0, "top_k": 5, "top_p": 0.9}
        rules = [ignored("top_k")]
        for check, options in (
            ("completions", {"route": "completions"}),
            ("completions, streamed", {"route": "completions", "stream": True}),
            ("chat", {"route": "chat"}),
            ("chat, streamed", {"route": "chat", "stream": True}),
            ("n", {"route": "completions", "n": 3}),
        ):
            yield Control(check, params, rules, self._words, options=options)
        stop = "".join(list(self._server.words.values())[:2])
        for check, stream in (("stop", False), ("stop, streamed", True)):
            options = {"route": "completions", "stop": stop, "stream": stream}
            rule = WrongRule(cause="stop is ignored")
            yield Control(check, {"temperature": 2.0}, [rule], self._words[:2], options=options)

    def _ordinary(self) -> Iterator[Control]:
        """Requests over the whole vocabulary, as users send them."""
        for _ in range(2):
            yield Control("whole vocabulary", {}, [], [], length=24)
        filters: dict[str, dict[str, Any]] = {
            "top_k": {"temperature": 1.3, "top_k": 4},
            "min_p": {"temperature": 0.8, "min_p": 0.2},
        }
        if self._server.has_samedraw or self._server.mode.endswith("logprobs"):
            filters["top_p"] = {"top_p": 0.5}
        for name, params in filters.items():
            yield Control(f"{name}, whole vocabulary", params, [ignored(name)], [], length=16)
        scored = {"scores_prompt": True}
        yield Control("prompt_logprobs", {}, [], [], length=1, prompt_length=24, options=scored)
