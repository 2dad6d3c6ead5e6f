"""`score`, and the torch operators that give it a gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samedraw.scoring import native
from samedraw.scoring.given import EntropyOver, Given, OnNan, Options, read_call
from samedraw.scoring.ids import Kept, Named
from samedraw.scoring.native import Ready, Upstream
from samedraw.scoring.operators import (
    GIVEN_AND_OPTIONS,
    ROW_SCORES,
    UPSTREAM_AND_OPTIONS,
    define,
    empty_scores,
    host_number,
    save,
    saved,
    split_arguments,
)
from samedraw.scoring.ranks import Ranks
from samedraw.scoring.scores import RowScores, Scores


def score(
    logits: Tensor,
    token_ids: Tensor | Sequence[Any],
    *,
    temperature: float | Tensor | None = None,
    top_n: int = 0,
    named_token_ids: Named | None = None,
    kept_token_ids: Kept | None = None,
    entropy_over: EntropyOver = "kept",
    raw_logits: bool = False,
    vocab_size: int | None = None,
    on_nan: OnNan = "fail",
    differentiable: bool | None = None,
) -> Scores:
    """Return the logprob, rank and entropy of a given token in each row of `logits`.

    For the same logits, and a request with no edits, these are the bits that sampling reported.
    As in torch, they have a gradient if `logits` requires one and grad mode is on.

    Args:
        logits: fp32, bf16 or fp16 `[..., columns]`. Slices such as `logits[:, :-1]` are not copied.
        token_ids: Integers `[...]`. A token of -100 is ignored: its logprob, rank, entropy and
            named logprobs are 0.
        temperature: One, or a tensor that broadcasts to `token_ids`. Below 1e-5 it stands for 1,
            as it does in a greedy request's logprobs.
        top_n: How many of the likeliest tokens to report too.
        named_token_ids: Tokens to report too: `[k]` for every row, or `[..., k]` for each its own.
            Padding, which is -1, gives 0.
        kept_token_ids: The set to renormalise each token over: `KeptSets`, a tensor `[..., k]`
            padded with -1, or lists of ids, which are nested like `token_ids` or come in the order
            of `token_ids.flatten()`. A token with no set is scored over the whole vocabulary.
        entropy_over: Whether the entropy of a row with a kept set is that of the set, or that of
            the whole "vocabulary".
        raw_logits: Report logits, divided by the temperature, in place of logprobs.
        vocab_size: By default, all the columns.
        on_nan: A row with a NaN logit scores NaN. With "mask", that logit counts as -inf.
        differentiable: False gives no gradient, whatever `logits` requires. With a gradient, or
            with True, the call never waits for a GPU. Ids and temperatures on a GPU then stay
            there, so a bad value gives its row NaN, not an error.
    """
    call = read_call(
        {"logits": logits},
        token_ids,
        temperature=temperature,
        top_n=top_n,
        named_token_ids=named_token_ids,
        kept_token_ids=kept_token_ids,
        entropy_over=entropy_over,
        raw_logits=raw_logits,
        vocab_size=vocab_size,
        on_nan=on_nan,
        differentiable=differentiable,
    )
    return scores_of_logits(*call)


def scores_of_logits(sources: dict[str, Tensor], given: Given, options: Options) -> Scores:
    """Run a call that `read_call` has read."""
    logits = sources["logits"]
    results = torch.ops.samedraw.score(logits, *given, *options)
    return RowScores.first_of(results).shaped(logits.shape[:-1], given.num_named())


def _score(logits: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    given, options, _ = split_arguments(Given, arguments)
    ranks = Ranks.named(options.group)
    with ranks.together():
        ready = Ready.of(given, logits.device, options)
        scores, first_id = native.score(logits, ready, options, ranks.native(logits.device))
    # torch does not let an operator's results share memory, as the extension's do.
    results = (part.clone(memory_format=torch.contiguous_format) for part in scores)
    return *results, host_number(first_id)


def _score_shapes(logits: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    given, options, _ = split_arguments(Given, arguments)
    return *empty_scores(logits, given, options), host_number(0)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    given, options, _ = split_arguments(Given, inputs[1:])
    first_id = None if options.group is None else output[-1]
    save(ctx, [inputs[0], first_id], given, options, RowScores.first_of(output))


def _backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
    (logits, first_id), upstream, options = saved(ctx, gradients)
    gradient = torch.ops.samedraw.score_backward(logits, first_id, *upstream, *options)
    return gradient, *[None] * len(Given._fields + Options._fields)


def _score_backward(logits: Tensor, first_id: Tensor | None, *arguments: Any) -> Tensor:
    upstream, options, _ = split_arguments(Upstream, arguments)
    return native.Gradient(upstream, options).of(logits, 0 if first_id is None else int(first_id))


define(
    f"score(Tensor logits, {GIVEN_AND_OPTIONS}) -> ({ROW_SCORES}, Tensor)",
    _score,
    _score_shapes,
    _save,
    _backward,
)
define(
    f"score_backward(Tensor logits, Tensor? first_id, {UPSTREAM_AND_OPTIONS}) -> Tensor",
    _score_backward,
    lambda logits, *_: logits.new_empty(logits.shape),
)
