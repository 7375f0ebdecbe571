"""What the pages read from a destination. It runs in a reader process, and creates and changes nothing."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import TypeVar

from dlt_ops_provider.destinations.capability import adapter_type
from dlt_ops_provider.errors import DestinationBusyError, DestinationCapabilityError
from dlt_ops_provider.project import Project, redaction
from dlt_ops_provider.sources.context import SourceContext
from dlt_ops_provider.store import Store
from dlt_ops_provider.store.ledger import CheckRow, RunRow
from dlt_ops_provider.store.quarantine import QuarantinedRow, Selection

T = TypeVar("T")

RUNS_IN_TREND, RUNS_IN_CHART, RUNS_ON_PAGE, ROWS_ON_PAGE = 14, 40, 5, 25
_LOCK_TIMEOUT = timedelta(seconds=2)
_OUTCOMES = ("fail", "waiting", "quarantine", "warn", "changed", "accepted", "skipped", "pass")


@dataclass(frozen=True)
class Summary:
    """A source's line in the overview."""

    runs: list[RunRow]
    """Newest first."""
    fresh_at: datetime | None
    """When a run that follows the cursor last completed."""


@dataclass(frozen=True)
class Wanted:
    """Which part of a source's history a page shows. With neither id it is the whole source."""

    run_id: str | None = None
    dag_run: tuple[str, str] | None = None
    runs_page: int = 1
    rows_page: int = 1
    rows: Selection = field(default_factory=Selection)

    @property
    def one_run(self) -> bool:
        return bool(self.run_id or self.dag_run)


@dataclass
class Detail:
    """A source's page, or a run's."""

    runs: list[RunRow]
    """Newest first: those of one DAG run, or enough for the chart and the page of runs."""
    checked: RunRow | None = None
    checks: list[CheckRow] = field(default_factory=list)
    rows: list[QuarantinedRow] = field(default_factory=list)
    matching: int = 0
    kinds: list[tuple[str, str]] = field(default_factory=list)
    """Each resource and check that has rejected a row, whatever the filters."""


def read(
    project: Project, name: str, dataset: str | None, secrets: Mapping[str, object], query: Callable[[Store], T]
) -> T | None:
    """Connect for the length of one query. None where the destination does not exist yet."""
    ctx = SourceContext(project, name)
    for key, value in secrets.items():
        redaction.remember_setting(key, value)
    with ctx.active():
        ctx.override(secrets)
        if (destination := ctx.source.destination) and not adapter_type(destination, ctx.registry):
            raise DestinationCapabilityError(f"destination {destination!r} has no adapter, so it keeps no ledger")
        with ctx.open_target(dataset or ctx.source.dataset, lock_timeout=_LOCK_TIMEOUT) as target:
            if not target.adapter or target.is_absent:
                return None
            try:
                with target.connected():
                    return query(Store(target.adapter, ctx.source))
            except DestinationBusyError:
                raise DestinationBusyError("the destination is busy, most likely with a load; try again") from None


def summary(store: Store) -> Summary:
    runs = _runs(store, RUNS_IN_TREND)
    return Summary(runs, store.ledger.fresh_at() if runs else None)


def detail(wanted: Wanted, store: Store) -> Detail:
    if wanted.run_id:
        runs = _runs(store, 1, run_id=wanted.run_id)
    elif wanted.dag_run:
        runs = _runs(store, RUNS_IN_CHART, airflow_dag_id=wanted.dag_run[0], airflow_run_id=wanted.dag_run[1])
    else:
        runs = _runs(store, max(RUNS_IN_CHART, wanted.runs_page * RUNS_ON_PAGE + 1))
    found = Detail(runs)
    if not runs:
        return found
    found.checked = runs[0] if wanted.one_run else next((run for run in runs if run.status != "running"), runs[0])
    found.checks = sorted(store.ledger.checks(found.checked.run_id), key=_worst_first)
    held, scope = store.quarantine, runs[0].run_id if wanted.one_run else None
    if held.count(Selection(run_id=scope)):
        selection = replace(wanted.rows, run_id=scope)
        found.kinds, found.matching = held.kinds(Selection(run_id=scope)), held.count(selection)
        found.rows = held.page(selection, ROWS_ON_PAGE, (wanted.rows_page - 1) * ROWS_ON_PAGE)
    return found


def _runs(store: Store, limit: int, **where: object) -> list[RunRow]:
    return [run.as_seen() for run in store.ledger.runs(limit, **where)]


def _worst_first(check: CheckRow) -> int:
    return _OUTCOMES.index(check.outcome) if check.outcome in _OUTCOMES else 0
