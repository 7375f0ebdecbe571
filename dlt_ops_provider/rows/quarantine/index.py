"""Recognises the quarantined rows that no key can find, when a source gives them again.

Those are rows without a key, duplicates, and rows that were repaired. Only their digests are fetched, and only once a
run has rows, so an idle run reads nothing of the quarantine.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

from dlt_ops_provider.checks.batch import Batch
from dlt_ops_provider.destinations.sql import all_of, any_of, is_null, not_, select
from dlt_ops_provider.destinations.target import Target
from dlt_ops_provider.rows.identity import Identity
from dlt_ops_provider.store.quarantine import QuarantineTable, RowState, Selection
from dlt_ops_provider.store.row_json import row_key, values_digest
from dlt_ops_provider.tables.own import REJECTED


class IndexedRow(NamedTuple):
    row_key: str
    checks: list[str]
    is_repaired: bool


class ResourceIndex:
    """Hashing every row of a load would be slow, so a few fields of each quarantined row pick out the likely ones."""

    def __init__(self, source: str, resource: str, rows: Iterable[Any]) -> None:
        self._source, self._resource = source, resource
        self._probes: dict[tuple[str, ...], set[tuple[Any, ...]]] = defaultdict(set)
        self._rows: dict[str, list[IndexedRow]] = defaultdict(list)
        for key, probe, checks, is_repaired in rows:
            fields = json.loads(probe)
            self._probes[tuple(fields)].add(tuple(fields.values()))
            self._rows[values_digest(key)].append(IndexedRow(key, checks.split(", "), bool(is_repaired)))

    def find(self, given: Batch) -> dict[int, list[IndexedRow]]:
        """By position, the quarantined rows with just the values that a batch has there."""
        likely = sorted({at for names, probes in self._probes.items() for at in _probed(given, names, probes)})
        found = {}
        for at, row in zip(likely, given.take(likely).rows if likely else (), strict=True):
            if rows := self._rows.get(values_digest(row_key(self._source, self._resource, row))):
                found[at] = rows
        return found


class QuarantineIndex:
    """One extract's. It is empty on a destination without an adapter."""

    def __init__(self, target: Target, source: str) -> None:
        self._target, self._source = target, source
        self._keys_by_file: dict[str, set[str]] = {}

    @cached_property
    def resources(self) -> set[str]:
        """Those that have open or repaired rows."""
        adapter = self._target.adapter
        if not adapter or self._target.is_absent:
            return set()
        with self._target.connected():
            if "row_probe" not in adapter.own_columns(REJECTED):
                return set()
            sql = adapter.sql
            is_wanted = any_of(is_null(sql.own("replayed_at")), sql.own("is_repaired"))
            query = select(
                [sql.own("resource_name")],
                sql.own_table(REJECTED),
                sql.equal({"source_section": self._source}),
                is_wanted,
            )
            return {name for (name,) in adapter.run(query.distinct())}

    def keys_from(self, resource: str, file: str) -> set[str]:
        """Those of a file's rows that are open or replayed."""
        adapter = self._target.adapter
        if not adapter or self._target.is_absent:
            return set()
        if file not in self._keys_by_file:
            sql, table = adapter.sql, QuarantineTable(adapter, self._source)
            with self._target.connected():
                rows: Iterable[Any] = ()
                if "row_file" in adapter.own_columns(REJECTED):
                    counts = sql.own("state").neq(sql.value(RowState.SUPERSEDED))
                    rows = table.values(Selection(resource), ["row_key"], sql.equal({"row_file": file}), counts)
                self._keys_by_file[file] = {key for (key,) in rows}
        return self._keys_by_file[file]

    def of(self, resource: str, found_by: Identity | None) -> ResourceIndex:
        """`found_by` is how the commit finds the resource's other rows, if it can."""
        adapter = self._target.adapter
        if not (adapter and resource in self.resources):
            return ResourceIndex(self._source, resource, ())
        sql, table = adapter.sql, QuarantineTable(adapter, self._source)
        with self._target.connected():
            is_open = table.where(Selection(state=RowState.OPEN))
            if found_by:
                has_other_key = sql.own("identified_by").neq(sql.value(found_by.columns))
                is_open = all_of(is_open, any_of(is_null(sql.own("row_id")), has_other_key, table.failed("unique")))
            columns = ["row_key", "row_probe", "assertion_type", "is_repaired"]
            conditions = (
                not_(any_of(*(is_null(sql.own(name)) for name in ("row_key", "row_probe")))),
                any_of(is_open, sql.own("is_repaired")),
            )
            return ResourceIndex(self._source, resource, table.values(Selection(resource), columns, *conditions))


def _probed(given: Batch, names: tuple[str, ...], probes: set[tuple[Any, ...]]) -> Iterator[int]:
    if not names:
        yield from range(len(given))
        return
    for at, values in enumerate(zip(*map(given.values, names), strict=True)):
        try:
            if values in probes:
                yield at
        except TypeError:  # a list or an object, which no probe has
            continue
