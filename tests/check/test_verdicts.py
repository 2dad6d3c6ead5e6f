"""One server: right ones pass, faults are named, and what did not run is not a pass."""

import math
import re

import numpy as np
import pytest
import torch

from check.faults import FAULTS, PARAMETERS, ignoring, is_named, on_logprobs
from check.local import Answer, run
from check.simulated import Simulated, tokenize
from samedraw.check import draws
from samedraw.check.controls import NOT_PROBED, Controls
from samedraw.check.discovery import PASSAGE
from samedraw.check.records import Server
from samedraw.fields import FIELDS

STOCK = {"has_samedraw": False, "own_noise": True}
SOME = ("temperature", "top_k", "top_p", "frequency_penalty", "seed", "whole vocabulary")


def verdicts(report):
    return {check.name: check.verdict for check in report.deployments[0].checks}


def reasons(report):
    return {check.name: check.reason for check in report.deployments[0].checks if check.reason}


def test_every_parameter_is_proved_or_has_its_reason():
    report = run(Simulated(dtype=torch.bfloat16, drafts=True))
    found = verdicts(report)
    assert report.passed, report
    assert found.keys() >= FIELDS.keys()
    assert {name for name in found if found[name] == "not checked"} == NOT_PROBED.keys()
    unproved = {name for name in FIELDS if found[name] == "consistent"}
    assert unproved == {"logprobs_mode", "prompt_logprobs"}


def test_every_probed_parameter_has_a_planted_fault():
    others = {"seed", "max_tokens", "logprobs"}
    assert FIELDS.keys() - NOT_PROBED.keys() - others <= set(PARAMETERS.split())


def test_a_server_with_other_noise_is_consistent_and_never_proved():
    report = run(Simulated(**STOCK, dtype=torch.bfloat16, drift=0.05))
    found = verdicts(report)
    assert report.passed, report
    assert "statistics" in report.deployments[0].description
    assert {found[name] for name in (*SOME, "repetition_penalty", "n")} == {"consistent"}
    assert reasons(report)["dry_base"] == "vLLM does not take it"


@pytest.mark.parametrize(
    ("options", "method"),
    [
        ({"has_samedraw": False, "dtype": torch.bfloat16}, "replay"),
        ({"has_samedraw": False, "drafts": True}, "statistics"),
        ({"rounds_logprobs": True}, "replay"),
        ({"mode": "raw_logits"}, "replay"),
        (STOCK | {"mode": "raw_logits"}, "statistics"),
        (STOCK | {"mode": "tempered_logprobs"}, "statistics"),
        (STOCK | {"mode": "processed_logprobs"}, "statistics"),
    ],
)
def test_it_finds_out_what_the_noise_and_the_logprobs_are(options, method, only):
    only(*SOME)
    report = run(Simulated(**options))
    assert report.passed, report
    assert method in report.deployments[0].description
    assert "not checked" not in {verdicts(report)[name] for name in SOME}


@pytest.mark.parametrize("name", [name for name in FAULTS if FAULTS[name].check])
def test_a_fault_is_named_by_its_own_check(name, only):
    fault = FAULTS[name]
    only(fault.check)
    report = run(fault.plant(Simulated()))
    assert report.status == 1
    assert is_named(fault, report), report


@pytest.mark.parametrize("name", ["temperature 5% low", "logprobs shifted"])
def test_a_fault_of_every_request_is_named(name, only):
    only(*SOME, "min_p", "logit_bias", "presence_penalty", "typical_p", "chat", "n")
    report = run(FAULTS[name].plant(Simulated()))
    assert is_named(FAULTS[name], report), report


@pytest.mark.parametrize(
    "name",
    [
        "top_k one low",
        "top_k one high",
        "penalties swapped",
        "repetition_penalty ignored",
        "seed ignored",
        "one seed for all",
    ],
)
def test_statistics_name_a_fault_too(name, only):
    only(FAULTS[name].check)
    report = run(FAULTS[name].plant(Simulated(**STOCK)))
    assert is_named(FAULTS[name], report), report


@pytest.mark.parametrize("options", [{}, STOCK])
@pytest.mark.parametrize(("extra", "word"), [(1, "many"), (-1, "few")])
def test_top_p_that_is_off_by_one_token_is_named(options, extra, word, only):
    only("top_p")
    report = run(Simulated(**options, extra_kept=extra))
    assert reasons(report)["top_p"] == f"top_p keeps one token too {word}"


def test_logprobs_that_follow_the_penalties_cannot_hide_an_ignored_one(only):
    only("frequency_penalty")
    server = Simulated(**STOCK, mode="tempered_logprobs")
    report = run(ignoring("frequency_penalty")(server))
    assert reasons(report)["frequency_penalty"] == "frequency_penalty is ignored"


def test_logprobs_that_are_not_normalised_fail(only):
    @on_logprobs
    def raised(logprobs):
        for row in logprobs["top_logprobs"] if len(logprobs["tokens"]) > 8 else []:
            row.update({token: value + 1 for token, value in row.items()})
        logprobs["token_logprobs"] = list(
            map(dict.get, logprobs["top_logprobs"], logprobs["tokens"])
        )

    only("whole vocabulary")
    assert reasons(run(raised(Simulated())))["logprobs"] == "the logprobs are not normalised"


def answering(status, message, name):
    server = Simulated()
    error = Answer({"error": {"message": message}}, status)
    return lambda call: error if (call.body or {}).get(name) else server(call)


@pytest.mark.parametrize("status", [400, 501])
def test_a_refused_parameter_is_not_checked_and_one_that_breaks_the_server_fails(status, only):
    only("temperature", "min_p")
    refused = run(answering(status, "not with drafts", "min_p"))
    assert refused.status == 2
    assert "refused the checks 'min_p'" in repr(refused)
    assert verdicts(refused)["min_p"] == "not checked"
    assert reasons(refused)["min_p"] == "the server refused it: not with drafts"
    broken = run(answering(500, "kernel fault", "min_p"))
    assert broken.status == 1
    assert reasons(broken)["min_p"] == "the server failed with status 500: kernel fault"


def test_an_unlucky_draw_does_not_stop_the_first_questions(only):
    simulated = Simulated()
    failures = [Answer({"message": "Failed to parse input"}, 500)] * 2

    def server(call):
        is_hot = (call.body or {}).get("temperature") == 2
        return failures.pop() if is_hot and failures else simulated(call)

    only("temperature")
    assert run(server).passed
    assert not failures


def test_a_check_of_which_the_server_refuses_a_part_does_not_pass(only):
    simulated = Simulated()

    def server(call):
        is_refused = "processed_logits" in str(call.body)
        return Answer({"message": "not that mode"}, 400) if is_refused else simulated(call)

    only("temperature", "logprobs_mode")
    assert verdicts(run(simulated))["logprobs_mode"] == "consistent"
    report = run(server)
    assert report.status == 2
    assert reasons(report)["logprobs_mode"] == "the server refused it: not that mode"


def test_a_refusal_passes_only_if_that_check_is_allowed_to_be_unchecked(only):
    only("temperature", "top_k", "min_p")
    server = answering(400, "not with drafts", "min_p")
    assert run(server, allow_unchecked=["min_p"]).passed
    assert run(server, allow_unchecked=["top_k"]).status == 2
    assert "'minp', which is not a check" in repr(run(Simulated(), allow_unchecked="minp"))
    assert run(ignoring("top_k")(Simulated()), allow_unchecked=["top_k"]).status == 1


def test_a_run_that_decides_few_of_its_checks_does_not_pass(only):
    """Most probes need a field that confines the reply, and this server takes neither."""
    simulated = Simulated(**STOCK)

    def server(call):
        is_confined = (call.body or {}).keys() & {"allowed_token_ids", "logit_bias"}
        return Answer({"message": "no"}, 400) if is_confined else simulated(call)

    only(*SOME)
    report = run(server)
    assert verdicts(report)["whole vocabulary"] == "consistent"
    assert report.status == 2
    assert "5 of the 6 checks" in repr(report)


def test_a_replica_that_refuses_what_the_others_take_fails(only):
    replicas = Simulated(replicas=3)

    def server(call):
        is_refused = call.headers.get("x-data-parallel-rank") == "2" and call.body.get("min_p")
        return Answer({"message": "not here"}, 400) if is_refused else replicas(call)

    only("temperature", "min_p")
    (failure,) = run(server).deployments[0].failures
    assert failure.reason == "a replica refuses what the others take: not here"
    assert failure.detail.endswith("only on replica 2")


def test_replies_that_start_alike_by_luck_do_not_pass_an_ignored_seed(only):
    class Peaked(Simulated):
        def logits(self, history):
            return super().logits(history) * 2

    only("seed")
    report = run(ignoring("seed")(Peaked(**STOCK, drift=0.1)))
    assert verdicts(report)["seed"] in ("not checked", "failed")


def test_a_run_in_which_no_draw_was_checked_does_not_pass(only):
    only("temperature", "whole vocabulary")
    report = run(answering(400, "no seeds here", "seed"))
    assert report.status == 2
    assert "None of the draws" in repr(report)


def test_a_filter_that_never_bites_is_not_checked(only):
    class Certain(Simulated):
        def logits(self, history):
            return super().logits(history) * (1 if history[:6] == tokenize(PASSAGE)[:6] else 100)

    only("top_k")
    report = run(Certain())
    assert reasons(report)["top_k"] == "too few tokens could have shown that top_k is ignored"


def test_a_failure_gives_a_request_that_shows_it(only):
    only("top_p")
    (failure,) = run(ignoring("top_p")(Simulated())).deployments[0].failures
    assert re.fullmatch(r"curl http://server/v1/completions .*\"top_p\":0.7.*", failure.request)
    assert re.match(r"Token \d+ of 'top_p \d' is \d+, and should be \d+", failure.detail)


def test_the_false_alarm_rate_is_shared_among_enough_tests():
    server = Server(url="", engine="vllm", model="", has_samedraw=True, replays=True)
    rules = sum(len(control.wrong_rules) for control in Controls(server))
    others = len(draws._TEMPERATURE_FACTORS) + len(draws._TAIL_FACTORS) + 3
    assert rules + others <= draws.MOST_TESTS


def test_the_evidence_against_a_right_sampler_has_a_mean_of_one():
    right, wrong = np.array([0.7, 0.2, 0.1]), np.array([0.4, 0.4, 0.2])
    ratios = np.log(wrong / right)
    mean = sum(
        right[a] * right[b] * math.exp(draws.log_evidence([ratios[a], ratios[b]]))
        for a in range(3)
        for b in range(3)
    )
    assert mean == pytest.approx(1)
