"""Replicates a folder: each file is read once, and a file that changes changes its own rows."""

import inspect
import logging
import sys
import uuid
from collections.abc import Collection, Iterator
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import dlt
import pyarrow.parquet as pq
from dlt.extract import DltSource
from dlt.sources.filesystem import filesystem

from dlt_ops_provider.checks.batch import Batch
from dlt_ops_provider.checks.builtin import allows_no_rows
from dlt_ops_provider.checks.findings import Finding
from dlt_ops_provider.destinations.address import Address, of_folder
from dlt_ops_provider.destinations.owners import ADOPTED
from dlt_ops_provider.dlt_bridge.incremental import resource_states
from dlt_ops_provider.dlt_bridge.resources import cursor_of, disposition_of, function_of, parent_chain
from dlt_ops_provider.errors import ConfigError, SourceError
from dlt_ops_provider.rows.package.package import Package
from dlt_ops_provider.rows.pipe.processor import BatchProcessor
from dlt_ops_provider.rows.pipe.read import BadLines, FileOrigin, Read
from dlt_ops_provider.rows.pipe.step import RowStep
from dlt_ops_provider.sources.files.completeness import Completeness, Doubtful, Problem
from dlt_ops_provider.sources.files.dropped_keys import DroppedKeys
from dlt_ops_provider.sources.files.formats.choice import take_format
from dlt_ops_provider.sources.files.formats.format import Format, Other
from dlt_ops_provider.sources.files.memory import FileMemory, Unread
from dlt_ops_provider.sources.files.partitions import Partitions, refuse_protected_folders
from dlt_ops_provider.sources.files.paths import folder_of, is_temporary, with_any_case_of_ending
from dlt_ops_provider.sources.files.portions import UnreadFiles
from dlt_ops_provider.sources.files.rewrites import Rewrites
from dlt_ops_provider.sources.files.shortened import FileRows, ending_of
from dlt_ops_provider.sources.files.snapshot import pair_with_earlier
from dlt_ops_provider.sources.files.unpacking import DAMAGED
from dlt_ops_provider.sources.hints import columns_named, compared_with_numbers
from dlt_ops_provider.sources.reader import Conclusion, Destination, Reader, take
from dlt_ops_provider.store.files import FileRecord
from dlt_ops_provider.store.state import FilesState, ResourceState
from dlt_ops_provider.tables.declared import mode_of, tables_of
from dlt_ops_provider.tables.load import Deletion, TableLoad
from dlt_ops_provider.tables.names import plain, plain_set
from dlt_ops_provider.tables.own import FILE, FILES, TABLES
from dlt_ops_provider.tables.write_mode import WriteMode

log = logging.getLogger(__name__)

_ARGUMENT_TYPES = {"member_glob": str, "data_selector": str, "hive_partitioning": bool}


class FolderReader(Reader):
    """Reads a folder into one resource, which has the source's name and is fed by dlt's listing of the folder."""

    serves = ("exclude_columns", "rewritten", "confirmed_rows")
    splits_by = "parts"

    _format: Format
    _memory: FileMemory
    _has_store = _is_ordinary = _is_replaced = _is_adopted = _has_listed = False
    _member_glob: str | None = None
    _dropped: DroppedKeys | None = None

    def build(self, function: Any, arguments: dict[str, Any]) -> DltSource:
        name, listing = self.config.name, take(arguments, filesystem)
        if (folder := str(listing.get("bucket_url", ""))).startswith("/") and not Path(folder).is_dir():
            raise ConfigError(f"sources.{name}.bucket_url: there is no folder {folder}")
        self._address = of_folder(folder) if folder else None
        for key, wanted in _ARGUMENT_TYPES.items():
            if key in arguments and not isinstance(arguments[key], wanted):
                raise ConfigError(f"sources.{name}.{key}: should be {'text' if wanted is str else 'true or false'}")
        self._format, known = take_format(function, self.config.settings.uses or "", arguments)
        if not isinstance(self._format, Other):
            self._member_glob = arguments.pop("member_glob", None)
        self._partitions = Partitions(self._format.table, arguments.pop("hive_partitioning", None))
        self._memory = FileMemory({}, self._partitions.of, resumes=self._format.resumes)
        self._wants_temporary = is_temporary(listing.get("file_glob", ""))
        self._completeness = Completeness(name)
        self._earlier: dict[str, FileRecord] = {}
        """Under `replace` and in a full refresh, where all files are read as new: those that the table is from."""
        self._grown: list[str] = []
        self._read_whole: set[str] = set()

        def rows(files: list[Any]) -> Iterator[Read]:
            yield from self._read(files)

        # The rules are to take it for dlt's reader.
        rows.__wrapped__ = inspect.unwrap(function_of(function))  # type: ignore[attr-defined]
        rows.__signature__ = inspect.signature(lambda files: None)  # type: ignore[attr-defined]
        if isinstance(glob := listing.get("file_glob"), str):
            listing["file_glob"] = with_any_case_of_ending(glob)
        listing |= {"files_per_page": sys.maxsize, "extract_content": False}
        made = filesystem.with_name(f"{name}_files", name)(**listing) | dlt.transformer(rows, name=name)
        return self.as_source(
            made, arguments, [*known, "member_glob", "hive_partitioning", *inspect.signature(filesystem).parameters]
        )

    def address(self, resource: str) -> Address | None:
        return self._address

    def recall(self, source: DltSource, destination: Destination) -> None:
        name = self.config.name
        self._resource, self._table = source.resources[name], tables_of(source, destination.stored)[name][0]
        loaded, table = destination.loaded(source).get(name), self._format.table
        table.stored = loaded["columns"] if loaded else {}
        table.hinted = {plain(key): each for key, each in self._resource.compute_table_schema()["columns"].items()}
        table.hinted |= {plain(each): {"data_type": "text"} for each in self.hints[name].hash_columns}
        table.checked = compared_with_numbers(self.config, name)
        table.excluded = self.exclusions[name]
        table.sensitive = plain_set(self.config.settings.sensitive_columns)
        table.named = table.sensitive | columns_named(self.config, self.hints[name], name)
        self.release_excluded(self._resource, table.stored)
        self._is_ordinary = destination.is_ordinary and disposition_of(self._resource) != "replace"
        self._has_store, self._is_replaced = bool(destination.store), destination.is_ordinary and not self._is_ordinary
        state = resource_states(destination.target.pipeline.state, source.name).get(name, {})
        self._earlier = {path: FileRecord(path, *each) for path, each in ResourceState.read(state).last_files.items()}
        known, self._destination, self._loaded = ResourceState.read(state).files, destination, loaded
        if known and not loaded and (destination.has_had_tables or known.rows_lack_file):
            known = None  # the table was dropped or renamed, so every file is read again
        lacks_file = bool(loaded) and not destination.is_refresh and FILE not in map(str.lower, table.stored)
        self._is_adopted = ADOPTED in (loaded or {}) and not (known or destination.is_refresh)
        self._state = known or FilesState(memory=uuid.uuid4().hex, rows_lack_file=lacks_file)
        table.is_format_1 = self._state.rows_lack_file
        without_adapter = None if self._has_store else self.config.destination
        self._rewrites = Rewrites(self._resource, self.hints[name].rewritten, self._state, without_adapter)
        if not self._is_ordinary:
            return
        self._memory.records = {path: FileRecord(path, *kept) for path, kept in self._state.records.items()}
        self._memory.changed = set(self._memory.records)
        self._memory.replaces = self._rewrites.replaces
        self._memory.is_lost = bool(loaded) and not (known or lacks_file or destination.is_refresh)
        if destination.store and (destination.is_refresh or not (known or loaded)):
            self._earlier = destination.store.files.read(None)
            self._memory.earlier_ranks = {path: each.rank for path, each in self._earlier.items()}
        elif destination.store:
            self._memory.records |= destination.store.files.read(self._state.memory)

    def finish(self, step: RowStep) -> None:
        """dlt clears the state of a `replace` resource in every extract, also in a replay, which reads no file."""
        if step.processor.loads and step.processor.extract_range.is_replay:
            with ResourceState.edit(dlt.current.resource_state(self.config.name)) as state:
                state.last_files = {path: list(each[1:]) for path, each in self._earlier.items()}

    def conclude(self, package: Package, steps: Collection[RowStep], loads: list[TableLoad]) -> Conclusion:
        super().conclude(package, steps, loads)
        if self._is_ordinary and not (
            self._has_listed or any(step.cursor for step in steps if not step.processor.loads)
        ):
            log.warning("No file was found; check bucket_url and file_glob under [sources.%s]", self.config.name)
        if not (processor := next((step.processor for step in steps if step.processor.loads), None)):
            return Conclusion()
        for load in loads:
            load.rewritten, load.memory = self._rewrites.replacing, self._state.memory
            load.reads_again |= self._is_adopted  # no record tells which files its rows are from
            if not load.cursor:
                load.revisited = self._rewrites.replacing + self._grown
            if load.extract_range.is_replay and not load.cursor:  # an open line of a known file has never loaded
                load.revisited = sorted(filter(None, processor.files))
                load.reads_again = self._state.rows_lack_file or not load.revisited
        conclusion = Conclusion(findings=self._incomplete(processor))
        if not (self._is_ordinary and self._has_store and self._memory.changed):
            return conclusion
        replaced = set(self._rewrites.replacing)
        # The row that a rejected one would replace has to stay, so its file's other rows go by their keys.
        if processor.mode.has_versions and (incomplete := replaced & processor.missing.files):
            replaced -= incomplete
            conclusion.deletions += self._delete_dropped_keys(package, incomplete)
        shared = {"source_section": self.config.name, "memory": self._state.memory, "recorded_at": datetime.now(UTC)}
        records = (self._memory.records[path] for path in self._memory.changed)
        package.add_own(TABLES[FILES], [{**shared, **r._asdict(), "replaces": r.name in replaced} for r in records])
        conclusion.whole_files = self._read_whole
        if replaced and self._loaded:
            conclusion.deletions.append(
                Deletion(resource=self.config.name, table=self._table, action="remove", files=sorted(replaced))
            )
        return conclusion

    def _delete_dropped_keys(self, package: Package, files: Collection[str]) -> list[Deletion]:
        if not (self._dropped and len(keys := self._dropped.in_no_file(files))):
            return []
        deletion = Deletion(resource=self.config.name, table=self._table, action="remove", rows=len(keys))
        pq.write_table(keys, package.folder / deletion.file)
        return [deletion]

    def _incomplete(self, processor: BatchProcessor) -> list[Finding]:
        if not (self._completeness and self._loaded):
            return []
        if allows_no_rows(each.check for each in processor.engine.assertions):
            self._completeness.warn()
            return []
        confirmed = self.hints[self.config.name].confirmed_rows
        return self._completeness.findings(self._destination.target, self._loaded, self._key, confirmed)

    def _read(self, listed: list[Any]) -> Iterator[Read]:
        items = [each for each in listed if self._wants_temporary or not is_temporary(each["relative_path"])]
        if len(items) < len(listed):
            log.info("Left out %s hidden or temporary file(s)", f"{len(listed) - len(items):,}")
        paths = set(self.sharing.listed([each["relative_path"] for each in items]))
        items = [each for each in items if each["relative_path"] in paths]
        if not items:
            return
        refuse_protected_folders(self.config, [each["relative_path"] for each in items])
        self._has_listed = True
        # dlt notes what it has listed. A file's own URL would mislead: it follows a link, and may have a `#`.
        [listed_from] = parent_chain(dlt.current.resource())[-1].inputs
        folder = folder_of(listed_from["location"], self.project.root)
        self._format.table.other_files, self._key = items, self._mode().key
        unread = list(self._memory.unread(items, folder))
        self._compare_with_earlier(unread)
        dropped = self._dropped = self._dropped_keys()
        files = UnreadFiles(
            unread,
            self._format.table,
            read_file=partial(self._read_file, folder=folder, dropped=dropped),
            note_file=partial(self._note_file, folder=folder),
            count_doubts=lambda: len(self._completeness) if self._loaded else 0,
            # The keys that a file has lost are sought in all others, and a cursor would pass the files that come later.
            is_divisible=not (dropped or any(map(cursor_of, parent_chain(self._resource)[1:]))),
        )
        for item in self.sharing.read(self.config.name, files):
            yield item
            if self.is_full():
                return
        if not self.sharing.is_last:
            return
        log.info("Read %s of %s file(s)", f"{len(unread):,}", f"{len(items):,}")
        if dropped and dropped.keys:
            yield from dropped.rows_in_other_files(items, self._memory, self._rows_of)
        self._save_state(unread, folder)

    def _compare_with_earlier(self, unread: list[Unread]) -> None:
        if self._destination.is_refresh:
            for each in unread:
                each.before = self._earlier.get(each.file.path)
        elif self._is_replaced:
            for gone in pair_with_earlier(unread, self._earlier):
                self._completeness.doubtful.append(Doubtful(gone.name or "", gone.path, 0, Problem.MISSING))
        for each in unread:
            if each.is_rewritten and (line := self._rewrites.resume_after_cut(each, self._format, self._mode())):
                self._completeness.cut_lines.append(line)
            if each.is_rewritten:
                self._rewrites.take(each)
            if each.file.known_lines:
                self._grown.append(each.name)
            elif self._rewrites.replaces if each.is_rewritten else not cursor_of(self._resource):
                self._read_whole.add(each.name)

    def _read_file(self, unread: Unread, folder: str, dropped: DroppedKeys | None) -> Iterator[Read]:
        rows = FileRows()
        with unread.unchanging():
            for read in self._rows_of(unread):
                rows.count += len(read.batch)
                if isinstance(read.batch, BadLines):
                    rows.bad_lines += len(read.batch)
                elif self._format.has_lines and len(read.batch):
                    rows.last = read.batch.take([len(read.batch) - 1])
                if dropped and dropped.keys:
                    dropped.note(read.batch, unread.rank)
                yield read
        last = rows.last and self.hashing[self.config.name].hashed(rows.last)
        unread.end_with(ending_of(rows.count, last, self._key))
        self._note_doubts(unread, rows)
        self._note_file(unread, folder)

    def _note_file(self, unread: Unread, folder: str) -> None:
        if self._is_ordinary:
            self._memory.note(unread, folder)

    def _note_doubts(self, unread: Unread, rows: FileRows) -> None:
        """Note a file that may be incomplete, if loading it would remove rows or later add them twice."""
        file, removes = unread.file, self._removes_rows(unread)
        adds = (unread.is_rewritten or file.known_lines > 0) and self._rewrites.adds
        if removes and not rows.count:
            self._completeness.note(unread, rows, Problem.EMPTY)
        elif (removes or adds) and self._format.has_lines and file.is_text:
            if file.ends_in_line:
                self._completeness.note_open_line(unread, rows, is_added=adds)
            if removes and (unread.before or not self._earlier):
                self._completeness.note_rewrite(unread, rows, partial(self._hashed_rows, unread))

    def _hashed_rows(self, unread: Unread) -> Iterator[Batch]:
        for read in self._rows_of(unread):
            if not isinstance(read.batch, BadLines):
                yield self.hashing[self.config.name].hashed(read.batch)

    def _removes_rows(self, unread: Unread) -> bool:
        return self._is_replaced or self._destination.is_refresh or unread.name in self._rewrites.replacing

    def _rows_of(self, unread: Unread) -> Iterator[Read]:
        file = unread.file
        # Under a key, a line that a later delivery repeats is the same row. Without one, it is another.
        is_added = unread.is_rewritten and unread.name not in self._rewrites.replacing and not self._mode().has_versions
        origin = FileOrigin(unread.name, unread.rank, adds=is_added or file.known_lines > 0)
        if not file.size:
            return
        self.exclusions[self.config.name].unread.clear()
        try:
            for batch in self._format.read(file, self._member_glob):
                rows = self._partitions.add_to(batch, file.path)
                yield Read(self.exclusions[self.config.name].trimmed(rows), self._format.form, origin)
        except DAMAGED as error:
            raise SourceError(f"cannot read {file.path}: it is cut off or damaged ({error})") from error
        except (ValueError, Warning, OSError, LookupError, TypeError, RecursionError) as error:
            raise SourceError(f"cannot read {file.path}: {type(error).__name__}: {error}") from error

    def _mode(self) -> WriteMode:
        return mode_of(self._resource, self._destination.stored or dlt.current.source_schema())

    def _dropped_keys(self) -> DroppedKeys | None:
        if not (self._rewrites.replacing and self._loaded and FILE in map(str.lower, self._loaded["columns"])):
            return None
        mode = self._mode()
        if not (mode.has_versions and self._loaded["columns"].keys() >= set(mode.key)):
            return None
        known = {each.name: each.rank for each in self._memory.records.values()}
        ranks = {name: known.get(name, 0) for name in self._rewrites.replacing}
        return DroppedKeys(self._destination.target, self._loaded, mode.key, ranks, self.hashing[self.config.name])

    def _save_state(self, read: list[Unread], folder: str) -> None:
        with ResourceState.edit(dlt.current.resource_state(self.config.name)) as state:
            if self._is_replaced:
                state.files = None
                state.last_files = {each.file.path: list(each.record(folder)[1:]) for each in read}
            if self._is_ordinary:
                state.last_files = {}
                records, state.files = self._memory.records, self._state
                state.files.records = (
                    {} if self._has_store else {path: list(each[1:]) for path, each in records.items()}
                )
                if self._is_adopted and state.files.rows_lack_file:
                    state.files.adopted_files = len(records)

    def hint(self, source: DltSource) -> None:
        super().hint(source)
        name = self.config.name
        if self.hints[name].rewritten == "replace" and cursor_of(source.resources[name]):
            raise ConfigError(
                f"sources.{name}.dlt_ops.resources.{name}.rewritten: a cursor would leave out the older rows of a "
                "rewritten file, so they could not replace its own; remove one of the two"
            )
