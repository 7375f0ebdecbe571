"""Frozen by default, with every change reported at the gate."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from dlt_ops_provider.errors import AssertionFailedError
from dlt_ops_provider.stages.extract import extract
from dlt_ops_provider.stages.gate import gate
from dlt_ops_provider.stages.preflight import preflight
from dlt_ops_provider.testing.forms import FORMS, every_form
from dlt_ops_provider.testing.projects import ORDER_MODEL

pytestmark = pytest.mark.slow

HOLD = 'schema = { on_failure = "quarantine" }'
COUNT_MODEL = 'class Order(pydantic.BaseModel):\n    model_config = {"extra": "forbid"}\n    id: int\n    n: int\n'
with_and_without_model = pytest.mark.parametrize("hints", ["", "columns=Order"], ids=["inferred", "model"])


@every_form
def test_a_resource_without_a_contract_runs_frozen_until_a_reason_is_given(shop, form):
    shop.source()
    shop.run(*form([{"id": 1}]))
    with pytest.raises(AssertionFailedError, match=r"column 'note' is new in 1 row.*schema_contract_evolve_reason"):
        shop.run(*form([{"id": 2, "note": "hi"}, {"id": 3}]))
    assert shop.column() == [1]
    shop.configure(config='schema_contract_evolve_reason = "the API adds fields"')
    shop.run()
    assert shop.column("note") == ["hi", None, None]


def test_a_model_that_would_drop_fields_unseen_runs_frozen_unless_exempted(shop):
    shop.source("columns=Order", before="class Order(pydantic.BaseModel):\n    id: int\n")
    with pytest.raises(AssertionFailedError, match="column 'note' is new"):
        shop.run([{"id": 1, "note": "hi"}])
    shop.configure(config='rule_exemptions = { pydantic_model_forbids_extra = "only the id matters" }')
    shop.run()
    assert shop.column() == [1]
    assert "note" not in shop.warehouse.columns("orders")


@with_and_without_model
def test_a_discard_row_contract_is_respected(shop, hints):
    contract = 'schema_contract={"columns": "discard_row", "data_type": "discard_row"}'
    shop.source(", ".join(filter(None, [hints, contract])), before=COUNT_MODEL)
    shop.run([{"id": 1, "n": 1}])
    shop.run([{"id": 2, "n": "n/a"}, {"id": 3, "n": 3, "new": 1}, {"id": 4, "n": 4}])
    assert shop.column() == [1, 4]


@with_and_without_model
@pytest.mark.parametrize("form", ["rows", "list", "pandas"])
def test_rows_of_the_wrong_type_are_held_and_no_variant_column_appears(shop, hints, form):
    shop.source(hints, before=COUNT_MODEL, checks=HOLD)
    shop.run(*FORMS[form]([{"id": id, "n": "n/a" if id in (3, 7) else id} for id in range(10)]))
    assert shop.column("n") == [0, 1, 2, 4, 5, 6, 8, 9]
    assert [row for row, _ in shop.rejected()] == [{"id": 3, "n": "n/a"}, {"id": 7, "n": "n/a"}]
    assert all(reason.startswith("column 'n'") and reason.endswith("'n/a'") for _, reason in shop.rejected())
    assert {name for name in shop.warehouse.columns("orders") if not name.startswith("_dlt")} == {"id", "n"}


@pytest.mark.parametrize("hints", ['primary_key="id"', "columns=Order"], ids=["inferred", "model"])
@pytest.mark.parametrize("form", ["list", "arrow"])
def test_one_report_names_every_change_and_the_next_clean_run_works(shop, hints, form):
    shop.source(hints, before=COUNT_MODEL)
    shop.run(*FORMS[form]([{"id": 1, "n": 1}]))
    shop.feed(*FORMS[form]([{"n": "many", "colour": "red"}, {"n": "2"}]))
    extracted = shop.advance(preflight, extract)
    with pytest.raises(AssertionFailedError) as refusal:
        shop.advance(gate, run=extracted)
    report = str(refusal.value)
    assert "column 'colour' is new in 1 row(s), such as 'red'" in report
    assert "column 'id' is missing or null in 2 row(s)" in report
    assert "column 'n' " in report
    assert "in 1 row(s), such as 'many'" in report
    assert "To accept" in report
    shop.run(*FORMS[form]([{"id": 2, "n": 2}]))
    assert shop.column() == [1, 2]


@with_and_without_model
@pytest.mark.parametrize("table", [pa.Table.from_pylist, pd.DataFrame], ids=["arrow", "pandas"])
def test_a_table_loses_only_the_rows_that_drifted(shop, hints, table):
    shop.source(hints, before=COUNT_MODEL, checks=HOLD)
    shop.run(table([{"id": 1, "n": 1}]))
    shop.run(table([{"id": 2, "n": "2", "new": None}, {"id": 3, "n": "x", "new": None}, {"id": 4, "n": "4", "new": 1}]))
    assert shop.query("select id, n from orders order by id") == [(1, 1), (2, 2)]
    assert [row["id"] for row, _ in shop.rejected()] == [3, 4]


@every_form
def test_a_number_in_quotes_is_judged_as_it_will_be_stored(shop, form):
    checks = 'on_failure = "quarantine"\nunique_columns = ["id"]\ncolumns = { n.positive = true, zip.max_length = 2 }'
    shop.source(checks=checks)

    def run(*rows):
        shop.run(*(item for row in rows for item in form([dict(zip(("id", "n", "zip"), row, strict=True))])))

    run((1, 1, "1"), ("1", 1, "1"), (2, "2", "1"))
    run((3, "3", "1"), (4, "-4", "1"), (5, 5, 5), (6, 6, 666), (7, 7, "1"))
    assert shop.query("select id, n, zip from orders order by id") == [
        (1, 1, "1"),
        (2, 2, "1"),
        (3, 3, "1"),
        (5, 5, "5"),
        (7, 7, "1"),
    ]
    assert sorted(reason for _, reason in shop.rejected()) == [
        "duplicate key id=1",
        "n=-4 is not positive",
        "zip='666' is longer than max_length 2",
    ]


@every_form
def test_a_model_fills_and_converts_every_form_alike(shop, form):
    model = """
        class Order(pydantic.BaseModel):
            model_config = {"extra": "forbid", "str_to_upper": True}
            day: date
            code: str
            channel: str = "web"
    """
    shop.source("columns=Order", before=model, arguments='c=dlt.sources.incremental("day", date(2026, 1, 2))')
    shop.run(*form([{"day": "2026-01-01", "code": "a"}, {"day": "2026-01-02", "code": "b"}]))
    assert shop.query("select day::text, code, channel from orders") == [("2026-01-02", "B", "web")]


def test_nested_changes_are_found_before_the_gate(shop):
    shop.source(checks=HOLD)
    row = {"id": 1, "buyer": {"name": "a"}, "lines": [{"n": 1}]}
    shop.run(row)
    changes = [{"buyer": {"age": 3}}, {"lines": [{"n": "x"}]}, {"lines": [{"new": 1}]}, {"tags": ["a new table"]}]
    shop.run([{**row, "id": id, **change} for id, change in enumerate(changes, 2)])
    assert shop.column() == [1, 5]
    assert [reason for _, reason in shop.rejected()] == [
        "column 'buyer__age' is new: 3",
        "column 'orders__lines.n' has changed type from bigint: 'x'",
        "column 'orders__lines.new' is new: 1",
    ]


@pytest.mark.parametrize("good", [5, "2026-01-05T00:00:00Z"])
def test_a_missing_or_malformed_cursor_is_held(shop, good):
    shop.source(arguments=f'c=dlt.sources.incremental("at", initial_value={good!r})', checks=HOLD)
    shop.run(
        [{"id": 1, "at": "soon"}, {"id": 2}, {"id": 3, "at": float("nan")}, {"id": 4, "at": good}, {"id": 5, "at": ""}]
    )
    assert shop.column() == [4]
    assert len(shop.rejected()) == 4


def test_a_row_that_is_no_object_breaks_the_model(shop):
    shop.source("columns=Order", before=ORDER_MODEL, checks=HOLD)
    shop.run([{"id": 1}, "oops"])
    assert (shop.column(), shop.rejected()[0][0]) == ([1], {"value": "oops"})


def test_nan_is_null_to_a_model(shop):
    model = "class Order(pydantic.BaseModel):\n    id: float\n    note: str | None\n"
    shop.source("columns=Order", before=model, checks=HOLD)
    shop.run([{"id": 1, "note": float("nan")}, {"id": float("nan"), "note": "a"}])
    assert shop.query("select id, note from orders") == [(1, None)]
    assert shop.rejected()[0][1] == "column 'id' is missing or null"


def test_a_model_can_loosen_its_table_but_not_retype_it(anywhere):
    def model(fields):
        hints = 'columns=Order, primary_key="id", write_disposition="merge"'
        anywhere.source(hints, before=f"Order = pydantic.create_model('Order', id=int, {fields})\n")

    model("a=int, b=int")
    anywhere.run([{"id": 1, "a": 1, "b": 1}])
    model("a=(int | None, None)")
    anywhere.run([{"id": 2}])
    assert anywhere.query("select id, a, b from orders order by id") == [(1, 1, 1), (2, None, None)]
    model("a=str")
    with pytest.raises(AssertionFailedError, match="a: incompatible with bigint, which only text would mend"):
        anywhere.run([{"id": 3, "a": "x"}])


def test_a_frame_keeps_its_other_columns_as_they_are_when_one_is_converted(shop):
    model = "class Order(pydantic.BaseModel):\n    id: int\n    kind: str\n    n: int | None\n"
    shop.source("columns=Order", before=model, arguments='c=dlt.sources.incremental("id")')
    shop.run(pd.DataFrame({"id": [1, 2], "kind": pd.Categorical(["a", "b"]), "n": [1, None]}))
    assert shop.query("select id, kind, n from orders order by id") == [(1, "a", 1), (2, "b", None)]


@pytest.mark.parametrize("hints", ["", "columns=Order"], ids=["untyped", "model"])
def test_an_integer_past_64_bits_is_held(shop, hints):
    shop.source(hints, before=ORDER_MODEL, checks='schema = { on_failure = "quarantine" }')
    shop.run([{"id": 1}, {"id": 2**70}])
    assert (shop.column(), [row for row, _ in shop.rejected()]) == ([1], [{"id": 2**70}])


@with_and_without_model
def test_values_that_would_stop_the_load_are_held_and_pandas_blanks_are_null(shop, hints):
    model = """
        from decimal import Decimal
        Order = pydantic.create_model("Order", id=int, at=(datetime | None, None), sum=(Decimal | None, None))
    """
    shop.source(hints, before=model, checks=HOLD)
    first = {"id": 1, "at": pd.Timestamp("2026-01-01"), "sum": Decimal(1)}
    shop.run(
        [
            first,
            {"id": 2, "at": pd.NaT, "sum": pd.NA},
            {"id": 3, "sum": Decimal("1e40")},
            {"id": np.int64(4), "sum": "n/a"},
        ]
    )
    assert shop.query('select id, "at" is null, sum from orders order by id') == [(1, False, 1), (2, True, None)]
    assert [row["id"] for row, _ in shop.rejected()] == [3, 4]
    assert "does not fit in decimal(38,9)" in shop.rejected()[0][1]


def test_a_validator_that_raises_costs_only_its_row(shop):
    model = """
        from typing import Annotated
        Order = pydantic.create_model("Order", id=int, code=Annotated[str, pydantic.BeforeValidator(lambda v: v[:2])])
    """
    shop.source("columns=Order", before=model, checks=HOLD)
    shop.run([{"id": 1, "code": "abc"}, {"id": 2, "code": None}, {"id": "x", "code": "a"}])
    assert shop.column("code") == ["ab"]
    assert "fails the model's validator" in {row["id"]: reason for row, reason in shop.rejected()}[2]


def test_a_nested_model_drops_no_field_unseen(shop):
    model = """
        class Address(pydantic.BaseModel):
            city: str

        class Order(pydantic.BaseModel, extra="forbid"):
            id: int
            address: Address
    """
    shop.source("columns=Order", before=model, checks=HOLD)
    shop.run([{"id": 1, "address": {"city": "Oslo"}}, {"id": 2, "address": {"city": "Oslo", "zip": "0150"}}])
    assert (shop.column(), shop.rejected()[0][1]) == ([1], "column 'address.zip' is new: '0150'")
    shop.source("columns=Order", before=model.replace("forbid", "allow"))
    assert "drop fields that Address does not declare" in shop.cli("pipeline", "validate").output


def test_a_new_column_of_whole_and_broken_numbers_holds_floats(shop):
    shop.source(checks=HOLD)
    rows = [
        {
            "id": id,
            "price": n,
            "tax": {"rate": n},
            "lines": [{"sku": "a", "parts": [{"kg": n, "name": "b"}]}],
            "ref": ref,
        }
        for id, n, ref in [(1, 10, 2**60), (2, 10.5, 1), (3, 1, 0.5)]
    ]
    shop.run(*rows)
    shop.run({**rows[1], "id": 4})
    assert shop.query("select price, tax__rate, ref from orders order by id")[:2] == [(10, 10, 2**60), (10.5, 10.5, 1)]
    assert shop.column("kg", "orders__lines__parts") == [10, 10.5, 10.5]
    assert [row["id"] for row, _ in shop.rejected()] == [3]


@pytest.mark.parametrize("paged", [True, False], ids=["a page", "single rows"])
def test_a_held_row_does_not_type_a_new_column(shop, paged):
    shop.source(checks='on_failure = "quarantine"\ncolumns.amount.min = 0')
    rows = [{"id": at, "amount": n, "lines": [{"kg": n}]} for at, n in enumerate(["n/a", 10, 10.5])]
    shop.run(*([rows] if paged else rows))
    assert shop.column("amount") == shop.column("kg", "orders__lines") == [10, 10.5]
    assert [row["amount"] for row, _ in shop.rejected()] == ["n/a"]


def test_an_empty_frame_is_no_change_of_type(shop):
    shop.source()
    shop.run(pd.DataFrame({"id": [1]}))
    shop.run(pd.DataFrame({"id": []}))
    assert shop.runs("status, records_loaded") == [("completed", 1), ("completed", 0)]


@pytest.mark.parametrize(
    ("depth", "tables"), [(0, {"orders"}), (1, {"orders", "orders__lines"})], ids=["none", "one level"]
)
def test_a_resource_nests_no_deeper_than_it_asks_to(shop, depth, tables):
    shop.source(f"max_table_nesting={depth}")
    for number in (1, 2):
        shop.run([{"id": number, "lines": [{"tags": ["a"]}]}])
    assert {name for name in shop.warehouse.tables() if name.startswith("orders")} == tables
    assert shop.column() == [1, 2]
