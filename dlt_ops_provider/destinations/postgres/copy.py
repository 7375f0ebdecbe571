"""Loads Arrow batches into Postgres through binary COPY, on the connection that has the load's transaction."""

import secrets
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import chain
from typing import Any

import pyarrow as pa

from dlt_ops_provider.destinations.postgres import binary
from dlt_ops_provider.process.ahead import read_ahead
from dlt_ops_provider.process.stopping import on_stop

_ROWS_AT_ONCE, _BYTES_AT_ONCE, _CHUNKS_AHEAD = 20_000, 4 << 20, 3


def copy(sql_client: Any, table: str, batches: Iterable[Any], second: Any = None) -> int:
    """Returns how many rows Postgres has taken. `table` is quoted.

    `second` is a connection of psycopg 3 that sends a share of the rows, and commits them itself.
    """
    remaining = iter(batches)
    if (first := next(remaining, None)) is None:
        return 0
    names, batches = list(map(sql_client.escape_column_name, first.schema.names)), chain([first], remaining)
    with sql_client.native_connection.cursor() as cursor:
        cursor.execute(f"SELECT {', '.join(names)} FROM {table} LIMIT 0")
        oids = [column.type_code for column in cursor.description]
        others = {at for at, kind in enumerate(first.schema.types) if not binary.can_encode(kind, oids[at])}
        if not others:
            return _copy(cursor, table, names, oids, batches, second)
        # Such as a column that its owner has made a uuid. Postgres reads it from text, by way of a staging table.
        staging = sql_client.make_qualified_table_name(f"_dlt_stage_{secrets.token_hex(8)}")
        cursor.execute("SELECT oid, format_type(oid, -1) FROM pg_type WHERE oid = ANY (%s::oid[])", (oids,))
        types = dict(cursor.fetchall())
        staged = (f"NULL::text AS {name}" if at in others else name for at, name in enumerate(names))
        cursor.execute(f"CREATE UNLOGGED TABLE {staging} AS SELECT {', '.join(staged)} FROM {table} WITH NO DATA")
        sent = [binary.TEXT if at in others else oid for at, oid in enumerate(oids)]
        _copy(cursor, staging, names, sent, (_with_text(batch, others) for batch in batches))
        values = (f"{name}::{types[oid]}" for name, oid in zip(names, oids, strict=True))
        cursor.execute(f"INSERT INTO {table} ({', '.join(names)}) SELECT {', '.join(values)} FROM {staging}")
        taken = int(cursor.rowcount)
        cursor.execute(f"DROP TABLE {staging}")
        return taken


def _copy(
    cursor: Any, table: str, names: Sequence[str], oids: Sequence[int], batches: Iterable[Any], second: Any = None
) -> int:
    statement = f"COPY {table} ({', '.join(names)}) FROM STDIN WITH (FORMAT binary)"
    with read_ahead(_encoded(batches, oids), _CHUNKS_AHEAD) as encoded, ThreadPoolExecutor(1) as pool:
        chunks = _SharedChunks(encoded)
        other_share = pool.submit(_send, second, statement, chunks) if second else None
        with closing(chunks):
            cursor.copy_expert(statement, _Stream(chunks.share()))
        return int(cursor.rowcount) + (other_share.result() if other_share else 0)


def _send(connection: Any, statement: str, chunks: "_SharedChunks") -> int:
    with closing(chunks), on_stop(connection.cancel), connection.cursor() as cursor:
        with cursor.copy(statement) as stream:
            for chunk in chunks.share():
                stream.write(chunk)
        return int(cursor.rowcount)


def _encoded(batches: Iterable[Any], oids: Sequence[int]) -> Iterator[bytes]:
    for batch in batches:
        rows = max(1, min(_ROWS_AT_ONCE, len(batch) * _BYTES_AT_ONCE // (batch.nbytes + 1)))
        for start in range(0, len(batch), rows):
            yield binary.encode(batch.slice(start, rows).columns, oids)


class _SharedChunks:
    """Gives each chunk to the connection that asks first. Once one of them has ended, the other gets no more."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._lock = chunks, threading.Lock()

    def share(self) -> Iterator[bytes]:
        return chain([binary.HEADER], iter(self._next, None), [binary.TRAILER])

    def close(self) -> None:
        self._chunks = iter(())

    def _next(self) -> bytes | None:
        with self._lock:
            return next(self._chunks, None)


class _Stream:
    """psycopg2 sends whatever `read` returns, however long."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks

    def read(self, size: int = -1) -> bytes:
        return next(self._chunks, b"")

    readline = read


def _with_text(batch: Any, positions: Iterable[int]) -> Any:
    for at in positions:
        column = batch.column(at)
        if pa.types.is_binary(column.type):
            column = pa.array([None if value is None else f"\\x{value.hex()}" for value in column.to_pylist()])
        batch = batch.set_column(at, batch.schema.names[at], column.cast(pa.large_string()))
    return batch
