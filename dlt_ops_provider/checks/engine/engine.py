"""Runs one resource's checks over its batches, and keeps the counts."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pydantic import BaseModel

from dlt_ops_provider.checks.batch import Batch
from dlt_ops_provider.checks.engine.schema_report import CountedMismatch, SchemaReport
from dlt_ops_provider.checks.engine.verdict import Reason, Rejections, Tally, Verdict, view_for_check
from dlt_ops_provider.checks.findings import Finding, Sample, change_finding
from dlt_ops_provider.checks.plan import Assertion
from dlt_ops_provider.checks.policy import Policy
from dlt_ops_provider.checks.sensitive import Sensitive
from dlt_ops_provider.checks.types import BatchCheck, KeyCheck, Load, RowCheck, SchemaCheck, Skipped
from dlt_ops_provider.checks.violations import NEW, MismatchesByRow, Quote, SchemaMismatch, Violation
from dlt_ops_provider.project.redaction import redact
from dlt_ops_provider.tables.changes import Change, Kind
from dlt_ops_provider.tables.names import plain
from dlt_ops_provider.tables.values import Cause

_UNDECLARED_SCHEMA = Assertion("schema", SchemaCheck(), Policy(), ())
_OF_A_VALUE = (Cause.TYPE, Cause.SIZE, Cause.UNSTORABLE)
_SAMPLES, _FIELDS_IN_A_SAMPLE = 5, 8


class EngineCounts(BaseModel):
    """What an engine has found so far, for the engine of another task to add."""

    tallies: list[tuple[int, int, int, list[Sample]]]
    mismatches: tuple[list[CountedMismatch], list[CountedMismatch]]
    unseen: set[str]
    renames: list[str]


class Engine:
    """The checks of one resource in one run."""

    def __init__(self, resource: str, assertions: Sequence[Assertion], sensitive: Sensitive | None = None) -> None:
        self.resource, self.assertions = resource, assertions
        self.key: Sequence[str] = ()
        """The fields that name a failing row."""
        self.sensitive = sensitive or Sensitive()
        self._tallies = [Tally(assertion) for assertion in assertions]
        self._rows = [(t, t.assertion.check) for t in self._tallies if isinstance(t.assertion.check, RowCheck)]
        self._keys = [(t, t.assertion.check) for t in self._tallies if isinstance(t.assertion.check, KeyCheck)]
        declared = (tally for tally in self._tallies if isinstance(tally.assertion.check, SchemaCheck))
        self._schema = next(declared, Tally(_UNDECLARED_SCHEMA))
        checks = [(assertion.key, assertion.check) for assertion in assertions]
        self._observers = [(key, check) for key, check in checks if isinstance(check, BatchCheck) and check.columns]
        self.memory: dict[str, dict[str, Any]] = {key: {} for key, _ in self._observers}
        self.quarantines = any(assertion.policy.on_failure == "quarantine" for assertion in assertions)
        self.lacks_clear_values: Callable[[str], object] = lambda column: False
        """In a replay: whether the next rows have only digests in a column, so that its checks are left out."""
        self._report = SchemaReport()
        self._unseen = {
            column
            for _, check in (*self._rows, *self._keys)
            if not getattr(check, "before_model", False)
            for column in check.columns
        }

    @property
    def rows_seen(self) -> int:
        return self._schema.checked

    def examine(
        self,
        given: Batch,
        stored: Batch,
        mismatches: MismatchesByRow,
        exempt: Collection[int] = (),
        clear: Batch | None = None,
    ) -> Verdict:
        """Run the row checks, on all but the `exempt` rows. This changes nothing, so it can be done again.

        `clear` is `stored` before its columns were hashed.
        """
        verdict = Verdict(stored, mismatches, exempt)
        for tally, check in self._rows:
            if any(map(self.lacks_clear_values, check.columns)):
                continue
            whole = stored if clear is None else clear
            if check.before_model:
                whole = given
            # A check on whole rows sees only those that fit the schema.
            left_out = {*exempt, *(() if check.columns else mismatches)}
            batch, owners = view_for_check(whole, left_out, () if check.before_model else check.columns)
            failed: dict[int, Violation | str] = {}
            for position, violation in check.judge(batch).items():
                failed.setdefault(position if owners is None else owners[position], violation)
            verdict.found.append((tally, len(whole) - len(left_out), failed))
        return verdict

    def record(self, verdict: Verdict, duplicates: Mapping[int, str]) -> Rejections:
        """Count a verdict's failures, run the schema and key checks, and return the rows to keep out.

        `duplicates` has the rows that an earlier run rejected as duplicates, each with its check's key.
        """
        batch = verdict.batch
        if self.sensitive:
            self._hide_new_fields(verdict.mismatches)
        self._unseen = {column for column in self._unseen if not batch.has(column)}
        for tally, checked, failed in verdict.found:
            tally.checked += checked
            for position, violation in failed.items():
                self._count(tally, position, [violation], verdict)
        self._schema.checked += len(batch)
        if self._keys:
            self._judge_keys(verdict, duplicates)
        for position in sorted(verdict.mismatches):
            if found := self._unreported(position, verdict):
                self._report.add(found)
                self._count(self._schema, position, [mismatch.violation() for mismatch in found], verdict)
            verdict.rejections.setdefault(position, [])
        if self._observers:
            loading = batch.without({*verdict.rejections, *verdict.exempt})
            for key, observer in self._observers:
                observer.observe(loading.spread(observer.columns)[0], self.memory[key])
        return verdict.rejections

    def refuse(self, mismatch: SchemaMismatch) -> None:
        """Record a mismatch that no policy lets pass, and that ends the extract."""
        self._schema.assertion = _UNDECLARED_SCHEMA
        self._schema.failed += 1
        self._schema.checked += 1
        self._report = SchemaReport()
        self._report.add([mismatch])

    def findings(self, load: Load | None) -> Iterator[Finding]:
        """Each check's result. Without `load`, the extract did not finish and batch checks are left out."""
        for tally in self._all_tallies:
            assertion, check = tally.assertion, tally.assertion.check
            finding = Finding(
                resource=self.resource,
                check=assertion.name,
                columns=check.columns,
                policy=assertion.policy,
                rows_checked=tally.checked,
                rows_failed=tally.failed,
                rows_known=tally.known,
                violations=tally.samples[0].violations if tally.samples else [],
                samples=tally.samples,
            )
            if isinstance(check, BatchCheck):
                if load is None:
                    continue
                self._judge_load(finding, check, replace(load, memory=self.memory.get(assertion.key, {})))
            elif tally is self._schema and tally.failed:
                finding.columns = tuple(
                    dict.fromkeys(redact(self.sensitive.shorten(each)) for each in self._report.columns)
                )
                finding.advice = self._report.advice
                finding.violations = [each.masked(self.sensitive) for each in self._report.violations]
            elif assertion is _UNDECLARED_SCHEMA:
                continue
            elif tally.checked and not tally.failed and (unseen := self._unseen.intersection(check.columns)):
                missing = f"no row has the column {', '.join(map(repr, sorted(unseen)))}; check its spelling"
                finding.rows_failed, finding.violations = None, [Violation((missing,))]
            yield finding

    def waiting(self, join: Callable[[Change, Change], Change]) -> Iterator[Finding]:
        """The changes that would have let rows load, one for each column."""
        found: dict[tuple[str, bool], tuple[Change, int, SchemaMismatch]] = {}
        for key, mismatch in self._report.first_of_change.items():
            assert mismatch.change
            column = mismatch.change.label, mismatch.change.kind == Kind.NULLABLE
            change, rows, first = found.get(column, (mismatch.change, 0, mismatch))
            found[column] = join(change, mismatch.change), rows + self._report.changes[key], first
        for change, rows, first in found.values():
            # The name of a new field inside a sensitive one can be a value itself.
            if change.kind != Kind.NEW_COLUMN or self.sensitive.shorten(first.path) == first.path:
                yield change_finding(
                    self.resource, change, first.path, rows, first.quote, self.sensitive, is_applied=False
                )

    def counts(self) -> EngineCounts:
        return EngineCounts(
            tallies=[(tally.checked, tally.failed, tally.known, tally.samples) for tally in self._all_tallies],
            mismatches=self._report.counted(self.sensitive),
            unseen=self._unseen,
            renames=self.sensitive.renames,
        )

    def add_counts(self, theirs: EngineCounts) -> None:
        for tally, (checked, failed, known, samples) in zip(self._all_tallies, theirs.tallies, strict=True):
            tally.checked += checked
            tally.failed += failed
            tally.known += known
            tally.samples = [*tally.samples, *samples][:_SAMPLES]
        self._report.add_counted(*theirs.mismatches)
        self._unseen &= theirs.unseen
        self.sensitive = self.sensitive.with_renames(theirs.renames)

    @property
    def spanning_columns(self) -> set[str] | None:
        """The columns of the checks that remember a load's earlier rows. None if such a check needs whole rows."""
        columns = [check.columns for _, check in (*self._keys, *self._observers)]
        return set[str]().union(*columns) if all(columns) else None

    def repeats_any(self, batches: Iterable[Batch]) -> bool:
        """Whether rows that another task has passed repeat a unique key of this one."""
        return any(tally.seen.repeats(check.keys(batch)).known for batch in batches for tally, check in self._keys)

    def remember(self, batches: Iterable[Batch]) -> None:
        """Show the checks across rows what another task has passed, without counting it again."""
        for batch in batches:
            for tally, check in self._keys:
                tally.seen.add(check.keys(batch), ())
            for key, observer in self._observers:
                observer.observe(batch, self.memory[key])

    @property
    def _all_tallies(self) -> list[Tally]:
        return self._tallies if self._schema in self._tallies else [*self._tallies, self._schema]

    def _judge_load(self, finding: Finding, check: BatchCheck, load: Load) -> None:
        """Run a check on the load as a whole, and put its result into `finding`."""
        said = check.judge(load)
        finding.rows_checked, finding.rows_failed = load.rows, None
        finding.expected_min, finding.expected_max = check.expected_rows(load) or (None, None)
        finding.violations = [Violation((str(said),))] if said else []
        finding.skipped = isinstance(said, Skipped)
        if said and not finding.skipped:
            finding.advice = check.advice
            if any(map(self.sensitive.hides, check.columns)):
                quoting = Violation((Quote.words(said),), finding.check, check.columns)
                finding.violations = [quoting.masked(self.sensitive)]

    def _hide_new_fields(self, mismatches: MismatchesByRow) -> None:
        """Mask new fields, which may be renamed sensitive ones. Name no other key inside a sensitive field."""
        self.sensitive = self.sensitive.with_renames(
            each.path for found in mismatches.values() for each in found if each.problem == NEW
        )
        for found in mismatches.values():
            for at, each in enumerate(found):
                if each.cause == Cause.NEW_COLUMN and self.sensitive.covers(each.path):
                    found[at] = each._replace(problem=NEW)

    def _count(self, tally: Tally, position: int, found: Sequence[Violation | str], verdict: Verdict) -> None:
        assertion = tally.assertion
        violations = []
        for each in found:
            violation = Violation((Quote.words(each),)) if isinstance(each, str) else each
            if not violation.cause:
                violation = Violation(violation.parts, assertion.name, assertion.check.columns)
            violations.append(violation.masked(self.sensitive))
        tally.failed += 1
        verdict.failures[tally].add(position)
        if len(tally.samples) < _SAMPLES:
            tally.samples.append(Sample(row=self._name_row(verdict.batch, position), violations=violations))
        if tally.keeps_rows_out:
            verdict.rejections.setdefault(position, []).extend(Reason(assertion, each) for each in violations)

    def _name_row(self, batch: Batch, position: int) -> Violation:
        """A row by its key, or by its first values where it has none."""
        one = batch.take([position])
        fields = {name: one.values(name)[0] for name in self.key}
        if not fields or None in fields.values():
            fields = dict(list(one.rows[0].items())[:_FIELDS_IN_A_SAMPLE])
        parts: list[str | Quote] = []
        for name, value in fields.items():
            parts += [f", {name}=" if parts else f"{name}=", Quote.of(str(name), value)]
        return Violation(tuple(parts)).masked(self.sensitive)

    def _unreported(self, position: int, verdict: Verdict) -> list[SchemaMismatch]:
        """A value that a check has sent to quarantine, or has failed the run for, is not reported a second time."""
        mismatches = verdict.mismatches[position]
        checks = [each.assertion for each in verdict.rejections.get(position, ())]
        if self._schema.assertion is not _UNDECLARED_SCHEMA:
            return mismatches
        if checks:
            mismatches = [mismatch for mismatch in mismatches if mismatch.cause not in _OF_A_VALUE]
        checks += [
            t.assertion for t, _, failed in verdict.found if position in failed and t.assertion.policy == Policy()
        ]
        handled = {plain(column) for assertion in checks for column in assertion.check.columns}
        return [mismatch for mismatch in mismatches if plain(mismatch.path) not in handled]

    def _judge_keys(self, verdict: Verdict, duplicates: Mapping[int, str]) -> None:
        """The first row with each key passes. A row that is rejected for another reason leaves its key free."""
        contested: dict[int, list[tuple[Tally, KeyCheck, Hashable, bool]]] = defaultdict(list)
        looked_up = []
        for tally, check in self._keys:
            batch, owners = view_for_check(verdict.batch, verdict.exempt, check.columns)
            keys = check.keys(batch)
            repeats = tally.seen.repeats(keys)
            for at in sorted(repeats.known | repeats.shared):
                key = keys[at] if isinstance(keys, list) else int(keys[at])
                contested[at if owners is None else owners[at]].append((tally, check, key, at in repeats.known))
            looked_up.append((tally, keys, owners))
        claimed: set[tuple[Tally, Hashable]] = set()
        for position in sorted({*contested, *duplicates}):
            failed: dict[Tally, Violation | str] = {}
            claims = set()
            for tally, check, key, is_known in contested.get(position, ()):
                if is_known or (tally, key) in claimed or (tally, key) in claims:
                    failed.setdefault(tally, check.violation(key))
                claims.add((tally, key))
            for tally, check in self._keys:
                if tally.assertion.key == duplicates.get(position) and tally.keeps_rows_out:
                    keys = check.keys(view_for_check(verdict.batch.take([position]), (), check.columns)[0])
                    failed.setdefault(tally, check.violation(keys[0] if isinstance(keys, list) else int(keys[0])))
            for tally, violation in failed.items():
                self._count(tally, position, [violation], verdict)
            if position not in verdict.rejections and position not in verdict.mismatches:
                claimed |= claims
        for tally, keys, owners in looked_up:
            tally.checked += len(verdict.batch) - len(verdict.exempt)
            rejected = {*verdict.rejections, *verdict.mismatches}
            tally.seen.add(keys, rejected if owners is None else {at for at, o in enumerate(owners) if o in rejected})
