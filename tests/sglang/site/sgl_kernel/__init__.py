"""Stands in for SGLang's compiled kernels, of which there is no package for CPUs.

An engine with `--attention-backend torch_native` imports many of them. It calls only those that
keep the books of speculation, which are written out here.
"""

import ctypes

import torch

from sgl_kernel.speculative import reconstruct_indices_from_tree_mask


def assign_extend_cache_locs_cpu(slots, table, starts, ends, out, _width):
    spans = torch.cat([table[slot, a:b] for slot, a, b in zip(slots, starts, ends, strict=True)])
    out[: len(spans)] = spans


def assign_draft_cache_locs_contiguous_cpu(slots, table, lengths, out, width, topk, steps):
    assign_extend_cache_locs_cpu(slots, table, lengths, lengths + topk * steps, out, width)


def assign_req_to_token_pool_cpu(slots, table, starts, ends, locations, _width):
    spans = locations.split((ends - starts).tolist())
    for slot, start, span in zip(slots, starts, spans, strict=True):
        table[slot, start : start + len(span)] = span


def fill_accept_out_cache_loc_cpu(accept_index, locations, out):
    accepted = locations[accept_index[accept_index >= 0]]
    out[: len(accepted)] = accepted


def fill_bonus_tokens_cpu(tokens, lengths, out, width):
    out.copy_(tokens.view(-1, width).gather(1, lengths.long()[:, None] - 1)[:, 0])


def copy_all_layer_kv_cache_cpu(addresses, sizes, targets, sources):
    for address, size in zip(addresses.tolist(), sizes.tolist(), strict=True):
        cells = [ctypes.string_at(address + source * size, size) for source in sources.tolist()]
        for target, cell in zip(targets.tolist(), cells, strict=True):
            ctypes.memmove(address + target * size, cell, size)


def build_tree_kernel_efficient_cpu(expanded, chosen, lengths, mask, *outputs_and_shape):
    """`chosen` are the drafts' places among all candidates, which come in groups of `topk`.

    Group 0 follows the root, and group g follows the candidate `expanded[g]`.
    """
    *outputs, topk, _steps, width, _mode = outputs_and_shape
    trees = mask[: len(lengths) * width * width].view(-1, width, width)
    trees.copy_(torch.eye(width, dtype=torch.bool))
    for tree, groups, places in zip(trees, expanded.tolist(), chosen.tolist(), strict=True):
        for node, place in enumerate(places, 1):
            tree[node] |= tree[0 if place < topk else 1 + places.index(groups[place // topk])]
    reconstruct_indices_from_tree_mask(trees, lengths, *outputs, len(lengths), width)


def __getattr__(name):
    if not name.endswith("_cpu"):
        raise AttributeError(name)

    def missing(*args, **kwargs):
        raise NotImplementedError(f"sgl_kernel.{name} is not built")

    return missing
