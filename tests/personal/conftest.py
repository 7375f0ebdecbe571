import pytest

from dlt_ops_provider.testing.projects import Workshop
from tests.harness.destinations import LAKES
from tests.harness.lake import Lake
from tests.harness.personal import KEY
from tests.sources.conftest import sqlite  # noqa: F401

SERVERS = [pytest.param(name, marks=pytest.mark.services) for name in ("postgres", "bigquery", "snowflake")]


@pytest.fixture(autouse=True)
def hash_key(monkeypatch):
    monkeypatch.setenv("SOURCES__SHOP__HASH_KEY", KEY)


@pytest.fixture(
    params=["duckdb", *SERVERS, *(pytest.param(name, marks=pytest.mark.slow) for name in ("delta", "iceberg"))]
)
def everywhere(request, tmp_path):
    """A project on each destination that merges."""
    name = request.param
    warehouse = Lake(name, tmp_path) if name in LAKES else request.getfixturevalue(f"{name}_warehouse")
    return Workshop(tmp_path / "project", warehouse)
