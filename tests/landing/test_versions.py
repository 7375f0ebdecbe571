"""A table has the newest version of each row, whichever kind of run brings it."""

import pytest

from dlt_ops_provider.errors import StaleRunError
from dlt_ops_provider.stages.extract import extract
from dlt_ops_provider.stages.gate import gate
from dlt_ops_provider.stages.load import load
from dlt_ops_provider.stages.preflight import preflight
from dlt_ops_provider.stages.record import Run
from dlt_ops_provider.testing.forms import every_form
from dlt_ops_provider.testing.suite.steps import MERGE, days, noon

CURSOR = "c=dlt.sources.incremental('t')"
NO_NEGATIVE = 'columns.v = { non_negative = true, on_failure = "quarantine" }'
QUARANTINE_NEW = 'schema = { on_failure = "quarantine" }'
FEEDING = """
@dlt.resource(name="orders", {hints})
def orders({arguments}):
    yield from fed()

@dlt.transformer(data_from=orders, {fed_hints})
def details(page):
    yield [{{"id": row["id"], "v": row.get("v")}} for row in page]

@dlt.source(name="shop", {source})
def shop_source():
    return orders, details
"""


def feeding(hints="", arguments="", fed_hints="", source=""):
    return FEEDING.format(hints=hints, arguments=arguments, fed_hints=fed_hints, source=source)


def states(shop):
    return shop.column("state", "_dlt_rejected")


def test_a_replay_that_a_backfill_has_overtaken_loads_nothing(each):
    each.source(MERGE, arguments=CURSOR, checks=NO_NEGATIVE)
    each.run([{"id": 1, "t": noon(5), "v": -1}, {"id": 2, "t": noon(6), "v": 1}])
    each.configure()
    replay = each.advance(preflight, extract, gate, run=Run(source="shop", trigger="replay"))
    each.run([{"id": 1, "t": noon(9), "v": 5}], window=days(8, 10))
    with pytest.raises(StaleRunError, match="a backfill has loaded since this replay began"):
        each.advance(load, run=replay)
    assert (each.run(trigger="replay").replayed, each.column("v"), states(each)) == (0, [1, 5], ["superseded"])


@pytest.mark.parametrize(("values", "state", "left"), [((-1, 5), "superseded", 5), ((5, -1), "replayed", -1)])
def test_without_a_cursor_the_later_row_of_one_load_is_the_newer(each, values, state, left):
    each.source(MERGE, checks=NO_NEGATIVE)
    each.run([{"id": 1, "v": v} for v in values])
    each.configure()
    each.run(trigger="replay")
    assert (each.column("v"), states(each)) == ([left], [state])


@pytest.mark.parametrize(("order", "kept"), [("desc", [2, 3]), ("asc", [1, 2])])
def test_dedup_sort_counts_against_the_table(each, order, kept):
    each.source(f"{MERGE}, columns={{'n': {{'dedup_sort': {order!r}}}}}")
    each.run([{"id": 1, "n": 2}, {"id": 2, "n": 2}])
    run = each.run([{"id": 1, "n": 1}, {"id": 2, "n": 3}])
    assert (each.column("n"), run.rows, run.skipped) == (kept, 1, 1)


def test_dedup_sort_counts_in_a_replay(each):
    each.source(f"{MERGE}, columns={{'n': {{'dedup_sort': 'desc'}}}}", checks=NO_NEGATIVE)
    each.run([{"id": 1, "n": 1, "v": 1}, {"id": 2, "n": 9, "v": -2}])
    each.run([{"id": 1, "n": 0, "v": -1}, {"id": 2, "n": 8, "v": 2}])
    each.configure()
    each.run(trigger="replay")
    assert each.query("select id, v from orders order by id") == [(1, 1), (2, -2)]


def test_a_row_dated_far_ahead_does_not_outlast_its_correction(shop):
    shop.source(MERGE, arguments=CURSOR, checks=NO_NEGATIVE)
    shop.run([{"id": 1, "t": noon(1).replace(year=2206), "v": -1}])
    shop.run([{"id": 1, "t": noon(1), "v": 1}])
    assert states(shop) == ["superseded"]


@every_form
def test_a_key_at_the_boundary_is_known_as_it_is_stored(shop, form):
    shop.source("primary_key='id'", arguments=CURSOR)
    assert [shop.run(*form([{"id": id, "t": noon(5)}])).rows for id in (1, 1.0, 1)] == [1, 0, 0]
    assert shop.column() == [1]


def test_equal_rows_without_a_key_are_counted(each):
    each.source(arguments="c=dlt.sources.incremental('t', lag=60)")
    flat, nested = {"t": noon(1), "v": 1}, {"t": noon(1), "v": 1, "lines": [1]}
    assert [each.run([flat] * times).rows for times in (2, 2, 3)] == [2, 0, 1]
    assert [each.run([flat] * 3 + [nested] * times).rows for times in (2, 2, 3)] == [2, 0, 1]
    assert (len(each.column("v")), len(each.column("value", "orders__lines"))) == (6, 3)


def test_a_backfill_ahead_of_the_cursor_updates_a_transformers_table(shop):
    shop.source(code=feeding(MERGE, CURSOR, MERGE))
    shop.run([{"id": 7, "t": noon(1), "v": 1}])
    shop.run([{"id": 7, "t": noon(20), "v": 3}], window=days(19, 21))
    shop.run([{"id": 7, "t": noon(10), "v": 2}], window=days(9, 11))
    assert shop.column("v") == shop.column("v", "details") == [3]


def test_unique_compares_a_feeding_resources_keys_by_its_hints(shop):
    hints = "selected=False, columns={'id': {'data_type': 'bigint'}}"
    shop.source(code=feeding(hints), checks="unique_columns = { value = ['id'], on_failure = 'quarantine' }")
    shop.run([{"id": 1}, {"id": "1"}])
    assert shop.column(table="details") == [1]


def test_a_row_that_the_sources_contract_discards_feeds_no_transformer(shop):
    shop.source(code=feeding(source="schema_contract={'columns': 'discard_row'}"))
    shop.run([{"id": 1}])
    shop.run([{"id": 2}, {"id": 3, "surprise": 1}])
    assert shop.column() == shop.column(table="details") == [1, 2]


LATEST = """
@dlt.resource(name="orders", primary_key="id", write_disposition="merge")
def orders(c=dlt.sources.incremental("t")):
    yield from fed()

@dlt.transformer(data_from=orders, primary_key="buyer", write_disposition="merge", parallelized={parallel})
def latest(page, meta=None):
    assert meta is None
    for row in page:
        made = {{"buyer": row["buyer"], "id": row["id"]}}
        yield dlt.mark.with_table_name(made, "latest") if row["buyer"] % 2 else made

@dlt.source(name="shop")
def shop_source():
    return orders, latest
"""


@pytest.mark.parametrize("parallel", [False, True])
def test_what_a_transformer_makes_of_a_replayed_row_is_as_old_as_that_row(shop, parallel):
    def orders(first, day, v, *buyers):
        return [{"id": first + buyer, "t": noon(day), "v": v, "buyer": buyer} for buyer in buyers]

    shop.source(code=LATEST.format(parallel=parallel), checks=NO_NEGATIVE)
    shop.run(orders(10, 5, -1, 1, 2, 3, 6))
    shop.run(orders(20, 6, 1, 1, 2, 3, 4, 5))
    shop.run(orders(30, 7, -1, 3, 6))
    shop.run(orders(40, 1, -1, 4, 6, 7), window=days(1, 2))
    shop.run(orders(50, 20, -1, 5), window=days(19, 21))
    shop.configure()
    assert shop.run(trigger="replay").replayed == 10
    assert shop.query("select id from latest order by buyer") == [(21,), (22,), (33,), (24,), (55,), (36,), (47,)]


def test_a_first_load_of_delete_markers_does_not_freeze_the_schema(shop):
    shop.source(f"{MERGE}, columns={{'gone': {{'data_type': 'bool', 'hard_delete': True}}}}", checks=QUARANTINE_NEW)
    for rows in ([{"id": 1, "gone": True}], [{"id": 2, "gone": True}], [{"id": 3, "v": 1}], [{"id": 4, "new": 1}]):
        shop.run(rows)
    assert (shop.query("select id, v from orders"), states(shop)) == ([(3, 1)], ["open"])


def test_a_window_that_rejects_all_rows_does_not_forget_a_table_that_has_loaded_since(shop):
    shop.source("primary_key='id'", arguments=CURSOR, checks=NO_NEGATIVE)
    shop.feed([{"id": 1, "t": noon(1), "v": -1}])
    window = shop.advance(preflight, extract, gate, run=Run(source="shop", window=days(1, 2)))
    shop.run([{"id": 2, "t": noon(5), "v": 1}])
    shop.advance(load, run=window)
    shop.source("primary_key='id'", arguments="c=dlt.sources.incremental('id')")
    shop.run([{"id": 2, "t": noon(5), "v": 1}])
    assert shop.column() == [2]


@pytest.mark.parametrize("values", [(-1, -1.0), (-1.0, -1)])
def test_a_row_without_a_key_is_known_at_the_boundary_whether_its_number_is_a_float(shop, values):
    shop.source(arguments=CURSOR)
    shop.run([{"t": noon(1), "v": values[0]}])
    shop.configure(NO_NEGATIVE)
    assert (shop.run([{"t": noon(1), "v": values[1]}]).extracted, shop.column("v")) == (0, [-1])
