"""JSON that fits a schema: xgrammar writes the bitmask, and samedraw samples under it.

.venv/bin/python examples/json_grammar.py
"""

import json

import torch
import xgrammar
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from samedraw import Runner, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCHEMA = {
    "type": "object",
    "properties": {
        "animal": {"type": "string", "pattern": "^[A-Za-z ]{1,16}$"},
        "legs": {"type": "integer", "minimum": 0, "maximum": 100},
        "habitat": {"enum": ["land", "water", "air"]},
    },
    "required": ["animal", "legs", "habitat"],
    "additionalProperties": False,
}


@torch.inference_mode()
def generate(model, tokenizer, question, params):
    vocab_size = model.config.vocab_size
    vocabulary = xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=vocab_size)
    grammar = xgrammar.GrammarCompiler(vocabulary).compile_json_schema(SCHEMA, any_whitespace=False)
    matcher = xgrammar.GrammarMatcher(grammar)
    bitmask = xgrammar.allocate_token_bitmask(1, vocab_size)

    chat = [{"role": "user", "content": question}]
    history = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    runner = Runner(vocab_size, eos_token_ids=vocabulary.stop_token_ids)
    runner.add_request("a", history, params)
    cache = DynamicCache()
    while True:
        unseen = torch.tensor([history[cache.get_seq_length() :]])
        logits = model(unseen, cache=cache, logits_to_keep=1).logits[0]
        matcher.fill_next_token_bitmask(bitmask)
        lists = runner.step(["a"], logits, grammar_bitmask=bitmask).tolists()
        if lists.errors:
            raise RuntimeError(lists.errors["a"])
        if lists.finish_reasons[0]:
            return tokenizer.decode(runner.output_token_ids("a"), skip_special_tokens=True)
        history += lists.sampled_token_ids[0]
        matcher.accept_token(history[-1])


if __name__ == "__main__":
    text = generate(
        AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        AutoTokenizer.from_pretrained(MODEL),
        "Describe a spider in JSON.",
        SamplingParams(temperature=0.7, seed=1),
    )
    print(json.dumps(json.loads(text), indent=2))
