"""The one type table: a dlt column in Python and in Arrow, and which values fit it exactly."""

import re
import struct
from collections.abc import Callable, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time
from decimal import Context, Decimal, Inexact, InvalidOperation
from itertools import repeat
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from dlt.common import json
from dlt.common.data_types import TDataType
from dlt.common.destination import DestinationCapabilitiesContext
from dlt.common.destination.capabilities import adjust_column_schema_to_capabilities
from dlt.common.libs.pyarrow import get_column_type_from_py_arrow, get_py_arrow_datatype
from dlt.common.schema.typing import TColumnSchema
from dlt.common.time import get_context_timezone_name, normalize_timezone

from dlt_ops_provider.tables.nested import NESTED, grown, is_kept, nested_type
from dlt_ops_provider.tables.values import Cause, ConversionError, convert, is_json, plain

PYTHON_TYPES: dict[str | None, type] = {
    "text": str,
    "binary": bytes,
    "bigint": int,
    "double": float,
    "decimal": Decimal,
    "wei": Decimal,
    "bool": bool,
    "date": date,
    "timestamp": datetime,
    "time": time,
}
TYPE_HINTS = ("data_type", "precision", "scale", "timezone", NESTED)
"""The keys of a dlt column that make up its type."""
SINGLE = 24
"""The precision of a `double` column that the destination keeps in 32 bits."""

# By column type, the other types whose safe cast in Arrow gives what `values.convert` gives.
_CASTS: dict[str, tuple[str, ...]] = {"double": ("bigint",), "bigint": ("double",), "wei": ("decimal",)}
_ARROW_REFUSES = (pa.ArrowException, ArithmeticError, ValueError, TypeError)
_NUL_IN_JSON = re.compile(r"(?<!\\)(?:\\\\)*\\u0000")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_YEARS = (datetime.min.replace(tzinfo=UTC), datetime.max.replace(tzinfo=UTC))


@dataclass(frozen=True)
class Storage:
    """What a destination can store."""

    capabilities: DestinationCapabilitiesContext
    keeps_nul: bool
    limits_text: bool
    """Whether the precision of a text column limits its length there."""
    most_columns: int
    alters: bool = False
    """Whether a column can be given another type."""
    has_adapter: bool = False
    """Whether a change can wait for `schema accept`."""
    inexact: Callable[[Any, TColumnSchema], Callable[[Any], bool] | None] = lambda table, column: None
    """For a column under a top-level table, a test for the values that it would change."""


@dataclass
class Converted:
    """A column's values as they will be stored. Everything but `array` is by position, and usually empty."""

    array: Any
    """Null where a value does not fit."""
    failures: dict[int, ConversionError] = field(default_factory=dict)
    coerced_values: dict[int, Any] = field(default_factory=dict)
    """The values that read differently now, as 12 for "12"."""


class ColumnType:
    """Arrow converts a whole column where it is sure to be exact. Any other column goes value by value."""

    def __init__(self, column: TColumnSchema, storage: Storage, *, declared: bool = False, root: Any = None) -> None:
        """`root` is the top-level table, where it is known."""
        assert column["data_type"]
        self.data_type: TDataType = column["data_type"]
        self.arrow = get_py_arrow_datatype(column, storage.capabilities, get_context_timezone_name())
        self._storage, self._declared, self._precision = storage, declared, column.get("precision")
        self._longest = self._precision if self.data_type == "text" and storage.limits_text else None
        self._is_inexact = storage.inexact(root or {}, column)
        self._in_utc = get_context_timezone_name() == "UTC"

    def of_values(self, values: Sequence[Any], kinds: Set[type] | None = None) -> Converted:
        """Convert plain values. `kinds` are their types besides None, if the caller knows them."""
        if kinds is None:
            kinds = set(map(type, values)) - {type(None)}
        with suppress(*_ARROW_REFUSES):
            if (array := self._at_once(values, kinds)) is not None and self._is_storable(array):
                return Converted(array)
        converted, stored = Converted(None), []
        for position, value in enumerate(values):
            try:
                stored.append(None if value is None else self._one(value, position, converted))
            except ConversionError as failure:
                converted.failures[position] = failure.with_traceback(None)
                stored.append(None)
        converted.array = pa.array(stored, self.arrow)
        return converted

    def of_array(self, array: Any) -> Converted:
        with suppress(*_ARROW_REFUSES):
            if (cast := self._cast(array)) is not None and self._is_storable(cast):
                return Converted(cast)
        # A table has JSON as its text. Other text is no JSON string there, but such as the repr of a dict.
        is_json_text = self.data_type == "json" and arrow_column(array.type).get("data_type") == "text"
        with suppress(*_ARROW_REFUSES):
            if is_json_text and (converted := self._of_json(array)):
                return converted
        values = list(map(plain, to_values(array)))
        broken = set()
        if is_json_text:
            broken = {at for at, text in enumerate(values) if text is not None and not is_json(text)}
            values = [None if at in broken else value for at, value in enumerate(values)]
        converted = self.of_values(values)
        converted.failures |= dict.fromkeys(broken, ConversionError(Cause.TYPE, "holds text that is not JSON"))
        return converted

    def _of_json(self, texts: Any) -> Converted | None:
        """Convert JSON texts at once, or raise if one is not JSON. None if they must be checked one by one."""
        if pa.types.is_nested(self.arrow) or self._is_inexact or pc.any(pc.match_substring(texts, "\\u0000")).as_py():
            return None
        parsed = {at: json.loads(text) for at, text in enumerate(texts.to_pylist()) if text is not None}
        return Converted(texts.cast(self.arrow), coerced_values=parsed)

    def _at_once(self, values: Sequence[Any], kinds: Set[type]) -> Any:
        if kinds == {str} and self.data_type in ("timestamp", "date"):
            return self._cast(pa.array(values, pa.string()))
        if self.data_type == "timestamp":
            exact = self._in_utc and not any(hasattr(kind, "nanosecond") for kind in kinds)
            all_times = all(issubclass(kind, datetime) for kind in kinds)
            return _instants(values).cast(self.arrow) if exact and all_times else None
        # Arrow would take a datetime for a date, True for 1, and a time without its zone.
        native = {int, float} if self.data_type == "double" else {PYTHON_TYPES.get(self.data_type)} - {time}
        if not kinds <= native:
            return None
        return pa.array(_scaled(values, self.arrow) if Decimal in kinds else values, self.arrow)

    def _cast(self, array: Any) -> Any:
        found = arrow_column(array.type).get("data_type")
        if pa.types.is_null(array.type):
            return pa.nulls(len(array), self.arrow)
        if self.data_type == "json":
            return array.cast(self.arrow) if pa.types.is_nested(self.arrow) and array.type == self.arrow else None
        if self.data_type == "timestamp" and found in ("timestamp", "text") and self._in_utc:
            with suppress(pa.ArrowInvalid):  # Arrow reads text with an offset, or text without
                return array.cast(pa.timestamp(self.arrow.unit, "UTC")).cast(self.arrow)
            return array.cast(pa.timestamp(self.arrow.unit)).cast(self.arrow)
        alike = found == self.data_type != "timestamp" or found in _CASTS.get(self.data_type, ())
        return cast_exactly(array, self.arrow) if alike or (found, self.data_type) == ("text", "date") else None

    def _is_storable(self, array: Any) -> bool:
        """Whether the destination stores exactly all the values that Arrow has accepted."""
        is_inexact = None if pa.types.is_nested(array.type) else self._is_inexact
        if is_inexact and any(map(is_inexact, array.drop_null().unique().to_pylist())):
            return False
        if self.data_type == "text":
            too_long = self._longest and (pc.max(pc.utf8_length(array)).as_py() or 0) > self._longest
            return not (too_long or (not self._storage.keeps_nul and _has_nul(array)))
        if self.data_type in ("timestamp", "date"):
            for end in pc.min_max(array).values():
                moment = end.cast(pa.timestamp("us", "UTC")) if self.data_type == "timestamp" else end
                moment.as_py()  # raises outside the years 1 to 9999
        return not (self.data_type == "double" and self._precision == SINGLE)

    def _one(self, value: Any, position: int, converted: Converted) -> Any:
        stored = convert(value, self.data_type, declared=self._declared)
        if pa.types.is_nested(self.arrow):
            return self._in_nested(value)
        stored = self._text(stored) if isinstance(stored, str) else self._sized(stored)
        if self._is_inexact and self._is_inexact(stored):
            raise ConversionError(Cause.UNSTORABLE, "would not be stored exactly by this destination")
        if self.data_type == "json":
            if isinstance(value, str):
                converted.coerced_values[position] = json.loads(stored)
        elif self.data_type not in ("timestamp", "date", "time") and (type(stored), stored) != (type(value), value):
            converted.coerced_values[position] = stored
        return stored

    def _text(self, text: str) -> str:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise ConversionError(Cause.UNSTORABLE, "holds half of a character, such as a cut emoji") from None
        has_nul = _NUL_IN_JSON.search(text) if self.data_type == "json" else "\0" in text
        if has_nul and not self._storage.keeps_nul:
            raise ConversionError(Cause.UNSTORABLE, "has a NUL character, which this destination cannot store")
        if self._longest and len(text) > self._longest:
            raise ConversionError(Cause.SIZE, f"is longer than its column's {self._longest} characters")
        return text

    def _sized(self, value: Any) -> Any:
        if isinstance(value, datetime | time):
            if value.microsecond % 10 ** max(0, 6 - (6 if self._precision is None else self._precision)):
                raise ConversionError(Cause.SIZE, f"would be rounded to {self._precision} digit(s) of a second")
            if isinstance(value, time) and value.utcoffset():
                raise ConversionError(Cause.TYPE, "has a zone, which a time column does not keep")
        if isinstance(value, datetime):
            with suppress(OverflowError):
                if _YEARS[0] <= normalize_timezone(value, True) <= _YEARS[1]:
                    return self._in_arrow(normalize_timezone(value, bool(self.arrow.tz)))
            raise ConversionError(Cause.UNSTORABLE, "lies outside the years 1 to 9999")
        if isinstance(value, float) and self._precision == SINGLE and not _is_single(value):
            raise ConversionError(Cause.SIZE, "would lose digits in a column of 32-bit floats")
        return self._in_arrow(value)

    def _in_nested(self, value: Any) -> Any:
        with suppress(*_ARROW_REFUSES, KeyError):
            if is_kept(value, pa.scalar(value, self.arrow).as_py(maps_as_pydicts="strict")):
                return value
        raise ConversionError(Cause.SIZE, f"does not fit in {self.arrow}")

    def _in_arrow(self, value: Any) -> Any:
        try:
            if isinstance(value, Decimal):
                [value] = _scaled([value], self.arrow)
            pa.scalar(value, self.arrow)
        except _ARROW_REFUSES:
            size = str(self.arrow)
            if pa.types.is_decimal(self.arrow):
                size = f"decimal({self.arrow.precision},{self.arrow.scale})"
            elif pa.types.is_integer(self.arrow):
                size = f"{self.arrow.bit_width} bits"
            raise ConversionError(Cause.SIZE, f"does not fit in {size}") from None
        return value


def arrow_column(kind: Any, capabilities: DestinationCapabilitiesContext | None = None) -> TColumnSchema:
    """The column that dlt makes of an Arrow type; without a `data_type` where it makes none."""
    column: Any = {}
    with suppress(Exception):  # dlt has an error of its own for each kind of type that it lacks
        column = get_column_type_from_py_arrow(kind)
    if NESTED in column and "struct<>" in str(kind):
        del column[NESTED]  # Parquet has no struct without fields
    if pa.types.is_unsigned_integer(kind) and column.pop("precision", 64) < 32:
        column["precision"] = 2 * kind.bit_width  # dlt's integers all have a sign
    return adjust_column_schema_to_capabilities(column, capabilities) if capabilities else column


def cast_exactly(array: Any, to: Any) -> Any:
    """Arrow's safe cast, which by itself lets some decimals overflow as it gives them more places."""
    cast = array.cast(to)
    if pa.types.is_decimal(array.type) and array.type != to and not cast.cast(array.type).equals(array):
        raise pa.ArrowInvalid(f"a value does not fit in {to}")
    return cast


def is_text_type(kind: Any) -> bool:
    """Whether an Arrow type is a string of either size."""
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def to_values(array: Any) -> list[Any]:
    """An Arrow column in Python. A time that does not fit Python's types comes as its text."""
    with suppress(OverflowError, ValueError):
        return list(array.to_pylist(maps_as_pydicts="strict") if pa.types.is_nested(array.type) else array.to_pylist())
    return list(map(_to_value, array))


def can_store(column: TColumnSchema, other: TColumnSchema, capabilities: DestinationCapabilitiesContext) -> bool:
    """Whether every value of the other column fits this column unchanged."""
    (kind, *sizes), (other_kind, *other_sizes) = (_extent(each, capabilities) for each in (column, other))
    if grown(column, nested_type(other)):
        return False
    return kind == other_kind and all(ours >= theirs for ours, theirs in zip(sizes, other_sizes, strict=True))


def decimal_size(column: TColumnSchema, capabilities: DestinationCapabilitiesContext) -> tuple[int, int]:
    """A decimal column's digits before the point, and after it."""
    arrow = get_py_arrow_datatype(column, capabilities, "UTC")
    return arrow.precision - arrow.scale, arrow.scale


def _extent(column: TColumnSchema, capabilities: DestinationCapabilitiesContext) -> tuple[Any, ...]:
    kind, precision = column.get("data_type"), column.get("precision")
    if kind in ("decimal", "wei"):
        return "decimal", *decimal_size(column, capabilities)
    usual = {"bigint": 64, "timestamp": 6, "time": 6}.get(kind or "", float("inf"))
    return kind, usual if precision is None else min(precision, usual)


def _scaled(numbers: Sequence[Decimal | None], to: Any) -> list[Decimal | None]:
    """Give decimals the places of an Arrow type, or raise. Arrow makes 0 of one that has far too many."""
    quantize, step = Context(to.precision, traps=[Inexact, InvalidOperation]).quantize, Decimal(f"1e{-to.scale}")
    return [None if number is None else quantize(number, step) for number in numbers]


def _to_value(scalar: Any) -> Any:
    with suppress(OverflowError, ValueError):
        return scalar.as_py()
    with suppress(pa.ArrowException):
        return scalar.cast(pa.string()).as_py()
    return repr(getattr(scalar, "value", scalar.type))


def _instants(times: Sequence[Any]) -> Any:
    with suppress(TypeError):  # unless one is null or has no zone, this is three times as quick as Arrow's own way
        since_epoch = pa.array(list(map(datetime.__sub__, times, repeat(_EPOCH))), pa.duration("us"))
        return since_epoch.view(pa.timestamp("us", "UTC"))
    return pa.array(times, pa.timestamp("us", "UTC"))


def _has_nul(array: Any) -> bool:
    chunks = getattr(array, "chunks", [array])
    return any(b"\0" in chunk.buffers()[2].to_pybytes() for chunk in chunks if chunk.buffers()[2])


def _is_single(value: float) -> bool:
    with suppress(OverflowError):
        (stored,) = struct.unpack("f", struct.pack("f", value))
        return bool(stored == value or float(f"{stored:.6g}") == value)
    return False
