"""The quarantine stores a placeholder for a secret, and a replay loads the secret or says why it cannot."""

import json

from dlt_ops_provider.project import redaction

TOKEN, PIN = "tok-3141592653", 271828
CHECKS = 'on_failure = "quarantine"\ncolumns.amount.non_negative = true'


def test_a_replay_puts_the_secret_back_and_never_loads_a_mask(shop, traces, monkeypatch, tmp_path):
    def replay(*arguments):
        redaction._secrets.clear()  # as in another process
        return traces.command("quarantine", "replay", *arguments)

    monkeypatch.setenv("SOURCES__TOKEN", TOKEN)
    monkeypatch.setenv("SOURCES__PIN", str(PIN))
    arguments = "token: str = dlt.secrets.value, pin: str = dlt.secrets.value"
    hints = "primary_key='id', write_disposition='merge', columns={'body': {'data_type': 'binary'}}"
    shop.source(hints, arguments=arguments, checks=CHECKS)
    rows = [{"id": f"{n}?key={TOKEN}", "amount": -1, "url": f"/{n}?key={TOKEN}", "pin": PIN} for n in range(4)]
    rows[2]["body"] = b"\xff" + TOKEN.encode()
    traces.run(rows)
    assert "\u00ff<secret " in str(shop.column("row_json", "_dlt_rejected"))
    traces.look_everywhere()
    traces.assert_found_only({TOKEN: (), str(PIN): ()})
    traces.run(rows[3] | {"amount": 1})
    assert shop.column("state", "_dlt_rejected") == ["open", "open", "open", "superseded"]

    shop.configure()
    exported = sorted(
        map(json.loads, shop.cli("quarantine", "export", "-s", "shop").stdout.splitlines()),
        key=lambda entry: entry["row"]["id"],
    )
    exported[0]["row"]["amount"] = 5
    exported[1]["row"]["url"] = "/edited?key=***"
    (tmp_path / "edited").write_text("\n".join(map(json.dumps, exported[:2])))
    assert "1 row(s) stay in quarantine: an edited value still has ***" in replay("--from-file", tmp_path / "edited")

    monkeypatch.setenv("SOURCES__TOKEN", "tok-rotated")
    assert "2 row(s) stay in quarantine: it held a secret (sources.pin, sources.token) that has changed" in replay()
    exported[1]["row"] |= {"id": "1", "url": "/1"}
    (tmp_path / "edited").write_text(json.dumps(exported[1]))
    replay("--from-file", tmp_path / "edited")

    monkeypatch.setenv("SOURCES__TOKEN", TOKEN)
    replay()
    assert shop.query("select id, amount, url, pin from orders order by id") == [
        (f"0?key={TOKEN}", 5, f"/0?key={TOKEN}", PIN),
        ("1", -1, "/1", PIN),
        (f"2?key={TOKEN}", -1, f"/2?key={TOKEN}", PIN),
        (f"3?key={TOKEN}", 1, f"/3?key={TOKEN}", PIN),
    ]
    assert shop.column("body")[0] == rows[2]["body"]
