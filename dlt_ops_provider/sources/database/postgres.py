"""Reads Postgres through binary COPY. A type that Arrow lacks comes as its text, which is converted or stored so."""

import selectors
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import date, datetime, timedelta
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import sqlalchemy as sa

from dlt_ops_provider.destinations.postgres import binary
from dlt_ops_provider.sources.database.columns import Column, column_for

SESSION = (
    "SET LOCAL TIME ZONE 'UTC'; SET LOCAL DateStyle = ISO; SET LOCAL IntervalStyle = postgres; "
    "SET LOCAL extra_float_digits = 3; SET LOCAL bytea_output = hex; SET LOCAL client_encoding = 'UTF8'; "
    "SET LOCAL idle_in_transaction_session_timeout = 0; "
    "SET LOCAL jit = off"  # compiling one of our queries takes longer than it saves
)
_BLOCK = 4 << 20  # about what the sockets hold, so that the server goes on sending while a block is worked on
_PAUSE = 0.002
_TYPES = {"bigint": pa.int64(), "double": pa.float64(), "date": pa.date32(), "time": pa.time64("us")}
_IN_BINARY = {
    "bool": (binary.BOOL,),
    "bigint": (binary.INT2, binary.INT4, binary.INT8),
    "double": (binary.FLOAT8,),  # a `real` is read as it prints, so that 1.1 stays 1.1
    "date": (binary.DATE,),
    "time": (binary.TIME,),
    "timestamp": (binary.TIMESTAMP, binary.TIMESTAMPTZ),
    "binary": (binary.BYTEA,),
    "text": (binary.TEXT, binary.VARCHAR, binary.BPCHAR),
}
_DAY, _DAYS_IN_400_YEARS = 86_400_000_000, 146_097
_EPOCH = datetime(2000, 1, 1)  # noqa: DTZ001
_FIRST_DAY, _LAST_DAY = ((day - _EPOCH.date()).days for day in (date.min, date.max))
_USUAL = {
    binary.DATE: (_FIRST_DAY, _LAST_DAY),
    binary.TIME: (0, _DAY - 1),
    **dict.fromkeys(_IN_BINARY["timestamp"], (_FIRST_DAY * _DAY, (_LAST_DAY + 1) * _DAY - 1)),
}
"""The least and the greatest of Postgres's numbers that Python has a date or a time for."""


def read(connection: sa.Connection, query: Any, chunk_size: int) -> Iterator[dict[str, Any]]:
    """Yield batches as dicts of columns. The connection has the settings of `SESSION`."""
    selected = list(query.selected_columns)
    kinds = [column_for(column.type, "postgresql") for column in selected]
    sent = [sa.func.to_json(c) if isinstance(k.stored, sa.ARRAY) else c for c, k in zip(selected, kinds, strict=True)]
    if connection.dialect.driver == "psycopg":
        blocks = _copy(connection, query.with_only_columns(*sent), kinds)
    else:
        blocks = _fetch(connection, query.with_only_columns(*map(_text, sent)), kinds, chunk_size)
    for block in blocks:
        yield {column.name: values for column, values in zip(selected, block, strict=True)}


def _text(column: Any) -> Any:
    """As Postgres prints it, which a cast does not give for every type."""
    if isinstance(column.type, sa.NUMERIC):
        return sa.cast(column, sa.Text)
    return sa.case((sa.func.num_nulls(column) == sa.literal_column("0"), sa.func.concat(column)))


def _fetch(connection: sa.Connection, query: Any, kinds: Sequence[Column], chunk_size: int) -> Iterator[list[Any]]:
    for page in connection.execute(query.execution_options(yield_per=chunk_size)).partitions():
        columns = zip(zip(*page, strict=True), kinds, strict=True)
        yield [typed(pa.array(values, pa.string()), kind) for values, kind in columns]


def _copy(connection: sa.Connection, query: Any, kinds: Sequence[Column]) -> Iterator[list[Any]]:
    """The types are asked for again, under the table's lock, as one may have changed since it was reflected."""
    import psycopg

    driver = connection.connection.driver_connection
    assert driver

    def statement(query: Any) -> str:
        compiled = query.compile(connection)
        return psycopg.ClientCursor(driver).mogrify(str(compiled), compiled.params)

    with driver.cursor() as cursor:
        cursor.execute(f"SELECT * FROM ({statement(query)}) AS q LIMIT 0", prepare=False)
        found = (column.type_code for column in cursor.description)
        oids = [oid if oid in _IN_BINARY.get(k.data_type, ()) else None for oid, k in zip(found, kinds, strict=True)]
        sent = (column if oid else _text(column) for column, oid in zip(query.selected_columns, oids, strict=True))
        with cursor.copy(f"COPY ({statement(query.with_only_columns(*sent))}) TO STDOUT (FORMAT binary)"):
            for rows in copy_blocks(driver.pgconn):
                yield [_next_column(rows, oid, kind) for oid, kind in zip(oids, kinds, strict=True)]


def copy_blocks(libpq: Any) -> Iterator[binary.Rows]:
    """Each message is a row. The first starts with the header, and the last ends with the trailer and has no row."""
    import psycopg

    content, sizes, header = bytearray(), list[int](), len(binary.HEADER)
    receive = libpq.get_copy_data  # psycopg's own iterator takes nearly twice as long for each row
    with selectors.DefaultSelector() as selector:
        selector.register(libpq.socket, selectors.EVENT_READ)
        while True:
            size, row = receive(1)
            if size > 0:
                content += row
                sizes.append(size)
            elif size < 0:
                break
            elif len(content) >= _BLOCK and len(sizes) > 1:  # the last message so far may be the trailer
                last = content[-sizes[-1] :]
                del content[-sizes.pop() :]
                yield binary.Rows(content, sizes, header)
                content, sizes, header = last, [len(last)], 0
            else:
                if not selector.select(0):
                    if not header:  # in a long result, waking for each 8 kB would slow the server down
                        time.sleep(_PAUSE)
                    selector.select(1)
                libpq.consume_input()
    for result in list(iter(libpq.get_result, None)):
        if result.status != psycopg.pq.ExecStatus.COMMAND_OK:
            raise psycopg.errors.error_from_result(result)
    if len(sizes) > 1:
        yield binary.Rows(content, sizes[:-1], header)


def _next_column(rows: binary.Rows, oid: int | None, kind: Column) -> Any:
    """It gives what `typed` gives for the same values as text."""
    if oid == binary.BYTEA:
        return rows.binary()
    if oid not in binary.FIXED:
        return typed(rows.binary().cast(pa.string()), kind)
    fixed = binary.FIXED[oid]
    numbers = rows.numbers(fixed)
    if oid not in _USUAL:
        return numbers.cast(_TYPES.get(kind.data_type, pa.bool_()))
    low, high = _USUAL[oid]
    is_odd = pc.or_(pc.less(numbers, low), pc.greater(numbers, high))
    epoch = pa.scalar(fixed.epoch, numbers.type)
    if not pc.any(is_odd).as_py():
        return pc.add(numbers, epoch).view(fixed.arrow)
    values = pc.add(pc.if_else(is_odd, None, numbers), epoch).view(fixed.arrow).to_pylist()
    for at in pc.indices_nonzero(is_odd).to_pylist():
        values[at] = _odd_text(numbers[at].as_py(), oid)
    return values


def _odd_text(number: int, oid: int) -> str:
    """A date or a time that Python does not have, as Postgres prints it."""
    if oid == binary.TIME:
        return "24:00:00"
    ends = np.iinfo(binary.FIXED[oid].number)
    if number in (ends.min, ends.max):
        return "infinity" if number > 0 else "-infinity"
    cycles, rest = divmod(number * _DAY if oid == binary.DATE else number, _DAYS_IN_400_YEARS * _DAY)
    moment = _EPOCH + timedelta(microseconds=rest)
    year = moment.year + 400 * cycles
    text = f"{year if year > 0 else 1 - year:04}-{moment:%m-%d}"
    if oid != binary.DATE:
        text += f" {moment:%H:%M:%S}" + f".{moment:%f}".rstrip("0").rstrip(".")
    if oid == binary.TIMESTAMPTZ:
        text += "+00"
    return text if year > 0 else f"{text} BC"


def typed(text: Any, kind: Column) -> Any:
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
