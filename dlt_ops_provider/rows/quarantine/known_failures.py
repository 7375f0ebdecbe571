"""Finds the failing rows that an earlier run has let through or quarantined, which `fail_above` does not count.

A cursor brings the rows at its end, or within its `lag`, in every run. In a quiet run they are most of the rows.
"""

from collections.abc import Collection, Sequence
from functools import cached_property

import pyarrow.compute as pc

from dlt_ops_provider.checks.batch import Batch
from dlt_ops_provider.checks.engine.verdict import Tally, Verdict
from dlt_ops_provider.rows.identity import stored_column
from dlt_ops_provider.rows.package.package import Package
from dlt_ops_provider.rows.quarantine.index import ResourceIndex, existing_rows
from dlt_ops_provider.rows.quarantine.resource import Routed
from dlt_ops_provider.tables.declared import column_of
from dlt_ops_provider.tables.key_text import key_text
from dlt_ops_provider.tables.load import ExtractRange

_MOST_LOOKUPS = 10
"""Each may scan the table. A run that needs more is not a quiet one, and counts its other rows as new."""


class KnownFailures:
    """Of one resource, in one run."""

    def __init__(self, resource: str, package: Package, extract_range: ExtractRange) -> None:
        self._resource, self._package, self._range = resource, package, extract_range
        self._lookups = 0

    def count(self, verdict: Verdict, given: Batch, routes: Sequence[Routed]) -> None:
        """Add to the tallies of a verdict that has been recorded."""
        if not self._range.cursor_path or self._range.window or self._range.is_refresh or self._range.is_replay:
            return
        for tally, failed in verdict.failures.items():
            if tally.assertion.policy.fail_above is None:
                continue
            if tally.keeps_rows_out:
                found = self._quarantined.find(given.take(sorted(failed))).values()
                tally.known += sum(any(tally.assertion.type in row.checks for row in rows) for rows in found)
            elif self._range.reads_again:
                tally.known += sum(self._count_loaded(tally, route, failed) for route in routes)

    def _count_loaded(self, tally: Tally, route: Routed, failed: Collection[int]) -> int:
        """How many of the rows the table has, with the same key, cursor value and failing value."""
        table, fields = route.table_schema, tally.assertion.check.columns
        among = [at for at, position in enumerate(route.positions) if position in failed]
        if not (table and among and len(fields) == 1) or self._range.cursor_is_parents:
            return 0
        paths = (self._range.cursor_path or "", fields[0])
        cursor, column = (column_of(table.dataset.schema, table.table, path) for path in paths)
        if column not in table.before or self._lookups == _MOST_LOOKUPS:
            return 0
        self._lookups += 1
        rows = route.stored.take(among)
        stored = stored_column(rows, column, table.known_type(column))
        is_null = pc.is_null(stored, nan_is_null=True)  # the table's NaN is fetched as null
        values = pc.if_else(is_null, None, key_text([stored])).to_pylist()
        existing = existing_rows(self._package.target, table, rows, [*route.mode.key, cursor], column)
        return sum(any(each.value == value for each in others) for value, others in zip(values, existing, strict=True))

    @cached_property
    def _quarantined(self) -> ResourceIndex:
        return self._package.quarantine_index.of(self._resource, None)
