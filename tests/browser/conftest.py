"""One Airflow for every test here: the examples, behind a URL prefix, with the FAB auth manager."""

import pytest

from tests.harness.browser import chromium, log_in, new_context
from tests.harness.deployment import FAB_SETTINGS, PASSWORD, USERNAME, deployment
from tests.harness.metrics import otlp_collector


@pytest.fixture(scope="package")
def collector():
    with otlp_collector() as collector:
        yield collector


@pytest.fixture(scope="package")
def airflow(tmp_path_factory, postgres_url, pytestconfig, collector):
    folder, dags = tmp_path_factory.mktemp("browser"), pytestconfig.rootpath / "dags_examples"
    with deployment(
        folder, postgres_url, dags=dags, settings=FAB_SETTINGS | collector.settings, prefix="/team/airflow"
    ) as airflow:
        airflow.api.unpause("dlt_weather")
        yield airflow


@pytest.fixture(scope="package")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="package")
def admin(airflow, browser):
    return log_in(browser, airflow.url, USERNAME, PASSWORD)


@pytest.fixture
def page(airflow, browser, admin):
    """A tab in which the administrator is logged in."""
    with new_context(browser, airflow.url, storage_state=admin) as context:
        yield context.new_page()
