from dlt_ops_provider.checks.sensitive import Sensitive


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
