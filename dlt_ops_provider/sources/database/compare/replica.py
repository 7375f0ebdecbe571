"""Keeps a table's copy equal to its source. Once the cursor has read what is new, it compares, repairs and deletes."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

from dlt_ops_provider.rows.pipe.read import ColumnBatch
from dlt_ops_provider.sources.database.compare import deletes, pace, results
from dlt_ops_provider.sources.database.compare.diff import Diff
from dlt_ops_provider.sources.database.compare.pace import Compared
from dlt_ops_provider.sources.database.compare.table import ComparedTable
from dlt_ops_provider.store.state import ReplicaState
from dlt_ops_provider.tables.load import Deletion


def report(table: ComparedTable) -> None:
    """Compare the whole table, and change nothing."""
    results.conclude(table, pace.whole(table.comparer, ReplicaState()), fails=True)


def keep_equal(
    table: ComparedTable, state: ReplicaState, before: ReplicaState, compare_rows: int | None, has_read: bool
) -> None:
    """Compare, repair and delete, as far as this run is due to.

    `before` is the stored state, and `state` the one to store. `has_read` says whether the cursor's query found a row.
    """
    cursor, is_asked = table.step.cursor, table.destination.compares == "repair"
    state.columns = list(table.layout.types)
    if table.destination.is_refresh or table.step.processor.mode.disposition == "replace":
        # The table keeps its rows while one is quarantined, and needs only that one's old version.
        if table.key and table.step.processor.missing.has_rejected and table.schema.is_loaded:
            deletes.delete_gone(table, table.comparer.keys, "remove", may_empty=table.step.processor.passed > 0)
        return
    if not (cursor and table.step.processor.extract_range.has_started):
        apply_deletes(table)
        return
    key = set(table.key)
    has_new_key = bool(before.columns) and key <= set(state.columns) and not key <= set(before.columns)
    if has_new_key and table.step.processor.mode.has_versions and table.comparer.copy.rows_without(table.key):
        if table.deletes:
            reload_with_new_key(table, table.step.repair)
        else:  # the copy may have rows that the source has deleted, which loading anew would lose
            table.add_finding(
                "repair",
                f"the rows of table {table.schema.name!r} lack its new key ({', '.join(table.key)}), so each would "
                "land again; run a full refresh, or set a new table_name to keep the rows that the source has deleted",
            )
        return
    source_has_moved = before.address is not None and (before.address, before.storage) != (state.address, state.storage)
    lacks_last_row = compare_rows != 0 and not has_read and cursor.reads_last_again
    has_lost_last_row = lacks_last_row and before.lacks_row_at != str(cursor.start)
    state.lacks_row_at = str(cursor.start) if lacks_last_row else None
    has_new_column = bool(before.columns) and not set(before.columns).issuperset(state.columns)
    if is_asked or source_has_moved or has_lost_last_row or has_new_column:
        compared = pace.whole(table.comparer, state)
    else:
        compared = _compare_next_part(table, state, compare_rows)
    keys = compared.diffs[0] if compared.is_whole else None
    if table.deletes and not keys:
        keys = table.comparer.keys
        if deletes.lacks_old_rows(table, keys, compared):
            compared = pace.whole(table.comparer, state)
    if compared.is_whole and not (is_asked or table.deletes):
        diff = compared.diffs[0]
        # Any one of these also comes of ordinary work, such as a VACUUM FULL or a deleted row.
        is_elsewhere = before.address not in (None, state.address) and diff.repairable > 0
        signs = (
            source_has_moved + has_lost_last_row + bool(diff.cursor_went_back) + bool(diff.lost_since) + is_elsewhere
        )
        if signs >= 2 and diff.counts["only_in_copy"]:
            results.refuse_mixture(table, diff)
            return
    has_other_columns = bool(before.columns) and set(before.columns) != set(state.columns)
    repaired = _repair(table, compared.diffs, _read_in_another_shape(table) if has_other_columns else [])
    deleted = deletes.delete_gone(table, keys, table.deletes) if keys else 0
    if table.deletes:
        deletes.supersede_quarantined(table)
    if compared.diffs:
        results.conclude(table, compared, repaired=repaired, deleted=deleted)
    else:
        results.waiting_columns(table, only_reports=False)


def reload_with_new_key(table: ComparedTable, load: Callable[[ColumnBatch], object]) -> bool:
    """Load all of the source's rows in place of those that lack the new key, which cannot be matched.

    Returns whether this load deletes the old rows.
    """
    count = 0
    for rows in map(ColumnBatch, table.source.read(table.source.names)):
        count += len(rows)
        load(rows)
    results.waiting_columns(table, only_reports=False)
    if not table.layout.types.keys() >= set(table.key):  # the key waits to be accepted
        return False
    old = table.comparer.copy.rows_without(table.key)
    if deletes.refuses_for_others_rows(table) or deletes.refuses_as_emptied(table, count, old):
        return False
    name, key = table.step.resource.name, [table.comparer.copy.stored_name(each) for each in table.key]
    deletion = Deletion(resource=name, table=table.schema.name, action="replace", rows=old, new_key=key)
    table.conclusion.deletions.append(deletion)
    return True


def apply_deletes(table: ComparedTable) -> None:
    """Apply `deletes` by keys alone, for a table that this run has read whole or whose values cannot be compared."""
    if table.key and (table.destination.compares or (table.deletes and table.schema.is_loaded)):
        keys = table.comparer.keys
        keys.counts["missing"], deleted = 0, deletes.delete_gone(table, keys, table.deletes)
        if table.destination.compares:
            results.conclude(table, Compared([keys], ends_a_round=True), deleted=deleted)
    if table.deletes:
        deletes.supersede_quarantined(table)


def _compare_next_part(table: ComparedTable, state: ReplicaState, compare_rows: int | None) -> Compared:
    assert table.step.cursor
    comparer, start = table.comparer, table.step.cursor.start
    if compare_rows != 0:
        return pace.next_rows(comparer, state, compare_rows, start)
    if comparer.copy.is_empty():
        return pace.whole(comparer, state)
    return pace.newest_rows(comparer, start) if table.deletes else Compared()


def _repair(table: ComparedTable, diffs: Sequence[Diff], also_replaced: list[list[Any]]) -> int:
    """Send the rows through the gate. Those that pass take the place of the table's rows with their identity."""
    if not (also_replaced or any(diff.repairable for diff in diffs)):
        return 0
    if not table.is_shared and (other := table.other_source()):
        words = (
            f"table {table.schema.name!r} holds rows of source {other!r}; name it in shared_tables to have it repaired"
        )
        table.add_finding("repair", words, "warn")
        return 0
    identity = table.layout.identity
    passed = (table.step.repair(rows) for diff in diffs for rows in diff.rows_to_repair())
    table.add_deletion("replace", identity, chain(also_replaced, (table.stored(rows, identity) for rows in passed)))
    return sum(diff.repairable for diff in diffs)


def _read_in_another_shape(table: ComparedTable) -> list[list[Any]]:
    """The cursor values of this run's rows, if a keyless table's columns have changed.

    The rows at the cursor's start are then not recognized, and so must replace their copies.
    """
    writer, cursor = table.step.processor.package.writer.tables.get(table.schema.name), table.step.cursor
    if table.key or not (writer and writer.rows and cursor) or cursor.boundary.has_met_any:
        return []
    return [[writer.read([table.schema.names.of((cursor.column,))]).column(0).unique()]]
