"""Histories of a replicated SQLite table: merged along a cursor, with or without `deletes`, or mirrored."""

import sqlite3
from contextlib import closing
from dataclasses import dataclass, field, replace

from dlt_ops_provider.testing.histories.explore import History
from dlt_ops_provider.testing.histories.machine import FLAWS
from dlt_ops_provider.testing.histories.model import Counts, Outcome, Tables
from dlt_ops_provider.testing.histories.upstream import FIRST, Arrived, Setup, Upstream

CONFIG = """
resources.orders = {{ {hints} }}
[sources.shop.dlt_ops.assertions.orders]
on_failure = "quarantine"
columns.flaw = {{ max = {worst} }}
"""


@dataclass
class Replica(Tables):
    marked: set = field(default_factory=set)
    """The rows that are marked as deleted."""


class DatabaseHistory(History):
    """Its model is that of a source in Python, and adds what repairs, `deletes` and a mirror do."""

    def begin(self):
        self.deletes = self.random.choice(["remove", "remove", "mark", "mark", None, None])
        is_mirror = not self.deletes and self.chance(0.6)
        self.setup = Setup("replace", None) if is_mirror else Setup("merge", "day", lag=self.chance(0.3))
        self.upstream, self.model = Upstream(), Replica()
        self.tally[f"deletes: {self.deletes}"] += 1
        secrets = f'{self.shop.warehouse.secrets}\n[sources.shop]\ncredentials = "sqlite:///upstream.db"'
        self.shop.write(".dlt/secrets.toml", secrets)
        for number in range(4):
            self.upstream.today += number % 2
            self.upstream.put(number, flaw=self.random.choice(FLAWS))
        self._load("run")

    def choices(self):
        return {self.run: 6, self.replay: 3 * bool(self.model.open_rows(self.setup)), self.refresh: 0.5}

    def run(self):
        self._edit()
        self._load("run")

    def refresh(self):
        self._edit()
        self._load("refresh")

    def replay(self):
        self.setup = replace(self.setup, worst=self.random.choice([2, 2, 1, 1, 0]))
        self._load("replay")

    def found(self):
        has_marks = "_dlt_deleted_at" in self.shop.warehouse.columns("orders")
        rows = self.select(f"id, v, {'_dlt_deleted_at' if has_marks else 'null'}", "orders")
        return {"rows": sorted((key, v, marked_at is not None) for key, v, marked_at in rows)}

    def wanted(self):
        rows = [(row.version.id, row.version.v, row in self.model.marked) for row in self.model.rows]
        return {"rows": sorted(rows), "quarantine": self.model.rejected_rows()}

    def _edit(self):
        """A deleted key can come back, a row can be committed late, and one can change without its cursor value."""
        upstream, choice = self.upstream, self.random.choice
        if self.chance(0.5):
            self.setup = replace(self.setup, worst=choice([0, 0, 1, 2]))
        for _ in range(self.random.randint(0, 3)):
            upstream.today += self.chance(0.5)
            kind, row_id = (
                choice(["insert", "update", "update", "silent", "delete", "delete"]),
                choice(list(upstream.rows)),
            )
            if kind == "insert":
                upstream.put(len(upstream.rows), flaw=choice(FLAWS), day=upstream.today - choice([0, 0, 0, 2]))
            elif kind == "update":
                upstream.put(row_id, flaw=choice(FLAWS))
            elif kind == "silent":
                upstream.put(row_id, flaw=choice(FLAWS), day=upstream.rows[row_id].day)
            else:
                upstream.put(row_id, gone=True)

    def _load(self, kind):
        setup, run, offered = self.setup, self.new_run(), self.upstream.offered(self.setup)
        self._write(offered)
        self.log += [f"run {run}: {kind}, deletes {self.deletes}, {setup}", f"    {offered}"]
        package = self.model.extract(setup, kind, run, offered, feeds=False)
        if kind == "run" and package.cursor.last != FIRST:
            self._add_repairs(package, offered)
        outcome, keys = self.model.load(package), {row.id for row in offered}
        if package.replaces and kind != "replay" and package.rejected:
            outcome = self._with_deletes(outcome, keys, "remove", may_empty=bool(package.passed))
        elif kind == "run" and self.deletes:
            outcome = self._with_deletes(outcome, keys, self.deletes)
        if kind == "run" and setup.mode == "replace" and self._mirrors_already(package, outcome):
            extracted, loaded, rejected, _ = outcome.counts
            outcome = Outcome(replace(outcome.after, rows=self.model.rows), Counts(extracted, 0, rejected, loaded))
        self.run_stages(run, outcome, **({} if kind == "run" else {"trigger": kind}))

    def _add_repairs(self, package, offered):
        """The rows that the cursor has passed, and that neither the table nor the quarantine has."""
        known = package.passed + package.rejected + [each.row for each in self.model.open_rows(self.setup)]
        known = {row.version for row in known + self.model.rows}
        for place, row in enumerate(offered, len(offered)):
            if row not in known:
                rows = package.rejected if self.model.refuses(self.setup, row) else package.passed
                rows.append(Arrived(row, package.run, place, "run"))

    def _mirrors_already(self, package, outcome):
        return not outcome.error and sorted(package.versions) == sorted(row.version for row in self.model.rows)

    def _with_deletes(self, outcome, keys, action, may_empty=False):
        present = {row.version.id for row in self.model.rows if row not in self.model.marked}
        if present and not (present & keys or may_empty):  # the source looks emptied
            return Outcome(self.model, error="AssertionFailedError")
        after = outcome.after
        gone = {row for row in after.rows if row.version.id not in keys}
        if action == "mark":
            after.marked = gone
        else:
            after.rows = [row for row in after.rows if row not in gone and row not in self.model.marked]
        for each in after.open_rows(self.setup):
            if each.row.version.id not in keys:
                each.state = "superseded"
        return outcome

    def _write(self, offered):
        hints = ['cursor = "day"'] if self.setup.cursor else []
        if self.setup.lag:
            hints.append("lag = 1")
        if self.deletes:
            hints.append(f'deletes = "{self.deletes}"')
        config = CONFIG.format(hints=", ".join(hints), worst=self.setup.worst)
        self.shop.uses("dlt.sources.sql_database:sql_database", config=config)
        with closing(sqlite3.connect(self.shop.root / "upstream.db")) as database, database:
            database.execute("create table if not exists orders (id int primary key, v int, day int, flaw int)")
            database.execute("delete from orders")
            rows = [(row.id, row.v, row.day, row.flaw) for row in offered]
            database.executemany("insert into orders values (?, ?, ?, ?)", rows)
