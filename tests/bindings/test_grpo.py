"""examples/grpo.py trains a tiny random model with TRL, and samedraw does the work."""

import runpy
import sys
from functools import partial
from pathlib import Path
from statistics import mean

import pytest
import torch

import samedraw

pytest.importorskip("trl", reason="the example needs TRL")

EXAMPLE = Path(__file__).parents[2] / "examples" / "grpo.py"
BATCH = 16


@pytest.fixture
def train(set_threads, monkeypatch):
    from transformers import LlamaConfig, LlamaForCausalLM

    import small_tokenizers

    set_threads(1)
    monkeypatch.setitem(sys.modules, "vllm", None)  # Or TRL takes tests/vllm for the package.
    tokenizer = small_tokenizers.byte_level.__wrapped__()  # TRL gives it a padding token.
    torch.manual_seed(0)
    config = partial(
        LlamaConfig,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    example = runpy.run_path(str(EXAMPLE))["train"]
    settings = {"learning_rate": 0.02, "use_cpu": True, "disable_tqdm": True}

    def train(num_extra_tokens=0, **given):
        tokenizer.add_tokens([f"<{i}>" for i in range(num_extra_tokens)])
        model = LlamaForCausalLM(config(vocab_size=len(tokenizer)))
        return example(model, tokenizer, **settings | given)

    return train


@pytest.fixture
def calls(monkeypatch):
    """What samedraw's rollouts returned, and what it was given to score and returned."""
    rollouts, scored = [], []
    to_padded, score = samedraw.transformers.loop.to_padded, samedraw.score

    def record_rollout(*args):
        rollouts.append(to_padded(*args))
        return rollouts[-1]

    def record_score(logits, token_ids, **options):
        scores = score(logits, token_ids, **options)
        scored.append(call := {"token_ids": token_ids, "logprobs": scores.logprobs.detach()})
        whole = score(logits.detach(), token_ids, temperature=options["temperature"])
        assert torch.equal(scores.entropy, whole.entropy)
        if scores.logprobs.requires_grad:
            scores.logprobs.register_hook(lambda gradient: call.update(gradient=gradient))
        return scores

    monkeypatch.setattr(samedraw.transformers.loop, "to_padded", record_rollout)
    monkeypatch.setattr(samedraw, "score", record_score)
    return rollouts, scored


def assert_scored_as_drawn(rollout, call):
    """The model rounds differently without its cache, so the logits are only close."""
    for token_ids, logprobs in zip(call["token_ids"], call["logprobs"], strict=True):
        steps = len(token_ids)
        drawn = rollout.logprobs[(rollout.token_ids[:, :steps] == token_ids).all(1), :steps]
        assert (drawn - logprobs).abs().amax(1).min() < 1e-4


@pytest.mark.filterwarnings("error:identical completions", "error:sampling_params")
def test_the_reward_rises_with_samedraws_rollouts_and_gradient(train, calls):
    rewards = train(max_steps=25)
    assert mean(rewards[:3]) < 0.15
    assert mean(rewards[-3:]) > 0.6

    rollouts, scored = calls
    assert len(rollouts) == len(scored) == len(rewards) == 25
    assert len(rollouts[0].token_ids.unique(dim=0)) == BATCH
    assert all("gradient" in call for call in scored)
    assert scored[0]["gradient"].any()
    for rollout, call in zip(rollouts, scored, strict=True):
        assert_scored_as_drawn(rollout, call)


@pytest.mark.parametrize("filters", [{}, {"top_k": 0, "top_p": 1.0}], ids=["kept sets", "none"])
def test_old_logprobs_are_the_rollouts_when_a_batch_is_split_and_used_twice(train, calls, filters):
    reuse = {"per_device_train_batch_size": 8, "steps_per_generation": 2, "num_iterations": 2}
    train(max_steps=4, **reuse, **filters)
    (rollout,), scored = calls
    assert ["gradient" in call for call in scored] == [False] * 2 + [True] * 4
    for call in scored[:3]:  # Those from before the weights changed.
        assert_scored_as_drawn(rollout, call)


def test_top_p_alone_may_keep_thousands_of_tokens(train, calls):
    train(num_extra_tokens=5000, max_steps=1, top_k=0, top_p=0.95, max_completion_length=2)
    (rollout,), (call,) = calls
    assert rollout.kept_token_ids.shape[2] > 4096
    assert_scored_as_drawn(rollout, call)
