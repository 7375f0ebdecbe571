"""Accepting, refreshing and isolating, in a DAG."""

from airflow.sdk import DAG, chain

import dlt_ops_provider as provider
from dlt_ops_provider import build_dags, table_asset
from tests.airflow.test_assets import events
from tests.change.test_isolation import tables, write


def test_the_trigger_form_accepts_and_refreshes(shop, run_dag):
    shop.source("primary_key='id'", arguments="c=dlt.sources.incremental('id')")
    shop.run({"id": 5})
    shop.feed({"id": 1, "note": "new"}, {"id": 6, "note": "new"})
    dag = build_dags(shop.root)["dlt_shop"]
    assert not run_dag(dag).success
    dag = build_dags(shop.root, dag_prefix="again")["again_shop"]
    assert run_dag(dag, dag_run_kwargs={"conf": {"accept": True, "full_refresh": True}}).success
    assert shop.query("select id, note from orders order by id") == [(1, "new"), (6, "new")]
    assert shop.runs("trigger_source")[-1] == "refresh"


def test_an_isolated_resource_fails_the_run_after_the_others_assets_have_fired(shop, run_dag):
    write(shop, config='assertions.stock.unique_in_table = ["id"]')
    shop.feed({"id": -1, "v": 1})
    result = run_dag(build_dags(shop.root)["dlt_shop"])
    states = [str(result.states[task]) for task in ("gate", "load", "verify", "outcome", "ledger")]
    assert (result.success, states) == (False, ["success", "success", "success", "failed", "failed"])
    assert [len(events(result, table_asset(shop.root, "shop", name))) for name in ("orders", "stock")] == [0, 1]
    assert (tables(shop), shop.runs("state")) == ([[], [], [1]], ["partial"])


def test_a_dag_that_would_hide_an_isolated_resource_is_refused(shop, run_dag):
    write(shop)
    with DAG("own") as dag:
        stages = ("Preflight", "Extract", "Gate", "Load", "Ledger")
        chain(*(getattr(provider, f"Dlt{stage}Operator")(root=shop.root, source="shop") for stage in stages))
    assert not run_dag(dag).success
    assert "put a DltOutcomeOperator" in shop.runs("error_summary")[0]
