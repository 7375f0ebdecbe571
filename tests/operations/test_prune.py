"""The ledger says what happened, and nothing later depends on its old rows."""

from datetime import UTC, datetime

from dlt_ops_provider.project.window import Window


def day(number):
    return datetime(2026, 1, number, tzinfo=UTC)


def test_pruning_changes_no_later_load(anywhere):
    checks = 'on_failure = "quarantine"\ncolumns.id.max = {}'
    anywhere.source('primary_key="id"', arguments='c=dlt.sources.incremental("at")', checks=checks.format(4))
    rows = [{"id": number, "at": day(number)} for number in range(1, 6)]
    anywhere.run(rows[:2])
    anywhere.run(rows, window=Window(start=day(2), end=day(6)))
    assert anywhere.runs("records_extracted, records_loaded, records_rejected, records_skipped") == [
        (2, 2, 0, 0),
        (4, 2, 1, 1),
    ]
    assert "No run is that old" in anywhere.cli("pipeline", "prune", "--older-than", "1d", "-y").output
    anywhere.query("update _dlt_ops_runs set started_at = '2020-01-01 00:00:00' where true")
    assert anywhere.cli("pipeline", "prune", "--older-than", "180d").exit_code != 0
    assert "Deleted 2 run(s)" in anywhere.cli("pipeline", "prune", "--older-than", "180d", "-y").output
    assert (anywhere.runs(), anywhere.column("run_id", "_dlt_ops_checks"), len(anywhere.rejected())) == ([], [], 1)

    anywhere.configure(checks.format(5))
    assert anywhere.run(trigger="replay").replayed == 1
    assert (anywhere.run().rows, anywhere.column()) == (0, [1, 2, 3, 4, 5])
