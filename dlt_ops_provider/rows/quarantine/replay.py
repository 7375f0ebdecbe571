"""Sends open rows down their resource's own pipe, so that they take the ordinary way and feed its transformers."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby, islice
from typing import Any

from dlt.extract import DltResource, DltSource
from dlt.extract.items import TableNameMeta

from dlt_ops_provider.checks.batch import Batch, Row
from dlt_ops_provider.checks.plan import Assertion, Plan
from dlt_ops_provider.checks.policy import Policy
from dlt_ops_provider.checks.types import BatchCheck, KeyCheck, SchemaCheck
from dlt_ops_provider.destinations.sql import select
from dlt_ops_provider.destinations.target import Target
from dlt_ops_provider.dlt_bridge.pipes import Envelope, replace_data
from dlt_ops_provider.dlt_bridge.resources import parent_chain
from dlt_ops_provider.rows.identity import Version, comparable
from dlt_ops_provider.rows.normalize.table_schema import TableSchema
from dlt_ops_provider.rows.pipe.processor import FilteredBatch
from dlt_ops_provider.rows.pipe.read import FileOrigin, unreadable
from dlt_ops_provider.rows.pipe.step import RowStep
from dlt_ops_provider.rows.quarantine.candidates import Candidate, Candidates
from dlt_ops_provider.rows.quarantine.index import existing_rows
from dlt_ops_provider.store.files import FileRecords
from dlt_ops_provider.store.quarantine import RowState
from dlt_ops_provider.store.row_json import TABLES, Form, form_of, is_columnar
from dlt_ops_provider.tables.load import BackfillOrReplay
from dlt_ops_provider.tables.write_mode import WriteMode

_PAGE = 1000
_QUARANTINE = Policy(on_failure="quarantine")


def row_by_row(plan: Plan, resources: Sequence[str]) -> Plan:
    """Today's checks, as a replay applies them: a row that would fail the run stays open, and the others go on."""

    def adapted(assertions: Sequence[Assertion]) -> list[Assertion]:
        kept = [each for each in assertions if not isinstance(each.check, BatchCheck | SchemaCheck)]
        kept = [
            replace(each, policy=Policy(on_failure="warn") if each.policy.on_failure == "warn" else _QUARANTINE)
            for each in kept
        ]
        return [*kept, Assertion("schema", SchemaCheck(), _QUARANTINE, ())]

    return replace(plan, resources={name: adapted(plan.resources.get(name, ())) for name in resources})


@dataclass
class _Page(Envelope):
    """Rows that came in one form, for one table."""

    resource: str
    candidates: list[Candidate]


class Replay:
    """Each page travels from the head of its pipe in an envelope, which only its own resource's step opens."""

    def __init__(
        self, source: DltSource, candidates: Candidates, target: Target, covered: Sequence[BackfillOrReplay]
    ) -> None:
        """Narrows the source to the resources that have open rows, and those that they feed."""
        self.closed: dict[str, RowState] = {}
        self.repaired: list[str] = []
        self._rejected_by: dict[str, str] = {}
        self.still_open = Counter[str]()
        """By the reason."""
        self.unchecked = Counter[RowState]()
        """The rows that never reach the checks, by the state that they end in."""
        self._candidates, self._target = candidates, target
        self._windows = {each.load_id: each.window for each in covered if each.window}
        self._replays = {each.load_id for each in covered if not each.window}
        self._latest_load, self._file_ranks = cache(self._read_latest_load), cache(self._read_file_ranks)
        wanted = set(+candidates.counts)
        selected = source.selected_resources.items()
        source.resources.select(*(name for name, each in selected if wanted & {r.name for r in parent_chain(each)}))
        for name in wanted - {each.name for each in source.resources.extracted}:
            self._leave_open(f"resource {name!r} is not selected", candidates.counts[name])

    def feed(self, steps: Sequence[RowStep], trim: Callable[[str, Row], Row]) -> None:
        """`trim` takes from a resource's row the columns that have been excluded since it was rejected."""
        self._trim = trim
        for step in steps:
            step.on_envelope = self._open
            if not step.resource.is_transformer:
                below = [each.resource for each in steps if parent_chain(each.resource)[-1].name == step.resource.name]
                replace_data(step.resource, self._pages([each.name for each in below]))

    def rejected_by(self, resource: DltResource) -> str | None:
        """If it has been fed replayed rows: the latest load that rejected one of those, or of its own."""
        loads = [self._rejected_by.get(each.name, "") for each in parent_chain(resource)]
        return max(loads) if any(loads[1:]) else None

    def _pages(self, resources: Sequence[str]) -> Iterator[_Page]:
        def kind(each: Candidate) -> object:
            stored = each.stored
            return stored.load_id, stored.table_name, stored.declared, stored.row_file, _form(each)

        for name in resources:
            for _, rows in groupby(self._candidates.of(name), kind):
                while page := list(islice(rows, _PAGE)):
                    yield _Page(name, page)

    def _open(self, step: RowStep, page: _Page) -> Any:
        if page.resource != step.resource.name:
            return page if step.feeds else None
        has_form = form_of(page.candidates[0].stored.row_types) is not None
        if step.feeds and not step.processor.loads and not has_form:
            self._leave_open("0.1.0 did not record in which form its transformers take it", len(page.candidates))
            return None
        candidates, filtered = self._filter(step, page.candidates)
        if not candidates:
            return None
        onward, outcome = step.pass_on(filtered)
        for at, each in enumerate(candidates):
            if reasons := outcome.rejections.get(at):
                checks = ", ".join(dict.fromkeys(reason.assertion.key for reason in reasons))
                self.still_open[f"it fails {checks.replace('()', '')}"] += 1
            else:
                self.closed[each.stored.row_key] = RowState.REPLAYED
                latest = self._rejected_by.get(page.resource, "")
                self._rejected_by[page.resource] = max(latest, each.stored.load_id or "")
                if each.is_repaired:
                    self.repaired.append(each.stored.row_key)
        if step.cursor and (originals := [each.original for each in candidates if each.is_repaired]):
            given = Batch(originals)  # the source still has them, and they may be further on than their repairs
            typed = step.validate(given).batch
            step.cursor.note_replayed(step.cursor_side(given, typed), typed)
        if not (onward and step.feeds and has_form):
            return None
        return onward if filtered.form == "page" else iter(onward)

    def _filter(self, step: RowStep, page: list[Candidate]) -> tuple[list[Candidate], FilteredBatch]:
        """In the place of a cursor: leave out the rows that must not land, whatever the checks say."""
        first, resource = page[0].stored, step.resource
        is_named = first.table_name not in (None, resource.table_name) and not resource.has_dynamic_table_name
        meta = TableNameMeta(first.table_name or "") if is_named else None
        step.processor.use_stored_hints(first.declarations.table)
        step.processor.read_from(FileOrigin(first.row_file, page[0].version.file_rank) if first.row_file else None)
        given = Batch([self._trim(resource.name, each.row) for each in page])
        validated = step.validate(given)
        filtered = FilteredBatch(given, validated.batch, validated.mismatches, [meta] * len(given), _form(page[0]))
        if step.bounds.declared is not None:
            step.follow(step.bounds.declared).require_usable(
                step.cursor_side(given, filtered.typed), filtered.mismatches
            )
        filtered.mismatches |= unreadable(given.rows)
        left_out: dict[int, str | None] = dict.fromkeys(validated.discarded, "its contract would discard it")
        if table_schema := _table_of(step, filtered):
            left_out = dict(self._duplicates(step, table_schema, page, filtered.typed)) | left_out
            left_out |= self._outdated(step, table_schema, page, filtered.typed)
        for at, reason in left_out.items():
            if reason:
                self._leave_open(reason, 1)
            else:
                self.closed[page[at].stored.row_key] = RowState.SUPERSEDED
                self.unchecked[RowState.SUPERSEDED] += 1
        step.extracted += len(page) - len(left_out)
        return [each for at, each in enumerate(page) if at not in left_out], filtered.without(left_out)

    def _outdated(
        self, step: RowStep, table_schema: TableSchema, page: Sequence[Candidate], rows: Batch
    ) -> Iterator[tuple[int, str | None]]:
        """The rows that are older than the table's, with None; and those that may be, with why they stay open.

        A commit supersedes what it can. This finds the rest: what a window rejected of the past, rows whose key a
        repair has mended, and those that were open before an upgrade.
        """
        mode, load_id = WriteMode.of(table_schema.table), page[0].stored.load_id or ""
        if mode.deletes == "nothing":
            return
        identity = step.processor.quarantine.identity(mode, table_schema)
        values = identity.identify(rows, table_schema.known_type)["value"].to_pylist()
        key, ranks = mode.key or mode.merge_key, self._file_ranks() if page[0].version.file_rank else None
        existing = existing_rows(self._target, table_schema, rows, key, identity.version, ranks)
        is_replaced = mode.disposition == "replace" or (mode.deletes == "table" and not mode.key)
        may_be_deleted = mode.hard_delete and not page[0].stored.violations  # 0.1.0 did not follow deletions
        for at, others in enumerate(existing):
            own = page[at].version._replace(value=values[at] if mode.key else None)
            own, *others = comparable([own, *(self._as_loaded(each, own.file_rank) for each in others)])
            if any(each.is_newer(own, highest_wins=identity.highest_wins) for each in others):
                yield at, None if mode.key else "a later load has replaced the rows of its merge key"
            elif is_replaced and self._latest_load(table_schema) > load_id:
                yield at, "the table has been replaced since it was rejected"
            elif may_be_deleted and not others and self._latest_load(table_schema) > load_id:
                yield at, "its key is not in the table, and another load may have deleted it"

    def _as_loaded(self, version: Version, file_rank: int) -> Version:
        """What a replay loaded had arrived earlier. A row of no known file ranks with the one that is replayed."""
        version = version._replace(file_rank=version.file_rank or file_rank, place=-1)
        if version.load_id in self._replays:
            return version._replace(load_id="")
        return version.in_window(self._windows[version.load_id]) if version.load_id in self._windows else version

    def _duplicates(
        self, step: RowStep, table_schema: TableSchema, page: Sequence[Candidate], rows: Batch
    ) -> Iterator[tuple[int, str | None]]:
        """The rows that would fail `unique` beside the rows that they came with."""
        mode = WriteMode.of(table_schema.table)
        for assertion in step.processor.engine.assertions:
            columns = assertion.check.columns
            if (
                isinstance(assertion.check, KeyCheck)
                and assertion.policy == _QUARANTINE
                and not mode.is_merged_by(columns)
            ):
                for at, others in enumerate(existing_rows(self._target, table_schema, rows, columns, None)):
                    stored = page[at].stored
                    if any(assertion.type in stored.checks or each.load_id == stored.load_id for each in others):
                        yield at, f"it fails {assertion.key} against the table"

    def _leave_open(self, reason: str, rows: int) -> None:
        self.still_open[reason] += rows
        self.unchecked[RowState.OPEN] += rows

    def _read_file_ranks(self) -> dict[str | None, int]:
        adapter = self._target.adapter
        assert adapter
        with self._target.connected():
            records = FileRecords(adapter, adapter.source or "").read(None)
        return {each.name: each.rank for each in records.values() if each.name}

    def _read_latest_load(self, table_schema: TableSchema) -> str:
        """Of those that the table has rows of, besides replays."""
        adapter, dataset = self._target.adapter, table_schema.dataset
        if not (adapter and dataset.own("_dlt_load_id") in dataset.live(table_schema.name)):
            return ""
        with self._target.connected():
            query = select([adapter.sql.own("_dlt_load_id", "t")], adapter.sql.table(table_schema.name, "t"))
            return max(
                (each for (each,) in adapter.run(query.distinct()) if each not in (None, *self._replays)), default=""
            )


def _table_of(step: RowStep, filtered: FilteredBatch) -> TableSchema | None:
    if step.processor.loads:
        with suppress(KeyError, TypeError, AttributeError):  # it lacks the field that names its table, and so will fail
            sample, meta = filtered.typed.items[0], filtered.metas[0]
            return step.processor.target_table(sample, meta, columnar=filtered.form in TABLES).table_schema
    return None


def _form(candidate: Candidate) -> Form:
    row_types = candidate.stored.row_types
    return form_of(row_types) or ("arrow" if is_columnar(row_types) else "page")
