"""What a DAG run's colour means, what clearing a task does, and what a run may be asked."""

import pytest
from airflow.providers.standard.operators.python import ShortCircuitOperator
from airflow.sdk import DAG, chain
from airflow.sdk.exceptions import AirflowSkipException

import dlt_ops_provider as provider
from dlt_ops_provider import build_dags, source_asset
from tests.airflow.test_assets import clear, events
from tests.harness.dags import STAGES

pytestmark = pytest.mark.slow


def test_clearing_a_green_run_works_or_gives_the_instruction_that_does(shop, run_dag, caplog):
    shop.source(arguments="c=dlt.sources.incremental('id')")
    shop.feed({"id": 1})
    dag = build_dags(shop.root)["dlt_shop"]
    result = run_dag(dag)
    for first in ("gate", "load", "ledger"):
        result = clear(result, dag, *STAGES[STAGES.index(first) :])
        assert result.success, first
    result = clear(result, dag, "gate")
    assert "Clear preflight with Downstream" in str(result.errors["gate"])
    result = clear(result, dag, *STAGES[1:])
    assert "clear it from preflight" in str(result.errors["extract"])
    assert (shop.runs(), "shop: extract failed" in caplog.text) == (["completed"], False)
    result = clear(result, dag, *STAGES)
    assert (result.success, shop.runs("records_loaded"), shop.column()) == (True, [1, 0], [1])
    assert [event["rows_loaded"] for event in events(result, source_asset(shop.root, "shop"))] == [1, 0]


def test_a_run_that_is_stopped_after_its_load_stays_red(shop, run_dag, monkeypatch):
    def skipped(self, context):  # as Airflow leaves a task of a run that is marked as failed
        raise AirflowSkipException

    shop.source(config="isolate_resources = true")
    shop.feed({"id": 1})
    monkeypatch.setattr(provider.DltOutcomeOperator, "execute", skipped)
    result = run_dag(build_dags(shop.root)["dlt_shop"])
    assert (result.success, shop.column()) == (False, [1])
    assert "marked as failed before all its tasks had run; its rows have landed" in str(result.errors["ledger"])


def test_an_unknown_key_in_the_runs_json_is_refused(shop, run_dag):
    shop.source()
    result = run_dag(build_dags(shop.root)["dlt_shop"], dag_run_kwargs={"conf": {"resource": ["orders"]}})
    assert not result.success
    assert "unknown key 'resource'; did you mean 'resources'" in shop.runs("error_summary")[0]


def test_a_short_circuit_of_ones_own_is_no_failure(shop, run_dag):
    shop.source()
    with DAG("own") as dag:
        stages = (getattr(provider, f"Dlt{name.title()}Operator")(root=shop.root, source="shop") for name in STAGES)
        chain(ShortCircuitOperator(task_id="is_due", python_callable=lambda: False), *stages)
    assert (run_dag(dag).success, shop.warehouse.tables()) == (True, set())


@pytest.mark.parametrize(
    ("config", "arguments", "variable", "retries"),
    [("", {}, None, 2), ("", {}, "0", 0), ("", {"retries": 0}, None, 0), ("retries = 5", {"retries": 0}, None, 5)],
)
def test_tasks_get_two_retries_unless_someone_says_otherwise(shop, monkeypatch, config, arguments, variable, retries):
    if variable is None:
        monkeypatch.delenv("AIRFLOW__CORE__DEFAULT_TASK_RETRIES")
    shop.source(config=f"{config}\nexecutor_config = {{ gpus = 1 }}")
    tasks = build_dags(shop.root, default_args=arguments)["dlt_shop"].tasks
    assert [(task.retries, task.executor_config) for task in tasks] == [(retries, {"gpus": 1})] * 5
