"""Follows docs/three-gates.md."""

import runpy
from pathlib import Path

import duckdb

from tests.harness.guides import follow


def test_the_guide(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for who in ("AUTHOR", "COMMITTER"):
        monkeypatch.setenv(f"GIT_{who}_NAME", "Test")
        monkeypatch.setenv(f"GIT_{who}_EMAIL", "test@example.com")
    follow("three-gates.md", monkeypatch)

    with duckdb.connect("demo_events_pipeline.duckdb") as connection:
        runs = connection.sql("select status, records_loaded from demo_data._dlt_ops_runs order by started_at")
        assert runs.fetchall() == [("failed", None), ("failed", 6), ("completed", 6)]
        assert connection.sql("select kind from demo_data.events where id = 3").fetchall() == [("search",)]
    consumer = runpy.run_path(str(Path("report_dag.py").resolve()))["report"]()
    assert [asset.uri for asset in consumer.schedule] == ["dlt://demo_events/demo_data/events"]
