"""A toy engine that runs a Scenario through a runner, and records what each request is given."""

from dataclasses import dataclass, field

from samedraw import Runner, SamplingParams


@dataclass
class Transcript:
    """All of one request's results. It must not depend on how they were scheduled."""

    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    finish_reason: str | None = None
    error: str | None = None
    num_nans: int = 0
    prompt_logprobs: list | None = None


class Engine:
    """`make_runner` takes Runner's arguments, and `device` is where the tensors go.

    `req_ids` restricts it to some of the scenario's requests, as on one rank of several.
    """

    def __init__(self, scenario, make_runner=Runner, device="cpu", req_ids=None):
        self.scenario, self.device, self._make_runner = scenario, device, make_runner
        self.runner = self._new_runner()
        self.transcripts = {
            req_id: Transcript() for req_id in (scenario.requests if req_ids is None else req_ids)
        }
        for req_id in self.transcripts:
            self.add(req_id)

    def _new_runner(self):
        scenario = self.scenario
        return self._make_runner(
            scenario.vocab_size, len(scenario.requests), device=self.device, **scenario.options
        )

    def add(self, req_id):
        """Adds a request with all of its output so far."""
        scenario, tokens = self.scenario, self.transcripts[req_id].tokens
        request = scenario.requests[req_id].after(tokens)
        params = SamplingParams(**request.params)
        self.runner.add_request(req_id, request.prompt, params, request.output)
        if scenario.scores_prompt(req_id) and not tokens:
            logits = scenario.tensor(scenario.prompt_rows(req_id), self.device)
            self.runner.score_prompt(req_id, logits, 0)

    def active(self):
        return [
            req_id
            for req_id, got in self.transcripts.items()
            if not got.finish_reason and len(got.tokens) < self.scenario.num_steps
        ]

    def inputs(self, req_ids, drafts=None):
        """Logits and bitmask for the next step, with a row more for each draft."""
        entries = []
        for req_id in req_ids:
            if req_id is None:
                entries.append(None)
                continue
            step = len(self.transcripts[req_id].tokens)
            num_rows = 1 + len((drafts or {}).get(req_id, ()))
            entries += [(req_id, step + i) for i in range(num_rows)]
        return self.scenario.inputs(entries, self.device)

    def record(self, lists):
        for i, req_id in enumerate(lists.req_ids):
            got = self.transcripts[req_id]
            got.tokens += lists.sampled_token_ids[i]
            got.logprobs += lists.logprobs[i] or []
            got.finish_reason, got.error = lists.finish_reasons[i], lists.errors.get(req_id)
            got.num_nans += lists.num_nans[i]
            got.prompt_logprobs = lists.prompt_logprobs.get(req_id, got.prompt_logprobs)

    def step(self, req_ids, drafts=None):
        """Steps these requests (None for an idle row), records the results and returns `out`."""
        out = self.runner.step(req_ids, *self.inputs(req_ids, drafts), draft_token_ids=drafts)
        self.record(out.tolists())
        return out

    def finish(self):
        """Steps all requests together until each has ended or has the scenario's `num_steps`."""
        for _ in range(self.scenario.num_steps):
            if req_ids := self.active():
                self.step(req_ids)
        assert not self.active()
        return self

    def probe(self, req_id, step):
        """A function that samples one of the past rows again, with other parameters."""

        def sample_again(params):
            request = self.scenario.requests[req_id].after(self.transcripts[req_id].tokens[:step])
            runner = self._new_runner()
            runner.add_request(req_id, request.prompt, SamplingParams(**params), request.output)
            out = runner.step([req_id], *self.scenario.inputs([(req_id, step)], self.device))
            return out.tolists().logprobs[0][0]

        return sample_again
