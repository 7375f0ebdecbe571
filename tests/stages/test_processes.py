"""Runs as real processes: killed, interrupted, side by side, and waiting for each other."""

import os
import signal

import duckdb
import pytest

from tests.harness.servers import wait_for

pytestmark = pytest.mark.slow

STALLS = """
    import time

    @dlt.source(name="shop")
    def shop_source():
        def orders():
            yield {"id": 1}
            while Path(__file__).with_name("stall").exists():
                Path(__file__).with_name("stalled").touch()
                time.sleep(0.05)
        return dlt.resource(orders)
"""


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_run_that_died_shows_as_failed_and_its_folders_go(shop, state_home, how):
    shop.source(code=STALLS)
    stall = shop.write("sales/source/stall", "")
    with shop.spawn(
        "pipeline", "run", "-s", "shop", "-y", preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        wait_for(stall.with_name("stalled").exists, "the extract")
        assert "running" in shop.cli("pipeline", "status").output
        process.send_signal(how)
        process.communicate()
    assert "failed" in shop.cli("pipeline", "status").output

    stall.unlink()
    for folder in state_home.glob("work/*"):
        os.utime(folder, (0, 0))
    shop.run()
    assert (shop.column(), shop.runs()) == ([1], ["failed", "completed"])
    assert not [path for path in state_home.rglob("*") if path.is_file()]


def test_a_busy_duckdb_file_is_waited_for_within_lock_timeout(shop):
    shop.source()
    shop.feed([{"id": 1}])
    with duckdb.connect(shop.warehouse.file):
        shop.settings("lock_timeout = 0.2")
        with shop.spawn("pipeline", "run", "-s", "shop", "-y") as impatient:
            assert "for more than 0.2 s; close it there, or raise lock_timeout" in impatient.communicate()[0]
        shop.settings()
        patient = shop.spawn("pipeline", "run", "-s", "shop", "-y")
        next(line for line in patient.stdout if "Waiting up to 600 s" in line)
    patient.communicate()
    assert shop.column() == [1]


def test_sources_that_share_a_dataset_make_their_first_load_at_once(anywhere):
    names = [f"store_{number}" for number in range(3)]
    for number, name in enumerate(names):
        anywhere.source('write_disposition="merge", primary_key="id"', name=name, config='shared_tables = ["orders"]')
        anywhere.feed([{"id": id, "lines": [1]} for id in range(number * 500, number * 500 + 500)], name=name)
    for process in [anywhere.spawn("pipeline", "run", "-s", name, "-y") for name in names]:
        output = process.communicate()[0]
        assert process.returncode == 0, output
    assert anywhere.column() == list(range(1500))
    assert len(anywhere.column("value", "orders__lines")) == 1500
    assert anywhere.runs() == ["completed"] * 3
