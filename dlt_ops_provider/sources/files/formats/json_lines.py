"""Reads JSON Lines. Arrow takes each block of flat objects that it is sure to read exactly, and Python any other."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
from pydantic_core import from_json

from dlt_ops_provider.checks.batch import Batch, Row
from dlt_ops_provider.rows.pipe.read import BadLines, ColumnBatch, bad_line
from dlt_ops_provider.sources.files.formats.format import Format, Table
from dlt_ops_provider.sources.files.formats.lines import Lines
from dlt_ops_provider.sources.files.kinds import Kind
from dlt_ops_provider.sources.files.unpacking import Content

PAGE, _WORTH_ARROW = 5000, 1000
_KINDS = {pa.int64(): ("bigint", "double"), pa.float64(): ("double",), pa.bool_(): ("bool",)}


class JsonBatch(ColumnBatch):
    """Columns read from JSON Lines. Rows are parsed from the lines, as a column cannot tell null from absent."""

    def __init__(self, columns: Mapping[str, Any], lines: Sequence[str], added: Row | None = None) -> None:
        """`added` has the values of the columns that are not from the lines."""
        super().__init__(columns, is_untyped=True)
        self.lines, self._added = lines, added or {}

    def lacking(self, column: str) -> list[int]:
        return [] if column in self.columns and not self.columns[column].null_count else Batch.lacking(self, column)

    def _take(self, positions: Sequence[int]) -> "JsonBatch":
        return JsonBatch(self._columns_at(positions), [self.lines[at] for at in positions], self._added)

    def _read_rows(self) -> list[Row]:
        return [from_json(line) | self._added for line in self.lines]


class JsonLines(Format):
    form = "page"
    resumes = True
    kinds: Collection[Kind] = (Kind.JSON_LINES,)
    arguments = frozenset({"encoding"})

    def __init__(self, options: dict[str, Any], table: Table) -> None:
        super().__init__(options, table)
        self._is_flat = not table.excluded

    def takes(self, content: Content) -> bool:
        """Its first line may be a bad one."""
        return super().takes(content) or (content.kind == Kind.TEXT and b"\n{" in content.head)

    def parse(self, content: Content) -> Iterator[Batch]:
        lines = Lines(content, self.options)
        lines.skip_to(content.file.known_lines)
        while block := lines.take():
            if batch := self.by_arrow(block):
                yield batch
                continue
            first = lines.count - len(block) + 1
            for at in range(0, len(block), PAGE):
                yield from self._by_python(content, block[at : at + PAGE], first + at)

    def by_arrow(self, block: list[str]) -> Batch | None:
        if not self._is_flat or len(block) < _WORTH_ARROW:
            return None
        with suppress(pa.ArrowException):
            # Arrow would make times of some text, and drop their zones.
            sample = _parse(block[:100], [])
            table = _parse(block, [each.name for each in sample.schema if pa.types.is_timestamp(each.type)])
            self._is_flat = not any(map(pa.types.is_nested, table.schema.types))
            names = dict.fromkeys([*sample.column_names, *table.column_names])
            if len(table) == len(block) and names and all(self._is_exact(name, table[name]) for name in names):
                # Arrow takes a line of `null` for a row, and reads an object on into the next line.
                are_objects = min(block).startswith("{") and max(block).startswith("{")
                return JsonBatch({name: table[name] for name in names}, block) if are_objects else None
        return None

    def _is_exact(self, name: str, column: Any) -> bool:
        """Whether Arrow's column has the same values as Python would parse one by one."""
        if column.type in (pa.string(), pa.null()):
            return self.table.loaded(name) != "json" and self.table.declared(name) != "json"
        if column.type == pa.float64() and not pc.all(pc.less(pc.abs(column), 2.0**53)).as_py():
            return False  # Arrow rounds a long integer, and takes NaN
        wanted = self.table.declared(name) or self.table.loaded(name)
        return column.type in _KINDS and wanted in (None, *_KINDS[column.type])

    def _by_python(self, content: Content, block: list[str], first: int) -> Iterator[Batch]:
        rows, bad = [], []
        for number, line in enumerate(block, first):
            try:
                row = from_json(line.removeprefix("\ufeff"))
            except ValueError as error:
                if line.strip(" \t\r\n\x1a"):
                    problem = f"is not JSON ({str(error).rpartition(' at line')[0]})"
                    bad.append(bad_line(content.path, number, problem, self.shown(line)))
                continue
            if isinstance(row, dict):
                rows.append(row)
            else:
                bad.append(bad_line(content.path, number, "is JSON, but no object", self.shown(line)))
        if rows:
            yield Batch(rows)
        if bad:
            yield BadLines(bad)


def _parse(lines: Sequence[str], texts: Sequence[str]) -> Any:
    content = "".join(lines).encode()
    return pyarrow.json.read_json(
        pa.py_buffer(content),
        pyarrow.json.ReadOptions(block_size=len(content) // 2 + max(map(len, lines)) * 4),
        pyarrow.json.ParseOptions(explicit_schema=pa.schema(dict.fromkeys(texts, pa.string()))),
    )
