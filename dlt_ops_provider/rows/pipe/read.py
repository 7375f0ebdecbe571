"""What our own readers of databases and files yield in the place of dlt's items."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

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
    """Whether the rows were appended to a file that was read before, so that an equal row is another row."""


@dataclass(frozen=True)
class Read:
    """Rows, and the file that they are from."""

    batch: Batch
    form: Form = "arrow"
    origin: FileOrigin | None = None


class ColumnBatch(TableBatch):
    """Columns of one length, which never feed a transformer. A column with a value of another type is a list."""

    def __init__(self, columns: Mapping[str, Any], *, is_untyped: bool = False) -> None:
        super().__init__(None)
        self.columns, self.is_untyped = dict(columns), is_untyped

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def filter(self, mask: Any) -> "ColumnBatch":
        """The rows for which a numpy or an Arrow array is true."""
        return cast(ColumnBatch, self.take(pc.indices_nonzero(mask).to_numpy()))

    def _take(self, positions: Sequence[int]) -> "ColumnBatch":
        return ColumnBatch(self._columns_at(positions), is_untyped=self.is_untyped)

    def _columns_at(self, positions: Sequence[int]) -> dict[str, Any]:
        indexes = pa.array(np.asarray(positions, np.int64))
        return {
            name: [column[at] for at in positions] if isinstance(column, list) else column.take(indexes)
            for name, column in self.columns.items()
        }


class BadLines(Batch):
    """Lines of a file that could not be parsed. Each is quarantined as a `bad_line`, and can be repaired."""


def bad_line(file: str, number: int, problem: str, text: str | None) -> Row:
    return {_FILE: file, _LINE: number, _PROBLEM: problem, LINE_TEXT: text}


def without_place(row: Row) -> Row:
    """A bad line without its file and number, so that it is recognized after it moves. Other rows are unchanged."""
    if _PROBLEM not in row or row.get(LINE_TEXT) is None:
        return row
    return {LINE_TEXT: row[LINE_TEXT]}


def without_text(row: Row) -> Row:
    """A bad line without its text, which may have personal data in any place. Other rows are unchanged."""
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
