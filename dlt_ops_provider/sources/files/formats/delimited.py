"""Reads CSV. Arrow takes each block whose lines are all plain rows, and Python's `csv` any other, line by line."""

import csv
import logging
import warnings
from collections import Counter, defaultdict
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
from dlt_ops_provider.sources.files.content import Lines, SourceFile, refusal
from dlt_ops_provider.sources.files.formats.format import Format, Table
from dlt_ops_provider.sources.files.formats.header import Header, HeaderFinder, fits

log = logging.getLogger(__name__)

_DIALECT = {"quotechar", "escapechar", "doublequote", "quoting", "skipinitialspace"}
_OURS = {"sep", "delimiter", "skiprows", "header", "names", "encoding", "encoding_errors", "chunksize"}
_SAMPLE, _LONGEST_CELL = 1 << 16, 1 << 26
_UNNAMED = "Unnamed: {}"


class _Block(NamedTuple):
    """Rows as text, by column, with the number of the line on which each starts."""

    columns: Sequence[Any]
    numbers: Sequence[int]


class Csv(Format):
    """Takes the arguments of pandas' `read_csv`. With one that only pandas knows, pandas splits the lines."""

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
    def takes(arguments: Sequence[str]) -> set[str]:
        known = _OURS | _DIALECT | cells.OPTIONS
        with suppress(ImportError):
            if not known.issuperset(arguments):
                from inspect import signature

                from pandas import read_csv

                return known | set(signature(read_csv).parameters)
        return known

    def read(self, file: SourceFile) -> Iterator[Batch]:
        if not self.resumes:
            yield from self._by_pandas(file)
            return
        csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
        with self.lines(file) as lines:
            sample = lines.take(_SAMPLE)
            while (header := self._headers.find(file.path, sample)) is None and (more := lines.take()):
                sample += more
            if header is None:
                return
            if header.end > 1:
                log.info("%s: its rows start after line %s", file.path, header.end)
            lines.put_back(sample)
            lines.skip_to(max(header.end, file.known_lines))
            while block := lines.take():
                plain = self._by_arrow(header, block, lines.count)
                parts = [plain] if plain else self._by_python(file, header, block, lines)
                for part in parts:
                    yield self._typed(file, header, part) if isinstance(part, _Block) else part

    def _by_arrow(self, header: Header, block: list[str], last: int) -> _Block | None:
        if self._dialect_of(header).keys() - {"delimiter", "quotechar"}:
            return None
        content, names = "".join(block).encode(), [str(at) for at in range(len(header.names))]
        quote = self._dialect.get("quotechar", '"')
        if not self._is_closed(block[-1], header) or not header.separator.isascii():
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

    def _by_python(self, file: SourceFile, header: Header, block: list[str], lines: Lines) -> Iterator[_Block | Batch]:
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
                record = self._cells_of(block[start], header) if self._is_closed(block[start], header) else None
            if record is not None and _is_no_row(record, header):
                continue
            if record is not None and _is_odd(record, header):
                raise refusal(file.path, first + start, "is the header again, in another order. Split the file there")
            if record is not None and fits(record, width):
                rows.append(record[:width])
                numbers.append(first + start)
                continue
            problem = f"has {len(record)} cell(s), where the header has {width}" if record else "has an unclosed quote"
            bad.append(bad_line(file.path, first + start, problem, self.shown("".join(block[start : feed.at]))))
        lines.put_back(block[feed.at :])
        if rows:
            texts = (pa.array(column, pa.string()) for column in zip(*rows, strict=True))
            yield _Block([pc.if_else(pc.equal(column, ""), None, column) for column in texts], numbers)
        if bad:
            yield BadLines(bad)

    def _cells_of(self, line: str, header: Header) -> list[str]:
        return next(csv.reader([line], **self._dialect_of(header)))

    def _dialect_of(self, header: Header) -> dict[str, Any]:
        spaced = {"skipinitialspace": True} if header.is_spaced and not self.table.is_format_1 else {}
        return {"delimiter": header.separator, **spaced, **self._dialect}

    def _is_closed(self, line: str, header: Header) -> bool:
        """Whether a line ends outside quotes."""
        return not "".join(self._cells_of(line.rstrip("\r\n") + "\n", header)[-1:]).endswith("\n")

    def _typed(self, file: SourceFile, header: Header, block: _Block) -> Batch:
        columns, seen = {}, Counter[str]()
        for at, (name, column) in enumerate(zip(header.names, block.columns, strict=True)):
            if self.table.excluded.drops(name) if name else column.null_count == len(column):
                continue
            is_index = not at and all(header.names[1:])  # as pandas and R write one
            if not (name or is_index or self._headers.is_placed or self.table.has(_UNNAMED.format(at))):
                raise refusal(
                    file.path,
                    header.end,
                    f"has no name for column {at + 1}, so it may be a title. Set skiprows to the number of lines above "
                    "the header, or to 0 if this is the header",
                )
            name = f"{name}.{seen[name]}" if name and seen[name] else name or _UNNAMED.format(at)
            seen[header.names[at]] += 1
            columns[name] = column
        return self._batch(file, columns, block.numbers)

    def _batch(self, file: SourceFile, columns: dict[str, Any], numbers: Sequence[int]) -> Batch:
        typed = {}
        for name, column in columns.items():
            if self.table.excluded.drops(name):
                continue
            try:
                is_text = not isinstance(column, list) and "string" in str(column.type)
                typed[self.table.field(name, columns)] = self._cells.typed(name, column) if is_text else column
            except CommaError as error:
                raise refusal(
                    file.path,
                    numbers[error.position],
                    f'has a number with a comma in column {name!r}. Say what it means: decimal = ",", or '
                    f'thousands = ",", or dtype = {{ "{name}" = "string" }} if it is text',
                ) from None
        return ColumnBatch(typed, is_untyped=True)

    def _by_pandas(self, file: SourceFile) -> Iterator[Batch]:
        try:
            import pandas as pd
        except ImportError:
            raise ConfigError("these arguments of read_csv need pandas; install the `csv` extra") from None
        options = {key: value for key, value in self.options.items() if key not in cells.OPTIONS}
        # Left alone, pandas takes the first column for an index when rows end in a comma.
        usual = {"index_col": False, "chunksize": 50_000, "keep_default_na": False, "na_values": [""]}
        dates = options["parse_dates"] if isinstance(options.get("parse_dates"), list) else []
        types: Any = defaultdict(lambda: "string", dict.fromkeys(dates, "object"))
        with file.item.open() as content, warnings.catch_warnings(), suppress(pd.errors.EmptyDataError):
            warnings.filterwarnings("error", "Length of header or names does not match")
            for frame in pd.read_csv(content, **usual | options, dtype=types):
                frame = frame.dropna(how="all")
                columns = TableBatch(frame).columns
                yield self._batch(file, {k: _as_string(v) for k, v in columns.items()}, [at + 2 for at in frame.index])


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
