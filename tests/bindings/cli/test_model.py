import copy
import shutil

import pytest
import torch

from samedraw.cli.model import CachedSequence, Model, ModelSpec, Vocabulary
from samedraw.text import Detokenizer

transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "initializer_range": 0.4}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 16}
CONFIGS = {
    "learned positions": lambda: transformers.GPT2Config(**SIZES, n_head=2),
    "sliding window": lambda: transformers.MistralConfig(**SIZES, **HEADS, sliding_window=4),
}


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_rewound_stream_gives_the_logits_of_one_pass(kind, tmp_path, set_threads):
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(CONFIGS[kind]()).save_pretrained(tmp_path)
    model = Model(ModelSpec(str(tmp_path)))
    ids = list(range(3, 15))
    stream = CachedSequence(model, can_rewind=True)
    stream.skip(ids[:7])
    stream.feed([ids[7], 40, 41])
    stream.rewind(2)
    with torch.no_grad():
        expected = model.module(torch.tensor([ids])).logits[0]
    torch.testing.assert_close(stream.feed(ids[8:]), expected[8:], atol=1e-4, rtol=0)
    torch.testing.assert_close(
        CachedSequence(model).next_logits(ids), expected[-1:], atol=1e-4, rtol=0
    )


def test_spaces_survive_a_tokenizer_that_strips_the_first(tiny, tmp_path):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    core = Tokenizer(models.Unigram([(piece, -1.0) for piece in ("▁a", "▁b", "b", "▁")]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(tmp_path)
    shutil.copy(f"{tiny.folder}/config.json", tmp_path)
    vocabulary = Vocabulary(str(tmp_path))
    assert [vocabulary.piece(i) for i in (1, 2, 99)] == [" b", "b", ""]
    assert Detokenizer(vocabulary, [0]).read([1, 2]) == " bb"
    assert [vocabulary.encode_after([0], text) for text in (" b", "b")] == [[1], [2]]


def test_a_damaged_generation_config_is_refused_and_a_missing_one_is_not(cli, tiny, tmp_path):
    shutil.copytree(tiny.folder, tmp_path, dirs_exist_ok=True)
    config = tmp_path / "generation_config.json"
    config.write_text('{"eos_token_id": [257, 10],}')
    assert config.name in cli.error("generate", tmp_path, "x")
    config.unlink()
    assert Vocabulary(str(tmp_path)).eos_token_ids == [257]


def test_a_folder_that_lacks_a_part_is_refused(cli, tiny, tmp_path):
    shutil.copy(f"{tiny.folder}/config.json", tmp_path)
    assert str(tmp_path) in cli.error("generate", tmp_path, "x")
    shutil.copytree(tiny.folder, tmp_path, dirs_exist_ok=True)
    tiny.model.model.save_pretrained(tmp_path)
    assert "no weights for lm_head.weight" in cli.error("generate", tmp_path, "x")


def test_a_model_that_reads_both_ways_is_refused(cli, tiny, tmp_path):
    shutil.copytree(tiny.folder, tmp_path, dirs_exist_ok=True)
    config = transformers.BertConfig(**SIZES | {"vocab_size": 258}, **HEADS)
    transformers.BertForMaskedLM(config).save_pretrained(tmp_path)
    assert "not a causal language model" in cli.error("score", tmp_path, "ab")


def test_the_padding_of_a_head_is_neither_drawn_nor_scored(cli, tiny, tmp_path):
    shutil.copytree(tiny.folder, tmp_path, dirs_exist_ok=True)
    padded = copy.deepcopy(tiny.model)
    padded.resize_token_embeddings(1024, mean_resizing=False)
    padded.save_pretrained(tmp_path)
    args = ("ab", "--seed", 1, "--temperature", 9, "--max-tokens", 16, "--ignore-eos")
    (got,), (expected,) = (cli.json("generate", name, *args) for name in (tmp_path, tiny.folder))
    assert got["token_ids"] == expected["token_ids"]
    drafts = ("--drafts", 2, "--draft-model", tmp_path)
    assert cli.json("generate", tiny.folder, *args, *drafts)[0]["text"] == expected["text"]
    (got,), (expected,) = (cli.json("score", name, "abc") for name in (tmp_path, tiny.folder))
    assert got["logprob"] == pytest.approx(expected["logprob"], abs=1e-4)
    assert cli.json("explain", tmp_path, "a")[0]["stages"][0]["num_kept"] == 258
