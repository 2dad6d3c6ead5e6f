"""The results of scoring."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Scores(NamedTuple):
    """Tensors shaped like `token_ids`. The last three have one more dimension, or are None."""

    logprobs: Tensor
    """Each given token's logprob."""
    ranks: Tensor
    """Its rank, from 1."""
    entropy: Tensor
    """Its row's entropy, in nats."""
    top_token_ids: Tensor | None
    """The `top_n` likeliest tokens, best first."""
    top_logprobs: Tensor | None
    """Their logprobs."""
    named_logprobs: Tensor | None
    """The logprobs of `named_token_ids`, with 0 for padding and for a token of -100."""


class RowScores(NamedTuple):
    """`Scores` flattened to rows, as the operators return them, with what the gradient needs."""

    logprobs: Tensor
    ranks: Tensor
    entropy: Tensor
    other_ids: Tensor
    """The top n and then the named tokens."""
    other_values: Tensor
    stats: Tensor
    """The few numbers that the gradient needs of each row."""
    set_stats: Tensor
    """What the gradient needs of each kept set. Without sets, this has no columns."""

    @classmethod
    def first_of(cls, results: Sequence[Tensor]) -> "RowScores":
        """Take the scores from an operator's results, which may go on with others."""
        return cls(*results[: len(cls._fields)])

    def shaped(self, shape: Sequence[int], num_named: int) -> Scores:
        def columns(tensor: Tensor, start: int, count: int) -> Tensor | None:
            return tensor[:, start : start + count].reshape(*shape, count) if count else None

        top_n = self.other_ids.shape[1] - num_named
        return Scores(
            self.logprobs.reshape(shape),
            self.ranks.reshape(shape),
            self.entropy.reshape(shape),
            columns(self.other_ids, 0, top_n),
            columns(self.other_values, 0, top_n),
            columns(self.other_values, top_n, num_named),
        )
