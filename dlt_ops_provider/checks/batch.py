"""One view of a batch of rows, whether it came as dicts, models, an Arrow table or a data frame."""

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dlt.common.libs import is_arrow_object, is_pandas_frame, is_polars_frame

from dlt_ops_provider.errors import SchemaError
from dlt_ops_provider.tables import names
from dlt_ops_provider.tables.types import to_values
from dlt_ops_provider.tables.values import PLAIN, plain

Row = dict[str, Any]

_ABSENT: Any = object()
_NEVER_NAN = {type(None), str, int, bool, datetime}


class Elements(list[Any]):
    """The values that a column path has in one row, when the path goes through a list."""


def is_table(item: object) -> bool:
    return not isinstance(item, dict) and (is_arrow_object(item) or is_pandas_frame(item) or is_polars_frame(item))


def batches_of(item: Any) -> list["Batch"]:
    """The batches in whatever a resource has yielded."""
    items = item if isinstance(item, list) else [item]
    return [TableBatch(table) for table in items] if items and is_table(items[0]) else [Batch(items)]


class Batch:
    """Rows by position. Columns are named as the source names them or as dlt does, and dots reach nested fields."""

    is_untyped = False
    """Whether it is a table from a format without time types, so that ISO text may be a time."""

    def __init__(self, items: Sequence[Any]) -> None:
        self.items = items
        self._values: dict[str, list[Any]] = {}

    def __len__(self) -> int:
        return len(self.items)

    @cached_property
    def rows(self) -> list[Row]:
        """Each row as a dict. Checks must not change them."""
        return self._read_rows()

    def values(self, column: str) -> list[Any]:
        """A column's values, with None for null, NaN and an absent key."""
        if column not in self._values:
            array = self.array(column)
            values = self._find(column) if array is None else to_values(array)
            if not _NEVER_NAN.issuperset(map(type, values)):
                values = [None if v is _ABSENT else v if type(v) is Elements else plain(v) for v in values]
            self._values[column] = values
        return self._values[column]

    def array(self, column: str) -> Any:
        """The same values in Arrow, where the batch has them so; otherwise None."""
        return None

    def stored(self, column: str) -> Any:
        """Like `array`, but with times that came as text converted, and null for values that do not fit."""
        return self.array(column)

    def lacking(self, column: str) -> list[int]:
        """The positions of the rows without that key, or with an element of a list that is without it."""
        found = ((at, _follow(row, column)) for at, row in enumerate(self.rows) if column not in row)
        return [at for at, v in found if v is _ABSENT or (type(v) is Elements and any(e is _ABSENT for e in v))]

    def has(self, column: str) -> bool:
        """Whether any row has that key, or has an empty list where it would be."""
        if self.stored(column) is not None:
            return True
        found = (_follow(row, column) for row in self.rows)
        return any(
            not v or any(e is not _ABSENT for e in v) if type(v) is Elements else v is not _ABSENT for v in found
        )

    def values_to_check(self, column: str, quick_test: Callable[[Any], Any]) -> Iterable[tuple[int, Any]]:
        """The positions and values to check one by one, without those that pass a quick test on the Arrow column.

        The test returns a mask, or None if it cannot tell. A null in the mask counts as a pass.
        """
        if (array := self.array(column)) is not None:
            with suppress(pa.ArrowException, OverflowError, UnicodeError):
                if (cleared := quick_test(array)) is not None:
                    positions = pc.indices_nonzero(pc.invert(cleared))
                    return zip(positions.to_pylist(), map(plain, to_values(array.take(positions))), strict=True)
        return enumerate(self.values(column))

    def spread(self, columns: Sequence[str]) -> tuple["Batch", list[int] | None]:
        """If `columns` go through a list, return a batch with a row for each element, and each one's source row."""
        nested = [column for column in columns if ("." in column or "__" in column) and self.stored(column) is None]
        if not any(Elements in set(map(type, self.values(column))) for column in nested):
            return self, None
        elements: list[Row] = []
        owners: list[int] = []
        for at, values in enumerate(zip(*map(self.values, columns), strict=True)):
            lengths = {len(value) for value in values if type(value) is Elements} or {1}
            if len(lengths) > 1:
                raise SchemaError(f"a check on {', '.join(columns)} enters two lists, whose elements do not pair up")
            for index in range(lengths.pop()):
                picked = (value[index] if type(value) is Elements else value for value in values)
                elements.append({name: v for name, v in zip(columns, picked, strict=True) if v is not _ABSENT})
                owners.append(at)
        return Batch(elements), owners

    def take(self, positions: Sequence[int]) -> "Batch":
        """The rows at `positions`, which ascend."""
        return self if len(positions) == len(self) else self._take(positions)

    def without(self, positions: Collection[int]) -> "Batch":
        return self._take(np.delete(np.arange(len(self)), list(positions)).tolist()) if positions else self

    def _take(self, positions: Sequence[int]) -> "Batch":
        return Batch([self.items[position] for position in positions])

    def _read_rows(self) -> list[Row]:
        return [item if type(item) is dict else _as_row(item) for item in self.items]

    def _find(self, column: str) -> list[Any]:
        return [row[column] if column in row else _follow(row, column) for row in self.rows]


class TableBatch(Batch):
    """The rows of an Arrow table or a data frame. `item` keeps its own type, which transformers expect."""

    def __init__(self, item: Any) -> None:
        super().__init__(())
        self.item = item.collect() if is_polars_frame(item) and hasattr(item, "collect") else item

    def __len__(self) -> int:
        return len(self.item)

    @cached_property
    def columns(self) -> dict[str, Any]:
        """Each as Arrow, or as a list where pandas has Python objects, whose type Arrow would guess page by page."""
        if is_pandas_frame(self.item):
            pairs = [(str(name), _from_pandas(series)) for name, series in self.item.items()]
        else:
            table = self.item.to_arrow() if is_polars_frame(self.item) else self.item
            pairs = list(zip(table.column_names, table.columns, strict=True))
        if len(columns := dict(pairs)) < len(pairs):
            twice = next(name for at, (name, _) in enumerate(pairs) if name in dict(pairs[:at]))
            raise SchemaError(f"a table has two columns named {twice!r}; rename one of them")
        return {name: _decoded(column) for name, column in columns.items()}

    @property
    def required(self) -> set[str]:
        """The columns that Arrow's schema declares not null."""
        return {each.name for each in self.item.schema if not each.nullable} if is_arrow_object(self.item) else set()

    def array(self, column: str) -> Any:
        return None if isinstance(found := self.columns.get(column), list) else found

    def lacking(self, column: str) -> list[int]:
        return [] if column in self.columns else super().lacking(column)

    def _take(self, positions: Sequence[int]) -> "TableBatch":
        if is_pandas_frame(self.item):
            return TableBatch(self.item.iloc[list(positions)])
        if is_polars_frame(self.item):
            return TableBatch(self.item[list(positions)])
        return TableBatch(self.item.take(pa.array(positions, pa.int64())))

    def without(self, positions: Collection[int]) -> Batch:
        return self._take(np.delete(np.arange(len(self)), list(positions))) if positions else self  # type: ignore[arg-type]

    def _read_rows(self) -> list[Row]:
        columns = [column if isinstance(column, list) else to_values(column) for column in self.columns.values()]
        return [dict(zip(self.columns, row, strict=True)) for row in zip(*columns, strict=True)] or [{}] * len(self)

    def _find(self, column: str) -> list[Any]:
        return self.columns[column] if column in self.columns else super()._find(column)


def _from_pandas(series: Any) -> Any:
    with suppress(pa.ArrowException):
        if series.dtype != object:
            return pa.array(series, from_pandas=True)
    return list(map(plain, series))


def _decoded(column: Any) -> Any:
    is_dictionary = not isinstance(column, list) and pa.types.is_dictionary(column.type)
    return column.cast(column.type.value_type) if is_dictionary else column


def _as_row(item: Any) -> Row:
    row = plain(item)
    return row if type(row) is dict else {"value": item}  # as dlt loads a bare value


def _follow(value: Any, path: str) -> Any:
    """Follow `a.b` or `a__b` into nested rows and lists, matching keys as given or as dlt normalizes them."""
    value = value if type(value) in PLAIN else plain(value)
    if type(value) is list:
        found = [_follow(each if isinstance(plain(each), dict | list) else {"value": each}, path) for each in value]
        return Elements(inner for each in found for inner in (each if type(each) is Elements else (each,)))
    if type(value) is not dict:
        return None if value is None else _ABSENT
    if path in value:
        return value[path]
    head, _, rest = path.partition(".")
    if rest and head in value:
        return _follow(value[head], rest)
    for key in value:
        for name in (str(key), names.plain(str(key))):
            if name == path:
                return value[key]
            for prefix in (f"{name}.", f"{name}__"):
                if path.startswith(prefix) and (inner := _follow(value[key], path[len(prefix) :])) is not _ABSENT:
                    return inner
    return _ABSENT
