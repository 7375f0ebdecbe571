"""What goes from a database or a file goes from its table."""

import json
import sqlite3
from contextlib import closing

import pytest
from dlt.extract import DltSource

from dlt_ops_provider.sources.reader import Reader
from dlt_ops_provider.testing.projects import Workshop
from dlt_ops_provider.testing.suite.steps import dying, merging


def upstream(shop: Workshop, script: str) -> None:
    with closing(sqlite3.connect(shop.root / "upstream.db")) as database:
        database.executescript(script)


def mirror(shop: Workshop, deletes: str) -> None:
    """Load four rows with a key of two columns, and then delete the first and the last upstream."""
    upstream(
        shop,
        """create table t (Region text, day date, n int, primary key (Region, day));
        insert into t values ('a''%', '2026-01-01', 1), ('a''%', '2026-01-02', 2);
        insert into t values ('b', '2026-01-01', 3), ('b', '2026-01-02', 4)""",
    )
    shop.write(".dlt/secrets.toml", f'{shop.warehouse.secrets}\n[sources.shop]\ncredentials = "sqlite:///upstream.db"')
    shop.uses(
        "dlt.sources.sql_database:sql_database", config=f'resources.t = {{ cursor = "n", deletes = "{deletes}" }}'
    )
    shop.run()
    upstream(shop, "delete from t where n in (1, 4)")


def put(shop: Workshop, kind: str, **files: list[int]) -> None:
    for name, ids in files.items():
        lines = ["id", *map(str, ids)] if kind == "csv" else [json.dumps({"id": n, "lines": [{"n": n}]}) for n in ids]
        shop.write(f"inbox/{name}", "".join(f"{line}\n" for line in lines))


class MirrorTests:
    @pytest.fixture
    def hinted(self, shop: Workshop, monkeypatch: pytest.MonkeyPatch) -> None:
        """`uses` has no code to take the warehouse's hints, so they are applied where its config's are."""
        hints, hint = eval(f"dict({shop.warehouse.hints})"), Reader.hint

        def with_hints(reader: Reader, source: DltSource) -> None:
            if hints:
                for resource in source.resources.values():
                    resource.apply_hints(**hints)
            hint(reader, source)

        monkeypatch.setattr(Reader, "hint", with_hints)

    @pytest.mark.usefixtures("hinted")
    def test_deletes_are_removed_by_a_key_of_any_shape(self, shop: Workshop) -> None:
        with merging(shop):
            mirror(shop, "remove")
            with dying():
                shop.run()
            assert shop.column("n", "t") == [1, 2, 3, 4]
            shop.run()
            assert shop.column("n", "t") == [2, 3]

    @pytest.mark.usefixtures("hinted")
    def test_deletes_are_marked(self, shop: Workshop) -> None:
        with merging(shop):
            mirror(shop, "mark")
            at = shop.run().started_at
            assert shop.select("t", n="bigint", _dlt_deleted_at="timestamp") == [(1, at), (2, None), (3, None), (4, at)]

    @pytest.mark.usefixtures("hinted")
    @pytest.mark.parametrize("kind", ["csv", "jsonl"])
    def test_a_rewritten_file_replaces_its_own_rows_and_their_children(self, shop: Workshop, kind: str) -> None:
        may_be_emptied = "assertions.shop.min_rows_per_load = 0"
        shop.uses(f"dlt.sources.filesystem:read_{kind}", 'bucket_url = "inbox"', may_be_emptied)
        put(shop, kind, a=[1, 2], b=[2], c=[9])
        shop.run()
        put(shop, kind, a=[3, 1], c=[])
        with dying():
            shop.run()
        shop.run()
        assert shop.column(table="shop") == [1, 2, 3]
        assert shop.column("n", "shop__lines") == ([1, 2, 3] if kind == "jsonl" else [])
