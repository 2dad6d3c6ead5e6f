"""A small engine around the runner: scheduling, forward passes, drafts and stop strings.

Each rank owns a block of the requests. After every step all ranks gather the same lists and track
every completion, so they agree on when to stop without a further message.
"""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch
import torch.distributed as dist

from samedraw import Lists, Runner, TokenLogprobs, dp
from samedraw.cli.drafts import Drafter, look_up_drafts
from samedraw.cli.grammar import Grammar, bitmask_for
from samedraw.cli.job import Job, Request
from samedraw.cli.model import CachedSequence, Model, Vocabulary
from samedraw.text import Detokenizer

NAN_MESSAGE = "the model gave a NaN logit inside the text; --on-nan mask leaves such tokens out"


@dataclass
class Completion:
    """What a request has produced so far."""

    request: Request
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] | None = None
    prompt_logprobs: list[TokenLogprobs | None] | None = None
    text: str = ""
    finish_reason: str | None = None
    stop_string: str | None = None
    error: str | None = None
    num_nans: int = 0
    accepted_drafts: int = 0
    is_whole: bool = False  # Finished and recorded. Ctrl-C may come between the two.


class Engine:
    """Generates a job's completions, alone or as one rank of the default process group."""

    def __init__(self, job: Job, vocabulary: Vocabulary, model: Model) -> None:
        self.completions = [Completion(request) for request in job.requests]
        self.device = model.device
        self.sampling_seconds: list[float] = []
        self.num_ranks = dist.get_world_size() if dist.is_initialized() else 1
        rank = dist.get_rank() if dist.is_initialized() else 0
        total = len(self.completions)
        first, end = (-(-total * r // self.num_ranks) for r in (rank, rank + 1))
        self._waiting = [str(index) for index in reversed(range(first, end))]
        self._sequences: dict[str, CachedSequence] = {}
        self._grammars: dict[str, Grammar | None] = {}
        self._texts: dict[str, Detokenizer] = {}
        self._job, self.vocabulary, self._model = job, vocabulary, model
        capacity = min(job.batch_size, total)
        self._runner = Runner(vocabulary.size, capacity, str(model.device), **job.runner_options)
        self._drafters: dict[str, Drafter] = {}
        self._draft_model: tuple[Model, int] | None = None
        if (name := job.draft_model) is not None:
            spec = replace(job.model, name=name, device=str(model.module.device))
            self._draft_model = Model(spec, vocabulary.size), Vocabulary(name).context

    def steps(self) -> Iterator[Lists]:
        """Run to the end, and yield every step's lists, gathered from all ranks."""
        unfinished = len(self.completions)
        while unfinished:
            while self._waiting and len(self._sequences) < self._job.batch_size:
                self._admit(self._waiting.pop())
            lists = self._step()
            for row, req_id in enumerate(lists.req_ids):
                completion = self._record(lists, row)
                if completion.finish_reason is not None:
                    completion.is_whole = True
                    unfinished -= 1
                    if self._sequences.pop(req_id, None) is not None:
                        self._runner.remove_request(req_id)
                        del self._grammars[req_id]
                        self._drafters.pop(req_id, None)
            yield lists

    def _admit(self, req_id: str) -> None:
        request = self.completions[int(req_id)].request
        params, known = request.runner_params(self.vocabulary), request.prompt_token_ids[:-1]
        self._runner.add_request(req_id, request.prompt_token_ids, params)
        self._grammars[req_id] = request.grammar(self.vocabulary)
        if self._draft_model is not None:
            self._drafters[req_id] = Drafter(
                *self._draft_model, self._runner, req_id, self._job.batch_processor
            )
        sequence = self._sequences[req_id] = CachedSequence(
            self._model, can_rewind=self._job.num_drafts > 0
        )
        if params.prompt_logprobs is None and not params.prompt_logprob_token_ids:
            sequence.skip(known)
        else:
            for start, logits in sequence.feed_chunks(known):
                self._runner.score_prompt(req_id, logits, start)

    def _step(self) -> Lists:
        drafts, rows, grammars = {}, [], []
        for req_id, sequence in self._sequences.items():
            completion = self.completions[int(req_id)]
            history = completion.request.prompt_token_ids + completion.token_ids
            grammar = self._grammars[req_id]
            room = 0 if grammar else self.vocabulary.context - len(history)
            draft = self._drafters[req_id].draft if self._drafters else look_up_drafts
            if guess := draft(history, min(self._job.num_drafts, room)):
                drafts[req_id] = guess
            rows.append(sequence.feed(history[-1:] + guess))
            grammars += [grammar] * (1 + len(guess))
        no_rows = torch.empty(0, self.vocabulary.size, device=self.device)
        logits = torch.cat(rows) if rows else no_rows
        bitmask = bitmask_for(grammars, self.vocabulary.size)
        bitmask = None if bitmask is None else bitmask.to(self.device)

        if logits.is_cuda:  # Or the model's queued kernels would be timed too.
            torch.cuda.synchronize(logits.device)
        start = time.perf_counter()
        out = self._runner.step(
            list(self._sequences),
            logits,
            bitmask,
            draft_token_ids=drafts or None,
            batch_processor=self._job.batch_processor if rows else None,
        )
        if logits.is_cuda:
            torch.cuda.synchronize(logits.device)
        if rows:
            self.sampling_seconds.append(time.perf_counter() - start)

        lists = (dp.gather(out) if self.num_ranks > 1 else out).tolists()
        for req_id, token_ids in zip(lists.req_ids, lists.sampled_token_ids, strict=True):
            if req_id in drafts:
                self._sequences[req_id].rewind(len(drafts[req_id]) + 1 - len(token_ids))
            elif token_ids and (grammar := self._grammars.get(req_id)):
                grammar.accept(token_ids[0])
        return lists

    def _record(self, lists: Lists, row: int) -> Completion:
        """Add one request's results of a step to its completion, and return that."""
        req_id = lists.req_ids[row]
        completion = self.completions[int(req_id)]
        completion.finish_reason = lists.finish_reasons[row]
        completion.error = lists.errors.get(req_id)
        completion.num_nans += lists.num_nans[row]
        if (entries := lists.prompt_logprobs.get(req_id)) is not None:
            if any(entry is not None and math.isnan(entry.logprob) for entry in entries):
                completion.finish_reason, completion.error = "error", NAN_MESSAGE
                return completion
            completion.prompt_logprobs = entries

        if completion.request.settings.prompt_only:  # Only the prompt's scores were wanted.
            if entries is not None or completion.error is None:
                completion.finish_reason, completion.error = "length", None
            return completion

        taken = self._take(req_id, lists.sampled_token_ids[row])
        completion.accepted_drafts += max(taken - 1, 0)
        if (logprobs := lists.logprobs[row]) is not None:
            completion.logprobs = completion.logprobs or []
            completion.logprobs += logprobs[:taken]
        return completion

    def _take(self, req_id: str, token_ids: list[int]) -> int:
        """Add tokens to a completion, up to one that completes a stop string. Returns how many."""
        completion = self.completions[int(req_id)]
        request, before = completion.request, len(completion.token_ids)
        if req_id not in self._texts:
            self._texts[req_id] = request.detokenizer(self.vocabulary)
        text = self._texts[req_id]
        for token_id in token_ids:
            completion.token_ids.append(token_id)
            text.push(token_id)
            if text.stop_string is not None:
                completion.stop_string = text.stop_string
                completion.finish_reason, completion.error = "stop", None
                break
        if completion.finish_reason is not None:
            del self._texts[req_id]
            by_token = completion.finish_reason == "stop" and completion.stop_string is None
            if by_token and not request.settings.include_stop:
                text = request.detokenizer(self.vocabulary)
                text.read(completion.token_ids[:-1])
            text.finish()
        completion.text = text.text
        return len(completion.token_ids) - before
