"""`_dlt_rejected` as people and replays read it: each rejected row once, filtered and paged in SQL."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from functools import cached_property
from typing import Any

from pydantic import BaseModel, model_validator
from sqlglot import exp

from dlt_ops_provider.destinations.adapter import DestinationAdapter
from dlt_ops_provider.destinations.sql import Node, all_of, any_of, coalesce, count_rows, is_null, not_, select
from dlt_ops_provider.destinations.statements import StoredTime
from dlt_ops_provider.store.row_secrets import masked_json
from dlt_ops_provider.store.search import readings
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

    @model_validator(mode="before")
    @classmethod
    def _with_defaults(cls, row: dict[str, Any]) -> dict[str, Any]:
        """A page reads the table as it is, and cannot upgrade it."""
        state = RowState.REPLAYED if row.get("replayed_at") else RowState.OPEN
        defaults = {"state": state, "first_rejected_at": row["rejected_at"]}
        return defaults | {name: value for name, value in row.items() if value is not None}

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
    row_key: str | None = None
    """A row's key, or the start of one."""
    text: str | None = None
    """Found in the row, in any case, or else its whole key."""
    without_repairs_of: tuple[str, ...] = ()
    """The resources whose repaired rows are left out."""


class QuarantineTable:
    """One source's quarantine, through a connected adapter. Reading creates and changes nothing."""

    def __init__(self, adapter: DestinationAdapter, source: str) -> None:
        self.adapter, self.source, self._sql = adapter, source, adapter.sql

    def count(self, selection: Selection) -> int:
        return int(self.adapter.run(self._select([count_rows()], selection))[0][0]) if self._fields else 0

    def page(self, selection: Selection, limit: int, offset: int = 0) -> tuple[list[QuarantinedRow], int]:
        """Newest first, and how many there are in all."""
        if not self._fields:
            return [], 0
        query = self._newest_first(selection).select(exp.Window(this=count_rows())).limit(limit).offset(offset)
        if found := self.adapter.run(query):
            return [self._parse(row[:-1]) for row in found], int(found[0][-1])
        return [], self.count(selection) if offset else 0

    def all(self, selection: Selection) -> Iterator[QuarantinedRow]:
        """Newest first, fetched a few at a time."""
        if self._fields:
            yield from map(self._parse, self.adapter.stream(self._newest_first(selection)))

    def distinct(self, selection: Selection, *columns: str, where: Node = None) -> list[tuple[Any, ...]]:
        if not self._fields:
            return []
        query = self._select(list(map(self.column, columns)), selection, where)
        return list(map(tuple, self.adapter.run(query.distinct())))

    def kinds(self, selection: Selection) -> list[tuple[str, str]]:
        """Each resource and check that has rejected a row."""
        found = self.distinct(selection, "resource_name", "assertion_type")
        return [(resource, check) for resource, checks in found for check in checks.split(", ")]

    def values(self, selection: Selection, columns: list[str], *conditions: Node) -> Iterator[Any]:
        """Only these columns, of the selected rows that meet the conditions too."""
        return self.adapter.stream(self._select(list(map(self.column, columns)), selection, *conditions))

    def delete(self, selection: Selection) -> None:
        self.adapter.delete(REJECTED, self.where(selection))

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
        if selection.row_key is not None:
            conditions.append(self._starts("row_key", selection.row_key))
        if selection.before is not None:
            conditions.append(column("rejected_at") < sql.value(selection.before))
        if selection.check is not None:
            conditions.append(self.failed(selection.check))
        if selection.text:
            conditions.append(
                any_of(*self._contains(selection.text), self._text("row_key").eq(sql.value(selection.text)))
            )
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
        stored = {name: "_dlt_load_id" if name == "load_id" else name for name in QuarantinedRow.model_fields}
        return {name: column for name, column in stored.items() if column in self.adapter.own_columns(REJECTED)}

    def _select(self, columns: list[Node], selection: Selection, *conditions: Node) -> Node:
        return select(columns, self._sql.own_table(REJECTED), self.where(selection), *conditions)

    def _newest_first(self, selection: Selection) -> Node:
        query = self._select(list(map(self.column, self._fields.values())), selection)
        return query.order_by(self.column("rejected_at").desc(), self.column("row_json"))

    def _parse(self, row: Any) -> QuarantinedRow:
        return QuarantinedRow(**dict(zip(self._fields, row, strict=True)))

    def _text(self, name: str) -> Node:
        return coalesce(self.column(name), self._sql.value(""))

    def _starts(self, name: str, start: str) -> Node:
        return self._sql.position(self._text(name), start).eq(1)

    def _contains(self, text: str) -> Iterator[Node]:
        """One condition for each way to read a search. See `search.haystack`."""
        sql = self._sql
        shown = exp.Lower(this=coalesce(self.column("row_shown"), self.column("row_json")))
        haystack = exp.Replace(this=shown, expression=sql.value("}"), replacement=sql.value(","))
        for reading in readings(text):
            yield all_of(*(any_of(*(sql.position(haystack, piece) > 0 for piece in group)) for group in reading))
