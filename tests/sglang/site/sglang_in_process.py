"""SGLang's own scheduler, requests, tables and result processing, with no model or server.

The parts that hold the KV cache or send messages are mocks. The model is a table: a token's row of
`LOGITS` follows it.
"""

import dataclasses
from array import array
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import torch
from sglang.srt.disaggregation.utils import DisaggregationMode
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.req import Req
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.scheduler_components import batch_result_processor as results
from sglang.srt.managers.scheduler_components.logprob_result_processor import (
    SchedulerLogprobResultProcessor,
)
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.runtime_context import get_disagg, get_spec
from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.sampling.sampling_params_pool import SamplingParamsPool
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

import samedraw
from samedraw.sglang import scheduler as adapter

VOCAB, SLOTS = 40, 9
LOGITS = 3 * torch.randn(VOCAB, VOCAB, generator=torch.Generator().manual_seed(0))


def plain_run(prompt, count, **params):
    """A plain `Runner`'s entry for each of `count` tokens."""
    runner, entries = samedraw.Runner(VOCAB), []
    runner.add_request("a", prompt, samedraw.SamplingParams(**{"logprobs": 0} | params))
    for _ in range(count):
        last = entries[-1].token_id if entries else prompt[-1]
        entries += runner.step(["a"], LOGITS[last, None]).tolists().logprobs[0]
    return entries


def plain_tokens(prompt, count, **params):
    return [entry.token_id for entry in plain_run(prompt, count, **params)]


class Engine:
    """One scheduler with samedraw attached, under the settings that are published."""

    def __init__(self, is_last_rank=True):
        class OwnScheduler(Scheduler):  # The adapter changes these two classes.
            def __getattr__(self, name):
                return vars(self).setdefault(name, MagicMock(name=name))

        class OwnProcessor(results.SchedulerBatchResultProcessor):
            pass

        self.pool = SamplingParamsPool(SLOTS, VOCAB, "cpu")
        self.scheduler = scheduler = object.__new__(OwnScheduler)
        self.num_requests = 0
        parts = {field.name: MagicMock() for field in dataclasses.fields(OwnProcessor)}
        self.processor = OwnProcessor(
            **parts
            | dict.fromkeys(("hisparse_coordinator", "kv_weight_version_tracker", "uocr_runtime"))
            | {"still_in_batch": lambda req: not req.finished()}
        )
        logprobs = SchedulerLogprobResultProcessor.append_output_token_logprobs
        self.processor.logprob_result_processor.append_output_token_logprobs = logprobs
        self.processor.model_config.self_opened_think_start_ids = None
        vars(scheduler).update(
            batch_result_processor=self.processor,
            beam_coordinator=type("Beams", (), {"validate_and_init": lambda self, req: None})(),
            disaggregation_mode=DisaggregationMode(get_disagg().disaggregation_mode),
            metrics_collector_context=MagicMock(enable_metrics=False),
            # The head is padded. A runner that took the padding for tokens would refuse `LOGITS`.
            model_config=MagicMock(vocab_size=64, token_id_vocab_size=VOCAB, context_len=256),
            sampling_params_pool=self.pool,
            spec_algorithm=SpeculativeAlgorithm.from_string(get_spec().speculative_algorithm),
            tokenizer=None,
            uocr_runtime=None,
            _abort_on_queued_limit=lambda _: False,
            _flush_linker_ingress_batch=lambda: None,
            _prefetch_kvcache=lambda _: None,
            _set_or_validate_priority=lambda _: True,
            _uses_pp_linker_boundary=lambda: False,
        )
        scheduler.tp_worker.pp_group.is_last_rank = is_last_rank
        scheduler.tp_worker.forward_batch_generation = self._forward
        self.model_runner = scheduler.tp_worker.model_runner
        self.model_runner.configure_mock(device="cpu", sampling_params_pool=self.pool)
        self.model_runner.req_to_token_pool.req_to_token = torch.zeros(SLOTS, 1)
        adapter.take_over_sampling(scheduler)
        adapter.attach(scheduler)

    def request(self, prompt, options=None, **params):
        given = SamplingParams(**{"max_new_tokens": 100} | params)
        given.normalize(None)
        self.num_requests += 1
        req = Req(f"r{self.num_requests}", "", array("q", prompt), given, **options or {})
        req.kv.req_pool_idx, req.vocab_size = self.num_requests, VOCAB
        req.tokenizer = SimpleNamespace(additional_stop_token_ids=None, eos_token_id=None)
        req.kv.kv_allocated_len = 256
        return req

    def enqueue(self, req):
        with patch("sglang.srt.managers.scheduler.move"):
            self.scheduler._add_request_to_queue(req)

    def batch(self, reqs, mode=ForwardMode.DECODE):
        """What is read of a `ScheduleBatch` and of a `ForwardBatch`."""
        slots = torch.tensor([req.kv.req_pool_idx for req in reqs], dtype=torch.int64)
        info = SamplingBatchInfo(VOCAB, "cpu")
        info.set_launch_state(reqs, self.pool.gather(slots, slots), num_prefill_rows=0)
        return MagicMock(
            reqs=reqs,
            rids=[req.rid for req in reqs],
            device="cpu",
            forward_mode=mode,
            sampling_info=info,
            spec_algorithm=self.scheduler.spec_algorithm,
            seq_lens=torch.tensor([req.seqlen - 1 for req in reqs], dtype=torch.int64),
            return_logprob=any(req.return_logprob for req in reqs),
            top_logprobs_nums=[req.logprob.top_logprobs_num for req in reqs],
            **dict.fromkeys(("extend_is_final_cpu", "chunked_req", "spec_info")),
            **dict.fromkeys(("hisparse_coordinator", "global_num_tokens", "mamba_track_mask_cpu")),
        )

    def sample(self, batch):
        """One step with no drafts."""
        return self.scheduler.tp_worker.forward_batch_generation(batch)

    def start(self, reqs):
        """Admit requests, and give each its first token."""
        self.pool.admit(reqs)
        first = self.sample(self.batch(reqs, ForwardMode.EXTEND)).next_token_ids
        for req, token in zip(reqs, first.tolist(), strict=True):
            req.output_ids.append(token)

    def commit(self, batch, result):
        to_host(batch, result)
        self.processor.process_batch_result_decode(batch, result)

    def _forward(self, batch):
        last = [(req.output_ids or req.origin_input_ids)[-1] for req in batch.reqs]
        output = LogitsProcessorOutput(next_token_logits=LOGITS[last])
        pipeline = self.model_runner.sampling_pipeline
        tokens = pipeline.sample(output, batch, observer=None, graph_token_ids=None)
        return GenerationBatchResult(logits_output=output, next_token_ids=tokens)


def to_host(batch, result):
    result.copy_done = MagicMock()
    result.copy_to_cpu(return_logprob=batch.return_logprob)
    return result
