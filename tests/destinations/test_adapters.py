"""What every adapter must do. Each test runs on each destination."""

import json
from datetime import UTC, datetime
from decimal import Decimal

import pyarrow as pa
import pytest

from dlt_ops_provider.errors import AssertionFailedError, ConfigError, DestinationError, SourceError, StaleRunError
from dlt_ops_provider.operations.history import read_history
from dlt_ops_provider.stages.extract import extract
from dlt_ops_provider.stages.gate import gate
from dlt_ops_provider.stages.ledger import ledger
from dlt_ops_provider.stages.load import load
from dlt_ops_provider.stages.preflight import preflight
from tests.harness.faults import dying_before_commit

CURSOR = 'cursor=dlt.sources.incremental("id")'
QUARANTINE_REPEATS = 'unique_columns = { value = ["id"], on_failure = "quarantine" }'


def orders(*ids):
    return [{"id": id, "lines": [{"sku": "a"}, {"sku": "b"}]} for id in ids]


def flat_table(rows):
    return pa.Table.from_pylist(rows).drop_columns("lines")


def test_rows_rejects_and_checks_land_and_the_cursor_follows(anywhere):
    anywhere.source(arguments=CURSOR, checks=f"min_rows_per_load = 1\n{QUARANTINE_REPEATS}")
    assert read_history(anywhere.job()).state == "never_ran"
    first = anywhere.run(orders(1, 2, 2, 3))
    anywhere.run(orders(1, 2, 3, 4))

    assert anywhere.column() == [1, 2, 3, 4]
    assert anywhere.rejected() == [(orders(2)[0], "duplicate key id=2")]
    assert anywhere.checks(first) == {"min_rows_per_load": ("pass", None), "unique_columns": ("quarantine", 1)}
    counts = "status, records_extracted, records_loaded, records_rejected"
    assert anywhere.runs(counts) == [("completed", 4, 3, 1), ("completed", 1, 1, 0)]
    assert read_history(anywhere.job(), limit=5).runs[1].dlt_run_id == first.load_id


def test_every_kind_of_failure_is_recorded_and_blocks_nothing(anywhere):
    anywhere.source(arguments=CURSOR, config="retrys = 1")
    with pytest.raises(ConfigError):
        anywhere.run(orders(1))
    anywhere.configure("max_rows_per_load = 2")
    with pytest.raises(SourceError):
        anywhere.run(orders(1), RuntimeError("it's 100% \0 down %s"))
    with pytest.raises(AssertionFailedError):
        anywhere.run(orders(1, 2, 3))
    anywhere.run(orders(1, 2))

    assert anywhere.column() == [1, 2]
    assert anywhere.runs() == ["failed", "failed", "failed", "completed"]
    config, source, gate_failure, _ = anywhere.runs("error_summary")
    assert "did you mean 'retries'" in config
    assert "it's 100% \\x00 down %s" in source
    assert "row count 3 is above max_rows_per_load 2" in gate_failure


@pytest.mark.parametrize("form", [list, flat_table], ids=["dicts", "arrow"])
@pytest.mark.parametrize("then", ["retried", "abandoned"])
def test_a_load_that_dies_before_its_state_is_written_lands_once(anywhere, form, then):
    anywhere.source(arguments=CURSOR, checks=QUARANTINE_REPEATS)
    anywhere.feed(form(orders(*range(10), 3)))
    run = anywhere.advance(preflight, extract, gate)
    with dying_before_commit(), pytest.raises(DestinationError):
        anywhere.advance(load, run=run)
    assert len(anywhere.column()) == 10

    if then == "retried":
        anywhere.advance(load, load, ledger, run=run)
    else:
        anywhere.run()

    assert anywhere.column() == list(range(10))
    assert len(anywhere.column("sku", "orders__lines")) == (20 if form is list else 0)
    assert len(anywhere.rejected()) == 1
    assert anywhere.runs() == (["completed"] if then == "retried" else ["failed", "completed"])


def test_a_merge_is_repeated_and_never_swept(anywhere):
    anywhere.source('write_disposition="merge", primary_key="id"')
    anywhere.run([{"id": 1, "version": 1}, {"id": 2, "version": 1}])
    with dying_before_commit(), pytest.raises(DestinationError):
        anywhere.run([{"id": 1, "version": 2}])
    assert anywhere.column() == [1, 2]
    anywhere.run()
    assert anywhere.query("select id, version from orders order by id") == [(1, 2), (2, 1)]


def test_a_merge_without_a_key_is_swept_like_the_append_it_is(anywhere):
    anywhere.source('write_disposition="merge"')
    with dying_before_commit(), pytest.raises(DestinationError):
        anywhere.run(orders(1, 2))
    anywhere.run()
    assert anywhere.column() == [1, 2]
    assert len(anywhere.column("sku", "orders__lines")) == 4


def test_the_sweep_spares_other_loads_in_the_same_table(anywhere):
    anywhere.source()
    anywhere.source(name="outlet", config='shared_tables = ["orders"]')
    anywhere.run(orders(1))
    anywhere.feed(orders(2))
    run = anywhere.advance(preflight, extract, gate)
    with dying_before_commit(), pytest.raises(DestinationError):
        anywhere.advance(load, run=run)
    anywhere.run(orders(3), name="outlet")
    anywhere.query("insert into orders (id, _dlt_load_id, _dlt_id) values (4, '1.5', 'by another tool')")
    anywhere.query("delete from _dlt_loads where 1 = 1")  # as a retention job might

    anywhere.advance(ledger, run=run)
    assert anywhere.column() == [1, 3, 4]


def test_a_replace_that_would_empty_the_table_fails(anywhere):
    anywhere.source(
        'write_disposition="replace"', checks='required_columns = { value = ["id"], on_failure = "quarantine" }'
    )
    anywhere.run([{"id": id} for id in range(100)])
    for nothing in ([], [{}, {}]):
        with pytest.raises(AssertionFailedError, match="replace would empty table 'orders'"):
            anywhere.run(nothing)
    assert len(anywhere.column()) == 100

    anywhere.configure("min_rows_per_load = 0")
    anywhere.run([])
    assert anywhere.column() == []


def test_a_run_that_was_overtaken_refuses(anywhere):
    anywhere.source('write_disposition="replace"')
    anywhere.feed([{"id": 1}])
    old = anywhere.advance(preflight, extract, gate)
    anywhere.run([{"id": 2}])
    for cleared in (load, extract):
        with pytest.raises(StaleRunError, match="a newer run of 'shop' has loaded"):
            anywhere.advance(cleared, run=old)
    assert anywhere.column() == [2]
    assert anywhere.runs() == ["failed", "completed"]


def test_odd_names_and_values_stay_text(anywhere):
    code = """
        @dlt.resource(name="orders", table_name='Select "All" Orders')
        def orders():
            yield from fed()

        @dlt.source(name="shop")
        def shop_source():
            return orders
    """
    anywhere.source(code=code, checks="""unique_columns = { value = ["Group 'By'"], on_failure = "quarantine" }""")
    key = "'); drop table x; -- %s 東京 🙂 \\"
    odd = {"nul": "a\0b", "nan": float("nan"), "price": Decimal("1.10"), "blob": b"\xff\0", "order": "\ud800"}
    anywhere.feed([{"Group 'By'": key}, {"Group 'By'": key, **odd}])
    run = anywhere.advance(preflight, extract, gate)
    with dying_before_commit(), pytest.raises(DestinationError):
        anywhere.advance(load, run=run)
    anywhere.advance(load, ledger, run=run)

    assert anywhere.column("group_byx", "select_all_orders") == [key]
    plain = {"nul": "a\0b", "nan": "NaN", "price": "1.10", "blob": "/wA=", "order": "\ud800"}
    assert anywhere.rejected() == [({"Group 'By'": key, **plain}, f"duplicate key Group 'By'={key!r}")]
    assert json.loads(anywhere.column("row_types", "_dlt_rejected")[0]) == [
        [[], "page"],
        [["nan"], "float"],
        [["price"], "decimal"],
        [["blob"], "base64"],
    ]
    assert anywhere.column("violation", "_dlt_ops_checks") == [f"duplicate key Group 'By'={key!r}"]


def test_a_model_that_gains_a_field_adds_its_column(anywhere):
    model = 'class Order(pydantic.BaseModel):\n    model_config = {"extra": "forbid"}\n    id: int\n'
    hints = 'columns=Order, write_disposition="merge", primary_key="id"'
    anywhere.source(hints, before=model)
    anywhere.run([{"id": 1}])
    anywhere.source(hints, before=model + "    placed: datetime\n")
    anywhere.run([{"id": 2, "placed": "2026-01-01T00:00:00Z"}])
    anywhere.run()
    assert anywhere.query("select id, placed from orders order by id") == [
        (1, None),
        (2, datetime(2026, 1, 1, tzinfo=UTC)),
    ]


def test_our_tables_gain_columns_without_losing_rows(anywhere):
    anywhere.source(checks=QUARANTINE_REPEATS)
    anywhere.run(orders(1, 1))
    anywhere.query("alter table _dlt_ops_runs drop column records_rejected")
    anywhere.query("alter table _dlt_rejected drop column row_key")
    assert read_history(anywhere.job()).runs[0].records_loaded == 1
    anywhere.run(orders(2, 2))
    assert anywhere.runs("records_loaded, records_rejected") == [(1, None), (1, 1)]
    assert len(anywhere.rejected()) == 2
