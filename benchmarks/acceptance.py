"""How often a real drafter's tokens are accepted: greedy, with shared noise, and by the ratio test.

The target decodes plainly, and both models' logits are kept for each position of that text. Each
kind of draft is then tried at every position. Last, speculative decoding runs on the same logits,
and must give the same text. Rows after a rejected draft count for nothing, so it needs no others.
"""

import argparse

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from samedraw import Runner, SamplingParams

PROMPTS = (
    "Write a short story about a lighthouse keeper.",
    "Explain how a hash table works.",
    "Write a Python function that merges two sorted lists.",
    "What caused the fall of the Roman Empire?",
    "Plan a weekend in Lisbon.",
    "Write a poem about the first snow.",
    "How do vaccines work?",
    "Draft an email that asks a landlord to mend a boiler.",
)
SETTINGS = {
    "T = 1": SamplingParams(),
    "T = 0.7, top-p 0.9": SamplingParams(temperature=0.7, top_p=0.9),
}


def start(
    vocab_size: int, prompt: list[int], params: SamplingParams, count: int
) -> tuple[Runner, list[str]]:
    runner, req_ids = Runner(vocab_size), [str(i) for i in range(count)]
    for i, req_id in enumerate(req_ids):
        runner.add_request(req_id, prompt, params.for_completion(i))
    return runner, req_ids


def decode(
    model: torch.nn.Module, runner: Runner, req_ids: list[str], prompt: list[int], length: int
) -> tuple[Tensor, Tensor]:
    """Return the tokens `[requests, length]`, and the logits that each was drawn from."""
    inputs, cache, tokens, logits = torch.tensor([prompt] * len(req_ids)), None, [], []
    for _ in range(length):
        result = model(inputs, cache=cache, logits_to_keep=1)
        cache = result.cache
        logits.append(result.logits[:, -1])
        inputs = runner.step(req_ids, logits[-1]).sampled_token_ids.long()
        tokens.append(inputs)
    return torch.cat(tokens, dim=1), torch.stack(logits, dim=1)


def acceptance(runner: Runner, req_ids: list[str], target: Tensor, draft: Tensor) -> Tensor:
    """By position: is a greedy draft accepted, is a proposed one, and the ratio test's chance."""
    results = []
    for p, q in zip(target.unbind(1), draft.unbind(1), strict=True):
        overlaps = [
            torch.minimum(*(runner.trace(req_id, row[i])[-1][1].softmax(0) for row in (p, q))).sum()
            for i, req_id in enumerate(req_ids)
        ]
        proposed = runner.propose(req_ids, q)
        tokens = runner.step(req_ids, p).sampled_token_ids[:, 0]
        results.append(
            torch.stack([q.argmax(1) == tokens, proposed == tokens, torch.stack(overlaps)], 1)
        )
    return torch.cat(results)


def speculate(runner: Runner, req_id: str, target: Tensor, draft: Tensor, num_drafts: int) -> int:
    """Decode one request with proposed drafts, and return the number of steps."""
    steps = 0
    while (done := len(runner.output_token_ids(req_id))) < len(target):
        drafts = torch.empty(1, min(num_drafts, len(target) - done - 1), dtype=torch.int32)
        for i in range(count := drafts.shape[1]):
            drafts[:, i] = runner.propose([req_id], draft[done + i, None], drafts[:, :i])
        runner.step(
            [req_id], target[done : done + count + 1], draft_token_ids=drafts, num_drafts=[count]
        )
        steps += 1
    return steps


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--drafter", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--completions", type=int, default=4, help="of each prompt")
    parser.add_argument("--tokens", type=int, default=48, help="in each completion")
    parser.add_argument("--drafts", type=int, default=4, help="in each step")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.target)
    model, drafter = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        for name in (args.target, args.drafter)
    )

    print("| Sampling | Greedy drafts | `propose` | Ratio test, expected | Tokens a step |")
    print("|---|--:|--:|--:|--:|")
    for name, params in SETTINGS.items():
        results, steps = [], 0
        for number, text in enumerate(PROMPTS):
            if tokenizer.chat_template is not None:
                text = tokenizer.apply_chat_template(
                    [{"role": "user", "content": text}], add_generation_prompt=True, tokenize=False
                )
            prompt = tokenizer.encode(text)
            batch = (
                model.config.vocab_size,
                prompt,
                params.replace(seed=1000 * number),
                args.completions,
            )
            tokens, target = decode(model, *start(*batch), prompt, args.tokens)
            whole = torch.cat([torch.tensor([prompt] * len(tokens)), tokens[:, :-1]], dim=1)
            draft = drafter(whole, logits_to_keep=args.tokens).logits
            results.append(acceptance(*start(*batch), target, draft))
            runner, req_ids = start(*batch)
            for i, req_id in enumerate(req_ids):
                steps += speculate(runner, req_id, target[i], draft[i], args.drafts)
                if runner.output_token_ids(req_id) != tokens[i].tolist():
                    raise SystemExit(f"drafts changed completion {i} of prompt {number}")
        table = torch.cat(results)
        rates = " | ".join(f"{rate:.2f}" for rate in table.mean(0))
        print(f"| {name} | {rates} | {len(table) / steps:.2f} |", flush=True)
    print(f"\n{len(table):,} positions a row. Drafts changed no token.")


if __name__ == "__main__":
    main()
