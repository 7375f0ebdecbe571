"""The findings that cannot be switched off, since the mistakes that they report could disable the rules."""

from collections.abc import Iterator
from dataclasses import replace

from dlt_ops_provider.errors import DestinationCapabilityError, DltOpsError
from dlt_ops_provider.project.problems import Problem
from dlt_ops_provider.rules.catalog import Catalog
from dlt_ops_provider.rules.context import ValidationContext
from dlt_ops_provider.rules.policies import OF_TABLES, policies_of, violations
from dlt_ops_provider.rules.spec import Place, RuleFinding

_RULE_FOR_KEY: dict[tuple[str, ...], str] = {
    ("dlt_ops", "schedule"): "schedule_required",
    ("dlt_ops", "destination"): "destination_capability",
}


def config_findings(context: ValidationContext, rule: str) -> Iterator[RuleFinding]:
    """The sources' config mistakes that go under `rule`. Runs refuse them all, so `config` takes what no rule does."""
    for name, source in context.sources.items():
        for problem in source.problems:
            if _rule_for(context, name, problem) == rule:
                yield RuleFinding.from_problem(name, problem)


def always_on(context: ValidationContext, catalog: Catalog) -> Iterator[RuleFinding]:
    """Every finding outside the rules, under its own name."""
    for name, findings in (
        ("plugins", _plugins(catalog)),
        ("config", _config(context, catalog)),
        ("rule_exemptions.import_safety", _import_safety_exemptions(context)),
        ("import", _imports(context)),
        ("contract", _contracts(context)),
        ("policy", _policies(context)),
        ("validation_coverage", _coverage(context, catalog)),
    ):
        yield from (replace(finding, rule=name) for finding in findings)


def _rule_for(context: ValidationContext, source: str, problem: Problem) -> str:
    rule = _RULE_FOR_KEY.get(problem.path[2:])
    return rule if rule and context.applies(rule, source) else "config"


def _plugins(catalog: Catalog) -> Iterator[RuleFinding]:
    for status in catalog.faults:
        key = ("dlt_ops", "plugins", status.axis, status.name) if status.state == "stale pick" else ()
        yield RuleFinding.from_error(None, status.error, "see `dlt-ops plugins doctor`", key=key)


def _config(context: ValidationContext, catalog: Catalog) -> Iterator[RuleFinding]:
    for problem in (*context.project.problems, *catalog.unknown_switches(context.project)):
        yield RuleFinding.from_problem(None, problem)
    yield from config_findings(context, "config")
    for name, source in context.sources.items():
        yield from (RuleFinding.from_problem(name, problem) for problem in catalog.unknown_exemptions(source))


def _import_safety_exemptions(context: ValidationContext) -> Iterator[RuleFinding]:
    for name, source in context.sources.items():
        if "import_safety" in source.settings.rule_exemptions:
            yield RuleFinding(
                name,
                "rule_exemptions.import_safety: one source cannot be exempt from this rule",
                "remove the exemption, and if need be set import_safety = false under [dlt_ops.rules]",
                key=("sources", name, "dlt_ops", "rule_exemptions", "import_safety"),
            )


def _imports(context: ValidationContext) -> Iterator[RuleFinding]:
    for name, outcome in context.inspection.sources.items():
        if outcome.error and not (outcome.effects or outcome.lacks_secrets):
            place = outcome.place or context.place_of(name)
            yield RuleFinding.from_error(name, outcome.error, "the source cannot run until this is fixed", place=place)


def _coverage(context: ValidationContext, catalog: Catalog) -> Iterator[RuleFinding]:
    for name, outcome in context.inspection.sources.items():
        # What dlt builds from a database's own tables has no code of the project's to check.
        if outcome.facts or (outcome.lacks_secrets and context.sources[name].settings.uses):
            continue
        missed = [key for key, rule in catalog.rules.items() if rule.spec.needs_import and context.applies(key, name)]
        cost = f"so its resources were not checked by: {', '.join(missed) or 'any rule'}"
        if outcome.lacks_secrets:
            yield RuleFinding(
                name,
                f"the source cannot be built without its secrets ({outcome.error}), {cost}",
                "connect inside the resources and not in the source's function, or give validate the secrets",
                place=outcome.place or context.place_of(name),
                warning=True,
            )
        else:
            is_third_party = bool(outcome.effects and context.sources[name].settings.uses)
            fix = "fix its import or import_safety finding, then validate again"
            message = f"the source could not be loaded, {cost}"
            yield RuleFinding(name, message, fix, place=context.place_of(name), warning=is_third_party)


def _contracts(context: ValidationContext) -> Iterator[RuleFinding]:
    """Each contract is valid ODCS that agrees with its source. A rule that is not enforced is a warning."""
    from dlt_ops_provider.destinations.capability import adapter_needs, require_capabilities

    for name, declared in context.declared.items():
        for remark in declared.remarks:
            fix = "enforce it elsewhere, or restate or remove it" if remark.warning else "correct the contract"
            finding = RuleFinding.from_error(name, remark.message, fix, place=Place(remark.file, remark.line))
            yield replace(finding, warning=remark.warning)
        yield from (RuleFinding.from_problem(name, problem) for problem in declared.checks_without_table())
        destination = declared.source.destination
        if destination and declared.plan.after_load and not context.plans[name].after_load:
            try:
                require_capabilities(destination, context.registry, adapter_needs((), required=False, after_load=True))
            except DestinationCapabilityError as error:
                key = ("sources", name, "dlt_ops", "contract")
                yield RuleFinding(name, str(error), "choose a destination that has an adapter", key=key)
            except DltOpsError:
                continue  # an unknown destination or a broken adapter has a finding of its own


def _policies(context: ValidationContext) -> Iterator[RuleFinding]:
    """Each source meets the policies that select it, and each policy selects a source."""
    project, used = context.project, set[int]()
    for name, declared in context.declared.items():
        policies, outcome = policies_of(project, declared.source), context.inspection.sources.get(name)
        used |= policies.keys()
        for problem in violations(project, declared, outcome.predicate_failures if outcome else {}):
            yield RuleFinding.from_error(name, problem.message, "change the source, or the policy", key=problem.path)
        needs_tables = any(each.predicate or set(each.require).intersection(OF_TABLES) for each in policies.values())
        if needs_tables and outcome and outcome.lacks_secrets:
            message = "the source cannot be built without its secrets, so only preflight applies all of its policies"
            yield RuleFinding(name, message, "give validate the secrets", warning=True)
    for position, policy in enumerate(project.settings.policies):
        if position not in used and context.sources:
            message = f"policy {policy.name or position + 1!r} selects no source"
            key = ("dlt_ops", "policies", str(position))
            yield RuleFinding(None, message, "check the spelling of its sources and tags", key=key, warning=True)
