"""Attach samedraw to the scheduler of this process."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import sglang
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.parser.reasoning_parser import ReasoningParser
from sglang.srt.runtime_context import (
    get_device,
    get_disagg,
    get_exec,
    get_parallel,
    get_serving,
    max_speculative_num_draft_tokens,
)

import samedraw
from samedraw._adapter import Metrics
from samedraw._adapter.hooks import wrap
from samedraw.sglang import failures, repetition, speculation
from samedraw.sglang.params import Plan, make_plan, note_budget, refuse_controls
from samedraw.sglang.pipeline import Pipeline
from samedraw.sglang.requests import NAMES_PER_SLOT, Plans, Requests
from samedraw.sglang.support import logger, on_nan, refusal, warn_if_untested
from samedraw.sglang.watermark import is_marked, make_watermark

if TYPE_CHECKING:
    from sglang.srt.managers.req import Req

_RUN_AHEAD = 8  # Steps. Overlap scheduling samples past the end of a request.


@functools.cache
def install() -> None:
    """Add two steps to the start-up of the scheduler that is being built, before weights load."""
    warn_if_untested()
    samedraw.Runner(1, 1, get_device().device)  # Raises if this build has no code for the device.

    def init_memory_pools(stock: Callable[..., Any], scheduler: Scheduler) -> None:
        stock(scheduler)
        take_over_sampling(scheduler)

    def get_init_info(stock: Callable[..., Any], scheduler: Scheduler) -> Any:
        attach(scheduler)
        return stock(scheduler)

    wrap(Scheduler, "init_memory_pools", init_memory_pools)
    wrap(Scheduler, "get_init_info", get_init_info)


def take_over_sampling(scheduler: Scheduler) -> None:
    """The KV cache is allocated. Graphs are yet to be captured, and the cache to be resized."""
    if not scheduler.spec_algorithm.is_none():
        speculation.take_over_verification(scheduler.spec_algorithm)
        speculation.draft_greedily(scheduler.tp_worker.model_runner.sampling_params_pool)
    if scheduler.tp_worker.pp_group.is_last_rank:
        _replace_pipeline(scheduler)


@functools.cache  # SGLang may ask a scheduler for its init info again.
def attach(scheduler: Scheduler) -> None:
    """The scheduler is complete, and about to report that it is ready."""
    if scheduler.uocr_runtime is not None:
        raise refusal("Unlimited-OCR v2, whose runtime chooses tokens itself")
    metrics = _make_metrics(scheduler.metrics_collector_context)
    _check_requests(scheduler, metrics)
    failures.end_failed_requests(scheduler, metrics)
    failures.relay_failures(scheduler)
    logger.info(
        "samedraw %s samples for SGLang %s (%s)",
        samedraw.__version__,
        sglang.__version__,
        scheduler.tp_worker.model_runner.device,
    )


@functools.cache
def _runner_factory(scheduler: Scheduler) -> Callable[..., samedraw.Runner]:
    model = scheduler.model_config
    return functools.partial(
        samedraw.Runner,
        model.token_id_vocab_size,  # `vocab_size` may count the head's padding.
        stop=False,
        max_model_len=model.context_len + _RUN_AHEAD * (max_speculative_num_draft_tokens() or 1),
        watermark=make_watermark(get_exec().features),
        on_nan=on_nan(),
        **_thinking_markers(scheduler.tokenizer),
    )


def _thinking_markers(tokenizer: Any) -> dict[str, Any]:
    if not get_serving().reasoning_parser or tokenizer is None:
        return {}
    detector = ReasoningParser(get_serving().reasoning_parser, tokenizer=tokenizer).detector
    start, end = (
        tokenizer.encode(marker or "", add_special_tokens=False)
        for marker in (detector.think_start_token, detector.think_end_token)
    )
    return {"think_start_ids": start, "think_end_ids": end} if start and end else {}


@functools.cache
def _plans_of(scheduler: Scheduler) -> Plans:
    checker, features = _runner_factory(scheduler)(1), get_exec().features

    def plan(req: Req) -> Plan:
        return make_plan(
            req,
            checker.vocab_size,
            is_deterministic=get_exec().deterministic.enable_deterministic_inference,
            is_marked=is_marked(req.sampling_params, features),
            max_mask_tokens=features.sampling_mask_max_tokens,
        )

    return Plans(checker, plan)


def _replace_pipeline(scheduler: Scheduler) -> None:
    model_runner = scheduler.tp_worker.model_runner
    num_slots = len(model_runner.req_to_token_pool.req_to_token)
    runner = _runner_factory(scheduler)(NAMES_PER_SLOT * num_slots, model_runner.device)
    requests = Requests(runner, _plans_of(scheduler))
    pipeline = model_runner.sampling_pipeline = Pipeline(requests, model_runner.sampling_pipeline)

    def admit(stock: Callable[..., Any], reqs: list[Req]) -> None:
        stock(reqs)
        requests.note_admitted(reqs)

    def release(stock: Callable[..., Any], req: Req) -> None:
        stock(req)
        requests.note_released(req)

    def launch(stock: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("is_verify"):
            pipeline.launched = batch.reqs
        return stock(batch, *args, **kwargs)

    wrap(model_runner.sampling_params_pool, "admit", admit)
    wrap(model_runner.sampling_params_pool, "release", release)
    wrap(scheduler.tp_worker, "forward_batch_generation", launch)


def _make_metrics(context: Any) -> Metrics | None:
    """Every rank of a replica sees each failure, and the first one counts it."""
    is_first = context.is_stats_logging_rank and get_parallel().pp_rank == 0
    return Metrics(context.collector.labels) if context.enable_metrics and is_first else None


def _check_requests(scheduler: Scheduler, metrics: Metrics | None) -> None:
    """Answer a request that cannot be served with a 400, as it is queued."""
    plans = _plans_of(scheduler)

    def cause_of_refusal(check: Callable[[Req], Any], req: Req) -> str | None:
        try:
            check(req)
        except (TypeError, ValueError) as error:
            if metrics is not None:
                metrics.count_failure("refused")
            return str(error)
        return None

    def enqueue(stock: Callable[..., Any], req: Req, *args: Any, **kwargs: Any) -> Any:
        is_live = req.to_finish is None and not req.finished()
        if is_live and (cause := cause_of_refusal(plans.get, req)):
            req.set_finish_with_abort(cause)
        elif is_live and (rule := plans.get(req).params.repetition_detection):
            repetition.stop_at_loop(req, rule, _runner_factory(scheduler))
        return stock(req, *args, **kwargs)

    def set_budget(stock: Callable[..., Any], req: Req) -> None:
        if get_disagg().disaggregation_mode == "prefill":
            note_budget(req)
        stock(req)

    def start_beams(stock: Callable[..., Any], self: Any, req: Req, *args: Any) -> Any:
        # SGLang is about to replace the request's parameters.
        check = functools.partial(refuse_controls, mode="beam search")
        return cause_of_refusal(check, req) or stock(self, req, *args)

    def keep_penalties(stock: Callable[..., Any], reqs: list[Req]) -> None:
        stock([req for req in reqs if plans.leaves_penalties(req)])

    if scheduler.is_generation:
        wrap(scheduler, "_add_request_to_queue", enqueue)
        wrap(scheduler, "init_req_max_new_tokens", set_budget)
    wrap(type(scheduler.beam_coordinator), "validate_and_init", start_beams)
    wrap(scheduler.sampling_params_pool.penalty_state_pool, "alloc", keep_penalties)
