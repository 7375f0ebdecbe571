"""Keeps a table's copy equal to its source. Once the cursor has read what is new, it compares, repairs and deletes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, Literal

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from sqlglot import exp

from dlt_ops_provider.checks.builtin import MinRows
from dlt_ops_provider.checks.comparison import Comparison
from dlt_ops_provider.checks.findings import Finding
from dlt_ops_provider.checks.policy import Policy
from dlt_ops_provider.checks.violations import Quote, Violation
from dlt_ops_provider.destinations.owners import is_own_row, other_source_in
from dlt_ops_provider.destinations.sql import all_of, is_null, not_
from dlt_ops_provider.rows.cursor.filter import cursor_column
from dlt_ops_provider.rows.identity import stored_key
from dlt_ops_provider.rows.pipe.read import ColumnBatch
from dlt_ops_provider.rows.pipe.step import RowStep
from dlt_ops_provider.rows.quarantine.superseding import OpenRows
from dlt_ops_provider.sources.database.compare import pace
from dlt_ops_provider.sources.database.compare.comparer import Comparer
from dlt_ops_provider.sources.database.compare.diff import Diff, Example, Excused, Layout
from dlt_ops_provider.sources.database.compare.pace import Compared
from dlt_ops_provider.sources.database.compare.sides import CopiedTable, SourceTable
from dlt_ops_provider.sources.reader import Conclusion, Destination
from dlt_ops_provider.store.ledger import COMPARE, COMPARE_RANGE
from dlt_ops_provider.store.quarantine import RowState, Selection
from dlt_ops_provider.store.state import ReplicaState
from dlt_ops_provider.tables.load import Deletion
from dlt_ops_provider.tables.own import DELETED_AT

_MANY, _FEW_LEFT = 100, 0.1
"""A source looks emptied if it has none of the table's keys, or of so many keys less than this share."""
_COLUMNS_SHOWN = 4


@dataclass
class Replica:
    """One table, in one run. The destination is connected, and has an adapter."""

    step: RowStep
    source: SourceTable
    key: Sequence[str]
    deletes: str | None
    destination: Destination
    is_shared: bool
    conclusion: Conclusion
    """What it finds goes here."""
    stack: ExitStack
    has_new_window: Callable[[], bool]
    """Whether a backfill has loaded since the run began."""

    def report(self) -> None:
        """Compare the whole table, and change nothing."""
        self._conclude(pace.whole(self._comparer, ReplicaState()), fails=True)

    def apply_deletes(self) -> None:
        """For a table that this run has read whole, or whose values cannot be compared."""
        if self.key and (self.destination.compares or (self.deletes and self._schema.is_loaded)):
            keys = self._comparer.keys()
            keys.counts["missing"], deleted = 0, self._delete(keys, self.deletes)
            if self.destination.compares:
                self._conclude(Compared([keys], ends_a_round=True), deleted=deleted)
        if self.deletes:
            self._supersede_quarantined()

    def keep_equal(self, state: ReplicaState, before: ReplicaState, compare_rows: int | None, has_read: bool) -> None:
        """`state` is to be stored, and `before` was. `has_read` says whether the cursor's query has found a row."""
        cursor, is_asked = self.step.cursor, self.destination.compares == "repair"
        state.columns = list(self._layout.types)
        if self.destination.is_refresh or self.step.processor.mode.disposition == "replace":
            # The table keeps its rows while one is quarantined, and needs only that one's old version.
            if self.key and self.step.processor.missing.has_rejected and self._schema.is_loaded:
                self._delete(self._comparer.keys(), "remove", may_empty=self.step.processor.passed > 0)
            return
        if not (cursor and self.step.processor.extract_range.has_started):
            self.apply_deletes()
            return
        has_moved = before.address is not None and (before.address, before.storage) != (state.address, state.storage)
        lacks_last_row = compare_rows != 0 and not has_read and cursor.reads_last_again
        is_news = lacks_last_row and before.lacks_row_at != str(cursor.start)
        state.lacks_row_at = str(cursor.start) if lacks_last_row else None
        has_new_column = bool(before.columns) and not set(before.columns).issuperset(state.columns)
        if is_asked or has_moved or is_news or has_new_column:
            compared = pace.whole(self._comparer, state)
        else:
            compared = self._in_turn(state, compare_rows)
        keys = compared.diffs[0] if compared.is_whole else None
        if self.deletes and not keys:
            keys = self._comparer.keys()
            if self._lacks_old_rows(keys, compared):
                compared = pace.whole(self._comparer, state)
        if compared.is_whole and not (is_asked or self.deletes):
            diff = compared.diffs[0]
            is_elsewhere = before.address not in (None, state.address) and diff.repairable > 0
            signs = has_moved + is_news + bool(diff.cursor_went_back) + bool(diff.lost_since) + is_elsewhere
            if signs >= 2 and diff.counts["only_in_copy"]:
                self._refuse_mixture(diff)
                return
        has_other_columns = bool(before.columns) and set(before.columns) != set(state.columns)
        repaired = self._repair(compared.diffs, self._read_in_another_shape() if has_other_columns else [])
        deleted = self._delete(keys, self.deletes) if keys else 0
        if self.deletes:
            self._supersede_quarantined()
        if compared.diffs:
            self._conclude(compared, repaired=repaired, deleted=deleted)
        else:
            self._waiting_columns(only_reports=False)

    @cached_property
    def _schema(self) -> Any:
        return self.step.processor.target_table(None, None, columnar=True).table_schema

    @cached_property
    def _layout(self) -> Layout:
        """A column that waits to be accepted has no type yet, and is left out."""
        found = {name: self._schema.known_type(self._schema.names.of((name,))) for name in self.source.names}
        types, mode = {name: kind for name, kind in found.items() if kind}, self.step.processor.mode
        cursor = cursor_column(self.step.cursor.path) if self.step.cursor else None
        adapter, identity = self.destination.target.adapter, list(self.key)
        keeps_json = bool(adapter and adapter.keeps_json(self._schema.table))
        if cursor and cursor not in identity and not (self.key and mode.deletes != "nothing"):
            identity.append(cursor)
        identity, hashing, erased = identity or list(types), self.step.hashing, self.step.erased
        return Layout(types, list(self.key), identity, cursor, mode.has_versions, keeps_json, hashing, erased)

    @cached_property
    def _comparer(self) -> Comparer:
        copy, written = self._copy(marked=False), self.step.processor.package.writer.tables.get(self._schema.name)
        return Comparer(self.source, copy, self._layout, self._excused, written, self.stack)

    def _copy(self, *, marked: bool) -> CopiedTable:
        adapter, schema = self.destination.target.adapter, self._schema
        assert adapter
        is_present = exp.true()
        if schema.dataset.own(DELETED_AT) in schema.before:
            is_present = is_null(adapter.sql.own(DELETED_AT, "t"))
        is_ours = is_own_row(adapter, schema.dataset.schema.name, schema.table) if self.is_shared else None
        return CopiedTable(
            adapter,
            schema,
            all_of(not_(is_present) if marked else is_present, is_ours),
            self.destination.target.describe,
        )

    def _excused(self, rows: ColumnBatch) -> Excused:
        """A row is no difference if it is in quarantine, or if the cursor has yet to bring it or leaves it out."""
        known = self._quarantined.find(self.step.as_quarantined(rows))
        # A replay has loaded a repaired row with other values, and with another key if it had none.
        has_key = pc.is_valid(self._row_ids(rows)).to_pylist() if known and self.key else [True] * len(rows)
        may_lack = {at for at, found in known.items() if not (has_key[at] and all(row.is_repaired for row in found))}
        may_differ = set(known)
        if self.step.cursor and (self.step.processor.extract_range.has_started or self._schema.is_loaded):
            unread = set(range(len(rows))) - self.step.passed_by_cursor(rows)
            may_lack |= unread
            if self._layout.merges:  # an append would skip a row whose key and cursor value it has
                may_differ |= unread
        return Excused(may_lack, may_differ)

    @cached_property
    def _quarantined(self) -> Any:
        return self.step.processor.package.quarantine_index.of(self.step.resource.name, None)

    def _in_turn(self, state: ReplicaState, compare_rows: int | None) -> Compared:
        assert self.step.cursor
        comparer, start = self._comparer, self.step.cursor.start
        if compare_rows != 0:
            return pace.next_rows(comparer, state, compare_rows, start)
        if comparer.copy.is_empty():
            return pace.whole(comparer, state)
        return pace.newest_rows(comparer, start) if self.deletes else Compared()

    def _lacks_old_rows(self, keys: Diff, compared: Compared) -> bool:
        """Whether more keys are missing, among those that the cursor has passed, than the run has found by now."""
        assert self.step.cursor
        assert self.destination.store
        discarded = Selection(self.step.resource.name, state=RowState.DISCARDED)
        ids = [each for (each,) in self.destination.store.quarantine.distinct(discarded, "row_id")]
        lacking, quarantined = 0, pa.array([*ids, *self._open_rows["row_id"].to_pylist()], pa.string())
        for rows in keys.rows_to_repair():
            old = rows.take(sorted(self.step.cursor.before_start(rows)))
            lacking += pc.sum(pc.invert(pc.is_in(self._row_ids(old), quarantined))).as_py() or 0
        return lacking > sum(diff.counts["missing"] for diff in compared.diffs)

    def _read_in_another_shape(self) -> list[list[Any]]:
        """The cursor values of this run's rows, where nothing else tells that those at its start have come again."""
        writer, cursor = self.step.processor.package.writer.tables.get(self._schema.name), self.step.cursor
        if self.key or not (writer and writer.rows and cursor) or cursor.boundary.has_met_any:
            return []
        return [[writer.read([self._schema.names.of((cursor.column,))]).column(0).unique()]]

    def _repair(self, diffs: Sequence[Diff], also_replaced: list[list[Any]]) -> int:
        """Send the rows through the gate. Those that pass take the place of the table's rows with their identity."""
        if not (also_replaced or any(diff.repairable for diff in diffs)) or self._refuses_others_rows(policy="warn"):
            return 0
        identity = self._layout.identity
        passed = (self.step.repair(rows) for diff in diffs for rows in diff.rows_to_repair())
        self._add_deletion("replace", identity, chain(also_replaced, (self._stored(rows, identity) for rows in passed)))
        return sum(diff.repairable for diff in diffs)

    def _delete(self, keys: Diff, action: Any, *, may_empty: bool = False) -> int:
        """`keys` is of the whole table."""
        gone, present = keys.counts["only_in_copy"], keys.copy_rows
        if not action or ((gone or self.is_shared) and self._refuses_others_rows(policy="fail")):
            return 0
        checks = (each.check for each in self.step.processor.engine.assertions)
        may_empty |= any(isinstance(check, MinRows) and check.value == 0 for check in checks)
        if gone and not may_empty and present - gone <= (_FEW_LEFT * present if present >= _MANY else 0):
            self._add_finding(
                "deletes",
                f"the source has only {present - gone:,} of the {present:,} keys in table {self._schema.name!r}, so it "
                "looks emptied, and nothing is deleted; set min_rows_per_load = 0 if it may be emptied",
            )
            return 0
        if gone and self.has_new_window():
            return 0  # its rows can be newer than this run's view of the source, so the next run decides
        if action == "mark" and not self._schema.known_type(marker := self._schema.dataset.own(DELETED_AT)):
            self._schema.add(marker, {"data_type": "timestamp", "nullable": True})  # a contract's model lacks it
        batches: list[Iterable[Sequence[Any]]] = [keys.keys_only_in_copy()]
        if action == "remove" and self._schema.dataset.own(DELETED_AT) in self._schema.before:
            marked = self._copy(marked=True).read(self.key)
            batches.append(self._stored(ColumnBatch(rows), self.key) for rows in marked)
        self._add_deletion(action, self.key, chain(*batches))
        return gone

    def _supersede_quarantined(self) -> None:
        """Close the open rows whose key the source no longer has."""
        left = self._open_rows.filter(self._open_rows["row_id"].is_valid())
        if len(left):
            for rows in self.source.read(self.source.select(self.key)):
                left = left.filter(pc.invert(pc.is_in(left["row_id"], self._row_ids(ColumnBatch(rows)))))
            self.conclusion.superseded[self.step.resource.name] = left["row_key"].to_pylist()

    @cached_property
    def _identity(self) -> Any:
        return self.step.processor.quarantine.identity(self.step.processor.mode, self._schema)

    @cached_property
    def _open_rows(self) -> Any:
        assert self.destination.store
        name = self.step.resource.name
        open_rows = OpenRows(self.destination.store.quarantine, name, None, self._identity)
        if name not in self.step.processor.package.quarantine_index.resources:
            return open_rows.none()
        return pa.concat_tables([open_rows.fetch(), open_rows.identify_anew(self._schema.known_type)])

    def _row_ids(self, rows: Any) -> Any:
        by_stored_name = {self._schema.names.of((name,)): name for name in self.key}
        rows = self.step.hashing.hashed(rows)
        return stored_key(self._stored(rows, [by_stored_name[name] for name in self._identity.key]))

    def _stored(self, rows: Any, names: Sequence[str]) -> list[Any]:
        return [self._layout.stored(name, rows.columns[name]).array for name in names]

    def _add_deletion(self, action: Any, names: Sequence[str], batches: Iterable[Sequence[Any]]) -> None:
        deletion = Deletion(resource=self.step.resource.name, table=self._schema.name, action=action)
        shape = pa.schema({self._schema.names.of((name,)): self._layout.types[name].arrow for name in names})
        file = self.step.processor.package.folder / deletion.file
        with pq.ParquetWriter(file, shape) as writer:
            for columns in batches:
                writer.write_table(keys := pa.table(list(columns), schema=shape))
                deletion.rows += len(keys)
        if deletion.rows and self._schema.is_loaded:
            self.conclusion.deletions.append(deletion)
        else:
            file.unlink()

    def _refuses_others_rows(self, *, policy: Literal["fail", "warn"]) -> bool:
        """Rows of a table in `shared_tables` are told apart for a repair. No source deletes beside another."""
        adapter, table = self.destination.target.adapter, self._schema.name
        assert adapter
        if policy == "warn" and self.is_shared:
            return False
        if not (other := other_source_in(adapter, self._schema.dataset.schema, table)):
            return False
        if policy == "fail":
            self._add_finding(
                "deletes", f"table {table!r} holds rows of source {other!r}, which would pass for deleted"
            )
        else:
            words = f"table {table!r} holds rows of source {other!r}; name it in shared_tables to have it repaired"
            self._add_finding("repair", words, policy)
        return True

    def _refuse_mixture(self, diff: Diff) -> None:
        name, resource = self.step.processor.package.source.name, self.step.resource.name
        self._add_finding(
            "same_source",
            f"the source of table {self._schema.name!r} looks like another database or an older backup, and lacks "
            f"{diff.counts['only_in_copy']:,} row(s) of the copy. Nothing was loaded. To make the copy the same, run "
            f"`dlt-ops pipeline run -s {name} -r {resource} --full-refresh`; to keep those rows, "
            f"`dlt-ops pipeline compare -s {name} -r {resource} --repair`",
        )

    def _add_finding(self, check: str, words: str, on_failure: Literal["fail", "warn"] = "fail") -> None:
        finding = Finding(resource=self.step.resource.name, check=check, rows_failed=None)
        changes = {"violations": [Violation((words,))], "policy": Policy(on_failure=on_failure)}
        self.conclusion.findings.append(finding.model_copy(update=changes))

    def _conclude(self, compared: Compared, *, fails: bool = False, repaired: int = 0, deleted: int = 0) -> None:
        """An ordinary run says nothing of the rows that are only in the copy, as they are meant to stay or to go."""
        diffs, is_asked = compared.diffs, bool(self.destination.compares)
        found = Comparison(table=self._schema.name, repaired=repaired, deleted=deleted)
        found.rows, found.lacking_columns = (
            sum(diff.source_rows for diff in diffs),
            self._waiting_columns(only_reports=fails),
        )
        found.missing, found.changed, found.only_in_copy = (
            sum(diff.counts[kind] for diff in diffs) for kind in ("missing", "changed", "only_in_copy")
        )
        failed = found.missing + found.changed
        if is_asked:
            failed = found.differences or len(found.lacking_columns)
        if failed:
            found.examples = [self._described(each) for diff in diffs for each in diff.examples()]
        self.conclusion.findings.append(
            Finding(
                resource=self.step.resource.name,
                check=COMPARE if compared.ends_a_round else COMPARE_RANGE,
                policy=Policy(on_failure="fail" if fails else "warn"),
                rows_checked=found.rows,
                rows_failed=failed,
                violations=[Violation((str(found),)), *found.examples] if found.differences or failed else [],
                comparison=found,
            )
        )

    def _waiting_columns(self, *, only_reports: bool) -> list[str]:
        """The new columns that have values, in a frozen table. One such row goes to the gate, which says so."""
        if self.step.processor.target_table(None, None, columnar=True).contract["columns"] != "freeze":
            return []
        waiting: list[str] = []
        for name in [name for name in self.source.names if name not in self._layout.types]:
            query = self.source.select(self.source.names, self.source.table.c[name].is_not(None)).limit(1)
            for rows in list(map(ColumnBatch, self.source.read(query))):
                if not (waiting or only_reports or self.step.processor.rejected or self._excused(rows).may_lack):
                    self.step.repair(rows)
                waiting.append(name)
        return waiting

    def _described(self, example: Example) -> Violation:
        """As in `id=7 has changed in total`."""
        parts = list(_quoted(example.identity))
        what = {"missing": "is missing", "changed": "has changed", "only_in_copy": "is only in the copy"}[example.kind]
        columns = f" in {', '.join(example.columns)}" if example.columns else ""
        return Violation((*parts, f" {what}{columns}")).masked(self.step.processor.engine.sensitive)


def _quoted(values: dict[str, Any]) -> Iterator[str | Quote]:
    for at, (name, value) in enumerate(list(values.items())[:_COLUMNS_SHOWN]):
        yield f", {name}=" if at else f"{name}="
        yield Quote.of(name, value)
