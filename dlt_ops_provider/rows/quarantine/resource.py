"""One resource's side of the quarantine during an extract."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from dlt_ops_provider.checks.batch import Batch
from dlt_ops_provider.checks.engine import Engine, Reason
from dlt_ops_provider.checks.types import KeyCheck
from dlt_ops_provider.rows.identity import Identity, Version, comparable, stored_column
from dlt_ops_provider.rows.normalize.table_schema import TableSchema
from dlt_ops_provider.rows.package.package import Package
from dlt_ops_provider.rows.pipe.read import FileOrigin, without_place
from dlt_ops_provider.rows.quarantine.index import IndexedRow, ResourceIndex, existing_rows
from dlt_ops_provider.store.quarantine import Declarations
from dlt_ops_provider.store.row_json import Form, encode_row, line_key, probe_of
from dlt_ops_provider.tables.declared import column_of
from dlt_ops_provider.tables.key_text import key_text
from dlt_ops_provider.tables.load import ExtractRange
from dlt_ops_provider.tables.write_mode import WriteMode


class Part(BaseModel):
    """The rows that one resource has given for one table, as its commit needs to know them to supersede others."""

    number: int
    resource: str
    table_name: str | None
    """As the resource gives it. None for one that only feeds others."""
    table: str | None
    """As it is stored."""
    identity: Identity
    has_versions: bool
    extract_range: ExtractRange
    unread_scopes: list[str] | None = None
    """If it has read all rows of each merge key that it has, the exceptions."""


@dataclass
class Routed:
    """The rows of a batch that are bound for one table, or for none."""

    table_name: str | None
    table_schema: TableSchema | None
    mode: WriteMode
    positions: Sequence[int]
    stored: Batch


class ResourceQuarantine:
    """It gives each row its identity and version, whether the row passes or is rejected."""

    def __init__(self, resource: str, engine: Engine, package: Package, extract_range: ExtractRange) -> None:
        self._resource, self._engine, self._package, self._range = resource, engine, package, extract_range
        self.parts: dict[str | None, Part] = {}
        self.passed_again: set[str] = set()
        """The keys of the open rows that the source has given again, and that have passed."""
        self._index: ResourceIndex | None = None
        self._place = 0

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
        """A cursor or a window can bring the second of a pair without the first, and alone it would pass `unique`.

        Returns such rows by position, each with the key of its check.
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
        declarations: Callable[[int], Declarations],
    ) -> None:
        """`passed` is a mask of the batch. A replay rejects nothing anew: the rows that fail again stay as they are."""
        first, self._place = self._place, self._place + len(given)
        if not (self._engine.quarantines or self._resource in self._package.quarantine_index.resources):
            return
        rank = origin.rank if origin else 0
        identified: dict[int, tuple[Part | None, dict[str, Any]]] = {}
        for route in routes:
            part = self._part(route)
            if len(route.positions) == len(given):
                positions = np.arange(len(given))
            else:
                positions = np.asarray(route.positions, np.int64)
            types = route.table_schema.known_type if route.table_schema else _no_type
            keys = pa.table(part.identity.identify(route.stored, types))
            if (part.identity.key or part.identity.merge_key) and not self._range.is_replay:
                constants = {"part": part.number, "file_rank": rank}
                numbered = keys.append_column("place", pa.array(first + positions))
                for name, value in constants.items():
                    numbered = numbered.append_column(name, pa.repeat(value, len(keys)))
                self._package.quarantine.add_passed(numbered.filter(passed[positions]))
            identified_by = {"identified_by": part.identity.columns}
            rejected = np.flatnonzero(np.isin(positions, list(rejections)))
            for position, row in zip(positions[rejected].tolist(), keys.take(rejected).to_pylist(), strict=True):
                identified[position] = part, row | identified_by
        if self._range.is_replay or not (rejections and self._engine.quarantines):
            return
        source, arrival = self._package.source.name, Version(file_rank=rank)
        if self._range.window:
            arrival = arrival.in_window(self._range.window)
        # A cursor decides which rows of a file are new, so with one, the same row can come in several files.
        file = origin.name if origin and not self._range.cursor_path else None
        taken: set[str] = set()
        if origin and file and origin.adds:
            taken = self._package.quarantine_index.keys_from(self._resource, file)
        for at, row in zip(sorted(rejections), given.take(sorted(rejections)).rows, strict=True):
            known_part, keys = identified.get(at, (None, {}))
            stored = {
                "resource_name": self._resource,
                "table_name": known_part and known_part.table_name,
                "declared": declarations(at).model_dump_json(exclude_defaults=True).removeprefix("{}") or None,
                "row_id": keys.get("row_id"),
                "row_scope": keys.get("row_scope"),
                "row_version": arrival._replace(value=keys.get("value"), place=first + at).to_json(),
                "identified_by": keys.get("identified_by"),
                "row_file": origin and origin.name,
                "row_probe": None if file else probe_of(row),
                **encode_row(source, self._resource, row, form),
            }
            if file:
                stored["row_key"] = line_key(source, self._resource, without_place(row), file)
            self._package.quarantine.add_rejected(stored, rejections[at], taken)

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
        """The rows whose table has another with their values in `columns`, which this load will not bring."""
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


def _no_type(column: str) -> None:
    return None
