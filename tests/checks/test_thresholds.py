"""Thresholds, trends and dry runs, on whole runs."""

from contextlib import nullcontext
from datetime import UTC, datetime, timedelta

import pytest

from dlt_ops_provider.errors import AssertionFailedError
from dlt_ops_provider.project.window import Window


@pytest.mark.parametrize("on_failure", ["fail", "quarantine"])
def test_a_few_bad_rows_warn_and_a_flood_fails(shop, on_failure):
    limits = f'on_failure = "{on_failure}", warn_above = "1%", fail_above = "5%"'
    shop.source(checks=f"columns.id = {{ non_negative = {{ {limits} }} }}")
    for bad, outcome in ((10, "pass"), (11, "warn"), (50, "warn"), (51, "fail")):
        with pytest.raises(AssertionFailedError, match="51 of 1,000 rows") if outcome == "fail" else nullcontext():
            shop.run([{"id": id} for id in range(-bad, 1000 - bad)])
        assert shop.checks() == {"non_negative": (outcome, bad)}
    shop.run([])
    assert shop.checks() == {"non_negative": ("pass", 0)}
    times = shop.column("times_rejected", "_dlt_rejected")
    assert (len(times), sum(times)) == ((50, 71) if on_failure == "quarantine" else (0, 0))
    assert len(shop.column()) == 3000 - sum(times)


@pytest.mark.parametrize("hints", ['primary_key="id", write_disposition="merge"', ""], ids=["merge", "append"])
def test_a_quarantined_row_that_the_cursor_brings_again_does_not_count_towards_fail_above(shop, hints):
    checks = 'columns.n = { min = 0, on_failure = "quarantine", fail_above = "30%" }'
    shop.source(hints, arguments='c=dlt.sources.incremental("id")', checks=checks)
    rows = [{"id": id, "n": n} for id, n in enumerate([1, 1, 1, -1])]
    shop.run(rows)
    shop.run(rows)
    assert shop.checks() == {"min": ("quarantine", 1)}
    with pytest.raises(AssertionFailedError, match=r"2 of 3 rows, .* 30% even without the 1 that the cursor"):
        shop.run([*rows, {"id": 4, "n": -1}, {"id": 5, "n": 1}])
    shop.run([*rows, {"id": 4, "n": 1}])
    assert (shop.column(), len(shop.rejected())) == ([0, 1, 2, 4], 1)


@pytest.mark.parametrize(("check", "bad"), [("min = 0", -1), ("not_null = true", None)])
def test_a_bad_row_that_has_loaded_does_not_count_again_within_the_lag(shop, check, bad):
    hints, cursor = 'primary_key="id", write_disposition="merge"', 'c=dlt.sources.incremental("at", lag=1)'
    shop.source(hints, arguments=cursor, checks=f'columns.n = {{ {check}, fail_above = "30%" }}')
    rows = [{"id": id, "at": id, "n": n} for id, n in enumerate([1, 1, 1, bad])]
    shop.run(rows)
    shop.run(rows)
    with pytest.raises(AssertionFailedError, match="2 of 2 rows"):
        shop.run([row | {"n": bad} for row in rows])
    assert shop.select("orders", id="bigint", n="bigint") == [(0, 1), (1, 1), (2, 1), (3, bad)]


def test_a_row_is_held_once_with_every_reason_and_a_value_of_the_wrong_type_does_not_fail_the_run(shop):
    checks = """
        on_failure = "quarantine"
        columns.n = { min = 1, max = { value = 2, on_failure = "warn" } }
        columns.s = { not_null = true }
    """
    shop.source(checks=checks)
    shop.run([{"n": 3, "s": "a"}, {"n": 0, "s": float("nan")}, {"n": "many", "s": "a"}])
    assert shop.column("n") == [3]
    assert [reason for _, reason in shop.rejected()] == ["n='many' is not a number", "n=0 is below min 1; s is null"]
    assert shop.checks() == {"min": ("quarantine", 2), "max": ("warn", 2), "not_null": ("quarantine", 1)}


def test_a_load_far_from_the_usual_size_is_stopped(shop):
    shop.source('primary_key="id"', arguments='c=dlt.sources.incremental("at")', checks='row_count_change = "50%"')
    days = (datetime(2026, 1, 1, tzinfo=UTC) + timedelta(days=n) for n in range(99))

    def rows(count):
        day = next(days)
        return [{"id": id, "at": day + timedelta(seconds=id)} for id in range(count)]

    shop.run(rows(1000))
    assert shop.query("select outcome, left(violation, 11) from _dlt_ops_checks") == [("skipped", "no baseline")]
    for count in (990, 1010, 980, 1020, 1000, 1005):
        shop.run(rows(count))
    with pytest.raises(AssertionFailedError, match="row count 300 is 70% below the median 1000 of the last 7 runs"):
        shop.run(rows(300))
    shop.run(window=Window(start=datetime(2026, 1, 8, tzinfo=UTC), end=datetime(2026, 1, 9, tzinfo=UTC)))
    assert shop.checks() == {"row_count_change": ("skipped", None)}


def test_max_age_notices_a_source_that_falls_silent(shop):
    shop.source(arguments='c=dlt.sources.incremental("id")', checks='columns.at = { max_age = "3h" }')
    now = datetime.now(UTC)
    shop.run([{"id": 1, "at": now - timedelta(hours=2)}, {"id": 2, "at": now + timedelta(days=9000)}])
    shop.run()
    assert shop.checks() == {"max_age": ("pass", None)}
    shop.configure('columns.at = { max_age = "1h" }')
    with pytest.raises(AssertionFailedError, match=r"the newest at is 2\.0 hours old"):
        shop.run()


def test_a_dry_run_prints_the_verdicts_and_writes_nothing(shop):
    shop.source(
        arguments='c=dlt.sources.incremental("id")', checks='columns.id = { max = 2, on_failure = "quarantine" }'
    )
    shop.feed([{"id": 1}, {"id": 3}])
    output = shop.cli("pipeline", "run", "-s", "shop", "--dry-run").output
    assert "max (id)" in output
    assert "1 row(s) would load and 1 would be quarantined" in output
    assert not shop.warehouse.file.exists()

    shop.run([{"id": 1}])
    shop.configure("min_rows_per_load = 2")
    shop.feed([{"id": 1}, {"id": 2}])
    failed = shop.cli("pipeline", "run", "-s", "shop", "--dry-run")
    assert (failed.exit_code, "row count 1 is below" in failed.output) == (1, True)
    assert (shop.column(), shop.runs()) == ([1], ["completed"])
