"""The commands that load: `pipeline run` and `pipeline backfill`."""

import sys
import time
from collections import Counter
from datetime import timedelta

import click

from dlt_ops_provider.cli.terminal import (
    Terminal,
    dataset_option,
    duration,
    json_option,
    open_source,
    print_json,
    print_styled,
    repeat_in_child,
    resources_option,
    yes_option,
)
from dlt_ops_provider.environment import EnvironmentBuildError
from dlt_ops_provider.project.window import Window
from dlt_ops_provider.stages.failure import failed
from dlt_ops_provider.stages.record import Run


@click.command()
@click.option("-s", "--source", "name", required=True, help="The source's name.")
@resources_option
@dataset_option
@click.option("--full-refresh", is_flag=True, help="Read from the start, and swap the rows once they pass the gate.")
@click.option("--dry-run", is_flag=True, help="Extract and gate, but write nothing to the destination.")
@click.option(
    "--limit", type=click.IntRange(min=1), help="With --dry-run, take at most this many rows of each resource."
)
@yes_option
@json_option
def run(
    name: str,
    resources: tuple[str, ...],
    dataset: str | None,
    full_refresh: bool,
    dry_run: bool,
    limit: int | None,
    yes: bool,
    as_json: bool,
) -> None:
    """Run a source through the same stages as its DAG."""
    if limit and not dry_run:
        raise click.UsageError("--limit needs --dry-run, as a cursor could pass the rows that it leaves out")

    request = Run(source=name, trigger="cli", resources=resources, dataset=dataset, dry=dry_run, limit=limit)
    if full_refresh:
        request = request.replace(trigger="refresh")
    try:
        repeat_in_child(name)
    except EnvironmentBuildError as error:
        from dlt_ops_provider.stages.runner import end_run

        end_run(open_source(name), failed(request, "preflight", error))
        raise

    terminal = Terminal(quiet=as_json)
    ctx = open_source(name, terminal)

    from dlt_ops_provider.stages.runner import run_stages

    source = ctx.source
    if not source.problems:
        click.echo(f"{name} → {source.destination}, dataset {dataset or source.dataset}", err=as_json)
        if not (yes or dry_run) and sys.stdin.isatty():
            question = "Replace the rows of its tables with all that the source has now?" if full_refresh else "Run it?"
            click.confirm(question, default=not full_refresh, abort=True, err=True)
    began = time.monotonic()
    with terminal.working():
        done = run_stages(ctx, request)
    if as_json:
        shown = {
            "source",
            "run_id",
            "dataset",
            "load_id",
            "rows_by_resource",
            "rejected",
            "skipped",
            "deleted",
            "landed",
        }
        print_json({**done.model_dump(mode="json", include=shown), "rows": done.rows})
    elif dry_run:
        if limit:
            click.echo(f"  At most {limit:,} row(s) of each resource were taken. Checks on a whole load did not run.")
        if done.verifies:
            click.echo("  The after-load checks did not run, as nothing was loaded.")
        print_styled(
            f"✓ Dry run: {done.rows:,} row(s) would load and {done.rejected:,} would be quarantined", fg="green"
        )
    else:
        others = f", {done.rejected:,} quarantined to _dlt_rejected" if done.rejected else ""
        others += f", {done.skipped:,} skipped" if done.skipped else ""
        others += f", {done.deleted:,} deleted" if done.deleted else ""
        seconds = time.monotonic() - began
        print_styled(f"✓ {done.rows:,} row(s) loaded{others} in {seconds:.1f} s (run {done.run_id[:12]})", fg="green")


@click.command()
@click.argument("argument", metavar="[SOURCE]", required=False)
@click.option("-s", "--source", "option", help="The source's name, in the place of SOURCE.")
@click.option("--from", "start", required=True, help="The start: an ISO time, or a date in the source's time zone.")
@click.option("--to", "end", required=True, help="The end, which is not included.")
@click.option("--chunk", required=True, callback=duration, help="How much each run loads: 30m, 12h, 7d.")
@resources_option
@dataset_option
@json_option
def backfill(
    argument: str | None,
    option: str | None,
    start: str,
    end: str,
    chunk: timedelta,
    resources: tuple[str, ...],
    dataset: str | None,
    as_json: bool,
) -> None:
    """Load a stretch of history in chunks. Repeat the command to redo only the chunks that did not finish."""
    name = argument or option
    if not name or (argument and option):
        raise click.UsageError("name the source once, as in -s shop")
    repeat_in_child(name)

    terminal = Terminal(quiet=True)
    ctx = open_source(name, terminal)

    from dlt_ops_provider.operations.backfill import Backfill

    plan = Backfill(ctx, Window.between(start, end, ctx.source.zone), chunk, resources, dataset)
    report = []
    with terminal.working():
        for number, done in enumerate(plan.run(), 1):
            counts, error = {}, None
            if done.error:
                error = f"{type(done.error).__name__}: {done.error}"
                status, detail = "failed", error
            elif not done.run:
                status, detail = "skipped", "done before"
            elif done.loaded_before:
                status, detail = "verified", "loaded before"
            else:
                counts = {"rows": done.run.rows, "rejected": done.run.rejected, "skipped": done.run.skipped}
                status, detail = "completed", f"{done.run.rows:,} row(s), {done.run.rejected:,} quarantined"
                if done.run.skipped:
                    detail += f", {done.run.skipped:,} there already"
            report.append({**done.window.model_dump(mode="json"), "status": status, **counts, "error": error})
            if not as_json:
                print(f"  {number}/{len(plan.windows)}  {done.window}  {status}: {detail}", flush=True)
    totals = Counter(entry["status"] for entry in report)
    if as_json:
        print_json({"backfill_id": plan.id, "chunks": report})
    else:
        summary = ", ".join(f"{count} {status}" for status, count in totals.items())
        mark, colour, advice = ("✗", "red", "; repeat the command to retry") if totals["failed"] else ("✓", "green", "")
        print_styled(f"{mark} Backfill {plan.id}: {summary}{advice}", fg=colour)
    if totals["failed"]:
        click.get_current_context().exit(1)
