"""Applies a gated package's rows and deletions to its tables, within a transaction.

Each top-level table goes through the same steps: stage its files, skip the rows that it has (`skipping.py`), and
merge the rest (`merge.py`). A table that needs neither gets its files straight. So does one whose rows all replace
those with their keys, once the keys have been staged and deleted, and so does a window whose keys are all new.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
from dlt.common.destination.utils import prepare_load_table
from dlt.common.schema import Schema, utils
from sqlglot import exp

from dlt_ops_provider.destinations.apply.merge import Merge, delete_with_children, empties_table
from dlt_ops_provider.destinations.apply.skipping import Skipping, may_repeat_rows
from dlt_ops_provider.destinations.apply.staged import SKIPPED, STAGING_COLUMNS, StagedTable, with_staging_columns
from dlt_ops_provider.destinations.apply.transaction import Copy, Transaction
from dlt_ops_provider.destinations.files import read_batches
from dlt_ops_provider.destinations.owners import ADOPTED, is_own_row
from dlt_ops_provider.destinations.sql import (
    Node,
    aliased,
    all_of,
    any_of,
    coalesce,
    count_rows,
    delete,
    exists,
    is_null,
    not_,
    select,
    update,
    verbatim,
)
from dlt_ops_provider.errors import OwnershipError, RowCountError
from dlt_ops_provider.tables.changes import DROPPED
from dlt_ops_provider.tables.load import BackfillOrReplay, Deletion, TableLoad
from dlt_ops_provider.tables.own import DELETED_AT, FILE


@dataclass
class LoadPackage:
    """What one load brings."""

    schema: Schema
    folder: Path
    loads: Sequence[TableLoad]
    deletions: Sequence[Deletion]
    files: Mapping[str, Sequence[Path]]
    """The Parquet files, by table."""


@dataclass
class RowCounts:
    """Top-level rows by table, as the destination has counted them."""

    loaded: Counter[str] = field(default_factory=Counter)
    skipped: Counter[str] = field(default_factory=Counter)


class Loader:
    """Call `stage`, have the transaction migrate the tables, and call `apply`."""

    def __init__(
        self,
        transaction: Transaction,
        package: LoadPackage,
        covered: Sequence[BackfillOrReplay],
        shared: Collection[str],
    ) -> None:
        """`shared` are the tables that another source may be making just now."""
        self._transaction, self._package, self._covered, self._shared = transaction, package, covered, shared
        self._adapter, self._sql = transaction.adapter, transaction.adapter.sql
        assert transaction.migration
        self._migration, self._added = transaction.migration, transaction.migration.new
        self._loads: dict[str, list[TableLoad]] = defaultdict(list)
        for load in package.loads:
            self._loads[load.table].append(load)
        self._tables: dict[str, StagedTable] = {}
        self._keys: list[Node | None] = []
        self._replaced_keys: dict[str, Node] = {}
        """The staging tables that have only a load's keys, by table."""

    def stage(self) -> None:
        for name, loads in self._loads.items():
            table = self._tables[name] = self._unstaged(name)
            if not self._needs_staging(table, loads):
                continue
            is_plain = self._is_plain_merge(table, loads)
            if is_plain and not self._skipping(table).may_skip_versions():
                self._replaced_keys[name] = self._stage_columns(table, table.mode.key, self._package.files[name])
            elif not (is_plain and loads[0].extract_range.window and self._has_only_new_keys(table)):
                table.staged = {
                    each["name"]: self._stage_files(table, each, loads)
                    for each in table.chain
                    if each["name"] in self._package.files
                }
        self._keys = [self._stage_keys(deletion) for deletion in self._package.deletions]

    def apply(self, deleted_at: datetime, load_timestamp: str | None) -> RowCounts:
        """`deleted_at` is what marks a row as deleted. `load_timestamp` is the project's column of that name."""
        counts = RowCounts()
        for deletion, keys in zip(self._package.deletions, self._keys, strict=True):
            self._transaction.steps += self._deleting(deletion, keys, deleted_at)
        for name, table in self._tables.items():
            if table.staged:
                counts.loaded[name], counts.skipped[name] = self._merge(table, load_timestamp)
            else:
                counts.loaded[name] = self._copy(table)
        return counts

    def _unstaged(self, name: str) -> StagedTable:
        tables, capabilities = self._package.schema.tables, self._adapter.client.capabilities
        chain = [each for each in utils.get_nested_tables(tables, name) if utils.has_table_seen_data(each)]
        return StagedTable(self._adapter, [prepare_load_table(tables, each, capabilities) for each in chain], {})

    def _needs_staging(self, table: StagedTable, loads: Sequence[TableLoad]) -> bool:
        mode, name = table.mode, table.root["name"]
        if not self._can_copy(table):
            return True
        if empties_table(loads, table) or (self._added[name] is None and name not in self._shared):
            return False
        is_append = mode.deletes == "nothing" and not loads[0].swaps
        return not is_append or any(may_repeat_rows(load, mode, self._covering(name)) for load in loads)

    def _can_copy(self, table: StagedTable) -> bool:
        """Whether a row that lands does so as it is in its file."""
        mode = table.mode
        if mode.hard_delete or mode.source_filter or mode.keeps_history:
            return False
        return self._adapter.loads_in_transaction and not self._dropped_columns(table)

    def _is_plain_merge(self, table: StagedTable, loads: Sequence[TableLoad]) -> bool:
        """Whether it is a merge in which a row that lands deletes nothing but its key's earlier version."""
        mode, name = table.mode, table.root["name"]
        if not (self._can_copy(table) and mode.strategy == "delete-insert" and mode.deletes == "versions"):
            return False
        return name in self._package.files and not (loads[0].swaps or loads[0].keeps_others)

    def _has_only_new_keys(self, table: StagedTable) -> bool:
        """Stage the keys alone, to learn whether the table has none of them, as is usual in a backfill."""
        name, key = table.root["name"], table.mode.key
        if not set(self._migration.unchanged_columns(name) or ()).issuperset(key):
            return False
        files = self._package.files[name]
        keys = aliased(self._stage_columns(table, key, files), "s")
        ((new,),) = self._adapter.run(select([count_rows()], keys, not_(table.has_key())))
        return bool(new == Copy(name, files).rows)

    def _skipping(self, table: StagedTable) -> Skipping:
        name = table.root["name"]
        return Skipping(table, self._loads[name], self._covering(name), self._package.schema.name)

    def _covering(self, table: str) -> list[BackfillOrReplay]:
        return [each for each in self._covered if each.table in (None, table)]

    def _stage_files(self, table: StagedTable, each: Any, loads: Sequence[TableLoad]) -> Node:
        batches = read_batches(self._package.files[each["name"]])
        if each is not table.root:
            return self._transaction.stage(each, batches)
        incomplete = [scope for load in loads for scope in load.incomplete_scopes or ()]
        staged = {**each, "columns": each["columns"] | STAGING_COLUMNS}
        return self._transaction.stage(staged, with_staging_columns(batches, table.mode.merge_key, incomplete))

    def _stage_keys(self, deletion: Deletion) -> Node | None:
        if deletion.files or deletion.new_key:
            return None
        files = [self._package.folder / deletion.file]
        return self._stage_columns(self._unstaged(deletion.table), self._key_of(deletion), files)

    def _stage_columns(self, table: StagedTable, names: Sequence[str], files: Sequence[Path]) -> Node:
        columns = {name: table.root["columns"][name] for name in names}
        return self._transaction.stage({"name": table.root["name"], "columns": columns}, read_batches(files, names))

    def _key_of(self, deletion: Deletion) -> list[str]:
        return list(pq.read_schema(self._package.folder / deletion.file).names)

    def _deleting(self, deletion: Deletion, keys: Node | None, moment: datetime) -> list[Node]:
        table, sql = self._unstaged(deletion.table), self._sql
        if deletion.new_key:
            is_old = any_of(*(is_null(sql.column(name, "t")) for name in deletion.new_key))
            if self._package.schema.naming.normalize_path(DELETED_AT) in table.root["columns"]:
                is_old = all_of(is_old, is_null(sql.own(DELETED_AT, "t")))
            return list(delete_with_children(table, is_old))
        if keys is None:
            return list(delete_with_children(table, sql.among(sql.own(FILE, "t"), deletion.files)))
        is_listed = exists(aliased(keys, "s"), sql.join_on(self._key_of(deletion), "t", "s"))
        if deletion.action == "mark":
            return [update(table.live(), [(sql.own(DELETED_AT), sql.value(moment))], is_listed)]
        if any(load.keeps_others for load in self._loads.get(deletion.table, ())):
            is_listed = all_of(is_listed, is_own_row(self._adapter, self._package.schema.name, table.root))
        return list(delete_with_children(table, is_listed))

    def _dropped_columns(self, table: StagedTable) -> list[str]:
        """The columns that the source no longer has, whose values a row's next version keeps."""
        load = self._loads[table.root["name"]][0]
        if load.swaps or not table.mode.identity(load.cursor) or self._added[table.root["name"]] is None:
            return []
        return [name for name, column in table.root["columns"].items() if column.get(DROPPED)]

    def _keep_dropped_columns(self, table: StagedTable) -> None:
        if dropped := self._dropped_columns(table):
            sql, identity = self._sql, table.mode.identity(self._loads[table.root["name"]][0].cursor)
            assignments = [(sql.column(name), sql.column(name, "t")) for name in dropped]
            self._adapter.run(update(table.rows(), assignments, sql.join_on(identity, "t", "s"), table.live()))

    def _refuse_others_keys(self, table: StagedTable) -> None:
        is_others = not_(is_own_row(self._adapter, self._package.schema.name, table.root))
        pairs = select([count_rows()], table.rows(), is_others)
        ((clashes,),) = self._adapter.run(pairs.join(table.live(), on=self._sql.join_on(table.mode.key, "t", "s")))
        if clashes:
            raise OwnershipError(
                f"{clashes:,} row(s) for the shared table {table.root['name']!r} have the key "
                f"({', '.join(table.mode.key)}) of another source's row, and would overwrite it. Nothing was loaded. "
                "Add a column that tells the sources apart to primary_key, or give each its own table_name or dataset"
            )

    def _land_deleted_keys(self, table: StagedTable) -> None:
        """Unmark the skipped rows whose counterpart in the table this load deletes."""
        for deletion, keys in zip(self._package.deletions, self._keys, strict=True):
            if keys is not None and deletion.table == table.root["name"] and deletion.action != "mark":
                is_listed = exists(aliased(keys, "t"), self._sql.join_on(self._key_of(deletion), "t", "s"))
                is_skipped = all_of(self._sql.column(SKIPPED, "s"), is_listed)
                self._adapter.run(update(table.rows(), [(self._sql.column(SKIPPED), exp.null())], is_skipped))

    def _copy(self, table: StagedTable) -> int:
        """Copy a table's files straight in, and return their rows.

        The commit fails if the destination counts others.
        """
        root, steps = table.root["name"], self._transaction.steps
        copies = [Copy(each["name"], self._package.files.get(each["name"], ())) for each in table.chain]
        if empties_table(self._loads[root], table):
            steps += delete_with_children(table, exp.true())
        elif (keys := self._replaced_keys.get(root)) is not None:
            ((staged,),) = self._adapter.run(select([count_rows()], aliased(keys, "s")))
            if staged != copies[0].rows:
                raise RowCountError(f"staging took {staged:,} of the {copies[0].rows:,} key(s) for table {root!r}")
            is_replaced = exists(aliased(keys, "s"), self._sql.join_on(table.mode.key, "t", "s"))
            steps += delete_with_children(table, is_replaced)
        steps += [each for each in copies if each.rows]
        return copies[0].rows

    def _merge(self, table: StagedTable, load_timestamp: str | None) -> tuple[int, int]:
        """Returns how many rows land, and how many are skipped."""
        adapter, root = self._adapter, table.root
        loads, filtered = self._loads[root["name"]], 0
        if table.mode.source_filter:
            is_unwanted = not_(coalesce(verbatim(f"({table.mode.source_filter.format()})"), exp.false()))
            ((filtered,),) = adapter.run(select([count_rows()], table.rows(), is_unwanted))
            adapter.run(delete(table.rows(), is_unwanted))
        ignored = [adapter.client.schema.naming.normalize_path(load_timestamp)] if load_timestamp else []
        if ADOPTED in root and table.mode.deletes == "nothing":
            ignored += self._added[root["name"]] or ()  # such as a model's defaults, which adopted rows never had
        if loads[0].keeps_others and table.mode.has_versions:
            self._refuse_others_keys(table)
        self._keep_dropped_columns(table)
        if not empties_table(loads, table):
            self._skipping(table).apply(ignored)
            self._land_deleted_keys(table)
        skipped_rows = exp.Count(this=self._sql.column(SKIPPED, "s"))
        ((staged, skipped),) = adapter.run(select([count_rows(), skipped_rows], table.rows()))
        if staged > skipped or table.mode.needs_whole or loads[0].swaps:
            self._transaction.steps += Merge(table, loads, self._transaction.load).statements()
        return staged - skipped, skipped + filtered
