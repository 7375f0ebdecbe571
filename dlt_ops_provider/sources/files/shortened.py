"""Tells a text file that may be cut at the end of a line from one that has been corrected.

Plain text has no mark at its end, so the row that the earlier version ended in stands for one. A file may lose rows
only if it has that row, and none of its earlier rows after it. Otherwise the rows that it lacks could be in
a part that has not arrived.
"""

import hashlib
import json
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import pyarrow.compute as pc

from dlt_ops_provider.checks.batch import Batch
from dlt_ops_provider.destinations.sql import count_rows, select
from dlt_ops_provider.destinations.target import Target
from dlt_ops_provider.rows.identity import fetched_column, stored_column, types_of
from dlt_ops_provider.store.files import Ending
from dlt_ops_provider.tables.key_text import key_text
from dlt_ops_provider.tables.names import is_dlt_name, plain
from dlt_ops_provider.tables.own import FILE


@dataclass
class FileRows:
    """What reading a file has shown."""

    count: int = 0
    """Its rows, bad lines included."""
    bad_lines: int = 0
    last: Batch | None = None
    """The last good row of a format that has lines."""


@dataclass
class Rewrite:
    """A text file that is about to take the place of one that ended differently."""

    name: str
    """What the earlier version's rows have in `_dlt_file`."""
    path: str
    before: Ending
    rows: FileRows
    read_again: Callable[[], Iterable[Batch]]

    @property
    def is_shorter(self) -> bool:
        return self.rows.count < (self.before.row_count or 0)


def may_be_cut_without_table(file: Rewrite) -> bool:
    """For a table that cannot say which rows it has from the file. Any row that is not found again may be lost."""
    last = file.before.last_row
    return last is not None and (file.is_shorter or not any(last in _digests(each, ()) for each in file.read_again()))


class ShortenedFiles:
    """Compares rewritten files with the rows that the table has from them. `table` is its stored schema."""

    def __init__(self, target: Target, table: Any, key: Sequence[str]) -> None:
        assert target.adapter
        self._target, self._adapter, self._table = target, target.adapter, table
        self._key = key if all(each in table["columns"] for each in key) else ()

    def may_be_cut(self, file: Rewrite) -> bool:
        with self._target.connected():
            columns = self._key or self._leading_columns(file)
            if not columns:
                return may_be_cut_without_table(file)
            missing = self._stored(file.name, columns)
        # A key names the old last row only if no other line had that key, which the count shows.
        key = self._key if file.before.last_key and missing.total() == file.before.row_count else ()
        wanted = file.before.last_key if key else file.before.last_row
        last = None  # the old last row, while no other stored row has followed it
        for batch in file.read_again():
            identities = _identities([stored_column(batch, name, self._type(name)) for name in columns])
            known = [at for at, each in enumerate(identities) if each in missing]
            missing.subtract(identities[at] for at in known)
            if known or last is None:
                start = known[-1] if known else 0
                tail = _digests(batch.take(range(start, len(batch))), key)
                last = identities[start + tail.index(wanted)] if wanted in tail else None
        if last is not None and missing[last] <= 0:
            return False
        # Under a key, a bad line keeps the row that it may stand for.
        return file.is_shorter or (+missing).total() > (file.rows.bad_lines if self._key else 0)

    def _leading_columns(self, file: Rewrite) -> Sequence[str]:
        """What stands for a key: the fewest of a file's first columns that tell its stored rows apart, or all."""
        fields = [plain(each) for each in file.rows.last.rows[0]] if file.rows.last else []
        places = {field: at for at, field in enumerate(fields)}
        typed = (name for name, each in self._table["columns"].items() if each.get("data_type") not in (None, "json"))
        columns = [name for name in typed if not is_dlt_name(name)]
        columns.sort(key=lambda name: places.get(name.partition("__")[0], len(fields)))
        widths = range(1, len(columns))
        return columns[: 1 + bisect_left(widths, True, key=lambda width: self._is_unique(file.name, columns[:width]))]

    def _is_unique(self, name: str, columns: Sequence[str]) -> bool:
        grouped = (self._adapter.sql.column(each, "t") for each in columns)
        return not self._adapter.run(
            self._select(name, [count_rows()]).group_by(*grouped).having(count_rows() > 1).limit(1)
        )

    def _stored(self, name: str, columns: Sequence[str]) -> Counter[str]:
        """How many rows the table has from a file, by identity. The versions of one key count once."""
        rows = self._adapter.run(self._select(name, [self._adapter.sql.column(each, "t") for each in columns]))
        found = [fetched_column([row[at] for row in rows], self._type(each)) for at, each in enumerate(columns)]
        return Counter(set(_identities(found)) if self._key else _identities(found))

    def _select(self, name: str, columns: list[Any]) -> Any:
        sql = self._adapter.sql
        return select(columns, sql.table(self._table["name"], "t"), sql.equal({FILE: name}, "t"))

    def _type(self, name: str) -> Any:
        return types_of(self._table["columns"], self._target.storage, name)


def _identities(columns: Sequence[Any]) -> list[str]:
    return list(key_text([pc.fill_null(key_text([each]), "") for each in columns]).to_pylist())


def ending_of(rows: int, last: Batch | None, key: Sequence[str]) -> Ending:
    return Ending(rows, _digests(last, ())[0], _digests(last, key)[0] if key else None) if last else Ending(rows)


def _digests(batch: Batch, key: Sequence[str]) -> list[str]:
    """A digest of each row's key, or without a key of its values. 1.0 counts as 1, as a type may have widened."""
    rows: Iterable[Any]
    if key:
        rows = ([_number(value) for value in values] for values in zip(*map(batch.values, key), strict=True))
    else:
        rows = ({plain(name): _number(v) for name, v in row.items() if v is not None} for row in batch.rows)
    return [hashlib.sha256(json.dumps(row, sort_keys=True, default=str).encode()).hexdigest()[:16] for row in rows]


def _number(value: Any) -> Any:
    if isinstance(value, float | Decimal):
        return int(value) if float(value).is_integer() else float(value)
    return value
