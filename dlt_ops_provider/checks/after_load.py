"""The checks that query a table after the load."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, ClassVar, NamedTuple, Self

import sqlglot
from pydantic import BeforeValidator, Field, model_validator
from sqlglot import exp
from sqlglot.errors import ParseError, SqlglotError

from dlt_ops_provider.checks.expectation import Expectation
from dlt_ops_provider.checks.types import Check
from dlt_ops_provider.checks.violations import Quote, Violation
from dlt_ops_provider.destinations.adapter import DestinationAdapter
from dlt_ops_provider.destinations.capability import resolve_destination
from dlt_ops_provider.dlt_bridge.clients import raw_capabilities
from dlt_ops_provider.errors import ConfigError
from dlt_ops_provider.project.values import Name, as_list

Names = Annotated[list[Name], Field(min_length=1), BeforeValidator(as_list)]
_WRITES = (exp.DML, exp.DDL, exp.Command, exp.Drop, exp.Into, exp.Lock)


@dataclass
class LoadedTable:
    """One table of a resource, in a connected destination."""

    adapter: DestinationAdapter
    name: str
    exists: bool

    @property
    def quoted(self) -> str:
        return self.adapter.table(self.name)

    @cached_property
    def rows(self) -> int:
        return self.count(f"SELECT count(*) FROM {self.quoted}") if self.exists else 0

    def column(self, name: str) -> str:
        return self.adapter.column(name.replace(".", "__"))

    def count(self, query: str) -> int:
        return int(self.adapter.read(query)[0][0] or 0)


class Measurement(NamedTuple):
    """What a check found. Without a count of failing rows, any violation fails it."""

    failed: int | None
    violation: Violation | str | None
    """A plain string must not quote any value, as it is not masked."""


class TableCheck(Check):
    """A check on the whole table. Its failing rows have already loaded."""

    counts_rows: ClassVar[bool] = True

    @abstractmethod
    def measure(self, table: LoadedTable) -> Measurement | None:
        """Run the check. Returns None if the table does not exist yet."""

    def fault(self, dialect: str | None) -> str | None:
        """Why the check cannot run on a destination with this SQL dialect, or None if it can."""
        return None


class UniqueInTable(TableCheck):
    """No two rows of the table share these values. A key with a null in it never collides."""

    value: Names

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(self.value)

    def measure(self, table: LoadedTable) -> Measurement | None:
        if not table.exists:
            return None
        key = [f"t.{table.column(name)}" for name in self.value]
        repeats = table.count(
            f"SELECT sum(n - 1) FROM (SELECT count(*) AS n FROM {table.quoted} AS t "
            f"WHERE {' AND '.join(f'{part} IS NOT NULL' for part in key)} GROUP BY {', '.join(key)}) AS groups_of_rows"
        )
        return Measurement(repeats, f"{', '.join(self.value)} is repeated in table {table.name}" if repeats else None)


class Relationships(TableCheck):
    """Each key without a null in it is found in the parent, written as `table.column`."""

    column: Names
    value: Names

    @model_validator(mode="after")
    def _one_parent(self) -> Self:
        parts = [reference.partition(".") for reference in self.value]
        if not all(table and column for table, _, column in parts):
            raise ValueError(f'{", ".join(self.value)!r} names no parent; write it as "customers.id"')
        if len({table for table, _, _ in parts}) > 1 or len(parts) != len(self.column):
            raise ValueError(f"needs one column of one parent table for each of {', '.join(self.column)}")
        return self

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(self.column)

    @property
    def parent(self) -> str:
        return self.value[0].partition(".")[0]

    def measure(self, table: LoadedTable) -> Measurement | None:
        if not table.exists:
            return None
        parent = table.adapter.table(self.parent)
        # In the subquery, BigQuery would take a column of the parent for an outer alias of the same name.
        child_key = [f"dlt_ops_child.{table.column(name)}" for name in self.column]
        parent_key = [f"p.{table.column(reference.partition('.')[2])}" for reference in self.value]
        matching = " AND ".join(f"{a} = {b}" for a, b in zip(parent_key, child_key, strict=True))
        complete = " AND ".join(f"{part} IS NOT NULL" for part in child_key)
        has_parent = f"EXISTS (SELECT 1 FROM {parent} AS p WHERE {matching})"
        orphans = table.count(
            f"SELECT count(*) FROM {table.quoted} AS dlt_ops_child WHERE {complete} AND NOT {has_parent}"
        )
        violation = f"{', '.join(self.column)} has no parent in {', '.join(self.value)}"
        return Measurement(orphans, violation if orphans else None)


class Sql(TableCheck):
    """The user's own SELECT of one value."""

    name: Name
    query: Name
    expect: Expectation = Expectation(equals=0)
    counts_rows = False

    def text(self, table: LoadedTable | None) -> str:
        """The SQL to run on `table`. Without a table, it is only fit for checking the syntax."""
        return self.query

    def fault(self, dialect: str | None) -> str | None:
        try:
            _parse_select(self.text(None), dialect)
        except ValueError as error:
            return f"the query of {self.name!r} {error}"
        return None

    def measure(self, table: LoadedTable) -> Measurement | None:
        query = self.text(table)
        tree = _parse_select(query, table.adapter.client.capabilities.sqlglot_dialect)
        if not table.exists and table.name.lower() in {each.name.lower() for each in tree.find_all(exp.Table)}:
            return None
        rows = table.adapter.read(query)
        if len(rows) != 1 or len(rows[0]) != 1:
            count = "more than one value" if rows else "no row"
            return Measurement(None, f"the query returned {count}; it must return one, as count(*) does")
        value: Any = rows[0][0]
        # A number of rows cannot be a sensitive value.
        is_count = isinstance(tree, exp.Select) and isinstance(tree.selects[0].unalias(), exp.Count | exp.CountIf)
        wrong = None
        if not self.expect.is_met_by(value):
            found: str | Quote = "null"
            if value is not None:
                found = str(value) if is_count else Quote.words(Quote.of("", value).text)
            wrong = Violation(("the query returned ", found, f", expected {self.expect}"))
        return Measurement(value if is_count and self.expect == Expectation(equals=0) else None, wrong)


def dialect_of(destination: str | None) -> str | None:
    """sqlglot's name for a destination's SQL."""
    try:
        return raw_capabilities(resolve_destination(destination)).sqlglot_dialect if destination else None
    except ConfigError:  # reported as the destination's own problem
        return None


def _parse_select(query: str, dialect: str | None) -> exp.Query:
    """Raise ValueError unless a query is one SELECT that only reads. What runs is the user's text, never this tree."""
    try:
        parsed = sqlglot.parse(query, read=dialect)
    except (SqlglotError, RecursionError) as error:
        first = error.errors[0] if isinstance(error, ParseError) and error.errors else None
        where = f"line {first['line']}, near {first['highlight']!r}" if first else type(error).__name__
        raise ValueError(f"cannot be parsed ({where}); write one SELECT in {dialect or 'standard'} SQL") from None
    statements = [each for each in parsed if each and not isinstance(each, exp.Semicolon)]
    if len(statements) != 1:
        raise ValueError(f"holds {len(statements)} statements; write one SELECT")
    (tree,) = statements
    writing = tree.find(*_WRITES)
    if writing or not isinstance(tree, exp.Query):
        found = writing or tree
        word = str(found.this) if isinstance(found, exp.Command) else found.key
        raise ValueError(f"is not a plain SELECT (found {word.upper()}); a check may only read")
    if len(tree.selects) != 1:
        raise ValueError(f"selects {len(tree.selects)} columns; select one value, such as count(*)")
    return tree
