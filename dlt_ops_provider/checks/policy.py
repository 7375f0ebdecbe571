"""What a check's failures mean for the run."""

import re
from fractions import Fraction
from typing import Annotated, Literal, get_args

from pydantic import BeforeValidator

from dlt_ops_provider.checks.expectation import Tolerance
from dlt_ops_provider.project.problems import ConfigSection
from dlt_ops_provider.project.values import one_of

Action = Literal["fail", "quarantine", "warn"]
Outcome = Literal["pass", "warn", "quarantine", "fail", "skipped", "changed", "waiting"]

_PERCENTAGE = re.compile(r"(\d+(?:\.\d+)?) ?%")


def share(percentage: object) -> Fraction:
    """Read `"2.5%"`, exactly."""
    if not (found := _PERCENTAGE.fullmatch(str(percentage).strip())):
        raise ValueError(f'{percentage!r} is not a percentage; write it as "5%"')
    return Fraction(found[1]) / 100


def _threshold(value: object) -> object:
    if value is None or (type(value) is int and value >= 0):
        return value
    if isinstance(value, str) and _PERCENTAGE.fullmatch(value.strip()) and share(value) <= 1:
        return value
    raise ValueError(f'{value!r} is not a threshold; write a count of rows, such as 10, or a share, such as "5%"')


Threshold = Annotated[int | str | None, BeforeValidator(_threshold)]


class Policy(ConfigSection):
    """`on_failure` says where failing rows go. The thresholds say how many of them make a warning, or a failure."""

    on_failure: Annotated[Action, one_of(get_args(Action))] = "fail"
    warn_above: Threshold = None
    fail_above: Threshold = None
    failing_rows: Tolerance | None = None
    """In place of the thresholds, for a contract's operators: the check passes if its count meets this."""

    @property
    def has_thresholds(self) -> bool:
        return self.warn_above is not None or self.fail_above is not None or self.failing_rows is not None

    def outcome(self, failed: int, checked: int, known: int = 0) -> Outcome:
        """`known` of the failed rows have passed the gate of an earlier run, and so cannot fail this one."""
        if self.failing_rows:
            return "pass" if self.failing_rows.allows(failed, checked) else self.on_failure
        fail_above = 0 if self.fail_above is None and self.on_failure == "fail" else self.fail_above
        if fail_above is not None and failed - known > _rows(fail_above, checked - known):
            return "fail"
        if failed <= _rows(self.warn_above or 0, checked):
            return "pass"
        return "quarantine" if self.on_failure == "quarantine" and self.warn_above is None else "warn"

    def contradiction(self) -> str | None:
        """Why `warn_above` could never take effect, if so."""
        warn, fail = self.warn_above, self.fail_above
        if self.failing_rows and (warn is not None or fail is not None or self.on_failure == "quarantine"):
            return "failing_rows goes with neither thresholds nor quarantine; use fail_above"
        if warn is not None and fail is None and self.on_failure == "fail":
            return 'warn_above has no effect, as one bad row fails the run; add fail_above, or on_failure = "warn"'
        if warn is not None and fail is not None and type(warn) is type(fail) and _rows(warn, 1) > _rows(fail, 1):
            return f"warn_above {warn} is more than fail_above {fail}, so it would never warn"
        return None


def _rows(threshold: int | str, checked: int) -> Fraction | int:
    return threshold if isinstance(threshold, int) else share(threshold) * checked
