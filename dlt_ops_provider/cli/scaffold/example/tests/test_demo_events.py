"""Run with `pytest`. It needs no destination and no secret."""

from pathlib import Path

from dlt_ops_provider.testing import run_gate

ROOT = Path(__file__).parents[1]
SIGNUP = {"id": 1, "kind": "signup", "occurred_at": "2026-01-01T08:15:00Z"}


def test_an_event_loads_unless_another_lacks_its_kind():
    result = run_gate(ROOT, "demo_events", {"events": [SIGNUP]})
    assert ([row["id"] for row in result.loaded["events"]], result.held) == ([1], [])

    result = run_gate(ROOT, "demo_events", {"events": [SIGNUP, {**SIGNUP, "id": 2, "kind": None}]})
    assert "kind" in result.refusal
    assert result.loaded["events"] == []
