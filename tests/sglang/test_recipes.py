"""Each launch recipe passes samedraw's checks, and its worker gives a plain `Runner`'s tokens."""

import pytest
from sglang.srt.arg_groups.overrides import resolving_view
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import prepare_server_args
from sglang_in_process import plain_tokens
from sglang_rounds import speculate

from samedraw import _C
from samedraw.sglang.support import check_settings

# How SGLang's launch recipes for 15 widely served models speculate on NVIDIA GPUs, with each
# recipe's speculation on. A sampler sees only the algorithm and the shape of the drafts, so the
# numbers of drafts here are typical ones, and flags for kernels, memory and parsers are left out.
CHAIN = "--speculative-num-steps 3 --speculative-eagle-topk 1 --speculative-num-draft-tokens 4"
EAGLE = f"--speculative-algorithm EAGLE {CHAIN}"
NEXTN = f"--speculative-algorithm NEXTN {CHAIN}"  # SGLang's other name for an EAGLE or MTP chain.
DSPARK = "--speculative-algorithm DSPARK --speculative-num-draft-tokens 6"
RECIPES = {
    "GLM-5.3": EAGLE,
    "GLM-5.3-Flash": EAGLE,
    "DeepSeek-V4-Pro": EAGLE,
    "Qwen3.5": NEXTN,
    "Qwen3.6": NEXTN,
    "Qwen3.8-Flash-Next": NEXTN,
    "Gemma-4": NEXTN,
    "DeepSeek-V4-Flash": DSPARK,
    "DeepSeek-V4.1-Flash": DSPARK,
    "Kimi-K3": DSPARK,
    "MiMo-V2.6": "--speculative-algorithm DFLASH --speculative-num-draft-tokens 8",
    "Qwen3.8-27B": "",
    "gpt-oss": "",
    "MiniMax-M3": "",
    "Llama-3.3": "",
}
DEPLOYMENTS = ["", "--pp-size 2", "--disaggregation-mode prefill", "--disaggregation-mode decode"]


@pytest.mark.parametrize("model", RECIPES)
def test_a_recipe_is_served(make_engine, monkeypatch, model):
    load_plugins()
    monkeypatch.setattr(_C, "cuda_archs", lambda: [90])
    for deployment in DEPLOYMENTS:
        flags = f"--device cuda --sampling-backend samedraw {RECIPES[model]} {deployment}"
        settings = resolving_view(prepare_server_args(["--model-path", "dummy", *flags.split()]))
        check_settings(settings)

    algorithm, width = settings.speculative_algorithm, settings.speculative_num_draft_tokens
    engine = make_engine(speculative_algorithm=algorithm, speculative_num_draft_tokens=width)
    controls = {"xtc_probability": 0.5, "no_repeat_ngram_size": 2}
    req = engine.request([1], sampling_seed=3, custom_params=controls)
    text = plain_tokens([1], 1 + (width or 1), seed=3, **controls)
    engine.start([req])
    if algorithm is None:
        batch = engine.batch([req])
        engine.commit(batch, engine.sample(batch))
    else:
        speculate(engine, algorithm, [req], [text[1:-1]])
    assert list(req.output_ids) == text
