"""One line of the report of `doctor --test`."""

from typing import NamedTuple

PASSED, FAILED, NOT_RUN = "pass", "FAIL", "not run"


class CheckResult(NamedTuple):
    subject: str
    check: str
    outcome: str
    detail: str
