"""Whisper's and BART's own generation configs give transformers' greedy tokens through a Runner."""

from unittest.mock import ANY

import pytest
import torch

from samedraw import Runner, SamplingParams

transformers = pytest.importorskip("transformers")

# facebook/bart-large-cnn's, and openai/whisper-tiny's with fewer languages and suppressed tokens.
BART = {
    "bos_token_id": 0,
    "decoder_start_token_id": 2,
    "early_stopping": True,
    "eos_token_id": 2,
    "forced_bos_token_id": 0,
    "forced_eos_token_id": 2,
    "length_penalty": 2.0,
    "max_length": 142,
    "min_length": 56,
    "no_repeat_ngram_size": 3,
    "num_beams": 4,
    "pad_token_id": 1,
    "transformers_version": "4.27.0.dev0",
}
WHISPER = {
    "begin_suppress_tokens": [220, 50257],
    "bos_token_id": 50257,
    "decoder_start_token_id": 50258,
    "eos_token_id": 50257,
    "forced_decoder_ids": [[1, None], [2, 50359]],
    "is_multilingual": True,
    "lang_to_id": {"<|en|>": 50259},
    "max_initial_timestamp_index": 50,
    "max_length": 448,
    "no_timestamps_token_id": 50363,
    "pad_token_id": 50257,
    "prev_sot_token_id": 50361,
    "return_timestamps": False,
    "suppress_tokens": [1, 2, 7, 8, 9, 10, 14, 25, 50254, 50258, 50358, 50359, 50360, 50361, 50362],
    "task_to_id": {"transcribe": 50359, "translate": 50358},
    "transformers_version": "4.31.0.dev0",
}
WHISPER_PROMPT = [50258, 50259, 50359, 50363]
SIZES = {"d_model": 16, "init_std": 0.5} | {
    f"{part}_{name}": size
    for part in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 16}.items()
}


def through_a_runner(saved, prompt, logits):
    """The greedy tokens that a runner takes from transformers' logits, up to its own end."""
    params = SamplingParams.from_dict(saved | {"do_sample": False}, ignore=["num_beams"])
    runner = Runner(logits[0].shape[1], max_model_len=saved["max_length"])
    runner.add_request("a", prompt, params)
    reasons = [runner.step(["a"], row).tolists().finish_reasons[0] for row in logits]
    assert [reason is None for reason in reasons] == [True] * (len(logits) - 1) + [False]
    return prompt + runner.output_token_ids("a")


def check(model, saved, prompt, **inputs):
    options = {"num_beams": 1, "return_dict_in_generate": True, "output_logits": True}
    expected = model.generate(**inputs, **options)
    assert through_a_runner(saved, prompt, expected.logits) == expected.sequences[0].tolist()
    return expected.sequences[0].tolist()[len(prompt) :]


def tiny(model, saved, biases):
    """Random weights, with a liking for the tokens that the config is there to hold back."""
    model.generation_config = transformers.GenerationConfig(**saved)
    head = model.get_output_embeddings()
    bias = torch.zeros(head.out_features)
    bias[list(biases)] = torch.tensor(list(biases.values()), dtype=bias.dtype)
    head.register_forward_hook(lambda _layer, _inputs, logits: logits + bias)
    return model.eval()


@pytest.mark.parametrize(("eos_bias", "length"), [(50, 56), (-50, 141)])
def test_barts_config(eos_bias, length):
    torch.manual_seed(0)
    model = transformers.BartForConditionalGeneration(
        transformers.BartConfig(vocab_size=99, **SIZES)
    )
    tiny(model, BART, {0: -50, 2: eos_bias})
    output = check(model, BART, [2], input_ids=torch.tensor([[0, 5, 6, 2]]))
    assert (output[0], len(output), output[-1]) == (0, length, 2)


@pytest.mark.model
def test_that_is_the_config_that_bart_large_cnn_has():
    saved = transformers.GenerationConfig.from_pretrained("facebook/bart-large-cnn").to_diff_dict()
    assert saved == BART | {"_from_model_config": True, "transformers_version": ANY}


def test_whispers_config():
    torch.manual_seed(0)
    config = transformers.WhisperConfig(num_mel_bins=4, max_source_positions=20, **SIZES)
    biases = {50359: 200, 7: 160, 50257: 120, 220: 80, 11: 40}
    model = tiny(transformers.WhisperForConditionalGeneration(config), WHISPER, biases)
    output = check(model, WHISPER, WHISPER_PROMPT, input_features=torch.randn(1, 4, 40))
    assert output == [11, 50257]


@pytest.mark.model
def test_whisper_tinys_own_config_and_weights():
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    saved = model.generation_config.to_diff_dict()
    features = torch.randn(1, 80, 3000, generator=torch.manual_seed(0)) * 0.1 - 0.5
    assert check(model, saved, WHISPER_PROMPT, input_features=features, language="en")
