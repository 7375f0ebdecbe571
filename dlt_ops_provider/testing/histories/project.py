"""The model's setup as a project on disk, and the destination's tables in the model's terms."""

import pickle
from collections.abc import Callable
from datetime import UTC, datetime, timedelta, timezone
from typing import Any

from dlt_ops_provider.testing.forms import FORMS
from dlt_ops_provider.testing.histories.upstream import FIRST, STOCK, Setup, Version
from dlt_ops_provider.testing.projects import Workshop
from dlt_ops_provider.testing.warehouses import Rows, Warehouse

START = datetime(2026, 3, 1, tzinfo=UTC)
SOURCE = """
import datetime


@dlt.resource(name={name!r}, table_name="orders", **HINTS, {hints})
def orders({arguments}):
    Path(__file__).with_suffix(".start").write_bytes(pickle.dumps({start}))
    yield from fed()


@dlt.resource(**HINTS, {stock_hints})
def stock():
    yield from pickle.loads(Path(__file__).with_suffix(".stock").read_bytes())


@dlt.transformer(data_from=orders, **HINTS, {notes_hints})
def notes(item):
    yield [{{"v": int(str(v))}} for v in {versions}]


@dlt.source(name={source!r})
def shop_source():
    return orders, stock, {notes}
"""
MODES = {
    "append": "primary_key={key!r}",
    "keyless": "write_disposition='append'",
    "merge": "write_disposition='merge', primary_key={key!r}",
    "scope": "write_disposition='merge', primary_key={key!r}, merge_key='day'",
    "upsert": "write_disposition={{'disposition': 'merge', 'strategy': 'upsert'}}, primary_key={key!r}",
    "scd2": "write_disposition={{'disposition': 'merge', 'strategy': 'scd2'}}, primary_key={key!r}",
    "hard_delete": "write_disposition='merge', primary_key={key!r}",
    "replace": "write_disposition='replace', primary_key={key!r}",
}


def moment(day: int) -> datetime:
    return START + timedelta(days=day)


SPELLINGS: dict[str, Callable[[int], object]] = {
    "datetime": moment,
    "date": lambda day: moment(day).date(),
    "seconds": lambda day: int(moment(day).timestamp()),
    "iso": lambda day: moment(day).astimezone(timezone(timedelta(hours=(13, -12)[day % 2]))).isoformat(),
    "digits": lambda day: str(day + 8),
}


def write(shop: Workshop, setup: Setup, tick: int, source: str = "shop") -> None:
    """`tick` is what the second resource has now, if it has a table of its own."""
    columns: dict[str, dict[str, object]] = {"flaw": {"data_type": "bigint"}, "gone": {"data_type": "bool"}}
    if setup.mode == "hard_delete":
        columns["gone"]["hard_delete"] = True
    if setup.sorts and setup.merges:
        columns["v"] = {"dedup_sort": "desc"}
    hints = f"{MODES[setup.mode].format(key=setup.key)}, columns={columns}"
    first = SPELLINGS[setup.spelling](FIRST) if setup.cursor == "day" else FIRST
    lag = setup.lag_days * (1 if setup.spelling == "date" else 86400) or None
    code = SOURCE.format(
        source=source,
        name=setup.name,
        hints=hints,
        arguments=f"c=dlt.sources.incremental({setup.cursor!r}, {first!r}, lag={lag})" if setup.cursor else "",
        start="c.start_value" if setup.cursor else None,
        stock_hints=f"table_name='orders', {hints}" if setup.shared else "write_disposition='replace'",
        notes_hints="write_disposition='merge', primary_key='v'" if setup.notes == "merge" else "",
        versions={"rows": "[item['v']]", "list": "[row['v'] for row in item]"}.get(setup.form, "item['v']"),
        notes="notes" if setup.notes else "",
    )
    settings = []
    if (setup.cursor, setup.spelling) == ("day", "seconds"):
        settings.append(f'cursor_units = {{ {setup.name} = "seconds" }}')
    if setup.evolves:
        settings.append('schema_contract_evolve_reason = "it drifts"')
    if setup.isolates:
        settings.append("isolate_resources = true")
    checks = f'on_failure = "{setup.policy}"\ncolumns.flaw = {{ not_null = true, max = {setup.worst} }}\nschema = {{}}'
    settings += [f"[sources.{source}.dlt_ops.assertions.{setup.name}]", checks]
    shop.source(name=source, code=code, config="\n".join(settings))
    stock = items(setup, [STOCK]) if setup.shared else [{"tick": tick}]
    (shop.root / f"sales/source/{source}.stock").write_bytes(pickle.dumps(stock))


def items(setup: Setup, versions: list[Version]) -> list[Any]:
    rows = []
    for each in versions:
        row = {"id": each.id, "code": f"c{each.id}", "v": each.v, "day": SPELLINGS[setup.spelling](each.day)}
        row |= (
            {"gone": True}
            if each.gone
            else {"gone": False, "flaw": each.flaw, "amount": each.amount if each.drift == "fraction" else each.v}
        )
        row |= {"remark": "new"} if each.drift == "field" else {}
        rows.append(row | ({"lines": [{"n": n} for n in each.lines]} if setup.has_children and not each.gone else {}))
    return FORMS[setup.form](rows) if rows else []


def start_given(shop: Workshop, setup: Setup) -> int:
    """The day, or the `v`, from which the latest run told the source to read."""
    value = pickle.loads((shop.root / "sales/source/shop.start").read_bytes())
    if setup.cursor != "day":
        return int(value)
    if setup.spelling == "digits":
        return int(value) - 8
    if isinstance(value, str | int):
        value = datetime.fromisoformat(value) if isinstance(value, str) else datetime.fromtimestamp(value, UTC)
    if isinstance(value, datetime):
        return (value - START).days
    return int(value.toordinal() - START.toordinal())


def described(setup: Setup, row: Version) -> tuple[Any, ...]:
    """As `read` gives a row."""
    return row.v, row.amount, "new" if row.drift == "field" else None, row.lines if setup.has_children else []


def read(warehouse: Warehouse, select: Callable[..., Rows], setup: Setup) -> dict[str, Any]:
    columns = warehouse.columns("orders")
    lines = select("_dlt_parent_id, n", "orders__lines", "order by n")
    wanted = ("v", "amount", "remark", "_dlt_id", "_dlt_valid_to")
    rows = select(", ".join(name if name in columns else "null" for name in wanted), "orders", "order by v")
    assert {parent for parent, _ in lines} <= {own for *_, own, _ in rows}, "children without a parent"
    found: dict[str, Any] = {"rows": [], "retired": []}
    for *values, own, end in rows:
        found["retired" if end else "rows"].append((*values, [n for parent, n in lines if parent == own]))
    drifts = {"fraction": warehouse.is_double(columns.get("amount", "")), "field": "remark" in columns}
    return found | {
        "drifts": {name for name, is_taken in drifts.items() if is_taken},
        "stock": next(iter(select("tick", "stock")), (None,))[0],
        "notes": sorted(v for (v,) in select("v", "notes")),
    }
