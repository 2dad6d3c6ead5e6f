"""`samedraw.vllm.Sampler` in a running V1 engine, against vLLM's own sampler and a `Runner`."""

import dataclasses

import pytest
import torch
import vllm
from harness import engine as engines
from harness.engine import CHUNKED, NGRAM, only_v1
from harness.mixed import mixed_requests
from harness.models import TINY_VOCAB

import samedraw
from samedraw.vllm import Sampler, to_sampling_params


def pass_requests(engine, sampler, on_step=lambda *_: None):
    """Put `sampler` in the engine, called as docs/plugins.md shows."""
    model_runner = engines.model_runner(engine)

    def sample(logits, sampling_metadata):
        requests = [model_runner.requests[i] for i in model_runner.input_batch.req_ids]
        output = sampler(logits, sampling_metadata, requests=requests)
        on_step(logits, requests, output)
        return output

    model_runner.sampler = sample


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
