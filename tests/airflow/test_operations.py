"""Replays and comparisons from the trigger form, and drift on a schedule."""

import sqlite3

from airflow.sdk import DAG

from dlt_ops_provider import DltCompareOperator, DltReconcileOperator, build_dags
from dlt_ops_provider.testing.projects import ORDER_MODEL


def test_the_trigger_form_replays(shop, run_dag):
    shop.source(checks='columns.id = { max = 1, on_failure = "quarantine" }')
    shop.run([{"id": 1}, {"id": 2}])
    shop.configure()
    assert run_dag(build_dags(shop.root)["dlt_shop"], dag_run_kwargs={"conf": {"replay": True}}).success
    assert (shop.column(), shop.runs("trigger_source")) == ([1, 2], ["cli", "replay"])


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
