"""Reads CSV. Arrow takes each block whose lines are all plain rows, and Python's `csv` any other, line by line."""

import csv
import logging
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dlt_ops_provider.checks.batch import Batch, Row, TableBatch
from dlt_ops_provider.errors import ConfigError
from dlt_ops_provider.rows.pipe.read import BadLines, ColumnBatch, bad_line
from dlt_ops_provider.sources.files.formats import cells
from dlt_ops_provider.sources.files.formats.cells import Cells, CommaError
from dlt_ops_provider.sources.files.formats.format import Format, Table
from dlt_ops_provider.sources.files.formats.header import Header, HeaderFinder, field_names, fits
from dlt_ops_provider.sources.files.formats.lines import LONGEST, Lines, refusal
from dlt_ops_provider.sources.files.formats.names import shape_of
from dlt_ops_provider.sources.files.kinds import Kind
from dlt_ops_provider.sources.files.unpacking import Content

log = logging.getLogger(__name__)

_DIALECT = {"quotechar", "escapechar", "doublequote", "quoting", "skipinitialspace"}
_OURS = {"sep", "delimiter", "skiprows", "header", "names", "encoding", "encoding_errors", "chunksize"}
_SAMPLE = 1 << 16
_STRAY_QUOTE = (
    "opens a quote that a later line closes, and those lines look like rows. If a quote is a character like any other, "
    "set quoting = 3. If they are one cell, set quoting = 0"
)


class _Block(NamedTuple):
    """Rows as text, by column, with the number of the line on which each starts."""

    columns: Sequence[Any]
    numbers: Sequence[int]


class Csv(Format):
    """Takes the arguments of pandas' `read_csv`. With one that only pandas knows, pandas splits the lines."""

    kinds = (Kind.TEXT,)

    def __init__(self, options: dict[str, Any], table: Table) -> None:
        super().__init__(options, table)
        self._dialect = {key: options[key] for key in _DIALECT & options.keys()}
        self._headers = HeaderFinder(options, self._dialect, table)
        self._cells = Cells(options, table)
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
        if header.end > 1:
            log.info("%s: its rows start after line %s", path, header.end)
        lines.put_back(sample)
        lines.skip_to(max(header.end, content.file.known_lines))
        while block := lines.take():
            plain = self._by_arrow(header, block, lines.count)
            parts = [plain] if plain else self._by_python(path, header, block, lines)
            for part in parts:
                yield self._typed(path, header, part) if isinstance(part, _Block) else part

    def _by_arrow(self, header: Header, block: list[str], last: int) -> _Block | None:
        stated = {key for key, value in self._dialect_of(header).items() if (key, value) != ("quoting", 0)}
        if stated - {"delimiter", "quotechar"}:
            return None
        content, names = "".join(block).encode(), [str(at) for at in range(len(header.names))]
        quote = self._dialect.get("quotechar", '"')
        if not self._is_closed(block[-1], header) or not header.separator.isascii():
            return None
        if quote.encode() in content and not _are_quotes_in_place(content, header.separator, quote):
            return None
        try:
            table = pyarrow.csv.read_csv(
                pa.py_buffer(content),
                pyarrow.csv.ReadOptions(column_names=names, block_size=len(content) + 1, use_threads=False),
                pyarrow.csv.ParseOptions(delimiter=header.separator, quote_char=quote),
                pyarrow.csv.ConvertOptions(
                    check_utf8=False,
                    column_types=dict.fromkeys(names, pa.string()),
                    null_values=[""],
                    strings_can_be_null=True,
                ),
            )
        except pa.ArrowInvalid:
            return None
        columns = [column.combine_chunks() for column in table.columns]
        # A line that is blank, or has only separators, or repeats the header, shows in its first cell.
        firsts = pc.utf8_trim(columns[0], " \t\x1a\ufeff").fill_null("")
        odd = pc.indices_nonzero(pc.is_in(firsts, pa.array(["", *header.names]))).to_pylist()
        if len(table) != len(block) or any(_is_odd(self._cells_of(block[at], header), header) for at in odd):
            return None
        return _Block(columns, range(last - len(block) + 1, last + 1))

    def _by_python(self, path: str, header: Header, block: list[str], lines: Lines) -> Iterator[_Block | Batch]:
        """Bad lines follow the rows of their block."""
        rows: list[list[str]] = []
        numbers: list[int] = []
        bad: list[Row] = []
        first, width, end = lines.count - len(block) + 1, len(header.names), len(block)
        feed = _Feed(block, lines)
        reader = csv.reader(feed, strict=True, **self._dialect_of(header))
        while (start := feed.at) < end:
            try:
                record: list[str] | None = next(reader)
            except csv.Error:  # it may have swallowed later lines, which get a reading of their own
                feed.at = start + 1
                record = self._cells_of(block[start], header) if self._is_only_padded(block[start], header) else None
            if record and feed.at > start + 1 and self._has_swallowed_rows(block[start : feed.at], header):
                if fits(record, width):
                    raise refusal(path, first + start, _STRAY_QUOTE)
                feed.at, record = start + 1, None
            if record is not None and _is_no_row(record, header):
                continue
            if record is not None and _is_odd(record, header):
                raise refusal(path, first + start, "is the header again, in another order. Split the file there")
            if record is not None and fits(record, width):
                rows.append(record[:width])
                numbers.append(first + start)
                continue
            problem = f"has {len(record)} cell(s), where the header has {width}" if record else ""
            problem = problem or self._quote_problem(block[start], header)
            bad.append(bad_line(path, first + start, problem, self.shown("".join(block[start : feed.at]))))
        lines.put_back(block[feed.at :])
        if rows:
            texts = (pa.array(column, pa.string()) for column in zip(*rows, strict=True))
            yield _Block([pc.if_else(pc.equal(column, ""), None, column) for column in texts], numbers)
        if bad:
            yield BadLines(bad)

    def _is_only_padded(self, line: str, header: Header) -> bool:
        """Whether all that is wrong with a line is spaces after a closing quote."""
        quote, separator = re.escape(self._dialect.get("quotechar", '"')), re.escape(header.separator)
        with suppress(csv.Error):
            unpadded = re.sub(f"(?<={quote}) +(?={separator}|[\\r\\n]|$)", "", line)
            return bool(next(csv.reader([unpadded], strict=True, **self._dialect_of(header))))
        return False

    def _has_swallowed_rows(self, lines: Sequence[str], header: Header) -> bool:
        """Whether a record of several lines has one that is like its first, if both are split at every separator."""
        if "quoting" in self._dialect:
            return False
        quote = self._dialect.get("quotechar", '"')
        *before, opened = self._cells_of(lines[0], header)
        first = [*before, *opened.split(header.separator)]
        others = (line.replace(quote, "").split(header.separator) for line in lines[1:])
        return len(first) == len(header.names) and any(_are_alike(first, each) for each in others)

    def _quote_problem(self, line: str, header: Header) -> str:
        if "escapechar" not in self._dialect and "\\" + self._dialect.get("quotechar", '"') in line:
            return "has a quote after a backslash; if that escapes it, set escapechar = '\\'"
        if self._is_closed(line, header):
            return "has a cell that goes on after its closing quote; if quotes are plain characters, set quoting = 3"
        return "has an unclosed quote"

    def _cells_of(self, line: str, header: Header) -> list[str]:
        return next(csv.reader([line], **self._dialect_of(header)))

    def _dialect_of(self, header: Header) -> dict[str, Any]:
        spaced = {"skipinitialspace": True} if header.is_spaced and not self.table.is_format_1 else {}
        return {"delimiter": header.separator, **spaced, **self._dialect}

    def _is_closed(self, line: str, header: Header) -> bool:
        """Whether a line ends outside quotes."""
        return not "".join(self._cells_of(line.rstrip("\r\n") + "\n", header)[-1:]).endswith("\n")

    def _typed(self, path: str, header: Header, block: _Block) -> Batch:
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
            except CommaError as error:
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
        with warnings.catch_warnings(), suppress(pd.errors.EmptyDataError):
            warnings.filterwarnings("error", "Length of header or names does not match")
            for frame in pd.read_csv(content.stream, **usual | options, dtype=types):
                frame = frame.dropna(how="all")
                columns = TableBatch(frame).columns
                yield self._batch(
                    content.path, {k: _as_string(v) for k, v in columns.items()}, [at + 2 for at in frame.index]
                )


class _Feed:
    """A block's lines, and for a last cell that goes on, those after it."""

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


def _are_quotes_in_place(content: bytes, separator: str, quote: str) -> bool:
    """Whether each quoted cell ends at its closing quote. Arrow would drop the quotes of `"the "blue" one"`."""
    q, ends = f"\\x{ord(quote):02x}", f"\\x{ord(separator):02x}\\r\\n"
    cell = f"(?:{q}(?:[^{q}]|{q}{q})*{q}|[^{q}{ends}][^{ends}]*)?"
    return bool(pc.match_substring_regex(pa.scalar(content), f"^{cell}(?:[{ends}]{cell})*$").as_py())


def _are_alike(first: Sequence[str], other: Sequence[str]) -> bool:
    """Whether two lines have the same sorts of values. In prose, a space follows a comma."""
    if len(first) != len(other):
        return False
    return all(
        shape_of(ours.strip()) == shape_of(theirs.strip()) and ours.startswith(" ") == theirs.startswith(" ")
        for ours, theirs in zip(first, other, strict=True)
        if ours.strip() and theirs.strip()
    ) and any(map(str.strip, other))


def _is_odd(record: Sequence[str], header: Header) -> bool:
    names = sorted(cell.strip(" \ufeff") for cell in record)
    return _is_no_row(record, header) or (len(names) > 1 and names == sorted(header.names))


def _is_no_row(record: Sequence[str], header: Header) -> bool:
    """A spreadsheet saves an empty line as a row of separators, and files that were joined repeat their header."""
    if not "".join(record).strip(" \t\x1a"):
        return True
    cells = [record[0].strip(" \ufeff"), *(cell.strip() for cell in record[1:])]
    return len(cells) > 1 and cells == header.names


def _as_string(column: Any) -> Any:
    is_text = not isinstance(column, list) and pa.types.is_large_string(column.type)
    return column.cast(pa.string()) if is_text else column
