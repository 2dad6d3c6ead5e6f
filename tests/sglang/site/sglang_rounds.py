"""One speculative round of each kind of worker, around an `Engine`. Drafts are given as tokens."""

from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.sampling.host_verify_tree import HostVerifyTree
from sglang.srt.sampling.verify_rows import VerifyRows
from sglang.srt.speculative import eagle_worker_common
from sglang.srt.speculative.dflash_info_v2 import DFlashDraftInputV2
from sglang.srt.speculative.dflash_worker_v2 import DFlashWorkerV2
from sglang.srt.speculative.dspark_components import dspark_worker_v2
from sglang.srt.speculative.dspark_components.dspark_verify import TargetVerifyExecutor
from sglang.srt.speculative.eagle_info import EagleVerifyInput
from sglang.srt.speculative.spec_sampling_mask import SpeculativeSamplingMaskCapture
from sglang_in_process import LOGITS


def _forward(nodes, verify_lens=None):
    """The rows that a planned layout leaves out hold anything."""
    logits = LOGITS[nodes]
    if verify_lens is not None:
        logits[torch.arange(nodes.shape[1]) >= verify_lens[:, None]] = torch.nan
    output = LogitsProcessorOutput(next_token_logits=logits.flatten(0, 1))
    return GenerationBatchResult(logits_output=output)


def eagle(engine, batch, nodes):
    """SGLang's own `run_eagle_verify`, which all of EAGLE's family calls, on a chain."""
    size, width = nodes.shape
    child = torch.tensor([*range(1, width), -1]).repeat(size, 1)
    batch.spec_info = EagleVerifyInput(
        draft_token=nodes.flatten(),
        retrieve_index=torch.arange(nodes.numel()).view(size, width),
        retrieve_next_token=child,
        retrieve_next_sibling=torch.full_like(child, -1),
        spec_steps=width - 1,
        topk=1,
        draft_token_num=width,
        **dict.fromkeys(("custom_mask", "positions", "retrieve_cum_len", "capture_hidden_mode")),
        **dict.fromkeys(("seq_lens_sum", "seq_lens_cpu")),
    )
    target = MagicMock(model_runner=engine.model_runner)
    target.forward_batch_generation.return_value = _forward(nodes)
    with patch.multiple(
        eagle_worker_common,
        eagle_prepare_for_verify=lambda *_: (None, False),
        record_stream_for_v2_verify=MagicMock(),
        record_stream_each=MagicMock(),
        commit_mamba_states_after_verify=MagicMock(),
    ):
        return eagle_worker_common.run_eagle_verify(
            batch,
            target_worker=target,
            **dict.fromkeys(("speculative_runtime_hooks", "req_to_token_pool", "plan_stream")),
            token_to_kv_pool_allocator=MagicMock(),
            plan_stream_ctx=MagicMock(),
            topk=1,
            num_draft_tokens=width,
            device="cpu",
            finalize_tree_path=True,
        )


def dspark(engine, batch, nodes, verify_lens=None):
    """SGLang's own `DSparkWorkerV2._forward_decode`, with mocks for its two models."""
    worker = MagicMock(
        device="cpu",
        verify_num_draft_tokens=nodes.shape[1],
        num_folded_verify_ids_steps=1,
        _simulated_num_correct_drafts=None,
        _simulate_acc_len=-1,
        _draft_is_moe=False,
        _compact_attention_dp=False,
    )
    worker.target_worker.configure_mock(model_runner=engine.model_runner, sampling_barrier=None)
    worker._proposer.propose.return_value.verify_ids = nodes
    layout = None if verify_lens is None else SimpleNamespace(verify_lens=verify_lens)
    worker._verify_planner.schedule_layout.return_value = layout
    worker._verify_planner.should_run_compact.return_value = True
    executor = worker._verify_executor
    executor.run_compact.return_value = _forward(nodes, verify_lens), None
    executor.accept_and_finalize = TargetVerifyExecutor.accept_and_finalize.__get__(executor)
    for name in ("_block_accept_lens", "_future_relay_in_graph"):
        setattr(worker, name, getattr(dspark_worker_v2.DSparkWorkerV2, name).__get__(worker))
    batch.spec_info = DFlashDraftInputV2.create_idle_input(device="cpu")
    with (
        patch.object(dspark_worker_v2, "alloc_verify_window"),
        patch.object(torch.Tensor, "record_stream"),
    ):
        result = dspark_worker_v2.DSparkWorkerV2._forward_decode(worker, batch, None)
    assert not executor.run_compact.call_args.kwargs["inject_gate"]  # It would accept in a graph.
    assert result.next_draft_input.bonus_tokens.tolist() == _last_accepted(result, nodes)
    return result


def dflash(engine, batch, nodes, verify_lens=None):
    """The calls that `DFlashWorkerV2` makes after drafting, in its order."""
    verify = engine.model_runner.sampling_pipeline.bind_verify(batch, VerifyRows.block(nodes))
    assert not DFlashWorkerV2._can_skip_verify_logits(MagicMock(), verify)
    result = _forward(nodes, verify_lens)
    host_tree = HostVerifyTree.from_block(nodes) if verify.needs_host_tree else None
    logits, info = verify.adjust(result.logits_output, host_tree=host_tree, barrier=None)
    shared = {"next_token_logits": logits, "draft_input": None, "bs": len(nodes)}
    accept = DFlashWorkerV2._accept_block(
        None,
        candidates=nodes,
        sampling_info=info,
        prefix_lens=batch.seq_lens,
        cutoff_verify_lens=verify_lens,
        **shared,
    )
    accept = verify.commit(accept, logits_output=result.logits_output)
    width = nodes.shape[1]
    assert SpeculativeSamplingMaskCapture.from_logits(info, draft_token_num=width, **shared) is None
    result.next_token_ids, result.accept_lens = accept.tokens.reshape(-1), accept.accept_lens
    result.new_seq_lens, result.speculative_num_draft_tokens = accept.new_seq_lens, width
    assert accept.bonus_tokens.tolist() == _last_accepted(result, nodes)
    return result


def _last_accepted(result, nodes):
    rows = result.next_token_ids.view(nodes.shape)
    return [row[count - 1].item() for row, count in zip(rows, result.accept_lens, strict=True)]


ROUNDS = {"EAGLE": eagle, "EAGLE3": eagle, "NEXTN": eagle, "DSPARK": dspark, "DFLASH": dflash}


def speculate(engine, algorithm, reqs, drafts, **options):
    """Run a round, and let the scheduler commit it. Return how many tokens each request got."""
    batch = engine.batch(reqs)
    nodes = torch.tensor(
        [[req.output_ids[-1], *own] for req, own in zip(reqs, drafts, strict=True)]
    )
    result = ROUNDS[algorithm](engine, batch, nodes, **options)
    assert result.new_seq_lens.tolist() == (batch.seq_lens + result.accept_lens).tolist()
    engine.commit(batch, result)
    return result.accept_lens.tolist()
