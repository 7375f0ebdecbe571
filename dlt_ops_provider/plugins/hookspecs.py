"""What a plugin offers. Each axis is the entry-point group `dlt_ops.<axis>`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import pluggy

hookspec = pluggy.HookspecMarker("dlt_ops")
hookimpl = pluggy.HookimplMarker("dlt_ops")

PluginKind = Literal["validators", "assertion", "destination", "secret_backend", "alert_sink"]


@dataclass(frozen=True)
class PluginEntry:
    """One named object from one distribution. It is imported only when `load` is called."""

    axis: PluginKind
    name: str
    distribution: str
    target: str
    load: Callable[[], Any]


@hookspec
def dlt_ops_offers(axis: PluginKind) -> list[PluginEntry]:
    """What this plugin offers on an axis."""
    raise NotImplementedError


class SecretBackend(Protocol):
    """Where `secrets = { key = { <backend's name> = "<reference>" } }` is looked up. Built without arguments."""

    def fetch(self, reference: str) -> object:
        """Return the secret, as text or a dict, or raise `SecretError` naming the reference."""
