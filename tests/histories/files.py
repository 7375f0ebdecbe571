"""Histories of a folder of CSV or JSON Lines files, with a key or without, and a model of its table."""

import json
import os
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from dlt_ops_provider.testing.histories.explore import History
from dlt_ops_provider.testing.histories.model import Counts, Outcome, Rejected

CONFIG = """
resources.shop = {{ {hints} }}
[sources.shop.dlt_ops.assertions.shop]
on_failure = "quarantine"
columns.flaw = {{ max = {worst} }}
"""
KEYS = 5


class Line(NamedTuple):
    id: int
    v: int
    flaw: int


class Row(NamedTuple):
    """A line, as a run has read it. Of two with one key, the higher is the newer."""

    rank: int
    """Its file's."""
    run: int
    place: int
    line: Line
    after: int
    """How many lines of its file earlier runs had read."""


@dataclass
class File:
    path: str
    lines: list[Line]
    rank: int | None = None
    """Its place in the order in which files first came, once a run has found it."""


@dataclass
class Table:
    is_keyed: bool
    rows: list[Row] = field(default_factory=list)
    quarantine: dict[object, Rejected] = field(default_factory=dict)
    files: dict[int, list[Line]] = field(default_factory=dict)
    """By rank, as they were last read."""

    def open_rows(self):
        return [each for each in self.quarantine.values() if each.state == "open"]

    def run(self, run, folder, worst):
        """`folder` has each file's lines by its rank."""
        read, rewritten = [], set()
        for rank, lines in sorted(folder.items()):
            known = self.files.get(rank, [])
            if lines[: len(known)] != known:
                rewritten.add(rank)
                known = []
            read += [Row(rank, run, at, line, len(known)) for at, line in enumerate(lines) if at >= len(known)]
        if self.is_keyed:
            read += self._fallbacks(run, folder, rewritten, read)
        self.files |= deepcopy(folder)
        passed = [row for row in read if row.line.flaw <= worst]
        rejected = [row for row in read if row.line.flaw > worst]

        for each in self.open_rows():
            if each.row.rank in rewritten:
                each.state = "superseded"
        self._reject(rejected)
        self._supersede(passed)

        kept = {row.rank for row in rejected} if self.is_keyed else set()
        self.rows = [row for row in self.rows if row.rank not in rewritten - kept]
        loaded = self._land(passed, outdated=rewritten)
        return Outcome(self, Counts(len(read), loaded, len(rejected), len(passed) - loaded))

    def replay(self, worst):
        candidates = self.open_rows()
        self._supersede(self.rows)
        passing = [each for each in self.open_rows() if each.row.line.flaw <= worst]
        rejected = len(self.open_rows()) - len(passing)
        self._supersede([each.row for each in passing])
        for each in passing:
            if each.state == "open":
                each.state = "replayed"
        loaded = self._land([each.row for each in passing], outdated=())
        return Outcome(self, Counts(len(candidates), loaded, rejected, len(candidates) - loaded - rejected))

    def _fallbacks(self, run, folder, rewritten, read):
        """A key that a rewritten file has dropped is read again from the latest file that has it."""
        found = []
        for old in self.rows:
            key = old.line.id
            if old.rank not in rewritten or any(row.line.id == key and row.rank >= old.rank for row in read):
                continue
            latest = max((rank for rank, lines in folder.items() if any(line.id == key for line in lines)), default=0)
            if latest and not any(row.rank == latest and row.line.id == key for row in read):
                found += [Row(latest, run, at, line, 0) for at, line in enumerate(folder[latest]) if line.id == key]
        return found

    def _reject(self, rows):
        """Equal lines of a file are numbered. One that was appended leaves out the numbers of those above it."""
        taken = {key for key, each in self.quarantine.items() if each.state != "superseded"}
        numbered = set()
        for row in rows:
            keys = ((row.rank, row.line, number) for number in count())
            key = next(key for key in keys if key not in numbered and not (row.after and key in taken))
            numbered.add(key)
            before = self.quarantine.get(key)
            self.quarantine[key] = Rejected(row, before.times + 1 if before else 1)

    def _supersede(self, passed):
        for each in self.open_rows():
            if self._is_beaten(each.row, passed):
                each.state = "superseded"

    def _is_beaten(self, row, others):
        return self.is_keyed and any(other.line.id == row.line.id and other > row for other in others)

    def _land(self, passed, outdated):
        """What is left of the `outdated` files loses to any version. Returns how many rows load."""
        rivals = passed + [row for row in self.rows if row.rank not in outdated]
        landing = [row for row in passed if not self._is_beaten(row, rivals)]
        replaced = {row.line.id for row in landing} if self.is_keyed else set()
        self.rows = [row for row in self.rows if row.line.id not in replaced] + landing
        return len(landing)


class FileHistory(History):
    def begin(self):
        self.format = self.random.choice(["csv", "jsonl"])
        self.model = Table(is_keyed=self.shop.warehouse.merges and self.chance(0.65))
        self.files, self.worst, self._numbers = [], 0, count(1)
        self.tally["keyed" if self.model.is_keyed else "keyless files"] += 1
        self.log.append(f"{self.format}, keyed: {self.model.is_keyed}")
        for _ in range(2):
            self._add()
        self._run()

    def choices(self):
        return {self.run: 2, self.replay: bool(self.model.open_rows())}

    def run(self):
        """Between two runs a file changes in one way at most: one that is renamed and changed is another file."""
        if self.chance(0.5):
            self.worst = self.random.choice([0, 0, 1, 2])
        changes = [self._grow, self._grow, self._rewrite, self._rewrite, self._rewrite, self._rename, self._delete]
        for file in self.random.sample(self.files, min(len(self.files), self.random.randint(1, 2))):
            change = self.random.choice(changes)
            self.tally[change.__name__.lstrip("_")] += 1
            change(file)
        if self.chance(0.4) or not self.files:
            self._add()
        self._run()

    def replay(self):
        self.worst, run = self.random.choice([2, 2, 1, 1, 0]), self.new_run()
        self._configure()
        self.log.append(f"run {run}: replay, worst {self.worst}")
        self.run_stages(run, deepcopy(self.model).replay(self.worst), trigger="replay")

    def found(self):
        return {"rows": sorted(self.select("id, v, flaw", "shop"))}

    def wanted(self):
        rejected = self.model.quarantine.values()
        return {
            "rows": sorted(tuple(row.line) for row in self.model.rows),
            "quarantine": sorted(("shop", each.row.line.v, each.state, each.times, each.row.run) for each in rejected),
        }

    def _run(self):
        run, ranks = self.new_run(), count(len(self.model.files) + 1)
        for file in sorted(self.files, key=lambda file: file.path):
            file.rank = file.rank or next(ranks)
        self._configure()
        self.log += [f"run {run}: worst {self.worst}", *(f"    {file}" for file in self.files)]
        self.run_stages(run, deepcopy(self.model).run(run, {file.rank: file.lines for file in self.files}, self.worst))

    def _configure(self):
        hints = 'primary_key = "id", write_disposition = "merge"' if self.model.is_keyed else ""
        config = CONFIG.format(hints=hints, worst=self.worst)
        self.shop.uses(f"dlt.sources.filesystem:read_{self.format}", 'bucket_url = "inbox"', config)

    def _new_line(self):
        return Line(self.random.randrange(KEYS), next(self._numbers), self.random.choice([0, 0, 0, 0, 1, 2]))

    def _more(self, lines):
        """With one or two new lines, and at times one that equals another."""
        lines = lines + [self._new_line() for _ in range(self.random.randint(1, 2))]
        if self.chance(0.3):
            lines.append(self.random.choice(lines))
        return lines

    def _new_path(self):
        return f"inbox/{self.random.choice('abc')}{next(self._numbers):03}.{self.format}"

    def _add(self):
        self.files.append(File(self._new_path(), []))
        self._write(self.files[-1], self._more([self._new_line()]))

    def _grow(self, file):
        self._write(file, self._more(file.lines))

    def _rewrite(self, file):
        lines = [line for line in file.lines if self.chance(0.5)]
        self._write(file, self._more(lines) if not lines or self.chance(0.5) else lines)

    def _rename(self, file):
        before, file.path = file.path, self._new_path()
        (self.shop.root / before).rename(self.shop.root / file.path)

    def _delete(self, file):
        self.files.remove(file)
        (self.shop.root / file.path).unlink()

    def _write(self, file, lines):
        file.lines = lines
        if self.format == "csv":
            texts = [",".join(map(str, line)) for line in (Line._fields, *lines)]
        else:
            texts = [json.dumps(line._asdict()) for line in lines]
        moment = 1_700_000_000 + next(self._numbers)  # a clock may be too coarse to tell two writes apart
        os.utime(self.shop.write(file.path, "".join(f"{text}\n" for text in texts)), (moment, moment))
