"""What the tables should hold after any history. Plain Python: it imports nothing of the product, or of dlt."""

from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from dlt_ops_provider.testing.histories.cursor import Cursor
from dlt_ops_provider.testing.histories.upstream import FIRST, STOCK, Arrived, Kind, Setup, Version


@dataclass
class Rejected:
    row: Arrived
    """Its latest sighting."""
    times: int
    state: str = "open"


class Counts(NamedTuple):
    """The ledger's, of one run."""

    extracted: int = 0
    loaded: int = 0
    rejected: int = 0
    skipped: int = 0

    def plus(self, loaded: int, skipped: int = 0) -> "Counts":
        """With the rows of another resource."""
        return Counts(self.extracted + loaded + skipped, self.loaded + loaded, self.rejected, self.skipped + skipped)


@dataclass
class Outcome:
    """What a step must do."""

    after: Any
    counts: Counts | None = None
    """None if nothing lands."""
    error: str | None = None


@dataclass
class Package:
    """What a run has read and checked, and has yet to load."""

    setup: Setup
    kind: Kind
    run: int
    feeds: bool
    base: tuple[int, int]
    """`Tables.commits` when it began."""
    window: range | None = None
    drifts: frozenset[str] = frozenset()
    """Those that the table's schema took when it began."""
    passed: list[Arrived] = field(default_factory=list)
    rejected: list[Arrived] = field(default_factory=list)
    outdated: list[Arrived] = field(default_factory=list)
    """In a replay, the open rows that lose to the table's."""
    erased: int = 0
    """How many rows it has dropped for their keys."""
    cursor: Cursor = field(default_factory=Cursor)
    is_whole: bool = False
    """Whether it has read all that upstream has."""
    error: str | None = None

    @property
    def versions(self) -> list[Version]:
        return [row.version for row in self.passed]

    @property
    def replaces(self) -> bool:
        return self.setup.mode == "replace" or (self.kind == "refresh" and self.setup.mode != "scd2")


@dataclass
class Tables:
    rows: list[Arrived] = field(default_factory=list)
    retired: list[Version] = field(default_factory=list)
    notes: set[int] = field(default_factory=set)
    quarantine: dict[tuple[str, Version], Rejected] = field(default_factory=dict)
    """By the resource's name and the values."""
    drifts: set[str] = field(default_factory=set)
    """Those that the table's schema takes."""
    cursors: dict[tuple[str, str | None], Cursor] = field(default_factory=dict)
    commits: tuple[int, int] = (0, 0)
    """How many runs and replays have landed, and how many windows with rows."""
    has_key: bool = False
    """As in dlt, a table keeps the primary key that its resource no longer declares."""
    stock: int | None = None
    """The run that has last loaded the second resource's own table."""
    names: frozenset[str] = frozenset()
    """Those of the resources that have landed."""
    erased: frozenset[int] = frozenset()
    """The ids of the rows that never load again, whatever the resource or its key is called."""

    def erase(self, row_id: int) -> None:
        """Its notes stay, as each resource is erased by itself."""
        self.erased |= {row_id}
        self.rows = [row for row in self.rows if row.version.id != row_id]
        self.retired = [row for row in self.retired if row.id != row_id]
        self.quarantine = {key: each for key, each in self.quarantine.items() if key[1].id != row_id}

    def refuses(self, setup: Setup, row: Version) -> bool:
        return row.flaw > setup.worst or not (setup.evolves or row.drift in (None, *self.drifts))

    def open_rows(self, setup: Setup) -> list[Rejected]:
        return [each for (name, _), each in self.quarantine.items() if name == setup.name and each.state == "open"]

    def rejected_rows(self) -> list[tuple[Any, ...]]:
        return sorted(
            (name, row.v, each.state, each.times, each.row.run) for (name, row), each in self.quarantine.items()
        )

    def cursor(self, setup: Setup, kind: Kind) -> Cursor:
        """As a run finds it."""
        # dlt resets a replaced resource whenever it runs, which in a replay it does only if it has open rows.
        if kind == "refresh" or (setup.mode == "replace" and (kind != "replay" or self.open_rows(setup))):
            return Cursor()
        return deepcopy(self.cursors.get((setup.name, setup.cursor), Cursor()))

    def extract(
        self, setup: Setup, kind: Kind, run: int, offered: list[Version], *, feeds: bool, window: range | None = None
    ) -> Package:
        package = Package(
            setup, kind, run, feeds, self.commits, window, frozenset(self.drifts), cursor=self.cursor(setup, kind)
        )
        if kind == "replay":
            self._check_open_rows(package)
            return package
        if window:
            offered = [row for row in offered if row.day in window]
            is_ahead = self._is_keyless(setup) and window.stop > package.cursor.start(setup)
            if is_ahead or self._overlaps(package) or not setup.takes_windows:
                return replace(package, error="WindowError")
        else:
            package.is_whole = package.cursor.last == FIRST
            offered = package.cursor.new_rows(setup, offered) if setup.cursor else offered
        package.erased = sum(row.id in self.erased for row in offered)
        offered = [row for row in offered if row.id not in self.erased]
        for place, row in enumerate([*offered, STOCK] if setup.shared else offered):
            (package.rejected if self.refuses(setup, row) else package.passed).append(Arrived(row, run, place, kind))
        if (package.rejected and setup.policy == "fail") or self._would_empty(package):
            package.error = "AssertionFailedError"
        return package

    def load(self, package: Package) -> Outcome:
        kind = package.kind
        if package.error:
            return Outcome(self, error=package.error)
        if (kind != "backfill" and package.base[0] != self.commits[0]) or (
            kind == "replay" and package.base != self.commits
        ):
            return Outcome(self, error="StaleRunError")
        if package.passed and self._overlaps(package):
            return Outcome(self, error="WindowError")
        if package.passed and "fraction" in self.drifts - package.drifts - {row.drift for row in package.versions}:
            return Outcome(self, error="StaleRunError")  # its integers were not checked against a column of floats
        after = deepcopy(self)
        return Outcome(after, after.commit(package))

    def commit(self, package: Package) -> Counts:
        setup = package.setup
        loaded, read = self._apply(package), len(package.passed + package.outdated) + package.erased
        counts = Counts(read + len(package.rejected), loaded, len(package.rejected), read - loaded)
        if package.feeds:
            counts = counts.plus(*self._note(package))
        self._update_quarantine(package)
        self.names |= {setup.name}
        self.drifts |= {row.drift for row in package.versions if row.drift}
        self.has_key |= setup.mode != "keyless" and bool(package.passed + package.rejected)
        runs, windows = self.commits
        self.commits = (runs, windows + bool(package.passed)) if package.window else (runs + 1, windows)
        if setup.cursor and not package.window:
            self._save_cursor(package)
        return counts

    def _check_open_rows(self, package: Package) -> None:
        setup = package.setup
        for row in sorted((each.row for each in self.open_rows(setup)), key=lambda row: (row.run, row.place)):
            rivals = [] if setup.appends else self._with_key(row)
            is_replaced = setup.mode == "replace" and any(each.run > row.run for each in self.rows)
            if any(setup.age(each) > setup.age(row) for each in rivals):
                package.outdated.append(row)
            elif is_replaced or self.refuses(setup, row.version):
                package.rejected.append(row)
            else:
                package.passed.append(replace(row, by="replay"))

    def _is_keyless(self, setup: Setup) -> bool:
        return setup.mode == "keyless" and not self.has_key

    def _overlaps(self, package: Package) -> bool:
        return self._is_keyless(package.setup) and any(row.version.day in (package.window or ()) for row in self.rows)

    def _would_empty(self, package: Package) -> bool:
        setup = package.setup
        has_notes = any(row != STOCK for row in package.versions) or (package.rejected and setup.notes == "merge")
        if package.kind == "refresh" and self.notes and not has_notes:
            return True
        keeps_rows = bool(package.rejected) and not self._is_keyless(setup)
        return package.replaces and bool(self.rows) and not keeps_rows and all(row.gone for row in package.versions)

    def _apply(self, package: Package) -> int:
        """Returns how many rows load. A delete marker counts as one."""
        setup = package.setup
        newest = {row.version.id: row for row in sorted(package.passed, key=setup.age)}
        staged = list(newest.values()) if setup.merges else package.passed
        landing = [row for row in staged if package.replaces or not self._skips(package, row)]
        replaced = {row.version.id for row in landing} if package.replaces or setup.merges else set()
        leaving = [
            row
            for row in self.rows
            if row.version.id in replaced or (row.version.id not in newest and self._is_gone(package, row))
        ]
        if setup.mode == "scd2":
            self.retired += [row.version for row in leaving]
        self.rows = [row for row in self.rows if row not in leaving] + [row for row in landing if not row.version.gone]
        return len(landing)

    def _with_key(self, row: Arrived) -> list[Arrived]:
        return [each for each in self.rows if each.version.id == row.version.id]

    def _skips(self, package: Package, row: Arrived) -> bool:
        """Whether the table has the row, or a newer version. Without a cursor, a merge loads all that it reads."""
        setup, rivals = package.setup, self._with_key(row)
        is_compared = setup.cursor or setup.mode == "scd2" or package.kind == "replay"
        if is_compared and any(each.version == row.version for each in rivals):
            return True
        if not setup.merges:
            return False
        if setup.sorts:
            return any(each.version.v > row.version.v for each in rivals)
        if package.window:
            return any(setup.age(each) > setup.age(row) for each in rivals)
        ahead = [each for each in rivals if each.by in ("backfill", "replay")]
        return any(setup.value(each.version) > setup.value(row.version) for each in ahead)

    def _is_gone(self, package: Package, row: Arrived) -> bool:
        """Whether a row of the table goes, given that the load lacks its key."""
        mode = package.setup.mode
        if package.kind == "replay":
            return False
        if package.replaces:
            return self._is_keyless(package.setup) or not package.rejected
        if mode == "scd2":
            return package.is_whole and bool(package.passed) and not package.rejected
        whole = {each.day for each in package.versions} - {each.version.day for each in package.rejected}
        is_read_later = bool(package.window) and row.run > package.run
        return mode == "scope" and row.version.day in whole and not is_read_later

    def _note(self, package: Package) -> tuple[int, int]:
        """Returns how many notes load, and how many are skipped."""
        made = {row.v for row in package.versions if row != STOCK}
        is_compared = package.kind == "replay" or (package.setup.cursor and package.kind != "refresh")
        skipped = len(made & self.notes) if is_compared else 0
        if package.kind == "refresh" and not (package.rejected and package.setup.notes == "merge"):
            self.notes = set()
        self.notes |= made
        return len(made) - skipped, skipped

    def _update_quarantine(self, package: Package) -> None:
        setup = package.setup
        if package.kind != "replay":
            for row in package.rejected:
                before = self.quarantine.get((setup.name, row.version))
                self.quarantine[setup.name, row.version] = Rejected(row, before.times + 1 if before else 1)
        for each in self.open_rows(setup):
            if each.row in package.outdated or self._is_superseded(package, each.row):
                each.state = "superseded"
            elif package.kind == "replay" and each.row.version in package.versions:
                each.state = "replayed"

    def _is_superseded(self, package: Package, row: Arrived) -> bool:
        setup, read = package.setup, package.passed + package.rejected
        same_key = [each for each in package.passed if each.version.id == row.version.id]
        if setup.merges and any(setup.age(each) > setup.age(row) for each in same_key):
            return True
        if package.kind != "replay" and row.run != package.run and row.version in package.versions:
            return True
        if package.kind == "replay" or row.run >= package.run:
            return False
        if package.kind == "refresh" or setup.mode == "replace":
            return True
        if setup.mode == "scd2":
            return package.is_whole and any(each.version != STOCK for each in read)
        return setup.mode == "scope" and any(each.version.day == row.version.day for each in read)

    def _save_cursor(self, package: Package) -> None:
        setup, cursor = package.setup, deepcopy(package.cursor)
        cursor.follow(setup, package.versions, moves=package.kind != "replay")
        for name, column in [each for each in self.cursors if each[0] == setup.name]:
            if package.kind == "refresh" or (package.kind == "run" and package.replaces):
                del self.cursors[name, column]
            else:
                self.cursors[name, column].forget_versions()
        self.cursors[setup.name, setup.cursor] = cursor
