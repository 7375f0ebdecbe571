"""Decides which staged rows must not land, because the table has them or a newer version of them."""

from collections.abc import Collection, Sequence

from dlt.common.schema import utils
from sqlglot import exp

from dlt_ops_provider.destinations.apply.equal_rows import EqualRows
from dlt_ops_provider.destinations.apply.staged import StagedTable
from dlt_ops_provider.destinations.owners import is_own_row
from dlt_ops_provider.destinations.sql import (
    Node,
    aliased,
    all_of,
    any_of,
    coalesce,
    count_rows,
    derived,
    is_in,
    not_,
    select,
    verbatim,
)
from dlt_ops_provider.tables.load import BackfillOrReplay, TableLoad
from dlt_ops_provider.tables.own import FILE, FILES
from dlt_ops_provider.tables.write_mode import WriteMode


def may_repeat_rows(load: TableLoad, mode: WriteMode, covered: Sequence[BackfillOrReplay]) -> bool:
    """Whether the table may already have some of a load's rows. After an ordinary cursor, it rarely can."""
    bounds = load.extract_range
    if mode.keeps_history or load.swaps or load.rewritten:
        return False
    if mode.disposition == "replace":
        return bounds.is_replay and load.reads_again and not mode.key
    if bounds.window or load.reads_again or mode.skips_unchanged or (load.incomplete and not mode.key):
        return True
    is_behind_window = any(
        each.window and (bounds.resume is None or each.window.end > bounds.resume) for each in covered
    )
    return bool(bounds.cursor_path and (is_behind_window or bounds.behind_replay or mode.merge_key))


class Skipping:
    """Marks one top-level table's staged rows. It reads under the source's lock, so runs can load in any order."""

    def __init__(
        self, table: StagedTable, loads: Sequence[TableLoad], covered: Sequence[BackfillOrReplay], schema_name: str
    ) -> None:
        """`covered` are the windows and replays that have loaded this table."""
        self._table, self._loads, self._covered, self._schema_name = table, loads, covered, schema_name
        self._adapter, self._sql, self._mode = table.adapter, table.adapter.sql, table.mode

    def may_skip_versions(self) -> bool:
        """For a table that is merged by its key. It is known before any row is staged."""
        return any(
            load.revisited or may_repeat_rows(load, self._mode, self._covered) or self._newer_versions(load)
            for load in self._loads
        )

    def apply(self, ignored: Collection[str]) -> None:
        """Mark the rows to skip. Two rows count as equal whatever they have in the `ignored` columns."""
        table, mode, sql = self._table, self._mode, self._sql
        same_key = sql.join_on(mode.key, "t", "s")
        repeating = [load for load in self._loads if may_repeat_rows(load, mode, self._covered)]
        if repeating:
            self._adapter.expect_many_rows()
        if mode.keeps_history:
            table.skip_joined(sql.join_on([mode.row_version or ""], "t", "s"), is_active(table))
            if mode.key and mode.dedup_sort:
                newer = self._newer_versions(self._loads[0])
                table.skip_joined(same_key, all_of(is_active(table), any_of(*newer)))
            return
        if self._loads[0].swaps:
            return
        if mode.strategy == "insert-only":
            table.skip_joined(same_key, exp.true())
            return
        if mode.has_versions and self._loads[0].extract_range.window and self._has_only_new_keys():
            return
        newer = [condition for load in self._loads for condition in self._newer_versions(load)]
        if mode.has_versions and newer:
            table.skip_joined(same_key, any_of(*newer))
        if mode.merge_key and not mode.key and self._loads[0].extract_range.window:
            # Without a key, a merge key's rows are one version, and a later run has loaded a newer one.
            table.skip_joined(sql.join_on(mode.merge_key, "t", "s"), self._was_read_later())
            table.keep_skipped_scopes()
        for identity in {mode.identity(load.cursor) for load in repeating}:
            if mode.skips_unchanged and mode.row_version:
                table.skip_joined(sql.join_on([*mode.key, mode.row_version], "t", "s"), exp.true())
            elif identity and mode.deletes == "nothing":
                table.skip_joined(sql.join_on(identity, "t", "s"), self._is_ours())
            else:
                EqualRows(table, ignored, self._is_ours()).skip()

    def _has_only_new_keys(self) -> bool:
        """Whether the table has none of the staged keys, as is usual in a backfill.

        Not asked where scans are billed.
        """
        if self._adapter.bills_scans:
            return False
        ((known,),) = self._adapter.run(select([count_rows()], self._table.rows(), self._table.has_key()))
        return not known

    def _newer_versions(self, load: TableLoad) -> list[Node]:
        """The conditions under which the table's row is a newer version than the staged one with its key.

        They are the order of `Version`, in SQL: `dedup_sort` or else the cursor, and then the order of arrival.
        """
        bounds, mode, conditions = load.extract_range, self._mode, []
        if mode.dedup_sort and mode.dedup_sort[0] in self._table.root["columns"]:
            column, order = mode.dedup_sort
            conditions.append(self._is_greater(load, column, *("ts" if order == "desc" else "st")))
        elif load.cursor and bounds.window:
            conditions.append(self._is_greater(load, load.cursor, "t", "s"))
            conditions.append(all_of(self._sql.join_on([load.cursor], "t", "s"), self._was_read_later()))
        elif load.cursor:
            # An ordinary run reads the source as it is now, even where a cursor value was corrected to an earlier one.
            # Only a window or a replay can have gone ahead of it.
            ahead = [each for each in self._covered if each.window or bounds.behind_replay]
            if ahead and not bounds.is_replay:
                conditions.append(all_of(self._loaded_by(ahead), self._is_greater(load, load.cursor, "t", "s")))
        elif bounds.window:
            conditions.append(self._may_be_later_than_window(load))
        if load.revisited:
            conditions.append(self._is_from_later_file(load))
        if load.rewritten:  # those rows are about to be removed
            stays = not_(self._sql.among(coalesce(self._sql.own(FILE, "t"), self._sql.value("")), load.rewritten))
            conditions = [all_of(stays, each) for each in conditions]
        return conditions

    def _is_greater(self, load: TableLoad, column: str, first: str, second: str) -> Node:
        """Text is compared as what it stands for, as the cursor compares it."""
        adapter, sql = self._adapter, self._sql
        left, right = sql.column(column, first), sql.column(column, second)
        if self._table.root["columns"][column]["data_type"] != "text":
            return left > right
        if load.extract_range.unit and column == load.cursor:
            left, right = (verbatim(f"CAST({sql.text(each)} AS {adapter.decimal_type})") for each in (left, right))
            return exp.GT(this=left, expression=right)
        if load.version_is_digits:
            lengths = exp.Length(this=left), exp.Length(this=right)
            return any_of(lengths[0] > lengths[1], all_of(lengths[0].eq(lengths[1]), left > right))
        instants = [verbatim(adapter.instant(sql.text(each))) for each in (left, right)]
        return coalesce(exp.GT(this=instants[0], expression=instants[1]), left > right)

    def _may_be_later_than_window(self, load: TableLoad) -> Node:
        """The rows of a transformer may lack the cursor's column, and then only their loads tell their age."""
        window, resume = load.extract_range.window, load.extract_range.resume
        assert window
        windows = [each for each in self._covered if each.window]
        if load.extract_range.has_started and resume and resume < window.start and not load.is_overtaken:
            # No ordinary run has read as far as this window.
            return self._loaded_by([each for each in self._covered if not each.ends_by(window.end)])
        return not_(self._loaded_by([each for each in windows if each.ends_by(window.end)]))

    def _is_from_later_file(self, load: TableLoad) -> Node:
        """A file that is read again does not overwrite the versions that later files have brought."""
        sql, table = self._sql, self._table
        ranks = select(
            [exp.alias_(sql.own("name"), "file_name"), exp.alias_(sql.own("rank"), "file_rank")],
            sql.own_table(FILES),
            sql.equal({"memory": load.memory}),
        )
        is_later = derived("file_rank", "theirs") > derived("file_rank", "ours")
        beaten = select([table.number()], table.rows(), sql.among(sql.own(FILE, "s"), load.revisited), is_later)
        beaten = beaten.join(table.live(), on=sql.join_on(self._mode.key, "t", "s"))
        for alias, side in (("ours", "s"), ("theirs", "t")):
            beaten = beaten.join(aliased(ranks, alias), on=derived("file_name", alias).eq(sql.own(FILE, side)))
        if self._mode.dedup_sort and self._mode.dedup_sort[0] in table.root["columns"]:
            beaten = beaten.where(sql.join_on([self._mode.dedup_sort[0]], "t", "s"))
        return is_in(table.number(), beaten)

    def _was_read_later(self) -> Node:
        """Whether the table's row was read from the source after the staged one, by a run that overtook a window."""
        is_replayed = self._loaded_by([each for each in self._covered if not each.window])
        return all_of(self._table.load_id() > self._sql.own("_dlt_load_id", "s"), not_(is_replayed))

    def _loaded_by(self, loads: Sequence[BackfillOrReplay]) -> Node:
        return self._sql.among(self._table.load_id(), sorted({each.load_id for each in loads}))

    def _is_ours(self) -> Node:
        """The condition that the table's row is this source's own. An equal row of another source is another row."""
        if self._mode.deletes != "nothing":
            return exp.true()
        return is_own_row(self._adapter, self._schema_name, self._table.root)


def is_active(table: StagedTable) -> Node:
    """Under scd2, whether the table's row is a current one."""
    sql = table.adapter.sql
    valid_to = sql.column(utils.get_validity_column_names(table.root)[1] or "", "t")
    if forever := utils.get_active_record_timestamp(table.root):
        return valid_to.eq(sql.value(forever))
    return valid_to.is_(exp.null())
