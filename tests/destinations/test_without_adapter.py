"""On a destination without an adapter, our defaults break nothing that dlt can do."""

import json
import sqlite3
from contextlib import closing

import dlt
import fsspec
import pytest

from dlt_ops_provider.errors import DestinationCapabilityError
from dlt_ops_provider.stages.extract import extract
from dlt_ops_provider.stages.gate import gate
from dlt_ops_provider.stages.load import load
from dlt_ops_provider.stages.preflight import preflight
from dlt_ops_provider.testing.suite.steps import dying, noon

pytestmark = pytest.mark.slow
LOADS = [
    [{"id": 1, "v": 1, "at": noon(1), "lines": [{"n": 1}]}, {"id": 2, "v": 1, "at": noon(1), "lines": [{"n": 2}]}],
    [{"id": 2, "v": 2, "at": noon(2), "lines": [{"n": 3}], "note": "new"}],
]
SINK = """
import json

import dlt


@dlt.destination(name="sink")
def sink(items, table, file: str = dlt.config.value):
    with open(file, "a") as out:
        for item in items:
            print(json.dumps([table["name"], table["write_disposition"], item], default=str), file=out)
"""
dispositions = pytest.mark.parametrize("disposition", ["append", "merge", "replace"])


def load_both_ways(shop, disposition, destination, folder):
    shop.source(
        f"primary_key='id', write_disposition={disposition!r}", config='schema_contract_evolve_reason = "as dlt"'
    )
    for rows in LOADS:
        shop.run(rows)
    pipeline = dlt.pipeline(
        "plain", str(folder / "plain"), destination=destination, dataset_name=shop.warehouse.dataset
    )
    for rows in LOADS:
        pipeline.run(rows, table_name="orders", primary_key="id", write_disposition=disposition)
    pipeline.deactivate()


def tables(file):
    with closing(sqlite3.connect(file)) as database:
        return [
            database.execute(query).fetchall()
            for query in (
                "select id, v, at, note from orders order by 1, 2",
                "select id, n from orders__lines l left join orders o on o._dlt_id = l._dlt_parent_id order by 2",
            )
        ]


@dispositions
@pytest.mark.parametrize("dataset", ["main", "raw"])
def test_sqlite_gets_the_rows_that_dlt_gives_it(shop, tmp_path, disposition, dataset):
    shop.warehouse.destination, shop.warehouse.dataset = "sqlalchemy", dataset
    shop.write(".dlt/secrets.toml", f'[destination.sqlalchemy]\ncredentials = "sqlite:///{tmp_path}/ours.db"')
    load_both_ways(shop, disposition, dlt.destinations.sqlalchemy(f"sqlite:///{tmp_path}/theirs.db"), tmp_path)
    ours, theirs = (tables(tmp_path / f"{name}{'__raw' * (dataset == 'raw')}.db") for name in ("ours", "theirs"))
    assert ours == theirs
    assert len(ours[0]) == {"append": 3, "merge": 2, "replace": 1}[disposition]


@dispositions
def test_a_custom_destination_gets_the_items_that_dlt_gives_it(shop, tmp_path, monkeypatch, disposition):
    (tmp_path / "custom_sink.py").write_text(SINK)
    monkeypatch.syspath_prepend(tmp_path)
    shop.warehouse.destination = "custom_sink.sink"
    shop.settings(extra=f'[destination.sink]\nfile = "{tmp_path}/ours"')
    load_both_ways(shop, disposition, __import__("custom_sink").sink(file=str(tmp_path / "theirs")), tmp_path)
    ours, theirs = (list(map(json.loads, (tmp_path / name).read_text().splitlines())) for name in ("ours", "theirs"))
    assert ours == theirs
    assert len(ours) == 3


def test_the_rows_of_a_load_that_died_are_not_appended_again(shop, tmp_path):
    shop.warehouse.destination, shop.warehouse.dataset = "sqlalchemy", "main"
    shop.write(".dlt/secrets.toml", f'[destination.sqlalchemy]\ncredentials = "sqlite:///{tmp_path}/ours.db"')
    shop.source(arguments="c=dlt.sources.incremental('at')", config='schema_contract_evolve_reason = "as dlt"')
    shop.run(LOADS[0])
    shop.feed(LOADS[1])
    run = shop.advance(preflight, extract, gate)
    with dying():
        shop.advance(load, run=run)

    for again in (shop.run, lambda: shop.advance(load, run=run)):
        with pytest.raises(DestinationCapabilityError, match=f"delete the rows with _dlt_load_id = '{run.load_id}'"):
            again()
    with closing(sqlite3.connect(tmp_path / "ours.db", isolation_level=None)) as database:
        database.execute("delete from orders where _dlt_load_id = ?", [run.load_id])
        with pytest.raises(DestinationCapabilityError, match=r"'orders__lines' .* its rows that have no parent"):
            shop.advance(load, run=run)
        database.execute("delete from orders__lines where _dlt_parent_id not in (select _dlt_id from orders)")
    shop.advance(load, run=run)
    orders, lines = tables(tmp_path / "ours.db")
    assert ([row[:2] for row in orders], lines) == ([(1, 1), (2, 1), (2, 2)], [(1, 1), (2, 2), (2, 3)])


def test_a_retry_does_not_write_its_files_into_a_bucket_again(shop, tmp_path):
    shop.warehouse.destination = "filesystem"
    shop.settings(extra=f'[destination.filesystem]\nbucket_url = "memory://{tmp_path.name}"')
    shop.source()
    shop.feed({"id": 1})
    run = shop.advance(preflight, extract, gate)
    with dying():
        shop.advance(load, run=run)
    with pytest.raises(DestinationCapabilityError, match=f"delete the files that have {run.load_id}"):
        shop.advance(load, run=run)
    with fsspec.open_files(f"memory://{tmp_path.name}/*/orders/*", compression="gzip") as files:
        assert [json.loads(line)["id"] for file in files for line in file] == [1]
