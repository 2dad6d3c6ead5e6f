"""Real servers that speculate. Their replies must be those of servers that do not."""

import json

import pytest
import torch
from sglang.srt.sampling.watermarking.gumbel.detector import detect
from sglang_checks import (
    CHUNKED,
    PROCESSORS,
    SEEDED,
    WITH_PROCESSOR,
    check_failure,
    check_masks,
    check_metrics,
    check_mixed_load,
    check_reasoning_controls,
)
from sglang_processors import NoRepeats, NoRepeatsAmongDrafts
from sglang_servers import SAMEDRAW, assert_same, generate_all, post, seeded_tokens, serve
from transformers import AutoModelForCausalLM

from samedraw import Watermark

pytestmark = pytest.mark.server

KEYS = {"key": "9d2c5680a1b3f7e5", "key_b": "5be0cd19137e2179"}
MARKING = json.dumps(KEYS | {"mixing_probability": 0.3, "context_window": 3})


def draft_model(model, topk, width):
    """The model drafts for itself, in the worker that EAGLE and MTP use."""
    flags = f"--speculative-algorithm STANDALONE --speculative-draft-model-path {model}"
    flags += f" --speculative-num-steps 3 --speculative-eagle-topk {topk}"
    return [*flags.split(), "--speculative-num-draft-tokens", str(width)]


def tokens_per_round(replies):
    """Each prefill gives a token too."""
    counts = [reply["meta_info"] for reply in replies]
    tokens = sum(count["completion_tokens"] - 1 - count["num_retractions"] for count in counts)
    return tokens / sum(count.get("spec_verify_ct", 0) for count in counts)


class AnySpeculation:
    retracts = False

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tiny_model, tmp_path_factory):
        flags = (*SAMEDRAW, *CHUNKED, "--reasoning-parser", "qwen3", "--enable-metrics")
        folder = tmp_path_factory.mktemp("speculation")
        environment = {"SGLANG_TEST_RETRACT": str(int(cls.retracts))}
        with serve(tiny_model, folder, *flags, *cls.flags(tiny_model), **environment) as server:
            yield server
            assert "sampling_seed is ignored" not in server.log.read_text()

    def test_greedy_requests_match_stock_and_seeded_ones_a_runner(self, server, stock, drawn):
        replies = check_mixed_load(server, stock, drawn)
        assert tokens_per_round(replies[: -len(SEEDED)]) > 1.2
        assert tokens_per_round(replies[-len(SEEDED) :]) > 1
        assert any(reply["meta_info"]["num_retractions"] for reply in replies) == self.retracts

    def test_a_request_with_no_token_left_fails_alone_with_its_cause(self, server):
        check_failure(server, regex="[ab]+")
        check_metrics(server)

    def test_sampling_masks_follow_the_accepted_drafts(self, server):
        check_masks(server)

    def test_controls_for_reasoning_models_apply(self, server):
        check_reasoning_controls(server)


class WithProcessors(AnySpeculation):
    def test_a_processor_gives_stocks_reply(self, server, stock):
        assert_same(post(server, WITH_PROCESSOR).json(), stock["others"][0])

    @pytest.mark.parametrize("processor", [NoRepeats, NoRepeatsAmongDrafts])
    def test_a_processor_sees_the_history_of_each_row(self, server, processor):
        def body(**controls):
            params = {"temperature": 0, "max_new_tokens": 40, "custom_params": controls}
            return {"input_ids": [1], "sampling_params": params | {"ignore_eos": True}}

        processed = body(unused=1) | {"custom_logit_processor": processor.to_str()}
        ours, banned = generate_all(server, [processed, body(no_repeat_ngram_size=1)])
        assert ours["output_ids"] == banned["output_ids"]
        assert (tokens_per_round([ours]) > 1) == processor.supports_uncommitted_output_ids


class TestNgramTrees(WithProcessors):
    @staticmethod
    def flags(_model):
        flags = "--speculative-algorithm NGRAM --speculative-num-draft-tokens 6"
        return [*PROCESSORS, *flags.split(), "--speculative-ngram-max-trie-depth", "256"]


class TestDraftModelTreesWithRetractions(WithProcessors):
    retracts = True

    @staticmethod
    def flags(model):
        return [*PROCESSORS, *draft_model(model, topk=3, width=8)]


class TestDraftModelChainsUnderAWatermark(AnySpeculation):
    @staticmethod
    def flags(model):
        marking = ("--enable-watermark", "--watermark-config", MARKING)
        return [*draft_model(model, topk=1, width=4), *marking]

    def test_every_right_draft_is_accepted(self, server, tiny_model):
        prompt, params = [39, 68, 75, 75, 78], {"temperature": 0, "max_new_tokens": 21}
        # A prefix that another request has cached would give the drafter that request's next token.
        body = {"input_ids": prompt, "sampling_params": params, "cache_salt": "alone"}
        (reply,) = generate_all(server, [body])
        text = prompt + reply["output_ids"]
        # SGLang shows a draft model all but the first token, so even this one is sometimes wrong.
        model = AutoModelForCausalLM.from_pretrained(tiny_model)
        guesses = [None, None, *model(torch.tensor([text[1:]])).logits[0].argmax(1).tolist()]
        length, rounds = len(prompt) + 1, 0
        while length < len(text):
            right = [guesses[i] == text[i] for i in range(length, min(length + 3, len(text)))]
            length, rounds = length + [*right, False].index(False) + 1, rounds + 1
        assert reply["meta_info"]["spec_verify_ct"] == rounds < 20

    def test_marked_text_is_a_runners_and_sglangs_detector_finds_it(self, server, tiny_model):
        bodies = [body | {"watermark": {"enabled": True}} for body in SEEDED[:4]]
        for body in bodies:
            body["sampling_params"] = body["sampling_params"] | {"max_new_tokens": 48}
        keys = {"key": int(KEYS["key"], 16), "second_key": int(KEYS["key_b"], 16)}
        watermark = Watermark(**keys, scheme="sglang", alpha=0.3, context_width=3)
        marked = [reply["output_ids"] for reply in generate_all(server, bodies)]
        assert marked == seeded_tokens(tiny_model, bodies, watermark)
        unmarked = seeded_tokens(tiny_model, bodies)
        for body, *texts in zip(bodies, marked, unmarked, strict=True):
            options = json.loads(MARKING) | {"prompt_token_ids": body["input_ids"]}
            with_mark, without = (detect(text, **options).combined.p_value for text in texts)
            assert with_mark < 0.01 < without

    def test_what_cannot_be_marked_is_refused_and_no_key_is_shown(self, server):
        own_key = "1f83d9abfb41bd6b"
        replies = [
            post(server, {"text": "x", "watermark": {"key": own_key}}),
            post(
                server, {"text": "x", "watermark": {"enabled": True}, "sampling_params": {"n": 2}}
            ),
        ]
        assert [reply.status_code for reply in replies] == [400, 400]
        assert "key or context_window of its own" in replies[0].text
        assert "n=2 completions would be equal" in replies[1].text
        shown = (server.log.read_text() + replies[0].text + replies[1].text).lower()
        for key in (*KEYS.values(), own_key):
            assert key not in shown
            assert str(int(key, 16)) not in shown


@pytest.mark.ranks
def test_two_ranks_accept_the_same_drafts(tiny_model, tmp_path, stock, drawn):
    flags = (*SAMEDRAW, *draft_model(tiny_model, topk=1, width=4), "--tp-size", "2")
    with serve(tiny_model, tmp_path, *flags, SGLANG_CPU_OMP_THREADS_BIND="0|1") as server:
        assert tokens_per_round(check_mixed_load(server, stock, drawn)) > 1
        check_failure(server)
