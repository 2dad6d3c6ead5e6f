"""A worker's requests, kept in a `Runner`. Both model runners' adapters build on this."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import numpy.typing as npt

from samedraw import Runner
from samedraw._adapter import RequestTable
from samedraw.vllm import logprobs, params
from samedraw.vllm.failures import Step
from samedraw.vllm.support import logger

if TYPE_CHECKING:
    import torch
    import vllm
    from vllm.config import VllmConfig
    from vllm.v1.outputs import LogprobsTensors

    from samedraw import Output, SamplingParams
    from samedraw.runner import BatchProcessor

# The fields that never read the prompt. A request with no others needs only its prompt's length.
_BLIND_TO_PROMPT = frozenset(
    """
    temperature top_k top_p min_p seed frequency_penalty presence_penalty logit_bias keep_ties
    allowed_token_ids bad_words_token_ids min_tokens stop_token_ids logprobs logprob_token_ids
    logprobs_mode return_sampling_mask max_kept_tokens typical_p top_n_sigma xtc_probability
    xtc_threshold filter_order watermark
    """.split()  # noqa: SIM905
)


class _Held(NamedTuple):
    params: SamplingParams
    prompt: npt.NDArray[np.int64]


class Requests(RequestTable):
    """The table, which takes vLLM's parameters and gives its logprobs."""

    def __init__(
        self,
        config: VllmConfig,
        device: torch.device,
        *,
        commit: bool = True,
        runner_class: Callable[..., Runner] = Runner,
    ) -> None:
        # V1 keeps a request that waits for more input, which its scheduler does not always count.
        max_num_reqs = 2 * config.scheduler_config.max_num_seqs
        self._make_runner = functools.partial(
            params.make_runner, config, max_num_reqs, device, runner_class
        )
        super().__init__(self._make_runner(), logger)
        self._config = config
        self._commit = commit
        self._held: dict[str, _Held] = {}
        self._step: Step | None = None
        replica = config.parallel_config.data_parallel_index
        self._seed_source = random.Random(f"{config.model_config.seed}/{replica}")
        # With several ranks, a lack of memory must end the engine. It may strike one rank alone,
        # which by refusing the request would feed its model other tokens than the rest do.
        if config.parallel_config.world_size == 1:
            self._refusing_errors += (MemoryError, RuntimeError)

    def next_seed(self) -> int:
        """Draw a seed. Tensor-parallel ranks see the same requests in turn, so theirs agree."""
        return self._seed_source.getrandbits(63)

    def add(
        self,
        req_id: str,
        request_params: vllm.SamplingParams,
        seed: int,
        prompt_token_ids: Sequence[int],
        output_token_ids: Sequence[int],
    ) -> None:
        """Add or replace a request. One that is refused fails at its first step."""
        read = functools.partial(
            params.convert, request_params, self._config, seed, len(prompt_token_ids)
        )
        self.admit(req_id, read, prompt_token_ids, output_token_ids)

    def _add(
        self, req_id: str, params: SamplingParams, prompt: Sequence[int], output: Sequence[int]
    ) -> None:
        is_marked = self._config.watermark_config is not None and params.watermark
        if is_marked or not _BLIND_TO_PROMPT.issuperset(params._given):
            ids = np.fromiter(prompt, np.int64, len(prompt))
        else:  # Reading a long list would be most of the work.
            ids = np.broadcast_to(np.int64(-1), len(prompt))
        self.runner.add_request(req_id, ids, params, output)
        self._held[req_id] = _Held(params, ids)

    def remove(self, req_id: str) -> None:
        """Forget a request, if it is here."""
        self._held.pop(req_id, None)
        super().remove(req_id)

    def release_scratch(self) -> None:
        """Undo `reserve`, by moving the requests to a new runner."""
        outputs = {req_id: self.runner.output_token_ids(req_id) for req_id in self._held}
        self.runner = self._make_runner()
        for req_id, held in self._held.items():
            self.runner.add_request(req_id, held.prompt, held.params, outputs[req_id])
        for req_id, cause in self.refusals.items():
            self._refuse(req_id, cause)

    def take_step(self) -> Step | None:
        """Return the latest step, once."""
        step, self._step = self._step, None
        return step

    def step(
        self,
        req_ids: Sequence[str],
        is_prefilling: npt.NDArray[np.bool_],
        logits: torch.Tensor,
        drafts: torch.Tensor | None = None,
        num_drafts: Sequence[int] | None = None,
        *,
        processor: BatchProcessor | None = None,
    ) -> tuple[Output, LogprobsTensors | None]:
        """Sample one step. The logprobs have a row for each row of `logits`."""
        rows: list[str | None] = list(req_ids)
        for i in is_prefilling.nonzero()[0].tolist():
            rows[i] = None
        out = self.runner.step(
            rows,
            logits,
            draft_token_ids=drafts,
            num_drafts=num_drafts,
            commit=self._commit,
            batch_processor=processor,
        )
        self._step = Step(rows, out)
        num_named = 0
        if out.named_tensors is not None:
            asked = (self._held[req_id].params for req_id in req_ids if req_id in self._held)
            num_named = max(len(one._given.get("logprob_token_ids", ())) for one in asked)
        return out, logprobs.to_tensors(out, num_named)
