"""What the checks found in one run, and the verdict that follows from it."""

from collections.abc import Sequence

from pydantic import BaseModel

from dlt_ops_provider.checks.comparison import Comparison
from dlt_ops_provider.checks.policy import Outcome, Policy
from dlt_ops_provider.checks.sensitive import Sensitive
from dlt_ops_provider.checks.violations import Quote, Violation, in_words
from dlt_ops_provider.tables.changes import Change
from dlt_ops_provider.tables.values import Cause

SCHEMA_CHANGE = "schema_change"
_LONGEST_LIST = 20
_EVERYTHING = Sensitive(everything=True)


class Sample(BaseModel):
    row: Violation
    """The row's key, or its first values."""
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
    rows_known: int = 0
    """Of the failed rows, those that an earlier run has loaded or quarantined. Counted only for `fail_above`."""
    expected_min: int | None = None
    expected_max: int | None = None
    """The range of row counts that passes `row_count_change`."""
    violations: list[Violation] = []
    """The violations of the first failing row. For the schema check, one for each kind of mismatch."""
    samples: list[Sample] = []
    skipped: bool = False
    """For a skipped check, `violations` says why."""
    advice: str | None = None
    table: str | None = None
    """The table that an after-load check queried."""
    change: Change | None = None
    """Set if this is not a check but a schema change, which the load applies or which waits for `schema accept`."""
    is_applied: bool = False
    comparison: Comparison | None = None

    @property
    def outcome(self) -> Outcome:
        if self.change:
            return "changed" if self.is_applied else "waiting"
        if self.skipped:
            return "skipped"
        if self.rows_failed is not None:
            return self.policy.outcome(self.rows_failed, self.rows_checked, self.rows_known)
        if not self.violations:
            return "pass"
        return "fail" if self.policy.on_failure == "fail" else "warn"

    def describe(self, source: str, *, values: bool = True) -> str:
        """One line about a check that did not pass. Without `values`, it has names and counts only."""
        verb = {"fail": "failed", "warn": "warn", "skipped": "skipped"}.get(self.outcome, "quarantined rows")
        head = f"assertion {self.check!r} {verb} on {source}.{self.resource}"
        words = in_words(each if values else each.masked(_EVERYTHING) for each in self.violations)
        if self.change:
            return words
        if self.rows_failed is None:
            return f"{head}: {words}" + (f". {self.advice}" if self.advice else "")
        columns = f" ({', '.join(self.columns)})" if self.columns else ""
        count = f"{self.rows_failed:,} of {self.rows_checked:,} rows"
        if self.outcome == "fail" and self.policy.fail_above is not None:
            count += f", which is more than fail_above {self.policy.fail_above}"
            if self.rows_known:
                count += f" even without the {self.rows_known:,} that the cursor has read again"
        if self.policy.failing_rows:
            count += f", expected {self.policy.failing_rows}"
        line = f"{head}: {words} ({count})" if values and words else f"{head}{columns}: {count}"
        return f"{line}. {self.advice}" if self.advice and self.outcome == "fail" else line


def change_finding(
    resource: str, change: Change, path: str, rows: int, sample: Quote | None, sensitive: Sensitive, *, is_applied: bool
) -> Finding:
    """`path` leads from a top-level row to the field that needs the change."""
    short = sensitive.shorten(path)
    label = sensitive.shorten(change.label) if short == path else f"{resource}.{short}"
    parts: tuple[str | Quote, ...] = (f"{label}: {change.what}; {rows:,} row(s)",)
    if sample:
        parts += (", such as ", sample)
    words = Violation(parts, SCHEMA_CHANGE, (label,), Cause.NEW_COLUMN).masked(sensitive)
    return Finding(
        resource=resource,
        check=SCHEMA_CHANGE,
        columns=(label,),
        rows_checked=rows,
        rows_failed=rows,
        violations=[words],
        change=change,
        is_applied=is_applied,
    )


def refusal(source: str, findings: Sequence[Finding], *, values: bool = True) -> str:
    """Why the load must not happen, with the first failing rows and every change that is waiting; or nothing."""
    lines = []
    for finding in findings:
        if finding.outcome == "fail":
            lines.append(finding.describe(source, values=values))
            lines += [f"  {each}" for each in finding.samples if values]
    return "\n".join([*lines, *waiting_changes(source, findings, values=values)]) if lines else ""


def waiting_changes(source: str, findings: Sequence[Finding], *, values: bool = True) -> list[str]:
    """The lines that list a source's waiting schema changes, and say how to accept them."""
    lines = [f"  {each.describe(source, values=values)}" for each in findings if each.outcome == "waiting"]
    if len(lines) > _LONGEST_LIST:
        lines[_LONGEST_LIST:] = [f"  and {len(lines) - _LONGEST_LIST:,} more"]
    command = f"dlt-ops schema accept -s {source}"
    how = f"To accept, with no table dropped, press Accept on the DAG's dlt-ops tab, or run: {command}"
    return ["The schema has changed:", *lines, how] if lines else []
