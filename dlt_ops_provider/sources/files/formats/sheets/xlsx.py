"""Streams a sheet of an .xlsx file. calamine reads only whole sheets, so each chunk of rows is handed to it as one.

The shared strings are read once and stay in memory. Were they handed over too, each chunk would parse them again.
"""

import io
import re
import zipfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, pairwise
from typing import Any
from xml.etree import ElementTree

from python_calamine import CalamineSheet, CalamineWorkbook

from dlt_ops_provider.sources.files.formats.sheets.area import Area, RefusalError
from dlt_ops_provider.sources.files.formats.sheets.chunks import Chunks

CHUNK = 1 << 20
_BOOK, _LINKS, _STYLES, _STRINGS = (
    "xl/workbook.xml",
    "xl/_rels/workbook.xml.rels",
    "xl/styles.xml",
    "xl/sharedstrings.xml",
)
_MARK = "\x01\x02"
"""Comes before the number of a shared string. XML forbids these characters, so no text starts with them."""
_SHARED = re.compile(rb"""t\s*=\s*["']s["']([^<]*(?:<f\b[^<]*(?:</f>[^<]*)?)?<(?:[\w.-]+:)?v\b[^>/]*>)(?=\s*\d)""")
_STRING = re.compile(rb"<(?:[\w.-]+:)?si[\s>/]")
_ROW = re.compile(rb"""<(?:[\w.-]+:)?row(?=[\s>/])(?:[^>]*?\sr\s*=\s*["'](\d+))?""")
_DIMENSION = re.compile(rb'dimension ref="[A-Z]+\d+:([A-Z]+)(\d+)"')
_FORMULA = re.compile(rb"<f[ >/](?:[^<]*</f>|[^<]*)(?:<v>([^<]*)</v>|<v ?/>)?</c>")


class Xlsx:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._names = {name.lower().replace("\\", "/"): name for name in archive.namelist()}
        book, links = (ElementTree.fromstring(archive.read(self._names[each])) for each in (_BOOK, _LINKS))
        targets = {each.get("Id"): _part_name(each.get("Target", "")) for each in links}
        by_type = {each.get("Type", "").rpartition("/")[2]: targets[each.get("Id")] for each in links}
        self._sheets = {
            each.get("name"): targets[link]
            for each in book.iterfind(".//{*}sheet")
            for key, link in each.items()
            if key.endswith("}id")
        }
        self._strings_part = by_type.get("sharedStrings", _STRINGS)
        self._strings: list[str] | None = None
        self._is_pending = book.find("{*}calcPr[@fullCalcOnLoad='1']") is not None
        common = {"[content_types].xml", "_rels/.rels", _BOOK, _LINKS, by_type.get("styles", _STYLES)}
        self._common = {name: archive.read(self._names[name]) for name in common & self._names.keys()}
        self._size = max(CHUNK, 4 * sum(map(len, self._common.values())))  # as each chunk parses those again

    @staticmethod
    def takes(archive: zipfile.ZipFile) -> bool:
        return {_BOOK, _LINKS} <= set(archive.namelist())

    def workbook(self, parts: Mapping[str, bytes]) -> CalamineWorkbook:
        """A workbook with this one's settings and styles, and with `parts`."""
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w") as archive:
            for name, part in {**self._common, **parts}.items():
                archive.writestr(self._names[name], part)
        content.seek(0)
        return CalamineWorkbook.from_filelike(content)

    def stated_cells(self, sheet: str) -> int:
        """How many cells a sheet says that it spans. That counts those with only a format, and may be wrong."""
        with self._archive.open(self._names[self._sheets[sheet]]) as part:
            found = _DIMENSION.search(part.read(4096))
        if not found:
            return 0
        return int(found[2]) * sum(26**at * (letter - 64) for at, letter in enumerate(reversed(found[1])))

    def areas(self, sheet: str) -> Iterator[Area]:
        """calamine parses without the GIL, so it does that for one chunk while the chunk before becomes objects."""
        with ThreadPoolExecutor(1) as pool:
            parsing = (pool.submit(_sheet_of, book, sheet) for book in self._workbooks(sheet))
            for parsed, _ in pairwise(chain(parsing, [None])):  # which starts the next one first
                if parsed and (cells := parsed.result()).start:
                    yield Area(cells.start, cells.height, cells.width, self._rows(sheet, cells))

    def _workbooks(self, sheet: str) -> Iterator[CalamineWorkbook]:
        """A workbook for each chunk of the sheet's rows."""
        formulas, last_row = _Formulas(self._is_pending), 0
        with self._archive.open(self._names[self._sheets[sheet]]) as part:
            chunks = Chunks(part, b"sheetData", b"row", self._size)
            for chunk in chunks:
                formulas.check(chunk)
                above = b'<row r="%d"></row>' % last_row if last_row else b""  # rows without a number go on from it
                yield self._with_rows(sheet, chunks.declaration, above + _with_marks(chunk), {})
                last_row = _last_row(chunk, last_row)
        formulas.finish()

    def _rows(self, sheet: str, cells: CalamineSheet) -> Iterator[list[Any]]:
        if self._strings is None:
            self._strings = list(self._read_strings(sheet))
        strings, after = self._strings, len(_MARK)
        for row in cells.to_python(preserve_errors=True, empty_as_none=True):
            yield [strings[int(v[after:])] if type(v) is str and v[:after] == _MARK else v for v in row]

    def _read_strings(self, sheet: str) -> Iterator[Any]:
        """calamine decodes them too: each chunk of them is read through a sheet that has each once."""
        if self._strings_part not in self._names:
            return
        with self._archive.open(self._names[self._strings_part]) as part:
            chunks = Chunks(part, b"sst", b"si", self._size)
            for chunk in chunks:
                count = len(_STRING.findall(chunk))
                cells = b"".join([b'<row><c t="s"><v>%d</v></c></row>' % at for at in range(count)])
                strings = {self._strings_part: b"%b<sst>%b</sst>" % (chunks.declaration, chunk)}
                rows = _sheet_of(self._with_rows(sheet, b"", cells, strings), sheet).to_python(skip_empty_area=False)
                yield from (row[0] for row in rows)
                yield from [""] * (count - len(rows))

    def _with_rows(self, name: str, declaration: bytes, rows: bytes, others: Mapping[str, bytes]) -> CalamineWorkbook:
        part = b"%b<worksheet><sheetData>%b</sheetData></worksheet>" % (declaration, rows)
        return self.workbook({self._sheets[name]: part, **others})


def _sheet_of(workbook: CalamineWorkbook, name: str) -> CalamineSheet:
    return workbook.get_sheet_by_name(name, load_merged_cells=False)


def _part_name(target: str) -> str:
    return (target.lstrip("/") if target.startswith(("/", "xl/")) else f"xl/{target}").lower()


def _with_marks(chunk: bytes) -> bytes:
    """Make each cell that has a shared string one whose own text is the mark and that string's number."""
    mark = _MARK.encode()
    if b't="s"><v></v>' not in chunk:
        chunk = chunk.replace(b't="s"><v>', b't="str"><v>' + mark)  # as nearly all programs write it
    if b'"s"' in chunk or b"'s'" in chunk:
        return _SHARED.sub(rb't="str"\1' + mark, chunk)
    return chunk


def _last_row(chunk: bytes, above: int) -> int:
    """The number of a chunk's last row, given that of the row above the chunk."""
    if (last := _ROW.match(chunk, max(0, chunk.rfind(b"<row")))) and last[1]:
        return int(last[1])
    for number in _ROW.findall(chunk):
        above = int(number) if number else above + 1
    return above


class _Formulas:
    """Refuses a formula without a value, which calamine gives as empty. Libraries that write .xlsx leave them so.

    XlsxWriter puts 0 in all of them, and asks for the workbook to be calculated when it is opened.
    """

    def __init__(self, is_pending: bool) -> None:
        self._is_pending = is_pending
        self._first_zero: str | None = None

    def check(self, chunk: bytes) -> None:
        if b"f" not in chunk:  # one byte is found much faster than a pattern
            return
        for formula in _FORMULA.finditer(chunk):
            if formula[1] and (formula[1] != b"0" or not self._is_pending):
                self._is_pending = False
                continue
            tag = chunk[chunk.rfind(b"<c", 0, formula.start()) : formula.start()]
            cell = "".join(re.findall(r' r="(\w+)"', tag.decode())) or "?"
            if formula[1]:
                self._first_zero = self._first_zero or cell
            elif b't="str"' not in tag:  # whose value may be empty text
                raise _uncalculated(cell)

    def finish(self) -> None:
        if self._is_pending and self._first_zero:
            raise _uncalculated(self._first_zero)


def _uncalculated(cell: str) -> RefusalError:
    return RefusalError(
        f"has a formula in cell {cell} that has never been calculated. Open and save it in a spreadsheet program, "
        "or have it written with values"
    )
