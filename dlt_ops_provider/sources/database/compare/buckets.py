"""Divides rows into buckets by their keys, and sums each bucket. Only those whose sums differ need to be read."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dlt_ops_provider.rows.pipe.read import ColumnBatch
from dlt_ops_provider.sources.database.compare import digests, text_hash
from dlt_ops_provider.sources.database.compare.ranges import KeyRange, NewestRows, Side
from dlt_ops_provider.sources.database.snapshot import Columns

Bucket = int | None
Sums = dict[tuple[int, Bucket], tuple[int, int]]
"""The row count and the digest of each bucket, by the number of the table's part and of the bucket."""
_OF_NULL_KEYS = 1_000_000
"""No bucket has this number. With `OR ... IS NULL`, DuckDB would compare each row with every number."""


@dataclass
class RowBuckets:
    """Each side's engine sums the columns `names`, in one or two parts of the table."""

    key: Sequence[str]
    names: Sequence[str]
    number: int
    is_native: bool
    parts: Sequence[KeyRange | NewestRows]
    left_out: Sequence[Any]
    """Values of a key of one column."""

    def sums(self, side: Side) -> Sums:
        digest = digests.digest(self._dialect(side), list(map(side.as_value, self.names)))
        parts = [part.condition(side) for part in self.parts]
        rows = side.sums(self._bucket(side), digest, parts, self._is_wanted(side))
        wanted = (row for row in rows if row[0] is not None)
        return {(part, bucket and int(bucket)): (count, int(total)) for part, bucket, count, total in wanted}

    def read(self, side: Side, names: Sequence[str], part: int, buckets: Collection[Bucket]) -> Iterator[Columns]:
        """The rows of these buckets. If none is named, all rows of the part."""
        conditions = [self.parts[part].condition(side), self._is_wanted(side)]
        if buckets:
            conditions.append(side.verbatim(_is_among(self._bucket(side), buckets)))
        return side.read(names, *conditions)

    def _dialect(self, side: Side) -> str:
        return digests.NATIVE if self.is_native else side.dialect

    def _bucket(self, side: Side) -> str:
        return digests.bucket(self._dialect(side), list(map(side.as_value, self.key)), self.number)

    def _is_wanted(self, side: Side) -> Any:
        return side.is_none_of(self.key[0], self.left_out) if self.left_out else side.true()


@dataclass
class TextKeyBuckets:
    """For all keys of a Postgres table, in one column of text or integers. One hash of its text is bucket and digest.

    A copy in DuckDB lacks that hash, so its keys are hashed here.
    """

    key: str
    number: int

    def sums(self, side: Side) -> Sums:
        if side.hashes_rows:
            rows = side.sums_of_hashes(text_hash.in_sql(side.as_value(self.key).sql), self._bucket("hashed"))
            return {(0, bucket): (count, int(total) % 2**64) for bucket, count, total in rows}
        counts, totals = np.zeros(self.number, np.int64), np.zeros(self.number, np.uint64)
        for columns in side.read([self.key]):
            hashes = text_hash.of_array(columns[self.key])
            buckets = self._buckets(hashes)
            counts += np.bincount(buckets, minlength=self.number)
            np.add.at(totals, buckets, hashes.view(np.uint64))
        return {(0, at): (int(counts[at]), int(totals[at])) for at in np.flatnonzero(counts).tolist()}

    def read(self, side: Side, names: Sequence[str], part: int, buckets: Collection[Bucket]) -> Iterator[Columns]:
        """The rows of these buckets. If none is named, all rows."""
        if not buckets:
            return side.read(names)
        if side.hashes_rows:
            bucket = self._bucket(text_hash.in_sql(side.as_value(self.key).sql))
            return side.read(names, side.verbatim(_is_among(bucket, buckets)))
        return self._filtered(side.read(names), np.array(list(buckets)))

    def _filtered(self, batches: Iterator[Columns], buckets: Any) -> Iterator[Columns]:
        for columns in batches:
            is_wanted = np.isin(self._buckets(text_hash.of_array(columns[self.key])), buckets)
            yield ColumnBatch(columns).filter(is_wanted).columns

    def _bucket(self, hashed: str) -> str:
        return digests.bucket_of(hashed, self.number)

    def _buckets(self, hashes: Any) -> Any:
        """As `_bucket` has them in SQL."""
        return np.abs(np.fmod(hashes, self.number))


def _is_among(bucket: str, wanted: Collection[Bucket]) -> str:
    numbers = ", ".join(str(_OF_NULL_KEYS if each is None else each) for each in wanted)
    return f"(coalesce({bucket}, {_OF_NULL_KEYS}) IN ({numbers}))"
