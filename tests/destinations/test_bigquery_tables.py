"""BigQuery's decimals, its names, and tables that an administrator has restricted."""

import re
from decimal import Decimal
from unittest.mock import patch

import dlt
import pyarrow as pa
import pytest
import sqlglot
from sqlglot import exp

from dlt_ops_provider.destinations.bigquery.adapter import TypeMapper
from dlt_ops_provider.errors import AssertionFailedError, DestinationCapabilityError, SchemaError
from dlt_ops_provider.stages.preflight import preflight
from dlt_ops_provider.testing.projects import Workshop
from tests.harness import bigquery_wire

services = pytest.mark.services
EVOLVES = 'schema_contract_evolve_reason = "it grows"'


@pytest.fixture
def shop(tmp_path, bigquery_warehouse):
    return Workshop(tmp_path / "project", bigquery_warehouse)


@pytest.fixture
def wire(monkeypatch):
    return bigquery_wire.tap(monkeypatch)


def forbidding(path):
    """The emulator has no permissions."""
    from google.api_core.exceptions import Forbidden
    from google.cloud.bigquery._http import Connection

    request = Connection.api_request

    def refuse(connection, *arguments, **options):
        if (options.get("path") or arguments[1]).endswith(path):
            raise Forbidden("Access Denied", errors=[{"reason": "accessDenied"}])
        return request(connection, *arguments, **options)

    return patch.object(Connection, "api_request", refuse)


def accept_text(shop, column):
    with pytest.raises(AssertionFailedError):
        shop.run({"id": 2, column: "many"})
    return " ".join(shop.cli("schema", "accept", "-s", "shop", "-y").output.split())


def test_every_decimal_gets_the_smallest_type_that_bigquery_allows():
    mapper = TypeMapper(dlt.destinations.bigquery().capabilities())
    for scale in range(39):
        for precision in range(max(scale, 1), scale + 39):
            name = "NUMERIC" if scale <= 9 and precision <= scale + 29 else "BIGNUMERIC"
            column = {"name": "n", "data_type": "decimal", "precision": precision, "scale": scale}
            assert mapper.to_destination_type(column, {"name": "t"}) == f"{name}({precision},{scale})"
    assert mapper.to_destination_type({"name": "n", "data_type": "decimal"}, {"name": "t"}) == "NUMERIC(38,9)"


@services
def test_decimals_are_created_and_widened_within_bigquerys_digits(shop, wire):
    """The emulator keeps an unsized BIGNUMERIC in 38 digits, so it cannot be given 30 before the point."""
    shop.source(config=EVOLVES)
    for digits in (10, 38, 38):
        shape = pa.schema({"price": pa.decimal128(digits, 2), "total": pa.decimal128(38, 2)})
        shop.run(pa.Table.from_pylist([{"price": Decimal(10 ** min(digits - 3, 19)), "total": Decimal("1.25")}], shape))
    assert wire.statements(r"CREATE TABLE.*`price` NUMERIC\(10,2\).*`total` BIGNUMERIC\(38,2\)")
    assert wire.statements(r"`price` SET DATA TYPE BIGNUMERIC\(38,2\)")
    assert shop.column("price") == [10**7, 10**19, 10**19]


@services
@pytest.mark.parametrize(("precision", "scale"), [(39, 0), (40, 39)])
def test_a_decimal_that_no_type_holds_is_refused(shop, precision, scale):
    shop.source()
    with pytest.raises(SchemaError, match=rf"column 'n' is a decimal\({precision},{scale}\)"):
        shop.run(pa.table({"n": pa.array([Decimal(1)], pa.decimal256(precision, scale))}))
    assert "orders" not in shop.warehouse.tables()


@services
def test_a_table_with_a_row_access_policy_is_not_retyped(shop, wire):
    shop.source(config=EVOLVES)
    shop.run({"id": 1, "n": 1})
    shop.query(
        f"create row access policy everyone on `{shop.warehouse.path}.orders` "
        "grant to ('allAuthenticatedUsers') filter using (true)"
    )
    with pytest.raises(SchemaError, match=r"orders\.n from bigint to double in a table with row access policies"):
        shop.run({"id": 2, "n": 1.5})
    assert "orders.n from bigint to text in a table with row access policies" in accept_text(shop, "n")
    assert (shop.column("n"), wire.statements("CREATE OR REPLACE|SET DATA TYPE")) == ([1], [])


@services
def test_an_account_that_cannot_list_policies_retypes_only_in_place(shop):
    shop.source(config=EVOLVES)
    shop.run({"id": 1, "n": 1, "m": 1})
    with forbidding("/rowAccessPolicies"):
        shop.run({"id": 2, "n": 1.5})
        assert "Grant the account bigquery.rowAccessPolicies.list" in accept_text(shop, "m")
    assert (shop.column("n"), shop.warehouse.columns("orders")["m"]) == ([1, 1.5], "INTEGER")


@services
def test_a_table_with_policy_tags_is_not_copied(shop):
    from google.cloud.bigquery import PolicyTagList, SchemaField

    shop.source()
    shop.run({"id": 1, "n": 1})
    table, tags = shop.warehouse.table("orders"), PolicyTagList(["projects/p/locations/us/taxonomies/1/policyTags/2"])
    table.schema = [*table.schema, SchemaField("email", "STRING", policy_tags=tags)]
    shop.warehouse.client.update_table(table, ["schema"])
    assert "in a table with policy tags" in accept_text(shop, "n")
    assert shop.warehouse.table("orders").schema[-1].policy_tags == tags


@services
@pytest.mark.parametrize("table", ["orders", "orders__lines"])
def test_a_table_whose_rows_are_hidden_from_the_account_is_refused_at_preflight(shop, table):
    shop.source()
    shop.run({"id": 1, "lines": [1]})
    refused = pytest.raises(DestinationCapabilityError, match=rf"every row of table '{table}'.*FILTER USING \(TRUE\)")
    with forbidding(f"/tables/{table}/data"), refused:
        shop.advance(preflight)


@services
def test_a_table_that_requires_a_partition_filter_is_refused_with_the_statement_that_mends_it(shop):
    shop.source("columns={'day': {'data_type': 'date', 'partition': True}}")
    shop.run({"id": 1, "day": "2026-01-01"})
    shop.query("create table other (day date) partition by day options (require_partition_filter = true)")
    shop.query("alter table orders set options (require_partition_filter = true)")
    with pytest.raises(DestinationCapabilityError, match="table 'orders' requires a partition filter") as refused:
        shop.advance(preflight)
    shop.query(re.search("ALTER TABLE.*", str(refused.value))[0])
    shop.run({"id": 2, "day": "2026-01-02"})
    assert shop.column() == [1, 2]


@services
def test_retyping_and_checks_qualify_a_column_that_is_named_like_its_table(shop, wire):
    """BigQuery takes a bare name for the table's row before a column. The emulator does the opposite."""
    checks = 'unique_in_table = ["orders"]\ncolumns.orders.relationships = "orders.orders"'
    shop.source(checks=checks)
    shop.run({"id": 1, "orders": 1, "t": 1, "c": 1, "p": 1})
    accept_text(shop, "orders")
    shop.run()
    assert shop.column("orders") == ["1", "many"]
    for pattern in ("CREATE OR REPLACE", "groups_of_rows", r"count\(\*\).*NOT EXISTS"):
        tree = sqlglot.parse_one(wire.statements(pattern)[-1], dialect="bigquery")
        columns = [each for each in tree.find_all(exp.Column) if each.name == "orders"]
        assert columns and all(each.table for each in columns), tree.sql()
    assert tree.args["from_"].this.alias not in shop.warehouse.columns("orders")
