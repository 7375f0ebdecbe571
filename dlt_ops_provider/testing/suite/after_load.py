"""The checks that query the destination after the load."""

import pytest

from dlt_ops_provider.errors import VerificationError
from dlt_ops_provider.stages.extract import extract
from dlt_ops_provider.stages.gate import gate
from dlt_ops_provider.stages.load import load
from dlt_ops_provider.stages.preflight import preflight
from dlt_ops_provider.stages.verify import verify
from dlt_ops_provider.testing.projects import Workshop

TWO_TABLES = """
@dlt.resource(name="orders", table_name="Sales", **HINTS)
def orders():
    yield from fed()

@dlt.source(name="shop")
def shop_source():
    return orders, dlt.resource([{"id": 1}, {"id": 2}], name="customers", **HINTS)
"""
EVERY_KIND = """
unique_in_table = ["id"]
columns.customerId.relationships = "customers.id"
sql = [
  { name = "percent", query = "select count(*) from sales where note like '%%s?' or note = '5%%'; -- the end" },
  { name = "with", query = "with s as (select * from sales) select max(id) from s", expect = { at_least = 2 } },
  { name = "broken", query = "select count(*) from nowhere", on_failure = "warn" },
  { name = "many", query = "select id from sales", on_failure = "warn" },
]
"""


class AfterLoadTests:
    def test_every_kind_of_check_runs_after_the_load(self, shop: Workshop) -> None:
        shop.source(code=TWO_TABLES, checks=EVERY_KIND)
        rows = [(1, 1, "5%"), (2, None, "5%%"), (2, 9, "b"), (None, 9, "c"), (None, 2, "d")]
        shop.feed([dict(zip(("id", "customerId", "note"), row, strict=True)) for row in rows])
        landed = shop.advance(preflight, extract, gate, load)
        assert shop.runs("status, records_loaded") == [("running", 7)]

        with pytest.raises(VerificationError, match=r"customerId has no parent in customers.id \(2 of 5 rows\)"):
            shop.advance(verify, run=landed)
        advisory = {"with": ("pass", None), "broken": ("warn", None), "many": ("warn", None)}
        failing = {"unique_in_table": ("fail", 1), "relationships": ("fail", 2), "percent": ("fail", 1)}
        assert shop.checks() == {**failing, **advisory}
        ((status, loaded, summary),) = shop.runs("status, records_loaded, error_summary")
        assert (status, loaded, shop.column("note", "sales")) == ("failed", 7, ["5%", "5%%", "b", "c", "d"])
        assert summary.startswith("VerificationError: the rows landed, but assertion 'unique_in_table' failed")
