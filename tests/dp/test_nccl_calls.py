"""The calls that a group makes on NCCL, carried by Gloo."""

from types import SimpleNamespace

import torch
import torch.distributed as dist

from dp.processes import on_ranks
from samedraw import _C, Runner, SamplingParams, dp

CPU = torch.device("cpu")


class LikeNccl:
    """Has only the all-to-all of lists, and like NCCL returns no work from a synchronous one."""

    _device_types = (CPU,)
    rank, size = staticmethod(dist.get_rank), staticmethod(dist.get_world_size)

    def _get_backend(self, _device):
        return SimpleNamespace(name=lambda: "nccl")

    def alltoall(self, received, sent, options):
        assert not options.asyncOp
        sizes = [len(piece) for piece in received]
        joined = torch.empty(sum(sizes), dtype=torch.uint8)
        dist.all_to_all_single(joined, torch.cat(sent), sizes, [len(piece) for piece in sent])
        for piece, values in zip(received, joined.split(sizes), strict=True):
            piece.copy_(values)


def step_from_shards(rank):
    group = dp.Group()
    group._natives[CPU] = _C.Group(LikeNccl(), LikeNccl(), "cpu")
    logits = torch.randn(2, 24, generator=torch.Generator().manual_seed(0))
    sharded = dp.ShardedRunner(24, group=group, layout="vocab", seed=1)
    results = []
    for runner, given in (sharded, logits.chunk(2, 1)[rank]), (Runner(24, seed=1), logits):
        runner.add_request("shards", [1], SamplingParams(top_p=0.9, logprobs=2))
        runner.add_request("owned", [1], SamplingParams(typical_p=0.5))
        results.append(runner.step(["shards", "owned"], given).tolists())
    return results


def test_nccl_is_given_each_ranks_piece_as_it_is_on_the_current_stream():
    for got, expected in on_ranks(2, step_from_shards):
        assert got == expected
