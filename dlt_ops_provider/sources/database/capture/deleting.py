"""Has the load remove or mark the rows that the log says are deleted, and closes their rows in quarantine."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from dlt_ops_provider.rows.pipe.read import ColumnBatch
from dlt_ops_provider.rows.quarantine.superseding import having
from dlt_ops_provider.sources.database.capture.decoding.spool import Spool
from dlt_ops_provider.sources.database.capture.unchanged import stored_key
from dlt_ops_provider.sources.database.compare import deletes
from dlt_ops_provider.sources.database.compare.diff import Diff
from dlt_ops_provider.sources.database.compare.table import ComparedTable
from dlt_ops_provider.tables.key_text import key_text

_KEYS_AT_ONCE, _FEW_NEW = 5000, 0.1


class DeletedKeys:
    """One table's, in one run."""

    def __init__(self, table: ComparedTable, folder: Path, *, is_filtered: bool) -> None:
        """Where only some of the source's rows are copied, or some are quarantined, the copy may lack a key."""
        self._table, self._spool, self._is_filtered = table, Spool(folder), is_filtered

    def add(self, keys: ColumnBatch) -> None:
        table = self._table
        keys = table.layout.without_erased(keys)
        closed = []
        if len(open_rows := table.open_rows):
            closed = having(open_rows, "row_id", pa.chunked_array([table.row_ids(keys)]))["row_key"].to_pylist()
            table.conclusion.superseded.setdefault(table.step.resource.name, []).extend(closed)
        stored = pa.table(stored_key(table, keys), list(table.key)).drop_null().combine_chunks()
        for each in self._in_copy(stored) if self._is_filtered or closed else [stored]:
            self._spool.add(each)

    def delete(self, diffs: Sequence[Diff]) -> int:
        """Together with the rows that a comparison has found only in the copy. Returns how many."""
        table = self._table
        count = self._spool.rows + sum(diff.counts["only_in_copy"] for diff in diffs)
        if not count or deletes.refuses_for_others_rows(table):
            return 0
        if not table.comparer.copy.has_more_rows_than(2 * count):  # only all of the keys can tell if it looks emptied
            is_refilled = table.step.processor.passed > _FEW_NEW * count  # as a queue is
            return deletes.delete_gone(table, table.comparer.keys, table.deletes, may_empty=is_refilled)
        batches: list[Iterable[Any]] = [(keys.columns for keys in self._spool)]
        batches += [diff.keys_only_in_copy() for diff in diffs]
        deletes.delete_keys(table, table.deletes, chain(*batches))
        return count

    def _in_copy(self, keys: Any) -> Iterator[Any]:
        table, copy = self._table, self._table.comparer.copy
        for some in keys.to_batches(_KEYS_AT_ONCE):
            is_near = copy.adapter.sql.among(copy.ordered(table.key[0]), some[0].unique().to_pylist())
            found = [key_text(table.stored(ColumnBatch(rows), table.key)) for rows in copy.read(table.key, is_near)]
            yield pa.table(some.filter(pc.is_in(key_text(some.columns), pa.chunked_array(found, pa.string()))))


def supersede_outdated(table: ComparedTable) -> None:
    """Without the log, only the table can tell which open rows the source still has as they are."""
    left = table.open_rows.filter(table.open_rows["row_id"].is_valid())
    if not len(left):
        return
    name, outdated = table.step.resource.name, set(left["row_key"].to_pylist())
    index = table.step.processor.package.quarantine_index.of(name, None)
    for rows in map(ColumnBatch, table.source.read(table.source.names)):
        same_key = rows.filter(pc.is_in(table.row_ids(rows), left["row_id"]))
        if len(same_key):
            outdated -= {
                row.row_key for found in index.find(table.step.as_quarantined(same_key)).values() for row in found
            }
    table.conclusion.superseded[name] = sorted(outdated)
