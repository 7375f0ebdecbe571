"""A rectangle of a sheet's cells, as calamine gives it."""

from collections.abc import Iterable
from typing import Any, NamedTuple


class RefusalError(Exception):
    """Why a workbook cannot be read, worded to follow "it"."""


class Area(NamedTuple):
    start: tuple[int, int]
    """The row and column of its first cell, from 0."""
    height: int
    width: int
    rows: Iterable[list[Any]]
    """Lazy, so that an area can be refused by its size before its cells become objects."""
