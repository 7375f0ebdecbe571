"""Alerts, received by a server on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from dlt_ops_provider.errors import AssertionFailedError, DestinationError, SourceError

CHECKS = """
    unique_columns = { value = ["id"], on_failure = "quarantine" }
    min_rows_per_load = { value = 9, on_failure = "warn" }
"""
ROWS = [{"id": "ada@example.com"}] * 2


@pytest.fixture
def webhook():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(server.status)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.received, server.status = [], 200
        server.url = f"json://127.0.0.1:{server.server_port}/hook-path"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def use(shop, options):
    shop.settings('alert_sinks = ["apprise", "logging"]', f"[dlt_ops.alert_sink.apprise]\n{options}")


def test_warnings_quarantines_and_failures_arrive_without_row_values(shop, webhook):
    use(shop, f'urls = ["{webhook.url}"]')
    shop.source(checks=CHECKS)
    shop.run(ROWS)
    shop.configure('unique_columns = ["id"]')
    with pytest.raises(AssertionFailedError):
        shop.run()
    with pytest.raises(SourceError):
        shop.run(ValueError("cannot parse ada@example.com"))
    shop.run(ROWS[:1])

    assert [(alert["type"], alert["title"]) for alert in webhook.received] == [
        ("warning", "shop: 1 check(s) warned"),
        ("warning", "shop: 1 row(s) quarantined"),
        ("failure", "shop: gate failed"),
        ("failure", "shop: extract failed"),
    ]
    assert "'unique_columns' failed on shop.orders (id): 1 of 2 rows" in webhook.received[2]["message"]
    assert "ada@" not in str(webhook.received)


def test_values_are_sent_when_asked_for_to_a_url_kept_as_a_secret(shop, webhook, monkeypatch):
    monkeypatch.setenv("AIRFLOW_VAR_ALERT_URLS", webhook.url)
    use(shop, 'include_values = true\nsecrets = { urls = { airflow_var = "ALERT_URLS" } }')
    shop.source(checks=CHECKS)
    shop.run(ROWS)
    assert "duplicate key id='ada@example.com'" in webhook.received[1]["message"]


def test_a_long_alert_is_cut_to_what_its_service_takes(shop, webhook, monkeypatch):
    monkeypatch.setattr("apprise.plugins.custom_json.NotifyJSON.body_maxlen", 300)
    use(shop, f'include_values = true\nurls = "{webhook.url}"')
    shop.source()
    with pytest.raises(SourceError):
        shop.run(ValueError("long " * 500))
    [message] = [alert["message"] for alert in webhook.received]
    assert (len(message) <= 300, message.endswith(f"…\n(run {shop.runs('run_id')[0]})")) == (True, True)


def test_a_failing_sink_fails_neither_the_run_nor_the_next_sink(shop, webhook, caplog):
    webhook.status = 500
    use(shop, f'urls = "{webhook.url}"')
    shop.source(checks=CHECKS)
    assert shop.run(ROWS).landed
    assert "Alert sink 'apprise' failed" in caplog.text
    assert "shop: 1 row(s) quarantined" in caplog.text


def test_a_destination_that_is_down_still_alerts(shop, webhook):
    use(shop, f'urls = "{webhook.url}"')
    shop.source()
    shop.warehouse.file.write_text("not a database" * 1000)
    with pytest.raises(DestinationError):
        shop.run()
    assert [alert["title"] for alert in webhook.received] == ["shop: preflight failed"]
