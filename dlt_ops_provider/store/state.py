"""Our part of dlt's state: one record in a source's state, and one in each resource's, which goes when that does."""

from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from typing import Any, Self

from pydantic import BaseModel

KEY = "dlt_ops"
FORMAT = 3
"""The format of all that we store. `stages/upgrade/` opens the earlier ones."""


class _Record(BaseModel):
    @classmethod
    def read(cls, state: Mapping[str, Any]) -> Self:
        return cls.model_validate(state.get(KEY, {}))

    @classmethod
    @contextmanager
    def edit(cls, state: MutableMapping[str, Any]) -> Iterator[Self]:
        yield (record := cls.read(state))
        state[KEY] = record.model_dump(exclude_defaults=True)
        if not state[KEY]:
            del state[KEY]


class Predecessor(BaseModel):
    """An adopted pipeline."""

    tables: list[str] = []
    state_id: str | None = None
    """The id of its state when its tables were last compared. Another id means that it has run since."""


class SourceState(_Record):
    format: int | None = None
    run_id: str | None = None
    """Makes the state change with every load, so that dlt stores it, and an overtaken run can be told."""
    cursors_by_table: dict[str, dict[str, list[Any] | None]] = {}
    """By table and resource, the signature of the cursor that knows all of the table's rows."""
    deleted_by: dict[str, str] = {}
    """By table, the latest load that had delete markers for it."""
    adopted: dict[str, Predecessor] = {}


class CursorState(BaseModel):
    """What a cursor knows besides dlt's `last_value` and `unique_hashes`."""

    boundary_digests: dict[str, str] = {}
    """By dlt's hash, a digest of a row's values, with 1.0 as 1. A merged row may change and keep its cursor value."""
    ahead: dict[str, Any] = {}
    """The cursor values, by row digest, of loaded rows that did not move the cursor: null, or far in the future."""
    replayed_to: Any = None
    """The furthest value that a replay has loaded, until the cursor has passed it."""


class FilesState(BaseModel):
    memory: str
    """Names the resource's rows of `_dlt_ops_files`, so that whatever drops its state forgets its files too."""
    rows_lack_file: bool = False
    """Whether its table was loaded before rows recorded their file."""
    adopted_files: int = 0
    """How many of the first files another pipeline had loaded."""
    records: dict[str, list[Any]] = {}
    """The file records, by path, that are not in `_dlt_ops_files`. Without an adapter, that is all of them."""


class ReplicaState(BaseModel):
    """What the comparisons of a database's table remember."""

    columns: list[str] = []
    """The source's columns, as far as the copy has them."""
    address: str | None = None
    storage: str | None = None
    """The table's storage id. If this or `address` changes, the source may be another, or have been restored."""
    lacks_row_at: str | None = None
    """The cursor's value, if the source no longer has a row with it or a later one."""
    compared_to: dict[str, str] = {}
    """By column, the last key of the range that was compared last, as text."""
    compared_at: float = 0
    runs_to_skip: int = 0
    """For a table that has no key ranges: how many runs are left until it is compared whole again."""


class LogPosition(BaseModel):
    """How far a captured table's copy has followed its database's log."""

    snapshot: str
    """The copy has just the transactions that are visible in it."""
    lsn: int
    """Every transaction that the copy lacks commits at this position or later."""
    database: str
    """The database, with its server's system identifier and timeline."""
    server_started_at: str
    publication: int | None
    published_as: str
    definition: str
    """A digest of what can change the table's rows without a word in the log."""


class ResourceState(_Record):
    checks: dict[str, dict[str, Any]] = {}
    """What each check remembers between runs."""
    cursors: dict[str, CursorState] = {}
    """By cursor path."""
    files: FilesState | None = None
    replica: ReplicaState | None = None
    log: LogPosition | None = None
    last_files: dict[str, list[Any]] = {}
    """Under `replace`, which reads every file again: the records of those that it last read, by path."""


def forget_boundary(state: MutableMapping[str, Any], resource: str) -> None:
    """Drop the hashes of a resource's last rows from a source's state. The next load compares with the table."""
    if not (cursors := state.get("resources", {}).get(resource, {}).get("incremental")):
        return
    for cursor in cursors.values():
        cursor["unique_hashes"] = []
    with ResourceState.edit(state["resources"][resource]) as ours:
        for each in ours.cursors.values():
            each.boundary_digests = {}
    with SourceState.edit(state) as source:
        for signatures in source.cursors_by_table.values():
            signatures |= dict.fromkeys([name for name, each in signatures.items() if each and each[0] == resource])


def users_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """What a source's own code keeps for all of its resources."""
    return {key: value for key, value in state.items() if key not in ("resources", KEY)}
