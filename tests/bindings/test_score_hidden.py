"""samedraw.score_hidden, with tiles so small that these layers take several."""

import pytest
import torch

from reference.gradients import SHAPE, float64_scores, layer, logits_of, loss_of, problem
from samedraw import KeptSets, score, score_hidden
from samedraw.scoring import chunks, native

VOCAB = 203  # The rows of `layer`'s weight.
ALL = "temperature", "top_n", "named_token_ids", "kept_token_ids"
NEWER = "temperature", "top_n", "own ids", "some sets", "entropy_over"


@pytest.fixture(autouse=True)
def _small_tiles(monkeypatch):
    for name, size in {"TILE_ROWS": 3, "TILE_COLUMNS": 64, "BACKWARD_ROWS": 6}.items():
        monkeypatch.setattr(chunks, name, size)


def assert_same(got, want):
    for a, b in zip(got, want, strict=True):
        assert a is b is None or torch.equal(a, b)


@pytest.mark.parametrize("names", [(), ALL[:3], ALL, NEWER], ids=str)
@pytest.mark.parametrize("softcap", [None, 2.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_it_gives_the_scores_of_the_logits_and_float64s_gradients(dtype, softcap, names):
    _, tokens, options = problem(VOCAB, dtype, names)
    hidden, weight, bias = parts = layer(dtype)
    got = score_hidden(hidden, weight, tokens, bias=bias, softcap=softcap, **options)
    want = score(logits_of(*parts, softcap), tokens, **options)
    # torch's tanh may round differently in its vector and scalar loops.
    torch.testing.assert_close(got, want) if softcap else assert_same(got, want)

    exact = [part.detach().double().requires_grad_() for part in parts]
    loss_of(
        float64_scores(logits_of(*exact, softcap), tokens, got.top_token_ids, **options)
    ).backward()
    for gradient, part in zip(torch.autograd.grad(loss_of(got), parts), exact, strict=True):
        error = (gradient - part.grad).norm() / part.grad.norm()
        assert error < 4 * torch.finfo(dtype).eps + 1e-6


def test_padding_rows_of_the_weight_are_not_tokens_and_get_no_gradient():
    _, tokens, _ = problem(VOCAB, torch.float32)
    hidden, weight, bias = layer(columns=VOCAB + 70)
    padded = score_hidden(hidden, weight, tokens, bias=bias, vocab_size=VOCAB)
    cut = score_hidden(hidden, weight[:VOCAB], tokens, bias=bias[:VOCAB])
    assert_same(padded, cut)
    assert_same(
        *(torch.autograd.grad(loss_of(one), [hidden, weight, bias]) for one in (padded, cut))
    )


def test_a_frozen_layer_costs_no_gradient_and_differentiable_false_gives_none():
    _, tokens, _ = problem(VOCAB, torch.float32)
    hidden, weight, _ = layer()
    (want,) = torch.autograd.grad(loss_of(score_hidden(hidden, weight, tokens)), hidden)
    loss_of(score_hidden(hidden, weight.detach(), tokens)).backward()
    assert torch.equal(hidden.grad, want)
    assert not score_hidden(hidden, weight, tokens, differentiable=False).logprobs.requires_grad


def test_autocast_gives_the_logits_its_dtype_and_the_gradients_their_own():
    _, tokens, _ = problem(VOCAB, torch.float32)
    hidden, weight, _ = layer()
    with torch.autocast("cpu", torch.bfloat16):
        got = score_hidden(hidden, weight, tokens)
        assert_same(got, score(logits_of(hidden, weight), tokens))
        loss_of(got).backward()
    low = layer(torch.bfloat16)[:2]
    gradients = torch.autograd.grad(loss_of(score_hidden(*low, tokens)), low)
    assert_same([hidden.grad, weight.grad], [gradient.float() for gradient in gradients])


@pytest.mark.parametrize("autocast", [False, True])
def test_logits_in_fp32_keep_what_bf16_would_round_away(autocast):
    hidden, weight = torch.ones(1, 2).bfloat16(), torch.tensor([[32, 0.125], [32, 0]]).bfloat16()
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        low = score_hidden(hidden, weight, [0])
        high = score_hidden(hidden, weight, [0], logits_dtype=torch.float32)
    assert low.logprobs.item() == pytest.approx(-0.6931, abs=5e-5)
    assert high.logprobs.item() == pytest.approx(-0.6326, abs=5e-5)


@pytest.mark.parametrize(
    ("dtypes", "logits_dtype"),
    [
        ((torch.bfloat16, torch.float32, torch.float32), None),
        ((torch.float32, torch.bfloat16, torch.float16), None),
        ((torch.float16, torch.bfloat16, torch.bfloat16), None),
        ((torch.bfloat16,) * 3, torch.float32),
    ],
    ids=str,
)
def test_any_mix_of_dtypes_gives_fp32s_results_and_rounds_each_gradient_once(dtypes, logits_dtype):
    _, tokens, options = problem(VOCAB, torch.float32, NEWER)
    wide = layer()
    mixed = [part.detach().to(to).requires_grad_() for part, to in zip(wide, dtypes, strict=True)]
    want = score_hidden(*wide[:2], tokens, bias=wide[2], **options)
    with torch.autocast("cpu", torch.bfloat16, enabled=logits_dtype is not None):
        got = score_hidden(*mixed[:2], tokens, bias=mixed[2], logits_dtype=logits_dtype, **options)
        loss_of(got).backward()
    assert_same(got, want)
    gradients = zip(torch.autograd.grad(loss_of(want), wide), dtypes, strict=True)
    assert_same([part.grad for part in mixed], [gradient.to(to) for gradient, to in gradients])


def test_an_fp32_head_is_made_a_tile_at_a_time(monkeypatch):
    sizes, to = [], torch.Tensor.to

    def recording(tensor, *arguments, **keywords):
        result = to(tensor, *arguments, **keywords)
        if (tensor.dtype, result.dtype) == (torch.bfloat16, torch.float32):
            sizes.append(len(tensor))
        return result

    hidden, weight, _ = layer(torch.bfloat16)
    tokens = problem(VOCAB, torch.float32)[1]
    monkeypatch.setattr(torch.Tensor, "to", recording)
    loss_of(score_hidden(hidden, weight, tokens, logits_dtype=torch.float32)).backward()
    assert max(sizes) == chunks.TILE_COLUMNS


@pytest.mark.parametrize("on_host", [True, False])
def test_a_nan_in_an_ignored_row_or_in_padding_reaches_nothing(on_host, monkeypatch):
    _, tokens, options = problem(VOCAB, torch.float32, NEWER)
    tokens[1, :3] = -100
    monkeypatch.setattr(native, "on_host", lambda _: on_host)

    def results(filling):
        hidden, weight, bias = parts = layer(columns=VOCAB + 5)
        with torch.no_grad():
            hidden[tokens == -100] = weight[VOCAB:] = bias[VOCAB:] = filling
        scores = score_hidden(
            hidden, weight, tokens, bias=bias, softcap=9.0, vocab_size=VOCAB, **options
        )
        return *scores, *torch.autograd.grad(loss_of(scores), parts)

    assert_same(results(torch.nan), results(1.0))


def test_tokens_on_the_host_need_no_wait_for_a_steps_kept_sets(monkeypatch):
    class OnDevice(torch.Tensor):
        def cpu(self):
            pytest.fail("this would wait for the device")

    def forward(layer, head, given, options):
        given = given._replace(kept_cut=given.kept_cut.as_subclass(OnDevice))
        return real(layer, head, given, options)

    real = chunks.forward
    monkeypatch.setattr(native, "on_host", lambda tensor: not isinstance(tensor, OnDevice))
    monkeypatch.setattr(chunks, "forward", forward)
    kept = KeptSets([0, 0, 0], [0, 1, 2, 3], torch.tensor([False, True, True]))
    got = score_hidden(torch.ones(3, 1), torch.ones(2, 1), [0, 0, -100], kept_token_ids=kept)
    torch.testing.assert_close(got.logprobs, torch.tensor([0, torch.nan, 0]), equal_nan=True)


def test_a_nan_in_a_scored_row_gives_nan():
    hidden, weight = torch.tensor([[torch.nan], [1]]), torch.ones(2, 1, requires_grad=True)
    scores = score_hidden(hidden, weight, [0, 0])
    scores.logprobs.sum().backward()
    assert scores.logprobs.isnan().tolist() == [True, False]
    assert weight.grad.isnan().all()
    assert score_hidden(hidden, weight, [0, 0], on_nan="mask").logprobs[0] == -torch.inf


@pytest.mark.parametrize("names", [ALL, NEWER], ids=str)
def test_it_compiles_as_one_graph(names):
    _, tokens, options = problem(VOCAB, torch.float32, names)
    hidden, weight, bias = parts = layer()
    compiled = torch.compile(score_hidden, fullgraph=True, backend="aot_eager")
    got, want = (
        scorer(
            hidden, weight, tokens, bias=bias, softcap=5.0, logits_dtype=torch.float16, **options
        )
        for scorer in (compiled, score_hidden)
    )
    assert_same(got, want)
    assert_same(*(torch.autograd.grad(loss_of(one), parts) for one in (got, want)))


def test_both_passes_multiply_the_same_tiles_and_none_for_ignored_rows(monkeypatch):
    shapes, linear = [], torch.ops.aten.linear

    def recording(hidden, weight, bias, out):
        shapes.append((hidden.tolist(), weight.data_ptr(), len(weight)))
        return linear(hidden, weight, bias, out=out)

    monkeypatch.setattr(torch.ops.aten, "linear", recording)
    loss_of(score_hidden(*layer()[:2], problem(VOCAB, torch.float32)[1])).backward()
    assert len(shapes) == 2 * 3 * 4  # 9 of the 10 rows are scored.
    assert sorted(shapes[:12]) == sorted(shapes[12:])
    shapes.clear()
    hidden, weight, _ = layer()
    loss_of(score_hidden(hidden, weight, torch.full(SHAPE, -100))).backward()
    assert not shapes
    assert not hidden.grad.any()
    assert not weight.grad.any()


def test_no_rows_give_zero_gradients():
    hidden, weight, _ = layer()
    loss_of(score_hidden(hidden[:0], weight, torch.zeros(0, SHAPE[1], dtype=torch.long))).backward()
    assert not weight.grad.any()


@pytest.mark.parametrize(
    "wrong",
    [
        {"hidden": [1.0]},
        {"hidden": torch.zeros(2, 4, dtype=torch.float64)},
        {"weight": torch.zeros(4, 6)},
        {"weight": torch.zeros(6, 4).double()},
        {"weight": torch.tensor(1.0)},
        {"logits_dtype": torch.float64},
        {"logits_dtype": "float32"},
        {"bias": torch.zeros(4)},
        {"softcap": 0},
        {"softcap": "30"},
        {"vocab_size": 7},
        {"vocab_size": 0},
        {"token_ids": [0, 6]},
        {"token_ids": [0]},
        {"top_n": -1},
    ],
    ids=str,
)
def test_a_bad_argument_is_refused_by_name(wrong):
    arguments = {"hidden": torch.zeros(2, 4), "weight": torch.zeros(6, 4), "token_ids": [0, 1]}
    with pytest.raises((ValueError, TypeError), match=next(iter(wrong))):
        score_hidden(**arguments | wrong)
