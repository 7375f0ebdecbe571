"""Postgres, where the lock is an advisory lock on a connection of its own."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from dlt.common.schema.typing import TTableSchemaColumns
from dlt.destinations.job_client_impl import SqlJobClientBase
from dlt.destinations.sql_client import SqlClientBase

from dlt_ops_provider.destinations.adapter import DestinationAdapter
from dlt_ops_provider.destinations.live import from_information_schema, names_in_information_schema
from dlt_ops_provider.dlt_bridge.postgres import load_parquet_with
from dlt_ops_provider.errors import ConnectionLostError, DestinationBusyError

# Lets the server notice a holder whose machine vanished, within about a minute, and never drop one that is idle.
_SETTINGS = {
    "tcp_keepalives_idle": 30,
    "tcp_keepalives_interval": 10,
    "tcp_keepalives_count": 3,
    "statement_timeout": 0,
}


class PostgresAdapter(DestinationAdapter):
    """Each of dlt's connections shares a second lock, so a new holder can wait out the last one's stragglers."""

    parquet_serves = ("parquet", "csv")
    keeps_nul = False
    load_workers = 4
    most_columns = 1590  # of 1,600, with room for those of dlt
    views_block = True

    _holder: int
    _writers: int

    @contextmanager
    def lock(self, name: str) -> Iterator[None]:
        import psycopg

        lock, writers = self._key(name, "lock"), self._key(name, "writers")
        dsn = self.client.config.credentials.to_native_representation()  # type: ignore[union-attr]
        address, _, query = dsn.partition("?")
        dsn = f"{address}?{query.replace('+', '%20')}"  # libpq takes no + for a space
        settings = {**_SETTINGS, "lock_timeout": max(1, int(self.lock_timeout.total_seconds() * 1000))}
        with psycopg.connect(dsn, autocommit=True) as connection:
            for setting, value in settings.items():
                connection.execute("SELECT set_config(%s, %s, false)", (setting, str(value)))
            try:
                connection.execute("SELECT pg_advisory_lock(%s)", (lock,))
                # A killed holder's last COMMIT can still be in flight; sweeping before it ends would miss its rows.
                connection.execute("SELECT pg_advisory_lock(%s)", (writers,))
            except psycopg.errors.LockNotAvailable:
                raise DestinationBusyError(
                    f"another load held the lock on {name} for more than {self.lock_timeout.total_seconds():g} s; "
                    "let it finish, or raise lock_timeout under [dlt_ops]"
                ) from None
            connection.execute("SELECT pg_advisory_unlock(%s)", (writers,))
            self._holder, self._writers = connection.info.backend_pid, writers
            self.fence(self.client.sql_client)
            try:
                yield
            finally:
                if not self.client.sql_client.native_connection.closed:
                    self.execute("SELECT pg_advisory_unlock_shared(%s)", writers)

    def patch_client(self, client: SqlJobClientBase) -> None:
        from dlt_ops_provider.destinations.postgres_copy import copy

        load_parquet_with(client, copy)

    def expect_many_rows(self) -> None:
        self.execute("SET enable_nestloop = off")

    def live_columns(self, tables: Iterable[str]) -> dict[str, TTableSchemaColumns]:
        return from_information_schema(self, tables)

    def table_names(self) -> set[str]:
        return names_in_information_schema(self)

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

    def address(self) -> tuple[str, str]:
        server: Any = self.client.config.credentials
        return f"postgres://{server.host}:{server.port}", f"{server.database}.{self.client.sql_client.dataset_name}"

    @contextmanager
    def read_only(self) -> Iterator[None]:
        sql = self.client.sql_client
        with sql.begin_transaction():
            self.execute("SET TRANSACTION READ ONLY")
            yield
            sql.rollback_transaction()

    def fence(self, connection: SqlClientBase[Any]) -> None:
        # In this order: once the share is held, a successor cannot start until this connection closes.
        shared = connection.execute_sql("SELECT pg_try_advisory_lock_shared(%s)", self._writers)
        held = connection.execute_sql(
            "SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND granted AND pid = %s", self._holder
        )
        if not (shared and shared[0][0] and held):
            raise ConnectionLostError("the connection that held the load's lock was dropped")

    def _key(self, *parts: str) -> int:
        digest = hashlib.sha256("\0".join(("dlt-ops", self.client.sql_client.dataset_name, *parts)).encode()).digest()
        return int.from_bytes(digest[:8], signed=True)
