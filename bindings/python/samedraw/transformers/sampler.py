"""The logits processor through which samedraw draws inside transformers' loop."""

from collections.abc import Mapping
from typing import Any

import torch

from samedraw._extension import info
from samedraw.lists import TokenLogprobs
from samedraw.params import SamplingParams
from samedraw.runner import Runner
from samedraw.text import Detokenizer
from samedraw.transformers.stopping import as_id_list


def sampling_device(device: torch.device) -> torch.device:
    """Where to sample logits that are on `device`: there if this build can, else on the CPU."""
    return device if device.type == "cuda" and info()["cuda_archs"] else torch.device("cpu")


class Sampler:
    """Draws with samedraw, and returns one-hot scores, so that the greedy loop takes that token."""

    def __init__(
        self,
        prompts: list[list[int]],
        params: list[SamplingParams],
        texts: dict[int, Detokenizer],
        processors: list[Any],
        config: Any,
        runner_options: Mapping[str, Any],
    ) -> None:
        self.logprobs: list[list[TokenLogprobs] | None] = [None] * len(prompts)
        self.finish_reasons: list[str | None] = [None] * len(prompts)
        self.errors: dict[int, str] = {}
        self.scores: list[torch.Tensor] = []
        self._prompts, self._params, self._processors = prompts, params, processors
        self._config, self._options, self._texts = config, runner_options, texts
        self._runner: Runner | None = None

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        for processor in self._processors:
            scores = processor(input_ids, scores)
        logits = scores.to(sampling_device(scores.device))
        runner = self._runner = self._start(logits) if self._runner is None else self._runner
        req_ids = [None if done else str(row) for row, done in enumerate(self.finish_reasons)]
        if self._config.return_dict_in_generate and self._config.output_scores:
            self.scores.append(self._processed(runner, req_ids, logits).to(scores.device))

        lists = runner.step(req_ids, logits).tolists()
        pad = self._config.pad_token_id
        drawn = [pad if pad in range(scores.shape[1]) else 0] * len(req_ids)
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
        columns = torch.tensor(drawn, device=scores.device).unsqueeze(1)
        return torch.zeros_like(scores).scatter_(1, columns, 1.0)

    def _start(self, logits: torch.Tensor) -> Runner:
        """Make the runner, now that the logits show the vocabulary's size and the device."""
        num_rows, vocab_size = logits.shape
        eos_ids = as_id_list(self._config.eos_token_id)
        options = {
            "eos_token_ids": [i for i in eos_ids if 0 <= i < vocab_size],
            "seed": int(torch.randint(2**62, ())),  # So that torch.manual_seed repeats a run.
            **self._options,
        }
        runner = Runner(vocab_size, num_rows, str(logits.device), **options)
        for row, (prompt, params) in enumerate(zip(self._prompts, self._params, strict=True)):
            runner.add_request(str(row), prompt, params)
        return runner

    def _processed(
        self, runner: Runner, req_ids: list[str | None], logits: torch.Tensor
    ) -> torch.Tensor:
        """What transformers calls scores: the logits after every edit and filter."""
        rows = [
            row if req_id is None else runner.trace(req_id, row)[-1][1].to(row.device)
            for req_id, row in zip(req_ids, logits, strict=True)
        ]
        scores = torch.stack(rows)
        return scores.log_softmax(dim=1) if self._config.renormalize_logits else scores
