"""The ways to compare a table with its copy: a range of its keys, its keys alone, and its newest rows."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import takewhile
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import sqlalchemy as sa

from dlt_ops_provider.rows.pipe.read import ColumnBatch
from dlt_ops_provider.sources.database.compare.diff import Diff, Excuse, Excused, Layout
from dlt_ops_provider.sources.database.compare.digests import DIALECTS
from dlt_ops_provider.sources.database.compare.sides import Buckets, CopiedTable, KeyRange, SourceTable
from dlt_ops_provider.sources.database.query import raw

_BUCKETS_OF_A_RANGE, _BUCKETS_OF_A_TABLE = 2039, 32749
"""Primes, so that keys which rise in steps still fill them all."""


@dataclass
class Comparer:
    """One table's. Each result lasts as long as `stack`."""

    source: SourceTable
    copy: CopiedTable
    layout: Layout
    excuse: Excuse
    stack: ExitStack

    def rows(self, within: KeyRange) -> Diff:
        return self._compare(self.layout, self.source.names, within, self.excuse)

    def keys(self) -> Diff:
        """Of the whole table. The rows that it finds missing have only their key and their cursor."""
        layout = self.layout
        keys = replace(layout, types={name: layout.types[name] for name in layout.key}, identity=layout.key)
        names = list(dict.fromkeys([*layout.key, layout.cursor or layout.key[0]]))
        return self._compare(replace(keys, cursor=None, merges=True), names, KeyRange(), lambda batch: Excused())

    def newest(self, count: int, is_behind_cursor: Any, besides: KeyRange) -> Diff:
        """The rows that the cursor has passed last. One that was committed late is most likely among them."""
        source, cursor, diff = self.source, self.layout.cursor or "", Diff(self.layout, self.stack)
        if source.data_type(cursor) != self.copy.data_type(cursor) or source.data_type(cursor) == "text":
            return diff
        conditions = [is_behind_cursor]
        if not besides.is_whole:
            conditions.append(~sa.and_(*besides.conditions(source)))
        query = source.select(source.names, *conditions).order_by(raw(source.table.c[cursor]).desc())
        batches = list(map(ColumnBatch, source.read(query.limit(count))))
        values = [self.layout.stored(cursor, batch.columns[cursor]).array for batch in batches]
        if not values or (oldest := pc.min(pa.chunked_array(values))).as_py() is None:
            return diff
        is_newer = self.copy.ordered(cursor) >= self.copy.value(oldest.as_py())
        if sum(map(len, batches)) == count:  # any number of rows may share the oldest value
            is_newer = self.copy.ordered(cursor) > self.copy.value(oldest.as_py())
            kept = [pc.indices_nonzero(pc.greater(each, oldest)).to_pylist() for each in values]
            batches = [batch.take(positions) for batch, positions in zip(batches, kept, strict=True)]  # type: ignore[misc]
        diff.match((batch.columns for batch in batches), self.copy.read(list(self.layout.types), is_newer), self.excuse)
        diff.counts["only_in_copy"] = 0  # such a row may only have a newer version by now
        return diff

    def next_range(self, after: Mapping[str, str], rows: int) -> KeyRange:
        """So many rows of the source. It is the whole table where the two sides cannot put its keys in one order."""
        columns = list(takewhile(self._has_one_order, self._key))
        if not columns:
            return KeyRange()
        rest = KeyRange(columns)
        with suppress(ValueError):  # a column of text has become a number
            if after.keys() == set(columns):
                low = [after[name] if self.source.data_type(name) == "text" else int(after[name]) for name in columns]
                rest = KeyRange(columns, low)
        query = self.source.select(columns, *rest.conditions(self.source)).order_by(*map(self.source.ordered, columns))
        for batch in list(self.source.read(query.offset(rows - 1).limit(2))):
            last, *following = zip(*(self.layout.stored(n, batch[n]).array.to_pylist() for n in columns), strict=True)
            if following and None not in last:
                return rest._replace(high=[int(each) if isinstance(each, Decimal) else each for each in last])
        return rest

    @property
    def _key(self) -> Sequence[str]:
        return self.layout.key or self.layout.identity

    def _has_one_order(self, name: str) -> bool:
        data_type = self.source.data_type(name)
        if data_type != self.copy.data_type(name):
            return False
        if data_type == "text":
            return self.source.orders_text() and self.copy.orders_text()
        return data_type == "bigint" or (data_type == "decimal" and self.layout.types[name].arrow.scale == 0)

    def _compare(self, layout: Layout, read: Sequence[str], within: KeyRange, excuse: Excuse) -> Diff:
        """Where both engines can sum their rows, only those of the buckets that differ are read."""
        source, copy, names, diff = self.source, self.copy, list(layout.types), Diff(layout, self.stack)
        theirs, ours, equal = within.conditions(source), within.conditions(copy), 0
        if source.dialect in DIALECTS and copy.dialect in DIALECTS and all(map(copy.data_type, names)):
            number = _BUCKETS_OF_A_TABLE if within.is_whole else _BUCKETS_OF_A_RANGE
            buckets = Buckets(self._key, number, source.hashes_rows and copy.hashes_rows)
            with ThreadPoolExecutor(1) as pool:
                summing = pool.submit(source.sums, names, buckets, within)
                copied, original = copy.sums(names, buckets, within), summing.result()
            differing = {bucket for bucket, _ in copied.items() ^ original.items()}
            equal = sum(count for bucket, (count, _) in original.items() if bucket not in differing)
            if not differing:
                diff.source_rows = diff.copy_rows = equal
                return diff
            if equal:
                theirs.append(source.in_buckets(buckets, differing))
                ours.append(copy.in_buckets(buckets, differing))
        diff.match(source.read(source.select(read, *theirs)), copy.read(names, *ours), excuse)
        diff.source_rows += equal
        diff.copy_rows += equal
        return diff
