"""One extract of a captured source: get the slot ready, take the snapshot, read the log, and land each table."""

import hashlib
import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import dlt
import pyarrow as pa
import sqlalchemy as sa

from dlt_ops_provider.errors import SourceError
from dlt_ops_provider.project.settings import ResourceHints
from dlt_ops_provider.sources.database.capture import landing
from dlt_ops_provider.sources.database.capture.changed_rows import changed_rows
from dlt_ops_provider.sources.database.capture.decoding.changes import Changes
from dlt_ops_provider.sources.database.capture.decoding.log import LogReader
from dlt_ops_provider.sources.database.capture.decoding.peek import peek
from dlt_ops_provider.sources.database.capture.deleting import DeletedKeys
from dlt_ops_provider.sources.database.capture.upstream import transactions
from dlt_ops_provider.sources.database.capture.upstream.positions import LogStatus, stored_positions
from dlt_ops_provider.sources.database.capture.upstream.publication import Publication
from dlt_ops_provider.sources.database.capture.upstream.slot import Slot
from dlt_ops_provider.sources.database.capture.upstream.tables import Table, describe
from dlt_ops_provider.sources.database.capture.upstream.transactions import Visible
from dlt_ops_provider.sources.database.columns import column_for
from dlt_ops_provider.sources.database.compare import replica
from dlt_ops_provider.sources.database.compare.sides import SourceTable
from dlt_ops_provider.sources.database.compare.table import ComparedTable
from dlt_ops_provider.sources.database.snapshot import Snapshot
from dlt_ops_provider.sources.reader import Destination
from dlt_ops_provider.store.state import LogPosition, ReplicaState, ResourceState

log = logging.getLogger(__name__)

_HAS_OTHER_FILE = """
SELECT EXISTS (
    SELECT FROM pg_class
    WHERE oid = ANY(CAST(:oids AS oid[])) AND relfilenode <> coalesce(pg_relation_filenode(oid), 0)
)"""


@dataclass
class Captured:
    """A table that the run reads."""

    source: SourceTable
    key: list[str]
    hints: ResourceHints
    is_read_whole: bool
    """For its first load, and a full refresh."""


class Capture:
    def __init__(
        self,
        slot: Slot,
        published: Mapping[str, Table],
        tables: Mapping[str, Captured],
        snapshot: Snapshot,
        destination: Destination,
        folder: Path,
    ) -> None:
        """`published` are all of the source's captured tables, and `tables` those of this run.

        It gets the slot ready and takes the snapshot. The log is read later, when the destination is free.
        """
        self._slot, self._snapshot, self._destination, self._folder = slot, snapshot, destination, folder
        self.tables, self._published = tables, published
        self._base_load_id = destination.target.state_id() if destination.compares == "report" else None
        self._positions = {name: at for name, at in stored_positions(destination.state).items() if name in published}
        self._status = LogStatus.read(slot)
        self._gaps = {name: gap for name, at in self._positions.items() if (gap := self._status.gap(at))}
        if destination.may_load:
            self._prepare()
        else:
            self._members = Publication(slot).members()

        self._visible = Visible(snapshot.rows(sa.text("SELECT CAST(pg_current_snapshot() AS text)"))[0][0])
        self._end = transactions.flushed_position(slot.server)
        schema = next((table.source.table.schema for table in tables.values()), None)
        self._described = describe(snapshot.rows, schema, list(tables))
        if gone := tables.keys() - self._described.keys():
            raise SourceError(f"table {min(gone)!r} was dropped as the run began; run again")
        self._changes = {name: self._expect_changes(name) for name in tables if self._log_serves(name)}
        self._next_lsn: int | None = None

    def finish(self, table: ComparedTable, state: ReplicaState, before: ReplicaState) -> None:
        """Give the step a table's rows and the load its deletions, and note the position that they bring it to."""
        name, compare_rows = table.step.resource.name, self._slot.config.settings.compare_rows
        next_lsn, changes = self.read_log(), self._changes.get(name)
        state.columns = list(table.layout.types)
        table.has_new_window = lambda: False  # it is another table's, and a delete that is put off never comes again
        if table.step.room is not None and self.tables[name].is_read_whole:
            return
        if self.tables[name].is_read_whole:
            replica.keep_equal(table, state, before, compare_rows, has_read=True)
        elif changes and changes.is_readable and set(before.columns) == set(state.columns) >= set(table.key):
            described = self._described[name]
            is_filtered = bool(self.tables[name].hints.where or described.root.is_restricted)
            deleted = DeletedKeys(table, self._folder, is_filtered=is_filtered)
            landing.by_changes(table, changed_rows(table, described, changes), deleted, state)
        elif not set(state.columns) >= set(table.key) or table.comparer.copy.rows_without(table.key):
            log.info("%s has a key that its copy lacks, so all of it is loaded anew", name)
            landing.by_new_key(table)
        else:
            self._say_why_compared(table)
            landing.by_comparing(table, state)
        self._refuse_if_rewritten(name)
        if self._destination.may_load:
            with ResourceState.edit(dlt.current.resource_state(name)) as stored:
                stored.log = self._position(name, next_lsn)

    def report(self, table: ComparedTable) -> None:
        """Compare a table, and load nothing."""
        name = table.step.resource.name
        self.read_log()
        if (changes := self._changes.get(name)) and changes.is_readable:
            table = landing.without_changes(table, changed_rows(table, self._described[name], changes))
        replica.report(table)
        self._refuse_if_rewritten(name)
        differs = table.conclusion.findings[-1].outcome == "fail"
        if differs and self._destination.target.state_id() != self._base_load_id:
            raise SourceError("a run has loaded since the comparison began, so the copy is ahead of it; compare again")

    def read_log(self) -> int:
        """Once for all tables. Returns the LSN from which the next run reads."""
        if self._next_lsn is None:
            self._next_lsn = self._read_log()
        return self._next_lsn

    def _read_log(self) -> int:
        if not (self._destination.may_load or self._changes):
            return self._end
        by_oid = {self._described[name].root.oid: changes for name, changes in self._changes.items()}
        reader = LogReader(by_oid, self._visible, self._end)

        def read() -> None:
            for messages in peek(self._slot, self._end):
                reader.read(messages)

        with ThreadPoolExecutor(1) as pool:
            pool.submit(
                pa.array, []
            )  # Arrow's first array imports pandas, and the server's decoding leaves time for it
            self._slot.when_free(read)
        status = LogStatus.read(self._slot)
        has_moved = self._destination.may_load and status.slot_lsn != self._status.slot_lsn
        if has_moved or any(status.gap(self._positions[name]) for name in self._changes):
            raise SourceError(f"replication slot {self._slot.name} was moved while this run read it; run again")
        return reader.next_lsn

    def _prepare(self) -> None:
        """Have the log hold every change that the snapshot will not see."""
        slot, publication = self._slot, Publication(self._slot)
        publication.publish(self._published.values())  # a slot cannot read what precedes its publication
        if not self._status.release(self._positions):
            slot.drop()
            log.info("Creating slot %s, which waits for the server's open writing transactions to end", slot.name)
            slot.create()
        self._status, self._members = LogStatus.read(slot), publication.members()
        for name in self.tables:
            if not self._has_been_published(name):
                oids = [relation.oid for relation in self._published[name].relations]
                transactions.wait_for_writers(slot.server, name, oids)

    def _has_been_published(self, name: str) -> bool:
        """Whether the slot has all changes since the table's position."""
        position, member = self._positions.get(name), self._members.get(self._published[name].in_sql)
        return bool(position and member and name not in self._gaps and position.published_as == member.version)

    def _log_serves(self, name: str) -> bool:
        if self.tables[name].is_read_whole or not self._has_been_published(name):
            return False
        return self._positions[name].definition == self._definition(name)

    def _expect_changes(self, name: str) -> Changes:
        """The log has no generated column, knows no filter, and spells an array otherwise than JSON does."""
        table, described = self.tables[name], self._described[name]
        kinds = (column_for(column.type, "postgresql").stored for column in table.source.table.columns)
        has_only_keys = (
            described.generated.intersection(table.source.names)
            or any(isinstance(kind, sa.ARRAY) for kind in kinds)
            or table.hints.where
            or described.root.is_restricted
            or described.has_deferrable_key
        )
        names = None if has_only_keys else table.source.names
        return Changes(table.key, names, Visible(self._positions[name].snapshot), self._folder)

    def _definition(self, name: str) -> str:
        table = self.tables[name]
        selected = [(each.name, column_for(each.type, "postgresql").data_type) for each in table.source.table.columns]
        settings = table.hints.where, table.hints.deletes, sorted(table.hints.exclude_columns)
        whole = self._described[name].definition, selected, table.key, settings
        return hashlib.sha256(repr(whole).encode()).hexdigest()[:32]

    def _position(self, name: str, lsn: int) -> LogPosition:
        member = self._members.get(self._published[name].in_sql)
        if not member:
            raise SourceError(f"table {name!r} is not in publication {Publication(self._slot).name!r}; run again")
        return LogPosition(
            lsn=lsn,
            snapshot=self._visible.text,
            database=self._status.database,
            server_started_at=self._status.started_at,
            publication=self._status.publication,
            published_as=member.version,
            definition=self._definition(name),
        )

    def _say_why_compared(self, table: ComparedTable) -> None:
        name = table.step.resource.name
        if name in self._gaps:
            table.add_finding("capture", f"{self._gaps[name]}, so the whole table was compared and mended", "warn")
        elif name in self._positions:
            log.info("%s has been truncated, altered or published anew, so all of it is compared", name)
        else:
            log.info("%s is captured from now on, so all of it is compared", name)

    def _refuse_if_rewritten(self, name: str) -> None:
        """Such a table looks empty to an older snapshot. A lock against that would hold up the application."""
        oids = [relation.oid for relation in self._described[name].relations]
        if self._snapshot.rows(sa.text(_HAS_OTHER_FILE).bindparams(oids=oids))[0][0]:
            raise SourceError(f"table {name!r} was truncated or rewritten while this run read it; run again")
