"""Rules on a resource's model, schema contract and cursor."""

from collections.abc import Iterator

from dlt.common.normalizers.naming.snake_case import NamingConvention

from dlt_ops_provider.dlt_bridge.resources import EVOLVING, FROZEN
from dlt_ops_provider.project import Source
from dlt_ops_provider.project.discovery import keyword
from dlt_ops_provider.rules.context import ValidationContext
from dlt_ops_provider.rules.sandbox.facts import ResourceFacts
from dlt_ops_provider.rules.spec import Place, RuleFinding
from dlt_ops_provider.rules.syntax import decorated


def pydantic_columns_required(context: ValidationContext) -> Iterator[RuleFinding]:
    """Each resource that the project wrote has a Pydantic model, or a contract that stands in for one."""
    for source, resource in context.resources():
        declared = context.declared[source.name]
        # A contract that cannot be read has a finding of its own.
        is_unreadable = declared.document and not declared.document.contract
        in_contract = resource.name in declared.modelled_by_contract or is_unreadable
        if resource.loads and not (resource.model or resource.built_by_dlt or in_contract):
            message = f"resource {resource.name!r} has no Pydantic model, so its types are guessed from its first rows"
            fix = "pass columns=<a Pydantic model>, or give the source a contract"
            yield RuleFinding(source.name, message, fix, place=resource.place)


def json_hints_for_dict_fields(context: ValidationContext) -> Iterator[RuleFinding]:
    """A model's `dict` and `list[dict]` fields are JSON columns."""
    for source, resource in context.resources():
        if not (resource.model and resource.loads):
            continue
        for name in resource.model.dict_fields:
            if resource.columns.get(name, {}).get("data_type") != "json":
                yield RuleFinding(
                    source.name,
                    f"field {name!r} of resource {resource.name!r} holds dicts but is not a JSON column",
                    "drop skip_nested_types from the model and put the dict first in a union, "
                    f'or apply_hints(columns={{"{name}": {{"data_type": "json"}}}})',
                    place=resource.place,
                )


def pydantic_model_forbids_extra(context: ValidationContext) -> Iterator[RuleFinding]:
    """No model drops the fields that it does not declare."""
    for source, resource in context.resources():
        contract = resource.contract
        columns = contract.get("columns") if isinstance(contract, dict) else contract
        if not (model := resource.model):
            continue
        mode = columns or model.derived_contract["columns"]
        # Where a contract overrides the model, dlt carries that into the models inside it.
        dropping = model.dropping if mode == model.derived_contract["columns"] else []
        if mode == "discard_value":
            dropping = [model.name]
        for name in dropping:
            yield RuleFinding(
                source.name,
                f"resource {resource.name!r} would silently drop fields that {name} does not declare",
                f'add model_config = pydantic.ConfigDict(extra="forbid") to {name}',
                place=resource.place,
            )


def schema_contract_declared(context: ValidationContext) -> Iterator[RuleFinding]:
    """A declared contract is the frozen one, or the evolving one on a source that gives a reason."""
    for name, facts in context.built.items():
        yield from _check_contract(context.sources[name], "the source", facts.contract, context.place_of(name))
    for source, resource in context.resources():
        subject = f"resource {resource.name!r}"
        if _declares_contract(context, resource):
            yield from _check_contract(source, subject, resource.contract, resource.place)
        elif resource.contract == EVOLVING and not source.settings.schema_contract_evolve_reason:
            message = f'{subject} lets new columns in, through extra="allow" on its model'
            yield RuleFinding(source.name, message, _opt_in(source), place=resource.place, warning=True)


def _check_contract(source: Source, subject: str, contract: object, place: Place | None) -> Iterator[RuleFinding]:
    if contract == EVOLVING and not source.settings.schema_contract_evolve_reason:
        message = f"{subject} has a schema_contract that lets new columns in"
        yield RuleFinding(source.name, message, _opt_in(source), place=place)
    elif contract not in (None, FROZEN, EVOLVING):
        fix = f"remove it, or write schema_contract={FROZEN}"
        yield RuleFinding(source.name, f"{subject} has schema_contract={contract!r}", fix, place=place)


def _opt_in(source: Source) -> str:
    return f"freeze its columns, or set schema_contract_evolve_reason under [sources.{source.name}.dlt_ops]"


def _declares_contract(context: ValidationContext, resource: ResourceFacts) -> bool:
    """dlt keeps a derived contract where it keeps a declared one, so only the decorator tells equal ones apart."""
    if not resource.model or resource.contract != resource.model.derived_contract:
        return True
    if resource.contract == FROZEN or not resource.place:
        return False
    return any(
        function.decorator_list[0].lineno == resource.place.line and keyword(decorator, "schema_contract")
        for function, decorator in decorated(context.tree(resource.place.file), "resource", "transformer")
    )


def cursor_not_load_timestamp(context: ValidationContext) -> Iterator[RuleFinding]:
    """No cursor follows `load_timestamp_column`."""
    stamp, normalize = context.project.settings.load_timestamp_column, NamingConvention().normalize_path
    for source, resource in context.resources():
        if stamp and resource.cursor and normalize(resource.cursor.removeprefix("$.")) == normalize(stamp):
            yield RuleFinding(
                source.name,
                f"resource {resource.name!r} has its cursor on {stamp!r}, the load_timestamp_column, which moves with "
                "every run and so would skip updates",
                "use a time that the source itself keeps, such as updated_at",
                place=resource.place,
            )


def incremental_cursor_required(context: ValidationContext) -> Iterator[RuleFinding]:
    """Each resource of a scheduled source has a cursor, or is fed by one that has."""
    for source, resource in context.resources():
        if source.settings.cron and resource.loads and not resource.incremental:
            yield RuleFinding(
                source.name,
                f"resource {resource.name!r} has no cursor, so each {source.settings.schedule} run reads everything",
                f"add dlt.sources.incremental(...), or a reason in [sources.{source.name}.dlt_ops.rule_exemptions]",
                place=resource.place,
            )
