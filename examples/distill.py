"""Distil a larger model into a smaller one, on the smaller one's own rollouts.

python examples/distill.py [--teacher MODEL] [--student MODEL] [--steps N]
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import samedraw

PROMPTS = ["The capital of Australia", "Water boils at", "To sort a list,", "The largest planet"]
TOP_K = 32


def scores(model, inputs, token_ids, **options):
    """Score the new tokens of `inputs`, without holding their logits."""
    hidden = model.base_model(**inputs, use_cache=False).last_hidden_state
    before_each = hidden[:, -token_ids.shape[1] - 1 : -1]
    head = model.get_output_embeddings()
    return samedraw.score_hidden(before_each, head.weight, token_ids, bias=head.bias, **options)


def divergence(teacher_logprobs, student_logprobs):
    """KL(teacher, student) over the teacher's top k, with all other tokens as one more outcome."""

    def with_the_rest(logprobs):
        rest = (1 - logprobs.exp().sum(-1, keepdim=True)).clamp(min=1e-6)
        return torch.cat([logprobs, rest.log()], -1)

    teacher, student = with_the_rest(teacher_logprobs), with_the_rest(student_logprobs)
    return (teacher.exp() * (teacher - student)).sum(-1)


def distill(teacher, student, prompts, steps, learning_rate=3e-5, new_tokens=16):
    """Yield each step's divergence. The models share a vocabulary. `prompts` are left-padded."""
    optimizer = torch.optim.AdamW(student.parameters(), learning_rate)
    for step in range(steps):
        params = [
            samedraw.SamplingParams(logprobs=0, seed=samedraw.derive_seed(step, row))
            for row in range(len(prompts["input_ids"]))
        ]
        result = student.generate(
            **prompts,
            custom_generate=samedraw.transformers.generate,
            sampling_params=params,
            do_sample=True,
            max_new_tokens=new_tokens,
            return_dict_in_generate=True,
            return_padded=True,
        )
        if result.errors:
            raise RuntimeError(f"some rollouts failed: {result.errors}")
        token_ids = result.padded.token_ids
        is_token = token_ids != -100
        mask = torch.cat([prompts["attention_mask"], is_token], 1)
        inputs = {
            "input_ids": result.sequences,
            "attention_mask": mask,
            "position_ids": (mask.cumsum(1) - 1).clamp(min=0),  # As `generate` counts them.
        }
        with torch.no_grad():
            taught = scores(teacher, inputs, token_ids, top_n=TOP_K)
        learnt = scores(student, inputs, token_ids, named_token_ids=taught.top_token_ids)
        loss = divergence(taught.top_logprobs[is_token], learnt.named_logprobs[is_token]).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--student", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    given = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    models = [
        AutoModelForCausalLM.from_pretrained(name, dtype="float32").to(device)
        for name in (given.teacher, given.student)
    ]
    tokenizer = AutoTokenizer.from_pretrained(given.student, padding_side="left")
    batch = tokenizer(PROMPTS * 2, padding=True, return_tensors="pt").to(device)
    for number, value in enumerate(distill(*models, batch, given.steps), 1):
        print(f"step {number}: divergence {value:.4f}", flush=True)
