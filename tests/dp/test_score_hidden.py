"""score_hidden with a layer that is split over ranks: by tensor parallelism, and by FSDP2."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from dp.processes import on_ranks
from reference.gradients import float64_scores, layer, logits_of, loss_of, problem
from samedraw import dp, score, score_hidden
from samedraw.scoring import chunks

VOCAB = 203
NAMES = "temperature", "top_n", "own ids", "some sets", "entropy_over"
assert_near = partial(torch.testing.assert_close, rtol=1e-5, atol=1e-5, check_dtype=False)


def own_rows(rank, ends):
    """The whole layer with NaN as padding, and this rank's part of it."""
    hidden, weight, bias = whole = layer(columns=ends[-1])
    with torch.no_grad():
        weight[VOCAB:] = bias[VOCAB:] = torch.nan
    rows = slice(*ends[rank : rank + 2])
    own = [part.detach().clone().requires_grad_() for part in (hidden, weight[rows], bias[rows])]
    return whole, own, rows


def check_a_split_layer(rank, ends):
    chunks.TILE_ROWS, chunks.TILE_COLUMNS, chunks.BACKWARD_ROWS = 3, 64, 6
    whole, own, rows = own_rows(rank, ends)
    for names in (), NAMES:
        _, tokens, options = problem(VOCAB, torch.float32, names)
        shared = {"vocab_size": VOCAB, **options}
        want = score_hidden(*whole[:2], tokens, bias=whole[2], **shared)
        got = dp.score_hidden(*own[:2], tokens, bias=own[2], **shared)
        torch.testing.assert_close(got, want, rtol=0, atol=0)

        exact = [part.detach().double().requires_grad_() for part in whole]
        logits = logits_of(exact[0], exact[1][:VOCAB], exact[2][:VOCAB])
        loss_of(float64_scores(logits, tokens, want.top_token_ids, **options)).backward()
        gradients = exact[0].grad, exact[1].grad[rows], exact[2].grad[rows]
        assert_near(torch.autograd.grad(loss_of(got), own), gradients)

        alone = dp.score_hidden(*own[:2], tokens, bias=own[2], reduce_hidden_grad=False, **shared)
        (term,) = torch.autograd.grad(loss_of(alone), own[0])
        dist.all_reduce(term)
        assert_near(term, gradients[0])
    return True


@pytest.mark.parametrize("ends", [(0, 104, 208), (0, 0, 150, 210, 220)], ids=str)
def test_a_split_layer_gives_the_whole_layers_scores_and_float64s_gradients(ends):
    assert all(on_ranks(len(ends) - 1, check_a_split_layer, ends))


def check_compiled_calls(rank):
    _, own, _ = own_rows(rank, (0, 104, 208))
    _, tokens, options = problem(VOCAB, torch.float32, NAMES)

    def both(hidden, weight, group):
        shared = {"vocab_size": VOCAB, "group": group, **options}
        first = dp.score_hidden(hidden, weight, tokens, **shared)
        return first, dp.score(hidden @ weight.nan_to_num().T, tokens, **shared)

    def results(function, group):
        first, second = function(*own[:2], group)
        return first, second, torch.autograd.grad(loss_of(first) + loss_of(second), own[:2])

    compiled = torch.compile(both, fullgraph=True, backend="aot_eager")
    for group in None, dist.group.WORLD, dp.Group():
        assert_near(results(compiled, group), results(both, group))
    return True


def test_both_calls_compile_as_one_graph():
    assert all(on_ranks(2, check_compiled_calls))


def check_faults(rank):
    chunks.TILE_ROWS = 1
    arguments = {
        "hidden": torch.ones(2, 4, requires_grad=True),
        "weight": torch.ones(3, 4),
        "token_ids": [0, 0],
        "vocab_size": 6,
        "group": dp.Group(),
    }
    wrong = {
        "which token_ids are -100": {"token_ids": [0, -100 * rank]},
        "disagree on token_ids": {"token_ids": [0, rank]},
        "the gradient of hidden": {"reduce_hidden_grad": rank == 0},
        "softcap": {"softcap": 1 + rank},
        "6 columns on all ranks together": {"vocab_size": 7},
        "weight must have shape": {"weight": torch.ones(3, 4 + rank)},
    }
    for cause, changes in wrong.items():
        with pytest.raises(ValueError, match=cause):
            dp.score_hidden(**arguments | changes)
    arguments["weight"][0] = [1, torch.nan][rank]
    return dp.score_hidden(**arguments).logprobs.isnan().tolist()


def test_a_fault_on_one_rank_reaches_all():
    assert on_ranks(2, check_faults) == [[True, True]] * 2


class Policy(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = torch.nn.Linear(4, 8), torch.nn.Linear(8, 21)

    def forward(self, inputs, tokens):
        return score_hidden(self.body(inputs), self.head.weight, tokens, bias=self.head.bias)


def check_fsdp(rank):
    torch.manual_seed(0)
    mesh, whole = DeviceMesh("cpu", [0, 1]), Policy()
    inputs, tokens = torch.randn(2, 5, 4), torch.randint(21, (2, 5))
    sharded = fully_shard(copy.deepcopy(whole), mesh=mesh, reshard_after_forward=True)
    whole(inputs, tokens).logprobs.mean().backward()
    sharded(inputs[rank], tokens[rank]).logprobs.mean().backward()
    for got, want in zip(sharded.parameters(), whole.parameters(), strict=True):
        assert_near(got.grad.full_tensor(), want.grad)

    # Outside that forward, nothing would add up the ranks' gradients.
    replicated = DTensor.from_local(whole.head.weight, mesh, [Replicate()])
    for weight in sharded.head.weight, replicated:
        with pytest.raises(TypeError, match=r"inside the forward.*dp\.score_hidden") as error:
            score_hidden(torch.ones(5, 8), weight, tokens[rank])
        assert "full_tensor" not in str(error.value)
    with pytest.raises(TypeError, match=r"to_local\(\) to dp\.score"):
        score(DTensor.from_local(torch.ones(5, 8), mesh, [Shard(1)]), tokens[rank])

    # Each rank has a term of a sum here, so to_local() would score the wrong values.
    terms = DTensor.from_local(torch.ones(5, 8), mesh, [Partial()])
    for call in partial(score, terms), partial(score_hidden, terms, whole.head.weight):
        with pytest.raises(TypeError, match=r"redistribute it to Replicate\(\)") as error:
            call(tokens[rank])
        assert "to_local" not in str(error.value)
    return True


def test_under_fsdp2_each_ranks_own_batch_adds_to_the_gradient():
    assert all(on_ranks(2, check_fsdp))
