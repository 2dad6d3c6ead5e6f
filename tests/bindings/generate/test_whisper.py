"""Whisper's `generate` runs the loop for each segment and temperature, and rebuilds its result."""

import pickle

import pytest
import torch

import samedraw
from samedraw import SamplingParams

transformers = pytest.importorskip("transformers")

EOS, START, ENGLISH, TRANSCRIBE, PREVIOUS, NO_TIMESTAMPS, VOCAB = 40, 41, 42, 43, 44, 46, 68
FRAMES = 40  # Of one segment.
LEFT_OUT = {"cache", "logprobs", "finish_reason", "finish_reasons", "error", "errors"}


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    ids = {"pad_token_id": EOS, "bos_token_id": EOS, "eos_token_id": EOS}
    ids["decoder_start_token_id"] = START
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    config = transformers.WhisperConfig(
        vocab_size=VOCAB,
        num_mel_bins=4,
        d_model=16,
        max_source_positions=FRAMES // 2,
        max_target_positions=64,
        init_std=0.5,
        **{f"{part}_{name}": n for part in ("encoder", "decoder") for name, n in sizes.items()},
        **ids,
    )
    whisper = transformers.WhisperForConditionalGeneration(config).eval()
    whisper.generation_config = transformers.GenerationConfig(
        alignment_heads=[[0, 0], [0, 1]],
        is_multilingual=True,
        lang_to_id={"<|en|>": ENGLISH},
        task_to_id={"transcribe": TRANSCRIBE},
        no_timestamps_token_id=NO_TIMESTAMPS,
        prev_sot_token_id=PREVIOUS,
        suppress_tokens=list(range(START, NO_TIMESTAMPS + 1)),
        begin_suppress_tokens=[EOS],
        max_new_tokens=6,
        **ids,
    )
    return whisper


def audio(*lengths):
    features = torch.randn(len(lengths), 4, max(lengths), generator=torch.manual_seed(1))
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return {"input_features": features, "attention_mask": mask.long()}


def ours(model, inputs, **options):
    return model.generate(**inputs, custom_generate=samedraw.transformers.generate, **options)


def plain(value):
    """A result as nested lists and dicts, without its cache and samedraw's own fields."""
    if isinstance(value, dict):
        return {k: plain(v) for k, v in value.items() if k not in LEFT_OUT}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value.tolist() if isinstance(value, torch.Tensor) else value


@pytest.mark.parametrize("lengths", [(FRAMES, FRAMES), (FRAMES, 3 * FRAMES)], ids=["short", "long"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"return_token_timestamps": True},
        {"return_dict_in_generate": True},
        {"return_dict_in_generate": True, "output_scores": True, "output_logits": True},
        {"return_dict_in_generate": True, "return_token_timestamps": True},
        {"return_dict_in_generate": True, "force_unique_generate_call": True},
        {"return_timestamps": True, "return_segments": True},
        {"logprob_threshold": -1.0, "temperature": (0.0, 0.0)},
        {"logprob_threshold": -1.0, "no_speech_threshold": 0.01, "temperature": 0.0},
        {"compression_ratio_threshold": 0.5, "temperature": (0.0, 0.0)},
        {"condition_on_prev_tokens": True, "prompt_ids": torch.tensor([PREVIOUS, 3, 4])},
        {"language": "en", "task": "transcribe", "repetition_penalty": 1.5},
    ],
    ids=lambda options: "+".join(options) or "plain",
)
def test_every_option_gives_what_transformers_gives(model, lengths, options):
    inputs = audio(*lengths)
    assert plain(ours(model, inputs, **options)) == plain(model.generate(**inputs, **options))


def only(token_id):
    return SamplingParams(logit_bias={token_id: 1000}, logprobs=0)


def test_a_row_keeps_its_params_when_the_others_have_ended(model):
    inputs, params = audio(FRAMES, 5 * FRAMES, 2 * FRAMES), [only(5), only(6), only(7)]
    options = {"return_dict_in_generate": True, "return_timestamps": True}
    got = ours(model, inputs, sampling_params=params, **options)
    assert [{i for i in row if i < EOS} for row in got["sequences"].tolist()] == [{5}, {6}, {7}]
    assert len(got["segments"][0]) < len(got["segments"][2]) < len(got["segments"][1])
    last = got["segments"][1][-1]["result"]
    assert [entry.token_id for entry in last["logprobs"]] == last["sequences"][-6:].tolist()
    assert (last["finish_reason"], last["error"]) == ("length", None)


@pytest.mark.parametrize("cache", [None, "static"])
def test_a_row_keeps_its_params_and_its_logprobs_when_it_alone_falls_back(model, cache):
    batch_sizes = []

    def watch(input_ids, scores):
        batch_sizes.append(len(scores))
        return scores

    varied = SamplingParams(trace_decode_token_ids=range(16), logprobs=0)
    got = ours(
        model,
        audio(FRAMES, FRAMES),
        sampling_params=[varied, only(6)],
        compression_ratio_threshold=1.0,
        temperature=(0.0, 0.5, 1.0),
        cache_implementation=cache,
        max_new_tokens=16,
        logits_processor=[watch],
        return_dict_in_generate=True,
    )
    assert batch_sizes == [2] * 16 + [2 if cache else 1] * 32
    expected = [list(range(16)), [6] * 16]
    assert got.sequences[:, -16:].tolist() == expected
    assert [[entry.token_id for entry in row] for row in got.logprobs] == expected
    assert (got.finish_reasons, got.errors) == (["length", "length"], {})
    assert pickle.loads(pickle.dumps(got))["logprobs"] == got.logprobs


def test_returned_sequences_use_derived_seeds(model):
    def run(seed, **options):
        params = SamplingParams(seed=seed, temperature=9, allowed_token_ids=range(EOS))
        return ours(
            model, audio(FRAMES), sampling_params=params, temperature=9.0, **options
        ).tolist()

    first, second = run(7, num_return_sequences=2, do_sample=True)
    assert [first, second] == [*run(7), *run(samedraw.derive_seed(7, 1))]
    assert first != second


def test_a_failed_row_is_named_in_the_result(model):
    empty = SamplingParams(temperature=0, allowed_token_ids=[9], bad_words_token_ids=[[9]])
    options = {"sampling_params": [only(5), empty], "return_dict_in_generate": True}
    got = ours(model, audio(FRAMES, FRAMES), **options)
    assert (got.finish_reasons, list(got.errors)) == (["length", "error"], [1])
    del options["return_dict_in_generate"]
    for bare in {}, {"logprob_threshold": -1.0, "temperature": 0.0}:
        with pytest.raises(RuntimeError, match="row 1"):
            ours(model, audio(FRAMES, FRAMES), **options, **bare)


def test_a_row_takes_each_runs_temperature_and_cannot_replace_them_all(model):
    def run(**options):
        params = SamplingParams(seed=1, allowed_token_ids=range(EOS))
        return ours(model, audio(FRAMES), sampling_params=params, **options).tolist()

    fallen_back = run(temperature=(0.0, 9.0), compression_ratio_threshold=0.0)
    assert run(temperature=0.0) != fallen_back == run(temperature=9.0)
    with pytest.raises(ValueError, match=r"temperature=\(0.0, 0.5\) conflicts"):
        ours(model, audio(FRAMES), sampling_params={"temperature": 0}, temperature=(0.0, 0.5))


def test_max_tokens_ends_at_the_decoders_last_position(model):
    params = only(5).replace(max_tokens=1000)
    got = ours(model, audio(FRAMES), sampling_params=params, return_dict_in_generate=True)
    assert (got.sequences.shape, got.finish_reasons) == ((1, 64), ["length"])


def test_padded_tensors_are_refused(model):
    with pytest.raises(ValueError, match="cannot have return_padded"):
        ours(model, audio(FRAMES), return_padded=True, return_dict_in_generate=True)
