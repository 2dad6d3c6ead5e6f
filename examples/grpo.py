"""Train a small model by GRPO with TRL, to write digits. samedraw rolls out, and scores the loss.

python examples/grpo.py [MODEL] [--steps N]
"""

import argparse
import tempfile

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer
from trl.models import unwrap_model_for_generation

import samedraw

PROMPTS = ["The answer is", "My favourite is", "It was the year", "We counted"]


class SamedrawGRPOTrainer(GRPOTrainer):
    """Overrides the two methods in which TRL 1.20 samples and scores. It takes text only."""

    def _generate_single_turn(self, prompt_ids, images, *_args, **_kwargs):
        if images:
            raise ValueError("this example takes no images")
        args, rank = self.args, self.accelerator.process_index
        params = samedraw.SamplingParams(
            temperature=args.temperature,
            top_k=args.top_k,
            top_p=args.top_p,
            min_p=args.min_p,
            repetition_penalty=args.repetition_penalty,
            filter_order="transformers",
            logprobs=0,
            logprobs_mode="processed_logprobs",
            return_sampling_mask=bool(args.top_k > 0 or args.top_p < 1 or args.min_p),
        )
        # TRL has already repeated each prompt for its group, so every row needs a seed of its own.
        seeds = [
            samedraw.derive_seed(args.seed, self._step, rank, i) for i in range(len(prompt_ids))
        ]
        inputs = self.processing_class.pad(
            {"input_ids": prompt_ids}, padding_side="left", return_tensors="pt"
        )
        with unwrap_model_for_generation(
            self.model_wrapped,
            self.accelerator,
            gradient_checkpointing_kwargs=args.gradient_checkpointing_kwargs,
        ) as model:
            result = model.generate(
                **inputs.to(self.accelerator.device),
                **self.generation_kwargs,
                custom_generate=samedraw.transformers.generate,
                sampling_params=[params.replace(seed=seed) for seed in seeds],
                return_dict_in_generate=True,
                return_padded=True,
            )
        if result.errors:
            raise RuntimeError(f"some rollouts failed: {result.errors}")
        rollout = result.padded

        def unpadded(tensor):
            rows = zip(tensor, rollout.token_ids != -100, strict=True)
            return [row[is_token].tolist() for row, is_token in rows]

        # TRL shuffles the kept sets with their tokens, and hands them back as `sampling_mask`.
        kept = unpadded(rollout.kept_token_ids) if params.return_sampling_mask else None
        return unpadded(rollout.token_ids), unpadded(rollout.logprobs), kept

    def _get_per_token_logps_and_entropies(
        self,
        model,
        input_ids,
        attention_mask,
        logits_to_keep,
        batch_size=None,
        *,
        sampling_mask=None,
        compute_aux_loss=False,
        **_image_inputs,
    ):
        if compute_aux_loss:
            raise ValueError("this example has no router loss; set router_aux_loss_coef=0")
        token_ids = input_ids.masked_fill(attention_mask == 0, -100)[:, -logits_to_keep:]
        positions = (attention_mask.cumsum(1) - 1).clamp(min=0)  # As `generate` counts them.
        logprobs, entropies = [], []
        for rows in torch.arange(len(input_ids)).split(batch_size or len(input_ids)):
            with self.accelerator.autocast():
                logits = model(
                    input_ids=input_ids[rows, :-1],
                    attention_mask=attention_mask[rows, :-1],
                    position_ids=positions[rows, :-1],
                    logits_to_keep=logits_to_keep,
                    use_cache=False,
                ).logits
            scores = samedraw.score(
                logits,
                token_ids[rows],
                temperature=self.args.temperature,
                kept_token_ids=None if sampling_mask is None else sampling_mask[rows],
                entropy_over="vocabulary",  # As in TRL, whatever the filters keep.
            )
            logprobs.append(scores.logprobs)
            entropies.append(scores.entropy)
        return torch.cat(logprobs), torch.cat(entropies), None


def share_of_digits(completions, **_):
    return [sum(map(str.isdecimal, text)) / max(len(text), 1) for text in completions]


def train(model, tokenizer, **settings):
    """Return the mean reward at each step. `settings` go to `GRPOConfig`."""
    defaults = {
        "learning_rate": 3e-5,
        "lr_scheduler_type": "constant",
        "per_device_train_batch_size": 16,
        "num_generations": 4,
        "max_completion_length": 8,
        "temperature": 0.9,
        "top_k": 50,
        "top_p": 0.95,
        "bf16": False,
        "use_cpu": not torch.cuda.is_available(),
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }
    with tempfile.TemporaryDirectory() as folder:
        trainer = SamedrawGRPOTrainer(
            model,
            reward_funcs=share_of_digits,
            args=GRPOConfig(folder, **(defaults | settings)),
            train_dataset=Dataset.from_dict({"prompt": PROMPTS}),
            processing_class=tokenizer,
        )
        trainer.train()
    return [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=10)
    given = parser.parse_args()
    rewards = train(
        AutoModelForCausalLM.from_pretrained(given.model, dtype="float32"),
        AutoTokenizer.from_pretrained(given.model),
        max_steps=given.steps,
    )
    print("Mean reward at each step:", *(f"{reward:.2f}" for reward in rewards))
