"""`to_model_runner_output`, read back as vLLM's scheduler reads it."""

import math
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import samedraw
from samedraw import Runner, SamplingParams
from samedraw.vllm import to_model_runner_output

VOCAB = 301
REQUESTS = {
    "top": SamplingParams(seed=1, logprobs=3, return_sampling_mask=True, top_k=4),
    "none": SamplingParams(seed=2),
    "drafted": SamplingParams(temperature=0, logprobs=1),
    "named": SamplingParams(seed=3, logprob_token_ids=[8, 0], logprobs_mode="raw_logits"),
    "failed": SamplingParams(seed=4, logprobs=0, allowed_token_ids=[1], logit_bias={1: -math.inf}),
    "narrow": SamplingParams(
        seed=5, logprobs=3, allowed_token_ids=[0], logprobs_mode="processed_logprobs"
    ),
}


def rows_of(req_id):
    generator = torch.Generator().manual_seed(list(REQUESTS).index(req_id))
    return torch.randn(3 if req_id == "drafted" else 1, VOCAB, generator=generator)


def step(req_ids):
    runner = Runner(VOCAB)
    for req_id in req_ids:
        runner.add_request(req_id, [1, 2], REQUESTS[req_id])
    drafts = (
        {"drafted": [rows_of("drafted")[0].argmax().item(), 0]} if "drafted" in req_ids else None
    )
    logits = torch.cat([torch.zeros(1, VOCAB), *map(rows_of, req_ids)])
    return runner.step([None, *req_ids], logits, draft_token_ids=drafts)


def sliced(output, req_id, num_columns):
    """The request's tokens, then its ids, values and ranks."""
    i = output.req_ids.index(req_id)
    tokens = output.sampled_token_ids[i]
    ids, values, ranks, _ = output.logprobs.slice_request(i, len(tokens))
    return tokens, ids[:, :num_columns].tolist(), values[:, :num_columns].tolist(), ranks.tolist()


def check(output):
    assert output.req_ids == [*REQUESTS, "prefill"]
    assert [len(tokens) for tokens in output.sampled_token_ids] == [1, 1, 2, 1, 0, 1, 0]
    if hasattr(output, "req_id_to_index"):  # Later releases dropped it.
        assert [output.req_id_to_index[req_id] for req_id in output.req_ids] == list(range(7))

    for req_id, n in (("top", 3), ("drafted", 1)):
        tokens, ids, values, ranks = sliced(output, req_id, 1 + n)
        table = rows_of(req_id).log_softmax(-1)[: len(tokens)]
        assert ids == [
            [t, *row.topk(n).indices.tolist()] for t, row in zip(tokens, table, strict=True)
        ]
        np.testing.assert_allclose(values, table.gather(1, torch.tensor(ids)), atol=1e-5)
        assert ranks == [(row >= row[t]).sum() for t, row in zip(tokens, table, strict=True)]

    (token,), ids, values, _ = sliced(output, "named", 3)
    assert ids == [[token, 8, 0]]
    assert values == rows_of("named")[:, [token, 8, 0]].tolist()

    _, (ids,), (values,), _ = sliced(output, "narrow", 4)
    assert dict(zip(ids, values, strict=True)) == {0: 0.0, 1: -math.inf, 2: -math.inf}
    kept = sorted(rows_of("top")[0].topk(4).indices.tolist())
    assert output.sampling_masks.slice_request(0, 1).to_nested_list() == [kept]


def test_each_request_reads_back_its_own_tokens_and_logprobs():
    check(to_model_runner_output(step(list(REQUESTS)), unfinished=["prefill"]))


@pytest.mark.ranks
def test_gathered_output_reads_back_the_same(tmp_path):
    ranks = [subprocess.Popen([sys.executable, __file__, str(rank), tmp_path]) for rank in range(2)]
    assert [rank.wait() for rank in ranks] == [0, 0]
    gathered = pickle.loads((tmp_path / "gathered").read_bytes())
    check(to_model_runner_output(gathered, unfinished=["prefill"]))


def test_a_step_with_no_logprobs_has_no_table():
    output = to_model_runner_output(step(["none"]).tolists())
    assert (output.logprobs, output.sampling_masks, output.num_nans_in_logits) == (
        None,
        None,
        {"none": 0},
    )


def test_prompt_logprobs_have_a_row_for_each_token_after_the_first():
    prompt, logits = [4, 9, 2, 7], torch.randn(4, VOCAB, generator=torch.Generator().manual_seed(0))
    runner = Runner(VOCAB)
    runner.add_request("top", prompt, SamplingParams(prompt_logprobs=2))
    runner.add_request(
        "named", prompt, SamplingParams(prompt_logprob_token_ids=[5, 6], prompt_logprob_start=2)
    )
    for req_id in ("top", "named"):
        runner.score_prompt(req_id, logits[:3], 0)
    output = to_model_runner_output(runner.step(["top", "named"], logits[[3, 3]]))

    table = logits[:3].log_softmax(-1)
    assert output.prompt_logprobs_dict.keys() == {"top"}
    ids, values = output.prompt_logprobs_dict["top"][:2]
    assert ids.tolist() == [
        [t, *row.topk(2).indices.tolist()] for t, row in zip(prompt[1:], table, strict=True)
    ]
    torch.testing.assert_close(values, table.gather(1, ids.long()))
    torch.testing.assert_close(output.prompt_token_id_logprobs_dict["named"], table[1:, [5, 6]])


def gather_on_rank(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    gathered = samedraw.dp.gather(step(list(REQUESTS)[3 * rank : 3 * rank + 3]))
    if rank == 0:
        Path(folder, "gathered").write_bytes(pickle.dumps(gathered))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    gather_on_rank(int(sys.argv[1]), sys.argv[2])
