"""What a dlt resource declares, read without running it."""

import inspect
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any

from dlt.common.typing import ConfigValueSentinel
from dlt.extract import DltResource, DltSource, Incremental
from dlt.extract.hints import HintsMeta
from dlt.extract.incremental import IncrementalResourceWrapper
from dlt.extract.items import TableNameMeta
from pydantic import BaseModel

FROZEN = {"tables": "evolve", "columns": "freeze", "data_type": "freeze"}
EVOLVING = {**FROZEN, "columns": "evolve"}


def all_resources(source: DltSource) -> dict[str, DltResource]:
    """A source's resources by name, including the parents of its transformers."""
    return {**{resource.name: resource for resource in source.resources.extracted}, **source.resources}


def has_table(source: DltSource, name: str) -> bool:
    """False for a resource that only feeds transformers."""
    return name in source.selected_resources or all(each.name != name for each in source.resources.extracted)


def model_of(resource: DltResource) -> type[BaseModel] | None:
    """The Pydantic model given as `columns=`."""
    model: type[BaseModel] | None = getattr(resource.validator, "original_model", None)
    return model


def cursor_of(resource: DltResource) -> Incremental[Any] | None:
    """The resource's cursor, whether it is a hint, an argument or an argument's default."""
    step = resource.incremental
    if not isinstance(step, IncrementalResourceWrapper):
        return step
    if step.incremental:
        return step.incremental
    parameter = step.get_incremental_arg(inspect.signature(resource))
    if parameter is None:
        return None
    default = parameter.default if isinstance(parameter.default, Incremental) else None
    given = (resource._explicit_args or {}).get(parameter.name)
    if isinstance(given, Incremental):
        return default.merge(given) if default else given
    if default and given is not None:
        default = default.copy()
        default.initial_value = given
    return default


def disposition_of(resource: DltResource) -> str | None:
    """`append`, `merge` or `replace`; None where it depends on the row."""
    declared: Any = resource.write_disposition
    if callable(declared):
        return None
    return str(declared["disposition"] if isinstance(declared, dict) else declared)


def key_of(resource: DltResource) -> list[str]:
    """The declared primary key; empty where there is none, or it depends on the row."""
    declared: Any = (resource._hints or {}).get("primary_key")
    if declared and not callable(declared):
        return [declared] if isinstance(declared, str) else list(declared)
    columns = resource.columns if isinstance(resource.columns, dict) else {}
    return [name for name, column in columns.items() if column.get("primary_key")]


def parent_chain(resource: DltResource) -> list[DltResource]:
    """A resource and those that feed it, nearest first."""
    return [resource, *parent_chain(resource._parent)] if resource._parent else [resource]


def parent_of(resource: DltResource) -> DltResource | None:
    return resource._parent


def function_of(resource: DltResource) -> Any:
    """The function or generator that yields a resource's rows, or its plain data."""
    return resource._pipe.gen


def code_of(step: Any) -> CodeType | None:
    """The code of the function or generator that yields a resource's rows; None for plain data."""
    step = inspect.unwrap(step)
    if isinstance(step, partial):
        return code_of(step.func)
    codes = (getattr(step, name, None) for name in ("__code__", "gi_code", "ag_code"))
    return next((code for code in codes if isinstance(code, CodeType)), None)


def open_arguments(resource: DltResource) -> list[str]:
    """The arguments that dlt may fill from config: of its function, and of the functions that feed it."""
    return [
        name
        for each in parent_chain(resource)
        if (code := code_of(function_of(each)))
        for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        if name not in (given := each._explicit_args or {}) or isinstance(given[name], ConfigValueSentinel)
    ]


def reads_database(resource: DltResource) -> bool:
    """Whether its rows come from dlt's own query of a table."""
    code = code_of(function_of(resource))
    return bool(code and Path(code.co_filename).match("dlt/sources/sql_database/*.py"))


def table_hints_of(resource: DltResource) -> dict[str, Any]:
    """The table hints that an adapter such as `bigquery_adapter` has added."""
    hints: Any = resource._hints
    return dict(hints.get("additional_table_hints") or {})


def table_name_for(resource: DltResource, item: Any, meta: object) -> str:
    """The name of an item's table, not yet normalized. A resource's naming function may raise on a bad row."""
    name: Any = resource.table_name
    if callable(name):
        return str(name(item))
    return meta.table_name if isinstance(meta, TableNameMeta) else str(name)


def take_hints(resource: DltResource, meta: object) -> object:
    """Apply the hints that come with an item, as dlt's extractor would. Returns the meta that names its table."""
    if not (isinstance(meta, HintsMeta) and meta.hints):
        return meta
    resource.merge_hints(meta.hints, meta.create_table_variant)
    return TableNameMeta(meta.hints["table_name"]) if meta.create_table_variant else meta  # type: ignore[arg-type]
