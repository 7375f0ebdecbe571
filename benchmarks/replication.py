"""Tables and files of real rows into a warehouse, with four checks on: whole processes, against ingestr and Sling.

python -m benchmarks.replication [--rounds 3] [--rows 1000000] [--ingestr PATH] [--sling PATH] [--duckdb] [--dag]
    [NAME ...]
"""

import argparse
import json
import shutil
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from statistics import median

import duckdb
import psycopg

from benchmarks.speed import DLT_OPS, SERVERS, Sample, postgres_url, timed
from dlt_ops_provider.testing.warehouses import DuckDB
from tests.harness.postgres import Postgres
from tests.harness.servers import mariadb_server

WEATHER = Path(__file__).parents[1] / "dags_examples/project/noaa/data/nyc_weather_2013.csv.gz"
AIRFLOW = Path(sys.executable).with_name("airflow")
DAG_FILE = "# airflow dag\nfrom dlt_ops_provider import build_dags\nglobals().update(build_dags({root!r}))\n"
COLUMNS = (
    "id bigint primary key, origin text, year int, month int, day int, hour int, temp float8, dewp float8, "
    "humid float8, wind_dir int, wind_speed float8, wind_gust float8, precip float8, pressure float8, visib float8, "
    "time_hour timestamptz, airport text, is_wet boolean, day_of date, temp_c numeric(5, 2)"
)
CHECKS = """
unique_columns = ["id"]
columns.origin.accepted_values = ["EWR", "JFK", "LGA"]
columns.humid.max = 100
columns.time_hour.not_null = true
"""
TARGETS = {"table": 0.8, "csv": 0.5}
"""The most that our time may be of ingestr's, at 5,000,000 rows."""
QUARTERS = ("2013-01-01", "2013-04-03", "2013-07-04", "2013-10-04", "2014-01-04")
NAMES = [column.split()[0] for column in COLUMNS.replace("(5, 2)", "").split(", ")]
WIDE = ", ".join(f"{name} as {name}_{copy}" for copy in range(9) for name in NAMES)
TEXTS = (
    "md5(id::text)::uuid as ref, jsonb_build_object('at', airport, 'temp', temp, 'tags', array[origin, 'é']) as extra, "
    "(select string_agg(md5((id + n)::text), E' \"é\",\\n') from generate_series(1, 50) n) as report"
)
IN_ISO = "select * replace (strftime(time_hour, '%Y-%m-%dT%H:%M:%SZ') as time_hour) from weather"
FILES = {
    "csv": (IN_ISO, "csv"),
    "jsonl": (IN_ISO, "jsonl"),
    "parquet": ("from weather", "parquet"),
    "nested": (
        "select id, origin, humid, time_hour, {dir: wind_dir, speed: wind_speed} as wind, "
        f"[{{kind: 'air', degrees: temp}}, {{kind: 'dew', degrees: dewp}}] as readings from ({IN_ISO})",
        "jsonl",
    ),
}
"""By route, the query for a file's rows and its format."""
MANY = {
    "200-cursors": 'resources."*" = { cursor = "updated_at" }',
    "200-lagged": 'resources."*" = { cursor = "updated_at", lag = "10m" }',
    "200-whole": "",
}


@dataclass(frozen=True)
class Source:
    """The table `weather` of the database at a URL, or a file."""

    rows: int
    url: str = ""
    file: Path | None = None


def make_files(folder, rows, names=("csv", "jsonl")):
    """The weather readings, repeated, as a file in a folder for each name."""
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as db:
        db.execute(
            f"set timezone = 'UTC'; create table one as from read_csv('{WEATHER}', nullstr = 'NA', sample_size = -1)"
        )
        db.execute(
            "create view weather as select row_number() over () as id, one.*, "
            "map {'EWR': 'Newark Liberty', 'JFK': 'John F. Kennedy', 'LGA': 'LaGuardia'}[origin] as airport, "
            "precip > 0 as is_wet, time_hour::date as day_of, ((temp - 32) / 1.8)::decimal(5, 2) as temp_c "
            f"from range({rows // 26_000 + 1}), one limit {rows}"
        )
        for name in names:
            query, kind = FILES[name]
            (folder / name).mkdir()
            db.execute(f"copy ({query}) to '{folder}/{name}/weather.{kind}' (format {kind.removesuffix('l')})")


@cache
def make_file(name, folder, rows):
    """In another process, as a child would start with this one's peak memory."""
    with ProcessPoolExecutor(1) as pool:
        pool.submit(make_files, folder, rows, [name]).result()
    return Source(rows, file=next((folder / name).iterdir()))


@cache
def make_rows(folder, rows):
    """The same as a table of the database `upstream`."""
    Postgres(postgres_url()).query("create database upstream")
    with connect("upstream") as db:
        db.execute(f"create table weather ({COLUMNS})")
        copy_file(db, make_file("csv", folder, rows).file, "weather")
        db.execute("vacuum analyze")
    return Source(rows, url_of("upstream"))


def make_variant(folder, rows, name, columns):
    """A tenth of the rows, with more columns."""
    make_rows(folder, rows)
    Postgres(postgres_url()).query(f"create database {name} template upstream")
    with connect(name) as db:
        db.execute("alter table weather rename to plain")
        db.execute(f"create table weather as select *, {columns} from plain where id <= {rows // 10}")
        db.execute("drop table plain; alter table weather add primary key (id)")
        db.execute("vacuum analyze")
    return Source(rows // 10, url_of(name))


def make_mariadb(folder, rows):
    import sqlalchemy

    url, file = SERVERS.enter_context(mariadb_server()), make_file("csv", folder, rows).file
    cells = {"time_hour": "left(@time_hour, 19)", "is_wet": "@is_wet = 'true'"}
    values = ", ".join(f"`{name}` = nullif({cells.get(name, f'@{name}')}, '')" for name in NAMES if name != "is_wet")
    with sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool).begin() as db:
        db.exec_driver_sql("create database upstream")
        db.exec_driver_sql(f"create table upstream.weather ({COLUMNS.replace('timestamptz', 'datetime')})")
        db.exec_driver_sql(
            f"load data infile '{file}' into table upstream.weather fields terminated by ',' ignore 1 lines "
            f"({', '.join(f'@{name}' for name in NAMES)}) set {values}, is_wet = {cells['is_wet']}"
        )
    return Source(rows, f"{url}/upstream")


SOURCES = {
    "table": make_rows,
    **{name: partial(make_file, name) for name in FILES},
    "wide": partial(make_variant, name="wide", columns=WIDE),
    "text": partial(make_variant, name="texts", columns=TEXTS),
    "mariadb": make_mariadb,
}


def url_of(database):
    return postgres_url().replace("/warehouse", f"/{database}")


def connect(database):
    return closing(psycopg.connect(url_of(database), autocommit=True))


def copy_file(db, file, table):
    with db.cursor().copy(f"copy {table} from stdin (format csv, header)") as copy, file.open("rb") as content:
        shutil.copyfileobj(content, copy, 1 << 20)


def project(folder, destination, arguments, settings):
    warehouse = Postgres(postgres_url()) if destination == "postgres" else DuckDB(folder / "warehouse.duckdb")
    warehouse.dataset = "raw"
    (folder / ".dlt").mkdir()
    (folder / ".dlt/secrets.toml").write_text(warehouse.secrets)
    (folder / ".dlt/config.toml").write_text(
        f'[dlt_ops]\ndefault_destination = "{destination}"\ndefault_dataset = "raw"\n[sources.weather]\n{arguments}\n'
        f'[sources.weather.dlt_ops]\nschedule = "@hourly"\n{settings}'
    )
    return warehouse


def run(folder, database=None):
    secret = {"SOURCES__WEATHER__CREDENTIALS": url_of(database)} if database else {}
    return timed([DLT_OPS, "pipeline", "run", "-s", "weather", "-y"], folder, **secret)


def declare(source, destination, folder, settings="", checks=""):
    uses = f"filesystem:read_{source.file.suffix[1:]}" if source.file else "sql_database:sql_database"
    settings = f'uses = "dlt.sources.{uses}"\n{settings}\n[sources.weather.dlt_ops.assertions.weather]{CHECKS}{checks}'
    return project(folder, destination, f'bucket_url = "{source.file.parent}"' if source.file else "", settings)


def command(source, folder, *arguments):
    return timed([DLT_OPS, *arguments], folder, **({"SOURCES__WEATHER__CREDENTIALS": source.url} if source.url else {}))


@cache
def airflow_home():
    home = Path(SERVERS.enter_context(tempfile.TemporaryDirectory()))
    timed([AIRFLOW, "db", "migrate"], home, AIRFLOW_HOME=home, AIRFLOW__CORE__LOAD_EXAMPLES="false")
    return home


def dag_run(source, folder, **conf):
    """All of the DAG's tasks in one process, with Airflow's own start."""
    (folder / "dags").mkdir(exist_ok=True)
    (folder / "dags/dlt_dags.py").write_text(DAG_FILE.format(root=str(folder)))
    settings = {"AIRFLOW__CORE__DAGS_FOLDER": folder / "dags", "AIRFLOW__CORE__LOAD_EXAMPLES": "false"}
    secret = {"SOURCES__WEATHER__CREDENTIALS": source.url} if source.url else {}
    arguments = [AIRFLOW, "dags", "test", "dlt_weather", "--conf", json.dumps(conf)]
    return timed(arguments, folder, AIRFLOW_HOME=airflow_home(), **settings, **secret)


def in_all(samples):
    return Sample(sum(each.seconds for each in samples), 0, max(each.megabytes for each in samples))


def counted(sample, source, warehouse=None):
    assert (warehouse or Postgres(postgres_url())).query("select count(*) from raw.weather") == [(source.rows,)]
    return sample


def ours(source, destination, folder, as_dag=False):
    warehouse = declare(source, destination, folder)
    if as_dag:
        return counted(dag_run(source, folder), source, warehouse)
    return counted(command(source, folder, "pipeline", "run", "-s", "weather", "-y"), source, warehouse)


def replay(source, folder, as_dag=False):
    """Of the last tenth of the rows, which a check that is gone by now has quarantined."""
    check = f'columns.id = {{ max = {source.rows - source.rows // 10}, on_failure = "quarantine" }}'
    declare(source, "postgres", folder, checks=check)
    command(source, folder, "pipeline", "run", "-s", "weather", "-y")
    config = folder / ".dlt/config.toml"
    config.write_text(config.read_text().replace(check, ""))
    if as_dag:
        return counted(dag_run(source, folder, replay=True), source)
    return counted(command(source, folder, "quarantine", "replay", "-s", "weather"), source)


def backfill(source, folder, as_dag=False):
    """The year in four windows, merged by key."""
    declare(source, "postgres", folder, 'resources.weather.cursor = "time_hour"')
    if as_dag:
        windows = pairwise(f"{day}T00:00:00Z" for day in QUARTERS)
        return counted(in_all([dag_run(source, folder, start=start, end=end) for start, end in windows]), source)
    window = ["--from", f"{QUARTERS[0]}T00:00Z", "--to", f"{QUARTERS[-1]}T00:00Z", "--chunk", "92d"]
    return counted(command(source, folder, "pipeline", "backfill", "weather", *window), source)


def plain(url):
    return f"{url}?sslmode=disable" if url.startswith("postgres") else url.replace("+pymysql", "")


def ingest(program, source, folder, *options):
    uri = f"{source.file.suffix[1:]}://{source.file}" if source.file else plain(source.url)
    arguments = ["--source-uri", uri, "--source-table", "weather", "--dest-uri", plain(postgres_url())]
    arguments += ["--dest-table", "raw.weather", "--yes", "--progress", "log", *options]
    return timed([program, "ingest", *arguments], folder, INGESTR_DISABLE_TELEMETRY="true", HOME=folder)


def ingestr(program, source, folder):
    return counted(ingest(program, source, folder), source)


def ingestr_backfill(program, source, folder):
    merge = ["--incremental-strategy", "merge", "--incremental-key", "time_hour"]
    samples = [
        ingest(program, source, folder, *merge, "--interval-start", start, "--interval-end", end)
        for start, end in pairwise(QUARTERS)
    ]
    return counted(in_all(samples), source)


def sling(program, source, folder):
    table = "public.weather" if source.url.startswith("postgres") else "upstream.weather"
    stream = (
        ["--src-stream", f"file://{source.file}"] if source.file else ["--src-conn", "UPSTREAM", "--src-stream", table]
    )
    arguments = [program, "run", *stream, "--tgt-conn", "WAREHOUSE", "--tgt-object", "raw.weather"]
    connections = {"UPSTREAM": plain(source.url), "WAREHOUSE": plain(postgres_url())}
    return counted(timed(arguments, folder, SLING_DISABLE_TELEMETRY="true", HOME=folder, **connections), source)


def bare_copy(source, folder):
    with connect("warehouse") as db:
        db.execute(f"create schema raw; create table raw.weather ({COLUMNS.replace(' primary key', '')})")
        began = time.perf_counter()
        copy_file(db, source.file, "raw.weather")
        return Sample(time.perf_counter() - began, 0, 0)


def unchanged_tables(settings, folder):
    """The second run over 200 tables of 100 rows."""
    Postgres(postgres_url()).query("drop database if exists many")
    Postgres(postgres_url()).query("create database many")
    with connect("many") as db:
        for number in range(200):
            db.execute(
                f"create table t{number} (id int primary key, name text, n numeric(8, 2), updated_at timestamptz)"
            )
            rows = (
                "n, 'row ' || n, n, '2026-01-01'::timestamptz + n * interval '1 minute' from generate_series(1, 100) n"
            )
            db.execute(f"insert into t{number} select {rows}")
    warehouse = project(folder, "postgres", "", f'uses = "dlt.sources.sql_database:sql_database"\n{settings}')
    run(folder, "many")
    sample = run(folder, "many")
    assert warehouse.query("select count(*) from t199") == [(100,)]
    return sample


def known_files(folder):
    """The run that finds one new file beside 100,000."""
    (folder / "in").mkdir()
    for number in range(100_000):
        (folder / f"in/{number}.csv").write_text("id,name\n" + f"{number},a\n" * (number < 1000))
    warehouse = project(folder, "postgres", 'bucket_url = "in"', 'uses = "dlt.sources.filesystem:read_csv"')
    run(folder)
    (folder / "in/new.csv").write_text("id,name\n-1,a\n")
    sample = run(folder)
    assert warehouse.query("select count(*) from weather") == [(1001,)]
    return sample


def measure(routes, rounds):
    """The routes take turns. Each one's median time, and its peak memory."""
    samples = {name: [] for name in routes}
    for _ in range(rounds):
        for name, route in routes.items():
            Postgres(postgres_url()).query("checkpoint")  # or it would write out the rows of the one before
            with tempfile.TemporaryDirectory() as folder:
                samples[name].append(route(Path(folder)))
            Postgres(postgres_url()).query("drop schema if exists raw cascade")
    return {
        name: (median(s.seconds for s in found), max(s.megabytes for s in found)) for name, found in samples.items()
    }


def routes_of(name, data, options):
    """Ours into Postgres, and then what it is compared with."""
    if name in MANY:
        return {"ours": partial(unchanged_tables, MANY[name])}
    if name == "100000-files":
        return {"ours": known_files}
    if name == "copy":
        return {"COPY": partial(bare_copy, make_file("csv", data, options.rows))}
    source = SOURCES.get(name, make_rows)(data, options.rows)
    special = {"replay": partial(replay, source), "backfill": partial(backfill, source)}
    routes = {"ours": special.get(name, partial(ours, source, "postgres"))}
    if options.dag:
        routes["as a DAG"] = partial(routes["ours"], as_dag=True)
    if options.ingestr and name != "replay":
        routes["ingestr"] = partial(ingestr_backfill if name == "backfill" else ingestr, options.ingestr, source)
    if options.sling and name in SOURCES and name != "parquet":  # for which Sling would download DuckDB
        routes["Sling"] = partial(sling, options.sling, source)
    if options.duckdb and name in SOURCES:
        routes["ours into DuckDB"] = partial(ours, source, "duckdb")
    return routes


def main():
    names = [*SOURCES, "replay", "backfill", "copy", *MANY, "100000-files"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=names)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--ingestr", help="the ingestr program")
    parser.add_argument("--sling", help="the Sling program")
    parser.add_argument("--duckdb", action="store_true", help="load into DuckDB too")
    parser.add_argument("--dag", action="store_true", help="run through `airflow dags test` too")
    options = parser.parse_args()
    if unknown := set(options.names) - set(names):
        parser.error(f"unknown: {', '.join(unknown)}; choose from {', '.join(names)}")
    with SERVERS, tempfile.TemporaryDirectory() as folder:
        for name in options.names:
            found = measure(routes_of(name, Path(folder), options), options.rounds)
            parts = [f"{route} {seconds:.1f} s, {memory:,.0f} MB" for route, (seconds, memory) in found.items()]
            parts += [
                f"{found['ours'][0] / found[peer][0]:.2f} of {peer}" for peer in ("ingestr", "Sling") if peer in found
            ]
            if "ingestr" in found and name in TARGETS:
                parts.append(f"target {TARGETS[name]}")
            print(f"{name}: {'; '.join(parts)}", flush=True)


if __name__ == "__main__":
    sys.exit(main())
