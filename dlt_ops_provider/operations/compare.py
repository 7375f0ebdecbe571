"""Compares a database's tables with their copies, as a run of its own, and repairs them if asked."""

from dlt_ops_provider.checks.comparison import Comparison
from dlt_ops_provider.errors import AssertionFailedError
from dlt_ops_provider.sources.context import SourceContext
from dlt_ops_provider.stages.handoff import Handoff
from dlt_ops_provider.stages.record import Run
from dlt_ops_provider.stages.runner import run_stages


def compare(ctx: SourceContext, run: Run, *, repair: bool) -> tuple[Run, dict[str, Comparison]]:
    """The run, and what it has found by resource. A difference is a result here, and any other failure is raised."""
    found: dict[str, Comparison] = {}

    def read_findings(ctx: SourceContext, run: Run) -> Run:
        found.update(
            {each.resource: each.comparison for each in Handoff(ctx).manifest(run).findings if each.comparison}
        )
        return run

    run = run.replace(repairs_tables=True) if repair else run.replace(trigger="compare")
    try:
        run = run_stages(ctx, run, read_findings)
    except AssertionFailedError:
        if repair or all(each.is_equal for each in found.values()):
            raise
    return run, found
