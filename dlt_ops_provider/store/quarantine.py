"""`_dlt_rejected` as people and replays read it: each rejected row once, filtered and paged in SQL."""

import json
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from functools import cached_property, lru_cache
from typing import Any

from pydantic import BaseModel
from sqlglot import exp

from dlt_ops_provider.destinations.adapter import DestinationAdapter
from dlt_ops_provider.destinations.sql import Node, all_of, any_of, coalesce, count_rows, is_null, not_, select
from dlt_ops_provider.destinations.statements import StoredTime, as_time
from dlt_ops_provider.store.actions import Action
from dlt_ops_provider.store.row_secrets import masked_json
from dlt_ops_provider.store.search import FieldValue, spellings
from dlt_ops_provider.tables.own import REJECTED


class RowState(StrEnum):
    OPEN = "open"
    REPLAYED = "replayed"
    SUPERSEDED = "superseded"
    """A later load has brought the row or a newer version of it, or has found that the source no longer has it."""
    DISCARDED = "discarded"
    """A person has given it up. It stays so when a run rejects it again."""


class Declarations(BaseModel):
    """What only the run that rejected a row knew of it."""

    table: str | None = None
    """Its table's hints as dlt's typed JSON, where they came with the rows."""
    aliases: list[list[str]] = []
    """For each field of its model that has several names, those."""
    renames: list[str] = []
    """The fields that may be a sensitive one under a new name."""
    secrets: list[str] = []
    """The keys of dlt's settings whose secrets were in it."""
    hashed: list[str] = []
    """The paths at which it has digests."""
    hashed_by: str | None = None
    """The fingerprint of their key."""


class QuarantinedRow(BaseModel):
    """A row of `_dlt_rejected`. All but `first_rejected_at` is of the latest run that rejected it."""

    resource_name: str
    run_id: str
    assertion_type: str
    violation: str
    rejected_at: StoredTime
    first_rejected_at: StoredTime
    times_rejected: int = 1
    state: RowState
    row_json: str
    row_key: str = ""
    row_types: str | None = None
    row_version: str | None = None
    row_file: str | None = None
    table_name: str | None = None
    replayed_at: StoredTime | None = None
    replay_run_id: str | None = None
    violations: str | None = None
    row_shown: str | None = None
    declared: str | None = None
    load_id: str | None = None
    id: str | None = None
    """Its `_dlt_id`. Unlike `row_key`, which is a hash of its values, this cannot confirm a guess at a masked one."""
    is_repaired: bool = False

    @property
    def declarations(self) -> Declarations:
        return Declarations.model_validate_json(self.declared or "{}")

    @property
    def checks(self) -> list[str]:
        """The types of the checks that it failed."""
        return self.assertion_type.split(", ")

    @property
    def shown_json(self) -> str:
        """`row_json` without the secrets of the run that rejected it, nor any that this process knows."""
        return masked_json(self.row_shown or self.row_json)


@dataclass(frozen=True)
class Selection:
    """Which of a source's rows to read. A field that is None does not narrow it."""

    resource: str | None = None
    run_id: str | None = None
    """The id of the first or the latest run that rejected it, or the start of one."""
    check: str | None = None
    """The type of one of its checks. `unique` stands for `unique_columns` too."""
    before: datetime | None = None
    state: RowState | None = None
    ids: tuple[str, ...] | None = None
    column: str | None = None
    """That of `check`, as a `Group` has it."""
    closed_by: str | None = None
    """The id of the run that has replayed, superseded or discarded it."""
    text: str | None = None
    """Found in the row, in any case, or else its whole key."""
    fields: tuple[FieldValue, ...] = ()
    """These only narrow the rows down. Ask each whether it is in a row."""
    without_repairs_of: tuple[str, ...] = ()
    """The resources whose repaired rows are left out."""


class Order(StrEnum):
    NEWEST = "newest"
    OLDEST = "oldest"
    """By when they were first rejected."""
    REPEATED = "repeated"
    """Those that the most runs have rejected come first."""
    CHECK = "check"


@dataclass
class Group:
    """The rows of a resource that have failed one check on one column. A row is in a group for each that it fails."""

    resource: str
    check: str
    column: str
    """Empty for a check on whole rows, and for the rows that were rejected before columns were recorded."""
    last_rejected_at: datetime
    rows: int = 0
    open: int = 0


@lru_cache(maxsize=256)
def checks_json(failed: tuple[tuple[str, str], ...]) -> str:
    """The column `failed_checks`, for the type and the columns of each check that a row has failed."""
    return json.dumps(list(dict.fromkeys(failed)))


class QuarantineTable:
    """One source's quarantine, through a connected adapter. Reading creates and changes nothing."""

    def __init__(self, adapter: DestinationAdapter, source: str) -> None:
        self.adapter, self.source, self._sql = adapter, source, adapter.sql

    def count(self, selection: Selection) -> int:
        return int(self.adapter.run(self._select([count_rows()], selection))[0][0]) if self._fields else 0

    def page(
        self, selection: Selection, limit: int, offset: int = 0, order: Order = Order.NEWEST
    ) -> tuple[list[QuarantinedRow], int]:
        """Some of the rows, and how many there are in all."""
        rows = self.rows(selection, limit, offset, order)
        is_last = len(rows) < limit and (rows or not offset)
        return rows, offset + len(rows) if is_last else self.count(selection)

    def rows(
        self, selection: Selection, limit: int, offset: int = 0, order: Order = Order.NEWEST
    ) -> list[QuarantinedRow]:
        if not self._fields:
            return []
        return list(map(self._parse, self.adapter.run(self._sorted(selection, order).limit(limit).offset(offset))))

    def all(self, selection: Selection, order: Order | None = None) -> Generator[QuarantinedRow, None, None]:
        """Fetched a few at a time. Without an order, newest first and then by their values."""
        if self._fields:
            yield from map(self._parse, self.adapter.stream(self._sorted(selection, order)))

    def distinct(self, selection: Selection, *columns: str, where: Node = None) -> list[tuple[Any, ...]]:
        if not self._fields:
            return []
        query = self._select(list(map(self.column, columns)), selection, where)
        return list(map(tuple, self.adapter.run(query.distinct())))

    def groups(self, selection: Selection) -> tuple[list[Group], int, int]:
        """Those with the most open rows first. Then how many rows there are, and how many are open, each once."""
        if not self._fields:
            return [], 0, 0
        present = [name for name in ("failed_checks",) if name in self.adapter.own_columns(REJECTED)]
        keys = list(map(self.column, ["resource_name", "assertion_type", *present]))
        totals = [count_rows(), exp.Count(this=self.column("replayed_at")), exp.Max(this=self.column("rejected_at"))]
        query = self._select([*totals, *keys], selection).group_by(*(key.copy() for key in keys))
        found: dict[tuple[str, str, str], Group] = {}
        all_rows = all_open = 0
        for rows, closed, latest, resource, types, *failed in self.adapter.run(query):
            all_rows, all_open = all_rows + rows, all_open + rows - closed
            pairs = json.loads(failed[0]) if any(failed) else [(each, "") for each in set(types.split(", "))]
            for check, column in pairs:
                group = found.setdefault((resource, check, column), Group(resource, check, column, as_time(latest)))
                group.rows, group.open = group.rows + rows, group.open + rows - closed
                group.last_rejected_at = max(group.last_rejected_at, as_time(latest))
        ordered = sorted(found, key=lambda key: (-found[key].open, -found[key].rows, key))
        return [found[key] for key in ordered], all_rows, all_open

    def values(self, selection: Selection, columns: list[str], *conditions: Node) -> Iterator[Any]:
        """Only these columns, of the selected rows that meet the conditions too."""
        return self.adapter.stream(self._select(list(map(self.column, columns)), selection, *conditions))

    def delete(self, selection: Selection) -> None:
        self.adapter.delete(REJECTED, self.where(selection))

    def discard(self, selection: Selection, action: Action, *conditions: Node) -> None:
        closing = {"replayed_at": action.acted_at, "replay_run_id": action.run_id or action.action_id}
        self.adapter.update(REJECTED, {"state": RowState.DISCARDED, **closing}, self.where(selection), *conditions)

    def column(self, name: str) -> Node:
        """Null for one that the table does not have yet."""
        return self._sql.own(name) if name in self.adapter.own_columns(REJECTED) else exp.null()

    def where(self, selection: Selection) -> Node:
        sql, column = self._sql, self.column
        conditions = [sql.equal({"source_section": self.source})]
        if selection.resource is not None:
            conditions.append(sql.equal({"resource_name": selection.resource}))
        if selection.run_id is not None:
            conditions.append(any_of(*(self._starts(name, selection.run_id) for name in ("run_id", "first_run_id"))))
        if selection.ids is not None:
            conditions.append(sql.among(self._text("_dlt_id"), selection.ids))
        if selection.closed_by is not None:
            conditions.append(self._text("replay_run_id").eq(sql.value(selection.closed_by)))
        if selection.before is not None:
            conditions.append(column("rejected_at") < sql.value(selection.before))
        if selection.check is not None:
            conditions.append(self.failed(selection.check))
        if selection.check is not None and selection.column is not None:
            conditions.append(self._failed_on(selection.check, selection.column))
        if selection.text:
            found = self._has_any(exp.Lower(this=self._shown()), spellings(selection.text))
            conditions.append(any_of(found, self._text("row_key").eq(sql.value(selection.text))))
        conditions += [self._has_any(self._shown(), pieces) for each in selection.fields for pieces in each.pieces()]
        if selection.without_repairs_of:
            is_theirs = sql.among(column("resource_name"), selection.without_repairs_of)
            conditions.append(not_(all_of(is_theirs, coalesce(column("is_repaired"), exp.false()))))
        if selection.state == RowState.OPEN:
            conditions.append(is_null(column("replayed_at")))
        elif selection.state:
            state = coalesce(column("state"), sql.value(RowState.REPLAYED))
            conditions += [not_(is_null(column("replayed_at"))), state.eq(sql.value(selection.state))]
        return all_of(*conditions)

    def failed(self, check: str) -> Node:
        """The condition that a row has failed a type of check."""
        sql, comma = self._sql, self._sql.value(", ")
        listed = exp.DPipe(this=exp.DPipe(this=comma, expression=self.column("assertion_type")), expression=comma)
        names = [check, "unique_columns"] if check == "unique" else [check]
        return any_of(*(sql.position(exp.paren(listed), f", {name}, ") > 0 for name in names))

    @cached_property
    def _fields(self) -> dict[str, str]:
        """The columns that the table has, by their fields of `QuarantinedRow`."""
        stored = {name: name for name in QuarantinedRow.model_fields} | {"load_id": "_dlt_load_id", "id": "_dlt_id"}
        return {name: column for name, column in stored.items() if column in self.adapter.own_columns(REJECTED)}

    def _select(self, columns: list[Node], selection: Selection, *conditions: Node) -> Node:
        return select(columns, self._sql.own_table(REJECTED), self.where(selection), *conditions)

    def _sorted(self, selection: Selection, order: Order | None) -> Node:
        """A page breaks ties by id, as the order of the rows' values would say something of masked ones."""
        keys = {
            None: {"rejected_at": True, "row_json": False},
            Order.NEWEST: {"rejected_at": True},
            Order.OLDEST: {"first_rejected_at": False, "rejected_at": False},
            Order.REPEATED: {"times_rejected": True, "rejected_at": True},
            Order.CHECK: {"assertion_type": False, "failed_checks": False, "rejected_at": True},
        }[order] | {"_dlt_id": False}
        present = self.adapter.own_columns(REJECTED)
        by = [
            self.column(name).desc() if is_down else self.column(name)
            for name, is_down in keys.items()
            if name in present
        ]
        return self._select(list(map(self.column, self._fields.values())), selection).order_by(*by)

    def _parse(self, row: Any) -> QuarantinedRow:
        """With defaults for what an earlier format lacks, as a page reads the table as it is and cannot upgrade it."""
        found = {name: value for name, value in zip(self._fields, row, strict=True) if value is not None}
        found.setdefault("state", RowState.REPLAYED if "replayed_at" in found else RowState.OPEN)
        found.setdefault("first_rejected_at", found["rejected_at"])
        return QuarantinedRow.model_validate(found)

    def _text(self, name: str) -> Node:
        return coalesce(self.column(name), self._sql.value(""))

    def _starts(self, name: str, start: str) -> Node:
        return self._sql.position(self._text(name), start).eq(1)

    def _failed_on(self, check: str, column: str) -> Node:
        failed = self._has_any(self._text("failed_checks"), [json.dumps([check, column])])
        return failed if column else any_of(failed, is_null(self.column("failed_checks")))

    def _shown(self) -> Node:
        return coalesce(self.column("row_shown"), self.column("row_json"))

    def _has_any(self, text: Node, pieces: Iterable[str]) -> Node:
        return any_of(*(self._sql.position(text.copy(), piece) > 0 for piece in pieces))
