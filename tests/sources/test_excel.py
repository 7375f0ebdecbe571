"""Workbooks as people save them."""

import io
from datetime import UTC, date, datetime, time

import pytest
import xlsxwriter

from dlt_ops_provider.errors import SourceError
from tests.sources.test_deliveries import refuses, zipped
from tests.sources.test_formats import HOLD, ROWS, landed, reads

TABLE = [("id", "name", "amount"), *ROWS]


def workbook(**sheets):
    """Each sheet is a list of rows, or a dict of them by their first cell. A pair is a formula and its value."""
    content = io.BytesIO()
    with xlsxwriter.Workbook(content, {"default_date_format": "dd/mm/yyyy hh:mm", "remove_timezone": True}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            sheet.add_write_handler(
                tuple, lambda to, row, column, pair, _=None: to.write_formula(row, column, pair[0], None, pair[1])
            )
            if name == "hidden":
                sheet.hide()
            for start, row in (rows if isinstance(rows, dict) else {f"A{n}": r for n, r in enumerate(rows, 1)}).items():
                sheet.write_row(start, row)
    return content.getvalue()


def test_every_layout_gives_the_rows_of_the_plain_sheet(shop):
    header, first, second = TABLE
    files = {
        "a title": workbook(s=[["Returns"], ["Made by:", "Sales"], [], header, [], first, ["", " "], header, second]),
        "offset": workbook(s={"C4": header, "C5": first, "C6": second}),
        "other sheets": workbook(empty=[], s=TABLE, hidden=[["x"]]),
        "formulas": workbook(s=[header, [("=0+1", 1), ('="Anna"', "Anna"), 1250.5], second]),
        "numbers as text": workbook(s=[[" ID", "Name", "Amount"], ["1", "Anna", "1250.5"], second]),
        "zipped": zipped({"a.xlsx": workbook(s=TABLE)}),
    }
    reads(shop, files | {"no cells": workbook(s=[])}, kind="excel")
    assert landed(shop) == sorted(ROWS * len(files))
    reads(shop, {"offset": workbook(s=TABLE[:2])}, kind="excel")
    assert shop.query("select id from shop where _dlt_file = 'inbox/offset'") == [(1,)]


def test_a_closing_row_of_totals_is_refused_or_skipped_with_its_notes(shop):
    content = workbook(s=[*TABLE, [None, "Total", ("=SUM(C2:C3)", 1270.49)], ["In euros"]])
    with pytest.raises(SourceError, match="line 4 looks like a line of totals"):
        reads(shop, {"a": content}, config=HOLD, kind="excel")
    reads(shop, {}, 'totals = "skip"', kind="excel")
    assert landed(shop) == ROWS


def test_cells_keep_their_types_and_an_error_is_a_bad_line(shop):
    noon, midnight = datetime(2026, 1, 1, 12, tzinfo=UTC), datetime(2026, 1, 2, tzinfo=UTC)
    rows = [
        ["id", "zip", "code", "placed", "day", "opens", "paid", "rate"],
        [1, 99501, "12", noon, date(2026, 1, 2), time(8, 30), True, 1],
        [2, "01234", "13", midnight, None, None, False, ("=NA()", "#N/A")],
        [3, 1, "14", noon, None, None, False, ("=1/0", "#DIV/0!")],
        [4, 2, "15", noon, None, None, False, 0.5],
        [5, 2, "16", 46023, None, None, False, 0.5],
    ]
    arguments = 'sheet_name = "Orders"\nna_values = ["#N/A"]'
    reads(shop, {"a.xlsx": workbook(Notes=[["x"]], Orders=rows)}, arguments, HOLD, "excel")
    assert shop.query("select * exclude (_dlt_file, _dlt_load_id) from shop where id < 3 order by id") == [
        (1, "99501", "12", noon, midnight, time(8, 30), True, 1.0),
        (2, "01234", "13", midnight, None, None, False, None),
    ]
    assert sorted(why for _, why in shop.rejected()) == [
        "line 4 of a.xlsx has #DIV/0! in column 'rate'",
        "line 6 of a.xlsx has a number in column 'placed'; format the cell as a date",
    ]


@pytest.mark.slow
def test_a_workbook_that_is_ambiguous_damaged_or_too_large_is_refused(shop):
    for content, message in [
        (workbook(a=TABLE, b=TABLE), "has the sheets .'a', 'b'.*sheet_name"),
        (workbook(s=ROWS), "line 1 looks like a row"),
        (workbook(s=[["Made by", "Sales"], [], ["id", "n"], [1, 2], [3, 4]]), "line 1 may be a title"),
        (workbook(s=[["id", "total"], [1, "=A2+1"]]), "formula in cell B2 that has never been calculated"),
        (workbook(s=[["id", "total"], [1, ("=A2+1", "")]]), "formula in cell B2 that has never been calculated"),
        (workbook(s={"A1": ["id"], "XFD1048576": [1]}), "stray cell"),
        (workbook(s={"A1": ["id"], "CU1000000": [1]}), "over 2 GB of memory|limit is 10,000,000 cells"),
        (workbook(s={"A1": ["id"], "K1000000": [1]}), "limit is 10,000,000 cells"),
        (workbook(s=TABLE)[:-100], "cut off"),
    ]:
        refuses(shop, content, message, kind="excel")
    reads(shop, {"a": workbook(s=ROWS)}, 'names = ["id", "name", "amount"]', kind="excel")
    assert landed(shop) == ROWS


def test_a_long_sheet_keeps_repeated_dates_and_has_its_last_formula_checked(shop):
    rows = [["id", "day"], [0, ("=NA()", "#N/A")], *([n, date(2026, 1, 1 + n % 2)] for n in range(1, 4001))]
    refuses(shop, workbook(s=[rows[0], *rows[2:], [("=1+1", 0), date(2026, 1, 1)]]), "cell A4002", kind="excel")
    reads(shop, {"a.xlsx": workbook(s=rows)}, 'na_values = ["#N/A"]', kind="excel")
    assert shop.query("select day(day), count(*) from shop group by 1 order by 1") == [(1, 2000), (2, 2000), (None, 1)]
