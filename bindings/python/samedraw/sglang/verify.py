"""Verify a speculative worker's drafts, in the place of SGLang's `VerifyStep`.

Each request has `width` rows of logits, one for each node of its drafts. Node 0 is its last token.
A chain of drafts is one step of the runner. A tree is walked first, to the chain that the request's
own draws take.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from sglang.srt.sampling.custom_logit_processor import first_row_only_batch_indices
from sglang.srt.sampling.grammar_mask import build_verify_grammar_mask
from sglang.srt.sampling.penalties import _tree_parents
from sglang.srt.sampling.verify_accept import BlockAccept, TreeAccept
from sglang.srt.utils.async_probe import sanitize_nan_logits
from sglang.srt.utils.device import async_h2d

from samedraw.sglang.step import bitmask_of, draw

if TYPE_CHECKING:
    from sglang.srt.layers.logits_processor import LogitsProcessorOutput
    from sglang.srt.managers.req import Req
    from sglang.srt.managers.schedule_batch import ScheduleBatch
    from sglang.srt.sampling.host_verify_tree import HostVerifyTree
    from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo
    from sglang.srt.sampling.verify_rows import VerifyRows

    from samedraw.sglang.requests import Requests


class Tree(NamedTuple):
    """The shape of EAGLE's or NGRAM's drafts."""

    depth: int
    """The most nodes on a path, with the root."""
    is_chain: bool


class Block(NamedTuple):
    """The shape of DFlash's or DSpark's drafts, which are a chain."""

    prefix_lens: torch.Tensor
    verify_lens: torch.Tensor | None
    """How many of each request's rows the forward pass has computed, if not all."""


class Verify:
    """One round. The worker calls `adjust` after the forward pass, and then `commit`."""

    watermark = None  # The runner marks the tokens.

    def __init__(self, requests: Requests, batch: ScheduleBatch, rows: VerifyRows) -> None:
        self.batch, self.rows, self._requests = batch, rows, requests
        facts = batch.sampling_info.facts
        self.needs_host_tree: bool = facts.grammar or facts.custom_logit_processor
        self._bitmask: torch.Tensor | None = None
        # For custom logit processors, by request and node.
        self._first_child: list[list[int]] = []
        self._uncommitted: list[list[int]] | None = None

    def adjust(
        self,
        logits_output: LogitsProcessorOutput,
        *,
        host_tree: HostVerifyTree | None,
        barrier: Callable[[], dict[Req, list[int]]] | None,
    ) -> tuple[torch.Tensor, SamplingBatchInfo]:
        """Do the host's work, while the forward pass runs. Return what the worker goes on with."""
        info = self.batch.sampling_info
        if self.batch.forward_mode.is_idle():
            return logits_output.next_token_logits, info
        logits = logits_output.gather_vocab_shard()
        sanitize_nan_logits(logits, "verify: model logits")  # Only under SGLang's own variables.
        if info.penalties is not None:  # Only the rows whose plan leaves them to SGLang.
            info.penalties.apply_verify(logits, self.rows)
        if host_tree is not None:
            pending = {} if barrier is None else barrier()
            if info.facts.grammar:
                grammars = build_verify_grammar_mask(
                    grammars=info.grammars,
                    tree=host_tree,
                    vocab_size=info.vocab_size,
                    device=logits.device,
                )
                self._bitmask = bitmask_of(grammars, logits, info.vocab_size)
            if info.facts.custom_logit_processor:
                self._first_child = host_tree.resolve()[0].tolist()
                self._uncommitted = host_tree.uncommitted_output_ids(
                    [pending.get(req, []) for req in self.batch.reqs]
                )
        workers_info = info.copy_for_forward()
        workers_info.sampling_mask_batch_indices = None  # Or the worker would write masks too.
        return logits, workers_info

    def commit(self, shape: Tree | Block, *, logits_output: LogitsProcessorOutput) -> Any:
        """Sample, and return what was accepted. `shape` comes from `speculation._skip_accept`."""
        if self.batch.forward_mode.is_idle():
            none = torch.empty(0, dtype=torch.int32, device=self.batch.device)
            if isinstance(shape, Tree):
                return TreeAccept(tokens=none, accept_lens=none, accept_index=none)
            return _block_accept(none.view(0, self.rows.width), none, shape)

        names, info = self._requests.names(self.batch.reqs), self.batch.sampling_info
        logits, bitmask, nodes = logits_output.next_token_logits, self._bitmask, self._nodes()
        if isinstance(shape, Tree) and not shape.is_chain:
            rows, drafts = self._walk(names, logits, shape.depth)
            logits, bitmask = _take(logits, rows), _take(bitmask, rows)
        else:
            rows, drafts = nodes, self.rows.draft_tokens[:, 1:].to(torch.int32, copy=True)
        if isinstance(shape, Block) and shape.verify_lens is not None:
            drafts.masked_fill_(nodes[0, 1:] >= shape.verify_lens[: len(names), None], -1)
        # A processor that cannot see drafts limits its request to one token.
        if self._uncommitted and (blind := first_row_only_batch_indices(info)) is not None:
            drafts.index_fill_(0, blind, -1)

        out = draw(
            self._requests,
            names,
            self.batch,
            logits_output,
            logits,
            bitmask=bitmask,
            uncommitted=self._uncommitted_on_first_branches(rows.shape[1]),
            drafts=drafts,
        )
        tokens = out.sampled_token_ids
        lens = out.num_sampled.clamp(min=1)  # A failed request has a placeholder.
        if isinstance(shape, Tree):
            accept = _tree_accept(tokens, lens, rows, nodes)
        else:
            accept = _block_accept(tokens, lens, shape)
        if info.penalties is not None:
            info.penalties.commit(accept.accept_tokens(), accept_mask=accept.accept_mask())
        return accept

    def _nodes(self) -> torch.Tensor:
        """Each node's row of the logits, `[requests, width]`."""
        tokens = self.rows.draft_tokens
        return torch.arange(tokens.numel(), device=tokens.device).view(tokens.shape)

    def _walk(
        self, names: list[str | None], logits: torch.Tensor, depth: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Go down each tree, to the child that holds the token which the request would draw.

        Return the path's rows `[requests, depth]`, and its drafts, which end at the first -1.
        """
        tokens, roots = self.rows.draft_tokens, self._nodes()[:, :1]
        parents = _tree_parents(self.rows.next_child, self.rows.next_sibling)
        path = roots.new_zeros(len(names), depth)
        drafts = torch.empty(len(names), depth - 1, dtype=torch.int32, device=path.device)
        for level in range(depth - 1):
            node = path[:, level, None]
            rows = roots + node
            drawn = self._requests.runner.propose(
                names,
                _take(logits, rows),
                drafts[:, :level],
                grammar_bitmask=_take(self._bitmask, rows),
            )
            is_found, child = ((parents == node) & (tokens == drawn[:, None])).max(dim=1)
            path[:, level + 1] = child
            drafts[:, level] = drawn.where(is_found, -1)

        # A processor is told its rows' drafts on the host, which does not know where a walk leads.
        # So a request that has one verifies its tree's first branch.
        for group in self.batch.sampling_info.custom_logit_processors or ():
            branches = [self._first_branch(i, depth) for i in group.rows_host]
            branch = async_h2d(branches, dtype=torch.int64, device=path.device)
            on_branch = tokens[group.rows].gather(1, branch).masked_fill(branch == 0, -1)
            path[group.rows], drafts[group.rows] = branch, on_branch[:, 1:].int()
        return roots + path, drafts

    def _first_branch(self, request: int, depth: int) -> list[int]:
        """The nodes that first children lead to from the root, and then 0s."""
        nodes = [0]
        while (child := self._first_child[request][nodes[-1]]) >= 0:
            nodes.append(child)
        return (nodes + [0] * depth)[:depth]

    def _uncommitted_on_first_branches(self, depth: int) -> list[list[int]] | None:
        if self._uncommitted is None:
            return None
        return [
            self._uncommitted[request * self.rows.width + node]
            for request in range(len(self._first_child))
            for node in self._first_branch(request, depth)
        ]


def _take(table: Any, rows: torch.Tensor) -> Any:
    return None if table is None else table.index_select(0, rows.flatten())


def _tree_accept(
    tokens: torch.Tensor, lens: torch.Tensor, rows: torch.Tensor, nodes: torch.Tensor
) -> TreeAccept:
    """SGLang wants each accepted row's token at that row, and the rows with -1 after the last."""
    index = rows.where(nodes[0, : rows.shape[1]] < lens[:, None], -1)
    at_rows = tokens.new_zeros(nodes.numel() + 1)  # The last cell takes what is written to -1.
    at_rows[index] = tokens
    return TreeAccept(tokens=at_rows[:-1], accept_lens=lens, accept_index=index.int())


def _block_accept(tokens: torch.Tensor, lens: torch.Tensor, shape: Block) -> BlockAccept:
    tokens, num_correct = tokens.long(), lens - 1
    return BlockAccept(
        tokens=tokens,
        accept_lens=lens,
        num_correct_drafts=num_correct,
        bonus_tokens=tokens.gather(1, num_correct.long()[:, None])[:, 0],
        new_seq_lens=shape.prefix_lens + lens,
        cap_trim_lens=torch.zeros_like(lens),  # A draft past its verify length is never compared.
    )
