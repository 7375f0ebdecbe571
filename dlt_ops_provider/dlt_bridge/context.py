"""Points dlt at a project for the length of one stage, without touching the environment or working directory."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tomlkit
from dlt.common import known_env
from dlt.common.configuration.container import Container
from dlt.common.configuration.providers import (
    ConfigProvider,
    ConfigTomlProvider,
    CustomLoaderDocProvider,
    EnvironProvider,
    SecretsTomlProvider,
)
from dlt.common.configuration.providers.toml import TomlProviderReadException
from dlt.common.configuration.specs.base_configuration import is_secret_hint
from dlt.common.configuration.specs.pluggable_run_context import PluggableRunContext
from dlt.common.runtime.run_context import RunContext
from tomlkit.exceptions import ParseError, TOMLKitError

from dlt_ops_provider.dlt_bridge.reflection import remember_hints
from dlt_ops_provider.errors import ConfigError
from dlt_ops_provider.project import redaction

DEFAULTS: dict[str, Any] = {
    # Otherwise dlt imports Airflow, and asks it for a Variable at every lookup of any setting.
    "providers.enable_airflow_secrets": False,
}


@contextmanager
def dlt_context(
    root: Path, defaults: Mapping[str, Any] | None = None, data: Path | None = None
) -> Iterator[ConfigProvider]:
    """Make dlt read its config from `root`, and keep local files in `data`. Values set on what it yields win."""
    remember_hints()
    try:
        context = PluggableRunContext(_ProjectContext(root, {**DEFAULTS, **(defaults or {})}, data or root))
    except TomlProviderReadException as error:
        raise ConfigError(str(error.__context__)) from None
    with Container().injectable_context(context):
        yield context.providers.providers[0]


def set_values(provider: ConfigProvider, values: Mapping[str, Any]) -> None:
    """Set values by their dotted keys."""
    for dotted, value in values.items():
        *sections, key = dotted.split(".")
        provider.set_value(key, value, "", *sections)


class _ProjectContext(RunContext):
    def __init__(self, root: Path, defaults: Mapping[str, Any], data: Path) -> None:
        super().__init__(str(root))
        self._root, self._defaults, self._data = str(root), defaults, data

    @property
    def local_dir(self) -> str:
        return os.environ.get(known_env.DLT_LOCAL_DIR, str(self._data))

    @property
    def run_dir(self) -> str:
        return self._root  # dlt's own would let DLT_PROJECT_DIR swap in another project's config

    def initial_providers(self) -> list[ConfigProvider]:
        # Without `locations`, dlt raises while it words the error for a missing setting.
        defaults = CustomLoaderDocProvider("dlt-ops defaults", dict, supports_secrets=False, locations=[])
        set_values(defaults, self._defaults)
        return [
            CustomLoaderDocProvider("dlt-ops", dict, locations=[]),
            _Environment(),
            _SecretsToml(self.settings_dir, self.global_dir),
            _ConfigToml(self.settings_dir, self.global_dir),
            defaults,
        ]


class _RemembersSecrets(ConfigProvider):
    def get_value(self, key: str, hint: Any, pipeline_name: str | None, *sections: str) -> tuple[Any, str]:
        value, full_key = super().get_value(key, hint, pipeline_name, *sections)  # type: ignore[safe-super]
        if value is not None and is_secret_hint(hint):
            redaction.remember_setting(key, value)
        return value, full_key


class _ReadsByteOrderMark:
    def _read_toml_file(self, toml_path: str) -> Any:
        file = Path(toml_path)
        try:
            return tomlkit.parse(file.read_text(encoding="utf-8-sig")) if file.is_file() else None
        except ParseError as error:  # its own text can quote a secret
            raise ConfigError(f"{file}: not valid TOML at line {error.line}, column {error.col + 1}") from None
        except (OSError, UnicodeDecodeError, TOMLKitError) as error:
            raise ConfigError(f"cannot read {file}: {error}") from None


class _Environment(_RemembersSecrets, EnvironProvider):
    pass


class _SecretsToml(_RemembersSecrets, _ReadsByteOrderMark, SecretsTomlProvider):
    pass


class _ConfigToml(_ReadsByteOrderMark, ConfigTomlProvider):
    pass
