"""Each reader of files against its library reading the same file, at two sizes, in seconds of the clock.

python -m benchmarks.readers [--rounds 3] [NAME ...]
"""

import argparse
import bz2
import csv
import gc
import io
import json
import lzma
import os
import tempfile
import time
import zipfile
from datetime import UTC, datetime
from functools import cache, partial
from pathlib import Path
from random import Random

import pyarrow as pa
import pyarrow.csv
import xlsxwriter
from dlt.sources.filesystem import filesystem
from python_calamine import CalamineWorkbook

from benchmarks.replication import make_files
from dlt_ops_provider.sources.files.content import SourceFile
from dlt_ops_provider.sources.files.formats.delimited import Csv
from dlt_ops_provider.sources.files.formats.excel import Excel
from dlt_ops_provider.sources.files.formats.format import Table
from dlt_ops_provider.sources.files.formats.header import MOST_LINES
from dlt_ops_provider.sources.files.formats.json_document import JsonDocument
from dlt_ops_provider.testing.projects import Workshop
from dlt_ops_provider.testing.warehouses import DuckDB

NOTES = ["Leave it at the door of the café", "Leave it at the door,\nand ring twice"]


def timed(work, *arguments):
    gc.collect()
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def write_excel(data, file):
    table = pyarrow.csv.read_csv(data / "csv/weather.csv")
    options = {"default_date_format": "yyyy-mm-dd hh:mm", "remove_timezone": True}
    with xlsxwriter.Workbook(file, options) as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, table.column_names)
        for number, row in enumerate(table.to_pylist(), 1):
            sheet.write_row(number, 0, row.values())


def write_json(data, file):
    file.write_text("[" + ",\n".join((data / "jsonl/weather.jsonl").read_text().splitlines()) + "]")


def write_zip(data, file):
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(data / "csv/weather.csv", "weather.csv")


def zstd(text):
    return pa.compress(text, "zstd", asbytes=True)


def write_orders(note, quoting=csv.QUOTE_MINIMAL):
    def write(data, file):
        ids, text = pyarrow.csv.read_csv(data / "csv/weather.csv")["id"].to_pylist(), io.StringIO()
        writer, random = csv.writer(text, quoting=quoting), Random(1)
        writer.writerow(["id", "customer_id", "amount", "created_at", "email", "note"])
        for id in ids:
            customer, moment = random.randrange(10**6), datetime.fromtimestamp(1_767_225_600 + 7 * id, UTC)
            amount = f"{random.random() * 500:.2f}"
            writer.writerow([id, customer, amount, moment.isoformat(), f"u{customer}@example.com", note(id)])
        file.write_bytes(zstd(text.getvalue().encode()))

    return write


def write_floats(data, file):
    ids = pyarrow.csv.read_csv(data / "csv/weather.csv")["id"].to_pylist()
    random = Random(1)
    lines = (",".join(map(repr, [id, *(random.gauss(0, 100) for _ in range(6))])) for id in ids)
    file.write_bytes(zstd("\n".join(["id,ax,ay,az,gx,gy,gz", *lines, ""]).encode()))


def packed(compress):
    return lambda data, file: file.write_bytes(compress((data / "csv/weather.csv").read_bytes()))


def read_excel(file):
    return CalamineWorkbook.from_path(file).get_sheet_by_index(0, load_merged_cells=False).to_python()


def csv_from(unpack, **options):
    return lambda file: pyarrow.csv.read_csv(unpack(file), parse_options=pyarrow.csv.ParseOptions(**options))


from_zstd = partial(csv_from, partial(pa.input_stream, compression="zstd"))


# By name: the format, its reader, the smaller number of rows, how to write the file, and how its library reads it.
READERS = {
    "excel": (Excel, "excel", 15_000, write_excel, read_excel),
    "json": (JsonDocument, "json", 50_000, write_json, lambda file: json.loads(file.read_bytes())),
    "bz2": (Csv, "csv", 50_000, packed(bz2.compress), csv_from(bz2.open)),
    "xz": (Csv, "csv", 100_000, packed(lambda text: lzma.compress(text, preset=1)), csv_from(lzma.open)),
    "zstd": (Csv, "csv", 100_000, packed(zstd), from_zstd()),
    "zip": (Csv, "csv", 100_000, write_zip, csv_from(lambda file: zipfile.Path(file, "weather.csv").open("rb"))),
    "multiline": (
        Csv,
        "csv",
        100_000,
        write_orders(lambda id: NOTES[id % 10 == 0]),
        from_zstd(newlines_in_values=True),
    ),
    "quoted": (Csv, "csv", 100_000, write_orders(lambda _: NOTES[0], csv.QUOTE_ALL), from_zstd()),
    "floats": (Csv, "csv", 100_000, write_floats, from_zstd()),
}


def read(kind, file, rows):
    (item,) = filesystem(str(file.parent))
    sizes = []
    seconds = timed(sizes.extend, map(len, kind({}, Table()).read(SourceFile(item))))
    assert sum(sizes) == rows
    return seconds


def run(reader, file, rows):
    with tempfile.TemporaryDirectory() as folder:
        shop = Workshop(Path(folder, "project"), DuckDB(Path(folder, "warehouse.duckdb")))
        shop.uses(f"dlt.sources.filesystem:read_{reader}", f'bucket_url = "{file.parent}"')
        seconds = timed(shop.run)
        assert shop.query("select count(*) from shop") == [(rows,)]
    return seconds


@cache
def run_plain(data, rows, rounds):
    return min(run("csv", data / "csv/weather.csv", rows) for _ in range(rounds))


def measure(name, rows, folder, rounds):
    """The best seconds of the library, of our reader alone, of a whole run, and of a run from the plain CSV."""
    kind, reader, _, write, library = READERS[name]
    data, file = folder / str(rows), folder / f"{name}-{rows}/weather"
    if not data.exists():
        data.mkdir()
        make_files(data, rows)
    file.parent.mkdir()
    write(data, file)
    samples = [(timed(library, file), read(kind, file, rows), run(reader, file, rows)) for _ in range(rounds)]
    return [*(min(each) for each in zip(*samples, strict=True)), run_plain(data, rows, rounds)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(READERS))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(RUNTIME__DLTHUB_TELEMETRY="false", NO_GCE_CHECK="true", XDG_STATE_HOME=folder)
        for name in options.names:
            # A file's fixed cost includes the search for its header, which looks at so many lines.
            _, reader_cost, run_cost, plain_cost = measure(name, MOST_LINES, Path(folder), options.rounds)
            for rows in (READERS[name][2], 4 * READERS[name][2]):
                library, reader, whole, plain = measure(name, rows, Path(folder), options.rounds)
                reader, whole = reader - reader_cost, whole - run_cost
                figures = (
                    f"library {library:.3f} s; reader {reader:.3f} s, ratio {reader / library:.2f}; "
                    f"run {whole:.2f} s beyond its fixed {run_cost:.2f} s, ratio {whole / library:.1f}; "
                    f"the same run from plain CSV {plain - plain_cost:.2f} s"
                )
                print(f"{name}, {rows:,} rows: {figures}", flush=True)


if __name__ == "__main__":
    main()
