import torch


def reconstruct_indices_from_tree_mask(mask, lengths, positions, rows, child, sibling, size, width):
    """`mask[b, i, j]` says that node j is node i, or lies above it."""
    from sglang.srt.speculative.ngram_worker import _derive_tree_links

    trees = mask.view(size, width, width)
    positions.copy_((trees.tril(-1).sum(2) + lengths[:, None]).flatten())
    rows.copy_(torch.arange(size * width).view(size, width))
    links = _derive_tree_links(trees.numpy(), size, width)
    child.copy_(links[0])
    sibling.copy_(links[1])
