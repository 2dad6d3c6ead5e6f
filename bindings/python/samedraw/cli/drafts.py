"""Guesses at a completion's next tokens: from its own text, or from a smaller model."""

from collections.abc import Sequence

import torch

from samedraw import Runner
from samedraw.cli.model import CachedSequence, Model, Vocabulary
from samedraw.runner import BatchProcessor

_LONGEST_LOOKUP = 3


def look_up_drafts(history: Sequence[int], limit: int) -> list[int]:
    """Prompt lookup: the tokens that followed the last earlier match of the history's suffix."""
    for size in range(_LONGEST_LOOKUP if limit > 0 else 0, 0, -1):
        suffix = history[-size:]
        for end in range(len(history) - 1, size - 1, -1):
            if history[end - size : end] == suffix:
                return list(history[end : end + limit])
    return []


def check_draft_model(name: str, target: Vocabulary) -> None:
    """Raise unless the model's token ids mean what the target's do."""
    own = Vocabulary(name)
    if own.size != target.size or own.tokenizer.get_vocab() != target.tokenizer.get_vocab():
        raise ValueError(f"--draft-model {name} does not have the vocabulary of {target.name}")


class Drafter:
    """One request's drafts from a smaller model, drawn with that request's own noise."""

    def __init__(
        self,
        model: Model,
        context: int,
        runner: Runner,
        req_id: str,
        processor: BatchProcessor | None,
    ) -> None:
        self._sequence = CachedSequence(model, can_rewind=True)
        self._context, self._runner, self._req_id = context, runner, req_id
        self._processor = processor
        self._num_fed = 0

    def draft(self, history: list[int], limit: int) -> list[int]:
        """Up to `limit` tokens to follow `history`, which has grown since the last call."""
        limit = min(limit, self._context - len(history) + 1)
        if limit <= 0:
            return []
        # The drafter has been fed all but the history's last token, which may replace a draft.
        kept = min(self._num_fed, len(history) - 1)
        self._sequence.rewind(self._num_fed - kept)
        drafts = torch.empty(1, limit, dtype=torch.int32, device=self._runner.device)
        unseen = history[kept:]
        for i in range(limit):
            logits = self._sequence.next_logits(unseen)
            drafts[:, i] = self._runner.propose(
                [self._req_id], logits, drafts[:, :i], batch_processor=self._processor
            )
            unseen = drafts[:, i].tolist()
        guess: list[int] = drafts[0].tolist()
        self._num_fed = len(history) + limit - 1
        return guess
