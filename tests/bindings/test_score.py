"""samedraw.score, for trainers and evaluators."""

import inspect
import pickle
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from reference.compare import assert_close
from reference.edits import read
from reference.row import Stage
from reference.scenarios import SHAPES
from samedraw import KeptSets, SamplingParams, dp, sample, score, score_hidden

NAMED = [4, 0, 2]


def rows_of_every_shape(vocab_size, dtype=torch.bfloat16):
    rng = np.random.default_rng(vocab_size)
    logits = torch.from_numpy(np.array([shape(rng, vocab_size) for shape in SHAPES.values()]))
    logits[:, 3] = 0.5  # No row is empty.
    return logits.to(dtype)


def assert_same_bits(a, b):
    assert torch.equal(a.flatten().view(torch.int32), b.flatten().view(torch.int32))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("vocab_size", [5, 129, 20_011])
@pytest.mark.parametrize("temperature", [None, 0.7])
def test_scores_match_float64(vocab_size, dtype, temperature):
    logits = rows_of_every_shape(vocab_size, dtype)
    tokens = torch.arange(len(logits)) * 37 % vocab_size
    asked = {"top_n": 3, "named_token_ids": NAMED, "on_nan": "mask"}
    got = score(logits, tokens, temperature=temperature, **asked)
    for i, token in enumerate(tokens):
        stage = Stage(read(logits[i].float().numpy()), float(np.float32(temperature or 1)))
        top = stage.top(3)
        assert_close(got.logprobs[i], stage.values[token])
        assert got.ranks[i] == stage.rank(token)
        assert_close(got.entropy[i], stage.entropy())
        assert got.top_token_ids[i, : len(top)].tolist() == list(top)
        assert_close(got.top_logprobs[i], [*stage.values[top], *[-np.inf] * (3 - len(top))])
        assert_close(got.named_logprobs[i], stage.values[NAMED])


@pytest.mark.parametrize("vocab_size", [17, 1000, 20_011])
@pytest.mark.parametrize(
    ("params", "keywords"),
    [
        ({"temperature": 0.7, "top_k": 5}, {}),
        ({"logprobs_mode": "raw_logits"}, {"raw_logits": True}),
        ({"logprobs_mode": "tempered_logprobs", "temperature": 0.7}, {"temperature": 0.7}),
        ({"logprobs_mode": "tempered_logprobs", "temperature": 0}, {"temperature": 0}),
        ({"logprobs_mode": "processed_logprobs", "top_k": 5}, {}),
        ({"logprobs_mode": "processed_logprobs", "min_p": 0.01}, {}),
        ({"logprobs_mode": "processed_logprobs", "typical_p": 0.6}, {}),
        (
            {"logprobs_mode": "processed_logprobs", "temperature": 3, "top_p": 0.9},
            {"temperature": 3},
        ),
    ],
    ids=str,
)
def test_rescoring_a_rollout_gives_the_samplers_bits(params, keywords, vocab_size):
    logits = rows_of_every_shape(vocab_size)
    asked = {"logprobs": 3, "logprob_token_ids": NAMED, "return_entropy": True}
    kept = {"return_sampling_mask": True, "max_kept_tokens": vocab_size}
    request = SamplingParams(seed=1, **params, **asked, **kept)
    out = sample(logits, request, [[0]] * len(logits), on_nan="mask")
    if params.get("logprobs_mode") == "processed_logprobs":
        keywords = keywords | {"kept_token_ids": out.kept_tensors}
    keywords = keywords | {"top_n": 3, "named_token_ids": NAMED, "on_nan": "mask"}
    got = score(logits, out.sampled_token_ids[:, 0], **keywords)
    ids, values, ranks = out.logprobs_tensors
    assert_same_bits(got.logprobs, values[:, 0].contiguous())
    assert_same_bits(got.top_logprobs, values[:, 1:].contiguous())
    assert_same_bits(got.named_logprobs, out.named_tensors.logprobs)
    assert_same_bits(got.entropy, out.entropy)
    assert got.top_token_ids.tolist() == ids[:, 1:].tolist()
    assert got.ranks.tolist() == ranks.tolist()


ROW = torch.tensor([[2.0, 1, 0, -1]])


def assert_rounds_to(values, want):
    torch.testing.assert_close(values, torch.tensor(want), rtol=0, atol=5e-5, equal_nan=True)


@pytest.mark.parametrize(
    "named",
    [
        torch.tensor([[3, 0, -1], [2, -1, -1], [-100, 9, 1]]),
        np.array([[3, 0, -1], [2, -1, -1], [0, 0, 0]], np.int16),
        [[3, 0, -1], [2], None],
    ],
)
def test_each_token_may_name_its_own_ids_and_padding_and_ignored_rows_give_0(named):
    got = score(ROW.expand(3, -1), [1, 1, -100], named_token_ids=named).named_logprobs
    assert_rounds_to(got, [[-3.4402, -0.4402, 0], [-2.4402, 0, 0], [0, 0, 0]])


def test_one_list_of_named_ids_serves_every_row_in_the_same_way():
    got = score(ROW.expand(2, -1), [1, -100], named_token_ids=iter([3, 0, -1])).named_logprobs
    assert_rounds_to(got, [[-3.4402, -0.4402, 0], [0, 0, 0]])


@pytest.mark.parametrize(
    "kept",
    [
        [[0, 1], None],
        [[0, 1], []],
        torch.tensor([[0, 1], [-1, -1]]),
        KeptSets.from_lengths([0, 1], [2, 0]),
    ],
)
def test_a_token_with_no_kept_set_is_scored_over_the_whole_vocabulary(kept):
    logits = ROW.expand(2, -1)
    got = score(logits, [1, 1], kept_token_ids=kept)
    assert_rounds_to(got.logprobs, [-1.3133, -1.4402])
    assert_rounds_to(got.entropy, [0.5822, 0.9475])
    whole = score(logits, [1, 1], kept_token_ids=kept, entropy_over="vocabulary")
    assert_same_bits(whole.logprobs, got.logprobs)
    assert_same_bits(whole.entropy, score(logits, [1, 1]).entropy)


@pytest.mark.parametrize("vocab_size", [5, 20_011])
def test_the_vocabularys_entropy_has_the_bits_that_it_has_with_no_sets(vocab_size):
    logits = rows_of_every_shape(vocab_size)
    tokens, options = [3] * len(logits), {"temperature": 0.7, "on_nan": "mask"}
    got = score(
        logits, tokens, kept_token_ids=[[0, 3]] * len(logits), entropy_over="vocabulary", **options
    )
    assert_same_bits(got.entropy, score(logits, tokens, **options).entropy)


def test_a_step_of_filtered_and_unfiltered_requests_is_scored_from_its_own_kept_sets():
    whole = SamplingParams(logprobs=0, logprobs_mode="processed_logprobs")
    logits = ROW.expand(3, -1)
    out = sample(logits, [whole, whole.replace(top_k=2, return_sampling_mask=True), whole])
    got = score(logits, out.sampled_token_ids[:, 0], kept_token_ids=out.kept_tensors)
    assert_same_bits(got.logprobs, out.logprobs_tensors.logprobs[:, 0].contiguous())


def test_the_room_after_the_last_kept_set_is_never_read():
    room = torch.ones(1, dtype=torch.int64).expand(2**40)  # No copy or scan of this could end.
    logits = ROW.clone().requires_grad_()
    got = score(logits, [1], kept_token_ids=KeptSets(room, torch.tensor([0, 1])))
    got.entropy.backward()
    assert got.logprobs.item() == 0


@pytest.mark.parametrize("kept", [None, [[1, 2], None, [1, 2]]])
def test_a_row_with_nan_scores_nan_unless_nans_are_masked(kept):
    nan = torch.nan
    logits = torch.tensor([[nan, 1, 0, 0], [-torch.inf, 1, 0, nan], [nan, 1, 0, 0]])
    options = {"top_n": 1, "named_token_ids": [2, -1], "kept_token_ids": kept, "vocab_size": 3}
    got = score(logits, [1, 1, -100], **options)
    assert_rounds_to(got.logprobs, [nan, -0.3133, 0])
    assert_rounds_to(got.entropy, [nan, 0.5822, 0])
    assert_rounds_to(got.top_logprobs[:2, 0], [nan, -0.3133])
    assert_rounds_to(got.named_logprobs, [[nan, 0], [-1.3133, 0], [0, 0]])
    masked = score(logits, [1, 1, -100], on_nan="mask", **options)
    assert_rounds_to(masked.logprobs, [-0.3133, -0.3133, 0])


def test_kept_sets_may_be_lists_in_any_order():
    got = score(torch.zeros(2, 6), torch.tensor([4, 0]), kept_token_ids=[[4, 1, 5], [2]])
    assert_close(got.logprobs, [-np.log(3), -np.inf])
    assert got.ranks.tolist() == [3, 6]


def test_a_kept_set_that_overflowed_is_refused():
    params = SamplingParams(return_sampling_mask=True, max_kept_tokens=2)
    out = sample(torch.zeros(1, 6), params)
    with pytest.raises(ValueError, match="max_kept_tokens"):
        score(torch.zeros(1, 6), out.sampled_token_ids[:, 0], kept_token_ids=out.kept_tensors)


def test_a_cut_set_is_refused_as_a_list_too_even_after_pickling():
    logits = torch.zeros(1, 8192)
    params = SamplingParams(top_p=0.95, return_sampling_mask=True, max_kept_tokens=4096)
    lists = sample(logits, params).tolists()
    (entry,) = pickle.loads(pickle.dumps(lists)).logprobs[0]
    assert entry.kept_token_ids == list(range(4096))
    with pytest.raises(ValueError, match="token 0 was cut at max_kept_tokens"):
        score(logits, [entry.token_id], kept_token_ids=[entry.kept_token_ids])


@pytest.mark.filterwarnings("error")
def test_a_set_of_4096_ids_is_a_set_like_any_other():
    got = score(torch.zeros(1, 8192), [0], kept_token_ids=[list(range(4096))])
    assert_close(got.logprobs, [-np.log(4096)])


PADDED = [[[1, 2, -1], [3, -1, -1]], [[-1, -1, -1], [0, 1, 2]]]


@pytest.mark.parametrize(
    "kept",
    [
        [[1, 2], [3], None, [0, 1, 2]],
        [[[1, 2], [3]], [None, [0, 1, 2]]],
        [[torch.tensor([1, 2]), (3,)], [[], np.arange(3)]],
        torch.tensor(PADDED),
        np.array(PADDED).reshape(4, 3),
        KeptSets(np.array([1, 2, 3, 0, 1, 2], np.int32), np.array([0, 2, 3, 3, 6])),
        KeptSets.from_lengths([1, 2, 3, 0, 1, 2], [[2, 1], [0, 3]]),
        KeptSets.from_lengths(torch.tensor([1, 2, 3, 0, 1, 2]), torch.tensor([2, 1, 0, 3]).int()),
        SimpleNamespace(token_ids=[9, 1, 2, 3, 0, 1, 2, 2**40], offsets=[1, 3, 4, 4, 7]),
    ],
)
def test_kept_sets_may_be_flat_nested_or_padded(kept):
    got = score(torch.zeros(2, 2, 4), [[1, 3], [-100, 0]], kept_token_ids=kept).logprobs
    torch.testing.assert_close(got, -torch.tensor([[2.0, 1], [1, 3]]).log())


def test_one_nested_set_is_not_taken_for_its_first_id():
    got = score(torch.zeros(1, 1, 4), [[1]], kept_token_ids=[[[1, 2]]]).logprobs
    assert got.item() == pytest.approx(-0.6931, abs=1e-4)


@pytest.mark.parametrize(
    ("tokens", "kept", "cause"),
    [
        ([1], [[[1, 2]]], "nested deeper"),
        ([[1, 2]], [[[1]], [[2]]], "not as token_ids is"),
        ([[1, 2]], torch.ones(2, 1, 3, dtype=torch.long), r"has shape \[2, 1, 3\]"),
    ],
)
def test_kept_sets_of_another_shape_are_refused(tokens, kept, cause):
    with pytest.raises(ValueError, match=cause):
        score(torch.zeros(*np.shape(tokens), 4), tokens, kept_token_ids=kept)


def test_kept_sets_whose_offsets_fall_are_refused():
    logits = torch.zeros(2, 6)
    out = sample(logits, SamplingParams(return_sampling_mask=True, top_k=2))
    kept = out.kept_tensors._replace(offsets=torch.tensor([0, 4, 3]))
    with pytest.raises(ValueError, match="offsets of kept_token_ids"):
        score(logits, out.sampled_token_ids[:, 0], kept_token_ids=kept)


def test_a_shifted_view_gives_each_token_its_own_temperature_and_kept_set():
    logits = torch.arange(2 * 3 * 6).reshape(2, 3, 6).float().sin()[:, :-1]
    tokens, temperature = torch.tensor([[0, 1], [2, 3]]), torch.tensor([[0.5, 1], [2, 4]])
    kept = [[token, 5] for token in range(4)]
    got = score(logits, tokens, temperature=temperature, kept_token_ids=kept).logprobs
    gaps = logits.gather(-1, tokens[..., None])[..., 0] - logits[..., 5]
    assert_close(got, torch.nn.functional.logsigmoid(gaps.double() / temperature))


def test_leading_dimensions_are_kept_and_shifted_views_work():
    logits = torch.arange(2 * 5 * 40).reshape(2, 5, 40).float().sin()
    tokens = torch.arange(10).reshape(2, 5)
    got = score(logits[:, :-1], tokens[:, 1:], top_n=2, vocab_size=37)
    expected = logits[:, :-1, :37].double().log_softmax(-1)
    assert_close(got.logprobs, expected.gather(-1, tokens[:, 1:, None])[..., 0])
    assert_close(got.top_logprobs, expected.topk(2).values)
    assert got.ranks.shape == got.entropy.shape == (2, 4)
    assert score(logits[0, 0], tokens[0, 1], vocab_size=37).logprobs == got.logprobs[0, 0]


def test_ignored_tokens_score_0_whatever_their_row():
    got = score(torch.tensor([[torch.nan] * 2, [0, 0]]), torch.tensor([-100, 1]))
    assert (got.logprobs[0], got.ranks[0], got.entropy[0]) == (0, 0, 0)
    assert_close(got.logprobs[1], -np.log(2))


def test_an_empty_row_scores_minus_infinity_and_never_nan():
    got = score(torch.full((1, 3), -torch.inf), torch.tensor([1]))
    assert (got.logprobs.item(), got.ranks.item(), got.entropy.item()) == (-np.inf, 3, 0)


def test_a_greedy_temperature_scores_as_1_does():
    logits, tokens = torch.tensor([[2.0, 1, 0]]), torch.tensor([1])
    assert score(logits, tokens, temperature=9e-6).logprobs == score(logits, tokens).logprobs


def test_each_token_may_have_its_own_temperature():
    logits, tokens = rows_of_every_shape(100)[:3].nan_to_num(), torch.tensor([3, 3, 3])
    got = score(logits, tokens, temperature=torch.tensor([0.5, 1, 2])).logprobs
    for i, temperature in enumerate([0.5, 1, 2]):
        assert got[i] == score(logits, tokens, temperature=temperature).logprobs[i]


@pytest.mark.parametrize(
    "keywords",
    [
        {"token_ids": torch.tensor([0, 6])},
        {"token_ids": torch.tensor([0, -1])},
        {"token_ids": torch.tensor([0, 2**32])},
        {"token_ids": torch.tensor([0])},
        {"token_ids": torch.tensor([0.0, 1.0])},
        {"logits": torch.zeros(2, 6, dtype=torch.int32)},
        {"temperature": -1},
        {"temperature": torch.tensor([1, torch.nan])},
        {"temperature": 1e39},
        {"temperature": torch.ones(3)},
        {"top_n": -2},
        {"named_token_ids": [6]},
        {"named_token_ids": [[0], [6]]},
        {"named_token_ids": [[0], [-2]]},
        {"named_token_ids": [[0]]},
        {"named_token_ids": torch.zeros(2, 1)},
        {"named_token_ids": "12"},
        {"entropy_over": "all"},
        {"on_nan": "ignore"},
        {"kept_token_ids": KeptSets([0, 1], [0, 1, 3])},
        {"kept_token_ids": KeptSets.from_lengths([0, 1], [3, -1])},
        {"kept_token_ids": [[0]]},
        {"kept_token_ids": [[0], [6]]},
        {"vocab_size": 7},
    ],
    ids=str,
)
def test_a_bad_argument_is_refused_by_name(keywords):
    with pytest.raises((ValueError, TypeError), match=next(iter(keywords))):
        score(**{"logits": torch.zeros(2, 6), "token_ids": torch.tensor([0, 1])} | keywords)


@pytest.mark.parametrize("lengths", [[1, 1], [2, 2], []])
def test_lengths_must_add_up_to_the_kept_ids(lengths):
    with pytest.raises(ValueError, match=f"lengths add up to {sum(lengths)}, but there are 3"):
        KeptSets.from_lengths([1, 0, 1], lengths)


PEAK_GROWTH = """
import resource, torch, samedraw
logits = torch.linspace(-9, 9, 151_936).bfloat16().expand(4, 2049, -1)[:, :-1]
tokens = torch.arange(8192).reshape(4, 2048)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
assert samedraw.score(logits, tokens).logprobs.isfinite().all()
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss is in KiB on Linux only")
def test_scoring_8192_rows_of_152k_tokens_takes_under_64_mib():
    """The rows share their memory, so any copy of the batch would show as 2.3 GiB."""
    assert int(subprocess.check_output([sys.executable, "-c", PEAK_GROWTH])) < 64 * 1024


@pytest.mark.parametrize("other", [score_hidden, dp.score, dp.score_hidden])
def test_every_call_that_scores_has_the_keywords_of_score(other):
    own, others = (dict(inspect.signature(one).parameters) for one in (score, other))
    del own["logits"], own["vocab_size"]  # Ranks must be told the whole vocabulary's size.
    assert {name: others.get(name) for name in own} == own
