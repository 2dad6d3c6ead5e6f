"""Make vLLM's probabilistic drafters draw through `Runner.propose`.

Their drafts then share the target's noise, so verifying them needs none of their logits. This is
for the V1 model runner, and `speculators` is for V2.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.functional import pad

from samedraw._adapter import hooks

if TYPE_CHECKING:
    from vllm.config import VllmConfig

    from samedraw import Runner


def is_probabilistic(config: VllmConfig) -> bool:
    """Whether the engine's drafter is told to sample."""
    speculation = config.speculative_config
    return speculation is not None and speculation.draft_sample_method == "probabilistic"


def padded_to_vocab(logits: torch.Tensor, runner: Runner) -> torch.Tensor:
    """Pad a drafter's logits with -inf, since its vocabulary may end before the target's."""
    missing = runner.vocab_size - logits.shape[1]
    return pad(logits, (0, missing), value=-math.inf) if missing > 0 else logits


def attach_v1(model_runner: Any, runner: Runner) -> None:
    """Take over the draws of a V1 drafter, if it is of a kind that has logits."""
    drafter = getattr(model_runner, "drafter", None)
    if drafter is None or not hasattr(drafter, "_sample_from_logits"):
        return
    drafts = torch.empty(0, 0)

    def propose(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal drafts
        num_reqs = model_runner.input_batch.num_reqs
        drafts = torch.empty(num_reqs, 0, dtype=torch.int32, device=runner.device)
        return stock(*args, **kwargs)

    def sample_from_logits(logits: torch.Tensor, _metadata: Any) -> tuple[torch.Tensor, None]:
        nonlocal drafts
        num_reqs, num_earlier = drafts.shape
        # A parallel drafter brings all the rows of each request at once.
        for rows in torch.unflatten(padded_to_vocab(logits, runner), 0, (num_reqs, -1)).unbind(1):
            tokens = runner.propose(model_runner.input_batch.req_ids, rows, drafts)
            drafts = torch.cat([drafts, tokens[:, None]], dim=1)
        return drafts[:, num_earlier:].flatten().long(), None

    hooks.wrap(drafter, "propose", propose)
    hooks.replace(drafter, "_sample_from_logits", sample_from_logits)
