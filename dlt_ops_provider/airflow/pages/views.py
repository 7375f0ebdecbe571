"""Each page as text, from what it is given. Who may see it is the app's business."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

from dlt_ops_provider.airflow.pages import queries
from dlt_ops_provider.airflow.pages.markup import Links, render
from dlt_ops_provider.airflow.pages.reader import Reader
from dlt_ops_provider.checks.masking import Mask
from dlt_ops_provider.errors import ConfigError, DltOpsError
from dlt_ops_provider.plugins import Registry
from dlt_ops_provider.project import Project, Source
from dlt_ops_provider.project.redaction import redact
from dlt_ops_provider.sources import secrets
from dlt_ops_provider.store import Store

T = TypeVar("T")


@dataclass(frozen=True)
class Pipeline:
    """A source as one DAG runs it, named by its preflight task."""

    dag_id: str
    task_id: str
    root: Path
    source: str
    dataset: str | None = None


@dataclass(frozen=True)
class Validation:
    """A finished run of a `DltValidateOperator`."""

    root: Path
    ended_at: datetime
    task: tuple[str, str, str] | None
    """Its DAG, run and task ids; None for someone who may not read that DAG."""
    findings: list[dict[str, Any]] | None
    """None where it left no report."""

    def limited_to(self, readable: Collection[str], pipelines: Iterable[Pipeline]) -> Self | None:
        """Keep the findings on sources with a readable DAG. Those on no DAG's source go with the validation's DAG."""
        ours = [pipeline for pipeline in pipelines if pipeline.root == self.root]
        allowed = {pipeline.source for pipeline in ours if pipeline.dag_id in readable}
        task = self.task if self.task and self.task[0] in readable else None
        if not (task or allowed):
            return None
        denied = {pipeline.source for pipeline in ours} - allowed
        findings = self.findings and [
            each for each in self.findings if each["source"] in allowed or (task and each["source"] not in denied)
        ]
        return replace(self, task=task, findings=findings)


@dataclass(frozen=True)
class Views:
    """The pages of one Airflow."""

    links: Links
    reader: Reader

    def overview(self, pipelines: Sequence[Pipeline]) -> str:
        """Names only. The browser asks for each line by itself, so a slow destination holds up no other."""
        return render("overview", self.links, pipelines=pipelines)

    def line(self, pipeline: Pipeline) -> str:
        """The cells of a source's line in the overview."""
        try:
            project, source = _load(pipeline)
            summary = self._read(project, source, pipeline, queries.summary)
        except DltOpsError as error:
            return render("line", self.links, pipeline=pipeline, problem=redact(str(error)))
        stale_before = datetime.now(UTC) - timedelta(days=project.settings.staleness_days)
        mask = Mask(project, source)
        return render("line", self.links, pipeline=pipeline, summary=summary, stale_before=stale_before, mask=mask)

    def detail(
        self, pipeline: Pipeline, siblings: Sequence[Pipeline], wanted: queries.Wanted, asked: Mapping[str, str]
    ) -> str:
        """A source's page or a run's. `asked` is the query string, which its links and forms keep."""
        page = partial(render, "detail", self.links, pipeline=pipeline, siblings=siblings, wanted=wanted, asked=asked)
        try:
            project, source = _load(pipeline)
            found = self._read(project, source, pipeline, partial(queries.detail, wanted))
        except DltOpsError as error:
            return page(problem=redact(str(error)))
        return page(source=source, found=found, mask=Mask(project, source))

    def validation(self, validations: Sequence[Validation]) -> str:
        return render("validation", self.links, validations=validations)

    def message(self, text: str) -> str:
        return render("message", self.links, text=text)

    def _read(self, project: Project, source: Source, pipeline: Pipeline, query: Callable[[Store], T]) -> T | None:
        # Fetched here, as only the API server's own process can reach Airflow's Connections.
        values = secrets.fetch(
            secrets.destination_secrets(source), Registry(project.settings.plugins), prefer_local=False
        )
        return self.reader.call(partial(queries.read, project, source.name, pipeline.dataset, values, query))


def _load(pipeline: Pipeline) -> tuple[Project, Source]:
    try:
        project = Project.load(pipeline.root)
    except ConfigError as error:
        if isinstance(error.__context__, OSError):
            raise ConfigError(
                f"the API server cannot read the project's folder, {pipeline.root}; give it a copy at that path"
            ) from None
        raise
    return project, project.source(pipeline.source)
