"""The way of one resource's rows: model → cursor → hash → conform → checks → write."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

import dlt
from dlt.dataset.relation import Relation
from dlt.extract import Incremental
from dlt.extract.extractors import ImportFileMeta, MaterializedEmptyList
from dlt.extract.hints import HintsMeta
from pydantic import BaseModel

from dlt_ops_provider.checks.batch import Batch, TableBatch, batches_of
from dlt_ops_provider.dlt_bridge.incremental import before_last_value, start_of
from dlt_ops_provider.dlt_bridge.pipes import Envelope, Tag
from dlt_ops_provider.dlt_bridge.resources import cursor_of, take_hints
from dlt_ops_provider.errors import ConfigError
from dlt_ops_provider.rows.cursor.bounds import Bounds
from dlt_ops_provider.rows.cursor.filter import Cursor
from dlt_ops_provider.rows.normalize.table_schema import LimitError
from dlt_ops_provider.rows.normalize.unnest import DEEPEST
from dlt_ops_provider.rows.package.missing import MissingRows
from dlt_ops_provider.rows.personal.erased import KeyFilter
from dlt_ops_provider.rows.pipe.filtered import FilteredBatch
from dlt_ops_provider.rows.pipe.items import as_table, deepest_field, detached, form_of_item
from dlt_ops_provider.rows.pipe.model import ModelValidator, Validated
from dlt_ops_provider.rows.pipe.processor import BatchProcessor, Outcome
from dlt_ops_provider.rows.pipe.read import BadLines, Read, unreadable, without_text
from dlt_ops_provider.store.row_json import TABLES, Form
from dlt_ops_provider.store.state import ResourceState
from dlt_ops_provider.tables.write_mode import WriteMode

_WORTH_CHECKING, _MOST_AT_ONCE = 1000, 10_000


@dataclass
class _Waiting:
    """Single rows and short pages, gathered, as Arrow is slow on a few rows."""

    form: Form = "row"
    metas: list[Any] = field(default_factory=list)
    given: list[Any] = field(default_factory=list)
    typed: list[Any] = field(default_factory=list)


@dataclass
class Call:
    """An item that has its resource's step call a function, once the rows before it are written."""

    function: Callable[[], None]


class RowStep:
    """Our step in one resource's pipe.

    Each item is validated and sifted at once, since its source may look at the cursor after every `yield`.
    """

    def __init__(
        self,
        processor: BatchProcessor,
        validator: ModelValidator | None,
        bounds: Bounds,
        *,
        feeds: bool,
        may_discard: bool,
    ) -> None:
        self.processor, self.resource, self.validator, self.bounds = processor, processor.resource, validator, bounds
        self.hashing = processor.hashing
        self.erased: KeyFilter | None = None
        self.guards: list[Callable[[Batch], None]] = []
        """Each sees the rows before they are written, and may refuse them."""
        self.cursor: Cursor | None = None
        self.watchers: list[MissingRows] = []
        """The `MissingRows` of the resources that this one feeds, which lack whatever it leaves out."""
        self.on_envelope: Callable[[RowStep, Any], Any] = lambda step, envelope: envelope
        """Set by a replay, whose rows arrive in envelopes."""
        self.extracted = self.discarded = 0
        """How many rows have passed the cursor, and how many of those a contract has discarded or are erased."""
        self.repaired = 0
        """How many rows load because a comparison has found them to differ."""
        self.room: int | None = None
        """How many more rows it takes, in a run with a limit."""
        self.is_stopped = False
        """Whether it has failed by itself, or with a resource that it is tied to."""
        self.earlier_cursor_values: list[Any] | None = None
        """With several tasks: the furthest cursor values that the source had before any of them began."""
        self.was_in_doubt = False
        """`is_in_doubt` of another task that has read this whole resource."""
        self.feeds, self._lock = feeds, processor.package.lock
        # Nothing may be derived from a row that is rejected. Any other failure ends the run, and all that was derived.
        self._may_wait = not (feeds and (processor.engine.quarantines or may_discard or self.hashing))
        self._waiting = _Waiting()
        self._state: dict[str, Any] = {}

    @property
    def is_in_doubt(self) -> bool:
        """Whether some of its rows may have loaded before, so that the load must compare them with the table."""
        return self.was_in_doubt or bool(self.cursor and self.cursor.boundary.is_in_doubt)

    def start(self) -> None:
        self.processor.package.begin(dlt.current.source_schema(), dlt.current.load_package_state()["load_id"])
        self._state = dlt.current.resource_state(self.resource.name)
        memory = self.processor.engine.memory
        memory |= {key: kept for key, kept in ResourceState.read(self._state).checks.items() if key in memory}
        self.processor.read_mode()

    def handle(self, item: Any, meta: Any, incremental: Incremental[Any] | None) -> Any:
        with self._lock:
            try:
                if self.is_stopped:
                    return None
                if isinstance(meta, Tag):
                    if meta.value != self.processor.arrival:
                        self.flush()
                    self.processor.arrival, meta = meta
                if isinstance(item, Envelope):
                    return self.on_envelope(self, item)
                if isinstance(item, Call):
                    self.flush()
                    if incremental is not None:
                        self.follow(incremental)
                    return item.function()
                if isinstance(item, Read) and item.origin != self.processor.origin:
                    self.flush()
                    self.processor.read_from(item.origin)
                if meta is not None:
                    meta = self._take_hints(meta)
                return self._handle(item, meta, None if incremental is None else self.follow(incremental))
            except RecursionError:
                rows = [*(item if isinstance(item, list) else [item]), *self._waiting.given]
                if name := deepest_field(rows, DEEPEST):
                    raise LimitError(name, f"is nested more than {DEEPEST} levels deep") from None
                raise

    def follow(self, incremental: Incremental[Any]) -> Cursor:
        """Our cursor for dlt's. dlt gives a transformer a new `Incremental` with each of its parent's items."""
        if self.cursor is None:
            start = self.bounds.start if self.bounds.declared is not None else start_of(incremental)
            self.cursor = Cursor(incremental, start, self._state, self.bounds, self.processor.cursor_mode)
            self.cursor.boundary.may_forget = all(mode.deletes == "versions" for mode in self._modes)
        elif self.cursor.incremental is incremental:
            return self.cursor
        self.cursor.incremental = incremental
        before_last_value(incremental, self.flush)
        return self.cursor

    def validate(self, given: Batch) -> Validated:
        validated = self.validator.validate(given) if self.validator else Validated(given)
        if self.erased:
            validated.discarded |= self.erased.find(validated.batch)
        return validated

    def as_quarantined(self, given: Batch) -> Batch:
        return self.hashing.hashed(given, self.validate(given).batch) if self.hashing else given

    def cursor_side(self, given: Batch, typed: Batch) -> Batch:
        """The rows that the cursor reads its values from."""
        if self.validator and self.cursor and self.cursor.reads_given(typed, is_contract=self.validator.is_contract):
            return given
        return typed

    def pass_on(self, clear: FilteredBatch) -> tuple[list[Any], Outcome]:
        """Hash, check and write rows. Returns the items for the transformers too."""
        for guard in self.guards:
            guard(clear.given)
        filtered = self._hashed(clear)
        outcome = self.processor.process(filtered, clear)
        left_out = {*outcome.rejections, *outcome.discarded}
        passed = filtered.typed.without(left_out)
        self.discarded += len(outcome.discarded)
        if outcome.rejections:
            rejected = filtered.typed.take(sorted(outcome.rejections))
            self.processor.missing.add_rejected(rejected, own=True)
            self.processor.missing.files.add(self.processor.origin.name if self.processor.origin else None)
            for missing in self.watchers:
                missing.add_rejected(rejected, own=False)
        if self.cursor:
            follow = self.cursor.note_replayed if self.processor.extract_range.is_replay else self.cursor.advance
            values = self.cursor_side(filtered.given, filtered.typed)
            follow(passed if values is filtered.typed else values.without(left_out), passed)
        if not len(passed):
            return [], outcome
        if isinstance(passed, TableBatch):
            return [passed.item], outcome
        if filtered.form in TABLES and self.feeds:
            return [as_table(outcome.stored.without(left_out), filtered.form)], outcome
        if self.hashing and self.feeds and isinstance(clear.typed.items[0], BaseModel):
            return list(map(self.hashing.hashed_model, clear.typed.without(left_out).items)), outcome
        return list(passed.items), outcome

    def passed_by_cursor(self, given: Batch) -> set[int]:
        """The positions of the rows that should have loaded by now, and that the cursor will not bring again."""
        assert self.cursor
        typed = self.validate(given).batch
        return self.cursor.has_passed(self.cursor_side(given, typed), self.hashing.lazily(typed))

    def repair(self, given: Batch) -> Batch:
        """Check and write rows that the cursor has passed. Returns those that will load."""
        validated = self.validate(given)
        filtered = FilteredBatch(given, validated.batch, validated.mismatches, [None] * len(given), "arrow")
        filtered = filtered.without(validated.discarded)
        self.extracted += len(filtered.given)
        outcome = self.pass_on(filtered)[1]
        passed = filtered.given.without({*outcome.rejections, *outcome.discarded})
        self.repaired += len(passed)
        return self.as_quarantined(passed)

    def flush(self) -> None:
        """Check the rows that are waiting."""
        with self._lock:
            waiting = self._waiting
            if waiting.given and not self.is_stopped:
                given = Batch(waiting.given)
                typed = Batch(waiting.typed) if self.validator else given
                self.pass_on(FilteredBatch(given, typed, {}, waiting.metas, waiting.form))
                self._waiting = _Waiting(waiting.form)

    def hold_cursor_back(self, moment: datetime) -> None:
        """End the cursor no later than `moment`, if all tables that would get rows a second time merge them."""
        if self.cursor and all(mode.has_versions for mode in self._modes):
            self.cursor.hold_back(moment)

    def save_state(self, *, is_whole: bool) -> None:
        if memory := self.processor.engine.memory:
            with ResourceState.edit(self._state) as state:
                state.checks = memory
        if self.bounds.until and self.bounds.declared is not None:  # an interval without rows has been read too
            self.follow(self.cursor.incremental if self.cursor else cursor_of(self.resource) or self.bounds.declared)
        if self.cursor and self.earlier_cursor_values is not None:
            self.cursor.hold_at(self.earlier_cursor_values)
        if self.cursor:
            self.cursor.save(is_whole=is_whole)

    @property
    def _modes(self) -> list[WriteMode]:
        """The write modes of its own table, and of the tables that it feeds."""
        processor = self.processor
        return [*processor.fed_modes, processor.mode] if processor.loads else processor.fed_modes

    def _hashed(self, clear: FilteredBatch) -> FilteredBatch:
        if not self.hashing:
            return clear
        typed = self.hashing.hashed(clear.typed)
        given = typed if clear.given is clear.typed else self.hashing.hashed(clear.given, clear.typed)
        return replace(clear, given=given, typed=typed)

    def _take_hints(self, meta: Any) -> Any:
        if isinstance(meta, ImportFileMeta):
            raise self._uncheckable_error()
        if not (isinstance(meta, HintsMeta) and meta.hints):
            return meta
        self.flush()
        meta = take_hints(self.resource, meta)
        self.processor.has_row_hints = True
        self.processor.read_mode()
        return None if isinstance(meta, HintsMeta) else meta

    def _handle(self, item: Any, meta: Any, cursor: Cursor | None) -> Any:
        if type(item) is dict:
            form: Form = "row"
            batches = [Batch([item])]
        elif isinstance(item, Read):
            form, batches = item.form, [item.batch]
        else:
            form, batches = form_of_item(item), batches_of(item)
            if isinstance(next(iter(batches[0].items), None), Relation):
                raise self._uncheckable_error()
        onward: list[Any] = []
        for whole in batches:
            if not len(whole):
                self.processor.take_empty(
                    self.hashing.hashed(whole),
                    meta,
                    materialize=form in TABLES or isinstance(item, MaterializedEmptyList),
                )
            elif len(whole) <= _MOST_AT_ONCE or (isinstance(whole, TableBatch) and not self.validator):
                onward += self._take(whole, meta, form, cursor)
            else:
                for start in range(0, len(whole), _MOST_AT_ONCE):
                    part = whole.take(range(start, min(len(whole), start + _MOST_AT_ONCE)))
                    onward += self._take(part, meta, form, cursor)
        if not onward:
            return item if isinstance(item, list) and not item else None
        if isinstance(item, list):
            return onward
        return iter(onward) if len(onward) > 1 and self.feeds else onward[0]

    def _take(self, given: Batch, meta: Any, form: Form, cursor: Cursor | None) -> list[Any]:
        if self.room == 0:
            return []
        if isinstance(given, BadLines):
            self.flush()
            self.extracted += len(given)
            if self.hashing or self.erased:
                given = BadLines(list(map(without_text, given.rows)))
            return self.pass_on(FilteredBatch(given, given, unreadable(given.rows), [meta] * len(given), form))[0]
        validated = self.validate(given)
        filtered = FilteredBatch(given, validated.batch, validated.mismatches, [meta] * len(given), form)
        old = self._old_rows(filtered, cursor) if cursor else set()
        self.discarded += len(validated.discarded - old)
        self.extracted += len(validated.discarded - old)
        filtered = filtered.without(old | validated.discarded)
        if self.room is not None:
            filtered = filtered.without(set(range(self.room, len(filtered.given))))
            self.room -= len(filtered.given)
        if not len(filtered.given):
            return []
        self.extracted += len(filtered.given)
        is_table = form in TABLES or isinstance(given, TableBatch)
        if is_table or not self._may_wait or len(filtered.given) >= _WORTH_CHECKING or filtered.mismatches:
            self.flush()
            return self.pass_on(filtered)[0]
        self._wait(filtered)
        return list(filtered.typed.items)

    def _old_rows(self, filtered: FilteredBatch, cursor: Cursor) -> set[int]:
        """The positions of the rows that have loaded already, as they are or as a replay has repaired them."""
        processor, rows = self.processor, self.hashing.lazily(filtered.typed)
        old = cursor.sift(self.cursor_side(filtered.given, filtered.typed), rows, filtered.mismatches)
        if processor.extract_range.behind_replay and not processor.mode.needs_whole:
            known = processor.quarantine.find(self._hashed(filtered).given, processor.mode)
            old |= {at for at, rows in known.items() if all(row.is_repaired for row in rows)}
        if old:
            for missing in (processor.missing, *self.watchers):
                missing.add_old(rows, old)
        return old

    def _wait(self, filtered: FilteredBatch) -> None:
        waiting = self._waiting
        if waiting.form != filtered.form:
            self.flush()
            waiting = self._waiting = _Waiting(filtered.form)
        waiting.given += map(detached, filtered.given.items)  # the source may fill the same dict with its next row
        waiting.metas += filtered.metas
        if self.validator:
            waiting.typed += filtered.typed.items
        if len(waiting.given) >= _WORTH_CHECKING:
            self.flush()
        elif filtered.form != "row" or len(waiting.given) % 100 == 1:
            self.processor.show_progress(len(waiting.given))

    def _uncheckable_error(self) -> ConfigError:
        return ConfigError(
            f"resource {self.resource.name!r} hands dlt a file or a SQL query, whose rows cannot be checked or "
            "counted; yield the rows, or Arrow tables"
        )
