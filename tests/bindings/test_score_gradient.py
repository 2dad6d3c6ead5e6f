"""The gradient of samedraw.score, against float64 autograd."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from reference.gradients import assert_near, float64_scores, loss_of, problem
from samedraw import _C, KeptSets, SamplingParams, sample, score, score_hidden
from samedraw.scoring import native

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
OPTIONS = {
    "plain": (),
    "temperature": ("temperature",),
    "kept sets": ("temperature", "kept_token_ids"),
    "top and named": ("temperature", "top_n", "named_token_ids"),
    "all within kept sets": ("temperature", "top_n", "named_token_ids", "kept_token_ids"),
    "raw logits": ("temperature", "top_n", "named_token_ids", "raw_logits"),
    "own ids": ("temperature", "own ids"),
    "some sets": ("top_n", "own ids", "some sets"),
    "the vocabulary's entropy": ("temperature", "top_n", "own ids", "some sets", "entropy_over"),
    "and raw logits": ("temperature", "own ids", "kept_token_ids", "entropy_over", "raw_logits"),
}


def gradient(logits, *arguments, scorer=score, **options):
    logits = logits.detach().requires_grad_()
    loss_of(scorer(logits, *arguments, **options)).backward()
    return logits.grad


def same_bits(got, want):
    pairs = [(a, b) for a, b in zip(got, want, strict=True) if a is not None or b is not None]
    return all(torch.equal(a.detach().view(torch.int32), b.view(torch.int32)) for a, b in pairs)


@pytest.mark.parametrize("names", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("vocab_size", [7, 129, 20_011])
def test_the_gradient_is_float64s_and_the_results_are_those_of_plain_score(
    vocab_size, dtype, names
):
    logits, tokens, options = problem(vocab_size, dtype, names)
    plain = score(logits, tokens, **options)
    assert same_bits(score(logits.requires_grad_(), tokens, differentiable=True, **options), plain)
    exact = logits.detach().double().requires_grad_()
    want = float64_scores(exact, tokens, plain.top_token_ids, **options)
    for name in "logprobs", "entropy", "top_logprobs", "named_logprobs":
        got, value = getattr(plain, name), getattr(want, name)
        torch.testing.assert_close(got, value, rtol=1e-6, atol=1e-5, check_dtype=False)
    loss_of(want).backward()
    assert_near(gradient(logits, tokens, **options), exact.grad)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_instruction_set_gives_the_same_gradient(dtype):
    logits, tokens, options = problem(1003, dtype, ["temperature"])
    before, gradients = _C.active_isa(), []
    try:
        for isa in _C.supported_isas():
            _C.set_isa(isa)
            gradients.append(gradient(logits, tokens, **options))
    finally:
        _C.set_isa(before)
    assert all(torch.equal(one, gradients[0]) for one in gradients)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_a_half_precision_gradient_is_the_fp32_one_rounded_once(dtype):
    logits, tokens, _ = problem(1003, dtype)
    # From below the least subnormal fp16 to above the largest.
    weights = torch.logspace(-9, 6, tokens.numel()).view_as(tokens)

    def weighted(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(score(x, tokens, differentiable=True).logprobs, x, weights)[0]

    assert torch.equal(weighted(logits), weighted(logits.float()).to(dtype))


def test_a_likely_tokens_small_gradient_survives_in_bf16():
    logits = torch.tensor([[8.0, 0]]).bfloat16().requires_grad_()
    score(logits, [0], top_n=1, differentiable=True).top_logprobs.sum().backward()
    assert logits.grad.tolist()[0] == pytest.approx([3.3535e-4, -3.3535e-4], rel=0.01)


def test_rows_and_tokens_that_have_no_gradient_get_0_whatever_comes_back():
    inf, nan = torch.inf, torch.nan
    rows = [[1, 2, 3], [nan, nan, -inf], [inf, 0, inf], [0, -inf, 0], [0, nan, 0]]
    logits = torch.tensor(rows).requires_grad_()
    scores = score(logits, [-100, 0, 0, 1, 0], on_nan="mask")
    scores.logprobs.backward(torch.tensor([nan, nan, nan, nan, 1]))
    assert logits.grad.tolist() == [[0, 0, 0]] * 4 + [[0.5, 0, -0.5]]


@pytest.mark.parametrize("kept", [None, [[1, 2]] * 4])
def test_a_row_with_nan_has_nan_throughout_its_gradient_unless_it_is_ignored(kept):
    nan = torch.nan
    rows = [[nan, 1, 0, 0], [nan] * 4, [nan] * 4, [-torch.inf, 0, 0, nan]]
    logits = torch.tensor(rows).requires_grad_()
    score(logits, [1, 1, -100, 1], kept_token_ids=kept, vocab_size=3).logprobs.sum().backward()
    want = torch.tensor([[nan, nan, nan, 0]] * 2 + [[0, 0, 0, 0], [0, 0.5, -0.5, 0]])
    torch.testing.assert_close(logits.grad, want, equal_nan=True)


def test_the_vocabularys_entropy_has_a_gradient_even_if_the_kept_set_has_none():
    logits = torch.tensor([[-torch.inf, 1, 0], [0, 1, torch.inf]]).requires_grad_()
    scores = score(logits, [0, 0], kept_token_ids=[[0], [0, 1]], entropy_over="vocabulary")
    (got,) = torch.autograd.grad(scores.entropy.sum(), logits)
    assert torch.equal(got, torch.autograd.grad(score(logits, [0, 0]).entropy.sum(), logits)[0])
    assert got.any(1).tolist() == [True, False]


def test_by_default_there_is_a_gradient_exactly_when_torch_would_have_one():
    logits = torch.zeros(1, 2, requires_grad=True)
    (score(logits, [0]).logprobs.sum() + 0 * logits.sum()).backward()
    assert logits.grad.tolist() == [[0.5, -0.5]]
    assert not score(logits, [0], differentiable=False).logprobs.requires_grad
    assert not score(logits.detach(), [0]).logprobs.requires_grad
    with torch.no_grad():
        assert not score(logits, [0]).logprobs.requires_grad


def test_padding_columns_and_rows_outside_a_view_get_0():
    logits, tokens, _ = problem(40, torch.float32)
    whole = logits.clone().requires_grad_()
    tokens = tokens[:, 1:].clamp(max=36)
    loss_of(score(whole[:, :-1], tokens, vocab_size=37, differentiable=True)).backward()
    assert torch.equal(whole.grad[:, :-1, :37], gradient(logits[:, :-1, :37].contiguous(), tokens))
    assert not whole.grad[:, -1].any()
    assert not whole.grad[..., 37:].any()


def test_a_rollouts_kept_sets_give_its_bits_and_a_gradient_inside_them_alone():
    logits = problem(1000, torch.bfloat16)[0][0].requires_grad_()
    params = SamplingParams(
        temperature=0.8, top_k=4, logprobs_mode="processed_logprobs", return_sampling_mask=True
    )
    out = sample(logits.detach(), params)
    options = {"temperature": 0.8, "kept_token_ids": out.kept_tensors, "differentiable": True}
    logprobs = score(logits, out.sampled_token_ids[:, 0], **options).logprobs
    assert same_bits([logprobs], [out.logprobs_tensors.logprobs[:, 0]])
    logprobs.sum().backward()
    kept = [sorted(entries[0].kept_token_ids) for entries in out.tolists().logprobs]
    assert [row.nonzero()[:, 0].tolist() for row in logits.grad] == kept


@pytest.mark.parametrize("compiled", [False, True])
def test_a_rollout_in_inference_mode_can_be_scored_with_a_gradient(compiled):
    scorer = torch.compile(score, fullgraph=True, backend="aot_eager") if compiled else score
    logits = problem(1000, torch.float32)[0][0]
    with torch.inference_mode():
        out = sample(logits, SamplingParams(top_k=4, return_sampling_mask=True))
        tokens, kept = out.sampled_token_ids[:, 0], out.kept_tensors
        padded = kept.token_ids[: 4 * len(logits)].view(-1, 4)
    want = gradient(logits, tokens.tolist(), kept_token_ids=padded.tolist())
    for sets in kept, padded:
        assert torch.equal(gradient(logits, tokens, scorer=scorer, kept_token_ids=sets), want)
    torch.compiler.reset()


@pytest.mark.parametrize("kept", [5, [1, 2], [[1], 2]], ids=str)
def test_kept_ids_that_are_not_in_sets_are_refused_by_name(kept):
    with pytest.raises(TypeError, match="kept_token_ids must hold a list of ids for each token"):
        score(torch.zeros(2, 4), [1, 2], kept_token_ids=kept)


def test_only_a_few_numbers_a_row_are_saved_beside_the_logits():
    logits, tokens, _ = problem(1000, torch.bfloat16)
    held = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: held.append(x) or x, lambda x: x):
        score(logits.requires_grad_(), tokens, differentiable=True)
    others = [tensor for tensor in held if tensor.data_ptr() != logits.data_ptr()]
    assert sum(tensor.nbytes for tensor in others) == 32 * tokens.numel()


@pytest.mark.parametrize("reentrant", [False, True])
def test_it_works_under_checkpointing_and_autocast(reentrant):
    hidden = torch.randn(6, 8, generator=torch.Generator().manual_seed(0)).requires_grad_()
    head = torch.nn.Linear(8, 50)

    def forward(x):
        return loss_of(score(head(x), torch.arange(6), temperature=0.7, differentiable=True))

    with torch.autocast("cpu", torch.bfloat16):
        plain, again = forward(hidden), checkpoint(forward, hidden, use_reentrant=reentrant)
    again.backward()
    assert plain.dtype == torch.float32
    assert torch.equal(torch.autograd.grad(plain, hidden)[0], hidden.grad)


@pytest.mark.parametrize("dynamic", [False, True])
def test_it_compiles_as_one_graph(dynamic):
    compiled = torch.compile(score, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for names in (
        OPTIONS["plain"],
        OPTIONS["all within kept sets"],
        OPTIONS["the vocabulary's entropy"],
    ):
        logits, tokens, options = problem(129, torch.bfloat16, names)
        assert same_bits(compiled(logits, tokens, **options), score(logits, tokens, **options))
        got = gradient(logits, tokens, scorer=compiled, **options)
        assert torch.equal(got, gradient(logits, tokens, **options))
    torch.compiler.reset()


def test_compiled_it_takes_named_ids_as_a_tensor_and_sets_with_lengths():
    def scores(logits, named, ids, lengths):
        kept = KeptSets.from_lengths(ids, lengths)
        return score(logits, torch.tensor([1, 1]), named_token_ids=named, kept_token_ids=kept)

    given = [*map(torch.tensor, ([[2.0, 1, 0, -1]] * 2, [3, 0], [0, 1], [2, 0]))]
    compiled = torch.compile(scores, fullgraph=True, backend="aot_eager")
    assert same_bits(compiled(*given), scores(*given))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_forward_mode_is_refused_and_make_fx_is_right():
    def logprobs(logits):
        return score(logits, [1]).logprobs

    first, second = torch.zeros(1, 3), torch.tensor([[2.0, 1, 0]])
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(first, second)
        with pytest.raises(NotImplementedError, match="logits has a forward-mode tangent"):
            logprobs(dual)
        with pytest.raises(NotImplementedError, match="hidden has a forward-mode tangent"):
            score_hidden(dual, torch.eye(3), [1])

    def slope(logits):
        return torch.func.jvp(logprobs, (logits,), (second,))

    for way in slope, torch.compile(slope, backend="aot_eager"):
        with pytest.raises(NotImplementedError, match="forward-mode"):
            way(first)
    assert torch.equal(make_fx(logprobs)(first)(second), logprobs(second))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="torch 2.16 has no torch.jit.trace")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_jit_tracing_is_refused():
    with pytest.raises(RuntimeError, match=r"torch\.jit\.trace cannot record"):
        torch.jit.trace(lambda logits: score(logits, [1]).logprobs, torch.zeros(1, 3))


def test_the_operator_keeps_torchs_rules():
    logits, tokens, options = problem(129, torch.bfloat16, ["kept_token_ids"])
    kept = options["kept_token_ids"]
    offsets = torch.arange(tokens.numel() + 1) * kept.shape[-1]
    named, cut = kept.flatten(0, 1), torch.zeros(tokens.numel()).bool()
    given = tokens.flatten(), None, named, kept.flatten(), offsets, cut
    arguments = logits.requires_grad_(), *given, 2, False, 129, "vocabulary", "fail", True, None
    checks = "test_schema", "test_autograd_registration", "test_faketensor"
    results = torch.library.opcheck(torch.ops.samedraw.score, arguments, test_utils=checks)
    assert set(results.values()) == {"SUCCESS"}


def test_a_collectives_result_gets_its_gradient():
    logits, tokens, _ = problem(40, torch.float32)
    wrapped = AsyncCollectiveTensor(logits.clone())
    assert torch.equal(gradient(wrapped, tokens), gradient(logits, tokens))


def test_no_rows_give_empty_results():
    logits = torch.zeros(0, 3, 5, requires_grad=True)
    tokens = torch.zeros(0, 3, dtype=torch.long)
    scores = score(logits, tokens, top_n=2, named_token_ids=[1], differentiable=True)
    assert scores.named_logprobs.shape == (0, 3, 1)
    assert torch.autograd.grad(loss_of(scores), logits)[0].shape == logits.shape


def test_what_would_get_no_gradient_is_refused():
    logits = torch.zeros(1, 3, requires_grad=True)
    with pytest.raises(ValueError, match="temperature requires a gradient"):
        score(logits.detach(), [0], temperature=torch.ones(1, requires_grad=True))
    logprobs = score(logits, [0], differentiable=True).logprobs
    (first,) = torch.autograd.grad(logprobs, logits, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        first.sum().backward()


def kept_sets(ids=(0, 1, 1, 2), offsets=(0, 2, 4), cut=(False, False)):
    return KeptSets(*map(torch.tensor, (ids, offsets, cut)))


BAD_SECOND_ROWS = [
    {"token_ids": torch.tensor([0, 3])},
    {"token_ids": torch.tensor([0, -1])},
    {"token_ids": torch.tensor([0, 2**32])},
    {"temperature": torch.tensor([1, -1.0])},
    {"temperature": torch.tensor([1, torch.nan])},
    {"temperature": torch.tensor([1, 1e39], dtype=torch.float64)},
    {"named_token_ids": torch.tensor([[0, -1], [1, 3]])},
    {"named_token_ids": torch.tensor([[0, -1], [1, -2]])},
    {"kept_token_ids": torch.tensor([[0, 1], [1, 3]])},
    {"kept_token_ids": torch.tensor([[0, 1], [1, -2]])},
    {"kept_token_ids": kept_sets(offsets=(0, 2, 5))},
    {"kept_token_ids": kept_sets(offsets=(0, 2, 1))},
    {"kept_token_ids": kept_sets(cut=(False, True))},
    {"kept_token_ids": kept_sets(offsets=(0, 2, 2), cut=(False, True))},
]


@pytest.mark.parametrize("bad", BAD_SECOND_ROWS, ids=str)
def test_a_bad_value_is_refused_on_the_host_and_gives_its_row_nan_on_a_device(bad, monkeypatch):
    logits = torch.zeros(2, 3, requires_grad=True)
    arguments = {"token_ids": torch.tensor([0, 1]), "differentiable": True} | bad
    with pytest.raises(ValueError, match=next(iter(bad))):
        score(logits, **arguments)
    monkeypatch.setattr(native, "on_host", lambda _: False)
    scores = score(logits, **arguments)
    scores.logprobs.sum().backward()
    for values in scores.logprobs, scores.entropy, logits.grad.sum(1):
        assert values.isnan().tolist() == [False, True]
