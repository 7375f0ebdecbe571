"""What `hash_columns` costs: CPU seconds for a run with one column hashed, and for the same run without.

python -m benchmarks.hashing [--rows 1000000] [--rounds 3]
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

from dlt_ops_provider.testing.projects import Workshop
from dlt_ops_provider.testing.warehouses import DuckDB

SOURCE = """
import pyarrow as pa

@dlt.resource
def orders():
    for start in range(0, {rows}, {page}):
        ids = range(start, start + {page})
        yield {item}

@dlt.source(name="shop")
def shop():
    return orders
"""
CONFIGS = ("", 'resources.orders.hash_columns = ["email"]')
FORMS = {
    "Arrow tables": (50_000, 'pa.table({"id": ids, "email": [f"user{n}@example.com" for n in ids]})'),
    "pages of dicts": (1000, '[{"id": n, "email": f"user{n}@example.com"} for n in ids]'),
}


def measure(code, config, rows):
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_STATE_HOME"] = folder
        shop = Workshop(Path(folder, "project"), DuckDB(Path(folder, "warehouse.duckdb")))
        shop.source(code=code, config=config)
        began = time.process_time()
        shop.run()
        seconds = time.process_time() - began
        assert shop.query("select count(*), bool_and(length(email) = 64) from orders") == [(rows, bool(config))]
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    os.environ.update(RUNTIME__DLTHUB_TELEMETRY="false", NO_GCE_CHECK="true", SOURCES__SHOP__HASH_KEY="a-test-key")
    for name, (page, item) in FORMS.items():
        code = SOURCE.format(rows=options.rows, page=page, item=item)
        # In turns, so that a busy spell of the machine falls on both.
        rounds = [[measure(code, config, options.rows) for config in CONFIGS] for _ in range(options.rounds)]
        clear, hashed = map(min, zip(*rounds, strict=True))
        print(f"{name}: {clear:.2f} s, and {hashed:.2f} s hashed, which adds {hashed - clear:.2f} s", flush=True)


if __name__ == "__main__":
    main()
