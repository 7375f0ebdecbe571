"""Each file is read once. One that grows adds its new rows, and one that is rewritten replaces its own."""

import hashlib
import os
from itertools import count

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from dlt_ops_provider.errors import DestinationError, SourceError
from dlt_ops_provider.testing.faults import dying_before_commit
from dlt_ops_provider.testing.projects import Workshop
from dlt_ops_provider.testing.warehouses import DuckDB
from tests.harness.lake import Lake
from tests.sources.test_formats import HOLD, reads

pytestmark = pytest.mark.slow

KEY = 'resources.shop.primary_key = "id"'


def states(shop):
    return dict(shop.query("select id, state from shop"))


def held(shop):
    return shop.query("select count(*) from _dlt_rejected where replayed_at is null")[0][0]


@pytest.mark.parametrize("config", ["", KEY])
def test_a_file_that_grows_adds_only_its_new_rows(shop, config):
    texts = ["id\n1", "id\n1\n2\n", "id\n1\n2\n3", "id\n1\n2\n34\n"]
    assert [reads(shop, {"a.csv": text}, config=config).extracted for text in texts] == [1, 1, 1, 3]
    os.utime(shop.root / "inbox/a.csv", (0, 0))
    assert (shop.run().extracted, shop.column(table="shop")) == (0, [1, 2, 34])
    assert shop.column("path", "_dlt_ops_files") == ["a.csv"]


@pytest.mark.parametrize("config", ["", 'resources.shop.primary_key = "name"'])
def test_a_file_that_is_read_in_the_middle_of_a_cell_gives_that_row_once_it_is_whole(shop, config):
    text = 'name,note\nAnn,"a\nb"\nBo,"Dear Sir\nthanks, Bo\nand\nbye"\nCy,c\n'
    for end in (text.index("thanks"), text.index("bye"), len(text)):
        reads(shop, {"a.csv": text[:end]}, config=f"{config}\n{HOLD}")
    notes = {"Ann": "a\nb", "Bo": "Dear Sir\nthanks, Bo\nand\nbye", "Cy": "c"}
    assert shop.query("select name, note from shop order by name") == list(notes.items())


def test_lines_that_have_loaded_as_rows_do_not_become_a_cell_unseen(shop):
    text = 'name,note\nAnn,a\nBo,"b\nthanks,Bo\nbye"\n'
    reads(shop, {"a.csv": text[: text.index("bye")]}, "quoting = 0", HOLD)
    with pytest.raises(SourceError, match=r"line 3 opens a cell that was still being written.*full refresh"):
        reads(shop, {"a.csv": text}, "quoting = 0", HOLD)


def test_a_link_in_the_folder_leaves_the_other_files_their_rows(shop):
    reads(shop, {"z.csv": "id\n1\n3\n"})
    (shop.root / "inbox/a.csv").symlink_to(shop.write("elsewhere/a.csv", "id\n9\n"))
    reads(shop, {"z.csv": "id\n2\n3\n"})
    rows = shop.query("select id, _dlt_file from shop order by id")
    assert rows == [(2, "inbox/z.csv"), (3, "inbox/z.csv"), (9, "inbox/a.csv")]


@pytest.mark.services
def test_a_key_with_the_marks_of_a_url_leaves_the_other_files_their_rows(shop, tmp_path, s3_endpoint):
    bucket = Lake("parquet", tmp_path, s3_endpoint)
    shop.uses("dlt.sources.filesystem:read_csv", f'bucket_url = "{bucket.url}"')
    credentials = bucket.secrets.replace("destination.filesystem", "sources.shop")
    shop.write(".dlt/secrets.toml", f"{shop.warehouse.secrets}\n{credentials}")
    for files in ({"z.csv": b"id\n1\n3\n"}, {"a #1?.csv": b"id\n9\n", "z.csv": b"id\n2\n3\n4\n"}):
        for name, content in files.items():
            with bucket.filesystem.open_output_stream(f"{bucket.base}/{name}") as stream:
                stream.write(content)
        shop.run()
    assert shop.column(table="shop") == [2, 3, 4, 9]
    assert set(shop.column("_dlt_file", "shop")) == {f"{bucket.url}/z.csv", f"{bucket.url}/a #1?.csv"}


def test_a_rewritten_file_whose_load_dies_keeps_its_old_rows_alone(shop):
    reads(shop, {"a.csv": "id\n1\n2\n"})
    with dying_before_commit(), pytest.raises(DestinationError):
        reads(shop, {"a.csv": "id\n2\n3\n"})
    assert shop.column(table="shop") == [1, 2]
    reads(shop, {"a.csv": "id\n2\n3\n4\n"})
    assert shop.column(table="shop") == [2, 3, 4]


def test_a_later_files_version_wins_even_when_an_earlier_file_is_rewritten(anywhere):
    files = {"part-10.csv": "id,state\n1,paid\n", "part-9.csv": "id,state\n1,new\n3,new\n2,new\n"}
    reads(anywhere, files, config=KEY)
    assert states(anywhere) == {1: "paid", 2: "new", 3: "new"}
    confirmed = 'resources.shop.confirmed_rows = { "part-9.csv" = 2 }'
    run = reads(anywhere, {"part-9.csv": "id,state\n1,new\n2,lost\n"}, config=f"{KEY}\n{confirmed}")
    assert (states(anywhere), run.rows, run.skipped) == ({1: "paid", 2: "lost"}, 1, 1)


def test_a_held_update_keeps_its_row_and_a_corrected_file_releases_it(shop):
    reads(shop, {"a.csv": "id,state\n1,new\n2,new\n"}, config=f"{KEY}\n{HOLD}")
    reads(shop, {"a.csv": "id,state\n1,paid,x\n2,paid\n"}, config=f"{KEY}\n{HOLD}")
    assert (states(shop), held(shop), shop.run().rejected) == ({1: "new", 2: "paid"}, 1, 0)
    confirmed = 'resources.shop.confirmed_rows = { "a.csv" = 1 }'
    reads(shop, {"a.csv": "id,state\n1,paid\n"}, config=f"{KEY}\n{HOLD}\n{confirmed}")
    assert (states(shop), held(shop)) == ({1: "paid"}, 0)


def test_a_replayed_row_belongs_to_its_file(shop):
    check = 'assertions.shop.columns.id = {{ max = {}, on_failure = "quarantine" }}'
    reads(shop, {"a.csv": "id\n1\n7\n"}, config=check.format(5))
    shop.configure(config=f'uses = "dlt.sources.filesystem:read_csv"\n{check.format(9)}')
    shop.run(trigger="replay")
    reads(shop, {"a.csv": "id\n7\n2\n"}, config=check.format(9))
    assert shop.column(table="shop") == [2, 7]


CHANGE = st.tuples(st.sampled_from("abc"), st.sampled_from(["grow", "rewrite", "touch"]), st.sets(st.integers(1, 4)))


@pytest.mark.parametrize("config", ["", KEY])
@settings(max_examples=4, suppress_health_check=list(HealthCheck), phases=[Phase.generate])
@given(st.lists(st.tuples(st.lists(CHANGE, min_size=1, max_size=3), st.booleans()), min_size=3, max_size=3))
def test_the_table_follows_any_history_of_its_folder(tmp_path_factory, config, history):
    """Each row has a state of its own. Under a key, the table is right wherever only one file has ever had that key."""
    folder, may_be_emptied = tmp_path_factory.mktemp("history"), f"{config}\nassertions.shop.min_rows_per_load = 0"
    shop, files, owners, numbers = Workshop(folder / "p", DuckDB(folder / "w.duckdb")), {"z": [(0, 0)]}, {}, count(1)
    for changes, dies in history:
        for name, change, ids in changes:
            new = [(row_id, next(numbers)) for row_id in ids if change != "touch"]
            files[name] = new if change == "rewrite" else files.get(name, []) + new
            for row_id, _ in new:
                owners.setdefault(row_id, set()).add(name)
        texts = {name: "id,state\n" + "".join(f"{a},{b}\n" for a, b in rows) for name, rows in files.items()}
        if dies:
            with dying_before_commit(), pytest.raises(DestinationError):
                reads(shop, texts, config=may_be_emptied)
        reads(shop, texts, config=may_be_emptied)
        rows, landed = [row for each in files.values() for row in each], shop.query("select id, state from shop")
        if config:
            assert set(landed) <= set(rows)
            assert len(dict(landed)) == len(landed)
            rows, landed = (
                [row for row in dict(each).items() if len(owners.get(row[0], "z")) == 1] for each in (rows, landed)
            )
        assert sorted(landed) == sorted(rows)


def test_a_replayed_row_yields_to_a_later_files_version(shop):
    check = 'assertions.shop.columns.state = { accepted_values = ["paid"], on_failure = "quarantine" }'
    reads(shop, {"01.csv": "id,state\n7,new\n8,new\n", "02.csv": "id,state\n7,paid\n"}, config=f"{KEY}\n{check}")
    reads(shop, {}, config=KEY)
    shop.run(trigger="replay")
    assert (states(shop), held(shop)) == ({7: "paid", 8: "new"}, 0)


def test_files_are_known_after_a_replace_and_from_a_narrower_folder(shop):
    reads(shop, {"2026/a.csv": "id\n1\n"}, 'file_glob = "**"', 'resources.shop.write_disposition = "replace"')
    reads(shop, {}, 'file_glob = "**"')
    shop.settings(extra='[sources.shop]\nbucket_url = "inbox/2026"')
    assert (shop.run().extracted, shop.column(table="shop")) == (0, [1])


def test_a_full_refresh_keeps_the_order_in_which_the_files_came(shop):
    for name, state in (("02.csv", "first"), ("01.csv", "second")):
        reads(shop, {name: f"id,state\n7,{state}\n"}, config=KEY)
    assert (shop.run(trigger="refresh").extracted, states(shop), shop.run().extracted) == (2, {7: "second"}, 0)


def test_a_drop_under_one_name_can_add_its_rows(shop):
    for text in ("id\n1\n", "id\n2\n"):
        reads(shop, {"today.csv": text}, config='resources.shop.rewritten = "add"')
    assert shop.column(table="shop") == [1, 2]


def test_another_folder_has_other_files_unless_they_have_moved(shop):
    reads(shop, {"a.csv": "id\n1\n", "b.csv": "id\n2\n"})
    (shop.root / "inbox").rename(shop.root / "next")
    shop.write("next/b.csv", "id\n3\n")
    shop.settings(extra='[sources.shop]\nbucket_url = "next"')
    shop.run()
    shop.write("next/a.csv", "id\n4\n1\n")
    shop.run()
    assert shop.column(table="shop") == [1, 2, 3, 4]


def test_a_cleaned_table_reads_its_files_again(shop):
    reads(shop, {"a.csv": "id\n1\n", "b.csv": "id\n2,x\n"}, config=HOLD)
    assert shop.cli("pipeline", "clean", "-s", "shop", "-y").exit_code == 0
    reads(shop, {"b.csv": "id\n2\n"})
    assert (shop.column(table="shop"), held(shop)) == ([1, 2], 0)


def test_what_format_1_has_read_is_known_and_written_as_before(shop, monkeypatch):
    def as_format_1(text):
        stamp = [f"{len(text)} 2026-01-01T00:00:00+00:00", hashlib.sha256(text.encode()).hexdigest()[:32]]
        code = f"dlt.current.resource_state()['files'] = {dict.fromkeys('abc', stamp)}; yield [{{'id': 1}}] * 3"
        return (
            f"@dlt.resource(name='shop')\ndef rows(): {code}\n@dlt.source(name='shop')\ndef shop_source(): return rows"
        )

    shop.source(code=as_format_1("id\n1\n"))
    with monkeypatch.context() as patch:
        patch.setattr("dlt_ops_provider.stages.extraction.FORMAT", None)
        shop.run()
    (shop.root / "sales/source/shop.py").unlink()
    reads(shop, {"a": "id\n1\n", "b": "id\n1\n2\n"})
    with pytest.raises(SourceError, match=r"c has been rewritten.*0\.1\.0 did not record"):
        reads(shop, {"c": "id\n3\n"}, config='resources.shop.rewritten = "replace"')
    reads(shop, {})
    assert shop.column(table="shop") == [1, 1, 1, 2, 3]
