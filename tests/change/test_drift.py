"""Follows docs/drift.md."""

import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import duckdb

from tests.harness.guides import follow


def test_the_guide(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "vendor/api")) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            follow("drift.md", monkeypatch, port=server.server_port)
        finally:
            server.shutdown()
    with duckdb.connect("vendor_pipeline.duckdb") as connection:
        assert connection.sql("select amount, zip, currency from raw.orders order by id").fetchall() == [
            (10, "10115", "EUR"),
            (20, "80331", "EUR"),
            (10.5, "50667", "EUR"),
            (8, "SW1A 1AA", "GBP"),
            (9, "20095", "EUR"),
        ]
