"""Finds the open rows that a load supersedes. It runs under the load's lock, and fetches only rows whose key it has."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from dlt_ops_provider.checks.batch import Batch
from dlt_ops_provider.destinations.sql import Node, any_of, coalesce, is_null
from dlt_ops_provider.rows.cursor.bounds import FAR_AHEAD
from dlt_ops_provider.rows.identity import Identity, Types, Version, comparable, newest
from dlt_ops_provider.rows.quarantine.resource import Part
from dlt_ops_provider.store.quarantine import QuarantineTable, RowState, Selection
from dlt_ops_provider.store.row_json import decode_row

IDENTITY = ["row_key", "row_id", "row_scope", "row_version", "identified_by"]
"""The columns of `_dlt_rejected` that say which row a row is."""
_OPEN = pa.schema(dict.fromkeys([*IDENTITY, "_dlt_load_id"], pa.string()))
MOST_TO_LOOK_UP, _ROWS_AT_ONCE = 1000, 10_000


class OpenRows:
    """Reads the identities of one resource's open rows for one table, as Arrow tables."""

    def __init__(self, table: QuarantineTable, resource: str, table_name: str | None, identity: Identity) -> None:
        self._table, self._identity, self._sql = table, identity, table.adapter.sql
        self._selection = Selection(resource, state=RowState.OPEN)
        name = table.column("table_name")
        self._of_table = any_of(is_null(name), name.eq(self._sql.value(table_name))) if table_name else None
        self._identified_by = coalesce(table.column("identified_by"), self._sql.value(""))

    @staticmethod
    def none() -> Any:
        return _OPEN.empty_table()

    def all(self, types: Types) -> Any:
        return pa.concat_tables([self.fetch(), self.identify_anew(types)])

    def fetch(self, keys: Any = None) -> Any:
        """All open rows, or at least those that share a `row_id` or a `row_scope` with a row of `keys`."""
        conditions = [self._of_table, self._identified_by.eq(self._sql.value(self._identity.columns))]
        if keys is not None and len(keys) <= MOST_TO_LOOK_UP:
            conditions.append(any_of(*(self._among(name, keys[name]) for name in ("row_id", "row_scope"))))
        pages = _pages(self._table.values(self._selection, _OPEN.names, *conditions))
        return pa.concat_tables(
            [_OPEN.empty_table(), *(pa.table(list(zip(*page, strict=True)), schema=_OPEN) for page in pages)]
        )

    def identify_anew(self, types: Types) -> Any:
        """The rows that were rejected under another key or cursor, identified by the current ones."""
        is_outdated = self._identified_by.neq(self._sql.value(self._identity.columns))
        columns = ["row_key", "row_version", "_dlt_load_id", "row_json", "row_types"]
        tables = [_OPEN.empty_table()]
        for page in _pages(self._table.values(self._selection, columns, self._of_table, is_outdated)):
            row_keys, versions, load_ids, texts, row_types = zip(*page, strict=True)
            found = self._identity.identify(Batch(list(map(decode_row, map(json.loads, texts), row_types))), types)
            values = zip(versions, found["value"].to_pylist(), strict=True)
            anew = [Version.parse(version, None)._replace(value=value).to_json() for version, value in values]
            identified_by = [self._identity.columns] * len(page)
            tables.append(
                pa.table([row_keys, found["row_id"], found["row_scope"], anew, identified_by, load_ids], schema=_OPEN)
            )
        return pa.concat_tables(tables)

    def _among(self, name: str, values: Any) -> Node:
        return self._sql.among(self._table.column(name), values.unique().drop_null().to_pylist())


def having(rows: Any, column: str, values: Any) -> Any:
    """The rows of an Arrow table that have one of these texts in a column."""
    wanted = values.drop_null() if isinstance(values, pa.ChunkedArray) else pa.array(list(values), pa.string())
    return rows.filter(pc.is_in(rows[column], wanted))


def related(passed: Any, stored: Any, rejected: Any) -> Any:
    """The passed rows that matter to `superseded`: those with an open row's key or merge key."""
    ids = pa.chunked_array([*stored["row_id"].chunks, *rejected["row_id"].chunks], pa.string()).drop_null()
    return passed.filter(
        pc.or_(pc.is_in(passed["row_id"], ids), pc.is_in(passed["row_scope"], stored["row_scope"].drop_null()))
    )


def superseded(part: Part, stored: Any, rejected: Any, passed: Any, load_id: str) -> Iterator[str]:
    """The keys of those of a part's open rows that its `passed` rows put an end to.

    `stored` were open before this load, and `rejected` are its own, which take their place where they are the same.
    """
    this_load = Version().in_window(part.extract_range.window)
    stored = stored.filter(pc.invert(pc.is_in(stored["row_key"], rejected["row_key"])))
    if part.unread_scopes is not None:  # the source no longer has them
        read = pa.chunked_array([*passed["row_scope"].chunks, *rejected["row_scope"].chunks], pa.string())
        whole = having(stored, "row_scope", read)
        whole = whole.filter(pc.less_equal(whole["_dlt_load_id"].fill_null(""), load_id))  # not what was read later
        is_unread = pc.is_in(whole["row_scope"], pa.array(part.unread_scopes, pa.string()))
        yield from whole.filter(pc.invert(is_unread))["row_key"].to_pylist()
    rejected = rejected.append_column("_dlt_load_id", pa.repeat(this_load.load_id, len(rejected)))
    by_id = _versions_by_id(pa.concat_tables([stored, rejected.select(_OPEN.names)]), passed["row_id"])
    landing = defaultdict(list)
    for row in having(passed, "row_id", by_id).to_pylist():
        version = this_load._replace(value=row["value"], file_rank=row["file_rank"], place=row["place"])
        landing[row["row_id"]].append(version)
    for row_id, versions in landing.items():
        yield from _older(part, by_id[row_id], versions)


def superseded_in_replay(part: Part, stored: Any, closed: Mapping[str, RowState]) -> Iterator[str]:
    """A replayed row keeps the version that it was rejected with, and so can lose to another of the same replay."""
    replayed = {key for key, state in closed.items() if state == RowState.REPLAYED}
    counts = pc.value_counts(stored["row_id"].drop_null())
    repeated = pa.chunked_array([counts.field("values").filter(pc.greater(counts.field("counts"), 1))])
    for rows in _versions_by_id(stored, repeated).values():
        if landing := [version for key, version in rows if key in replayed]:
            yield from (key for key in _older(part, rows, landing) if part.has_versions or key not in replayed)


def _versions_by_id(rows: Any, ids: Any) -> dict[str, list[tuple[str, Version]]]:
    """For each of these ids, the `row_key` and version of its open rows."""
    found = defaultdict(list)
    for row in having(rows, "row_id", ids).to_pylist():
        found[row["row_id"]].append((row["row_key"], Version.parse(row["row_version"], row["_dlt_load_id"])))
    return found


def _older(part: Part, rows: Sequence[tuple[str, Version]], landing: Sequence[Version]) -> Iterator[str]:
    """Of the open rows with one key, the `row_key` of those that are older than a version that lands."""
    versions = comparable([*(version for _, version in rows), *landing])
    if not part.has_versions:  # an append has each version, and knows one by its key and its cursor value
        values = [each.value for each in versions[len(rows) :] if each.value is not None]
        yield from (key for (key, _), version in zip(rows, versions, strict=False) if version.value in values)
        return
    if part.identity.is_cursor:  # a row dated 2206 does not outlast its correction
        horizon = datetime.now(UTC) + FAR_AHEAD
        versions = [each._replace(value=None) if _is_after(each.value, horizon) else each for each in versions]
    winner = newest(versions[len(rows) :], part.identity)
    for (key, _), version in zip(rows, versions, strict=False):
        if winner.is_newer(version, highest_wins=part.identity.highest_wins):
            yield key


def _is_after(value: object, moment: datetime) -> bool:
    return isinstance(value, datetime) and value > moment


def _pages(rows: Iterator[Any]) -> Iterator[list[Any]]:
    while page := list(islice(rows, _ROWS_AT_ONCE)):
        yield page
