"""Builds a source that has no module: `uses = "module:function"`, with arguments from `[sources.<X>]`."""

import inspect
import logging
from copy import deepcopy
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import dlt
from dlt.common.configuration.providers import EnvironProvider
from dlt.common.utils import update_dict_nested
from dlt.extract import DltResource, DltSource
from dlt.extract.reference import SourceFactory

from dlt_ops_provider.dlt_bridge.resources import cursor_of, disposition_of, parent_chain
from dlt_ops_provider.errors import ConfigError
from dlt_ops_provider.project import Project, Source, redaction, user_code
from dlt_ops_provider.project.problems import suggest
from dlt_ops_provider.project.settings import ResourceHints
from dlt_ops_provider.sources import files
from dlt_ops_provider.sources.secrets import source_secrets

log = logging.getLogger(__name__)


def build(project: Project, config: Source, *, offline: bool) -> DltSource:
    """Call a source, a resource, or one of dlt's file readers, which is then fed the files that the section names.

    With `offline`, the credentials are made up, and the source is built only to be looked at.
    """
    from dlt.sources.filesystem import filesystem

    assert config.settings.uses
    name, arguments = config.name, _arguments(project, config)
    function: Any = user_code.resolve(project.root, config.settings.uses)
    if offline and arguments.get("table_names") and "defer_table_reflect" in inspect.signature(function).parameters:
        arguments["defer_table_reflect"] = True
    made: Any
    if isinstance(function, DltResource) and function.is_transformer:
        listing = _take(arguments, filesystem)
        if (folder := str(listing.get("bucket_url", ""))).startswith("/") and not Path(folder).is_dir():
            raise ConfigError(f"sources.{name}.bucket_url: there is no folder {folder}")
        options = {key: arguments.pop(key) for key in files.options_of(function) if key in arguments}
        hints = config.settings.resources.get(name, ResourceHints())
        once = not (
            hints.cursor
            or listing.get("incremental")
            or hints.primary_key
            or hints.write_disposition in ("merge", "replace")
        )
        rows = files.reading(name, function, options, _compared_with_numbers(config), once=once)
        made = filesystem.with_name(f"{name}_files", name)(**listing) | rows
    elif isinstance(function, SourceFactory):
        made = function.clone(name=name, section=name)(**_take(arguments, function))
    elif isinstance(function, DltResource):
        made = function.with_name(function.name, name)(**_take(arguments, function))
    else:
        raise ConfigError(
            f"sources.{name}.dlt_ops.uses: {config.settings.uses} is not a dlt source or resource; "
            'dlt\'s own are "dlt.sources.rest_api:rest_api", "dlt.sources.sql_database:sql_database" '
            'and "dlt.sources.filesystem:read_csv", :read_jsonl or :read_parquet'
        )
    source: DltSource = made if isinstance(made, DltSource) else dlt.source(lambda: made, name=name, section=name)()
    # What is left can only be one of dlt's sections for a single resource.
    for key in arguments.keys() - source.resources.keys():
        known = [*inspect.signature(function).parameters, *inspect.signature(filesystem).parameters]
        raise ConfigError(f"sources.{name}.{key}: {config.settings.uses} takes no such argument; {suggest(key, known)}")
    return source


def apply_hints(config: Source, source: DltSource) -> None:
    """Apply `[sources.<X>.dlt_ops.resources.<name>]`, refusing settings for resources that do not exist."""
    feeding = [resource.name for resource in source.resources.extracted]
    for key, known in (("resources", [*source.resources]), ("cursor_units", [*source.resources, *feeding])):
        for name in getattr(config.settings, key).keys() - set(known):
            raise ConfigError(f"sources.{config.name}.dlt_ops.{key}.{name}: no such resource; {suggest(name, known)}")
    for name, hints in config.settings.resources.items():
        source.resources[name].apply_hints(
            table_name=hints.table_name,
            write_disposition=hints.write_disposition,  # type: ignore[arg-type]
            primary_key=hints.primary_key,
            incremental=dlt.sources.incremental(_as_path(hints.cursor), hints.initial_value) if hints.cursor else None,
        )


def read_rows_once(project: Project, config: Source, source: DltSource) -> None:
    """dlt's default, to append with no cursor, would load every row again in every run."""
    stated = "write_disposition" in str({**project.sections[config.name], "dlt_ops": None})
    for name, resource in source.selected_resources.items():
        hints = config.settings.resources.get(name)
        chosen = stated or (hints and hints.write_disposition) or disposition_of(resource) != "append"
        if chosen or any(map(cursor_of, parent_chain(resource))):
            continue
        if not resource.has_dynamic_table_name and any(
            column.get("primary_key") for column in resource.compute_table_schema().get("columns", {}).values()
        ):
            resource.apply_hints(write_disposition="merge")
        elif not any(each.name == f"{name}_files" for each in parent_chain(resource)):  # those are read once each
            log.warning(
                "Resource %r has no cursor and no key, so each run appends all of its rows again; "
                "set its cursor, primary_key or write_disposition under [sources.%s.dlt_ops.resources.%s]",
                *(name, config.name, name),
            )


def _as_path(cursor: str) -> str:
    """dlt reads a cursor as a JSON path, in which a name such as `Order Date` needs quotes."""
    return f"'{cursor}'" if " " in cursor and not set(cursor) & set("'\"$[") else cursor


def _compared_with_numbers(config: Source) -> list[str]:
    """The columns of a file source that only a number can pass."""

    def table(value: object) -> dict[str, Any]:
        return value if isinstance(value, dict) else {"value": value}

    def wants_number(check: str, value: object) -> bool:
        is_bound = check in ("min", "max") and type(value) in (int, float)
        return is_bound or (check in ("positive", "non_negative", "negative") and value is not False)

    columns = table(table(config.settings.assertions.get(config.name)).get("columns"))
    return [
        column
        for column, checks in columns.items()
        if any(wants_number(check, table(value).get("value")) for check, value in table(checks).items())
    ]


def _arguments(project: Project, config: Source) -> dict[str, Any]:
    """dlt takes a table from one provider alone, so it would miss a token inside a `client` from config.toml."""
    arguments = deepcopy({key: value for key, value in project.sections[config.name].items() if key != "dlt_ops"})
    credentials = arguments.get("credentials")
    if isinstance(credentials, dict) or (isinstance(credentials, str) and urlsplit(credentials).password):
        raise ConfigError(
            f"sources.{config.name}.credentials: config.toml is no place for a secret; move it to .dlt/secrets.toml, "
            'or set secrets = { credentials = { airflow_conn = "..." } }'
        )
    in_file = next(p for p in dlt.secrets.config_providers if p.name == "secrets.toml")
    if secrets := in_file.get_value(config.name, dict, None, "sources")[0]:
        update_dict_nested(arguments, deepcopy(secrets))
        for key, value in secrets.items():
            redaction.remember_setting(key, value)
    for key in tuple(arguments):
        if EnvironProvider().get_value(key, str, "", "sources", config.name)[0] is not None:
            del arguments[key]  # dlt injects it, converted to the argument's type
    for request in source_secrets(config):
        *path, key = request.key.split(".")[2:]
        if (value := dlt.secrets.get(request.key)) is not None:
            table = arguments
            for section in path:
                table = table.setdefault(section, {})
            table[key] = value
    return {key: _from_root(project.root, key, value) for key, value in arguments.items()}


def _from_root(root: Path, key: str, value: Any) -> Any:
    """Relative paths start at the project's root, as a task's working directory is anywhere."""
    if key == "bucket_url" and isinstance(value, str) and not urlsplit(value).scheme:
        return str(root / Path(value).expanduser())
    if key == "credentials" and isinstance(value, str) and (path := value.removeprefix("sqlite:///")) != value:
        return f"sqlite:///{root / path}"
    return value


def _take(arguments: dict[str, Any], function: Any) -> dict[str, Any]:
    return {key: arguments.pop(key) for key in inspect.signature(function).parameters if key in arguments}
