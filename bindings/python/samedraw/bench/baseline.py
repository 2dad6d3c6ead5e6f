"""The usual way to sample in PyTorch, with a sort and dense tables, to compare against."""

import torch
from torch import Tensor

from samedraw.bench.timing import Step
from samedraw.bench.workloads import Workload


def sort_sampler(workload: Workload, rows: int, vocab_size: int, device: str = "cpu") -> Step:
    """Return a step for the parameters that the standard workloads use."""
    params = workload.params
    seen = torch.zeros(rows, vocab_size, dtype=torch.bool, device=device)
    counts = torch.zeros(rows, vocab_size, device=device)
    for row, (prompt, output) in enumerate(workload.histories(rows, vocab_size)):
        seen[row, prompt + output] = True
        counts[row] = torch.tensor(output, dtype=torch.long).bincount(minlength=vocab_size)

    def step(logits: Tensor) -> object:
        x = logits.float()
        logprobs = None if params.logprobs is None else x.log_softmax(-1)
        if (penalty := params.repetition_penalty) != 1:
            x = torch.where(seen, torch.where(x > 0, x / penalty, x * penalty), x)
        if params.frequency_penalty or params.presence_penalty:
            x = x - (params.frequency_penalty * counts + params.presence_penalty * (counts > 0))
        if params.temperature == 0:
            return x.argmax(-1)
        x = x / params.temperature
        if params.min_p:
            p = x.softmax(-1)
            x.masked_fill_(p < params.min_p * p.amax(-1, keepdim=True), -torch.inf)
        if params.top_k or params.top_p < 1:
            ordered, ids = x.sort(descending=True)
            ordered[:, params.top_k or vocab_size :] = -torch.inf
            p = ordered.softmax(-1)
            x.scatter_(1, ids, ordered.masked_fill(p.cumsum(-1) - p >= params.top_p, -torch.inf))
        tokens = (x.softmax(-1) / torch.empty_like(x).exponential_()).argmax(-1, keepdim=True)
        if params.return_sampling_mask:
            return tokens, x.log_softmax(-1).gather(1, tokens), x > -torch.inf
        if logprobs is None:
            return tokens
        own = logprobs.gather(1, tokens)
        return tokens, own, (logprobs >= own).sum(-1), logprobs.topk(params.logprobs or 0)

    return step
