"""What Airflow's database knows: which DAG runs which source, and what validation last found. No DAG file is run."""

import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from airflow.models.dag import DagModel
from airflow.models.dag_version import DagVersion
from airflow.models.dagrun import DagRun as StoredRun
from airflow.models.serialized_dag import SerializedDagModel
from airflow.models.taskinstance import TaskInstance
from airflow.models.xcom import XComModel
from airflow.utils.session import create_session
from sqlalchemy import func, select

from dlt_ops_provider.airflow.pages.health import DagRun
from dlt_ops_provider.airflow.pages.views import Pipeline, Validation

_DAGS_AT_ONCE, _RUNS_TO_SEARCH = 100, 10
_RECENT = timedelta(days=35)


@dataclass(frozen=True)
class Tasks:
    """The tasks of one DAG that the pages care about."""

    pipelines: list[Pipeline]
    validators: dict[str, Path]
    """The project that each checks, by task id."""


_by_dag: dict[str, tuple[str, Tasks]] = {}
"""A cache of each DAG's tasks, with the hash of the serialized DAG that they were read from."""


def tasks_by_dag(dag_id: str | None = None) -> dict[str, Tasks]:
    """The tasks of one DAG, or of every DAG whose file still exists."""
    newest = select(DagVersion.dag_id, func.max(DagVersion.version_number).label("number")).group_by(DagVersion.dag_id)
    latest = (newest.where(DagVersion.dag_id == dag_id) if dag_id else newest).subquery()
    query = (
        select(SerializedDagModel.dag_id, SerializedDagModel.dag_hash)
        .join(DagVersion, DagVersion.id == SerializedDagModel.dag_version_id)
        .join(latest, (latest.c.dag_id == DagVersion.dag_id) & (latest.c.number == DagVersion.version_number))
        .join(DagModel, DagModel.dag_id == DagVersion.dag_id)
    )
    with create_session(scoped=False) as session:
        hashes = dict(session.execute(query if dag_id else query.where(~DagModel.is_stale)).tuples().all())
        changed = [name for name, digest in hashes.items() if name not in _by_dag or _by_dag[name][0] != digest]
        for start in range(0, len(changed), _DAGS_AT_ONCE):
            names = changed[start : start + _DAGS_AT_ONCE]
            for stored in SerializedDagModel.get_latest_serialized_dags(dag_ids=names, session=session):
                _by_dag[stored.dag_id] = stored.dag_hash, tasks_in(stored.data or {})
    return {name: _by_dag[name][1] for name in sorted(hashes) if name in _by_dag}


def tasks_in(serialized: dict[str, Any]) -> Tasks:
    """Read a serialized DAG. A preflight is known by its template fields, which a subclass has too."""
    found, dag = Tasks([], {}), serialized["dag"]
    for task in (encoded["__var"] for encoded in dag["tasks"]):
        root, source, dataset = (task.get(field) for field in ("root", "source", "dataset"))
        if not isinstance(root, str):
            continue
        if "dlt_resources" in task.get("template_fields", ()) and isinstance(source, str):
            dataset = dataset if isinstance(dataset, str) and "{{" not in dataset else None
            found.pipelines.append(
                Pipeline(dag["dag_id"], task["task_id"], Path(root), source, dataset, task.get("doc_json"))
            )
        elif task["task_type"] == "DltValidateOperator":
            found.validators[task["task_id"]] = Path(root)
    return found


def latest_runs(dag_id: str | None = None) -> dict[str, DagRun]:
    """Each DAG's latest ordinary run that has ended, if one is among its last few runs."""
    newest_first = func.row_number().over(partition_by=StoredRun.dag_id, order_by=StoredRun.id.desc()).label("place")
    ended = select(StoredRun.id, newest_first).where(
        StoredRun.state.in_(("success", "failed")), StoredRun.run_type != "backfill"
    )
    recent = (
        ended.where(StoredRun.dag_id == dag_id)
        if dag_id
        else ended.where(StoredRun.end_date > datetime.now(UTC) - _RECENT)
    ).subquery()
    columns = (
        StoredRun.dag_id,
        StoredRun.run_id,
        StoredRun.start_date,
        StoredRun.run_after,
        StoredRun.state,
        StoredRun.conf,
    )
    query = select(*columns).join(recent, recent.c.id == StoredRun.id).where(recent.c.place <= _RUNS_TO_SEARCH)
    with create_session(scoped=False) as session:
        return {
            row.dag_id: DagRun(row.run_id, row.start_date or row.run_after, row.state == "failed")
            for row in session.execute(query.order_by(StoredRun.id))
            if not any(map((row.conf or {}).get, ("start", "end", "replay")))
        }


def validations(readable: Collection[str]) -> Iterator[Validation]:
    """The last validation of each project, as far as someone who may read these DAGs may see it."""
    dags = tasks_by_dag()
    pipelines = [pipeline for tasks in dags.values() for pipeline in tasks.pipelines]
    runs = (_last_run(name, *validator) for name, tasks in dags.items() for validator in tasks.validators.items())
    for last in {run.root: run for run in sorted(filter(None, runs), key=lambda run: run.ended_at)}.values():
        if visible := last.limited_to(readable, pipelines):
            yield visible


def _last_run(dag_id: str, task_id: str, root: Path) -> Validation | None:
    ended = (
        select(TaskInstance.run_id, TaskInstance.end_date)
        .filter_by(dag_id=dag_id, task_id=task_id)
        .where(TaskInstance.state.in_(("success", "failed")), TaskInstance.end_date.is_not(None))
        .order_by(TaskInstance.end_date.desc())
    )
    with create_session(scoped=False) as session:
        if not (run := session.execute(ended.limit(1)).first()):
            return None
        report: Any = session.scalar(
            select(XComModel.value).filter_by(dag_id=dag_id, task_id=task_id, run_id=run.run_id, key="report")
        )
    with suppress(TypeError, ValueError):
        report = json.loads(report)
    findings = report.get("findings") if isinstance(report, dict) else None
    return Validation(root, run.end_date, (dag_id, run.run_id, task_id), findings)
