"""Every example DAG, through `airflow dags test`."""

import os
import shutil
import subprocess
import sys

import duckdb
import pytest

from dlt_ops_provider.project import Project
from tests.harness.servers import free_port, listening, running, wait_for

pytestmark = pytest.mark.examples
EXPECTED = {
    "weather": ("readings", 26_111, 4),
    "returns": ("returns", 3, 1),
    "crm": ("customers", 3, 1),
    "catalog": ("products", 2, 1),
}


@pytest.fixture(scope="module")
def examples(tmp_path_factory, pytestconfig):
    """A copy of the dags folder, with its API served. Yields the project's root and a way to run `airflow`."""
    home, port = tmp_path_factory.mktemp("airflow"), free_port()
    root = shutil.copytree(pytestconfig.rootpath / "dags_examples", home / "dags") / "project"
    config = root / ".dlt/config.toml"
    config.write_text(config.read_text().replace("8765", str(port)))
    environment = {name: value for name, value in os.environ.items() if not name.startswith("AIRFLOW")}
    environment |= {"AIRFLOW_HOME": str(home), "AIRFLOW__CORE__LOAD_EXAMPLES": "false", "XDG_STATE_HOME": str(home)}

    def airflow(*arguments):
        done = subprocess.run(
            [sys.executable, "-m", "airflow", *arguments], env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    serve = [sys.executable, "-m", "http.server", str(port), "--bind", "127.0.0.1"]
    with running(serve, home / "api.log", cwd=root / "samples/api"):
        airflow("db", "migrate")
        wait_for(lambda: listening(port), "the example's API")
        yield root, airflow


def query(root, source, sql):
    with duckdb.connect(root / f"{source}_pipeline.duckdb") as warehouse:
        return warehouse.execute(sql).fetchall()


def test_airflow_knows_the_provider_and_no_example_is_untested(examples):
    root, airflow = examples
    assert "airflow-provider-dlt-ops" in airflow("providers", "list", "-o", "plain")
    assert set(Project.load(root).configured) == set(EXPECTED)


def test_the_file_example_needs_no_extra_and_the_weathers_worst_day_backfills(examples, tmp_path):
    """The compose image has no pandas, and 12 February has the reading of 1,048 mph."""
    root = shutil.copytree(examples[0], tmp_path / "project", ignore=shutil.ignore_patterns("*.duckdb"))
    program = (
        "from importlib.machinery import PathFinder as P; find = P.find_spec; "
        "P.find_spec = lambda name, *rest: None if name == 'pandas' else find(name, *rest); "
        "from dlt_ops_provider.cli import main; main()"
    )
    for command in ("run -s returns -y", "backfill weather --from 2013-02-12 --to 2013-02-13 --chunk 1d"):
        subprocess.run([sys.executable, "-c", program, "--root", root, "pipeline", *command.split()], check=True)
    assert query(root, "returns", "select count(*) from raw.returns") == [(3,)]
    assert query(root, "weather", "select count(*) from raw._dlt_rejected") == [(1,)]


def test_the_upkeep_dag_passes(examples):
    _, airflow = examples
    assert "All sources validated successfully" in airflow("dags", "test", "dlt_upkeep")


@pytest.mark.parametrize("source", EXPECTED)
def test_an_example_lands_its_rows(examples, source):
    root, airflow = examples
    table, loaded, rejected = EXPECTED[source]
    airflow("dags", "test", f"dlt_{source}")
    counts = f"select (select count(*) from raw.{table}), (select count(*) from raw._dlt_rejected)"
    assert query(root, source, counts) == [(loaded, rejected)]
    if source == "weather":
        warned = "select column_names, rows_failed from raw._dlt_ops_checks where outcome = 'warn'"
        assert query(root, source, warned) == [("pressure", 2_729)]
        airflow("dags", "test", "dlt_weather")
        assert query(root, source, counts) == [(loaded, rejected)]
        runs = "select status, records_extracted from raw._dlt_ops_runs order by started_at"
        assert query(root, source, runs) == [("completed", 26_115), ("completed", 0)]
