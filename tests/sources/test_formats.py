"""CSV and JSON Lines as people save them: the rows of a clean file, or a refusal that says where and what to set."""

import gzip
import json
from datetime import UTC, datetime

import pytest

from dlt_ops_provider.errors import AssertionFailedError, ConfigError, SourceError
from dlt_ops_provider.sources.files.formats import lines as text_lines
from dlt_ops_provider.sources.files.formats.names import is_surely_header

CLEAN = "id,name,amount\n1,Anna,1250.5\n2,Jürgen,19.99\n"
ROWS = [(1, "Anna", 1250.5), (2, "Jürgen", 19.99)]
HOLD = 'assertions.shop.schema.on_failure = "quarantine"'
ALIKE = {
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "sep line": "\ufeffsep=;\r\n" + CLEAN.replace(",", ";"),
    "metadata": "Returns\nMade by: sales, again\n\n" + CLEAN,
    "a pair above": "Made,2026\n" + CLEAN,
    "blank lines": "\n  \n" + CLEAN.replace("\n", "\n\n \n,,\n"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 1).replace("5\n", "5\r").rstrip(),
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "trailing separators below": CLEAN.replace("5\n", "5,\n").replace("9\n", "9,\n"),
    "quotes": '"id","name","amount"\n"1","Anna","1250.5"\n"2","Jürgen"," 19.99"\n',
    "typed with spaces": CLEAN.replace(",", ", ").replace("Anna", '"Anna"'),
    "another spelling": CLEAN.replace("id,name", " ID ,Name"),
    "joined, with quotes": '\ufeff"id","name","amount"\n1,Anna,1250.5\n\ufeff"id","name","amount"\n2,Jürgen,19.99\n',
    "joined": CLEAN.replace("\n2", "\n\ufeffid,name,amount\n2"),
}


def reads(shop, files, arguments="", config="", kind="csv"):
    shop.uses(f"dlt.sources.filesystem:read_{kind}", f'bucket_url = "inbox"\n{arguments}', config)
    for name, text in files.items():
        shop.write(f"inbox/{name}", "").write_bytes(text if isinstance(text, bytes) else text.encode())
    return shop.run()


def landed(shop):
    return shop.query("select id, name, amount from shop order by id")


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(text_lines, "_BLOCK", 20)
    monkeypatch.setattr("dlt_ops_provider.sources.files.formats.delimited.SAMPLE", 40)
    monkeypatch.setattr("dlt_ops_provider.sources.files.formats.json_lines._WORTH_ARROW", 1)


def test_every_spelling_gives_the_rows_of_the_clean_file(shop):
    files = {"a": CLEAN, "empty": "", "blank": " \n", "header": "id;name;amount", "a.gz": gzip.compress(CLEAN.encode())}
    reads(shop, files | ALIKE)
    for name in ("a", "a.gz", *ALIKE):
        assert shop.query(f"select id, name, amount from shop where _dlt_file = 'inbox/{name}' order by id") == ROWS
    assert shop.warehouse.columns("shop").keys() == {"id", "name", "amount", "_dlt_file", "_dlt_load_id"}


@pytest.mark.parametrize(
    ("text", "refusal", "setting"),
    [
        ("Returns,,\n,,\n" + CLEAN, "line 1 has no name for column 2.*skiprows", "skiprows = 1"),
        (CLEAN.encode("cp1252"), 'line 3 is not utf-8 text.*encoding = "cp1252"', 'encoding = "cp1252"'),
        (CLEAN.encode("utf-16"), 'line 1 is not utf-8 text.*encoding = "utf-16"', 'encoding = "utf-16"'),
        (
            CLEAN.replace(",", ";").replace(".", ","),
            "line 2 has a number with a comma in column 'amount'",
            "decimal = ','",
        ),
        (CLEAN.replace("1250.5", '"1,250.5"'), 'line 2 has a number with a comma.*thousands = ","', "thousands = ','"),
        (CLEAN.partition("\n")[2], "line 1 looks like a row.*names", "names = ['id', 'name', 'amount']"),
    ],
    ids=["padded title", "cp1252", "utf-16", "decimal comma", "thousands", "no header"],
)
def test_what_is_ambiguous_is_refused_with_the_setting_that_reads_it(shop, text, refusal, setting):
    with pytest.raises(SourceError, match=f"cannot read a.csv: {refusal}"):
        reads(shop, {"a.csv": text})
    reads(shop, {}, setting)
    assert landed(shop) == ROWS


@pytest.mark.parametrize(
    ("text", "refusal"),
    [
        ("name;price, net\na;12,5\nb;3,4\n", "can be split at ',' or at ';'"),
        ("id,amount\n1,12,5\n2,3,4\n", "has 2 cell.*few of the lines below it"),
        ("name,city\na,b,c\nd,e,f\n", "has 2 cell.*few of the lines below it"),
        ("name,ssn\nann,111-22,n/a\nbo,333-44,6\ncy,555-66,7\n", "has 2 cell.*few of the lines below it"),
        ("id,n\n1,1\n2,2\nid,n,unit\n" + "3,3,kg\n" * 20, "has 2 cell.*few of the lines below it"),
        ("code,n\n1,1\n2,2\n\nid,amount,unit\n" + "3,3,kg\n" * 20, "has 2 cell.*few of the lines below it"),
    ],
)
def test_rows_never_load_under_wrong_columns(shop, text, refusal):
    with pytest.raises(SourceError, match=f"line 1 {refusal}"):
        reads(shop, {"a.csv": text}, config=HOLD)


@pytest.mark.parametrize(
    ("text", "refusal"),
    [
        ("bo@x.org,swordfish\ncy@x.org,letmein\n", "line 1 has none of the names"),
        ("email,password\na,b\npassword,email\nc,d\n", "line 3 is the header again, in another order"),
    ],
)
def test_a_later_file_is_held_to_the_header(shop, text, refusal):
    with pytest.raises(SourceError, match=f"b.csv: {refusal}") as failure:
        reads(shop, {"a.csv": "email,password\nann@x.org,secret\n", "b.csv": text}, config=HOLD)
    assert "swordfish" not in str(failure.value)


@pytest.mark.parametrize(
    ("name", "message"), [("pasword", "did you mean 'password'"), ("user.pins", "did you mean 'user.pin'")]
)
def test_an_excluded_name_that_misses_its_field_is_refused(shop, name, message):
    line = json.dumps({"password": "x", "user": {"pin": 1}})
    with pytest.raises(ConfigError, match=message):
        reads(shop, {"a": line}, config=f'resources.shop.exclude_columns = ["{name}", "rare"]', kind="jsonl")


def test_an_excluded_column_comes_back_neither_by_a_replay_nor_as_its_twin(shop):
    reads(
        shop, {"a": "id,ssn\n1,a\n-2,b\n"}, config='assertions.shop.columns.id = { min = 0, on_failure = "quarantine" }'
    )
    reads(shop, {"b": "id,ssn,ssn\n3,c,c\n"}, config='resources.shop.exclude_columns = ["ssn"]')
    shop.run(trigger="replay")
    assert shop.query("select * exclude (_dlt_file, _dlt_load_id) from shop order by id") == [
        (-2, None),
        (1, "a"),
        (3, None),
    ]


@pytest.mark.parametrize("blocks", ["one", "small"])
def test_a_bad_line_is_one_bad_row_with_its_place(shop, blocks, request):
    if blocks == "small":
        request.getfixturevalue("small_blocks")
    lines = [
        "Returns",
        "id,name,amount",
        "1,a,1",
        '2,"b\n\nb",2',
        "3,c,3,x",
        "",
        "4,d",
        '5,e,"5',
        "6,f,6",
        '7,"g",7',
        "8,h,8",
    ]
    reads(shop, {"a.csv": "\n".join(lines)}, config=f"{HOLD}\nassertions.shop.columns.id.not_null = true")
    assert shop.query("select id, name from shop order by id") == [
        (1, "a"),
        (2, "b\n\nb"),
        (6, "f"),
        (7, "g"),
        (8, "h"),
    ]
    assert sorted((row["_dlt_line"], row["_dlt_text"], why) for row, why in shop.rejected()) == [
        (7, "3,c,3,x", "line 7 of a.csv has 4 cell(s), where the header has 3"),
        (9, "4,d", "line 9 of a.csv has 2 cell(s), where the header has 3"),
        (10, '5,e,"5', "line 10 of a.csv has an unclosed quote"),
    ]
    assert shop.run(trigger="replay").still_held == 3
    assert shop.query("select distinct resource_name from _dlt_ops_checks") == [("shop",)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "refusal", "setting", "notes"),
    [
        ('id,note\n1,"a\n2,b\n3,24"\n', "line 2 opens a quote.*quoting = 3", "quoting = 3", ['"a', '24"', "b"]),
        ('id,note\n1,"a\n2,b"\n', "line 2 opens a quote.*quoting = 0", "quoting = 0", ["a\n2,b"]),
        ('id,note\n1,"a \\"b\\" c"\n', "line 2 .*escapechar", "escapechar = '\\'", ['a "b" c']),
        ('id,note\n1,"Big" desk\n', "line 2 .*after its closing quote", "quoting = 3", ['"Big" desk']),
        ('note,"n\na,1\nb,2"\nc,3\n', "line 1 opens a quote", "quoting = 3", ["a", "b", "c"]),
        ("Anna,Berlin\nTom,Paris\n", "line 1 looks like a row", "names = ['who', 'note']", ["Berlin", "Paris"]),
        ("Title\n\nnote\n1\n2\n", "line 1 may be a title", "skiprows = 2", [1, 2]),
        ("a@x.org\nb@x.org\n", "line 1 looks like a row", "names = ['note']", ["a@x.org", "b@x.org"]),
    ],
    ids=[
        "stray quotes",
        "a cell like rows",
        "backslash",
        "text after a quote",
        "in the header",
        "words alone",
        "a title",
        "one column",
    ],
)
def test_no_quote_and_no_missing_header_loses_a_row_or_changes_a_value(shop, text, refusal, setting, notes):
    with pytest.raises((SourceError, AssertionFailedError), match=refusal):
        reads(shop, {"a.csv": text})
    reads(shop, {}, setting)
    assert shop.column("note", "shop") == notes


def test_a_first_line_of_words_is_the_header_only_on_evidence(shop):
    for text in (
        "anna,berlin\ntom,paris\n",
        "anna,berlin\n",
        "anna,berlin\nTom,Paris\nMia,Rome\n",
        "anna,customer\ntom,reseller\n",
        "Anna,Kansas City\nTom,Paris\n",
        "anna_berg,berlin\ntom,paris\nmia,rome\n",
        "anna,berlin,tbd\ntom,berlin,3\nmia,rome,4\n",
        "anna,tbd\ntom,12\n",
        "anna,offen\ntom,12\nmia,13\n",
        "Anna,offen,offen\nTom,12,3\nMia,13,4\n",
        "customer\nsupplier\nvendor\n",
        "Boise,ID\nAustin,TX\n",
    ):
        with pytest.raises(SourceError, match=r"a\.csv: line 1 looks like a row.*header = 0.*names"):
            reads(shop, {"a.csv": text, "b.csv": text + "lee,oslo\n"})
    reads(shop, {"a.csv": "rolle,stadt\nchef,berlin\n", "b.csv": "rolle,stadt\ngast,paris\n"})
    with pytest.raises(SourceError, match=r"c\.csv: line 1 looks like a row"):
        reads(shop, {"c.csv": "rolle,rom\ngast,oslo\n"})
    reads(shop, {"c.csv": "stadt,rolle\nrom,koch\n"})
    assert shop.column("rolle", "shop") == ["chef", "gast", "koch"]


def test_usual_names_and_those_that_the_config_has_need_no_setting(shop):
    rows = [["Anna", "Berlin"], ["Tom", "Paris"]]
    for line in ("name,city", "Name,Hobby", "Country,Capital", "city,mayor", "given_as,lives_in", "ID,Ort", "tags"):
        assert is_surely_header(line.split(","), rows), line
    for line, row in [("kunde,betrag", "Anna,12"), ("wer,amount", "anna,12"), ("wann,betrag", "2026-01-01,12")]:
        assert is_surely_header(line.split(","), [row.split(",")]), line
    reads(shop, {"a.csv": "vorname,stadt\nanna,berlin\n"}, config="assertions.shop.columns.stadt.not_null = true")
    assert shop.query("select vorname, stadt from shop") == [("anna", "berlin")]


def test_quotes_that_are_in_order_need_no_setting_and_a_stray_pair_swallows_nothing(shop):
    text = 'id,note,n\n1,"Main St 1\nBerlin, DE",1\n2,24" screen,2\n3,"a ""b""" ,3\n4,"d,4\n5,e,5\n6,f,6"\n'
    reads(shop, {"a.csv": text}, config=HOLD)
    assert shop.column("note", "shop") == ['24" screen', "Main St 1\nBerlin, DE", 'a "b" ', "e", "f"]
    assert [row["_dlt_text"] for row, _ in shop.rejected()] == ['4,"d,4']


@pytest.mark.slow
def test_quotes_are_checked_where_pandas_splits_the_lines(shop):
    with pytest.raises(SourceError, match=r"line 2 .*escapechar"):
        reads(shop, {"a.csv": 'id,note\n1,"a \\"b\\" c"\n'}, 'usecols = ["note"]')
    reads(shop, {}, "usecols = ['note']\nescapechar = '\\'")
    assert shop.column("note", "shop") == ['a "b" c']


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "refusal"),
    [("2,1,000,8.5", "has 4 cell.*header has 3"), ("2,8.5", "has 2 cell"), ("id,n,amount", "is the header again")],
)
def test_pandas_gets_no_line_that_it_would_cut_or_pad(shop, line, refusal):
    arguments = 'usecols = ["id", "amount"]\nskiprows = 1\ncomment = "#"'
    start = '"Made in\n2026"\nid,n,amount\n# a, b\n\n1,"a #1",2.5 # net, in euros\n'
    with pytest.raises(SourceError, match=f"line 7 {refusal}.*mend the file"):
        reads(shop, {"a.csv": f"{start}{line}\n"}, f'sep = ","\n{arguments}', HOLD)
    reads(shop, {"a.csv": f"{start}2,1,8.5,\n"}, f'sep = ","\n{arguments}', HOLD)
    assert shop.query("select id, amount from shop order by id") == [(1, 2.5), (2, 8.5)]


@pytest.mark.slow
def test_only_the_long_lines_that_pandas_is_told_to_drop_are_let_through(shop):
    for arguments in ("index_col = false", 'on_bad_lines = "error"', 'on_bad_lines = "skip"'):
        with pytest.raises(SourceError, match="line 3 has 1 cell"):
            reads(shop, {"a.csv": "id,n\n1,2\n3\n"}, arguments)
    with pytest.raises(SourceError, match="line 3 has 3 cell"):
        reads(shop, {"a.csv": "id,n\n1,2\n3,4,5\n"}, 'on_bad_lines = "skip"\nusecols = ["id", "n"]')
    reads(shop, {}, 'on_bad_lines = "skip"')
    assert shop.query("select id, n from shop") == [(1, 2)]


def test_the_later_lines_of_a_bad_cell_are_held_with_it(shop):
    cell = '"Said "hi" today\nsecret, do not tell\nend"'
    reads(shop, {"a.csv": f'name,note\nAnn,a\nBo,{cell}\nCy,"c\nDi,d\n'}, config=HOLD)
    assert shop.column("name", "shop") == ["Ann", "Di"]
    assert sorted(row["_dlt_text"] for row, _ in shop.rejected()) == [f"Bo,{cell}", 'Cy,"c']


def test_among_decimal_commas_a_point_is_not_taken_for_one(shop):
    reads(shop, {"a": "id;amount\n1;19,5\n"}, 'decimal = ","', HOLD)
    with pytest.raises(SourceError, match=r'b: line 3 has a number with a point.*thousands = "\."'):
        reads(shop, {"b": "id;amount\n2;3,5\n3;1.250\n"}, 'decimal = ","', HOLD)
    reads(shop, {}, 'decimal = ","\nthousands = "."', HOLD)
    assert shop.column("amount", "shop") == [3.5, 19.5, 1250]


def test_a_file_of_one_column_keeps_cells_with_a_separator(shop):
    reads(shop, {"a.csv": "colour\nred\nblue;green\nblack;white\na|b\n"})
    assert shop.column("colour", "shop") == ["a|b", "black;white", "blue;green", "red"]


def test_a_bad_line_shows_no_sensitive_or_excluded_value(shop):
    text = f"{CLEAN}3,Hidden,1,x\n"
    with pytest.raises(AssertionFailedError) as failure:
        reads(shop, {"a.csv": text}, config='sensitive_columns = ["name"]')
    reads(shop, {}, config=f'sensitive_columns = ["name"]\n{HOLD}')
    assert "Hidden" not in str(failure.value) + shop.cli("quarantine", "list", "-s", "shop").output
    reads(shop, {"b.csv": text.replace("Hidden", "Gone")}, config=f'resources.shop.exclude_columns = ["name"]\n{HOLD}')
    assert "Gone" not in str(shop.rejected())
    assert shop.query("select name from shop where _dlt_file = 'inbox/b.csv'") == [(None,), (None,)]


def test_cells_take_a_type_that_loses_nothing(shop):
    columns = {
        "n": (["1", "-2"], [1, -2]),
        "x": (["10.357019999999999", "1e3"], [10.357019999999999, 1000.0]),
        "hex": (["0x1F", "1"], ["0x1F", "1"]),
        "tiny": (["0.05", "1e-400"], ["0.05", "1e-400"]),
        "loss": (["(7.25)", "\u22122"], [-7.25, -2.0]),
        "word": (["nan", "inf"], ["nan", "inf"]),
        "flag": (["TRUE", "false"], [True, False]),
        "moment": (["2026-01-01T02:00:00+02:00", ""], [datetime(2026, 1, 1, tzinfo=UTC), None]),
        "tags": (['"1,2,3"', '"4,5"'], ["1,2,3", "4,5"]),
    }
    lines = [columns, *zip(*(cells for cells, _ in columns.values()), strict=True)]
    reads(shop, {"a.csv": "\n".join(map(",".join, lines))})
    rows = shop.query(f"select {', '.join(columns)} from shop order by n desc")
    assert list(map(list, zip(*rows, strict=True))) == [values for _, values in columns.values()]


def test_line_numbers_hold_across_blocks_with_any_line_ends(shop, small_blocks):
    rows = "".join(f"{n},a{end}" for n, end in enumerate(["\r\n", "\r", "\n"] * 10))
    reads(shop, {"a.csv": f"id,name\n{rows}\n30,a,x\n31,a"}, config=HOLD)
    assert shop.column(table="shop") == [*range(30), 31]
    assert [row["_dlt_line"] for row, _ in shop.rejected()] == [33]
    with pytest.raises(SourceError, match="line 32 is not utf-8"):
        reads(shop, {"b.csv": f"id,name\n{rows}30,ü\n".encode("cp1252")}, config=HOLD)


@pytest.mark.parametrize("arguments", ["", pytest.param('comment = "#"', marks=pytest.mark.slow)])
def test_a_closing_line_of_totals_is_refused_unless_it_is_skipped_or_kept(shop, arguments, small_blocks):
    text = "name,amount\nTotal,1\nAnna,2\nGrand Total:,3\n"
    with pytest.raises(SourceError, match=r'a: line 4 looks like a line of totals.*"skip"'):
        reads(shop, {"a": text}, arguments, HOLD)
    others = {"noted": "name,amount\nSum,0\nIn euros,\n", "short": "name,note,amount\nTotal,0\n"}
    reads(shop, others, f'{arguments}\ntotals = "skip"')
    reads(shop, {"b": "name,amount\nTotal,4\n"}, f'{arguments}\ntotals = "keep"')
    assert shop.column("amount", "shop") == [1, 2, 4]


def test_a_line_of_totals_above_other_rows_does_not_make_its_column_text(shop):
    with pytest.raises(AssertionFailedError, match=r"column 'id' has changed type from bigint.*'Total'"):
        reads(shop, {"a.csv": f"{CLEAN}Total,,1270.49\n3,Mia,1\n"})


@pytest.mark.parametrize(("mark", "setting"), [(".", "."), pytest.param("\xa0", r"\u00a0", marks=pytest.mark.slow)])
def test_a_decimal_comma_with_thousands_names_both_settings(shop, mark, setting):
    with pytest.raises(SourceError, match="line 2 has a number with a comma"):
        reads(shop, {"a": f"id;amount\n1;19,5\n2;1{mark}250,5\n3;3{mark}000\n"})
    with pytest.raises(SourceError, match="line 3 has a number with a thousands separator") as failure:
        reads(shop, {}, 'decimal = ","')
    assert f'thousands = "{setting}"' in str(failure.value)
    reads(shop, {}, f'decimal = ","\nthousands = "{setting}"')
    assert shop.column("amount", "shop") == [19.5, 1250.5, 3000]


def test_codes_in_a_later_file_name_their_setting_and_an_ending_matches_in_any_case(shop):
    files = {"a.csv": "id,zip\n1,99501\n", "b.CSV": "id,zip\n2,99502\n3,01234\n", "c.txt": "x"}
    with pytest.raises(SourceError, match=r"""b\.CSV: line 3 has a code in column 'zip'.*"zip" = "string\""""):
        reads(shop, files, 'file_glob = "*.csv"', HOLD)
    reads(shop, {}, 'file_glob = "*.csv"\ndtype = { zip = "string" }')
    assert shop.column("zip", "shop") == ["01234", "99501", "99502"]


def test_an_unclosed_quote_does_not_shorten_the_rows_that_type_a_column(shop):
    rows = "".join(f"{n},99501,a\n" for n in range(3, 20_000))
    reads(shop, {"a.csv": f'id,zip,note\n1,99501,a\n2,99501,"a\n{rows}0,01234,a\n'}, config=HOLD)
    assert shop.query("select count(*), min(zip) from shop") == [(19_999, "01234")]
    assert [row["_dlt_line"] for row, _ in shop.rejected()] == [3]


def test_arguments_that_only_pandas_knows_keep_working(shop):
    arguments = (
        'usecols = ["id", "day", "zip"]\nparse_dates = ["day"]\ndayfirst = true\ncomment = "#"\nna_values = ["-"]'
    )
    files = {
        "a.csv": "# note\nid,day,zip,other\n1,02/01/2026,01234,x\n2,13/01/2026,-,x\n",
        "b.csv": "# one, two\nid;day;zip;other\n3;14/01/2026;00100;x, y\n",
    }
    reads(shop, files, arguments)
    assert shop.query("select id, day::date::text, zip from shop order by id") == [
        (1, "2026-01-02", "01234"),
        (2, "2026-01-13", None),
        (3, "2026-01-14", "00100"),
    ]


@pytest.mark.parametrize("blocks", ["one", "small"])
def test_json_lines(shop, blocks, request):
    if blocks == "small":
        request.getfixturevalue("small_blocks")
    rows = [{"id": 1, "day": "2026-01-01", "x": 1.0}, {"id": 2, "day": "2026-01-02", "x": 0.5}, {"id": 3, "x": 2}]
    first, *others = map(json.dumps, rows)
    lines = [
        f"\ufeff{first}",
        *others,
        "",
        '{"id": 4, "x": 9007199254740993}',
        '{"id": 5',
        "null",
        '{"id": 6}{"id": 7}',
    ]
    lines += ['{"id": 8, "day": null, "x": NaN}', '{"id": 9, "day": "x", "tags": ["a"]}']
    checks = 'assertions.shop.required_columns = { value = ["day"], on_failure = "warn" }'
    reads(shop, {"a.jsonl": "\r\n".join(lines)}, config=f"{HOLD}\n{checks}", kind="jsonl")
    assert shop.query("select id, day, x from shop order by id") == [
        (1, "2026-01-01", 1.0),
        (2, "2026-01-02", 0.5),
        (3, None, 2.0),
        (8, None, None),
        (9, "x", None),
    ]
    assert shop.column("value", "shop__tags") == ["a"]
    assert sorted(row.get("_dlt_line") or row["id"] for row, _ in shop.rejected()) == [4, 6, 7, 8]
    assert shop.checks()["required_columns"] == ("warn", 2)


def test_bad_json_lines_do_not_make_up_for_each_other(shop, monkeypatch):
    monkeypatch.setattr("dlt_ops_provider.sources.files.formats.json_lines._WORTH_ARROW", 1)
    reads(shop, {"a.jsonl": '{"id": 1}\n{"id": 2\n}\n{"id": 3}{"id": 4}\n'}, config=HOLD, kind="jsonl")
    assert shop.column(table="shop") == [1]
    assert sorted(row["_dlt_line"] for row, _ in shop.rejected()) == [2, 3, 4]


def test_a_json_document_is_not_taken_for_bad_lines(shop):
    with pytest.raises(SourceError, match=r'one JSON document.*filesystem:read_json"'):
        reads(shop, {"a.json": json.dumps([{"id": 1}], indent=1)}, config=HOLD, kind="jsonl")
