"""Check from outside that a server samples rightly, and that two deployments agree.

It needs the `check` extra.
"""

try:
    from samedraw.check.records import CheckError
    from samedraw.check.report import Check, Comparison, Deployment, Pair, Report
    from samedraw.check.runs import run
except ModuleNotFoundError as error:
    raise ImportError(f"{error.name} is missing: install samedraw[check]") from error

__all__ = ["Check", "CheckError", "Comparison", "Deployment", "Pair", "Report", "run"]
