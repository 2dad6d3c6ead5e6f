"""SGLang's requests, as parameters and as entries of the runner."""

import functools
from array import array

import pytest
import torch
from sglang.srt.managers.req import Req
from sglang.srt.sampling.sampling_params import SamplingParams

from samedraw import Runner, sample
from samedraw.sglang.params import make_plan
from samedraw.sglang.requests import Plans, Requests

VOCAB = 10
plan_of = functools.partial(make_plan, vocab_size=VOCAB, max_mask_tokens=4)


def request(options=None, rid="a", **params):
    req = Req(rid, "", array("q", [1]), SamplingParams(**params), **options or {})
    req.kv.req_pool_idx = 1
    return req


def test_a_seed_is_the_requests_or_else_sglangs():
    filled = {"filler_seed": 7}
    assert plan_of(request(options=filled, sampling_seed=3)).params.seed == 3
    assert plan_of(request(options=filled)).params.seed == 7
    assert plan_of(request(options=filled), is_deterministic=True).params.seed == 42


def test_requests_that_the_scheduler_built_do_not_share_their_slots_noise():
    assert plan_of(request(rid="a")).params.seed != plan_of(request(rid="b")).params.seed


def test_completions_that_would_be_equal_are_refused():
    with pytest.raises(ValueError, match="n=2 completions would be equal, since --enable-determ"):
        plan_of(request(n=2), is_deterministic=True)
    with pytest.raises(ValueError, match="n=2 completions would be equal under SGLang's watermark"):
        plan_of(request(n=2, sampling_seed=1), is_marked=True)
    assert plan_of(request(n=2, sampling_seed=1), is_deterministic=True).params.seed == 1
    assert plan_of(request(n=2, temperature=0), is_marked=True).params.temperature == 0


def test_a_marked_request_shows_the_watermark_its_prompt():
    plan = plan_of(request(repetition_penalty=1.5), is_marked=True)
    assert (plan.params.watermark, plan.hides_prompt, plan.leaves_penalties) == (True, False, True)
    assert not plan_of(request()).params.watermark


def test_a_null_or_an_unset_value_in_custom_params_is_not_read_literally():
    own = {"temperature": 0.5, "top_p": 0.5}
    nulls = dict.fromkeys(("temperature", "top_p", "thinking_params"))
    assert plan_of(request(**own, custom_params=nulls)).params == plan_of(request(**own)).params
    for unset in (-1, 0, 2**30):
        params = plan_of(request(top_k=2, custom_params={"top_k": unset})).params
        masked = params.replace(return_sampling_mask=True, logprobs=0)
        (entry,) = sample(torch.zeros(1, VOCAB), masked, positions=[0]).tolists().logprobs[0]
        assert len(entry.kept_token_ids) == VOCAB


@pytest.mark.parametrize(
    ("more", "hides_prompt", "leaves_penalties", "penalty"),
    [
        ({}, True, False, 1.5),
        ({"presence_penalty": 1.0}, False, True, 1),
        ({"logit_bias": {"2": 1.0}}, False, True, 1),
        ({"custom_params": {"dry_multiplier": 1}}, False, True, 1),
        ({"custom_params": {"repeat_last_n": 64}}, False, False, 1.5),
    ],
)
def test_a_repetition_penalty_is_applied_once(more, hides_prompt, leaves_penalties, penalty):
    plan = plan_of(request(repetition_penalty=1.5, **more))
    assert (plan.hides_prompt, plan.leaves_penalties) == (hides_prompt, leaves_penalties)
    assert plan.params.repetition_penalty == penalty


def test_raw_logprobs_never_include_a_penalty():
    def plan(**more):
        raw = {"logprobs_mode": "raw_logprobs"}
        return plan_of(
            request({"return_logprob": True}, repetition_penalty=1.5, custom_params=raw, **more)
        )

    assert not plan().leaves_penalties
    with pytest.raises(ValueError, match="raw_logprobs would include this request's penalties"):
        plan(presence_penalty=1.0)


def test_a_temperature_in_custom_params_undoes_greedy():
    params = plan_of(request(temperature=0, custom_params={"temperature": 2})).params
    assert (params.temperature, params.top_k) == (2, 0)


@pytest.mark.parametrize(
    ("controls", "wanted"), [({"top_k": 3}, (0.5, 3)), ({"temperature": 2}, (2, 1))]
)
def test_a_top_k_of_1_that_the_client_gave_is_replaced_like_any_other(controls, wanted):
    params = plan_of(request(temperature=0.5, top_k=1, custom_params=controls)).params
    assert (params.temperature, params.top_k) == wanted


@pytest.mark.parametrize(
    ("own", "thinking", "sizes"),
    [
        ({"top_k": 1}, {"top_k": 3}, (3, 1)),
        ({"top_k": 1}, {"temperature": 2, "top_k": 2}, (2, 1)),
        ({"top_k": 3}, {"temperature": 0}, (1, 3)),
        ({"top_k": 2}, {"top_k": 4}, (4, 2)),
    ],
)
def test_a_sampling_mask_follows_thinking_params_into_and_out_of_a_block(own, thinking, sizes):
    controls = {"thinking_params": thinking}
    plan = plan_of(request({"return_sampling_mask": True}, **own, custom_params=controls))
    runner = Runner(VOCAB, think_start_ids=[8], think_end_ids=[9])
    logits = torch.linspace(0, -0.1, VOCAB).expand(2, -1)
    for prompt, size in zip(([8], [8, 9]), sizes, strict=True):
        names = [f"{size}", f"{size}/mask"]
        for name, params in zip(names, (plan.params, plan.mask_params), strict=True):
            runner.add_request(name, prompt, params)
        for _ in range(5):
            lists = runner.step(names, logits).tolists()
            assert lists.sampled_token_ids[0] == lists.sampled_token_ids[1]
            assert len(lists.logprobs[1][0].top) == size


@pytest.mark.parametrize(
    ("controls", "message"),
    [
        ({"seed": 1}, "seed cannot be set in custom_params: SGLang acts on it too"),
        ({"max_new_tokens": 1}, "max_tokens cannot be set in custom_params"),
        ({"stop": ["."]}, "it is SGLang's job"),
        ({"return_entropy": True}, "no place for it"),
        ({"mirostat": 2}, "samedraw does not have this control"),
        ({"typical_p": 7}, "typical_p must be"),
    ],
)
def test_a_control_that_cannot_be_applied_is_refused(controls, message):
    with pytest.raises(ValueError, match=message):
        plan_of(request(custom_params=controls))


def test_controls_are_refused_where_nothing_is_sampled():
    with pytest.raises(ValueError, match="with max_new_tokens=0, SGLang does not call the sampler"):
        plan_of(request(max_new_tokens=0, custom_params={"logprobs_mode": "raw_logits"}))
    # SGLang itself sends this ahead of several completions.
    assert plan_of(request(max_new_tokens=0, n=2, custom_params={"typical_p": 0.5}))


def test_a_sampling_masks_twin_draws_the_greedy_token_whatever_the_filters():
    controls = {"xtc_probability": 1, "xtc_threshold": 0.01, "dynatemp_range": 1, "keep_ties": True}
    req = request(options={"return_sampling_mask": True}, temperature=0, custom_params=controls)
    logits = torch.tensor([[0.0, 2, 2, 1, 0, 0, 0, 0, 0, 0]])
    (entry,) = sample(logits, plan_of(req).mask_params, positions=[0]).tolists().logprobs[0]
    assert (entry.token_id, entry.top) == (1, [(1, 0.0)])


def test_other_keys_are_passed_over_and_near_misses_too_with_a_processor():
    plain = plan_of(request()).params
    assert plan_of(request(custom_params={"thinking_budget": 5})).params == plain
    options = {"custom_logit_processor": "mine"}
    assert plan_of(request(options=options, custom_params={"top_pp": 1})).params == plain


def test_a_slot_follows_its_owner_through_retraction_and_release():
    requests = Requests(Runner(VOCAB, 4, stop=False), Plans(Runner(VOCAB, 1), plan_of))
    first, second = request(temperature=0), request(temperature=0)  # One id, and one slot.

    def step(req, is_final=None):
        (name,) = requests.names([req], is_final)
        requests.runner.step([name], torch.arange(float(VOCAB))[None])
        return name and requests.runner.output_token_ids(name)

    requests.note_admitted([first])
    assert step(first, [False]) is None
    assert (step(first, [True]), step(first)) == ([9], [9, 9])

    requests.note_admitted([second])  # The first is retracted, and then aborted.
    assert step(second) == [9]
    requests.note_released(first)
    assert (step(second), step(first)) == ([9, 9], None)

    second.output_ids.append(5)  # It resumes from what the scheduler kept.
    requests.note_admitted([second])
    assert step(second) == [5, 9]
    requests.note_released(second)
    assert (step(second), len(requests.runner)) == (None, 0)
