"""Joins a contract's tables to a source's resources, and finds where the two disagree."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from open_data_contract_standard.model import SchemaObject

from dlt_ops_provider.checks.after_load import dialect_of
from dlt_ops_provider.checks.builtin import Custom
from dlt_ops_provider.checks.plan import Assertion, read_plan
from dlt_ops_provider.checks.policy import Policy
from dlt_ops_provider.checks.types import KeyCheck, RowCheck
from dlt_ops_provider.contracts import guarantees
from dlt_ops_provider.contracts.document import Document, read_document
from dlt_ops_provider.contracts.properties import column_name, column_of, fits, type_of
from dlt_ops_provider.contracts.shape import Column, Shape
from dlt_ops_provider.contracts.translation import Translation, key_of
from dlt_ops_provider.contracts.yaml_file import Location
from dlt_ops_provider.plugins import Registry
from dlt_ops_provider.project import Project
from dlt_ops_provider.project.problems import suggest
from dlt_ops_provider.tables.names import plain, plain_set

if TYPE_CHECKING:
    from dlt_ops_provider.contracts.declared import Declared


def bind(declared: "Declared", project: Project, registry: Registry, *, known: bool) -> None:
    """Add the source's contract to its declarations. `known` says whether the source's resources are known."""
    document = declared.document = read_document(project.root / (declared.source.settings.contract or ""))
    if not (contract := document.contract):
        return
    if not contract.schema_:
        document.refuse(("schema",), "the contract describes no table; list the source's resources under schema")
    for position, promise in enumerate(contract.slaProperties or ()):
        document.not_enforced(("slaProperties", position), f"the SLA {promise.property!r}", "no SLA is measured")
    binding = _Binding(declared, document, contract.schema_ or [], project, registry)
    for position, table in enumerate(binding.tables):
        binding.match(table, position, known)
    for resource, position in declared.positions.items():
        binding.join(resource, position)


@dataclass
class _Binding:
    declared: "Declared"
    document: Document
    tables: list[SchemaObject]
    project: Project
    registry: Registry

    def match(self, table: SchemaObject, position: int, known: bool) -> None:
        """Find an object's resource: by the resource's name, or else by its table's."""
        shapes, at, name = self.declared.shapes, ("schema", position), table.name or ""
        physical = plain(table.physicalName or name)
        if not known:
            shapes.setdefault(name, Shape(table=physical))
        found = [each for each in shapes if plain(each) == plain(name)]
        found = found or [each for each, shape in shapes.items() if plain(shape.table) == physical]
        if not found:
            self.document.refuse(at, f"{name}: the source has no such resource or table; {suggest(name, shapes)}")
        for resource in found:
            if resource in self.declared.positions:
                self.document.refuse(at, f"{name}: resource {resource!r} is described twice; keep one")
            elif table.physicalName and plain(shapes[resource].table) != physical:
                message = f"physicalName is {table.physicalName!r}, but the resource loads {shapes[resource].table!r}"
                self.document.refuse((*at, "physicalName"), f"{name}: {message}; change one of them")
            self.declared.positions.setdefault(resource, position)

    def join(self, resource: str, position: int) -> None:
        declared, table, at = self.declared, self.tables[position], ("schema", position)
        source, shape = declared.source, declared.shapes[resource]
        own = [g for each in declared.plan.of(resource) for g in guarantees.of_assertion(each)]
        for location, message in self._disagreements(table, shape, own):
            self.document.refuse((*at, *location), f"{table.name}: {message}")
        if shape.model:
            own += guarantees.of_columns(shape.columns)
        found = Translation(
            self.document,
            table,
            at,
            dialect_of(source.destination),
            self._resolve,
            lambda rules: read_plan(source, self.registry, {resource: rules}),
        ).read()
        stamp = plain(self.project.settings.load_timestamp_column or "")
        added: list[Assertion] = []
        for assertion, location in found:
            promises = list(guarantees.of_assertion(assertion))
            existing = (*declared.plan.of(resource), *added)
            if any((each.check, each.policy) == (assertion.check, assertion.policy) for each in existing):
                continue
            # What is enforced already, perhaps by quarantine, must not fail the run a second time.
            blocking = promises and all(promise.tolerance for promise in promises)
            if blocking and all(any(mine.includes(promise) for mine in own) for promise in promises):
                continue
            if isinstance(assertion.check, Custom):
                why = "a contract runs no code; declare the predicate in config.toml"
                self.document.not_enforced(location, f"{table.name}: {assertion.name}", why)
            elif isinstance(assertion.check, RowCheck | KeyCheck) and stamp in plain_set(assertion.check.columns):
                if assertion.type != "not_null":
                    why = "the column is added after the checks"
                    self.document.not_enforced(location, f"{table.name}: {assertion.key}", why)
            else:
                added.append(assertion)
                own += promises
        declared.plan.add(resource, [self._with_policy(resource, each) for each in added])
        self._warn_unique_per_load(resource, table, found)
        self._merge(resource, table, stamp)

    def _with_policy(self, resource: str, assertion: Assertion) -> Assertion:
        """Apply config's quarantine policy to a contract's check. Config cannot let the failing rows load."""
        table = self.declared.source.settings.assertions.get(resource)
        quarantines = isinstance(table, dict) and table.get("on_failure") == "quarantine"
        if assertion.type == "not_null":  # as a model's required field would be
            checks = self.declared.plan.of(resource)
            quarantines |= any(each.type == "schema" and each.policy.on_failure == "quarantine" for each in checks)
        if quarantines and assertion.policy == Policy() and isinstance(assertion.check, RowCheck | KeyCheck):
            return replace(assertion, policy=Policy(on_failure="quarantine"))
        return assertion

    def _merge(self, resource: str, table: SchemaObject, stamp: str) -> None:
        shape = self.declared.shapes[resource]
        columns = {column_name(p): column_of(p) for p in table.properties or () if plain(column_name(p)) != stamp}
        if shape.model:
            columns = _enriched(shape.columns, columns)
        elif columns:
            columns = _enriched(columns, shape.columns)
            self.declared.modelled_by_contract.append(resource)
        changes = {"columns": columns or shape.columns, "key": shape.key or key_of(table)}
        self.declared.shapes[resource] = shape.model_copy(update=changes)

    def _disagreements(
        self, table: SchemaObject, shape: Shape, own: Sequence[guarantees.Guarantee]
    ) -> Iterator[tuple[Location, str]]:
        key = key_of(table)
        if key and shape.key and plain_set(key) != plain_set(shape.key):
            yield (), f"the key is ({', '.join(key)}), but the resource's is ({', '.join(shape.key)}); change one"
        listed = Counter(plain(column_name(each)) for each in table.properties or ())
        in_code = {plain(name): column for name, column in shape.columns.items()}
        injected = plain_set(self.project.added_columns(self.declared.source))
        checked = {each.subject for each in own}
        code = f"the model {shape.model}" if shape.model else "the resource's hints"
        for position, element in enumerate(table.properties or ()):
            name, at = column_name(element), ("properties", position)
            column = in_code.get(plain(name))
            if listed[plain(name)] > 1:
                yield at, f"column {name!r} is listed twice; keep one"
            elif column is None:
                if shape.model and plain(name) not in injected:
                    yield at, f"column {name!r} is not in {code}; {suggest(name, shape.columns)}"
            elif not fits(element, column.type):
                yield at, f"column {name!r} is {type_of(element)} here but {column.type} in {code}; change one"
            elif shape.model and column.required and element.required is False and not element.primaryKey:
                yield at, f"column {name!r} is optional here but required in {code}; change one"
            elif shape.model and element.required and not (column.required or ("not_null", plain(name)) in checked):
                yield at, f"column {name!r} is required here but optional in {code}; change one"
        if shape.model and listed:
            for name in shape.columns:
                if plain(name) not in {*listed, *injected}:
                    yield ("properties",), f"{code} has the column {name!r}, and the contract does not; add it"

    def _warn_unique_per_load(
        self, resource: str, table: SchemaObject, found: Sequence[tuple[Assertion, Location]]
    ) -> None:
        """The gate sees one load. That makes a table unique only if the load replaces it, or merges on that key."""
        shape = self.declared.shapes[resource]
        if shape.disposition in ("replace", None) or not shape.loads:
            return
        unique = [
            plain_set(each.check.columns) for each in self.declared.plan.of(resource) if each.type == "unique_in_table"
        ]
        if shape.disposition == "merge" and shape.key:
            unique.append(plain_set(shape.key))
        for assertion, at in found:
            columns = assertion.check.columns
            if assertion.type in ("unique", "unique_columns") and not any(key <= plain_set(columns) for key in unique):
                unique.append(plain_set(columns))
                self.document.not_enforced(
                    at,
                    f"{table.name}: uniqueness of ({', '.join(columns)}) across loads",
                    f"it holds within each; merge on that key, or add unique_in_table = {list(columns)} to config.toml",
                )

    def _resolve(self, reference: str) -> tuple[str, str] | None:
        """The table and column of `orders.id`, or of `schema/<id>/properties/<id>`."""
        by_id = re.fullmatch(r"/?schema/([\w-]+)/properties/([\w-]+)", reference)
        if not (found := by_id or re.fullmatch(r"([^./#]+)\.([^./#]+)", reference)):
            return None
        table, column = found.groups()
        for position, each in enumerate(self.tables):
            if table in (each.name, each.id if by_id else each.physicalName):
                known = (p for p in each.properties or () if column in (p.name, p.id if by_id else None))
                loaded = (self.declared.shapes[r].table for r, at in self.declared.positions.items() if at == position)
                return next(loaded, each.physicalName or table), next(map(column_name, known), column)
        return None if by_id else (table, column)


def _enriched(columns: Mapping[str, Column], others: Mapping[str, Column]) -> dict[str, Column]:
    """The columns, with the descriptions and sizes that another declaration of them adds."""
    known, result = {plain(name): column for name, column in others.items()}, {}
    for name, column in columns.items():
        other = known.get(plain(name), Column())
        changes = {
            "description": column.description or other.description,
            "sizes": [*column.sizes, *other.sizes],
            "fields": _enriched(column.fields, other.fields),
        }
        result[name] = column.model_copy(update=changes)
    return result
