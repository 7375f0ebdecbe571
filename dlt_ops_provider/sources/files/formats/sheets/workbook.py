"""A program that writes one sheet of a workbook to its standard output, as pickled pages.

calamine holds what it reads in memory, as a rectangle from its first cell to its last, and aborts the process if that
does not fit. So it gets a process of its own, with a cap on memory. It is given .xlsx in chunks, and the others whole.
"""

import copyreg
import gc
import json
import pickle
import resource
import sys
import zipfile
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import date, datetime
from functools import partial
from itertools import islice, zip_longest
from typing import Any
from xml.etree.ElementTree import ParseError

from python_calamine import CalamineError, CalamineWorkbook, CellError, PasswordError, SheetTypeEnum, SheetVisibleEnum

from dlt_ops_provider.sources.files.formats.sheets.area import Area, RefusalError
from dlt_ops_provider.sources.files.formats.sheets.xlsx import Xlsx

MOST_MEMORY, MOST_CELLS, MOST_UNPACKED = 2 << 30, 10_000_000, 1 << 30
_CELLS_IN_A_PAGE = 400_000

NumberedRows = Iterator[tuple[int, list[Any]]]


def pages(rows: NumberedRows) -> Iterator[Any]:
    """Some rows at a time: their numbers, and their values by column. A page may be wider than the one before."""
    for first in rows:
        numbers, values = zip(first, *islice(rows, max(1000, _CELLS_IN_A_PAGE // len(first[1])) - 1), strict=True)
        yield numbers, list(map(_compact, zip_longest(*values)))


def sheet_rows(path: str, wanted: str | int | None) -> NumberedRows:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if sum(each.file_size for each in archive.infolist()) > MOST_UNPACKED:
                raise RefusalError(f"unpacks to over {MOST_UNPACKED >> 30} GB, which is the limit. Save it as CSV")
            if Xlsx.takes(archive):
                yield from _in_chunks(Xlsx(archive), wanted)
                return
    yield from whole_sheet_rows(path, wanted)


def _in_chunks(book: Xlsx, wanted: str | int | None) -> NumberedRows:
    name = _choose(book.workbook({}), wanted, book.areas)
    if book.stated_cells(name) > MOST_CELLS:  # it is measured first, so that a refusal comes before any row
        for _ in _limited(book.areas(name), name):
            pass
    return _rows(_limited(book.areas(name), name))


def whole_sheet_rows(path: str, wanted: str | int | None) -> NumberedRows:
    workbook = CalamineWorkbook.from_path(path)
    name = _choose(workbook, wanted, partial(_whole, workbook))
    return _rows(_limited(_whole(workbook, name), name))


def _whole(workbook: CalamineWorkbook, name: str) -> Iterator[Area]:
    sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
    if sheet.start:
        rows = sheet.iter_rows(preserve_errors=True, empty_as_none=True)
        yield Area(sheet.start, sheet.height, sheet.width, islice(rows, sheet.start[0], None))


def _limited(areas: Iterable[Area], name: str) -> Iterator[Area]:
    left, right, bottom = sys.maxsize, 0, 0
    for area in areas:
        row, column = area.start
        if row < bottom:
            raise RefusalError(f"has row {row + 1:,} out of order. Open and save it in a spreadsheet program")
        left, right, bottom = min(left, column), max(right, column + area.width), row + area.height
        if bottom * (right - left) > MOST_CELLS:
            raise RefusalError(
                f"has at least {bottom:,} rows of {right - left:,} columns in sheet {name!r}, and the limit is "
                f"{MOST_CELLS:,} cells. Clear any stray cell far from the table, or save it as CSV"
            )
        yield area


def _rows(areas: Iterable[Area]) -> NumberedRows:
    """The rows that are not blank. All start at the first area's column, and none is narrower than an earlier one."""
    left, right = None, 0
    for area in areas:
        top, column = area.start
        left, right = column if left is None else left, max(right, column + area.width)
        before, after, outside = [None] * (column - left), [None] * (right - column - area.width), max(0, left - column)
        for number, row in enumerate(area.rows, top + 1):
            if outside and any(map(_is_value, row[:outside])):
                raise RefusalError(
                    f"has a cell in row {number:,} to the left of its table. Clear it, or fill that column's first cell"
                )
            if any(map(_is_value, row)):
                yield number, [*before, *row, *after][outside:] if before or after or outside else row


def _is_value(cell: object) -> bool:
    return bool(cell.strip()) if isinstance(cell, str) else cell is not None


def _compact(column: tuple[Any, ...]) -> Sequence[Any]:
    """Put a column in the form that is quickest to pickle.

    An array is pickled as one block. A date is slow to pickle, and one object is pickled only once.
    """
    if type(column[0]) is float and set(map(type, column)) == {float}:
        return array("d", column)
    if isinstance(column[-1], date) and set(map(type, column)) <= {date, datetime, str, type(None)}:
        return tuple(map(dict[Any, Any]().setdefault, column, column))
    return column


def _choose(workbook: CalamineWorkbook, wanted: str | int | None, areas: Callable[[str], Iterator[Area]]) -> str:
    sheets = [each for each in workbook.sheets_metadata if each.typ == SheetTypeEnum.WorkSheet]
    names = [each.name for each in sheets]
    if wanted is None:
        visible = [each.name for each in sheets if each.visible == SheetVisibleEnum.Visible]
        if len(visible) > 1:
            visible = [name for name in visible if next(areas(name), None)] or visible[:1]
        if len(visible) != 1:
            raise RefusalError(f"has the sheets {names}. Say which to read, as in sheet_name = {json.dumps(names[0])}")
        return visible[0]
    if wanted not in (*names, *range(len(names))):
        raise RefusalError(f"has no sheet {wanted!r}, which sheet_name names; it has {names}")
    return wanted if isinstance(wanted, str) else names[wanted]


def main(path: str, wanted: str) -> None:
    """A refusal is written as text in the place of a page. A cell with an error, such as #N/A, is written as bytes."""
    with suppress(ValueError):  # macOS has no such cap
        resource.setrlimit(resource.RLIMIT_AS, (MOST_MEMORY, MOST_MEMORY))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    copyreg.pickle(CellError, lambda error: (bytes, (error.value.encode(),)))  # type: ignore[arg-type,return-value]
    gc.disable()  # rows have no cycles
    output = sys.stdout.buffer
    try:
        for page in pages(sheet_rows(path, json.loads(wanted))):
            pickle.dump(page, output)
            output.flush()
    except RefusalError as refusal:
        pickle.dump(str(refusal), output)
    except PasswordError:
        pickle.dump("has a password. Save it without one", output)
    except (CalamineError, zipfile.BadZipFile, ParseError, LookupError) as error:
        pickle.dump(f"is cut off or damaged, or has a stray cell far from its table ({error})", output)


if __name__ == "__main__":
    main(*sys.argv[1:])
