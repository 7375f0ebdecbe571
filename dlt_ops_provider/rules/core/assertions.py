"""Rules on `[sources.<X>.dlt_ops.assertions]`."""

import re
from collections.abc import Iterator

from dlt_ops_provider.checks.batch import Batch
from dlt_ops_provider.project.problems import Problem, suggest
from dlt_ops_provider.rules.context import ValidationContext
from dlt_ops_provider.rules.sandbox.facts import Fields
from dlt_ops_provider.rules.spec import RuleFinding
from dlt_ops_provider.tables.names import plain


def assertion_config_valid(context: ValidationContext) -> Iterator[RuleFinding]:
    """Assertions are well formed, and name real resources and types."""
    built = context.built
    for name, plan in context.plans.items():
        problems = list(plan.problems)
        if name in built:
            problems += plan.unknown_resources([each.name for each in built[name].resources])
        yield from (RuleFinding.from_problem(name, problem) for problem in problems)


def assertion_columns_exist(context: ValidationContext) -> Iterator[RuleFinding]:
    """The columns that assertions name are on the resource's model."""
    for source, resource in context.resources():
        declared = context.declared[source.name]
        if resource.model:
            owner, own = resource.model.name, resource.model.fields
        elif resource.name in declared.modelled_by_contract:
            owner, own = "the contract", dict.fromkeys(declared.shapes[resource.name].columns)
        else:
            continue
        fields: Fields = {**dict.fromkeys(context.project.added_columns(source)), **own}
        for assertion in context.plans[source.name].of(resource.name):
            for column in assertion.check.columns:
                if not (_has(fields, column) or (not resource.model and _has(fields, plain(column)))):
                    message = f"{owner} has no column {column!r}; {suggest(column, fields)}"
                    yield RuleFinding.from_problem(source.name, Problem(assertion.path, message))


def _has(fields: Fields, path: str) -> bool:
    """Whether a check would find the path in a row with these fields. dlt names a list's elements `value`."""
    row = Batch([fields])
    return row.has(path) or row.has(re.sub(r"(\.|__)value$", "", path))
