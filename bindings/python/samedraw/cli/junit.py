"""Results as JUnit XML, for `check` and `parity`."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from samedraw.cli.terminal import escape

try:
    import junitparser
except ModuleNotFoundError as error:
    raise ValueError("--junit needs junitparser: install samedraw[check]") from error


class Case(NamedTuple):
    name: str
    outcome: Literal["passed", "failed", "skipped", "error"]
    message: str = ""
    details: str = ""


def write(path: Path, suites: Mapping[str, Iterable[Case]]) -> None:
    """Write each suite by its title. Control characters are escaped, since XML cannot hold them."""
    kinds = {
        "failed": junitparser.Failure,
        "skipped": junitparser.Skipped,
        "error": junitparser.Error,
    }
    document = junitparser.JUnitXml("samedraw")
    for title, cases in suites.items():
        suite = junitparser.TestSuite(escape(title))
        for case in cases:
            element = junitparser.TestCase(escape(case.name), classname=escape(title))
            if case.outcome == "passed":
                element.system_out = escape(case.message)
            else:
                result = kinds[case.outcome](escape(case.message))
                result.text = escape(case.details, keep="\n")
                element.result = [result]
            suite.add_testcase(element)
        document.add_testsuite(suite)
    document.update_statistics()  # type: ignore[no-untyped-call]
    document.write(str(path))
