"""Speculative decoding with drafts copied from the prompt: fewer forward passes, the same text.

.venv/bin/python examples/prompt_lookup.py
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from samedraw import Runner, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TASK = (
    "Copy this sentence exactly: The ferry leaves the north pier at seven, stops at both islands, "
    "and is back in the harbour before the evening tide."
)
PARAMS = SamplingParams(temperature=0.6, top_p=0.9, seed=1, max_tokens=32, logprobs=0)


def look_up(history, limit):
    """Up to `limit` tokens that followed the latest earlier copy of the history's last two."""
    for end in range(len(history) - 1, 1, -1):
        if history[end - 2 : end] == history[-2:]:
            return history[end : end + limit]
    return []


@torch.inference_mode()
def generate(model, prompt, params, max_drafts):
    """Returns a TokenLogprobs for each new token, and the number of forward passes."""
    runner = Runner(model.config.vocab_size, eos_token_ids=[model.config.eos_token_id])
    runner.add_request("a", prompt, params)
    cache, history, entries, passes = DynamicCache(), list(prompt), [], 0
    while True:
        drafts = look_up(history, max_drafts)
        unseen = torch.tensor([history[cache.get_seq_length() :] + drafts])
        logits = model(unseen, cache=cache, logits_to_keep=len(drafts) + 1).logits[0]
        lists = runner.step(["a"], logits, draft_token_ids={"a": drafts}).tolists()
        history += lists.sampled_token_ids[0]
        entries += lists.logprobs[0]
        passes += 1
        if lists.finish_reasons[0]:
            return entries, passes
        if rejected := cache.get_seq_length() - (len(history) - 1):
            cache.crop(-rejected)


def main(model, tokenizer):
    chat = [{"role": "user", "content": TASK}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    runs = [generate(model, prompt, PARAMS, max_drafts) for max_drafts in (0, 6)]
    texts = [tokenizer.decode([entry.token_id for entry in entries]) for entries, _ in runs]
    for name, text, (entries, passes) in zip(("plain", "drafts"), texts, runs, strict=True):
        print(f"{name}: {len(entries)} tokens in {passes} forward passes\n  {text!r}")
    if texts[0] != texts[1]:
        raise SystemExit("The texts differ: the model's logits depend on the number of rows.")
    return runs


if __name__ == "__main__":
    main(
        AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        AutoTokenizer.from_pretrained(MODEL),
    )
