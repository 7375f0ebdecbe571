from tests.airflow.conftest import pytest_itemcollected, run_dag  # noqa: F401
