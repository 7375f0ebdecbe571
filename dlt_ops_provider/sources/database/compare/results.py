"""Puts what a comparison has found before the gate."""

from collections.abc import Iterator
from typing import Any

from dlt_ops_provider.checks.comparison import Comparison
from dlt_ops_provider.checks.findings import Finding
from dlt_ops_provider.checks.policy import Policy
from dlt_ops_provider.checks.violations import Quote, Violation
from dlt_ops_provider.rows.pipe.read import ColumnBatch
from dlt_ops_provider.sources.database.compare.diff import Diff, Example
from dlt_ops_provider.sources.database.compare.pace import Compared
from dlt_ops_provider.sources.database.compare.table import ComparedTable
from dlt_ops_provider.store.ledger_rows import COMPARE, COMPARE_RANGE

_COLUMNS_SHOWN = 4


def conclude(
    table: ComparedTable, compared: Compared, *, fails: bool = False, repaired: int = 0, deleted: int = 0
) -> None:
    """An ordinary run says nothing of the rows that are only in the copy, as they are meant to stay or to go."""
    diffs, is_asked = compared.diffs, bool(table.destination.compares)
    found = Comparison(table=table.schema.name, repaired=repaired, deleted=deleted)
    found.rows = sum(diff.source_rows for diff in diffs)
    found.lacking_columns = waiting_columns(table, only_reports=fails)
    found.missing, found.changed, found.only_in_copy = (
        sum(diff.counts[kind] for diff in diffs) for kind in ("missing", "changed", "only_in_copy")
    )
    failed = found.missing + found.changed
    if is_asked:
        failed = found.differences or len(found.lacking_columns)
    if failed:
        found.examples = [_described(table, each) for diff in diffs for each in diff.examples()]
    table.conclusion.findings.append(
        Finding(
            resource=table.step.resource.name,
            check=COMPARE if compared.ends_a_round else COMPARE_RANGE,
            policy=Policy(on_failure="fail" if fails else "warn"),
            rows_checked=found.rows,
            rows_failed=failed,
            violations=[Violation((str(found),)), *found.examples] if found.differences or failed else [],
            comparison=found,
            advice=_how_to_repair(table, found) if fails and found.differences else None,
        )
    )


def _how_to_repair(table: ComparedTable, found: Comparison) -> str:
    name, resource = table.step.processor.package.source.name, table.step.resource.name
    command = f"dlt-ops pipeline compare -s {name} -r {resource} --repair"
    how = f"To mend the copy, press Compare and then Repair on the DAG's dlt-ops tab, or run `{command}`"
    if table.deletes or not found.only_in_copy:
        return how
    left = 'A repair leaves the rows that are only in the copy; for those, set deletes = "mark" or "remove"'
    return f"{how}. {left}" if found.missing or found.changed else left


def refuse_mixture(table: ComparedTable, diff: Diff) -> None:
    name, resource = table.step.processor.package.source.name, table.step.resource.name
    table.add_finding(
        "same_source",
        f"the source of table {table.schema.name!r} looks like another database or an older backup, and lacks "
        f"{diff.counts['only_in_copy']:,} row(s) of the copy. Nothing was loaded. To make the copy the same, run "
        f"`dlt-ops pipeline run -s {name} -r {resource} --full-refresh`; to keep those rows, "
        f"`dlt-ops pipeline compare -s {name} -r {resource} --repair`, or Compare and then Repair on the DAG's "
        "dlt-ops tab",
    )


def waiting_columns(table: ComparedTable, *, only_reports: bool) -> list[str]:
    """The new columns that have values, in a frozen table. One such row goes to the gate, which says so."""
    if table.step.processor.target_table(None, None, columnar=True).contract["columns"] != "freeze":
        return []
    waiting: list[str] = []
    for name in [name for name in table.source.names if name not in table.layout.types]:
        query = table.source.select(table.source.names, table.source.table.c[name].is_not(None)).limit(1)
        for rows in list(map(ColumnBatch, table.source.batches(query))):
            if not (waiting or only_reports or table.step.processor.rejected or table.excused(rows).may_lack):
                table.step.repair(rows)
            waiting.append(name)
    return waiting


def _described(table: ComparedTable, example: Example) -> Violation:
    """As in `id=7 has changed in total`."""
    parts = list(_quoted(example.identity))
    what = {"missing": "is missing", "changed": "has changed", "only_in_copy": "is only in the copy"}[example.kind]
    columns = f" in {', '.join(example.columns)}" if example.columns else ""
    return Violation((*parts, f" {what}{columns}")).masked(table.step.processor.engine.sensitive)


def _quoted(values: dict[str, Any]) -> Iterator[str | Quote]:
    for at, (name, value) in enumerate(list(values.items())[:_COLUMNS_SHOWN]):
        yield f", {name}=" if at else f"{name}="
        yield Quote.of(name, value)
