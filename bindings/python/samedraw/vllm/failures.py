"""Tell the scheduler why a request got no token.

`ModelRunnerOutput` has no field for errors and takes no new one, so the cause travels in the place
of the request's tokens.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from vllm.v1.outputs import AsyncModelRunnerOutput

from samedraw._adapter import hooks

if TYPE_CHECKING:
    import torch
    from vllm.v1.outputs import ModelRunnerOutput

    from samedraw import Output

# The codes of a request's error. vLLM's front end answers the first with a 400, and any other with
# a 500.
REFUSED, FAILED = "validation_error", "sampling_error"


class NoToken(list[int]):
    """An empty list of tokens, with the cause."""

    def __init__(self, cause: str) -> None:
        super().__init__()
        self.cause = cause


class Step(NamedTuple):
    """What an adapter keeps of a step until vLLM has brought its tokens to the host."""

    rows: list[str | None]
    """The requests that were sampled, with None for an unfinished prefill."""
    out: Output
    num_sampled: torch.Tensor | None = None
    """A copy on the host, for a model runner that passes on a token for every request."""

    def add_causes(self, output: ModelRunnerOutput) -> ModelRunnerOutput:
        """Give each request that failed a `NoToken`. `out` is read only if there is one."""
        tokens = output.sampled_token_ids
        if self.num_sampled is not None:
            for i in (self.num_sampled.numpy() == 0).nonzero()[0].tolist():
                tokens[i] = []
        if all(tokens):
            return output
        empty = {req_id: i for i, req_id in enumerate(output.req_ids) if not tokens[i]}
        if not empty.keys().isdisjoint(self.rows):
            for req_id, cause in self.out.tolists().errors.items():
                if req_id in empty:  # One that failed after accepted drafts ends at its next step.
                    tokens[empty[req_id]] = NoToken(cause)
        return output


def attach(model_runner: Any, take_step: Callable[[], Step | None]) -> None:
    """Add the causes of failures to each output of `model_runner`."""

    def sample_tokens(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = stock(*args, **kwargs)
        if (step := take_step()) is None:
            return output
        if isinstance(output, AsyncModelRunnerOutput):
            return _PendingOutput(output, step)
        return step.add_causes(output)

    hooks.wrap(model_runner, "sample_tokens", sample_tokens)


class _PendingOutput(AsyncModelRunnerOutput):  # type: ignore[misc]
    def __init__(self, pending: AsyncModelRunnerOutput, step: Step) -> None:
        self._pending = pending
        self._step = step

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pending, name)

    def get_output(self) -> ModelRunnerOutput:
        # `num_sampled` has reached the host by now: vLLM waits for a copy that was queued later.
        return self._step.add_causes(self._pending.get_output())

    def get_kv_connector_output(self) -> Any:
        return self._pending.get_kv_connector_output()
