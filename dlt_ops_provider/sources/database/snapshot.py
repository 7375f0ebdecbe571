"""The one connection through which a run reads a database, so that all of its tables show the same moment."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import sqlalchemy as sa

from dlt_ops_provider.process.stopping import on_stop
from dlt_ops_provider.sources.database import driver, postgres
from dlt_ops_provider.sources.database.columns import MYSQL

Columns = dict[str, Any]
"""A batch of rows. Each column is an Arrow array, or a list if it has an odd value."""


class Snapshot:
    """A `fixed` snapshot of Postgres or MySQL. In any other case, each query sees the database as it is then."""

    def __init__(self, engine: sa.Engine, chunk_size: int, *, fixed: bool) -> None:
        self.dialect, self.chunk_size = engine.dialect, chunk_size
        self._engine, self.is_fixed = engine, fixed and engine.dialect.name in ("postgresql", *MYSQL)
        self._connection: sa.Connection | None = None

    def batches(self, query: Any, *, in_utc: bool = True) -> Iterator[Columns]:
        """Stream a query's rows. No other query may run until all are read."""
        with self._reading(in_utc=in_utc) as connection:
            if self.dialect.name == "postgresql":
                yield from postgres.read(connection, query, self.chunk_size)
            else:
                yield from driver.read(connection, query, self.chunk_size, in_utc=in_utc)

    def rows(self, query: Any, *, in_utc: bool = True) -> Sequence[Any]:
        """A small result, as the driver gives it."""
        with self._reading(in_utc=in_utc) as connection:
            try:
                return connection.execute(query).all()
            except sa.exc.DBAPIError as error:
                raise error.orig or error from None  # without the query, which is long and may quote keys

    def close(self) -> None:
        if self._connection:
            self._connection.invalidate()  # it may be in the middle of a result
            self._connection.close()
        self._engine.dispose()

    @contextmanager
    def _reading(self, *, in_utc: bool) -> Iterator[sa.Connection]:
        connection = self._connection = self._connection or self._connect()
        if self.dialect.name in MYSQL:
            connection.exec_driver_sql("SET time_zone = " + ("'+00:00'" if in_utc else "DEFAULT"))
        try:
            with on_stop(partial(self._cancel, connection.connection.driver_connection)):
                yield connection
        finally:
            if self.dialect.name == "postgresql" and not connection.invalidated:
                # This outlives a failed query, and frees the table's lock, for which a migration may be waiting.
                connection.exec_driver_sql("ROLLBACK TO SAVEPOINT dlt_ops")
            elif not self.is_fixed and not connection.invalidated:
                connection.rollback()

    def _cancel(self, native: Any) -> None:
        """End the query that the driver's connection is running."""
        if self.dialect.name == "postgresql":
            native.cancel()
        elif self.dialect.name == "sqlite":
            native.interrupt()
        elif self.dialect.name in MYSQL:
            with self._engine.connect() as other:
                other.exec_driver_sql(f"KILL QUERY {int(native.thread_id())}")

    def _connect(self) -> sa.Connection:
        connection = self._engine.connect()
        if self.dialect.name == "postgresql":
            level = "REPEATABLE READ" if self.is_fixed else "READ COMMITTED"
            connection.exec_driver_sql(f"SET TRANSACTION ISOLATION LEVEL {level}, READ ONLY")
            connection.exec_driver_sql(f"{postgres.SESSION}; SAVEPOINT dlt_ops")
        elif self.is_fixed:
            connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            connection.exec_driver_sql("START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY")
        return connection
