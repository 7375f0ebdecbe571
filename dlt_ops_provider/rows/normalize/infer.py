"""The type of a column that nothing declares, from the values that first fill it."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, cast

import pyarrow as pa
import pyarrow.compute as pc
from dlt.common.destination.capabilities import adjust_column_schema_to_capabilities
from dlt.common.schema.typing import TColumnSchema

from dlt_ops_provider.dlt_bridge.schema import detected_type
from dlt_ops_provider.rows.normalize.table_schema import TableSchema
from dlt_ops_provider.rows.normalize.unnest import Field
from dlt_ops_provider.tables.changes import Type, type_of_column, widened, wider_types
from dlt_ops_provider.tables.nested import NESTED, grown
from dlt_ops_provider.tables.types import ColumnType, Converted, arrow_column, cast_exactly, to_values
from dlt_ops_provider.tables.values import Cause, ConversionError, plain, type_of

_DECIMALS: list[TColumnSchema] = [{"data_type": "decimal"}, {"data_type": "decimal", "precision": 38, "scale": 18}]


@dataclass
class Guess:
    """An inferred type, and the wider ones that may replace it. JSON writes 10.0 as 10, so a guess can be wrong."""

    column: TColumnSchema
    wider: list[TColumnSchema] = field(default_factory=list)


def guess(table_schema: TableSchema, name: str, found: Field, samples: Iterable[Any], *, detects: bool) -> Guess:
    """Infer a type as dlt would, from the first of `samples`. With `detects`, ISO text is taken for a time."""
    schema, capabilities = table_schema.dataset.schema, table_schema.dataset.storage.capabilities
    if declared := table_schema.declared.get(name, {}).get("data_type"):
        return Guess({**table_schema.declared[name], "data_type": declared})
    column: TColumnSchema = {} if found.kinds is not None else arrow_column(found.values.type, capabilities)
    if detects and column.get("data_type") == "text":
        column["data_type"] = natural_type(table_schema, pc.first(found.values).as_py() or "", detects=True)  # type: ignore[typeddict-item]
    elif not column:
        values = map(plain, to_values(found.values)) if found.kinds is None else samples
        kinds = (natural_type(table_schema, value, detects=detects) for value in values if value is not None)
        data_type: Any = schema.get_preferred_type(name) or next(filter(None, kinds), "text")
        column = adjust_column_schema_to_capabilities({"data_type": data_type}, capabilities)
    if found.required:
        column["nullable"] = False
    wider: dict[Any, list[TColumnSchema]] = {
        "bigint": [{"data_type": "bigint"}, {"data_type": "double"}, *_DECIMALS],
        "decimal": _DECIMALS,
        "timestamp": [{"data_type": "text"}] if found.kinds == {str} else [],
    }
    return Guess(column, wider.get(column["data_type"], []))


def natural_type(table_schema: TableSchema, value: Any, *, detects: bool) -> str | None:
    with suppress(ConversionError):
        return (detects and detected_type(table_schema.dataset.schema, value)) or type_of(value)
    return None


def widen_guess(
    table_schema: TableSchema, current: Guess, found: Field, converted: Converted
) -> tuple[Guess, Converted]:
    """The current guess, or a wider type that suits the values and that more of them fit."""
    best = current, converted
    if not any(failure.cause == Cause.SIZE for failure in converted.failures.values()):
        return best
    for column in _natural(current, found):
        tried = convert(ColumnType(column, table_schema.dataset.storage), found)
        if tried.failures.keys() < converted.failures.keys() and len(tried.failures) < len(best[1].failures):
            best = Guess(column, [each for each in current.wider if each["data_type"] == column["data_type"]]), tried
    return best


def outgrown(table_schema: TableSchema, name: str, found: Field, converted: Converted) -> tuple[Type, Converted] | None:
    """A wider type for an existing column that fits more of the values, with the values converted to it."""
    storage, hint = table_schema.dataset.storage, type_of_column(table_schema.declared.get(name, {}))
    now, values = type_of_column(table_schema.columns[name]), values_of(found)
    odd = [values[at] for at, failure in converted.failures.items() if failure.cause == Cause.SIZE]
    candidates: Iterable[Type] = wider_types(now, odd, storage.capabilities) if odd else ()
    if NESTED in now and NESTED not in hint:
        candidates = _with_more_fields(now, found)
    if hint:  # what is declared is enforced
        is_sized = "precision" in hint or hint["data_type"] != now["data_type"]
        alike = (each for each in candidates if each["data_type"] == now["data_type"])
        candidates = filter(None, [widened(now, hint, storage.capabilities)]) if is_sized else alike
    best = None
    for candidate in candidates:
        tried = convert(ColumnType(cast(TColumnSchema, candidate), storage), found)
        is_better = len(tried.failures) < len((best[1] if best else converted).failures)
        if is_better and tried.failures.keys() < converted.failures.keys() and table_schema.can_widen(name, candidate):
            best = candidate, tried
    return best


def values_of(found: Field) -> list[Any]:
    return list(map(plain, to_values(found.values)) if found.kinds is None else found.values)


def still_wider(table_schema: TableSchema, wider: list[TColumnSchema], written: Any) -> list[TColumnSchema]:
    """The types in `wider` that also fit the written values, whose files may have to be cast later."""
    if pa.types.is_integer(written.type):  # a type that takes both ends takes all between them
        written = pa.array(pc.min_max(written).as_py().values(), written.type)

    def takes(column: TColumnSchema) -> bool:
        with suppress(pa.ArrowException):
            cast_exactly(written, ColumnType(column, table_schema.dataset.storage).arrow)
            return column["data_type"] != "text"  # a time's own text is gone
        return False

    return list(filter(takes, wider))


def convert(kind: ColumnType, found: Field) -> Converted:
    return kind.of_array(found.values) if found.kinds is None else kind.of_values(found.values, found.kinds)


def _natural(current: Guess, found: Field) -> Iterator[TColumnSchema]:
    kinds = found.kinds or set()
    natural = {"bigint", "text"} | {name for kind, name in ((float, "double"), (Decimal, "decimal")) if kind in kinds}
    if found.kinds is None:
        natural.add(arrow_column(found.values.type).get("data_type") or "")
    yield from (column for column in current.wider if column["data_type"] in natural)
    yield from cast(list[TColumnSchema], _with_more_fields(type_of_column(current.column), found))


def _with_more_fields(kind: Type, found: Field) -> list[Type]:
    with suppress(pa.ArrowException):
        if NESTED in kind:
            other = found.values.type if found.kinds is None else pa.infer_type(found.values)
            return list(filter(None, [grown(kind, other)]))
    return []
