"""An engine with a watermark, against vLLM's own sampler and detector."""

from unittest import mock

import pytest
import torch
import vllm
from harness import drafters
from harness import engine as engines
from harness.engine import CHUNKED, only_v2
from harness.mixed import mixed_requests
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import RequestOutputKind

from samedraw import Runner, Watermark
from samedraw.vllm import support

pytestmark = only_v2

KEY = 0x9D2C5680A1B3F7E5
since_0_34 = pytest.mark.skipif(
    vllm.__version__ < "0.34", reason="vLLM marked a request's first tokens too, before 0.34"
)


def their_detection(token_ids, context_width=4):
    from vllm.v1.watermarking.gumbel import GumbelWatermarkDetector

    return GumbelWatermarkDetector(KEY, context_width).detect(list(token_ids))


def outputs(engine, requests):
    return {name: out.outputs[0].token_ids for name, out in engines.run(engine, requests).items()}


def request(max_tokens=24, **fields):
    return "Hello", vllm.SamplingParams(seed=1, max_tokens=max_tokens, ignore_eos=True, **fields)


@pytest.mark.parametrize("width", [1, 4, 6, 16])
def test_the_detector_gives_vllms_figures(width):
    generator = torch.Generator().manual_seed(0)
    for vocab_size in 3, 200_000:
        token_ids = torch.randint(vocab_size, (500,), generator=generator).tolist()
        theirs = their_detection(token_ids, width)
        expected = theirs.score, theirs.num_scored_tokens, theirs.p_value
        ours = Watermark(key=KEY, context_width=width).detect(token_ids)
        assert ours == pytest.approx(expected, rel=1e-9)


@since_0_34
@pytest.mark.parametrize(
    "settings",
    [
        {"context_width": 2},
        {"context_width": 2, "algorithm": "dual_key_gumbel", "alpha": 0.3},
        {"context_width": 5, "deduplicate_contexts": "none"},
        {"context_width": 1, "deduplicate_contexts": "all", "deduplicate_contexts_max_history": 6},
    ],
    ids=str,
)
def test_tokens_equal_those_of_vllms_sampler(tiny_model, settings):
    requests = mixed_requests(6, seed=1) | {
        "repeats": ("abcd", request(allowed_token_ids=[64, 65, 66], temperature=2)[1]),
        "out": request(8, watermarking=False),
    }
    options = CHUNKED | {"watermark_config": {"key": KEY} | settings}
    with engines.start(tiny_model, stock=True, **options) as engine:
        expected = outputs(engine, requests)
    with engines.start(tiny_model, **options) as engine:
        assert type(engines.model_runner(engine).sampler).__name__ == "Adapter"
        # Near ties would excuse a difference, but these seeds meet none.
        assert outputs(engine, requests) == expected


def test_vllms_detector_accepts_text_from_samedraws_controls(tiny_model, monkeypatch):
    log = []  # Not through a handler, which a process's first engine would remove.
    monkeypatch.setattr(support.logger, "handle", lambda record: log.append(record.getMessage()))
    requests = {
        "marked": request(extra_args={"typical_p": 0.95, "dry_multiplier": 0.8}),
        "out": request(watermarking=False),
        "greedy": request(temperature=0),
        "greedy only to vLLM": request(temperature=0, extra_args={"temperature": 1.0}),
    }
    with engines.start(tiny_model, watermark_config={"key": KEY}) as engine:
        found = {name: their_detection(ids) for name, ids in outputs(engine, requests).items()}
        for name in "watermark", "watermarking":  # That would get round `enforce`.
            with pytest.raises(VLLMValidationError, match="watermark cannot be set in vllm_xargs"):
                outputs(engine, {"a": request(extra_args={name: False})})
    assert found["marked"].p_value < 1e-10
    assert not found["out"].is_watermarked
    assert not found["greedy"].is_watermarked
    assert found["greedy only to vLLM"].p_value < 1e-10
    assert "samples for vLLM" in str(log)
    assert str(KEY) not in str(log)


def test_a_drafter_shares_the_watermarks_noise(tiny_model, monkeypatch):
    """vLLM allows a watermark only with EAGLE and its like. A draft model draws the same way."""
    configs = pytest.importorskip("vllm.v1.worker.gpu.spec_decode.speculator_config")
    monkeypatch.setattr(configs.SpeculatorConfig, "supports_watermarking", True)
    options = {"watermark_config": {"key": KEY, "allow_target_only_watermarking": True}}
    drafter = {"method": "draft_model", "model": tiny_model, "num_speculative_tokens": 3}
    drafter["draft_sample_method"] = "probabilistic"
    with engines.start(tiny_model, **options) as engine:
        expected = outputs(engine, {"a": request(17)})
    with (
        engines.start(tiny_model, speculative_config=drafter, **options) as engine,
        mock.patch.object(Runner, "step", autospec=True, side_effect=Runner.step) as step,
    ):
        assert outputs(engine, {"a": request(17)}) == expected
    assert step.call_count == 5  # Every draft is accepted.
    assert their_detection(expected["a"]).p_value < 1e-6


def test_completions_that_one_key_would_make_alike_are_refused(tiny_model):
    with engines.start(tiny_model, watermark_config={"key": KEY}) as engine:
        with pytest.raises(
            VLLMValidationError, match=r"n=8 cannot be .* set watermarking to false"
        ):
            outputs(engine, {"a": request(n=8)})
        assert outputs(engine, {"a": request(2, n=2, watermarking=False)})


def test_two_keys_mark_distinct_completions_and_the_same_text_under_speculation(tmp_path, log):
    from vllm.v1.watermarking.gumbel import DualKeyGumbelWatermarkDetector

    if support.release() < (0, 36):
        pytest.skip("the drafter is built for vLLM 0.36")
    target = drafters.save_target(tmp_path / "target")
    options = {"watermark_config": {"key": KEY, "algorithm": "dual_key_gumbel"}}
    requests = {"a": request(17, n=2, output_kind=RequestOutputKind.FINAL_ONLY)}

    def completions(engine):
        return [list(one.token_ids) for one in engines.run(engine, requests)["a"].outputs]

    with engines.start(target, **options) as engine:
        first, second = completions(engine)
    assert first != second
    detector = DualKeyGumbelWatermarkDetector(KEY)
    assert all(detector.detect(tokens).p_value < 1e-6 for tokens in (first, second))
    settings = {"draft_sample_method": "probabilistic"}
    speculation = drafters.speculative_config(target, tmp_path / "drafter", "dspark", **settings)
    with drafters.start(target, speculation, **options) as engine:
        assert completions(engine) == [first, second]
    assert str(KEY) not in log.getvalue()
