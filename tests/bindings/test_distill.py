"""examples/distill.py brings a tiny random student near a tiny random teacher."""

import runpy
from pathlib import Path
from statistics import mean

import pytest
import torch

transformers = pytest.importorskip("transformers", reason="the example needs transformers")

EXAMPLE = Path(__file__).parents[2] / "examples" / "distill.py"


def tiny_model(spread):
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        pad_token_id=0,
        eos_token_id=[2, 3, 4],  # So that some rollouts end early.
    )
    model = transformers.LlamaForCausalLM(config).eval()
    torch.nn.init.normal_(model.lm_head.weight, std=spread)
    return model


def test_the_students_divergence_from_the_teacher_falls(set_threads):
    set_threads(1)
    torch.manual_seed(0)
    teacher, student = tiny_model(0.5), tiny_model(0.02)
    every_token = torch.arange(64)[:, None]

    def whole_divergence():
        with torch.no_grad():
            p, q = (model(every_token).logits.log_softmax(-1) for model in (teacher, student))
        return (p.exp() * (p - q)).sum(-1).mean()

    input_ids = torch.randint(5, 64, (16, 2))
    input_ids[::2, 0] = 0
    prompts = {"input_ids": input_ids, "attention_mask": (input_ids != 0).long()}
    distill, before = runpy.run_path(str(EXAMPLE))["distill"], whole_divergence()
    losses = list(distill(teacher, student, prompts, 40, learning_rate=0.02, new_tokens=6))
    assert mean(losses[-3:]) < mean(losses[:3]) / 3
    assert whole_divergence() < before / 2
    assert all(parameter.grad is None for parameter in teacher.parameters())
