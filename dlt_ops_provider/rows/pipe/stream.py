"""Runs a wired source through dlt's extract, for its state and contexts. No row reaches dlt's own extractor."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import dlt
from dlt.common.libs.pyarrow import PyToArrowConversionException
from dlt.extract import DltResource, DltSource
from dlt.extract.exceptions import ResourceExtractionError
from dlt.pipeline.exceptions import PipelineStepFailed

from dlt_ops_provider.dlt_bridge.failures import isolating_errors
from dlt_ops_provider.dlt_bridge.packages import use_schema
from dlt_ops_provider.dlt_bridge.pipes import RowHook
from dlt_ops_provider.errors import (
    MESSAGE_LEFT_OUT,
    BypassError,
    DestinationError,
    DltOpsError,
    SourceError,
    WindowError,
)
from dlt_ops_provider.process.garbage import rare_collections
from dlt_ops_provider.project.user_code import user_code_error
from dlt_ops_provider.rows.cursor.windows import needs_unit
from dlt_ops_provider.rows.normalize.table_schema import LimitError
from dlt_ops_provider.rows.package.package import Package
from dlt_ops_provider.rows.pipe.step import RowStep
from dlt_ops_provider.tables.clock import UnitNeededError
from dlt_ops_provider.tables.names import is_dlt_name

_EPILOGUE = "_dlt_ops"


def stream(
    pipeline: dlt.Pipeline,
    source: DltSource,
    steps: Mapping[RowStep, RowHook],
    package: Package,
    after_rows: Callable[[RowStep], None],
    save_state: Callable[[], None],
    root: Path,
    *,
    hides_rows: bool,
    on_error: Callable[[str, DltOpsError | None], Collection[str]] | None,
) -> bool:
    """Extract into `package`. False if rows were past a limit, which their resource's findings then name.

    With `hides_rows`, an error about a value is given without its message. With `on_error`, a resource's own error
    goes there, and the extract goes on without the resources that it returns.
    """
    flushing: list[RowStep] = []

    def explain(name: str | None, error: BaseException) -> DltOpsError | None:
        if isinstance(error, ResourceExtractionError) and error.__cause__:
            name = flushing[-1].resource.name if error.pipe_name == _EPILOGUE and flushing else error.pipe_name
            error = error.__cause__
        culprit = next((step for step in steps if step.resource.name == name), None)
        doing = f"resource {name!r} failed" if name else f"source {source.name!r} failed"
        return _as_dlt_ops_error(error, culprit, doing, root, hides_rows=hides_rows)

    def carry_on(name: str, error: Exception) -> Collection[str]:
        if name == _EPILOGUE:
            raise error
        ours = explain(name, error)
        if not on_error or isinstance(ours, DestinationError | BypassError):
            raise error
        return on_error(name, ours)

    def finish() -> Iterator[Any]:
        package.begin(dlt.current.source_schema(), dlt.current.load_package_state()["load_id"])
        for step in steps:
            flushing.append(step)
            try:
                step.flush()
                after_rows(step)
            except Exception as error:
                if not on_error:
                    raise
                carry_on(step.resource.name, error)
        flushing.clear()
        save_state()
        yield from ()

    if source.schema.name not in pipeline.schemas:  # or dlt would keep the package's own, and overwrite it in place
        use_schema(pipeline, source.schema.clone())
    last = DltResource.from_data(finish(), _EPILOGUE, source.section)  # `dlt.resource` would search every module
    epilogue = DltSource(source.schema.clone(), source.section, [last])
    try:
        with rare_collections(), isolating_errors(carry_on) if on_error else nullcontext():
            info = pipeline.extract([source, epilogue])
    except PipelineStepFailed as failure:
        error = failure.exception
    else:
        for step, hook in steps.items():
            if not step.is_stopped:
                hook.require_no_bypass()
        for metrics in info.metrics[info.loads_ids[0]]:
            for table, written in metrics["table_metrics"].items():
                if written.items_count and not is_dlt_name(table):
                    raise BypassError(f"{written.items_count:,} row(s) for table {table!r} went round the checks")
        return True
    if ours := explain(None, error):
        raise ours
    return False


def _as_dlt_ops_error(
    error: BaseException, culprit: RowStep | None, doing: str, root: Path, *, hides_rows: bool
) -> DltOpsError | None:
    """Convert an extract's error. Returns None for rows past a limit, which are recorded as a finding."""
    if isinstance(error, LimitError) and culprit:
        culprit.processor.engine.refuse(error.mismatch)
        return None
    if isinstance(error, UnitNeededError) and culprit and culprit.cursor:
        return WindowError(needs_unit(culprit.resource.name, culprit.cursor.path))
    if isinstance(error, DltOpsError):
        return error
    if not isinstance(error, Exception):
        raise error
    return source_error(doing, error, root, hides_rows=hides_rows)


def source_error(doing: str, error: BaseException, root: Path, *, hides_rows: bool) -> SourceError:
    """With `hides_rows`, an error about a value is given with its place and without its message."""
    about_a_value = ValueError | TypeError | KeyError | ArithmeticError | PyToArrowConversionException
    text = MESSAGE_LEFT_OUT if hides_rows and isinstance(error, about_a_value) else None
    return user_code_error(SourceError, doing, error, root, text)
