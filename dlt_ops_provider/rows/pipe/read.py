"""What our own readers of databases and files yield in the place of dlt's items."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from dlt_ops_provider.checks.batch import Batch, Row, TableBatch
from dlt_ops_provider.checks.violations import MismatchesByRow, SchemaMismatch
from dlt_ops_provider.store.row_json import Form
from dlt_ops_provider.tables.own import LINE_TEXT
from dlt_ops_provider.tables.values import Cause

_PROBLEM, _FILE, _LINE = "_dlt_problem", "_dlt_file", "_dlt_line"


@dataclass(frozen=True)
class FileOrigin:
    """The file that rows are from."""

    name: str
    rank: int
    """Its place in the order in which the files first came."""
    adds: bool = False
    """Whether they come on top of the rows that the file has given before, so that an equal one is another row."""


@dataclass(frozen=True)
class Read:
    """Rows, and the file that they are from."""

    batch: Batch
    form: Form = "arrow"
    origin: FileOrigin | None = None


class ColumnBatch(TableBatch):
    """Columns of one length. One with an odd value is a list, so that the others keep their types. It feeds nothing."""

    def __init__(self, columns: Mapping[str, Any], *, is_untyped: bool = False) -> None:
        super().__init__(None)
        self.columns, self.is_untyped = dict(columns), is_untyped

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def _take(self, positions: Sequence[int]) -> "ColumnBatch":
        return ColumnBatch(self._columns_at(positions), is_untyped=self.is_untyped)

    def _columns_at(self, positions: Sequence[int]) -> dict[str, Any]:
        indexes = pa.array(np.asarray(positions, np.int64))
        return {
            name: [column[at] for at in positions] if isinstance(column, list) else column.take(indexes)
            for name, column in self.columns.items()
        }


class BadLines(Batch):
    """Lines that are no rows. They are quarantined as rows that say so, and can be repaired like any other."""


def bad_line(file: str, number: int, problem: str, text: str | None) -> Row:
    return {_FILE: file, _LINE: number, _PROBLEM: problem, LINE_TEXT: text}


def without_place(row: Row) -> Row:
    """A bad line is the same line when its file is renamed, or gains lines above it. Any other row is as it is."""
    if _PROBLEM not in row or row.get(LINE_TEXT) is None:
        return row
    return {LINE_TEXT: row[LINE_TEXT]}


def without_text(row: Row) -> Row:
    """Nothing tells which cells of a bad line are hashed or excluded, or whose they are. Any other row is as it is."""
    return {**row, LINE_TEXT: None} if _PROBLEM in row else row


def unreadable(rows: Collection[Row]) -> MismatchesByRow:
    """The mismatches of those rows that stand for a bad line."""
    return {
        at: [
            SchemaMismatch("(row)", Cause.UNREADABLE, str(row[_PROBLEM]), f"line {row.get(_LINE)} of {row.get(_FILE)}")
        ]
        for at, row in enumerate(rows)
        if _PROBLEM in row
    }
