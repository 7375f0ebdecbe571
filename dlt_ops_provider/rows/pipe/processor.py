"""Conforms a resource's new rows, has them checked, and writes each to its table or to the quarantine."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from dlt.common import json
from dlt.extract import DltResource

from dlt_ops_provider.checks.batch import Batch, TableBatch
from dlt_ops_provider.checks.engine.engine import Engine
from dlt_ops_provider.checks.engine.verdict import Verdict
from dlt_ops_provider.checks.violations import MISSING, MismatchesByRow, SchemaMismatch
from dlt_ops_provider.dlt_bridge.resources import model_of, table_name_for
from dlt_ops_provider.errors import ConfigError
from dlt_ops_provider.rows.identity import Version, stored_column
from dlt_ops_provider.rows.normalize.conform import TargetTable, conform
from dlt_ops_provider.rows.normalize.declare import aliases_of, declare
from dlt_ops_provider.rows.normalize.links import link
from dlt_ops_provider.rows.normalize.renames import SensitiveSearch, possible_renames
from dlt_ops_provider.rows.normalize.stored import StoredBatch
from dlt_ops_provider.rows.package.missing import MissingRows
from dlt_ops_provider.rows.package.package import Package
from dlt_ops_provider.rows.personal.hashing import Hashing
from dlt_ops_provider.rows.pipe.filtered import FilteredBatch
from dlt_ops_provider.rows.pipe.parts import Part, conform_parts
from dlt_ops_provider.rows.pipe.read import FileOrigin
from dlt_ops_provider.rows.quarantine.known_failures import KnownFailures
from dlt_ops_provider.rows.quarantine.resource import ResourceQuarantine, Routed
from dlt_ops_provider.store.quarantine import Declarations
from dlt_ops_provider.store.row_json import TABLES
from dlt_ops_provider.tables.declared import mode_of
from dlt_ops_provider.tables.load import ExtractRange
from dlt_ops_provider.tables.own import FILE
from dlt_ops_provider.tables.types import ColumnType
from dlt_ops_provider.tables.values import Cause
from dlt_ops_provider.tables.write_mode import WriteMode


@dataclass
class Outcome:
    """What has become of a batch's rows."""

    stored: Batch
    rejections: dict[int, Any]
    """The reasons, by position."""
    discarded: set[int]


class BatchProcessor:
    """Processes one resource's batches. A resource that only feeds others has no table, and is only checked."""

    mode: WriteMode
    missing: MissingRows

    def __init__(
        self, resource: DltResource, engine: Engine, package: Package, extract_range: ExtractRange, *, loads: bool
    ) -> None:
        self.resource, self.engine, self.package, self.loads = resource, engine, package, loads
        self.written = Counter[str]()
        """Row counts by table, without the nested tables."""
        self.tables: dict[str, TargetTable] = {}
        """The top-level tables that it has rows for."""
        self.passed = self.rejected = self.markers = 0
        self.extract_range = extract_range
        self.quarantine = ResourceQuarantine(resource.name, engine, package, extract_range)
        self._known_failures = KnownFailures(resource.name, package, extract_range)
        self.hashing = Hashing()
        self.search: SensitiveSearch | None = None
        self.never_seen: Callable[[], Collection[str]] = tuple
        """The fields that it hashes or excludes, and that no row has had."""
        self.has_row_hints = False
        self.origin: FileOrigin | None = None
        """The file that the next rows are from."""
        self.files: set[str | None] = set()
        """All the files that its rows are from."""
        self.arrival = Version()
        """In a replay: the version of the quarantined rows that the next rows come from."""
        self._aliases = list(aliases_of(model_of(resource), set()))
        self._stored_hints: str | None = None
        self.fed_modes: list[WriteMode] = []
        self._target_table: dict[tuple[str, bool], TargetTable] = {}
        self.missing = MissingRows(WriteMode.of({}))

    @property
    def cursor_mode(self) -> WriteMode:
        """The write mode that the cursor's rows end up under: its own, or that of its only transformer."""
        return self.mode if self.loads or len(self.fed_modes) != 1 else self.fed_modes[0]

    def read_mode(self) -> None:
        """Read the write mode from the hints: at the start, and again when an item has brought new hints."""
        self.mode = self.missing.mode = mode_of(self.resource, self.package.dataset.schema)
        self.engine.key = self.mode.key
        self._target_table.clear()

    def use_stored_hints(self, hints: str | None) -> None:
        """In a replay: use the hints that the next rows first came with, since the resource's function is not run."""
        if hints != self._stored_hints:
            self._stored_hints = hints
            self._target_table.clear()

    def read_from(self, origin: FileOrigin | None) -> None:
        self.origin = origin
        self.files.add(origin.name if origin else None)

    def take_empty(self, batch: Batch, meta: object, *, materialize: bool) -> None:
        """Let an empty table or data frame create its table. An existing table ignores its types."""
        if self.loads and not self.resource.has_dynamic_table_name:
            to = self.target_table(None, meta, columnar=isinstance(batch, TableBatch))
            if materialize and not to.table_schema.is_loaded:
                self._write(Part(to, "", (), batch, conformed=conform(batch, to)), np.ones(0, bool))

    def process(self, filtered: FilteredBatch, clear: FilteredBatch) -> Outcome:
        """Check and write a batch. `clear` is the same rows before they were hashed, which only the checks see."""
        mismatches = dict(filtered.mismatches)
        parts = list(self._parts(filtered, mismatches)) if self.loads else []
        markers = {part.positions[at] for part in parts for at in part.delete_markers()}
        while True:
            verdict = self._examine(filtered, clear, parts, mismatches, markers)
            # A row that will be rejected must not give a new column its type.
            if not sum(part.ignore_for_types(verdict.rejected) for part in parts):
                break
        if sensitive := self.engine.sensitive:
            renames = (path for part in parts for path in possible_renames(part.conformed, sensitive))
            self.engine.sensitive = sensitive.with_renames([*renames, *self._doubtful(clear.given, parts, verdict)])
        discarded = {part.positions[at] for part in parts for at in part.conformed.tables[0].discarded}
        discarded -= verdict.mismatches.keys()
        routes = self._routes(parts, verdict.batch)
        known = self.quarantine.find(filtered.given, self.mode)
        rejections = self.engine.record(verdict, self.quarantine.duplicates(known, routes))
        rejections = {at: reasons for at, reasons in rejections.items() if at not in discarded}
        self._known_failures.count(verdict, filtered.given, routes)
        keep = np.ones(len(filtered.given), bool)
        keep[[*rejections, *discarded]] = False
        for part in parts:
            self._write(part, keep if len(part.positions) == len(keep) else keep[part.positions])
        declarations = partial(self._declarations, filtered, parts)
        self.quarantine.record(filtered.given, filtered.form, self.origin, routes, keep, rejections, declarations)
        self.quarantine.passed_again.update(
            row.row_key for at in known if keep[at] for row in known[at] if not row.is_repaired
        )
        self.rejected += len(rejections)
        self.passed += int(keep.sum())
        self.markers += int(keep[list(markers)].sum())
        self.show_progress()
        return Outcome(verdict.batch, rejections, discarded)

    def _doubtful(self, given: Batch, parts: list[Part], verdict: Verdict) -> Collection[str]:
        """The fields to mask because a sensitive value, missing from its usual place, may be in them."""
        if not self.search:
            return ()
        failing = set(verdict.mismatches).union(*(failed for _, _, failed in verdict.found))
        tables = [part.conformed for part in parts]
        return self.search.doubtful(given, tables, failing, self._aliases, self.mode.key, self.never_seen())

    def show_progress(self, waiting: int = 0) -> None:
        self.package.progress(f"{self.resource.name}: {self.passed + waiting:,} rows")

    def target_table(self, sample: Any, meta: object, *, columnar: bool) -> TargetTable:
        name = table_name_for(self.resource, sample, meta)
        if (name, columnar) not in self._target_table:
            dataset, hints = self.package.dataset, json.typed_loads(self._stored_hints) if self._stored_hints else None
            if self.hashing:
                hints = self.hashing.as_text(hints or self.resource.compute_table_schema(sample, meta))
            to = declare(dataset, self.resource, model_of(self.resource), sample, meta, hints, columnar=columnar)
            self._target_table[name, columnar] = self.tables[to.table_schema.name] = to
        return self._target_table[name, columnar]

    def _routes(self, parts: list[Part], checked: Batch) -> list[Routed]:
        if not self.loads:
            return [Routed(None, None, self.mode, range(len(checked)), checked)]
        routes = []
        for part in parts:
            table_schema = part.to.table_schema
            stored = checked if len(part.batch) == len(checked) else StoredBatch.of(part.batch, part.conformed, {})
            routes.append(Routed(part.name, table_schema, WriteMode.of(table_schema.table), part.positions, stored))
        return routes

    def _parts(self, filtered: FilteredBatch, mismatches: MismatchesByRow) -> Iterator[Part]:
        typed, columnar = filtered.typed, filtered.form in TABLES
        if isinstance(filtered.given, TableBatch) or not (self.resource.has_dynamic_table_name or any(filtered.metas)):
            sample = filtered.given.item if isinstance(filtered.given, TableBatch) else typed.items[0]
            to = self.target_table(sample, filtered.metas[0], columnar=columnar)
            yield Part(to, table_name_for(self.resource, sample, filtered.metas[0]), range(len(typed)), typed)
            return
        by_name = defaultdict(list)
        for at, (item, meta) in enumerate(zip(typed.items, filtered.metas, strict=True)):
            try:
                by_name[table_name_for(self.resource, item, meta)].append(at)
            except Exception as error:
                column = str(error.args[0]) if isinstance(error, KeyError) else "(row)"
                mismatches.setdefault(at, []).append(
                    SchemaMismatch(column, Cause.MISSING, f"{MISSING}, and names the row's table")
                )
        for name, positions in by_name.items():
            to = self.target_table(typed.items[positions[0]], filtered.metas[positions[0]], columnar=columnar)
            yield Part(to, name, positions, typed.take(positions))

    def _examine(
        self,
        filtered: FilteredBatch,
        clear: FilteredBatch,
        parts: list[Part],
        earlier: MismatchesByRow,
        markers: set[int],
    ) -> Verdict:
        mismatches, exempt = conform_parts(parts, earlier, markers)
        stored = self._stored(filtered.typed, parts)
        unhashed = clear.typed if self.hashing else None
        if self.hashing and isinstance(stored, StoredBatch):
            unhashed = stored.in_the_clear(clear.typed, self.hashing.touches)
        return self.engine.examine(clear.given, stored, mismatches, exempt, unhashed)

    def _stored(self, typed: Batch, parts: list[Part]) -> Batch:
        if not self.loads:
            return self._as_hinted(typed)
        if len(parts) == 1 and len(parts[0].batch) == len(typed):
            return StoredBatch.of(typed, parts[0].conformed, self._added(parts[0]))
        coerced_values = [
            ((p.positions[int(row)], *path), value) for p in parts for (row, *path), value in p.conformed.coerced_values
        ]
        added = {name: pa.repeat(value, len(typed)) for part in parts[:1] for name, value in self._added(part).items()}
        return StoredBatch(typed, added, (), coerced_values) if parts else typed

    def _as_hinted(self, typed: Batch) -> Batch:
        """A resource that only feeds others has no table, so only its hints say which of its values are alike."""
        hints, arrays = self.resource.columns, {}
        if self.engine.assertions and isinstance(hints, dict):
            for name, hint in hints.items():
                if hint.get("data_type") not in (None, "json") and typed.has(name) and not self.hashing.covering(name):
                    array = stored_column(typed, name, ColumnType(hint, self.package.dataset.storage, declared=True))
                    if array.null_count == typed.values(name).count(None):
                        arrays[name] = array
        return StoredBatch(typed, arrays, (), ()) if arrays else typed

    def _added(self, part: Part) -> dict[str, Any]:
        """The columns that every row gets: its file, and the load timestamp.

        scd2 tables get no timestamp, as it would make a new version of every row.
        """
        added = {part.to.table_schema.dataset.own(FILE): pa.scalar(self.origin.name)} if self.origin else {}
        if not self.package.stamp or WriteMode.of(part.to.table_schema.table).keeps_history:
            return added
        column, moment = self.package.stamp
        name = part.to.table_schema.names.of((column,))
        if (own := part.conformed.tables[0].fields.get(name)) and not own.is_empty:
            raise ConfigError(
                f"resource {self.resource.name!r} has its own column {column!r}, which load_timestamp_column would "
                "overwrite; choose another name under [dlt_ops]"
            )
        return added | {name: pa.scalar(moment, pa.timestamp("us", "UTC"))}

    def _write(self, part: Part, keep: Any) -> None:
        package = self.package
        tables = list(
            link(part.batch, part.conformed, keep, package.load_id, self._added(part), with_ids=not part.to.columnar)
        )
        if self.hashing and tables:
            top = tables[0]
            package.writer.table(top.table_schema, top.root).hashed = set(
                filter(self.hashing.touches, top.table.column_names)
            )
        package.writer.add(tables)
        for rows in tables:
            if rows.root is rows.table_schema:
                self.written[rows.root.name] += len(rows.table)
                if self.extract_range.is_replay:
                    package.writer.tables[rows.root.name].arrivals += [self.arrival] * len(rows.table)

    def _declarations(self, filtered: FilteredBatch, parts: list[Part], at: int) -> str | None:
        """What a replay of a rejected row has to know, as JSON."""
        hints = None
        if self.has_row_hints and any(at in part.positions for part in parts):
            sample = filtered.given.item if isinstance(filtered.given, TableBatch) else filtered.typed.items[at]
            hints = json.typed_dumps(self.resource.compute_table_schema(sample, filtered.metas[at]))
        sensitive = self.engine.sensitive
        if sensitive and filtered.typed is not filtered.given:  # a model may have dropped a renamed field
            dropped = filtered.given.rows[at].keys() - filtered.typed.rows[at].keys()
            sensitive = sensitive.with_renames(map(str, dropped))
        if not (hints or self._aliases or sensitive.renames or self.hashing):
            return None
        declarations = Declarations(aliases=self._aliases, table=hints, renames=sensitive.renames)
        if self.hashing:
            declarations.hashed, declarations.hashed_by = sorted(self.hashing.paths), self.hashing.key.fingerprint
        return declarations.model_dump_json(exclude_defaults=True)
