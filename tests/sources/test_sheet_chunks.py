"""A sheet that is read in chunks gives what calamine gives for the whole of it, however its XML is spelt."""

import re
from itertools import count
from random import Random

import pytest

from dlt_ops_provider.sources.files.formats.sheets import workbook, xlsx
from dlt_ops_provider.sources.files.formats.sheets.area import RefusalError
from dlt_ops_provider.sources.files.formats.sheets.chunks import Chunks
from tests.sources.test_deliveries import zipped

SITE = "http://schemas.openxmlformats.org"
MAIN, LINK = f"{SITE}/spreadsheetml/2006/main", f"{SITE}/officeDocument/2006/relationships"
TEXTS = [
    "<t>plain</t>",
    "<t>Jürgen &amp; &lt;row&gt; !</t>",
    '<t xml:space="preserve"> a </t>',
    '<t xml:space="preserve"> </t>',
    "<t/>",
    '<t>t="s"></t>',
    "<t>a_x000D_\nb</t>",
    "<t><![CDATA[</row></si><!-- & </sheetData>]]></t>",
    "<t>a<!-- </row></si><![CDATA[ -->b</t>",
    '<r><t>ri</t></r><r><rPr><b/></rPr><t>ch</t></r><rPh sb="0" eb="1"><t>sound</t></rPh>',
]


def book(rows, strings=(), *, prefix=False, is_1904=False):
    def part(root, content):
        text = f'<{root} xmlns{":x" * prefix}="{MAIN}" xmlns:r="{LINK}">{content}</{root}>'
        return '<?xml version="1.0" encoding="UTF-8"?>\n' + (re.sub(r"<(/?)(?=\w)", r"<\1x:", text) if prefix else text)

    targets = {"worksheet": "worksheets/s.xml", "sharedStrings": "sharedStrings.xml", "styles": "styles.xml"}
    links = "".join(f'<Relationship Id="{k}" Type="{LINK}/{k}" Target="{v}"/>' for k, v in targets.items())
    root = f'<Relationship Id="a" Type="{LINK}/officeDocument" Target="xl/workbook.xml"/>'
    sheets = '<sheets><sheet name="s" sheetId="1" r:id="worksheet"/></sheets>'
    return zipped(
        {
            "_rels/.rels": f"<Relationships>{root}</Relationships>",
            "xl/_rels/workbook.xml.rels": f"<Relationships>{links}</Relationships>",
            "xl/workbook.xml": part("workbook", f'<workbookPr date1904="{is_1904:d}"/>{sheets}'),
            "xl/styles.xml": part("styleSheet", '<cellXfs><xf numFmtId="0"/><xf numFmtId="22"/></cellXfs>'),
            "xl/sharedStrings.xml": part("sst", "".join(f"<si>{each}</si>" for each in strings)),
            "xl/worksheets/s.xml": part("worksheet", f"<!-- <sheetData> --><sheetData>{rows}</sheetData><rowBreaks/>"),
        }
    )


def random_book(random):
    strings = random.choices(TEXTS, k=random.randint(1, 30))
    numbered, space, left = random.choice([0, 0.5, 1]), random.choice(["", "\n  "]), random.choice([0, 0, 2])

    def cell(place):
        shared = f"<v>{random.randrange(len(strings))}</v>"
        attributes, content = random.choice(
            [
                ("", f"<v>{random.random()}</v>"),
                (' s="1"', f"<v>{random.randint(100, 46000)}.5</v>"),
                (' s="1"', ""),
                (' t="b"', "<v>1</v>"),
                (' t="e"', "<f>1/0</f><v>#DIV/0!</v>"),
                (' t="str"', "<f>A1</f><v>12</v>"),
                (' t="inlineStr"', f"<is>{random.choice(TEXTS)}</is>"),
                (' t="s"', shared),
                (' t="s"', ""),
                (' t="s" s="0"', shared),
                (" t='s'", f"<f>A1</f>{shared}"),
            ]
        )
        return f"<c{place}{attributes}>{space}{content}</c>" if content else f"<c{place}{attributes}/>"

    rows, number = [f'<row r="2"><c r="{"ABC"[left]}2"><v>1</v></c></row>'], 2
    for _ in range(random.randint(0, 40)):
        is_numbered = random.random() < numbered
        number += random.choice([1, 1, 4]) if is_numbered else 1
        cells, column = [], -1
        for _ in range(random.randint(0, 5)):
            is_placed = column < left - 1 or random.random() < numbered
            column = max(column + 1, left) + (random.choice([0, 0, 2]) if is_placed else 0)
            cells.append(cell(f' r="{chr(65 + column)}{number}"' if is_placed else ""))
        start = f'<row spans="1:5" r="{number}"' if is_numbered else "<row"
        rows.append(f"{start}>{space.join(cells)}</row>" if cells else f"{start}/>")
    return book(space.join(rows), strings, prefix=random.random() < 0.3, is_1904=random.random() < 0.5)


@pytest.fixture
def read(tmp_path, monkeypatch):
    numbers = count()

    def rows(content, size=None):
        """Each row's cells by their place. Without a size of chunk, the sheet is read whole."""
        (path := tmp_path / f"{next(numbers)}.xlsx").write_bytes(content)
        monkeypatch.setattr(xlsx, "Chunks", lambda part, parent, child, _: Chunks(part, parent, child, size))
        found = (workbook.sheet_rows if size else workbook.whole_sheet_rows)(str(path), None)
        return [(number, {at: repr(v) for at, v in enumerate(row) if v is not None}) for number, row in found]

    return rows


def test_chunks_of_any_size_give_the_rows_of_the_whole_sheet(read):
    for seed in range(60):
        random = Random(seed)
        content = random_book(random)
        assert read(content, random.choice([1, 30, 200, 1000, 1 << 20])) == read(content) != [], seed


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ('<row r="1"><c r="A1"><v>2</v></c></row>', "row 1 out of order"),
        ('<row r="99"><c r="A99"><v>2</v></c></row>', "row 99 to the left of its table"),
        ('<row r="99"><c r="B99"><f>1+1</f></c></row>', "cell B99 that has never been calculated"),
        ("<!-- never closed", "cut off or damaged"),
    ],
)
def test_what_a_later_chunk_cannot_mend_is_refused(read, rows, message):
    first = "".join(f'<row r="{n}"><c r="B{n}"><v>1</v></c></row>' for n in range(2, 40))
    with pytest.raises(RefusalError, match=message):
        read(book(first + "<row/>" * 50 + rows), 50)
