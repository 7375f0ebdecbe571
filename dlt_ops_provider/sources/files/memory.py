"""Tells which files are new, have grown or have been rewritten. It goes by content: a checkout gives a new time."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from dlt_ops_provider.sources.files.content import SourceFile
from dlt_ops_provider.store.files import FileRecord


@dataclass
class Unread:
    """A file with rows to read."""

    file: SourceFile
    name: str
    """For `_dlt_file`."""
    rank: int
    is_rewritten: bool = False


class FileMemory:
    """One resource's. Other content under a known path is a rewritten file only in the folder where that was."""

    def __init__(self, records: dict[str, FileRecord], *, resumes: bool) -> None:
        self.records, self._resumes = records, resumes
        self.changed: set[str] = set()
        self.earlier_ranks: dict[str, int] = {}
        """By path, in a full refresh, which reads the files as new and in the order that they had."""
        self.is_lost = False
        """Whether the table has rows of files that there is no record of."""

    def unread(self, items: Iterable[Any], folder: str) -> Iterator[Unread]:
        """In the order in which they first came, and those that came together by name."""
        known, new, by_name = [], [], {record.name: record for record in self.records.values()}
        for file in map(SourceFile, items):
            before = self.records.get(file.path)
            if (
                same := by_name.get(f"{folder}/{file.path}")
            ) and same is not before:  # it was listed from another folder
                before = self.records[file.path] = same._replace(path=file.path, folder=folder)
                self.changed.add(file.path)
            if before and before.stamp == file.stamp and before.folder in (folder, None):
                continue
            if before and before.size == file.size and before.digest == file.digest:
                self.note(Unread(file, before.name or f"{folder}/{file.path}", before.rank), folder)
                continue
            lines = file.lines_if_it_extends(before.size, before.digest) if before and self._resumes else None
            if before and (lines is not None or before.folder in (folder, None)):
                file.known_lines = lines or 0
                known.append(Unread(file, before.name or f"{folder}/{file.path}", before.rank, lines is None))
            else:
                new.append(file)
        yield from sorted(known, key=lambda each: each.rank)
        first = max((record.rank for record in self.records.values()), default=0) + 1
        for rank, file in enumerate(sorted(new, key=self._order), first):
            yield Unread(file, f"{folder}/{file.path}", rank, self.is_lost)

    def _order(self, file: SourceFile) -> tuple[float, list[Any]]:
        return self.earlier_ranks.get(file.path, math.inf), _in_natural_order(file.path)

    def note(self, read: Unread, folder: str) -> None:
        file = read.file
        self.records[file.path] = FileRecord(file.path, file.stamp, file.digest, folder, read.name, read.rank)
        self.changed.add(file.path)


def _in_natural_order(path: str) -> list[Any]:
    """`part-9` before `part-10`, and `orders.csv` before `orders (1).csv`."""
    stem, _, ending = path.removesuffix(".gz").rpartition(".")
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"([0-9]+)", stem or ending))]
