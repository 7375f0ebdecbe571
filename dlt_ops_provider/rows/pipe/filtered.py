"""The rows of a batch on their way from the cursor to the checks."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dlt_ops_provider.checks.batch import Batch
from dlt_ops_provider.checks.violations import MismatchesByRow
from dlt_ops_provider.store.row_json import Form


@dataclass
class FilteredBatch:
    """Rows that the cursor has let through."""

    given: Batch
    """As the source has yielded them."""
    typed: Batch
    """As the model has converted them. Without a model, this is `given`."""
    mismatches: MismatchesByRow
    metas: Sequence[Any]
    form: Form

    def without(self, positions: Collection[int]) -> "FilteredBatch":
        if not positions:
            return self
        given = self.given.without(positions)
        typed = given if self.typed is self.given else self.typed.without(positions)
        kept = np.delete(np.arange(len(self.given)), list(positions))
        mismatches = {int(kept.searchsorted(at)): found for at, found in self.mismatches.items() if at not in positions}
        metas = [self.metas[at] for at in kept.tolist()] if any(self.metas) else self.metas[: len(kept)]
        return FilteredBatch(given, typed, mismatches, metas, self.form)
