"""Finds the line of totals that closes a report. As a row, it would double every sum over the table."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from dlt_ops_provider.errors import ConfigError
from dlt_ops_provider.sources.files.formats.format import Block, Table
from dlt_ops_provider.sources.files.formats.lines import refusal

LABEL = re.compile(r"\s*((grand )?totals?|sum|summe|gesamt(summe|ergebnis)?|totaal|totale)(\W|\(.*\))*", re.IGNORECASE)
_FIGURE = re.compile(r"\W*\d[\d\W]*")
_PROBLEM = 'looks like a line of totals. Set totals = "skip" to leave such a line out, or totals = "keep" to load it'
_MOST_NOTES = 10


class Totals:
    """A file with such a line is refused, unless the `totals` argument says what to do with it.

    It is no bad line, as that would stand for a row, and keep a rewritten file from removing any.
    """

    def __init__(self, options: Mapping[str, Any], table: Table) -> None:
        self._stated, self._table = options.get("totals"), table
        if self._stated not in (None, "skip", "keep"):
            raise ConfigError(f'totals {self._stated!r} is not known; use "skip" or "keep"')

    def remove(self, path: str, blocks: Iterable[Block]) -> Iterator[Block]:
        """A file's blocks, without its closing line of totals and any notes below that."""
        if self._stated == "keep" or (self._table.is_format_1 and not self._stated):
            yield from blocks
            return
        waiting, start = None, 0  # a block that ends in totals, until it is known whether rows follow
        for block in blocks:
            if waiting and block.numbers:
                yield waiting
                waiting = None
            if (found := _start_of_totals(block)) is None:
                yield block
            else:
                waiting, start = block, found
        if waiting:
            if not self._stated:
                raise refusal(path, waiting.numbers[start], _PROBLEM)
            yield waiting._replace(columns=[each[:start] for each in waiting.columns], numbers=waiting.numbers[:start])

    def skips(self, line: Sequence[str]) -> bool:
        """Whether to leave out a line that does not fit the header."""
        return self._stated == "skip" and _is_of_totals(_filled(line))


def _start_of_totals(block: Block) -> int | None:
    """The position of a line of totals below which there are only notes, of one cell each."""
    for at in reversed(range(len(block.numbers))[-1 - _MOST_NOTES :]):
        if len(cells := _filled(each[at] for each in block.columns)) > 1:
            return at if _is_of_totals(cells) else None
    return None


def _is_of_totals(cells: Sequence[str]) -> bool:
    """Whether they are a word such as Total, and after that only figures."""
    return len(cells) > 1 and bool(LABEL.fullmatch(cells[0])) and all(map(_FIGURE.fullmatch, cells[1:]))


def _filled(line: Iterable[Any]) -> list[str]:
    values = (each.as_py() if isinstance(each, pa.Scalar) else each for each in line)
    return [str(each) for each in values if each is not None and str(each).strip(" -")]
