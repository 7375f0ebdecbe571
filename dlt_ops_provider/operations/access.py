"""A connection to a source's destination, for the operations that are not runs."""

from collections.abc import Iterator
from contextlib import contextmanager

from dlt_ops_provider.destinations.adapter import DestinationAdapter
from dlt_ops_provider.destinations.capability import require_capabilities
from dlt_ops_provider.destinations.target import Target
from dlt_ops_provider.errors import DltOpsError
from dlt_ops_provider.project.redaction import masking_errors
from dlt_ops_provider.sources.context import SourceContext
from dlt_ops_provider.stages.upgrade import writable_store
from dlt_ops_provider.store import Store
from dlt_ops_provider.tables.own import RUNS


class NeverRanError(DltOpsError):
    """The destination has nothing of this source."""


@contextmanager
def open_destination(
    ctx: SourceContext, dataset: str | None, feature: str
) -> Iterator[tuple[Target, DestinationAdapter]]:
    """The target, not yet connected. Refuses a destination without an adapter, and never creates one."""
    with masking_errors(), ctx.active():
        ctx.require_valid_config()
        assert ctx.source.destination
        require_capabilities(ctx.source.destination, ctx.registry, [feature])
        with ctx.open_target(dataset or ctx.source.dataset) as target:
            assert target.adapter
            if target.is_absent:
                raise NeverRanError(f"source {ctx.name!r} has never run")
            yield target, target.adapter


@contextmanager
def open_store(ctx: SourceContext, dataset: str | None, feature: str, *, upgrades: bool = False) -> Iterator[Store]:
    """With `upgrades`, what an earlier version has stored is first brought to the current format."""
    with open_destination(ctx, dataset, feature) as (target, adapter), target.connected():
        if upgrades and adapter.own_columns(RUNS):
            yield writable_store(target, ctx.source)
        else:
            yield Store(adapter, ctx.source)
