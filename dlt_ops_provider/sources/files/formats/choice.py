"""Picks the format for the reader that a source `uses`, and gives it its arguments."""

import inspect
from typing import Any

from dlt_ops_provider.dlt_bridge.resources import function_of
from dlt_ops_provider.project.user_code import split_reference
from dlt_ops_provider.sources.files.formats.delimited import Csv
from dlt_ops_provider.sources.files.formats.excel import Excel
from dlt_ops_provider.sources.files.formats.format import Format, Other, Table
from dlt_ops_provider.sources.files.formats.json_document import JsonDocument
from dlt_ops_provider.sources.files.formats.json_lines import JsonLines
from dlt_ops_provider.sources.files.formats.parquet import Parquet

_FORMATS: dict[str, type[Format]] = {"_read_csv": Csv, "_read_jsonl": JsonLines, "_read_parquet": Parquet}
_ADDED_FORMATS: dict[str, type[Format]] = {"read_json": JsonDocument, "read_excel": Excel}
"""The formats that dlt has no reader for."""


def take_format(function: Any, uses: str, arguments: dict[str, Any]) -> tuple[Format, set[str]]:
    """Return the format and the names of all its arguments. Those that are given are removed from `arguments`."""
    read, known = inspect.unwrap(function_of(function)), set(inspect.signature(function).parameters)
    kind = _FORMATS.get(read.__name__) if read.__module__.startswith("dlt.") else None
    if kind and (added := _ADDED_FORMATS.get(split_reference(uses)[1])):
        kind, known = added, set()
    if kind:
        known |= Csv.known_arguments(list(arguments)) if kind is Csv else set(kind.arguments)
    options = {key: arguments.pop(key) for key in known & arguments.keys()}
    return kind(options, Table()) if kind else Other(read, options, Table()), known
