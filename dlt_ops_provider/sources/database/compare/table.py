"""A table as one run compares it: its two sides, the rows that are excused, and where the results go."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from sqlglot import exp

from dlt_ops_provider.checks.findings import Finding
from dlt_ops_provider.checks.policy import Policy
from dlt_ops_provider.checks.violations import Violation
from dlt_ops_provider.destinations.owners import is_own_row, other_source_in
from dlt_ops_provider.destinations.sql import all_of, is_null, not_
from dlt_ops_provider.rows.cursor.bounds import cursor_column
from dlt_ops_provider.rows.identity import stored_key
from dlt_ops_provider.rows.pipe.read import ColumnBatch
from dlt_ops_provider.rows.pipe.step import RowStep
from dlt_ops_provider.rows.quarantine.superseding import OpenRows
from dlt_ops_provider.sources.database.compare.comparer import Comparer
from dlt_ops_provider.sources.database.compare.diff import Excused, Layout
from dlt_ops_provider.sources.database.compare.sides import CopiedTable, SourceTable
from dlt_ops_provider.sources.reader import Conclusion, Destination
from dlt_ops_provider.tables.load import Deletion
from dlt_ops_provider.tables.own import DELETED_AT


@dataclass
class ComparedTable:
    """One table, in one run. The destination is connected, and has an adapter."""

    step: RowStep
    source: SourceTable
    key: Sequence[str]
    deletes: str | None
    destination: Destination
    is_shared: bool
    conclusion: Conclusion
    """Takes the findings and the deletions."""
    stack: ExitStack
    has_new_window: Callable[[], bool]
    """Whether a backfill has loaded since the run began."""

    @cached_property
    def schema(self) -> Any:
        return self.step.processor.target_table(None, None, columnar=True).table_schema

    @cached_property
    def layout(self) -> Layout:
        """The columns to compare. One that waits to be accepted has no type yet, and is left out."""
        found = {name: self.schema.known_type(self.schema.names.of((name,))) for name in self.source.names}
        types, mode = {name: kind for name, kind in found.items() if kind}, self.step.processor.mode
        cursor = cursor_column(self.step.cursor.path) if self.step.cursor else None
        adapter, identity = self.destination.target.adapter, list(self.key)
        keeps_json = bool(adapter and adapter.keeps_json(self.schema.table))
        if cursor and cursor not in identity and not (self.key and mode.deletes != "nothing"):
            identity.append(cursor)
        identity, hashing, erased = identity or list(types), self.step.hashing, self.step.erased
        return Layout(types, list(self.key), identity, cursor, mode.has_versions, keeps_json, hashing, erased)

    @cached_property
    def comparer(self) -> Comparer:
        copy, written = self.copy(marked=False), self.step.processor.package.writer.tables.get(self.schema.name)
        compares_keys = bool(self.deletes and self.step.cursor)
        return Comparer(self.source, copy, self.layout, self.excused, written, compares_keys, self.stack)

    def copy(self, *, marked: bool) -> CopiedTable:
        adapter, schema = self.destination.target.adapter, self.schema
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

    def excused(self, rows: ColumnBatch) -> Excused:
        """The rows that may differ without fault: quarantined, not yet reached by the cursor, or outside its range."""
        known = self._quarantined.find(self.step.as_quarantined(rows))
        # A replay has loaded a repaired row with other values, and with another key if it had none.
        has_key = pc.is_valid(self.row_ids(rows)).to_pylist() if known and self.key else [True] * len(rows)
        may_lack = {at for at, found in known.items() if not (has_key[at] and all(row.is_repaired for row in found))}
        may_differ = set(known)
        if self.step.cursor and (self.step.processor.extract_range.has_started or self.schema.is_loaded):
            unread = set(range(len(rows))) - self.step.passed_by_cursor(rows)
            may_lack |= unread
            if self.layout.merges:  # an append would skip a row whose key and cursor value it has
                may_differ |= unread
        return Excused(may_lack, may_differ)

    @cached_property
    def open_rows(self) -> Any:
        if not self.destination.store:  # a dry run, before the destination exists
            return OpenRows.none()
        name = self.step.resource.name
        open_rows = OpenRows(self.destination.store.quarantine, name, None, self._identity)
        if name not in self.step.processor.package.quarantine_index.resources:
            return open_rows.none()
        return pa.concat_tables([open_rows.fetch(), open_rows.identify_anew(self.schema.known_type)])

    def row_ids(self, rows: Any) -> Any:
        by_stored_name = {self.schema.names.of((name,)): name for name in self.key}
        rows = self.step.hashing.hashed(rows)
        return stored_key(self.stored(rows, [by_stored_name[name] for name in self._identity.key]))

    def stored(self, rows: Any, names: Sequence[str]) -> list[Any]:
        return [self.layout.stored(name, rows.columns[name]).array for name in names]

    def add_deletion(self, action: Any, names: Sequence[str], batches: Iterable[Sequence[Any]]) -> None:
        deletion = Deletion(resource=self.step.resource.name, table=self.schema.name, action=action)
        shape = pa.schema({self.schema.names.of((name,)): self.layout.types[name].arrow for name in names})
        file = self.step.processor.package.folder / deletion.file
        with pq.ParquetWriter(file, shape) as writer:
            for columns in batches:
                writer.write_table(keys := pa.table(list(columns), schema=shape))
                deletion.rows += len(keys)
        if deletion.rows and self.schema.is_loaded:
            self.conclusion.deletions.append(deletion)
        else:
            file.unlink()

    def add_finding(self, check: str, words: str, on_failure: Literal["fail", "warn"] = "fail") -> None:
        finding = Finding(resource=self.step.resource.name, check=check, rows_failed=None)
        changes = {"violations": [Violation((words,))], "policy": Policy(on_failure=on_failure)}
        self.conclusion.findings.append(finding.model_copy(update=changes))

    def other_source(self) -> str | None:
        """Another source whose rows are in the copy, if any."""
        assert self.destination.target.adapter
        return other_source_in(self.destination.target.adapter, self.schema.dataset.schema, self.schema.name)

    @cached_property
    def _quarantined(self) -> Any:
        return self.step.processor.package.quarantine_index.of(self.step.resource.name, None)

    @cached_property
    def _identity(self) -> Any:
        return self.step.processor.quarantine.identity(self.step.processor.mode, self.schema)
