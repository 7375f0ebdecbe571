"""Finds the line of totals that closes a report. As a row, it would double every sum over the table."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, repeat
from typing import Any, TypeVar

from dlt_ops_provider.checks.batch import Row
from dlt_ops_provider.errors import ConfigError
from dlt_ops_provider.rows.pipe.read import bad_line
from dlt_ops_provider.sources.files.formats.format import Table

T = TypeVar("T")

LABEL = re.compile(r"\s*((grand )?totals?|sum|summe|gesamt(summe|ergebnis)?|totaal|totale)(\W|\(.*\))*", re.IGNORECASE)
_ADVICE = 'Set totals = "skip" to leave such a line out, or totals = "keep" to load it'
_PROBLEM, _BELOW = f"looks like a line of totals. {_ADVICE}", f"looks like a note below the totals. {_ADVICE}"
_MOST_NOTES = 10
_FIGURE = re.compile(r"\W*\d[\d\W]*")


class Totals:
    """Such a line is a bad line, unless the `totals` argument says what to do with it."""

    def __init__(self, options: Mapping[str, Any], table: Table) -> None:
        self._stated, self._table = options.get("totals"), table
        if self._stated not in (None, "skip", "keep"):
            raise ConfigError(f'totals {self._stated!r} is not known; use "skip" or "keep"')
        self.are_skipped = self._stated == "skip"

    def closing(self, columns: Sequence[Any], text: Callable[[Any], str]) -> list[list[str]]:
        """The lines to take off the end of a file's last columns: one of totals, and any notes below it."""
        if self._stated == "keep" or (self._table.is_format_1 and not self._stated):
            return []
        lines = [list(map(text, row)) for row in zip(*(each[-1 - _MOST_NOTES :] for each in columns), strict=True)]
        above_notes = max((at for at, line in enumerate(lines) if len(_filled(line)) > 1), default=None)
        return lines[above_notes:] if above_notes is not None and is_of_totals(lines[above_notes]) else []

    def bad_lines(self, path: str, numbers: Sequence[int], texts: Sequence[str | None]) -> list[Row]:
        """What the closing lines become. `numbers` ends with theirs."""
        if self.are_skipped:
            return []
        problems = chain([_PROBLEM], repeat(_BELOW))
        return [
            bad_line(path, *each) for each in zip(numbers[len(numbers) - len(texts) :], problems, texts, strict=False)
        ]


def is_of_totals(line: Sequence[str]) -> bool:
    """Whether it has a word such as Total, and after that only figures."""
    cells = _filled(line)
    return len(cells) > 1 and bool(LABEL.fullmatch(cells[0])) and all(map(_FIGURE.fullmatch, cells[1:]))


def _filled(line: Sequence[str]) -> list[str]:
    return [each for each in line if each.strip(" -")]


def with_last(items: Iterable[T]) -> Iterator[tuple[T, bool]]:
    """Each item, and whether it is the last."""
    waiting: list[T] = []
    for item in items:
        if waiting:
            yield waiting.pop(), False
        waiting.append(item)
    if waiting:
        yield waiting.pop(), True
