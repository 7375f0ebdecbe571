"""Reads Postgres through COPY. Every value comes as its text, which Arrow converts or which is stored as it is."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import sqlalchemy as sa

from dlt_ops_provider.sources.database.columns import Column, column_for

SESSION = (
    "SET LOCAL TIME ZONE 'UTC'; SET LOCAL DateStyle = ISO; SET LOCAL IntervalStyle = postgres; "
    "SET LOCAL extra_float_digits = 3; SET LOCAL bytea_output = hex; SET LOCAL client_encoding = 'UTF8'; "
    "SET LOCAL idle_in_transaction_session_timeout = 0"
)
_BLOCK, _ROWS_AT_A_LOOK = 6 << 20, 50
_TYPES = {"bigint": pa.int64(), "double": pa.float64(), "date": pa.date32(), "time": pa.time64("us")}


def read(connection: sa.Connection, query: Any, chunk_size: int) -> Iterator[dict[str, Any]]:
    """Yield batches as dicts of columns. The connection has the settings of `SESSION`."""
    selected = list(query.selected_columns)
    kinds = [column_for(column.type, "postgresql") for column in selected]
    sent = [sa.func.to_json(c) if isinstance(k.stored, sa.ARRAY) else c for c, k in zip(selected, kinds, strict=True)]
    if connection.dialect.driver == "psycopg":
        blocks = _copy(connection, query.with_only_columns(*sent))
    else:
        texts = (sa.case((sa.func.num_nulls(column) == 0, sa.func.concat(column))) for column in sent)
        pages = connection.execute(query.with_only_columns(*texts).execution_options(yield_per=chunk_size)).partitions()
        blocks = ([pa.array(column, pa.string()) for column in zip(*page, strict=True)] for page in pages)
    for block in blocks:
        yield {column.name: _typed(text, kind) for column, kind, text in zip(selected, kinds, block, strict=True)}


def _copy(connection: sa.Connection, query: Any) -> Iterator[Sequence[Any]]:
    import psycopg

    compiled, driver = query.compile(connection), connection.connection.driver_connection
    assert driver
    statement = psycopg.ClientCursor(driver).mogrify(str(compiled), compiled.params)
    with driver.cursor() as cursor, cursor.copy(f"COPY ({statement}) TO STDOUT (FORMAT csv)") as copy:
        rows, block = iter(copy), bytearray()
        while content := b"".join(islice(rows, _ROWS_AT_A_LOOK)):
            block += content
            if len(block) >= _BLOCK:
                yield _split(block, len(query.selected_columns))
                block = bytearray()
        if block:
            yield _split(block, len(query.selected_columns))


def _split(block: bytearray, width: int) -> Sequence[Any]:
    """Arrow would drop a byte-order mark from the first value, so a header goes before it."""
    names = [str(at) for at in range(width)]
    content = ",".join(names).encode() + b"\n" + block
    table = pyarrow.csv.read_csv(
        pa.py_buffer(content),
        pyarrow.csv.ReadOptions(block_size=len(content) + 1, use_threads=False),
        pyarrow.csv.ParseOptions(newlines_in_values=True, ignore_empty_lines=False),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()),
            null_values=[""],
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
        ),
    )
    return [column.combine_chunks() for column in table.columns]


def _typed(text: Any, kind: Column) -> Any:
    """An odd value, such as `infinity`, stays text among the others."""
    if kind.data_type in ("text", "json"):
        return text
    if kind.data_type == "bool":
        return pc.equal(text, "t")
    if kind.data_type == "binary":
        return pa.array([cell and bytes.fromhex(cell[2:]) for cell in text.to_pylist()], pa.binary())
    with suppress(pa.ArrowInvalid):
        return _cast(text, kind)
    odd = pc.match_substring_regex(text, r"^(-?[A-Za-z]+|.* BC|\d{5,}-.*|24:00:00)$")
    values = _cast(pc.if_else(odd, None, text), kind).to_pylist()
    return [cell if value is None else value for value, cell in zip(values, text.to_pylist(), strict=True)]


def _cast(text: Any, kind: Column) -> Any:
    if kind.data_type == "time":
        return pc.binary_join_element_wise("1970-01-01", text, " ").cast(pa.timestamp("us")).cast(_TYPES["time"])
    if kind.data_type == "timestamp":
        return text.cast(pa.timestamp("us", "UTC" if kind.stored.timezone else None))
    return text.cast(_TYPES.get(kind.data_type) or pa.decimal128(kind.stored.precision, kind.stored.scale))
