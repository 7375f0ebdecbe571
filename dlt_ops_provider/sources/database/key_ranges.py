"""Divides the rows that a run wants of a table into ranges of its key."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any
from uuid import UUID

import sqlalchemy as sa
from dlt.extract import Incremental

from dlt_ops_provider.checks.batch import Batch
from dlt_ops_provider.rows.cursor.bounds import cursor_column
from dlt_ops_provider.rows.pipe.read import ColumnBatch, Read
from dlt_ops_provider.rows.pipe.step import RowStep
from dlt_ops_provider.rows.shares.sharing import Divisible, Portion, count_portions
from dlt_ops_provider.sources.database.compare.sides import SourceTable
from dlt_ops_provider.sources.database.query import after, raw

_FURTHEST_ROWS = 1000
"""How many of the furthest cursor values to note. One is too few, as its row may be rejected or far ahead."""


@dataclass
class TableRanges(Divisible):
    """Ranges are in the database's own order, so that they can use the key's index."""

    table: SourceTable
    wanted: Any
    """The cursor's condition."""
    key: Sequence[str]
    cursor: Incremental[Any] | None
    on_rows: Callable[[], None]

    def divide(self, most: int, step: RowStep) -> list[Portion]:
        query = sa.select(sa.func.count()).select_from(self.table.table).where(self.table.where, self.wanted)
        [(rows,)] = self._fetch(query)
        if not rows:
            return []
        count = count_portions(rows, most) if self._has_ranges(step) else 1
        ends: list[list[Any] | None] = [None]
        while len(ends) < count and (end := self._key_after(ends[-1], rows // count)):
            ends.append(end)
        ends = [end for end in ends if not (end and _is_erased(step, dict(zip(self.key, end, strict=True))))]
        pairs = zip(ends, [*ends[1:], None], strict=True)
        return [Portion(size=rows // len(ends), bounds=[list(self.key), low, high]) for low, high in pairs]

    def read(self, portion: Portion | None) -> Iterator[Read]:
        query = self.table.select(self.table.names, self.wanted)
        if portion:
            query = query.where(self._within(*portion.bounds[1:]))
        if self.cursor and self.cursor.row_order:
            query = query.order_by(self._by_cursor(furthest_first=self.cursor.row_order != "asc"))
        for columns in self.table.batches(query):
            self.done += len(batch := ColumnBatch(columns))
            self.on_rows()
            yield Read(batch)

    def is_current(self, portions: list[Portion]) -> bool:
        return all(each.bounds[0] == list(self.key) for each in portions)

    def notes(self, portion: Portion) -> bool:
        return self.done > 0

    def take(self, portion: Portion, notes: bool) -> None:
        if notes:
            self.on_rows()

    def cursor_values(self, step: RowStep) -> list[Any] | None:
        if not self.cursor:
            return None
        name = cursor_column(self.cursor.cursor_path) or ""
        query = self.table.select([name], self.wanted, self.table.table.c[name].is_not(None))
        batches = self.table.batches(query.order_by(self._by_cursor(furthest_first=True)).limit(_FURTHEST_ROWS))
        values = dict.fromkeys(value for columns in batches for value in ColumnBatch(columns).values(name))
        return [value for value in values if not _is_erased(step, {name: value})]

    def _has_ranges(self, step: RowStep) -> bool:
        """Whether the table can be divided by its key.

        A hashed key cannot, as a range's ends are stored in the clear. A cursor needs an adapter, to skip the rows that
        come again once it is held back.
        """
        if not self.key or any(map(step.hashing.covering, self.key)):
            return False
        return not self.cursor or bool(step.processor.package.target.adapter and not self.cursor.row_order)

    def _by_cursor(self, *, furthest_first: bool) -> Any:
        assert self.cursor
        column = self.table.table.c[cursor_column(self.cursor.cursor_path) or ""]
        return column.desc() if furthest_first == (self.cursor.last_value_func is max) else column.asc()

    def _key_after(self, low: list[Any] | None, rows: int) -> list[Any] | None:
        """The key of the row that is `rows` after `low`. None if its type would not survive a round trip exactly."""
        columns = [self.table.table.c[name] for name in self.key]
        conditions = [self._after(low) if low else sa.true(), *(each.is_not(None) for each in columns)]
        query = sa.select(*map(raw, columns)).where(self.table.where, self.wanted, *conditions)
        found = self._fetch(query.order_by(*columns).offset(rows - 1).limit(1))
        if not (found and all(isinstance(value, int | str | UUID | date | bytes) for value in found[0])):
            return None
        return list(found[0])

    def _within(self, low: list[Any] | None, high: list[Any] | None) -> Any:
        """The condition for a range.

        A key that is no constraint may have nulls, and such rows are in the first range.
        """
        nullable = [column for name in self.key if (column := self.table.table.c[name]).nullable]
        conditions = [column.is_not(None) for column in nullable]
        if low:
            conditions.append(self._after(low))
        if high:
            conditions += [self._column(0) <= self.table.value(high[0]), ~self._after(high)]
        within = sa.and_(sa.true(), *conditions)
        return within if low else sa.or_(within, *(column.is_(None) for column in nullable))

    def _after(self, bound: list[Any]) -> Any:
        return after(list(map(self._column, range(len(bound)))), list(map(self.table.value, bound)))

    def _column(self, at: int) -> Any:
        return raw(self.table.table.c[self.key[at]])

    def _fetch(self, query: Any) -> Sequence[Any]:
        return self.table.snapshot.rows(query, in_utc=self.table.in_utc)


def _is_erased(step: RowStep, values: dict[str, Any]) -> bool:
    return bool(step.erased and step.erased.find(Batch([values])))
