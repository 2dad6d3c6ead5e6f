import json
from dataclasses import dataclass

import pytest
import torch

from samedraw.cli import main

CHAT_TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


@dataclass
class Tiny:
    """A random model whose token ids are bytes, then <s> (256) and </s> (257)."""

    folder: str
    model: torch.nn.Module
    tokenizer: object = None

    def logits(self, token_ids):
        with torch.no_grad():
            return self.model(torch.tensor([list(token_ids)])).logits[0].double()


def save_tiny(folder, class_name):
    transformers = pytest.importorskip("transformers")
    tokenizers = pytest.importorskip("tokenizers")
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    vocab = {character: byte for byte, character in bytes_to_unicode().items()}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocab | {"<s>": 256, "</s>": 257}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    ).save_pretrained(folder)
    return Tiny(str(folder), save_model(folder, class_name, 258, 640, bos=256, eos=257))


def save_model(folder, class_name, vocab_size, context, bos, eos):
    import transformers

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=vocab_size,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=context,
        initializer_range=0.4,
        bos_token_id=bos,
        eos_token_id=eos,
    )
    model = getattr(transformers, class_name)(config).eval()
    model.save_pretrained(folder)
    return model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny"), "LlamaForCausalLM")


@pytest.fixture(scope="session")
def tiny_classifier(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("classifier"), "LlamaForSequenceClassification")


@pytest.fixture(scope="session")
def tiny_spaced(tmp_path_factory):
    """One with a SentencePiece-style tokenizer, whose first ids are bytes too."""
    pytest.importorskip("transformers")
    import small_tokenizers

    folder, tokenizer = tmp_path_factory.mktemp("spaced"), small_tokenizers.sentencepiece()
    tokenizer.save_pretrained(folder)
    ends = {"bos": tokenizer.bos_token_id, "eos": tokenizer.eos_token_id}
    model = save_model(folder, "LlamaForCausalLM", len(tokenizer), 64, **ends)
    return Tiny(str(folder), model, tokenizer)


class Command:
    """Runs `samedraw ...` in this process."""

    def __init__(self, capsys):
        self._capsys = capsys

    def run(self, *args):
        self._capsys.readouterr()
        status = main([str(arg) for arg in args])
        return status, *self._capsys.readouterr()

    def text(self, *args):
        status, out, err = self.run(*args)
        assert (status, err) == (0, "")
        return out

    def json(self, *args):
        return json.loads(self.text(*args, "--json"), parse_constant=pytest.fail)

    def error(self, *args):
        status, out, err = self.run(*args)
        assert (status, out) == (2, "")
        assert err.startswith("samedraw: error: ")
        assert err.count("\n") == 1
        return err


@pytest.fixture
def cli(capsys, monkeypatch, set_threads):  # set_threads undoes the command's choice of threads.
    monkeypatch.delenv("COLUMNS", raising=False)  # The workers of pytest-xdist inherit it.
    return Command(capsys)
