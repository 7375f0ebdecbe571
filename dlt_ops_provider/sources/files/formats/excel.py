"""Reads one sheet of a workbook. Cells keep their types, and a column that mixes types is typed as in CSV."""

import json
import logging
import os
import pickle
import subprocess
import sys
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date, datetime, time, timedelta
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dlt_ops_provider.checks.batch import Batch
from dlt_ops_provider.rows.pipe.read import BadLines, ColumnBatch, bad_line
from dlt_ops_provider.sources.files.formats import cells
from dlt_ops_provider.sources.files.formats.cells import CellError, Cells
from dlt_ops_provider.sources.files.formats.format import Block, Format, Table
from dlt_ops_provider.sources.files.formats.header import (
    LIKE_A_ROW,
    LIKE_A_TITLE,
    MOST_LINES,
    NO_KNOWN_NAME,
    Header,
    field_names,
)
from dlt_ops_provider.sources.files.formats.lines import refusal
from dlt_ops_provider.sources.files.formats.names import MOST_ABOVE, is_known_header, is_surely_header, may_be_title
from dlt_ops_provider.sources.files.formats.sheets import workbook
from dlt_ops_provider.sources.files.formats.totals import Totals
from dlt_ops_provider.sources.files.kinds import Kind
from dlt_ops_provider.sources.files.unpacking import Content

log = logging.getLogger(__name__)

_WHOLE_IN_A_DOUBLE = 2**53
_NUMBERS = frozenset({int, float})


class Excel(Format):
    """Takes some of the arguments of pandas' `read_excel`. A line is a row of the sheet, by its number."""

    kinds = (Kind.WORKBOOK, Kind.ZIP)  # inside an archive, a workbook is not told from another zip
    arguments = frozenset({"sheet_name", "skiprows", "header", "names", *cells.OPTIONS})

    def __init__(self, options: dict[str, Any], table: Table) -> None:
        super().__init__(options, table)
        self._cells, self._totals = Cells(options, table), Totals(options, table)
        self._of_times: set[str] = set()
        self._is_placed = any(key in options for key in ("skiprows", "header", "names"))

    def parse(self, content: Content) -> Iterator[Batch]:
        with content.on_disk() as path:
            header = None
            for columns, numbers, _ in self._totals.remove(content.path, self._pages(content, path)):
                header = header or self._header(content.path, zip(numbers, zip(*columns, strict=True), strict=True))
                if header and (start := bisect_right(numbers, header.end)) < len(numbers):
                    fitted = replace(header, names=[*header.names, *[""] * len(columns)][: len(columns)])
                    yield from self._batches(content.path, fitted, numbers[start:], [each[start:] for each in columns])

    def _pages(self, content: Content, path: Path) -> Iterator[Block]:
        command = [sys.executable, "-Pm", workbook.__name__, str(path), json.dumps(self.options.get("sheet_name"))]
        variables = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, filter(None, sys.path)))}
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=variables) as process:
            output: Any = process.stdout
            with suppress(pickle.UnpicklingError, EOFError):  # its exit status tells whether that was all
                while True:
                    if isinstance(page := pickle.load(output), str):
                        raise content.refusal(page)
                    numbers, columns = page
                    yield Block(columns, numbers)
        if process.returncode:
            raise content.refusal(
                f"is damaged, or its sheet takes over {workbook.MOST_MEMORY >> 30} GB of memory, which is the limit. "
                "Clear any stray cell far from the table, or save it as CSV"
            )

    def _header(self, path: str, numbered: Iterable[tuple[int, Sequence[Any]]]) -> Header | None:
        """Find the header. Above it there may be lines of one or two cells: a title, or labels with their values."""
        skipped, stated = int(self.options.get("skiprows", 0)), self.options.get("header")
        sample = list(islice(((n, list(map(_text, row))) for n, row in numbered if n > skipped), MOST_LINES))
        if not (sample := sample[stated if isinstance(stated, int) else 0 :]):
            return None
        lines = [[cell.strip() for cell in row] for _, row in sample]
        if given := self.options.get("names"):
            return Header("", list(map(str, given)), sample[0][0] - (not isinstance(stated, int)))
        at = 0 if self._is_placed else self._lines_above(lines)
        number, names = sample[at][0], lines[at]
        if not self._is_placed and not any(map(self.table.knows, filter(None, names))):
            if self.table.has_columns:
                raise refusal(path, number, NO_KNOWN_NAME)
            if may_be_title(lines[at:], [number for number, _ in sample[at:]]):
                raise refusal(path, number, LIKE_A_TITLE)
        rows = lines[at + 1 :]
        if not (self._is_placed or is_known_header(names, rows, self.table) or is_surely_header(names, rows)):
            raise refusal(path, number, LIKE_A_ROW)
        if number > 1:
            log.info("%s: its rows start after line %s", path, number)
        return Header("", names, number)

    def _lines_above(self, lines: Sequence[Sequence[str]]) -> int:
        filled = [[cell for cell in line if cell] for line in lines]
        most = min(2, max(map(len, filled)) - 1)
        for at, line in enumerate(filled[: MOST_ABOVE + 1]):
            known = sum(map(self.table.knows, line))
            if len(line) > most:
                return at if known or is_surely_header(lines[at], lines[at + 1 :]) else 0
            if len(line) == 2 and (known == 2 or all(is_surely_header([cell], []) for cell in line)):
                return at
        return 0

    def _batches(self, path: str, header: Header, numbers: Sequence[int], page: list[Sequence[Any]]) -> Iterator[Batch]:
        """A row with an error, such as #DIV/0!, is a bad line, unless `na_values` lists it."""
        columns, repeats = page.copy(), _repeated_headers(header, page)
        if repeats:
            columns = [[None if at in repeats else value for at, value in enumerate(each)] for each in page]
        kinds: list[set[type]] = [
            {float} if isinstance(each, array) else set(map(type, each)) - {type(None)} for each in columns
        ]
        names = field_names(path, header, [not each for each in kinds], self.table, is_placed=self._is_placed)
        problems: dict[int, str] = {}
        for at, name in names.items():
            if bytes in kinds[at]:
                nulls = self._cells.nulls(name)
                errors = {n: v.decode() for n, v in enumerate(columns[at]) if type(v) is bytes}
                problems |= {n: f"has {v} in column {name!r}" for n, v in errors.items() if v not in nulls}
                columns[at] = tuple(None if type(value) is bytes else value for value in columns[at])
                kinds[at].remove(bytes)
            if (
                self._is_of_times(name, kinds[at]) and kinds[at] & _NUMBERS
            ):  # they would be taken for seconds since 1970
                serials = (n for n, value in enumerate(columns[at]) if type(value) in _NUMBERS)
                problems |= dict.fromkeys(serials, f"has a number in column {name!r}; format the cell as a date")
                columns[at] = tuple(None if type(value) in _NUMBERS else value for value in columns[at])
                kinds[at] -= _NUMBERS
        try:
            typed = {
                self.table.field(name, names.values()): self._typed(name, columns[at], kinds[at])
                for at, name in names.items()
            }
        except CellError as error:
            raise refusal(path, numbers[error.position], str(error)) from None
        if batch := ColumnBatch(typed, is_untyped=True).without({*problems, *repeats}):
            yield batch
        if problems:
            texts = {at: self.shown(",".join(_text(each[at]) for each in page)) for at in sorted(problems)}
            yield BadLines([bad_line(path, numbers[at], problems[at], text) for at, text in texts.items()])

    def _is_of_times(self, name: str, kinds: set[type]) -> bool:
        if wanted := self._cells.wanted(name):
            return wanted in ("timestamp", "date")
        if kinds & {date, datetime}:
            self._of_times.add(name)
        return name in self._of_times

    def _typed(self, name: str, values: Sequence[Any], kinds: set[type]) -> Any:
        wanted = self._cells.wanted(name)
        is_uniform = len(kinds) == 1 or kinds == {date, datetime} or kinds == _NUMBERS
        has_marks = "decimal" in self.options or "thousands" in self.options
        if not is_uniform or wanted == "text" or (str in kinds and (wanted or has_marks)):
            texts = pa.array(values if kinds == {str} else [_text(value) for value in values], pa.string())
            return self._cells.typed(name, _without_empty(texts))
        if str in kinds:  # digits that were entered as text are a code
            return self._cells.without_nulls(name, _without_empty(pa.array(values, pa.string())))
        if kinds <= _NUMBERS and (nulls := self._cells.nulls(name)):
            values = [None if _text(value) in nulls else value for value in values]
        if kinds == {date}:  # calamine gives a time at midnight as a date
            return pa.array(values, pa.date32()).cast(pa.timestamp("us"))
        if date in kinds:
            values = [datetime.combine(value, time()) if type(value) is date else value for value in values]
        elif float in kinds and wanted != "double":  # and any number as a float
            numbers = pa.array(np.asarray(values) if isinstance(values, array) else values, pa.float64())
            is_whole = pc.and_(pc.equal(numbers, pc.floor(numbers)), pc.less(pc.abs(numbers), _WHOLE_IN_A_DOUBLE))
            return numbers.cast(pa.int64()) if pc.all(is_whole).as_py() else numbers
        return list(values) if timedelta in kinds else pa.array(values)


def _repeated_headers(header: Header, columns: Sequence[Sequence[Any]]) -> set[int]:
    """The positions of rows that repeat the header, as a report made for printing does on each page."""
    named = [(name, column) for name, column in zip(header.names, columns, strict=True) if name]
    if len(named) < 2 or not all(name in column for name, column in named):
        return set()
    return {at for at in range(len(columns[0])) if all(column[at] == name for name, column in named)}


def _without_empty(texts: Any) -> Any:
    return pc.if_else(pc.equal(texts, ""), None, texts)


def _text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer() and abs(value) < _WHOLE_IN_A_DOUBLE:
        return str(int(value))
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, date):
        return value.isoformat()
    return "" if value is None else str(value)
