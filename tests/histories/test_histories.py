"""A short turn of the model; `make chaos` is the long one."""

from collections import Counter

import pytest

from tests.harness.warehouses import DuckDB, Postgres
from tests.histories.__main__ import explore


@pytest.mark.parametrize("seed", [1, 2])
def test_the_tables_follow_the_model(seed):
    explore(lambda folder: DuckDB(folder / "w.duckdb"), 6, seed, 5, tally := Counter())
    assert tally["histories"] >= 6


@pytest.mark.services
def test_the_tables_follow_the_model_on_postgres(postgres_url):
    explore(lambda folder: Postgres(postgres_url), 15, 3, 5, tally := Counter())
    assert tally["histories"] >= 15
