"""dlt's file readers hand over the digits that a file has."""

from decimal import Decimal

import pytest

from dlt_ops_provider.errors import AssertionFailedError
from tests.harness.contracts import KEY, contract

HOLD = 'on_failure = "quarantine"\nschema = {}'


def reads(shop, reader, config="", checks=""):
    shop.settings(extra='[sources.shop]\nbucket_url = "inbox"')
    checks = f"\n[sources.shop.dlt_ops.assertions.shop]\n{checks}" * bool(checks)
    shop.configure(config=f'uses = "dlt.sources.filesystem:{reader}"\n{config}{checks}')


def test_a_long_integer_is_not_rounded_for_its_neighbours(shop):
    reads(shop, "read_csv", checks=HOLD)
    shop.write("inbox/a.csv", "id,ref,code\n1,9007199254740993,1234567890123456789\n2,1,n/a\n")
    shop.run()
    shop.write("inbox/b.csv", "id,ref,code\n3,1234567890123456789,a\n4,5.0,a\n5,1.5,a\n")
    shop.run()
    assert shop.column("ref", "shop") == [1, 5, 9007199254740993, 1234567890123456789]
    assert shop.column("code", "shop") == ["1234567890123456789", "a", "a", "n/a"]
    assert [row["id"] for row, _ in shop.rejected()] == [5]


def test_a_number_too_small_for_a_float_is_not_loaded_as_zero(shop):
    reads(shop, "read_csv", checks=HOLD)
    shop.write("inbox/a.csv", "id,p\n1,0.05\n")
    shop.run()
    shop.write("inbox/b.csv", "id,p\n2,1e-400\n3,2.5e-120\n4,1.23456e-320\n5,0\n")
    shop.run()
    assert shop.query("select id, p from shop order by id") == [(1, 0.05), (3, 2.5e-120), (5, 0)]
    assert sorted(row["p"] for row, _ in shop.rejected()) == ["1.23456e-320", "1e-400"]


def test_a_contract_gets_every_digit_and_rounds_none(shop):
    reads(shop, "read_csv", KEY, HOLD)
    amount = "name: amount, logicalType: number, physicalType: 'decimal(38,18)'"
    file = contract(shop, amount, "name: at, logicalType: timestamp")
    file.write_text(file.read_text().replace("orders", "shop"))
    lines = ["amount,at", "1.123456789012345678,2026-01-01T00:00:00Z", "2,2026-01-01T00:00:00.123456789Z", "3,20260101"]
    shop.write("inbox/a.csv", "\n".join(lines))
    shop.run()
    assert (shop.column("amount", "shop"), len(shop.rejected())) == ([Decimal("1.123456789012345678")], 2)


def test_json_integers_past_64_bits_are_not_made_one_float(shop):
    reads(shop, "read_jsonl", 'resources.shop = { primary_key = "iccid" }')
    shop.write("inbox/a.jsonl", '{"iccid": 89014103211118510720}\n{"iccid": 89014103211118510721}\n')
    with pytest.raises(AssertionFailedError, match="'iccid' does not fit in 64 bits"):
        shop.run()


def test_a_cursor_can_have_a_space_in_its_name(shop):
    reads(shop, "read_csv", 'resources.shop = { cursor = "Order Date" }')
    shop.write("inbox/a.csv", "id,Order Date\n1,2026-01-01\n")
    assert [shop.run().rows, shop.run().rows] == [1, 0]
