"""Checks a CSV file before pandas reads it. pandas would guess at wrong quotes, and pad or cut a ragged line."""

import re
from collections.abc import Iterator, Mapping
from itertools import chain, count, islice
from typing import Any

from dlt_ops_provider.sources.files.formats.header import fits
from dlt_ops_provider.sources.files.formats.lines import Lines, refusal
from dlt_ops_provider.sources.files.formats.quotes import Dialect
from dlt_ops_provider.sources.files.formats.records import split_records
from dlt_ops_provider.sources.files.formats.totals import Totals

_OTHER_SPLITTING = ("delim_whitespace", "dialect", "lineterminator")
_ADVICE = "With an argument that needs pandas, such as usecols, it cannot go to quarantine, so mend the file"


def refuse_bad_lines(lines: Lines, dialect: Dialect, totals: Totals, options: Mapping[str, Any]) -> None:
    """`options` are the arguments of pandas' `read_csv`."""
    if len(dialect.separator) > 1 or any(key in options for key in _OTHER_SPLITTING):
        return
    records = _records(lines, dialect, options)
    row, names = options.get("header"), options.get("names")
    row = max(row) if isinstance(row, list) else row
    if not (first := next(islice(records, row if isinstance(row, int) else 0, None), None)):
        return
    header = first[1]
    if names and not isinstance(row, int):
        records = chain([first], records)
    width = len(names) if names and "usecols" not in options else len(header)
    drops_long_lines = options.get("on_bad_lines") in ("skip", "warn") and "usecols" not in options
    index_cells = 0 if options.get("index_col", False) is False else 1  # R writes no name above its row names
    for number, record in islice(records, options.get("nrows")):
        if record == header and width > 1 and not names:
            raise refusal(lines.path, number, f"is the header again. {_ADVICE}")
        if fits(record, width) or len(record) == width + index_cells:
            continue
        if not (totals.skips(record) or (drops_long_lines and len(record) > width)):
            raise refusal(lines.path, number, f"has {len(record)} cell(s), where the header has {width}. {_ADVICE}")


def _records(lines: Lines, dialect: Dialect, options: Mapping[str, Any]) -> Iterator[tuple[int, list[str]]]:
    """The records that pandas does not skip, each with its line."""
    skipped, comment = options.get("skiprows") or 0, options.get("comment")
    skipped = range(skipped) if isinstance(skipped, int) else set(skipped)
    quote = re.escape(dialect.quote)
    before_comment = re.compile(f"(?:{quote}[^{quote}]*{quote}|[^{re.escape(comment or ' ')}])*")
    positions = count()
    while block := lines.take():
        for number, record, text in split_records(block, lines, dialect, None):
            if next(positions) in skipped:
                continue
            cells = record
            if comment and comment in text:
                cells = dialect.cells_of(before_comment.findall(text)[0])
            if cells is None:
                raise refusal(lines.path, number, dialect.problem(text))
            if "".join(cells).strip(" \t\x1a"):
                yield number, cells
