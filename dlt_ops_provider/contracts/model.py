"""The Pydantic model that a contract gives a resource that has none."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from decimal import Decimal
from typing import Annotated, Any, Literal, cast
from uuid import UUID

from dlt.extract import DltResource
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, create_model, model_validator
from pydantic_core import PydanticCustomError

from dlt_ops_provider.contracts.shape import Column, Shape
from dlt_ops_provider.dlt_bridge.resources import cursor_of, key_of
from dlt_ops_provider.rows.pipe.model import FROM_CONTRACT
from dlt_ops_provider.tables.names import plain
from dlt_ops_provider.tables.types import PYTHON_TYPES
from dlt_ops_provider.tables.values import loses_digits


def apply(resource: DltResource, shape: Shape, title: str, *, evolves: bool) -> None:
    """Give a resource the contract's columns as its model."""
    # dlt finds the cursor and the key in the row by name, so those keep the spelling that the resource gave them.
    cursor = getattr(cursor_of(resource), "cursor_path", "")
    own_names = (*key_of(resource), cursor)
    in_code = {plain(name): name for name in own_names if name and not set(name) & set(".$[")}
    columns = {in_code.get(name, name): column for name, column in shape.columns.items()}
    # `required` is a not_null check, which reports by column and can quarantine, so the model lets nulls through.
    optional = {name: column.model_copy(update={"required": False}) for name, column in columns.items()}
    model: Any = _model(title, optional, "allow" if evolves else "forbid")
    model.dlt_config = {FROM_CONTRACT: True}
    resource.apply_hints(columns=model)
    hints = cast(dict[str, dict[str, Any]], resource.columns)
    for name, column in columns.items():
        if column.type == "json":
            hints[name] = {**hints.get(name, {}), "name": name, "data_type": "json"}
        if name in hints:
            hints[name]["nullable"] = not column.required
            if digits := column.type == "decimal" and re.fullmatch(r"(\d+),(\d+)", next(iter(column.sizes), "")):
                hints[name] = {"precision": min(int(digits[1]), 38), "scale": min(int(digits[2]), 38), **hints[name]}


def _model(title: str, columns: Mapping[str, Column], extra: Literal["allow", "forbid"]) -> type[BaseModel]:
    fields: dict[str, Any] = {
        f"field_{position}": (_annotation(name, column), Field(... if column.required else None, alias=name))
        for position, (name, column) in enumerate(columns.items())
    }
    rename: Any = model_validator(mode="before")(staticmethod(_key_renamer(columns)))
    return create_model(title, __config__=ConfigDict(extra=extra), __validators__={"rename": rename}, **fields)


def _annotation(name: str, column: Column) -> Any:
    kind: Any = PYTHON_TYPES.get(column.type)
    if column.type == "text":
        kind = Annotated[str, BeforeValidator(lambda value: str(value) if isinstance(value, UUID) else value)]
    elif column.type == "object":
        kind = _model(name, column.fields, "allow") if column.fields else dict[str, Any]
    elif column.type in ("double", "timestamp"):
        kind = Annotated[kind, BeforeValidator(_no_boolean), BeforeValidator(_kept_as(column.type))]
    elif column.type in ("bigint", "decimal"):
        kind = Annotated[kind, BeforeValidator(_no_boolean)]
    elif column.type in ("date", "time"):
        kind = Annotated[kind, BeforeValidator(_no_number)]
    elif column.type == "array":
        kind = list[_annotation(name, column.item) if column.item else Any]  # type: ignore[misc]
    elif column.type == "table":  # untyped, which leaves dlt to make a nested table of it
        return Annotated[Any, AfterValidator(_a_list)]
    elif kind is None:
        return Annotated[Any, AfterValidator(_present)] if column.required else Any
    return kind if column.required else kind | None


def _no_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise PydanticCustomError("boolean", "should not be a boolean")
    return value


def _kept_as(data_type: Any) -> Callable[[Any], Any]:
    """Pydantic would drop a long number's last digits or a time's nanoseconds, and take `20260101` for seconds."""

    def require_kept(value: Any) -> Any:
        if data_type == "timestamp" and isinstance(value, str) and len(value) == 8 and value.isdigit():
            raise PydanticCustomError("digits", "could be a date or a number of seconds")
        if loses_digits(value, data_type):
            raise PydanticCustomError("rounded", "would be rounded")
        return value

    return require_kept


def _no_number(value: Any) -> object:
    """Pydantic would read a number, even one in quotes, as seconds."""
    try:
        Decimal(value)
    except (TypeError, ValueError, ArithmeticError):
        return value
    raise PydanticCustomError("number", "should not be a number")


def _a_list(value: object) -> object:
    if value is not None and not isinstance(value, list):
        raise ValueError("should be a list")
    return value


def _present(value: object) -> object:
    if value is None:
        raise ValueError("is null")
    return value


def _key_renamer(names: Collection[str]) -> Callable[[Any], Any]:
    """A contract names the table's columns: `order_id` takes a row's `orderId`, and `buyer__id` its `buyer.id`."""
    known, by_plain = frozenset(names), {plain(name): name for name in names}
    parents = {name[:at] for name in by_plain for at in range(len(name)) if name.startswith("__", at)}

    def entries(row: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for key, value in row.items():
            path = prefix + plain(str(key))
            if path in parents and path not in by_plain and (value is None or isinstance(value, Mapping)):
                yield from entries(value or {}, f"{path}__")
            else:
                yield by_plain.get(path, path if prefix else key), value

    def rename(row: Any) -> Any:
        if not isinstance(row, Mapping) or known.issuperset(row):
            return row
        pairs = list(entries(row, ""))
        if len(renamed := dict(pairs)) < len(pairs):
            raise ValueError("two of its keys name the same column")
        return renamed

    return rename
