"""The shortest form of each history in which the model has found a wrong table."""

import pytest

from dlt_ops_provider.project.window import Window
from dlt_ops_provider.stages import load
from dlt_ops_provider.stages.record import Run
from dlt_ops_provider.testing.forms import FORMS, every_form
from dlt_ops_provider.testing.histories.machine import UNTIL_LOAD
from dlt_ops_provider.testing.histories.project import moment

pytestmark = pytest.mark.slow

HOLD = 'on_failure = "quarantine"\ncolumns.n.positive = true'
CURSOR, KEY = 'c=dlt.sources.incremental("at")', 'primary_key="id"'
MERGE = f'{KEY}, write_disposition="merge"'


def row(id, at=1, n=1, **rest):
    return {"id": id, "at": at, "n": n, **rest}


def test_a_merge_key_applies_after_an_upsert_and_not_once_it_is_withdrawn(shop):
    shop.source(f'{KEY}, write_disposition={{"disposition": "merge", "strategy": "upsert"}}')
    shop.run([row(1), row(2)])
    shop.source(f'{MERGE}, merge_key="at"')
    shop.run([row(3)])
    shop.source(MERGE)
    shop.run([row(4)])
    assert shop.column() == [3, 4]


@every_form
def test_an_append_that_loses_its_key_repeats_no_row_at_the_boundary(shop, form):
    for hints in (KEY, ""):
        shop.source(hints, arguments=CURSOR)
        shop.run(*form([row(1)]))
    assert shop.column() == [1]


def test_a_siblings_load_retires_nothing_while_all_rows_of_a_resource_are_held(shop):
    code = """
        scd2 = {"disposition": "merge", "strategy": "scd2"}
        hints = dict(table_name="orders", primary_key="id", write_disposition=scd2)

        @dlt.source(name="shop")
        def shop_source():
            return dlt.resource(fed(), name="orders", **hints), dlt.resource([{"id": 9}], name="stock", **hints)
    """
    shop.source(code=code, checks=HOLD)
    shop.run([row(1)])
    shop.run([row(1, n=-1)])
    assert shop.query("select id from orders where _dlt_valid_to is null order by id") == [(1,), (9,)]


def test_digits_are_numbers_against_a_replayed_row_too(shop):
    shop.source(MERGE, arguments=CURSOR, checks=HOLD)
    shop.run([row(1, "9", -1)])
    shop.configure()
    shop.run(trigger="replay")
    shop.run([row(1, "11")])
    assert shop.column('"at"') == ["11"]


def test_a_replace_becomes_a_merge_in_a_run_that_holds_all_of_its_rows(shop):
    shop.source(f'{KEY}, write_disposition="replace"', checks=HOLD)
    shop.run([row(1, lines=[1])])
    shop.run([row(1, lines=[1]), row(2, n=-1)])
    shop.source(MERGE, checks=HOLD)
    shop.run([row(2, n=-1, lines=[2])])
    shop.run([row(1, lines=[3])])
    assert (shop.column(), shop.column("value", "orders__lines")) == ([1], [3])


def test_a_row_that_was_held_with_an_integer_and_with_a_float_is_replayed_once(shop):
    shop.source(checks=HOLD)
    for amount in (1.0, 1):
        shop.run([row(1, n=-1, amount=amount)])
    shop.configure()
    shop.run(trigger="replay")
    assert (shop.column(), shop.query("select count(*) - count(replayed_at) from _dlt_rejected")) == ([1], [(0,)])


def test_a_merged_row_at_the_boundary_is_not_new_for_coming_as_a_float(shop):
    shop.source(MERGE, arguments=CURSOR)
    assert [shop.run([row(1, n=n)]).rows for n in (1, 1.0, 2)] == [1, 0, 1]


def test_a_replay_into_a_replaced_table_whose_adopted_rows_have_no_load_id(shop):
    hints = f'{KEY}, write_disposition="replace"'
    shop.source(hints, checks=HOLD)
    shop.feed(*FORMS["arrow"]([row(1)]))
    shop.run_plain_dlt(shop.function())
    shop.cli("pipeline", "adopt", "-s", "shop", "--from", "nightly", "-y")
    shop.run(*FORMS["arrow"]([row(2, n=-1)]))
    shop.configure()
    shop.run(trigger="replay")
    assert shop.column() == [1, 2]


def test_a_replay_does_not_overwrite_what_a_later_run_has_given_a_transformer(shop):
    code = f"""
        @dlt.resource({MERGE})
        def orders({CURSOR}):
            yield from fed()

        @dlt.transformer(data_from=orders, {MERGE})
        def customers(rows):
            yield [{{"id": row["customer"], "last": row["id"]}} for row in rows]

        @dlt.source(name="shop")
        def shop_source():
            return orders, customers
    """
    shop.source(code=code, checks=HOLD)
    shop.run([row(0, customer=8), row(1, 2, n=-1, customer=7), row(2, 2, n=-1, customer=8)])
    shop.run([row(3, 5, customer=7)])
    shop.configure()
    shop.run(trigger="replay")
    assert shop.query("select id, last from customers order by id") == [(7, 3), (8, 2)]


def overtake_a_window(shop, earlier, later):
    """A window reads the `earlier` rows. Before it loads, an ordinary run has loaded the `later` ones."""
    shop.feed(earlier)
    window = Window(start=moment(0), end=moment(2))
    waiting = shop.advance(*UNTIL_LOAD, run=Run(source="shop", trigger="backfill", window=window))
    shop.run(later)
    shop.advance(load.load, run=waiting)


def test_a_window_does_not_overwrite_what_was_read_after_it_with_the_same_cursor_value(shop):
    shop.source(MERGE, arguments=CURSOR)
    overtake_a_window(shop, [row(1, moment(1), n=1)], [row(1, moment(1), n=2)])
    assert shop.column("n") == [2]


def test_a_window_does_not_delete_what_was_read_after_it_under_its_merge_key(shop):
    shop.source(f'{MERGE}, merge_key="at"', arguments=CURSOR)
    overtake_a_window(shop, [row(1, moment(1))], [row(1, moment(1)), row(2, moment(1)), row(3, moment(5))])
    assert shop.column() == [1, 2, 3]


def test_a_window_does_not_supersede_what_was_quarantined_after_it_under_its_merge_key(shop):
    shop.source(f'{MERGE}, merge_key="at"', arguments=CURSOR, checks=HOLD)
    overtake_a_window(shop, [row(1, moment(1))], [row(1, moment(1)), row(2, moment(1), n=0)])
    assert (shop.column(), shop.column("state", "_dlt_rejected")) == ([1], ["open"])


def test_a_refresh_supersedes_only_what_was_quarantined_before_it_read_the_source(shop):
    shop.source(MERGE, arguments=CURSOR, checks=HOLD)
    shop.run([row(1, moment(1)), row(2, moment(1), n=0)])
    shop.feed([row(1, moment(1))])
    waiting = shop.advance(*UNTIL_LOAD, run=Run(source="shop", trigger="refresh"))
    window = Window(start=moment(0), end=moment(2))
    shop.run([row(1, moment(1)), row(3, moment(0), n=0)], trigger="backfill", window=window)
    shop.advance(load.load, run=waiting)
    states = shop.query("select row_json::json ->> 'id', state from _dlt_rejected order by 1")
    assert (shop.column(), states) == ([1], [("2", "superseded"), ("3", "open")])


def test_dedup_sort_holds_against_the_table_under_scd2(shop):
    scd2 = 'write_disposition={"disposition": "merge", "strategy": "scd2"}'
    shop.source(f'{KEY}, {scd2}, columns={{"n": {{"dedup_sort": "desc"}}}}', arguments=CURSOR)
    shop.run([row(1, n=2)])
    shop.run([row(1, n=2), row(1, n=1)])
    assert shop.query("select n from orders where _dlt_valid_to is null") == [(2,)]
    shop.run([row(1, 2, n=3)])
    assert shop.query("select n, _dlt_valid_to is null from orders order by n") == [(2, False), (3, True)]


def test_a_window_does_not_replace_the_keyless_rows_that_were_read_after_it(shop):
    shop.source('write_disposition="merge", merge_key="at"', arguments=CURSOR)
    earlier = [row(0, moment(0)), row(1, moment(1)), row(2, moment(1))]
    shop.run([row(9, moment(1))])
    overtake_a_window(shop, earlier, [row(1, moment(1)), row(3, moment(1))])
    assert shop.column() == [0, 1, 3]


def test_a_row_that_follows_another_version_at_the_boundary_is_not_transformed_twice(shop):
    code = f"""
        @dlt.resource({MERGE})
        def orders({CURSOR}):
            yield from fed()

        @dlt.transformer(data_from=orders)
        def notes(rows):
            yield [{{"n": row["n"]}} for row in rows]

        @dlt.source(name="shop")
        def shop_source():
            return orders, notes
    """
    shop.source(code=code)
    for _ in range(2):
        shop.run([row(1, n=1), row(1, n=2)])
    assert shop.column("n", "notes") == [1, 2]


def run_files(shop, checks="", **files):
    """Write these files, each with lines of `id,n`, and load the folder."""
    config = f'resources.shop = {{ primary_key = "id" }}\n[sources.shop.dlt_ops.assertions.shop]\n{checks}'
    shop.uses("dlt.sources.filesystem:read_csv", 'bucket_url = "inbox"', config)
    for name, lines in files.items():
        shop.write(f"inbox/{name}.csv", "\n".join(["id,n", *lines.split(), ""]))
    shop.run()
    return shop.query("select id, n from shop order by id")


def test_a_file_that_grows_does_not_overwrite_a_later_files_version(shop):
    run_files(shop, a="1,1", b="7,2")
    assert run_files(shop, a="1,1 7,1") == [(1, 1), (7, 2)]


def test_a_dropped_key_falls_back_to_the_latest_file_though_an_earlier_one_is_read(shop):
    run_files(shop, a="7,1", b="7,2", c="7,3 30,1")
    assert run_files(shop, a="1,1 7,1", c="30,3") == [(1, 1), (7, 2), (30, 3)]


def test_a_replayed_line_beats_an_earlier_file_that_was_read_after_it(shop):
    run_files(shop, HOLD, a="7,1", b="7,-2")
    run_files(shop, HOLD, a="7,10")
    run_files(shop)
    shop.run(trigger="replay")
    assert shop.column("n", "shop") == [-2]


def test_a_replayed_line_that_loses_to_a_later_file_is_superseded(shop):
    run_files(shop, HOLD, a="7,1", b="7,2")
    run_files(shop, HOLD, a="7,-1")
    run_files(shop)
    shop.run(trigger="replay")
    assert (shop.column("n", "shop"), shop.column("state", "_dlt_rejected")) == ([2], ["superseded"])


def test_a_line_that_was_appended_to_its_file_is_stored_once_when_that_is_rewritten(shop):
    run_files(shop, HOLD, a="1,1")
    run_files(shop, HOLD, a="1,1 2,-1")
    run_files(shop, HOLD, a="1,5 2,-1")
    assert shop.column("state", "_dlt_rejected") == ["open"]
