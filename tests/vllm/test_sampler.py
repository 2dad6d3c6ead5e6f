"""`samedraw.vllm.Sampler` against V1's own, on the metadata of a running engine."""

import dataclasses
import io
import logging
import math
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import vllm
from harness import engine as engines
from harness.engine import CHUNKED, NGRAM, only_v1
from harness.mixed import mixed_requests
from harness.models import TINY_VOCAB
from transformers import AutoTokenizer

import samedraw
from samedraw.vllm import Sampler, support, to_sampling_params


def metadata(num_rows, **fields):
    """What a plugin's own copy of `SamplingMetadata` holds for plain sampling at T = 1."""
    plain = {
        "temperature": torch.ones(num_rows),
        "all_greedy": False,
        "top_k": None,
        "top_p": None,
        "generators": {},
        "max_num_logprobs": None,
        "no_penalties": True,
        "allowed_token_ids_mask": None,
        "bad_words_token_ids": {},
        "output_token_ids": [],
        "logitsprocs": SimpleNamespace(all=[]),
    }
    return SimpleNamespace(**plain | fields)


def request(prompt=(1,), output=(), req_id="a", **fields):
    return SimpleNamespace(
        req_id=req_id,
        prompt_token_ids=list(prompt),
        output_token_ids=list(output),
        sampling_params=vllm.SamplingParams(**fields),
    )


@pytest.fixture
def log():
    text = io.StringIO()
    support.logger.addHandler(handler := logging.StreamHandler(text))
    yield text
    support.logger.removeHandler(handler)


def pass_requests(engine, sampler, on_step=lambda *_: None):
    """Put `sampler` in the engine, called as docs/plugins.md shows."""
    model_runner = engines.model_runner(engine)

    def sample(logits, sampling_metadata):
        requests = [model_runner.requests[i] for i in model_runner.input_batch.req_ids]
        output = sampler(logits, sampling_metadata, requests=requests)
        on_step(logits, requests, output)
        return output

    model_runner.sampler = sample


def random_logits(num_rows):
    return torch.randn(num_rows, TINY_VOCAB, generator=torch.Generator().manual_seed(0))


def shadow(engine, mode, compare):
    """Put samedraw's sampler in the engine, and call compare(ours, stock, logits, metadata) too."""
    model_runner = engines.model_runner(engine)
    stock, ours = model_runner.sampler, Sampler(mode)
    ours.register_forward_hook(
        lambda _, args, kwargs, out: compare(out, stock, *args, **kwargs), with_kwargs=True
    )
    model_runner.sampler = ours


@only_v1
@pytest.mark.parametrize(
    "mode", ["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]
)
def test_mixed_batches_give_vllms_values_over_many_steps(tiny_model, mode):
    rows_seen = []

    def compare(ours, stock, logits, sampling_metadata):
        whole = dataclasses.replace(
            sampling_metadata, max_num_logprobs=-1, logprob_token_ids=None, generators={}
        )
        theirs = stock(logits.clone(), whole)
        table = theirs.logprobs_tensors.logprobs
        torch.testing.assert_close(Sampler(mode)(logits, whole).logprobs_tensors.logprobs, table)

        tokens = ours.sampled_token_ids
        assert (tokens.dtype, tokens.shape) == (torch.int32, theirs.sampled_token_ids.shape)
        assert table.gather(1, tokens.long()).isfinite().all()
        temperatures = sampling_metadata.temperature
        greedy = slice(None) if temperatures is None else temperatures < 1e-5
        assert torch.equal(tokens[greedy], theirs.sampled_token_ids[greedy])

        named, top_n = sampling_metadata.logprob_token_ids or {}, sampling_metadata.max_num_logprobs
        assert (ours.logprobs_tensors is None) == (top_n is None and not named)
        for i in range(len(tokens)) if top_n is not None else named:
            ids, values, rank = (tensor[i] for tensor in ours.logprobs_tensors[:3])
            wanted = table[i, named[i]] if i in named else table[i].topk(top_n).values
            ids, values = ids[: 1 + len(wanted)].long(), values[: 1 + len(wanted)]
            assert ids[0] == tokens[i]
            assert rank == (table[i] >= table[i, ids[0]]).sum()
            torch.testing.assert_close(values[1:], wanted)
            torch.testing.assert_close(values, table[i, ids])
        rows_seen.append(len(tokens))

    with engines.start(tiny_model, stock=True, logprobs_mode=mode) as engine:
        shadow(engine, mode, compare)
        engines.run(engine, mixed_requests(60, seed=mode), arrivals_per_step=1)
    assert len(rows_seen) > 60
    assert sum(rows_seen) > 400


@only_v1
@pytest.mark.skipif(
    vllm.__version__.startswith("0.30."), reason="its own rejection sampler fails on a CPU"
)
def test_it_serves_vllms_rejection_sampler_and_prompt_logprobs(tiny_model):
    params = {"temperature": 0, "logprobs": 2, "prompt_logprobs": 2, "allowed_token_ids": [64, 65]}
    results = []
    for replace in (False, True):
        with engines.start(
            tiny_model, stock=True, speculative_config=dict(NGRAM), **CHUNKED
        ) as engine:
            if replace:
                model_runner = engines.model_runner(engine)
                model_runner.sampler = model_runner.rejection_sampler.sampler = Sampler()
            request = ("ab" * 12, vllm.SamplingParams(frequency_penalty=0.3, **params))
            output = engines.run(engine, {"a": request})["a"]
        positions = [*output.prompt_logprobs[1:], *output.outputs[0].logprobs]
        results.append(
            [{(i, e.rank): e.logprob for i, e in entries.items()} for entries in positions]
        )
    assert len(results[0]) == 23 + 16
    assert results[1] == [pytest.approx(entries, abs=1e-5) for entries in results[0]]


def test_seeds_and_positions_give_the_runners_stream():
    logits, seeds, positions = random_logits(32), list(range(32)), torch.arange(5, 37)
    runner = samedraw.Runner(TINY_VOCAB)
    for seed, position in zip(seeds, positions.tolist(), strict=True):
        runner.add_request(str(seed), [0] * (position + 1), samedraw.SamplingParams(seed=seed))
    out = Sampler()(logits, metadata(32), seeds=seeds, positions=positions)
    assert torch.equal(
        out.sampled_token_ids, runner.step(list(map(str, seeds)), logits).sampled_token_ids
    )


@only_v1
def test_with_requests_an_engine_gives_a_runners_tokens_under_all_controls(tiny_model):
    controls = [
        None,
        {"dry_multiplier": 3.0, "dry_allowed_length": 0, "xtc_probability": 0.5},
        {"no_repeat_ngram_size": 1, "temperature": 2.5, "bad_words_ids": [[66]]},
        {"repeat_penalty": 3.0, "repeat_last_n": 5, "top_p_decay": 0.5},
        {"trace_decode_token_ids": [9, 8]},
    ]
    requests = mixed_requests(30, seed=1)
    for i, (_, params) in enumerate(requests.values()):
        params.extra_args = controls[i % len(controls)]
    runner, checked = samedraw.Runner(TINY_VOCAB, stop=False), []

    def compare(logits, states, output):
        for state in states:
            if state.req_id not in runner:
                params = to_sampling_params(state.sampling_params)
                runner.add_request(state.req_id, state.prompt_token_ids, params)
        expected = runner.step([state.req_id for state in states], logits)
        checked.append(torch.equal(output.sampled_token_ids, expected.sampled_token_ids))

    with engines.start(tiny_model, stock=True) as engine:
        pass_requests(engine, Sampler(), compare)
        results = engines.run(engine, requests, arrivals_per_step=2)
    assert len(checked) > 20
    assert all(checked)
    assert list(results["r4"].outputs[0].token_ids[:2]) == [9, 8]


def test_controls_read_the_requests_history_and_text(tiny_model):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    logits = torch.zeros(3, TINY_VOCAB)
    logits[:, 64:67] = torch.tensor([3.0, 2, 1])  # "a", "b" and "c"
    requests = [
        request([64], [65], extra_args={"no_repeat_ngram_size": 1}),
        None,
        request(extra_args={"bad_words": ["a"]}),
    ]
    out = Sampler(tokenizer=tokenizer)(logits, metadata(3, all_greedy=True), requests=requests)
    assert out.sampled_token_ids.tolist() == [[66], [64], [65]]


def test_controls_tied_to_a_position_read_the_requests_limit_and_stop_ids():
    requests = [
        request(output=[0, 0], max_tokens=3, extra_args={"forced_eos_token_id": 1}),
        request(output=[0], max_tokens=3, extra_args={"forced_eos_token_id": 1}),
        request(stop_token_ids=[3], extra_args={"min_length": 2}),
    ]
    out = Sampler()(
        torch.arange(4.0).expand(3, -1), metadata(3, all_greedy=True), requests=requests
    )
    assert out.sampled_token_ids.tolist() == [[1], [3], [2]]


@pytest.mark.parametrize(
    ("extra_args", "cause"),
    [
        ({"dry_multipler": 1}, "did you mean 'dry_multiplier'"),
        ({"typical_p": 7}, "typical_p must be"),
        ({"dry_breaker_ids": [TINY_VOCAB]}, "dry_breaker_ids"),
        ({"thinking_token_budget": 1}, "thinking_token_budget"),
        ({"bad_words": ["a"]}, "needs a tokenizer"),
    ],
)
def test_a_row_with_bad_controls_raises_or_fails_alone(log, extra_args, cause):
    requests = [request(), request(req_id="bad", extra_args=extra_args)]
    with pytest.raises(RuntimeError, match=rf"Row 1 \(request bad\) failed: .*{cause}"):
        Sampler()(random_logits(2), metadata(2), requests=requests)
    out = Sampler(on_error="fail")(random_logits(2), metadata(2), requests=requests)
    assert out.num_sampled.tolist() == [1, 0]
    (line,) = log.getvalue().splitlines()
    assert line.startswith("Row 1 (request bad) failed")
    assert cause in line


def test_a_generator_repeats_its_row_wherever_it_is_and_moves_on_each_step():
    def tokens(row):
        batch = metadata(3, generators={row: torch.Generator().manual_seed(5)})
        return torch.cat(
            [Sampler()(torch.zeros(3, 1000), batch).sampled_token_ids for _ in range(8)], 1
        )

    first, second = tokens(0), tokens(2)
    assert torch.equal(first[0], second[2])
    assert not torch.equal(first[1], second[1])
    assert len(first[0].unique()) > 5


def test_one_rows_named_tokens_leave_the_other_rows_their_top_n():
    logits = random_logits(2)
    out = Sampler()(logits, metadata(2, max_num_logprobs=2, logprob_token_ids={0: [9, 3, 4]}))
    ids = out.logprobs_tensors.logprob_token_ids
    assert ids[0, 1:].tolist() == [9, 3, 4]
    assert ids[1, 1:3].tolist() == logits[1].topk(2).indices.tolist()


def test_a_token_in_flight_counts_for_no_penalty_and_ends_no_bad_word():
    batch = metadata(
        1,
        no_penalties=False,
        repetition_penalties=torch.ones(1),
        frequency_penalties=torch.ones(1),
        presence_penalties=torch.zeros(1),
        output_token_ids=[[1, 1, -1]],
        bad_words_token_ids={0: [[1, 2], [3]]},
        max_num_logprobs=-1,
    )
    out = Sampler("processed_logits")(torch.zeros(1, 5), batch)
    assert out.logprobs_tensors.logprobs.tolist() == [[0, -2, 0, -math.inf, 0]]


def test_a_row_with_no_token_left_is_reported_and_its_id_is_valid(log):
    banned = torch.zeros(2, TINY_VOCAB, dtype=torch.bool)
    banned[0], banned[1, :-1] = True, True
    out = Sampler(on_error="fail")(random_logits(2), metadata(2, allowed_token_ids_mask=banned))
    assert out.num_sampled.tolist() == [0, 1]
    assert log.getvalue().startswith("Row 0 failed, and its token id is a placeholder: ")
    assert 0 <= out.sampled_token_ids[0] < TINY_VOCAB
    assert out.sampled_token_ids[1] == TINY_VOCAB - 1


def test_a_nan_fails_its_row_unless_that_is_padding_or_nans_are_masked():
    logits, greedy = torch.tensor([[0, 1, 2], [math.nan, 1, 0]]), metadata(2, all_greedy=True)
    with pytest.raises(RuntimeError, match=r"Row 1 failed: .*NaN"):
        Sampler()(logits, greedy)
    assert Sampler()(logits, greedy, requests=[request(), None]).sampled_token_ids[0] == 2
    assert Sampler(on_nan="mask")(logits, greedy).sampled_token_ids.tolist() == [[2], [1]]


def test_a_heads_padding_is_never_drawn(tiny_model):
    logits = torch.zeros(1, TINY_VOCAB + 63)
    logits[0, TINY_VOCAB:] = 9
    # vLLM's spelling of no top-k.
    batch = metadata(1, top_k=torch.tensor([TINY_VOCAB]), max_num_logprobs=0)
    config = vllm.EngineArgs(tiny_model, enforce_eager=True).create_engine_config()
    with vllm.config.set_current_vllm_config(config):  # As vLLM builds a worker.
        in_a_worker = Sampler()
    for sampler in (in_a_worker, Sampler(vocab_size=TINY_VOCAB)):
        out = sampler(logits, batch)
        assert out.sampled_token_ids < TINY_VOCAB
        assert out.logprobs_tensors.logprobs.item() == pytest.approx(-math.log(TINY_VOCAB))


@pytest.mark.parametrize("option", [{"on_error": "log"}, {"on_nan": 0}, {"use_fp64_gumbel": True}])
def test_a_bad_option_is_refused(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        Sampler(**option)


def test_values_that_fp32_rounds_out_of_range_are_the_nearest_within_it():
    batch = metadata(
        3,
        top_p=torch.tensor([1e-50, 1, 1], dtype=torch.float64).float(),
        temperature=torch.tensor([9.0, 0, 0]),
        no_penalties=False,
        repetition_penalties=torch.tensor([1, 1e39, 1e-50], dtype=torch.float64).float(),
        frequency_penalties=torch.zeros(3),
        presence_penalties=torch.zeros(3),
        prompt_token_ids=torch.tensor([[0], [2], [0]]),
        output_token_ids=[[], [], []],
    )
    out = Sampler()(torch.tensor([1.0, 2, 3]).expand(3, -1), batch)
    assert out.sampled_token_ids.tolist() == [[2], [1], [0]]


@pytest.mark.parametrize("top_n", [None, 1, -1])
def test_a_row_with_a_bad_value_fails_alone(top_n):
    batch = metadata(2, temperature=torch.tensor([math.inf, 0]), max_num_logprobs=top_n)
    out = Sampler(on_error="fail")(torch.tensor([1.0, 3, 2]).expand(2, -1), batch)
    assert (out.num_sampled.tolist(), out.sampled_token_ids[1]) == ([0, 1], 1)


def test_a_custom_logits_processor_sends_the_batch_to_the_fallback(monkeypatch, log):
    batch = metadata(2, logitsprocs=SimpleNamespace(all=[type("Mine", (), {})()]))
    theirs = vllm.v1.outputs.SamplerOutput(torch.tensor([[5], [6]]), None)
    sampler = Sampler(
        fallback=lambda _, given, *__: theirs if given is batch else None, on_error="fail"
    )
    out = sampler(random_logits(2), batch)
    assert (out.sampled_token_ids.tolist(), out.num_sampled.tolist()) == ([[5], [6]], [1, 1])

    requests = [request(extra_args={"for_mine": 1}), request(extra_args={"typical_p": 0.5})]
    assert sampler(random_logits(2), batch, requests=requests).num_sampled.tolist() == [1, 0]
    assert "typical_p cannot be honoured: vLLM samples, because of" in log.getvalue()
    out = sampler(random_logits(2), batch, seeds=[3, None], positions=[0, 0])
    assert out.num_sampled.tolist() == [0, 1]
    assert "its seed cannot be honoured" in log.getvalue()

    monkeypatch.setitem(sys.modules, "vllm.v1.sample.sampler", None)
    with pytest.raises(RuntimeError, match="cannot run the logits processor Mine"):
        Sampler()(random_logits(1), batch)


@only_v1
def test_a_thinking_budget_is_left_to_vllms_sampler_unless_there_are_requests(tiny_model):
    markers = {"reasoning_start_str": "<", "reasoning_end_str": ">"}
    params = vllm.SamplingParams(thinking_token_budget=3, logit_bias={64: 50}, max_tokens=5)
    plain, informed = Sampler(), Sampler()
    with engines.start(tiny_model, stock=True, reasoning_config=markers) as engine:
        engines.model_runner(engine).sampler = plain
        assert engines.run(engine, {"a": ("<", params)})["a"].outputs[0].text == "aaa>a"
        pass_requests(engine, informed)
        assert engines.run(engine, {"b": ("<", params)})["b"].outputs[0].text == "aaa>a"
    assert (plain.fallback is None, informed.fallback is None) == (False, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"seeds": [1, 2]}, "seeds and positions must be given together"),
        ({"seeds": [1], "positions": [0, 0]}, "logits has 2 rows, but seeds has 1"),
        ({"requests": [None]}, "logits has 2 rows, but requests has 1"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        Sampler()(random_logits(2), metadata(2), **arguments)


@only_v1
def test_it_imports_none_of_v1s_sampling_modules():
    code = (
        "import sys; from samedraw.vllm import Sampler, to_model_runner_output;"
        "print([name for name in sys.modules if name.startswith('vllm.v1.sample.')])"
    )
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert result.stdout.splitlines()[-1] == "[]"


def penalised(prompts, outputs, **fields):
    num_rows = len(outputs)
    return metadata(
        num_rows,
        no_penalties=False,
        repetition_penalties=torch.full((num_rows,), 2.0),
        frequency_penalties=torch.ones(num_rows),
        presence_penalties=torch.zeros(num_rows),
        prompt_token_ids=prompts,
        output_token_ids=outputs,
        max_num_logprobs=-1,
        **fields,
    )


def test_rows_may_move_and_their_lists_may_change_in_place_between_calls():
    bias = type("LogitBiasLogitsProcessor", (), {"biases": {0: {3: 2.0}}})()
    batch = penalised(torch.tensor([[0], [1]]), [[2], []], logitsprocs=SimpleNamespace(all=[bias]))
    sampler = Sampler("processed_logits")

    def values():
        return sampler(torch.full((2, 4), 4.0), batch).logprobs_tensors.logprobs.tolist()

    assert values() == [[2, 4, 1, 6], [4, 2, 4, 4]]
    batch.output_token_ids[0][0] = 1
    batch.output_token_ids.reverse()
    batch.prompt_token_ids[1, 0] = 3
    bias.biases[0][3] = 1.0
    batch.temperature[1] = 0.5
    assert values() == [[2, 4, 4, 5], [8, 2, 8, 4]]


def test_each_row_has_its_own_values_and_a_requests_controls_replace_them():
    temperatures, top_ps = torch.linspace(0.5, 2, 8), torch.linspace(0.2, 0.9, 8)
    given = [{"temperature": t, "top_p": p} for t, p in zip(temperatures, top_ps, strict=True)]
    controls = [{"top_p": 0.95} if i % 3 == 0 else {} for i in range(8)]
    top_ps = top_ps.where(torch.arange(8) != 3, 7)  # This bad value is never read.
    batch = metadata(8, temperature=temperatures, top_p=top_ps, max_num_logprobs=2)
    requests = [request(seed=i, extra_args=controls[i]) for i in range(8)]
    out = Sampler("processed_logprobs")(random_logits(8), batch, requests=requests)

    report = {"logprobs": 2, "logprobs_mode": "processed_logprobs"}
    params = [samedraw.SamplingParams(seed=i, **given[i] | controls[i] | report) for i in range(8)]
    expected = samedraw.sample(random_logits(8), params, [[1]] * 8)
    assert torch.equal(out.sampled_token_ids, expected.sampled_token_ids)
    assert torch.equal(out.logprobs_tensors.logprobs, expected.logprobs_tensors.logprobs)


def test_fresh_seeds_are_one_draw_for_the_batch_and_one_from_each_generator():
    def generator():
        return torch.Generator().manual_seed(5)

    logits = torch.zeros(4, 5000)
    torch.manual_seed(1)
    batch = metadata(4, generators={2: generator()})
    out = Sampler()(logits, batch, seeds=[None, 9, None, -1], positions=[0] * 4)
    torch.manual_seed(1)
    seeds = torch.randint(2**63 - 1, (4,)).tolist()
    seeds[1:3] = 9, torch.randint(2**63 - 1, (), generator=generator()).item()
    params = [samedraw.SamplingParams(seed=seed) for seed in seeds]
    expected = samedraw.sample(logits, params, positions=[0] * 4)
    assert torch.equal(out.sampled_token_ids, expected.sampled_token_ids)


@pytest.mark.parametrize("seed", [1.5, 2**64, -(2**63) - 1])
def test_a_row_with_a_bad_seed_fails_alone_and_keeps_its_columns_of_logprobs(log, seed):
    batch = metadata(2, max_num_logprobs=3, logprob_token_ids={1: [4]})
    out = Sampler(on_error="fail")(
        random_logits(2), batch, seeds=[seed, 2**64 - 1], positions=[0, 0]
    )
    assert out.num_sampled.tolist() == [0, 1]
    assert out.logprobs_tensors.logprobs.shape == (2, 4)
    assert "placeholder: seed must be a 64-bit integer" in log.getvalue()


def test_a_negative_id_that_is_no_token_in_flight_is_refused():
    with pytest.raises(ValueError, match="output_token_ids has token id -2"):
        Sampler()(random_logits(1), penalised(torch.tensor([[0]]), [[-2]]))


def test_a_step_makes_no_more_python_calls_for_more_rows():
    def calls(num_rows):
        prompts, outputs = torch.zeros(num_rows, 9, dtype=torch.long), [[1, 2]] * num_rows
        batch = penalised(prompts, outputs, temperature=torch.linspace(0.5, 1, num_rows))
        sampler, logits, events = Sampler(), random_logits(num_rows), []
        sampler(logits, batch)
        sys.setprofile(lambda _frame, event, _argument: events.append(event))
        try:
            sampler(logits, batch)
        finally:
            sys.setprofile(None)
        return events.count("call")

    assert calls(64) <= calls(2)
