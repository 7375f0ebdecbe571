"""What the checks found in one run, and the verdict that follows from it."""

from collections.abc import Iterable

from pydantic import BaseModel

from dlt_ops_provider.checks.policy import Outcome, Policy
from dlt_ops_provider.checks.sensitive import Sensitive
from dlt_ops_provider.checks.violations import Violation, in_words

_EVERYTHING = Sensitive(everything=True)


class Sample(BaseModel):
    """One failing row."""

    row: Violation
    """Its key, or its first values."""
    violations: list[Violation]

    def __str__(self) -> str:
        return f"row {self.row}: {in_words(self.violations)}"


class Finding(BaseModel):
    """One check's result on one resource."""

    resource: str
    check: str
    columns: tuple[str, ...] = ()
    policy: Policy = Policy()
    rows_checked: int = 0
    rows_failed: int | None = 0
    """None for a check on the load as a whole."""
    violations: list[Violation] = []
    """Those of the first failing row; for the schema, each kind of breach."""
    samples: list[Sample] = []
    skipped: bool = False
    """Then `violations` says why."""
    advice: str | None = None
    table: str | None = None
    """The table that an after-load check queried."""

    @property
    def outcome(self) -> Outcome:
        if self.skipped:
            return "skipped"
        if self.rows_failed is not None:
            return self.policy.outcome(self.rows_failed, self.rows_checked)
        if not self.violations:
            return "pass"
        return "fail" if self.policy.on_failure == "fail" else "warn"

    def describe(self, source: str, *, values: bool = True) -> str:
        """One line about a check that did not pass. Without `values`, it holds names and counts only."""
        verb = {"fail": "failed", "warn": "warn", "skipped": "skipped"}.get(self.outcome, "quarantined rows")
        head = f"assertion {self.check!r} {verb} on {source}.{self.resource}"
        words = in_words(each if values else each.masked(_EVERYTHING) for each in self.violations)
        if self.rows_failed is None:
            return f"{head}: {words}"
        columns = f" ({', '.join(self.columns)})" if self.columns else ""
        count = f"{self.rows_failed:,} of {self.rows_checked:,} rows"
        if self.outcome == "fail" and self.policy.fail_above is not None:
            count += f", which is more than fail_above {self.policy.fail_above}"
        if self.policy.failing_rows:
            count += f", expected {self.policy.failing_rows}"
        line = f"{head}: {words} ({count})" if values and words else f"{head}{columns}: {count}"
        return f"{line}. {self.advice}" if self.advice and self.outcome == "fail" else line


def refusal(source: str, findings: Iterable[Finding], *, values: bool = True) -> str:
    """Why the load must not happen, with the first failing rows; or nothing if it may."""
    lines = []
    for finding in (each for each in findings if each.outcome == "fail"):
        lines += [finding.describe(source, values=values), *(f"  {each}" for each in finding.samples if values)]
    return "\n".join(lines)
