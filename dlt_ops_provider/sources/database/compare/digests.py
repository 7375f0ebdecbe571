"""The SQL that sums a table by buckets of its keys, with each value as the text that all these engines give it.

Sums only spare the reading of rows that are equal. Where two engines spell a value differently, its bucket differs,
and its rows are read and found to be equal. So a spelling may be wrong, but must never hide a part of a value.
"""

from collections.abc import Sequence
from typing import NamedTuple

DIALECTS = ("postgres", "duckdb", "mysql")
NATIVE = "postgres on both sides"
"""A dialect for Postgres 14 or later, which hashes a row without making text of it, in a third of the time."""
_SEPARATOR = "'\x1f'"
_MOST_ARGUMENTS = 90  # Postgres takes 100
_NUMBER = {
    "postgres": "('x' || substr(md5({}), 1, 15))::bit(60)::bigint",
    "duckdb": "('0x' || substr(md5({}), 1, 15))::bigint",
    "mysql": "CAST(conv(substr(md5({}), 1, 15), 16, 10) AS signed)",
}
_MYSQL_TIME = "trim(TRAILING '.' FROM trim(TRAILING '0' FROM date_format({}, '%Y-%m-%d %H:%i:%s.%f')))"
_TEXT = {
    "postgres": {
        "array": "to_json({})",
        "bool": "{}::int",
        "timestamptz": "{} AT TIME ZONE 'UTC'",
        "binary": "encode({}, 'hex')",
    },
    "duckdb": {
        "bool": "{}::int",
        "timestamptz": "make_timestamp(epoch_us({}))",
        "binary": "lower(hex({}))",
        "double": "CASE WHEN abs({0}) < 1e15 AND {0} = trunc({0}) THEN {0}::bigint::text ELSE {0}::text END",
    },
    "mysql": {
        "bigint": "{} + 0",
        "double": "{} + 0e0",
        "timestamp": _MYSQL_TIME,
        "timestamptz": _MYSQL_TIME,
        "binary": "lower(hex({}))",
        **dict.fromkeys(("text", "json"), "convert({} USING utf8mb4)"),
    },
}
# Postgres's hashes leave out the sign of a decimal, and fold the two halves of a big integer into one.
_NATIVE = {
    "bigint": "{0}::bigint, {0}::bigint >> 32",
    "text": '{0} COLLATE "C"',
    "array": "to_jsonb({0})::text",
    **dict.fromkeys(("decimal", "wei", "json"), "{0}::text"),
}


class Value(NamedTuple):
    """A column in SQL, and its dlt type, `timestamptz` or `array`."""

    sql: str
    data_type: str


def bucket(dialect: str, key: Sequence[Value], buckets: int) -> str:
    if len(key) == 1 and key[0].data_type == "bigint":
        return f"mod({key[0].sql}, {buckets})"
    return bucket_of(number(dialect, key), buckets)


def bucket_of(hashed: str, buckets: int) -> str:
    return f"abs(mod({hashed}, {buckets}))"


def digest(dialect: str, row: Sequence[Value]) -> str:
    return f"sum({number(dialect, row)})"


def number(dialect: str, values: Sequence[Value]) -> str:
    """The SQL for a row's hash. `concat_ws` leaves out a null, so text and bytes also say whether they are null."""
    if dialect == NATIVE:
        fields = ", ".join(_NATIVE.get(data_type, "{0}").format(sql) for sql, data_type in values)
        # The hash of a row is linear in those of its fields, so a sum would not show that two rows had swapped a value.
        return f"hashint8extended(hash_record_extended(ROW({fields}), 0), 0)"
    parts = []
    for sql, data_type in values:
        parts.append(_TEXT[dialect].get(data_type, "{}").format(sql))
        if data_type in ("text", "binary"):
            parts.append(f"CASE WHEN {sql} IS NULL THEN 'n' ELSE 'v' END")
        parts.append(_SEPARATOR)
    return _NUMBER[dialect].format(_joined(parts))


def _joined(parts: Sequence[str]) -> str:
    if len(parts) > _MOST_ARGUMENTS:
        return _joined([_joined(parts[at : at + _MOST_ARGUMENTS]) for at in range(0, len(parts), _MOST_ARGUMENTS)])
    return f"concat_ws('', {', '.join(parts)})"
