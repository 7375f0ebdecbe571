"""Which rows the model expects a cursor to let through, and where it should stand afterwards."""

from dataclasses import dataclass, field

from dlt_ops_provider.testing.histories.upstream import FAR, FIRST, Setup, Version


@dataclass
class Cursor:
    last: int = FIRST
    boundary: dict[object, Version | None] = field(default_factory=dict)
    """The rows that have loaded at the last value, by their keys. A merge has to know the version too."""
    far: set[object] = field(default_factory=set)

    def start(self, setup: Setup) -> int:
        return max(FIRST, self.last - setup.lag_days)

    def new_rows(self, setup: Setup, offered: list[Version]) -> list[Version]:
        new: list[Version] = []
        for row in offered:
            value, key = setup.value(row), _key(setup, row)
            if value < self.start(setup) or (value == FAR and setup.mode != "scope" and _far(setup, row) in self.far):
                continue
            is_at_boundary = key in self.boundary or (setup.mode == "keyless" and row in self.boundary.values())
            is_known = value == self.last and is_at_boundary and not (setup.lag_days or setup.mode == "scope")
            follows_another = any(each.id == row.id and setup.value(each) == value for each in new)
            if not (is_known and (setup.appends or (self.boundary[key] == row and not follows_another))):
                new.append(row)
        return new

    def follow(self, setup: Setup, passed: list[Version], *, moves: bool) -> None:
        self.far |= {_far(setup, row) for row in passed if setup.value(row) == FAR}
        for row in passed:
            if moves and self.last <= setup.value(row) < FAR:
                if setup.value(row) > self.last:
                    self.last, self.boundary = setup.value(row), {}
                self.boundary[_key(setup, row)] = None if setup.appends else row
        if setup.lag_days or setup.mode == "scope":
            self.boundary = {}
        if setup.mode == "scope":
            self.far = set()

    def forget_versions(self) -> None:
        """Leave what dlt itself keeps of a cursor."""
        self.boundary, self.far = dict.fromkeys(self.boundary), set()


def _key(setup: Setup, row: Version) -> object:
    return row if setup.mode == "keyless" else (setup.key, row.id)


def _far(setup: Setup, row: Version) -> object:
    return _key(setup, row) if setup.appends else row
