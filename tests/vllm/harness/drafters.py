"""Drafters of each of vLLM's families for the tiny model. They have random weights."""

import contextlib
import json
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from vllm.config import VllmConfig

from harness import engine as engines
from harness.models import TINY_VOCAB, save_tiny_model

NUM_DRAFTS = 3
_BLOCK = {"mask_token_id": 0, "target_layer_ids": [0]}
_CONFIGS = {
    "eagle3": {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLMEagle3"],
        "draft_vocab_size": TINY_VOCAB,
        "eagle_aux_hidden_state_layer_ids": [0, 1, 2],
    },
    "dflash": {"architectures": ["DFlashDraftModel"], "dflash_config": _BLOCK},
    "dspark": {"architectures": ["Qwen3DSparkModel"], "markov_rank": 16, **_BLOCK},
}


def save_target(folder, method=None):
    """Return a tiny model for which `method` can draft."""
    if method != "mtp":
        return save_tiny_model(folder, family="qwen3")
    # MiMo is Qwen2 with a layer for MTP.
    path = Path(save_tiny_model(folder, family="qwen2"), "config.json")
    changes = {"architectures": ["MiMoForCausalLM"], "num_nextn_predict_layers": 1}
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return str(folder)


def speculative_config(target, folder, method, **settings):
    settings |= {"method": method, "num_speculative_tokens": NUM_DRAFTS}
    settings["draft_load_config"] = {"load_format": "dummy"}
    if method == "mtp":
        return settings
    config = json.loads(Path(target, "config.json").read_text())
    del config["layer_types"]
    Path(folder).mkdir(exist_ok=True)
    drafters = config | {"num_hidden_layers": 1} | _CONFIGS[method]
    Path(folder, "config.json").write_text(json.dumps(drafters))
    return settings | {"model": str(folder)}


@contextlib.contextmanager
def start(target, speculation, **options):
    """Start an engine. vLLM keeps adaptive verification for GPUs, so that needs some help."""
    is_adaptive = speculation.get("enable_adaptive_verification")
    with contextlib.ExitStack() as stack:
        if is_adaptive:  # The engine starts without a manager, which would ask for CUDA graphs.
            factory = "vllm.v1.worker.gpu.model_runner.maybe_create_adaptive_verification_manager"
            stack.enter_context(mock.patch(factory, return_value=None))
            stack.enter_context(mock.patch.object(VllmConfig, "_validate_adaptive_verification"))
        options["speculative_config"] = speculation
        engine = stack.enter_context(engines.start(target, **options))
        if is_adaptive:
            model_runner = engines.model_runner(engine)
            model_runner.adaptive_verification = _adaptive_verification(model_runner)
        yield engine


def _adaptive_verification(model_runner):
    """vLLM's own manager, with room for 7 rows of logits, no cost for a row, and random odds."""
    from vllm.v1.worker.gpu.spec_decode.adaptive_verification import AdaptiveVerificationManager

    starts = model_runner.input_buffers.query_start_loc
    manager = AdaptiveVerificationManager(model_runner.req_states, starts, 1, max_total_logits=7)
    manager.cost_tables = np.ones(10_000), np.ones(10_000)
    record, generator = manager.record_confidences, torch.Generator().manual_seed(0)
    manager.record_confidences = lambda odds, batch: record(
        torch.rand(odds.shape, generator=generator), batch
    )
    return manager
