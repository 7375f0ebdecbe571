"""Whether a line has the names of columns, or is a row, by its cells and those below them."""

import re
from collections.abc import Sequence
from itertools import zip_longest

from dlt_ops_provider.tables.names import plain

Lines = Sequence[Sequence[str]]
MOST_ABOVE = 30
"""Of lines above a header."""
_VALUES = {
    "time": re.compile(r"\d{1,4}([-/.])\d\d?\1\d{1,4}([ T]\d.*)?|\d\d?:\d\d.*"),
    "number": re.compile(r"[-+(]?[$€£]?\d[\d.,' -]*[)%€]?"),
    "flag": re.compile(r"true|false", re.IGNORECASE),
    "address": re.compile(r"\S+@\S+\.\w+|\w+://\S+"),
    "code": re.compile(r"[A-Za-z]{1,4}[-_]?\d{3}[\w-]*|[\da-fA-F-]{24,}"),
}
_NO_VALUE = re.compile(r"\W+|#?n/?a|nan|null|none|unknown|\\N", re.IGNORECASE)
_IDENTIFIER = re.compile(r"[a-z_][a-zA-Z\d_]*|\w+_\w+")
_USUAL_WORDS = frozenset(
    """address amount category city code comment company country currency customer date department description email
    id item key label name note notes number phone price product quantity region sku state status tag text time title
    type url user value zip""".split()  # noqa: SIM905
)


def is_surely_header(names: Sequence[str], rows: Lines) -> bool:
    """It has a word that headers have, or text above a column of numbers, times or the like."""
    columns = _columns(names, rows)
    if any(_is_like_those_below(name, cells) for name, cells in columns):
        return False
    if any(
        cells and not shape_of(name) and 2 * sum(map(bool, map(shape_of, cells))) > len(cells)
        for name, cells in columns
    ):
        return True
    if any(shape_of(name) or name in cells for name, cells in columns):
        return False
    return any(plain(name).rpartition("_")[2] in _USUAL_WORDS for name, _ in columns)


def may_be_row(names: Sequence[str], rows: Lines) -> bool:
    """Words such as `Anna` and `Berlin` may be, where `first_name` or `colour` are written as names are."""
    if is_surely_header(names, rows):
        return False
    return not all(
        _IDENTIFIER.fullmatch(name) and not shape_of(name) and name not in cells
        for name, cells in _columns(names, rows)
    )


def may_be_title(lines: Lines, numbers: Sequence[int]) -> bool:
    """Whether lines of one or two cells, and a blank one, stand above what is surely another header."""
    for at in range(1, min(len(lines), MOST_ABOVE + 1)):
        if sum(map(bool, lines[at - 1])) > 2:
            break
        is_set_off = numbers[at] - numbers[at - 1] > 1 and list(lines[at]) != list(lines[0])
        if is_set_off and lines[at + 1 :] and is_surely_header(lines[at], lines[at + 1 :]):
            return True
    return False


def shape_of(cell: str) -> str | None:
    """What sort of value it is, or None for words."""
    return next((shape for shape, pattern in _VALUES.items() if pattern.fullmatch(cell)), None)


def _is_like_those_below(name: str, cells: Sequence[str]) -> bool:
    if _NO_VALUE.fullmatch(name) and name not in ("#", "%"):
        return True
    return bool(shape_of(name)) and shape_of(name) in map(shape_of, cells)


def _columns(names: Sequence[str], rows: Lines) -> list[tuple[str, list[str]]]:
    """Each name with the cells below it that are not empty. Files that were joined repeat their header."""
    stripped = ([cell.strip(' "\ufeff') for cell in row] for row in rows)
    below = [row for row in stripped if row != list(names) or len(row) == 1]
    columns = zip_longest(names, *below, fillvalue="")
    return [(name, [cell for cell in cells if cell]) for name, *cells in columns if name]
