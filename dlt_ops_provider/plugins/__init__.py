"""The one registry of everything pluggable. Built-ins arrive through entry points, as any plugin does."""

from dlt_ops_provider.plugins.hookspecs import PluginEntry, PluginKind, SecretBackend
from dlt_ops_provider.plugins.registry import Registry

__all__ = ["PluginEntry", "PluginKind", "Registry", "SecretBackend"]
