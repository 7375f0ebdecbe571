"""Snowflake's tables: their columns' types, how a column gets another, and how files are copied into them."""

import re
from collections.abc import Sequence
from typing import Any

from dlt.common.schema.typing import TColumnSchema
from dlt.destinations.impl.snowflake.factory import SnowflakeTypeMapper

from dlt_ops_provider.destinations.adapter import DestinationAdapter
from dlt_ops_provider.errors import SchemaError
from dlt_ops_provider.tables.changes import Change
from dlt_ops_provider.tables.types import decimal_size

_BIGINT = (19, 0)
_UNLIMITED_TEXT = 2**24
_TYPES: dict[str, TColumnSchema] = {
    "TEXT": {"data_type": "text"},
    "FLOAT": {"data_type": "double"},
    "BOOLEAN": {"data_type": "bool"},
    "BINARY": {"data_type": "binary"},
    "DATE": {"data_type": "date"},
    "TIME": {"data_type": "time"},
    "TIMESTAMP_LTZ": {"data_type": "timestamp"},
    "TIMESTAMP_TZ": {"data_type": "timestamp"},
    "TIMESTAMP_NTZ": {"data_type": "timestamp", "timezone": False},
    "VARIANT": {"data_type": "json"},
}
_TEXT_FORMATS = {"date": "YYYY-MM-DD", "time": "HH24:MI:SS.FF6", "timestamp": "YYYY-MM-DD HH24:MI:SS.FF6"}
_FILE_FORMAT = re.compile(r"FILE_FORMAT = \(TYPE = '(JSON|PARQUET)'(?!, NULL_IF)")


class TypeMapper(SnowflakeTypeMapper):
    def to_db_decimal_type(self, column: TColumnSchema) -> str:
        """NUMBER(19,0) is dlt's bigint, and would be read back as one."""
        is_taken = (column.get("precision"), column.get("scale")) == _BIGINT
        return super().to_db_decimal_type({**column, "precision": 20} if is_taken else column)


def copy_without_null_if(sql_client: Any) -> None:
    r"""dlt's COPY leaves NULL_IF at its default, which loads the text `\N` as null."""
    execute_sql = sql_client.execute_sql

    def execute(statement: str, *args: Any, **kwargs: Any) -> Any:
        if statement.startswith("COPY INTO"):
            statement = _FILE_FORMAT.sub(r"\g<0>, NULL_IF = ()", statement)
        return execute_sql(statement, *args, **kwargs)

    sql_client.execute_sql = execute


def retyping(adapter: DestinationAdapter, table: str, changes: Sequence[Change]) -> str:
    """One statement, as DDL has no transactions."""
    name, kinds = adapter.stored_table(table), {adapter.quote(c.column or ""): adapter.sql_type(c) for c in changes}
    if all(_only_grows(adapter, each) for each in changes):
        return f"ALTER TABLE {name} ALTER " + ", ".join(f"COLUMN {c} SET DATA TYPE {t}" for c, t in kinds.items())
    if change := next((each for each in changes if each.was["data_type"] == "double"), None):
        raise _refusal(change, "without losing digits")
    policies = "INFORMATION_SCHEMA.POLICY_REFERENCES(REF_ENTITY_NAME => %s, REF_ENTITY_DOMAIN => 'TABLE')"
    if adapter.execute(f"SELECT policy_name FROM TABLE({policies})", name):
        raise _refusal(changes[0], "in a table with a policy, which a copy would apply to its rows and then lose")
    ((key, is_transient),) = adapter.execute(
        "SELECT clustering_key, is_transient FROM INFORMATION_SCHEMA.TABLES "
        "WHERE table_schema = %s AND table_name = %s",
        adapter.client.sql_client.fully_qualified_dataset_name(quote=False),
        adapter.client.capabilities.casefold_identifier(table),
    )
    casts = ", ".join(
        f"CAST({_value(column, change)} AS {kind}) AS {column}"
        for (column, kind), change in zip(kinds.items(), changes, strict=True)
    )
    kind, clustering = "TRANSIENT TABLE" if is_transient == "YES" else "TABLE", f" CLUSTER BY {key}" if key else ""
    return f"CREATE OR REPLACE {kind} {name}{clustering} COPY GRANTS AS SELECT * REPLACE ({casts}) FROM {name}"


def _only_grows(adapter: DestinationAdapter, change: Change) -> bool:
    """Snowflake alters in place only the length of text, and a number's digits before the point."""
    was, to = change.was["data_type"], change.to["data_type"]
    if to == "decimal" and was in ("bigint", "decimal"):
        column: Any = change.to
        return bool(decimal_size(column, adapter.client.capabilities)[1] == change.was.get("scale", 0))
    return bool(was == to == "text")


def _value(column: str, change: Change) -> str:
    """Spelt out, as a plain cast follows the session's formats and time zone."""
    was, to = change.was["data_type"], change.to["data_type"]
    if was == "date" and to == "timestamp" and change.to.get("timezone", True):
        return f"TO_VARCHAR({column}, 'YYYY-MM-DD') || ' 00:00:00+00:00'"
    if was == "timestamp" and to == "text" and change.was.get("timezone", True):
        return f"TO_VARCHAR(CONVERT_TIMEZONE('UTC', {column}), '{_TEXT_FORMATS[was]}') || '+00'"
    if was in _TEXT_FORMATS and to == "text":
        return f"TO_VARCHAR({column}, '{_TEXT_FORMATS[was]}')"
    return f"TO_JSON({column})" if was == "json" else column


def _refusal(change: Change, why: str) -> SchemaError:
    return SchemaError(
        f"Snowflake cannot change {change.label} from {change.was['data_type']} to {change.to['data_type']} {why}. "
        "Nothing was changed. Give the field a new name"
    )


def column_type(name: str, digits: int | None, scale: int | None, length: int | None, second_digits: int | None) -> Any:
    """Without a `data_type` for a type that dlt lacks."""
    if name == "NUMBER":
        is_bigint = (digits, scale) == _BIGINT
        return {"data_type": "bigint"} if is_bigint else {"data_type": "decimal", "precision": digits, "scale": scale}
    size, usual = (length, _UNLIMITED_TEXT) if name == "TEXT" else (second_digits, 6)
    return {**_TYPES.get(name, {}), **({"precision": size} if size is not None and size < usual else {})}
