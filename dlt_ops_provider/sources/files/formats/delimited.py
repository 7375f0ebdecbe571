"""Reads CSV. Arrow takes each block whose lines are all plain rows, and Python's `csv` any other, line by line."""

import csv
import logging
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dlt_ops_provider.checks.batch import Batch, Row, TableBatch
from dlt_ops_provider.errors import ConfigError
from dlt_ops_provider.process.ahead import read_ahead
from dlt_ops_provider.rows.pipe.read import BadLines, ColumnBatch, bad_line
from dlt_ops_provider.sources.files.formats import cells
from dlt_ops_provider.sources.files.formats.cells import CellError, Cells
from dlt_ops_provider.sources.files.formats.format import Block, Format, Table
from dlt_ops_provider.sources.files.formats.header import Header, HeaderFinder, field_names, fits
from dlt_ops_provider.sources.files.formats.lines import LONGEST, Lines, count_lines, refusal
from dlt_ops_provider.sources.files.formats.quotes import STRAY_QUOTE, Dialect
from dlt_ops_provider.sources.files.formats.totals import Totals
from dlt_ops_provider.sources.files.kinds import Kind
from dlt_ops_provider.sources.files.unpacking import Content

log = logging.getLogger(__name__)

_DIALECT = {"quotechar", "escapechar", "doublequote", "quoting", "skipinitialspace"}
_OURS = {"sep", "delimiter", "skiprows", "header", "names", "encoding", "encoding_errors", "chunksize"}
_SPLITTING = {"sep", "delimiter", "delim_whitespace", "dialect", "lineterminator"}
_SAMPLE, _BLOCKS_AHEAD = 1 << 16, 2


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
        if not self.resumes:
            yield from self._by_pandas(content)
            return
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST))
        path, lines = content.path, Lines(content, self.options)
        sample = lines.take(_SAMPLE)
        while (header := self._headers.find(path, sample)) is None and (more := lines.take()):
            sample += more
        if header is None:
            return
        if any(map(self._dialect_of(header).is_swallowing_name, header.names)):
            raise refusal(path, header.end - "".join(header.names).count("\n"), STRAY_QUOTE)
        if header.end > 1:
            log.info("%s: its rows start after line %s", path, header.end)
        lines.put_back(sample)
        lines.skip_to(max(header.end, content.file.known_lines))
        with read_ahead(self._blocks(path, header, lines), _BLOCKS_AHEAD) as blocks:
            for block in self._totals.remove(path, blocks):
                if block.numbers:
                    yield self._typed(path, header, block)
                if block.bad_lines:
                    yield BadLines(block.bad_lines)

    def _blocks(self, path: str, header: Header, lines: Lines) -> Iterator[Block]:
        while text := lines.take_text():
            if plain := self._by_arrow(header, text, lines.count + 1):
                lines.count += len(plain.numbers)
                yield plain
            else:
                yield self._by_python(path, header, lines.split(text), lines)

    def _by_arrow(self, header: Header, text: str, first: int) -> Block | None:
        dialect, names = self._dialect_of(header), [str(at) for at in range(len(header.names))]
        try:
            content = text.encode()
            if not (dialect.suits_arrow and dialect.are_quotes_in_place(content)):
                return None
            table = pyarrow.csv.read_csv(
                pa.py_buffer(content),
                pyarrow.csv.ReadOptions(column_names=names, block_size=len(content) + 1, use_threads=False),
                pyarrow.csv.ParseOptions(delimiter=header.separator, quote_char=dialect.quote),
                pyarrow.csv.ConvertOptions(
                    check_utf8=False,
                    column_types=dict.fromkeys(names, pa.string()),
                    null_values=[""],
                    strings_can_be_null=True,
                ),
            )
        except (pa.ArrowInvalid, UnicodeError):
            return None
        columns = [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns]
        # A line that is blank, or has only separators, or repeats the header, shows in its first cell.
        firsts = pc.utf8_trim(columns[0], " \t\x1a\ufeff").fill_null("")
        odd = table.filter(pc.is_in(firsts, pa.array(["", *header.names])))
        records = zip(*(column.fill_null("").to_pylist() for column in odd.columns), strict=True)
        if len(table) != count_lines(content) or any(_is_odd(record, header) for record in records):
            return None
        return Block(columns, range(first, first + len(table)))

    def _by_python(self, path: str, header: Header, block: list[str], lines: Lines) -> Block:
        rows: list[list[str]] = []
        numbers: list[int] = []
        bad: list[Row] = []
        dialect, width = self._dialect_of(header), len(header.names)
        for number, record, text in _records(path, dialect, width, block, lines):
            if record is not None and _is_no_row(record, header):
                continue
            if record is not None and _is_odd(record, header):
                raise refusal(path, number, "is the header again, in another order. Split the file there")
            if record is not None and fits(record, width):
                rows.append(record[:width])
                numbers.append(number)
                continue
            if record and self._totals.skips(record):
                continue
            problem = f"has {len(record)} cell(s), where the header has {width}" if record else dialect.problem(text)
            bad.append(bad_line(path, number, problem, self.shown(text)))
        texts = (pa.array(column, pa.string()) for column in zip(*rows, strict=True))
        return Block([pc.if_else(pc.equal(column, ""), None, column) for column in texts], numbers, bad)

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
                    sample = Lines(replace(content, stream=stream), options).take(_SAMPLE)
                options["sep"] = self._headers.separator(sample)
            with copy.open("rb") as stream:
                self._refuse_wrong_quotes(replace(content, stream=stream), options)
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

    def _refuse_wrong_quotes(self, content: Content, options: dict[str, Any]) -> None:
        """Refuse a file with wrong quotes before pandas reads it, as pandas would guess what they mean."""
        lines = Lines(content, options)
        dialect = Dialect({"delimiter": options.get("sep") or options.get("delimiter") or ",", **self._dialect})
        if len(dialect.separator) > 1 or "lineterminator" in options:
            return
        skipped, comment = options.get("skiprows") or 0, options.get("comment")
        skipped = range(skipped) if isinstance(skipped, int) else skipped
        while block := lines.take():
            if any(dialect.quote in line for line in block):
                for number, record, text in _records(content.path, dialect, None, block, lines):
                    if record is None and number - 1 not in skipped and not (comment and comment in text):
                        raise refusal(content.path, number, dialect.problem(text))


class _Feed:
    """Yields a block's lines, and then further lines if its last cell goes on."""

    def __init__(self, block: list[str], lines: Lines) -> None:
        self._block, self._lines, self.at = block, lines, 0

    def __iter__(self) -> "_Feed":
        return self

    def __next__(self) -> str:
        if self.at == len(self._block):
            self._block += self._lines.take(_SAMPLE)
        if self.at == len(self._block):
            raise StopIteration
        self.at += 1
        return self._block[self.at - 1]


def _records(
    path: str, dialect: Dialect, width: int | None, block: list[str], lines: Lines
) -> Iterator[tuple[int, list[str] | None, str]]:
    """Each record that starts in a block, with its line and its text. It is None where its quotes are wrong."""
    first, end, feed = lines.count - len(block) + 1, len(block), _Feed(block, lines)
    reader = csv.reader(feed, strict=True, **dialect.arguments)
    while (start := feed.at) < end:
        try:
            record: list[str] | None = next(reader)
        except csv.Error:  # it may have swallowed later lines, which get a reading of their own
            feed.at = start + 1
            record = dialect.cells_of(block[start]) if dialect.is_only_padded(block[start]) else None
        if record and feed.at > start + 1 and dialect.has_swallowed_rows(block[start : feed.at], width or len(record)):
            if fits(record, width or len(record)):
                raise refusal(path, first + start, STRAY_QUOTE)
            feed.at, record = start + 1, None
        yield first + start, record, "".join(block[start : feed.at])
    lines.put_back(block[feed.at :])


def _is_odd(record: Sequence[str], header: Header) -> bool:
    names = sorted(cell.strip(" \ufeff") for cell in record)
    return _is_no_row(record, header) or (len(names) > 1 and names == sorted(header.names))


def _is_no_row(record: Sequence[str], header: Header) -> bool:
    """Whether a record is only separators, as a spreadsheet saves an empty line, or a repeated header."""
    if not "".join(record).strip(" \t\x1a"):
        return True
    cells = [record[0].strip(" \ufeff"), *(cell.strip() for cell in record[1:])]
    return len(cells) > 1 and cells == header.names


def _as_string(column: Any) -> Any:
    is_text = not isinstance(column, list) and pa.types.is_large_string(column.type)
    return column.cast(pa.string()) if is_text else column
