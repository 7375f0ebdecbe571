"""Reads a source's runs from the ledger, without changing anything."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Literal

from dlt_ops_provider.destinations.capability import adapter_type
from dlt_ops_provider.errors import DltOpsError
from dlt_ops_provider.project.redaction import redact
from dlt_ops_provider.sources.context import SourceContext
from dlt_ops_provider.store import Store
from dlt_ops_provider.store.ledger import RunRow

_READER_LOCK_TIMEOUT = timedelta(seconds=5)


@dataclass(frozen=True)
class History:
    """A source's runs, or why there are none to show."""

    state: Literal["ok", "never_ran", "unreadable", "unsupported"]
    runs: Sequence[RunRow] = ()
    reason: str | None = None
    compared_at: Mapping[str, datetime] = field(default_factory=dict)
    """By resource, when its table was last compared whole with its source."""


def read_history(
    ctx: SourceContext,
    limit: int | None = None,
    dataset: str | None = None,
    lock_timeout: timedelta = _READER_LOCK_TIMEOUT,
) -> History:
    try:
        with ctx.active():
            destination = ctx.source.destination
            if destination and not adapter_type(destination, ctx.registry):
                return History("unsupported", reason=f"destination {destination!r} has no adapter, so no ledger")
            with ctx.open_target(dataset or ctx.source.dataset, lock_timeout=lock_timeout) as target:
                if not (target.adapter and target.adapter.exists()):
                    return History("never_ran")
                with target.connected():
                    ledger = Store(target.adapter, ctx.source).ledger
                    runs, compared_at = [row.as_seen() for row in ledger.runs(limit)], ledger.compared_at()
    except DltOpsError as error:
        return History("unreadable", reason=redact(str(error)))
    return History("ok" if runs else "never_ran", runs, compared_at=compared_at)
