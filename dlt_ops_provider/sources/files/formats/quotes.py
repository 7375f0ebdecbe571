"""Tells a CSV line whose quotes are in order from one whose quotes would swallow rows or change a value."""

import csv
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from dlt_ops_provider.sources.files.formats.lines import are_among
from dlt_ops_provider.sources.files.formats.names import shape_of

STRAY_QUOTE = (
    "opens a quote that a later line closes, and those lines look like rows. If a quote is a character like any other, "
    "set quoting = 3. If they are one cell, set quoting = 0"
)


class Dialect:
    def __init__(self, arguments: Mapping[str, Any]) -> None:
        """`arguments` are those of `csv.reader`, and include `delimiter`."""
        self.arguments = arguments
        self.separator: str = arguments["delimiter"]
        self.quote: str = arguments.get("quotechar", '"')

    @property
    def suits_arrow(self) -> bool:
        others = {key: value for key, value in self.arguments.items() if key not in ("delimiter", "quotechar")}
        is_plain = others in ({}, {"quoting": csv.QUOTE_MINIMAL}, {"quoting": csv.QUOTE_NONE})
        return is_plain and (self.separator + self.quote).isascii()

    def cells_of(self, line: str) -> list[str]:
        return next(csv.reader([line], **self.arguments))

    def is_closed(self, line: str) -> bool:
        """Whether a line ends outside quotes."""
        return not "".join(self.cells_of(line.rstrip("\r\n") + "\n")[-1:]).endswith("\n")

    def find_quotes(self, content: bytes) -> Any:
        """The positions of the quotes that open and close cells, by turns. A doubled quote closes and opens again.

        None if one is out of place, as in `"the "blue" one"`, whose quotes Arrow would drop.
        """
        if self.arguments.get("quoting") == csv.QUOTE_NONE or self.quote.encode() not in content:
            return np.empty(0, np.intp)
        codes, ends = np.frombuffer(content, np.uint8), f"{self.separator}\r\n"
        quotes = np.flatnonzero(codes == ord(self.quote))
        before, after = codes.take(quotes[::2] - 1, mode="clip"), codes.take(quotes[1::2] + 1, mode="clip")
        if are_among(before, ends + self.quote).all() and are_among(after, ends + self.quote).all():
            return quotes
        if quotes[0] > 0 and not are_among(codes[quotes - 1], ends).any():
            return np.empty(0, np.intp)  # none opens a cell, so each is a plain character, as in `24" screen`
        return None

    def is_only_padded(self, line: str) -> bool:
        """Whether all that is wrong with a line is spaces after a closing quote."""
        unpadded = re.sub(rf"(?<={re.escape(self.quote)}) +(?={re.escape(self.separator)}|[\r\n]|$)", "", line)
        with suppress(csv.Error):
            return bool(next(csv.reader([unpadded], strict=True, **self.arguments)))
        return False

    def has_swallowed_rows(self, lines: Sequence[str], width: int) -> bool:
        """Whether a record has a later line that is like its first, if both are split at every separator."""
        if len(lines) == 1 or "quoting" in self.arguments:
            return False
        *before, opened = self.cells_of(lines[0])
        first = [*before, *opened.split(self.separator)]
        others = (line.replace(self.quote, "").split(self.separator) for line in lines[1:])
        return len(first) == width and any(_are_alike(first, each) for each in others)

    def is_like_a_row(self, line: str, width: int) -> bool:
        """Whether a line may be a row by itself, and not prose, in which a space follows a comma."""
        cells = self.cells_of(line)
        return len(cells) == width and not any(cell.startswith(" ") for cell in cells)

    def is_swallowing_name(self, name: str) -> bool:
        """Like `has_swallowed_rows`, for a cell of the header."""
        return "quoting" not in self.arguments and any(self.separator in line for line in name.splitlines()[1:])

    def problem(self, record: str) -> str:
        """Describe what is wrong with the first line of a record that `csv` refuses."""
        line = re.split(r"[\r\n]", record, maxsplit=1)[0]
        if "escapechar" not in self.arguments and f"\\{self.quote}" in line:
            return "has a quote after a backslash; if that escapes it, set escapechar = '\\'"
        if self.is_closed(line):
            return "has a cell that goes on after its closing quote; if quotes are plain characters, set quoting = 3"
        return "has an unclosed quote"


def _are_alike(first: Sequence[str], other: Sequence[str]) -> bool:
    """Whether two lines have the same sorts of values. In prose, a space follows a comma."""
    if len(first) != len(other) or not "".join(other).strip():
        return False
    return all(
        shape_of(ours.strip()) == shape_of(theirs.strip()) and ours.startswith(" ") == theirs.startswith(" ")
        for ours, theirs in zip(first, other, strict=True)
        if ours.strip() and theirs.strip()
    )
