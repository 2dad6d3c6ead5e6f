"""`sampling_params` in the transformers adapter, its defaults, and what it refuses."""

import copy

import pytest
import torch

import samedraw
from samedraw import SamplingParams
from tiny_generation import EOS, FULL, INPUT_IDS, INPUTS, PAD, ROLLOUT, VOCAB, ours, theirs

transformers = pytest.importorskip("transformers")


def test_each_row_follows_its_own_params_as_a_runner_would(model):
    params = [
        SamplingParams(seed=1, top_p=0.9, logprobs=2, ignore_eos=True),
        SamplingParams(
            seed=2, frequency_penalty=1, dry_multiplier=1, max_tokens=5, ignore_eos=True
        ),
        SamplingParams(allowed_token_ids=[EOS]),
    ]
    got = ours(model, sampling_params=params, do_sample=True, **FULL)

    runner = samedraw.Runner(VOCAB, eos_token_ids=[EOS])
    for row, prompt in enumerate(INPUT_IDS.tolist()):
        runner.add_request(str(row), [i for i in prompt if i != PAD], params[row])
    steps = [runner.step(["0", "1", "2"], logits).tolists() for logits in got.logits]
    for row, length in enumerate([12, 5, 1]):
        tokens = [token for lists in steps for token in lists.sampled_token_ids[row]]
        assert got.sequences[row, 5:].tolist() == tokens + [PAD] * (12 - length)
    assert got.logprobs == [[lists.logprobs[0][0] for lists in steps], None, None]
    assert got.finish_reasons == ["length", "length", "stop"]


def test_ignore_eos_runs_past_the_configs_eos(model):
    got = ours(model, sampling_params=SamplingParams(allowed_token_ids=[EOS], ignore_eos=True))
    assert got[:, 5:].tolist() == [[EOS] * 12] * 3


def test_a_failed_row_raises_unless_the_result_carries_errors(model):
    fine = SamplingParams(temperature=0)
    empty = SamplingParams(allowed_token_ids=[9], bad_words_token_ids=[[9]])
    with pytest.raises(RuntimeError, match="row 1: no token is left"):
        ours(model, sampling_params=[fine, empty, fine])
    got = ours(model, sampling_params=[fine, empty, fine], **FULL)
    assert (got.finish_reasons[1], list(got.errors)) == ("error", [1])
    assert set(got.sequences[1, 5:].tolist()) == {PAD}
    assert torch.equal(got.sequences[::2], theirs(model)[::2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_beams": 2}, "asks for beam_search"),
        ({"penalty_alpha": 0.6, "top_k": 4}, "asks for contrastive_search"),
        ({"dola_layers": "high"}, "asks for dola_generation"),
        ({"force_words_ids": [[50]]}, "asks for constrained_beam_search"),
        ({"sampling_params": [SamplingParams()] * 2}, "2 entries for 3 prompts"),
        ({"sampling_params": "greedy"}, "must be SamplingParams"),
        ({"sampling_params": {"top_q": 1}}, "unknown field 'top_q'"),
        ({"sampling_params": {"stop": "a"}}, "needs sampling_tokenizer"),
        ({"sampling_params": {"bad_words": ["a"]}}, "needs a tokenizer"),
        ({"sampling_params": {"max_length": 9}}, "give it to generate"),
        ({"sampling_params": SamplingParams(prompt_logprobs=1)}, "samedraw.score"),
        ({"sampling_params": {"n": 2}}, "give num_return_sequences"),
        ({"sampling_params": {"echo": True, "max_tokens": 0}}, "always makes a token"),
        ({"return_padded": True}, "needs return_dict_in_generate"),
        ({"return_padded": True, **FULL}, "row 0 asks for none"),
        (
            {"return_padded": True, "sampling_params": [ROLLOUT, ROLLOUT, {"logprobs": 0}], **FULL},
            "return_entropy in all rows",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused(model, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ours(model, **options)


def test_a_dict_is_read_as_a_request_body(model):
    body = {"temp": 0.5, "extra_body": {"top_k": 9}, "seed": 3}
    params = SamplingParams(temperature=0.5, top_k=9, seed=3)
    assert torch.equal(ours(model, sampling_params=body), ours(model, sampling_params=params))
    expected = ours(model, sampling_params=[params] * 3)
    assert torch.equal(ours(model, sampling_params=[body, params, body]), expected)


def test_a_dicts_text_is_applied_with_a_tokenizer(model):
    bodies = [
        {"trace_decode_token_ids": list(b"abcd"), "stop": "bc", "seed": 1},
        {"allowed_token_ids": list(b"ab"), "bad_words": ["a"], "seed": 1, "max_tokens": 4},
        {"trace_decode_token_ids": list(b"abcd"), "seed": 1, "max_tokens": 4},
    ]
    tokenizer = pytest.importorskip("small_tokenizers").byte_level()
    got = ours(model, sampling_params=bodies, sampling_tokenizer=tokenizer, **FULL)
    assert [bytes(row) for row in got.sequences[:, 5:].tolist()] == [b"abc\0", b"bbbb", b"abcd"]
    assert got["finish_reasons"] == ["stop", "length", "length"]


def test_the_padding_of_a_head_is_left_out_where_its_size_is_known(model):
    tokenizer = pytest.importorskip("small_tokenizers").byte_level()
    padded = copy.deepcopy(model)
    padded.resize_token_embeddings(2048, mean_resizing=False)
    options = {"sampling_params": {"temperature": 9}, **FULL}
    for known in (
        {"sampling_tokenizer": tokenizer},
        {"runner_options": {"vocab_size": len(tokenizer)}},
    ):
        got = ours(padded, **known, **options)
        assert got.sequences.max() < len(tokenizer)
        assert got.scores[0].isfinite().sum(1).tolist() == [len(tokenizer)] * 3


@pytest.fixture
def saving(model):
    """The model, with these settings in its saved generation config."""

    def with_config(**settings):
        own = copy.deepcopy(model)
        own.generation_config.update(**settings)
        return own

    return with_config


def config(**settings):
    return {"generation_config": transformers.GenerationConfig(**settings)}


HOT = {"do_sample": True, "temperature": 2.0}


@pytest.mark.parametrize(
    ("saved", "options", "given", "expected"),
    [
        ({}, {"do_sample": False}, {"logprobs": 0}, {"temperature": 0}),
        ({}, {"do_sample": False}, {"top_k": 5}, {"temperature": 0}),
        ({}, config(do_sample=False), {"seed": 1}, {"temperature": 0}),
        ({"do_sample": False}, {}, {"seed": 1}, {"temperature": 0}),
        ({}, {}, {"logprobs": 0}, {"temperature": 0}),
        ({}, {}, {"seed": 1}, {}),
        ({}, {"do_sample": True}, {}, {}),
        ({"do_sample": False}, {}, {"do_sample": True}, {}),
        (HOT | {"top_k": 3}, {}, {"seed": 1}, {"temperature": 2, "top_k": 3}),
        (HOT | {"top_k": 3}, {"top_k": 4}, {"temperature": 1}, {"top_k": 4}),
        (HOT | {"top_k": 3}, {}, {"top_k": 0}, {"temperature": 2}),
        (HOT | {"top_k": 3}, {}, {"samplers": "t"}, {"temperature": 2}),
        (HOT, {}, {"temperature": 0}, {"temperature": 0}),
        ({}, {"do_sample": True, "top_k": 50}, {}, {"top_k": 50}),
        ({}, config(do_sample=True, top_k=50), {}, {"top_k": 50}),
        ({}, config(**HOT), {"temperature": 0.5}, {"temperature": 0.5}),
        ({}, {"do_sample": True, "top_p": 0.5}, {"top_p": 0.5}, {"top_p": 0.5}),
        (
            {"repetition_penalty": 1.5},
            {"do_sample": True, "top_p": 0.9},
            {"min_p": 0.05},
            {
                "repetition_penalty": 1.5,
                "top_p": 0.9,
                "min_p": 0.05,
                "filter_order": "transformers",
            },
        ),
        (
            {"repetition_penalty": 1.5},
            {"suppress_tokens": [-1]},
            {"repetition_penalty": 1, "seed": 1},
            {},
        ),
    ],
)
def test_a_field_left_unset_comes_from_the_call_and_then_the_saved_config(
    model, saving, saved, options, given, expected
):
    def run(model, params, **options):
        params = {"ignore_eos": True} | params
        return ours(model, sampling_params=params, runner_options={"seed": 1}, **options, **FULL)

    got = run(saving(**saved), given, **options)
    want = run(model, {"temperature": 1, "seed": given.get("seed")} | expected)
    assert torch.equal(got.sequences, want.sequences)
    torch.testing.assert_close(got.scores, want.scores)


def test_a_keyword_is_a_default_for_the_rows_that_have_no_value_of_their_own(model):
    params = [{"top_k": 2}, {}, {"temperature": 0}]
    got = ours(model, sampling_params=params, do_sample=True, top_k=5, **FULL)
    assert got.scores[0].isfinite().sum(1).tolist() == [2, 5, VOCAB]


@pytest.mark.parametrize(
    ("options", "fields", "message"),
    [
        (
            {"do_sample": False},
            {"temperature": 0.8},
            "do_sample=False conflicts with temperature=0.8",
        ),
        ({"do_sample": True}, {"temperature": 0}, "do_sample=True conflicts with temperature=0"),
        ({"do_sample": True, "top_k": 50}, {"top_k": 0}, "top_k=50 conflicts with top_k=0"),
        (
            {"repetition_penalty": 1.5},
            {"repetition_penalty": 1},
            "repetition_penalty=1.5 conflicts",
        ),
        ({"forced_eos_token_id": 2}, {"forced_eos_token_id": 3}, "forced_eos_token_id=2 conflicts"),
        ({}, {"max_tokens": 13}, "max_tokens=13 .* limit of 12"),
        ({}, {"min_tokens": 13}, "min_tokens=13 .* limit of 12"),
        ({"min_new_tokens": 4}, {"max_tokens": 3}, "max_tokens=3 .* minimum of 4"),
    ],
)
def test_a_conflict_between_the_call_and_the_params_raises(model, options, fields, message):
    with pytest.raises(samedraw.ParameterError, match=message):
        ours(model, sampling_params=SamplingParams(**fields), **options)


@pytest.mark.filterwarnings("ignore:Using the model-agnostic default")
@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize(("saved", "default"), [({}, 20), ({"max_new_tokens": 7}, 7)])
def test_max_tokens_may_exceed_a_length_that_the_call_did_not_give(saving, saved, default, cache):
    model = saving(**saved, cache_implementation=cache)
    params = [{"max_tokens": 40}, {}, {"min_tokens": 30}]
    got = model.generate(
        **INPUTS,
        custom_generate=samedraw.transformers.generate,
        sampling_params=[row | {"ignore_eos": True, "logprobs": 0} for row in params],
        return_dict_in_generate=True,
    )
    assert [len(entries) for entries in got.logprobs] == [40, default, 30]
    assert got.finish_reasons == ["length"] * 3
    expected = saving(eos_token_id=VOCAB).generate(**INPUTS, max_new_tokens=40)
    assert torch.equal(got.sequences[0], expected[0])


@pytest.mark.filterwarnings("ignore:Using the model-agnostic default")
def test_a_saved_forced_eos_comes_last_when_min_tokens_moves_the_end(saving):
    got = saving(forced_eos_token_id=EOS).generate(
        **INPUTS, custom_generate=samedraw.transformers.generate, sampling_params={"min_tokens": 25}
    )
    assert (got[:, 5:] == EOS).nonzero().tolist() == [[row, 24] for row in range(3)]


def test_a_dict_cannot_replace_the_calls_do_sample(model):
    with pytest.raises(samedraw.ParameterError, match="False conflicts with do_sample=True"):
        ours(model, do_sample=False, sampling_params={"do_sample": True})


def test_a_seed_that_means_none_makes_no_row_sample(model):
    assert torch.equal(ours(model, sampling_params={"seed": -1}), theirs(model))


def test_a_row_replaces_a_saved_control_that_is_tied_to_a_position(saving):
    model = saving(forced_eos_token_id=EOS, begin_suppress_tokens=[5], min_new_tokens=8)
    params = [
        {"logit_bias": {5: 90, 6: 60}, "max_tokens": 3},
        {"logit_bias": {5: 90, 6: 60}, "begin_suppress_tokens": [7], "forced_eos_token_id": 9},
        {"logit_bias": {5: 60, 6: 30, EOS: 90}, "min_tokens": 2},
    ]
    assert ours(model, sampling_params=params)[:, 5:].tolist() == [
        [6, 5, EOS, *[PAD] * 9],
        [*[5] * 11, 9],
        [6, 5, EOS, *[PAD] * 9],
    ]


@pytest.mark.parametrize("watermark", [None, transformers.WatermarkingConfig(bias=0.1)])
def test_the_controls_of_thinking_take_their_markers_from_runner_options(model, watermark):
    loops = {"max_pattern_size": 1, "min_count": 3, "end_thinking": True}
    params = [
        {"top_k": 1, "thinking_params": {"top_k": 3}, "return_sampling_mask": True},
        {"top_k": 1, "thinking_params": {"top_k": 3}, "return_sampling_mask": True},
        {"logit_bias": {5: 90}, "repetition_detection": loops},
    ]
    inputs = {"input_ids": torch.tensor([[9, 7], [9, 8], [7, 9]])}
    options = {"runner_options": {"think_start_ids": [9], "think_end_ids": [8]}, **FULL}
    got = ours(model, inputs, sampling_params=params, watermarking_config=watermark, **options)
    assert [len(row[0].kept_token_ids) for row in got.logprobs[:2]] == [3, 1]
    assert got.sequences[2, 2:9].tolist() == [5, 5, 5, 8, 5, 5, 5]
    assert got.finish_reasons[2] == "repetition"
