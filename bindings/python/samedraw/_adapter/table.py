"""An engine's requests, kept in a `Runner`."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence

from samedraw.params import SamplingParams
from samedraw.runner import Runner


class RequestTable:
    """Nothing here raises for a bad request, since an exception in a worker ends its engine."""

    _refusing_errors: tuple[type[Exception], ...] = (TypeError, ValueError)

    def __init__(self, runner: Runner, logger: logging.Logger) -> None:
        self.runner = runner
        self.refusals: dict[str, str] = {}
        """Why each refused request fails."""
        self._logger = logger
        runner.reserve()  # Once the KV cache has its memory, there may be none left.

    def admit(
        self,
        req_id: str,
        read_params: Callable[[], SamplingParams],
        prompt_token_ids: Sequence[int],
        output_token_ids: Sequence[int],
    ) -> None:
        """Add or replace a request. One that is refused fails at its first step."""
        self.remove(req_id)
        try:
            self._add(req_id, read_params(), prompt_token_ids, output_token_ids)
        except self._refusing_errors as error:
            self._logger.error("Request %s is refused: %s", req_id, error)
            self._refuse(req_id, str(error))

    def _add(
        self, req_id: str, params: SamplingParams, prompt: Sequence[int], output: Sequence[int]
    ) -> None:
        self.runner.add_request(req_id, prompt, params, output)

    def _refuse(self, req_id: str, cause: str) -> None:
        # An idle row would not do: the engine may schedule drafts before it sees the failure.
        self.runner.add_request(req_id, [], SamplingParams())
        self.runner.fail_request(req_id, cause)
        self.refusals[req_id] = cause

    def remove(self, req_id: str) -> None:
        """Forget a request, if it is here."""
        if req_id in self.runner:
            self.refusals.pop(req_id, None)
            self.runner.remove_request(req_id)

    def roll_back(self, req_id: str, output_len: int) -> None:
        """Drop what a request has sampled beyond `output_len` tokens."""
        if req_id in self.runner and req_id not in self.refusals:  # `truncate` undoes a failure.
            self.runner.truncate(req_id, min(output_len, len(self.runner.output_token_ids(req_id))))
