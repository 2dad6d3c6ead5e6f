"""A call for each place where samedraw takes a tensor."""

import torch

from reference.scenarios import pack_bits
from samedraw import Runner, SamplingParams, explain, sample, score
from samedraw.output import KeptSets

VOCAB = 40
PARAMS = SamplingParams(seed=3, logprobs=2, prompt_logprobs=1, frequency_penalty=2)
LOGITS = torch.arange(2 * VOCAB).reshape(2, VOCAB).float().sin()
MASK = pack_bits(LOGITS > 0)
IDS = torch.tensor([[5, 7], [9, 2]])
COUNTS = torch.tensor([2, 1])
AB = ["a", "b"]


def runner_calls(make_runner):
    """Maps a name to a good tensor for an argument, and a call that returns plain data."""

    def filled():
        runner = make_runner(VOCAB)
        for req_id in AB:
            runner.add_request(req_id, [1, 2, 3], PARAMS)
        return runner

    def step(req_ids=AB, logits=LOGITS, **keywords):
        return filled().step(req_ids, logits, **keywords).tolists()

    def run(logits=LOGITS, drafts=IDS[:1], **keywords):
        runner = filled()
        batch = runner.prepare(["a"], draft_token_ids=drafts, num_drafts=[1])
        return runner.run(batch, logits, **keywords).tolists()

    def after(call):
        runner = filled()
        call(runner)
        return runner.step(AB, LOGITS).tolists(), runner.output_token_ids("b")

    def trace(logits=LOGITS[0], mask=None):
        return [(name, row.tolist()) for name, row in filled().trace("a", logits, mask)]

    def added(prompt=(1, 2, 3), output=()):
        runner = make_runner(VOCAB)
        runner.add_request("a", prompt, PARAMS.replace(repetition_penalty=2), output)
        return runner.step(["a"], LOGITS[:1]).tolists()

    return {
        "step logits": (LOGITS, lambda x: step(logits=x)),
        "step grammar_bitmask": (MASK, lambda x: step(grammar_bitmask=x)),
        "step draft_token_ids": (
            IDS[:1].int(),
            lambda x: step(["a"], draft_token_ids=x, num_drafts=[1]),
        ),
        "step one request's draft_token_ids": (
            IDS[0, :1],
            lambda x: step(["a"], draft_token_ids={"a": x}),
        ),
        "step num_drafts": (
            COUNTS[1:],
            lambda x: step(["a"], draft_token_ids=IDS[:1], num_drafts=x),
        ),
        "run logits": (LOGITS, run),
        "run grammar_bitmask": (MASK, lambda x: run(grammar_bitmask=x)),
        "run draft_token_ids": (IDS[1:], lambda x: run(draft_token_ids=x)),
        "prepare draft_token_ids": (IDS[1:], lambda x: run(drafts=x)),
        "append token_ids": (IDS[0].int(), lambda x: after(lambda r: r.append(AB, x))),
        "append counts": (COUNTS.int(), lambda x: after(lambda r: r.append(AB, IDS, x))),
        "score_prompt logits": (LOGITS, lambda x: after(lambda r: r.score_prompt("a", x))),
        "trace logits": (LOGITS[0], trace),
        "trace grammar_bitmask": (MASK[0], lambda x: trace(mask=x)),
        "add_request prompt_token_ids": (IDS[0], added),
        "add_request output_token_ids": (IDS[0], lambda x: added(output=x)),
    }


def _sampled(logits=LOGITS, prompts=IDS, **keywords):
    return sample(logits, PARAMS.replace(repetition_penalty=2), prompts, **keywords).tolists()


def _scored(logits=LOGITS, token_ids=IDS[:, 0], **keywords):
    return [part is None or part.tolist() for part in score(logits, token_ids, **keywords)]


def _kept(offsets):
    return KeptSets(IDS.flatten(), offsets, torch.zeros(2, dtype=torch.bool))


def _proposed(logits=LOGITS, drafts=IDS, **keywords):
    runner = Runner(VOCAB)
    for req_id in AB:
        runner.add_request(req_id, [1, 2, 3], PARAMS)
    return runner.propose(AB, logits, drafts, **keywords).tolist()


CALLS = runner_calls(Runner) | {
    "propose logits": (LOGITS, _proposed),
    "propose draft_token_ids": (IDS, lambda x: _proposed(drafts=x)),
    "propose grammar_bitmask": (MASK, lambda x: _proposed(grammar_bitmask=x)),
    "propose batch_processor's": (LOGITS, lambda x: _proposed(batch_processor=lambda _: x)),
    "sample logits": (LOGITS, _sampled),
    "sample grammar_bitmask": (MASK, lambda x: _sampled(grammar_bitmask=x)),
    "sample prompt_token_ids": (IDS, lambda x: _sampled(prompts=x)),
    "sample output_token_ids": (IDS, lambda x: _sampled(output_token_ids=x)),
    "sample positions": (COUNTS, lambda x: _sampled(output_token_ids=IDS, positions=x)),
    "sample eos_token_ids": (IDS[0], lambda x: _sampled(eos_token_ids=x)),
    "score logits": (LOGITS, _scored),
    "score token_ids": (IDS[:, 0], lambda x: _scored(token_ids=x)),
    "score temperature": (COUNTS / 4, lambda x: _scored(temperature=x)),
    "score named_token_ids": (IDS[0], lambda x: _scored(named_token_ids=x)),
    "score kept_token_ids": (torch.tensor([0, 2, 4]), lambda x: _scored(kept_token_ids=_kept(x))),
    "explain logits": (LOGITS[0], lambda x: str(explain(x, PARAMS))),
    "explain grammar_bitmask": (
        MASK[0],
        lambda x: str(explain(LOGITS[0], PARAMS, grammar_bitmask=x)),
    ),
    "params stop_token_ids": (IDS[0], lambda x: SamplingParams(stop_token_ids=x)),
    "params bad_words_token_ids": (IDS, lambda x: SamplingParams(bad_words_token_ids=x)),
    "params temperature": (torch.tensor(0.5), lambda x: SamplingParams(temperature=x)),
    "params top_k": (torch.tensor(5), lambda x: SamplingParams(top_k=x)),
}


def stacked(tensor):
    """Taking `[-1]` of this gives `tensor`, with an offset into its storage."""
    return torch.stack([torch.zeros_like(tensor), tensor])


def returned(row):
    """The lists of a step in which the processor of "a" returns `row`, and "b" has none."""
    runner = Runner(VOCAB)
    runner.add_request("a", [1], PARAMS.replace(logits_processors=[lambda *_: row]))
    runner.add_request("b", [1], PARAMS)
    return runner.step(AB, LOGITS).tolists()
