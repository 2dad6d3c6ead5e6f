"""Check from outside that a server samples rightly, and that two deployments agree.

It needs the `check` extra.
"""

# `runs.run` goes through these in order:
#   discovery       asks a server what it offers, through client, dialects and replies
#   controls, plan  say which requests ("probes") to send
#   session         sends them, and keeps the replies as records, which saved can write and read
#   judge           gives each check a verdict, from replay, draws, contracts, drift and seeds
#   causes          names the likely fault behind a failure
#   compare         holds two deployments' replies against each other
try:
    from samedraw.check.records import CheckError
    from samedraw.check.report import Check, Comparison, Deployment, Pair, Report
    from samedraw.check.runs import run
except ModuleNotFoundError as error:
    raise ImportError(f"{error.name} is missing: install samedraw[check]") from error

__all__ = ["Check", "CheckError", "Comparison", "Deployment", "Pair", "Report", "run"]
