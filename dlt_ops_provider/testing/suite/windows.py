"""A window that overlaps loaded rows adds only the others."""

import pytest

from dlt_ops_provider.stages.extract import extract
from dlt_ops_provider.stages.gate import gate
from dlt_ops_provider.stages.ledger import ledger
from dlt_ops_provider.stages.load import load
from dlt_ops_provider.stages.preflight import preflight
from dlt_ops_provider.stages.record import Run
from dlt_ops_provider.testing.forms import Row
from dlt_ops_provider.testing.projects import Workshop
from dlt_ops_provider.testing.suite.steps import MERGE, TWO_FORMS, days, dying, merging, noon

CURSOR = 'cursor=dlt.sources.incremental("at")'
KEYED = 'primary_key="id"'


def daily(last: int = 12, **more: object) -> list[Row]:
    return [{"id": day, "at": noon(day), **more} for day in range(1, last + 1)]


class WindowTests:
    @pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1), (1, 2, 0)])
    def test_in_any_order_each_appended_row_is_there_once(self, shop: Workshop, order: tuple[int, ...]) -> None:
        shop.source(code=TWO_FORMS.format(hints=KEYED, arguments=CURSOR))
        lines = [{"parts": [1, 2]}]
        shop.feed([*daily(lines=lines), {"id": 6, "at": noon(7), "lines": lines}])
        for position in order:
            shop.run(window=[days(5, 7), days(7, 9), None][position])
        assert shop.column() == shop.column(table="frames") == sorted([*range(1, 13), 6])
        assert len(shop.column("value", "orders__lines__parts")) == 26

    def test_a_window_that_dies_and_one_without_rows_are_recorded(self, shop: Workshop) -> None:
        shop.source(KEYED, arguments=CURSOR)
        shop.run(daily(), window=days(20, 21))
        shop.run(window=days(1, 2))
        run = shop.advance(preflight, extract, gate, run=Run(source="shop", window=days(2, 4)))
        with dying():
            shop.advance(load, run=run)
        shop.advance(load, load, ledger, run=run)
        assert shop.column() == [1, 2, 3, 4]
        assert shop.select("_dlt_ops_runs", window_start="timestamp", records_loaded="bigint") == [
            (days(1, 2).start, 2),
            (days(2, 4).start, 2),
            (days(20, 21).start, 0),
        ]

    def test_a_window_keeps_a_version_that_is_later_by_a_microsecond_of_epoch_text(self, shop: Workshop) -> None:
        shop.source(MERGE, arguments=CURSOR, config='cursor_units = { orders = "seconds" }')
        older, newer = (f"{noon(5).timestamp():.0f}.00000{last}" for last in (1, 2))
        with merging(shop):
            shop.run([{"id": 1, "at": newer, "n": 2}])
            shop.run([{"id": 1, "at": older, "n": 1}], window=days(5, 6))
            assert shop.column("n") == [2]

    def test_a_merged_window_adds_new_keys_and_keeps_a_later_version_of_a_known_one(self, shop: Workshop) -> None:
        shop.source(MERGE, arguments=CURSOR)
        with merging(shop):
            for day, ids in [(5, [1, 2]), (3, [3, 4]), (1, [2, 5])]:
                shop.run([{"id": id, "at": noon(day), "n": day, "lines": [day]} for id in ids], window=days(day, day))
            assert shop.select("orders", id="bigint", n="bigint") == [(1, 5), (2, 5), (3, 3), (4, 3), (5, 1)]
            assert shop.column("value", "orders__lines") == [1, 3, 3, 5, 5]

    def test_a_merge_keeps_the_latest_of_one_loads_versions(self, shop: Workshop) -> None:
        shop.source(MERGE, arguments=CURSOR)
        with merging(shop):
            shop.run([{"id": id, "at": noon(day), "lines": [day]} for id, day in [(1, 2), (1, 3), (2, 5), (2, 4)]])
            assert shop.column("value", "orders__lines") == [3, 5]
