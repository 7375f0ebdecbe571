"""Fetches the secrets that a source declares, from the backends that it names."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import dlt

from dlt_ops_provider.errors import DltOpsError, SecretError
from dlt_ops_provider.plugins import Registry, SecretBackend
from dlt_ops_provider.project import Source, redaction
from dlt_ops_provider.project.settings import SecretReferences


@dataclass(frozen=True)
class SecretRequest:
    """Fill dlt's dotted `key` from `backend`."""

    key: str
    backend: str
    reference: str


def requests_for(prefix: str, table: SecretReferences) -> list[SecretRequest]:
    """What a `secrets` table asks for, under dlt's section `prefix`."""
    return [SecretRequest(prefix + key, *wanted) for key, reference in table.items() for wanted in reference.items()]


def source_secrets(source: Source) -> list[SecretRequest]:
    """What `airflow_var` and the `secrets` table ask for."""
    settings = source.settings
    shorthand = {settings.airflow_var_key: {"airflow_var": settings.airflow_var}} if settings.airflow_var else {}
    return requests_for(f"sources.{source.name}.", {**shorthand, **settings.secrets})


def destination_secrets(source: Source) -> list[SecretRequest]:
    """What `destination_conn` asks for."""
    conn = source.settings.destination_conn
    return [SecretRequest(f"destination.{source.destination}.credentials", "airflow_conn", conn)] if conn else []


def fetch(requests: Iterable[SecretRequest], registry: Registry, *, prefer_local: bool) -> dict[str, Any]:
    """The requested values by key. With `prefer_local`, one that dlt already resolves is not fetched."""
    values: dict[str, Any] = {}
    missing = []
    for request in requests:
        if prefer_local and _dlt_resolves(request.key):
            continue
        backend: SecretBackend = registry.load("secret_backend", request.backend)()
        try:
            values[request.key] = backend.fetch(request.reference)
        except DltOpsError as error:
            variable = request.key.upper().replace(".", "__")
            local = f", or set it in .dlt/secrets.toml or as {variable}" if prefer_local else ""
            missing.append(f"{request.key}: {error}{local}")
        else:
            redaction.remember_setting(request.key, values[request.key])
    if missing:
        raise SecretError("\n".join(missing))
    return values


def _dlt_resolves(dotted: str) -> bool:
    """Whether the environment or secrets.toml holds the key, in its own section or one that dlt falls back to."""
    *sections, key = dotted.split(".")
    for depth in range(len(sections), -1, -1):
        # Credentials given field by field in the environment have no value under their own key.
        for leaf in (key, f"{key}.password", f"{key}.private_key", f"{key}.database"):
            if dlt.secrets.get(".".join([*sections[:depth], leaf])) is not None:
                return True
    return False
