"""A batch has one part for each table that its rows are bound for. Each is conformed to its own table."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from dlt_ops_provider.checks.batch import Batch
from dlt_ops_provider.checks.violations import MismatchesByRow
from dlt_ops_provider.rows.normalize.conform import Conformed, TargetTable, conform
from dlt_ops_provider.tables.names import plain, plain_set
from dlt_ops_provider.tables.types import ColumnType
from dlt_ops_provider.tables.values import Cause, type_of
from dlt_ops_provider.tables.write_mode import WriteMode


@dataclass
class Part:
    to: TargetTable
    name: str
    positions: Sequence[int]
    """Where its rows are in the whole batch."""
    batch: Batch
    ignored: set[int] = field(default_factory=set)
    """Its rows that give no new column a type."""
    conformed: Conformed = field(default_factory=Conformed)

    def delete_markers(self) -> list[int]:
        """The rows that only say to delete their key."""
        if not (column := WriteMode.of(self.to.table_schema.table).hard_delete):
            return []
        table_schema, values = self.to.table_schema, self.batch.values(column)
        if (table_schema.data_type(column) or next((type_of(v) for v in values if v is not None), None)) != "bool":
            return [at for at, value in enumerate(values) if value is not None]
        flags = ColumnType({"data_type": "bool"}, table_schema.dataset.storage).of_values(values)
        return [at for at, flag in enumerate(flags.array.to_pylist()) if flag]

    def ignore_for_types(self, rejected: set[int]) -> bool:
        """Infer types without the rejected rows that alone gave a column its type. True if there are new ones."""
        before = len(self.ignored)
        for positions in self.conformed.inferred_from:
            if all(self.positions[at] in rejected for at in positions):
                self.ignored |= positions
        return len(self.ignored) > before


def conform_parts(
    parts: Sequence[Part], earlier: MismatchesByRow, markers: set[int]
) -> tuple[MismatchesByRow, set[int]]:
    """Returns all mismatches, with those found `earlier`, and the rows that are exempt from the checks.

    `markers` are the positions of the delete markers.
    """
    mismatches, exempt = {at: list(found) for at, found in earlier.items()}, set(markers)
    for part in parts:
        if earlier:
            part.ignored |= {at for at, position in enumerate(part.positions) if position in earlier}
        part.conformed = conform(part.batch, part.to, part.ignored)
        _add_mismatches(part, mismatches, earlier, markers)
        _excuse_markers(part, mismatches, markers)
        for at in part.conformed.tables[0].discarded:
            exempt.add(part.positions[at])
            mismatches.pop(part.positions[at], None)
    bad_lines = {at: found for at, found in earlier.items() if found[0].cause == Cause.UNREADABLE}
    return {at: found for at, found in mismatches.items() if found} | bad_lines, exempt | bad_lines.keys()


def _add_mismatches(part: Part, mismatches: MismatchesByRow, earlier: MismatchesByRow, markers: set[int]) -> None:
    """A field is named once, and a row that its model has refused gets no more reasons."""
    for at, found in part.conformed.mismatches.items():
        position = part.positions[at]
        known = earlier.get(position, ())
        if position in markers or not any(mismatch.cause == Cause.MODEL for mismatch in known):
            named = plain_set(mismatch.path for mismatch in known)
            fresh = [mismatch for mismatch in found if plain(mismatch.path) not in named]
            mismatches.setdefault(position, []).extend(fresh)


def _excuse_markers(part: Part, mismatches: MismatchesByRow, markers: set[int]) -> None:
    """A delete marker needs only its key, its flag and its cursor to be right."""
    for position in markers.intersection(mismatches, part.positions):
        mode = WriteMode.of(part.to.table_schema.table)
        needed = plain_set((*(mode.key or mode.merge_key), mode.hard_delete or ""))
        mismatches[position] = [
            each for each in mismatches[position] if plain(each.path) in needed or each.cause == Cause.CURSOR
        ]
