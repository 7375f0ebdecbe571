"""Looks in a table for the rows that share a key with held ones."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from dlt_ops_provider.checks.batch import Batch
from dlt_ops_provider.checks.builtin import key_part
from dlt_ops_provider.destinations.target import Target
from dlt_ops_provider.rows.layout import Layout
from dlt_ops_provider.tables.declared import column_of
from dlt_ops_provider.tables.types import to_values


class Twin(NamedTuple):
    load_id: str
    cursor_value: Any


def loaded_twins(
    target: Target, layout: Layout, rows: Batch, columns: Sequence[str], cursor_path: str | None
) -> list[list[Twin]]:
    """For each row, the table's rows with the same values in `columns`."""
    schema, typed = layout.layouts.schema, layout.typed
    names = [column_of(schema, layout.table, column) for column in columns]
    if not (
        names
        and target.adapter
        and layout.is_loaded
        and layout.layouts.live(layout.name)
        and typed.keys() >= set(names)
    ):
        return [[] for _ in range(len(rows))]
    given = [rows.values(column) for column in columns]
    stored = [
        to_values(layout.type_of(n).of_values(v, set(map(type, v))).array) for n, v in zip(names, given, strict=True)
    ]
    cursor = cursor_path and column_of(schema, layout.table, cursor_path)
    extras = [name if name in typed else None for name in (layout.layouts.own("_dlt_load_id"), cursor)]
    twins = defaultdict(list)
    with target.connected():
        found = target.adapter.rows_among(layout.name, [*names, *extras], {v for v in stored[0] if v is not None})
    for *key, load_id, value in found:
        twins[tuple(map(key_part, key))].append(Twin(load_id or "", value))
    keys = (tuple(map(key_part, values)) for values in zip(*stored, strict=True))
    return [[] if None in key else twins.get(key, []) for key in keys]
