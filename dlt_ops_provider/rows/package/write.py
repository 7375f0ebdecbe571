"""Writes the rows that have passed to Parquet files, each table's with one schema."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from dlt_ops_provider.rows.identity import Version
from dlt_ops_provider.rows.normalize.links import Rows
from dlt_ops_provider.rows.normalize.table_schema import TableSchema
from dlt_ops_provider.tables.write_mode import WriteMode

_GROUP_ROWS, _GROUP_BYTES, _GROUP_BATCHES = 60_000, 24 << 20, 500
_BUFFERED_BYTES = 96 << 20


class TableWriter:
    """One table's files. Its top-level rows are numbered as they come, so that some can be taken back."""

    def __init__(self, table_schema: TableSchema, root: TableSchema, folder: Path, file_rows: int) -> None:
        self.table_schema, self.root, self.rows, self.buffered_bytes = table_schema, root, 0, 0
        self.files: list[Path] = []
        self.numbers: list[NDArray[np.int64]] = []
        """For each row of a nested table, the number of its top-level row."""
        self.arrivals: list[Version] = []
        """In a replay, for each row, when it was rejected, or the row that it is made of."""
        self.hashed: Collection[str] = ()
        """The columns of digests, which take long to compress and get no smaller."""
        self._folder, self._file_rows = folder, file_rows
        self._buffer: list[Any] = []
        self._buffered_rows = self._rows_in_file = 0
        self._file: Any = None

    def add(self, table: Any) -> None:
        self._buffer.append(table)
        self.rows += len(table)
        self._buffered_rows += len(table)
        self.buffered_bytes += table.get_total_buffer_size()
        if (
            self._buffered_rows >= _GROUP_ROWS
            or self.buffered_bytes >= _GROUP_BYTES
            or len(self._buffer) >= _GROUP_BATCHES
        ):
            self.flush()

    def flush(self) -> None:
        if not self._buffer:
            return
        schema = self._schema()
        table = pa.concat_tables([_aligned(each, schema) for each in self._buffer])
        self._buffer, self._buffered_rows, self.buffered_bytes = [], 0, 0
        while self._file is None or len(table):
            if self._file is None or self._file.schema != schema or self._rows_in_file >= self._file_rows:
                self._open(schema)
            part = table.slice(0, self._file_rows - self._rows_in_file)
            self._file.write_table(part)
            self._rows_in_file, table = self._rows_in_file + len(part), table.slice(len(part))

    def read(self, columns: Sequence[str]) -> Any:
        """These columns of all that has been added."""
        self._close_file()
        schema = pa.schema(map(self._schema().field, columns))
        return pa.concat_tables(_aligned(pq.ParquetFile(file).read(columns), schema) for file in self.files)

    def close(self, dropped: NDArray[np.int64]) -> None:
        """Leave every file with the table's final columns, and without the rows of the `dropped` top-level rows."""
        self._close_file()
        keep = None
        if len(dropped):
            keep = ~np.isin(np.concatenate(self.numbers) if self.numbers else np.arange(self.rows), dropped)
            self.rows = int(keep.sum())
        schema, start = self._schema(), 0
        for file in self.files:
            with pq.ParquetFile(file) as reader:
                end = start + reader.metadata.num_rows
                if not reader.schema_arrow.equals(schema) or (keep is not None and not keep[start:end].all()):
                    _rewrite(file, reader, schema, None if keep is None else keep[start:end])
            start = end

    def _schema(self) -> Any:
        return self.table_schema.arrow_schema(nullable=bool(WriteMode.of(self.root.table).hard_delete))

    def _open(self, schema: Any) -> None:
        if self._file:
            self._file.close()
        self.files.append(self._folder / f"{self.table_schema.name}.{len(self.files):05}.parquet")
        self._file, self._rows_in_file = _writer(self.files[-1], schema, self.hashed), 0

    def _close_file(self) -> None:
        self.flush()
        if self._file:
            self._file.close()
            self._file = None


class PackageWriter:
    """The files of one extract."""

    def __init__(self, folder: Path, file_rows: int | None) -> None:
        self._folder, self._file_rows = folder, file_rows or 500_000
        self.tables: dict[str, TableWriter] = {}

    def add(self, tables: Sequence[Rows]) -> None:
        """One batch's rows, each table's after its parent's."""
        first = {rows.table_schema.name: self.table(rows.table_schema, rows.root).rows for rows in tables}
        for rows in tables:
            writer = self.tables[rows.table_schema.name]
            if rows.root is not rows.table_schema:
                writer.numbers.append(first[rows.root.name] + rows.owners)
            writer.add(rows.table)
        if sum(writer.buffered_bytes for writer in self.tables.values()) > _BUFFERED_BYTES:
            max(self.tables.values(), key=lambda writer: writer.buffered_bytes).flush()

    def table(self, table_schema: TableSchema, root: TableSchema) -> TableWriter:
        if table_schema.name not in self.tables:
            self.tables[table_schema.name] = TableWriter(table_schema, root, self._folder, self._file_rows)
        return self.tables[table_schema.name]

    def close(self) -> None:
        for writer in self.tables.values():
            writer.close(np.empty(0, np.int64))

    def discard(self, table: str) -> None:
        if writer := self.tables.pop(table, None):
            writer.close(np.empty(0, np.int64))
            for file in writer.files:
                file.unlink()

    def under(self, root: TableSchema) -> Iterator[TableWriter]:
        """A top-level table's writer, and those of the tables that its lists have filled."""
        return (writer for writer in self.tables.values() if writer.root is root)


def _writer(file: Path, schema: Any, uncompressed: Collection[str] = ()) -> Any:
    compression: Any = "snappy"
    if uncompressed:
        compression = {name: "none" if name in uncompressed else "snappy" for name in schema.names}
    return pq.ParquetWriter(file, schema, compression=compression, use_dictionary=False, write_statistics=False)


def _aligned(table: Any, schema: Any) -> Any:
    present = set(table.column_names)
    columns = [table[f.name].cast(f.type) if f.name in present else pa.nulls(len(table), f.type) for f in schema]
    return pa.Table.from_arrays(columns, schema=schema)


def _rewrite(file: Path, reader: Any, schema: Any, keep: NDArray[np.bool_] | None) -> None:
    draft, start = file.with_suffix(".draft"), 0
    with _writer(draft, schema) as writer:
        for table in map(reader.read_row_group, range(reader.num_row_groups)):
            writer.write_table(
                _aligned(table if keep is None else table.filter(keep[start : start + len(table)]), schema)
            )
            start += len(table)
    draft.replace(file)
