"""The switch, and what it refuses at start-up."""

import json

import pytest
from sglang.srt.arg_groups import validation_hook
from sglang.srt.arg_groups.overrides import resolving_view
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import prepare_server_args

from samedraw import _C

NGRAM = "--speculative-algorithm NGRAM"
KEY = "9d2c5680a1b3f7e5"


@pytest.fixture
def resolve(tiny_model):
    load_plugins()

    def resolve(flags="", backend="samedraw"):
        common = "--device cpu --attention-backend torch_native --sampling-backend"
        settings = prepare_server_args(
            f"--model-path {tiny_model} {common} {backend} {flags}".split()
        )
        settings.resolve_once()
        validation_hook.check_watermark_server_args(settings)
        return resolving_view(settings)

    return resolve


def test_the_backend_outlasts_the_settings_that_reset_it(resolve):
    assert resolve().sampling_backend == "samedraw"
    deterministic = "--enable-deterministic-inference --attention-backend triton"
    assert resolve(deterministic).sampling_backend == "samedraw"


@pytest.mark.parametrize(
    "flags",
    [
        "--speculative-algorithm UNO",
        "--speculative-algorithm DFLY",
        f"--speculative-accept-threshold-single 0.9 {NGRAM}",
        f"--speculative-accept-threshold-acc 0.9 {NGRAM}",
        f"--enable-nvidia-megakernel {NGRAM}",
        "--dllm-algorithm LowConfidence",
        "--enable-watermark",
        "--watermark-algorithm synthid --enable-watermark",
        "--rl-on-policy-target fsdp",
        "--device xpu",
    ],
)
def test_a_flag_that_cannot_be_served_is_refused_by_name(resolve, flags):
    with pytest.raises(ValueError, match=f"samedraw cannot be combined with {flags.split()[0]}"):
        resolve(flags)


@pytest.mark.parametrize(
    "name",
    [
        "SGLANG_RETURN_ORIGINAL_LOGPROB",
        "SGLANG_SYNC_TOKEN_IDS_ACROSS_TP",
        "SGLANG_SIMULATE_ACC_LEN",
        "SAMEDRAW_ON_NAN",
    ],
)
def test_a_variable_is_refused_too_but_only_with_this_backend(resolve, monkeypatch, name):
    monkeypatch.setenv(name, "1")
    with pytest.raises(ValueError, match=name):
        resolve(NGRAM)
    assert resolve(NGRAM, backend="pytorch").sampling_backend == "pytorch"


def test_a_build_without_cuda_is_refused_on_a_gpu_before_any_process_starts(resolve, monkeypatch):
    monkeypatch.setattr(_C, "cuda_archs", list)
    with pytest.raises(ValueError, match="--device cuda: samedraw was built without CUDA"):
        resolve("--device cuda")


@pytest.mark.parametrize("rule", ["rejection-sampling", "block-verification"])
def test_another_rule_for_accepting_drafts_is_refused_with_advice(resolve, rule):
    with pytest.raises(ValueError, match=rf"with --speculative-use-{rule} \(leave it out"):
        resolve(f"--speculative-algorithm EAGLE --speculative-use-{rule}")


def test_a_watermark_starts_with_this_backend_and_keeps_sglangs_checks_of_it(resolve):
    def marking(**config):
        text = json.dumps({"key": KEY} | config, separators=(",", ":"))
        return f"--enable-watermark --watermark-config {text}"

    assert resolve(f"{marking(key_b='7')} {NGRAM}").watermark_key == KEY
    for flags, backend, message in [
        (marking(mixing_probability=0.2), "samedraw", "requires key_b"),
        (f"{marking()} --enable-custom-logit-processor", "samedraw", "custom-logit-processor"),
        (marking(), "pytorch", "requires --device cuda"),
    ]:
        with pytest.raises(ValueError, match=message) as refusal:
            resolve(flags, backend)
        assert KEY not in str(refusal.value)
