"""`to_model_runner_output`, read back as vLLM's scheduler reads it."""

import math
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import engine as engines
from harness.mixed import mixed_requests
from harness.models import TINY_VOCAB
from vllm.v1.outputs import ModelRunnerOutput, SamplerOutput

import samedraw
from samedraw import Runner, SamplingParams
from samedraw.vllm import to_model_runner_output

VOCAB = 301
HAS_MASKS = "sampling_masks" in ModelRunnerOutput.__dataclass_fields__
HAS_NAMED_PROMPT = "prompt_token_id_logprobs_dict" in ModelRunnerOutput.__dataclass_fields__
REQUESTS = {
    "top": SamplingParams(seed=1, logprobs=3, top_k=4),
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


def test_each_request_reads_back_its_own_tokens_and_logprobs():
    check(to_model_runner_output(step(list(REQUESTS)), unfinished=["prefill"]))


@pytest.mark.ranks
def test_gathered_output_reads_back_the_same(tmp_path):
    ranks = [subprocess.Popen([sys.executable, __file__, str(rank), tmp_path]) for rank in range(2)]
    assert [rank.wait() for rank in ranks] == [0, 0]
    gathered = pickle.loads((tmp_path / "gathered").read_bytes())
    check(to_model_runner_output(gathered, unfinished=["prefill"]))


def test_an_unfinished_prefill_gets_no_token_even_if_its_row_was_sampled():
    output = to_model_runner_output(step(["top", "narrow"]), unfinished=["top"])
    assert (output.req_ids, output.sampled_token_ids) == (["top", "narrow"], [[], [0]])
    assert sliced(output, "narrow", 1)[1:3] == ([[0]], [[0.0]])


def test_kept_sets_are_found_behind_a_request_that_has_none():
    logits = torch.cat([rows_of("none"), rows_of("top")])
    out = samedraw.sample(
        logits, [SamplingParams(), SamplingParams(top_k=4, return_sampling_mask=True)]
    )
    if not HAS_MASKS:
        with pytest.raises(ValueError, match="no place for the results of return_sampling_mask"):
            to_model_runner_output(out)
        return
    masks = to_model_runner_output(out).sampling_masks
    kept = sorted(logits[1].topk(4).indices.tolist())
    assert [masks.slice_request(i, 1).to_nested_list() for i in range(2)] == [[[]], [kept]]


@engines.only_v1
def test_the_manuals_model_runner_gives_vllms_greedy_text_under_chunked_prefill(tiny_model):
    page = Path(__file__).parents[2].joinpath("docs/plugins.md").read_text()
    names = {}
    exec(re.search(r"```python[^\n]*\n(from samedraw import Runner.*?)```", page, re.S)[1], names)
    sampling, num_unfinished = names["Sampling"](TINY_VOCAB, 16), []

    with engines.start(tiny_model, stock=True, **engines.CHUNKED) as engine:
        stock = engines.run(engine, mixed_requests(12, seed=2, temperature=0.0, logprobs=2))
        engine.reset_prefix_cache()
        model_runner = engines.model_runner(engine)
        execute_model, sample_tokens = model_runner.execute_model, model_runner.sample_tokens

        def execute_with_runner(scheduled, *args, **kwargs):
            sampling.forget(scheduled)
            return execute_model(scheduled, *args, **kwargs)

        def sample_with_runner(grammar_output):
            state, req_ids = model_runner.execute_model_state, model_runner.input_batch.req_ids
            states = [model_runner.requests[req_id] for req_id in req_ids]
            output = sampling.sample(state.scheduler_output, states, state.logits)
            num_unfinished.append(output.sampled_token_ids.count([]))
            # vLLM's own model runner still has to feed these tokens to the model.
            tokens = dict(zip(output.req_ids, output.sampled_token_ids, strict=True))
            ids = torch.tensor([tokens[req_id] or [0] for req_id in req_ids], dtype=torch.int32)
            model_runner.sampler = lambda **_: SamplerOutput(ids, None)
            sample_tokens(grammar_output)
            return output

        model_runner.execute_model = execute_with_runner
        model_runner.sample_tokens = sample_with_runner
        ours = engines.run(engine, mixed_requests(12, seed=2, temperature=0.0, logprobs=2))

    assert sum(num_unfinished) > 5
    for name, theirs in stock.items():
        got, wanted = ours[name].outputs[0], theirs.outputs[0]
        assert list(got.token_ids) == list(wanted.token_ids)
        assert got.cumulative_logprob == pytest.approx(wanted.cumulative_logprob, abs=1e-3)


def test_a_step_with_no_logprobs_has_no_table():
    output = to_model_runner_output(step(["none"]).tolists())
    assert (output.logprobs, output.num_nans_in_logits) == (None, {"none": 0})
    assert not HAS_MASKS or output.sampling_masks is None


PROMPT = [4, 9, 2, 7]


def score_prompt(**fields):
    """Return a step that ends PROMPT's prefill, and the logprobs at each place in it."""
    logits = torch.randn(4, VOCAB, generator=torch.Generator().manual_seed(0))
    runner = Runner(VOCAB)
    runner.add_request("a", PROMPT, SamplingParams(**fields))
    runner.score_prompt("a", logits[:3], 0)
    return runner.step(["a"], logits[3:]), logits[:3].log_softmax(-1)


def test_prompt_logprobs_have_a_row_for_each_token_after_the_first():
    out, table = score_prompt(prompt_logprobs=2)
    ids, values = to_model_runner_output(out).prompt_logprobs_dict["a"][:2]
    assert ids.tolist() == [
        [t, *row.topk(2).indices.tolist()] for t, row in zip(PROMPT[1:], table, strict=True)
    ]
    torch.testing.assert_close(values, table.gather(1, ids.long()))
    out, _ = score_prompt(prompt_logprobs=2, prompt_logprob_start=2)
    assert to_model_runner_output(out).prompt_logprobs_dict["a"][0].tolist() == ids[1:].tolist()


def test_named_tokens_in_the_prompt_have_a_table_of_their_own():
    out, table = score_prompt(prompt_logprob_token_ids=[5, 6], prompt_logprob_start=2)
    if not HAS_NAMED_PROMPT:
        with pytest.raises(ValueError, match="no place for the results of prompt_logprob_token"):
            to_model_runner_output(out)
        return
    output = to_model_runner_output(out)
    assert output.prompt_logprobs_dict == {}
    torch.testing.assert_close(output.prompt_token_id_logprobs_dict["a"], table[1:, [5, 6]])
    out, table = score_prompt(prompt_logprob_token_ids=[[-1, 6], [], [5]])
    want = torch.full((3, 2), -torch.inf)
    want[0, 1], want[2, 0] = table[0, 6], table[2, 5]
    torch.testing.assert_close(to_model_runner_output(out).prompt_token_id_logprobs_dict["a"], want)


def gather_on_rank(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    gathered = samedraw.dp.gather(step(list(REQUESTS)[3 * rank : 3 * rank + 3]))
    if rank == 0:
        Path(folder, "gathered").write_bytes(pickle.dumps(gathered))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    gather_on_rank(int(sys.argv[1]), sys.argv[2])
