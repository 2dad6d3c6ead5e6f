"""Each family of vLLM's drafters, and the speculation of its launch recipes."""

import collections
import functools
import json
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import vllm
from harness import drafters, extensions
from harness import engine as engines
from harness.drafters import NUM_DRAFTS
from harness.models import TINY_VOCAB

from samedraw import Runner, SamplingParams
from samedraw.vllm import adaptive, speculators, support

pytestmark = [
    engines.only_v2,
    pytest.mark.skipif(support.release() < (0, 36), reason="the drafters are built for vLLM 0.36"),
]

# The settings of each model's `--speculative-config` that bear on sampling, as vLLM's recipes for
# NVIDIA GPUs have them.
RECIPES = json.loads(Path(__file__).with_name("recipes.json").read_text())
LENGTH = 1 + 2 * (NUM_DRAFTS + 1)
ROW = torch.randn(TINY_VOCAB, generator=torch.Generator().manual_seed(0))


def request(seed, **fields):
    params = vllm.SamplingParams(seed=seed, max_tokens=LENGTH, ignore_eos=True, **fields)
    return "Hello" * seed, params


REQUESTS = {
    "nucleus": request(1, top_p=0.9, logprobs=2),
    "penalised": request(2, top_k=4, frequency_penalty=2, logprobs=0),
    "few tokens": request(3, allowed_token_ids=[5, 6], logprobs=1),
}


def answers(engine, requests=REQUESTS):
    return {name: out.outputs[0] for name, out in engines.run(engine, requests).items()}


def counting_steps():
    return mock.patch.object(Runner, "step", autospec=True, side_effect=Runner.step)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return drafters.save_target(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="module")
def serve_recipe(target, tmp_path_factory):
    """Recipes with the same settings share a run."""

    @functools.cache
    def plain(model):
        with engines.start(model) as engine:
            return answers(engine)

    @functools.cache
    def serve(method=None, **settings):
        folder = tmp_path_factory.mktemp("recipe")
        model = drafters.save_target(folder, method) if method == "mtp" else target
        if method is None:
            return plain(model), plain(model), False
        speculation = drafters.speculative_config(model, folder / "drafter", method, **settings)
        with drafters.start(model, speculation) as engine, counting_steps() as step:
            got = answers(engine)
        verified_drafts = any(call.kwargs.get("num_drafts") for call in step.call_args_list)
        return got, plain(model), verified_drafts

    return serve


@pytest.mark.parametrize("model", RECIPES)
def test_each_recipes_speculation_is_served_and_changes_no_text(serve_recipe, model):
    got, plain, verified_drafts = serve_recipe(**RECIPES[model] or {})
    for name, expected in plain.items():
        assert len(got[name].token_ids) == LENGTH
        assert got[name].token_ids == expected.token_ids
        # The logits differ a little with the shape of the batch.
        assert got[name].cumulative_logprob == pytest.approx(expected.cumulative_logprob, abs=1e-2)
    assert verified_drafts == (RECIPES[model] is not None)


def rows_of(states, row=ROW):
    return row.repeat(len(states), 1)


def always_predict(model_runner, row=ROW):
    """Make the target give `row` everywhere, so that a drafter can be made its equal."""
    model_runner.model_state.compute_sample_logits = lambda states: rows_of(states, row)


def make_dspark_predict(model, row):
    """Half of the row is the base, and half is the bias from the draft before."""
    model.compute_draft_logits = model.markov_bias = lambda states: rows_of(states, row / 2)


def check_all_accepted(engine):
    requests, counts = engines.requests_of(engine), collections.defaultdict(list)

    def step(req_ids, *args, real=requests.step, **options):
        out, table = real(req_ids, *args, **options)
        for req_id, count in zip(req_ids, out.num_sampled.tolist(), strict=True):
            counts[req_id].append(count)
        return out, table

    with mock.patch.object(requests, "step", step):
        assert all(len(set(out.token_ids)) > 1 for out in answers(engine).values())
    assert list(counts.values()) == [[1, NUM_DRAFTS + 1, NUM_DRAFTS + 1]] * len(REQUESTS)


def test_dflash_with_the_targets_logits_has_all_its_drafts_accepted(target, tmp_path):
    settings = {"draft_sample_method": "probabilistic", "draft_temperature_scale": 0.25}
    speculation = drafters.speculative_config(target, tmp_path, "dflash", **settings)
    with drafters.start(target, speculation) as engine:
        always_predict(model_runner := engines.model_runner(engine))
        # A drafter that is as much flatter as its temperature is lower equals the target.
        model_runner.speculator.model.compute_logits = lambda states: rows_of(states) * 0.25
        check_all_accepted(engine)


def test_dspark_with_the_targets_logits_has_all_its_drafts_accepted(target, tmp_path):
    from vllm.model_executor.models.qwen3_dspark import Qwen3DSparkForCausalLM as Model

    settings = {"draft_sample_method": "probabilistic"}
    speculation = drafters.speculative_config(target, tmp_path, "dspark", **settings)
    fused = mock.Mock(side_effect=AssertionError("a fused kernel drew the drafts"))
    with (
        mock.patch.multiple(Model, create=True, sample_sequential=fused, sample_markov_chain=fused),
        drafters.start(target, speculation) as engine,
    ):
        always_predict(model_runner := engines.model_runner(engine))
        make_dspark_predict(model_runner.speculator.model, ROW)
        check_all_accepted(engine)

        # A drafter with a reduced vocabulary, here the tokens that the target gives any weight.
        ids = torch.arange(5, 105)
        always_predict(model_runner, torch.full_like(ROW, -torch.inf).index_copy(0, ids, ROW[ids]))
        make_dspark_predict(model_runner.speculator.model, ROW[ids])
        model_runner.speculator._d2t_scatter_index = ids
        check_all_accepted(engine)


@pytest.mark.parametrize("first", [0, 1])
def test_single_forward_drafts_with_the_targets_logits_are_all_accepted(first):
    """Its only model needs a GPU, so this calls vLLM's class as that model's step does."""
    from vllm.models.zaya.nvidia.single_forward_speculator import SingleForwardSpeculator

    bigrams = torch.randn(50, 50, generator=torch.Generator().manual_seed(0))
    calibration = 2.0 ** torch.arange(12.0).view(NUM_DRAFTS + 1, NUM_DRAFTS)
    accepted, last_tokens = torch.tensor([0, 3]), torch.tensor([7, 9])
    factors = iter(calibration[accepted].T[first:, :, None])
    speculator = SingleForwardSpeculator.__new__(SingleForwardSpeculator)
    vars(speculator).update(
        speculative_config=None,
        num_speculative_steps=NUM_DRAFTS,
        max_num_reqs=2,
        draft_tokens=torch.zeros(2, NUM_DRAFTS, dtype=torch.int64),
        model=SimpleNamespace(add_markov_bias=lambda _, before: bigrams[before] / next(factors)),
        _inv_scale=calibration,
        _num_sampled=accepted + 1,
    )

    def propose(_batch):
        drafts, before = speculator.draft_tokens, last_tokens
        if first:
            drafts[:, 0] = before = speculator._sample_root(bigrams[before], None, None)
        base = torch.zeros(2, NUM_DRAFTS - first, 50)
        speculator._sample_draft_chain(base, before, *[None] * 3, drafts, None, first, NUM_DRAFTS)
        return drafts

    speculator.propose, runner = propose, Runner(50)
    speculators.attach(SimpleNamespace(speculator=speculator), runner)
    for name, token in zip("ab", last_tokens.tolist(), strict=True):
        runner.add_request(name, [token], SamplingParams(seed=token, frequency_penalty=2))
    drafts = speculator.propose(SimpleNamespace(req_ids=["a", "b"]))
    logits = bigrams[torch.cat((last_tokens[:, None], drafts), 1).flatten()]
    out = runner.step(["a", "b"], logits, draft_token_ids=drafts.int(), num_drafts=[NUM_DRAFTS] * 2)
    assert out.num_sampled.tolist() == [NUM_DRAFTS + 1] * 2


def test_drafts_that_the_device_cuts_change_no_token_or_logprob(target, tmp_path):
    options = {"logits_processors": [extensions.Roll]}
    requests = {
        "a": request(1, top_k=9, logprobs=2),
        "b": request(2, top_k=4, frequency_penalty=2, logprobs=0),
        "c": request(3, top_k=5, extra_args={"top_pp": 3}),  # For the logits processor.
    }

    def results(engine):
        always_predict(engines.model_runner(engine))
        outputs = answers(engine, requests)
        return {name: (out.token_ids, out.logprobs) for name, out in outputs.items()}

    with engines.start(target, **options) as engine:
        expected = results(engine)
    settings = RECIPES["DeepSeek-V4.1-Flash"].copy()
    speculation = drafters.speculative_config(target, tmp_path, **settings)
    cuts = []

    def source_rows(batch, real=adaptive.source_rows):
        cuts.append(batch.cu_num_logits.diff().tolist())
        return real(batch)

    with (
        drafters.start(target, speculation, **options) as engine,
        mock.patch.object(adaptive, "source_rows", source_rows),
    ):
        make_dspark_predict(engines.model_runner(engine).speculator.model, ROW)
        assert results(engine) == expected
    assert len({tuple(rows) for rows in cuts}) > 1
    assert any(len(set(rows)) > 1 for rows in cuts)


def test_a_drafter_that_draws_in_a_kernel_of_its_own_is_said_to_be_greedy(target, tmp_path, log):
    settings = {"draft_sample_method": "probabilistic", "rejection_sample_method": "block"}
    speculation = drafters.speculative_config(target, tmp_path, "dflash", **settings)
    with drafters.start(target, speculation) as engine:
        engines.model_runner(engine).speculator._generate_draft = lambda *_, **__: None
        engines.complete(engine)
    assert log.getvalue().count("DFlashSpeculator draws in a kernel of its own") == 1
    assert "replaces block verification" in log.getvalue()
