"""The V2 adapter against vLLM's own V2 sampler, given the same logits and input batch."""

import contextlib
import dataclasses
from unittest import mock

import numpy as np
import pytest
import torch
import vllm
from harness import engine as engines
from harness.engine import CHUNKED, NGRAM, only_v2
from harness.mixed import mixed_requests
from harness.models import TINY_VOCAB
from vllm.platforms.cpu import CpuPlatform

import samedraw
from samedraw.vllm import kept_sets as kept_sets_module
from samedraw.vllm import model_runner_v2

pytestmark = only_v2


@pytest.fixture
def shadow(monkeypatch):
    """Keeps vLLM's sampler whole in the engines that the test starts."""
    monkeypatch.setattr(model_runner_v2, "load_without_stock_edits", lambda _: None)
    return run_both_samplers


def run_both_samplers(engine):
    """Make each step run both samplers. Returns the list that collects (batch, ours, theirs)."""
    model_runner, steps = engines.model_runner(engine), []
    adapter = model_runner.sampler

    class Both:
        def __getattr__(self, name):
            return getattr(adapter, name)

        def __call__(self, logits, batch):
            before = logits.clone()
            ours = adapter(logits, batch)
            assert torch.equal(logits, before)
            names = [req_id.split("-")[0] for req_id in batch.req_ids]
            steps.append((names, ours, adapter._stock(logits, batch)))
            return ours

    model_runner.sampler = Both()
    return steps


@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs", "processed_logits"])
def test_seeded_tokens_and_logprobs_equal_vllms(tiny_model, shadow, mode):
    requests = mixed_requests(14, seed=mode)
    with engines.start(tiny_model, logprobs_mode=mode, **CHUNKED) as engine:
        steps = shadow(engine)
        engines.run(engine, requests, arrivals_per_step=1)

    num_tokens = num_tables = num_idle = 0
    for names, ours, theirs in steps:
        for field in ("num_sampled", "num_rejected"):
            torch.testing.assert_close(getattr(ours, field), getattr(theirs, field))
        live = ours.num_sampled.bool()
        num_tokens, num_idle = num_tokens + live.sum(), num_idle + (~live).sum()
        # Near ties would excuse a difference, but these seeds meet none.
        torch.testing.assert_close(ours.sampled_token_ids[live], theirs.sampled_token_ids[live])
        for i, name in enumerate(names):
            if (n := requests[name][1].num_logprobs) is None or not live[i]:
                continue
            got, want = (o.logprobs_tensors.tolists().slice_request(i, 1) for o in (ours, theirs))
            values = want.logprobs[0, : n + 1]
            finite = values > -float("inf")
            assert got.logprobs[0, : n + 1] == pytest.approx(values, abs=1e-4)
            ids = (table.logprob_token_ids[0, : n + 1][finite].tolist() for table in (got, want))
            assert next(ids) == next(ids)
            assert got.sampled_token_ranks == want.sampled_token_ranks
            num_tables += 1
    assert num_tokens > 80
    assert num_tables > 20
    assert num_idle > 5


def test_an_unseeded_request_takes_the_seed_that_vllm_drew(tiny_model, shadow):
    with engines.start(tiny_model) as engine:
        steps = shadow(engine)
        outputs = engines.run(engine, {n: ("Hi", vllm.SamplingParams(max_tokens=6)) for n in "ab"})
    assert all(
        torch.equal(ours.sampled_token_ids, theirs.sampled_token_ids) for _, ours, theirs in steps
    )
    assert outputs["a"].outputs[0].token_ids != outputs["b"].outputs[0].token_ids


def test_the_profiling_and_warm_up_of_a_gpu_worker_leave_no_request_behind(tiny_model):
    from vllm.v1.worker.gpu.warmup import warmup_kernels

    with engines.start(tiny_model, max_num_seqs=2, speculative_config=dict(NGRAM)) as engine:
        worker = engine.engine_core.engine_core.model_executor.driver_worker.worker
        requests = worker.model_runner.sampler.requests
        worker.model_runner._dummy_sampler_run(torch.zeros(2, 128))
        with mock.patch.object(requests, "step", wraps=requests.step) as step:
            warmup_kernels(worker.model_runner, worker.execute_model, worker.sample_tokens)
    assert step.called
    assert len(requests.runner) == 0


def test_nans_are_counted_for_each_request(tiny_model):
    with engines.start(tiny_model) as engine:
        model_runner = engines.model_runner(engine)
        model_runner.sampler._stock.compute_nans = True  # As VLLM_COMPUTE_NANS_IN_LOGITS sets it.
        compute = model_runner.model.compute_logits
        model_runner.model.compute_logits = lambda states: compute(states).index_fill(
            1, torch.arange(3), torch.nan
        )
        engine.add_request("a", "Hi", vllm.SamplingParams(ignore_eos=True))
        (output,) = engine.engine_core.get_output().outputs
        assert output.num_nans_in_logits == 3


def test_vllms_penalty_table_is_freed_before_the_pool_of_sleep_mode_closes(tiny_model):
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    if not hasattr(GPUModelRunner, "_init_runtime_state"):
        pytest.skip("before vLLM 0.36 the pool stays open until the worker has loaded its model")
    load_model, tables = GPUModelRunner.load_model, []

    def load_in_pool(model_runner, *args, **kwargs):
        pool = contextlib.ExitStack()
        pool.callback(lambda: tables.append(model_runner.sampler.penalties_state.output_bin_counts))
        load_model(model_runner, *args, **kwargs | {"runtime_allocation_context": pool})

    with mock.patch.object(GPUModelRunner, "load_model", load_in_pool), engines.start(tiny_model):
        assert tables == [None]


def kept_sets(model, **options):
    requests = {
        f"r{k}": (
            "abababab",
            vllm.SamplingParams(seed=k, top_k=k, top_p=0.9, allowed_token_ids=ids),
        )
        for k, ids in ((2, [64, 65]), (7, None), (TINY_VOCAB, None))
    }
    options |= {"return_sampling_mask": True, "logprobs_mode": "processed_logprobs"}
    with engines.start(model, **options) as engine:
        outputs = engines.run(engine, requests)
    return {name: output.outputs[0].sampling_mask.token_ids for name, output in outputs.items()}


def test_sampling_masks_equal_vllms_with_and_without_drafts(tiny_model, monkeypatch):
    theirs = kept_sets(tiny_model, stock=True)
    assert [len(sets) for sets in theirs.values()] == [16] * 3
    assert kept_sets(tiny_model) == theirs
    # Some rooms now exceed the head that is copied at once, and so do some sets, but not all.
    sizes = sorted(map(len, theirs[f"r{TINY_VOCAB}"]))
    assert sizes[0] < sizes[-1]
    monkeypatch.setattr(kept_sets_module, "HEAD", sizes[0])
    assert kept_sets(tiny_model, speculative_config=dict(NGRAM)) == theirs


def test_a_short_kept_set_with_room_for_a_vocabulary_sends_only_its_head():
    runner = samedraw.Runner(150_000)
    params = samedraw.SamplingParams(top_p=0.9, return_sampling_mask=True, max_kept_tokens=150_000)
    runner.add_request("a", [0], params)
    logits = torch.zeros(2, 150_000).index_fill(1, torch.tensor([9, 4]), 30)
    masks = kept_sets_module.SamplingMasks.of(runner.step([None, "a"], logits), None)
    assert masks._heads.nbytes == 8192
    lists = masks.to_cpu_nonblocking().tolists()
    assert (lists.token_ids.tolist(), lists.offsets.tolist()) == ([4, 9], [0, 0, 2])


def test_the_standalone_cpu_runner_samples_through_samedraw(tiny_model, monkeypatch):
    """Its model step needs kernels that this build lacks, so the test hands it logits."""
    classes = pytest.importorskip(
        "vllm.v1.worker.cpu.input_batch", reason="vLLM 0.34 added this runner"
    )
    monkeypatch.setattr(CpuPlatform, "uses_standalone_cpu_model_runner", staticmethod(lambda: True))
    fields = {"seed": 3, "top_p": 0.9, "frequency_penalty": 1.0, "logprobs": 2}
    prompt, logits = (
        [5, 6, 7],
        torch.randn(2, TINY_VOCAB, generator=torch.Generator().manual_seed(0)),
    )
    expected = samedraw.Runner(TINY_VOCAB)
    expected.add_request("a", prompt, samedraw.SamplingParams(**fields))
    with engines.start(tiny_model, **CHUNKED) as engine:
        model_runner = engines.model_runner(engine)
        assert type(model_runner).__name__ == "StandaloneCPUModelRunner"
        req_ids = [
            engine.add_request(name, {"prompt_token_ids": ids}, vllm.SamplingParams(**fields))
            for name, ids in (("short", prompt), ("long", prompt * 10))
        ]
        model_runner.add_requests(engines.scheduler(engine).schedule())
        batch = dataclasses.replace(
            classes.InputBatch.make_dummy(2, 16, model_runner.input_buffers),
            req_ids=req_ids,
            has_prefill=True,
            idx_mapping_np=np.array([model_runner.req_states.req_id_to_index[i] for i in req_ids]),
        )
        for _ in range(8):
            got, want = model_runner.sampler(logits, batch), expected.step(["a"], logits[:1])
            assert got.num_sampled.tolist() == [1, 0]
            assert got.sampled_token_ids[0].tolist() == want.sampled_token_ids[0].tolist()
            assert torch.equal(got.logprobs_tensors.logprobs[0], want.logprobs_tensors.logprobs[0])
