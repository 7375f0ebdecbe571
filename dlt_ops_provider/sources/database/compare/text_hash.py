"""Postgres's own hash of text, in its SQL and for Arrow. MD5 would take Postgres four times as long.

It is Bob Jenkins's lookup3, as `hashtextextended` computes it without a seed on a little-endian machine. Against any
other server all sums differ, and the keys are read and compared.
"""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

_NULL = "\x1f"
_START = 0x9E3779B9 + 3923095
_MOST_ROUNDS = 500_000
_MIXING, _FINISHING = (4, 6, 8, 16, 19, 4), (14, 11, 25, 16, 4, 14, 24)


def in_sql(value: str) -> str:
    return f"""hashtextextended(coalesce({value}::text, '{_NULL}') COLLATE "C", 0)"""


def of_array(texts: Any) -> NDArray[np.int64]:
    """Each twelve bytes are mixed into three words, and then the rest."""
    texts = texts.cast(pa.string()).fill_null(_NULL)
    lengths = pc.binary_length(texts).to_numpy().astype(np.uint32)
    rounds, most = lengths // 12, int(lengths.max(initial=0)) // 12
    if len(texts) > 1 and most * len(texts) > _MOST_ROUNDS:  # one long text would have all padded to its length
        return np.concatenate([of_array(texts[: len(texts) // 2]), of_array(texts[len(texts) // 2 :])])
    data = pc.ascii_rpad(texts, 12 * (most + 1), "\0").buffers()[2]
    words = np.frombuffer(data, "<u4", 3 * (most + 1) * len(texts)).reshape(len(texts), most + 1, 3)
    state = np.tile(lengths + np.uint32(_START), (3, 1))
    for at in range(most):
        np.copyto(state, _mixed(np.add(state, words[:, at].T, order="C")), where=rounds > at)
    rest = words[np.arange(len(texts)), rounds].T
    rest[2] <<= 8
    state += rest
    for step, bits in enumerate(_FINISHING):
        changed, other = state[(step + 2) % 3], state[(step + 1) % 3]
        changed ^= other
        changed -= _rotated(other, bits)
    return np.asarray(state[1].astype(np.uint64) << np.uint64(32) | state[2]).view(np.int64)


def _mixed(state: Any) -> Any:
    for step, bits in enumerate(_MIXING):
        changed, following, other = (state[(step + each) % 3] for each in range(3))
        changed -= other
        changed ^= _rotated(other, bits)
        other += following
    return state


def _rotated(words: Any, bits: int) -> Any:
    return words << np.uint32(bits) | words >> np.uint32(32 - bits)
