"""Gives the cells of a CSV column their type, without losing a digit. An odd cell stays text, and so is rejected."""

import json
import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dlt_ops_provider.errors import ConfigError
from dlt_ops_provider.sources.files.formats.format import Table
from dlt_ops_provider.sources.files.formats.numbers import CODE, SAMPLE, parse_cell, parse_column
from dlt_ops_provider.sources.files.formats.totals import LABEL
from dlt_ops_provider.tables.names import plain

OPTIONS = {"dtype", "na_values", "keep_default_na", "decimal", "thousands", "true_values", "false_values", "totals"}
"""The arguments that say what a cell means. All but the last are those of pandas."""

_WITH_COMMA = re.compile(r"\s*[+-]?(\d+,\d+|\d{1,3}([. '\xa0\u202f]\d{3})+,\d+|\d{1,3}(,\d{3})+(\.\d+)?)\s*", re.ASCII)
_WHOLE = re.compile(r"\s*([+-]?\d+([. '\xa0\u202f]\d{3})*)?\s*")
_GROUPED = r"^\s*[+-]?\d{1,3}(?P<mark>[. '\xa0\x{202f}])\d{3}(?:[. '\xa0\x{202f}]\d{3})*,\d+\s*$"  # for Arrow
_DTYPES = {"int": "bigint", "uint": "bigint", "float": "double", "double": "double", "bool": "bool"}
_DTYPES |= dict.fromkeys(("str", "object", "category", "text"), "text")
_NUMBERS = ("bigint", "double", "decimal")


class CellError(ValueError):
    """A cell that needs a setting before its column can be read. `problem` is worded to follow its line."""

    def __init__(self, problem: str, position: int) -> None:
        super().__init__(problem)
        self.position = position


class Cells:
    """Types one source's cells. A column without a type takes it from the first batch in which it has values."""

    def __init__(self, options: Mapping[str, Any], table: Table) -> None:
        self._options, self._table = options, table
        self._found: dict[str, str] = {}
        given = options.get("dtype")
        self._dtypes = {name: _type_of(each) for name, each in given.items()} if isinstance(given, dict) else {}
        self._dtype_of_all = _type_of(given) if given and not isinstance(given, dict) else None
        self._flags = {
            str(word): flag
            for flag, key in ((True, "true_values"), (False, "false_values"))
            for word in (str(flag), str(flag).lower(), str(flag).upper(), *options.get(key, ()))
        }

    def typed(self, name: str, cells: Any) -> Any:
        """Convert a column of text cells. Returns an Arrow column, or a list if the values are of mixed types."""
        if isinstance(cells, pa.ChunkedArray):
            cells = cells.combine_chunks()  # one column at a time, which then is in the processor's cache
        cells = self.without_nulls(name, cells)
        if cells.null_count == len(cells):
            return pa.nulls(len(cells))
        is_stated = bool(self._dtype(name) or self._table.declared(name)) or plain(name) in self._table.checked
        kind = self.wanted(name)
        if kind is None:
            return self._first(name, cells)
        if kind == "bool":
            return self._as_flags(cells)
        if kind not in _NUMBERS:
            return cells
        values = self._as_numbers(cells, kind, takes_codes=is_stated)
        if isinstance(values, list):
            self._refuse_commas(name, cells)
            if self._options.get("decimal", ".") != ".":
                _refuse_points(name, values)
            if not (is_stated or self._table.loaded(name)):
                _refuse_codes(name, values, "int" if kind == "bigint" else "float")
        return self._noted(name, values)

    def wanted(self, name: str) -> str | None:
        """A column's type, or None if that is not known yet."""
        known = self._dtype(name) or self._table.declared(name) or self._table.loaded(name) or self._found.get(name)
        return known or ("bigint" if plain(name) in self._table.checked else None)

    def without_nulls(self, name: str, cells: Any) -> Any:
        nulls = self.nulls(name)
        return pc.if_else(pc.is_in(cells, pa.array(nulls)), None, cells) if nulls else cells

    def _first(self, name: str, cells: Any) -> Any:
        """Type a column for the first time: text, unless every cell is a number or every cell is a boolean."""
        sample = cells.drop_null()[:SAMPLE]
        if sample[0].as_py() in self._flags and not isinstance(flags := self._as_flags(cells), list):
            self._found[name] = "bool"
            return flags
        for part in (sample, cells):
            values = self._as_numbers(part, "bigint", takes_codes=False)
            is_list = isinstance(values, list)
            # A line of totals is no row, and is found out by the column in which it has that word.
            kinds = {type(v) for v in values if not (isinstance(v, str) and LABEL.fullmatch(v))} if is_list else set()
            if str in kinds or (is_list and kinds <= {type(None)}):
                self._refuse_commas(name, cells)
                self._found[name] = "text"
                return cells
        if Decimal in kinds:
            self._found[name] = "decimal"
        elif float in kinds:
            self._found[name] = "double"
        else:
            self._found[name] = "bigint"
        return self._noted(name, self._as_numbers(cells, self._found[name], takes_codes=False) if kinds else values)

    def _noted(self, name: str, values: Any) -> Any:
        if not isinstance(values, list) and pa.types.is_floating(values.type):
            self._found[name] = "double"
        return values

    def _as_flags(self, cells: Any) -> Any:
        flags = pa.array(self._flags.values()).take(pc.index_in(cells, pa.array(self._flags.keys())))
        return flags if flags.null_count == cells.null_count else [self._flags.get(c, c) for c in cells.to_pylist()]

    def _as_numbers(self, cells: Any, kind: str, *, takes_codes: bool) -> Any:
        text = self._with_points(cells)
        if kind != "decimal" and (numbers := parse_column(text, kind)) is not None:
            return numbers
        texts = text.to_pylist()
        numbers = {each: parse_cell(each, kind, takes_codes=takes_codes) for each in set(texts) - {None}}
        pairs = zip(map(numbers.get, texts), cells.to_pylist(), strict=True)
        return [cell if isinstance(number, str) else number for number, cell in pairs]

    def _with_points(self, cells: Any) -> Any:
        """Rewrite numbers with a decimal point and no thousands separator."""
        point = self._options.get("decimal", ".")
        if mark := self._options.get("thousands"):
            grouped = rf"^\s*[+-]?\d{{1,3}}(\Q{mark}\E\d\d\d?)*\Q{mark}\E\d{{3}}(\Q{point}\E\d*)?\s*$"
            cells = pc.if_else(pc.match_substring_regex(cells, grouped), pc.replace_substring(cells, mark, ""), cells)
        return cells if point == "." else pc.replace_substring(pc.replace_substring(cells, ".", "?"), point, ".")

    def _refuse_commas(self, name: str, cells: Any) -> None:
        """Raise if all cells look like numbers, some have a comma, and none shows that the point marks decimals."""
        if self._options.get("decimal") == "," and not self._options.get("thousands"):
            _refuse_grouping(name, cells)
        first = None
        for cell in self._distinct(cells):
            if _WITH_COMMA.fullmatch(cell):
                first = first or cell
            elif not _WHOLE.fullmatch(cell) and (first is None or "." not in first):
                return
        if first:
            raise CellError(
                f'has a number with a comma in column {name!r}. Say what it means: decimal = ",", or '
                f'thousands = ",", or dtype = {{ "{name}" = "string" }} if it is text',
                pc.index(self._with_points(cells), first).as_py(),
            )

    def _distinct(self, cells: Any) -> Iterator[str]:
        """The distinct cells of a sample, which as a rule settles a question, and then those of the whole column."""
        for part in (cells[:SAMPLE], cells):
            for scalar in self._with_points(pc.unique(part.drop_null())):
                yield scalar.as_py()

    def _dtype(self, name: str) -> str | None:
        return self._dtypes.get(name, self._dtype_of_all)

    def nulls(self, name: str) -> list[str]:
        given = self._options.get("na_values", [])
        given = given.get(name, []) if isinstance(given, dict) else given
        nulls = list(map(str, given if isinstance(given, list) else [given]))
        if self._options.get("keep_default_na"):
            nulls += [*pyarrow.csv.ConvertOptions().null_values, "None", "<NA>"]
        return nulls


def _refuse_grouping(name: str, cells: Any) -> None:
    """With a decimal comma and no word on the thousands, `1.250,5` would make its column text."""
    position = pc.index(pc.match_substring_regex(cells, _GROUPED), True).as_py()
    if position >= 0:
        mark = json.dumps(pc.extract_regex(cells[position], _GROUPED)["mark"].as_py())
        raise CellError(
            f"has a number with a thousands separator in column {name!r}. Set thousands = {mark}, or "
            f'dtype = {{ "{name}" = "string" }} if it is text',
            position,
        )


def _refuse_points(name: str, values: list[Any]) -> None:
    """Among numbers with a decimal comma, `1.250` has stayed text, which its column would take for 1.25."""
    for position, value in enumerate(values):
        if isinstance(value, str) and "." in value and not isinstance(parse_cell(value, "double"), str):
            raise CellError(
                f"has a number with a point in column {name!r}, where decimal names another mark. If the point "
                'separates thousands, set thousands = "."; otherwise mend the file',
                position,
            )


def _refuse_codes(name: str, values: list[Any], dtype: str) -> None:
    """A new column that has been typed before its first code was read would stay a number for good."""
    for position, value in enumerate(values):
        if isinstance(value, str) and CODE.fullmatch(value.strip()):
            raise CellError(
                f"has a code in column {name!r}, such as digits with a leading zero, where the rows before it had "
                f'only numbers. Set dtype = {{ "{name}" = "string" }} to load them as text, or "{dtype}" for numbers',
                position,
            )


def _type_of(dtype: object) -> str:
    for start, kind in _DTYPES.items():
        if str(dtype).lower().startswith(start):
            return kind
    raise ConfigError(
        f'dtype {dtype!r} is not known; use "string", "int", "float" or "bool". For a date or a decimal, give the '
        "column that type in a contract; a CSV file's dates can also be listed in parse_dates"
    )
