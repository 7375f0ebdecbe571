"""Makes tables of the rows that have passed, with dlt's own columns: ids, the load id, and links to parents."""

import base64
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from hashlib import shake_128
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dlt.common.normalizers.json.helpers import get_primary_key, get_root_row_id_type
from dlt.common.normalizers.utils import DLT_ID_LENGTH_BYTES
from dlt.common.utils import digest128
from numpy.typing import NDArray

from dlt_ops_provider.checks.batch import Batch
from dlt_ops_provider.dlt_bridge.schema import propagated, row_hash
from dlt_ops_provider.rows.normalize.conform import Columns, Conformed
from dlt_ops_provider.rows.normalize.infer import still_wider
from dlt_ops_provider.rows.normalize.table_schema import TableSchema
from dlt_ops_provider.store.row_json import row_key
from dlt_ops_provider.tables.key_text import link_text
from dlt_ops_provider.tables.names import root_link
from dlt_ops_provider.tables.types import TYPE_HINTS, arrow_column, to_values

Mask = NDArray[np.bool_]

_IN_ORDER = np.frombuffer(b"0123456789abcdefghijklmnopqrstuvwxyz", np.uint8)


@dataclass
class Rows:
    """What one batch adds to one table."""

    table_schema: TableSchema
    table: Any
    root: TableSchema
    """The nearest table, at or above this one, that is not a nested table."""
    owners: NDArray[np.int64]
    """For each row, the position of its ancestor among the rows that this batch adds to `root`."""


@dataclass
class _Parent:
    keep: Mask
    ids: Any
    handed_down: dict[str, Any]
    root: TableSchema
    owners: NDArray[np.int64]
    has_random_ids: bool = False


def link(
    batch: Batch, conformed: Conformed, keep: Mask, load_id: str, added: Mapping[str, Any], *, with_ids: bool
) -> Iterator[Rows]:
    """Each table's rows, parents first. The tables gain the columns and types that these rows need."""
    parents: dict[int, _Parent] = {}
    top: dict[str, Any] = {}
    for columns in conformed.tables:
        frame, table_schema = columns.frame, columns.frame.table_schema
        parent = parents[id(frame.parent)] if frame.parent is not None else None
        kept = parent.keep[frame.parents] if parent else keep.copy()
        kept[list(columns.discarded)] = False
        if not kept.any() and (parent or len(batch)):
            parents[id(frame)] = _Parent(kept, None, {}, table_schema, frame.roots)
            continue
        table_schema.attach()
        name = table_schema.dataset.own
        if parent:
            handed_down = {column: array.take(frame.parents) for column, array in parent.handed_down.items()}
            own = dict(handed_down)
        else:
            handed_down, own = {}, {column: pa.repeat(value, len(frame)) for column, value in added.items()}
        if parent and table_schema.is_nested:
            own[name("_dlt_parent_id")] = parent.ids.take(frame.parents)
            own[name("_dlt_list_idx")] = pa.array(frame.indexes)
            root, owners = parent.root, parent.owners[frame.parents]
        else:
            root, owners = table_schema, np.cumsum(kept) - 1
            own[name("_dlt_load_id")] = pa.repeat(load_id, len(frame))
        is_random = parent.has_random_ids if parent and table_schema.is_nested else _takes_random_ids(table_schema)
        given = columns.arrays.get(name("_dlt_id"))
        if with_ids or parent or name("_dlt_id") in table_schema.columns:
            parent_ids = own.get(name("_dlt_parent_id"))
            ids = _random_ids(len(frame)) if is_random else _hashed_ids(batch, columns, kept, parent_ids)
            own[name("_dlt_id")] = ids if given is None else pc.coalesce(given, ids)
        if parent and not table_schema.is_nested:
            own |= _root_key(conformed.tables[0].frame.table_schema, top, frame.roots)
        arrays = {**columns.arrays, **_evolve(columns, kept), **own}
        if not parent:
            top = arrays
        inherited = propagated(table_schema.dataset.schema, table_schema.name, is_root=not table_schema.is_nested)
        handed_down |= {below: arrays[column] for column, below in inherited.items() if column in arrays}
        parents[id(frame)] = _Parent(
            kept, own.get(name("_dlt_id")), handed_down, root, owners, is_random and given is None
        )
        table = pa.table(arrays)
        yield Rows(table_schema, _commit(columns, table if kept.all() else table.filter(kept), own), root, owners[kept])


def _root_key(root: TableSchema, arrays: Mapping[str, Any], positions: NDArray[np.int64]) -> dict[str, Any]:
    """The top-level row's key, for a list that has a key of its own. An erasure finds its elements by this."""
    schema = root.dataset.schema
    key = [name for name, column in root.columns.items() if column.get("primary_key")] or [root.dataset.own("_dlt_id")]
    return {root_link(schema, name): link_text(arrays[name]).take(positions) for name in key if name in arrays}


def _evolve(columns: Columns, kept: Mask) -> dict[str, Any]:
    """Make the changes that the kept rows need. Returns the values of the columns that stay as narrow as they are."""
    table_schema, narrow = columns.frame.table_schema, {}
    for name, widening in columns.widenings.items():
        if kept[widening.needed_by].any():
            table_schema.widen(name, widening.to)
        else:
            narrow[name] = widening.narrow
    for name, positions in columns.now_nullable.items():
        if kept[positions].any():
            table_schema.columns[name]["nullable"] = True
    return narrow


def _commit(columns: Columns, table: Any, own: Mapping[str, Any]) -> Any:
    table_schema = columns.frame.table_schema
    for name, guess in columns.guesses.items():
        is_arrow = name in columns.fields and columns.fields[name].kinds is None and not table_schema.is_loaded
        if is_arrow or table[name].null_count < len(table):
            table_schema.add(name, guess.column)
            table_schema.wider[name] = guess.wider
        else:
            table = table.drop_columns(name)
    for name in table_schema.wider.keys() & set(table.column_names):
        table_schema.wider[name] = still_wider(table_schema, table_schema.wider[name], table[name])
    has_ids = table_schema.dataset.own("_dlt_id") in own
    for name in own:
        if not table_schema.columns.get(name, {}).get("data_type"):
            kind = arrow_column(table[name].type, table_schema.dataset.storage.capabilities)
            hints: Any = {key: hint for key, hint in kind.items() if key in TYPE_HINTS}
            # Plain dlt gives no load id to a table of Arrow rows, and must be able to carry on with it.
            if not has_ids:
                hints["nullable"] = True
            table_schema.add(name, hints)
    for name, found in columns.fields.items():
        if name not in table_schema.columns and found.is_empty:
            table_schema.add(name, {})
    return table


def _takes_random_ids(root: TableSchema) -> bool:
    """If so, its nested tables do too. dlt would hash each parent's id, which is slower and no less random."""
    is_merge = root.table.get("write_disposition") == "merge"
    return not is_merge or get_root_row_id_type(root.dataset.schema, root.name) == "random"


def _hashed_ids(batch: Batch, columns: Columns, kept: Mask, parent_ids: Any) -> Any:
    frame, name = columns.frame, columns.frame.table_schema.name
    if parent_ids is not None:
        return _nested_ids(parent_ids, name, frame.indexes)
    schema = frame.table_schema.dataset.schema
    key = get_primary_key(schema, name) if get_root_row_id_type(schema, name) == "key_hash" else None
    if key:
        fields = {column: columns.fields[column] for column in key if column in columns.fields}
        values = [to_values(each.values) if each.kinds is None else each.values for each in fields.values()]
        rows: Any = [dict(zip(fields, row, strict=True)) for row in zip(*values, strict=True)]
    else:
        rows = frame.rows or batch.rows
    return pa.array([_hash(row, key) if wanted else None for row, wanted in zip(rows, kept, strict=True)], pa.string())


def _hash(row: Any, key: list[str] | None) -> str:
    with suppress(TypeError):
        return row_hash(row, key)
    return digest128(row_key("", "", row), DLT_ID_LENGTH_BYTES)  # it has a value that plain dlt does not load


def _nested_ids(parent_ids: Any, table: str, indexes: NDArray[np.int64]) -> Any:
    """What dlt's `get_nested_row_hash` gives, for a whole column. Two zeros fill each digest's last group of base64."""
    parent_ids = parent_ids.fill_null("")  # a rejected parent may have none, and its rows are dropped
    names = pc.binary_join_element_wise(parent_ids.cast(pa.string()), table, pa.array(indexes).cast(pa.string()), "_")
    digests = [shake_128(name).digest(DLT_ID_LENGTH_BYTES) for name in names.cast(pa.binary()).to_pylist()]
    letters = np.frombuffer(base64.b64encode(b"\0\0".join([*digests, b""])), np.uint8)
    return _as_ids(letters.reshape(-1, 16)[:, :14])


def _random_ids(count: int) -> Any:
    """Fourteen characters of base64 each, as dlt's are.

    Runs of them share their first twelve. Postgres has an index on them, which is far quicker to fill in order.
    """
    runs, places = np.divmod(np.arange(count), len(_IN_ORDER) ** 2)
    starts = np.frombuffer(base64.b64encode(os.urandom(9 * (count // len(_IN_ORDER) ** 2 + 1))), np.uint8)
    letters = np.column_stack([starts.reshape(-1, 12)[runs], *_IN_ORDER[np.array(np.divmod(places, len(_IN_ORDER)))]])
    return _as_ids(letters)


def _as_ids(letters: NDArray[np.uint8]) -> Any:
    offsets = np.arange(0, letters.size + 1, letters.shape[1], dtype=np.int32)
    return pa.StringArray.from_buffers(len(letters), pa.py_buffer(offsets), pa.py_buffer(np.ascontiguousarray(letters)))
