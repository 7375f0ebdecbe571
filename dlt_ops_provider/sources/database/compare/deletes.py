"""What follows from the keys that a source no longer has."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from dlt_ops_provider.checks.builtin import allows_no_rows
from dlt_ops_provider.rows.pipe.read import ColumnBatch
from dlt_ops_provider.sources.database.compare.diff import Diff
from dlt_ops_provider.sources.database.compare.pace import Compared
from dlt_ops_provider.sources.database.compare.table import ComparedTable
from dlt_ops_provider.store.quarantine import RowState, Selection
from dlt_ops_provider.tables.own import DELETED_AT

_MANY, _FEW_LEFT = 100, 0.1
"""A source looks emptied if it has none of the copy's keys, or of `_MANY` or more, at most `_FEW_LEFT`."""


def delete_gone(table: ComparedTable, keys: Diff, action: Any, *, may_empty: bool = False) -> int:
    """Have the load remove or mark the rows that are only in the copy, and count them. `keys` is of the whole table."""
    gone, present = keys.counts["only_in_copy"], keys.copy_rows
    if not action:
        return 0
    if (gone or table.is_shared) and refuses_for_others_rows(table):
        return 0
    if gone and not may_empty and refuses_as_emptied(table, present - gone, present):
        return 0
    if gone and table.has_new_window():
        return 0  # its rows can be newer than this run's view of the source, so the next run decides
    batches: list[Iterable[Sequence[Any]]] = [keys.keys_only_in_copy()]
    if action == "remove" and table.schema.dataset.own(DELETED_AT) in table.schema.before:
        marked = table.copy(marked=True).read(table.key)
        batches.append(table.stored(ColumnBatch(rows), table.key) for rows in marked)
    delete_keys(table, action, chain(*batches))
    return gone


def delete_keys(table: ComparedTable, action: Any, batches: Iterable[Sequence[Any]]) -> None:
    if action == "mark" and not table.schema.known_type(marker := table.schema.dataset.own(DELETED_AT)):
        table.schema.add(marker, {"data_type": "timestamp", "nullable": True})  # a contract's model lacks it
    table.add_deletion(action, table.key, batches)


def refuses_as_emptied(table: ComparedTable, left: int, present: int) -> bool:
    """Add a failing finding, and return True, if only `left` of the copy's `present` rows suggest an emptied source."""
    may_empty = allows_no_rows(each.check for each in table.step.processor.engine.assertions)
    if may_empty or left > (_FEW_LEFT * present if present >= _MANY else 0):
        return False
    table.add_finding(
        "deletes",
        f"the source has only {left:,} of the {present:,} keys in table {table.schema.name!r}, so it "
        "looks emptied, and nothing is deleted; set min_rows_per_load = 0 if it may be emptied",
    )
    return True


def refuses_for_others_rows(table: ComparedTable) -> bool:
    if other := table.other_source():
        words = f"table {table.schema.name!r} holds rows of source {other!r}, which would pass for deleted"
        table.add_finding("deletes", words)
    return bool(other)


def supersede_quarantined(table: ComparedTable) -> None:
    """Close the open rows whose key the source no longer has."""
    left = table.open_rows.filter(table.open_rows["row_id"].is_valid())
    if len(left):
        for rows in table.source.read(table.key):
            left = left.filter(pc.invert(pc.is_in(left["row_id"], table.row_ids(ColumnBatch(rows)))))
        table.conclusion.superseded[table.step.resource.name] = left["row_key"].to_pylist()


def lacks_old_rows(table: ComparedTable, keys: Diff, compared: Compared) -> bool:
    """Whether the copy lacks more of the keys behind the cursor than the run's comparisons have found."""
    assert table.step.cursor
    assert table.destination.store
    discarded = Selection(table.step.resource.name, state=RowState.DISCARDED)
    ids = [each for (each,) in table.destination.store.quarantine.distinct(discarded, "row_id")]
    lacking, quarantined = 0, pa.array([*ids, *table.open_rows["row_id"].to_pylist()], pa.string())
    for rows in keys.rows_to_repair():
        old = rows.take(sorted(table.step.cursor.before_start(rows)))
        lacking += pc.sum(pc.invert(pc.is_in(table.row_ids(old), quarantined))).as_py() or 0
    return lacking > sum(diff.counts["missing"] for diff in compared.diffs)
