"""Removes rows from wherever they are stored, and has every later run leave them out."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
from dlt.common.schema import Schema, utils

from dlt_ops_provider.destinations.adapter import DestinationAdapter
from dlt_ops_provider.destinations.apply.merge import delete_with_children
from dlt_ops_provider.destinations.apply.staged import StagedTable
from dlt_ops_provider.destinations.owners import is_own_row, other_source_in
from dlt_ops_provider.destinations.sql import Node, aliased, all_of, exists, is_in, select
from dlt_ops_provider.destinations.target import Target
from dlt_ops_provider.errors import ConfigError
from dlt_ops_provider.operations.access import open_destination
from dlt_ops_provider.operations.keys import NamedRows
from dlt_ops_provider.operations.quarantine import require_known
from dlt_ops_provider.rows.identity import fetched_column, types_of
from dlt_ops_provider.rows.personal.fields import Fields
from dlt_ops_provider.rows.personal.stored import keyed_lists
from dlt_ops_provider.sources.context import SourceContext
from dlt_ops_provider.stages.handoff import Handoff
from dlt_ops_provider.stages.personal.traces import live_schema, removing_values
from dlt_ops_provider.stages.upgrade import writable_store
from dlt_ops_provider.store import Store
from dlt_ops_provider.store.actions import Action
from dlt_ops_provider.store.quarantine import Selection
from dlt_ops_provider.tables.key_text import key_text
from dlt_ops_provider.tables.own import LINE_TEXT, REJECTED
from dlt_ops_provider.tables.types import to_values

_OLD_COPIES = {
    "duckdb": "The file's free blocks keep deleted rows until they are used again. COPY FROM DATABASE makes a file "
    "without them.",
    "postgres": "Deleted rows stay on disk until VACUUM FULL rewrites their table, and in the WAL's archive and in "
    "backups until those expire.",
    "bigquery": "Time travel keeps deleted rows for the dataset's max_time_travel_hours, 2 to 7 days, and fail-safe "
    "for 7 more. Table snapshots and clones keep them until they are dropped.",
    "snowflake": "Time Travel keeps deleted rows for DATA_RETENTION_TIME_IN_DAYS, which 0 ends, and Fail-safe for 7 "
    "days more. Clones keep them until they are dropped.",
    "filesystem": "Old versions of a Delta table keep deleted rows until VACUUM. Those of an Iceberg table keep them "
    "until their snapshots are expired and orphan files removed. A bucket with versioning keeps every old file until "
    "a lifecycle rule expires it.",
}
_ANY_OLD_COPIES = "The destination's backups and history keep deleted rows until they expire."


@dataclass
class Erasure:
    """What an erasure removes."""

    rows: dict[str, int] = field(default_factory=dict)
    """By top-level table, with all versions of each."""
    nested: list[str] = field(default_factory=list)
    quarantined: int = 0
    folders: int = 0
    left: list[str] = field(default_factory=list)
    """The source's other tables, whose rows have keys of their own."""
    old_copies: str = ""


@dataclass
class Erase:
    """No connection or lock is kept between `plan` and `apply`, as a person may take any time to answer."""

    ctx: SourceContext
    resource: str
    pairs: Sequence[tuple[str, str]]
    dataset: str | None

    def plan(self) -> Erasure:
        with self._opened() as (target, store):
            return self._find(target, store, live_schema(self.ctx, target))[0]

    def apply(self) -> Erasure:
        """In one commit. Rows that have loaded since the plan was shown go too."""
        with self._opened() as (target, store), store.adapter.lock(self.ctx.name):
            adapter, sql, schema = store.adapter, store.adapter.sql, live_schema(self.ctx, target)
            erasure, named, quarantined = self._find(target, store, schema)
            tables = [table for table, count in erasure.rows.items() if count]
            shared = {table for table in tables if other_source_in(adapter, schema, table)}
            changed = {each for table in tables for each in _with_lists(schema, table)}
            with removing_values(self.ctx, target, store, schema, changed, []) as transaction:
                for name in tables:
                    keys, table = named.in_table(name), schema.tables[name]
                    columns = {column: table["columns"][column] for column in keys}
                    staged = transaction.stage({"name": name, "columns": columns}, pa.table(keys).to_batches())
                    is_named = exists(aliased(staged, "s"), sql.join_on(keys, "t", "s"))
                    is_ours = is_own_row(adapter, schema.name, table) if name in shared else None
                    transaction.steps += _deleting(adapter, schema, name, all_of(is_named, is_ours))
                if quarantined:
                    adapter.delete(REJECTED, sql.among(sql.own("row_key"), quarantined), source_section=self.ctx.name)
                store.actions.record(self._actions(named, erasure))
        return erasure

    @contextmanager
    def _opened(self) -> Iterator[tuple[Target, Store]]:
        with open_destination(self.ctx, self.dataset, "erase") as (target, _), target.connected():
            target.hides_rows = True  # an error may quote the key
            yield target, writable_store(target, self.ctx.source)

    def _find(self, target: Target, store: Store, schema: Schema) -> tuple[Erasure, NamedRows, list[str]]:
        named = NamedRows(self.ctx, target, schema, self.resource, self.pairs)
        excluded = Fields(self.ctx.source.settings.columns_of(self.resource, "exclude_columns"))
        if path := next(filter(excluded.covering, named.given), None):
            raise ConfigError(f"--key: {path!r} is in exclude_columns, so no run could tell those rows; use another")
        if not named.tables:
            require_known(store, self.resource)
        quarantined = [key for name in named.resources for key in self._quarantined(store, named, name)]
        reached = sorted({each for table in named.tables for each in _with_lists(schema, table)})
        nested = [each["name"] for table in reached for each in _with_nested(schema, table)]
        others = {each["name"] or "" for each in schema.data_tables(seen_data_only=True) if "parent" not in each}
        erasure = Erasure(
            rows={table: _count(target, store, schema, table, named.in_table(table)) for table in named.tables},
            nested=[table for table in nested if table not in named.tables],
            quarantined=len(quarantined),
            folders=len(Handoff(self.ctx).run_ids()),
            left=sorted(others.difference(reached)),
            old_copies=_OLD_COPIES.get(target.client.config.destination_type, _ANY_OLD_COPIES),
        )
        return erasure, named, quarantined

    def _quarantined(self, store: Store, named: NamedRows, resource: str) -> list[str]:
        """A line that could not be read has no columns, so it goes if it has all words of a key."""
        found = named.in_quarantine(store.quarantine, Selection(resource))
        keys = [
            [rf"(?<!\w){re.escape(value)}(?!\w)" for value in key] for key in zip(*named.given.values(), strict=True)
        ]
        for stored in store.quarantine.all(Selection(resource, check="schema")):
            line = str(json.loads(stored.row_json).get(LINE_TEXT) or "")
            if any(all(re.search(word, line) for word in key) for key in keys):
                found.append(stored.row_key)
        return found

    def _actions(self, named: NamedRows, erasure: Erasure) -> Iterator[Action]:
        detail = (
            f"{len(named.digests):,} key(s) of {', '.join(named.given)}: {sum(erasure.rows.values()):,} row(s), and "
            f"{erasure.quarantined:,} in quarantine"
        )
        for resource in named.resources:
            for digest in sorted(named.digests):
                yield Action(
                    action="erase",
                    actor=self.ctx.host.user(),
                    resource_name=resource,
                    detail=detail,
                    removes_values=True,
                    key_columns=named.key.model_dump_json(),
                    key_digest=digest,
                )


def _deleting(adapter: DestinationAdapter, schema: Schema, table: str, condition: Node) -> Iterator[Node]:
    """Children first, as they are found through their parents."""
    sql = adapter.sql
    for name in _linked_lists(schema, table):
        ids = select([sql.own("_dlt_id", "t")], sql.table(table, "t"), condition.copy())
        yield from _deleting(adapter, schema, name, is_in(sql.own("_dlt_root_id", "t"), ids))
    yield from delete_with_children(StagedTable(adapter, _with_nested(schema, table), {}), condition)


def _linked_lists(schema: Schema, table: str) -> list[str]:
    """Those of its lists with a key of their own whose elements name their row."""
    lists = keyed_lists(schema, table)
    return [name for name in lists if "_dlt_root_id" in map(str.lower, schema.get_table_columns(name))]


def _with_lists(schema: Schema, table: str) -> list[str]:
    return [table, *_linked_lists(schema, table)]


def _with_nested(schema: Schema, table: str) -> list[Any]:
    return [each for each in utils.get_nested_tables(schema.tables, table) if utils.has_table_seen_data(each)]


def _count(target: Target, store: Store, schema: Schema, table: str, keys: dict[str, Any]) -> int:
    if not keys:
        return 0
    rows = store.adapter.rows_among(table, list(keys), set(to_values(next(iter(keys.values())))))
    types = (types_of(schema.tables[table]["columns"], target.storage, name) for name in keys)
    found = key_text([fetched_column([row[at] for row in rows], kind) for at, kind in enumerate(types)])
    wanted = set(key_text(list(keys.values())).to_pylist())
    return sum(key in wanted for key in found.to_pylist())
