"""A table in its source and in the destination, each asked the same questions in its own SQL.

Columns go by the source's names on both sides.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa
import sqlalchemy as sa
from sqlalchemy.dialects import postgresql
from sqlglot import exp

from dlt_ops_provider.destinations.adapter import DestinationAdapter
from dlt_ops_provider.destinations.sql import Node, count_rows, select, verbatim
from dlt_ops_provider.errors import DestinationError
from dlt_ops_provider.rows.normalize.table_schema import TableSchema
from dlt_ops_provider.sources.database.columns import MYSQL, column_for
from dlt_ops_provider.sources.database.compare import digests
from dlt_ops_provider.sources.database.compare.digests import Value
from dlt_ops_provider.sources.database.query import raw
from dlt_ops_provider.sources.database.snapshot import Columns, Snapshot

Sums = dict[int | None, tuple[int, int]]
"""By bucket, the count and the digest of its rows."""


class Buckets(NamedTuple):
    """How rows are shared out by their keys, to be summed."""

    key: Sequence[str]
    number: int
    is_native: bool

    def dialect_of(self, side: "SourceTable | CopiedTable") -> str:
        return digests.NATIVE if self.is_native else side.dialect


class KeyRange(NamedTuple):
    """The rows whose values in `columns` come after `low` and not after `high`. Text is in the order of its bytes."""

    columns: Sequence[str] = ()
    low: Sequence[Any] | None = None
    high: Sequence[Any] | None = None

    @property
    def is_whole(self) -> bool:
        return self.low is None and self.high is None

    def conditions(self, side: "SourceTable | CopiedTable") -> list[Any]:
        conditions = [self._after(side, self.low)] if self.low else []
        if self.high:
            conditions += [side.ordered(self.columns[0]) <= side.value(self.high[0]), ~self._after(side, self.high)]
        return conditions

    def _after(self, side: "SourceTable | CopiedTable", bound: Sequence[Any], at: int = 0) -> Any:
        """Few engines compare tuples."""
        column, value = side.ordered(self.columns[at]), side.value(bound[at])
        if at == len(bound) - 1:
            return column > value
        return (column >= value) & ((column > value) | self._after(side, bound, at + 1))


@dataclass
class SourceTable:
    snapshot: Snapshot
    table: sa.Table
    where: Any
    """The user's condition for the rows that are copied at all."""
    in_utc: bool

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

    def read(self, query: Any) -> Iterator[Columns]:
        return self.snapshot.batches(query, in_utc=self.in_utc)

    def sums(self, names: Sequence[str], buckets: Buckets, within: KeyRange) -> Sums:
        bucket: Any = sa.literal_column(self._bucket(buckets))
        digest: Any = sa.literal_column(digests.digest(buckets.dialect_of(self), list(map(self._as_value, names))))
        query = sa.select(bucket, sa.func.count(), digest).select_from(self.table)
        query = query.where(self.where, *within.conditions(self)).group_by(sa.literal_column("1"))
        return _sums(self.snapshot.rows(query, in_utc=self.in_utc))

    def in_buckets(self, buckets: Buckets, wanted: Collection[int | None]) -> Any:
        return sa.literal_column(_is_among(self._bucket(buckets), wanted))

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

    def _bucket(self, buckets: Buckets) -> str:
        return digests.bucket(buckets.dialect_of(self), list(map(self._as_value, buckets.key)), buckets.number)

    def _quoted(self, name: str) -> str:
        """SQLAlchemy doubles a percent sign here, and again in a literal column."""
        return self.snapshot.dialect.identifier_preparer.quote_identifier(name).replace("%%", "%")

    def _as_value(self, name: str) -> Value:
        declared, sql = self.table.c[name].type, self._quoted(name)
        kind = column_for(declared, self.snapshot.dialect.name)
        if isinstance(kind.stored, sa.ARRAY):
            return Value(sql, "array")
        if self.dialect == "postgres" and isinstance(declared, sa.REAL):
            sql = f"{sql}::text::float8"
        elif self.dialect == "postgres" and kind.data_type == "text" and type(declared) not in (sa.TEXT, sa.VARCHAR):
            sql = f"(CASE WHEN num_nulls({sql}) = 0 THEN concat({sql}) END)"
        return Value(sql, "timestamptz" if kind.data_type == "timestamp" and kind.stored.timezone else kind.data_type)


@dataclass
class CopiedTable:
    """The adapter is connected. A table or a column that the destination lacks reads as an empty one."""

    adapter: DestinationAdapter
    schema: TableSchema
    where: Node
    """The condition for the rows that stand for the source's."""
    describe: Callable[[BaseException], str]

    @property
    def dialect(self) -> str:
        return str(self.adapter.client.capabilities.sqlglot_dialect)

    @property
    def hashes_rows(self) -> bool:
        connection = self.adapter.client.sql_client.native_connection
        return self.dialect == "postgres" and getattr(connection, "server_version", 0) >= 140000

    def stored_name(self, name: str) -> str:
        return self.schema.names.of((name,))

    def data_type(self, name: str) -> str | None:
        return self.schema.before.get(self.stored_name(name), {}).get("data_type")

    def is_empty(self) -> bool:
        with self._asking():
            return not (self.schema.is_loaded and self.adapter.run(self._select([exp.Literal.number(1)]).limit(1)))

    def read(self, names: Sequence[str], *conditions: Node) -> Iterator[Columns]:
        present = [name for name in names if self.data_type(name)]
        if not (self.schema.is_loaded and present):
            return
        with self._asking():
            for batch in self.adapter.batches(self._select(list(map(self._readable, present)), *conditions)):
                found = dict(zip(present, batch, strict=True))
                yield {name: found.get(name, pa.nulls(len(batch[0]))) for name in names}

    def sums(self, names: Sequence[str], buckets: Buckets, within: KeyRange) -> Sums:
        bucket = digests.bucket(buckets.dialect_of(self), list(map(self._as_value, buckets.key)), buckets.number)
        digest = digests.digest(buckets.dialect_of(self), list(map(self._as_value, names)))
        query = self._select([verbatim(bucket), count_rows(), verbatim(digest)], *within.conditions(self))
        with self._asking():
            return _sums(self.adapter.run(query.group_by(exp.Literal.number(1))))

    def in_buckets(self, buckets: Buckets, wanted: Collection[int | None]) -> Node:
        return verbatim(
            _is_among(
                digests.bucket(buckets.dialect_of(self), list(map(self._as_value, buckets.key)), buckets.number), wanted
            )
        )

    def ordered(self, name: str) -> Node:
        column = self.adapter.sql.column(self.stored_name(name), "t")
        if self.dialect == "postgres" and self.data_type(name) == "text":
            return exp.Collate(this=column, expression=exp.to_identifier("C", quoted=True))
        return column

    def orders_text(self) -> bool:
        return self.dialect in ("postgres", "duckdb", "bigquery", "snowflake", "sqlite")

    def value(self, value: Any) -> Node:
        return self.adapter.sql.value(value)

    @contextmanager
    def _asking(self) -> Iterator[None]:
        """Inside an extract, any other error would pass for the source's."""
        try:
            yield
        except Exception as error:
            raise DestinationError(f"reading the copy failed: {self.describe(error)}") from error

    def _select(self, columns: Sequence[Node], *conditions: Node) -> Node:
        return select(columns, self.adapter.sql.table(self.schema.name, "t"), self.where.copy(), *conditions)

    def _readable(self, name: str) -> Node:
        """Drivers parse JSON in their own ways, so it is asked for as text."""
        column = self._as_value(name)
        if column.data_type == "json":
            return verbatim(f"CASE WHEN {column.sql} IS NOT NULL THEN {self.adapter.as_json(column.sql)} END")
        return verbatim(column.sql)

    def _as_value(self, name: str) -> Value:
        sql, stored = self.adapter.sql, self.stored_name(name)
        column = self.schema.before[stored]
        has_zone = column["data_type"] == "timestamp" and column.get("timezone") is not False
        return Value(sql.text(sql.column(stored, "t")), "timestamptz" if has_zone else str(column["data_type"]))


def _is_among(bucket: str, wanted: Collection[int | None]) -> str:
    numbers = ", ".join("NULL" if each is None else str(each) for each in wanted)
    return f"({bucket} IN ({numbers}) OR {bucket} IS NULL)" if None in wanted else f"({bucket} IN ({numbers}))"


def _sums(rows: Sequence[Any]) -> Sums:
    return {None if bucket is None else int(bucket): (count, int(digest)) for bucket, count, digest in rows}
