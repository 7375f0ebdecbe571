"""Histories of a source that is written in Python."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import pytest

from dlt_ops_provider.errors import OwnershipError, StaleRunError
from dlt_ops_provider.project.window import Window
from dlt_ops_provider.stages import extract, gate, ledger, load, outcome, preflight, verify
from dlt_ops_provider.stages.record import Run
from dlt_ops_provider.testing.faults import dying_before_commit
from dlt_ops_provider.testing.forms import FORMS
from dlt_ops_provider.testing.histories import project
from dlt_ops_provider.testing.histories.explore import History
from dlt_ops_provider.testing.histories.model import Counts, Outcome, Package, Tables
from dlt_ops_provider.testing.histories.upstream import FAR, STOCK, Kind, Setup, Upstream, Version

FLAWS = (0, 0, 1, 1, 2)
UNTIL_LOAD = (preflight.preflight, extract.extract, gate.gate)


@dataclass
class Request:
    """A run for which the project is ready."""

    package: Package
    record: dict[str, Any]
    """The fields of its `Run`."""
    has_stock: bool
    """Whether it loads the second resource's own table."""


class CodeHistory(History):
    model: Tables
    predecessors: tuple[str | None, ...] = (*[None] * 9, "plain", "namesake", "ours")
    """What has loaded the first rows: plain dlt, plain dlt with a schema of the source's name, or another source."""
    erasures = 0.0
    """The weight of that step."""

    def begin(self) -> None:
        self.upstream, self.model, self.setup = Upstream(), Tables(), self._draw_setup()
        self.tally[self.setup.mode] += 1
        for number in range(self.random.randint(3, 4)):
            self.upstream.today += number % 2
            self.upstream.put(number, flaw=self.random.choice(FLAWS))
        if predecessor := self.random.choice(self.predecessors):
            is_plain = self.setup.suits_plain_dlt and self.setup.mode not in self.shop.warehouse.beyond_dlt
            self._adopt(predecessor if is_plain else "ours")
        else:
            self._run(self._request("run"))

    def choices(self) -> dict[Callable[[], None], float]:
        setup, open_rows = self.setup, [each.row.version for each in self.model.open_rows(self.setup)]
        drifts = {row.drift for row in self.upstream.versions.values() if row.drift} - self.model.drifts
        # Whether a run that fails gets as far as to find a change is not promised, so accept only what is quarantined.
        are_waiting = bool(drifts) and drifts <= {row.drift for row in open_rows if not row.flaw}
        return {
            self.run: 4,
            self.run_one_resource: 0.7,
            self.change_the_resource: 1.5,
            self.backfill: 4 if setup.takes_windows else 0.3 * bool(setup.cursor),
            self.replay: 3 * bool(open_rows),
            self.refresh: 0.7,
            self.overlap: 2.5,
            self.accept: 5 * (are_waiting and not setup.evolves),
            self.fail: 0.4,
            self.erase: self.erasures * (len(self._erasable()) > 1),
        }

    def run(self) -> None:
        self._run(self._next("run"))

    def backfill(self) -> None:
        self._run(self._next("backfill"))

    def replay(self) -> None:
        self._run(self._next("replay"))

    def refresh(self) -> None:
        self._run(self._next("refresh"))

    def run_one_resource(self) -> None:
        self._edit()
        self._run(self._request("run", self.random.choice([self.setup.name, "stock"])))

    def change_the_resource(self) -> None:
        setup, change = self.setup, self.random.choice(["name", "key", "cursor", "mode", "mode"])
        if change == "name":
            self.setup = replace(setup, name=f"{setup.name}x")
        elif change == "key":
            self.setup = replace(setup, key="code" if setup.key == "id" else "id")
        elif change == "cursor" and setup.cursor and setup.mode != "scope":
            self.setup = replace(setup, cursor="v" if setup.cursor == "day" else "day")
        elif change == "mode" and (modes := list(filter(self._may_become, self._modes()))):
            self.setup = replace(setup, mode=self.random.choice(modes))
        self.tally[f"changes of {change}"] += self.setup != setup
        self.run()

    def overlap(self) -> None:
        """One run gets as far as its load, another lands wholly, and then the first loads."""
        first = self._next(self._draw_kind())
        run = Run(source="shop", run_id=self.run_ids[first.package.run], **first.record)
        if first.package.error:
            self._run(first)
            return
        self.log.append("which waits after its gate")
        run = self.shop.advance(*UNTIL_LOAD, run=run)
        self._run(self._next(self._draw_kind()))
        self.log.append(f"run {first.package.run} loads")
        stages = (load.load, verify.verify, outcome.outcome, ledger.ledger)
        self.expect(first.package.run, self._outcome(first), lambda: self.shop.advance(*stages, run=run))

    def accept(self) -> None:
        self.log.append("accept")
        assert self.shop.cli("schema", "accept", "-s", "shop", "-y").exit_code == 0
        self.model.drifts |= {row.drift for row in self.upstream.versions.values() if row.drift}
        self.compare()

    def erase(self) -> None:
        """At times a first try dies, and at times a run has read its rows before, and comes to load afterwards."""
        request = self._next("run") if self.chance(0.3) else None
        waiting = self.shop.advance(*UNTIL_LOAD) if request and not request.package.error else None
        row_id = self.random.choice(self._erasable())
        key = f"id={row_id}" if self.setup.key == "id" else f"code=c{row_id}"
        command = ("pipeline", "erase", "-s", "shop", "-r", self.setup.name, "--key", key, "-y")
        self.log.append(f"erase {key}" + (", while that run waits after its gate" if waiting else ""))
        if self.chance(0.3):
            with dying_before_commit():
                assert self.shop.cli(*command).exit_code == 1
            self.compare()
        result = self.shop.cli(*command)
        assert result.exit_code == 0, result.output
        self.tally["histories with an erasure"] += not self.model.erased
        self.model.erase(row_id)
        if waiting:
            with pytest.raises(StaleRunError):
                self.shop.advance(load.load, run=waiting)
        self.compare()

    def fail(self) -> None:
        """The source raises after its last row, or the run is given up after one of its first stages."""
        request, stages = self._next("run"), self.random.randrange(4)
        if request.package.error:
            self._run(request)
        elif stages:
            self.log.append(f"which is given up after {stages} stage(s)")
            self.shop.advance(ledger.ledger, run=self.shop.advance(*UNTIL_LOAD[:stages]))
            self.compare()
        else:
            self.log.append("whose source raises")
            self.shop.feed(*project.items(self.setup, self.upstream.offered(self.setup)), RuntimeError("down"))
            request.package.error = "SourceError"
            self._run(request)

    def found(self) -> dict[str, Any]:
        return project.read(self.shop.warehouse, self.select, self.setup)

    def wanted(self) -> dict[str, Any]:
        def described(rows: list[Version]) -> list[tuple[Any, ...]]:
            return [project.described(self.setup, row) for row in sorted(rows)]

        model = self.model
        return {
            "rows": described([row.version for row in model.rows]),
            "retired": described(model.retired),
            "notes": sorted(model.notes),
            "drifts": model.drifts,
            "stock": model.stock,
            "quarantine": model.rejected_rows(),
        }

    def _erasable(self) -> list[int]:
        """Under a name that the table has been loaded by."""
        if self.setup.name not in self.model.names:
            return []
        return sorted({row.version.id for row in self.model.rows} - {STOCK.id})

    def _modes(self) -> list[str]:
        warehouse = self.shop.warehouse
        offered = project.MODES if warehouse.merges else ("append", "keyless", "replace")
        return [mode for mode in offered if mode not in warehouse.lacks]

    def _may_become(self, mode: str) -> bool:
        setup = self.setup
        if mode in ("append", "keyless") and (not setup.cursor or self.upstream.has_ties):
            return False
        return "scd2" not in (mode, setup.mode) and not setup.shared and not (mode == "scope" and setup.cursor == "v")

    def _draw_setup(self) -> Setup:
        choice, modes = self.random.choice, self._modes()
        mode = choice([*modes, "merge", "merge"] if "merge" in modes else modes)
        merge = "merge" if self.shop.warehouse.merges else None
        cursor = "day" if mode in ("append", "keyless") or self.chance(0.8) else None
        return Setup(
            mode=mode,
            cursor=cursor,
            spelling=choice(list(project.SPELLINGS)),
            lag=self.chance(0.4),
            form=choice(["rows", "list", *FORMS]),
            notes=choice([None, None, merge, merge, "append" if cursor else merge]),
            shared=mode in ("replace", "scd2") and not cursor and self.chance(0.5),
            evolves=self.chance(0.5),
            isolates=self.chance(0.5),
            sorts=self.chance(0.3),
        )

    def _draw_kind(self) -> Kind:
        kinds: dict[Kind, bool] = {
            "backfill": self.setup.takes_windows,
            "replay": bool(self.model.open_rows(self.setup)),
        }
        return self.random.choice(["run", *(kind for kind, is_possible in kinds.items() if is_possible)])

    def _edit(self) -> None:
        """Change some rows upstream, each on the same day as the one before it or on the next."""
        upstream, setup, choice = self.upstream, self.setup, self.random.choice
        for _ in range(self.random.randint(1, 3)):
            kind = choice(["insert", "insert", "update", "update", "update", "delete"])
            upstream.today += self.chance(0.5) or (setup.appends and kind != "insert")
            flaw, drift = choice(FLAWS), choice([*[None] * 6, *self._drifts()])
            row_id = choice([row.id for row in upstream.rows.values() if row.day != FAR])
            if kind == "insert":
                days = [upstream.today + offset for offset in (0, 0, 0, -1, -3)]
                if setup.spelling != "digits":
                    days.append(FAR)
                upstream.put(len(upstream.rows), flaw=flaw, drift=drift, day=choice(days))
            elif kind == "update":
                upstream.put(row_id, flaw=flaw, drift=drift)
            else:
                upstream.put(row_id, gone=True)

    def _drifts(self) -> list[str]:
        """In a table or a data frame, a new field is null in the other rows, and so may become known unseen.

        There a fraction makes floats of the others too, which scd2 takes for new versions.
        """
        setup = self.setup
        takes_fraction = self.shop.warehouse.retypes and (setup.has_children or setup.mode != "scd2")
        offered = {"field": setup.has_children, "fraction": takes_fraction}
        return [drift for drift, is_offered in offered.items() if is_offered and self.model.rows]

    def _offered(self, kind: Kind) -> list[Version]:
        """To a merge, a source may give past versions too, anywhere; and in a window, a row as it was then.

        Not under scd2, which takes whatever it reads for the present.
        """
        offered, past = self.upstream.offered(self.setup), self.upstream.past()
        if self.setup.merges and self.setup.mode != "scd2" and self.chance(0.9 if kind == "backfill" else 0.3):
            for row in self.random.sample(past, min(len(past), 4)):
                offered.insert(self.random.randint(0, len(offered)), row)
                self.tally["past versions"] += 1
        return offered

    def _draw_window(self, offered: list[Version]) -> range:
        """Often the day of a version that is older than the table's."""
        loaded = {row.version.id: row.version.day for row in self.model.rows}
        past = [row.day for row in offered if row.day < loaded.get(row.id, row.day)]
        if past and self.chance(0.8):
            day = self.random.choice(past)
            return range(day, day + 1)
        start = self.random.randint(-3, self.upstream.today)
        return range(start, self.random.randint(max(start, 0) + 1, self.upstream.today + 1))

    def _next(self, kind: Kind) -> Request:
        """First the rows change upstream, and at times the check."""
        if kind == "replay":
            self.setup = replace(self.setup, worst=self.random.choice([2, 2, 1, 1, 0]))
            return self._request(kind)
        if self.chance(0.5):
            policy = "fail" if self.chance(0.15) else "quarantine"
            self.setup = replace(self.setup, worst=self.random.choice([0, 0, 1, 2]), policy=policy)
        self._edit()
        return self._request(kind)

    def _request(self, kind: Kind, resource: str | None = None) -> Request:
        setup, run, offered, window = self.setup, self.new_run(), self._offered(kind), None
        record: dict[str, Any] = {"resources": (resource,)} if resource else {} if kind == "run" else {"trigger": kind}
        if kind == "backfill":
            window = self._draw_window(offered)
            record["window"] = Window(start=project.moment(window.start), end=project.moment(window.stop))
        project.write(self.shop, setup, run)
        self.shop.feed(*project.items(setup, offered))
        self.log += [f"run {run}: {kind} {resource or window or ''} {setup}", f"    {offered}"]
        feeds = bool(setup.notes and (setup.cursor or not resource))
        package = self.model.extract(setup, kind, run, offered, feeds=feeds, window=window)
        if resource == "stock" and not setup.shared:
            package = Package(replace(setup, name="stock", mode="append", cursor=None), kind, run, False, package.base)
        return Request(package, record, kind in ("run", "refresh") and not setup.shared and resource != setup.name)

    def _outcome(self, request: Request) -> Outcome:
        package, result = request.package, self.model.load(request.package)
        if package.error and request.has_stock and package.setup.isolates:
            runs, windows = self.model.commits
            result = Outcome(replace(self.model, commits=(runs + 1, windows)), Counts(), "IsolatedError")
        if result.counts and request.has_stock:
            return Outcome(replace(result.after, stock=package.run), result.counts.plus(1), result.error)
        return result

    def _run(self, request: Request) -> None:
        package = request.package
        self.run_stages(package.run, self._outcome(request), **request.record)
        if package.setup.cursor and package.kind in ("run", "refresh"):
            found, wanted = project.start_given(self.shop, package.setup), package.cursor.start(package.setup)
            assert found == wanted, f"the source was told to read from {found}, and not {wanted}"

    def _adopt(self, predecessor: str) -> None:
        """The predecessor loads every row, flawed or not. Until an adoption has committed, a run is refused."""
        shop, setup, lenient, run = self.shop, self.setup, replace(self.setup, worst=2), self.new_run()
        name, offered = "shop" if predecessor == "namesake" else "former", self.upstream.offered(setup)
        self.log += [f"adopt from {predecessor}: {setup}", f"    {offered}"]
        self.tally[f"adoptions from {predecessor}"] += 1
        project.write(shop, lenient, run, name)
        shop.feed(*project.items(setup, offered), name=name)
        self.model = self.model.load(self.model.extract(lenient, "run", run, offered, feeds=bool(setup.notes))).after
        self.model.stock = None if setup.shared else run
        if predecessor == "ours":
            shop.run(name=name)
        else:
            shop.run_plain_dlt(shop.function(name))
            for cursor in self.model.cursors.values():
                if setup.mode == "scope":  # dlt remembers the rows at its last value under a merge key too
                    cursor.follow(replace(lenient, mode="merge"), offered, moves=True)
                cursor.forget_versions()

        project.write(shop, setup, run)
        pipeline = "former_pipeline" if predecessor == "ours" else "nightly"
        command = ("pipeline", "adopt", "-s", "shop", "--from", pipeline, "-y")
        if self.chance(0.5):
            with dying_before_commit():
                assert "died before the commit" in shop.cli(*command).output
            with pytest.raises(OwnershipError):
                shop.run()
        result = shop.cli(*command)
        assert result.exit_code == 0, result.output
        self.compare()
