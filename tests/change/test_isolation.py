"""With `isolate_resources`, one resource's trouble stays its own."""

import json

import pytest

from dlt_ops_provider.errors import AssertionFailedError, IsolatedError, SourceError, VerificationError

ISOLATE = "isolate_resources = true"
CHECKS = """
columns.id = { positive = true }
columns.v = { positive = true, on_failure = "quarantine" }
"""
SOURCE = """
@dlt.resource(primary_key="id", {hints})
def orders(c=dlt.sources.incremental("id")):
    {body}


@dlt.transformer(data_from=orders)
def notes(row):
    yield {{"id": row["id"]}}


@dlt.resource(primary_key="id")
def stock(c=dlt.sources.incremental("id")):
    {stock}
    yield {{"id": (c.start_value or 0) + 1}}


@dlt.source(name="shop")
def shop_source():
    return orders, notes, stock
"""


def write(shop, body="yield from fed()", hints="", stock="", config="", checks=CHECKS):
    shop.source(code=SOURCE.format(body=body, hints=hints, stock=stock), config=f"{ISOLATE}\n{config}", checks=checks)


def tables(shop):
    return [shop.column(table=name) for name in ("orders", "notes", "stock")]


@pytest.mark.parametrize("trouble", [{"id": 3, "v": 1, "new": 1}, RuntimeError("down")], ids=["gate", "extract"])
def test_the_others_land_with_their_cursors_and_the_run_fails(anywhere, trouble):
    write(anywhere)
    anywhere.run({"id": 1, "v": 1})
    rows = [{"id": 2, "v": 1, "lines": [1]}, {"id": 9, "v": -1}]
    with pytest.raises(IsolatedError, match=r"(?s)orders, notes failed; the other 1 .*notes is tied to orders"):
        anywhere.run(*rows, trouble)
    assert (tables(anywhere), anywhere.rejected()) == ([[1], [1], [1, 2]], [])
    assert "orders__lines" not in anywhere.warehouse.tables()
    counts = "status, state, records_extracted, records_loaded, records_rejected, records_by_resource"
    assert anywhere.runs(counts)[-1] == ("failed", "partial", 1, 1, 0, '{"stock": 1}')
    anywhere.run(*rows)
    assert tables(anywhere) == [[1, 2], [1, 2], [1, 2, 3]]


@pytest.mark.parametrize(
    ("body", "hints"),
    [("raise RuntimeError('down')", ""), ("yield {'id': 1, 'v': 1}; 1 / 0", "parallelized=True")],
    ids=["a plain function", "in a thread"],
)
def test_status_is_right_for_each_resource(shop, body, hints):
    write(shop, body, hints)
    with pytest.raises(IsolatedError, match="resource 'orders' failed"):
        shop.run()
    assert (tables(shop), shop.checks()["extract"]) == ([[], [], [1]], ("fail", None))
    for resource, expected in (("stock", ("completed", 1)), ("orders", ("failed", 0))):
        [run] = json.loads(shop.cli("pipeline", "status", "-s", "shop", "-r", resource, "--json").output)[0]["runs"]
        assert (run["status"], run["records_loaded"]) == expected


def test_an_error_that_a_resource_catches_itself_is_none(shop):
    inner = "dlt.resource((1 / n for n in [0]), name='inner')"
    write(shop, f"try: list({inner})\n    except Exception: yield {{'id': 1, 'v': 1}}")
    shop.run()
    assert tables(shop) == [[1], [1], [1]]


@pytest.mark.parametrize(
    "tie",
    [
        {"hints": "table_name='stock'"},
        {"config": 'assertions.stock.columns.id.relationships = "orders.id"'},
        {"stock": "dlt.current.source_state()['page'] = 2"},
    ],
    ids=["a table", "a relationship", "shared state"],
)
def test_tied_resources_fall_together(shop, tie):
    write(shop, checks="", **tie | {"config": f"{tie.get('config', '')}\nassertions.orders.columns.id.positive = true"})
    with pytest.raises(AssertionFailedError):
        shop.run({"id": -1})
    with pytest.raises((SourceError, AssertionFailedError), match="down"):
        shop.run(RuntimeError("down"))
    assert tables(shop) == [[], [], []]


@pytest.mark.parametrize(
    ("most", "error", "state"), [(9, IsolatedError, "partial"), (0, VerificationError, "unverified")]
)
def test_those_that_land_are_verified(shop, most, error, state):
    check = f'assertions.stock.sql = [{{ name = "few", query = "select count(*) from stock where id > {most}" }}]'
    write(shop, config=check)
    with pytest.raises(error):
        shop.run({"id": -1, "v": 1})
    [(found, summary)] = shop.runs("state, error_summary")
    assert (found, "orders, notes failed" in summary, tables(shop)) == (state, True, [[], [], [1]])


def test_a_resource_that_fails_in_a_refresh_keeps_its_rows_and_its_cursor(shop):
    write(shop)
    shop.run({"id": 5, "v": 1})
    shop.run()
    with pytest.raises(IsolatedError):
        shop.run({"id": -1, "v": 1}, trigger="refresh")
    shop.run({"id": 4, "v": 1}, {"id": 5, "v": 1})
    assert tables(shop) == [[5], [5], [1, 2]]
