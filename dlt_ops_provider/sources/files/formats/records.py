"""Splits the lines of a CSV file into records. Arrow takes all that it is sure to read right, and `csv` the rest.

A record is one line, or several if a quoted cell has line ends in it.
"""

import csv
from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dlt_ops_provider.checks.batch import Row
from dlt_ops_provider.rows.pipe.read import bad_line
from dlt_ops_provider.sources.files.formats.format import Block
from dlt_ops_provider.sources.files.formats.header import Header, fits
from dlt_ops_provider.sources.files.formats.lines import SAMPLE, Lines, line_starts, refusal
from dlt_ops_provider.sources.files.formats.quotes import STRAY_QUOTE, Dialect
from dlt_ops_provider.sources.files.formats.totals import Totals

_PADDING = ' \t\r\n\xa0\x1a\ufeff"'
"""What may stand around a name where files were joined. Behind a byte order mark, a quote stays in its cell."""
_FOR_A_CORE, _PART = 1 << 19, 1 << 17
_MOST_LINES_OF_A_BAD_RECORD = 100
_CLOSED_SINCE = (
    "opens a cell that was still being written in an earlier run, which took its later lines for rows. "
    "A full refresh removes those"
)


class Records:
    """The records below a file's header. `shown` gives a bad line as the quarantine keeps it."""

    def __init__(
        self, lines: Lines, header: Header, dialect: Dialect, totals: Totals, shown: Callable[[str], str | None]
    ) -> None:
        self._lines, self._dialect, self._totals, self._shown = lines, dialect, totals, shown
        self._width = len(header.names)
        self._names = [name.strip(_PADDING) for name in header.names]
        self._blank_or_name = {"", *self._names}

    def skip_to(self, count: int) -> None:
        """Leave out the lines that an earlier run has read, except for a record that was still being written."""
        lines = self._lines
        while lines.count < count and (content := lines.take_bytes(_PART)):
            quotes = self._dialect.find_quotes(content) if self._dialect.suits_arrow else None
            first, last = lines.count + 1, lines.count + len(line_starts(content))
            if last <= count and quotes is not None and len(quotes) % 2 == 0:
                lines.count = last
                continue
            block = lines.split(content)
            for number, _, text in split_records(block, lines, self._dialect, self._width):
                if number + len(text.encode().splitlines()) - 1 > count:
                    known = block[number - first + 1 : count - first + 1]
                    if any(self._dialect.is_like_a_row(line, self._width) for line in known):
                        raise refusal(lines.path, number, _CLOSED_SINCE)
                    lines.put_back(block[number - first :])
                    return

    def blocks(self) -> Iterator[Block]:
        while content := self._lines.take_bytes():
            yield self._by_arrow(content) or self._in_parts(content)

    def _in_parts(self, content: bytes) -> Block:
        """Python is ten times slower, so it gets only those parts of a block that Arrow does not take."""
        self._lines.put_back_bytes(content)
        size = min(_PART, len(content))
        parts: list[Block] = []
        while len(parts) <= len(content) // size and (part := self._lines.take_bytes(size)):
            parts.append(self._by_arrow(part) or self._by_python(self._lines.split(part)))
        columns = zip(*(part.columns for part in parts if part.numbers), strict=True)
        return Block(
            [pa.chunked_array(piece for part in column for piece in part.chunks) for column in columns],
            [number for part in parts for number in part.numbers],
            [line for part in parts for line in part.bad_lines],
        )

    def _by_arrow(self, content: bytes) -> Block | None:
        """The rows of some lines, or None if one of them may be a bad line."""
        if not self._dialect.suits_arrow or (quotes := self._dialect.find_quotes(content)) is None:
            return None
        if len(quotes):
            starts = line_starts(content)
            are_in_cell = np.searchsorted(quotes, starts) % 2 == 1
            if len(quotes) % 2:
                return self._before_open_cell(content, starts[~are_in_cell][-1])
            if are_in_cell.any():
                return self._with_long_records(content, starts, are_in_cell)
        if (columns := self._parse(content, _FOR_A_CORE, has_quotes=bool(len(quotes)))) is None:
            return None
        first = self._lines.count + 1
        self._lines.count += len(columns[0])
        return self._without_blanks(columns, range(first, self._lines.count + 1))

    def _before_open_cell(self, content: bytes, last_start: int) -> Block | None:
        """Leave a record that goes on for the next block. If it is long, its quote is more likely a stray one."""
        if not last_start or len(content) - last_start > SAMPLE:
            return None
        if block := self._by_arrow(content[:last_start]):
            self._lines.put_back_bytes(content[last_start:])
        return block

    def _with_long_records(self, content: bytes, starts: Any, are_in_cell: Any) -> Block | None:
        """Arrow gets these lines in one piece, as it loses a cell's line feed where it cuts after a return."""
        if self._has_swallowed_rows(content, starts, are_in_cell):
            return None
        if (columns := self._parse(content, len(content) + 1, has_quotes=True)) is None:
            return None
        numbers = self._lines.count + 1 + np.flatnonzero(~are_in_cell)
        self._lines.count += len(starts)
        return self._without_blanks(columns, numbers.tolist())

    def _parse(self, content: bytes, piece: int, *, has_quotes: bool) -> list[Any] | None:
        """Columns of text, with a row for each record and for each empty line. The cores take a `piece` at a time."""
        names = [str(at) for at in range(self._width)]
        try:
            table = pyarrow.csv.read_csv(
                pa.py_buffer(content),
                pyarrow.csv.ReadOptions(column_names=names, block_size=piece),
                pyarrow.csv.ParseOptions(
                    delimiter=self._dialect.separator,
                    quote_char=self._dialect.quote if has_quotes else False,
                    ignore_empty_lines=False,
                ),
                pyarrow.csv.ConvertOptions(
                    check_utf8=not content.isascii(),
                    column_types=dict.fromkeys(names, pa.string()),
                    null_values=[""],
                    strings_can_be_null=True,
                ),
            )
        except pa.ArrowInvalid:
            return None
        return list(table.columns)

    def _has_swallowed_rows(self, content: bytes, starts: Any, are_in_cell: Any) -> bool:
        """Only a record that has a later line with the separators of a row has to be looked at."""
        separator, ends = self._dialect.separator.encode(), np.append(starts[1:], len(content))
        spans = zip(starts[are_in_cell].tolist(), ends[are_in_cell].tolist(), strict=True)
        like_rows = [start for start, end in spans if content.count(separator, start, end) == self._width - 1]
        bounds = np.append(starts[~are_in_cell], len(content))
        for after in np.unique(np.searchsorted(bounds, like_rows)).tolist():
            record = content[bounds[after - 1] : bounds[after]]
            lines = [line.decode(errors="replace") for line in record.splitlines(keepends=True)]
            if self._dialect.has_swallowed_rows(lines, self._width):
                return True
        return False

    def _without_blanks(self, columns: list[Any], numbers: Sequence[int]) -> Block:
        """Leave out blank records and repeated headers. As a rule, the first column shows that there are none."""
        positions = pc.indices_nonzero(self._are_blank_or_names(columns[0]))
        for column in columns[1:]:
            if len(positions):
                positions = positions.filter(self._are_blank_or_names(column.take(positions)))
        if not len(positions):
            return Block(columns, numbers)
        records = zip(*(column.take(positions).fill_null("").to_pylist() for column in columns), strict=True)
        are_rows = np.ones(len(numbers), bool)
        for at, record in zip(positions.to_pylist(), records, strict=True):
            are_rows[at] = not self._is_blank_or_header(record, numbers[at])
        return Block([column.filter(are_rows) for column in columns], list(compress(numbers, are_rows)))

    def _are_blank_or_names(self, cells: Any) -> Any:
        return pc.is_in(pc.utf8_trim(cells, _PADDING), pa.array([*self._blank_or_name, None]))

    def _by_python(self, block: list[str]) -> Block:
        rows: list[list[str]] = []
        numbers: list[int] = []
        bad: list[Row] = []
        path, width = self._lines.path, self._width
        for number, record, text in split_records(block, self._lines, self._dialect, width):
            if record is not None and self._is_blank_or_header(record, number):
                continue
            if record is not None and fits(record, width):
                rows.append(record[:width])
                numbers.append(number)
            elif record is None:
                bad.append(bad_line(path, number, self._dialect.problem(text), self._shown(text)))
            elif not self._totals.skips(record):
                problem = f"has {len(record)} cell(s), where the header has {width}"
                bad.append(bad_line(path, number, problem, self._shown(text)))
        texts = (pa.chunked_array([column], pa.string()) for column in zip(*rows, strict=True))
        return Block([pc.if_else(pc.equal(column, ""), None, column) for column in texts], numbers, bad)

    def _is_blank_or_header(self, record: Sequence[str], number: int) -> bool:
        """A spreadsheet saves an empty line as separators, and files that were joined repeat their header."""
        if record and record[0].strip(_PADDING) not in self._blank_or_name:
            return False
        if not "".join(record).strip(" \t\x1a"):
            return True
        cells = [cell.strip(_PADDING) for cell in record]
        if len(cells) == 1 or sorted(cells) != sorted(self._names):
            return False
        if cells != self._names:
            raise refusal(self._lines.path, number, "is the header again, in another order. Split the file there")
        return True


def split_records(
    block: list[str], lines: Lines, dialect: Dialect, width: int | None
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
            if record is None and width:
                feed.at = start + 1 + _count_rest_of_cell(block[start], feed, dialect, width)
        if record and feed.at > start + 1 and dialect.has_swallowed_rows(block[start : feed.at], width or len(record)):
            if fits(record, width or len(record)):
                raise refusal(lines.path, first + start, STRAY_QUOTE)
            feed.at, record = start + 1, None
        yield first + start, record, "".join(block[start : feed.at])
    lines.put_back(block[feed.at :])


def _count_rest_of_cell(bad: str, later: Iterator[str], dialect: Dialect, width: int) -> int:
    """How many lines belong to a bad line that leaves a quote open. None does, if one of them may be a row."""
    is_open, count = bad.count(dialect.quote) % 2, 0
    while is_open and (line := next(later, None)):
        count += 1
        if count == _MOST_LINES_OF_A_BAD_RECORD or dialect.is_like_a_row(line, width):
            return 0
        is_open = line.count(dialect.quote) % 2 == 0
    return count


class _Feed:
    """Yields a block's lines, and then further lines if its last cell goes on."""

    def __init__(self, block: list[str], lines: Lines) -> None:
        self._block, self._lines, self.at = block, lines, 0

    def __iter__(self) -> "_Feed":
        return self

    def __next__(self) -> str:
        if self.at == len(self._block):
            self._block += self._lines.take(SAMPLE)
            if self.at == len(self._block):
                raise StopIteration
        self.at += 1
        return self._block[self.at - 1]
