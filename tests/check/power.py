"""Measure what `samedraw check` catches, and that it raises no false alarm. `ci/check` runs this.

faults   Plant each fault before the simulated server. Fails unless a default run names it.
tokens   Print the median number of tokens that each fault needs, with replay and without.
honest   Check right servers until they have given --tokens. Fails at any alarm.
"""

import argparse
import itertools
import re
import statistics
import sys

import torch

from check.faults import FAULTS, is_named
from check.local import direct, run
from check.simulated import Simulated
from samedraw import _check_defaults as defaults
from samedraw.check.client import Client
from samedraw.check.discovery import discover
from samedraw.check.judge import Judge
from samedraw.check.records import Run
from samedraw.check.session import Session

STOCK = {"has_samedraw": False, "own_noise": True}
BF16 = {"dtype": torch.bfloat16}
HONEST = {
    "samedraw, fp32": {},
    "samedraw, fp32, drafts": {"drafts": True},
    "samedraw, bf16, drafts, drift": BF16 | {"drafts": True, "drift": 0.05},
    "samedraw, bf16": BF16,
    "its noise alone, bf16": BF16 | {"has_samedraw": False},
    "its noise alone, fp32, drafts": {"has_samedraw": False, "drafts": True},
    "other noise, bf16, drift": STOCK | BF16 | {"drift": 0.05},
    "other noise, fp32, rounded logprobs": STOCK | {"rounds_logprobs": True},
}
_MOST_TOKENS = 10_000


def faults(args):
    missed = 0
    for name, fault in chosen(args):
        report = run(fault.plant(Simulated()))
        is_caught = report.status == 1 and is_named(fault, report)
        print(f"{name}: {'named' if is_caught else repr(report)}", flush=True)
        missed += not is_caught
    return missed > 0


def tokens(args):
    print("| Fault | With replay | Without |")
    for name, fault in chosen(args):
        medians = [
            statistics.median(tokens_needed(fault, options, seed) for seed in range(args.seeds))
            for options in ({}, STOCK)
        ]
        print(f"| {name} | {medians[0]} | {medians[1]} |", flush=True)


def tokens_needed(fault, options, seed):
    """Send the probes of the fault's check one at a time, and count the tokens up to a failure."""
    client = Client("http://server", "SAMEDRAW_API_KEY", 1, 1)
    with direct(server=fault.plant(Simulated(**options))):
        judge = Judge(Run(discover(client, None, None), seed), defaults.DRIFT)
        plan, session = judge.plan, Session(client, judge, None, lambda *_: None)
        if fault.check not in (None, *plan.checks):
            return float("nan")
        checks = [fault.check] if fault.check else plan.checks
        copies = (plan.probes(range(copy, copy + 1), checks) for copy in itertools.count())
        count = judged = 0
        for probe in itertools.chain.from_iterable(copies):
            replies = session.send([probe])
            replies += session.send(plan.follow_ups(replies))
            count += sum(len(choice.tokens) for one in replies for choice in one.choices)
            if count > 1.1 * judged:
                judged = count
                if any(check.verdict == "failed" for check in judge.checks("")):
                    return count
            if count > _MOST_TOKENS:
                return float("inf")


def honest(args):
    totals, alarms = dict.fromkeys(HONEST, 0), 0
    for seed in itertools.count():
        name = min(totals, key=totals.get)
        report = run(Simulated(**HONEST[name]), seed=seed, rounds=4)
        totals[name] += report.deployments[0].tokens
        alarms += not report.passed
        print(f"{sum(totals.values()):,} tokens. {name}: {report!r}", flush=True)
        if sum(totals.values()) >= args.tokens:
            print(f"{alarms} false alarms in {seed + 1} runs: {totals}")
            return alarms > 0


def chosen(args):
    return [(name, fault) for name, fault in FAULTS.items() if re.search(args.only, name)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=("faults", "tokens", "honest"))
    parser.add_argument("--only", default="", help="a pattern for the faults' names")
    parser.add_argument("--seeds", type=int, default=3, help="runs behind each median")
    parser.add_argument("--tokens", type=int, default=1_000_000)
    arguments = parser.parse_args()
    sys.exit({"faults": faults, "tokens": tokens, "honest": honest}[arguments.part](arguments))
