"""The commands that find mistakes: `pipeline validate` and `plugins doctor`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from dlt_ops_provider.cli.terminal import json_option, open_project, print_json, print_styled, print_table
from dlt_ops_provider.errors import ConfigError
from dlt_ops_provider.project import Project
from dlt_ops_provider.project.discovery import is_project

if TYPE_CHECKING:
    from dlt_ops_provider.rules.engine import Report

_COLOURS = {"✓": "green", "⚠": "yellow", "✗": "red"}


@click.command()
@click.option("--strict", is_flag=True, help="Fail on warnings too.")
@click.option("--show-resolved-rules", is_flag=True, help="List the rules and whether each is on, without running any.")
@json_option
def validate(strict: bool, show_resolved_rules: bool, as_json: bool) -> None:
    """Check the project against the rules. Needs no credentials, and exits 1 on an error."""
    from dlt_ops_provider.rules import engine

    project = open_project()
    if show_resolved_rules:
        is_valid = _show_rules(project, as_json)
    else:
        report = engine.validate(project, strict=strict)
        is_valid = not report.errors
        if as_json:
            print_json(report.as_json())
        else:
            print_report(report, "Validating sources")
    if not is_valid:
        click.get_current_context().exit(1)


def print_report(report: "Report", title: str) -> None:
    print_styled(f"{title}\n", bold=True)
    for line in report.lines():
        print_styled(line, fg=_COLOURS.get(line[0]))


def _show_rules(project: Project, as_json: bool) -> bool:
    """Returns whether the list can be trusted: no plugin is broken, and no switch is misspelt."""
    from dlt_ops_provider.plugins import Registry
    from dlt_ops_provider.rules.catalog import Catalog

    catalog = Catalog.load(Registry(project.settings.plugins))
    states = catalog.states(project)
    if as_json:
        print_json([{"rule": name, "on": states[name], "plugin": rule.plugin} for name, rule in catalog.rules.items()])
    else:
        print_styled(f"Resolved rules ({len(states)}):", bold=True)
        width = max(map(len, states), default=0)
        for name, rule in catalog.rules.items():
            click.echo(f"  {name:{width}}  {'on ' if states[name] else 'off'}  {rule.plugin}")
    faults = [*(status.error for status in catalog.faults), *project.problems, *catalog.unknown_switches(project)]
    for fault in faults:
        print_styled(f"✗ {fault}", fg="red", err=True)
    return not faults


@click.group()
def plugins() -> None:
    """Look at the installed plugins."""


@plugins.command()
@json_option
def doctor(as_json: bool) -> None:
    """Load and list every plugin. Exits 1 if one is broken, or if two share a name and neither is picked."""
    from dlt_ops_provider.plugins import Registry
    from dlt_ops_provider.rules.catalog import Catalog

    catalog = Catalog.load(Registry(_picks()))
    entries = [
        {
            "axis": status.axis,
            "name": status.name,
            "distribution": status.offer and status.offer.distribution,
            "state": status.state,
            "target": status.offer and status.offer.target,
            "error": status.error,
        }
        for status in catalog.plugins
    ]
    if as_json:
        print_json(entries)
    else:
        print_table(["Axis", "Name", "Distribution", "State"], [list(entry.values())[:4] for entry in entries])
        for status in catalog.faults:
            print_styled(f"✗ {status.error}", fg="red")
        if not catalog.faults:
            print_styled("✓ All plugins load", fg="green")
    if catalog.faults:
        click.get_current_context().exit(1)


def _picks() -> dict[str, dict[str, str]]:
    """The project's picks, or none outside a project."""
    if not (click.get_current_context().obj or any(map(is_project, (Path.cwd(), *Path.cwd().parents)))):
        return {}
    project = open_project()
    if problems := [str(problem) for problem in project.problems if problem.path[:2] == ("dlt_ops", "plugins")]:
        raise ConfigError("\n".join(problems))
    return project.settings.plugins
