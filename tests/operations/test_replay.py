"""Quarantine as a queue."""

import csv

import pyarrow as pa
import pytest

from dlt_ops_provider.errors import DestinationError
from dlt_ops_provider.testing.faults import dying_before_commit
from dlt_ops_provider.testing.projects import ORDER_MODEL
from dlt_ops_provider.testing.suite.replays import at_most, open_ids, order, replay

pytestmark = pytest.mark.slow

CURSOR = 'cursor=dlt.sources.incremental("at")'
UNIQUE = 'unique_columns = { value = ["id"], on_failure = "quarantine" }\n'


def test_a_row_that_a_scheduled_run_has_loaded_since_is_not_repeated(shop):
    shop.source(arguments=CURSOR, checks=at_most(10))
    shop.run([order(1, 1), order(2, 20)])
    shop.run()
    shop.configure()
    shop.run()
    replay(shop)
    assert (shop.column(), open_ids(shop)) == ([1, 2], [])


def test_a_held_duplicate_stays_held(anywhere):
    anywhere.source(checks=UNIQUE + at_most(10))
    anywhere.run([order(1, 1), order(1, 2), order(2, 20), order(2, 3), order(3, 20)])
    anywhere.configure(UNIQUE)
    assert replay(anywhere) == (1, 2)
    assert anywhere.column("amount") == [1, 3, 20]


@pytest.mark.parametrize("arguments", [CURSOR, ""], ids=["by cursor", "by load"])
def test_a_replay_never_overwrites_a_newer_version(shop, arguments):
    shop.source('primary_key="id", write_disposition="merge"', arguments=arguments, checks=at_most(10))
    shop.run([order(2, 1, day=1)])
    shop.run([order(1, 30, day=3), order(2, 30, day=3)])
    shop.run([order(1, 5, day=5)])
    shop.configure()
    replay(shop)
    assert shop.query("select id, amount from orders order by id") == [(1, 5), (2, 30)]


def test_on_a_replace_table_it_adds_what_the_latest_load_held(shop):
    shop.source('columns=Order, write_disposition="replace"', before=ORDER_MODEL, checks=at_most(10))
    shop.run([{"id": 1}, {"id": 2, "amount": 20}])
    shop.run([{"id": 1}, {"id": 3, "amount": 20}])
    shop.configure()
    assert replay(shop) == (1, 0)
    assert (shop.column(), shop.column("state", "_dlt_rejected")) == ([1, 3], ["replayed", "superseded"])
    shop.run([{"id": 4}])
    assert shop.column() == [4]


def test_a_replay_that_dies_marks_nothing_and_can_be_repeated(shop):
    shop.source(checks=at_most(10))
    shop.run([order(1, 1), order(2, 20), order(2, 20)])
    shop.configure()
    with dying_before_commit(), pytest.raises(DestinationError):
        shop.run(trigger="replay")
    assert (open_ids(shop), replay(shop), shop.column()) == ([2, 2], (2, 0), [1, 2, 2])


def test_exported_rows_can_be_repaired_and_replayed(shop, tmp_path):
    shop.source(arguments=CURSOR, checks=at_most(10) + 'schema = { on_failure = "quarantine" }')
    shop.run([order(1, 1, blob=b"\xff"), order(2, 20, blob=b"\xfe"), order(3, "n/a"), order(4, 40)])
    shop.run()
    file = tmp_path / "held.jsonl"
    assert shop.cli("quarantine", "export", "-s", "shop", "-o", file).exit_code == 0
    lines = file.read_text().replace('"amount": 20', '"amount": 2').replace('"n/a"}', '"x"}').splitlines()
    assert len(lines) == 3
    file.write_text("\n".join(line for line in lines if '"id": 4' not in line) + "\n\n", "utf-8-sig", newline="\r\n")

    assert replay(shop, "--from-file", file, "--dry-run") == (1, 1)
    assert (replay(shop, "--from-file", file), replay(shop, "--from-file", file)) == ((1, 1), (0, 1))
    assert shop.query("select id, amount, blob from orders order by id") == [(1, 1, b"\xff"), (2, 2, b"\xfe")]
    for text, message in (
        ("id,amount", "held.jsonl:1: not JSON"),
        ('{"row_key": "x", "row": {}}', "not in this quarantine"),
    ):
        file.write_text(text)
        assert message in shop.cli("quarantine", "replay", "-s", "shop", "--from-file", file).output


def test_csv_is_safe_to_open_and_list_masks_and_escapes(shop, tmp_path):
    shop.source(checks=at_most(-9), config='sensitive_columns = ["email"]')
    shop.run([{"id": 1, "amount": -1, "note": "=cmd|'/c calc'!A0", "email": "@ada", "=x": {"a": "\x1b[2J\x9b"}}])
    shop.cli("quarantine", "export", "-s", "shop", "-o", tmp_path / "held.csv")
    (row,) = csv.DictReader((tmp_path / "held.csv").read_text("utf-8-sig").splitlines())
    assert (row["row.amount"], row["row.note"], row["row.email"]) == ("-1", "'=cmd|'/c calc'!A0", "'@ada")
    listing = shop.cli("quarantine", "list", "-s", "shop", "--check", "max").output
    assert "amount=-1 is above max -9" in listing
    assert not {"\x1b", "\x9b", "@"} & set(listing)


def test_a_misspelt_resource_does_not_pass_for_an_empty_quarantine(shop):
    shop.source(checks=at_most(10))
    shop.run([order(1, 1)])
    assert "0 of 0" in shop.cli("quarantine", "list", "-s", "shop", "-r", "orders").output
    result = shop.cli("quarantine", "list", "-s", "shop", "-r", "order")
    assert (result.exit_code, "did you mean 'orders'?" in result.output) == (1, True)


def test_purge_asks_first_and_takes_only_old_rows_of_its_source(anywhere):
    for name in ("shop", "outlet"):
        anywhere.source(name=name, checks=at_most(10))
        anywhere.run([order(1, 20), order(2, 30)], name=name)
    anywhere.query("update _dlt_rejected set rejected_at = '2020-01-01' where violation like 'amount=20%'")
    purge = ("quarantine", "purge", "-s", "shop", "--older-than", "30d")
    assert (anywhere.cli(*purge).exit_code, len(anywhere.rejected())) == (1, 4)
    assert "Deleted 1 rejection" in anywhere.cli(*purge, "-y").output
    assert (open_ids(anywhere), len(anywhere.rejected())) == ([2], 3)


PAIR = f"""
    @dlt.resource({{hints}})
    def orders({CURSOR}):
        yield [row for page in fed() for row in page if row["id"] % 2]

    @dlt.resource({{hints}})
    def refunds({CURSOR}):
        yield [row for page in fed() for row in page if not row["id"] % 2]

    @dlt.source(name="shop")
    def shop_source():
        return orders, refunds
"""
ON_BOTH = f"{at_most(10)}[sources.shop.dlt_ops.assertions.refunds]\n{at_most(10)}"
MERGE = 'primary_key="id", write_disposition="merge"'


def test_a_replay_of_several_resources_marks_the_rows_of_each(shop):
    shop.source(code=PAIR.format(hints=""), checks=ON_BOTH)
    shop.run([order(1, 1), order(2, 1), order(3, 20), order(4, 20), order(5, 99), order(6, 99)])
    shop.configure(ON_BOTH.replace("10", "50"))
    assert (replay(shop), open_ids(shop)) == ((2, 2), [5, 6])


@pytest.mark.parametrize("ahead", [3, 4])
def test_resources_that_share_a_table_do_not_repeat_a_replayed_row(shop, ahead):
    shop.source(code=PAIR.format(hints='table_name="orders", primary_key="id"'), checks=ON_BOTH)
    rows = [order(1, 1), order(2, 1), order(ahead, 20)]
    shop.run(rows)
    shop.configure()
    replay(shop)
    shop.run([*rows, order(5, 1), order(6, 1)])
    assert shop.column() == [1, 2, ahead, 5, 6]

    clean = ("pipeline", "clean", "-s", "shop", "-y", "-r", "orders")
    assert "add `-r refunds`" in shop.cli(*clean).output
    assert (shop.cli(*clean, "-r", "refunds").exit_code, shop.column()) == (0, [])


@pytest.mark.parametrize("hints", ["", 'write_disposition="replace"'], ids=["cleaned", "replaced"])
def test_a_replayed_row_that_has_left_its_table_is_replayed_again(shop, hints):
    shop.source(hints)
    for _ in range(2):
        shop.configure(at_most(10))
        shop.run([order(1, 1), order(2, 20)])
        shop.configure()
        assert (replay(shop), shop.column()) == ((1, 0), [1, 2])
        if not hints:
            shop.cli("pipeline", "clean", "-s", "shop", "-y")


def test_the_later_load_wins_a_tie_of_cursors_and_a_row_without_one_stays_held(shop):
    checks = at_most(10) + 'schema = { on_failure = "quarantine" }'
    lagging = 'cursor=dlt.sources.incremental("at", lag=999_999)'
    shop.source('primary_key="orderId", write_disposition="merge"', arguments=lagging, checks=checks)
    shop.run([order(1, 30, orderId=1), order(2, 1, orderId=2), {**order(3, 1, orderId=3), "at": None}])
    shop.run([order(1, 5, orderId=1)])
    shop.configure()
    assert (replay(shop), shop.column("amount")) == ((0, 1), [1, 5])


def test_a_replay_does_not_bring_back_a_deleted_row(shop):
    shop.source(f'{MERGE}, columns={{"gone": {{"hard_delete": True}}}}', arguments=CURSOR, checks=at_most(10))
    shop.run([order(1, 1, gone=False), order(2, 20, gone=False)])
    shop.run([order(2, 1, day=5, gone=True)])
    shop.configure()
    assert (replay(shop), shop.column()) == ((0, 0), [1])


@pytest.mark.parametrize("first", [1, 99], ids=["into its table", "before its table"])
def test_an_arrow_resource_carries_on_after_a_replay(anywhere, first):
    anywhere.source('primary_key="id"', arguments=CURSOR, checks=at_most(10))
    nested = {} if anywhere.warehouse.destination == "bigquery" else {"tags": ["a"], "buyer": {"name": "b"}}
    anywhere.run(pa.Table.from_pylist([order(1, first, **nested), order(2, 99, **nested)]))
    anywhere.configure(at_most(100))
    replay(anywhere)
    anywhere.run(pa.Table.from_pylist([order(3, 1, **nested)]))
    assert anywhere.column() == [1, 2, 3]
    assert "orders__tags" not in anywhere.warehouse.tables()


def test_a_row_that_several_runs_held_in_different_forms_lands_once(anywhere):
    anywhere.source('primary_key="id"', arguments=CURSOR, checks=at_most(10))
    for fetch in (1, 2):
        anywhere.run([order(1, 1, fetch=fetch), order(2, 99, fetch=fetch)])
    anywhere.configure(at_most(100))
    replay(anywhere)
    assert (anywhere.column(), open_ids(anywhere)) == ([1, 2], [])


def test_a_merged_row_that_returns_to_a_replayed_value_is_replayed_again(shop):
    shop.source('primary_key="id", write_disposition="merge"')
    for amount in (99, 5, 99):
        shop.configure(at_most(10))
        shop.run({"id": 1, "amount": amount})
        shop.configure(at_most(100))
        replay(shop)
        assert shop.column("amount") == [amount]
