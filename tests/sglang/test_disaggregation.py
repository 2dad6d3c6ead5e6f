"""Both roles of disaggregation, in SGLang's own classes. A real pair needs Mooncake or NIXL."""

from unittest.mock import MagicMock, patch

import pytest
from sglang.srt.disaggregation import prefill
from sglang.srt.disaggregation.decode import DecodePreallocQueue
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang_in_process import plain_tokens, to_host

CONTROLS = {"no_repeat_ngram_size": 1, "xtc_probability": 0.5}


def prefill_step(engine, reqs):
    """Return the requests whose KV cache was sent on."""
    scheduler = engine.scheduler
    scheduler.send_kv, scheduler.checkpoint_disagg_prefill = MagicMock(), MagicMock()
    for req in reqs:
        req.disagg_kv_sender, req.metadata_buffer_index = MagicMock(), 0
        req.pending_bootstrap = False
    engine.pool.admit(reqs)
    batch = engine.batch(reqs, ForwardMode.EXTEND)
    result = to_host(batch, engine.sample(batch))
    with patch.object(prefill, "move"), patch.object(scheduler, "maybe_send_health_check_signal"):
        scheduler.process_batch_result_disagg_prefill(batch, result)
    assert result.auxiliary_host_output is None  # With one, SGLang would hold the transfers back.
    return [call.args[0] for call in scheduler.send_kv.call_args_list]


def test_a_pair_gives_one_servers_tokens(make_engine):
    engine = make_engine(disaggregation_mode="prefill")
    sent = engine.request([1, 2], sampling_seed=5, custom_params=CONTROLS)
    assert prefill_step(engine, [sent]) == [sent]

    engine = make_engine(disaggregation_mode="decode")
    req = engine.request([1, 2], sampling_seed=5, custom_params=CONTROLS)
    engine.processor.commit_handoff_token(req, sent.output_ids[0])
    engine.pool.admit([req])
    for _ in range(11):
        batch = engine.batch([req])
        engine.commit(batch, engine.sample(batch))
    assert list(req.output_ids) == plain_tokens([1, 2], 12, seed=5, **CONTROLS)


def test_a_request_that_fails_in_prefill_is_not_sent_on(make_engine):
    engine = make_engine(disaggregation_mode="prefill")
    doomed = engine.request([1], custom_params={"allowed_token_ids": [1], **CONTROLS})
    other = engine.request([1])
    assert prefill_step(engine, [doomed, other]) == [other]
    assert "no token is left to sample" in doomed.finished_reason.message
    assert list(doomed.output_ids) == []
    doomed.disagg_kv_sender.abort.assert_called_once()


def test_a_request_that_fails_in_decode_ends_alone(make_engine):
    engine = make_engine(disaggregation_mode="decode")
    doomed = engine.request([1], custom_params={"allowed_token_ids": [4], **CONTROLS})
    reqs = [doomed, engine.request([1])]
    for req in reqs:
        engine.processor.commit_handoff_token(req, 4)
    engine.pool.admit(reqs)
    batch = engine.batch(reqs)
    engine.commit(batch, engine.sample(batch))
    assert "no token is left to sample" in doomed.finished_reason.message
    assert [len(req.output_ids_through_stop) for req in reqs] == [1, 2]


@pytest.mark.parametrize(("budget", "is_forced"), [(1, True), (5, False), (None, False)])
def test_prefill_forces_an_end_by_the_requests_own_budget(make_engine, budget, is_forced):
    engine = make_engine(disaggregation_mode="prefill")
    controls = {"forced_eos_token_id": 3}
    req = engine.request([1], temperature=0, max_new_tokens=budget, custom_params=controls)
    engine.scheduler._lacks_decode_peer = lambda _: False
    engine.scheduler.init_req_max_new_tokens(req)
    assert req.sampling_params.max_new_tokens == 1
    prefill_step(engine, [req])
    assert (list(req.output_ids) == [3]) == is_forced


@pytest.mark.parametrize(
    ("role", "name", "queue_type"),
    [
        ("prefill", "disagg_prefill_bootstrap_queue", prefill.PrefillBootstrapQueue),
        ("decode", "disagg_decode_prealloc_queue", DecodePreallocQueue),
    ],
)
def test_a_bad_request_is_answered_before_any_transfer(make_engine, role, name, queue_type):
    engine = make_engine(disaggregation_mode=role)
    queue = object.__new__(queue_type)
    queue.request_retirer = MagicMock()  # Any further step would need more of the queue.
    setattr(engine.scheduler, name, queue)
    req = engine.request([1, 2], custom_params={"typical_p": 7})
    req.kv.req_pool_idx, req.kv.kv_allocated_len = None, 0
    engine.enqueue(req)
    queue.request_retirer.retire_unadmitted.assert_called_once_with(req)
    assert (req.to_finish.status_code, "typical_p" in req.to_finish.message) == (400, True)


def test_the_last_pipeline_rank_sends_failures_and_no_first_token_ahead_of_them(make_engine):
    engine = make_engine(disaggregation_mode="prefill")
    reqs = [engine.request([1], custom_params={"allowed_token_ids": [1], **CONTROLS})]
    engine.pool.admit(reqs)
    batch = engine.batch(reqs, ForwardMode.EXTEND)
    scheduler, result = engine.scheduler, engine.sample(batch)
    assert scheduler._pp_prepare_tensor_dict(result, batch)["samedraw_faults"].all()
    scheduler._pp_pd_early_send_eligible = lambda *_: True
    scheduler._pp_pd_early_send_last_chunks(batch, result, None)
    scheduler.disagg_prefill_early_send_pending.append.assert_not_called()
