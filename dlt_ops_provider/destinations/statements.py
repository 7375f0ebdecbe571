"""Sends SQL to one dataset through dlt's own client, and spells what differs between destinations."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import UTC, datetime
from decimal import Decimal
from itertools import islice
from typing import Annotated, Any, ClassVar

from dlt.destinations.job_client_impl import SqlJobClientBase
from pydantic import AfterValidator
from sqlglot import exp

from dlt_ops_provider.destinations.sql import Node, Sql, all_of, delete, insert, select, storable, update
from dlt_ops_provider.dlt_bridge import alchemy

_ROWS_PER_INSERT = 200
ROWS_PER_BATCH = 20_000


class SqlDataset:
    """It writes standard SQL. An adapter overrides what its destination spells otherwise."""

    text_type: ClassVar[str] = "TEXT"
    decimal_type: ClassVar[str] = "DECIMAL(38, 9)"
    """What a cursor's text, such as "1767225600.25", is cast to."""
    most_parameters: ClassVar[int] = 5000
    """In one query."""

    def __init__(self, client: SqlJobClientBase) -> None:
        self.client = client

    @property
    def sql(self) -> Sql:
        return Sql(self)

    def execute(self, statement: str, *parameters: object) -> Sequence[Sequence[Any]]:
        """Run one statement, with `%s` for each parameter."""
        if alchemy.is_alchemy(self.client):
            with self._cursor(statement, *parameters) as result:
                return list(map(tuple, result)) if result.returns_rows else []
        return self.client.sql_client.execute_sql(statement, *map(storable, parameters)) or []

    def run(self, statement: Node) -> Sequence[Sequence[Any]]:
        """Run a sqlglot tree."""
        return self.execute(self.escaped(self.sql.text(statement)))

    def escaped(self, statement: str) -> str:
        """A statement without parameters, as the driver must be given it."""
        return statement

    def read(self, query: str) -> Sequence[Sequence[Any]]:
        """The first two rows of a user's SELECT, sent as it is written. Its bare table names resolve in the dataset."""
        with self.read_only(), self._cursor(self.escaped(query)) as cursor:
            return list(cursor.fetchmany(2))

    def read_only(self) -> AbstractContextManager[None]:
        """Refuse writes inside the block, where a SELECT can make any."""
        return nullcontext()

    def stream(self, query: Node) -> Iterator[Sequence[Any]]:
        """The rows of a query, fetched a few at a time. Run nothing else on this adapter until they are read."""
        with self._cursor(self.escaped(self.sql.text(query))) as cursor:
            while rows := cursor.fetchmany(1000):
                yield from rows

    def batches(self, query: Node) -> Iterator[Sequence[Any]]:
        """Like `stream`, for a large result. Each batch is a sequence of columns, as lists or Arrow arrays."""
        yield from in_columns(self.stream(query))

    def normalized(self, table: str) -> str:
        """The name that a table is stored under."""
        return self.client.schema.naming.normalize_tables_path(table)

    def table(self, name: str) -> str:
        """A table's qualified, quoted name."""
        return self.stored_table(self.normalized(name))

    def column(self, name: str) -> str:
        """A column's quoted name."""
        return self.quote(self.client.schema.naming.normalize_path(name))

    def stored_table(self, name: str) -> str:
        """The same as `table`, for a name from dlt's schema, which is normalized already."""
        return self.client.sql_client.make_qualified_table_name(name)

    def quote(self, name: str) -> str:
        """The same as `column`, for a name from dlt's schema."""
        return self.client.sql_client.escape_column_name(name)

    def literal(self, text: str) -> str:
        """Text in quotes, for a statement without parameters."""
        return self.sql.text(exp.Literal.string(text))

    def as_text(self, expression: str) -> str:
        """A value of any type, JSON included, as text that can be compared."""
        return f"CAST({expression} AS {self.text_type})"

    def as_json(self, expression: str) -> str:
        """A JSON value as JSON text."""
        return self.as_text(expression)

    def instant(self, text: str) -> str:
        """ISO text as a time, and NULL for other text."""
        return (
            f"CASE WHEN substr({text}, 1, 16) LIKE '____-__-_____:__' THEN CAST({text} AS TIMESTAMP WITH TIME ZONE) END"
        )

    def moment(self, seconds: int) -> str:
        """SQL for the destination's own time, `seconds` from now."""
        return f"CURRENT_TIMESTAMP + INTERVAL '{seconds}' SECOND"

    def rows_among(self, table: str, columns: Sequence[str | None], firsts: Collection[object]) -> list[Sequence[Any]]:
        """These columns, with null for None, of the rows whose value in the first is one of `firsts`.

        The values are parameters, as they can be of any type.
        """
        names, values = [f"t.{self.quote(name)}" if name else "NULL" for name in columns], list(firsts)
        query = f"SELECT {', '.join(names)} FROM {self.stored_table(table)} AS t WHERE {names[0]} IN"
        rows: list[Sequence[Any]] = []
        for start in range(0, len(values), self.most_parameters):
            chunk = values[start : start + self.most_parameters]
            rows += self.execute(f"{query} ({', '.join(['%s'] * len(chunk))})", *chunk)
        return rows

    def largest(self, table: str, column: str) -> int | Decimal:
        """The largest absolute value in a column."""
        number = self.sql.column(column, "t")
        ends = self.run(select([exp.Min(this=number), exp.Max(this=number)], self.sql.table(table, "t")))[0]
        return max((abs(end) for end in ends if end is not None), default=0)

    def select(
        self,
        table: str,
        columns: Iterable[str],
        /,
        *conditions: Node,
        newest_by: str | None = None,
        limit: int | None = None,
        **where: object,
    ) -> list[dict[str, Any]]:
        """From one of our tables, the rows that meet the conditions and whose columns equal `where`."""
        names, sql = list(columns), self.sql
        query = select(map(sql.own, names), sql.own_table(table), sql.equal(where), *conditions)
        if newest_by:
            query = query.order_by(sql.own(newest_by).desc())
        if limit:
            query = query.limit(limit)
        return [dict(zip(names, row, strict=True)) for row in self.run(query)]

    def insert(self, table: str, rows: Sequence[Mapping[str, object]]) -> None:
        """Add rows that all have the same keys."""
        sql = self.sql
        for start in range(0, len(rows), _ROWS_PER_INSERT):
            chunk = rows[start : start + _ROWS_PER_INSERT]
            values = [exp.Tuple(expressions=list(map(sql.value, row.values()))) for row in chunk]
            self.write(insert(sql.own_table(table), map(sql.own, chunk[0]), exp.Values(expressions=values)))

    def update(self, table: str, values: Mapping[str, object], /, *conditions: Node, **where: object) -> None:
        sql = self.sql
        assignments = [(sql.own(name), sql.value(value)) for name, value in values.items()]
        self.write(update(sql.own_table(table), assignments, all_of(sql.equal(where), *conditions)))

    def delete(self, table: str, /, *conditions: Node, **where: object) -> None:
        self.write(delete(self.sql.own_table(table), all_of(self.sql.equal(where), *conditions)))

    def write(self, statement: Node) -> None:
        """Every INSERT, UPDATE and DELETE on the dataset's tables comes here."""
        self.run(statement)

    def _cursor(self, query: str, *parameters: object) -> AbstractContextManager[Any]:
        values = list(map(storable, parameters))
        if alchemy.is_alchemy(self.client):
            return alchemy.query(self.client, query, values)
        return self.client.sql_client.execute_query(query, *values)


def in_columns(rows: Iterator[Sequence[Any]]) -> Iterator[list[list[Any]]]:
    while page := list(islice(rows, ROWS_PER_BATCH)):
        yield [[bytes(v) if type(v) is memoryview else v for v in column] for column in zip(*page, strict=True)]


def as_time(value: datetime | str) -> datetime:
    """A stored timestamp, which some databases give as text, or without its zone."""
    moment = datetime.fromisoformat(value) if isinstance(value, str) else value
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


StoredTime = Annotated[datetime, AfterValidator(as_time)]
