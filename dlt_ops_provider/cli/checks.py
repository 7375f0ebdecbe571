"""`checks suggest`"""

import click

from dlt_ops_provider.cli.terminal import open_project, source_option


@click.group()
def checks() -> None:
    """Find a source's first checks."""


@checks.command()
@source_option
@click.option("-r", "--resource", "resources", multiple=True, help="Only this resource; may be repeated.")
@click.option("--limit", type=click.IntRange(min=1), default=100_000, show_default=True, help="Rows of each resource.")
def suggest(name: str, resources: tuple[str, ...], limit: int) -> None:
    """Sample a source, and print checks to paste into config.toml. Nothing is written."""
    from dlt_ops_provider.operations.suggest import suggest_checks

    click.echo(suggest_checks(open_project(), name, resources, limit))
