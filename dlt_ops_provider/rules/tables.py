"""The rule on sources that would load one table."""

from collections.abc import Iterator

import dlt

from dlt_ops_provider.project import Source
from dlt_ops_provider.rules.context import ValidationContext
from dlt_ops_provider.rules.spec import RuleFinding
from dlt_ops_provider.rules.staleness import has_own_settings
from dlt_ops_provider.tables.names import plain, plain_set


def no_table_clash(context: ValidationContext) -> Iterator[RuleFinding]:
    """Two sources load one table only where one of them lists it in `shared_tables`."""
    owners: dict[tuple[object, ...], str] = {}
    for name in context.defined:
        source = context.sources[name]
        if not (source.destination and source.dataset) or _has_own_database(source):
            continue
        place = (source.destination, source.settings.destination_conn, plain(source.dataset))
        tables = [each for each in _tables(context, name) if each not in plain_set(source.settings.shared_tables)]
        clashes = {table: owner for table in tables if (owner := owners.setdefault((*place, table), name)) != name}
        for owner in dict.fromkeys(clashes.values()):
            named = ", ".join(table for table in clashes if clashes[table] == owner and not table.startswith("*"))
            yield RuleFinding(
                name,
                f"it loads {named or 'the same tables'} in dataset {source.dataset!r}, as source {owner!r} does, "
                "so the second one's first load will be refused",
                "give it another dataset or table_name, or list the tables in shared_tables",
                key=("sources", name, "dlt_ops", "dataset"),
                warning=True,  # sources that share a table already carry on
            )


def _tables(context: ValidationContext, name: str) -> list[str]:
    """A database is not asked for its tables, but tenants of one block have the same ones."""
    if facts := context.built.get(name):
        return [plain(shape.table) for shape in facts.shapes.values() if shape.loads]
    tenant = context.project.tenants.get(name)
    return [f"*{tenant.block}"] if tenant and not context.sources[name].settings.shared_tables else []


def _has_own_database(source: Source) -> bool:
    if source.settings.destination_conn:
        return False
    keys = (f"destination.{source.destination}.credentials", "destination.credentials", "credentials")
    has_file = any(dlt.secrets.get(each) or dlt.config.get(each) for key in keys for each in (key, f"{key}.database"))
    return has_own_settings(source) or (source.destination == "duckdb" and not has_file)
