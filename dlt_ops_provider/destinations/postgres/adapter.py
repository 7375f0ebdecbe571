"""Postgres, where the lock is an advisory lock on a connection of its own."""

import hashlib
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from dlt.common.schema.typing import TTableSchemaColumns
from dlt.destinations.job_client_impl import SqlJobClientBase
from dlt.destinations.sql_client import SqlClientBase
from dlt.extract import DltSource

from dlt_ops_provider.destinations.adapter import DestinationAdapter
from dlt_ops_provider.destinations.locks.lease import busy
from dlt_ops_provider.destinations.postgres import new_table
from dlt_ops_provider.destinations.postgres.copy import copy
from dlt_ops_provider.destinations.postgres.grants import Grants
from dlt_ops_provider.destinations.postgres.new_table import NewTables
from dlt_ops_provider.destinations.postgres.session import Endpoint, configure, scalar
from dlt_ops_provider.destinations.schema import live
from dlt_ops_provider.destinations.schema.migration import Migration
from dlt_ops_provider.destinations.sql import Node
from dlt_ops_provider.destinations.statements import ROWS_PER_BATCH, in_columns
from dlt_ops_provider.dlt_bridge.clients import around_resets, as_database_errors
from dlt_ops_provider.errors import ConnectionLostError

# In this order: once the share is held, a successor cannot start until this connection closes.
_FENCE = "SELECT CASE WHEN pg_try_advisory_lock_shared(%s) THEN NOT pg_try_advisory_xact_lock_shared(%s) END"


class PostgresAdapter(DestinationAdapter):
    """Each connection that writes shares a second lock, so a new holder can wait for the last one's COMMIT."""

    loads_in_transaction = True
    staging_kind = "UNLOGGED TABLE"  # a temporary one would take a right on the database
    keeps_nul = False
    most_columns = 1590  # of 1,600, with room for those of dlt
    most_parameters = 50_000
    views_block = True
    has_comments = True

    def __init__(self, client: SqlJobClientBase, lock_timeout: timedelta) -> None:
        super().__init__(client, lock_timeout)
        self._endpoint = Endpoint(client.config.credentials, lock_timeout)
        self._fence_keys: tuple[int, int] | None = None
        self._new_tables: NewTables | None = None
        self._keep_session(client)

    @contextmanager
    def connect(self) -> Iterator[None]:
        with ExitStack() as stack:
            try:
                stack.enter_context(super().connect())
            except Exception as error:
                self._endpoint.explain(error)
                raise
            yield

    @contextmanager
    def lock(self, name: str) -> Iterator[None]:
        import psycopg

        sql = self.client.sql_client
        lock, writers = self._key(name, "lock"), self._key(name, "writers")
        token = secrets.randbits(63)  # tells this holder from the next, to which a pooler may give the same pid
        wait = max(1, int(self.lock_timeout.total_seconds() * 1000))
        with _dropped_as_lost(sql):
            self._endpoint.require_session(sql.native_connection)
        with self._endpoint.connect() as connection:
            timeouts = {"statement_timeout": 0, "transaction_timeout": 0, "lock_timeout": wait}
            configure(connection, {**timeouts, "client_encoding": "UTF8"})
            try:
                connection.execute("SELECT pg_advisory_lock(%s)", (lock,))
                # A killed holder's last COMMIT can still be in flight; before it ends, its load would pass for dead.
                connection.execute("SELECT pg_advisory_lock(%s)", (writers,))
            except psycopg.errors.LockNotAvailable:
                raise busy(name, self.lock_timeout) from None
            connection.execute("SELECT pg_advisory_unlock(%s), pg_advisory_lock(%s)", (writers, token))
            self._fence_keys = writers, token
            new_tables = self._new_tables = NewTables(sql, connection, f"_dlt_stage_{lock % 2**32:08x}_")
            try:
                new_tables.drop_staging()
                self.fence(sql)
                yield
            finally:
                self._fence_keys = self._new_tables = None
                if new_tables.staged:
                    with suppress(psycopg.Error):  # then the next holder does it
                        new_tables.drop_staging()
                if sql.native_connection and not sql.native_connection.closed:
                    self.execute("SELECT pg_advisory_unlock_shared(%s)", writers)

    def require_grants(self, source: DltSource, *, is_refresh: bool) -> None:
        Grants(self, source).require()

    def patch_client(self, client: SqlJobClientBase) -> None:
        self._keep_session(client)

    def before_commit(self) -> None:
        self.fence(self.client.sql_client)

    def first_load_lock(self, tables: Sequence[str]) -> AbstractContextManager[object]:
        keys = sorted(self._key(table, "first load") for table in tables)
        self.execute("SELECT pg_advisory_xact_lock(key) FROM unnest(%s::bigint[]) AS key", keys)
        return nullcontext()

    def copy_rows(self, table: str, batches: Iterable[Any]) -> int:
        with as_database_errors(self.client.sql_client):
            return copy(self.client.sql_client, table, batches)

    def copy_into(self, name: str, batches: Iterable[Any], rows: int) -> int:
        with as_database_errors(self.client.sql_client):
            if rows >= new_table.FEWEST_ROWS and self._new_tables and self._new_tables.can_fill(name):
                return self._new_tables.fill(name, batches)
        return super().copy_into(name, batches, rows)

    def batches(self, query: Node) -> Iterator[Sequence[Any]]:
        """Without a cursor on the server, the driver would fetch all rows at once."""
        with self.read_only():
            self.execute(f"DECLARE dlt_ops CURSOR FOR {self.sql.text(query)}")
            while rows := self.execute(f"FETCH {ROWS_PER_BATCH} FROM dlt_ops"):
                yield from in_columns(iter(rows))

    def analyze(self, table: str) -> None:
        """From a tenth of the usual sample, which is enough to plan a join, and is sorted once for each column."""
        self.execute(f"SET LOCAL default_statistics_target = 10; ANALYZE {table}")

    def index_keys(self, migration: Migration, files: Mapping[str, Sequence[Path]]) -> None:
        from dlt_ops_provider.destinations.postgres.indexes import Indexes

        config: Any = self.client.config
        if migration.new:
            Indexes(self, migration.schema, files).update(list(migration.new), creates=config.create_indexes)

    def expect_many_rows(self) -> None:
        self.execute("SET enable_nestloop = off")

    def live_columns(self, tables: Iterable[str]) -> dict[str, TTableSchemaColumns]:
        return live.columns(self, tables)

    def table_names(self) -> set[str]:
        return live.table_names(self)

    def views_on(self, table: str, column: str | None = None) -> list[str]:
        query = (
            "SELECT DISTINCT r.ev_class::regclass::text FROM pg_depend AS d JOIN pg_rewrite AS r ON r.oid = d.objid "
            "LEFT JOIN pg_attribute AS a ON a.attrelid = d.refobjid AND a.attnum = d.refobjsubid "
            "WHERE d.classid = 'pg_rewrite'::regclass AND d.refobjid = to_regclass(%s) AND r.ev_class <> d.refobjid "
            "AND (%s IS NULL OR a.attname = %s) ORDER BY 1"
        )
        return [name for (name,) in self.execute(query, self.stored_table(table), column, column)]

    def is_refusal(self, error: BaseException) -> bool:
        """Any SQLSTATE but those of a connection, of a server that is going down or full, and of a deadlock."""
        code = getattr(error, "pgcode", None) or getattr(error, "sqlstate", None)
        return bool(code) and not str(code).startswith(("08", "57P", "53300", "25P03", "40"))

    @contextmanager
    def read_only(self) -> Iterator[None]:
        sql = self.client.sql_client
        with sql.begin_transaction():
            self.execute("SET TRANSACTION READ ONLY")
            yield
            sql.rollback_transaction()

    def fence(self, connection: SqlClientBase[Any]) -> None:
        with _dropped_as_lost(connection):
            is_held = self._fence_keys and scalar(connection.native_connection, _FENCE, *self._fence_keys)
        if not is_held:
            raise ConnectionLostError("the connection that held the load's lock was dropped")

    def _keep_session(self, client: SqlJobClientBase) -> None:
        """dlt discards a session's settings and locks when it connects, and again after each failed statement."""
        sql, known = client.sql_client, None
        # dlt sends these two as startup options, which a pooler drops.
        settings = {"search_path": f"{sql.fully_qualified_dataset_name()},public"}
        credentials: Any = client.config.credentials
        if credentials.session_timezone and not credentials.query.get("options"):
            settings["timezone"] = credentials.session_timezone

        def reset(discard: Callable[[], None]) -> None:
            nonlocal known
            connection, is_own = sql.native_connection, client is self.client
            is_new = connection is not known
            try:
                with self._endpoint.awaiting_slot(connection) if is_new else nullcontext():
                    discard()
                if is_own and is_new:  # before any setting, which would stay behind in an unsafe pool
                    self._endpoint.require_session(connection)
                if connection.get_parameter_status("client_encoding") != "UTF8":  # binary COPY sends text in it
                    connection.set_client_encoding("UTF8")  # which does nothing after the first DISCARD ALL
                    configure(connection, {"client_encoding": "UTF8"})
                configure(connection, settings)
                if self._fence_keys and (is_own or not is_new):  # the load fences dlt's new connections
                    self.fence(sql)
            except BaseException:
                connection.close()
                raise
            known = connection

        around_resets(sql, reset)

    def _key(self, *parts: str) -> int:
        digest = hashlib.sha256("\0".join(("dlt-ops", self.client.sql_client.dataset_name, *parts)).encode()).digest()
        return int.from_bytes(digest[:8], signed=True)


@contextmanager
def _dropped_as_lost(sql: SqlClientBase[Any]) -> Iterator[None]:
    """For statements that go round dlt, and so round its sorting of errors."""
    try:
        yield
    except Exception as error:
        if not sql.native_connection.closed:
            raise
        raise ConnectionLostError(f"the connection to Postgres was dropped: {str(error).strip()}") from None
