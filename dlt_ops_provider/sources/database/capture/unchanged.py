"""A table without the keys that this run's changes have. Its other rows should be equal on both sides."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dlt_ops_provider.checks.engine.sorted_numbers import Numbers, SortedNumbers
from dlt_ops_provider.destinations.sql import Node
from dlt_ops_provider.rows.pipe.read import ColumnBatch
from dlt_ops_provider.sources.database.compare.diff import Excused
from dlt_ops_provider.sources.database.compare.sides import CopiedTable
from dlt_ops_provider.sources.database.compare.table import ComparedTable
from dlt_ops_provider.sources.database.snapshot import Columns
from dlt_ops_provider.tables.key_text import key_text


def stored_key(table: ComparedTable, rows: ColumnBatch) -> list[Any]:
    """The key's columns of the source's rows, as the copy has them."""
    keys = ColumnBatch({name: rows.columns[name] for name in table.key})
    return table.stored(table.step.hashing.hashed(keys), table.key)


def key_ids(table: ComparedTable, rows: ColumnBatch) -> Any:
    return key_text(stored_key(table, rows))


def fields_of(instance: Any) -> dict[str, Any]:
    return {each.name: getattr(instance, each.name) for each in fields(instance)}


def _hashes(key: Sequence[Any]) -> Numbers:
    """An integer is its own hash."""
    if len(key) == 1 and pa.types.is_integer(key[0].type):
        return np.asarray(key[0].fill_null(0), np.int64)
    return np.fromiter(map(hash, key_text(key).to_numpy(zero_copy_only=False)), np.int64)


@dataclass
class UnchangedRows(ComparedTable):
    _changed: SortedNumbers = field(default_factory=SortedNumbers, init=False)
    """Hashes of the keys. They differ in each process, so a collision only leaves a row to a later comparison."""

    def leave_out(self, rows: ColumnBatch) -> None:
        self._changed.add(_hashes(stored_key(self, rows)))

    def excused(self, rows: ColumnBatch) -> Excused:
        usual = super().excused(rows)
        changed = pc.indices_nonzero(self._is_changed(stored_key(self, rows))).to_pylist()
        return Excused({*usual.may_lack, *changed}, {*usual.may_differ, *changed})

    def copy(self, *, marked: bool) -> CopiedTable:
        def is_unchanged(rows: ColumnBatch) -> Any:
            return pc.invert(self._is_changed(self.stored(rows, self.key)))

        return _UnchangedCopy(**fields_of(super().copy(marked=marked)), is_unchanged=is_unchanged)

    def _is_changed(self, key: Sequence[Any]) -> Any:
        hashes = _hashes(key)
        return pa.array(np.isin(hashes, self._changed.find(np.sort(hashes))))


@dataclass
class _UnchangedCopy(CopiedTable):
    is_unchanged: Callable[[ColumnBatch], Any]

    def read(self, names: Sequence[str], *conditions: Node) -> Iterator[Columns]:
        for rows in map(ColumnBatch, super().read(names, *conditions)):
            yield rows.filter(self.is_unchanged(rows)).columns
