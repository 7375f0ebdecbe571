"""A column that Arrow converts at once has the values that converting them one by one gives."""

from datetime import UTC
from decimal import Decimal

import dlt
import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from dlt_ops_provider.tables.types import ColumnType, Storage

STORAGE = Storage(dlt.destinations.duckdb().capabilities(), keeps_nul=True, limits_text=False, most_columns=9)
NUMBER_COLUMNS = st.one_of(
    st.sampled_from([{"data_type": "bigint"}, {"data_type": "bigint", "precision": 16}, {"data_type": "double"}]),
    st.builds(dict, data_type=st.just("decimal"), precision=st.sampled_from([38, 76]), scale=st.integers(0, 38)),
)
TIME_COLUMNS = st.sampled_from(
    [
        {"data_type": "timestamp"},
        {"data_type": "timestamp", "timezone": False},
        {"data_type": "timestamp", "precision": 3},
        {"data_type": "date"},
    ]
)


@st.composite
def decimals(draw):
    precision = draw(st.sampled_from([38, 76]))
    scale, digits = draw(st.integers(0, precision)), draw(st.integers(1, precision))
    number = Decimal(f"{draw(st.integers(10 ** (digits - 1), 10**digits - 1))}e-{scale}")
    return pa.array([number], (pa.decimal128 if precision == 38 else pa.decimal256)(precision, scale))


def arrays(values, kind):
    return values.map(lambda value: pa.array([value], kind))


NUMBERS = st.one_of(
    decimals(),
    arrays(st.integers(-(2**63), 2**63 - 1), pa.int64()),
    arrays(st.integers(0, 2**64 - 1), pa.uint64()),
    arrays(st.floats(allow_nan=False), pa.float64()),
)
TIME_TEXTS = st.from_regex(
    r"(0001|1969|2024|2026|9999)-(0[12]|12)-(01|29|31)"
    r"([T ](00|23|24)(:59(:(00|60)(\.[019]{1,9})?)?)?(Z|[+-](00|14)(:?30)?)?)?",
    fullmatch=True,
)
TIMES = st.one_of(
    arrays(TIME_TEXTS, pa.string()),
    arrays(st.dates(), pa.date32()),
    arrays(st.datetimes(), pa.timestamp("us")),
    arrays(st.datetimes(timezones=st.just(UTC)), pa.timestamp("us", "UTC")),
)


@settings(max_examples=600)
@given(st.one_of(st.tuples(NUMBERS, NUMBER_COLUMNS), st.tuples(TIMES, TIME_COLUMNS)))
def test_at_once_is_the_same_as_one_by_one(case):
    array, column = case
    kind, values = ColumnType(column, STORAGE), array.to_pylist()
    one_by_one = kind.of_values(values, kinds={object}).array.to_pylist()
    assert kind.of_array(array).array.to_pylist() == one_by_one
    assert kind.of_values(values).array.to_pylist() == one_by_one
    if isinstance(values[0], Decimal) and column["data_type"] == "decimal":
        assert one_by_one in (values, [None])
