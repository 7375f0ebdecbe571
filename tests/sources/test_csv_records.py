"""The quick ways through a CSV file give what the slow ones give: Arrow against `csv`, and columns against cells."""

import csv
import io
import re
from types import SimpleNamespace

import pyarrow as pa
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from dlt_ops_provider.errors import SourceError
from dlt_ops_provider.sources.files.formats import lines, records
from dlt_ops_provider.sources.files.formats.format import Table
from dlt_ops_provider.sources.files.formats.header import Header
from dlt_ops_provider.sources.files.formats.numbers import parse_cell, parse_column
from dlt_ops_provider.sources.files.formats.quotes import Dialect
from dlt_ops_provider.sources.files.formats.totals import Totals
from dlt_ops_provider.sources.files.unpacking import Content

ENDS = st.sampled_from(["\n", "\r\n", "\r"])
TEXT = st.lists(st.sampled_from([*'ab1 ,"é', "\n", "\r\n", "\r", "id", "\n1,a"]), max_size=4).map("".join)
QUOTED = TEXT.map(lambda text: '"{}"'.format(text.replace('"', '""')))
CELLS = st.one_of(QUOTED, st.sampled_from(["", "1", "a", " ", "id", "name", "é"]), st.sampled_from(["2", "b c", '2"']))
SIZES = st.sampled_from([2, 7, 16, 40, 1000])


@st.composite
def files(draw):
    width = draw(st.integers(1, 3))
    row = st.lists(CELLS, min_size=width, max_size=width).map(",".join)
    line = st.tuples(st.one_of(row, row.map(str), row.map(str.lower), TEXT), ENDS).map("".join)
    return width, "".join(draw(st.lists(line, max_size=12))) + draw(st.one_of(st.just(""), row))


def read(text, width, *, by_arrow, block=1 << 20, piece=1 << 20, part=1 << 20, known=0, encoding="utf-8", **dialect):
    """The rows and the bad lines, each with its number, or else the refusal."""
    stream = io.BufferedReader(io.BytesIO(text if isinstance(text, bytes) else text.encode(encoding)))
    source = lines.Lines(Content(SimpleNamespace(), "a.csv", stream), {"encoding": encoding})
    header = Header(",", ["id", "name", "note"][:width], 0)
    rows, bad = [], []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lines, "_BLOCK", block)
        patch.setattr(records, "_FOR_A_CORE", piece)
        patch.setattr(records, "_PART", part)
        if by_arrow is not None:
            patch.setattr(records.Records, "_by_python" if by_arrow else "_by_arrow", lambda *_: None)
        try:
            splitter = records.Records(source, header, Dialect({"delimiter": ",", **dialect}), Totals({}, Table()), str)
            splitter.skip_to(known)
            for each in splitter.blocks():
                rows += zip(each.numbers, *(column.to_pylist() for column in each.columns), strict=True)
                bad += each.bad_lines
        except SourceError as error:
            return str(error)
    return rows, bad, source.count


@settings(max_examples=400)
@given(files(), SIZES, SIZES, SIZES, st.sampled_from([{}, {}, {"quoting": 0}, {"quoting": 3}, {"encoding": "utf-16"}]))
@example((2, "1,abcd\r\n2,abcd\r\n3,a"), 1000, 7, 1000, {})
@example((2, '1,"abc\r\nd"\r\n2,a\r\n'), 1000, 7, 1000, {})
@example((2, '1,"a\n1,a"\n2,b\n'), 1000, 1000, 1000, {})
def test_arrow_gives_the_rows_and_bad_lines_of_python_wherever_blocks_end(file, block, piece, part, options):
    width, text = file
    found = read(text, width, by_arrow=None, block=block, piece=piece, part=part, **options)
    assert found == read(text, width, by_arrow=False, **options)


@settings(max_examples=200)
@given(files(), st.integers(0, 12), SIZES)
def test_reading_on_from_any_line_gives_the_rows_that_end_below_it(file, known, part):
    width, text = file
    whole, rest = read(text, width, by_arrow=None), read(text, width, by_arrow=None, part=part, known=known)
    if isinstance(whole, str) or isinstance(rest, str):
        return
    assert rest[0] == [
        row for row in whole[0] if row[0] + len(re.findall(r"\r\n?|\n", ",".join(filter(None, row[1:])))) > known
    ]


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_what_a_program_has_written_needs_no_python(quoting):
    rows = [[str(n), note] for n, note in enumerate(["a\r\nb", 'the "blue" one', "Main St\nBerlin, DE", "é"] * 20)]
    text = io.StringIO()
    csv.writer(text, quoting=quoting).writerows([*rows[:9], [], ["", ""], ["id", "name"], *rows[9:]])
    found, bad, _ = read(text.getvalue(), 2, by_arrow=True, block=100)
    assert ([cells for _, *cells in found], bad) == (rows, [])


@pytest.mark.parametrize("wrong", [b"\xfc", b"\xed\xb2\x81", b"\xc0\x80", b"\xc3"])
def test_a_byte_that_is_no_text_is_refused_with_its_line(wrong):
    assert "line 3 is not utf-8" in read(b"1,a\n2,b\n3," + wrong + b"\n4,d\n", 2, by_arrow=None)


NUMBERS = st.one_of(
    st.none(),
    st.integers(-(2**65), 2**65).map(str),
    st.floats().map(repr),
    st.floats().map("{:.17g}".format),
    st.from_regex(r"[+-]?[0-9]{0,18}\.?[0-9]{0,18}([eE]-?[0-9]{1,3})?", fullmatch=True).filter(bool),
    st.sampled_from(["0", "0.0", "0e0", "007", "0x1F", "nan", "-inf", "1e-400", "1.23456e-320", "+4915112345678"]),
)


@settings(max_examples=400)
@given(st.lists(NUMBERS, min_size=1, max_size=3), st.sampled_from(["bigint", "double"]))
@example(["1e-400"], "double")
@example(["1.5", None, "1.23456e-320"], "bigint")
def test_a_column_is_parsed_at_once_only_to_the_values_of_its_cells(cells, kind):
    if (column := parse_column(pa.array(["007", *cells, "+1"], pa.string())[1:-1], kind)) is not None:
        assert column.to_pylist() == [cell and parse_cell(cell, kind, takes_codes=False) for cell in cells]
