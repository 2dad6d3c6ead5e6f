"""The transformers adapter follows a generation config as transformers' own loop does."""

import copy
import functools
import subprocess
import sys

import pytest
import torch

import samedraw
from samedraw import SamplingParams
from tiny_generation import EOS, FULL, INPUT_IDS, INPUTS, PAD, VOCAB, ours, theirs

transformers = pytest.importorskip("transformers")


def shift_even_tokens(input_ids, scores):
    return scores + 2.0 * (torch.arange(VOCAB) % 2 == 0)


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"repetition_penalty": 1.8},
        {"no_repeat_ngram_size": 2},
        {"eos_token_id": list(range(2, 30))},
        {"eos_token_id": list(range(2, 60)), "min_new_tokens": 4},
        {"eos_token_id": list(range(2, 60)), "min_length": 8},
        {"suppress_tokens": list(range(50, 100)), "repetition_penalty": 1.3},
        {"bad_words_ids": [[i] for i in range(40, 90)], "forced_eos_token_id": EOS},
        {"logits_processor": [shift_even_tokens], "repetition_penalty": 1.8},
        {"prefix_allowed_tokens_fn": lambda row, ids: [10 + row, 30, 31]},
        {"sequence_bias": [[[20], 3.0]], "repetition_penalty": 1.8},
        {"begin_suppress_tokens": list(range(50)), "exponential_decay_length_penalty": (2, 1.5)},
        {"watermarking_config": transformers.WatermarkingConfig(), "repetition_penalty": 1.3},
        {"use_cache": False},
        {"cache_implementation": "static"},
    ],
    ids=lambda config: "+".join(config) or "plain",
)
def test_greedy_sequences_equal_transformers(model, config):
    expected = theirs(model, **config, **FULL)
    assert torch.equal(ours(model, **config), expected.sequences)
    # Asking for logprobs changes no token, and they are the model's own, whatever processors ran.
    got = ours(
        model, sampling_params=SamplingParams(logprobs=2, return_entropy=True), **config, **FULL
    )
    assert torch.equal(got.sequences, expected.sequences)
    for row, entries in enumerate(got.logprobs):
        for entry, logits in zip(entries, expected.logits, strict=False):
            logprobs = logits[row].log_softmax(0)
            assert entry.logprob == pytest.approx(logprobs[entry.token_id].item(), abs=1e-5)
            assert [token_id for token_id, _ in entry.top] == logprobs.topk(2).indices.tolist()
            assert entry.entropy == pytest.approx(-(logprobs.exp() @ logprobs).item(), abs=1e-4)


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.4},
        {"top_k": 0, "top_p": 0.9, "min_p": 0.1, "typical_p": 0.7},
        {"top_k": 0, "epsilon_cutoff": 0.01, "eta_cutoff": 0.05, "renormalize_logits": True},
        {"temperature": 2.0, "top_h": 0.5, "top_k": 5},
        {
            "top_p": 0.8,
            "temperature": 0.7,
            "watermarking_config": transformers.WatermarkingConfig(),
        },
        {"logits_processor": [transformers.TopKLogitsWarper(3)], "top_k": 10, "temperature": 0.5},
    ],
    ids=lambda config: "+".join(config) or "plain",
)
def test_sampling_draws_from_transformers_distribution(model, config):
    got = ours(model, do_sample=True, **config, **FULL)
    expected = theirs(model, do_sample=True, **config, **FULL)
    torch.testing.assert_close(got.scores[0], expected.scores[0])
    assert got.scores[0].gather(1, got.sequences[:, 5:6]).isfinite().all()
    assert torch.equal(got.logits[0], expected.logits[0])


@pytest.mark.parametrize(
    "watermark",
    [
        transformers.WatermarkingConfig(bias=9.0),
        transformers.SynthIDTextWatermarkingConfig(keys=[5, 17, 99], ngram_len=2),
    ],
    ids=["green list", "SynthID"],
)
def test_transformers_watermarks_run_after_a_rows_filters(model, watermark):
    params = SamplingParams(top_k=2, temperature=0.7, logprobs=0, ignore_eos=True)
    options = {"watermarking_config": watermark, "do_sample": True, **FULL}
    got = ours(model, sampling_params=params.replace(return_sampling_mask=True), **options)
    assert {entry.rank for row in got.logprobs for entry in row} == {1, 2}
    assert max(len(entry.kept_token_ids) for row in got.logprobs for entry in row) == 2
    expected = theirs(model, top_k=2, temperature=0.7, **options)
    torch.testing.assert_close(got.scores[0].softmax(1), expected.scores[0].softmax(1))
    with pytest.raises(ValueError, match="tempered_logprobs cannot be reported"):
        ours(model, sampling_params=params.replace(logprobs_mode="tempered_logprobs"), **options)


@pytest.mark.parametrize("watermark", [None, transformers.WatermarkingConfig()])
def test_a_nan_raises_unless_it_is_masked(model, watermark):
    broken = copy.deepcopy(model)
    broken.lm_head.weight.data[3] = torch.nan
    options = {"repetition_penalty": 1.2, "watermarking_config": watermark}
    with pytest.raises(RuntimeError, match=r"row 0: .*NaN"):
        ours(broken, **options)
    masked = ours(broken, runner_options={"on_nan": "mask"}, **options)
    assert torch.equal(masked, theirs(model, suppress_tokens=[3], **options))
    options["remove_invalid_values"] = True
    assert torch.equal(ours(broken, **options), theirs(broken, **options))


def test_top_k_keeps_ties_as_transformers_does_in_bf16(model):
    coarse = copy.deepcopy(model).bfloat16()
    coarse.lm_head.register_forward_hook(lambda _layer, _inputs, logits: logits + 100)
    got, expected = (run(coarse, do_sample=True, top_k=20, **FULL) for run in (ours, theirs))
    assert (expected.scores[0].isfinite().sum(1) > 20).any(), "some row must have a tie at the cut"
    torch.testing.assert_close(got.scores[0], expected.scores[0])


def test_stopping_criteria_end_single_rows(model):
    def row_one_at_eight(input_ids, scores, **_):
        return torch.tensor([False, input_ids.shape[1] >= 8, False])

    got = ours(model, stopping_criteria=[row_one_at_eight], **FULL)
    assert torch.equal(got.sequences, theirs(model, stopping_criteria=[row_one_at_eight]))
    assert got.finish_reasons[1] == "stop"


def test_a_callers_eos_criterion_replaces_the_configs(model):
    plain = theirs(model)
    configs, callers = plain[1, 6].item(), plain[0, 7].item()
    options = {
        "eos_token_id": configs,
        "stopping_criteria": [transformers.EosTokenCriteria(callers)],
    }
    got = ours(model, **options)
    assert torch.equal(got, theirs(model, **options))
    assert set(got[0, 8:].tolist()) == {PAD}
    assert got[1, 7] == plain[1, 7] != PAD


@pytest.mark.parametrize("length", [3, 8, 20])
def test_a_callers_length_criterion_replaces_the_configs(model, length):
    criteria = [transformers.MaxLengthCriteria(length)]
    got = ours(model, stopping_criteria=criteria)
    assert torch.equal(got, theirs(model, stopping_criteria=criteria))
    assert got.shape[1] == max(length, 6)


def test_renormalize_logits_changes_no_token_and_no_raw_value(model):
    params = SamplingParams(
        temperature=0, repetition_penalty=1.5, logprobs=0, logprobs_mode="raw_logits"
    )
    plain = ours(model, sampling_params=params, **FULL)
    got = ours(model, sampling_params=params, renormalize_logits=True, **FULL)
    assert got.logprobs == plain.logprobs
    torch.testing.assert_close(got.scores[0], plain.scores[0].log_softmax(1))


def test_a_callers_filter_stays_even_if_it_equals_an_unused_default(model):
    own = [transformers.TopKLogitsWarper(50)]
    options = {"logits_processor": own, "do_sample": True, **FULL}
    got = ours(model, sampling_params=SamplingParams(), **options)
    assert got.scores[0].isfinite().sum(1).tolist() == [50] * 3


@pytest.mark.parametrize(
    ("managed", "given", "expected"),
    [(True, None, True), (False, None, False), (True, False, False)],
)
def test_ranks_that_share_weights_keep_in_step(model, monkeypatch, managed, given, expected):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda *_: 2)
    monkeypatch.setattr(model, "_is_fsdp_managed_module", managed, raising=False)
    monkeypatch.setattr(model, "_sample", lambda *_, **options: options["synced_gpus"])
    assert ours(model, synced_gpus=given) is expected


def test_a_streamer_gets_every_token_and_the_end(model):
    class Streamer(list):
        def put(self, ids):
            self.extend(ids.flatten().tolist())

        def end(self):
            self.append("end")

    streamer = Streamer()
    got = ours(model, {"input_ids": INPUT_IDS[:1]}, streamer=streamer)
    assert streamer == [*got[0].tolist(), "end"]
    streamer.clear()
    with pytest.raises(RuntimeError, match="row 0"):
        ours(
            model,
            streamer=streamer,
            sampling_params={"allowed_token_ids": [9], "suppress_tokens": [9]},
        )
    assert streamer[-1] == "end"


def test_stop_strings_equal_transformers(model):
    tokenizer = pytest.importorskip("small_tokenizers").byte_level()
    options = {"stop_strings": ["a"], "tokenizer": tokenizer, "sequence_bias": [[[97], 3.0]]}
    got = ours(model, **options)
    assert torch.equal(got, theirs(model, **options))
    assert not torch.equal(got, ours(model, sequence_bias=options["sequence_bias"]))


def test_the_loop_may_be_a_partial_but_cannot_be_called_by_other_code(model):
    loop = functools.partial(samedraw.transformers.generate, sampling_params={"max_tokens": 2})
    assert model.generate(**INPUTS, custom_generate=loop).shape == (3, 7)
    with pytest.raises(TypeError, match="generate itself"):
        theirs(model, custom_generate=lambda *args, **kwargs: loop(*args, **kwargs))


def test_other_callers_arguments_reach_a_wrapped_method(model):
    assert samedraw.transformers.generate
    _, left = model._prepare_generation_config(generation_config=None, model=1, original=2)
    assert left == {"model": 1, "original": 2}


def test_the_first_call_of_a_process_is_like_any_other(model, tmp_path):
    model.save_pretrained(tmp_path)
    script = f"""
import torch, transformers, samedraw
model = transformers.LlamaForCausalLM.from_pretrained({str(tmp_path)!r})
class Streamer:
    put, end = lambda *_: None, lambda _: print("end")
model.generate(torch.tensor([[5]]), custom_generate=samedraw.transformers.generate,
               streamer=Streamer(), max_new_tokens=1)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "end\n"


def test_embeddings_in_place_of_ids_equal_transformers(model):
    inputs = {
        "inputs_embeds": model.get_input_embeddings()(INPUT_IDS).detach(),
        "attention_mask": INPUTS["attention_mask"],
    }
    assert torch.equal(ours(model, inputs), theirs(model, inputs))


def test_an_encoder_decoder_model_equals_transformers():
    torch.manual_seed(0)
    config = transformers.T5Config(
        vocab_size=VOCAB,
        d_model=16,
        d_kv=8,
        d_ff=16,
        num_layers=1,
        num_heads=2,
        decoder_start_token_id=0,
    )
    t5 = transformers.T5ForConditionalGeneration(config).eval()
    assert torch.equal(ours(t5, no_repeat_ngram_size=1), theirs(t5, no_repeat_ngram_size=1))


def test_a_paged_cache_is_refused_since_it_would_pass_over_the_loop(model, monkeypatch):
    def generate_batch(**_):
        raise NotImplementedError("continuous batching")

    monkeypatch.setattr(model, "generate_batch", generate_batch)
    paged = {**INPUTS, "cache_implementation": "paged"}
    loop, seeded = samedraw.transformers.generate, {"sampling_params": {"seed": 1}}
    for custom_generate in (loop, functools.partial(loop, **seeded)):
        with pytest.raises(ValueError, match="runs no custom loop"):
            model.generate(**paged, custom_generate=custom_generate)
    # What a call gets whose own arguments import the adapter.
    unwrapped = transformers.GenerationMixin.generate.__wrapped__
    with pytest.raises(ValueError, match="runs no custom loop"):
        unwrapped(model, **paged, custom_generate=loop, **seeded)
    with pytest.raises(NotImplementedError, match="continuous batching"):
        model.generate(**paged)


def test_the_library_works_without_transformers():
    script = """
import sys
sys.modules["transformers"] = None
import samedraw.cli
assert callable(samedraw.transformers.generate)
assert samedraw.cli.main(["info"]) == 0
sys.exit(samedraw.cli.main(["generate", "some/model", "Hi"]))
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=False
    )
    assert (
        done.stderr
        == "samedraw: error: this command needs transformers: pip install transformers\n"
    )


@pytest.mark.model
def test_a_real_models_greedy_text_equals_transformers(small_model):
    real, tokenizer = small_model
    inputs = tokenizer(["The capital of France is"], return_tensors="pt")
    got = ours(real, inputs, repetition_penalty=1.2)
    assert torch.equal(got, theirs(real, inputs, repetition_penalty=1.2))
    assert "Paris" in tokenizer.decode(got[0])
