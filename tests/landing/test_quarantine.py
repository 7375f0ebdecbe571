"""A rejected row is stored once, and a replay never brings back an old or a deleted one."""

import json

import pytest

from dlt_ops_provider.destinations.statements import SqlDataset
from dlt_ops_provider.testing.forms import every_form
from dlt_ops_provider.testing.suite.mirrors import upstream
from dlt_ops_provider.testing.suite.steps import MERGE, noon, output

NO_NEGATIVE = 'columns.v = { non_negative = true, on_failure = "quarantine" }'
BY_ID = "c=dlt.sources.incremental('id')"


def states(shop):
    rows = shop.query("select row_json, state, replayed_at is null from _dlt_rejected")
    assert all(is_open == (state == "open") for _, state, is_open in rows)
    return sorted((json.loads(row)["v"], state) for row, state, _ in rows)


def replay(shop):
    shop.configure()
    return shop.run(trigger="replay")


def test_a_row_that_every_run_rejects_is_stored_once_and_alerts_once(each):
    each.source(arguments=BY_ID, checks=NO_NEGATIVE)
    runs = [each.run([{"id": 1, "v": 1}, {"id": 2, "v": v}, {"id": 2, "v": v}]) for v in (-1, -1.0, -1)]
    sightings = each.query(
        "select first_run_id, run_id, times_rejected, first_rejected_at < rejected_at from _dlt_rejected"
    )
    assert sightings == [(runs[0].run_id, runs[2].run_id, 3, True)] * 2
    assert [(run.rejected, run.newly_rejected) for run in runs] == [(2, 2), (2, 0), (2, 0)]
    assert (replay(each).replayed, each.run().rows, each.column()) == (2, 0, [1, 2, 2])


@every_form
def test_a_row_without_a_key_is_closed_when_a_run_lands_it(shop, form):
    shop.source(arguments=BY_ID, checks=NO_NEGATIVE)
    shop.run(*form([{"id": 1, "v": -1}, {"id": 1, "v": -2}]))
    shop.configure()
    shop.run(*form([{"id": 1, "v": -1}]))
    assert states(shop) == [(-2, "open"), (-1, "superseded")]


def test_a_delete_marker_supersedes_its_key_even_after_the_key_has_changed(each):
    gone = "write_disposition='merge', columns={'gone': {'data_type': 'bool', 'hard_delete': True}}"
    each.source(f"primary_key='id', {gone}", checks=NO_NEGATIVE)
    each.run([{"id": n, "code": f"c{n}", "v": v, "gone": False} for n, v in ((1, -1), (2, -2), (3, 3))])
    each.source(f"primary_key='code', {gone}", checks=NO_NEGATIVE)
    each.run([{"id": 1, "code": "c1", "gone": True}])
    replay(each)
    assert (each.column(), states(each)) == ([2, 3], [(-2, "replayed"), (-1, "superseded")])


@pytest.mark.parametrize("keys", ["merge_key='day'", "merge_key='day', primary_key='id'"])
def test_a_merge_key_that_is_read_whole_supersedes_the_rows_that_it_lacks(each, keys):
    each.source(f"write_disposition='merge', {keys}", checks=NO_NEGATIVE)
    each.run([{"id": n, "day": day, "v": v} for n, day, v in ((1, 1, -1), (2, 1, 2), (3, 2, -3))])
    each.run([{"id": 2, "day": 1, "v": 2}, {"id": 4, "day": 1, "v": -4}])
    replay(each)
    assert each.column() == [2, 3, 4]


@pytest.mark.parametrize("action", ["remove", "mark"])
def test_a_row_that_is_deleted_upstream_is_not_replayed(shop, action):
    upstream(
        shop, "create table t (id integer primary key, n int, v int); insert into t values (1,1,1), (2,2,-2), (3,3,3)"
    )
    shop.write(".dlt/secrets.toml", f'{shop.warehouse.secrets}\n[sources.shop]\ncredentials = "sqlite:///upstream.db"')
    config = f'resources.t = {{ cursor = "n", deletes = "{action}" }}\n'
    shop.uses("dlt.sources.sql_database:sql_database", config=f"{config}assertions.t.{NO_NEGATIVE}")
    shop.run()
    upstream(shop, "delete from t where id = 2")
    shop.run()
    shop.uses("dlt.sources.sql_database:sql_database", config=config)
    assert (shop.run(trigger="replay").replayed, shop.column(table="t")) == (0, [1, 3])


@pytest.mark.parametrize("hints", ["", MERGE], ids=["keyless", "merge"])
def test_a_repaired_row_is_not_undone_by_its_original(shop, tmp_path, hints):
    shop.source(hints, arguments="c=dlt.sources.incremental('t')", checks=NO_NEGATIVE)
    shop.run([{"id": 1, "t": noon(1), "v": 1}, {"id": 2, "t": noon(2), "v": -2}])
    file = tmp_path / "repairs.jsonl"
    file.write_text(output(shop, "quarantine", "export", "-s", "shop").replace('"v": -2', '"v": 2'))
    shop.run(trigger="replay", repairs=file)
    shop.run()
    shop.configure()
    shop.run()
    assert (shop.column("v"), states(shop)) == ([1, 2], [(-2, "replayed")])


def test_neither_a_small_run_nor_the_state_grows_with_the_quarantine(shop, monkeypatch):
    shop.source("primary_key='id'", arguments=BY_ID, checks=NO_NEGATIVE)
    rows = [{"id": n, "v": 1 if n == 2000 else -1} for n in range(4000)]
    shop.run(rows)
    stream, fetched = SqlDataset.stream, []
    with monkeypatch.context() as spy:
        spy.setattr(SqlDataset, "stream", lambda *query: (fetched.append(row) or row for row in stream(*query)))
        shop.run([{"id": 2000, "v": 1}, {"id": 2001, "v": 1}])
    assert len(fetched) == 1
    assert (replay(shop).replayed, shop.run(rows).rows, len(shop.column())) == (3998, 0, 4000)
    assert max(shop.column("length(state)", "_dlt_pipeline_state")) < 2000


def test_a_superseded_row_is_listed_as_that(shop):
    shop.source(MERGE, checks=NO_NEGATIVE)
    for v in (-1, 5):
        shop.run([{"id": 1, "v": v}])
    assert "0 of 0 row(s)" in output(shop, "quarantine", "list", "-s", "shop")
    assert " superseded " in output(shop, "quarantine", "list", "-s", "shop", "--all")


def test_an_export_that_fails_halfway_leaves_the_file_that_was_there(shop, tmp_path):
    shop.source(checks=NO_NEGATIVE)
    shop.run([{"v": -1}, {"v": -2}])
    shop.query("update _dlt_rejected set row_json = '{broken' where row_json like '%-2%'")
    (folder := tmp_path / "exports").mkdir()
    (file := folder / "held.jsonl").write_text("an hour of repairs")
    assert shop.cli("quarantine", "export", "-s", "shop", "-o", file).exit_code == 1
    assert [each.read_text() for each in folder.iterdir()] == ["an hour of repairs"]


def repair(shop, change):
    file = shop.root / "repairs.jsonl"
    entries = map(json.loads, output(shop, "quarantine", "export", "-s", "shop").splitlines())
    file.write_text("\n".join(json.dumps(each | {"row": each["row"] | change(each["row"])}) for each in entries))
    return shop.run(trigger="replay", repairs=file)


def test_purge_keeps_a_repaired_row_until_the_cursor_has_passed_its_original(shop):
    purge = ("quarantine", "purge", "-s", "shop", "--older-than", "1d", "-y")
    shop.source(arguments=BY_ID, checks=NO_NEGATIVE)
    shop.run([{"id": 1, "v": 1}, {"id": 2, "v": -2}])
    repair(shop, lambda row: {"v": 2})
    shop.query("update _dlt_rejected set rejected_at = '2020-01-01'")
    assert "1 more were repaired" in output(shop, *purge)
    shop.configure()
    shop.run([{"id": 2, "v": -2}, {"id": 3, "v": 3}])
    shop.run()
    assert ("Deleted 1" in output(shop, *purge), shop.column("v")) == (True, [1, 2, 3])


def test_a_replay_counts_no_row_that_another_of_its_rows_supersedes(shop):
    shop.source(MERGE, checks=NO_NEGATIVE)
    for v in (-9, -2, -1):
        shop.run([{"id": 1, "v": v}])
    shop.configure('columns.v = { min = -5, on_failure = "quarantine" }')
    runs = [shop.run(trigger="replay", dry=dry) for dry in (True, False)]
    assert [(run.replayed, run.still_held) for run in runs] == [(1, 0), (1, 0)]
    assert (states(shop), shop.column("v")) == ([(-9, "superseded"), (-2, "superseded"), (-1, "replayed")], [-1])
    assert output(shop, "quarantine", "replay", "-s", "shop") == "✓ 0 row(s) replayed, 0 still in quarantine\n"


def test_a_repair_of_the_key_does_not_bring_back_a_row_that_may_have_been_deleted(shop):
    hints = f"{MERGE}, columns={{'gone': {{'data_type': 'bool', 'hard_delete': True}}}}"
    shop.source(hints, checks=f'schema = {{ on_failure = "quarantine" }}\n{NO_NEGATIVE}')
    shop.run([{"id": 1, "v": 1}, {"id": "#2", "v": 2}, {"id": 3, "v": -3}])
    shop.run([{"id": 2, "gone": True}])
    shop.run([{"id": "#4", "v": 4}])
    run = repair(shop, lambda row: {"id": abs(row["v"]), "v": abs(row["v"])})
    assert (run.still_held, shop.column()) == (1, [1, 3, 4])
