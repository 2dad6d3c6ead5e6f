"""One step of sampling, without a runner."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from samedraw import _C
from samedraw._tensors import plain
from samedraw.output import Output
from samedraw.params import SamplingParams, native_params
from samedraw.runner import TokenIds, runner_options


def sample(
    logits: Tensor,
    params: SamplingParams | Sequence[SamplingParams],
    prompt_token_ids: Iterable[TokenIds] | Tensor | None = None,
    output_token_ids: Iterable[TokenIds] | Tensor | None = None,
    positions: Iterable[int] | Tensor | None = None,
    *,
    grammar_bitmask: Tensor | None = None,
    vocab_size: int | None = None,
    logprobs_width: int | None = None,
    failed_rows: Mapping[int, str] | None = None,
    **options: Any,
) -> Output:
    """Sample a token for each row of `logits`, as new requests named "0", "1" and so on.

    A row with a seed, its own or the call's, needs its position or its history. An unseeded one
    gets new noise. A position is not enough for a watermark or a control that reads the history.

    Args:
        logits: fp32, bf16 or fp16 `[rows, columns]`.
        params: For each row, or for all. One seed for all is spread over the rows that share a
            position, as over completions.
        prompt_token_ids: Each row's prompt.
        output_token_ids: Each row's output so far.
        positions: Each row's position, in place of `len(prompt) + len(output) - 1`.
        grammar_bitmask: As for `Runner.step`.
        vocab_size: By default, all the columns.
        logprobs_width: As for `Runner.step`.
        failed_rows: Rows to end as `Runner.fail_request` would, each with its message.
        **options: Further arguments of `Runner`, such as `eos_token_ids`.
    """
    logits = plain_logits(logits)
    each = params if isinstance(params, Sequence) else [params]
    if each is params and len(each) != len(logits):
        raise ValueError(f"params has {len(each)} entries, but logits has {len(logits)} rows")
    size = logits.shape[1] if vocab_size is None else vocab_size
    native = _C.sample(
        runner_options(size, device=logits.device, **options),
        logits,
        [native_params(one) for one in each],
        prompt_token_ids,
        output_token_ids,
        positions,
        grammar_bitmask,
        logprobs_width,
        failed_rows,
    )
    return Output(native)


def plain_logits(logits: Tensor) -> Tensor:
    """Check that `logits` is a matrix, and return it as a plain tensor."""
    logits = plain(logits, "logits")
    if logits.dim() != 2:
        raise ValueError(f"logits must have 2 dimensions, got shape {list(logits.shape)}")
    return logits
