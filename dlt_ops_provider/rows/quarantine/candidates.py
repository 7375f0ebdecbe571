"""The open rows that a replay tries, with the repairs from an edited export."""

import json
import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import dlt

from dlt_ops_provider.checks.batch import Row
from dlt_ops_provider.errors import ConfigError
from dlt_ops_provider.rows.identity import Version
from dlt_ops_provider.rows.personal.fields import Fields
from dlt_ops_provider.store.quarantine import QuarantinedRow, QuarantineTable, RowState, Selection
from dlt_ops_provider.store.row_json import decode_row
from dlt_ops_provider.store.row_secrets import has_new_mask, has_placeholder, restore, unmask

log = logging.getLogger(__name__)

_PAGE_BYTES, _BYTES_BESIDE_JSON = 10_000_000, 500


@dataclass(frozen=True)
class Candidate:
    row: Row
    """The row to replay, with its types restored."""
    stored: QuarantinedRow
    original: Row | None
    """The row before its repair, or None if it has none."""
    obstacle: str | None
    """Why it must not load, whatever the checks say."""

    @property
    def is_repaired(self) -> bool:
        return self.original is not None

    @property
    def digests(self) -> frozenset[str]:
        """The hashed paths at which the row still has a digest, because no repair has given a clear value."""
        if not (self.stored.declared and (known := self.stored.declarations).hashed):
            return frozenset()
        fields = Fields(known.hashed, known.aliases)
        stored = fields.found_in(self.original or self.row)
        return frozenset(path for path, value in fields.found_in(self.row) if (path, value) in stored)

    @property
    def version(self) -> Version:
        return Version.parse(self.stored.row_version, self.stored.load_id)


@dataclass(frozen=True)
class Wanted:
    """Which rows a replay tries, and with what values."""

    selection: Selection = field(default_factory=Selection)
    repairs: Mapping[str, Row] | None = None
    """Whole rows by their keys. With these, no others are tried."""
    corrections: Row = field(default_factory=dict)
    """Fields to set in each row."""

    def repair_of(self, stored: QuarantinedRow) -> Row | None:
        if self.repairs is not None:
            return self.repairs[stored.row_key]
        return {**json.loads(stored.shown_json), **self.corrections} if self.corrections else None


class Candidates:
    """The rows to replay, copied to a file so that checking them needs neither memory nor a connection."""

    def __init__(self, table: QuarantineTable, resources: Collection[str], file: Path, wanted: Wanted) -> None:
        self._file, self._wanted = file, wanted
        self._places: dict[str, list[tuple[Any, int]]] = defaultdict(list)
        repairs, selection = wanted.repairs, wanted.selection
        unknown, unknown_ids = set(repairs or ()), set(selection.ids or ())
        if not (unknown or unknown_ids):  # a row that was named and is closed gets a warning
            selection = replace(selection, state=RowState.OPEN)
        with file.open("wb") as spill:
            for row in table.all(selection):
                is_wanted = row.resource_name in resources and (repairs is None or row.row_key in repairs)
                if is_wanted and row.state == RowState.OPEN:
                    arrival = Version.parse(row.row_version, row.load_id).arrival
                    self._places[row.resource_name].append((arrival, spill.tell()))
                    spill.write(row.model_dump_json().encode() + b"\n")
                elif is_wanted:
                    name = row.row_key if repairs else row.id
                    log.warning("Row %s is left out, as it is already %s", name, row.state.value)
                if is_wanted:
                    unknown.discard(row.row_key)
                    unknown_ids.discard(row.id or "")
        if unknown_ids:
            raise ConfigError(f"{len(unknown_ids)} of the chosen rows are no longer in quarantine; choose them again")
        if unknown:
            raise ConfigError(
                f"the file has {len(unknown)} row(s) that are not in this quarantine, such as {min(unknown)}. "
                "If rows were erased, purged or hashed since the export, take their lines out, or export again"
            )
        self.resources = set(self._places)

    def of(self, resource: str) -> Iterator[Candidate]:
        """A resource's rows in their order of arrival, so that the later of two versions comes last."""
        with self._file.open("rb") as spill:
            for _, start in sorted(self._places[resource]):
                spill.seek(start)
                stored = QuarantinedRow.model_validate_json(spill.readline())
                yield _candidate(stored, self._wanted.repair_of(stored))


def in_pages(candidates: Iterable[Candidate]) -> Iterator[list[Candidate]]:
    """Pages are large, as each may cost a scan of its table, and have fewer rows where those are long."""
    page, size = [], 0
    for each in candidates:
        page.append(each)
        size += len(each.stored.row_json) + _BYTES_BESIDE_JSON
        if size >= _PAGE_BYTES:
            yield page
            page, size = [], 0
    if page:
        yield page


def _candidate(stored: QuarantinedRow, repair: Row | None) -> Candidate:
    original, row_types, obstacle = json.loads(stored.row_json), stored.row_types, None
    if stored.row_shown:
        for key in stored.declarations.secrets:
            dlt.secrets.get(key)  # so that it is known, though no resource runs to ask for it
        original, row_types = restore(original), row_types and json.dumps(restore(json.loads(row_types)))
    row = original if repair is None else deepcopy(unmask(repair, json.loads(stored.shown_json), original))
    if stored.row_shown and has_placeholder(row):
        obstacle = (
            f"it held a secret ({', '.join(stored.declarations.secrets) or 'of a Connection'}) that has changed or is "
            "not set here; export the row, put a value in the place of ***, and replay it with --from-file"
        )
    elif repair is not None and stored.shown_json != stored.row_json and has_new_mask(row, original):
        obstacle = "an edited value still has *** for a secret; put a value in its place, or leave that field unedited"
    is_repaired = row != original
    return Candidate(
        decode_row(row, row_types), stored, decode_row(original, row_types) if is_repaired else None, obstacle
    )


def read_repairs(file: Path) -> dict[str, Row]:
    """The rows of an edited export, by their keys."""
    repairs: dict[str, Row] = {}
    try:
        with file.open(encoding="utf-8-sig") as lines:
            for number, line in enumerate(lines, 1):
                if line.strip():
                    key, row = _repair(line, f"{file}:{number}")
                    if repairs.setdefault(key, row) != row:
                        raise ConfigError(f"{file}:{number}: row {key} is in the file twice, with different values")
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(f"cannot read {file} as UTF-8 text: {error}") from None
    return repairs


def _repair(line: str, place: str) -> tuple[str, Row]:
    try:
        entry: Any = json.loads(line)
    except ValueError as error:
        raise ConfigError(f"{place}: not JSON ({error}); edit the JSON Lines export, one row on each line") from None
    if not (isinstance(entry, dict) and isinstance(entry.get("row_key"), str) and isinstance(entry.get("row"), dict)):
        raise ConfigError(f'{place}: each line needs the "row_key" and the "row" that `quarantine export` writes')
    return entry["row_key"], entry["row"]
