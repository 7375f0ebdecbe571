"""`stale_sources`, against real ledgers and a server that never answers."""

import socket
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import duckdb

from dlt_ops_provider.project import Project
from dlt_ops_provider.rules.core import destinations
from dlt_ops_provider.rules.engine import validate
from dlt_ops_provider.testing.projects import ORDER_MODEL
from tests.harness.specimens import Specimen as S
from tests.harness.specimens import assert_as_expected, validated


def ledger(file, dataset, **days_ago):
    with duckdb.connect(str(file)) as database:
        database.sql(f"create schema {dataset}")
        database.sql(f"create table {dataset}._dlt_ops_runs (source_section text, started_at timestamptz)")
        rows = [(name, datetime.now(UTC) - timedelta(days=age)) for name, ages in days_ago.items() for age in ages]
        database.executemany(f"insert into {dataset}._dlt_ops_runs values (?, ?)", rows)


def test_a_real_run_goes_stale(anywhere):
    exemption = 'rule_exemptions = { bigquery_partition_hints = "one row" }'
    anywhere.source("columns=Order", before=ORDER_MODEL, config=exemption)
    anywhere.run({"id": 1})
    anywhere.query(f"update _dlt_ops_runs set started_at = '{datetime.now(UTC) - timedelta(days=8)}' where true")
    report = validate(Project.load(anywhere.root))
    assert [(each.rule, each.warning) for each in report.findings] == [("stale_sources", True)]
    assert "8 days ago" in report.findings[0].message


def test_each_source_is_judged_by_its_own_ledger(tmp_path):
    shared, moved = tmp_path / "shared.duckdb", tmp_path / "elsewhere.duckdb"
    ledger(tmp_path / "old_pipeline.duckdb", "old_data", old=[31, 90])
    ledger(tmp_path / "recent_pipeline.duckdb", "raw", recent=[29, 90])
    ledger(tmp_path / "exempt_pipeline.duckdb", "raw", exempt=[90])
    ledger(shared, "raw", one=[40], two=[1])
    ledger(shared, "other", three=[50], two=[90])
    ledger(moved, "raw", moved=[60])
    (tmp_path / "corrupt_pipeline.duckdb").write_text("not a database")
    lake = 'destination = "lake"\n'
    specimens = {
        "corrupt": S(),
        "never_ran": S(),
        "old": S("stale_sources?", "31 days ago", config='dataset = "OldData"'),
        "recent": S(),
        "exempt": S(config='rule_exemptions.stale_sources = "seasonal"'),
        "moved": S("stale_sources?", "60 days ago"),
        "no_dataset_yet": S(config=lake + 'dataset = "new"'),
        "one": S("stale_sources?", "40 days ago", config=lake),
        "two": S(config=lake, hints="columns=Strict, table_name='others'"),
        "three": S("stale_sources?", "50 days ago", config=lake + 'dataset = "other"'),
        "no_credentials": S(config='destination = "postgres"\ndestination_conn = "warehouse"'),
    }
    settings = """
        staleness_days = 30
        [destination.lake]
        destination_type = "duckdb"
    """
    (tmp_path / ".dlt").mkdir()
    (tmp_path / ".dlt/secrets.toml").write_text(
        f'destination.lake.credentials = "{shared}"\nmoved_pipeline.destination.duckdb.credentials = "{moved}"'
    )
    files = set(tmp_path.glob("*.duckdb*"))
    report = validated(tmp_path, specimens, settings)
    for name, specimen in specimens.items():
        assert_as_expected(report, name, specimen)
    assert set(tmp_path.glob("*.duckdb*")) == files


def test_a_destination_that_never_answers_is_tried_once_for_all_its_sources(tmp_path, monkeypatch):
    monkeypatch.setattr(destinations, "LEDGER_SECONDS", 5)
    specimens = {f"s{n}": S(config=f'destination = "postgres"\ndataset = "d{n}"') for n in range(100)}
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"postgresql://loader:password@127.0.0.1:{server.getsockname()[1]}/warehouse?connect_timeout=3600"
        monkeypatch.setenv("DESTINATION__POSTGRES__CREDENTIALS", url)
        assert validated(tmp_path, specimens).findings == []
        server.setblocking(False)
        attempts = 0
        with suppress(BlockingIOError):
            while True:
                server.accept()[0].close()
                attempts += 1
    assert attempts == 1
