"""Replays and comparisons from the trigger form, and drift and retention on a schedule."""

import sqlite3
from datetime import UTC, datetime, timedelta

from airflow.sdk import DAG

from dlt_ops_provider import DltCompareOperator, DltReconcileOperator, DltRetentionOperator, build_dags
from dlt_ops_provider.testing.projects import ORDER_MODEL


def test_the_trigger_form_replays(shop, run_dag):
    shop.source(checks='columns.id = { max = 1, on_failure = "quarantine" }')
    shop.run([{"id": 1}, {"id": 2}])
    shop.configure()
    assert run_dag(
        build_dags(shop.root)["dlt_shop"], dag_run_kwargs={"conf": {"replay": True}, "triggering_user_name": "ann"}
    ).success
    assert (shop.column(), shop.runs("trigger_source")) == ([1, 2], ["cli", "replay"])
    assert shop.query("select action, actor from _dlt_ops_actions") == [("replay", "ann")]


def test_a_copy_is_compared_and_repaired(shop, run_dag):
    with sqlite3.connect(shop.root / "app.db") as upstream:
        upstream.executescript(
            "create table orders (id int primary key, n int); insert into orders values (1, 1), (2, 2)"
        )
    shop.write(".dlt/secrets.toml", f'{shop.warehouse.secrets}[sources.shop]\ncredentials = "sqlite:///app.db"')
    shop.uses("dlt.sources.sql_database:sql_database", config='resources.orders.cursor = "n"\ncompare_rows = 0')
    shop.run()
    shop.query("delete from orders where id = 1")
    with DAG("weekly") as weekly:
        DltCompareOperator(root=shop.root, source="shop")
    assert (run_dag(weekly).success, shop.column()) == (False, [2])
    for prefix in ("repair", "compare"):
        dag = build_dags(shop.root, dag_prefix=prefix)[f"{prefix}_shop"]
        assert run_dag(dag, dag_run_kwargs={"conf": {prefix: True}}).success
    runs = [("compare", "failed"), ("airflow", "completed"), ("compare", "completed")]
    assert (shop.column(), shop.runs("trigger_source, status")[1:]) == ([1, 2], runs)


def test_an_operator_reports_drift(shop, run_dag):
    shop.source("columns=Order", before=ORDER_MODEL)
    shop.run([{"id": 1}])
    shop.query("alter table orders add column extra int")
    with DAG("drift") as dag:
        DltReconcileOperator(root=shop.root)
    assert [finding["column"] for finding in run_dag(dag).xcoms["reconcile"]] == ["extra"]


def test_an_operator_deletes_what_is_older_than_the_project_keeps(shop, run_dag):
    shop.source(checks='columns.id = { max = 1, on_failure = "quarantine" }')
    shop.run([{"id": 1}, {"id": 2}], started_at=datetime.now(UTC) - timedelta(days=500))
    shop.query("update _dlt_rejected set rejected_at = rejected_at - interval 100 day")
    shop.run([{"id": 3}])
    shop.settings('keep_rejected = "90d"\nkeep_runs = "400d"')
    with DAG("upkeep") as dag:
        DltRetentionOperator(root=shop.root)
    assert run_dag(dag).xcoms["retention"] == {"shop": {"rejected": 1, "runs": 1}}
    assert (shop.column(), [row for row, _ in shop.rejected()], len(shop.runs())) == ([1], [{"id": 3}], 1)
