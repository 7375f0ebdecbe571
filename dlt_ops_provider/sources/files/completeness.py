"""A check that nobody declares: a delivery that is empty, cut off or partial must not take the place of a whole one."""

import json
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from fnmatch import fnmatchcase
from typing import Any

from dlt_ops_provider.checks.batch import Batch
from dlt_ops_provider.checks.findings import Finding
from dlt_ops_provider.checks.violations import Violation
from dlt_ops_provider.destinations.sql import select
from dlt_ops_provider.destinations.target import Target
from dlt_ops_provider.sources.files.memory import Unread
from dlt_ops_provider.sources.files.shortened import FileRows, Rewrite, ShortenedFiles, may_be_cut_without_table
from dlt_ops_provider.store.files import Ending
from dlt_ops_provider.tables.own import FILE

log = logging.getLogger(__name__)

Confirmed = Mapping[str, int | str]

_DELETE = "Delete that row from the table, and run once with min_rows_per_load = 0 to load it whole"
_CORRECT = "Correct or add that row in the table, and run once with min_rows_per_load = 0 to load the lines after it"


class Problem(Enum):
    EMPTY = "has no rows now. Deliver it again, or take it out of the folder"
    OPEN_LINE = "ends in the middle of a line, so it looks cut off. Deliver it again, or end its last line"
    SHORTENED = "now lacks rows that may be its last, as if it were cut off. Deliver it again"
    MISSING = "is not in the folder now, so replace would remove its rows. Deliver it again"

    @property
    def may_be_usual(self) -> bool:
        """Whether `"any"` confirms it. A file may shrink or go, but not come empty or break off within a line."""
        return self in (Problem.SHORTENED, Problem.MISSING)


@dataclass
class Doubtful:
    """A file that has a problem, if the table has rows from its earlier version."""

    name: str
    """What those rows have in `_dlt_file`."""
    path: str
    rows: int
    """How many rows it has now."""
    problem: Problem


@dataclass
class CutLine:
    """A line that has loaded in part, and is whole now."""

    path: str
    number: int
    has_cursor: bool
    """With a cursor it is not read again, as the cursor may drop it."""

    def __str__(self) -> str:
        return (
            f"line {self.number:,} of {self.path} was cut off when it loaded, "
            "so the table may have a part of its last value"
        )


@dataclass
class Completeness:
    """Notes the files of one run that may not be whole, as they are read, and judges them at its end."""

    resource: str
    doubtful: list[Doubtful] = field(default_factory=list)
    rewrites: list[Rewrite] = field(default_factory=list)
    cut_lines: list[CutLine] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.doubtful) + len(self.rewrites) + len(self.cut_lines)

    def note_open_line(self, unread: Unread, rows: FileRows, *, is_added: bool) -> None:
        """Note a file that stops within a line, unless its writer is one that never ends the last line."""
        if not (before := unread.before) or not (before.ends_in_line is False or rows.bad_lines):
            return
        has_shrunk = unread.file.size < before.size or rows.count < (before.row_count or 0)
        ends_alike = before.last_row == unread.ending.last_row and not rows.bad_lines
        may_cut_a_value = before.ends_in_line is False and not (ends_alike or unread.has_only_grown())
        if is_added or has_shrunk or may_cut_a_value:
            self.note(unread, rows, Problem.OPEN_LINE)

    def note(self, unread: Unread, rows: FileRows, problem: Problem) -> None:
        self.doubtful.append(Doubtful(unread.earlier_name, unread.file.path, rows.count, problem))

    def note_rewrite(self, unread: Unread, rows: FileRows, read_again: Callable[[], Iterable[Batch]]) -> None:
        """Note a text file that replaces rows, unless it ends as it did and is no shorter, or has only grown."""
        before = unread.before.ending if unread.before else Ending()
        rewrite = Rewrite(unread.earlier_name, unread.file.path, before, rows, read_again)
        ends_alike = before.last_row and before.last_row == unread.ending.last_row and not rewrite.is_shorter
        if not (ends_alike or unread.has_only_grown()):
            self.rewrites.append(rewrite)

    def warn(self) -> None:
        """Log the lines that were cut off, for a resource that has turned the check off."""
        for each in self.cut_lines:
            log.warning("%s", each)

    def findings(self, target: Target, table: Any, key: Sequence[str], confirmed: Confirmed) -> list[Finding]:
        """Judge the files noted. `table` is the stored schema, and `confirmed` the user's `confirmed_rows`."""
        messages = {each.path: f"{each}. {_CORRECT if each.has_cursor else _DELETE}" for each in self.cut_lines}
        doubtful = [each for each in self.doubtful if not _is_confirmed(each, confirmed)]
        rewrites = [each for each in self.rewrites if not _is_confirmed(_as_shortened(each), confirmed)]
        may_be_cut: Callable[[Rewrite], bool] = may_be_cut_without_table
        if (doubtful or rewrites) and target.adapter and FILE in map(str.lower, table["columns"]):
            loaded = _with_rows(target, table, [each.name for each in doubtful] + [each.name for each in rewrites])
            doubtful = [each for each in doubtful if each.name in loaded]
            rewrites = [each for each in rewrites if each.name in loaded]
            may_be_cut = ShortenedFiles(target, table, key).may_be_cut
        for each in [*doubtful, *map(_as_shortened, filter(may_be_cut, rewrites))]:
            messages.setdefault(each.path, self._describe(each))
        if not messages:
            return []
        violations = [Violation((each,)) for each in messages.values()]
        return [Finding(resource=self.resource, check="files_are_whole", rows_failed=None, violations=violations)]

    def _describe(self, file: Doubtful) -> str:
        setting = f"confirmed_rows = {{ {json.dumps(file.path, ensure_ascii=False)} = {file.rows} }}"
        advice = f"set {setting} under [sources.{self.resource}.dlt_ops.resources.{self.resource}]"
        if file.problem.may_be_usual:
            advice += '. If that is usual, put "any" for the number, and a pattern such as "*" for a name that changes'
        return f"{file.path} has loaded before, and {file.problem.value}. If it is meant to be so, {advice}"


def _as_shortened(file: Rewrite) -> Doubtful:
    return Doubtful(file.name, file.path, file.rows.count, Problem.SHORTENED)


def _is_confirmed(file: Doubtful, confirmed: Confirmed) -> bool:
    counts = [count for name, count in confirmed.items() if name == file.path or fnmatchcase(file.path, name)]
    return file.rows in counts or ("any" in counts and file.problem.may_be_usual)


def _with_rows(target: Target, table: Any, names: list[str]) -> set[str]:
    """Those of the files that have rows in the table."""
    assert target.adapter
    sql = target.adapter.sql
    file = sql.own(FILE, "t")
    query = select([file], sql.table(table["name"], "t"), sql.among(file, names)).distinct()
    with target.connected():
        return {name for (name,) in target.adapter.run(query)}
