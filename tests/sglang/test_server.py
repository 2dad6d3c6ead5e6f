"""Real servers with `--sampling-backend samedraw`, against a stock one and against a `Runner`."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from harness.models import SMOLLM, TINY_EOS
from sglang_checks import (
    CHUNKED,
    DOOMED,
    FILTERED,
    GREEDY,
    NO_TOKEN,
    PROCESSORS,
    SEEDED,
    UNSAMPLED,
    WITH_PROCESSOR,
    check_failure,
    check_masks,
    check_metrics,
    check_mixed_load,
    check_reasoning_controls,
)
from sglang_servers import SAMEDRAW, assert_same, generate_all, post, serve

pytestmark = pytest.mark.server


class TestOverlapScheduling:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tiny_model, tmp_path_factory):
        flags = (
            *SAMEDRAW,
            *PROCESSORS,
            *CHUNKED,
            "--reasoning-parser",
            "qwen3",
            "--enable-metrics",
        )
        with serve(tiny_model, tmp_path_factory.mktemp("overlap"), *flags) as server:
            assert "samples for SGLang" in server.log.read_text()
            yield server

    def test_greedy_requests_match_stock_and_seeded_ones_a_runner(self, server, stock, drawn):
        check_mixed_load(server, stock, drawn)

    def test_filters_keep_stocks_tokens_with_stocks_logprobs(self, server, stock):
        for ours, theirs in zip(generate_all(server, FILTERED), stock["filtered"], strict=True):
            got, wanted = ours["meta_info"], theirs["meta_info"]
            assert got["output_token_sampling_mask"] == wanted["output_token_sampling_mask"]
            assert ours["output_ids"][0] in got["output_token_sampling_mask"][0]
            assert got["output_token_sampling_logprobs"][0] == pytest.approx(
                wanted["output_token_sampling_logprobs"][0], abs=1e-4
            )
            assert [value for value, *_ in got["output_top_logprobs"][0][:3]] == pytest.approx(
                [value for value, *_ in wanted["output_top_logprobs"][0][:3]], abs=1e-4
            )

    def test_a_sampling_mask_follows_the_requests_own_history(self, server):
        check_masks(server)

    def test_processors_beams_and_scoring_give_stocks_replies(self, server, stock):
        for body, theirs in zip((WITH_PROCESSOR, *UNSAMPLED), stock["others"], strict=True):
            assert_same(post(server, body).json(), theirs)
        assert max(stock["others"][0]["output_ids"]) < 10

    def test_rows_that_report_nothing_leave_the_others_their_logprobs(self, server):
        params = {"temperature": 0, "max_new_tokens": 20, "ignore_eos": True}
        wanted = {"text": "x", "sampling_params": params, "token_ids_logprob": [3, 4]}
        wanted |= {"return_logprob": True, "top_logprobs_num": 2}
        others = [
            wanted | {"return_logprob": False},
            wanted | {"token_ids_logprob": [], "top_logprobs_num": 257},
            wanted | {"sampling_params": params | DOOMED},
            wanted | {"sampling_params": params | {"custom_params": {"typical_p": 7}}},
            {"text": "x", "sampling_params": params | {"beam_width": 2}},
        ]
        with ThreadPoolExecutor(6) as pool:
            replies = list(pool.map(lambda body: post(server, body), [wanted, *others]))
        assert [reply.status_code for reply in replies] == [200, 200, 200, 500, 400, 200]
        assert_same(replies[0].json(), post(server, wanted).json())

    def test_top_logprobs_never_name_a_token_twice(self, server):
        params = {"max_new_tokens": 1, "custom_params": {"allowed_token_ids": [0, 2]}}
        body = {"text": "x", "sampling_params": params, "return_logprob": True}
        reply = post(server, body | {"top_logprobs_num": 4}).json()
        (top,) = reply["meta_info"]["output_top_logprobs"]
        lowest = -(2 - 2**-23) * 2.0**127  # Of fp32, which a stock server sends.
        assert {token: value == lowest for value, token, _ in top} == {
            0: False,
            2: False,
            1: True,
            3: True,
        }

    def test_unseeded_requests_differ_and_minus_one_is_a_seed(self, server):
        def texts(**params):
            body = {
                "text": "x",
                "sampling_params": {"max_new_tokens": 8, "ignore_eos": True} | params,
            }
            return {tuple(reply["output_ids"]) for reply in generate_all(server, [body] * 3)}

        assert (len(texts()), len(texts(sampling_seed=-1))) == (3, 1)

    def test_completions_of_nearby_seeds_all_differ_and_may_have_controls(self, server):
        params = {"n": 4, "max_new_tokens": 8, "custom_params": {"typical_p": 0.99}}
        bodies = [
            {"text": "x", "sampling_params": params | {"sampling_seed": seed, "ignore_eos": True}}
            for seed in (*range(5), None)
        ]
        replies = [one for group in generate_all(server, bodies) for one in group]
        assert len({tuple(reply["output_ids"]) for reply in replies}) == 24

    def test_controls_for_reasoning_models_apply(self, server):
        check_reasoning_controls(server)

    def test_controls_tied_to_a_position_apply(self, server):
        def tokens(bias, **controls):
            params = {"temperature": 0, "max_new_tokens": 6, "logit_bias": bias}
            body = {"input_ids": [1], "sampling_params": params | {"custom_params": controls}}
            return post(server, body).json()["output_ids"]

        stuck, ending = {"64": 90, "65": 60}, {"64": 60, str(TINY_EOS): 90}
        assert tokens(stuck, begin_suppress_tokens=[64]) == [65, 64, 64, 64, 64, 64]
        assert tokens(stuck, forced_bos_token_id=7, forced_eos_token_id=8) == [7, *[64] * 4, 8]
        assert tokens(ending, min_length=4) == [64, 64, 64, TINY_EOS]
        late = tokens({"64": 90, str(TINY_EOS): 30}, exponential_decay_length_penalty=[2, 9])
        assert late == [64, 64, 64, TINY_EOS]

    def test_failures_are_counted_by_cause(self, server):
        check_metrics(server)

    def test_controls_travel_in_an_openai_request(self, server):
        controls = {"thinking_token_budget": 2, "bad_words": ["a"]}
        body = {"model": "tiny", "prompt": "<think>", "max_tokens": 11, "temperature": 0}
        body |= {"logit_bias": {"64": 90, "65": 50}, "custom_params": controls}
        reply = post(server, body, "v1/completions").json()
        assert reply["choices"][0]["text"] == "bb</think>b"

    def test_a_request_with_no_token_left_fails_alone_with_its_cause(self, server):
        check_failure(server)
        check_failure(server, regex="[ab]+")
        at_once = {"regex": "x", "custom_params": {"no_repeat_ngram_size": 1}}
        reply = post(server, {"text": "x", "sampling_params": at_once})
        assert (reply.status_code, NO_TOKEN in reply.text) == (500, True)
        assert post(server, GREEDY[1]).is_success

    @pytest.mark.parametrize(
        ("params", "message"),
        [
            ({"custom_params": {"dry_multipler": 1}}, "did you mean 'dry_multiplier'"),
            ({"custom_params": {"dry_breaker_ids": [999]}, "regex": "a+"}, "dry_breaker_ids"),
            ({"custom_params": {"typical_p": 0.5}, "beam_width": 2}, "beam search"),
        ],
    )
    def test_a_bad_request_gets_a_400_with_its_cause(self, server, params, message):
        reply = post(server, {"text": "x", "sampling_params": params | {"max_new_tokens": 3}})
        assert (reply.status_code, message in reply.text) == (400, True)

    def test_aborted_requests_leave_their_slots_clean(self, server, drawn):
        params = {"max_new_tokens": 200, "ignore_eos": True, "frequency_penalty": 2}
        for i in range(4):
            body = {"rid": f"gone-{i}", "text": "x", "stream": True, "sampling_params": params}
            with httpx.stream(
                "POST", f"{server.url}/generate", json=body, trust_env=False
            ) as reply:
                next(reply.iter_lines())
                assert post(server, {"rid": f"gone-{i}"}, "abort_request").is_success
        assert [reply["output_ids"] for reply in generate_all(server, SEEDED)] == drawn


@pytest.mark.parametrize(
    "flags",
    [(), ("--disable-overlap-schedule", "--grammar-backend", "llguidance")],
    ids=["overlap", "no overlap"],
)
def test_retraction_and_mixed_chunks_change_no_token(tiny_model, tmp_path, stock, drawn, flags):
    flags = (*SAMEDRAW, *CHUNKED, "--enable-mixed-chunk", *flags)
    with serve(tiny_model, tmp_path, *flags, SGLANG_TEST_RETRACT="1") as server:
        check_mixed_load(server, stock, drawn)
        replies = generate_all(server, SEEDED)  # No logprobs, so that chunks are mixed.
        assert [reply["output_ids"] for reply in replies] == drawn
        assert sum(reply["meta_info"]["num_retractions"] for reply in replies) > 0
        check_failure(server, regex="[ab]+")


@pytest.mark.ranks
@pytest.mark.parametrize(
    "flags",
    ["--tp-size 2", "--dp-size 2", "--tp-size 2 --attn-dp-size 2"],
)
def test_two_ranks_give_one_ranks_tokens(tiny_model, tmp_path, stock, drawn, flags):
    cores = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"}
    with serve(tiny_model, tmp_path, *SAMEDRAW, *flags.split(), **cores) as server:
        assert server.log.read_text().count("samples for SGLang") == 2
        replies = check_mixed_load(server, stock, drawn)
        if "dp" in flags:
            assert {reply["meta_info"]["dp_rank"] for reply in replies} == {0, 1}
        check_failure(server)
        # Ranks that drew different tokens would feed the model a mixture of two texts.
        params = {"max_new_tokens": 8, "ignore_eos": True}
        body = {"input_ids": [1, 2], "sampling_params": params, "return_logprob": True}
        unseeded = post(server, body).json()
        params["custom_params"] = {"trace_decode_token_ids": unseeded["output_ids"]}
        assert_same(post(server, body).json(), unseeded)


@pytest.mark.ranks
def test_every_pipeline_rank_ends_a_failed_request(tiny_model, tmp_path, stock, drawn):
    flags = (*SAMEDRAW, *CHUNKED, "--pp-size", "2", "--enable-metrics")
    with serve(tiny_model, tmp_path, *flags, SGLANG_CPU_OMP_THREADS_BIND="0|1") as server:
        check_failure(server, regex="[ab]+")
        at_once = {"regex": "x", "custom_params": {"no_repeat_ngram_size": 1}}
        reply = post(server, {"text": "x", "sampling_params": at_once})
        assert (reply.status_code, NO_TOKEN in reply.text) == (500, True)
        check_metrics(server)
        assert server.log.read_text().count("ends with an error") == 2 * 3
        check_mixed_load(server, stock, drawn)  # A rank that kept one would now be out of step.
        check_masks(server)


@pytest.mark.model
def test_a_real_models_greedy_text_and_logprobs_are_stocks(tmp_path_factory):
    schema = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}}
    requests = [
        ("The capital of France is", {}),
        ("Once upon a time", {"repetition_penalty": 1.3}),
        ("one, two, one, two,", {"frequency_penalty": 1.0, "presence_penalty": 0.5}),
        ("def fibonacci(n):", {"repetition_penalty": 1.2, "frequency_penalty": 0.4}),
        ("In JSON, Italy's capital:", {"json_schema": json.dumps(schema | {"required": ["city"]})}),
    ]
    bodies = [
        {
            "text": text,
            "sampling_params": {"temperature": 0, "max_new_tokens": 20} | params,
            "return_logprob": True,
            "top_logprobs_num": 3,
        }
        for text, params in requests
    ]
    replies = []
    for flags in (SAMEDRAW, ()):
        with serve(SMOLLM, tmp_path_factory.mktemp("smollm"), *flags) as server:
            replies.append(generate_all(server, bodies))
    assert "Paris" in replies[0][0]["text"]
    for ours, theirs in zip(*replies, strict=True):
        assert_same(ours, theirs)
