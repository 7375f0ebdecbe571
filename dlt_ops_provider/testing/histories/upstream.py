"""What a history begins with: the rows that a source offers, and the settings of its project."""

from dataclasses import dataclass, field
from typing import Any, Literal

FAR = 65_000
"""A day in the 2200s."""
FIRST = -5
"""Every cursor's `initial_value`."""

Kind = Literal["run", "refresh", "backfill", "replay"]


@dataclass(frozen=True, order=True)
class Version:
    """One state of one upstream row. `v` counts all changes, so it names the version."""

    v: int
    id: int
    day: int
    flaw: int = 0
    gone: bool = False
    drift: str | None = None
    """How it departs from the first schema: by a fraction in `amount`, or by a field `remark`."""

    @property
    def amount(self) -> float:
        return self.v + 0.5 * (self.drift == "fraction")

    @property
    def lines(self) -> list[int]:
        return [self.v * 10 + n for n in range(0 if self.gone else self.v % 3)]


STOCK = Version(v=0, id=100, day=0)
"""The one row of a second resource."""


@dataclass(frozen=True)
class Setup:
    """What the project's files say."""

    mode: str
    cursor: str | None
    spelling: str = "datetime"
    lag: bool = False
    form: str = "arrow"
    notes: str | None = None
    """The disposition of a transformer, which makes one note of each version that it is given."""
    shared: bool = False
    """Whether the second resource loads the same table."""
    name: str = "orders"
    key: str = "id"
    policy: str = "quarantine"
    worst: int = 0
    """The highest `flaw` that the check accepts."""
    evolves: bool = False
    isolates: bool = False
    sorts: bool = False
    """Whether a merge has `dedup_sort` on `v`."""

    @property
    def appends(self) -> bool:
        return self.mode in ("append", "keyless")

    @property
    def merges(self) -> bool:
        return not self.appends and self.mode != "replace"

    @property
    def lag_days(self) -> int:
        return int(self.lag and self.cursor == "day" and self.spelling != "digits")

    @property
    def has_children(self) -> bool:
        return self.form in ("rows", "list")

    @property
    def suits_plain_dlt(self) -> bool:
        """dlt compares a cursor's text letter by letter, and has no hash of a table's rows for scd2."""
        return not (self.cursor and self.spelling in ("digits", "iso")) and (self.has_children or self.mode != "scd2")

    @property
    def takes_windows(self) -> bool:
        is_time = self.cursor == "day" and self.spelling != "digits"
        return is_time and self.mode not in ("replace", "scd2", "hard_delete") and self.notes != "append"

    def value(self, row: Version) -> int:
        """The cursor's."""
        return int(getattr(row, self.cursor)) if self.cursor else 0

    def age(self, row: "Arrived") -> tuple[int, int, int]:
        """Of two rows with one key, the one for which this is higher is the newer."""
        return row.version.v if self.sorts and self.merges else self.value(row.version), row.run, row.place


@dataclass(frozen=True, order=True)
class Arrived:
    """A version, as a run has read it. Runs are numbered in the order in which they begin."""

    version: Version
    run: int
    place: int
    by: Kind


@dataclass
class Upstream:
    rows: dict[int, Version] = field(default_factory=dict)
    versions: dict[int, Version] = field(default_factory=lambda: {0: STOCK})
    today: int = 0

    @property
    def has_ties(self) -> bool:
        """Whether a row has changed twice in one day. An append knows a row by its key and its cursor alone."""
        return len({(row.id, row.day) for row in self.versions.values()}) < len(self.versions)

    def put(self, row_id: int, **values: Any) -> None:
        v = len(self.versions)
        self.rows[row_id] = self.versions[v] = Version(v, row_id, **{"day": self.today, **values})

    def offered(self, setup: Setup) -> list[Version]:
        """Only a source with a delete marker tells of its deleted rows."""
        return [row for row in self.rows.values() if not row.gone or setup.mode == "hard_delete"]

    def past(self) -> list[Version]:
        """The versions that others have replaced."""
        return [row for row in self.versions.values() if row not in (STOCK, *self.rows.values()) and not row.gone]
