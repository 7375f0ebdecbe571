"""The pluggy manager, the choice between plugins that share a name, and whether each plugin can be used."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points
from typing import Any, Literal, get_args

import pluggy
from packaging.utils import canonicalize_name

from dlt_ops_provider.errors import PluginError
from dlt_ops_provider.plugins import hookspecs
from dlt_ops_provider.plugins.hookspecs import PluginEntry, PluginKind, hookimpl
from dlt_ops_provider.project.problems import suggest


class Distribution:
    """An installed distribution's entry points, as a pluggy plugin."""

    def __init__(self, offers: list[PluginEntry]) -> None:
        self._offers = offers

    @hookimpl
    def dlt_ops_offers(self, axis: PluginKind) -> list[PluginEntry]:
        return [offer for offer in self._offers if offer.axis == axis]


@cache
def manager() -> pluggy.PluginManager:
    """The process's manager, with one plugin for each distribution that has entry points of ours."""
    offers = defaultdict(list)
    points = entry_points()
    for axis in get_args(PluginKind):
        for point in points.select(group=f"dlt_ops.{axis}"):
            distribution = canonicalize_name(point.dist.name if point.dist else point.module)
            offers[distribution].append(PluginEntry(axis, point.name, distribution, point.value, point.load))
    plugins = pluggy.PluginManager("dlt_ops")
    plugins.add_hookspecs(hookspecs)
    for distribution, offered in offers.items():
        plugins.register(Distribution(offered), distribution)
    return plugins


def is_built_in(offer: PluginEntry | None) -> bool:
    return offer is not None and offer.target.startswith("dlt_ops_provider.")


@dataclass(frozen=True)
class PluginStatus:
    axis: PluginKind
    name: str
    offer: PluginEntry | None
    """None for a pick whose plugin is not installed."""
    state: Literal["ok", "not picked", "broken", "collision", "stale pick"]
    error: str | None = None


class Registry:
    """The installed plugins as one project sees them, given its `[dlt_ops.plugins.<axis>]` picks."""

    def __init__(self, picks: Mapping[str, Mapping[str, str]]) -> None:
        self.picks = picks

    def offers(self, axis: PluginKind) -> list[PluginEntry]:
        """Everything offered on an axis, including plugins that share a name."""
        offers = [offer for offered in manager().hook.dlt_ops_offers(axis=axis) for offer in offered]
        return sorted(offers, key=lambda offer: (offer.name, offer.distribution))

    def names(self, axis: PluginKind) -> list[str]:
        return sorted({offer.name for offer in self.offers(axis)})

    def choose(self, axis: PluginKind, name: str) -> PluginEntry:
        """The offer that goes by `name` in this project."""
        candidates = {offer.distribution: offer for offer in self.offers(axis) if offer.name == name}
        if not candidates:
            raise PluginError(
                f"no {axis} plugin is named {name!r}; {suggest(name, self.names(axis))} "
                f"(plugins register under the entry-point group 'dlt_ops.{axis}')"
            )
        if pick := self.picks.get(axis, {}).get(name):
            if canonicalize_name(pick) not in candidates:
                raise PluginError(
                    f"dlt_ops.plugins.{axis}.{name}: {pick!r} does not offer this plugin; {suggest(pick, candidates)}"
                )
            return candidates[canonicalize_name(pick)]
        if len(candidates) > 1:
            raise PluginError(
                f"{axis} plugin {name!r} is offered by {' and '.join(candidates)}; "
                f'pick one under [dlt_ops.plugins.{axis}], as in {name} = "{next(iter(candidates))}"'
            )
        return next(iter(candidates.values()))

    def load(self, axis: PluginKind, name: str) -> Any:
        offer = self.choose(axis, name)
        try:
            return offer.load()
        except (Exception, SystemExit) as error:
            raise PluginError(
                f"{axis} plugin {name!r} of {offer.distribution} failed to load: {type(error).__name__}: {error}; "
                f"repair or uninstall {offer.distribution}"
            ) from error

    def statuses(self, *, load_built_in: bool = True) -> list[PluginStatus]:
        """Load every plugin in use. Where the project picks one of several with a name, the others are not imported.

        Without `load_built_in`, our own are taken to work, which spares a run the destinations that it does not use.
        """
        found = []
        for axis in get_args(PluginKind):
            offers, picks = self.offers(axis), self.picks.get(axis, {})
            found += [self._status(offer, load=load_built_in or not is_built_in(offer)) for offer in offers]
            for name in sorted(picks.keys() - {offer.name for offer in offers}):
                error = f"no such plugin is installed; install {picks[name]} or drop the pick"
                found.append(PluginStatus(axis, name, None, "stale pick", f"dlt_ops.plugins.{axis}.{name}: {error}"))
        return found

    def _status(self, offer: PluginEntry, *, load: bool) -> PluginStatus:
        axis, name = offer.axis, offer.name
        try:
            if self.choose(axis, name) is not offer:
                return PluginStatus(axis, name, offer, "not picked")
        except PluginError as error:
            picked = name in self.picks.get(axis, {})
            return PluginStatus(axis, name, offer, "stale pick" if picked else "collision", str(error))
        try:
            if load:
                self.load(axis, name)
        except PluginError as error:
            return PluginStatus(axis, name, offer, "broken", str(error))
        return PluginStatus(axis, name, offer, "ok")
