"""Sends open rows down their resource's own pipe, so that they take the ordinary way and feed its transformers."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from dlt.extract import DltResource, DltSource
from dlt.extract.items import DataItemWithMeta, TableNameMeta

from dlt_ops_provider.checks.batch import Batch, Row
from dlt_ops_provider.checks.plan import Assertion, Plan
from dlt_ops_provider.checks.policy import Policy
from dlt_ops_provider.checks.types import BatchCheck, KeyCheck, RowCheck, SchemaCheck
from dlt_ops_provider.checks.violations import from_json
from dlt_ops_provider.destinations.target import Target
from dlt_ops_provider.dlt_bridge.pipes import Envelope, Tag, replace_data
from dlt_ops_provider.dlt_bridge.resources import parent_chain
from dlt_ops_provider.rows.normalize.table_schema import TableSchema
from dlt_ops_provider.rows.personal.fields import Fields
from dlt_ops_provider.rows.pipe.filtered import FilteredBatch
from dlt_ops_provider.rows.pipe.read import FileOrigin, unreadable
from dlt_ops_provider.rows.pipe.step import RowStep
from dlt_ops_provider.rows.quarantine.candidates import Candidate, Candidates, in_pages
from dlt_ops_provider.rows.quarantine.loaded import LoadedRows, Lookup
from dlt_ops_provider.rows.quarantine.superseding import OpenRows, superseded_in_replay
from dlt_ops_provider.store.quarantine import QuarantineTable, RowState
from dlt_ops_provider.store.row_json import TABLES, form_of
from dlt_ops_provider.tables.load import BackfillOrReplay
from dlt_ops_provider.tables.values import Cause
from dlt_ops_provider.tables.write_mode import WriteMode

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
    """Replays open rows. Each page enters at the head of its pipe, in an envelope that only its own resource opens."""

    def __init__(
        self,
        source: DltSource,
        candidates: Candidates,
        target: Target,
        covered: Sequence[BackfillOrReplay],
        deleted_by: Mapping[str, str],
    ) -> None:
        """Narrows the source to the resources that have open rows, and those that they feed."""
        self.closed: dict[str, RowState] = {}
        self.repaired: list[str] = []
        self.still_open: dict[str, str] = {}
        """Why each row stays open, by its `row_key`."""
        self.unchecked = Counter[RowState]()
        """The rows that never reach the checks, by the state that they end in."""
        assert target.adapter
        self._candidates, self._target, self._adapter, self._source = candidates, target, target.adapter, source.name
        self.loaded = LoadedRows(target, source.name, covered, deleted_by)
        wanted, selected = candidates.resources, source.selected_resources.items()
        source.resources.select(*(name for name, each in selected if wanted & {r.name for r in parent_chain(each)}))
        for name in wanted - {each.name for each in source.resources.extracted}:
            self._leave_open(f"resource {name!r} is not selected", candidates.of(name))

    def feed(self, steps: Sequence[RowStep], trim: Callable[[str, Row], Row]) -> None:
        """Put the open rows in the place of the resources' data. `trim` removes the columns that are excluded now."""
        self._trim = trim
        for step in steps:
            step.on_envelope = self._open
            if not step.resource.is_transformer:
                below = [each.resource for each in steps if parent_chain(each.resource)[-1].name == step.resource.name]
                replace_data(step.resource, self._pages([each.name for each in below]))

    def reaches(self, resource: DltResource) -> bool:
        """Whether a resource may get rows. One that only stands above those with open rows gets none."""
        return resource.name in self._candidates.resources or self.feeds(resource)

    def feeds(self, resource: DltResource) -> bool:
        """Whether a transformer may get another resource's replayed rows."""
        return any(each.name in self._candidates.resources for each in parent_chain(resource)[1:])

    def supersede(self, steps: Iterable[RowStep]) -> None:
        """Close the rows of which this replay has a newer version. They count neither as replayed nor as open."""
        table = QuarantineTable(self._adapter, self._source)
        for step in steps:
            for part in step.processor.quarantine.parts.values():
                if not (part.identity.key and step.processor.passed):
                    continue
                table_schema = step.processor.package.dataset.by_name.get(part.table or "")
                open_rows = OpenRows(table, part.resource, part.table_name, part.identity)
                with self._target.connected():
                    stored = open_rows.all(table_schema.known_type if table_schema else lambda column: None)
                for key in superseded_in_replay(part, stored, self.closed):
                    if self.still_open.pop(key, None) or key in self.closed:
                        self.closed[key] = RowState.SUPERSEDED

    def _pages(self, resources: Sequence[str]) -> Iterator[DataItemWithMeta]:
        def kind(each: Candidate) -> object:
            stored = each.stored
            return (
                stored.load_id,
                stored.table_name,
                stored.declared,
                stored.row_file,
                form_of(stored.row_types),
                each.digests,
            )

        for name in resources:
            for _, rows in groupby(self._loadable(name), kind):
                for page in in_pages(rows):
                    yield DataItemWithMeta(Tag(page[0].version._replace(value=None, place=0)), _Page(name, page))

    def _loadable(self, resource: str) -> Iterator[Candidate]:
        for candidate in self._candidates.of(resource):
            if candidate.obstacle:
                self._leave_open(candidate.obstacle, [candidate])
            else:
                yield candidate

    def _open(self, step: RowStep, page: _Page) -> Any:
        if page.resource != step.resource.name:
            return page if step.feeds else None
        has_form = form_of(page.candidates[0].stored.row_types)[1]
        if step.feeds and not step.processor.loads and not has_form:
            self._leave_open("0.1.0 did not record in which form its transformers take it", page.candidates)
            return None
        known, hashing = page.candidates[0].stored.declarations, step.hashing
        is_hashed_alike = known.hashed_by == hashing.key.fingerprint and hashing.paths.keys() >= {*known.hashed}
        if known.hashed and not is_hashed_alike:
            self._leave_open("it was hashed under another hash_key, or other hash_columns", page.candidates)
            return None
        for each in page.candidates:
            hashing.key.recall(known, each.original or each.row)
        digests, validator = Fields(page.candidates[0].digests, known.aliases), step.validator
        step.processor.engine.lacks_clear_values = digests.covering
        step.validator = validator and validator.taking_digests(digests.covering)
        try:
            return self._replay(step, page, has_form=has_form)
        finally:
            step.processor.engine.lacks_clear_values, step.validator = Fields().covering, validator

    def _replay(self, step: RowStep, page: _Page, *, has_form: bool) -> Any:
        candidates, filtered = self._filter(step, page.candidates)
        if not candidates:
            return None
        onward, outcome = step.pass_on(filtered)
        for at, each in enumerate(candidates):
            if reasons := outcome.rejections.get(at):
                checks = ", ".join(dict.fromkeys(reason.assertion.key for reason in reasons))
                self.still_open[each.stored.row_key] = f"it fails {checks.replace('()', '')}"
            else:
                self.closed[each.stored.row_key] = RowState.REPLAYED
                if each.is_repaired:
                    self.repaired.append(each.stored.row_key)
        if step.cursor and (originals := [each.original for each in candidates if each.original is not None]):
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
        filtered = FilteredBatch(
            given, validated.batch, validated.mismatches, [meta] * len(given), form_of(first.row_types)[0]
        )
        if step.bounds.declared is not None:
            step.follow(step.bounds.declared).require_usable(
                step.cursor_side(given, filtered.typed), filtered.mismatches
            )
        filtered.mismatches |= unreadable(given.rows)
        left_out: dict[int, str | None] = dict.fromkeys(validated.discarded, "its contract would discard it")
        if step.erased:
            left_out |= dict.fromkeys(step.erased.find(filtered.typed), "its key has been erased")
        if page[0].digests:
            left_out |= _failing_as_digests(step, page)
        if table_schema := _table_of(step, filtered):
            rows = step.hashing.hashed(filtered.typed)
            existing = self.loaded.lookup(step, table_schema, page, rows)
            left_out = dict(_duplicates(step, table_schema, page, existing)) | left_out
            left_out |= self.loaded.outdated(step, table_schema, page, rows, existing)
        for at, reason in left_out.items():
            if reason:
                self._leave_open(reason, [page[at]])
            else:
                self.closed[page[at].stored.row_key] = RowState.SUPERSEDED
                self.unchecked[RowState.SUPERSEDED] += 1
        step.extracted += len(page) - len(left_out)
        return [each for at, each in enumerate(page) if at not in left_out], filtered.without(left_out)

    def _leave_open(self, reason: str, rows: Iterable[Candidate]) -> None:
        for each in rows:
            self.still_open[each.stored.row_key] = reason
            self.unchecked[RowState.OPEN] += 1


def _duplicates(
    step: RowStep, table_schema: TableSchema, page: Sequence[Candidate], existing: Lookup
) -> Iterator[tuple[int, str | None]]:
    """The rows that would fail `unique` beside the rows that they came with."""
    mode = WriteMode.of(table_schema.table)
    for assertion in step.processor.engine.assertions:
        columns = assertion.check.columns
        if isinstance(assertion.check, KeyCheck) and assertion.policy == _QUARANTINE and not mode.is_merged_by(columns):
            for at, others in enumerate(existing(tuple(columns))):
                stored = page[at].stored
                if any(assertion.type in stored.checks or each.load_id == stored.load_id for each in others):
                    yield at, f"it fails {assertion.key} against the table"


def _failing_as_digests(step: RowStep, page: Sequence[Candidate]) -> Iterator[tuple[int, str]]:
    """The rows that failed a check on a column that is now a digest. They fail for as long as it is declared."""
    engine = step.processor.engine
    declared = {
        each.name
        for each in engine.assertions
        if each.policy == _QUARANTINE
        and isinstance(each.check, RowCheck)
        and any(map(engine.lacks_clear_values, each.check.columns))
    }
    for at, each in enumerate(page):
        for violation in from_json(each.stored.violations or "[]"):
            is_declared = violation.check in declared or (violation.cause == Cause.MODEL and step.validator)
            if is_declared and any(map(engine.lacks_clear_values, violation.columns)):
                yield at, f"it failed {violation.check} on a hashed column; repair it with the unhashed value"


def _table_of(step: RowStep, filtered: FilteredBatch) -> TableSchema | None:
    if step.processor.loads:
        with suppress(KeyError, TypeError, AttributeError):  # it lacks the field that names its table, and so will fail
            sample, meta = filtered.typed.items[0], filtered.metas[0]
            return step.processor.target_table(sample, meta, columnar=filtered.form in TABLES).table_schema
    return None
