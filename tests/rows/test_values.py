"""A value is stored exactly, in a column of its own, or its row breaks the schema."""

import math
from datetime import UTC, datetime
from decimal import Decimal

import pyarrow as pa
import pytest

from dlt_ops_provider.errors import AssertionFailedError, DestinationError
from dlt_ops_provider.testing.faults import dying_before_commit
from dlt_ops_provider.testing.forms import every_form
from dlt_ops_provider.testing.projects import Workshop

HOLD = 'schema = { on_failure = "quarantine" }'
EVOLVE = 'schema_contract_evolve_reason = "the API adds fields"'
TINY = Decimal("0.000000000042")


@pytest.fixture(params=["duckdb", pytest.param("postgres", marks=pytest.mark.services)])
def sql_shop(request, tmp_path):
    return Workshop(tmp_path / "project", request.getfixturevalue(f"{request.param}_warehouse"))


def held(shop):
    return sorted(row["id"] for row, _ in shop.rejected())


def model(field):
    return f"from decimal import Decimal\nclass Order(pydantic.BaseModel):\n    id: int\n    v: {field}\n"


@every_form
def test_a_decimal_keeps_its_digits(sql_shop, form):
    sql_shop.source(checks=HOLD)
    sql_shop.run(*form([{"id": 1, "v": Decimal("1.5")}, {"id": 2, "v": TINY}]))
    sql_shop.run(*form([{"id": 3, "v": Decimal("1e-25")}]))
    assert (sql_shop.column("v"), held(sql_shop)) == ([TINY, Decimal("1.5")], [3])


def test_a_decimal_far_outside_its_column_is_held_and_not_changed(sql_shop):
    sql_shop.source('columns={"v": {"data_type": "decimal", "precision": 38, "scale": 15}}', checks=HOLD)
    numbers = ["1.5" + "0" * 60, "0e-500", "2.5e-60", "1." + "0" * 60 + "1"]
    sql_shop.run(*([{"id": id, "v": Decimal(number)}] for id, number in enumerate(numbers)))
    large = pa.array([Decimal("748541293580359809144293.60"), Decimal(7)], pa.decimal128(38, 2))
    sql_shop.run(pa.table({"id": [4, 5], "v": large}))
    assert (sql_shop.column("v"), held(sql_shop)) == ([0, Decimal("1.5"), 7], [2, 3, 4])


def test_a_models_digits_size_its_column(sql_shop):
    sql_shop.source("columns=Order", before=model("Decimal = pydantic.Field(max_digits=30, decimal_places=20)"))
    sql_shop.run({"id": 1, "v": "1"})
    sql_shop.run({"id": 2, "v": "1e-20"})
    assert sql_shop.column("v") == [Decimal("1e-20"), 1]


@every_form
def test_infinity_lands(sql_shop, form):
    sql_shop.source(checks="columns.v.not_null = true")
    sql_shop.run(*form([{"id": 1, "v": math.inf}, {"id": 2, "v": -math.inf}]))
    assert sql_shop.column("v") == [-math.inf, math.inf]


def test_each_value_that_would_change_holds_its_own_row_with_its_own_advice(sql_shop):
    sql_shop.source()
    good = {"id": 0, "text": "a", "n": 1, "x": 1.5, "at": "2026-01-01T00:00:00Z"}
    sql_shop.run(good)
    odd = [
        ("text", "cut \ud83d", "repair it with add_map"),
        ("n", 1.5, "schema accept"),
        ("n", 2**70, "widen the column"),
        ("n", "007", "convert the value"),
        ("x", 2**53 + 1, "widen the column"),
        ("at", "2026-01-01T00:00:00.000000001Z", "widen the column"),
        ("at", "0001-01-01T00:00:00+01:00", "repair it with add_map"),
        ("extra", 1, "schema_contract_evolve_reason"),
    ]
    rows = [{**good, "id": number, name: value} for number, (name, value, _) in enumerate(odd, 1)]
    for number in (0, 1, 3, 7):
        with pytest.raises(AssertionFailedError, match=odd[number][2]) as refusal:
            sql_shop.run(rows[number])
        assert ("evolve_reason" in str(refusal.value)) == (odd[number][0] == "extra")
    sql_shop.configure(HOLD)
    sql_shop.run([*rows, {**good, "id": 99}])
    assert (sql_shop.column(), held(sql_shop)) == ([0, 99], list(range(1, 9)))


def test_whatever_a_model_accepts_loads(sql_shop):
    fields = "pydantic.HttpUrl\n    n: int | float\n    x: float\n    a: int = pydantic.Field(serialization_alias='b')"
    sql_shop.source("columns=Order", before=model(fields))
    sql_shop.run({"id": 1, "v": "https://one.example/a", "n": 1, "x": 1, "a": 5})
    sql_shop.run({"id": 2, "v": "https://one.example/b", "n": 1.5, "x": "inf", "a": 6})
    assert sql_shop.query("select v, n, x, b from orders order by id") == [
        ("https://one.example/a", 1, 1, 5),
        ("https://one.example/b", 1.5, math.inf, 6),
    ]


@pytest.mark.parametrize("meeting", ["one row", "two rows", "two loads"])
def test_two_fields_never_share_a_column(shop, meeting):
    shop.source(config=EVOLVE)
    first, second = {"userId": 1, "a__b": 3, "Имя": 5, "名前": 7}, {"user_id": 2, "a": {"b": 4}, "Город": 6, "住所": 8}
    for rows in {"one row": [[first | second]], "two rows": [[first, second]], "two loads": [[first], [second]]}[
        meeting
    ]:
        shop.run(rows)
    shop.run([second | first])
    names = [name for name in shop.warehouse.columns("orders") if not name.startswith("_dlt")]
    by_column = sorted(sorted(filter(None, shop.column(shop.warehouse.quote(name)))) for name in names)
    assert by_column == [[value, value] for value in range(1, 9)]
    assert {"user_id", "imya", "gorod"} <= set(names)


def test_a_first_load_that_dies_leaves_no_types(anywhere):
    anywhere.source()
    with dying_before_commit(), pytest.raises(DestinationError):
        anywhere.run({"id": 1, "v": 1, "lines": [1]})
    anywhere.run({"id": 2, "v": "text", "lines": ["a"]})
    assert (anywhere.column("v"), anywhere.column("value", "orders__lines")) == (["text"], ["a"])
    assert not [table for table in anywhere.warehouse.tables() if table.startswith("_dlt_ops_added")]


def test_rows_are_held_against_the_table_as_it_is(sql_shop):
    sql_shop.source(checks=HOLD)
    sql_shop.run({"id": 1, "v": 1, "n": 1})
    sql_shop.query("alter table orders alter v type numeric(20, 2)")
    sql_shop.query("alter table orders alter n type smallint")
    sql_shop.run([{"id": 2, "v": Decimal("1.25"), "n": 2}, {"id": 3, "v": 1, "n": 70_000}])
    assert (sql_shop.column("v"), held(sql_shop)) == ([1, Decimal("1.25")], [3])


def test_nul_is_stored_or_its_row_is_rejected(sql_shop):
    sql_shop.source("columns={'j': {'data_type': 'json'}}", checks='schema = { on_failure = "quarantine" }')
    sql_shop.run([{"id": 1, "v": "a\0b"}, {"id": 2, "j": {"a": "\0"}}, {"id": 3, "v": "a", "j": {"a": "\\u0000"}}])
    if sql_shop.warehouse.destination == "postgres":
        assert (sql_shop.column(), sorted(held(sql_shop))) == ([3], [1, 2])
        assert "has a NUL character" in sql_shop.rejected()[0][1]
    else:
        assert sql_shop.column("v") == ["a", "a\0b", None]


@every_form
def test_a_column_check_reaches_into_lists(shop, form):
    shop.source(checks='on_failure = "quarantine"\ncolumns."lines.quantity".positive = true')
    shop.run(
        *form([{"id": n, "lines": [{"quantity": q} for q in each]} for n, each in enumerate([[1, 2], [1, -1], []])])
    )
    assert (shop.column(), held(shop)) == ([0, 2], [1])


def nested(levels):
    return {"deep": nested(levels - 1)} if levels else 1


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (
            [{"id": n, "by_id": {f"k{n}": 1}} for n in range(20_000)],
            "'by_id.k1999' would give table orders more than 2,000",
        ),
        ([{"id": n, f"k{n}": [1]} for n in range(1500)], "more than 300 nested tables"),
        ([nested(150)], "'deep.* is nested more than 100 levels"),
    ],
    ids=["columns", "tables", "depth"],
)
def test_past_a_limit_the_field_is_named_whatever_the_policy(shop, rows, message):
    shop.source(checks=HOLD)
    with pytest.raises(AssertionFailedError, match=message):
        shop.run(*rows)
    shop.run({"id": 1})
    assert shop.column() == [1]


def test_a_file_format_that_the_user_set_is_respected(sql_shop):
    sql_shop.source('file_format="insert_values"')
    at = datetime(2026, 1, 1, tzinfo=UTC)
    sql_shop.run(pa.table({"id": [1], "at": [at], "v": [math.inf], "s": ["it's"]}))
    assert sql_shop.query('select id, "at", v, s from orders') == [(1, at, math.inf, "it's")]


def test_many_single_rows_fill_several_batches(shop):
    shop.source("columns=Order", before=model("int = 0"))
    shop.run(*({"id": id} for id in range(10_500)))
    assert shop.query("select count(distinct id), count(distinct _dlt_id) from orders") == [(10_500, 10_500)]


def test_text_that_is_not_json_in_a_tables_json_column_is_held(shop):
    shop.source('columns={"v": {"data_type": "json"}}', checks=HOLD)
    shop.run(pa.table({"id": [1, 2], "v": ['{"a": true}', "{'a': True}"]}))
    assert (shop.column("v->>'a'"), held(shop)) == (["true"], [2])


def test_a_source_may_fill_the_same_array_for_each_of_its_tables(shop):
    shop.source(
        code="""
        import numpy as np
        import pyarrow as pa

        @dlt.resource
        def orders():
            ids = np.arange(150_000)
            for size in (10, 10, 150_000, 150_000):
                yield pa.table({"id": ids[:size]})
                ids += size

        @dlt.source(name="shop")
        def shop_source():
            return orders
        """
    )
    shop.run()
    assert shop.query("select count(*), count(distinct id), max(id) from orders") == [(300_020, 300_020, 300_019)]
