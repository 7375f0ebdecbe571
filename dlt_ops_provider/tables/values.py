"""Single values: their plain form, and what a column of each of dlt's types makes of them without changing them."""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import date, datetime, time
from decimal import Decimal
from enum import Enum, StrEnum
from typing import Any

from dlt.common import json
from dlt.common.data_types import TDataType, coerce_value, py_type_to_sc_type
from dlt.common.time import ensure_datetime
from pydantic import BaseModel
from pydantic_core import PydanticSerializationError, to_json, to_jsonable_python

PLAIN = frozenset({type(None), str, int, float, bool, bytes, Decimal, datetime, date, time, dict, list})

_NUMBER = re.compile(r"\s*[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,4})?\s*", re.ASCII | re.IGNORECASE)
_CODE = re.compile(r"\s*(0\d|\+\d{7})")
_FINER_THAN_MICROSECONDS = re.compile(r"[.,]\d{6}0*[1-9]")
_WHOLE_IN_A_DOUBLE = 2**53


class Cause(StrEnum):
    """Why a row breaks the schema. Each has its own advice."""

    NEW_COLUMN = "new_column"
    NEW_TABLE = "new_table"
    MISSING = "missing"
    TYPE = "type"
    SIZE = "size"
    UNSTORABLE = "unstorable"
    MODEL = "model"
    CURSOR = "cursor"
    UNREADABLE = "unreadable"
    LIMIT = "limit"


class ConversionError(ValueError):
    """A value that does not fit its column exactly. `problem` finishes a sentence about it, and does not quote it."""

    def __init__(self, cause: Cause, problem: str) -> None:
        self.cause, self.problem = cause, problem


def is_nan(value: object) -> bool:
    """Whether a value is a null in disguise: NaN, or pandas' NaT or NA."""
    if isinstance(value, Decimal):
        return value.is_nan()
    if isinstance(value, float | datetime):
        return value != value
    return type(value).__name__ == "NAType"


def plain(value: Any) -> Any:
    """A value as one of the types that dlt knows, one level deep. What has no such form is returned as it is."""
    if is_nan(value):
        return None
    if type(value) in PLAIN:
        return value
    if isinstance(value, Enum):
        return plain(value.value)
    if isinstance(value, BaseModel):
        return plain(value.model_dump(by_alias=True))
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "_asdict"):
        return dict(value._asdict())
    if isinstance(value, list | tuple | set | frozenset):
        return list(value)
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if type(value).__name__ == "datetime64":  # at nanoseconds, `tolist` gives a number
        if value != value:
            return None
        return str(value) if isinstance(value.tolist(), int) else value.tolist()
    if hasattr(value, "tolist"):  # NumPy's scalars and arrays
        return plain(value.tolist())
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int | float | bytes | Decimal | date | time):
        return value
    if hasattr(value, "get_secret_value"):
        return plain(value.get_secret_value())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    with suppress(PydanticSerializationError):  # UUIDs, URLs, paths, addresses and durations
        return to_jsonable_python(value)
    return value


def type_of(value: Any) -> TDataType:
    try:
        return py_type_to_sc_type(type(value))
    except TypeError:
        raise ConversionError(Cause.UNSTORABLE, f"is of type {type(value).__name__}, which no column stores") from None


def convert(value: Any, to: TDataType, *, declared: bool) -> Any:
    """A plain value as dlt converts it, where that loses nothing. A `declared` number may be written as `007`."""
    found = type_of(value)
    changed = ConversionError(Cause.TYPE, f"has changed type from {to}")
    if to == "json" or (to == "text" and found == "json"):
        return value if found == "text" and is_json(value) else _json_text(value)
    if found == "text" and to in _NUMBERS and (not _NUMBER.fullmatch(value) or (_CODE.match(value) and not declared)):
        raise changed
    if to in _NUMBERS and found in (*_NUMBERS, "text"):
        return _NUMBERS[to](value)
    try:
        stored = coerce_value(to, found, value)
        lossy = found != to and to in _LOSES and _LOSES[to](value)
    except (ValueError, TypeError, SyntaxError, ArithmeticError, OSError):
        raise changed from None
    if lossy or getattr(value, "nanosecond", False):
        raise changed if to in ("bool", "binary") else ConversionError(Cause.SIZE, f"would be rounded in a {to} column")
    return stored


def loses_digits(value: Any, to: TDataType) -> bool:
    """Whether a `double` or a `timestamp` would take a value only by rounding it."""
    if to == "timestamp":
        return _has_nanoseconds(value)
    try:
        if isinstance(value, int | str | Decimal):
            convert(value, to, declared=True)
    except ConversionError as failure:
        return failure.cause == Cause.SIZE
    return False


def _decimal(value: Any) -> Decimal:
    return Decimal(repr(float(value)) if isinstance(value, float) else value)


def _integer(value: Any) -> int:
    number = Decimal(value)  # a large float prints with other digits than it has
    if not number.is_finite() or number.adjusted() > 40:
        raise ConversionError(Cause.SIZE, "does not fit in 64 bits")
    if number != number.to_integral_value():
        raise ConversionError(Cause.SIZE, "would be rounded in a bigint column")
    return int(number)


def _double(value: Any) -> float:
    if isinstance(value, float):
        return float(value)
    number = _decimal(value)
    digits = len("".join(map(str, number.as_tuple().digits)).strip("0")) or 1
    stored = float(number)
    too_long = isinstance(value, int) and abs(value) > _WHOLE_IN_A_DOUBLE
    if too_long or (number.is_finite() and Decimal(f"{stored:.{digits - 1}e}") != number):
        raise ConversionError(Cause.SIZE, "would lose digits in a column of floats")
    return stored


def _has_nanoseconds(value: Any) -> bool:
    return isinstance(value, str) and bool(_FINER_THAN_MICROSECONDS.search(value))


_NUMBERS: dict[str, Callable[[Any], Any]] = {
    "bigint": _integer,
    "double": _double,
    "decimal": _decimal,
    "wei": _decimal,
}
_LOSES: dict[str, Callable[[Any], bool]] = {
    "bool": lambda value: not isinstance(value, str) and value not in (0, 1),
    "binary": lambda value: not isinstance(value, str),
    "date": lambda value: ensure_datetime(value).time() != time() or _has_nanoseconds(value),
    "timestamp": _has_nanoseconds,
    "time": _has_nanoseconds,
}


def is_json(text: str) -> bool:
    with suppress(ValueError):
        json.loads(text)
        return True
    return False


def _json_text(value: Any) -> str:
    """JSON has no infinity, for which dlt would write null. It becomes the text "Infinity"."""
    with suppress(TypeError):
        text = json.dumps(value)
        if "null" not in text or not _has_infinity(value):
            return text
    try:
        return to_json(value, inf_nan_mode="strings", bytes_mode="base64", fallback=_known).decode()
    except (ValueError, TypeError):
        raise ConversionError(Cause.UNSTORABLE, "cannot be written as JSON") from None


def _has_infinity(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_has_infinity, value.values() if isinstance(value, dict) else value))
    return isinstance(value, float) and math.isinf(value)


def _known(value: Any) -> Any:
    if (known := plain(value)) is value:
        raise TypeError(type(value).__name__)
    return known
