"""Comparing a Postgres table with its copy, against loading it; and what the default range adds to an hourly run.

python -m benchmarks.compare [--rows 3000000] [--rounds 3]
"""

import argparse
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.replication import CHECKS, connect, make_rows, project, run, url_of
from benchmarks.speed import DLT_OPS, SERVERS, timed

SETTINGS = 'uses = "dlt.sources.sql_database:sql_database"\nresources.weather.cursor = "updated_at"\n'
CHANGES = 1000


def add_cursor():
    with connect("upstream") as db:
        db.execute("alter table weather add updated_at timestamptz")
        db.execute("alter table weather alter updated_at type timestamptz using to_timestamp(1700000000 + id)")
        db.execute("create index on weather (updated_at)")
        db.execute("vacuum analyze")


def hourly(folder, config, rows, settings):
    """A run after scattered changes."""
    with connect("upstream") as db:
        ids = f"select (random() * {rows})::bigint from generate_series(1, {CHANGES})"
        db.execute(f"update weather set temp = temp + 1, updated_at = clock_timestamp() where id = any(array({ids}))")
    (folder / ".dlt/config.toml").write_text(config.replace(SETTINGS, f"{SETTINGS}{settings}\n"))
    return run(folder, "upstream")


def measure(destination, folder, rows, rounds):
    warehouse = project(folder, destination, "", f"{SETTINGS}[sources.weather.dlt_ops.assertions.weather]{CHECKS}")
    config, load = (folder / ".dlt/config.toml").read_text(), run(folder, "upstream")
    assert warehouse.query("select count(*) from weather") == [(rows,)]
    if destination == "postgres":
        warehouse.query("vacuum analyze")  # as autovacuum would have by the next hour
    command, secret = [DLT_OPS, "pipeline", "compare", "-s", "weather"], url_of("upstream")
    samples = {"compare": [timed(command, folder, SOURCES__WEATHER__CREDENTIALS=secret) for _ in range(rounds)]}
    ways = {
        "hourly, no range": "compare_rows = 0",
        "hourly": "",
        "hourly, deletes": 'resources.weather.deletes = "remove"',
    }
    for _ in range(rounds):
        for name, settings in ways.items():
            samples.setdefault(name, []).append(hourly(folder, config, rows, settings))
    for name, found in ({"load": [load]} | samples).items():
        seconds, megabytes = median(each.seconds for each in found), max(each.megabytes for each in found)
        print(f"into {destination}, {name}: {seconds:.2f} s, {megabytes:,.0f} MB", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("destinations", nargs="*", default=["postgres", "duckdb"])
    parser.add_argument("--rows", type=int, default=3_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with SERVERS, tempfile.TemporaryDirectory() as data:
        make_rows(Path(data), options.rows)
        add_cursor()
        for destination in options.destinations:
            with tempfile.TemporaryDirectory() as folder:
                measure(destination, Path(folder), options.rows, options.rounds)


if __name__ == "__main__":
    main()
