"""What the checks have found in one batch, and each check's running counts."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dlt_ops_provider.checks.batch import Batch
from dlt_ops_provider.checks.engine.seen_keys import SeenKeys
from dlt_ops_provider.checks.findings import Sample
from dlt_ops_provider.checks.plan import Assertion
from dlt_ops_provider.checks.types import SchemaCheck
from dlt_ops_provider.checks.violations import MismatchesByRow, Violation


class Reason(NamedTuple):
    """Why a row is kept out of the load."""

    assertion: Assertion
    violation: Violation


Rejections = dict[int, list[Reason]]


@dataclass(slots=True, eq=False)
class Tally:
    """One check's counts and first failing rows."""

    assertion: Assertion
    checked: int = 0
    failed: int = 0
    known: int = 0
    """Of the failed rows, those that an earlier run has loaded or quarantined."""
    samples: list[Sample] = field(default_factory=list)
    seen: SeenKeys = field(default_factory=SeenKeys)

    @property
    def keeps_rows_out(self) -> bool:
        """A row that breaks the schema cannot go on under any policy."""
        return self.assertion.policy.on_failure == "quarantine" or isinstance(self.assertion.check, SchemaCheck)


@dataclass
class Verdict:
    """What the row checks have found in a batch. Nothing is counted until `Engine.record` takes it."""

    batch: Batch
    mismatches: MismatchesByRow
    exempt: Collection[int]
    found: list[tuple[Tally, int, dict[int, Violation | str]]] = field(default_factory=list)
    """Each check, with how many rows it saw, and its violations by position."""
    rejections: Rejections = field(default_factory=dict)
    failures: dict[Tally, set[int]] = field(default_factory=lambda: defaultdict(set))
    """The positions that have been counted against each check."""

    @property
    def rejected(self) -> set[int]:
        return set(self.mismatches).union(*(failed for tally, _, failed in self.found if tally.keeps_rows_out))


def view_for_check(
    batch: Batch, left_out: Collection[int], columns: Sequence[str]
) -> tuple[Batch, Sequence[int] | None]:
    """The rows that a check sees, and the position in `batch` of each; None if the positions are the same."""
    kept = [position for position in range(len(batch)) if position not in left_out] if left_out else None
    view, owners = (batch if kept is None else batch.take(kept)).spread(columns)
    if kept is None:
        return view, owners
    return view, kept if owners is None else [kept[owner] for owner in owners]
