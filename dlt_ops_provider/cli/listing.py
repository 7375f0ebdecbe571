"""`pipeline list` and `pipeline resources`"""

import click

from dlt_ops_provider.cli.terminal import json_option, open_project, print_json, print_table, source_option


@click.command("list")
@json_option
def list_sources(as_json: bool) -> None:
    """List the sources, without importing them."""
    project = open_project()
    folders = {module.name: module.pipeline_dir.name for module in project.modules}
    sources = [
        {
            "name": source.name,
            "pipeline": folders.get(source.name),
            "schedule": source.settings.schedule,
            "destination": source.destination,
            "dataset": source.dataset,
            "problems": [str(problem) for problem in (*project.problems, *source.problems)],
        }
        for source in map(project.source, project.names)
    ]
    if as_json:
        print_json(sources)
    elif not sources:
        click.echo("No sources yet. Add <pipeline>/source/<name>.py, and [sources.<name>.dlt_ops] in .dlt/config.toml.")
    else:
        rows: list[list[object] | str] = []
        for entry in sources:
            *cells, problems = entry.values()
            rows += [[*cells], *(f"  ✗ {problem}" for problem in problems or ())]
        print_table(["Source", "Pipeline", "Schedule", "Destination", "Dataset"], rows)


@click.command()
@source_option
@json_option
def resources(name: str, as_json: bool) -> None:
    """List a source's resources. This imports the source, but needs none of its secrets."""
    from dlt_ops_provider.dlt_bridge.resources import cursor_of, disposition_of, model_of
    from dlt_ops_provider.sources.context import SourceContext

    ctx = SourceContext(open_project(), name)
    with ctx.active():
        found = [
            {
                "name": resource.name,
                "selected": resource.selected,
                "write_disposition": disposition_of(resource),
                "cursor": getattr(cursor_of(resource), "cursor_path", None),
                "model": getattr(model_of(resource), "__name__", None),
            }
            for resource in ctx.describe_source().resources.values()
        ]
    if as_json:
        print_json(found)
    else:
        rows = [list({**entry, "selected": "yes" if entry["selected"] else "no"}.values()) for entry in found]
        print_table(["Resource", "Selected", "Disposition", "Cursor", "Model"], rows)
