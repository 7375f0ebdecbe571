"""The `airflow` validators plugin. It reads config only, and so does not import Airflow."""

import ast
from collections.abc import Iterator

from dlt_ops_provider.rules.context import ValidationContext
from dlt_ops_provider.rules.spec import Place, RuleFinding, RuleSpec
from dlt_ops_provider.rules.syntax import Function, decorated


def rules() -> list[RuleSpec]:
    return [RuleSpec("airflow_var_required", airflow_var_required)]


def airflow_var_required(context: ValidationContext) -> Iterator[RuleFinding]:
    """A source that takes `dlt.secrets.value` says where a worker finds it."""
    for module in context.project.modules:
        settings = context.sources[module.name].settings
        if settings.airflow_var or settings.secrets.keys() - {"hash_key"}:
            continue
        for function, decorator in decorated(context.tree(module.file), "source"):
            if decorator.lineno == module.line and (names := _secret_arguments(function)):
                yield RuleFinding(
                    module.name,
                    f"the source takes {', '.join(names)} from dlt.secrets, but names no Variable or Connection",
                    f'set airflow_var, or secrets = {{ {names[0]} = {{ airflow_var = "<Variable>" }} }}, '
                    f"under [sources.{module.name}.dlt_ops]",
                    place=Place(module.file, function.lineno),
                )


def _secret_arguments(function: Function) -> list[str]:
    signature = function.args
    positional = [*signature.posonlyargs, *signature.args]
    with_default = [*positional[len(positional) - len(signature.defaults) :], *signature.kwonlyargs]
    pairs = zip(with_default, [*signature.defaults, *signature.kw_defaults], strict=True)
    return [
        each.arg for each, default in pairs if default and ast.unparse(default).split(".")[-2:] == ["secrets", "value"]
    ]
