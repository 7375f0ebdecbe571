"""The parts of which statements are built, as sqlglot trees. Names are spelt by dlt's client, and values are inline."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from dlt.common.data_writers.escape import format_datetime_literal
from sqlglot import exp

if TYPE_CHECKING:
    from dlt_ops_provider.destinations.statements import SqlDataset

Node = Any
"""A sqlglot tree."""
_VALUES_PER_LIST = 16_000  # Snowflake takes 16,384


class Sql:
    """Names and values for one dataset. `own` is for our tables and dlt's, whose names are not yet normalized."""

    def __init__(self, dataset: "SqlDataset") -> None:
        self._dataset = dataset

    def table(self, name: str, alias: str | None = None) -> Node:
        table = aliased(exp.Table(this=verbatim(self._dataset.stored_table(name))), alias)
        table.meta["name"] = name
        return table

    def own_table(self, name: str, alias: str | None = None) -> Node:
        return self.table(self._dataset.normalized(name), alias)

    def column(self, name: str, alias: str | None = None) -> Node:
        return exp.Column(
            this=verbatim(self._dataset.quote(name)), table=alias and exp.to_identifier(alias_name(alias))
        )

    def own(self, name: str, alias: str | None = None) -> Node:
        return self.column(self._dataset.client.schema.naming.normalize_path(name), alias)

    def value(self, value: object) -> Node:
        if isinstance(value, datetime):
            own: Any = self._dataset.client.capabilities.format_datetime_literal  # which may be None
            spell = own or format_datetime_literal
            return verbatim(spell(value.astimezone(UTC), 6))
        return exp.convert(storable(value))

    def equal(self, values: Mapping[str, object], alias: str | None = None) -> Node:
        """The condition that our own columns have these values, or are null for None."""
        conditions = []
        for name, value in values.items():
            column = self.own(name, alias)
            conditions.append(is_null(column) if value is None else column.eq(self.value(value)))
        return all_of(*conditions)

    def join_on(self, columns: Iterable[str], left: str, right: str) -> Node:
        return all_of(*(self.column(name, left).eq(self.column(name, right)) for name in columns))

    def among(self, expression: Node, values: Sequence[object]) -> Node:
        """The condition that it is one of these values, however many they are."""
        lists, most = [], _VALUES_PER_LIST
        if self._dataset.client.capabilities.sqlglot_dialect == "duckdb":
            most = sys.maxsize  # under an OR, it would compare each row with every value
        for start in range(0, len(values), most):
            chunk = values[start : start + most]
            lists.append(exp.In(this=expression, expressions=list(map(self.value, chunk))))
        return any_of(*lists)

    def position(self, text: Node, part: str) -> Node:
        """Where `part` starts in a text, from 1; or 0."""
        return exp.StrPosition(this=text, substr=self.value(part))

    def text(self, node: Node) -> str:
        return str(node.sql(self._dataset.client.capabilities.sqlglot_dialect))


def verbatim(text: str) -> Node:
    """SQL that dlt, an adapter or the user has written."""
    return exp.Var(this=text)


def alias_name(alias: str) -> str:
    """As it is sent. In a subquery, BigQuery would take a column of a user's for an outer alias of the same name."""
    return f"dlt_ops_{alias}"


def derived(name: str, alias: str) -> Node:
    """A column that a subquery of ours has named."""
    return exp.column(name, alias_name(alias))


def aliased(source: Node, alias: str | None) -> Node:
    """A table or a query, for a FROM clause."""
    source = exp.Subquery(this=source) if isinstance(source, exp.Query) else source.copy()
    if alias:
        source.set("alias", exp.TableAlias(this=exp.to_identifier(alias_name(alias))))
    return source


def all_of(*conditions: Node) -> Node:
    given = [each for each in conditions if each is not None]
    return exp.and_(*given, copy=False) if given else exp.true()


def any_of(*conditions: Node) -> Node:
    return exp.or_(*conditions, copy=False) if conditions else exp.false()


def is_null(expression: Node) -> Node:
    return exp.Is(this=expression, expression=exp.Null())


def not_(condition: Node) -> Node:
    return exp.Not(this=exp.Paren(this=condition))


def coalesce(*values: Node) -> Node:
    return exp.Coalesce(this=values[0], expressions=list(values[1:]))


def count_rows() -> Node:
    return exp.Count(this=exp.Star())


def select(columns: Iterable[Node], source: Node, *conditions: Node) -> Node:
    query = exp.Select(expressions=list(columns)).from_(source, copy=False)
    return query.where(all_of(*conditions), copy=False)


def exists(source: Node, *conditions: Node) -> Node:
    """BigQuery and Snowflake let the conditions use the outer row only in equalities of two columns."""
    return exp.Exists(this=select([exp.Literal.number(1)], source, *conditions))


def is_in(expression: Node, query: Node) -> Node:
    return exp.In(this=expression, query=exp.Subquery(this=query))


def insert(table: Node, columns: Iterable[Node], rows: Node) -> Node:
    return exp.Insert(this=exp.Schema(this=table, expressions=list(columns)), expression=rows)


def update(table: Node, assignments: Iterable[tuple[Node, Node]], condition: Node, source: Node = None) -> Node:
    statement = exp.Update(this=table, expressions=[exp.EQ(this=name, expression=v) for name, v in assignments])
    if source is not None:
        statement = statement.from_(source, copy=False)
    return statement.where(condition, copy=False)


def delete(table: Node, condition: Node) -> Node:
    return exp.Delete(this=table, where=exp.Where(this=condition))


def target_of(statement: Node) -> Node:
    """The table that an INSERT, an UPDATE or a DELETE changes."""
    return statement.this.this if isinstance(statement, exp.Insert) else statement.this


def storable(value: object) -> object:
    """Text that every destination accepts: Postgres refuses NUL, and none takes a lone surrogate."""
    if isinstance(value, str):
        return str(value).replace("\0", "\\x00").encode(errors="backslashreplace").decode()
    return value
