"""DuckDB, where holding the file open is the lock."""

import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
from dlt.common.schema.typing import TTableSchemaColumns
from dlt.destinations.exceptions import DatabaseException, DestinationConnectionError
from dlt.destinations.sql_client import SqlClientBase

from dlt_ops_provider.destinations.adapter import DestinationAdapter
from dlt_ops_provider.destinations.locks.lease import poll
from dlt_ops_provider.destinations.schema import live
from dlt_ops_provider.destinations.sql import Node
from dlt_ops_provider.destinations.statements import ROWS_PER_BATCH
from dlt_ops_provider.destinations.target import causes
from dlt_ops_provider.errors import DestinationBusyError, MemoryLimitError, SchemaError
from dlt_ops_provider.process.spilling import is_out_of_memory
from dlt_ops_provider.tables.changes import Change
from dlt_ops_provider.tables.names import DIGESTS

log = logging.getLogger(__name__)

_MB_FOR_A_THREAD, _MB_FOR_A_COLUMN = 48, 2
_PROCESS_BEGAN = time.time()
_USUAL_WAIT = 2
"""Seconds that are worth no warning, as the tasks of one run take turns with the file."""


class DuckDBDialect(DestinationAdapter):
    """DuckDB's SQL, which a lake is queried with too."""

    loads_in_transaction = True
    staging_kind = "TEMP TABLE"

    def staging_table(self, name: str) -> str:
        return self.quote(name)

    def first_load_lock(self, tables: Sequence[str]) -> AbstractContextManager[object]:
        """A file has one writer, and a lake's commit fails if another has made one of its tables meanwhile."""
        return nullcontext()

    @contextmanager
    def limited_memory(self, columns: int) -> Iterator[None]:
        """Left to itself, DuckDB keeps all that it reads and writes, up to most of the machine's memory."""
        ((threads,),) = self.execute("SELECT current_setting('threads')")
        megabytes = threads * (_MB_FOR_A_THREAD + columns * _MB_FOR_A_COLUMN)
        pa.default_memory_pool().release_unused()  # what an extract in this process has left, DuckDB cannot use
        try:
            self.execute(f"SET memory_limit = '{megabytes}MB'")
            yield
        except Exception as error:
            if any(map(is_out_of_memory, causes(error))):
                raise MemoryLimitError(f"DuckDB needs more than {megabytes:,} MB for this load") from error
            raise
        finally:
            with suppress(DatabaseException):  # a failed checkpoint leaves it unusable until it is opened again
                self.execute("RESET memory_limit")

    def copy_rows(self, table: str, batches: Iterable[Any]) -> int:
        remaining = iter(batches)
        if (first := next(remaining, None)) is None:
            return 0
        connection = self.client.sql_client.native_connection
        connection.register("_dlt_ops_rows", pa.RecordBatchReader.from_batches(first.schema, chain([first], remaining)))
        ((copied,),) = self.execute(f"INSERT INTO {table} BY NAME FROM _dlt_ops_rows")
        connection.unregister("_dlt_ops_rows")
        return int(copied)

    def batches(self, query: Node) -> Iterator[Sequence[Any]]:
        result = self.client.sql_client.native_connection.sql(self.sql.text(query))
        for batch in result.to_arrow_reader(ROWS_PER_BATCH):
            yield batch.columns

    def cancel(self, connection: SqlClientBase[Any]) -> None:
        connection.native_connection.interrupt()

    def is_refusal(self, error: BaseException) -> bool:
        return type(error).__module__.lstrip("_") == "duckdb" and "Transaction" not in type(error).__name__

    def instant(self, text: str) -> str:
        return f"TRY_CAST({text} AS TIMESTAMPTZ)"

    @contextmanager
    def read_only(self) -> Iterator[None]:
        self.execute("BEGIN TRANSACTION READ ONLY")
        try:
            yield
        finally:
            with suppress(DatabaseException):  # dlt has rolled back already if the query failed
                self.execute("ROLLBACK")


class DuckDBAdapter(DuckDBDialect):
    """One process at a time can open the file; dlt's own connections in that process share ours."""

    has_comments = True

    @property
    def file(self) -> Path:
        return Path(self.client.config.credentials.database)  # type: ignore[union-attr]

    def address(self) -> tuple[str, str]:
        return f"duckdb://{self.file}", f"{self.file.stem}.{self.client.sql_client.dataset_name}"

    def ignore_order(self) -> None:
        # Keeping the order holds a large file's rows in memory. The settings end with the last connection.
        self.execute("SET GLOBAL preserve_insertion_order = false")
        with suppress(DatabaseException):  # older versions of DuckDB have no such setting
            self.execute("SET GLOBAL write_buffer_row_group_count = 1")

    def limited_memory(self, columns: int) -> AbstractContextManager[None]:  # type: ignore[override]
        """A limit that the user has set stays."""
        given: Any = self.client.config.credentials
        settings = str([given.global_config, given.local_config, given.pragmas, given.statements]).lower()
        return (
            nullcontext() if "memory_limit" in settings or "max_memory" in settings else super().limited_memory(columns)
        )

    def migrate(self, tables: Iterable[str]) -> None:
        # Compressing a digest takes DuckDB nearly as long as making it has taken.
        client: Any = self.client
        client.active_hints = {**client.active_hints, DIGESTS: "USING COMPRESSION uncompressed"}
        super().migrate(tables)

    def live_columns(self, tables: Iterable[str]) -> dict[str, TTableSchemaColumns]:
        return live.columns(self, tables)

    def table_names(self) -> set[str]:
        return live.table_names(self)

    def views_on(self, table: str, column: str | None = None) -> list[str]:
        query = "SELECT schema_name, view_name, sql FROM duckdb_views() WHERE NOT internal"
        return live.views_reading(self.execute(query), self.client.sql_client.dataset_name, table, "duckdb")

    def retyping(self, table: str, changes: Sequence[Change]) -> list[str]:
        query = "SELECT index_name FROM duckdb_indexes() WHERE schema_name = %s AND table_name = %s"
        if indexes := [name for (name,) in self.execute(query, self.client.sql_client.dataset_name, table)]:
            raise SchemaError(
                f"column {changes[0].label} cannot change its type while its table has the index(es) "
                f"{', '.join(indexes)}. Nothing was changed. Drop them, try again, and create them anew"
            )
        return super().retyping(table, changes)

    def exists(self) -> bool:
        return self.file.exists()

    def lock(self, name: str) -> AbstractContextManager[None]:
        return nullcontext()

    @contextmanager
    def connect(self) -> Iterator[None]:
        seconds, began = self.lock_timeout.total_seconds(), time.monotonic()
        if not poll(self._open, began + min(seconds, _USUAL_WAIT), 0.1):
            if seconds > _USUAL_WAIT:
                log.warning("Waiting up to %g s for another process to close %s", seconds, self.file)
            if not poll(self._open, began + seconds, 0.1):
                raise DestinationBusyError(
                    f"another process held {self.file} for more than {seconds:g} s; "
                    "close it there, or raise lock_timeout under [dlt_ops]"
                )
        try:
            self._remove_old_spill()
            yield
        finally:
            self.client.sql_client.close_connection()

    def _remove_old_spill(self) -> None:
        """A process that was killed leaves rows in DuckDB's temporary files, where no erasure would find them."""
        for path in Path(f"{self.file}.tmp").glob("duckdb_temp_*"):
            with suppress(OSError):
                if path.stat().st_mtime < _PROCESS_BEGAN:
                    path.unlink()

    def _open(self) -> bool:
        try:
            self.client.sql_client.open_connection()
        except DestinationConnectionError as error:
            if "Could not set lock" in str(error):
                return False
            raise
        return True
