"""One resource's side of the quarantine during an extract."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from dlt_ops_provider.checks.batch import Batch, Row
from dlt_ops_provider.checks.engine.engine import Engine
from dlt_ops_provider.checks.engine.verdict import Reason
from dlt_ops_provider.checks.types import KeyCheck
from dlt_ops_provider.rows.identity import Identity, Version, comparable, stored_column
from dlt_ops_provider.rows.normalize.table_schema import TableSchema
from dlt_ops_provider.rows.package.package import Package
from dlt_ops_provider.rows.pipe.read import FileOrigin, without_place
from dlt_ops_provider.rows.quarantine.index import IndexedRow, ResourceIndex, existing_rows
from dlt_ops_provider.store.row_json import Form, encode_rows, line_key, probe_of
from dlt_ops_provider.tables.declared import column_of
from dlt_ops_provider.tables.key_text import key_text
from dlt_ops_provider.tables.load import ExtractRange
from dlt_ops_provider.tables.types import ColumnType
from dlt_ops_provider.tables.write_mode import WriteMode


class Part(BaseModel):
    """What the commit needs to know of one resource's rows for one table, to supersede quarantined rows."""

    number: int
    resource: str
    table_name: str | None
    """The table's name as the resource gives it. None for a resource that only feeds others."""
    table: str | None
    """The table's name as it is stored."""
    identity: Identity
    has_versions: bool
    extract_range: ExtractRange
    unread_scopes: list[str] | None = None
    """None, unless the load reads its merge keys completely. Then it lists those that the cursor has cut."""


@dataclass
class Routed:
    """The rows of a batch that are bound for one table, or for none."""

    table_name: str | None
    table_schema: TableSchema | None
    mode: WriteMode
    positions: Sequence[int]
    stored: Batch

    def type_of(self, column: str) -> ColumnType | None:
        return self.table_schema.known_type(column) if self.table_schema else None


class ResourceQuarantine:
    """Records one resource's rejected rows, and the identity and version of the rows that pass."""

    def __init__(self, resource: str, engine: Engine, package: Package, extract_range: ExtractRange) -> None:
        self._resource, self._engine, self._package, self._range = resource, engine, package, extract_range
        self.parts: dict[str | None, Part] = {}
        self.passed_again: set[str] = set()
        """The keys of the open rows that the source has given again, and that have passed."""
        self._index: ResourceIndex | None = None
        self.place = 0
        """The next row's number, in the order of arrival."""

    def find(self, given: Batch, mode: WriteMode) -> dict[int, list[IndexedRow]]:
        """By position, the quarantined rows that a batch has, of those that the index knows."""
        if self._range.is_replay:
            return {}
        if self._index is None:
            has_cursor = self._range.cursor_path and not self._range.cursor_is_parents
            is_found = mode.has_versions or (mode.key and has_cursor and mode.deletes == "nothing")
            identity = self.identity(mode, None)
            self._index = self._package.quarantine_index.of(self._resource, identity if is_found else None)
        return self._index.find(given)

    def duplicates(self, known: Mapping[int, list[IndexedRow]], routes: Sequence[Routed]) -> dict[int, str]:
        """The positions of the rows that failed `unique` before and still do, each with the key of its check.

        A cursor or a window can bring the second of a pair without the first, and alone it would pass.
        """
        found: dict[int, str] = {}
        if not (known and self._range.cursor_path) or self._range.is_refresh:
            return found
        for assertion in self._engine.assertions:
            if not isinstance(assertion.check, KeyCheck):
                continue
            failed = {at for at, rows in known.items() if any(assertion.type in row.checks for row in rows)}
            for route in routes:
                if route.mode.disposition != "replace" and not route.mode.is_merged_by(assertion.check.columns):
                    among = [at for at, position in enumerate(route.positions) if position in failed]
                    for at in self._with_first_loaded(route, among, assertion.check.columns):
                        found[route.positions[at]] = assertion.key
        return found

    def record(
        self,
        given: Batch,
        form: Form,
        origin: FileOrigin | None,
        routes: Sequence[Routed],
        passed: Any,
        rejections: Mapping[int, list[Reason]],
        declared: Callable[[int], str | None],
    ) -> None:
        """Record a batch, of which `passed` is a mask. In a replay, the rows that fail again stay as they are."""
        first, self.place = self.place, self.place + len(given)
        if not (self._engine.quarantines or self._resource in self._package.quarantine_index.resources):
            return
        parts = [(self._part(route), route) for route in routes]
        if self._range.is_replay:
            return
        arrival = Version(file_rank=origin.rank if origin else 0, place=first).in_window(self._range.window)
        for part, route in parts:
            if part.identity.key or part.identity.merge_key:
                self._add_passed(part, route, passed, arrival)
        if rejections and self._engine.quarantines:
            positions = sorted(rejections)
            columns = _identities(parts, positions, arrival) | {"declared": list(map(declared, positions))}
            self._add_rejected(given.take(positions).rows, form, origin, columns, [rejections[at] for at in positions])

    def _add_passed(self, part: Part, route: Routed, passed: Any, arrival: Version) -> None:
        positions = np.arange(len(passed)) if len(route.stored) == len(passed) else np.array(route.positions, np.int64)
        keys = part.identity.identify(route.stored, route.type_of)
        keys["place"] = arrival.place + positions
        keys["part"], keys["file_rank"] = (np.full(len(positions), each) for each in (part.number, arrival.file_rank))
        self._package.quarantine.add_passed(pa.table(keys).filter(passed[positions]))

    def _add_rejected(
        self,
        rows: list[Row],
        form: Form,
        origin: FileOrigin | None,
        columns: dict[str, Sequence[Any]],
        reasons: Sequence[list[Reason]],
    ) -> None:
        source, resource, taken = self._package.source.name, self._resource, set[str]()
        columns |= encode_rows(source, resource, rows, form)
        columns |= {"resource_name": [resource] * len(rows), "row_file": [origin and origin.name] * len(rows)}
        # A cursor decides which rows of a file are new, so with one, the same row can come in several files.
        if origin and not self._range.cursor_path:
            columns["row_key"] = [line_key(source, resource, without_place(row), origin.name) for row in rows]
            columns["row_probe"] = [None] * len(rows)
            if origin.adds:
                taken = self._package.quarantine_index.keys_from(resource, origin.name)
        else:
            columns["row_probe"] = list(map(probe_of, rows))
        self._package.quarantine.add_rejected(columns, reasons, taken)

    def identity(self, mode: WriteMode, table_schema: TableSchema | None) -> Identity:
        return Identity.of(mode, self._cursor_column(table_schema))

    def _cursor_column(self, table_schema: TableSchema | None) -> str | None:
        path = self._range.cursor_path
        table: Any = table_schema.table if table_schema else {"columns": {}}
        return path and column_of(self._package.dataset.schema, table, path)

    def _part(self, route: Routed) -> Part:
        if route.table_name not in self.parts:
            self.parts[route.table_name] = Part(
                number=next(self._package.part_numbers),
                resource=self._resource,
                table_name=route.table_name and route.table_name.encode(errors="replace").decode(),
                table=route.table_schema and route.table_schema.name,
                identity=self.identity(route.mode, route.table_schema),
                has_versions=route.mode.has_versions,
                extract_range=self._range,
            )
        return self.parts[route.table_name]

    def _with_first_loaded(self, route: Routed, among: list[int], columns: Sequence[str]) -> list[int]:
        """Of the rows at `among`, those that duplicate a row of the table which this load will not replace."""
        if not (among and route.table_schema):
            return among
        rows, cursor = route.stored.take(among), self._cursor_column(route.table_schema) or ""
        own = key_text([stored_column(rows, cursor, route.table_schema.known_type(cursor))]).to_pylist()
        existing, found = existing_rows(self._package.target, route.table_schema, rows, columns, cursor), []
        for at, value, others in zip(among, own, existing, strict=True):
            ours, *theirs = comparable([Version(value), *others])
            # A merge key's rows come again together, so one with the same cursor value comes too, or is gone.
            is_apart = (None not in (ours.value, each.value) and each.value != ours.value for each in theirs)
            if theirs and (not route.mode.needs_whole or any(is_apart)):
                found.append(at)
        return found


def _identities(
    parts: Sequence[tuple[Part, Routed]], positions: Sequence[int], arrival: Version
) -> dict[str, Sequence[Any]]:
    """The columns of `_dlt_rejected` that say which rows those at `positions` are. One without a table has nulls."""
    found: dict[int, tuple[Any, ...]] = dict.fromkeys(positions, (None,) * 5)
    for part, route in parts:
        indexes = {at: bisect_left(route.positions, at) for at in positions}
        ours = {at: index for at, index in indexes.items() if at in route.positions[index : index + 1]}
        rows = route.stored.take(list(ours.values()))
        keys = [array.to_pylist() for array in part.identity.identify(rows, route.type_of).values()]
        found.update(zip(ours, zip(*keys, repeat(part.table_name), repeat(part.identity.columns)), strict=True))
    row_ids, scopes, values, table_names, identified_by = zip(*found.values(), strict=True)
    versions = [
        arrival._replace(value=value, place=arrival.place + at).to_json()
        for value, at in zip(values, positions, strict=True)
    ]
    return {
        "row_id": row_ids,
        "row_scope": scopes,
        "row_version": versions,
        "table_name": table_names,
        "identified_by": identified_by,
    }
