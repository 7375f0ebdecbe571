"""Our tables equal plain dlt's wherever dlt keeps the values, and each carries on from the other.

Each generated example is a resource. Many share a source, as a run costs more than its tables.
"""

import json
import math
import runpy
import tempfile
from collections import defaultdict
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from typing import NamedTuple

import dlt
import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from dlt_ops_provider.dlt_bridge.context import dlt_context
from dlt_ops_provider.testing.forms import FORMS
from dlt_ops_provider.testing.projects import Workshop

pytestmark = pytest.mark.slow

TYPES = """
import enum, uuid
from datetime import time
from decimal import Decimal
from typing import Annotated, Any, Literal

class Colour(enum.Enum):
    red = "red"

class Address(pydantic.BaseModel):
    since: datetime
    rent: Decimal
"""
SOURCE = """
def items(number):
    yield from list(fed())[number]

@dlt.source(name="shop", schema_contract="evolve")
def shop_source():
    return [dlt.resource(items(n), name=f"t{{n}}", **hints) for n, hints in enumerate([{hints}])]
"""
ZONES = st.sampled_from([None, UTC, timezone(timedelta(hours=5, minutes=30))])
MOMENTS = st.datetimes(datetime(1900, 1, 1), datetime(2200, 1, 1), timezones=ZONES)  # noqa: DTZ001
ODD_TEXT = ["", "\\.", "a\n\\.\nb", " ", "a,\"b\"\r\n'c'", "\\N", "NULL", "東京🙂", "\t"]
TEXT = st.sampled_from(ODD_TEXT) | st.text("ab'\\%", max_size=5)
INTEGERS, FLOATS = st.integers(1 - 2**63, 2**63 - 1), st.integers(-(2**30), 2**30).map(lambda n: n / 64)
DECIMALS = st.decimals(-(10**15), 10**15, places=9)
SCALARS = [
    INTEGERS,
    FLOATS,
    TEXT,
    st.booleans(),
    MOMENTS,
    MOMENTS.map(datetime.isoformat),
    st.dates(),
    st.times(),
    DECIMALS,
]
KEPT_IN_CSV = TEXT.filter(lambda text: text and "\\." not in text)  # as which dlt sends a frame to Postgres
IN_FRAMES = [
    INTEGERS,
    FLOATS,
    KEPT_IN_CSV,
    st.booleans(),
    st.dates(),
    MOMENTS.map(lambda each: each.replace(tzinfo=UTC)),
]
# Each is a field's annotation, with any default, and its values.
FIELDS = {
    "int": INTEGERS | st.just("7"),
    "float": FLOATS | st.integers(-9, 9),
    "float | None": st.sampled_from([None, math.nan, 0.1, 5e-300]),
    "str": TEXT,
    "str | None = 'default'": st.none() | TEXT,
    "bool": st.booleans(),
    "bytes": st.binary(min_size=1, max_size=4),
    "datetime": MOMENTS | MOMENTS.map(datetime.isoformat),
    "date | None": st.none() | st.dates(),
    "time": st.times(),
    "Decimal": DECIMALS | st.just(Decimal("1E+3")),
    "Colour": st.just("red"),
    "uuid.UUID": st.uuids(),
    "Literal['a', 'b']": st.sampled_from("ab"),
    "Annotated[str, pydantic.AfterValidator(str.upper)]": TEXT,
    "str | int": st.integers(0, 9) | TEXT,
    "Any": st.integers(0, 9),
    "dict[str, Any] | None": st.none() | st.dictionaries(st.sampled_from("ab"), TEXT | MOMENTS | st.integers(0, 9)),
    "list[float]": st.lists(FLOATS, max_size=2),
    "Address": st.fixed_dictionaries({"since": MOMENTS, "rent": st.decimals(0, 9, places=2)}),
}
NAMES = st.sampled_from(["field_{}", "camelCase{}", "With Space {}", "{}st", "a-b+{}", "UPPER{}"])
MERGES = ["'merge'", *(f"{{'disposition': 'merge', 'strategy': '{name}'}}" for name in ("upsert", "scd2"))]


class Example(NamedTuple):
    model: str
    hints: str
    loads: list
    """The items of each of two loads."""


@st.composite
def objects(draw, depth, scalars=SCALARS):
    """A strategy for dicts of one shape: each field has one type, and may be null or left out."""
    fields = {}
    for number in range(draw(st.integers(1, 4 if depth else 2))):
        scalar = draw(st.sampled_from(scalars))
        kind = draw(st.sampled_from(["scalar"] * 5 + ["object", "objects", "scalars", "lists"] * bool(depth)))
        values = draw(objects(depth - 1)) if kind.startswith("object") else scalar
        for _ in range({"objects": 1, "scalars": 1, "lists": 2}.get(kind, 0)):
            values = st.lists(values, max_size=2)
        fields[draw(NAMES).format(number)] = values | st.none()
    return st.fixed_dictionaries({}, optional=fields) if scalars is SCALARS else st.fixed_dictionaries(fields)


@st.composite
def examples(draw, kind):
    model, form = "", draw(st.sampled_from(["arrow", "polars"] if kind == "frames" else ["rows", "list"]))
    if kind == "models":
        annotations = draw(st.lists(st.sampled_from(list(FIELDS)), min_size=2, max_size=6))
        fields = {draw(NAMES).format(number): annotation for number, annotation in enumerate(annotations)}
        model = "class Order{n}(pydantic.BaseModel, extra='forbid'):\n    id: int\n"
        for number, (alias, declared) in enumerate(fields.items()):
            annotation, _, default = declared.partition(" = ")
            model += f"    f{number}: {annotation} = pydantic.Field({default or '...'}, alias={alias!r})\n"
        required = {alias: FIELDS[declared] for alias, declared in fields.items() if " = " not in declared}
        row = st.fixed_dictionaries(required, optional={a: FIELDS[d] for a, d in fields.items() if " = " in d})
    else:
        row = draw(objects(0, IN_FRAMES) if kind == "frames" else objects(2))
    loads = [[{"id": first + n, **draw(row)} for n in range(3)] for first in (0, 2)]
    disposition = draw(st.sampled_from(["'append'", "'replace'", *MERGES[: 1 if kind == "frames" else 3]]))
    hints = f"dict(primary_key='id', write_disposition={disposition}{', columns=Order{n}' * bool(model)})"
    return Example(model, hints, [FORMS[form](rows) for rows in loads])


def drawn(kind, count, number):
    found = []

    @seed(number)
    @settings(max_examples=count, suppress_health_check=list(HealthCheck), phases=[Phase.generate])
    @given(examples(kind))
    def collect(example):
        found.append(example)

    collect()
    return found


def plain_dlt(shop, dataset, *, stamps=False):
    source = runpy.run_path(str(shop.root / "sales/source/shop.py"))["shop_source"]
    options = {"normalize.parquet_normalizer.add_dlt_load_id": stamps}
    with dlt_context(shop.job().project, options), tempfile.TemporaryDirectory() as folder:
        pipeline = dlt.pipeline("shop_pipeline", folder, destination=shop.warehouse.destination, dataset_name=dataset)
        pipeline.run(source())
        pipeline.deactivate()


def contents(shop, dataset):
    """By table, its columns and its rows. A nested row is told by its parent's values, as ids are random."""
    facts = "table_name, column_name, data_type, is_nullable, numeric_precision, numeric_scale"
    columns, chains, found = defaultdict(dict), defaultdict(dict), {}
    with shop.warehouse.session() as query:
        for table, name, *kind in query(
            f"select {facts} from information_schema.columns where table_schema = '{dataset}'"
        ):
            if table.startswith("t") and name not in ("_dlt_load_id", "_dlt_root_load_id"):
                columns[table][name] = kind
        for table in sorted(columns, key=len):
            by_id = chains[table.partition("__")[0]]
            names, rows = sorted(columns[table]), []
            for values in query(f"select {', '.join(map(shop.warehouse.quote, names))} from {dataset}.{table}"):
                row = dict(zip(names, values, strict=True))
                own = row.pop("_dlt_id", None)
                row |= {name: by_id[row[name]] for name in ("_dlt_parent_id", "_dlt_root_id") if name in row}
                row |= {name: row[name] is None for name in ("_dlt_valid_from", "_dlt_valid_to") if name in row}
                row |= {name: json.loads(v) for name, v in row.items() if v and columns[table][name][0] == "JSON"}
                rows.append(by_id.setdefault(own or object(), repr(row)))
            found[table] = columns[table], sorted(rows)
    return found


@pytest.mark.parametrize("destination", ["duckdb", pytest.param("postgres", marks=pytest.mark.services)])
@pytest.mark.parametrize("plain_first", [True, False], ids=["after dlt", "before dlt"])
@pytest.mark.parametrize(("kind", "count"), [("models", 40), ("dicts", 45), ("frames", 15)])
def test_the_tables_are_those_of_plain_dlt(request, tmp_path, destination, plain_first, kind, count):
    shop = Workshop(tmp_path / "project", request.getfixturevalue(f"{destination}_warehouse"))
    cases = drawn(kind, count, plain_first + 2 * (destination == "postgres"))
    models = "".join(case.model.replace("{n}", str(n)) for n, case in enumerate(cases))
    hints = ", ".join(case.hints.replace("{n}", str(n)) for n, case in enumerate(cases))
    shop.source(code=TYPES + models + SOURCE.format(hints=hints))
    ours, theirs = shop.warehouse.dataset, f"{shop.warehouse.dataset}_plain"
    for load, is_plain in enumerate((plain_first, not plain_first)):
        shop.feed(*(case.loads[load] for case in cases))
        plain_dlt(shop, theirs)
        if is_plain:
            plain_dlt(shop, ours, stamps=destination == "postgres" and not plain_first)
        else:
            shop.run()
        if load or not is_plain:
            found, wanted = contents(shop, ours), contents(shop, theirs)
            assert found.keys() == wanted.keys()
            for table in wanted:
                assert found[table] == wanted[table], cases[int(table[1:].partition("_")[0])]
    assert len(wanted) >= count
