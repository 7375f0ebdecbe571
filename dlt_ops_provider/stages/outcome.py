"""Fails a run in which some resources were isolated, once the others have landed and their Assets have fired."""

from dlt_ops_provider.errors import IsolatedError
from dlt_ops_provider.sources.context import SourceContext
from dlt_ops_provider.stages.record import Run
from dlt_ops_provider.stages.stage import stage


@stage
def outcome(ctx: SourceContext, run: Run) -> Run:
    """It reads the run record alone, so it says the same whenever it is tried again."""
    if run.isolated:
        raise IsolatedError(run.isolation_summary)
    return run
