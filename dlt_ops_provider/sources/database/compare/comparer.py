"""The ways to compare a table with its copy: a range of its keys, its keys alone, and its newest rows."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from itertools import takewhile
from typing import Any

import sqlalchemy as sa

from dlt_ops_provider.rows.package.write import TableWriter
from dlt_ops_provider.rows.pipe.read import ColumnBatch
from dlt_ops_provider.sources.database.compare.buckets import RowBuckets, TextKeyBuckets
from dlt_ops_provider.sources.database.compare.diff import Diff, Excuse, Excused, Layout
from dlt_ops_provider.sources.database.compare.digests import DIALECTS
from dlt_ops_provider.sources.database.compare.ranges import KeyRange, NewestRows
from dlt_ops_provider.sources.database.compare.sides import CopiedTable, SourceTable
from dlt_ops_provider.sources.database.query import raw, up_to

_BUCKETS_OF_A_RANGE, _BUCKETS_OF_KEYS, _BUCKETS_OF_A_TABLE = 2039, 8191, 32749
"""All are primes, so that keys which rise in steps still fill all buckets. Fewer stay in the processor's cache."""
_MOST_KEYS_LEFT_OUT = 5000


@dataclass
class Comparer:
    """Compares one table with its copy. Each `Diff` lasts as long as `stack`."""

    source: SourceTable
    copy: CopiedTable
    layout: Layout
    excuse: Excuse
    written: TableWriter | None
    """The writer of the rows that the run will load."""
    compares_keys: bool
    """Whether the run compares all keys, beside any part of the table."""
    stack: ExitStack

    def whole(self) -> Diff:
        return self._compare(self.layout, self.source.names, [KeyRange()], self.excuse)[0]

    @cached_property
    def keys(self) -> Diff:
        """The comparison of only the keys of the whole table. A missing row comes with just its key and its cursor."""
        layout = self.layout
        keys = replace(layout, types={name: layout.types[name] for name in layout.key}, identity=layout.key)
        erased_by = filter(layout.erased.fields.covering, self.source.names) if layout.erased else ()
        names = list(dict.fromkeys([*layout.key, layout.cursor or layout.key[0], *erased_by]))
        return self._compare(replace(keys, cursor=None, merges=True), names, [KeyRange()], lambda batch: Excused())[0]

    def parts(self, within: KeyRange, start: Any, newest: int) -> list[Diff]:
        """Compare a range of keys, unless it is the whole table, and the `newest` rows up to the cursor's `start`.

        A row that was committed late is most likely among those.
        """
        parts: list[KeyRange | NewestRows] = [] if within.is_whole else [within]
        cursor = self.layout.cursor
        if cursor and self.source.data_type(cursor) == self.copy.data_type(cursor) != "text":
            parts.append(self._newest_rows(start, newest, within))
        if not parts:
            return []
        diffs = self._compare(self.layout, self.source.names, parts, self.excuse, self._keys_that_change())
        if isinstance(parts[-1], NewestRows):
            diffs[-1].counts["only_in_copy"] = 0
        return diffs

    def next_range(self, after: Mapping[str, str], rows: int) -> KeyRange:
        """The range of the next `rows` keys. It is the whole table if the two sides do not sort its keys alike."""
        columns = list(takewhile(self._has_one_order, self._key))
        if not columns:
            return KeyRange()
        rest = KeyRange(columns)
        with suppress(ValueError):  # a column of text has become a number
            if after.keys() == set(columns):
                low = [after[name] if self.source.data_type(name) == "text" else int(after[name]) for name in columns]
                rest = KeyRange(columns, low)
        query = self.source.select(columns, rest.condition(self.source)).order_by(*map(self.source.ordered, columns))
        for batch in list(self.source.batches(query.offset(rows - 1).limit(2 + len(self.layout.erased or ())))):
            kept = self.layout.without_erased(ColumnBatch(batch)).columns  # the range's end is stored
            keys = list(zip(*(self.layout.stored(n, kept[n]).array.to_pylist() for n in columns), strict=True))
            if len(keys) > 1 and None not in (last := keys[0]):
                return rest._replace(high=[int(each) if isinstance(each, Decimal) else each for each in last])
        return rest

    @property
    def _key(self) -> Sequence[str]:
        return self.layout.key or self.layout.identity

    def _has_one_order(self, name: str) -> bool:
        data_type = self.source.data_type(name)
        if data_type != self.copy.data_type(name) or self.layout.hashing.covering(name):
            return False
        if data_type == "text":
            return self.source.orders_text() and self.copy.orders_text()
        return data_type == "bigint" or (data_type == "decimal" and self.layout.types[name].arrow.scale == 0)

    def _newest_rows(self, start: Any, count: int, besides: KeyRange) -> NewestRows:
        source, cursor, after = self.source, self.layout.cursor or "", None
        column, dialect = source.table.c[cursor], source.snapshot.dialect.name
        in_source = sa.and_(column.is_not(None), up_to(column, dialect, start))
        bound = source.select([cursor], in_source).order_by(raw(column).desc()).offset(count).limit(1)
        for batch in list(source.batches(bound)):
            (after,) = self.layout.stored(cursor, batch[cursor]).array.to_pylist()
        if after is not None and dialect == "sqlite":
            in_source &= raw(column) > raw(bound.correlate(None).scalar_subquery())
        elif after is not None:
            in_source &= ~up_to(column, dialect, after)
        return NewestRows(cursor, after, in_source, dialect == "sqlite", besides)

    def _keys_that_change(self) -> list[Any]:
        """Those that this run merges or deletes, if few and simple. Their buckets would differ, so sums omit them."""
        key, found = self.layout.key, []
        if not (self.layout.merges and len(key) == 1 and self._has_one_order(key[0])):
            return []
        if self.written and self.written.rows <= _MOST_KEYS_LEFT_OUT:
            found += self.written.read([self.copy.stored_name(key[0])]).column(0).to_pylist()
        if self.compares_keys and self.keys.counts["only_in_copy"] <= _MOST_KEYS_LEFT_OUT:
            found += [value for (column,) in self.keys.keys_only_in_copy() for value in column.to_pylist()]
        return found

    def _compare(
        self,
        layout: Layout,
        read: Sequence[str],
        parts: Sequence[KeyRange | NewestRows],
        excuse: Excuse,
        left_out: Sequence[Any] = (),
    ) -> list[Diff]:
        """Where both engines can sum their rows, only those of the buckets that differ are read."""
        source, copy, names = self.source, self.copy, list(layout.types)
        diffs = [Diff(layout, self.stack) for _ in parts]
        can_sum = {source.dialect, copy.dialect} <= set(DIALECTS) and all(map(copy.data_type, names))
        if not can_sum or any(map(layout.hashing.covering, names)):
            for part, diff in zip(parts, diffs, strict=True):
                diff.match(source.read(read, part.condition(source)), copy.read(names, part.condition(copy)), excuse)
            return diffs
        buckets = self._buckets(names, parts, left_out)
        with ThreadPoolExecutor(1) as pool:
            summing = pool.submit(buckets.sums, source)
            copied, original = buckets.sums(copy), summing.result()
        unequal = {place for place, _ in copied.items() ^ original.items()}
        for at, diff in enumerate(diffs):
            equal = sum(count for place, (count, _) in original.items() if place[0] == at and place not in unequal)
            if differing := [bucket for of_part, bucket in unequal if of_part == at]:
                wanted = differing if equal else []
                with source.started(buckets.read(source, read, at, wanted)) as rows:
                    diff.match(rows, buckets.read(copy, names, at, wanted), excuse)
            diff.source_rows += equal
            diff.copy_rows += equal
        return diffs

    def _buckets(
        self, names: Sequence[str], parts: Sequence[KeyRange | NewestRows], left_out: Sequence[Any]
    ) -> RowBuckets | TextKeyBuckets:
        source, copy = self.source, self.copy
        is_native = source.hashes_rows and copy.hashes_rows
        if parts != [KeyRange()]:
            return RowBuckets(self._key, names, _BUCKETS_OF_A_RANGE, is_native, parts, left_out)
        number = _BUCKETS_OF_KEYS if set(names) == set(self._key) else _BUCKETS_OF_A_TABLE
        is_simple = len(names) == 1 and source.data_type(names[0]) == copy.data_type(names[0]) in ("text", "bigint")
        if is_simple and source.hashes_rows and (copy.hashes_rows or copy.is_local):
            return TextKeyBuckets(names[0], number)
        return RowBuckets(self._key, names, number, is_native, parts, left_out)
