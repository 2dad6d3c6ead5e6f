"""The kernels give the CPU's scores and gradients, from ids that stay on the device."""

import pytest
import torch

from cuda.conftest import load_harness, on_harness
from dp.processes import on_ranks
from reference.gradients import (
    awkward_problem,
    problem,
    results_and_gradient,
    split_problems,
)
from samedraw import dp, score, score_hidden
from samedraw.scoring import native

EVERY = "temperature", "top_n", "named_token_ids"


def moved(options, device):
    return {k: v.to(device) if torch.is_tensor(v) else v for k, v in options.items()}


@pytest.fixture
def _unchecked(monkeypatch):
    """An emulated GPU's tensors are on the host, where they would be checked."""
    monkeypatch.setattr(native, "on_host", lambda _: False)


@pytest.mark.parametrize(
    ("vocab_size", "dtype", "names"),
    [
        (16_400, torch.bfloat16, ()),
        (16_411, torch.float16, (*EVERY, "on_nan")),
        (16_411, torch.bfloat16, ("temperature", "own ids", "some sets", "entropy_over", "on_nan")),
        (1003, torch.float16, ("own ids", "some sets", "entropy_over")),
        (1003, torch.bfloat16, ("own ids",)),
        (1003, torch.float32, (*EVERY, "raw_logits")),
        (16_411, torch.bfloat16, (*EVERY, "kept_token_ids")),
        (7, torch.bfloat16, EVERY),
    ],
    ids=str,
)
def test_the_gradient_is_the_cpus(kernels, vocab_size, dtype, names):
    logits, tokens, options = awkward_problem(vocab_size, dtype, names)
    # With padding on both sides, the rows of the logits and of the gradient are aligned unalike.
    padded = torch.nn.functional.pad(logits, (1, 4))
    weights = torch.logspace(-8, 5, tokens.numel()).view_as(tokens)

    def run(device):
        given = tokens.to(device)
        results = []
        for view in logits.to(device), padded.to(device)[..., 1:]:
            view.requires_grad_()
            keywords = moved(options, device) | {"vocab_size": vocab_size, "differentiable": True}
            scores = score(view, given, **keywords)
            # Gradients that come back as ones do not depend on the device's own arithmetic.
            parts = [part for part in scores if part is not None and part.requires_grad]
            back = [weights.to(device), *map(torch.ones_like, parts[1:])]
            results += [*parts, *torch.autograd.grad(parts, view, back)]
        return [part.detach().cpu().float().view(torch.int32) for part in results]

    with kernels() as device:
        got = run(device)
    assert all(map(torch.equal, got, run("cpu")))


@pytest.mark.usefixtures("_unchecked")
def test_bad_values_on_the_device_give_their_own_rows_nan(kernels):
    tokens = torch.tensor([1, 300, -1, 1, 1, -100])
    temperature = torch.tensor([1, 1, 1, -1, 1, -1.0])
    kept = torch.tensor([[0, 1]] * 4 + [[1, 300]] * 2)
    with kernels() as device:
        for sets, last in (None, False), (kept.to(device), True):
            logits = torch.zeros(6, 300, device=device, requires_grad=True)
            options = {"temperature": temperature.to(device), "kept_token_ids": sets}
            logprobs = score(logits, tokens.to(device), differentiable=True, **options).logprobs
            logprobs.sum().backward()
            for values in logprobs, logits.grad.sum(1):
                assert values.isnan().tolist() == [False, True, True, True, last, False]


@pytest.mark.usefixtures("_unchecked")
def test_a_bad_named_id_on_the_device_gives_its_own_row_nan(kernels):
    named = torch.tensor([[299, -1], [0, 300], [-2, 0], [300, 300]])
    with kernels() as device:
        logits = torch.zeros(4, 300, device=device, requires_grad=True)
        tokens = torch.tensor([1, 1, 1, -100], device=device)
        values = score(logits, tokens, named_token_ids=named.to(device)).named_logprobs.sum(1)
        values.sum().backward()
    for sums in values, logits.grad.sum(1):
        assert sums.isnan().tolist() == [False, True, True, False]


def shard_differences(rank, engine):
    problems = split_problems(rank, 2, [1203])
    want = {
        name: results_and_gradient(score, logits, tokens, columns, **options)
        for name, (columns, logits, tokens, options) in problems.items()
    }
    with on_harness(rank, engine):
        group = dp.Group()
        return [
            name
            for name, (columns, logits, tokens, options) in problems.items()
            if results_and_gradient(dp.score, logits[..., columns], tokens, group=group, **options)
            != want[name]
        ]


@pytest.mark.parametrize("engine", ["harness", "sass"])
def test_shards_give_the_cpus_whole_rows(engine):
    load_harness(engine)
    assert on_ranks(2, shard_differences, engine) == [[], []]


@pytest.mark.gpu
@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("compiled", [False, True])
def test_neither_pass_waits_for_the_gpu(compiled):
    """`score_hidden` must know on the host which tokens are ignored, so it gets them there."""
    _, on_host, options = problem(1003, torch.bfloat16, (*EVERY, "kept_token_ids"))
    tokens, options = on_host.cuda(), moved(options, "cuda")
    hidden = torch.randn(*tokens.shape, 64, device="cuda", requires_grad=True)
    weight = torch.randn(1003, 64, device="cuda", requires_grad=True)

    def both():
        first = score(hidden @ weight.T, tokens, differentiable=True, **options)
        return first.logprobs + score_hidden(hidden, weight, on_host, **options).entropy

    forward = torch.compile(both, fullgraph=True) if compiled else both
    forward().sum().backward()
    torch.cuda._sleep(2**31 - 1)
    reached = torch.cuda.current_stream().record_event()
    forward().sum().backward()
    assert not reached.query()
