"""The statements that apply a table's staged rows, for every write disposition and merge strategy of dlt.

They remove the rows that the load replaces or shows to be gone, and then insert the staged rows that are not skipped.
"""

from collections.abc import Iterator, Sequence
from datetime import UTC
from typing import Any

from dlt.common.schema import utils
from dlt.common.time import ensure_datetime_in_tz
from sqlglot import exp

from dlt_ops_provider.destinations.apply.skipping import is_active
from dlt_ops_provider.destinations.apply.staged import WHOLE_SCOPE, StagedTable
from dlt_ops_provider.destinations.apply.transaction import Load
from dlt_ops_provider.destinations.sql import (
    Node,
    alias_name,
    aliased,
    all_of,
    any_of,
    coalesce,
    count_rows,
    delete,
    exists,
    insert,
    is_null,
    not_,
    select,
    update,
    verbatim,
)
from dlt_ops_provider.tables.load import TableLoad


def delete_with_children(table: StagedTable, condition: Node) -> Iterator[Node]:
    """Children first, as they are found through their parents."""
    for each, where in reversed(table.with_children(condition, staged=False)):
        yield delete(table.live(each), exp.true() if condition == exp.true() else where)


def empties_table(loads: Sequence[TableLoad], table: StagedTable) -> bool:
    """Whether no row of the table stays. An incomplete replace keeps the keys that it lacks, and a replay all rows."""
    if not (table.mode.disposition == "replace" or loads[0].swaps) or loads[0].extract_range.is_replay:
        return False
    return not (table.mode.key and any(load.incomplete for load in loads))


class Merge:
    """For one top-level table and those nested in it."""

    def __init__(self, table: StagedTable, loads: Sequence[TableLoad], load: Load) -> None:
        self._table, self._loads, self._load = table, loads, load
        self._sql, self._mode = table.adapter.sql, table.mode
        self._replaces = self._mode.disposition == "replace" or loads[0].swaps

    def statements(self) -> Iterator[Node]:
        table, mode = self._table, self._mode
        if mode.keeps_history:
            yield from self._keep_history()
            return
        if empties_table(self._loads, table):
            yield from delete_with_children(table, exp.true())
            yield from self._insert(self._is_landing())
            return
        if (is_gone := self._is_gone(mode.key)) is not None:
            yield from delete_with_children(table, is_gone)
        if mode.strategy in ("upsert", "cdc") and not self._replaces and not self._matches_several_rows():
            yield from self._upsert()
            return
        if mode.key and (self._replaces or mode.has_versions):
            yield from delete_with_children(table, self._has_staged(mode.key, table.is_not_skipped()))
        yield from self._insert(self._is_landing())

    def _is_gone(self, identity: Sequence[str]) -> Node | None:
        """The condition for the table's rows that the source no longer has, where the load is complete for them."""
        mode = self._mode
        if self._replaces or not mode.needs_whole or any(load.lacks_any_rows for load in self._loads):
            return None
        scope = None
        if mode.destination_scope:
            scope = self._destination_scope()
        elif mode.merge_key:
            scope = self._has_staged(mode.merge_key, self._sql.column(WHOLE_SCOPE, "s"))
            if mode.key and self._loads[0].extract_range.window:  # a row that a later run has read stays
                scope = all_of(scope, self._table.load_id() <= self._sql.value(self._load.id))
        return all_of(scope, not_(self._has_staged(identity)) if identity else None)

    def _is_landing(self) -> Node:
        """The condition for the staged rows to insert."""
        is_new = self._table.is_not_skipped()
        if not self._mode.key and self._is_gone(()) is not None:  # all rows of a whole scope go, the unchanged ones too
            is_new = any_of(is_new, self._sql.column(WHOLE_SCOPE, "s"))
        return all_of(is_new, not_(self._is_delete_marker()))

    def _insert(self, condition: Node) -> Iterator[Node]:
        for table, where in self._table.with_children(condition, staged=True):
            yield self._insert_into(table, where)

    def _insert_into(self, table: Any, condition: Node, **values: Node) -> Node:
        sql = self._sql
        row = {name: sql.column(name, "s") for name in table["columns"]} | values
        rows = select(row.values(), self._table.rows(table), condition)
        return insert(sql.table(table["name"]), map(sql.column, row), rows)

    def _upsert(self) -> Iterator[Node]:
        """A row is updated in place, so that it keeps what refers to it and the columns that others have added."""
        table, sql, key = self._table, self._sql, self._mode.key
        *children, _ = delete_with_children(table, self._has_staged(key, table.is_not_skipped()))
        yield from children
        if self._mode.hard_delete:
            yield delete(table.live(), self._has_staged(key, table.is_not_skipped(), self._is_delete_marker()))
        same_key = sql.join_on(key, "t", "s")
        assignments = [(sql.column(name), sql.column(name, "s")) for name in table.root["columns"] if name not in key]
        landing = select([exp.Star()], table.rows(), self._is_landing())
        yield update(table.live(), assignments, same_key, aliased(landing, "s"))
        yield self._insert_into(table.root, all_of(self._is_landing(), not_(table.has_key())))
        _, *children = self._insert(self._is_landing())
        yield from children

    def _matches_several_rows(self) -> bool:
        """Whether the table has a staged key twice, as one that was appended to can. An update would keep both."""
        table = self._table
        pairs = select([table.number()], table.rows()).join(table.live(), self._sql.join_on(self._mode.key, "t", "s"))
        return bool(table.adapter.run(pairs.group_by(table.number()).having(count_rows() > 1).limit(1)))

    def _keep_history(self) -> Iterator[Node]:
        """scd2: rows are retired, not deleted. Children are shared by all rows with one id, and stay."""
        table, sql, mode = self._table, self._sql, self._mode
        valid_from, valid_to = (name or "" for name in utils.get_validity_column_names(table.root))
        moment = table.root.get("x-boundary-timestamp") or self._load.created_at
        boundary = sql.value(ensure_datetime_in_tz(moment, UTC))
        version = [mode.row_version or ""]
        retired = [self._is_gone(version)]
        if mode.key and mode.dedup_sort:  # an older version is skipped, and retires nothing
            retired = [self._is_gone(mode.key), self._has_staged(mode.key, table.is_not_skipped())]
        elif mode.key:
            retired.append(all_of(self._has_staged(mode.key), not_(self._has_staged(version))))
        for condition in retired:
            if condition is not None:
                yield update(table.live(), [(sql.column(valid_to), boundary)], all_of(is_active(table), condition))
        validity = {valid_from: boundary, valid_to: sql.value(utils.get_active_record_timestamp(table.root))}
        (root, where), *children = table.with_children(table.is_not_skipped(), staged=True)
        yield self._insert_into(root, where, **validity)
        for child, where in children:
            is_there = exists(table.live(child), sql.own("_dlt_id", "t").eq(sql.own("_dlt_id", "s")))
            yield self._insert_into(child, all_of(where, not_(is_there)))

    def _has_staged(self, columns: Sequence[str], *conditions: Node) -> Node:
        """Whether a staged row that meets the conditions has the table's row's values in these columns."""
        return exists(self._table.rows(), self._sql.join_on(columns, "t", "s"), *conditions)

    def _is_delete_marker(self) -> Node:
        """dlt's `hard_delete`: a flag that is true, or any other column that has a value."""
        column = self._table.root["columns"].get(self._mode.hard_delete)
        if column is None:
            return exp.false()
        value = self._sql.column(column["name"], "s")
        return coalesce(value, exp.false()) if column["data_type"] == "bool" else not_(is_null(value))

    def _destination_scope(self) -> Node:
        """The user's own condition. Where it names the table only to qualify columns, those are the row's."""
        scope, table = self._table.root["x-merge-destination-scope"], self._table
        only_qualifies = scope.count("{table}") == scope.count("{table}.")
        name = alias_name("t") if only_qualifies else table.adapter.stored_table(table.root["name"])
        return verbatim(f"({scope.format(table=name, staging_table=self._sql.text(table.staged[table.root['name']]))})")
