"""What SGLang's plain PyTorch path lacks for speculation: attention over drafts, and a drafter."""

import random
from types import SimpleNamespace

import numpy as np
import torch
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.mem_cache.memory_pool import KVWriteLoc
from sglang.srt.runtime_context import get_model
from sglang.srt.speculative import ngram_worker
from sglang.srt.speculative.draft_utils import DraftBackendFactory

_stock_extend = TorchNativeAttnBackend.forward_extend


def _attend(backend, q, k, v, layer, batch, cells_and_masks):
    """Each request's queries see its cells of the KV cache, as its mask says."""
    backend.kv_layers.layer(layer.layer_id).store(layer, KVWriteLoc(batch.out_cache_loc), k, v)
    cache = backend.kv_layers.read(layer.layer_id)
    queries = q.reshape(len(cells_and_masks), -1, layer.tp_q_head_num, layer.qk_head_dim)
    results = [
        torch.nn.functional.scaled_dot_product_attention(
            *(part.transpose(0, 1) for part in (query, cache.key()[cells], cache.value()[cells])),
            attn_mask=mask,
            scale=layer.scaling,
            enable_gqa=True,
        ).transpose(0, 1)
        for query, (cells, mask) in zip(queries, cells_and_masks, strict=True)
    ]
    return torch.cat(results).flatten(1)


def _forward_extend(self, q, k, v, layer, batch, save_kv_cache=True):
    if not batch.forward_mode.is_target_verify():
        return _stock_extend(self, q, k, v, layer, batch, save_kv_cache)
    width, table = batch.spec_info.draft_token_num, self.req_to_token_pool.req_to_token
    trees = batch.spec_info.custom_mask.view(-1, width, width)
    seen = [
        (table[slot, : length + width], torch.cat([tree.new_ones(width, length), tree], 1))
        for slot, length, tree in zip(batch.req_pool_indices, batch.seq_lens, trees, strict=False)
    ]
    return _attend(self, q, k, v, layer, batch, seen)


class _DraftStep(TorchNativeAttnBackend):
    """Step `step` of a draft model. Each of a request's `topk` branches has `steps` cells."""

    def __init__(self, factory, step):
        super().__init__(factory.draft_model_runner)
        self.step, self.topk, self.steps = step, factory.topk, factory.speculative_num_steps

    def forward_decode(self, q, k, v, layer, batch, save_kv_cache=True):
        seen = []
        for slot, length in zip(batch.req_pool_indices, batch.seq_lens, strict=True):
            cells = self.req_to_token_pool.req_to_token[slot]
            for start in range(length, length + self.topk * self.steps, self.steps):
                seen.append((torch.cat([cells[:length], cells[start:][: self.step + 1]]), None))
        return _attend(self, q, k, v, layer, batch, seen)


def _draft_backend(factory):
    steps = [_DraftStep(factory, step) for step in range(factory.speculative_num_steps - 1)]
    return SimpleNamespace(attn_backends=steps, init_forward_metadata=lambda _batch: None)


class _Guesses:
    """In the place of NGRAM's compiled corpus: random trees of the model's likeliest tokens."""

    def __init__(self, *, draft_token_num, **_):
        from transformers import AutoModelForCausalLM

        self.model = AutoModelForCausalLM.from_pretrained(get_model().model_path)
        self.width, self.random = draft_token_num, random.Random(0)

    @torch.no_grad()
    def batch_get(self, _ids, histories, _lengths):
        tokens, masks = [], []
        for history in histories:
            paths, mask = [list(history)], np.eye(self.width, dtype=bool)
            while len(paths) < self.width:
                parent = self.random.randrange(len(paths)) if len(paths) > 1 else 0
                ranked = self.model(torch.tensor([paths[parent]])).logits[0, -1].topk(8).indices
                fresh = [p for t in ranked.tolist() if (p := [*paths[parent], t]) not in paths]
                for path in self.random.sample(fresh[:2], 2)[: self.width - len(paths)]:
                    mask[len(paths)] |= mask[parent]
                    paths.append(path)
            tokens += [path[-1] for path in paths]
            masks.append(mask)
        return np.array(tokens), np.stack(masks).flatten()

    def __getattr__(self, _name):
        return lambda *_: None


def install():
    TorchNativeAttnBackend.forward_extend = _forward_extend
    DraftBackendFactory.create_decode_backend = _draft_backend
    DraftBackendFactory.create_draft_extend_backend = lambda factory: TorchNativeAttnBackend(
        factory.draft_model_runner
    )
    ngram_worker.NgramCorpus = _Guesses
