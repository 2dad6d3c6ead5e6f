"""Make the V2 model runner's probabilistic drafters draw through `Runner.propose`.

Each family of speculators draws in a method of its own, and each class here stands in for one.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from samedraw._adapter import hooks
from samedraw.vllm.drafting import padded_to_vocab
from samedraw.vllm.support import logger

if TYPE_CHECKING:
    from samedraw import Runner
    from samedraw.runner import Batch

_NO_DRAFT = -1


def attach(model_runner: Any, runner: Runner) -> None:
    """Take over the draws of the speculator, if it is of a kind that has logits."""
    speculator = getattr(model_runner, "speculator", None)
    if not hasattr(speculator, "sample_draft"):
        return
    if hasattr(speculator, "_sample_logits"):
        _DSpark(speculator, runner)
    elif hasattr(speculator, "_sample_draft_chain"):
        _SingleForward(speculator, runner)
    else:
        _Drafter(speculator, runner)
    if getattr(model_runner, "batch_sharder", None) is not None:
        model_runner.batch_sharder.draft_logits = None


class _Drafter:
    """For a draft model, EAGLE, MTP and DFlash. vLLM may capture the draws in CUDA graphs."""

    def __init__(self, speculator: Any, runner: Runner) -> None:
        self._speculator, self._runner = speculator, runner
        self._columns = torch.arange(speculator.num_speculative_steps - 1, device=runner.device)
        # vLLM multiplies the drafts' temperature by this. New in 0.36.
        self._scale = getattr(speculator.speculative_config, "draft_temperature_scale", None) or 1
        self._idle: list[str | None] = [None] * speculator.max_num_reqs
        self._entries = self._idle
        # A prepared batch for each number of rows. Nothing can be prepared while a CUDA graph is
        # captured, so that happens in the eager run which vLLM makes before each capture.
        self._for_capture: dict[int, Batch] = {}
        self._may_be_greedy = True
        hooks.wrap(speculator, "propose", self.propose)
        hooks.replace(speculator, "sample_draft", self.sample_draft)
        # This frees a row of logits for each request and draft. It also makes a kernel that
        # bypasses these methods draft greedily, and such drafts are accepted more often than those
        # drawn with vLLM's noise.
        speculator.draft_logits = None

    def propose(
        self, stock: Callable[..., Any], input_batch: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Run vLLM's drafting for a batch. A dummy run's requests are unknown, and so are idle."""
        known = [req_id if req_id in self._runner else None for req_id in input_batch.req_ids]
        self._entries = known + self._idle[len(known) :]
        try:
            if self._for_capture:  # A graph of n rows replays with the first n entries.
                self._runner.prepare_proposal(self._entries, len(self._columns))
            drafts = stock(input_batch, *args, **kwargs)
        finally:
            self._entries = self._idle
        if self._may_be_greedy and any(known) and kwargs.get("num_speculative_tokens") != 0:
            self._may_be_greedy = False
            name = type(self._speculator).__name__
            logger.info("%s draws in a kernel of its own, so its drafts are greedy", name)
        return drafts

    def draw(self, logits: torch.Tensor, step: int | torch.Tensor) -> torch.Tensor:
        """Draw each request's draft number `step`, which in a graph only the device may know."""
        self._may_be_greedy = False
        runner, rows = self._runner, len(logits)
        logits = padded_to_vocab(logits if self._scale == 1 else logits / self._scale, runner)
        earlier = self._speculator.draft_tokens[:rows, :-1].int()
        earlier.masked_fill_(self._columns >= step, _NO_DRAFT)
        if self._entries is not self._idle:
            return runner.propose(self._entries[:rows], logits, earlier).long()
        if rows not in self._for_capture:
            self._for_capture[rows] = runner.prepare_proposal(self._idle[:rows], len(self._columns))
        return runner.propose(self._for_capture[rows], logits, earlier).long()

    def sample_draft(
        self,
        hidden_states: torch.Tensor,
        _positions: torch.Tensor,
        slots: torch.Tensor,
        _temperature: torch.Tensor,
        _seeds: torch.Tensor,
        draft_step: torch.Tensor,
        _draft_logits: Any,
        spec_step_idx: int = 0,
        num_steps: int = 1,
    ) -> torch.Tensor:
        """Draw a draft for each row. DFlash brings all of a request's rows at once."""
        speculator = self._speculator
        logits = speculator.compute_draft_logits(hidden_states, spec_step_idx)
        speculator._maybe_predict_acceptance(logits, slots, draft_step)
        if draft_step.numel() == 1:
            return self.draw(logits, draft_step)
        blocks = torch.unflatten(logits, 0, (-1, speculator.num_speculative_steps))
        drafts: torch.Tensor = speculator.draft_tokens[: len(blocks)]
        for step, rows in enumerate(blocks.unbind(1)):
            drafts[:, step] = self.draw(rows, step)
        return drafts.flatten()


class _DSpark(_Drafter):
    """DSpark draws a draft at a time, after a bias from the draft before."""

    def __init__(self, speculator: Any, runner: Runner) -> None:
        super().__init__(speculator, runner)
        hooks.replace(speculator, "_sample_logits", self.sample_logits)
        # Each of these would run the whole loop, with noise of its own or with none.
        speculator._sharded_sequential_comm = None
        for name in ("sample_sequential", "sample_markov_chain"):
            if getattr(speculator.model, name, None) is not None:
                setattr(speculator.model, name, None)
                logger.info("samedraw draws the drafts, in place of the draft model's %s", name)

    def sample_logits(
        self,
        logits: torch.Tensor,
        slots: torch.Tensor,
        _positions: torch.Tensor,
        step: int,
        bias: torch.Tensor | None = None,
    ) -> torch.Tensor:
        speculator = self._speculator
        if bias is not None:
            logits = logits + bias
        speculator._maybe_predict_acceptance(logits, slots, speculator._step_cols[step])
        if (target_ids := speculator._d2t_scatter_index) is not None:  # A reduced vocabulary.
            whole = logits.new_full((len(logits), self._runner.vocab_size), -math.inf)
            logits = whole.index_copy_(1, target_ids, logits)
        return self.draw(logits, step)


class _SingleForward(_Drafter):
    """For `single_forward` and `double_forward`, in which the target model drafts."""

    def __init__(self, speculator: Any, runner: Runner) -> None:
        super().__init__(speculator, runner)
        hooks.replace(speculator, "_sample_root", self.sample_root)
        hooks.replace(speculator, "_sample_draft_chain", self.sample_chain)

    def sample_root(self, logits: torch.Tensor, _slots: Any, _positions: Any) -> torch.Tensor:
        return self.draw(logits, 0)

    def sample_chain(
        self,
        base_logits: torch.Tensor,
        previous: torch.Tensor,
        _slots: Any,
        _positions: Any,
        _first_positions: Any,
        drafts: torch.Tensor,
        _factors: None,
        first: int,
        steps: int,
    ) -> None:
        speculator = self._speculator
        # The checkpoint scales its logits by a factor that depends on how many drafts the last step
        # accepted. vLLM passes `_factors` only if it keeps the drafts' logits, so look them up.
        if (factors := speculator._inv_scale) is not None:
            factors = factors[(speculator._num_sampled[: len(drafts)] - 1).clamp(0, steps).long()]
        for step in range(first, steps):
            logits = speculator.model.add_markov_bias(base_logits[:, step - first], previous)
            if factors is not None:
                logits = logits * factors[:, step, None]
            drafts[:, step] = previous = self.draw(logits, step)
