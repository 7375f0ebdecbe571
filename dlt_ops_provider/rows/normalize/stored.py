"""A conformed batch as the checks see it: with the values that will be stored."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import pyarrow as pa

from dlt_ops_provider.checks.batch import Batch, Row
from dlt_ops_provider.rows.normalize.conform import Conformed
from dlt_ops_provider.rows.normalize.unnest import Location
from dlt_ops_provider.tables.values import plain


class StoredBatch(Batch):
    """Columns come from Arrow. Rows are made only if a check asks for them, or for a value inside a list."""

    def __init__(
        self,
        given: Batch,
        arrays: Mapping[str, Any],
        from_rows: Collection[str],
        coerced_values: Sequence[tuple[Location, Any]],
    ) -> None:
        super().__init__(())
        self._given, self._arrays, self._from_rows, self._coerced_values = given, arrays, from_rows, coerced_values

    @classmethod
    def of(cls, given: Batch, conformed: Conformed, added: Mapping[str, Any]) -> "StoredBatch":
        """`added` has the value of each column that is added to every row."""
        root = conformed.tables[0]
        columns = {name: name for name in root.arrays}
        for name, found in root.fields.items():  # a field's own spelling wins over another's column
            if name in root.arrays:
                columns[".".join(found.path)] = name
        arrays = {alias: root.arrays[name] for alias, name in columns.items()}
        arrays |= {name: pa.repeat(value, len(given)) for name, value in added.items()}
        from_rows = {alias for alias, name in columns.items() if name in root.read_from_rows}
        return cls(given, arrays, from_rows, conformed.coerced_values)

    def in_the_clear(self, given: Batch, is_hashed: Callable[[str], object]) -> "StoredBatch":
        """With the hashed columns as `given` has them."""
        arrays = {name: array for name, array in self._arrays.items() if not is_hashed(name)}
        for name in self._arrays.keys() - arrays.keys():
            if (array := given.array(name)) is not None:
                arrays[name] = array
        coerced = [
            each for each in self._coerced_values if not is_hashed(".".join(p for p in each[0] if isinstance(p, str)))
        ]
        return StoredBatch(given, arrays, self._from_rows, coerced)

    def __len__(self) -> int:
        return len(self._given)

    def array(self, column: str) -> Any:
        return None if column in self._from_rows else self._arrays.get(column)

    def stored(self, column: str) -> Any:
        return self._arrays.get(column)

    def _find(self, column: str) -> list[Any]:
        return super()._find(column) if self._coerced_values else self._given.values(column)

    def _take(self, positions: Sequence[int]) -> "StoredBatch":
        indexes = pa.array(positions, pa.int64())
        now = {before: at for at, before in enumerate(positions)} if self._coerced_values else {}
        coerced_values = [((now[row], *path), value) for (row, *path), value in self._coerced_values if row in now]
        arrays = {name: array.take(indexes) for name, array in self._arrays.items()}
        return StoredBatch(self._given.take(positions), arrays, self._from_rows, coerced_values)

    def _read_rows(self) -> list[Row]:
        rows = list(self._given.rows) if self._coerced_values else self._given.rows
        copies = {id(rows)}
        for location, value in self._coerced_values:
            _put(rows, location, value, copies)
        return rows


def _put(container: Any, location: Location, value: Any, copies: set[int]) -> None:
    """Set a value, copying on the way each object and list that is still the source's own."""
    key, *rest = location
    if rest and not isinstance(plain(container[key]), dict) and rest[0] in ("value", "list"):
        rest = rest[1:]  # dlt's name for an element that is no object
    if not rest:
        container[key] = value
        return
    if id(container[key]) not in copies:
        inner = plain(container[key])
        container[key] = {str(plain(name)): v for name, v in inner.items()} if isinstance(inner, dict) else list(inner)
        copies.add(id(container[key]))
    _put(container[key], tuple(rest), value, copies)
