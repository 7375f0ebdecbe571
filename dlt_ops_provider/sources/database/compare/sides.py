"""A table in its source and in the destination, each asked the same questions in its own SQL.

Columns go by the source's names on both sides.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import sqlalchemy as sa
from sqlalchemy.dialects import postgresql
from sqlglot import exp

from dlt_ops_provider.destinations.adapter import DestinationAdapter
from dlt_ops_provider.destinations.duckdb import DuckDBDialect
from dlt_ops_provider.destinations.sql import Node, any_of, count_rows, is_in, is_null, not_, select, verbatim
from dlt_ops_provider.errors import DestinationError
from dlt_ops_provider.process.ahead import read_ahead
from dlt_ops_provider.rows.normalize.table_schema import TableSchema
from dlt_ops_provider.rows.personal.exclusion import Exclusion
from dlt_ops_provider.rows.pipe.read import ColumnBatch
from dlt_ops_provider.sources.database.columns import MYSQL, column_for
from dlt_ops_provider.sources.database.compare.digests import Value
from dlt_ops_provider.sources.database.query import raw
from dlt_ops_provider.sources.database.snapshot import Columns, Snapshot


@dataclass
class SourceTable:
    snapshot: Snapshot
    table: sa.Table
    where: Any
    """The user's condition for the rows that are copied at all."""
    in_utc: bool
    exclusion: Exclusion
    """Removes the excluded fields inside JSON columns."""

    @property
    def dialect(self) -> str:
        """As sqlglot names it."""
        return {"postgresql": "postgres", "mariadb": "mysql"}.get(name := self.snapshot.dialect.name, name)

    @property
    def hashes_rows(self) -> bool:
        return self.dialect == "postgres" and (self.snapshot.dialect.server_version_info or ()) >= (14,)

    @property
    def names(self) -> list[str]:
        return self.table.c.keys()

    def data_type(self, name: str) -> str:
        return column_for(self.table.c[name].type, self.snapshot.dialect.name).data_type

    def select(self, names: Sequence[str], *conditions: Any) -> Any:
        return sa.select(*(self.table.c[name] for name in names)).where(self.where, *conditions)

    def read(self, names: Sequence[str], *conditions: Any) -> Iterator[Columns]:
        return self.batches(self.select(names, *conditions))

    def batches(self, query: Any) -> Iterator[Columns]:
        for columns in self.snapshot.batches(query, in_utc=self.in_utc):
            has_all = len(columns) == len(self.table.c)
            yield self.exclusion.trimmed(ColumnBatch(columns), has_all_columns=has_all).columns

    def started(self, rows: Iterator[Columns]) -> AbstractContextManager[Iterator[Columns]]:
        """Have the server look for these rows already, if they are the same whenever it does.

        MySQL would not wait long for them to be taken.
        """
        return read_ahead(rows) if self.dialect == "postgres" and self.snapshot.is_fixed else nullcontext(rows)

    def sums(self, bucket: str, digest: str, parts: Sequence[Any], is_wanted: Any) -> Sequence[Any]:
        """Rows of a part's number, a bucket, its count and its digest. `parts` has one or two conditions.

        A row that is not wanted has a null for its part.
        """
        part = sa.case((~is_wanted, sa.null()), (parts[0], self.verbatim("0")), else_=self.verbatim("1"))
        query = sa.select(part, self.verbatim(bucket), sa.func.count(), self.verbatim(digest)).select_from(self.table)
        query = query.where(self.where, sa.or_(*parts)).group_by(sa.text("1, 2"))
        return self.snapshot.rows(query, in_utc=self.in_utc)

    def sums_of_hashes(self, hashed: str, bucket: str) -> Sequence[Any]:
        """Rows of a bucket, its count and its sum. `OFFSET 0` keeps Postgres from computing `hashed` twice."""
        hashes = sa.select(self.verbatim(hashed).label("hashed")).select_from(self.table).where(self.where)
        query = sa.select(self.verbatim(bucket), sa.func.count(), self.verbatim("sum(hashed)"))
        query = query.select_from(hashes.offset(self.verbatim("0")).subquery("hashes")).group_by(sa.text("1"))
        return self.snapshot.rows(query, in_utc=self.in_utc)

    def verbatim(self, sql: str) -> Any:
        return sa.literal_column(sql)

    def ordered(self, name: str) -> Any:
        column, dialect = self.table.c[name], self.snapshot.dialect.name
        if self.data_type(name) != "text" or isinstance(column.type, postgresql.UUID):
            return raw(column)
        if dialect in MYSQL:
            return sa.literal_column(f"CAST(convert({self._quoted(name)} USING utf8mb4) AS binary)")
        if dialect == "sqlite":
            return raw((column if isinstance(column.type, sa.VARCHAR) else sa.cast(column, sa.Text)).collate("BINARY"))
        return raw((column if type(column.type) in (sa.TEXT, sa.VARCHAR) else sa.func.concat(column)).collate("C"))

    def orders_text(self) -> bool:
        return self.dialect in ("postgres", "mysql", "sqlite")

    def value(self, value: Any) -> Any:
        return sa.literal(value, sa.types.NullType())

    def true(self) -> Any:
        return sa.true()

    def is_none_of(self, name: str, values: Sequence[Any]) -> Any:
        return self.ordered(name).not_in(list(map(self.value, values)))

    def as_value(self, name: str) -> Value:
        declared, sql = self.table.c[name].type, self._quoted(name)
        kind = column_for(declared, self.snapshot.dialect.name)
        if isinstance(kind.stored, sa.ARRAY):
            return Value(sql, "array")
        if self.dialect == "postgres" and isinstance(declared, sa.REAL):
            sql = f"{sql}::text::float8"
        elif self.dialect == "postgres" and isinstance(declared, postgresql.UUID):
            sql = f"{sql}::text"
        elif self.dialect == "postgres" and kind.data_type == "text" and type(declared) not in (sa.TEXT, sa.VARCHAR):
            sql = f"(CASE WHEN num_nulls({sql}) = 0 THEN concat({sql}) END)"
        return Value(sql, "timestamptz" if kind.data_type == "timestamp" and kind.stored.timezone else kind.data_type)

    def _quoted(self, name: str) -> str:
        """SQLAlchemy doubles a percent sign here, and again in a literal column."""
        return self.snapshot.dialect.identifier_preparer.quote_identifier(name).replace("%%", "%")


@dataclass
class CopiedTable:
    """The copy, in a connected destination. A table or a column that it lacks reads as an empty one."""

    adapter: DestinationAdapter
    schema: TableSchema
    where: Node
    """The condition for the rows that are copies of this source's."""
    describe: Callable[[BaseException], str]

    @property
    def dialect(self) -> str:
        return str(self.adapter.client.capabilities.sqlglot_dialect)

    @property
    def hashes_rows(self) -> bool:
        connection = self.adapter.client.sql_client.native_connection
        return self.dialect == "postgres" and getattr(connection, "server_version", 0) >= 140000

    @property
    def is_local(self) -> bool:
        """Whether its engine runs in this process, so that its rows are cheap to read."""
        return isinstance(self.adapter, DuckDBDialect)

    def stored_name(self, name: str) -> str:
        return self.schema.names.of((name,))

    def data_type(self, name: str) -> str | None:
        return self.schema.before.get(self.stored_name(name), {}).get("data_type")

    def is_empty(self) -> bool:
        return not self.has_more_rows_than(0)

    def has_more_rows_than(self, count: int) -> bool:
        query = self._select([exp.Literal.number(1)]).limit(1)
        with self._as_destination_errors():
            return bool(self.schema.is_loaded and self.adapter.run(query.offset(count) if count else query))

    def rows_without(self, names: Sequence[str]) -> int:
        """How many rows lack a value in one of these columns, which the table may not have yet."""
        if not self.schema.is_loaded:
            return 0
        sql = self.adapter.sql
        lacks = [
            is_null(sql.column(self.stored_name(name), "t")) if self.data_type(name) else exp.true() for name in names
        ]
        with self._as_destination_errors():
            return int(self.adapter.run(self._select([count_rows()], any_of(*lacks)))[0][0])

    def read(self, names: Sequence[str], *conditions: Node) -> Iterator[Columns]:
        present = [name for name in names if self.data_type(name)]
        if not (self.schema.is_loaded and present):
            return
        with self._as_destination_errors():
            for batch in self.adapter.batches(self._select(list(map(self._readable, present)), *conditions)):
                found = dict(zip(present, batch, strict=True))
                yield {name: found.get(name, pa.nulls(len(batch[0]))) for name in names}

    def sums(self, bucket: str, digest: str, parts: Sequence[Node], is_wanted: Node) -> Sequence[Any]:
        part = exp.case().when(not_(is_wanted), exp.null(), copy=False)
        part = part.when(parts[0], exp.Literal.number(0), copy=False).else_(exp.Literal.number(1), copy=False)
        query = self._select([part, verbatim(bucket), count_rows(), verbatim(digest)], exp.or_(*parts))
        return self._summed(query.group_by(exp.Literal.number(1), exp.Literal.number(2), copy=False))

    def sums_of_hashes(self, hashed: str, bucket: str) -> Sequence[Any]:
        hashes = self._select([exp.alias_(verbatim(hashed), "hashed")]).offset(0).subquery("hashes")
        query = exp.select(verbatim(bucket), count_rows(), verbatim("sum(hashed)")).from_(hashes)
        return self._summed(query.group_by(exp.Literal.number(1)))

    def verbatim(self, sql: str) -> Node:
        return verbatim(sql)

    def ordered(self, name: str) -> Node:
        column = self.adapter.sql.column(self.stored_name(name), "t")
        if self.dialect == "postgres" and self.data_type(name) == "text":
            return exp.Collate(this=column, expression=exp.to_identifier("C", quoted=True))
        return column

    def orders_text(self) -> bool:
        return self.dialect in ("postgres", "duckdb", "bigquery", "snowflake", "sqlite")

    def value(self, value: Any) -> Node:
        return self.adapter.sql.value(value)

    def true(self) -> Node:
        return exp.true()

    def is_none_of(self, name: str, values: Sequence[Any]) -> Node:
        if not self.is_local:
            return not_(self.adapter.sql.among(self.ordered(name), values))
        # Under a NOT, DuckDB compares each row with every value of a list. It looks a subquery's up by their hashes.
        column = self.ordered(name)
        if self.data_type(name) == "text":
            column = exp.cast(column, "text")  # its owner may have made it a uuid
        return not_(is_in(column, exp.values([(self.value(each),) for each in values])))

    def as_value(self, name: str) -> Value:
        sql, stored = self.adapter.sql, self.stored_name(name)
        column = self.schema.before[stored]
        has_zone = column["data_type"] == "timestamp" and column.get("timezone") is not False
        return Value(sql.text(sql.column(stored, "t")), "timestamptz" if has_zone else str(column["data_type"]))

    @contextmanager
    def _as_destination_errors(self) -> Iterator[None]:
        """Inside an extract, any other class of error would be taken for the source's."""
        try:
            yield
        except Exception as error:
            raise DestinationError(f"reading the copy failed: {self.describe(error)}") from error

    def _summed(self, query: Node) -> Sequence[Any]:
        with self._as_destination_errors():
            if self.hashes_rows:  # compiling the query takes longer than it saves
                self.adapter.execute("SET jit = off")
            return self.adapter.run(query)

    def _select(self, columns: Sequence[Node], *conditions: Node) -> Node:
        return select(columns, self.adapter.sql.table(self.schema.name, "t"), self.where.copy(), *conditions)

    def _readable(self, name: str) -> Node:
        """Drivers parse JSON in their own ways, so it is asked for as text."""
        column = self.as_value(name)
        if column.data_type == "json":
            return verbatim(f"CASE WHEN {column.sql} IS NOT NULL THEN {self.adapter.as_json(column.sql)} END")
        return verbatim(column.sql)
