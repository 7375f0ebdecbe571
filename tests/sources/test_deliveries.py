"""Files as other systems deliver them: packed, in partitions, empty, cut off, or of another format."""

import bz2
import gzip
import io
import json
import lzma
import shutil
import tarfile
import zipfile
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dlt_ops_provider.errors import AssertionFailedError, SourceError
from dlt_ops_provider.sources.files import unpacking
from dlt_ops_provider.sources.files.formats import json_document, json_lines, lines
from dlt_ops_provider.sources.files.formats.delimited import Csv
from tests.sources.test_formats import CLEAN, HOLD, ROWS, landed, reads

KEY = 'resources.shop.primary_key = "id"'
REPLACE = 'resources.shop.write_disposition = "replace"'
DEEP = 'file_glob = "**"'


def zipped(members):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, member in members.items():
            archive.writestr(name, member)
    return content.getvalue()


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


def parquet(columns, **options):
    content = io.BytesIO()
    pq.write_table(pa.table(columns), content, store_schema=False, **options)
    return content.getvalue()


def refuses(shop, content, message, **settings):
    with pytest.raises(SourceError, match=message):
        reads(shop, {"x": content}, **settings)
    (shop.root / "inbox/x").unlink()


def test_packed_files_are_known_by_their_content_and_read_to_their_end(shop):
    first, second = CLEAN.encode().split(b"\n2")
    codecs = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstd}
    files = {name: pack(first) + pack(b"\n2" + second) for name, pack in codecs.items()}
    files["zip"] = zipped(
        {"d/": "", "d/1.csv": first, "__MACOSX/d/._1.csv": b"\0\5", "d/2.csv": b"id,name,amount\n2" + second}
    )
    files["plain.csv.gz"] = CLEAN
    reads(shop, files | {"upload.csv.part": "id,na", "~$lock": b"\xff", "_SUCCESS": "done"})
    assert landed(shop) == sorted(ROWS * 6)
    reads(shop, {"gz": files["gz"] + gzip.compress(b"3,Mia,1\n")})
    assert shop.column(table="shop") == [1] * 6 + [2] * 6 + [3]


@pytest.mark.slow
def test_an_archive_that_is_cut_off_mixed_or_past_a_limit_is_refused(shop, monkeypatch):
    for pack in (gzip.compress, bz2.compress, lzma.compress, zstd, lambda content: zipped({"a": content})):
        refuses(shop, pack(CLEAN.encode())[:-5], "cut off|Truncated")
    monkeypatch.setattr(unpacking, "_ALWAYS_ALLOWED", 1 << 20)
    repeats = CLEAN.encode() + b"\n" * (2 << 20)
    refuses(shop, zstd(repeats), "over 500 times its size")
    refuses(shop, zipped({"a.csv": repeats}), "over 500 times its size")
    monkeypatch.setattr(lines, "LONGEST", 1 << 16)
    refuses(shop, gzip.compress(b"x" * (1 << 18)), "has a line of over")
    with pytest.raises(SourceError, match=r"end in \.csv and \.txt.*member_glob"):
        reads(shop, {"a.zip": zipped({"README.txt": "Hello", "a.csv": CLEAN})})
    reads(shop, {}, 'member_glob = "*.csv"')
    assert landed(shop) == ROWS


@pytest.mark.slow
def test_a_file_of_another_format_is_refused_with_its_reader(shop):
    tar = io.BytesIO()
    with tarfile.open(fileobj=tar, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a.csv"))
    for kind, content, message in [
        ("csv", parquet({"id": [1]}), 'read_parquet"'),
        ("csv", zipped({"xl/workbook.xml": "<a/>"}), 'read_excel"'),
        ("csv", '[{"id": 1, "n": 2}]', 'read_json"'),
        ("csv", "<!DOCTYPE html>\n<title>Sign in</title>", "a web page"),
        ("csv", tar.getvalue(), "a tar"),
        ("json", '{"id": 1}\n{"id": 2}\n', 'read_jsonl"'),
        *((kind, CLEAN, 'read_csv"') for kind in ("jsonl", "parquet", "excel")),
    ]:
        refuses(shop, content, message, kind=kind, config=HOLD)
    assert "shop" not in shop.warehouse.tables()


@pytest.mark.parametrize("config", ["", *(pytest.param(each, marks=pytest.mark.slow) for each in (KEY, REPLACE))])
def test_a_file_that_comes_again_empty_or_cut_off_deletes_nothing(shop, config):
    config = f"{config}\n{HOLD}"
    reads(shop, {"a": CLEAN, "b": "id,name,amount\n3,Mia,1\n", "never had rows": ""}, config=config)
    for text, message in [
        ("", "has no rows now"),
        ("id,name,amount\n", "has no rows now"),
        (CLEAN[:24], "ends in the"),
        (CLEAN.replace("Anna", "Anna-Maria")[:-2], "ends in the"),
        (CLEAN.partition("2,J")[0], "now lacks rows that may be its last"),
    ]:
        with pytest.raises(AssertionFailedError, match=f"a has loaded before, and {message}"):
            reads(shop, {"a": text}, config=config)
    assert shop.column(table="shop") == [1, 2, 3]
    reads(shop, {"a": ""}, config=f"{config}\nassertions.shop.min_rows_per_load = 0")
    assert shop.column(table="shop") == [3]


@pytest.mark.slow
@pytest.mark.parametrize("config", ["", KEY, REPLACE])
def test_a_file_that_stops_before_its_last_rows_waits_for_a_word_and_other_corrections_do_not(shop, config):
    def deliver(lines, confirmed=""):
        reads(shop, {"a b.csv": "\n".join(["id,note,x", *lines.split(), ""])}, config=f"{config}\n{confirmed}")
        assert sorted(shop.query("select id, coalesce(note, '') from shop")) == sorted(
            (int(line[0]), line.split(",")[1]) for line in lines.split()
        )

    deliver("1,a,1 2,b,2.5 3,c,3 4,d,4 5,e,5 6,f,6")
    deliver("1,a,1 3,c,3 4,d,4 5,e,5 6,f,6.5" if config == KEY else "1,a,1 3,c,3 4,d,4 5,e,5 6,f,6")
    deliver("6,f,6.5 1,a,1 3,c,3 4,o'd,4.1 5,,5")
    deliver("1,a,1 3,c,3 4,o'd,4.1 5,,5 7,g,7")
    setting = 'confirmed_rows = { "a b.csv" = 3 }'
    for shorter, confirmed in [
        ("1,a,1 3,c,3 4,o'd,4.1", ""),
        ("1,changed,1 2,added,2 3,c,3 4,o'd,4.1 5,,5", ""),
        ("1,a,1 9,new,9", ""),
        ("1,a,1 3,c,3", f"resources.shop.{setting}"),
    ]:
        with pytest.raises(AssertionFailedError, match=r"a b\.csv has loaded before, and now lacks") as failure:
            deliver(shorter, confirmed)
        assert setting.replace("3", str(len(shorter.split()))) in str(failure.value)
    assert shop.column(table="shop") == [1, 3, 4, 5, 7]
    deliver("1,a,1 3,c,3 4,o'd,4.1", f"resources.shop.{setting}")
    any_length = f"""resources.shop.{setting.replace("3", '"any"')}"""
    deliver("8,h,8 9,i,9", any_length)
    with pytest.raises(AssertionFailedError, match="has no rows now"):
        deliver("", any_length)
    emptied = f"{config}\nresources.shop.{setting.replace('3', '0')}"
    reads(shop, {"a b.csv": "", "c.csv": "id,note,x\n2,b,2\n"}, config=emptied)
    assert shop.column(table="shop") == [2]


def csv_of(lines, header="id,n"):
    return "\n".join([header, *lines.split(), ""])


@pytest.mark.slow
@pytest.mark.parametrize("config", ["", KEY, REPLACE])
def test_a_file_that_is_no_shorter_and_may_be_cut_deletes_nothing(shop, config):
    reads(shop, {"a": csv_of("1,1 2,2 3,3 4,4")}, config=config)
    for cut in ("1,1 7,7 8,8 9,9 2,2", "4,4 9,9 8,8 1,1"):
        with pytest.raises(AssertionFailedError, match="now lacks rows"):
            reads(shop, {"a": csv_of(cut)}, config=config)
    assert shop.column(table="shop") == [1, 2, 3, 4]


@pytest.mark.slow
@pytest.mark.parametrize(("config", "ids"), [("", [1, 2, 4, 4]), (KEY, [1, 2, 4])])
def test_a_file_that_stops_at_a_repeat_of_its_last_row_deletes_nothing(shop, config, ids):
    reads(shop, {"a": csv_of("1,1 4,1 2,1 4,2" if config else "1,1 4,1 2,1 4,1")}, config=config)
    with pytest.raises(AssertionFailedError, match="now lacks rows"):
        reads(shop, {"a": csv_of("1,1 4,1")}, config=config)
    assert shop.column(table="shop") == ids


@pytest.mark.slow
def test_without_a_key_a_row_is_known_by_the_first_columns_that_tell_it_apart(anywhere):
    def deliver(*lines):
        text = csv_of(" ".join(f"2026-01-01T10:00:00Z,{each}" for each in lines), "Made At,Shop,n")
        reads(anywhere, {"a": text})

    deliver("a,1", "b,2")
    deliver("a,3", "b,4")
    with pytest.raises(AssertionFailedError, match="now lacks rows"):
        deliver("a,3", "c,4")
    assert anywhere.column("n", "shop") == [3, 4]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_a_folder_that_has_arrived_in_part_does_not_replace_its_table(shop, kind):
    def deliver(files, confirmed=""):
        shutil.rmtree(shop.root / "inbox", ignore_errors=True)
        content = {name: csv_of(" ".join(ids), "id") for name, ids in files.items()}
        if kind == "parquet":
            content = {name: parquet({"id": list(map(int, ids))}) for name, ids in files.items()}
        reads(shop, content, config=f"{REPLACE}\nresources.shop.confirmed_rows = {{ {confirmed} }}", kind=kind)
        return shop.column(table="shop")

    deliver({"mon-1": "12", "mon-2": "34"})
    for files in ({"mon-1": "12"}, {"tue-1": "125"}):
        with pytest.raises(AssertionFailedError, match="mon-2 has loaded before, and is not in the folder now"):
            deliver(files)
    if kind == "csv":
        with pytest.raises(AssertionFailedError, match=r"tue-2 has .* lacks rows"):
            deliver({"tue-1": "12", "tue-2": "3"})
    shutil.rmtree(shop.root / "inbox")
    (shop.root / "inbox").mkdir()
    with pytest.raises(AssertionFailedError):
        shop.run()
    assert shop.column(table="shop") == [1, 2, 3, 4]
    assert deliver({"tue-1": "12", "tue-2": "345"}) == [1, 2, 3, 4, 5]
    assert deliver({"new": "6", "z": "12", "y": "345"}) == [1, 2, 3, 4, 5, 6]
    assert deliver({"z": "12", "y": "345"}, "new = 0") == [1, 2, 3, 4, 5]
    assert deliver({"wed": "7"}, '"*" = "any"') == [7]


@pytest.mark.slow
@pytest.mark.parametrize("config", ["", REPLACE])
def test_a_new_version_that_is_written_while_it_is_read_is_not_taken_but_a_log_is(shop, monkeypatch, config):
    def parse_while_writing(self, content):
        with (shop.root / "inbox/a").open("a") as file:
            file.write("9,9\n")
        return parse(self, content)

    parse = Csv.parse
    reads(shop, {"a": csv_of("1,1 2,2")}, config=config)
    monkeypatch.setattr(Csv, "parse", parse_while_writing)
    with pytest.raises(SourceError, match="a: it has changed since it was listed"):
        reads(shop, {"a": csv_of("2,2")}, config=config)
    reads(shop, {"a": csv_of("1,1 2,2 3,3")}, config=config)
    assert shop.column(table="shop") == [1, 2, 3]


def test_a_version_with_a_quarantined_row_loses_its_other_rows_unless_that_one_has_no_key(anywhere, caplog):
    def deliver(*rows):
        text = "".join(f'{{"id": {id}, "n": {n}, "tags": [{id}]}}\n' for id, n in rows)
        reads(anywhere, {"a": text}, config=f"{KEY}\n{HOLD}", kind="jsonl")
        assert anywhere.column("value", "shop__tags") == anywhere.column(table="shop")
        return anywhere.select("shop", id="bigint", n="bigint")

    deliver((1, 1), (2, 1), (3, 1), (4, 1))
    assert deliver((2, '"x"'), (3, 2), (4, 2)) == [(2, 1), (3, 2), (4, 2)]
    assert deliver(('"2b"', 3), (3, 3), (4, 3)) == [(2, 1), (3, 3), (4, 3)]
    assert deliver((2, "}"), (3, 4), (4, 4)) == [(2, 1), (3, 4), (4, 4)]
    assert "quarantined line without a key" in caplog.text


def test_a_snapshot_is_still_known_after_a_replay(shop):
    def deliver(*ids, most):
        check = f'assertions.shop.columns.id = {{ max = {most}, on_failure = "quarantine" }}'
        reads(shop, {"a": "id,n\n" + "".join(f"{id},1\n" for id in ids)}, config=f"{KEY}\n{REPLACE}\n{check}")
        return shop.column(table="shop")

    deliver(1, 2, 3, 4, most=3)
    assert deliver(2, 3, 4, most=3) == [1, 2, 3]
    shop.write(".dlt/config.toml", (shop.root / ".dlt/config.toml").read_text().replace("max = 3", "max = 9"))
    shop.run(trigger="replay")
    with pytest.raises(AssertionFailedError, match="cut off"):
        deliver(2, most=9)
    assert deliver(2, 3, 4, most=9) == [2, 3, 4]


@pytest.mark.slow
def test_json_lines_that_stop_early_delete_nothing_on_any_destination_or_in_a_full_refresh(anywhere):
    rows = [{"id": n, "at": f"2026-01-0{n}T10:00:00Z", "user": {"name": "it's"}, "x": n / 10} for n in (1, 2, 3)]
    lines = [json.dumps(row) + "\n" for row in rows]
    reads(anywhere, {"a": "".join(lines)}, kind="jsonl")
    anywhere.write("inbox/a", "".join(lines[:2]))
    for trigger in ("cli", "refresh"):
        with pytest.raises(AssertionFailedError, match="a has loaded before, and now lacks"):
            anywhere.run(trigger=trigger)
    assert anywhere.column(table="shop") == [1, 2, 3]


@pytest.mark.slow
def test_a_file_that_never_ends_its_last_line_may_shrink_but_not_break_off(shop):
    reads(shop, {"a": CLEAN.rstrip()}, config=HOLD)
    for text, message in [(CLEAN[:19], "looks cut off"), (CLEAN[:24], "lacks rows"), (CLEAN[:28], "lacks rows")]:
        with pytest.raises(AssertionFailedError, match=message):
            reads(shop, {"a": text}, config=HOLD)
    reads(shop, {"a": CLEAN.replace("1,Anna,1250.5\n", "").rstrip()}, config=HOLD)
    assert landed(shop) == ROWS[1:]


@pytest.mark.slow
def test_half_of_a_drop_that_adds_its_rows_does_not_add_them_twice(shop):
    adds = 'resources.shop.rewritten = "add"'
    reads(shop, {"today": "id\n1\n"}, config=adds)
    with pytest.raises(AssertionFailedError, match="looks cut off"):
        reads(shop, {"today": "id\n20\n3"}, config=adds)
    reads(shop, {"today": "id\n20\n30\n"}, config=adds)
    assert shop.column(table="shop") == [1, 20, 30]


@pytest.mark.parametrize(
    ("hint", "repair"),
    [
        ('rewritten = "add"', "delete from shop where id = 2"),
        pytest.param('cursor = "id"', "update shop set amount = 1250 where id = 2", marks=pytest.mark.slow),
    ],
)
def test_a_cut_line_that_cannot_be_replaced_is_named_once_it_is_whole(shop, hint, repair):
    config = f"resources.shop.{hint}\n{HOLD}"
    reads(shop, {"a": "id,amount\n1,100\n2,12", "b": "id,amount\n3,30\n4"}, config=config)
    with pytest.raises(AssertionFailedError, match="line 3 of a was cut off when it loaded") as failure:
        reads(shop, {"a": "id,amount\n1,100\n2,1250\n50,5\n", "b": "id,amount\n3,30\n40,4\n"}, config=config)
    assert "of b was" not in str(failure.value)
    shop.query(repair)
    reads(shop, {}, config=f"{config}\nassertions.shop.min_rows_per_load = 0")
    assert shop.query("select id, amount from shop order by id") == [(1, 100), (2, 1250), (3, 30), (40, 4), (50, 5)]


@pytest.mark.parametrize("arguments", ["", pytest.param("use_pyarrow = true", marks=pytest.mark.slow)])
def test_parquet_times_and_floats_are_as_they_were_written(shop, arguments):
    def file(ids, times):
        columns = {"id": ids, "at": times, "x": pa.array([0.1, 19.99], pa.float32())}
        return parquet(columns, use_deprecated_int96_timestamps=True, row_group_size=1)

    times = [datetime(1, 1, 2, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC)]
    files = {"a": file([1, 2], times), "b.gz": gzip.compress(file([3, 4], pa.array([1000, 1001], pa.timestamp("ns"))))}
    reads(shop, files, arguments, HOLD, "parquet")
    assert shop.query('select id, epoch_us("at"), x from shop order by id') == [
        (1, times[0].timestamp() * 1e6, 0.1),
        (2, times[1].timestamp() * 1e6, 19.99),
        (3, 1, 0.1),
    ]
    assert [row["at"] for row, _ in shop.rejected()] == ["1970-01-01T00:00:00.000001001"]


@pytest.mark.slow
def test_floats_inside_parquet_lists_gain_no_digits(shop):
    kind = pa.list_(pa.struct({"x": pa.float32()}))
    reads(shop, {"day=1/a": parquet({"id": [1], "lines": pa.array([[{"x": 0.1}]], kind)})}, DEEP, kind="parquet")
    assert shop.query("select day, x from shop, shop__lines") == [("1", 0.1)]


def test_partition_folders_give_columns_that_follow_their_file(shop):
    files = {
        "month=01/city=S%C3%A3o%2FP/a": "id\n1\n",
        "month=10/city=__HIVE_DEFAULT_PARTITION__/a": "id\n2\n",
        "month=11/city=folder/a": "id,City\n3,own\n",
    }
    reads(shop, files, DEEP)
    assert shop.query("select month, city from shop order by id") == [("01", "São/P"), ("10", None), ("11", "own")]
    (shop.root / "inbox/month=10").rename(shop.root / "inbox/month=09")
    (shop.root / "inbox/month=01/city=S%C3%A3o%2FP/a").unlink()
    reads(shop, {"month=12/a": "id\n1\n"}, DEEP)
    assert shop.query("select month, id from shop order by month") == [("01", 1), ("09", 2), ("11", 3), ("12", 1)]


@pytest.mark.slow
def test_a_table_that_has_loaded_gains_a_partition_column_only_when_asked(shop, caplog):
    reads(shop, {"day=1/a": '{"id": 1}\n'}, f"{DEEP}\nhive_partitioning = false", kind="jsonl")
    reads(shop, {"day=2/a": '{"id": 2}\n'}, DEEP, kind="jsonl")
    assert "set hive_partitioning = true" in caplog.text
    with pytest.raises(AssertionFailedError, match="schema accept"):
        reads(shop, {"day=3/a": '{"id": 3}\n'}, f"{DEEP}\nhive_partitioning = true", kind="jsonl")
    assert shop.cli("schema", "accept", "-s", "shop", "-y").exit_code == 0
    shop.run(trigger="refresh")
    assert shop.query("select id, day from shop order by id") == [(1, "1"), (2, "2"), (3, "3")]


@pytest.mark.parametrize("block", [3 << 20, 7, 150])
def test_a_json_document_gives_the_elements_of_its_array(shop, monkeypatch, block):
    monkeypatch.setattr(json_document, "_BLOCK", block)
    monkeypatch.setattr(json_lines, "_WORTH_ARROW", 1)
    rows = [{"id": n, "x": n * 1.5e-7, "note": "a},{b" if n == 9 else "ü"} for n in range(1, 21)]
    odd = '[{"id": 21, "x": NaN},\n 1.5e3,\n {"id": 22, "note": "\\ud83d"}, {"id": 89014103211118510720}]'
    files = {
        "n=a/array": "\ufeff" + json.dumps(rows, indent=1),
        "n=b/envelope": json.dumps({"total_count": 20, "errors": [], "orders": rows, "links": [{"a": 1}, {"a": 2}]}),
        "n=c/odd": odd,
        "n=d/empty": "[]",
    }
    reads(shop, files, DEEP, HOLD, "json")
    for name in "ab":
        assert shop.query(f"select id, x, note from shop where n = '{name}' order by id") == [
            tuple(r.values()) for r in rows
        ]
    assert shop.query("select id, x from shop where n = 'c'") == [(21, None)]
    assert sorted(row.get("_dlt_line") or row["id"] for row, _ in shop.rejected()) == [2, 22, 89014103211118510720]


@pytest.mark.slow
def test_a_json_document_that_is_ambiguous_or_broken_is_refused(shop):
    order = {"id": 7, "data": {"lines": [{"id": 1}]}, "parts": [{"id": 2}]}
    refuses(shop, json.dumps(order), 'data_selector = "parts"', kind="json")
    for comment in ("// orders\n", "/* all\norders */ ", "# orders\n"):
        refuses(shop, comment + '[{"id": 1}]', "line 1 is a comment", kind="json")
    refuses(shop, '// orders\n[{"id": 1}]', 'read_json"')
    refuses(shop, '{"errors": [{"id": 1}]}', "Say which key", kind="json")
    refuses(shop, '[{"id": 1},\n{"id": 2}', "line 2 .* cut off", kind="json")
    refuses(shop, '[{"id": 1},\n{"id": secret}]', r"line 2 is not JSON \(Expecting value\)", kind="json")
    refuses(shop, '[{"id": 1}]\n[{"id": 2}]', "line 2 comes after the end", kind="json")
    refuses(shop, '[\n{"id": "ü"}]'.encode("cp1252"), "line 2 is not utf-8", kind="json")
    refuses(shop, '{"error": "expired"}', "has no key 'data'", kind="json", arguments='data_selector = "data.lines"')
    reads(shop, {"a": json.dumps(order)}, 'data_selector = "data.lines"', kind="json")
    assert shop.column(table="shop") == [1]
