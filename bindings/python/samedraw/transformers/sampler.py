"""The logits processor through which samedraw draws inside transformers' loop."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import torch

from samedraw._extension import sampling_device
from samedraw.errors import ParameterError
from samedraw.lists import Lists, TokenLogprobs
from samedraw.params import SamplingParams, is_greedy
from samedraw.runner import Runner
from samedraw.sampling import sample
from samedraw.text import Detokenizer
from samedraw.transformers.processors import Processors
from samedraw.transformers.stopping import as_id_list

_VALUES = ("logprobs", "logprob_token_ids", "logprobs_mode", "return_entropy")
# What is left of a row's parameters once its edits and filters have run.
_AFTER_FILTERS = {
    *_VALUES,
    *("return_sampling_mask", "max_kept_tokens", "seed", "watermark", "trace_decode_token_ids"),
    *("min_tokens", "max_tokens", "stop_token_ids", "ignore_eos", "repetition_detection"),
}


class Sampler:
    """Draws with samedraw, and returns one-hot scores, so that the greedy loop takes that token."""

    def __init__(
        self,
        prompts: list[list[int]],
        params: list[SamplingParams],
        texts: dict[int, Detokenizer],
        processors: Processors,
        config: Any,
        runner_options: Mapping[str, Any],
        *,
        num_token_ids: int | None,
        ends_at_error: bool,
    ) -> None:
        self.logprobs: list[list[TokenLogprobs] | None] = [None] * len(prompts)
        self.finish_reasons: list[str | None] = [None] * len(prompts)
        self.errors: dict[int, str] = {}
        self.scores: list[torch.Tensor] = []
        self._prompts, self._params, self._processors = prompts, params, processors
        self._config, self._options, self._texts = config, runner_options, texts
        self._num_token_ids, self._ends_at_error = num_token_ids, ends_at_error
        self._runner: Runner | None = None
        # If processors follow the filters, this runner edits and filters, and `_runner` only draws.
        self._filterer: Runner | None = None
        # With processors, the runner never sees the model's own logits. So the rows that report raw
        # values are scored again, with these parameters.
        self._raw_values = {
            row: SamplingParams(temperature=0, **{name: getattr(own, name) for name in _VALUES})
            for row, own in enumerate(params)
            if (processors.before or processors.after) and own.logprobs_mode.startswith("raw")
        }

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        device = sampling_device(scores.device)
        raw = scores.to(device, copy=bool(self._processors.before))  # A processor may write to it.
        for processor in self._processors.before:
            scores = processor(input_ids, scores)
        runner = self._runner = self._runner or self._start(raw)
        req_ids = [None if done else str(row) for row, done in enumerate(self.finish_reasons)]
        if self._filterer is not None:
            scores = self._filtered(self._filterer, req_ids, input_ids, scores)
        if self._config.return_dict_in_generate and self._config.output_scores:
            kept = _processed(runner, req_ids, scores)
            self.scores.append(kept.log_softmax(dim=1) if self._config.renormalize_logits else kept)

        out = runner.step(req_ids, scores.to(device))
        if self._filterer is not None:
            self._filterer.append(req_ids, out.sampled_token_ids, out.num_sampled)
        lists = out.tolists()
        self._put_raw_values(lists, raw[:, : runner.vocab_size])
        columns = torch.tensor(self._record(lists, scores.shape[1]), device=scores.device)
        return torch.zeros_like(scores).scatter_(1, columns[:, None], 1.0)

    def _start(self, logits: torch.Tensor) -> Runner:
        """Make the runners, now that the logits show the head's width and the device."""
        num_rows, width = logits.shape
        eos_ids = [i for i in as_id_list(self._config.eos_token_id) if 0 <= i < width]
        options = {
            "vocab_size": min(
                width, max([self._num_token_ids or width, *(i + 1 for i in eos_ids)])
            ),
            "max_num_reqs": num_rows,
            "device": logits.device,
            "eos_token_ids": eos_ids,
            "seed": int(torch.randint(2**62, ())),  # So that torch.manual_seed repeats a run.
            **self._options,
        }
        runner = Runner(**options)
        if self._processors.after:
            options["stop"] = False
            self._filterer = Runner(**options)
        for row, (prompt, params) in enumerate(zip(self._prompts, self._params, strict=True)):
            if self._filterer is None:
                runner.add_request(str(row), prompt, params)
            else:
                self._filterer.add_request(
                    str(row), prompt, params.replace(trace_decode_token_ids=None)
                )
                runner.add_request(str(row), prompt, _after_filters(params))
        return runner

    def _filtered(
        self,
        filterer: Runner,
        req_ids: list[str | None],
        input_ids: torch.Tensor,
        scores: torch.Tensor,
    ) -> torch.Tensor:
        """The rows after samedraw's filters, and then after the processors that follow them."""
        filtered = _processed(filterer, req_ids, scores)
        if self._options.get("on_nan") != "mask":  # So that the runner that draws fails the row.
            filtered = torch.where(scores.isnan(), scores, filtered)
        is_out = filtered == -math.inf
        for processor in self._processors.after:
            filtered = processor(input_ids, filtered)
        return filtered.masked_fill(is_out, -math.inf)  # SynthID makes those finite again.

    def _put_raw_values(self, lists: Lists, raw: torch.Tensor) -> None:
        """Score the drawn tokens again, on the model's own logits."""
        drawn = {
            int(req_id): entries
            for req_id, entries in zip(lists.req_ids, lists.logprobs, strict=True)
            if entries and int(req_id) in self._raw_values
        }
        if not drawn:
            return
        params = [
            self._raw_values[row].replace(
                logprobs=self._params[row].logprobs or 0, trace_decode_token_ids=[entry.token_id]
            )
            for row, (entry,) in drawn.items()
        ]
        scored = sample(raw[list(drawn)], params, on_nan="mask").tolists()
        for entries, values in zip(drawn.values(), scored.logprobs, strict=True):
            kept_ids, is_cut = entries[0].kept_token_ids, entries[0].kept_overflow
            entries[:] = [
                dataclasses.replace(one, kept_token_ids=kept_ids, kept_overflow=is_cut)
                for one in values or ()
            ]

    def _record(self, lists: Lists, width: int) -> list[int]:
        """Note a step's results, and return each row's token. One that has ended gets padding."""
        pad = self._config.pad_token_id
        drawn = [pad if pad in range(width) else 0] * len(self._prompts)
        for index, req_id in enumerate(lists.req_ids):
            row = int(req_id)
            drawn[row] = next(iter(lists.sampled_token_ids[index]), drawn[row])
            self.finish_reasons[row] = lists.finish_reasons[index]
            if row in self._texts and lists.sampled_token_ids[index]:
                self._texts[row].push(drawn[row])
                if self._texts[row].stop_string is not None:
                    self.finish_reasons[row] = "stop"
            if (entries := lists.logprobs[index]) is not None:
                self.logprobs[row] = (self.logprobs[row] or []) + entries
        self.errors |= {int(req_id): message for req_id, message in lists.errors.items()}
        if self.errors and self._ends_at_error:  # Not by raising, which would strand a streamer.
            self.finish_reasons[:] = ["error"] * len(drawn)
        return drawn


def _processed(runner: Runner, req_ids: list[str | None], scores: torch.Tensor) -> torch.Tensor:
    """What transformers calls scores: the logits after every edit and filter."""
    processed = scores.clone()
    processed[:, runner.vocab_size :] = -math.inf
    for row, req_id in enumerate(req_ids):
        if req_id is not None and (stages := runner.trace(req_id, scores[row].to(runner.device))):
            processed[row, : runner.vocab_size] = stages[-1][1]
    return processed


def _after_filters(params: SamplingParams) -> SamplingParams:
    """The parameters that draw from a row which is already filtered, and divided by T."""
    if params.logprobs_mode == "tempered_logprobs":
        raise ParameterError("tempered_logprobs cannot be reported under a watermarking_config")

    def temperature(value: float) -> float:
        return 0 if is_greedy(SamplingParams(temperature=value)) else 1

    fields: dict[str, Any] = dict.fromkeys(params.fields_set - _AFTER_FILTERS)
    fields["temperature"] = temperature(params.temperature)
    if "temperature" in (thinking := params.thinking_params or {}):
        fields["thinking_params"] = {"temperature": temperature(thinking["temperature"])}
    return params.replace(**fields)
