"""No request ends the engine, and one that fails says why."""

from unittest import mock

import pytest
import torch
import vllm
from harness import engine as engines
from harness.engine import complete, only_v1, only_v2
from harness.faults import nan_logits, without_checks, without_front_end
from harness.models import save_tiny_model
from vllm.exceptions import VLLMValidationError
from vllm.v1.outputs import KVConnectorOutput

from samedraw._adapter import cause_of

VOCAB = 3000
MASKED = "no token is left to sample: the request's masks and edits removed them all"


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    model = save_tiny_model(tmp_path_factory.mktemp("model"), VOCAB)
    with engines.start(model, enable_prefix_caching=False) as engine:
        yield engine


def beside_a_good_request(engine, **fields):
    """Return the output of a request with these fields, once it has left another's unchanged."""
    good = vllm.SamplingParams(max_tokens=6, seed=1)
    requests = {"bad": ("Hello", vllm.SamplingParams(**fields)), "good": ("Hello", good)}
    outputs = engines.run(engine, requests)
    assert outputs["good"].outputs[0].token_ids == complete(engine).token_ids
    return outputs["bad"].outputs[0]


def test_lists_too_long_for_vllms_own_sampler_are_applied(engine):
    allowed = complete(engine, allowed_token_ids=list(range(1000, 2500))).token_ids
    assert all(1000 <= token < 2500 for token in allowed)
    biased = complete(engine, logit_bias=dict.fromkeys(range(2990), -100)).token_ids
    assert min(biased) >= 2990
    stops = {"stop_token_ids": list(range(128)), "logit_bias": {7: 100}}
    assert list(complete(engine, min_tokens=2, **stops).token_ids).index(7) == 2


@pytest.mark.parametrize("fields", [{"seed": 2**64 - 1}, {"top_k": 2**40}])
def test_numbers_too_wide_for_vllms_own_sampler_are_applied(engine, fields):
    assert complete(engine, ignore_eos=True, **fields).finish_reason == "length"


@only_v2
def test_vllms_penalty_table_is_freed(engine):
    stock = engines.model_runner(engine).sampler._stock
    assert (stock.penalties_state.output_bin_counts, stock.logits_processors) == (None, [])


@pytest.mark.parametrize(
    ("extras", "fields"),
    [
        (None, {"allowed_token_ids": [64], "bad_words": ["a"]}),
        (None, {"allowed_token_ids": [5], "logit_bias": {5: -torch.inf}}),
        ({"no_repeat_ngram_size": 1}, {"allowed_token_ids": [ord("H") - ord("!")]}),
        ({"suppress_tokens": list(range(VOCAB))}, {}),
    ],
)
def test_a_request_that_leaves_no_first_token_is_refused(engine, extras, fields):
    with pytest.raises(VLLMValidationError, match=MASKED):
        complete(engine, "Hello", extras, **fields)


def test_the_scheduler_refuses_what_no_front_end_has_checked(engine):
    requests = engines.requests_of(engine)
    with without_front_end(), mock.patch.object(requests, "add", wraps=requests.add) as add:
        assert "typical_p must be" in complete(engine, extras={"typical_p": 7}).stop_reason
        assert not add.called
        bad = beside_a_good_request(engine, extra_args={"dry_multipler": 1})
    assert bad.finish_reason == "error"
    assert "did you mean 'dry_multiplier'" in bad.stop_reason


def test_a_request_that_only_the_worker_finds_bad_fails_alone_with_its_cause(engine):
    with without_checks():
        bad = beside_a_good_request(engine, prompt_logprobs=0, extra_args={"typical_p": 7})
    assert bad.finish_reason == "error"
    assert bad.stop_reason.startswith("typical_p must be")


def test_a_request_for_which_there_is_no_memory_fails_alone(engine):
    runner = engines.requests_of(engine).runner
    add_request = runner.add_request

    def add_unless_dry(req_id, prompt, params, *args):
        if params.dry_multiplier:
            raise RuntimeError("CUDA could not allocate 4096 bytes on cuda:0: out of memory")
        add_request(req_id, prompt, params, *args)

    with mock.patch.object(runner, "add_request", add_unless_dry):
        bad = beside_a_good_request(engine, extra_args={"dry_multiplier": 1})
    assert bad.stop_reason.endswith("out of memory")


def test_the_client_and_the_log_get_the_one_cause(engine, log):
    masked = complete(engine, extras={"no_repeat_ngram_size": 1}, allowed_token_ids=[5])
    assert (list(masked.token_ids), masked.stop_reason) == ([5], MASKED)
    with nan_logits(engine):
        broken = complete(engine)
    assert (list(broken.token_ids), cause_of(broken.stop_reason)) == ([], "nan")
    causes = [line.partition(" ends with an error: ")[2] for line in log.getvalue().splitlines()]
    assert causes == [MASKED, broken.stop_reason]


def test_a_request_with_logprobs_fails_beside_another_with_logprobs(engine):
    good = vllm.SamplingParams(max_tokens=4, seed=1, logprobs=2)
    bad = vllm.SamplingParams(
        logprobs=1, allowed_token_ids=[5], extra_args={"no_repeat_ngram_size": 1}
    )
    outputs = engines.run(engine, {"bad": ("Hello", bad), "good": ("Hello", good)})
    failed, finished = (outputs[name].outputs[0] for name in ("bad", "good"))
    assert (failed.stop_reason, len(failed.logprobs)) == (MASKED, 1)
    alone = complete(engine, max_tokens=4, logprobs=2)
    assert [list(row) for row in finished.logprobs] == [list(row) for row in alone.logprobs]


def failing_step(engine):
    """Run the next step on NaNs, and return it with an output that the scheduler has not seen."""
    executor = engine.engine_core.engine_core.model_executor
    with nan_logits(engine):
        executor.execute_model(step := engines.scheduler(engine).schedule())
        output = executor.sample_tokens(None)
    assert output.sampled_token_ids == [[]]
    return step, output


def finish(engine):
    while not (outputs := engine.step()) or not outputs[0].finished:
        pass
    return outputs[0].outputs[0]


def test_a_failure_in_a_step_from_before_a_preemption_ends_nothing(engine):
    expected, scheduler = complete(engine).token_ids, engines.scheduler(engine)
    engine.add_request("b", "Hello", vllm.SamplingParams(max_tokens=6, seed=1))
    engine.step()
    step, output = failing_step(engine)
    scheduler.reset_prefix_cache(reset_running_requests=True)
    scheduler.update_from_output(step, output)
    assert scheduler.get_num_unfinished_requests() == 1
    assert finish(engine).token_ids == expected


@only_v1
def test_a_failure_on_a_kv_cache_that_did_not_load_is_computed_again(engine, monkeypatch):
    expected, scheduler = complete(engine).token_ids, engines.scheduler(engine)
    # As with a KV connector, under its "recompute" policy.
    monkeypatch.setattr(engines.model_runner(engine)._sample.__self__, "_may_roll_back", True)
    monkeypatch.setattr(scheduler, "recompute_kv_load_failures", True)
    req_id = engine.add_request("b", "Hello", vllm.SamplingParams(max_tokens=6, seed=1))
    engine.step()
    step, output = failing_step(engine)
    (blocks,) = scheduler.kv_cache_manager.get_block_ids(req_id)
    output.kv_connector_output = KVConnectorOutput(invalid_block_ids=set(blocks))
    scheduler.update_from_output(step, output)
    assert scheduler.get_num_unfinished_requests() == 1
    assert finish(engine).token_ids == expected
