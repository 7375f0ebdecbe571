"""The example distribution, really installed, and distributions that are broken."""

import json
import re
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest

from dlt_ops_provider.errors import ConfigError, PluginError
from dlt_ops_provider.stages.preflight import preflight
from dlt_ops_provider.testing.projects import cli
from tests.harness.specimens import Specimen as S
from tests.harness.specimens import assert_as_expected, found, validated

REPOSITORY = Path(__file__).parents[2]


def doctor(*root):
    result = cli(*root, "plugins", "doctor", "--json")
    entries = json.loads(result.stdout)
    return result.exit_code, {(each["name"], each["distribution"]): each["state"] for each in entries}


def test_the_built_ins_are_healthy_outside_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = cli("plugins", "doctor")
    assert result.exit_code == 0
    assert re.search(r"validators +core +airflow-provider-dlt-ops +ok", result.stdout)


def test_loading_every_plugin_does_not_import_airflow():
    code = """
        import sys
        from dlt_ops_provider.plugins import Registry
        from dlt_ops_provider.rules.catalog import Catalog
        assert "airflow_var_required" in Catalog.load(Registry({})).rules and "airflow" not in sys.modules
    """
    assert subprocess.run([sys.executable, "-c", dedent(code)]).returncode == 0


def test_a_run_imports_no_destination_but_its_own(shop, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    shop.source()
    shop.feed({"id": 1})
    with shop.spawn("pipeline", "run", "-s", "shop", "-y") as process:
        imports = process.stdout.read()
    assert shop.column() == [1]
    assert "dlt_ops_provider.destinations.apply" in imports
    assert not re.findall(r"dlt_ops_provider\.destinations\.(?:lake|bigquery|snowflake|postgres)\S*", imports)


def test_a_collision_is_an_error_until_one_is_picked(site, install, faulty, shop):
    install(site)
    faulty("", destination="sqlalchemy = dlt_ops_provider:DestinationAdapter")
    shop.source(config='destination = "dummy"')
    code, states = doctor("--root", shop.root)
    assert (code, states["sqlalchemy", "dlt-ops-acme"], states["jsonl", "dlt-ops-acme"]) == (1, "collision", "ok")
    with pytest.raises(PluginError, match=r"pick one under \[dlt_ops.plugins.destination\]"):
        shop.advance(preflight)

    shop.settings('plugins.destination.sqlalchemy = "dlt_ops_acme"')
    code, states = doctor("--root", shop.root)
    assert (code, states["sqlalchemy", "dlt-ops-acme"]) == (0, "ok")
    assert states["sqlalchemy", "faulty"] == "not picked"


def test_a_run_uses_the_examples_check_backend_and_sink(site, install, shop, tmp_path):
    install(site)
    alerts, token = tmp_path / "alerts.jsonl", tmp_path / "token"
    token.write_text("open-sesame\n")
    shop.settings(f'alert_sinks = ["jsonl"]\nalert_sink.jsonl.path = "{alerts}"')
    shop.source(
        code="""
        @dlt.source(name="shop")
        def shop_source(token=dlt.secrets.value):
            assert token == "open-sesame"
            return dlt.resource(fed(), name="orders")
        """,
        config=f'secrets.token.file = "{token}"',
        checks='lowercase = { value = "email", on_failure = "quarantine" }',
    )
    shop.run({"id": 1, "email": "a@example.com"}, {"id": 2, "email": "B@example.com"})
    assert shop.column() == [1]
    assert [violation for _, violation in shop.rejected()] == ["email has capitals"]
    assert json.loads(alerts.read_text())["kind"] == "quarantine"


def test_validate_with_other_peoples_plugins(site, install, faulty, tmp_path):
    install(site)
    faulty(
        """
        from dlt_ops_provider import RuleSpec
        def rules():
            yield RuleSpec("divides", lambda context: 1 / 0)
            yield RuleSpec("idle", lambda context: 1 / 0, default_on=False)
        class Backend: ...
        """,
        validators="faulty = faulty:rules",
        alert_sink="pager = faulty:Missing",
        secret_backend="vault = faulty:Backend",
        destination="dummy = faulty:Backend",
    )
    owner = 'owner = "data"\n'
    specimens = {
        "owned": S(config=owner),
        "ownerless": S("owner_required", "@ [sources.ownerless.dlt_ops]"),
        "exempt": S(config='rule_exemptions.owner_required = "being handed over"'),
        "no_column": S("assertion_columns_exist", config=owner, checks='lowercase = "email"'),
        "no_fetch": S(
            "secret_backend_registered",
            "no fetch method",
            signature="token=None",
            config=owner + 'secrets.token.vault = "x"',
        ),
        "no_adapter": S("destination_capability", "not a subclass", config=owner + 'destination = "dummy"'),
    }
    report = validated(tmp_path / "project", specimens)
    for name, specimen in specimens.items():
        assert_as_expected(report, name, specimen)
    broken, crashed = found(report, None)
    assert broken.rule == "plugins" and "'pager' of faulty failed to load" in broken.message
    assert crashed.rule == "divides" and "ZeroDivisionError" in crashed.message


@pytest.mark.parametrize(
    ("code", "says"),
    [
        ("import not_installed", "failed to load: ModuleNotFoundError"),
        ("raise SystemExit", "failed to load: SystemExit"),
        ("rules = lambda: 1 / 0", "failed to list its rules: ZeroDivisionError"),
        ("rules = lambda: ['a']", "returned a str in place of a RuleSpec"),
        ("from dlt_ops_provider import RuleSpec\nrules = lambda: [RuleSpec('import_safety', list)]", "which is taken"),
    ],
)
def test_a_broken_plugin_fails_the_doctor_and_every_run(faulty, shop, code, says):
    faulty(code, validators="aaa = faulty:rules")
    shop.source()
    exit_code, states = doctor("--root", shop.root)
    assert exit_code == 1
    assert {key: state for key, state in states.items() if state != "ok"} == {("aaa", "faulty"): "broken"}
    with pytest.raises(PluginError, match=says):
        shop.advance(preflight)


def test_the_manual_quotes_the_example_as_it_is():
    example = "".join(file.read_text() for file in (REPOSITORY / "examples/plugin").glob("*.*"))
    blocks = re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/plugins.md").read_text(), re.DOTALL)
    assert len(blocks) == 4
    assert [block for block in blocks if block not in example] == []


def test_an_assertion_type_cannot_take_a_reserved_name(faulty, shop):
    faulty("", assertion="custom = dlt_ops_provider.checks.builtin:MinRows")
    shop.source()
    with pytest.raises(ConfigError, match="reserved assertion name 'custom'"):
        shop.advance(preflight)
