"""The rules that the installed plugins offer, and the project's switches on them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Self

from dlt_ops_provider.plugins import Registry
from dlt_ops_provider.plugins.registry import PluginStatus, is_built_in
from dlt_ops_provider.project import Project, Source
from dlt_ops_provider.project.problems import Problem, suggest
from dlt_ops_provider.rules.spec import RuleSpec

ALWAYS_ON = (
    "config",
    "contract",
    "policy",
    "plugins",
    "import",
    "validation_coverage",
    "rule_exemptions.import_safety",
)


@dataclass(frozen=True)
class Rule:
    """A rule, and the name of the `validators` plugin that it came from."""

    spec: RuleSpec
    plugin: str


@dataclass
class Catalog:
    rules: dict[str, Rule] = field(default_factory=dict)
    plugins: list[PluginStatus] = field(default_factory=list)

    @classmethod
    def load(cls, registry: Registry, *, load_built_in: bool = True) -> Self:
        catalog = cls(plugins=registry.statuses(load_built_in=load_built_in))
        # Ours go first, so that a clash of ids is blamed on the other plugin.
        for position, status in sorted(enumerate(catalog.plugins), key=lambda entry: not is_built_in(entry[1].offer)):
            if status.axis != "validators" or status.state != "ok":
                continue
            if fault := catalog._add(registry, status.name):
                assert status.offer
                owner = status.offer.distribution
                error = f"validators plugin {status.name!r} of {owner} {fault}; repair or uninstall {owner}"
                catalog.plugins[position] = replace(status, state="broken", error=error)
        return catalog

    @property
    def faults(self) -> list[PluginStatus]:
        """The plugins that cannot be used, with a collision counted once."""
        return list({status.error: status for status in self.plugins if status.error}.values())

    def states(self, project: Project) -> dict[str, bool]:
        return {name: project.settings.rules.get(name, rule.spec.default_on) for name, rule in self.rules.items()}

    def unknown_switches(self, project: Project) -> Iterator[Problem]:
        return self._unknown(("dlt_ops", "rules"), project.settings.rules)

    def unknown_exemptions(self, source: Source) -> Iterator[Problem]:
        return self._unknown(("sources", source.name, "dlt_ops", "rule_exemptions"), source.settings.rule_exemptions)

    def _unknown(self, table: tuple[str, ...], names: Iterable[str]) -> Iterator[Problem]:
        for name in names:
            if name in ALWAYS_ON:
                yield Problem((*table, name), "is always on, and is not a rule; remove this key")
            elif name not in self.rules:
                yield Problem((*table, name), f"unknown rule id; {suggest(name, self.rules)}")

    def _add(self, registry: Registry, plugin: str) -> str | None:
        """Take all of a plugin's rules, or none and say why."""
        try:
            specs = list(registry.load("validators", plugin)())
        except (Exception, SystemExit) as error:
            return f"failed to list its rules: {type(error).__name__}: {error}"
        rules = dict(self.rules)
        for spec in specs:
            if not isinstance(spec, RuleSpec):
                return f"returned a {type(spec).__name__} in place of a RuleSpec"
            if spec.id in rules or spec.id in ALWAYS_ON:
                return f"offers the rule id {spec.id!r}, which is taken"
            rules[spec.id] = Rule(spec, plugin)
        self.rules = rules
        return None
