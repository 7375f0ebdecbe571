"""Histories of a folder whose files come late, again, corrected, moved or in part, and a model of its table."""

import gzip
import json
import os
from collections import Counter
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from dlt_ops_provider.testing.histories.explore import History
from dlt_ops_provider.testing.histories.model import Counts, Outcome, Rejected

CONFIG = """
[sources.shop.dlt_ops.resources.shop]
{hints}
confirmed_rows = {{ {confirmed} }}
[sources.shop.dlt_ops.assertions.shop]
on_failure = "quarantine"
columns.flaw = {{ max = {worst} }}
"""
ARGUMENTS = 'bucket_url = "inbox"\nfile_glob = "**"'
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
    resumes: bool
    """Whether a file that has grown is read from where it ended."""
    rows: list[Row] = field(default_factory=list)
    quarantine: dict[object, Rejected] = field(default_factory=dict)
    files: dict[int, list[Line]] = field(default_factory=dict)
    """By rank, as they were last read."""
    stale: set[int] = field(default_factory=set)
    """The files that were away when another dropped a key."""

    def open_rows(self):
        return [each for each in self.quarantine.values() if each.state == "open"]

    def may_be_cut(self, rank, lines):
        """Whether they lose rows, and the row that the file ended in is not the last of its rows that they have."""
        known, loaded = self.files.get(rank, []), [row.line for row in self.rows if row.rank == rank]
        is_shorter = len(lines) < len(known)
        if not (self.resumes and loaded) or lines[: len(known)] == known or (lines[-1] == known[-1] and not is_shorter):
            return False
        width = self.identifying_columns(loaded)
        stored, now = Counter(line[:width] for line in loaded), [line[:width] for line in lines]
        lost = stored - Counter(now)
        tail = lines[max((at for at, each in enumerate(now) if each in stored), default=0) :]
        compared = 1 if self.is_keyed and len(loaded) == len(known) else None
        has_end = any(line[:compared] == known[-1][:compared] for line in tail) and known[-1][:width] not in lost
        return bool(lost or is_shorter) and not has_end

    def identifying_columns(self, loaded):
        """How many of the first columns a row is known by."""
        return next((n for n in (1, 2) if len({line[:n] for line in loaded}) == len(loaded)), 3)

    def run(self, run, folder, worst):
        """`folder` has each file's lines by its rank."""
        read, rewritten = [], set()
        for rank, lines in sorted(folder.items()):
            known = self.files.get(rank, [])
            is_same = lines == known or (lines[: len(known)] == known and (self.resumes or not known))
            if rank in self.stale or not is_same:
                self.stale.discard(rank)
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

        incomplete = {row.rank for row in rejected} if self.is_keyed else set()
        keys = {line.id for lines in folder.values() for line in lines}
        self.rows = [
            row for row in self.rows if row.rank not in rewritten or (row.rank in incomplete and row.line.id in keys)
        ]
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
            self.stale |= self.files.keys() - folder.keys()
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
        self.format = self.random.choice(["csv", "csv", "jsonl", "jsonl", "csv.gz", "json"])
        self.model = Table(
            is_keyed=self.shop.warehouse.merges and self.chance(0.65), resumes=self.format in ("csv", "jsonl")
        )
        self.confirmed = {}
        self.files, self.away, self.worst, self._numbers = [], [], 0, count(1)
        self.tally[self.format] += 1
        self.tally["keyed" if self.model.is_keyed else "keyless files"] += 1
        self.log.append(f"{self.format}, keyed: {self.model.is_keyed}")
        for _ in range(2):
            self._add()
        self._run()

    def choices(self):
        return {
            self.run: 3,
            self.replay: bool(self.model.open_rows()),
            self.partial: bool(self._loaded()),
            self.partial_correction: bool(self._loaded()) and self.model.resumes,
        }

    def run(self):
        """Between two runs a file changes in one way at most: one that is renamed and changed is another file."""
        if self.chance(0.5):
            self.worst = self.random.choice([0, 0, 1, 2])
        changes = [*[self._grow] * 2, *[self._rewrite] * 4, self._repeat, self._rename, *[self._take_away] * 2]
        returning = [file for file in self.away if self.chance(0.6)]
        changed = self.random.sample(self.files, min(len(self.files), self.random.randint(1, 2)))
        unchanged = [file for file in self.files if file not in changed]
        for file in changed:
            self._do(self.random.choice(changes), file)
        if unchanged and self.chance(0.25):
            self._do(self._copy, self.random.choice(unchanged))
        for file in returning:
            self._do(self._return, file)
        if self.chance(0.4) or not self.files:
            self._do(self.random.choice([self._add, self._add_late]))
        if self.chance(0.2):
            self._do(self._start_upload)
        self._run()

    def partial(self):
        """A file that has rows in the table comes again empty or cut off, and then whole."""
        file, self.confirmed = self.random.choice(self._loaded()), {}
        self._configure()
        whole = self._content(file.lines)
        first = whole.index(b"\n") + 1 if self.format == "csv" else 3
        ends = [end for end in range(first, len(whole)) if not whole[:end].endswith(b"\n")]
        contents = [b"", self._content([]), *[whole[: self.random.choice(ends)]] * 2]
        if self.model.resumes:  # one that ends as the whole file does has lost rows from its middle
            starts = (file.lines[:end] for end in range(1, len(file.lines)))
            contents += [self._content(lines) for lines in starts if self._is_unlike_the_end(lines, file.lines[-1])] * 2
        content = self.random.choice(contents)
        self._put(file.path, content)
        self.log.append(f"{file.path} comes as {content}")
        parses = self.model.resumes or content in (b"", self._content([]))
        error = "AssertionFailedError" if parses else "SourceError"
        self.run_stages(self.new_run(), Outcome(self.model, error=error))
        self._do(self.random.choice([self._repeat, self._grow, self._rewrite]), file)
        self._run()

    def partial_correction(self):
        """A file comes with more lines, at times in another order, and breaks off before a row that the table has.

        That has to fail, whatever the model's rule says. Only a cut at the file's old last row cannot be seen.
        """
        file, self.confirmed = self.random.choice(self._loaded()), {}
        self._configure()
        whole = self.random.sample(file.lines, len(file.lines)) if self.chance(0.4) else file.lines.copy()
        for _ in range(len(whole) + 1):
            whole.insert(self.random.randint(0, len(whole) // 2), self._new_line())
        loaded = [row.line for row in self.model.rows if row.rank == file.rank]
        width = self.model.identifying_columns(loaded)
        stored, cuts = {line[:width] for line in loaded}, []
        for lines in (whole[:end] for end in range(1, len(whole))):
            last_stored = max((at for at, line in enumerate(lines) if line[:width] in stored), default=0)
            is_at_end = any(line.id == file.lines[-1].id for line in lines[last_stored:])
            has_grown = lines[: len(file.lines)] == file.lines
            if stored - {line[:width] for line in lines} and not (is_at_end or has_grown):
                cuts.append(lines)
        for lines in cuts[-1:] + self.random.sample(cuts[:-1], min(1, len(cuts[:-1]))):
            self._put(file.path, self._content(lines))
            self.log.append(f"{file.path} comes as {lines}")
            self.run_stages(self.new_run(), Outcome(self.model, error="AssertionFailedError"))
        self._write(file, whole)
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
        ranks = count(len(self.model.files) + 1)
        for file in sorted(self.files, key=lambda file: file.path):
            file.rank = file.rank or next(ranks)
        self.log += [f"worst {self.worst}", *(f"    {file}" for file in self.files)]
        self.confirmed = {}
        self._configure()
        if shorter := [file for file in self.files if self.model.may_be_cut(file.rank, file.lines)]:
            self.run_stages(self.new_run(), Outcome(self.model, error="AssertionFailedError"))
            self._do(self._confirm, shorter)
        run = self.new_run()
        self.log.append(f"run {run}: confirmed {self.confirmed}")
        self.run_stages(run, deepcopy(self.model).run(run, {file.rank: file.lines for file in self.files}, self.worst))

    def _configure(self):
        hints = 'primary_key = "id"\nwrite_disposition = "merge"' if self.model.is_keyed else ""
        confirmed = ", ".join(f'"{path.removeprefix("inbox/")}" = {rows}' for path, rows in self.confirmed.items())
        config = CONFIG.format(hints=hints, confirmed=confirmed, worst=self.worst)
        self.shop.uses(f"dlt.sources.filesystem:read_{self.format.removesuffix('.gz')}", ARGUMENTS, config)

    def _confirm(self, files):
        self.confirmed = {file.path: len(file.lines) for file in files}
        self._configure()

    def _is_unlike_the_end(self, lines, last):
        return last not in lines and not (self.model.is_keyed and lines[-1].id == last.id)

    def _do(self, change, *arguments):
        self.tally[change.__name__.lstrip("_")] += 1
        change(*arguments)

    def _loaded(self):
        return [file for file in self.files if any(row.rank == file.rank for row in self.model.rows)]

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

    def _add_late(self):
        """By its name and its time it is older than the others."""
        self.files.append(File(f"inbox/A{next(self._numbers):03}.{self.format}", self._more([self._new_line()])))
        self._put(self.files[-1].path, self._content(self.files[-1].lines), since=1_600_000_000)

    def _start_upload(self):
        self._put(f"{self._new_path()}.part", self._content([self._new_line()])[:-3])

    def _repeat(self, file):
        self._write(file, file.lines)

    def _copy(self, file):
        """One with the content of a file that has gone would be that file."""
        present = {each.rank for each in self.files if each.lines == file.lines}
        if all(rank in present for rank, lines in self.model.files.items() if lines == file.lines):
            self.files.append(File(self._new_path(), []))
            self._write(self.files[-1], file.lines)

    def _grow(self, file):
        self._write(file, self._more(file.lines))

    def _rewrite(self, file):
        lines = [line for line in file.lines if self.chance(0.5)]
        self._write(file, self._more(lines) if not lines or self.chance(0.5) else lines)

    def _rename(self, file):
        self._move(file, self._new_path().replace("inbox/", self.random.choice(["inbox/", "inbox/done/"])))

    def _take_away(self, file):
        self.files.remove(file)
        self.away.append(file)
        self._move(file, file.path.replace("inbox/", "away/"))

    def _return(self, file):
        self.away.remove(file)
        self.files.append(file)
        self._move(file, file.path.replace("away/", "inbox/") if self.chance(0.6) else self._new_path())

    def _move(self, file, path):
        (self.shop.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.shop.root / file.path).rename(self.shop.root / path)
        file.path = path

    def _write(self, file, lines):
        file.lines = lines
        self._put(file.path, self._content(lines))

    def _content(self, lines):
        if self.format == "json":
            return json.dumps([line._asdict() for line in lines]).encode()
        if self.format == "jsonl":
            return "".join(f"{json.dumps(line._asdict())}\n" for line in lines).encode()
        content = "".join(f"{','.join(map(str, line))}\n" for line in (Line._fields, *lines)).encode()
        return gzip.compress(content, mtime=0) if self.format == "csv.gz" else content

    def _put(self, path, content, since=1_700_000_000):
        file = self.shop.write(path, "")
        file.write_bytes(content)
        moment = since + next(self._numbers)  # a clock may be too coarse to tell two writes apart
        os.utime(file, (moment, moment))
