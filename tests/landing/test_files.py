"""A file's rows are known by their file and line, wherever the file moves."""

import dlt
import pytest

from dlt_ops_provider.errors import SourceError

pytestmark = pytest.mark.slow

NO_NEGATIVE = 'assertions.shop.columns.v = { non_negative = true, on_failure = "quarantine" }\n'
KEYED = "resources.shop.primary_key = 'id'\n"


def reads(shop, config=""):
    shop.uses("dlt.sources.filesystem:read_csv", 'bucket_url = "in"', config)


def deliver(shop, **files):
    for name, lines in files.items():
        shop.write(f"in/{name}.csv", "\n".join(["id,v", *lines.split(), ""]))
    return shop.run()


def move(shop, name, to):
    (shop.root / f"in/{name}.csv").rename(shop.root / f"in/{to}.csv")


def rows(shop):
    return shop.query("select id, v from shop order by id, v")


def test_a_renamed_file_is_the_same_file_and_its_old_name_is_free(shop):
    reads(shop)
    deliver(shop, a="1,1")
    move(shop, "a", "done")
    assert shop.run().rows == 0
    deliver(shop, a="2,2")
    deliver(shop, done="1,3")
    assert rows(shop) == [(1, 3), (2, 2)]


def test_rotated_files_are_the_same_files(shop):
    reads(shop)
    deliver(shop, log="2,2", log1="1,1")
    move(shop, "log1", "log2")
    move(shop, "log", "log1")
    assert deliver(shop, log="3,3").rows == 1
    assert (shop.run().rows, rows(shop)) == (0, [(1, 1), (2, 2), (3, 3)])


@pytest.mark.parametrize("has_successor", [False, True])
def test_a_file_that_grows_and_is_then_rotated_adds_only_its_new_lines(shop, has_successor):
    reads(shop)
    deliver(shop, log="1,1")
    shop.write("in/log.csv", "id,v\n1,1\n2,2\n")
    move(shop, "log", "log.1")
    assert deliver(shop, **({"log": "3,3"} if has_successor else {})).rows == 1 + has_successor
    assert (shop.run().rows, rows(shop)) == (0, [(1, 1), (2, 2), (3, 3)][: 2 + has_successor])


def test_a_rotation_that_overwrites_the_oldest_log_keeps_its_rows_and_the_newest_version(shop):
    reads(shop, KEYED)
    deliver(shop, log="0,1 1,1")
    for day in (2, 3, 4):
        with (shop.root / "in/log.csv").open("a") as log:
            log.write(f"0,{day - 1}\n" if day % 2 else "")
        move(shop, "log", "log.1")
        deliver(shop, log=f"0,{day} {day},{day}")
    reads(shop, KEYED + 'resources.shop.confirmed_rows = { "log.csv" = 1 }')
    deliver(shop, log="0,5")
    assert rows(shop) == [(0, 5), (1, 1), (2, 2), (3, 3)]


def test_files_that_swap_names_are_the_same_files(shop):
    reads(shop, KEYED)
    deliver(shop, a="1,1", b="1,22")
    for name, to in ("ac", "ba", "cb"):
        move(shop, name, to)
    assert (shop.run().rows, shop.run().rows, rows(shop)) == (0, 0, [(1, 22)])


def test_a_file_whose_rows_were_all_quarantined_is_read_once_and_keeps_its_place(shop):
    reads(shop, KEYED + NO_NEGATIVE)
    deliver(shop, b="1,-1")
    assert deliver(shop, a="1,-2").extracted == 1
    reads(shop, KEYED)
    shop.run(trigger="replay")
    assert rows(shop) == [(1, -2)]


def test_the_files_of_a_table_that_was_dropped_are_read_again_in_their_order(shop):
    reads(shop, KEYED)
    deliver(shop, b="1,1")
    deliver(shop, a="1,2")
    shop.query("drop table shop")
    shop.run()
    assert rows(shop) == [(1, 2)]


def test_equal_lines_of_several_files_and_of_a_grown_one_are_all_replayed(shop):
    reads(shop, NO_NEGATIVE)
    deliver(shop, a="1,-1 2,2")
    deliver(shop, b="1,-1")
    deliver(shop, a="1,-1 2,2 1,-1")
    reads(shop)
    shop.run(trigger="replay")
    assert rows(shop) == [(1, -1)] * 3 + [(2, 2)]


def test_a_rejected_line_is_stored_once_however_its_file_changes(shop):
    reads(shop, NO_NEGATIVE + 'assertions.shop.schema.on_failure = "quarantine"')
    for lines in ("1,1", "1,1 2,-2 3,3,x", "0,0 1,5 2,-2 3,3,x"):
        deliver(shop, a=lines)
    assert shop.query("select state, times_rejected from _dlt_rejected") == [("open", 2)] * 2
    assert rows(shop) == [(0, 0), (1, 5)]


@pytest.mark.parametrize(("key", "times"), [(KEYED, [2]), ("", [1, 1])])
def test_a_rejected_line_that_the_next_drop_repeats_is_another_row_only_without_a_key(shop, key, times):
    adds = f"{key}resources.shop.rewritten = 'add'\n"
    reads(shop, adds + NO_NEGATIVE)
    deliver(shop, a="1,1 2,-2")
    deliver(shop, a="3,3 2,-2")
    assert shop.column("times_rejected", "_dlt_rejected") == times
    reads(shop, adds)
    shop.run(trigger="replay")
    assert rows(shop) == [(1, 1), *[(2, -2)] * len(times), (3, 3)]


def test_a_replay_lands_the_later_files_version(shop):
    reads(shop, KEYED + NO_NEGATIVE)
    deliver(shop, a="1,-1 2,1", b="1,-2")
    deliver(shop, a="1,3 2,1")
    reads(shop, KEYED)
    shop.run(trigger="replay")
    assert rows(shop) == [(1, -2), (2, 1)]


def test_a_replay_brings_back_no_row_of_an_older_snapshot(shop):
    snapshot = "resources.shop.write_disposition = 'replace'\nassertions.shop.min_rows_per_load = 0\n"
    reads(shop, snapshot + NO_NEGATIVE)
    deliver(shop, stock="1,-1 2,1")
    deliver(shop, stock="3,-3")
    reads(shop, snapshot)
    shop.run(trigger="replay")
    assert rows(shop) == [(3, -3)]


def test_a_key_that_a_rewritten_file_drops_falls_back_to_another_file(shop):
    reads(shop, KEYED)
    deliver(shop, a="7,1", b="7,2 8,2", c="7,3 9,3 8,3")
    deliver(shop, c="8,4")
    assert rows(shop) == [(7, 2), (8, 4)]


def test_a_file_that_returns_brings_back_the_keys_that_were_dropped_while_it_was_away(shop):
    reads(shop, KEYED)
    deliver(shop, a="7,1", b="6,2 7,2 8,2", c="6,3 7,3 8,3")
    (shop.root / "in/b.csv").rename(shop.root / "b.csv")
    deliver(shop, c="8,4")
    assert rows(shop) == [(7, 1), (8, 4)]
    (shop.root / "b.csv").rename(shop.root / "in/back.csv")
    shop.run()
    assert (rows(shop), shop.run().extracted) == ([(6, 2), (7, 2), (8, 4)], 0)


def test_a_rewritten_file_whose_rows_were_adopted_is_refused(shop):
    shop.write("in/a.csv", "id,v\n1,1\n")
    reads(shop)
    shop.run_plain_dlt(lambda: dlt.resource([{"id": 1, "v": 1}], name="shop"))
    assert shop.cli("pipeline", "adopt", "-s", "shop", "--from", "nightly", "-y").exit_code == 0
    shop.run()
    deliver(shop, b="2,2")
    deliver(shop, b="2,3")
    with pytest.raises(SourceError, match=r"a\.csv has been rewritten, and its earlier rows cannot be removed"):
        deliver(shop, a="1,5")
    assert rows(shop) == [(1, 1), (2, 3)]
    shop.run(trigger="refresh")
    deliver(shop, a="1,6")
    assert rows(shop) == [(1, 6), (2, 3)]
