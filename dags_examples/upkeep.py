"""An Airflow DAG that looks after the project each day: its rules, stale sources, drifted tables and old records."""

from pathlib import Path

from airflow.sdk import DAG, CronDataIntervalTimetable

from dlt_ops_provider import DltReconcileOperator, DltRetentionOperator, DltValidateOperator

ROOT = Path(__file__).parent / "project"

# With this timetable, as with the sources' DAGs, a first run starts as soon as the DAG is unpaused.
with DAG("dlt_upkeep", schedule=CronDataIntervalTimetable("@daily", "UTC"), tags=["dlt", "example"]):
    DltValidateOperator(root=ROOT)
    DltReconcileOperator(root=ROOT)
    DltRetentionOperator(root=ROOT)
