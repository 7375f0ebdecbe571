"""A table changes its columns, or all of its rows, and is never dropped."""

import json
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest

from dlt_ops_provider.errors import AssertionFailedError
from dlt_ops_provider.testing.forms import Row
from dlt_ops_provider.testing.projects import Workshop
from dlt_ops_provider.testing.suite.steps import MERGE, dying, merging, noon, output

FIRST = {"id": 1, "amount": 10, "price": Decimal("1.5"), "day": date(2026, 1, 1)}
WIDER = {"id": 2, "amount": 10.5, "price": Decimal("0.123456789012"), "day": noon(2)}


def order(number: int, *lines: int) -> Row:
    return {"id": number, "lines": [{"n": n} for n in lines]}


def tables(shop: Workshop) -> tuple[list[int], list[int]]:
    return shop.column(), shop.column("n", "orders__lines")


def waiting(shop: Workshop) -> dict[str, str]:
    return {each["column"]: each["kind"] for each in json.loads(output(shop, "schema", "diff", "-s", "shop", "--json"))}


class ChangeTests:
    def test_a_model_that_gains_a_field_adds_its_column(self, shop: Workshop) -> None:
        model = 'class Order(pydantic.BaseModel):\n    model_config = {"extra": "forbid"}\n    id: int\n'
        hints = f"columns=Order, {MERGE}"
        shop.source(hints, before=model)
        with merging(shop):
            shop.run([{"id": 1}])
            shop.source(hints, before=model + "    placed: datetime\n")
            shop.run([{"id": 2, "placed": "2026-01-01T00:00:00Z"}])
            shop.run()
            placed = shop.select("orders", id="bigint", placed="timestamp")
            assert placed == [(1, None), (2, datetime(2026, 1, 1, tzinfo=UTC))]

    def test_a_frozen_source_lists_its_changes_and_takes_them_once_accepted(self, shop: Workshop) -> None:
        shop.source()
        shop.run(FIRST)
        second = (WIDER if shop.warehouse.retypes else FIRST | {"id": 2}) | {"note": "new"}
        wider = ["orders.amount", "orders.price", "orders.day"] if shop.warehouse.retypes else []
        with pytest.raises(AssertionFailedError, match=r"dlt-ops schema accept -s shop$") as refusal:
            shop.run(second)
        if wider:
            line = "\n  orders.amount: wider type, from bigint to double; 1 row(s), such as 10.5\n"
            assert line in str(refusal.value)
        assert waiting(shop) == dict.fromkeys(wider, "wider") | {"orders.note": "new_column"}

        assert shop.cli("schema", "accept", "-s", "shop").exit_code == 1  # no answer is a no
        assert f"Accepted {len(wider) + 1} change(s)" in output(shop, "schema", "accept", "-s", "shop", "-y")
        assert waiting(shop) == {}
        shop.run()
        types = {"id": "bigint", "amount": "double", "price": "decimal", "day": "timestamp" if wider else "date"}
        first = FIRST | {"day": datetime(2026, 1, 1, tzinfo=UTC)} if wider else FIRST
        assert shop.select("orders", **types, note="text") == [(*first.values(), None), tuple(second.values())]
        outcomes = shop.query("select outcome from _dlt_ops_checks where check_name = 'schema_change'")
        assert (outcomes.count(("accepted",)), outcomes.count(("changed",))) == (len(wider) + 1, 0)

    @pytest.mark.parametrize("hints", ["primary_key='id'", MERGE], ids=["append", "merge"])
    def test_a_full_refresh_swaps_rows_children_and_cursor(self, shop: Workshop, hints: str) -> None:
        shop.source(hints, arguments="c=dlt.sources.incremental('id')", checks="columns.id.positive = true")
        with merging(shop, hints == MERGE):
            shop.run(order(1, 1), order(5, 5))
            with pytest.raises(AssertionFailedError):
                shop.run(order(-1), trigger="refresh")
            with dying():
                shop.run(order(2, 2), trigger="refresh")
            assert (shop.run(order(2), order(5, 5)).rows, tables(shop)) == (0, ([1, 5], [1, 5]))
            shop.feed(order(2))
            output(shop, "pipeline", "run", "-s", "shop", "--full-refresh", "-y")
            assert tables(shop) == ([2], [])
            shop.run(order(2), order(3, 3))
            assert tables(shop) == ([2, 3], [3])
