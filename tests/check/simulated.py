"""A server with vLLM's API, whose model is a few tables and whose sampler is a `Runner`."""

import json
import re
import threading
from dataclasses import dataclass, field

import numpy as np
import torch

from check.local import Answer
from samedraw import Runner, SamplingParams, sample
from samedraw.check.discovery import PASSAGE

_PIECE = re.compile(r"</s>| ?\w+|.")
TEXTS = ["<s>", "</s>", "?", *dict.fromkeys(_PIECE.findall(PASSAGE))]
TEXTS += [f" w{i}" for i in range(200 - len(TEXTS))]
BOS, EOS, UNKNOWN = range(3)
_IDS = {text: token for token, text in enumerate(TEXTS)}
_TABLES = np.random.default_rng(0).normal(0, 1, (4, len(TEXTS), len(TEXTS))).astype(np.float32)
_OWN_FIELDS = """
    temperature top_k top_p min_p repetition_penalty frequency_penalty presence_penalty logit_bias
    allowed_token_ids min_tokens max_tokens stop_token_ids ignore_eos repetition_detection
"""


def tokenize(text):
    return [BOS, *(_IDS.get(piece, UNKNOWN) for piece in _PIECE.findall(text))]


@dataclass
class Simulated:
    has_samedraw: bool = True
    """Without it the server has vLLM's fields only, and keeps the ties of top-k."""
    own_noise: bool = False
    """Whether it draws with NumPy's generator."""
    drafts: bool = False
    """With samedraw the runner verifies them. Without, a ratio test does."""
    dtype: torch.dtype = torch.float32
    drift: float = 0
    """The size of an error in each logit that no request repeats, as from a changing batch."""
    mode: str = "raw_logprobs"
    rounds_logprobs: bool = False
    replicas: int = 1
    extra_kept: int = 0
    """A fault: top-p keeps this many tokens too many."""
    _rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(1))
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def __call__(self, call):
        if call.path == "/v1/models":
            return Answer({"data": [{"id": "tables", "owned_by": "vllm"}]})
        rank = int(call.headers.get("x-data-parallel-rank", 0))
        try:
            if rank >= self.replicas:
                raise ValueError(f"data_parallel_rank {rank} is out of range [0, {self.replicas}).")
            with self._lock:  # Threads that share the interpreter only slow each other.
                return self._complete(call.body)
        except ValueError as error:
            return Answer({"error": {"message": str(error)}}, 400)

    def logits(self, history):
        """They depend on the last two tokens, and on the first after BOS."""
        first = history[min(1, len(history) - 1)]
        row = 1.5 * _TABLES[0, 0] + _TABLES[1, history[-1]] + 0.7 * _TABLES[2, history[-2:][0]]
        row = row + 0.5 * _TABLES[3, first] + 10
        row[:UNKNOWN] -= 8
        if self.drift:
            row += self._rng.normal(0, self.drift, len(row)).astype(np.float32)
        return torch.from_numpy(row)[None].to(self.dtype)

    def _complete(self, body):
        is_chat = "messages" in body
        prompt = body["messages"][0]["content"] if is_chat else body["prompt"]
        prompt = tokenize(prompt) if isinstance(prompt, str) else prompt
        params = self._params(body, body.get("top_logprobs" if is_chat else "logprobs") or 0)
        choices = []
        for index in range(body.get("n") or 1):
            seed = body.get("seed")
            seed = self._rng.integers(2**62) if seed is None else seed + index
            entries, finish = self._generate(prompt, params.replace(seed=int(seed)))
            choice = self._choice(entries, finish, body.get("stop"), is_chat)
            choices.append(choice | {"index": index, "prompt_token_ids": prompt})
        if body.get("prompt_logprobs") is not None:
            choices[0]["prompt_logprobs"] = self._score(prompt, body["prompt_logprobs"])
        usage = {"prompt_tokens": len(prompt)}
        if not body.get("stream"):
            return Answer({"choices": choices, "usage": usage})
        events = [*({"choices": [choice]} for choice in choices), {"choices": [], "usage": usage}]
        lines = [*map(json.dumps, events), "[DONE]"]
        return Answer("".join(f"data: {line}\n\n" for line in lines).encode())

    def _params(self, body, top):
        fields = {name: body.get(name) for name in _OWN_FIELDS.split()}
        fields |= {"logprobs": top, "logprob_token_ids": body.get("logprob_token_ids")}
        fields["logprobs_mode"] = self.mode
        if words := body.get("bad_words"):
            fields["bad_words_token_ids"] = [[_IDS.get(f" {word}", UNKNOWN)] for word in words]
        extras = body.get("vllm_xargs", {})
        if not self.has_samedraw:  # The order is there for the faults that change it.
            extras = {"keep_ties": True, "filter_order": extras.get("filter_order")}
        fields |= extras
        return SamplingParams.from_dict(fields)

    def _generate(self, prompt, params):
        runner = Runner(len(TEXTS), 1, eos_token_ids=EOS)
        runner.add_request("a", prompt, params)
        rng = np.random.default_rng(params.seed)
        output, entries, finish = [], [], None
        while not finish:
            history = prompt + output
            logits, drafts = self.logits(history), None
            guess = history[-2:][0]
            if self.drafts and self.has_samedraw:
                logits, drafts = torch.cat([logits, self.logits([*history, guess])]), {"a": [guess]}
            elif (token := self._other_draw(runner, params, logits, rng, history)) is not None:
                runner.remove_request("a")
                forced = params.replace(trace_decode_token_ids=[*output, token])
                runner.add_request("a", prompt, forced, output)
            lists = runner.step(["a"], logits, draft_token_ids=drafts).tolists()
            output += lists.sampled_token_ids[0]
            entries += lists.logprobs[0] or []
            finish = lists.finish_reasons[0]
        return entries, finish

    def _other_draw(self, runner, params, logits, rng, history):
        """A token that the runner would not have drawn by itself, or None."""
        too_many = self.extra_kept if params.top_p < 1 else 0
        if not (self.own_noise or self.drafts or too_many) or params.temperature == 0:
            return None
        stages = runner.trace("a", logits)
        row = stages[-1][1]
        if too_many:
            before = stages[[name for name, _ in stages].index("top_p") - 1][1]
            size = int(row.isfinite().sum()) + too_many
            row = before.masked_fill(before < before.topk(size).values[-1], -torch.inf)
        chances = row.double().softmax(0).numpy()
        if self.own_noise:
            return int(rng.choice(len(chances), p=chances))
        if self.drafts:
            guess = history[-2:][0]
            if rng.random() < chances[guess]:
                return guess
            row[guess] = -torch.inf
        return sample(
            row[None], SamplingParams(seed=params.seed), [history]
        ).sampled_token_ids.item()

    def _choice(self, entries, finish, stop, is_chat):
        text = ""
        for length, entry in enumerate(entries, 1):
            text += TEXTS[entry.token_id]
            if stop and stop[0] in text:
                text, entries, finish = text.partition(stop[0])[0], entries[:length], "stop"
                break
        names = [f"token_id:{entry.token_id}" for entry in entries]
        values = [self._value(entry.logprob) for entry in entries]
        rows = [
            {
                f"token_id:{i}": self._value(v)
                for i, v in (*e.top, *e.named, (e.token_id, e.logprob))
            }
            for e in entries
        ]
        choice = {"token_ids": [entry.token_id for entry in entries], "finish_reason": finish}
        if not is_chat:
            logprobs = {"tokens": names, "token_logprobs": values, "top_logprobs": rows}
            return choice | {"text": text, "logprobs": logprobs}
        content = [
            {
                "token": name,
                "logprob": value,
                "top_logprobs": [{"token": t, "logprob": v} for t, v in row.items()],
            }
            for name, value, row in zip(names, values, rows, strict=True)
        ]
        return choice | {"message": {"content": text}, "logprobs": {"content": content}}

    def _score(self, prompt, top):
        scores = [None]
        for length, token in enumerate(prompt[1:], 1):
            row = self.logits(prompt[:length])[0].float()
            row = row if self.mode.endswith("logits") else row.log_softmax(0)
            shown = [*row.topk(top).indices.tolist(), token]
            scores.append({i: {"logprob": self._value(row[i].item())} for i in shown})
        return scores

    def _value(self, value):
        value = torch.tensor(value).bfloat16().item() if self.rounds_logprobs else value
        return max(value, -9999.0)
