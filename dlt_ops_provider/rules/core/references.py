"""Rules on the secrets and alert sinks that config names. Preflight makes the same calls."""

from collections.abc import Iterator

from dlt_ops_provider.alerts.dispatch import sink_problems
from dlt_ops_provider.errors import PluginError
from dlt_ops_provider.plugins import Registry
from dlt_ops_provider.project import Source
from dlt_ops_provider.project.problems import Problem, suggest
from dlt_ops_provider.rules.context import ValidationContext
from dlt_ops_provider.rules.spec import RuleFinding
from dlt_ops_provider.rules.syntax import mentions
from dlt_ops_provider.sources.secrets import destination_secrets, source_secrets


def backend_problems(source: Source, registry: Registry) -> Iterator[Problem]:
    """The backends that a source names but cannot use, found without fetching a secret."""
    table, prefix = ("sources", source.name, "dlt_ops"), f"sources.{source.name}."
    wanted: list[tuple[tuple[str, ...], str]]
    wanted = [(("destination_conn",), request.backend) for request in destination_secrets(source)]
    for request in source_secrets(source):
        key = request.key.removeprefix(prefix)
        wanted += [(("secrets", key) if key in source.settings.secrets else ("airflow_var",), request.backend)]
    for path, backend in wanted:
        try:
            if not callable(getattr(registry.load("secret_backend", backend)(), "fetch", None)):
                raise PluginError(f"secret backend {backend!r} has no fetch method; repair its plugin")
        except PluginError as error:
            yield Problem((*table, *path), str(error))
        except Exception as error:
            message = f"secret backend {backend!r} cannot be built: {type(error).__name__}: {error}; repair its plugin"
            yield Problem((*table, *path), message)


def secret_backend_registered(context: ValidationContext) -> Iterator[RuleFinding]:
    """Each secret backend that a source names is installed and works."""
    for name, source in context.sources.items():
        yield from (RuleFinding.from_problem(name, problem) for problem in backend_problems(source, context.registry))


def secret_fills_argument(context: ValidationContext) -> Iterator[RuleFinding]:
    """Each secret that a source names is an argument of its function or of a resource, or is read by its code."""
    for name, outcome in context.inspection.sources.items():
        if outcome.arguments is None:
            continue
        settings = context.sources[name].settings
        folders = (module.pipeline_dir for module in context.project.modules if module.name == name)
        trees = [context.tree(file) for folder in folders for file in context.pipeline_files[folder]]
        for request in source_secrets(context.sources[name]):
            key, known = request.key.removeprefix(f"sources.{name}."), outcome.arguments
            head, is_nested = key.partition(".")[0], "." in key
            if (
                head in (*known, "hash_key")
                or (is_nested and not outcome.facts)
                or any(mentions(tree, head) for tree in trees)
            ):
                continue
            is_listed = key in settings.secrets
            yield RuleFinding(
                name,
                f"the secret {request.reference!r} fills {head!r}, and the source has no such argument",
                f"{'rename it' if is_listed else 'set airflow_var_key'}; {suggest(head, set(known))}",
                key=("sources", name, "dlt_ops", *(("secrets", key) if is_listed else ("airflow_var",))),
                warning=not settings.uses,  # code of the project's own may read it in ways that cannot be seen
            )


def alert_sink_registered(context: ValidationContext) -> Iterator[RuleFinding]:
    """Each alert sink is installed, and accepts its options."""
    settings = context.project.settings
    for problem in sink_problems(settings, context.registry):
        tables = [("dlt_ops", "alert_sink", name) for name in settings.alert_sink if f"alert_sink.{name}" in problem]
        key = tables[-1] if tables else ("dlt_ops", "alert_sinks")
        yield RuleFinding.from_error(None, problem, "correct the sink's options", key=key)
