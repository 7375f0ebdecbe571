"""However a source emits its secret, it is masked."""

import os

import pytest

from dlt_ops_provider import build_dags

TOKEN = "tok-8f3a61c2"
SOURCE = """
    import logging, os, subprocess, sys, warnings
    import structlog

    @dlt.source(name="shop")
    def source(api_secret_key: str = dlt.secrets.value):
        @dlt.resource
        def orders():
            said = api_secret_key + "\\x1b]0;title\\x07"
            print("print", said)
            print("pieces", said[:5], end="", flush=True)
            print(said[5:])
            sys.stdout.buffer.write(f"buffer {said}\\n".encode())
            os.write(2, f"descriptor {said}\\n".encode())
            logging.getLogger("urllib3").warning("logging %s", said)
            structlog.get_logger().warning("structlog " + said, error=OSError(api_secret_key), keys=[said])
            subprocess.run(["echo", "child", said])
            subprocess.run(["printf", "unfinished %s", said], stdout=sys.stderr)
            warnings.warn("warnings " + said)
            yield {"id": 1}
        return orders
"""
WAYS = ("print", "pieces", "buffer", "descriptor", "structlog", "child", "unfinished")


def assert_masked(output, *ways):
    assert [way for way in ways if f"{way} ***\\x1b]0;title\\x07" not in output] == []
    assert TOKEN[5:] not in output and "\x07" not in output


def test_on_the_command_line(shop):
    shop.source(code=SOURCE)
    environment = {**os.environ, "SOURCES__SHOP__API_SECRET_KEY": TOKEN}
    with shop.spawn("pipeline", "run", "-s", "shop", "-y", env=environment) as process:
        assert_masked(process.communicate()[0], *WAYS, "logging", "warnings")
    assert shop.column() == [1]


@pytest.mark.xdist_group("airflow database")
def test_in_a_task(shop, run_dag, airflow_variables, capfd):
    shop.source(code=SOURCE, config='airflow_var = "SHOP"')
    airflow_variables({"SHOP": TOKEN})
    assert run_dag(build_dags(shop.root)["dlt_shop"]).success
    assert_masked("".join(capfd.readouterr()), *WAYS)
    assert shop.column() == [1]
