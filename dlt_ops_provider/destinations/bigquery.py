"""BigQuery, where a lease stands in for the lock. Google's libraries are imported only once an adapter is made."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import dlt
from dlt.common.schema.typing import TTableSchema
from dlt.destinations.job_client_impl import SqlJobClientBase
from dlt.destinations.sql_client import SqlClientBase
from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_random_exponential

from dlt_ops_provider.destinations.adapter import DestinationAdapter
from dlt_ops_provider.destinations.live import views_reading
from dlt_ops_provider.errors import ConfigError, DestinationBusyError, SchemaError
from dlt_ops_provider.tables.changes import Change, limit

if TYPE_CHECKING:
    from dlt_ops_provider.destinations.bigquery_lease import Lease

_LEASE_SECONDS = 120
_VALUE_BYTES_PER_INSERT = 500_000  # half of the 1 MB that a query may have


class BigQueryAdapter(DestinationAdapter):
    """Every write is a job named after the lease it runs under, so a new holder can wait out the last one's."""

    most_tables_in_a_transaction = 100

    def __init__(self, client: SqlJobClientBase, lock_timeout: timedelta) -> None:
        super().__init__(client, lock_timeout)
        self._leases: list[Lease] = []
        self._seconds = _lease_seconds()
        self._queues = True
        self.patch_client(client)

    def patch_client(self, client: SqlJobClientBase) -> None:
        from dlt_ops_provider.destinations.bigquery_jobs import Jobs

        Jobs(self._job_prefix).take_over(client)

    @contextmanager
    def lock(self, name: str) -> Iterator[None]:
        from dlt_ops_provider.destinations.bigquery_lease import Lease

        lease = Lease(self.client, name, self._seconds)
        with lease.held(self.lock_timeout if self._queues else timedelta(0)) as got_it:
            if not got_it:
                raise DestinationBusyError(
                    f"another load held the lock on {name} for more than {self.lock_timeout.total_seconds():g} s; "
                    "let it finish, or raise lock_timeout under [dlt_ops]"
                )
            self._leases.append(lease)
            try:
                yield
            finally:
                self._leases.remove(lease)

    def fence(self, connection: SqlClientBase[Any]) -> None:
        for lease in self._leases:
            lease.confirm()

    def prepare(self) -> None:
        # Taking a lease costs seconds. So fifty first runs do not queue for it: each looks again for the tables.
        retrying = Retrying(
            retry=retry_if_exception_type(DestinationBusyError),
            stop=stop_after_delay(self.lock_timeout),
            wait=wait_random_exponential(max=10),
            reraise=True,
        )
        self._queues = False
        try:
            retrying(super().prepare)
        finally:
            self._queues = True

    def as_text(self, expression: str) -> str:
        return f"TO_JSON_STRING({expression})"

    def instant(self, text: str) -> str:
        return f"SAFE_CAST({text} AS TIMESTAMP)"

    def atomically(self, statements: Sequence[str]) -> None:
        self.client.sql_client.execute_many(statements)  # which our jobs make one transaction of, unless it is DDL

    def is_refusal(self, error: BaseException) -> bool:
        return any(getattr(each, "code", None) in (400, 403, 404, 409) for each in (error, *error.args))

    def views_on(self, table: str, column: str | None = None) -> list[str]:
        sql: Any = self.client.sql_client
        listed = sql.native_connection.list_tables(sql.fully_qualified_dataset_name(quote=False))
        views = (sql.native_connection.get_table(each) for each in listed if each.table_type == "VIEW")
        texts = [(each.dataset_id, each.table_id, each.view_query or "") for each in views]
        return views_reading(texts, sql.dataset_name, table, "bigquery")

    def retyping(self, table: str, changes: Sequence[Change]) -> list[str]:
        """One statement, as DDL has no transactions. BigQuery widens only numbers and sizes in place."""
        name, kinds = self.stored_table(table), {self.quote(c.column or ""): self.sql_type(c) for c in changes}
        if all(self._is_assignable(each) for each in changes):
            return [f"ALTER TABLE {name} " + ", ".join(f"ALTER COLUMN {c} SET DATA TYPE {t}" for c, t in kinds.items())]
        sql: Any = self.client.sql_client
        found = sql.native_connection.get_table(sql.make_qualified_table_name(table, quote=False))
        if found.time_partitioning or found.range_partitioning:
            raise SchemaError(
                f"BigQuery cannot change {changes[0].label} from {changes[0].was['data_type']} to "
                f"{changes[0].to['data_type']} in a partitioned table. Nothing was changed. Give the field a new name"
            )
        clustering = (
            f" CLUSTER BY {', '.join(map(self.quote, found.clustering_fields))}" if found.clustering_fields else ""
        )
        casts = ", ".join(f"CAST({column} AS {kind.partition('(')[0]}) AS {column}" for column, kind in kinds.items())
        return [f"CREATE OR REPLACE TABLE {name}{clustering} AS SELECT * REPLACE ({casts}) FROM {name}"]

    def _is_assignable(self, change: Change) -> bool:
        was, to = change.was["data_type"], change.to["data_type"]
        loses_digits = to == "decimal" and limit(change.was, change.to, self.client.capabilities)
        return to in ("double", "decimal", was) and not loses_digits

    def own_tables(self) -> list[TTableSchema]:
        tables = super().own_tables()
        for table in tables:
            # Every run of every source sends it a load job, and a partitioned table takes more of them.
            if table["name"] == "_dlt_pipeline_state":
                table["columns"]["created_at"]["partition"] = True
        return tables

    def insert(self, table: str, rows: Sequence[Mapping[str, object]]) -> None:
        start = size = 0
        for position, row in enumerate(rows):
            row_size = len(ascii(list(row.values())))
            if size + row_size > _VALUE_BYTES_PER_INSERT:
                super().insert(table, rows[start:position])
                start, size = position, 0
            size += row_size
        super().insert(table, rows[start:])

    def read(self, query: str) -> Sequence[Sequence[Any]]:
        return super().read(query.replace("%", "%%"))  # the driver halves them, even with no parameters

    def _job_prefix(self) -> str:
        """How the next job's id starts. Raises if a lease has been lost."""
        for lease in self._leases:
            lease.check()
        return self._leases[0].job_prefix if self._leases else "dlt_ops_"


def _lease_seconds() -> int:
    seconds: Any = dlt.config.get("destination.bigquery.lease_seconds")
    if seconds is None:
        return _LEASE_SECONDS
    if not (str(seconds).isdecimal() and int(seconds)):
        raise ConfigError(f"lease_seconds under [destination.bigquery] is {seconds!r}; give a whole number above 0")
    return int(seconds)
