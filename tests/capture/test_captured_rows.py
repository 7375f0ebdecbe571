"""What lands of each kind of change. No row is compared, so only the log can have brought it."""

import hmac

import pytest

from dlt_ops_provider.errors import AssertionFailedError
from dlt_ops_provider.sources.database.capture.decoding import peek
from dlt_ops_provider.sources.database.replication import Replication
from dlt_ops_provider.testing.projects import Workshop
from tests.harness.capture import LARGE, application
from tests.harness.destinations import LAKES
from tests.harness.lake import Lake
from tests.sources.test_database_types import POSTGRES

pytestmark = pytest.mark.services
LOG_ONLY = "compare_rows = 0\n"
HOLD = 'assertions.orders.columns.v = { non_negative = true, on_failure = "quarantine" }\n'


def states(shop):
    return sorted(state for (state,) in shop.query("select state from _dlt_rejected"))


@pytest.mark.parametrize(
    "destination",
    ["postgres", *(pytest.param(name, marks=pytest.mark.long) for name in ("bigquery", "snowflake", *LAKES[1:]))],
)
def test_each_kind_of_change_lands_in_every_destination(cluster, destination, request, tmp_path):
    is_lake = destination in LAKES
    warehouse = Lake(destination, tmp_path) if is_lake else request.getfixturevalue(f"{destination}_warehouse")
    shop = Workshop(tmp_path / "project", warehouse)
    with application(cluster.url, shop) as app:
        app("create table orders (id int primary key, v int, body text)")
        app(f"insert into orders select n, n, n || {LARGE} from generate_series(1, 9) n")
        app.declare(f'resources.orders.table_format = "{destination}"' if is_lake else "")
        shop.run()
        app(
            "insert into orders values (10, 1, '')",
            "update orders set v = 0 where id = 2; delete from orders where id = 3",
        )
        app(
            "update orders set id = 11 where id = 4",
            "insert into orders values (12)",
            "delete from orders where id = 12",
        )
        run = shop.run()
        assert app.is_copied("id, v, body")
        assert (run.rows, run.deleted, shop.checks()["compare"]) == (3, 2, ("pass", 0))


def test_keys_of_any_shape_and_each_replica_identity(app, shop, monkeypatch):
    monkeypatch.setattr(peek, "_MESSAGES_AT_ONCE", 3)  # so that transactions span blocks
    app(
        "create table whole (id int primary key, v int, body text); alter table whole replica identity full",
        "create table pair (v int, id text, n int, primary key (n, id))",
        "create table wide (id int primary key, v int not null, unique (v, id))",
        "alter table wide replica identity using index wide_v_id_key",
        "create table swapped (id int primary key deferrable, v int); alter table swapped replica identity full",
        "create table long (id text primary key, v int); alter table long alter id set storage external",
        'create table "Odd %s ""name" ("a :key" int primary key, v int, twice int generated always as (2 * v) stored)',
        f"insert into whole select n, n, {LARGE} from generate_series(1, 9) n",
        "insert into pair select n, 'a', n from generate_series(1, 9) n",
        "insert into wide select id, v from whole; insert into swapped select id, v from whole",
        f"insert into long select id || left({LARGE}, 2500), v from whole",
        'insert into "Odd %s ""name" values (1, 1), (2, 2)',
    )
    app.declare(
        LOG_ONLY + """resources.'Odd %s "name'.table_name = "odd\"""",
        url=app.url.replace("postgresql", "postgresql+psycopg2"),
    )
    shop.run()
    assert len(app.published()) == 7
    app(
        "update whole set v = -v where id < 3; update whole set id = 10 where id = 3; delete from whole where id = 4",
        "update pair set id = 'b' where n = 1; delete from pair where n = 2; insert into pair values (20, '', 2)",
        "update wide set v = 50 where id = 1; update wide set id = 20 where id = 2",
        "update swapped set id = id + 1",
        "update long set v = 0 where v = 1; delete from long where v = 2",
        'update "Odd %s ""name" set v = 5 where v = 1',
        "delete from orders where id = 1; insert into orders values (1, 11); update orders set v = 12 where id = 1",
    )
    shop.run()
    assert app.is_copied("id, v, body", "whole") and app.is_copied("v, id, n", "pair") and app.is_copied()
    assert all(app.is_copied("v, id", table) for table in ("wide", "swapped", "long"))
    assert app.copy("v, twice", "odd") == [(2, 4), (5, 10)]
    assert "compare" not in shop.checks()


@pytest.mark.parametrize("driver", ["psycopg", pytest.param("psycopg2", marks=pytest.mark.long)])
def test_every_type_is_as_in_the_first_copy_whatever_the_database_s_settings(app, shop, driver):
    name = app.url.rpartition("/")[2]
    app("create type mood as enum ('ok'); create domain counter as int; create type pair as (n int, s text)")
    tables = {"plain": [kind for kind in POSTGRES if "[]" not in kind], "arrays": [k for k in POSTGRES if "[]" in k]}
    for table, kinds in tables.items():
        app(f"create table {table} (id int primary key, {', '.join(f'c{n} {kind}' for n, kind in enumerate(kinds))})")

    def insert(key):
        for table, kinds in tables.items():
            values = ", ".join(POSTGRES[kind][0] for kind in kinds)
            app(f"insert into {table} values ({key}, {values}); insert into {table} values ({key + 1})")

    insert(1)
    odd = "DateStyle = 'German'", "IntervalStyle = iso_8601", "TimeZone = 'Asia/Tokyo'", "bytea_output = escape"
    app(*(f"alter database {name} set {setting}" for setting in (*odd, "extra_float_digits = -5")))
    app.declare(LOG_ONLY, url=app.url.replace("postgresql", f"postgresql+{driver}"))
    shop.run()
    insert(3)
    shop.run()
    for table in tables:
        rows = shop.query(f"select * exclude (id, _dlt_load_id) from {table} order by id")
        assert len(rows) == 4 and rows[2:] == rows[:2]
    assert "compare" not in shop.checks()


def test_quarantine_follows_large_values_corrections_and_deletes(app, shop):
    app("alter table orders add body text", "insert into orders select n, n from generate_series(4, 12) n")
    app.declare(LOG_ONLY + HOLD)
    shop.run()
    app(f"update orders set v = -1, body = {LARGE} where id <= 3", "insert into orders values (20, -1), (21, -1)")
    app("update orders set v = -4 where id = 4", "update orders set v = 44 where id = 4")
    assert shop.run().rejected == 5
    assert app.copy()[:4] == [(1, 10), (2, 20), (3, 30), (4, 44)]
    app("update orders set v = 11 where id = 1; delete from orders where id in (2, 20)")
    shop.run()
    assert states(shop) == ["open"] * 2 + ["superseded"] * 3
    app.declare(LOG_ONLY)
    before = app.slot_lsn()
    app("update orders set v = 55 where id = 5")
    shop.run(trigger="replay")
    assert app.slot_lsn() == before
    shop.run()
    assert app.is_copied("id, v, body")


def test_a_truncate_and_a_mass_delete_meet_the_guard_and_close_open_rows(app, shop, monkeypatch):
    monkeypatch.setattr(Replication, "_has_new_window", lambda self: True)  # a backfill of another table lands
    app.declare(HOLD)
    shop.run()
    app("update orders set id = id + 10; insert into orders values (4, -4)")  # new keys for all rows empty nothing
    shop.run()
    for emptying in ("delete from orders", "truncate orders"):
        app(emptying)
        with pytest.raises(AssertionFailedError, match="looks emptied"):
            shop.run()
    assert len(app.copy()) == 3
    app("insert into orders values (7, 70)")
    app.declare(HOLD + "assertions.orders.min_rows_per_load = 0")
    shop.run()
    assert (app.copy(), states(shop), shop.checks()["compare"]) == ([(7, 70)], ["superseded"], ("pass", 0))


@pytest.mark.long
def test_a_row_that_leaves_the_filter_or_the_policy_is_marked_once(app, shop):
    role = f"reader_{app.url[-8:]}"
    app(
        "insert into orders select n, n from generate_series(4, 12) n",
        "create table secured as table orders; alter table secured add primary key (id), enable row level security",
        "create policy low on secured using (v < 100)",
        f"create role {role} login replication password 's3cret-for-tests'; grant select on orders, secured to {role}",
        "create publication theirs for table orders, secured",
    )
    config = 'publication = "theirs"\nresources."*".deletes = "mark"\nresources.orders.where = "v < 100"'
    app.declare(LOG_ONLY + config, url=app.url.replace("loader", role))
    shop.run()
    marks = []
    for script in (
        "update {} set v = 100 where id = 1",
        "update {0} set v = 101 where id = 1; insert into {0} values (20, 200)",
    ):
        app(script.format("orders"), script.format("secured"))
        deleted = shop.run().deleted
        marks.append(
            [shop.query(f"select id, v, _dlt_deleted_at from {t} where id in (1, 20)") for t in ("orders", "secured")]
        )
    assert deleted == 0 and marks[0] == marks[1]
    assert all(rows[0][:2] == (1, 10) and rows[0][2] and len(rows) == 1 for rows in marks[0])
    assert shop.cli("pipeline", "clean", "-s", "shop", "-y").exit_code == 0
    assert (app.slots(), app.published()) == ([], ["orders", "secured"])


def test_hashed_and_excluded_values_reach_no_file_and_erased_keys_stay_out(app, shop, state_home, monkeypatch):
    monkeypatch.setenv("SOURCES__SHOP__HASH_KEY", key := "k" * 32)
    app("create table users (email text primary key, v int, ssn text, body text)")
    app(f"insert into users select n || '@clear.example', n, 'ssn-' || n, {LARGE} from generate_series(1, 9) n")
    app.declare('resources.users = { hash_columns = ["email", "body"], exclude_columns = ["ssn"] }')
    shop.run()
    assert (
        shop.cli("pipeline", "erase", "-s", "shop", "-r", "users", "--key", "email=3@clear.example", "-y").exit_code
        == 0
    )
    app("update users set v = 10 * v where v in (1, 3); delete from users where v = 2")
    app("insert into users values ('new@clear.example', 0, 'ssn-0', 'short')")
    seen, progress = [], type(shop.job().host).progress

    def look(host, message):
        seen.extend(file.read_bytes() for file in state_home.rglob("*") if file.is_file())
        progress(host, message)

    monkeypatch.setattr(type(shop.job().host), "progress", look)
    shop.run()
    assert seen and not any(b"clear.example" in content or b"ssn-" in content for content in seen)
    rows = app("select v, email, body from users where v <> 30 order by 1")
    wanted = [
        (v, *(hmac.new(key.encode(), text.encode(), "sha256").hexdigest() for text in texts)) for v, *texts in rows
    ]
    assert app.copy("v, email, body", "users") == wanted
    assert "ssn" not in shop.warehouse.columns("users") and shop.checks()["compare"] == ("pass", 0)


def test_drift_is_compared_and_repaired_and_pending_changes_are_none(app, shop, caplog):
    app("insert into orders select n, n from generate_series(4, 30) n")
    app.declare("compare_rows = 20\nextract_tasks = 2")
    shop.run()
    app("update orders set v = 0 where id = 1; delete from orders where id = 2; insert into orders values (0, 0)")
    before = app.slot_lsn()
    assert shop.cli("pipeline", "compare", "-s", "shop").exit_code == 0
    shop.query("update orders set v = -1 where id in (5, 25); delete from orders where id = 6")
    shop.query("insert into orders (id, v, _dlt_load_id) values (-1, 0, '1')")
    result = shop.cli("pipeline", "compare", "-s", "shop")
    assert (result.exit_code, app.slot_lsn()) == (1, before) and "id=6 is missing" in result.output
    assert "for its slot" not in result.output + caplog.text
    run = shop.run()
    assert (run.deleted, shop.checks()["compare_range"]) == (2, ("warn", 2))
    assert not app("select pid from pg_stat_activity where state = 'idle in transaction' and datname = current_catalog")
    assert shop.query("select id from orders where v = -1") == [(25,)]
    assert shop.cli("pipeline", "compare", "-s", "shop", "--repair").exit_code == 0
    assert app.is_copied()
