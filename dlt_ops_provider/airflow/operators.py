"""One operator for each stage. They carry the run record through XCom, and import dlt only when they run."""

import os
from collections.abc import Sequence
from datetime import datetime
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar

from airflow.sdk import BaseOperator, Context
from airflow.sdk.exceptions import AirflowFailException
from airflow.sdk.log import mask_secret

from dlt_ops_provider.airflow import assets
from dlt_ops_provider.errors import ConfigError, DltOpsError, SourceError, WindowError
from dlt_ops_provider.project import Project, redaction
from dlt_ops_provider.project.window import Window
from dlt_ops_provider.stages.record import Failure, Run

if TYPE_CHECKING:
    from dlt_ops_provider.sources.context import SourceContext

XCOM_KEY = "run"


class DltStageOperator(BaseOperator):
    """Runs one stage of `source`, from the project at `root`. Its task id defaults to the stage's name."""

    stage: ClassVar[str]
    follows: ClassVar[str | None] = None
    template_fields: Sequence[str] = ("source",)
    ui_color = "#c6d300"

    def __init__(self, *, root: str | os.PathLike[str], source: str, **kwargs: Any) -> None:
        super().__init__(**{"task_id": self.stage, **kwargs})
        self.root = os.fspath(root)
        self.source = source
        self._record: Run | None = None

    def execute(self, context: Context) -> None:
        from dlt_ops_provider.stages.stage import failed

        run = self.incoming(context)
        try:
            run = self.refine(context, run)
            run = self._run_stage(context, run)
        except BaseException as error:
            self._hand_on(context, failed(run, self.stage, error))
            if isinstance(error, SourceError) and error.trace:
                self.log.error("Traceback of the project's code:\n%s", error.trace)
            if isinstance(error, DltOpsError) and not error.retryable:
                raise AirflowFailException(f"{type(error).__name__}: {error}") from None
            raise
        self._hand_on(context, run)

    def incoming(self, context: Context) -> Run:
        """The record that the stage before this one handed on."""
        previous = self._upstream(self.follows)
        run = self._pull(context, previous)
        if run is None or run.failure:
            raise AirflowFailException(f"task {previous.task_id!r} has not succeeded; clear the run from there")
        return run

    def refine(self, context: Context, run: Run) -> Run:
        """Add to the record what this task knows."""
        return run

    def source_context(self, context: Context) -> "SourceContext":
        from dlt_ops_provider.airflow.host import AirflowHost
        from dlt_ops_provider.sources.context import SourceContext

        redaction.share_with(mask_secret)
        return SourceContext(Project.load(self.root), self.source, AirflowHost(context))

    def get_openlineage_facets_on_complete(self, task_instance: object) -> Any:
        """Called by the OpenLineage provider, where it is installed, when the task has succeeded or failed."""
        from dlt_ops_provider.airflow.lineage import lineage_of

        return lineage_of(self.stage, self._record)

    def _run_stage(self, context: Context, run: Run) -> Run:
        function = getattr(import_module(f"dlt_ops_provider.stages.{self.stage}"), self.stage)
        result: Run = function(self.source_context(context), run)
        return result

    def _nearest(self, stage: str | None, side: str = "upstream_list") -> "DltStageOperator | None":
        """The nearest task on one side that runs `stage` of the same source; other tasks may stand between."""
        tasks: list[Any] = list(getattr(self, side))
        for task in tasks:
            if isinstance(task, DltStageOperator) and task.stage == stage and task.source == self.source:
                return task
            tasks += [further for further in getattr(task, side) if further not in tasks]
        return None

    def _upstream(self, stage: str | None) -> "DltStageOperator":
        if task := self._nearest(stage):
            return task
        raise AirflowFailException(f"task {self.task_id!r} needs a {stage} task for source {self.source!r} upstream")

    @staticmethod
    def _pull(context: Context, task: "DltStageOperator") -> Run | None:
        record = context["ti"].xcom_pull(task_ids=task.task_id, key=XCOM_KEY)
        return Run.model_validate(record) if record else None

    def _hand_on(self, context: Context, run: Run) -> None:
        self._record = run
        context["ti"].xcom_push(XCOM_KEY, run.model_dump(mode="json"))


class DltPreflightOperator(DltStageOperator):
    """Begins a run of `dlt_resources` (a list, or names and commas; by default all) into `dataset`.

    The run follows the cursor, unless `window_start` and `window_end` are given or Airflow is backfilling.
    With `replay`, it takes the quarantined rows and leaves the source alone. With `full_refresh`, it reads from the
    start and swaps the rows. With `accept`, it first accepts the changes of schema and volume that are waiting.
    """

    stage = "preflight"
    template_fields: Sequence[str] = (
        "root",
        "source",
        "dlt_resources",
        "dataset",
        "window_start",
        "window_end",
        "replay",
        "full_refresh",
        "accept",
    )

    def __init__(
        self,
        *,
        dlt_resources: Sequence[str] | str = (),
        dataset: str | None = None,
        window_start: datetime | str | None = None,
        window_end: datetime | str | None = None,
        replay: bool | str = False,
        full_refresh: bool | str = False,
        accept: bool | str = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.dlt_resources = dlt_resources
        self.dataset = dataset
        self.window_start = window_start
        self.window_end = window_end
        self.replay = replay
        self.full_refresh = full_refresh
        self.accept = accept

    def incoming(self, context: Context) -> Run:
        names = self.dlt_resources.split(",") if isinstance(self.dlt_resources, str) else self.dlt_resources or ()
        resources = tuple(name.strip() for name in names if name.strip())
        return _new_run(context, self.source).replace(resources=resources, dataset=self.dataset)

    def refine(self, context: Context, run: Run) -> Run:
        dag_run, zone = context["dag_run"], Project.load(self.root).source(self.source).zone
        start, end = dag_run.data_interval_start, dag_run.data_interval_end
        replay, refresh, accepts = (str(on).lower() == "true" for on in (self.replay, self.full_refresh, self.accept))
        run = run.replace(accepts=accepts)
        if refresh and (replay or self.window_start or self.window_end or dag_run.run_type == "backfill"):
            raise WindowError("a full refresh reads everything from the source; it takes no window and no replay")
        run = run.replace(trigger="refresh") if refresh else run
        if dag_run.run_type == "backfill":
            if self.window_start or self.window_end or replay:
                raise WindowError("a backfill takes each window from its dates; leave start, end and replay unset")
            return run.replace(trigger="backfill", window=Window.between(start, end, zone))
        if self.window_start or self.window_end:
            window = Window.between(self.window_start, self.window_end, zone)
            run = run.replace(trigger="backfill", window=window, requested_range=window)
        if replay:
            return run.replace(trigger="replay")
        has_interval = start and end and start < end and not run.window
        return run.replace(interval=Window.between(start, end, zone)) if has_interval else run

    def _run_stage(self, context: Context, run: Run) -> Run:
        run = super()._run_stage(context, run)
        if run.verifies and not self._nearest("verify", "downstream_list"):
            raise ConfigError(
                f"source {self.source!r} declares after-load checks, which this DAG would not run; "
                "put a DltVerifyOperator between its load and its ledger"
            )
        if Project.load(self.root).source(self.source).settings.isolate_resources and not self._nearest(
            "outcome", "downstream_list"
        ):
            raise ConfigError(
                f"source {self.source!r} sets isolate_resources, and this DAG would stay green when one fails; "
                "put a DltOutcomeOperator before its ledger"
            )
        return run


class DltExtractOperator(DltStageOperator):
    """Reads the source, with the checks watching."""

    stage, follows = "extract", "preflight"


class DltGateOperator(DltStageOperator):
    """Fails, without retries, if a check failed."""

    stage, follows = "gate", "extract"


class _Announcing(DltStageOperator):
    """A stage after which the tables may be fit to read. The last such stage of a run fires their Assets."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._alias = assets.alias_of(self.source)
        self.outlets = [*self.outlets, self._alias]

    def execute(self, context: Context) -> None:
        super().execute(context)
        assert self._record
        if self.stage == ("verify" if self._record.verifies else "load"):
            assets.announce(context, self._alias, self._record)


class DltLoadOperator(_Announcing):
    """Lands what the gate passed, once."""

    stage, follows = "load", "gate"


class DltVerifyOperator(_Announcing):
    """Runs the after-load checks, and fails without retries if a blocking one failed."""

    stage, follows = "verify", "load"


class DltOutcomeOperator(DltStageOperator):
    """Fails, without retries, if a resource was isolated. It comes last, so that the others' Assets have fired."""

    stage = "outcome"

    @property
    def follows(self) -> str:  # type: ignore[override]
        return "verify" if self._nearest("verify") else "load"


class DltLedgerOperator(DltStageOperator):
    """Records the outcome. As a teardown it runs after any failure, and changes nothing about the DAG run's state."""

    stage = "ledger"

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.as_teardown()

    def incoming(self, context: Context) -> Run:
        """The record of the last stage that ran."""
        run: Run | None = None
        for stage in ("preflight", "extract", "gate", "load", "verify", "outcome"):
            if not {"verify": run and run.verifies, "outcome": run and run.isolated}.get(stage, True):
                continue
            task = self._nearest(stage) if stage in ("verify", "outcome") else self._upstream(stage)
            record = self._pull(context, task) if task else None
            # A task that was not cleared with the ones before it still holds the record of an earlier attempt.
            if record is None or (
                run and (record.run_id, run.load_id or record.load_id) != (run.run_id, record.load_id)
            ):
                died = f"task {task.task_id if task else stage!r} was killed or never started; see its log"
                return (run or _new_run(context, self.source)).replace(
                    failure=Failure(stage=stage, kind="TaskDied", message=died)
                )
            run = record
            if run.failure:
                break
        assert run
        return run


def _new_run(context: Context, source: str) -> Run:
    task_instance = context["ti"]
    return Run(source=source, trigger="airflow", dag_id=task_instance.dag_id, dag_run_id=task_instance.run_id)
