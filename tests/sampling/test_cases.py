import pytest

from reference.cases import CASES, REFUSED, assert_expected_logprobs, case_grammar, case_logits
from reference.scenarios import pack_bits
from samedraw import Runner, SamplingParams


def run_step(runner, case, step):
    names = [name for name, rows in step["logits"].items() for _ in rows]
    logits = case_logits(case, [row for rows in step["logits"].values() for row in rows])
    mask = pack_bits([case_grammar(case, step, n) for n in names]) if "grammar" in step else None
    out = runner.step(list(step["logits"]), logits, mask, draft_token_ids=step.get("drafts"))
    assert 0 <= out.sampled_token_ids.min() <= out.sampled_token_ids.max() < case["vocab_size"]
    return out.tolists()


def assert_step(lists, expectations):
    assert lists.req_ids == list(expectations)
    for i, (name, expected) in enumerate(expectations.items()):
        assert lists.sampled_token_ids[i] == expected["tokens"]
        assert lists.finish_reasons[i] == expected["finish"]
        assert lists.num_nans[i] == expected.get("num_nans", 0)
        assert (name in lists.errors) == (expected["finish"] == "error")
        for got, want in zip(lists.logprobs[i] or [], expected.get("logprobs", []), strict=True):
            assert_expected_logprobs(want, got.logprob, got.rank, got.top, got.named)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_worked_case_holds_on_every_instruction_set(case, each_isa):
    for _ in each_isa():
        runner = Runner(case["vocab_size"], eos_token_ids=case["eos_token_ids"], on_nan="mask")
        for name, request in case["requests"].items():
            params = SamplingParams(**request["params"])
            runner.add_request(name, request["prompt"], params, request["output"])
        for step in case["steps"]:
            assert_step(run_step(runner, case, step), step["expect"])


@pytest.mark.parametrize("fields", REFUSED, ids=str)
def test_bad_parameter_is_refused_by_name(fields):
    runner = Runner(4)
    with pytest.raises((ValueError, TypeError), match=next(iter(fields))):
        runner.add_request("a", [0], SamplingParams(**fields))
    assert len(runner) == 0
