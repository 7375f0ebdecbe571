"""Overlaps two steps that mostly run outside Python, such as Arrow's parsing and its writing."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")


@contextmanager
def read_ahead(items: Iterator[T], count: int = 1) -> Iterator[Iterator[T]]:
    """Yield the same items, which another thread makes up to `count` ahead. No item may be None.

    The thread has stopped once the block ends.
    """
    pool = ThreadPoolExecutor(1)
    pending = deque(pool.submit(next, items, None) for _ in range(count))

    def made() -> Iterator[T]:
        while (item := pending.popleft().result()) is not None:
            pending.append(pool.submit(next, items, None))
            yield item

    try:
        yield made()
    finally:
        pool.shutdown(cancel_futures=True)
