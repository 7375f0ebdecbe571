"""How a rejected row is written to `_dlt_rejected`: as plain JSON, with what is needed to restore its types."""

import base64
import dataclasses
import hashlib
import json
import math
from collections.abc import Callable, Mapping, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache, partial, reduce
from operator import getitem
from typing import Any, Literal, get_args
from uuid import UUID

from pydantic import BaseModel

from dlt_ops_provider.project.redaction import has_secret
from dlt_ops_provider.tables.values import is_nan

Path = tuple[str | int, ...]
Form = Literal["row", "page", "arrow", "pandas", "polars"]
TABLES = ("arrow", "pandas", "polars")

_COLUMNAR = "columnar"
_PROBED_FIELDS, _LONGEST_PROBED = 4, 64
_IN_JSON = frozenset({type(None), str, int, bool})
# `json.dumps` would build an encoder for each row. orjson spaces and escapes otherwise, which keys and search rest on.
_READABLE = json.JSONEncoder(ensure_ascii=False, check_circular=False)
_SORTED = json.JSONEncoder(sort_keys=True, check_circular=False)

# A datetime is a date too, so it comes first.
_AS_TEXT = {datetime: "datetime", date: "date", time: "time", Decimal: "decimal", UUID: "uuid"}
_FROM_TEXT: dict[str, Callable[[str], object]] = {
    "datetime": datetime.fromisoformat,
    "date": date.fromisoformat,
    "time": time.fromisoformat,
    "decimal": Decimal,
    "uuid": UUID,
    "float": float,
    "base64": partial(base64.b64decode, validate=True),
    "latin-1": lambda text: text.encode("latin-1"),
    "seconds": lambda text: timedelta(seconds=float(text)),
}


def encode_rows(source: str, resource: str, rows: Sequence[Any], form: Form) -> dict[str, list[Any]]:
    """The columns `row_json`, `row_types` and `row_key`. `form` is how the rows were yielded."""
    marks: list[tuple[Path, str]] = [((), _COLUMNAR), ((), form)] if form in TABLES else [((), form)]
    types = [marks.copy() for _ in rows]
    plain_rows = [_plain(row, (), found) for row, found in zip(rows, types, strict=True)]
    return {
        # A lone surrogate becomes its JSON escape; every other script stays readable.
        "row_json": [_READABLE.encode(row).encode(errors="backslashreplace").decode() for row in plain_rows],
        "row_types": [_types_json(tuple(found)) for found in types],
        "row_key": [_key([source, resource, by_value(row)]) for row in plain_rows],
    }


@lru_cache(maxsize=256)
def _types_json(types: tuple[tuple[Path, str], ...]) -> str:
    return json.dumps(types)


def row_key(source: str, resource: str, row: Any) -> str:
    """A key that is the same whenever the same row is rejected."""
    return _key([source, resource, by_value(_plain(row, (), []))])


def line_key(source: str, resource: str, row: Any, file: str) -> str:
    """Like `row_key`, for a row of a file. Equal rows of two files get different keys."""
    return _key([source, resource, by_value(_plain(row, (), [])), file])


def nth_repeat(key: str, earlier: int) -> str:
    """The key of a row whose run has rejected so many equal ones before it."""
    return f"{values_digest(key)}{earlier:08x}" if earlier else key


def values_digest(key: str) -> str:
    """The part of a key that all repeats of a row share."""
    return key[:24]


def probe_of(row: Mapping[str, Any]) -> str:
    """A few short fields of a row, by which it is quick to tell that another row is not it."""
    probe = {}
    for name, value in row.items():
        if type(name) is str and (type(value) is int or (type(value) is str and len(value) <= _LONGEST_PROBED)):
            if not has_secret(f"{name} {value}"):
                probe[name] = value
            if len(probe) == _PROBED_FIELDS:
                break
    return json.dumps(probe)


def by_value(row: Any) -> Any:
    """A row with whole floats as integers, since a data frame has 1 as 1.0 when its column has a null."""
    if not isinstance(row, dict):
        return row
    return {name: int(each) if isinstance(each, float) and each.is_integer() else each for name, each in row.items()}


def _key(parts: list[Any]) -> str:
    return hashlib.sha256(_SORTED.encode(parts).encode()).hexdigest()[:32]


def decode_row(plain: Any, row_types: str | None) -> Any:
    """Restore the types in a parsed `row_json`. A value that someone has edited into another form stays as it is."""
    for within, key, from_text in _conversions(row_types):
        try:
            holder = reduce(getitem, within, plain)
            if isinstance(holder[key], str):
                holder[key] = from_text(holder[key])
        except (LookupError, TypeError, ValueError, ArithmeticError):
            continue
    return plain


@lru_cache(maxsize=256)
def _conversions(row_types: str | None) -> tuple[tuple[Path, str | int, Callable[[str], object]], ...]:
    types = json.loads(row_types or "[]")
    return tuple((tuple(path[:-1]), path[-1], _FROM_TEXT[kind]) for path, kind in types if path and kind in _FROM_TEXT)


@lru_cache(maxsize=256)
def form_of(row_types: str | None) -> tuple[Form, bool]:
    """How a row was yielded, and whether that is certain. Format 1 recorded only whether it came in a table."""
    marks = [mark for path, mark in json.loads(row_types or "[]") if not path]
    if marks and marks[-1] in get_args(Form):
        return marks[-1], True
    return "arrow" if _COLUMNAR in marks else "page", False


def _plain(value: Any, path: Path, types: list[tuple[Path, str]]) -> Any:
    if type(value) is dict:
        return {
            str(key): item if type(item) in _IN_JSON else _plain(item, (*path, str(key)), types)
            for key, item in value.items()
        }
    if type(value) in (datetime, date):  # the usual ones, spared the tests below
        types.append((path, _AS_TEXT[type(value)]))
        return str(value)
    if isinstance(value, Enum):
        return _plain(value.value, path, types)
    if (isinstance(value, float) and math.isfinite(value)) or value is None or isinstance(value, str | int):
        return value
    if is_nan(value) and not isinstance(value, float):
        return None
    if isinstance(value, BaseModel):
        value = value.model_dump(by_alias=True)
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return _plain(dict(value), path, types)
    if isinstance(value, list | tuple | set | frozenset):
        return [_plain(item, (*path, position), types) for position, item in enumerate(value)]
    if hasattr(value, "tolist") and not isinstance(value, memoryview):  # NumPy's scalars and arrays
        return _plain(value.tolist(), path, types)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _plain(dataclasses.asdict(value), path, types)
    kind, text = _as_text(value)
    types.append((path, kind))
    return text


def _as_text(value: Any) -> tuple[str, str]:
    if isinstance(value, float):
        return "float", json.dumps(value)  # NaN and Infinity are not JSON, so they go in quotes
    if isinstance(value, bytes | bytearray | memoryview):
        if has_secret(text := bytes(value).decode("latin-1")):  # in base64, it would not be found and replaced
            return "latin-1", text
        return "base64", base64.b64encode(value).decode()
    if isinstance(value, timedelta):
        return "seconds", str(value.total_seconds())
    return next((kind for cls, kind in _AS_TEXT.items() if isinstance(value, cls)), "repr"), str(value)
