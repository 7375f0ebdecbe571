"""Puts one of dlt's file readers to work on a folder, with defaults that lose nothing."""

import hashlib
import inspect
import logging
import re
import warnings
from codecs import BOM_UTF8
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from functools import wraps
from itertools import islice
from typing import Any

import dlt
from dlt.common.schema.utils import normalize_table_identifiers
from dlt.extract import DltResource
from pydantic_core import from_json

from dlt_ops_provider.dlt_bridge.resources import function_of
from dlt_ops_provider.errors import SourceError
from dlt_ops_provider.tables.values import MisfitError, convert

log = logging.getLogger(__name__)

# Left alone, pandas takes the first column for an index when rows end in a comma, turns integers into floats at the
# first blank, and reads Namibia's NA as null.
_CSV = {"index_col": False, "dtype_backend": "numpy_nullable", "keep_default_na": False, "na_values": [""]}
# Digits that a number would not keep: a leading zero, a phone number's plus, or more than 64 bits hold.
_CODE = re.compile(r"\s*(0\d[\d.]*|\+\d{7,}|\d{20,})\s*")
_NUMBER = re.compile(r"[+-]?(\d{1,400}(\.\d*)?|\.\d+)(e[+-]?\d+)?", re.ASCII | re.IGNORECASE)
_LONG = re.compile(r"(\d\D?){16}")  # a float may round it
_DTYPES: dict[Any, str] = {"bigint": "Int64", "double": "Float64"}
_KEPT: dict[Any, type] = {"text": str, "decimal": Decimal}

Reader = Callable[..., Iterator[Any]]
Options = dict[str, Any]


def options_of(reader: DltResource) -> list[str]:
    """The arguments that a reader takes."""
    names = list(inspect.signature(reader).parameters)
    if "pandas_kwargs" in names:
        from pandas import read_csv

        names += inspect.signature(read_csv).parameters
    return names


def reading(name: str, reader: DltResource, options: Options, numbers: Collection[str], *, once: bool) -> DltResource:
    """A transformer from files to rows. With `once`, it passes over the files whose rows have loaded.

    `numbers` names the columns that a check compares with a number.
    """
    dlts_own = inspect.unwrap(function_of(reader))
    read = _read_jsonl if dlts_own.__name__ == "_read_jsonl" else dlts_own
    is_csv = "pandas_kwargs" in inspect.signature(reader).parameters

    @wraps(dlts_own, assigned=(), updated=())
    def rows(files: Iterable[Any]) -> Iterator[Any]:
        for file in filter(_is_unread, files) if once else files:
            yield from _csv_pages(read, file, {**_CSV, **options}, numbers) if is_csv else _pages(read, file, options)

    rows.__signature__ = inspect.signature(lambda files: None)  # type: ignore[attr-defined]
    transformer: DltResource = dlt.transformer(rows, name=name)
    return transformer


def _read_jsonl(files: Iterable[Any], chunksize: int = 1000) -> Iterator[Any]:
    """dlt's own makes a float of an integer past 64 bits, and so one key of two."""
    for file in files:
        with file.open() as content:
            lines = (line.removeprefix(BOM_UTF8) for line in content if line.strip())
            while page := list(map(from_json, islice(lines, chunksize))):
                yield page


def _csv_pages(read: Reader, file: Any, options: Options, numbers: Collection[str]) -> Iterator[Any]:
    kinds: dict[Any, type] = {}
    if isinstance(given := options.get("dtype", {}), dict):
        kinds = _settled_columns(read, file, options, numbers)
        options = {**options, "dtype": {**dict.fromkeys(kinds, "string"), **given}}
    numeric = {key: kind for key, kind in kinds.items() if kind is not str}
    for page in _pages(read, file, options):
        for key, kind in numeric.items():
            for row in page:
                if number := _number(row[key], options):
                    row[key] = _exact(number, kind)
        # A spreadsheet saves an empty line as a row of commas.
        yield [row for row in page if any(value is not None for value in row.values())]


def _settled_columns(read: Reader, file: Any, options: Options, numbers: Collection[str]) -> dict[Any, type]:
    """The types that pandas must not guess. It reads 01234 as 1234, and makes text of all numbers beside one `n/a`."""
    schema = dlt.current.source_schema()
    table = normalize_table_identifiers(dlt.current.resource().compute_table_schema(), schema.naming)
    stored = schema.tables.get(table["name"] or "", {}).get("columns", {})
    checked = set(map(schema.naming.normalize_path, numbers))
    kinds: dict[Any, type] = {}
    worded = set()
    for page in filter(None, _pages(read, file, {**options, "dtype": "string", "parse_dates": False})):
        for key in page[0].keys() - options.get("dtype", {}).keys():
            if kinds.get(key) in (str, float):
                continue
            name = schema.naming.normalize_path(str(key).strip() or "_empty")
            declared, loaded = (columns.get(name, {}).get("data_type") for columns in (table["columns"], stored))
            cells = [row[key] for row in page if row[key]]
            if (declared or loaded) in _KEPT:
                kinds[key] = _KEPT[declared or loaded]
            elif name in checked or (declared in _DTYPES and any(map(_LONG.search, cells))):
                found = filter(None, (_number(cell, options) for cell in cells))
                kinds[key] = int if all(number.lstrip("+-").isdigit() for number in found) else float
            elif declared:
                continue
            elif any(map(_CODE.fullmatch, cells)):
                if loaded in _DTYPES:
                    raise SourceError(
                        f"cannot read {file['relative_path']}: column {key!r} was loaded as numbers, and now has a "
                        "value that a number would not keep, such as one with a leading zero. If it is a number, set "
                        f'dtype = {{ "{key}" = "{_DTYPES[loaded]}" }}. If it is a code, set "string" instead, '
                        "drop the table with `dlt-ops pipeline clean` and load it again"
                    )
                kinds[key] = str
            elif loaded not in _DTYPES and not all(_number(cell, options) for cell in cells):
                worded.add(key)
            elif any(map(_LONG.search, cells)):
                kinds[key] = int
    return kinds | dict.fromkeys(worded & kinds.keys(), str)


def _exact(number: str, kind: type) -> object:
    """A number as `kind`, or as what it takes to keep its digits."""
    if kind is Decimal:
        return Decimal(number)
    if number.lstrip("+-").isdigit() and (kind is int or _LONG.search(number)):
        return int(number)
    with suppress(MisfitError):
        return convert(number, "double", declared=True)
    return Decimal(number)


def _number(cell: str | None, options: Options) -> str | None:
    """A cell as Python spells its number, if it holds one."""
    marks = {".": "?", **dict.fromkeys(options.get("thousands") or "", ""), options.get("decimal", "."): "."}
    text = (cell or "").translate(str.maketrans(marks)).strip()
    return text if _NUMBER.fullmatch(text) else None


def _pages(read: Reader, file: Any, options: Options) -> Iterator[Any]:
    pages = read([file], **options)
    while True:
        try:
            with warnings.catch_warnings():  # pandas would drop the cells that have no header
                warnings.filterwarnings("error", "Length of header or names does not match")
                page = next(pages, None)
        except (ValueError, Warning) as error:
            raise SourceError(f"cannot read {file['relative_path']}: {type(error).__name__}: {error}") from error
        if page is None:
            return
        yield page


def _is_unread(file: Any) -> bool:
    """Goes by content, as a time says too little: `mv` keeps an old one, and a checkout gives a new one."""
    known = dlt.current.resource_state().setdefault("files", {})
    name, stamp = file["relative_path"], f"{file['size_in_bytes']} {file['modification_date'].isoformat()}"
    before = known.get(name)
    if before and before[0] == stamp:
        return False
    with file.open(compression="disable") as content:
        known[name] = [stamp, hashlib.file_digest(content, "sha256").hexdigest()[:32]]
    if before and before[1] != known[name][1]:
        log.warning("%s has changed, so all of its rows are appended again; a primary_key would merge them", name)
    return not before or before[1] != known[name][1]
