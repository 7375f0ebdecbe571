"""`for_each`: one block of config that stands for a source for each tenant."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dlt_ops_provider.project.layers import at
from dlt_ops_provider.project.problems import Problem, salvage
from dlt_ops_provider.project.settings import SourceSettings

EACH = "{each}"


@dataclass(frozen=True)
class Tenant:
    """One entry of a block's `for_each`."""

    block: str
    each: str

    @property
    def name(self) -> str:
        return f"{self.block}_{self.each}"

    def fill(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {self.fill(key): self.fill(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.fill, value))
        return value.replace(EACH, self.each) if isinstance(value, str) else value

    def in_block(self, path: Sequence[str]) -> tuple[str, ...]:
        """Where the block has the setting that the tenant has at `path`."""
        return tuple(self.block if key == self.name else key for key in path)


def tenants_of(sections: Mapping[str, Any]) -> dict[str, Tenant]:
    """By their sources' names. A block whose list has a mistake has none, and is a source with that problem."""
    lists = {block: found for block in sections if (found := at(sections, (block, "dlt_ops", "for_each")))}
    sound = {block: salvage(SourceSettings, {"for_each": found}, ())[0].for_each for block, found in lists.items()}
    tenants = (Tenant(block, each) for block, found in sound.items() for each in found or ())
    return {tenant.name: tenant for tenant in tenants}


def collisions(sections: Mapping[str, Any], tenants: Mapping[str, Tenant]) -> Iterator[Problem]:
    """Two blocks that spell one name, as `app` with `eu_x` and `app_eu` with `x` do."""
    for block in sections:
        for name in tenants_of({block: sections[block]}):
            if tenants[name].block != block:
                message = f"makes the source {name!r}, as [sources.{tenants[name].block}] does; rename one"
                yield Problem(("sources", block, "dlt_ops", "for_each"), message)


def unfilled(value: Any, path: tuple[str, ...]) -> Iterator[Problem]:
    """The settings of a source without `for_each` that expect one."""
    if isinstance(value, Mapping):
        for key in value.keys() - {"assertions", "description"}:
            yield from unfilled(value[key], (*path, key))
    elif isinstance(value, str) and EACH in value:
        yield Problem(path, f"has {EACH}, but the source has no for_each; list its tenants there")
