"""What all file formats have in common, and those that need little more: Parquet, and any reader that is not ours."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from dlt_ops_provider.checks.batch import Batch, TableBatch, batches_of
from dlt_ops_provider.rows.pipe.read import ColumnBatch
from dlt_ops_provider.sources.exclusion import Exclusion
from dlt_ops_provider.sources.files.content import Lines, SourceFile
from dlt_ops_provider.store.row_json import Form
from dlt_ops_provider.tables.names import FIELD, plain


@dataclass
class Table:
    """What is known of the table that the rows will load into. Fields are matched by their plain names."""

    hinted: dict[str, Any] = field(default_factory=dict)
    stored: dict[str, Any] = field(default_factory=dict)
    checked: Collection[str] = ()
    named: Collection[str] = ()
    """The columns that the config speaks of."""
    excluded: Exclusion = field(default_factory=Exclusion)
    is_format_1: bool = False
    """Whether 0.1.0 has loaded it. A default never changes how such a table is written."""
    _spellings: dict[str, str] = field(default_factory=dict)

    def has(self, name: str) -> bool:
        return self._column(name) is not None or plain(name) in self.hinted

    def declared(self, name: str) -> str | None:
        return self.hinted.get(plain(name), {}).get("data_type")  # type: ignore[no-any-return]

    def loaded(self, name: str) -> str | None:
        return (self._column(name) or {}).get("data_type")

    def knows(self, name: str) -> bool:
        """Whether the table, the config or an earlier file has that name."""
        return self.has(name) or plain(name) in self.named or plain(name) in map(plain, self._spellings)

    @property
    def has_columns(self) -> bool:
        return bool(self.stored or self._spellings)

    def field(self, name: str, siblings: Collection[str]) -> str:
        """A header as earlier files spelt it, so that `Order ID` fills the column of `order_id`."""
        if name not in self._spellings:
            earlier = (each for each in self._spellings.values() if plain(each) == plain(name))
            self._spellings[name] = (self._column(name) or {}).get(FIELD, [next(earlier, name)])[0]
        known = self._spellings[name]
        is_rivalled = known != name and sum(plain(each) == plain(name) for each in siblings) > 1
        return name if is_rivalled else known

    def _column(self, name: str) -> Any:
        own = (column for column in self.stored.values() if column.get(FIELD) == [name])
        return next(own, None) or self.stored.get(plain(name))


class Format:
    """Turns one source's files into batches."""

    form: Form = "arrow"
    resumes = False
    """Whether it can leave out the `known_lines` of a file."""

    def __init__(self, options: dict[str, Any], table: Table) -> None:
        self.options, self.table = options, table

    def read(self, file: SourceFile) -> Iterator[Batch]:
        raise NotImplementedError

    def lines(self, file: SourceFile) -> AbstractContextManager[Lines]:
        errors = self.options.get("encoding_errors", "strict").replace("strict", "surrogateescape")
        return file.lines(self.options.get("encoding", "utf-8"), errors)

    def shown(self, line: str) -> str | None:
        """A bad line as the quarantine keeps it. Nothing tells which of its cells are those to exclude."""
        return None if self.table.excluded else line.rstrip("\r\n")

    def without_excluded(self, batch: Batch) -> Batch:
        if not self.table.excluded:
            return batch
        if isinstance(batch, TableBatch):
            return ColumnBatch(
                {name: each for name, each in batch.columns.items() if not self.table.excluded.drops(name)}
            )
        return Batch(list(map(self.table.excluded.without, batch.rows)))


class Parquet(Format):
    """As with dlt, lists become nested tables and numbers have 64 bits, unless `use_pyarrow` is set."""

    def __init__(self, options: dict[str, Any], table: Table) -> None:
        super().__init__(options, table)
        self.form = "arrow" if options.get("use_pyarrow") else "page"

    def read(self, file: SourceFile) -> Iterator[Batch]:
        with file.item.open() as content, pq.ParquetFile(content) as reader:
            is_flat = not any(map(pa.types.is_nested, reader.schema_arrow.types))
            for rows in reader.iter_batches(50_000 if is_flat or self.form == "arrow" else 5000):
                batch: Batch = TableBatch(rows)
                if self.form != "arrow":
                    columns = TableBatch(rows).columns
                    batch = ColumnBatch({k: _widest(v) for k, v in columns.items()}) if is_flat else Batch(batch.rows)
                yield self.without_excluded(batch)


class Other(Format):
    """A reader of dlt's kind: a function from files to items."""

    def __init__(self, function: Callable[..., Iterator[Any]], options: dict[str, Any], table: Table) -> None:
        super().__init__(options, table)
        self._function = function

    def read(self, file: SourceFile) -> Iterator[Batch]:
        for item in self._function([file.item], **self.options):
            for batch in batches_of(item):
                self.form = "arrow" if isinstance(batch, TableBatch) else "page"
                yield self.without_excluded(batch)


def _widest(column: Any) -> Any:
    if pa.types.is_integer(column.type) and column.type != pa.uint64():
        return column.cast(pa.int64())
    return column.cast(pa.float64()) if pa.types.is_floating(column.type) else column
