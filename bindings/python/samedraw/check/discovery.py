"""Find out what a server offers, by asking it."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel

from samedraw.check.client import Client
from samedraw.check.dialects import DIALECTS, dialect_of
from samedraw.check.draws import Draws
from samedraw.check.records import MASKED, CheckError, Engine, Exchange, Probe, Request, Server
from samedraw.check.replay import replays_of
from samedraw.check.replies import Reader, parse

PASSAGE = (
    "It was the end of the day, and a man in the town said that it is time to go to the sea with "
    "a friend. It is not far, and for that he was in luck, for he had to be on the road with us."
)
VOCABULARY_SIZE = 12
_EOS_TEXTS = (
    "</s>",
    "<eos>",
    "<end_of_turn>",
    "<|end|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|eot_id|>",
    "<|im_end|>",
    "<|return|>",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
)
_MOST_REPLICAS = 1024


class _Model(BaseModel):
    id: str
    owned_by: str | None = None


class _Models(BaseModel):
    data: list[_Model]


def discover(client: Client, model: str | None, engine: Engine | None) -> Server:
    server = _identify(client, model, engine)
    asker = _Asker(client, server)
    asker.find_passage()
    asker.find_logprobs()
    asker.find_samedraw()
    asker.find_replicas()
    asker.find_words()
    if server.closure:
        asker.find_eos()
    server.replays = server.has_samedraw or asker.has_samedraws_noise()
    return server


def _identify(client: Client, name: str | None, engine: Engine | None) -> Server:
    """Find the engine and the model. A gateway that names no engine is taken for vLLM."""
    request = Request(path="/v1/models")
    models = parse(client, _Models, request, client.fetch([request])[0]).data
    model = next((model for model in models if name in (None, model.id)), None)
    if model is None:
        names = client.quote(", ".join(model.id for model in models)) or "none"
        raise CheckError(f"{client.url} does not have the model to check. It has: {names}")
    owners: dict[str | None, Engine] = {kind.owner: key for key, kind in DIALECTS.items()}
    return Server(
        url=client.url,
        engine=engine or owners.get(model.owned_by, "vllm"),
        model=client.without_key(model.id),
        needs_key=client.has_key,
    )


class _Asker:
    """Fills in a `Server`. Each question uses the answers before it."""

    def __init__(self, client: Client, server: Server) -> None:
        self.client, self.server = client, server
        self.dialect, self.reader = dialect_of(server), Reader(client, server)

    def find_passage(self) -> None:
        (self.server.passage,) = self._tokenize([PASSAGE])
        if len(self.server.passage) < 32:
            raise CheckError(
                f"{self.server.url} gave no token ids when it was asked as {self.dialect.title}. "
                "If it is another engine, name that with --engine"
            )

    def find_logprobs(self) -> None:
        """Find how many it gives, and whether they follow the temperature and the filters."""
        server = self.server
        for top in self.dialect.tops:
            server.top = top
            plain, hot, cut = self._ask(
                self._probe(max_tokens=8),
                self._probe(temperature=2.0),
                self._probe(top_k=2),
            )
            if plain.status == 200:
                break
        values, hot_values, cut_values = (self._first_values(one) for one in (plain, hot, cut))
        masses = [sum(math.exp(min(v, 1)) for v in row.values()) for row in plain.choices[0].rows]
        kind = "logprobs" if 1e-4 < min(masses) <= max(masses) < 1.05 else "logits"
        if len(cut_values) < len(values):
            server.mode = "processed_logprobs" if kind == "logprobs" else "processed_logits"
        elif hot_values[0] - hot_values[-1] < 0.7 * (values[0] - values[-1]):
            server.mode = "tempered_logprobs"
        else:
            server.mode = "raw_logprobs" if kind == "logprobs" else "raw_logits"

    def find_samedraw(self) -> None:
        """Send a bad value of a control that only samedraw has. A stock engine ignores it."""
        if self.server.engine != "llama.cpp":
            good, bad = self._ask(self._probe(top_h=0.5), self._probe(top_h=-1.0))
            self.server.has_samedraw = good.status == 200 and "top_h" in bad.error

    def find_replicas(self) -> None:
        """Ask for a data-parallel rank that is out of range. The refusal gives the range."""
        (reply,) = self._ask(self._probe().model_copy(update={"replica": _MOST_REPLICAS}))
        if found := re.search(r"out of range \[0, (\d{1,3})\)", reply.error):
            self.server.replicas = max(int(found[1]), 1)

    def find_words(self) -> None:
        """Find the closed vocabulary. Forcing each common token of the passage gives its text."""
        server = self.server
        common = [token for token, _ in Counter(server.passage[1:]).most_common(20)]
        server.names_tokens = server.engine != "llama.cpp"
        for closure in ("allowed_token_ids",) if server.has_samedraw else self.dialect.closures:
            server.closure = closure
            replies = self._ask(*(self._probe([token]) for token in common))
            if all(reply.choices for reply in replies):
                break
        else:
            server.closure, server.names_tokens = None, False
            return

        words: dict[str, tuple[int, str]] = {}
        for token, reply in zip(common, replies, strict=True):
            choice = reply.choices[0]
            if choice.tokens == [token] and choice.text.strip().isalpha():
                words.setdefault(choice.text.strip(), (token, choice.text))
        server.words = dict(list(words.values())[:VOCABULARY_SIZE])
        if len(server.words) < VOCABULARY_SIZE:  # The checks will show what is wrong.
            server.words = dict.fromkeys(common[:VOCABULARY_SIZE], "")
        if len(server.words) < VOCABULARY_SIZE:
            raise CheckError(f"{server.url} gave a passage of {len(common)} distinct token ids")
        if server.engine == "vllm" and not server.has_samedraw:  # An older release names none.
            (reply,) = self._ask(self._probe(list(server.words)))
            rows = reply.choices[0].rows if reply.choices else []
            server.names_tokens = bool(rows) and len(rows[0]) == VOCABULARY_SIZE

    def find_eos(self) -> None:
        """Force each of the usual markers that is one token, and see which ends a reply."""
        markers = {ids[-1] for ids in self._tokenize(_EOS_TEXTS) if 0 < len(ids) <= 2}
        replies = self._ask(*(self._probe([token], max_tokens=2) for token in sorted(markers)))
        for reply in replies:
            if reply.choices and reply.choices[0].finish == "stop":
                self.server.eos = reply.probe.closed[0]

    def has_samedraws_noise(self) -> bool:
        """Whether replay gives every draw of a few replies.

        Most have only two distinct tokens, so that even an n-gram drafter makes drafts, which
        change a stock engine's noise.
        """
        if self.server.engine != "vllm":
            return False
        words = list(self.server.words)
        probes = [
            self._probe(closed, temperature=2.0 if closed else 1.0, max_tokens=48, seed=seed)
            for seed, closed in enumerate([words[:2], words[2:4], words[4:6], words])
        ]
        trial = self.server.model_copy(update={"replays": True})
        found = [Draws(replay) for one in self._ask(*probes) for replay in replays_of(trial, one)]
        return sum(one.count for one in found) >= 48 and all(one.refuted is None for one in found)

    def _probe(self, closed: Sequence[int] = (), **params: Any) -> Probe:
        return Probe(
            name="",
            check="",
            prompt=self.server.passage[:6],
            params={"max_tokens": 1} | params,
            closed=list(closed),
            mode=self.server.mode,
        )

    def _ask(self, *probes: Probe, tries: int = 4) -> list[Exchange]:
        """Ask again after a status of 500, which llama-server gives for a draw of a stray byte."""
        requests = [self.dialect.request(probe) for probe in probes]
        answered = zip(probes, requests, self.client.fetch(requests), strict=True)
        replies = [self.reader.exchange(*one) for one in answered]
        if tries > 1 and (failed := [one.probe for one in replies if one.status == 500]):
            again = iter(self._ask(*failed, tries=tries - 1))
            return [next(again) if one.status == 500 else one for one in replies]
        return replies

    def _tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        requests = [self.dialect.tokenize(text) for text in texts]
        answered = zip(requests, self.client.fetch(requests), strict=True)
        return [self.reader.token_ids(*one) for one in answered]

    def _first_values(self, reply: Exchange) -> list[float]:
        """The first position's logprobs that are not -inf, from the highest down."""
        rows = reply.choices[0].rows if reply.choices else []
        values = [value for value in rows[0].values() if value > MASKED] if rows else []
        if not values:
            reason = f": {reply.error}" if reply.error else ""
            raise CheckError(f"{self.server.url} gave no top logprobs with token ids{reason}")
        return sorted(values, reverse=True)
