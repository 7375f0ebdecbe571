"""Ends an extract: drops each key's older versions, finishes the files, and says what each table will get."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dlt_ops_provider.dlt_bridge.resources import parent_chain
from dlt_ops_provider.errors import BypassError, ConfigError
from dlt_ops_provider.rows.identity import Identity
from dlt_ops_provider.rows.package.package import Package
from dlt_ops_provider.rows.package.repeats import older_versions
from dlt_ops_provider.rows.package.table_rows import Numbers, TableRows
from dlt_ops_provider.rows.package.write import TableWriter
from dlt_ops_provider.rows.pipe.step import RowStep
from dlt_ops_provider.rows.quarantine.replay import Replay
from dlt_ops_provider.tables.changes import CAST_TO_TEXT
from dlt_ops_provider.tables.declared import column_of
from dlt_ops_provider.tables.key_text import key_text
from dlt_ops_provider.tables.load import TableLoad, take_off
from dlt_ops_provider.tables.write_mode import WriteMode


@dataclass
class Closed:
    loads: list[TableLoad] = field(default_factory=list)
    skipped: Counter[RowStep] = field(default_factory=Counter)
    """Rows that a newer version in the same load has replaced, or that a contract has discarded."""
    snapshots: list[str] = field(default_factory=list)
    """The resources that were read completely."""


def close(package: Package, steps: Collection[RowStep], cut_short: bool, replay: Replay | None) -> Closed:
    """`cut_short` says that a resource raised after a checkpoint."""
    loading = [step for step in steps if step.processor.loads]
    closed = Closed(skipped=Counter({step: step.discarded for step in loading}))
    doubtful = {step.resource.name for step in steps if step.is_in_doubt}
    by_table: dict[str, list[tuple[RowStep, TableLoad]]] = defaultdict(list)
    for step in loading:
        for load in _loads_of(package, step):
            load.reads_again |= any(each.name in doubtful for each in parent_chain(step.resource))
            by_table[load.table].append((step, load))
    for step in steps:
        _note_whole_reads(package, step, cut_short, closed)
    for name, parts in by_table.items():
        writer, loads = package.writer.tables[name], [load for _, load in parts]
        _refuse_mixed_dispositions(name, [step for step, _ in parts])
        dropped = _older_versions(package.rows_of(writer), writer, loads)
        if replay and any(replay.feeds(step.resource) for step, _ in parts):
            dropped = np.union1d(dropped, np.fromiter(replay.loaded.made_of_older_rows(writer, loads[0]), np.int64))
        if {load.has_only_markers for load in loads if load.rows} == {True}:
            writer.table_schema.stay_open()
        for step, load in parts:
            _note_missing_rows(step, load, writer, cut_short)
        package.take_out(writer, dropped)
        _require_checked(writer, sum(load.rows for load in loads) - len(dropped))
        if loads[0].is_top_level:
            closed.skipped[parts[0][0]] += len(dropped)
        take_off(loads, len(dropped))
        closed.loads += loads
    return closed


def _loads_of(package: Package, step: RowStep) -> Iterator[TableLoad]:
    processor, schema, extract_range = step.processor, package.dataset.schema, step.processor.extract_range
    if processor.engine.rows_seen < processor.passed:
        raise BypassError(f"the checks of {step.resource.name!r} saw fewer rows than it wrote")
    written = Counter(processor.written)
    # Where all of its rows were rejected, a sibling's load of the table is incomplete too.
    written.update({name: 0 for name in processor.tables if name in package.writer.tables})
    written.update(dict.fromkeys(_tables_to_empty(package, step), 0))
    for name, rows in written.items():
        table = schema.tables[name]
        if extract_range.is_refresh or table.get("write_disposition") == "replace":
            cast(Any, table).pop(CAST_TO_TEXT, None)
        cursor = extract_range.cursor_path and column_of(schema, table, extract_range.cursor_path)
        yield TableLoad(
            table=name,
            resource=step.resource.name,
            extract_range=extract_range,
            cursor=cursor if table["columns"].get(cursor or "", {}).get("data_type") else None,
            reads_again=extract_range.reads_again,
            rows=rows,
            has_repairs=bool(step.repaired),
            has_only_markers=0 < processor.passed == processor.markers,
            swaps=extract_range.is_refresh and not WriteMode.of(table).keeps_history,
            is_top_level=name in processor.tables or not rows,
            columnar=name in processor.tables and processor.tables[name].columnar,
        )


def _tables_to_empty(package: Package, step: RowStep) -> Iterator[str]:
    """A replace or a refresh empties those of its tables that it has no rows for. Each gets an empty file."""
    processor, schema, resource = step.processor, package.dataset.schema, step.resource
    swaps = processor.extract_range.is_refresh and not processor.mode.keeps_history
    if not swaps and (processor.mode.disposition != "replace" or processor.extract_range.is_replay):
        return
    for table in schema.data_tables(seen_data_only=True):
        name, disposition = table["name"] or "", table.get("write_disposition")
        if table.get("resource") != resource.name or name in package.writer.tables or "parent" in table:
            continue
        if resource.has_dynamic_table_name:
            is_current = swaps
        else:
            is_current = processor.target_table(None, None, columnar=False).table_schema.name == name
        if is_current or disposition == "replace":
            disposition = schema.tables[name].get("write_disposition") if swaps else "replace"
            empty = package.dataset.declare({"name": name, "write_disposition": disposition})
            package.writer.table(empty, empty).add(empty.arrow_schema(nullable=False).empty_table())
            yield name


def _is_limited(step: RowStep) -> bool:
    return any(each.limit and each.limit.exhausted for each in parent_chain(step.resource))


def _has_read_a_part(step: RowStep, mode: WriteMode, cut_short: bool) -> bool:
    """Whether any of the source's rows may be unread. A replace treats whatever it has read as complete."""
    extract_range = step.processor.extract_range
    if extract_range.is_replay or cut_short:
        return True
    follows_cursor = extract_range.has_started and mode.deletes == "table" and not mode.destination_scope
    return mode.disposition == "merge" and (follows_cursor or _is_limited(step))


def _note_whole_reads(package: Package, step: RowStep, cut_short: bool, closed: Closed) -> None:
    """Note which resources and merge keys were read completely.

    The commit supersedes their quarantined rows that did not come again, as the source no longer has those.
    """
    processor, mode = step.processor, step.processor.cursor_mode
    if _is_limited(step) or _has_read_a_part(step, mode, cut_short):
        return
    has_snapshot = mode.deletes == "table" and not mode.destination_scope and (step.extracted or not mode.strategy)
    if has_snapshot or processor.extract_range.is_refresh:
        closed.snapshots.append(step.resource.name)
    for part in processor.quarantine.parts.values():
        if part.table and mode.deletes == "scope" and part.identity.merge_key == mode.merge_key:
            part.unread_scopes = processor.missing.as_text(
                processor.missing.unread, package.dataset.by_name[part.table]
            )


def _note_missing_rows(step: RowStep, load: TableLoad, writer: TableWriter, cut_short: bool) -> None:
    """Mark `load` as incomplete if it would delete rows that were only rejected or unread, and say where."""
    mode, missing = WriteMode.of(writer.table_schema.table), step.processor.missing
    if load.swaps:
        load.incomplete = missing.has_rejected or _is_limited(step)
    elif not mode.needs_whole:
        return
    elif _has_read_a_part(step, mode, cut_short) or missing.may_be_anywhere:
        load.incomplete = True
    elif mode != missing.mode:  # the rows have brought other hints than the resource's own
        load.incomplete = missing.has_rejected
    elif scopes := missing.rejected | missing.unread:
        load.incomplete = True
        if writer.rows and (lacking := missing.as_text(scopes, writer.table_schema)) is not None:
            wanted, present = set(lacking), set[str]()
            for batch in writer.batches(mode.merge_key):
                present |= wanted.intersection(key_text(batch.columns).unique().to_pylist())
            load.incomplete_scopes = sorted(present)
            load.incomplete = bool(load.incomplete_scopes)


def _older_versions(rows: TableRows, writer: TableWriter, loads: Sequence[TableLoad]) -> Numbers:
    """The numbers of the rows that have a newer version in the same load. dlt would keep any one of them."""
    mode, typed, load = WriteMode.of(writer.table_schema.table), writer.table_schema.typed, loads[0]
    identity, key = Identity.of(mode, load.cursor), mode.key
    if not mode.has_versions:  # several runs can have rejected one appended row, each with other values beside its key
        may_repeat = load.extract_range.is_replay or (load.has_repairs and load.extract_range.reads_again)
        key = mode.identity(load.cursor) if may_repeat and mode.deletes == "nothing" else ()
    if not (key and writer.rows and typed.keys() >= set(key)):
        return np.empty(0, np.int64)
    if identity.version and typed.get(identity.version, {}).get("data_type") == "text":
        tests = {pc.all(pc.ascii_is_decimal(each.column(0))).as_py() for each in rows.batches([identity.version])}
        for each in loads:
            each.version_is_digits = tests - {None} == {True}
    return older_versions(rows, identity, key, writer.arrivals)


def _refuse_mixed_dispositions(table: str, steps: Sequence[RowStep]) -> None:
    """Refuse a table that one resource replaces and another does not. dlt would go by whichever came last."""
    static = (step for step in steps if not step.resource.has_dynamic_table_name)
    ways = {step.processor.mode.disposition: step.resource.name for step in static}
    if "replace" in ways and len(ways) > 1:
        other = next(name for way, name in ways.items() if way != "replace")
        raise ConfigError(
            f"resource {ways['replace']!r} replaces table {table!r}, which would remove the rows of {other!r}; "
            "give one of them another table_name, or both the same write_disposition"
        )


def _require_checked(writer: TableWriter, checked: int) -> None:
    if (written := sum(pq.read_metadata(file).num_rows for file in writer.files)) != checked:
        name = writer.table_schema.name
        raise BypassError(f"{written:,} row(s) were written for table {name!r}, and {checked:,} checked")
