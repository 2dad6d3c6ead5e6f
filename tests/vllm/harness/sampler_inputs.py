"""What a plugin's model runner passes to `samedraw.vllm.Sampler`, made without an engine."""

from types import SimpleNamespace

import torch
import vllm

from harness.models import TINY_VOCAB


def metadata(num_rows, **fields):
    """What a plugin's own copy of `SamplingMetadata` holds for plain sampling at T = 1."""
    plain = {
        "temperature": torch.ones(num_rows),
        "all_greedy": False,
        "top_k": None,
        "top_p": None,
        "generators": {},
        "max_num_logprobs": None,
        "no_penalties": True,
        "allowed_token_ids_mask": None,
        "bad_words_token_ids": {},
        "output_token_ids": [],
        "logitsprocs": SimpleNamespace(all=[]),
    }
    return SimpleNamespace(**plain | fields)


def penalised(prompts, outputs, **fields):
    num_rows = len(outputs)
    return metadata(
        num_rows,
        no_penalties=False,
        repetition_penalties=torch.full((num_rows,), 2.0),
        frequency_penalties=torch.ones(num_rows),
        presence_penalties=torch.zeros(num_rows),
        prompt_token_ids=prompts,
        output_token_ids=outputs,
        max_num_logprobs=-1,
        **fields,
    )


def request(prompt=(1,), output=(), req_id="a", **fields):
    return SimpleNamespace(
        req_id=req_id,
        prompt_token_ids=list(prompt),
        output_token_ids=list(output),
        sampling_params=vllm.SamplingParams(**fields),
    )


def random_logits(num_rows):
    return torch.randn(num_rows, TINY_VOCAB, generator=torch.Generator().manual_seed(0))
