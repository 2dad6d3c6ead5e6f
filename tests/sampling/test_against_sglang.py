"""The "sglang" watermark against SGLang's own sampler and detector. `ci/sglang` installs them."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import torch

from samedraw import Runner, SamplingParams, Watermark

KEY = "9d2c5680a1b3f7e5"
KEY_B = "5be0cd19137e2179"
PROMPTS = [[], [7], [3, 1, 4, 1, 5, 9], [2, 2, 2, 2, 2]]
FILTERS = [(1.0, 0, 1.0, 0.0), (0.7, 50, 1.0, 0.0), (0.6, 0, 0.95, 0.0), (1.3, 0, 1.0, 0.05)]


@pytest.fixture(scope="module")
def gumbel():
    """SGLang's modules for this watermark, without the packages above them, which need a GPU."""
    spec = importlib.util.find_spec("sglang")
    if spec is None or spec.origin is None:  # The folder tests/sglang has no origin.
        pytest.skip("needs SGLang's source; ci/sglang installs it and runs this")
    package = sys.modules["sglang_watermarking"] = ModuleType("sglang_watermarking")
    package.__path__ = [str(Path(spec.origin).parent / "srt/sampling/watermarking")]
    return lambda name: importlib.import_module(f"sglang_watermarking.gumbel.{name}")


@pytest.mark.parametrize(
    ("width", "config"),
    [
        (1, {}),
        (4, {}),
        (9, {}),
        (4, {"key_b": KEY_B}),
        (3, {"key_b": KEY_B, "mixing_probability": 0.2}),
        # No context of this width repeats. SGLang would mark one that it had passed over before.
        (9, {"max_probability": 0.85}),
    ],
    ids=["width 1", "width 4", "width 9", "two keys", "two uneven keys", "max_probability"],
)
@pytest.mark.parametrize("vocab_size", [12, 5003])
def test_tokens_are_sglangs_and_its_detector_agrees(gumbel, width, config, vocab_size):
    rows, ids = torch.arange(len(PROMPTS)), list("abcd")
    watermark = Watermark(
        key=int(KEY, 16),
        scheme="sglang",
        context_width=width,
        second_key=int(KEY_B, 16) if "key_b" in config else None,
        alpha=config.get("mixing_probability"),
        max_probability=config.get("max_probability", 1),
    )
    marked, ordinary = Runner(vocab_size, seed=1, watermark=watermark), Runner(vocab_size, seed=1)
    for req_id, prompt, (temperature, k, p, min_p) in zip(ids, PROMPTS, FILTERS, strict=True):
        for runner in marked, ordinary:
            params = SamplingParams(temperature=temperature, top_k=k, top_p=p, min_p=min_p)
            runner.add_request(req_id, prompt, params)

    state = gumbel("state").WatermarkState(
        max_num_reqs=4, context_window=width, max_contexts_per_req=4096, device="cpu", **config
    )
    state._ensure_selection_buffers = lambda *_: (None,) * 3  # Only its CUDA kernels use them.
    state.init_from_prompt(rows, [prompt[-width:] for prompt in PROMPTS])
    temperatures, top_ks, top_ps, min_ps = map(torch.tensor, zip(*FILTERS, strict=True))
    info = SimpleNamespace(
        temperatures=temperatures[:, None],
        top_ks=top_ks.where(top_ks > 0, vocab_size),
        top_ps=top_ps,
        min_ps=min_ps,
        facts=SimpleNamespace(max_top_k=vocab_size),
    )
    keys = torch.full((4,), gumbel("state").parse_watermark_key(KEY))
    generator, num_forced = torch.Generator().manual_seed(0), 0
    for _ in range(150):
        logits = 2 * torch.randn(4, vocab_size, generator=generator)
        tokens = marked.step(ids, logits).sampled_token_ids[:, 0]
        unmarked = ordinary.step(ids, logits, commit=False).sampled_token_ids[:, 0]
        # SGLang masks all but the marked token, and leaves other rows to its ordinary sampler.
        state.force(logits, rows, info, keys, torch.full((4,), width), torch.ones(4, dtype=bool))
        is_forced = logits.isinf().any(1)
        assert tokens.tolist() == logits.argmax(1).where(is_forced, unmarked).tolist()
        num_forced += is_forced.sum()
        state.append(rows, tokens)
        ordinary.append(ids, tokens)
    assert num_forced >= 40

    for req_id, prompt in zip(ids, PROMPTS, strict=True):
        tokens = marked.output_token_ids(req_id)
        for known in prompt, []:
            options = {"key": KEY, "prompt_token_ids": known, "context_window": width}
            options |= {name: config[name] for name in config.keys() - {"max_probability"}}
            theirs = gumbel("detector").detect(tokens, **options).combined
            expected = theirs.score, theirs.num_contexts, theirs.p_value
            assert watermark.detect(tokens, known) == pytest.approx(expected, rel=1e-9, abs=0)
            assert theirs.p_value < 1e-6 or theirs.num_contexts <= 12


def test_a_long_text_is_scored_as_far_as_sglang_marks_one(gumbel):
    theirs = gumbel("detector").detect(range(5000), key=KEY).combined
    ours = Watermark(key=int(KEY, 16), scheme="sglang").detect(range(5000))
    assert ours == pytest.approx((theirs.score, theirs.num_contexts, theirs.p_value), rel=1e-9)
