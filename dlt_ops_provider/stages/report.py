"""Shows a stage's findings."""

import logging
from typing import Literal

from dlt_ops_provider.checks.findings import Finding, refusal, waiting_changes
from dlt_ops_provider.sources.context import SourceContext
from dlt_ops_provider.stages.record import CheckResult

log = logging.getLogger(__name__)


def report(ctx: SourceContext, stage_name: Literal["gate", "verify"], findings: list[Finding]) -> list[CheckResult]:
    """Show the findings, and return what the run record may carry of them."""
    ctx.host.report(table_of(findings))
    for finding in findings:
        if finding.outcome in ("warn", "quarantine", "skipped"):
            log.warning(finding.describe(ctx.name))
        elif finding.outcome == "changed":
            log.warning("The schema changes: %s", finding.describe(ctx.name))
    if not refusal(ctx.name, findings) and (lines := waiting_changes(ctx.name, findings)):
        log.warning("%s", "\n".join(lines))
    return [
        CheckResult(
            stage=stage_name,
            summary=None if finding.outcome == "pass" else finding.describe(ctx.name, values=False),
            outcome=finding.outcome,
            **finding.model_dump(include={"resource", "table", "check", "columns"}),
        )
        for finding in findings
        if not finding.change
    ]


def table_of(findings: list[Finding]) -> list[str]:
    """The findings as lines of aligned text."""
    rows: list[tuple[str, ...]] = [
        (
            f.resource,
            f.check + (f" ({', '.join(f.columns)})" if f.columns else ""),
            "-" if f.change else f.policy.on_failure,
            f"{f.rows_checked:,}",
            "-" if f.rows_failed is None else f"{f.rows_failed:,}",
            f.outcome,
        )
        for f in findings
    ]
    if not rows:
        return ["No checks apply to this run."]
    rows.insert(0, ("Resource", "Check", "On failure", "Rows", "Failed", "Outcome"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(f"{c:{a}{w}}" for c, a, w in zip(row, "<<<>><", widths, strict=True)).rstrip() for row in rows]
