"""`[[dlt_ops.policies]]`: what the project asks of its sources. `validate` and preflight both refuse through this."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from dlt_ops_provider.contracts.shape import Shape
from dlt_ops_provider.errors import DltOpsError
from dlt_ops_provider.project import Project, Source, user_code
from dlt_ops_provider.project.problems import Problem
from dlt_ops_provider.project.settings import PolicySettings, SourceSettings

if TYPE_CHECKING:
    from dlt_ops_provider.checks.plan import Assertion
    from dlt_ops_provider.contracts.declared import Declared

_OF_SETTINGS = {"owner": "an owner", "description": "a description", "retries": "at least one retry"}
OF_TABLES = {
    "columns": ("declared columns", "give it a Pydantic model or a contract"),
    "column_descriptions": (
        "column descriptions",
        "add Field(description=...) in the model, or description in the contract",
    ),
    "primary_key": ("a primary key", "set primary_key, or primaryKey in the contract"),
    "checks": ("checks", "add assertions in config.toml, or rules in the contract"),
}
"""What a policy can require of each table: its name in a message, and how to add it."""


@dataclass(frozen=True)
class PolicySubject:
    """What a policy's predicate is given. Mappings are by resource, and include what the contract declares."""

    name: str
    destination: str | None
    dataset: str | None
    settings: SourceSettings
    tables: Mapping[str, Shape]
    checks: "Mapping[str, list[Assertion]]"


def policies_of(project: Project, source: Source) -> dict[int, PolicySettings]:
    """The policies that select a source, by position. One without selectors selects all."""
    return {
        position: policy
        for position, policy in enumerate(project.settings.policies)
        if not (policy.sources or policy.tags)
        or any(fnmatchcase(source.name, pattern) for pattern in policy.sources)
        or set(policy.tags).intersection(source.settings.tags)
    }


def run_predicates(project: Project, declared: "Declared") -> dict[int, str]:
    """Call the project's predicates on a source, and return their failures by policy position."""
    source, tables = declared.source, {name: shape for name, shape in declared.shapes.items() if shape.loads}
    checks = {name: declared.plan.of(name) for name in tables}
    subject = PolicySubject(source.name, source.destination, source.dataset, source.settings, tables, checks)
    failures = {}
    for position, policy in policies_of(project, source).items():
        if not policy.predicate:
            continue
        try:
            answer = user_code.resolve(project.root, policy.predicate)(subject)
        except DltOpsError as error:
            answer = str(error)
        except (Exception, SystemExit) as error:
            answer = f"it raised {type(error).__name__}: {error}"
        if isinstance(answer, str) or not answer:
            failures[position] = f"the predicate {policy.predicate} to pass: {answer or f'it returned {answer!r}'}"
    return failures


def violations(project: Project, declared: "Declared", failures: Mapping[int, str]) -> Iterator[Problem]:
    """What a source lacks of what its policies require."""
    source = declared.source
    for position, policy in policies_of(project, source).items():
        unmet = [line for name in policy.require for line in _unmet(name, project, declared)]
        if position in failures:
            unmet.append(failures[position])
        for line in unmet:
            message = f"policy {policy.name or position + 1!r} requires of source {source.name!r} {line}"
            yield Problem(("dlt_ops", "policies", str(position)), message)


def _unmet(requirement: str, project: Project, declared: "Declared") -> Iterator[str]:
    if requirement in _OF_SETTINGS:
        value = getattr(declared.source.settings, requirement)
        if not (value.strip() if isinstance(value, str) else value):
            yield f"{_OF_SETTINGS[requirement]}; set {requirement} under [sources.{declared.source.name}.dlt_ops]"
    elif requirement in OF_TABLES:
        words, fix = OF_TABLES[requirement]
        for name, shape in declared.shapes.items():
            undescribed = [key for key, column in shape.columns.items() if not (column.description or "").strip()]
            has = {
                "columns": bool(shape.columns),
                "column_descriptions": bool(shape.columns) and not undescribed,
                "primary_key": bool(shape.key),
                "checks": any(each.type != "schema" for each in declared.plan.of(name)),
            }
            if shape.loads and not has[requirement]:
                which = f" for {', '.join(undescribed)}" if requirement == "column_descriptions" and undescribed else ""
                yield f"{words}, and resource {name!r} has none{which}; {fix}"
    elif not set(project.settings.alert_sinks) - {"logging"}:
        yield "an alert sink other than the log; add one to alert_sinks under [dlt_ops]"
