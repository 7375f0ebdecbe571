"""The commands on what a source declares: `checks suggest`, `contract export` and `contract diff`."""

from itertools import groupby
from typing import Any

import click

from dlt_ops_provider.cli.terminal import (
    json_option,
    open_project,
    open_source,
    print_document,
    print_json,
    print_styled,
    resources_option,
    source_option,
)


@click.group()
def checks() -> None:
    """Find a source's first checks."""


@checks.command()
@source_option
@resources_option
@click.option("--limit", type=click.IntRange(min=1), default=100_000, show_default=True, help="Rows of each resource.")
def suggest(name: str, resources: tuple[str, ...], limit: int) -> None:
    """Sample a source, and print checks to paste into config.toml. Nothing is written."""
    from dlt_ops_provider.operations.suggest import suggest_checks

    print_document(suggest_checks(open_project(), name, resources, limit) + "\n")


@click.group()
def contract() -> None:
    """Export a source's data contract, or compare all of them with a git revision."""


@contract.command()
@source_option
@json_option
def export(name: str, as_json: bool) -> None:
    """Print a source's models and assertions as ODCS. Without a model, the columns come from the loaded schema."""
    from dlt_ops_provider.contracts.export import to_yaml
    from dlt_ops_provider.operations.contracts import export_contract

    document = export_contract(open_source(name))
    if as_json:
        print_json(document)
    else:
        print_document(to_yaml(document))


@contract.command()
@click.option("--base", required=True, metavar="GIT_REF", help="The branch, tag or commit to compare with.")
@click.option(
    "--mode",
    type=click.Choice(["backward", "forward", "full"]),
    default="forward",
    show_default=True,
    help="forward: existing consumers keep working. backward: new readers can read old data. full: both.",
)
@json_option
def diff(base: str, mode: Any, as_json: bool) -> None:
    """List the changes to models, assertions and contracts since a revision. Exits 1 on a breaking one."""
    from dlt_ops_provider.operations import contracts

    found = contracts.diff(open_project(), base)
    breaking = sum(change.breaks(mode) for change in found.changes)
    if as_json:
        changes = [
            {"source": each.source, "table": each.table, "change": each.description, "breaking": each.breaks(mode)}
            for each in found.changes
        ]
        print_json({"base": base, "mode": mode, "ok": not breaking, "changes": changes, "notes": found.notes})
    else:
        for (source, table), group in groupby(found.changes, lambda each: (each.source, each.table)):
            print_styled(f"{source}.{table}", bold=True)
            for each in group:
                mark, colour = ("✗ breaking", "red") if each.breaks(mode) else ("✓ allowed ", None)
                print_styled(f"  {mark}  {each.description}", fg=colour)
        for note in found.notes:
            print_styled(f"⚠ {note}", fg="yellow")
        summary = f"{breaking} breaking of {len(found.changes)} change(s) since {base}, in {mode} mode"
        print_styled(f"{'✗' if breaking else '✓'} {summary}", fg="red" if breaking else "green")
    if breaking:
        click.get_current_context().exit(1)
