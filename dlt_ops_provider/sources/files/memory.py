"""Tells which files are new, moved, grown or rewritten. It goes by content: a checkout gives a new time."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath
from typing import Any

from dlt_ops_provider.errors import SourceError
from dlt_ops_provider.sources.files.content import SourceFile
from dlt_ops_provider.sources.files.paths import in_natural_order
from dlt_ops_provider.store.files import Ending, FileRecord


@dataclass
class Unread:
    """A file with rows to read."""

    file: SourceFile
    name: str
    """For `_dlt_file`."""
    rank: int
    is_rewritten: bool = False
    ending: Ending = Ending()  # noqa: RUF009  # it is a tuple
    """How the file ends. Until it has been read, how its earlier version ended."""
    before: FileRecord | None = None
    """The record of its earlier version."""

    @property
    def earlier_name(self) -> str:
        """What the rows of its earlier version have in `_dlt_file`."""
        return (self.before and self.before.name) or self.name

    def has_only_grown(self) -> bool:
        """Whether it is text that starts with all of its earlier version, even if that stopped within a line."""
        if not (before := self.before):
            return False
        lines = partial(self.file.lines_if_it_extends, before.size, before.digest)
        return lines() is not None or (bool(before.ends_in_line) and lines(in_line=True) is not None)

    @contextmanager
    def unchanging(self) -> Iterator[None]:
        """Refuse a new version of a file that is being written while this block reads it. A log may go on growing."""
        file, before = self.file, self.before
        if not before or file.known_lines or before.stamp == file.stamp:
            yield
            return
        status = file.status()
        yield
        if (status[0] != file.size or status != file.status()) and not self.has_only_grown():
            raise SourceError(f"cannot read {file.path}: it has changed since it was listed, so it is being written")

    def end_with(self, read: Ending) -> None:
        """Set `ending` from that of the rows that have been read, which in a file that has grown are the new ones."""
        if self.file.known_lines:
            count = None if self.ending.row_count is None else self.ending.row_count + (read.row_count or 0)
            read = (read if read.last_row else self.ending)._replace(row_count=count)
        self.ending = read

    def record(self, folder: str) -> FileRecord:
        file = self.file
        return FileRecord(
            file.path, file.stamp, file.digest, folder, self.name, self.rank, None, file.ends_in_line, *self.ending
        )


class FileMemory:
    """The files that one resource has read. New content under a known path is a rewrite only in the same folder."""

    def __init__(self, records: dict[str, FileRecord], partition_of: Callable[[str], object], *, resumes: bool) -> None:
        self.records, self._partition_of, self._resumes = records, partition_of, resumes
        self.replaces = True
        """Whether a file that is read again replaces its rows."""
        self._stale: set[int] = set()
        """The ranks of the files whose rows may be out of date, though they have not changed."""
        self.changed: set[str] = set()
        self.earlier_ranks: dict[str, int] = {}
        """Each path's earlier rank, so that files keep their order when all are read as new, as in a full refresh."""
        self.is_lost = False
        """Whether the table has rows of files that there is no record of."""

    def unread(self, items: Iterable[Any], folder: str) -> Iterator[Unread]:
        """Yield the files with rows to read, in the order in which they first came, and then by name."""
        known, others, files = [], {}, list(map(SourceFile, items))
        by_place = {f"{record.folder}/{record.path}": record for record in self.records.values()}
        self._stale = {record.rank for record in self.records.values() if record.is_stale}
        for file in files:
            before = self.records.get(file.path)
            if (same := by_place.get(f"{folder}/{file.path}")) and same is not before:  # listed from another folder
                self.records.pop(same.path, None)
                before = self.records[file.path] = same._replace(path=file.path, folder=folder)
                self.changed.add(file.path)
            if before and before.stamp == file.stamp and before.folder in (folder, None):
                continue
            if before and before.size == file.size and before.digest == file.digest:
                self.note(_as_before(file, before, folder), folder)
            elif before and self._has_grown(file, before):
                known.append(_as_before(file, before, folder))
            else:
                others[file.path] = file
        known += self._follow_moves(others, {file.path for file in files} - others.keys(), folder)
        new = []
        for path, file in others.items():
            if (before := self.records.get(path)) and before.folder in (folder, None):
                known.append(_as_before(file, before, folder, is_rewritten=True))
            else:
                new.append(file)
        for file in files:
            if self.replaces and file.path not in others and self.records[file.path].rank in self._stale:
                file.known_lines = 0
                known = [each for each in known if each.file is not file]
                known.append(_as_before(file, self.records[file.path], folder, is_rewritten=True))
        yield from sorted(known, key=lambda each: each.rank)
        first = max((record.rank for record in self.records.values()), default=0) + 1
        taken = {record.name for record in self.records.values()}
        for rank, file in enumerate(sorted(new, key=self._order), first):
            name = f"{folder}/{file.path}"  # which the rows of a file that has moved away still have
            yield Unread(file, f"{name}#{rank}" if name in taken else name, rank, self.is_lost)

    def note(self, read: Unread, folder: str) -> None:
        self.records[read.file.path] = read.record(folder)
        self.changed.add(read.file.path)

    def mark_absent_as_stale(self, present: Collection[str]) -> None:
        """Mark the known files that are not `present`, so that one that returns counts as rewritten."""
        for path, record in self.records.items():
            if record.name and not record.is_stale and path not in present:
                self.records[path] = record._replace(is_stale=True)
                self.changed.add(path)

    def _has_grown(self, file: SourceFile, before: FileRecord) -> bool:
        """Whether the file has only gained lines. If so, set its `known_lines`."""
        lines = file.lines_if_it_extends(before.size, before.digest) if self._resumes else None
        file.known_lines = lines or 0
        return lines is not None

    def _follow_moves(self, others: dict[str, SourceFile], in_place: set[str], folder: str) -> list[Unread]:
        """Take out of `others` the files that have come from another path. Returns those that have also grown."""
        by_size, by_stem = defaultdict(list), defaultdict(list)
        for record in sorted(self.records.values(), key=lambda each: each.rank):
            if record.path not in in_place and record.size:
                by_size[record.size].append(record)
                by_stem[PurePosixPath(record.path).stem].append(record)
        moved: dict[str, tuple[SourceFile, FileRecord]] = {}
        vacated: set[str] = set()
        waiting = list(others.values())
        for file in waiting:  # it grows as paths are vacated
            if file.path in moved:
                continue
            # Another file's content under a known path may be chance, unless it has that file's time too.
            is_free = file.path in vacated or file.path not in self.records
            same = [each for each in by_size[file.size] if each.stamp == file.stamp]
            if is_free:
                same += [each for each in by_size[file.size] if self._is_beside(file, each)]
            before = next((each for each in same if each.path not in vacated and each.digest == file.digest), None)
            if not before:  # a log is written to until it is rotated, as from app.csv to app.1.csv
                name = PurePosixPath(file.path).name
                rotated = (each for end in range(len(name), 0, -1) for each in reversed(by_stem.get(name[:end], ())))
                elsewhere = (each for each in rotated if each.path != file.path and each.path not in vacated)
                before = next(
                    (each for each in elsewhere if self._is_beside(file, each) and self._has_grown(file, each)), None
                )
            if before:
                moved[file.path] = file, before
                vacated.add(before.path)
                if not self._is_beside(file, before):
                    self._stale.add(before.rank)
                if before.path in others:
                    waiting.append(others[before.path])
        self._record_moves(moved, folder)
        for path in moved:
            del others[path]
        return [_as_before(file, before, folder) for file, before in moved.values() if file.known_lines]

    def _is_beside(self, file: SourceFile, record: FileRecord) -> bool:
        """Whether a file is in the same partition as a recorded one. Two days can have equal files."""
        return self._partition_of(file.path) == self._partition_of(record.path)

    def _record_moves(self, moved: dict[str, tuple[SourceFile, FileRecord]], folder: str) -> None:
        for _, before in moved.values():
            del self.records[before.path]
            self.changed.discard(before.path)
        for path, (file, before) in moved.items():
            if overwritten := self.records.get(path):  # it counts as deleted, and its rows keep their name
                gone = f"{path}#{overwritten.rank}"
                self.records[gone] = overwritten._replace(path=gone)
                self.changed.add(gone)
            if file.known_lines:  # it is noted anew once its new lines are read
                self.records[path] = before._replace(path=path)
                self.changed.add(path)
            else:
                self.note(_as_before(file, before, folder), folder)

    def _order(self, file: SourceFile) -> tuple[float, list[Any]]:
        return self.earlier_ranks.get(file.path, math.inf), in_natural_order(file.path)


def _as_before(file: SourceFile, before: FileRecord, folder: str, *, is_rewritten: bool = False) -> Unread:
    return Unread(file, before.name or f"{folder}/{before.path}", before.rank, is_rewritten, before.ending, before)
