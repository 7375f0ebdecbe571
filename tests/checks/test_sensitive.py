import sqlite3
from contextlib import closing

import pytest

from dlt_ops_provider.checks.sensitive import Sensitive
from dlt_ops_provider.errors import AssertionFailedError, DestinationError, SourceError
from dlt_ops_provider.project import redaction


def test_sensitive_values_stay_out_of_logs_checks_and_violations(shop, caplog):
    shop.write("quality.py", "def parses(row):\n    return row['id'] != 4 or int(row['Email'])\n")
    checks = """
        on_failure = "quarantine"
        schema = {}
        unique_columns = ["Email"]
        columns.id = { max = 4 }
        custom = [{ predicate = "quality:parses" }]
    """
    shop.source(checks=checks, config='sensitive_columns = ["email", "card.pin"]')
    rows = [
        {"id": 1, "Email": "ada@x", "card": {"pin": 1}},
        {"id": 2, "Email": "ada@x"},
        {"id": 3, "card": {"pin": "ada"}},
    ]
    shop.run([*rows, {"id": 4, "Email": "ada@y"}, {"id": 5}])

    assert [reason for _, reason in shop.rejected()] == [
        "Email=*** fails unique_columns",
        "column 'card__pin' has changed type from bigint: '***'",
        "row=*** fails quality:parses",
        "id=5 is above max 4",
    ]
    assert "ada" not in caplog.text + str(shop.query("select * from _dlt_ops_checks"))
    assert shop.rejected()[0][0] == rows[1]


def test_a_name_covers_its_field_at_any_depth():
    row = {"EMail": "a", "contacts": [{"e_mail": "b", "name": "c"}], "card": {"pin": 1, "kind": "d"}, "pin": 2}
    assert Sensitive(["e_mail", "card.pin"]).mask(row) == {
        "EMail": "***",
        "contacts": [{"e_mail": "***", "name": "c"}],
        "card": {"pin": "***", "kind": "d"},
        "pin": 2,
    }


def test_a_name_that_would_mask_nothing_is_refused(shop):
    model = "class Order(pydantic.BaseModel, extra='forbid'):\n    email: str = pydantic.Field(alias='emailAddress')\n"
    shop.source("columns=Order", before=model, config='sensitive_columns = ["email_adress"]')
    assert "did you mean 'emailAddress'?" in shop.cli("pipeline", "run", "-s", "shop").output
    shop.configure(config='sensitive_columns = ["email_address"]')
    assert shop.run([{"emailAddress": "a"}]).landed


def everything_shown(shop, caplog, *errors):
    commands = (("quarantine", "list"), ("quarantine", "list", "--json"), ("pipeline", "status", "--json"))
    return "\n".join([caplog.text, *map(str, errors), *(shop.cli(*each, "-s", "shop").output for each in commands)])


@pytest.mark.parametrize(
    "value",
    [[{"email": "ada@example.com"}], {"to": {"email": "ada@example.com"}}, '{"email": "ada@example.com"}'],
    ids=["a list", "an object", "JSON text"],
)
def test_a_value_inside_another_shows_nowhere(shop, caplog, value):
    checks = 'columns.v = { accepted_values = ["a"], on_failure = "%s" }'
    shop.source('columns={"v": {"data_type": "json"}}', config='sensitive_columns = ["email"]', checks=checks % "fail")
    with pytest.raises(AssertionFailedError) as refusal:
        shop.run({"id": 1, "v": value})
    shop.configure(checks % "quarantine", config='sensitive_columns = ["email"]')
    shop.run()
    assert len(shop.rejected()) == 1
    ledger = shop.query("select * from _dlt_ops_runs"), shop.query("select * from _dlt_ops_checks")
    assert "ada@" not in everything_shown(shop, caplog, refusal.value, ledger)


def test_a_row_held_before_its_column_was_marked_is_masked(shop, caplog):
    checks = 'on_failure = "quarantine"\ncolumns.email.max_length = 3'
    shop.source(checks=checks)
    shop.run({"id": 1, "email": "ada@example.com"})
    caplog.clear()
    assert "ada@" in everything_shown(shop, caplog)
    shop.configure(checks, config='sensitive_columns = ["email"]')
    shown = everything_shown(shop, caplog)
    assert "ada@" not in shown and "email=*** fails max_length" in shown


def test_a_databases_error_does_not_quote_a_sensitive_value(shop, caplog):
    shop.source(config='sensitive_columns = ["email"]')
    shop.run({"email": "ada@example.com"})
    shop.query("create unique index one_each on orders (email)")
    with pytest.raises(DestinationError, match="ConstraintException") as refusal:
        shop.run()
    assert "ada@" not in everything_shown(shop, caplog, refusal.value, shop.query("select * from _dlt_ops_runs"))


def test_a_secret_in_a_held_row_is_masked_and_the_row_still_replays_whole(shop, caplog, monkeypatch):
    monkeypatch.setenv("SOURCES__TOKEN", "tok-3141592653")
    shop.source(arguments="token=dlt.secrets.value", checks='on_failure = "quarantine"\ncolumns.url.max_length = 3')
    shop.run({"id": 1, "url": "/next?key=tok-3141592653"})
    redaction._secrets.clear()  # as in another process
    shown = everything_shown(shop, caplog) + shop.cli("quarantine", "export", "-s", "shop").output
    assert "tok-314" not in shown and "/next?key=***" in shown
    shop.configure()
    shop.run(trigger="replay")
    assert shop.column("url") == ["/next?key=tok-3141592653"]


@pytest.mark.parametrize("name", ["email", "mail"])
def test_either_name_of_a_models_field_covers_it(shop, caplog, name):
    model = "class Order(pydantic.BaseModel):\n    email: str = pydantic.Field(serialization_alias='mail')\n"
    checks = 'on_failure = "quarantine"\ncolumns.mail.max_length = 3'
    shop.source("columns=Order", before=model, config=f'sensitive_columns = ["{name}"]', checks=checks)
    assert shop.run({"email": "ada@example.com"}).rejected == 1
    assert "ada@" not in everything_shown(shop, caplog)


def test_keys_inside_a_sensitive_field_and_text_in_place_of_its_object_are_masked(shop, caplog):
    shop.source(config='sensitive_columns = ["notes", "card.number"]', checks='schema = { on_failure = "quarantine" }')
    shop.run({"id": 1, "notes": {"a": 1}, "card": {"number": "1"}})
    assert shop.run({"id": 2, "notes": {"ada@example.com": 1}}, {"id": 3, "card": "4111-4111"}).rejected == 2
    shown = everything_shown(shop, caplog, shop.query("select * from _dlt_ops_checks"))
    assert "ada@" not in shown and "4111-" not in shown


def test_an_error_of_dlts_own_source_does_not_quote_a_value(shop, caplog):
    with closing(sqlite3.connect(shop.root / "app.db")) as connection:
        connection.executescript("create table orders (born date); insert into orders values ('ada@example.com')")
    shop.settings(extra='[sources.shop]\ncredentials = "sqlite:///app.db"\nreflection_level = "minimal"')
    shop.configure(config='uses = "dlt.sources.sql_database:sql_database"\nsensitive_columns = ["born"]')
    with pytest.raises(SourceError, match="ValueError") as refusal:
        shop.run()
    assert "ada@" not in everything_shown(shop, caplog, refusal.value, refusal.value.trace)
