"""The models under test."""

import shutil

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
TINY_VOCAB = 257
TINY_EOS = 256


def save_tiny_model(folder, vocab_size=TINY_VOCAB, family="llama"):
    """A random two-layer model over bytes: an engine starts with it in about a second."""
    alphabet = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<eos>"]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>").save_pretrained(folder)
    config = AutoConfig.for_model(
        family,
        vocab_size=vocab_size,
        hidden_size=128,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=64,
        max_position_embeddings=8192,
        initializer_range=0.15,
        bos_token_id=None,
        eos_token_id=TINY_EOS,
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


def save_with_nan(model, folder, token):
    """Copy a model, whose logits are then NaN after `token`."""
    shutil.copytree(model, folder)
    network = AutoModelForCausalLM.from_pretrained(model)
    network.get_input_embeddings().weight.data[token] = torch.nan
    network.save_pretrained(folder)
    return str(folder)
