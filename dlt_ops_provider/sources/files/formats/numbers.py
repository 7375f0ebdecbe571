"""Parses text as numbers without losing a digit: a whole column where that is exact, and otherwise cell by cell."""

import re
import sys
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from dlt_ops_provider.tables.values import ConversionError, convert

CODE = re.compile(r"0\d[\d.]*|\+\d{7,}|\d{20,}")
"""Digits that a number would not keep: a leading zero, a phone number's plus, or more than fit in 64 bits."""
_NUMBER = re.compile(r"[+-]?(\d{1,400}(\.\d*)?|\.\d+)(e[+-]?\d{1,4})?", re.ASCII | re.IGNORECASE)
_NEGATIVE = re.compile(r"\u2212([\d.]+)|\((\d+\.\d+)\)|(\d+\.\d+)-")  # as typeset, and as accounts have it
_DIGITS_OF_A_FLOAT, _DIGITS_OF_A_DECIMAL = 15, 76
SAMPLE = 100
"""So many cells, as a rule, show that a column is not of a type."""


def parse_cell(cell: str, kind: str, *, takes_codes: bool = True) -> object:
    """Parse a cell as `kind`, or as a wider type if that keeps its digits. What no type holds stays text."""
    if not (cell := cell.strip()):
        return None
    if negative := _NEGATIVE.fullmatch(cell):
        cell = f"-{next(filter(None, negative.groups()))}"
    if not _NUMBER.fullmatch(cell) or (CODE.fullmatch(cell) and not takes_codes):
        return cell
    if kind != "decimal" and cell.lstrip("+-").isdigit():
        return float(cell) if kind == "double" and abs(int(cell)) <= 2**53 else int(cell)
    with suppress(ConversionError):
        if kind != "decimal":
            return convert(cell, "double", declared=True)
    number = Decimal(cell)
    return number if kind == "decimal" or abs(number.adjusted()) < _DIGITS_OF_A_DECIMAL else cell


def parse_column(cells: Any, kind: str) -> Any:
    """Parse a column with Arrow. None if that is not exact: Arrow alone would accept `007`, `0x1F` and `1e-400`."""
    codes, starts, lengths = _as_bytes(cells)
    if not len(codes):
        return None
    firsts = codes.take(starts, mode="clip")
    after_zeros = codes[starts[(firsts == ord("0")) & (lengths > 1)] + 1]
    if (after_zeros != ord(".")).any() or (firsts == ord("+")).any():
        return None
    with suppress(pa.ArrowInvalid):
        if kind == "bigint":
            cells[:SAMPLE].cast(pa.int64())  # a cast that fails is slow, as it goes on to the last cell
            return cells.cast(pa.int64())
    try:
        floats = cells.cast(pa.float64())
    except pa.ArrowInvalid:
        return None
    are_doubtful = lengths > _DIGITS_OF_A_FLOAT
    if codes.max() > ord("9"):  # `nan`, or an exponent, which may lie beyond the floats that have all their digits
        sizes = pc.abs(floats).fill_null(1).to_numpy()
        are_doubtful |= ~np.isfinite(sizes) | (sizes < sys.float_info.min)
    if are_doubtful.any():
        mask = pa.array(are_doubtful)
        return floats if _keep_their_digits(floats.filter(mask).drop_null(), cells.filter(mask).drop_null()) else None
    return floats


def _keep_their_digits(floats: Any, cells: Any) -> bool:
    """Most long cells are a float as a program has printed it. orjson prints them four times as fast as Arrow."""
    printed = orjson.dumps(floats.to_numpy(), option=orjson.OPT_SERIALIZE_NUMPY)[1:-1]
    others = cells.filter(pc.not_equal(pc.split_pattern(printed, ",").values, cells)) if len(cells) else cells
    return all(type(parse_cell(cell, "double")) is float for cell in pc.unique(others).to_pylist())


def _as_bytes(cells: Any) -> tuple[Any, Any, Any]:
    """The bytes of a column of text, where each cell starts in them, and how long it is. None of the text is copied."""
    _, offsets, text = cells.buffers()
    bounds = np.frombuffer(offsets, np.int32)[cells.offset : cells.offset + len(cells) + 1].astype(np.intp)
    return np.frombuffer(text, np.uint8)[bounds[0] : bounds[-1]], bounds[:-1] - bounds[0], bounds[1:] - bounds[:-1]
