"""Reads CSV: finds a file's header, has the lines below it split into cells, and types those."""

import csv
import logging
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pyarrow as pa

from dlt_ops_provider.checks.batch import Batch, TableBatch
from dlt_ops_provider.errors import ConfigError
from dlt_ops_provider.process.ahead import read_ahead
from dlt_ops_provider.rows.pipe.read import BadLines, ColumnBatch
from dlt_ops_provider.sources.files.formats import cells
from dlt_ops_provider.sources.files.formats.cells import CellError, Cells
from dlt_ops_provider.sources.files.formats.for_pandas import refuse_bad_lines
from dlt_ops_provider.sources.files.formats.format import Block, Format, Table
from dlt_ops_provider.sources.files.formats.header import Header, HeaderFinder, field_names
from dlt_ops_provider.sources.files.formats.lines import LONGEST, SAMPLE, Lines, refusal
from dlt_ops_provider.sources.files.formats.quotes import STRAY_QUOTE, Dialect
from dlt_ops_provider.sources.files.formats.records import Records
from dlt_ops_provider.sources.files.formats.totals import Totals
from dlt_ops_provider.sources.files.kinds import Kind
from dlt_ops_provider.sources.files.unpacking import Content

log = logging.getLogger(__name__)

_DIALECT = {"quotechar", "escapechar", "doublequote", "quoting", "skipinitialspace"}
_OURS = {"sep", "delimiter", "skiprows", "header", "names", "encoding", "encoding_errors", "chunksize"}
_SPLITTING = {"sep", "delimiter", "delim_whitespace", "dialect", "lineterminator"}
_BLOCKS_AHEAD = 2


class Csv(Format):
    """Takes the arguments of pandas' `read_csv`. With one that only pandas knows, pandas splits the lines."""

    kinds = (Kind.TEXT,)

    def __init__(self, options: dict[str, Any], table: Table) -> None:
        super().__init__(options, table)
        self._dialect = {key: options[key] for key in _DIALECT & options.keys()}
        self._headers = HeaderFinder(options, self._dialect, table)
        self._cells, self._totals = Cells(options, table), Totals(options, table)
        self.resumes = (
            options.keys() <= _OURS | _DIALECT | cells.OPTIONS
            and len(options.get("sep") or options.get("delimiter") or ",") == 1
            and not any(isinstance(options.get(key), list) for key in ("skiprows", "header"))
        )

    @staticmethod
    def known_arguments(arguments: Sequence[str]) -> set[str]:
        known = _OURS | _DIALECT | cells.OPTIONS
        with suppress(ImportError):
            if not known.issuperset(arguments):
                from inspect import signature

                from pandas import read_csv

                return known | set(signature(read_csv).parameters)
        return known

    def parse(self, content: Content) -> Iterator[Batch]:
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST))
        if not self.resumes:
            yield from self._by_pandas(content)
            return
        path, lines = content.path, Lines(content, self.options)
        sample = lines.take(SAMPLE)
        while (header := self._headers.find(path, sample)) is None and (more := lines.take()):
            sample += more
        if header is None:
            return
        dialect = self._dialect_of(header)
        if any(map(dialect.is_swallowing_name, header.names)):
            raise refusal(path, header.end - "".join(header.names).count("\n"), STRAY_QUOTE)
        if header.end > 1:
            log.info("%s: its rows start after line %s", path, header.end)
        lines.put_back(sample)
        lines.skip_to(header.end)
        records = Records(lines, header, dialect, self._totals, self.shown)
        records.skip_to(content.file.known_lines)
        with read_ahead(records.blocks(), _BLOCKS_AHEAD) as blocks:
            for block in self._totals.remove(path, blocks):
                if block.numbers:
                    yield self._typed(path, header, block)
                if block.bad_lines:
                    yield BadLines(block.bad_lines)

    def _dialect_of(self, header: Header) -> Dialect:
        spaced = {"skipinitialspace": True} if header.is_spaced and not self.table.is_format_1 else {}
        return Dialect({"delimiter": header.separator, **spaced, **self._dialect})

    def _typed(self, path: str, header: Header, block: Block) -> Batch:
        are_empty = [column.null_count == len(column) for column in block.columns]
        names = field_names(path, header, are_empty, self.table, is_placed=self._headers.is_placed)
        return self._batch(path, {name: block.columns[at] for at, name in names.items()}, block.numbers)

    def _batch(self, path: str, columns: dict[str, Any], numbers: Sequence[int]) -> Batch:
        typed = {}
        for name, column in columns.items():
            if self.table.excluded.drops(name):
                continue
            try:
                is_text = not isinstance(column, list) and "string" in str(column.type)
                typed[self.table.field(name, columns)] = self._cells.typed(name, column) if is_text else column
            except CellError as error:
                raise refusal(path, numbers[error.position], str(error)) from None
        return ColumnBatch(typed, is_untyped=True)

    def _by_pandas(self, content: Content) -> Iterator[Batch]:
        try:
            import pandas as pd
        except ImportError:
            raise ConfigError("these arguments of read_csv need pandas; install the `csv` extra") from None
        options = {key: value for key, value in self.options.items() if key not in {*cells.OPTIONS, "compression"}}
        # Left alone, pandas takes the first column for an index when rows end in a comma.
        usual = {"index_col": False, "chunksize": 50_000, "keep_default_na": False, "na_values": [""]}
        dates = options["parse_dates"] if isinstance(options.get("parse_dates"), list) else []
        types: Any = defaultdict(lambda: "string", dict.fromkeys(dates, "object"))
        with content.on_disk() as copy, warnings.catch_warnings(), suppress(pd.errors.EmptyDataError):
            if options.keys().isdisjoint(_SPLITTING) and not self.table.is_format_1:
                with copy.open("rb") as stream:
                    sample = Lines(replace(content, stream=stream), options).take(SAMPLE)
                options["sep"] = self._headers.separator(sample)
            dialect = Dialect({"delimiter": options.get("sep") or options.get("delimiter") or ",", **self._dialect})
            with copy.open("rb") as stream:
                refuse_bad_lines(Lines(replace(content, stream=stream), options), dialect, self._totals, options)
            warnings.filterwarnings("error", "Length of header or names does not match")
            names: list[str] = []

            def blocks() -> Iterator[Block]:
                for read in pd.read_csv(copy, **usual | options, dtype=types):
                    frame = read.dropna(how="all")
                    columns = TableBatch(frame).columns
                    names[:] = columns
                    yield Block(list(map(_as_string, columns.values())), [at + 2 for at in frame.index])

            for block in self._totals.remove(content.path, blocks()):
                yield self._batch(content.path, dict(zip(names, block.columns, strict=True)), block.numbers)


def _as_string(column: Any) -> Any:
    is_text = not isinstance(column, list) and pa.types.is_large_string(column.type)
    return column.cast(pa.string()) if is_text else column
