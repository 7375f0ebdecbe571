"""Run with `pytest`. It needs no destination and no secret."""

from pathlib import Path

from dlt_ops_provider.testing import run_gate

ROOT = Path(__file__).parents[1]


def test_an_event_without_a_kind_is_held_and_the_others_load():
    events = [
        {"id": 1, "kind": "signup", "occurred_at": "2026-01-01T08:15:00Z"},
        {"id": 2, "kind": "", "occurred_at": "2026-01-01T11:40:00Z"},
    ]
    result = run_gate(ROOT, "demo_events", {"events": events})
    assert [row["id"] for row in result.loaded["events"]] == [1]
    assert [(held.row["id"], held.checks) for held in result.held] == [(2, ["min_length"])]
