"""Turn the controls into the probes for one server."""

import random
from collections.abc import Iterable, Iterator
from typing import Any

from samedraw.check.controls import Control, Controls
from samedraw.check.dialects import dialect_of
from samedraw.check.records import Exchange, Mode, Probe, Server
from samedraw.seeds import derive_seed

_PREFIXES = 6


class Plan:
    """The probes for one server. They depend on the seed, so runs with one seed can be compared."""

    def __init__(self, server: Server, seed: int) -> None:
        self._server, self._seed, self._dialect = server, seed, dialect_of(server)
        self._controls: list[Control] = []
        self.expected: set[str] = set()
        """The checks whose parameters the engine takes, whether or not they can be sent."""
        self.left_out: dict[str, str] = {}
        """The checks that this server cannot be given, each with the reason."""
        for control in Controls(server):
            if not self._engine_takes(control):
                self.left_out[control.check] = f"{self._dialect.title} does not take it"
                continue
            self.expected.add(control.check)
            if reason := self._obstacle(control):
                self.left_out[control.check] = reason
            else:
                self._controls.append(control)
        if not server.names_tokens:
            self.left_out["logprob_token_ids"] = f"{self._dialect.title} does not take it"
        self.checks = list(dict.fromkeys(control.check for control in self._controls))

    def probes(self, copies: range, checks: Iterable[str]) -> list[Probe]:
        """Some copies of each check's probes, each with a prompt and a seed of its own."""
        probes = []
        for check in checks:
            own = [control for control in self._controls if control.check == check]
            # Whether a seed holds shows only over many pairs of requests.
            for copy in range(4 * copies.start, 4 * copies.stop) if check == "seed" else copies:
                for kind, control in enumerate(own):
                    probes.append(self._probe(control, f"{check} {copy * len(own) + kind}", copy))
        return probes

    def follow_ups(self, exchanges: Iterable[Exchange]) -> Iterator[Probe]:
        """The second requests that some replies need before they can be judged."""
        for exchange in exchanges:
            probe = exchange.probe
            if not exchange.choices:
                continue
            if probe.check == "seed":
                again: dict[str, Any] = {"name": f"{probe.name} again", "repeats": probe.name}
                if probe.replica is not None:
                    again["replica"] = (probe.replica + 1) % self._server.replicas
                yield probe.model_copy(update=again)
            elif needs_raw_rows(probe):
                yield from self.rescoring(exchange, 0, may_trace=bool(probe.closed))

    def rescoring(self, exchange: Exchange, start: int, *, may_trace: bool) -> Iterator[Probe]:
        """Fetch the model's own logprobs along a reply's tokens, from position `start` on."""
        server, probe, tokens = self._server, exchange.probe, exchange.choices[0].tokens
        if start >= len(tokens) or not probe.prompt:
            return
        base = Probe(
            name=f"{probe.name} rescored",
            check=probe.check,
            prompt=probe.prompt,
            params={"max_tokens": 1},
            closed=probe.closed,
            mode=self._usual_mode("native"),
            rescores=True,
        )
        if server.has_samedraw and may_trace:
            params = {"max_tokens": len(tokens), "trace_decode_token_ids": tokens}
            yield base.model_copy(update={"params": params | {"ignore_eos": True}})
        elif self._dialect.scores_prompts and not probe.closed:
            whole = {"prompt": probe.prompt + tokens, "scores_prompt": True, "mode": server.mode}
            yield base.model_copy(update=whole)
        else:
            for position in range(start, len(tokens), -((start - len(tokens)) // _PREFIXES)):
                name, prompt = f"{base.name} at {position}", probe.prompt + tokens[:position]
                yield base.model_copy(update={"name": name, "prompt": prompt})

    def _engine_takes(self, control: Control) -> bool:
        if control.check == "logprobs_mode":
            return self._server.has_samedraw
        if control.check == "prompt_logprobs":
            return self._dialect.scores_prompts
        return all(map(self._dialect.takes, control.params))

    def _obstacle(self, control: Control) -> str | None:
        """What this server lacks that the control's probes need, if anything."""
        server, check = self._server, control.check
        if control.closed and not server.closure:
            return "the server takes neither allowed_token_ids nor logit_bias"
        if check == "ignore_eos" and server.eos is None:
            return "the model's EOS token is not one of the usual ones"
        needs_texts = "stop" in control.options or (
            ("route" in control.options and server.engine == "sglang")
            or (check == "bad_words_token_ids" and not server.has_samedraw)
        )
        if needs_texts and not all(server.words.values()):
            return "the server did not give the texts of single tokens"
        return None

    def _probe(self, control: Control, name: str, copy: int) -> Probe:
        server = self._server
        seed = derive_seed(self._seed, name) % 2**31  # llama-server's seeds have 32 bits.
        # Requests without a seed share a prompt, so that only their noise sets them apart.
        rng = random.Random(self._seed if control.check == "no seed" else seed)
        length = rng.randint(3, 10) if control.prompt_length is None else control.prompt_length
        start = rng.randrange(1, len(server.passage) - length)
        prompt = [server.passage[0], *server.passage[start : start + length], *control.prompt_end]
        params = {"seed": seed, "max_tokens": control.length or rng.randint(20, 36)}
        route = control.options.get("route", "native")
        mode = server.mode if control.check == "prompt_logprobs" else self._usual_mode(route)
        options: dict[str, Any] = {"mode": mode} | control.options
        # Processed logprobs show no token beyond a filter's edge.
        rules = control.wrong_rules[: 1 if options["mode"].startswith("processed") else None]
        return Probe(
            name=name,
            check=control.check,
            prompt=[] if route == "chat" else prompt,
            params={key: v for key, v in (params | control.params).items() if v is not None},
            closed=control.closed,
            replica=copy % server.replicas if server.replicas > 1 else None,
            wrong_rules=rules,
            **options,
        )

    def _usual_mode(self, route: str) -> Mode:
        """Raw logprobs if a request can ask for them, or else the server's own mode.

        SGLang's OpenAI routes take no named tokens, so there the closed words show only as the top
        n of the edited row.
        """
        server = self._server
        can_choose = server.has_samedraw and (route == "native" or server.engine != "sglang")
        return "raw_logprobs" if can_choose else server.mode


def needs_raw_rows(probe: Probe) -> bool:
    """Whether a second request must show what the model's logprobs were.

    Open replies are held to a fresh pass over their text. Logprobs that follow the edits are held
    to the raw ones, since they would agree with the draw even if an edit were wrong.
    """
    if probe.rescores or probe.scores_prompt or probe.route != "native":
        return False
    if not probe.closed:
        return probe.check != "max_tokens"
    return not probe.mode.startswith("raw") and bool(probe.wrong_rules) and probe.check != "seed"
