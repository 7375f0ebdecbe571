"""What the end of a captured source's run does with its replication slot."""

import logging

from dlt_ops_provider.alerts.alert import Alert
from dlt_ops_provider.errors import DltOpsError
from dlt_ops_provider.project.redaction import redact
from dlt_ops_provider.project.values import size_text
from dlt_ops_provider.sources.context import SourceContext
from dlt_ops_provider.stages.record import Run
from dlt_ops_provider.store.ledger import Ledger

log = logging.getLogger(__name__)


def release_log(ctx: SourceContext, run: Run) -> Run:
    """Measure the log that the slot retains, and move the slot to what the destination says it has committed.

    If that fails, the run does not: the next one does the same before it reads.
    """
    if not ctx.source.settings.capture:
        return run
    from dlt_ops_provider.sources.database.capture.upstream.positions import LogStatus, stored_positions

    try:
        with ctx.slot(run.dataset) as slot:
            if not (status := slot.status()):
                return run
            run = run.replace(retained_log=status.retained)
            releases = run.landed and not (run.window or run.is_replay)
            with ctx.open_target(run.dataset) as target, target.connected():
                if target.adapter:
                    Ledger(target.adapter, ctx.name).record_retained_log(run.run_id, status.retained)
                if releases:
                    target.restore(ctx.name)
                state = target.pipeline.state.get("sources", {}).get(ctx.name, {})
            if releases:
                LogStatus.read(slot).release(stored_positions(state))
    except DltOpsError as error:
        log.warning("The replication slot stays where it is until the next run: %s", redact(str(error)))
    if said := retention(run):
        log.warning("%s", said)
    return run


def retention(run: Run) -> str:
    """What a failure costs the source."""
    if run.retained_log is None or not run.failure or run.compares == "report" or (run.landed and not run.isolated):
        return ""
    return f"The source keeps {size_text(run.retained_log)} of log for its slot, and more until every table lands."


def retention_alerts(ctx: SourceContext, run: Run) -> list[Alert]:
    limit = ctx.source.settings.retained_log_limit
    if run.retained_log is None or run.retained_log <= limit:
        return []
    title = f"{run.source}: its replication slot retains {size_text(run.retained_log)} of log"
    body = (
        f"That is more than retained_log_limit, {size_text(limit)}, and can fill the source's disk. A run that lands "
        f"every table frees it, once the source's older transactions have ended.\n(run {run.run_id})"
    )
    return [Alert("warning", run.source, run.run_id, title, body)]
