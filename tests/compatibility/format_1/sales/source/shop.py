"""Two rows a day, so that every cursor has rows at its boundary."""

from datetime import UTC, datetime

import dlt
import pyarrow as pa

START = datetime(2026, 1, 2, tzinfo=UTC)


def rows(newest):
    return [{"id": n, "at": datetime(2026, 1, 1 + n // 2, tzinfo=UTC)} for n in range(newest + 1)]


@dlt.source(name="shop")
def shop_source(newest: int = 6, edition: int = 1):
    @dlt.resource(primary_key="id")
    def orders(cursor=dlt.sources.incremental("at", START)):
        page = [{**row, "ref": row["id"], "amount": {3: 500, 4: 900}.get(row["id"], 1)} for row in rows(newest)]
        yield [{**row, "Имя": "a", "lines": [1, 2]} for row in page]
        yield {**page[6], "id": 600}

    @dlt.resource
    def visits(cursor=dlt.sources.incremental("at", "2026-01-02T00:00:00+00:00")):
        yield from ({**row, "at": row["at"].isoformat()} for row in rows(newest))

    @dlt.resource
    def readings(cursor=dlt.sources.incremental("at", START)):
        yield pa.Table.from_pylist(rows(newest))

    @dlt.resource(write_disposition="merge", primary_key="id")
    def customers(cursor=dlt.sources.incremental("at", START)):
        yield [{**row, "edition": edition, "tags": [edition]} for row in rows(newest)]

    @dlt.resource(write_disposition={"disposition": "merge", "strategy": "scd2"}, primary_key="id")
    def prices():
        yield [{**row, "tags": ["a"]} for row in rows(newest)]

    return orders, visits, readings, customers, prices
