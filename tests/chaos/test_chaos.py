"""A short turn of the fault harness; `make chaos` is the long one."""

import json
import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    "destination",
    [
        pytest.param("duckdb", marks=pytest.mark.slow),
        *(pytest.param(name, marks=pytest.mark.services) for name in ("postgres", "delta-s3")),
        *(pytest.param(name, marks=[pytest.mark.services, pytest.mark.long]) for name in ("parquet", "iceberg")),
    ],
)
def test_counts_stay_exact_under_kills(destination, pytestconfig):
    command = [sys.executable, "-m", "tests.chaos", "--destination", destination, "--kills", "4", "--seed", "1"]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    tally = json.loads(done.stdout)
    assert tally["kills"] >= 4
    assert tally["completed runs"] >= 2
