"""Chains and blocks of drafts, in SGLang's own workers and result processing, with no server."""

import math
from unittest.mock import MagicMock

import pytest
import torch
from sglang.srt.managers.scheduler_components.internal_state import (
    SchedulerInternalStateController,
    UpdateRejected,
)
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang_in_process import LOGITS, VOCAB, plain_run, plain_tokens, to_host
from sglang_rounds import ROUNDS, speculate

WIDTH = 4
DOOMED = {"allowed_token_ids": [4, 5, 6], "no_repeat_ngram_size": 1}


@pytest.fixture(params=["EAGLE", "DFLASH", "DSPARK"])
def algorithm(request):
    return request.param


@pytest.fixture
def engine(make_engine, algorithm):
    return make_engine(speculative_algorithm=algorithm, speculative_num_draft_tokens=WIDTH)


def drafts_for(req, text, num_right=WIDTH):
    ahead = text[len(req.output_ids) :][: WIDTH - 1]
    return [token if i < num_right else (token + 1) % VOCAB for i, token in enumerate(ahead)]


def test_drafts_change_no_token_logprob_or_sampling_mask(engine, algorithm):
    own = {"temperature": 1.5, "top_k": 5, "frequency_penalty": 1.0}
    controls = {"dry_multiplier": 2, "dry_allowed_length": 0}
    reports = {"return_logprob": True, "top_logprobs_num": 2, "token_ids_logprob": [3, 9]}
    masks = {"return_sampling_mask": True, "sampling_logprobs_mode": "selected"}
    reqs = [
        engine.request([1], options, sampling_seed=seed, custom_params=controls, **own)
        for seed, options in enumerate([reports, masks, {}])
    ]
    asked = {"logprobs": 2, "logprob_token_ids": [3, 9], "return_sampling_mask": True}
    asked |= {"logprobs_mode": "tempered_logprobs", **own, **controls}
    runs = [plain_run([1], 20, seed=seed, **asked) for seed in range(3)]
    texts = [[entry.token_id for entry in run] for run in runs]
    engine.start(reqs)
    for num_right in ([3, 0, 1], [0, 3, 2], [2, 1, 3]):
        drafts = list(map(drafts_for, reqs, texts, num_right))
        assert speculate(engine, algorithm, reqs, drafts) == [n + 1 for n in num_right]

    assert [list(req.output_ids) for req in reqs] == [texts[0][:9], texts[1][:8], texts[2][:10]]
    got, wanted = reqs[0].logprob, runs[0][1:9]
    assert got.output_token_logprobs_val == [entry.logprob for entry in wanted]
    assert got.output_top_logprobs_idx == [[token for token, _ in e.top] for e in wanted]
    assert got.output_token_ids_logprobs_val == [[value for _, value in e.named] for e in wanted]
    kept, _ = reqs[1].sampling_mask_rows.view().to_lists(support_logprobs=False)
    assert kept == [entry.kept_token_ids for entry in runs[1][1:8]]


def test_penalties_that_sglang_applies_follow_the_accepted_drafts(engine, algorithm):
    params = {"sampling_seed": 1, "repetition_penalty": 2.0, "presence_penalty": 2.0}
    plain, drafted = engine.request([1], **params), engine.request([1], **params)
    engine.start([plain, drafted])
    for _ in range(20):
        plain.output_ids.append(engine.sample(engine.batch([plain])).next_token_ids.item())
    for num_right in (3, 1, 0, 3, 2):
        speculate(engine, algorithm, [drafted], [drafts_for(drafted, plain.output_ids, num_right)])
    assert drafted.output_ids == plain.output_ids[:15]


@pytest.mark.parametrize("algorithm", ["DFLASH", "DSPARK"])
def test_rows_past_a_planned_length_are_not_read(engine, algorithm):
    reqs = [engine.request([1], sampling_seed=7) for _ in range(3)]
    engine.start(reqs)
    text = plain_tokens([1], 5, seed=7)
    lens = torch.tensor([1, 4, 2])
    assert speculate(engine, algorithm, reqs, [text[1:4]] * 3, verify_lens=lens) == [1, 4, 2]
    assert [list(req.output_ids) for req in reqs] == [text[:2], text, text[:3]]


def test_a_request_keeps_the_drafts_before_its_failure_and_ends_alone(engine, algorithm):
    reqs = [engine.request([1], temperature=0, custom_params=given) for given in (DOOMED, None)]
    engine.start(reqs)
    last, other = plain_tokens([1], 3, temperature=0, **DOOMED), plain_tokens([1], 9, temperature=0)
    assert speculate(engine, algorithm, reqs, [[*last[1:], 4], other[1:4]]) == [2, 4]
    assert not reqs[0].finished()
    assert speculate(engine, algorithm, reqs, [[4, 5, 6], other[5:8]]) == [1, 4]
    assert "no token is left to sample" in reqs[0].finished_reason.message
    assert (list(reqs[0].output_ids_through_stop), list(reqs[1].output_ids)) == (last, other)
    assert not reqs[1].finished()


def test_a_result_with_a_failure_is_not_streamed_ahead_of_it(engine, algorithm):
    req = engine.request([1], temperature=0, custom_params=DOOMED | {"allowed_token_ids": [4, 5]})
    engine.start([req])
    for is_streamed in (True, False):
        batch = engine.batch([req])
        result = ROUNDS[algorithm](engine, batch, torch.tensor([[req.output_ids[-1], 0, 0, 0]]))
        engine.processor.emit_decode_output(to_host(batch, result), batch)
        assert result.output_emitted == is_streamed
        engine.processor.process_batch_result_decode(batch, result)
    assert (req.finished_reason.status_code, sorted(req.output_ids_through_stop)) == (500, [4, 5])


@pytest.mark.parametrize(("setting", "fails"), [("", True), ("mask", False)])
def test_a_nan_fails_its_request_unless_masked_or_after_a_rejected_draft(
    make_engine, monkeypatch, setting, fails
):
    monkeypatch.setenv("SAMEDRAW_ON_NAN", setting)
    engine = make_engine(speculative_algorithm="EAGLE", speculative_num_draft_tokens=WIDTH)
    reqs = [engine.request([start], temperature=0) for start in (1, 2)]
    engine.start(reqs)
    broken = reqs[0].output_ids[0]
    assert broken not in plain_tokens([2], 2, temperature=0)
    logits = LOGITS.clone()
    logits[broken, logits[broken].argmin()] = math.nan
    monkeypatch.setattr("sglang_rounds.LOGITS", logits)
    speculate(engine, "EAGLE", reqs, [[broken] * 3] * 2)
    assert [req.finished() for req in reqs] == [fails, False]
    assert not fails or "NaN" in reqs[0].finished_reason.message


def test_a_round_of_requests_that_were_never_admitted_runs(engine, algorithm):
    """On a GPU, SGLang measures its memory with one as it starts."""
    reqs = [engine.request([1], temperature=0.7) for _ in range(2)]
    engine.pool.write(reqs)
    assert engine.sample(engine.batch(reqs, ForwardMode.EXTEND)).next_token_ids.shape == (2,)
    result = ROUNDS[algorithm](engine, engine.batch(reqs), torch.zeros(2, WIDTH, dtype=torch.int64))
    assert result.accept_lens.tolist() == [1, 1]


@pytest.mark.parametrize("algorithm", ["EAGLE"])
def test_a_data_parallel_rank_with_no_requests_accepts_nothing(engine):
    nodes = torch.zeros(0, WIDTH, dtype=torch.int64)
    result = ROUNDS["EAGLE"](engine, engine.batch([], ForwardMode.IDLE), nodes)
    assert result.accept_lens.tolist() == result.next_token_ids.tolist() == []


def test_drafters_see_a_sampled_request_as_greedy(engine):
    req = engine.request([1], temperature=0.7, top_k=20)
    engine.start([req])
    info = engine.batch([req]).sampling_info
    assert (info.facts.all_greedy, info.top_ks.tolist()) == (True, [1])
    assert engine.pool.table.top_ks(torch.tensor([req.kv.req_pool_idx])).tolist() == [1]


def test_a_loop_ends_a_request_where_it_would_with_no_drafts(engine, algorithm):
    controls = {"repetition_detection": {"max_pattern_size": 1, "min_count": 7}}
    req = engine.request([1], logit_bias={"5": 99}, custom_params=controls)
    engine.enqueue(req)
    engine.start([req])
    for _ in range(2):
        assert not req.finished()
        speculate(engine, algorithm, [req], [[5, 5, 5]])
    assert list(req.output_ids_through_stop) == [5] * 7
    assert req.finished_reason.to_json()["type"] == "length"


@pytest.mark.parametrize("algorithm", ["EAGLE"])
@pytest.mark.usefixtures("engine")
def test_a_running_server_cannot_be_given_a_lossy_threshold():
    validate, name = SchedulerInternalStateController._validate_accept_threshold, "threshold"
    controller = MagicMock()
    controller.scheduler.spec_algorithm.is_dflash.return_value = False
    validate(controller, name, 1.0)
    with pytest.raises(UpdateRejected, match="samedraw cannot be combined with threshold below 1"):
        validate(controller, name, 0.5)
