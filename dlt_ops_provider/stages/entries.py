"""A run and its findings, as the ledger records them."""

from datetime import datetime

from dlt_ops_provider.checks.findings import Finding
from dlt_ops_provider.checks.violations import in_words, to_json
from dlt_ops_provider.errors import IsolatedError
from dlt_ops_provider.sources.context import SourceContext
from dlt_ops_provider.stages.record import Run
from dlt_ops_provider.store.ledger import CheckRow, RunRow, this_process


def ledger_row(ctx: SourceContext, run: Run) -> RunRow:
    """The row that opens a run."""
    assert run.destination and run.dataset
    return RunRow(
        pipeline_name=ctx.source.pipeline_name,
        source_section=ctx.name,
        resource_name=",".join(run.resources) or None,
        destination=run.destination,
        dataset=run.dataset,
        run_id=run.run_id,
        trigger_source=run.trigger,
        started_at=run.started_at,
        backfill_id=run.backfill_id,
        window_start=run.window and run.window.start,
        window_end=run.window and run.window.end,
        airflow_dag_id=run.dag_id,
        airflow_run_id=run.dag_run_id,
        process=None if run.dag_id else this_process(),
    )


def isolation_error(run: Run) -> str | None:
    return f"{IsolatedError.__name__}: {run.isolation_summary}" if run.isolated else None


def check_rows(findings: list[Finding], stage_name: str, checked_at: datetime) -> list[CheckRow]:
    return [
        CheckRow(
            resource_name=finding.resource,
            check_name=finding.check,
            column_names=",".join(finding.columns) or None,
            policy=None if finding.change else finding.policy.on_failure,
            rows_checked=finding.rows_checked,
            rows_failed=finding.rows_failed,
            outcome=finding.outcome,
            violation=in_words(finding.violations) or None,
            violations=to_json(finding.violations) if finding.violations else None,
            samples=to_json([each.row for each in finding.samples]) if finding.samples else None,
            checked_at=checked_at,
            stage=stage_name,
            change=finding.change and finding.change.model_dump_json(),
        )
        for finding in findings
    ]
