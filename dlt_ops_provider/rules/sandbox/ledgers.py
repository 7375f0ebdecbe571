"""Reads when each source last ran. dlt takes longer to open a destination than to query it, so each opens once."""

from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from typing import Any

from dlt.common.data_writers.escape import escape_duckdb_literal

from dlt_ops_provider.destinations.capability import adapter_type
from dlt_ops_provider.destinations.duckdb import DuckDBAdapter
from dlt_ops_provider.destinations.statements import as_time
from dlt_ops_provider.dlt_bridge.clients import dataset_name
from dlt_ops_provider.errors import ConnectionLostError, DestinationError, DltOpsError
from dlt_ops_provider.project.redaction import redact
from dlt_ops_provider.rules.sandbox.facts import Outcome
from dlt_ops_provider.sources.context import SourceContext
from dlt_ops_provider.store.ledger import last_started_query
from dlt_ops_provider.tables.own import RUNS

_LOCK_TIMEOUT = timedelta(seconds=2)


def last_runs(contexts: Sequence[SourceContext]) -> Iterator[Outcome]:
    """Read the ledgers of sources that share credentials, opening each dataset once."""
    outcome = Outcome()
    for dataset in dict.fromkeys(ctx.source.dataset for ctx in contexts):
        sharing = [ctx for ctx in contexts if ctx.source.dataset == dataset]
        ctx = sharing[0]
        try:
            with ctx.active():
                if not adapter_type(str(ctx.source.destination), ctx.registry):
                    break
                with ctx.open_target(dataset, lock_timeout=_LOCK_TIMEOUT) as target:
                    adapter = target.adapter
                    if isinstance(adapter, DuckDBAdapter) and adapter.file.stem == ctx.source.pipeline_name:
                        yield from _read_default_files(adapter, contexts, outcome)
                        break
                    if not (adapter and adapter.exists()):
                        break
                    adapter.source = None
                    with target.connected():
                        if adapter.own_columns(RUNS):
                            _note(outcome, adapter.execute(last_started_query(adapter)), sharing)
        except DltOpsError as error:
            outcome.error = redact(f"{ctx.name}: {error}")
            if isinstance(error, ConnectionLostError) or not isinstance(error, DestinationError):
                break  # the other datasets would fail in the same way
        yield outcome
    yield outcome


def _read_default_files(
    adapter: DuckDBAdapter, contexts: Sequence[SourceContext], outcome: Outcome
) -> Iterator[Outcome]:
    """With no path configured, each source has a file of its own, and they all lie side by side."""
    import duckdb

    client = adapter.client
    with duckdb.connect() as engine:  # attaching a file is far quicker than connecting to it
        for ctx in contexts:
            if not (file := adapter.file.with_stem(ctx.source.pipeline_name)).exists():
                continue
            with client.sql_client.with_alternative_dataset_name(dataset_name(client, str(ctx.source.dataset))):
                query = last_started_query(adapter)
            try:
                engine.execute(f"ATTACH {escape_duckdb_literal(str(file))} AS _dlt_ops (READ_ONLY); USE _dlt_ops")
                _note(outcome, engine.execute(query).fetchall(), [ctx])
            except duckdb.Error as error:
                outcome.error = f"{ctx.name}: {error}"
            engine.execute("USE memory; DETACH DATABASE IF EXISTS _dlt_ops")
            yield outcome


def _note(outcome: Outcome, rows: Sequence[Sequence[Any]], contexts: Sequence[SourceContext]) -> None:
    started: dict[str, datetime] = {name: as_time(at) for name, at in rows if at}
    outcome.last_runs |= {ctx.name: started[ctx.name] for ctx in contexts if ctx.name in started}
