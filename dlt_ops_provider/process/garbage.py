"""Python's garbage collector, whose default pace suits small programs."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

OBJECTS_BETWEEN_COLLECTIONS = 50_000


@contextmanager
def rare_collections() -> Iterator[None]:
    """Collect garbage less often during the block.

    By default each import and each page of rows sets off several passes, some over all imported modules.
    """
    thresholds = gc.get_threshold()
    if 0 < thresholds[0] < OBJECTS_BETWEEN_COLLECTIONS:
        gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@contextmanager
def importing() -> Iterator[None]:
    """Collect no garbage during the block, and count what it made as old, so that later passes leave it alone."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()  # into the oldest generation, without a pass
        if was_enabled:
            gc.enable()
