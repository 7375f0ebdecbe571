"""What a run refuses whether or not `validate` ever ran. No switch or exemption applies."""

from dlt.extract import DltSource

from dlt_ops_provider.alerts.dispatch import sink_problems
from dlt_ops_provider.contracts.declared import Declared, declare
from dlt_ops_provider.contracts.reflection import shapes_of
from dlt_ops_provider.destinations.capability import adapter_needs, require_capabilities
from dlt_ops_provider.errors import ConfigError, PluginError
from dlt_ops_provider.rules.catalog import Catalog
from dlt_ops_provider.rules.core.references import backend_problems
from dlt_ops_provider.rules.policies import run_predicates, violations
from dlt_ops_provider.rules.syntax import uses_checkpoints
from dlt_ops_provider.sources.context import SourceContext


def enforce(ctx: SourceContext) -> None:
    """Refuse broken plugins, unknown rule ids, missing backends and sinks, and checkpoints without an adapter."""
    project, source, registry = ctx.project, ctx.source, ctx.registry
    catalog = Catalog.load(registry, load_built_in=False)
    if catalog.faults:
        raise PluginError("\n".join(str(status.error) for status in catalog.faults))
    if unknown := [*catalog.unknown_switches(project), *catalog.unknown_exemptions(source)]:
        raise ConfigError("\n".join(map(str, unknown)))
    if missing := [*backend_problems(source, registry), *sink_problems(project.settings, registry)]:
        raise PluginError("\n".join(map(str, missing)))
    if source.destination and uses_checkpoints(project, source.name):
        require_capabilities(source.destination, registry, adapter_needs((), required=False, checkpoints=True))


def enforce_declared(ctx: SourceContext, source: DltSource) -> Declared:
    """Refuse a contract that is invalid or disagrees with the built source, and a source that breaks a policy."""
    declared = declare(ctx.project, ctx.source, ctx.registry, shapes_of(source))
    declared.require_valid()
    if unmet := list(violations(ctx.project, declared, run_predicates(ctx.project, declared))):
        raise ConfigError("\n".join(problem.message for problem in unmet))
    return declared
