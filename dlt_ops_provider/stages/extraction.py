"""A source, wired to its checks and to a package, and the reading of its rows."""

import hashlib
import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import dlt
from dlt.common.configuration.container import Container
from dlt.extract import DltSource

from dlt_ops_provider.checks.plan import Plan
from dlt_ops_provider.checks.sensitive import Sensitive
from dlt_ops_provider.destinations.target import Target
from dlt_ops_provider.dlt_bridge.incremental import resource_states
from dlt_ops_provider.dlt_bridge.packages import capabilities_of, with_load_id
from dlt_ops_provider.dlt_bridge.resources import parent_chain
from dlt_ops_provider.errors import ConfigError
from dlt_ops_provider.process.scratch import scratch
from dlt_ops_provider.project.redaction import redact
from dlt_ops_provider.rows.normalize.renames import SensitiveSearch
from dlt_ops_provider.rows.package.package import Package
from dlt_ops_provider.rows.pipe.checkpoints import Checkpoints
from dlt_ops_provider.rows.pipe.isolation import Isolation
from dlt_ops_provider.rows.pipe.step import RowStep
from dlt_ops_provider.rows.pipe.stream import source_error, stream
from dlt_ops_provider.rows.pipe.wiring import limit_rows, wire
from dlt_ops_provider.rows.quarantine.replay import Replay, row_by_row
from dlt_ops_provider.rows.shares.sharing import Sharing
from dlt_ops_provider.sources.context import SourceContext
from dlt_ops_provider.stages.ownership import own_tables, refuse_taken
from dlt_ops_provider.stages.personal.protection import Protection
from dlt_ops_provider.stages.plan import RunPlan, plan_run
from dlt_ops_provider.stages.record import Run
from dlt_ops_provider.stages.restore import Restored, restore
from dlt_ops_provider.stages.source import checked_source
from dlt_ops_provider.stages.stage import refuse_if_upgraded
from dlt_ops_provider.store.state import FORMAT, SourceState

log = logging.getLogger(__name__)


@contextmanager
def opened(ctx: SourceContext, run: Run) -> Iterator["Extraction"]:
    """An extraction that starts where the destination's cursor stands."""
    refuse_if_upgraded(run)
    with (
        ctx.open_target(run.dataset) as target,
        scratch() as folder,
        scratch() as spill,
        capabilities_of(target.pipeline),
    ):
        source, declared = checked_source(ctx, run)
        with ctx.reader.opened:  # reading closes it sooner, but a split may read nothing
            restored = restore(ctx, run, source, target, declared.plan.needing_history, spill)
            replay = _replay(ctx, source, target, restored) if run.is_replay else None
            plan = plan_run(ctx.source, run, source, target, restored.schema)
            _refuse_unsafe_tables(ctx, run, source, target, restored, plan)
            protection = Protection(ctx, source, target, restored)
            yield Extraction(ctx, run, source, target, restored, plan, declared.plan, replay, folder, protection)


def _replay(ctx: SourceContext, source: DltSource, target: Target, restored: Restored) -> Replay:
    if not restored.candidates:
        raise ConfigError(f"source {ctx.name!r} has never run, so it has no rows in quarantine")
    return Replay(
        source, restored.candidates, target, restored.covered, SourceState.read(restored.source_state).deleted_by
    )


def _refuse_unsafe_tables(
    ctx: SourceContext, run: Run, source: DltSource, target: Target, restored: Restored, plan: RunPlan
) -> None:
    """Before any row is read. Load asks again under the lock, and about the tables that rows have chosen."""
    target.refuse_unsafe(each.declared for each in plan.tables.values())
    own = own_tables(restored.schema, restored.source_state)
    first = {
        each.load.table: run.is_refresh or each.mode.deletes == "table"
        for each in plan.tables.values()
        if each.load.table not in own and (restored.live(each.load.table) or not target.adapter)
    }
    if first:
        with target.connected():
            refuse_taken(target, ctx.source, source.schema.name, first)


class Extraction:
    """A source with our step in each of its pipes, and the package that those write."""

    def __init__(
        self,
        ctx: SourceContext,
        run: Run,
        source: DltSource,
        target: Target,
        restored: Restored,
        plan: RunPlan,
        checks: Plan,
        replay: Replay | None,
        folder: Path,
        protection: Protection,
    ) -> None:
        self.protection, ctx.reader.hashing = protection, protection.hashing
        self.ctx, self.run, self.source, self.target = ctx, run, source, target
        self.restored, self.plan, self.replay = restored, plan, replay
        self.sensitive = Sensitive.of(ctx.project, ctx.source)
        self.checks = checks
        if replay:
            self.checks = row_by_row(checks, [each.name for each in source.resources.extracted if replay.reaches(each)])
        column = ctx.project.settings.load_timestamp_column
        stamp = (column, run.started_at) if column else None
        self.package = Package(ctx.source, run.run_id, folder, target, restored.live, ctx.host.progress, stamp)
        self._checkpoints = Checkpoints(
            loading=list(source.selected_resources.values()), is_window=bool(run.window), is_refresh=run.is_refresh
        )
        self.pipes = sorted([each.name for each in parent_chain(resource)] for resource in source.resources.extracted)
        self.steps = wire(
            ctx.project,
            source,
            self.checks,
            self.package,
            plan.bounds,
            plan.ranges,
            protection.hashing,
            protection.erased,
        )
        search = SensitiveSearch(ctx.project, ctx.source, restored.schema)
        for step in self.steps:
            step.processor.search = search
        if not (replay or run.compares == "report"):
            protection.guard(self.steps)
        if run.limit:
            ctx.reader.is_full = limit_rows(source, self.steps, run.limit)
        if replay:
            replay.feed(list(self.steps), lambda name, row: ctx.reader.exclusions[name].without(row))
        self._hides_rows = target.hides_rows = bool(self.sensitive)
        is_ordinary = not (run.window or run.is_replay or run.compares == "report")
        self.isolates = ctx.source.settings.isolate_resources and is_ordinary
        stored = restored.schema.clone() if restored.schema and self.isolates else None
        self.isolation = Isolation(self.steps, self.checks, plan.owners, stored, restored.source_state)
        self.interruptions: dict[str, str] = {}
        """By resource, what it has raised after a checkpoint."""

    def read(self, sharing: Sharing) -> bool:
        """Read this task's rows into the package. False if they were past a limit, which ends the extract."""
        ctx, isolation = self.ctx, self.isolation
        ctx.reader.sharing, running = sharing, {}
        for step, hook in self.steps.items():
            if sharing.runs(step.resource.name):
                running[step] = hook
        for resource in self.source.resources.extracted:
            if not sharing.runs(resource.name):
                resource.selected = False

        def after_rows(step: RowStep) -> None:
            if sharing.is_last:
                ctx.reader.finish(step)
            if sharing.has_all_rows(step.resource.name):
                self.protection.finish(step)

        def after_all() -> None:
            sharing.finish()
            if sharing.is_last:
                self.save_resources(running)
                self._save_source()

        if self.run.window:
            self._detach_from_state()
        with ctx.reader.opened, Container().injectable_context(self._checkpoints), with_load_id(sharing.load_id):
            is_whole = stream(
                self.target.pipeline,
                self.source,
                running,
                self.package,
                after_rows,
                after_all,
                ctx.project.root,
                hides_rows=self._hides_rows,
                on_error=isolation.on_error if self.isolates else None,
            )
        self.package.quarantine.close()
        isolation.isolate([])
        return is_whole

    def step_of(self, resource: str) -> RowStep:
        return next(step for step in self.steps if step.resource.name == resource)

    def basis(self, load_id: str) -> str:
        """A digest of the config and the stored state that rows are checked against. All tasks must have the same."""
        checks = {name: [(each.key, each.params) for each in found] for name, found in self.checks.resources.items()}
        settings, restored = self.ctx.project.sections[self.ctx.name], self.restored
        keys = {each.key.fingerprint for each in self.protection.hashing.values() if each}
        found = load_id, keys, settings, checks, restored.schema_hash, restored.removals.count
        return hashlib.sha256(repr(found).encode()).hexdigest()

    def save_resources(self, steps: Collection[RowStep]) -> None:
        """Called inside dlt's extract, after the last row."""
        for resource, pages, error in self._checkpoints.interruptions:
            doing = f"resource {resource!r} failed after a checkpoint of {pages:,} page(s)"
            blamed = source_error(doing, error, self.ctx.project.root, hides_rows=self._hides_rows)
            log.warning("%s", redact(f"{blamed}\n{blamed.trace}".rstrip()))
            self.interruptions[resource] = redact(str(blamed))[:1000]
        for step in steps:
            if step.resource.name in self.ctx.reader.paged:
                step.hold_cursor_back(self.run.started_at.replace(microsecond=0))
            if not step.is_stopped:
                step.save_state(is_whole=not self._is_cut_short(step))

    def _save_source(self) -> None:
        lacking = {step.resource.name for step in self.steps if step.processor.rejected or self._is_cut_short(step)}
        with SourceState.edit(dlt.current.source_state()) as state:
            state.format, state.run_id = FORMAT, self.run.run_id
            for step in self.steps:
                if step.processor.markers:
                    state.deleted_by |= dict.fromkeys(step.processor.tables, self.package.load_id)
            if not (self.run.window or self.run.is_replay):
                chains = {step.resource.name: parent_chain(step.resource) for step in self.steps}
                incomplete = [name for name, chain in chains.items() if any(each.name in lacking for each in chain)]
                held_back = [step.resource.name for step in self.steps if step.cursor and step.cursor.is_held_back]
                self.plan.note_cursors(state, incomplete, held_back)

    def _is_cut_short(self, step: RowStep) -> bool:
        return step.resource.name in self.interruptions or bool(step.resource.limit)

    def _detach_from_state(self) -> None:
        """A window neither reads the live cursors nor stores any state, which would rewind them."""
        self.target.pipeline.config.restore_from_destination = False
        with self.target.pipeline.managed_state() as state:
            for resource in resource_states(state, self.source.name).values():
                resource.pop("incremental", None)
