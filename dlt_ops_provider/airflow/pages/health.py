"""How a source is doing: by its latest ordinary run, whether Airflow or the ledger knows of it, and by its schedule."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from croniter import croniter

from dlt_ops_provider.project import Source
from dlt_ops_provider.store.ledger import RunRow


@dataclass(frozen=True)
class DagRun:
    """A DAG's latest finished run that asked for no window and no replay."""

    run_id: str
    started_at: datetime
    has_failed: bool


def unrecorded_failure(dag_run: DagRun | None, runs: Sequence[RunRow], ordinary: RunRow | None) -> DagRun | None:
    """The DAG run, if it has failed after the ledger's latest ordinary run and the ledger does not say so."""
    if not (dag_run and dag_run.has_failed):
        return None
    own = next((run for run in (*runs, *filter(None, [ordinary])) if run.airflow_run_id == dag_run.run_id), None)
    if own:
        return dag_run if own.status == "running" and ordinary and own.run_id == ordinary.run_id else None
    return dag_run if not ordinary or aware(ordinary.started_at) < aware(dag_run.started_at) else None


def is_stale(source: Source, fresh_at: datetime, staleness_days: int) -> bool:
    """Once the second scheduled run since is due, a whole one has been missed. Without a schedule, go by the days."""
    if not source.settings.cron:
        return datetime.now(UTC) - aware(fresh_at) > timedelta(days=staleness_days)
    due = croniter(source.settings.cron, aware(fresh_at).astimezone(source.zone))
    due.get_next(datetime)
    return bool(due.get_next(datetime) < datetime.now(UTC))


def aware(moment: datetime) -> datetime:
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
