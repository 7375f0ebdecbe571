"""The fast route is invisible: its tables equal those that plain dlt makes of the same models and rows."""

import itertools
import json
import math
import runpy
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal

import dlt
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from dlt_ops_provider.dlt_bridge.context import dlt_context
from dlt_ops_provider.stages.extract import extract
from dlt_ops_provider.stages.gate import gate
from dlt_ops_provider.stages.ledger import ledger
from dlt_ops_provider.stages.load import load
from dlt_ops_provider.stages.preflight import preflight
from tests.harness.projects import Workshop

TYPES = """
import enum, uuid
from datetime import time
from decimal import Decimal
from typing import Annotated, Any, Literal

class Colour(enum.Enum):
    red = "red"

class Address(pydantic.BaseModel):
    since: datetime
    rent: Decimal

"""
ZONES = st.sampled_from([None, UTC, timezone(timedelta(hours=5, minutes=30))])
MOMENTS = st.datetimes(datetime(1900, 1, 1), datetime(2200, 1, 1), timezones=ZONES)  # noqa: DTZ001
NOT_FOR_CSV = ["", "\\.", "a\n\\.\nb"]
TEXT = st.sampled_from([*NOT_FOR_CSV, " ", "a,\"b\"\r\n'c'", "\\N", "NULL", "東京🙂"]) | st.text("ab'\\%", max_size=5)
# Each is a field's annotation, with any default, and its values.
FLAT = {
    "int": st.integers(-(2**63), 2**63 - 1) | st.just("7"),
    "float": st.floats(-1e300, 1e300) | st.integers(-9, 9),
    "float | None": st.sampled_from([None, math.nan, math.inf, 0.1, 5e-300]),
    "str": TEXT,
    "str | None = 'default'": st.none() | TEXT,
    "bool": st.booleans(),
    "datetime": MOMENTS | MOMENTS.map(datetime.isoformat),
    "date | None": st.none() | st.dates(),
    "time": st.times(),
    "Decimal": st.decimals(-(10**20), 10**20, places=9) | st.just(Decimal("1E+3")),
    "Colour": st.just("red"),
    "uuid.UUID": st.uuids(),
    "Literal['a', 'b']": st.sampled_from("ab"),
    "Annotated[str, pydantic.AfterValidator(str.upper)]": TEXT,
    "str | int": st.integers(0, 9) | TEXT,
    "dict[str, Any] | None": st.none() | st.dictionaries(st.sampled_from("ab"), TEXT | MOMENTS | st.integers(0, 9)),
    "list[float]": st.lists(st.floats(-9, 9), max_size=2),
    "Address": st.fixed_dictionaries({"since": MOMENTS, "rent": st.decimals(0, 9, places=2)}),
}
AWKWARD = {
    "bytes": st.binary(min_size=1, max_size=4),
    "Annotated[int, pydantic.PlainSerializer(str)]": st.integers(0, 9),
    "Any": st.integers(0, 9),
    "Decimal | None": st.just(Decimal(1) / 3),
}
FIELDS = {**FLAT, **AWKWARD}
NAMES = ["field_{}", "camelCase{}", "With Space {}"]
counter = itertools.count()


@st.composite
def cases(draw, annotations):
    """A model's source text, the resource's other hints, and two loads of rows."""
    fields = {draw(st.sampled_from(NAMES)).format(n): annotation for n, annotation in enumerate(draw(annotations))}
    lines = ["class Order(pydantic.BaseModel, extra='forbid'):", "    id: int"]
    for number, (alias, declared) in enumerate(fields.items()):
        annotation, _, default = declared.partition(" = ")
        lines.append(f"    f{number}: {annotation} = pydantic.Field({default or '...'}, alias={alias!r})")
    required = {alias: FIELDS[declared] for alias, declared in fields.items() if " = " not in declared}
    optional = {alias: FIELDS[declared] for alias, declared in fields.items() if " = " in declared}
    rows = st.lists(st.fixed_dictionaries(required, optional=optional), min_size=6, max_size=6)
    loads = [[{"id": id, **row} for id, row in enumerate(draw(rows), first)] for first in (0, 3)]
    for row in (*loads[0][:3], *loads[1][:3]):  # or on Postgres every row could have text that rules out the fast route
        row.update({key: "a" for key, value in row.items() if value in NOT_FOR_CSV})
    hints = draw(
        st.sampled_from(['write_disposition="append"', 'write_disposition="replace"', 'write_disposition="merge"'])
    )
    return "\n".join(lines) + "\n", f'columns=Order, primary_key="id", {hints}', loads


def plain_dlt(shop, dataset, rows):
    shop.feed(rows)
    source = runpy.run_path(str(shop.root / "sales/source/shop.py"))["shop_source"]
    with dlt_context(shop.root):
        folder = shop.root / f"_plain_{next(counter)}"
        pipeline = dlt.pipeline(
            "shop_pipeline", str(folder), destination=shop.warehouse.destination, dataset_name=dataset
        )
        pipeline.run(source())
        pipeline.deactivate()


def gated(shop, dataset, rows, state_home):
    """Returns the formats of the files that held the rows."""
    shop.feed(rows)
    run = shop.advance(preflight, run=shop.advance().replace(dataset=dataset))
    run = shop.advance(extract, gate, run=run)
    formats = {file.name.split(".")[3] for file in state_home.rglob("new_jobs/orders.*")}
    shop.advance(load, ledger, run=run)
    return formats


def table(shop, dataset):
    """Names, types, nullability and values. Ids and load ids are random, so only their presence counts."""
    facts = "column_name, data_type, is_nullable, numeric_precision, numeric_scale"
    where = f"table_schema = '{dataset}' and table_name = 'orders'"
    columns = shop.query(f"select {facts} from information_schema.columns where {where} order by ordinal_position")
    shown = ", ".join(f"{name} is null" if name.startswith("_dlt") else name for name, *_ in columns)
    rows = shop.query(f"select {shown} from {dataset}.orders order by id, _dlt_load_id")
    is_json = [kind == "JSON" for _, kind, *_ in columns]
    return columns, [[json.loads(v) if j and v else v for v, j in zip(row, is_json, strict=True)] for row in rows]


@pytest.mark.parametrize("destination", ["duckdb", pytest.param("postgres", marks=pytest.mark.services)])
@pytest.mark.parametrize(
    ("annotations", "examples"),
    [(st.permutations(list(FLAT)), 2), (st.lists(st.sampled_from(list(FIELDS)), min_size=3, max_size=6), 3)],
    ids=["every type", "a few"],
)
def test_both_routes_make_the_same_tables_and_carry_on_from_each_other(
    request, tmp_path, state_home, destination, annotations, examples
):
    shop = Workshop(tmp_path / "project", request.getfixturevalue(f"{destination}_warehouse"))
    formats = set()

    @settings(max_examples=examples, suppress_health_check=list(HealthCheck), phases=[Phase.generate])
    @given(cases(annotations), st.booleans())
    def compare(case, plain_first):
        model, hints, (first, second) = case
        shop.source(hints, before=TYPES + model)
        theirs, ours = (f"{shop.warehouse.dataset}_{next(counter)}" for _ in range(2))
        for rows, plain in ((first, plain_first), (second, not plain_first)):
            plain_dlt(shop, theirs, rows)
            if plain:
                plain_dlt(shop, ours, rows)
            else:
                formats.update(gated(shop, ours, rows, state_home))
            assert table(shop, ours) == table(shop, theirs)

    compare()
    assert "parquet" in formats


def test_a_file_format_that_the_user_set_is_respected(shop, state_home):
    shop.source('columns=Order, file_format="insert_values"', before="class Order(pydantic.BaseModel):\n    id: int\n")
    assert gated(shop, shop.warehouse.dataset, [{"id": 1}], state_home) == {"typed-jsonl"}
    assert shop.column() == [1]


def test_a_decimal_that_parquet_cannot_hold_is_rounded_as_dlt_would(shop):
    shop.source()
    shop.run([{"id": Decimal(1) / 3}])
    assert shop.column() == [Decimal("0.333333333")]


def test_many_single_rows_fill_several_chunks(shop):
    shop.source("columns=Order", before="class Order(pydantic.BaseModel):\n    id: int\n")
    shop.run(*({"id": id} for id in range(10_500)))
    assert shop.query("select count(distinct id), count(distinct _dlt_id) from orders") == [(10_500, 10_500)]
