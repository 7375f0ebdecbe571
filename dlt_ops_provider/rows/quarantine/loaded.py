"""Compares replayed rows with those that their tables hold, so that an older version never replaces a newer one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import cache, partial

from dlt_ops_provider.checks.batch import Batch, TableBatch
from dlt_ops_provider.destinations.sql import select
from dlt_ops_provider.destinations.target import Target
from dlt_ops_provider.rows.identity import Identity, Version, comparable
from dlt_ops_provider.rows.normalize.table_schema import TableSchema
from dlt_ops_provider.rows.package.write import TableWriter
from dlt_ops_provider.rows.pipe.step import RowStep
from dlt_ops_provider.rows.quarantine.candidates import Candidate
from dlt_ops_provider.rows.quarantine.index import existing_rows
from dlt_ops_provider.store.files import FileRecords
from dlt_ops_provider.tables.load import BackfillOrReplay, TableLoad
from dlt_ops_provider.tables.write_mode import WriteMode

Lookup = Callable[[tuple[str, ...]], list[list[Version]]]
"""For each row of a page, the versions of the table's rows that have its values in some columns."""


class LoadedRows:
    """The rows of a source's tables, as one replay looks them up."""

    def __init__(
        self, target: Target, source: str, covered: Sequence[BackfillOrReplay], deleted_by: Mapping[str, str]
    ) -> None:
        assert target.adapter
        self._target, self._adapter, self._source, self._deleted_by = target, target.adapter, source, deleted_by
        self._windows = {each.load_id: each.window for each in covered if each.window}
        self._replays = {each.load_id for each in covered if not each.window}
        self._latest_load, self._file_ranks = cache(self._read_latest_load), cache(self._read_file_ranks)

    def lookup(self, step: RowStep, table_schema: TableSchema, page: Sequence[Candidate], rows: Batch) -> Lookup:
        """Each lookup may scan the table, so a key that is also checked as `unique` is looked up once."""
        version = step.processor.quarantine.identity(WriteMode.of(table_schema.table), table_schema).version
        ranks = self._file_ranks() if page[0].version.file_rank else None
        return cache(partial(existing_rows, self._target, table_schema, rows, version=version, file_ranks=ranks))

    def outdated(
        self, step: RowStep, table_schema: TableSchema, page: Sequence[Candidate], rows: Batch, existing: Lookup
    ) -> Iterator[tuple[int, str | None]]:
        """The rows that are older than the table's, with None; and those that may be, with why they stay open.

        A commit supersedes what it can. This finds the rest: what a window rejected of the past, rows whose key a
        repair has mended, and those that were open before an upgrade.
        """
        mode, load_id = WriteMode.of(table_schema.table), page[0].stored.load_id or ""
        if mode.deletes == "nothing":
            return
        identity = step.processor.quarantine.identity(mode, table_schema)
        found = identity.identify(rows, table_schema.known_type)
        values, rekeyed = found["value"].to_pylist(), set()
        if mode.hard_delete and self._deleted_by.get(table_schema.name, "") >= load_id:
            # A delete marker supersedes by the key that the row was rejected with, and leaves nothing behind.
            originals = step.validate(Batch([each.original for each in page])).batch
            before = identity.identify(originals, table_schema.known_type)["row_id"].to_pylist()
            rekeyed = {
                at for at, key in enumerate(found["row_id"].to_pylist()) if page[at].is_repaired and key != before[at]
            }
        is_replaced = mode.disposition == "replace" or (mode.deletes == "table" and not mode.key)
        may_be_deleted = mode.hard_delete and not page[0].stored.violations  # 0.1.0 did not follow deletions
        for at, others in enumerate(existing(mode.key or mode.merge_key)):
            if others and self._is_older(page[at], values[at] if mode.key else None, others, identity):
                yield at, None if mode.key else "a later load has replaced the rows of its merge key"
            elif is_replaced and self._latest_load(table_schema) > load_id:
                yield at, "the table has been replaced since it was rejected"
            elif not others and (at in rekeyed or (may_be_deleted and self._latest_load(table_schema) > load_id)):
                yield at, "its key is not in the table, and another load may have deleted it"

    def made_of_older_rows(self, writer: TableWriter, load: TableLoad) -> Iterator[int]:
        """The numbers of a transformer's rows that are older than the table's, when it has no version column.

        Each is as old as the quarantined row that it was made from.
        """
        table_schema, mode = writer.table_schema, WriteMode.of(writer.table_schema.table)
        is_dated = Identity.of(mode, load.cursor).version in table_schema.typed
        if is_dated or not (mode.has_versions and writer.rows and table_schema.before.keys() >= set(mode.key)):
            return
        existing = existing_rows(self._target, table_schema, TableBatch(writer.read(mode.key)), mode.key, None)
        resume = load.extract_range.resume if load.extract_range.has_started else None
        for number, (own, others) in enumerate(zip(writer.arrivals, existing, strict=True)):
            if resume and own.window_start and resume < datetime.fromisoformat(own.window_start):
                # No ordinary run has read as far as that window.
                others = [each for each in others if each.load_id in self._windows]
            if any(self._as_loaded(each, own.file_rank).is_newer(own, highest_wins=True) for each in others):
                yield number

    def _is_older(self, row: Candidate, value: str | None, others: Sequence[Version], identity: Identity) -> bool:
        own = row.version._replace(value=value)
        own, *loaded = comparable([own, *(self._as_loaded(each, own.file_rank) for each in others)])
        return any(each.is_newer(own, highest_wins=identity.highest_wins) for each in loaded)

    def _as_loaded(self, version: Version, file_rank: int) -> Version:
        """The version of a table's row, ready to compare with a replayed one.

        What an earlier replay loaded counts as older. A row of no known file gets the replayed row's `file_rank`.
        """
        version = version._replace(file_rank=version.file_rank or file_rank, place=-1)
        if version.load_id in self._replays:
            return version._replace(load_id="")
        return version.in_window(self._windows.get(version.load_id))

    def _read_file_ranks(self) -> dict[str | None, int]:
        with self._target.connected():
            records = FileRecords(self._adapter, self._source).read(None)
        return {each.name: each.rank for each in records.values() if each.name}

    def _read_latest_load(self, table_schema: TableSchema) -> str:
        """The latest load id among the table's rows, without those of replays."""
        adapter, dataset = self._adapter, table_schema.dataset
        if dataset.own("_dlt_load_id") not in dataset.live(table_schema.name):
            return ""
        with self._target.connected():
            query = select([adapter.sql.own("_dlt_load_id", "t")], adapter.sql.table(table_schema.name, "t"))
            return max(
                (each for (each,) in adapter.run(query.distinct()) if each not in (None, *self._replays)), default=""
            )
