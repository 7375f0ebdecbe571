"""Everything that a source declares, joined: the tables in its code, the assertions in its config, and its contract."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from dlt.extract import DltSource

from dlt_ops_provider.checks.plan import Plan, read_plan
from dlt_ops_provider.contracts import model
from dlt_ops_provider.contracts.shape import Shape
from dlt_ops_provider.errors import ConfigError
from dlt_ops_provider.plugins import Registry
from dlt_ops_provider.project import Project, Source
from dlt_ops_provider.project.problems import Problem

if TYPE_CHECKING:
    from dlt_ops_provider.contracts.document import Document, Remark


@dataclass
class Declared:
    """One source's declarations. Each mapping is by resource name."""

    source: Source
    plan: Plan
    """The config's assertions, and then the contract's."""
    shapes: dict[str, Shape]
    document: "Document | None" = None
    positions: dict[str, int] = field(default_factory=dict)
    """Each resource's index in the contract's `schema`."""
    modelled_by_contract: list[str] = field(default_factory=list)
    """The resources whose columns the contract declares in place of a model."""

    @property
    def remarks(self) -> "list[Remark]":
        return sorted(dict.fromkeys(self.document.remarks), key=lambda each: each.line or 0) if self.document else []

    def checks_without_table(self) -> Iterator[Problem]:
        """After-load checks on resources that have no table to query."""
        for name in self.plan.after_load:
            if name in self.shapes and not self.shapes[name].loads:
                message = "only feeds other resources, so it has no table for after-load checks; move them"
                yield Problem((*self.plan.path, name), message)

    def require_valid(self) -> None:
        errors = [remark for remark in self.remarks if not remark.warning]
        if faults := [*self.plan.problems, *self.checks_without_table(), *errors]:
            raise ConfigError("\n".join(map(str, faults)))

    def apply(self, source: DltSource) -> None:
        """Give the contract's models to the resources that have none."""
        settings = self.source.settings
        for resource in {id(each): each for each in (*source.resources.values(), *source.resources.extracted)}.values():
            if resource.name in self.modelled_by_contract:
                evolves = bool(settings.schema_contract_evolve_reason)
                model.apply(resource, self.shapes[resource.name], str(settings.contract), evolves=evolves)


def declare(project: Project, source: Source, registry: Registry, shapes: Mapping[str, Shape] | None) -> Declared:
    """Join a source's declarations. Without `shapes`, each table of the contract is taken to name a resource."""
    declared = Declared(source, read_plan(source, registry), dict(shapes or {}))
    if source.settings.contract:
        from dlt_ops_provider.contracts.binding import bind  # the standard's libraries are slow to import

        bind(declared, project, registry, known=shapes is not None)
    return declared
