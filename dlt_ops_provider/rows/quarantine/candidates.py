"""The open rows that a replay tries, repaired where a file says so."""

import json
import logging
from collections import defaultdict
from collections.abc import Collection, Iterator
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dlt_ops_provider.checks.batch import Row
from dlt_ops_provider.errors import ConfigError
from dlt_ops_provider.rows.identity import Version
from dlt_ops_provider.store.quarantine import QuarantinedRow, QuarantineTable, RowState, Selection
from dlt_ops_provider.store.row_json import decode_row, with_secrets

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Candidate:
    row: Row
    """With its types restored."""
    stored: QuarantinedRow
    is_repaired: bool

    @property
    def original(self) -> Row:
        """As the source has it."""
        row: Row = decode_row(json.loads(self.stored.row_json), self.stored.row_types)
        return row

    @property
    def version(self) -> Version:
        return Version.parse(self.stored.row_version, self.stored.load_id)


class Candidates:
    """They are copied to a file, so that they take neither memory nor the destination while they are checked."""

    def __init__(self, table: QuarantineTable, resources: Collection[str], file: Path, repairs: Path | None) -> None:
        self._file, self._repairs = file, read_repairs(repairs) if repairs else {}
        self._places: dict[str, list[tuple[Any, int]]] = defaultdict(list)
        unknown = set(self._repairs)
        with file.open("wb") as spill:
            for row in table.all(Selection(state=None if repairs else RowState.OPEN)):
                is_wanted = row.resource_name in resources and (not repairs or row.row_key in self._repairs)
                if is_wanted and row.state == RowState.OPEN:
                    arrival = Version.parse(row.row_version, row.load_id).arrival
                    self._places[row.resource_name].append((arrival, spill.tell()))
                    spill.write(row.model_dump_json().encode() + b"\n")
                elif is_wanted:
                    log.warning("Row %s is left out, as it is already %s", row.row_key, row.state.value)
                if is_wanted:
                    unknown.discard(row.row_key)
        if unknown:
            raise ConfigError(
                f"the file has {len(unknown)} row(s) that are not in this quarantine, such as {min(unknown)}"
            )
        self.resources = set(self._places)

    def of(self, resource: str) -> Iterator[Candidate]:
        """In their order of arrival, so that of two versions the later one is given last."""
        with self._file.open("rb") as spill:
            for _, start in sorted(self._places[resource]):
                spill.seek(start)
                stored = QuarantinedRow.model_validate_json(spill.readline())
                row = original = json.loads(stored.row_json)
                if stored.row_key in self._repairs:
                    row = with_secrets(deepcopy(self._repairs[stored.row_key]), json.loads(stored.shown_json), row)
                is_repaired = row != original
                yield Candidate(decode_row(row, stored.row_types), stored, is_repaired)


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
