"""The model must itself be right, and the comparison must be able to fail."""

from types import SimpleNamespace

import numpy as np
import pytest

from reference.cases import CASES, assert_expected_logprobs, case_grammar, case_logits
from reference.compare import Tally, check_row
from reference.noise import mix, token_hash
from reference.request import Request
from reference.row import Row


def test_hashes_have_their_published_values():
    assert token_hash(7, 3, [2]) == [0x03F72B5B]
    assert mix(0) == 0xE220A8397B1DCDAF


def result_of(row, band):
    p, stage, token = row.request.p, row.stage(band), row.contenders(band)[0]
    return SimpleNamespace(
        token_id=token,
        logprob=stage.values[token],
        rank=stage.rank(token),
        top=[(i, stage.values[i]) for i in stage.top(p.logprobs)],
        named=[(i, stage.values[i]) for i in p.logprob_token_ids or ()],
        entropy=None,
        kept_token_ids=list(row.kept(band)) if p.return_sampling_mask else None,
        kept_overflow=False,
    )


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_the_model_gives_the_worked_cases(case):
    options = {"eos_token_ids": case["eos_token_ids"], "on_nan": "mask"}
    requests = {name: Request(**r, options=options) for name, r in case["requests"].items()}
    for step in case["steps"]:
        for name, expected in step["expect"].items():
            tokens, reason = [], requests[name].finish_reason()
            drafts = step.get("drafts", {}).get(name, [])
            for logits in case_logits(case, step["logits"][name]).float().numpy():
                if reason or tokens != drafts[: len(tokens)]:
                    break
                row = Row(
                    logits[: case["vocab_size"]], requests[name], case_grammar(case, step, name)
                )
                assert row.num_nans == expected.get("num_nans", 0)
                if not len(row.order):
                    reason = "error"
                    break
                got = result_of(row, row.band)
                if "logprobs" in expected:
                    want = expected["logprobs"][len(tokens)]
                    assert_expected_logprobs(want, got.logprob, got.rank, got.top, got.named)
                tokens.append(got.token_id)
                requests[name] = requests[name].after([got.token_id])
                reason = requests[name].finish_reason()
            assert (tokens, reason) == (expected["tokens"], expected["finish"])


@pytest.mark.parametrize(("vocab_size", "excused"), [(400_000, True), (4000, False)])
def test_a_cut_one_token_late_is_excused_only_within_the_tolerance(vocab_size, excused):
    params = {"seed": 1, "top_p": 0.0051, "return_sampling_mask": True}
    row, tally = Row(np.zeros(vocab_size), Request(params)), Tally()
    late = result_of(row, row.band._replace(end=row.band.end + 1))
    if excused:
        check_row(row, late.token_id, late, lambda _: late, tally)
        assert tally == Tally(rows=1, excused=1)
    else:
        with pytest.raises(AssertionError, match="kept"):
            check_row(row, late.token_id, late, lambda _: late, tally)


@pytest.mark.parametrize(("field", "error"), [("token_id", 1), ("rank", 1), ("logprob", 3e-5)])
def test_a_wrong_result_is_not_excused(field, error):
    params = {"seed": 1, "logprobs": 0, "return_sampling_mask": True}
    row = Row(np.linspace(0, 3, 50), Request(params))
    got = result_of(row, row.band)
    setattr(got, field, getattr(got, field) + error)
    with pytest.raises(AssertionError):
        check_row(row, got.token_id, got, lambda _: got, Tally())
