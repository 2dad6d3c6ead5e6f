"""What the flag does to an engine, on the tiny model."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import vllm
from harness import RUNNER
from harness import engine as engines
from harness.engine import complete, only_v1
from harness.extensions import OwnScheduler
from harness.faults import nan_logits
from harness.models import TINY_EOS, TINY_VOCAB
from vllm.exceptions import VLLMValidationError

import samedraw
from samedraw.vllm import params as request_params
from samedraw.vllm.requests import Requests


@pytest.mark.parametrize(
    ("phrase", "forced"), [([4], [4]), ([8, 4], [8, 4]), ([8, 4, 9], [8, 4]), ([8], [8, 4])]
)
def test_thinking_ends_at_the_models_own_marker_whatever_the_phrase(phrase, forced):
    reasoning = SimpleNamespace(
        enabled=True,
        reasoning_start_token_ids=[3],
        natural_reasoning_end_token_ids=[4],
        reasoning_end_token_ids=phrase,
    )
    model = SimpleNamespace(get_vocab_size=lambda: 10, max_model_len=99)
    config = SimpleNamespace(
        reasoning_config=reasoning,
        watermark_config=None,
        additional_config={},
        num_speculative_tokens=0,
        model_config=model,
    )
    runner = request_params.make_runner(config, 2, "cpu")
    params = samedraw.SamplingParams(temperature=0, thinking_token_budget=1)
    runner.add_request("open", [3, 1], params)
    runner.add_request("closed", [3, 4], params)
    for _ in range(4):
        runner.step(["open", "closed"], torch.zeros(2, 10))
    assert runner.output_token_ids("open") == [*forced, 0, 0, 0][:4]
    assert runner.output_token_ids("closed") == [0] * 4


def test_a_refused_request_fails_with_its_cause_until_it_is_replaced():
    model = SimpleNamespace(
        get_vocab_size=lambda: 10,
        max_model_len=99,
        logprobs_mode="raw_logprobs",
        return_sampling_mask=False,
        logits_processors=None,
        seed=0,
    )
    config = SimpleNamespace(
        reasoning_config=None,
        watermark_config=None,
        additional_config={},
        num_speculative_tokens=0,
        model_config=model,
        scheduler_config=SimpleNamespace(max_num_seqs=1),
        parallel_config=SimpleNamespace(world_size=1, data_parallel_index=0),
    )
    requests = Requests(config, torch.device("cpu"))

    def step_and_roll_back():
        out, _ = requests.step(["a"], np.zeros(1, bool), torch.zeros(1, 10))
        requests.roll_back("a", 0)
        return out.tolists().errors

    requests.add("a", vllm.SamplingParams(extra_args={"typical_p": 7}), 1, [1], [])
    for _ in range(2):
        assert "typical_p must be" in step_and_roll_back()["a"]
    requests.add("a", vllm.SamplingParams(), 1, [1], [])
    assert step_and_roll_back() == {}
    assert requests.runner.output_token_ids("a") == []


class TestOneEngine:
    @pytest.fixture(scope="class")
    def engine(self, tiny_model):
        markers = {"reasoning_start_str": "<", "reasoning_end_str": "/>"}
        options = {"reasoning_config": markers, "max_logprobs": -1, "max_num_seqs": 2}
        with engines.start(tiny_model, enable_prompt_embeds=RUNNER == "v1", **options) as engine:
            yield engine

    def test_a_thinking_budget_forces_the_end_marker(self, engine):
        only_letters = {"logit_bias": {64: 50.0}, "max_tokens": 5}
        assert complete(engine, "a<b", thinking_token_budget=3, **only_letters).text == "aa/>a"

    def test_thinking_params_hold_until_the_block_closes(self, engine):
        # "a" is the likeliest, "b" is close, and the budget closes the block after 12 tokens.
        fields = {"logit_bias": {64: 90.0, 65: 70.0}, "temperature": 0, "max_tokens": 20}
        hot = {"thinking_params": {"temperature": 50.0, "top_k": 2}}
        text = complete(engine, "<", hot, thinking_token_budget=12, **fields).text
        thought, answer = text.split("/>")
        assert (set(thought), answer) == ({"a", "b"}, "aaaaaa")

    def test_a_loop_closes_a_think_block_and_the_next_ends_the_request(self, engine):
        rule = vllm.sampling_params.RepetitionDetectionParams(max_pattern_size=1, min_count=3)
        stuck = {"logit_bias": {64: 50.0}, "max_tokens": 20, "repetition_detection": rule}
        for prompt, extras, text in (
            ("<", {"end_thinking": True}, "aaa/>aaa"),
            ("<b/>", {"end_thinking": True}, "aaa"),
            ("<", None, "aaa"),
        ):
            output = complete(engine, prompt, extras, **stuck)
            assert (output.text, output.finish_reason) == (text, "repetition")

    def test_controls_tied_to_a_position_know_how_vllm_ends_the_request(self, engine):
        def tokens(prompt_len, extras, **fields):
            prompt = {"prompt_token_ids": [1] * prompt_len}
            fields = {"logit_bias": {64: 50.0, 65: 30.0}, "temperature": 0} | fields
            return list(complete(engine, prompt, extras, **fields).token_ids)

        start = {"forced_bos_token_id": 7, "begin_suppress_tokens": [64]}
        assert tokens(1, start, max_tokens=3) == [7, 65, 64]
        assert tokens(2, {"forced_eos_token_id": 9}, max_tokens=3) == [64, 64, 9]
        assert tokens(126, {"forced_eos_token_id": 9}, max_tokens=50) == [64, 9]
        eager = {"logit_bias": {TINY_EOS: 90.0, 64: 50.0}}
        assert tokens(2, {"min_length": 4}, **eager) == [64, 64, TINY_EOS]
        decay = {"exponential_decay_length_penalty": [1, 1e6]}
        assert tokens(2, decay, logit_bias={64: 50.0, TINY_EOS: 20.0}) == [64, 64, TINY_EOS]

    def test_forced_tokens_come_first_with_their_true_logprobs(self, engine):
        whole = complete(engine, logprobs=-1, max_tokens=1).logprobs[0]
        assert len(whole) == TINY_VOCAB
        assert sum(math.exp(entry.logprob) for entry in whole.values()) == pytest.approx(1)
        forced = complete(engine, extras={"trace_decode_token_ids": [9, 8]}, logprobs=0)
        assert list(forced.token_ids[:2]) == [9, 8]
        assert forced.logprobs[0][9].logprob == whole[9].logprob

    def test_vllms_scheduler_still_stops_on_repetition_and_after_min_tokens(self, engine):
        detection = vllm.sampling_params.RepetitionDetectionParams(max_pattern_size=1, min_count=3)
        repeated = complete(engine, allowed_token_ids=[5], repetition_detection=detection)
        assert (list(repeated.token_ids), repeated.finish_reason) == ([5, 5, 5], "repetition")
        held = complete(engine, logit_bias={TINY_EOS: 100.0}, min_tokens=3)
        assert list(held.token_ids).index(TINY_EOS) == 3

    def test_a_request_may_run_to_the_end_of_the_context(self, engine):
        output = complete(engine, {"prompt_token_ids": [1] * 125}, max_tokens=None, ignore_eos=True)
        assert (len(output.token_ids), output.finish_reason) == (3, "length")

    def test_no_two_completions_of_neighbouring_seeds_share_their_noise(self, engine):
        def completions(seed):
            params = vllm.SamplingParams(seed=seed, n=4, temperature=2, max_tokens=3)
            params.output_kind = vllm.sampling_params.RequestOutputKind.FINAL_ONLY
            outputs = engines.run(engine, {"a": ("Hello", params)})["a"].outputs
            return [tuple(output.token_ids) for output in outputs]

        groups = [completions(seed) for seed in range(3)]
        assert len({tokens for group in groups for tokens in group}) == 12
        for index, seed in ((0, 1), (2, samedraw.derive_seed(1, 2))):
            alone = complete(engine, seed=seed, temperature=2, max_tokens=3)
            assert groups[1][index] == tuple(alone.token_ids)

    def test_aborted_requests_give_their_slots_back(self, engine):
        for i in range(4):
            req_id = engine.add_request(str(i), "Hello", vllm.SamplingParams(ignore_eos=True))
            engine.step()
            engine.abort_request([req_id], internal=True)
        assert complete(engine).finish_reason == "length"

    @pytest.mark.parametrize(
        ("extras", "fields", "reason"),
        [
            ({"typical_p": 7}, {}, "typical_p"),
            ({"dry_base": "two"}, {}, "dry_base"),
            ({"filter_order": ["top_q"]}, {}, "top_q"),
            ({"dry_multiplier": 1, "dry_breaker_ids": [TINY_VOCAB]}, {}, "dry_breaker_ids"),
            ({"dry_multipler": 1}, {}, "did you mean 'dry_multiplier'"),
            ({f"own_{i}": 1 for i in range(257)}, {}, "257 unknown fields"),
            ({"max_tokens": 1}, {}, "a field of the request itself"),
            ({"n_predict": 1}, {}, "max_tokens cannot be set"),
            ({"stop": ["a"]}, {}, "a field of the request itself"),
            ({"dry_multiplier": 1, "dry_sequence_breakers": ["ab"]}, {}, "'ab' is 2 tokens"),
            ({"end_thinking": 1}, {}, "needs the request's repetition_detection"),
            ({"mirostat": 2}, {}, "does not have this control"),
            ({"return_entropy": 1}, {}, "no place for it"),
            ({"logprobs_mode": "raw_logits"}, {"prompt_logprobs": 0}, "follow the server's"),
            (None, {"repetition_penalty": 1e39}, "repetition_penalty"),
        ],
    )
    def test_a_bad_request_is_refused_with_its_reason(self, engine, extras, fields, reason):
        with pytest.raises(VLLMValidationError, match=reason):
            complete(engine, extras=extras, **fields)

    def test_other_plugins_extras_are_passed_over_and_aliases_are_read(self, engine):
        plain = complete(engine).token_ids
        assert complete(engine, extras={"session_id": "s", "lmcache.tag": 1}).token_ids == plain
        aliased = complete(engine, extras={"typ_p": 0.05}).token_ids
        assert aliased == complete(engine, extras={"typical_p": 0.05}).token_ids != plain

    def test_text_in_the_extras_is_read_with_the_models_tokenizer(self, engine):
        only_a_or_b = {"logit_bias": {64: 60.0, 65: 30.0}, "temperature": 0}
        assert complete(engine, extras={"bad_words": ["a"]}, **only_a_or_b).text == "bbbbbb"
        dry = {"dry_multiplier": 100}
        assert complete(engine, extras=dry, **only_a_or_b).text != "aaaaaa"
        broken = dry | {"dry_sequence_breakers": '["a"]'}
        assert complete(engine, extras=broken, **only_a_or_b).text == "aaaaaa"

    def test_a_chain_of_samplers_turns_off_the_requests_other_filters(self, engine):
        chained = complete(engine, extras={"samplers": ["temperature"]}, top_k=1).token_ids
        assert chained == complete(engine).token_ids != complete(engine, top_k=1).token_ids

    @only_v1
    def test_a_prompt_of_embeddings_draws_as_its_tokens_do(self, engine):
        prompt = [3, 4, 5]
        with torch.no_grad():
            embeds = engines.model_runner(engine).model.embed_input_ids(torch.tensor(prompt))
        expected = complete(engine, {"prompt_token_ids": prompt}).token_ids
        assert complete(engine, {"prompt_embeds": embeds}).token_ids == expected


def test_on_bf16_logits_keep_ties_keeps_vllms_tokens_and_top_k_alone_keeps_k(tiny_model):
    def kept(engine, top_k, **extras):
        (row,) = complete(engine, extras=extras, top_k=top_k, max_tokens=1, logprobs=-1).logprobs
        return {i: entry.logprob for i, entry in row.items() if entry.logprob > -9999}

    options = {"dtype": "bfloat16", "logprobs_mode": "processed_logits", "max_logprobs": -1}
    with engines.start(tiny_model, stock=True, **options) as engine:
        logits = kept(engine, 0)
        order = sorted(logits, key=lambda i: (-logits[i], i))
        k = next(k for k in range(1, TINY_VOCAB) if logits[order[k - 1]] == logits[order[k]])
        theirs = kept(engine, k)
    assert len(theirs) > k
    with engines.start(tiny_model, **options) as engine:
        assert kept(engine, k, keep_ties=True) == theirs
        assert kept(engine, k) == {i: logits[i] for i in order[:k]}


def test_an_operator_may_have_nans_masked(tiny_model):
    with engines.start(tiny_model, additional_config={"samedraw_on_nan": "mask"}) as engine:
        expected = complete(engine, allowed_token_ids=[4, 5]).token_ids
        with nan_logits(engine):
            assert complete(engine, allowed_token_ids=[3, 4, 5]).token_ids == expected


def test_the_worker_logs_one_line(tiny_model, log):
    with engines.start(tiny_model):
        (line,) = log.getvalue().splitlines()
    runner = "V1" if RUNNER == "v1" else "V2"
    assert line.endswith(f"samples for vLLM {vllm.__version__} ({runner} model runner, cpu)")


def test_greedy_text_and_prompt_logprobs_equal_stock_vllms(tiny_model):
    results = []
    for stock in (True, False):
        with engines.start(tiny_model, stock=stock, **engines.CHUNKED) as engine:
            params = vllm.SamplingParams(temperature=0, max_tokens=5, logprobs=2, prompt_logprobs=2)
            output = engines.run(
                engine, {"a": ("A prompt that takes three chunks to read", params)}
            )["a"]
        positions = [*output.prompt_logprobs[1:], *output.outputs[0].logprobs]
        results.append(
            [{(i, e.rank): e.logprob for i, e in entries.items()} for entries in positions]
        )
    assert results[1] == [pytest.approx(entries, abs=1e-5) for entries in results[0]]


def test_unseeded_requests_follow_the_engines_seed(tiny_model):
    def tokens(seed):
        with engines.start(tiny_model, seed=seed) as engine:
            return [complete(engine, seed=None).token_ids for _ in range(2)]

    first = tokens(1)
    assert first[0] != first[1]
    assert first == tokens(1) != tokens(2)


def test_a_users_own_scheduler_is_kept_and_still_ends_failed_requests(tiny_model):
    with engines.start(tiny_model, scheduler_cls=OwnScheduler) as engine:
        assert isinstance(engines.scheduler(engine), OwnScheduler)
        output = complete(engine, extras={"no_repeat_ngram_size": 1}, allowed_token_ids=[5])
    assert output.finish_reason == "error"
    assert "masks and edits removed them all" in output.stop_reason


@only_v1
def test_output_that_the_scheduler_drops_is_rolled_back(tiny_model):
    fields = {"seed": 1, "max_tokens": 10, "frequency_penalty": 2.0}
    with engines.start(tiny_model, enable_prefix_caching=False) as engine:
        expected = complete(engine, **fields).token_ids
        engines.model_runner(
            engine
        )._sample.__self__._may_roll_back = True  # As with a KV connector.
        req_id = engine.add_request("b", "Hello", vllm.SamplingParams(**fields))
        for _ in range(3):
            engine.step()
        # A step whose KV load failed: the worker samples, and the scheduler goes back and drops it.
        scheduler = engines.scheduler(engine)
        engine.engine_core.engine_core.model_executor.execute_model(step := scheduler.schedule())
        engine.engine_core.engine_core.model_executor.sample_tokens(None)
        scheduler.requests[req_id].num_computed_tokens -= step.num_scheduled_tokens[req_id]
        scheduler.requests[req_id].num_in_flight_tokens = 0
        while not (outputs := engine.step()) or not outputs[0].finished:
            pass
    assert outputs[0].outputs[0].token_ids == expected
