"""Make SGLang's speculative workers draft greedily, and leave all accepting to `Verify`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from sglang.srt.managers import scheduler as scheduler_module
from sglang.srt.managers.scheduler_components import internal_state
from sglang.srt.sampling.sampling_batch_info import SamplingFacts

from samedraw._adapter.hooks import wrap
from samedraw.sglang.support import refusal
from samedraw.sglang.verify import Block, Tree


def take_over_verification(algorithm: Any) -> None:
    """Change the workers of one `SpeculativeAlgorithm`, before any captures a graph."""
    # The fast paths accept inside CUDA graphs or on shards of the vocabulary, unless this is true.
    SamplingFacts.edits_logits = property(lambda _: True)
    _skip_accept(algorithm)
    # SGLang refuses sampling masks with some drafts. samedraw's masks are exact with any.
    wrap(scheduler_module, "validate_spec_sampling_mask_request", lambda *_: None)
    wrap(
        internal_state.SchedulerInternalStateController,
        "_validate_accept_threshold",
        _keep_threshold,
    )


def draft_greedily(pool: Any) -> None:
    """Show every request as greedy in a `SamplingParamsPool`, which only the drafters now read.

    A draft is accepted if it equals the request's own draw. The drafter's likeliest token does so
    more often than one that it samples with other noise.
    """

    def write(stock: Callable[..., Any], reqs: Any) -> None:
        stock(reqs)
        pool.top_ks_host.fill(1)
        pool.table.values[pool.table.TOP_K].fill_(1)

    wrap(pool, "write", write)


def _skip_accept(algorithm: Any) -> None:
    """Make a worker's own verification return only its drafts' shape, for `Verify.commit`."""

    def tree(*_: Any, verify_input: Any, **__: Any) -> Tree:
        return Tree(verify_input.max_tree_depth, is_chain=verify_input.tree_topk == 1)

    def dflash(*_: Any, prefix_lens: Any, cutoff_verify_lens: Any = None, **__: Any) -> Block:
        return Block(prefix_lens, cutoff_verify_lens)

    def dspark(*_: Any, prefix_lens: Any, layout: Any, **__: Any) -> Block:
        return Block(prefix_lens, None if layout is None else layout.verify_lens)

    if algorithm.is_dflash():
        from sglang.srt.speculative.dflash_worker_v2 import DFlashWorkerV2

        wrap(DFlashWorkerV2, "_accept_block", dflash)
    elif algorithm.is_dspark():
        from sglang.srt.speculative.dspark_components.dspark_verify import TargetVerifyExecutor

        wrap(TargetVerifyExecutor, "accept_and_finalize", dspark)
    elif algorithm.is_ngram():
        from sglang.srt.speculative import ngram_worker

        wrap(ngram_worker, "accept_draft_tree", tree)
    else:
        from sglang.srt.speculative import eagle_worker_common

        wrap(eagle_worker_common, "accept_draft_tree", tree)


def _keep_threshold(stock: Callable[..., Any], self: Any, key: str, value: Any) -> None:
    """/set_internal_state may change the thresholds of a running server."""
    stock(self, key, value)
    if float(value) != 1:
        raise internal_state.UpdateRejected(str(refusal(f"{key} below 1")))
