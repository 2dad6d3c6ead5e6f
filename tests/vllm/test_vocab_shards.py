"""Tensor-parallel ranks that sample from their own columns give one rank's results."""

import statistics
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from harness import suite
from harness.engine import CHUNKED, NGRAM, only_v2
from harness.models import save_tiny_model

from samedraw.vllm import vocab_shards

pytestmark = only_v2

VOCAB = 49_150  # vLLM pads it to 49,152.


@pytest.mark.ranks
def test_two_ranks_give_the_lists_of_one_and_send_less(tmp_path, record_property):
    # vLLM runs Llama in its Transformers backend, which offers no columns.
    model = save_tiny_model(tmp_path / "model", VOCAB, family="qwen3")
    one = suite.run_in_engine(model, tmp_path)
    modes = {"speculative_config": dict(NGRAM), "async_scheduling": False, **CHUNKED}
    two = suite.run_in_engine(model, tmp_path, tensor_parallel_size=2, **modes)
    suite.check_outcomes(two)
    suite.check_replay(two)  # Bit for bit, by one runner that is given both ranks' logits.
    suite.check_same_lists(two, one)
    first, second = ([(d.req_id, d.token_id) for d in draws] for draws in two.draws)
    assert first == second
    assert any(draw.follows_draft for draw in two.draws[0])
    assert {draw.num_columns for draws in two.draws for draw in draws} == {24_576}
    sent = statistics.mean(draw.bytes_sent for draws in two.draws for draw in draws)
    record_property("bytes_a_row", sent)
    assert 0 < sent < 24_576 * 4 / 5


@pytest.mark.parametrize(("first", "width"), [(0, 48), (48, 48), (64, 32), (70, 60), (160, 32)])
def test_a_ranks_bits_of_a_grammar_move_to_the_start_of_their_rows(first, width):
    bitmask = np.random.default_rng(0).integers(-(2**31), 2**31, (3, 4), dtype=np.int32)
    moved = vocab_shards.shifted(bitmask, first, width)
    got, bits = (np.unpackbits(m.view(np.uint8), 1, bitorder="little") for m in (moved, bitmask))
    own = bits[:, first : first + width]
    assert (moved.dtype, moved.shape) == (bitmask.dtype, bitmask.shape)
    assert got[:, : own.shape[1]].tolist() == own.tolist()


def test_a_model_offers_its_columns_only_if_they_are_a_slice_of_its_logits(monkeypatch):
    monkeypatch.setattr(vocab_shards, "get_tp_group", lambda: SimpleNamespace(world_size=2))

    class Whole(torch.nn.Module):
        def __init__(self, tp_size=2):
            super().__init__()
            self.lm_head = torch.nn.Module()
            sizes = {"num_embeddings_per_partition": 32, "num_added_embeddings": 0}
            vars(self.lm_head).update(sizes, tp_size=tp_size)

        def compute_logits(self): ...

    class Offers(Whole):
        def compute_logits_local(self): ...

    class Rescales(Offers):
        def compute_logits(self): ...

    models = (Offers(), Whole(), Rescales(), Offers(tp_size=1))
    assert [vocab_shards._shard_width(model) for model in models] == [32, None, None, None]


@pytest.mark.parametrize(
    ("device", "switch", "are_used"),
    [("cpu", None, True), ("cpu", False, False), ("cuda", None, False), ("cuda", True, True)],
)
def test_a_gpu_samples_whole_rows_unless_it_is_told_otherwise(
    monkeypatch, device, switch, are_used
):
    monkeypatch.setattr(vocab_shards, "_obstacle", lambda *_: None)
    model_runner = SimpleNamespace(device=torch.device(device))
    assert vocab_shards.are_used(model_runner, two_ranks(switch)) == are_used


def test_shards_that_are_asked_for_and_cannot_be_used_stop_the_engine(monkeypatch):
    monkeypatch.setattr(vocab_shards, "_obstacle", lambda *_: "LoRA")
    model_runner = SimpleNamespace(device=torch.device("cpu"))
    assert not vocab_shards.are_used(model_runner, two_ranks(None))
    with pytest.raises(ValueError, match="samedraw_vocab_shards cannot be combined with LoRA"):
        vocab_shards.are_used(model_runner, two_ranks(True))


def two_ranks(switch):
    return SimpleNamespace(
        parallel_config=SimpleNamespace(tensor_parallel_size=2),
        additional_config={} if switch is None else {"samedraw_vocab_shards": switch},
    )
