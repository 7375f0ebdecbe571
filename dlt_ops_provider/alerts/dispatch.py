"""Builds the configured sinks and sends to each, whatever the others do."""

import inspect
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pydantic import ConfigDict, Field, ValidationError

from dlt_ops_provider.alerts.alert import Alert, AlertSink
from dlt_ops_provider.errors import ConfigError, DltOpsError, PluginError
from dlt_ops_provider.plugins import Registry
from dlt_ops_provider.project.problems import ConfigSection, describe, suggest
from dlt_ops_provider.project.redaction import redact
from dlt_ops_provider.project.settings import ProjectSettings, SecretReferences

log = logging.getLogger(__name__)


class _Options(ConfigSection):
    """`[dlt_ops.alert_sink.<name>]`: two keys of ours, and the rest for the sink."""

    model_config = ConfigDict(extra="allow")

    include_values: bool = False
    secrets: SecretReferences = Field(default_factory=dict)


def sink_problems(settings: ProjectSettings, registry: Registry) -> Iterator[str]:
    """What stops the configured sinks from being built, found without fetching a secret."""
    for name in settings.alert_sink.keys() - set(settings.alert_sinks):
        yield f"dlt_ops.alert_sink.{name}: is not listed in alert_sinks; {suggest(name, settings.alert_sinks)}"
    for name in settings.alert_sinks:
        try:
            options = _options(settings, name)
            for reference in options.secrets.values():
                registry.load("secret_backend", next(iter(reference)))
            kind = registry.load("alert_sink", name)
            _build(name, inspect.signature(kind).bind if options.secrets else kind, options, options.secrets)
        except DltOpsError as error:
            yield str(error)


def send(
    settings: ProjectSettings,
    registry: Registry,
    fetch: Callable[[str, SecretReferences], Mapping[str, object]],
    alerts: Callable[[bool], Sequence[Alert]],
) -> None:
    """Deliver `alerts(include_values)` to every sink. A sink's failure is logged, and nothing more."""
    if not alerts(False):
        return
    for name in settings.alert_sinks:
        try:
            options = _options(settings, name)
            fetched = fetch(f"dlt_ops.alert_sink.{name}.", options.secrets)
            sink: AlertSink = _build(name, registry.load("alert_sink", name), options, fetched)
        except Exception as error:
            log.error("Alert sink %r cannot be used: %s", name, redact(str(error)))
            continue
        for alert in alerts(options.include_values):
            try:
                sink.send(replace(alert, title=redact(alert.title), body=redact(alert.body)))
            except (Exception, SystemExit) as error:
                log.error("Alert sink %r failed: %s: %s", name, type(error).__name__, redact(str(error)))


def _options(settings: ProjectSettings, name: str) -> _Options:
    try:
        return _Options.model_validate(settings.alert_sink.get(name, {}))
    except ValidationError as error:
        raise ConfigError("\n".join(map(str, describe(error, ("dlt_ops", "alert_sink", name), ())))) from None


def _build(name: str, kind: Callable[..., Any], options: _Options, fetched: Mapping[str, object]) -> Any:
    try:
        return kind(**{**(options.model_extra or {}), **fetched})
    except Exception as error:
        raise PluginError(
            redact(f"alert sink {name!r} cannot be built from [dlt_ops.alert_sink.{name}]: {error}")
        ) from None
