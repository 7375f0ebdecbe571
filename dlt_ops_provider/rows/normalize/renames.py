"""Finds the fields that may be a sensitive one under a new name."""

from collections.abc import Collection, Iterator
from typing import Any

from dlt.common.schema import Schema, utils

from dlt_ops_provider.checks.sensitive import Sensitive
from dlt_ops_provider.rows.normalize.conform import Conformed
from dlt_ops_provider.rows.normalize.table_schema import TableSchema

_FIRST_COLUMNS = "x-dlt-ops-first-columns"
"""On a table of dlt's schema: the columns that it had when it first loaded with `sensitive_columns`."""


def possible_renames(conformed: Conformed, sensitive: Sensitive) -> Iterator[str]:
    """The paths of a batch's new fields and, where it lacks a sensitive value, of those that were new once.

    A model's own field is never among them, as someone has written it. A hint may have come from the source.
    """
    root = conformed.tables[0].frame.table_schema
    lacks_sensitive = _lacks_sensitive(conformed, root, sensitive)
    for frame in (each.frame for each in conformed.tables):
        table_schema = frame.table_schema
        table: Any = table_schema.table
        paths = (found.path for found in frame.fields if not sensitive.covers(".".join((*frame.within, *found.path))))
        names = {path: table_schema.names.of(path) for path in paths}
        first = table.setdefault(_FIRST_COLUMNS, list(table_schema.before))
        if not root.is_loaded:
            first += sorted(set(names.values()).difference(first))
        if not (root.is_loaded or table_schema.modelled):
            continue
        familiar = table_schema.before.keys() & first if lacks_sensitive else table_schema.before.keys()
        for path, name in names.items():
            whole = (*frame.within, *path)
            if not (name in familiar or whole[:1] in root.modelled or name.lower().startswith("_dlt_")):
                # dlt calls the elements of a list of plain values `value`.
                yield ".".join(frame.within if frame.within and path == ("value",) else whole)


def familiar_columns(stored: Schema, table: str, filled: Collection[tuple[str, str]], sensitive: Sensitive) -> set[str]:
    """A loaded table's columns that are no rename, in rows that all have a value in the `filled` tables and columns."""
    hints: Any = stored.tables[table]
    columns = set(hints["columns"])
    if _lacks_any(stored, table, filled, sensitive):
        return columns.intersection(hints.get(_FIRST_COLUMNS, columns))
    return columns


def _lacks_sensitive(conformed: Conformed, root: TableSchema, sensitive: Sensitive) -> bool:
    """Whether a row has no value for a sensitive column of its table, or of a nested one."""
    schema = root.dataset.schema
    if not (root.is_loaded and root.name in schema.tables):
        return False
    filled = {
        (each.frame.table_schema.name, name)
        for each in conformed.tables
        for name, array in each.arrays.items()
        if not array.null_count
    }
    return _lacks_any(schema, root.name, filled, sensitive)


def _lacks_any(schema: Schema, root: str, filled: Collection[tuple[str, str]], sensitive: Sensitive) -> bool:
    return any(
        (table["name"], name) not in filled and sensitive.covers(f"{table['name']}.{name}".removeprefix(root))
        for table in utils.get_nested_tables(schema.tables, root)
        for name in table["columns"]
    )
