import pytest

from tests.harness.leaks import Traces


@pytest.fixture
def traces(shop, state_home, capfd, caplog, monkeypatch):
    shop.settings('alert_sinks = ["logging"]', "[dlt_ops.alert_sink.logging]\ninclude_values = true")
    return Traces(shop, state_home, capfd, caplog, monkeypatch)
