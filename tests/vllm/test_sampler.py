"""How `samedraw.vllm.Sampler` reads a step's metadata, requests and seeds."""

import math
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import vllm
from harness.engine import only_v1
from harness.models import TINY_VOCAB
from harness.sampler_inputs import metadata, penalised, random_logits, request
from transformers import AutoTokenizer

import samedraw
from samedraw.vllm import Sampler


def test_seeds_and_positions_give_the_runners_tokens():
    logits, seeds, positions = random_logits(32), list(range(32)), torch.arange(5, 37)
    runner = samedraw.Runner(TINY_VOCAB)
    for seed, position in zip(seeds, positions.tolist(), strict=True):
        runner.add_request(str(seed), [0] * (position + 1), samedraw.SamplingParams(seed=seed))
    out = Sampler()(logits, metadata(32), seeds=seeds, positions=positions)
    assert torch.equal(
        out.sampled_token_ids, runner.step(list(map(str, seeds)), logits).sampled_token_ids
    )


def test_controls_read_the_requests_history_and_text(tiny_model):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    logits = torch.zeros(3, TINY_VOCAB)
    logits[:, 64:67] = torch.tensor([3.0, 2, 1])  # "a", "b" and "c"
    requests = [
        request([64], [65], extra_args={"no_repeat_ngram_size": 1}),
        None,
        request(extra_args={"bad_words": ["a"]}),
    ]
    out = Sampler(tokenizer=tokenizer)(logits, metadata(3, all_greedy=True), requests=requests)
    assert out.sampled_token_ids.tolist() == [[66], [64], [65]]


def test_controls_tied_to_a_position_read_the_requests_limit_and_stop_ids():
    requests = [
        request(output=[0, 0], max_tokens=3, extra_args={"forced_eos_token_id": 1}),
        request(output=[0], max_tokens=3, extra_args={"forced_eos_token_id": 1}),
        request(stop_token_ids=[3], extra_args={"min_length": 2}),
    ]
    out = Sampler()(
        torch.arange(4.0).expand(3, -1), metadata(3, all_greedy=True), requests=requests
    )
    assert out.sampled_token_ids.tolist() == [[1], [3], [2]]


def test_a_generator_repeats_its_row_wherever_it_is_and_moves_on_each_step():
    def tokens(row):
        batch = metadata(3, generators={row: torch.Generator().manual_seed(5)})
        return torch.cat(
            [Sampler()(torch.zeros(3, 1000), batch).sampled_token_ids for _ in range(8)], 1
        )

    first, second = tokens(0), tokens(2)
    assert torch.equal(first[0], second[2])
    assert not torch.equal(first[1], second[1])
    assert len(first[0].unique()) > 5


def test_one_rows_named_tokens_leave_the_other_rows_their_top_n():
    logits = random_logits(2)
    out = Sampler()(logits, metadata(2, max_num_logprobs=2, logprob_token_ids={0: [9, 3, 4]}))
    ids = out.logprobs_tensors.logprob_token_ids
    assert ids[0, 1:].tolist() == [9, 3, 4]
    assert ids[1, 1:3].tolist() == logits[1].topk(2).indices.tolist()


def test_a_token_in_flight_counts_for_no_penalty_and_ends_no_bad_word():
    batch = metadata(
        1,
        no_penalties=False,
        repetition_penalties=torch.ones(1),
        frequency_penalties=torch.ones(1),
        presence_penalties=torch.zeros(1),
        output_token_ids=[[1, 1, -1]],
        bad_words_token_ids={0: [[1, 2], [3]]},
        max_num_logprobs=-1,
    )
    out = Sampler("processed_logits")(torch.zeros(1, 5), batch)
    assert out.logprobs_tensors.logprobs.tolist() == [[0, -2, 0, -math.inf, 0]]


def test_a_heads_padding_is_never_drawn(tiny_model):
    logits = torch.zeros(1, TINY_VOCAB + 63)
    logits[0, TINY_VOCAB:] = 9
    # vLLM's spelling of no top-k.
    batch = metadata(1, top_k=torch.tensor([TINY_VOCAB]), max_num_logprobs=0)
    config = vllm.EngineArgs(tiny_model, enforce_eager=True).create_engine_config()
    with vllm.config.set_current_vllm_config(config):  # As vLLM builds a worker.
        in_a_worker = Sampler()
    for sampler in (in_a_worker, Sampler(vocab_size=TINY_VOCAB)):
        out = sampler(logits, batch)
        assert out.sampled_token_ids < TINY_VOCAB
        assert out.logprobs_tensors.logprobs.item() == pytest.approx(-math.log(TINY_VOCAB))


def test_values_that_fp32_rounds_out_of_range_are_the_nearest_within_it():
    batch = metadata(
        3,
        top_p=torch.tensor([1e-50, 1, 1], dtype=torch.float64).float(),
        temperature=torch.tensor([9.0, 0, 0]),
        no_penalties=False,
        repetition_penalties=torch.tensor([1, 1e39, 1e-50], dtype=torch.float64).float(),
        frequency_penalties=torch.zeros(3),
        presence_penalties=torch.zeros(3),
        prompt_token_ids=torch.tensor([[0], [2], [0]]),
        output_token_ids=[[], [], []],
    )
    out = Sampler()(torch.tensor([1.0, 2, 3]).expand(3, -1), batch)
    assert out.sampled_token_ids.tolist() == [[2], [1], [0]]


@only_v1
def test_it_imports_none_of_v1s_sampling_modules():
    code = (
        "import sys; from samedraw.vllm import Sampler, to_model_runner_output;"
        "print([name for name in sys.modules if name.startswith('vllm.v1.sample.')])"
    )
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert result.stdout.splitlines()[-1] == "[]"


def test_rows_may_move_and_their_lists_may_change_in_place_between_calls():
    bias = type("LogitBiasLogitsProcessor", (), {"biases": {0: {3: 2.0}}})()
    batch = penalised(torch.tensor([[0], [1]]), [[2], []], logitsprocs=SimpleNamespace(all=[bias]))
    sampler = Sampler("processed_logits")

    def values():
        return sampler(torch.full((2, 4), 4.0), batch).logprobs_tensors.logprobs.tolist()

    assert values() == [[2, 4, 1, 6], [4, 2, 4, 4]]
    batch.output_token_ids[0][0] = 1
    batch.output_token_ids.reverse()
    batch.prompt_token_ids[1, 0] = 3
    bias.biases[0][3] = 1.0
    batch.temperature[1] = 0.5
    assert values() == [[2, 4, 4, 5], [8, 2, 8, 4]]


def test_each_row_has_its_own_values_and_a_requests_controls_replace_them():
    temperatures, top_ps = torch.linspace(0.5, 2, 8), torch.linspace(0.2, 0.9, 8)
    given = [{"temperature": t, "top_p": p} for t, p in zip(temperatures, top_ps, strict=True)]
    controls = [{"top_p": 0.95} if i % 3 == 0 else {} for i in range(8)]
    top_ps = top_ps.where(torch.arange(8) != 3, 7)  # This bad value is never read.
    batch = metadata(8, temperature=temperatures, top_p=top_ps, max_num_logprobs=2)
    requests = [request(seed=i, extra_args=controls[i]) for i in range(8)]
    out = Sampler("processed_logprobs")(random_logits(8), batch, requests=requests)

    report = {"logprobs": 2, "logprobs_mode": "processed_logprobs"}
    params = [samedraw.SamplingParams(seed=i, **given[i] | controls[i] | report) for i in range(8)]
    expected = samedraw.sample(random_logits(8), params, [[1]] * 8)
    assert torch.equal(out.sampled_token_ids, expected.sampled_token_ids)
    assert torch.equal(out.logprobs_tensors.logprobs, expected.logprobs_tensors.logprobs)


def test_fresh_seeds_are_one_draw_for_the_batch_and_one_from_each_generator():
    def generator():
        return torch.Generator().manual_seed(5)

    logits = torch.zeros(4, 5000)
    torch.manual_seed(1)
    batch = metadata(4, generators={2: generator()})
    out = Sampler()(logits, batch, seeds=[None, 9, None, -1], positions=[0] * 4)
    torch.manual_seed(1)
    seeds = torch.randint(2**63 - 1, (4,)).tolist()
    seeds[1:3] = 9, torch.randint(2**63 - 1, (), generator=generator()).item()
    params = [samedraw.SamplingParams(seed=seed) for seed in seeds]
    expected = samedraw.sample(logits, params, positions=[0] * 4)
    assert torch.equal(out.sampled_token_ids, expected.sampled_token_ids)


def test_a_step_makes_no_more_python_calls_for_more_rows():
    def calls(num_rows):
        prompts, outputs = torch.zeros(num_rows, 9, dtype=torch.long), [[1, 2]] * num_rows
        batch = penalised(prompts, outputs, temperature=torch.linspace(0.5, 1, num_rows))
        sampler, logits, events = Sampler(), random_logits(num_rows), []
        sampler(logits, batch)
        sys.setprofile(lambda _frame, event, _argument: events.append(event))
        try:
            sampler(logits, batch)
        finally:
            sys.setprofile(None)
        return events.count("call")

    assert calls(64) <= calls(2)
