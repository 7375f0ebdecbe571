"""Turns a table's last changes into rows and deleted keys, with the values that a query of the table would give."""

from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow.compute as pc
import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY

from dlt_ops_provider.rows.pipe.read import ColumnBatch
from dlt_ops_provider.sources.database import postgres
from dlt_ops_provider.sources.database.capture.decoding.changes import Changes
from dlt_ops_provider.sources.database.capture.unchanged import key_ids
from dlt_ops_provider.sources.database.capture.upstream.tables import Table
from dlt_ops_provider.sources.database.columns import column_for
from dlt_ops_provider.sources.database.compare.table import ComparedTable

_KEYS_AT_ONCE = 10_000

Batches = Iterator[tuple[ColumnBatch, bool]]
"""Each with whether it has the keys of deleted rows. No key is in two of them."""


def changed_rows(table: ComparedTable, described: Table, changes: Changes) -> Batches:
    return ((rows, are_deleted) for rows, are_deleted in _batches(table, described, changes) if len(rows))


def _batches(table: ComparedTable, described: Table, changes: Changes) -> Batches:
    for last in changes.last():
        if len(rows := _typed(table, last.rows)):
            yield table.source.exclusion.trimmed(rows), False
        yield _typed(table, last.deleted_keys), True
        for start in range(0, len(last.keys_to_read[table.key[0]]), _KEYS_AT_ONCE):
            keys = {name: texts.slice(start, _KEYS_AT_ONCE) for name, texts in last.keys_to_read.items()}
            yield from _read_again(table, described, keys)


def _typed(table: ComparedTable, texts: Mapping[str, Any]) -> ColumnBatch:
    columns = table.source.table.c
    return ColumnBatch(
        {name: postgres.typed(texts[name], column_for(columns[name].type, "postgresql")) for name in texts}
    )


def _read_again(table: ComparedTable, described: Table, texts: Mapping[str, Any]) -> Batches:
    """The snapshot has each key as the last of these changes has left it."""
    source, keys = table.source, _typed(table, texts)
    ids = key_ids(table, keys)
    is_absent = ids.is_valid()
    for columns in source.read(source.names, _is_among(table, described, texts)):
        found = key_ids(table, ColumnBatch(columns))
        is_absent = pc.and_not(is_absent, pc.is_in(ids, found))
        # A type such as citext also finds a row under the spelling that its key no longer has.
        yield ColumnBatch(columns).filter(pc.is_in(found, ids)), False
    yield keys.filter(is_absent), True


def _is_among(table: ComparedTable, described: Table, texts: Mapping[str, Any]) -> Any:
    types = {column.name: column.type for column in described.columns}
    fields = [f"key_{at}" for at in range(len(table.key))]
    arrays = (sa.cast(texts[name].to_pylist(), ARRAY(sa.Text)) for name in table.key)
    listed = sa.func.unnest(*arrays).table_valued(*fields).render_derived()
    values: list[Any] = [sa.literal_column(f"CAST({f} AS {types[n]})") for f, n in zip(fields, table.key, strict=True)]
    return sa.tuple_(*(table.source.table.c[name] for name in table.key)).in_(sa.select(*values).select_from(listed))
