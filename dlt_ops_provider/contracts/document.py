"""An ODCS file, validated against the standard's JSON schema and read into its model."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from jsonschema import Draft201909Validator, ValidationError
from open_data_contract_standard.model import OpenDataContractStandard
from pydantic import ValidationError as ModelError

from dlt_ops_provider.contracts import yaml_file
from dlt_ops_provider.contracts.yaml_file import Location, YamlError, YamlFile
from dlt_ops_provider.project.problems import suggest

# The names that 3.0 gave under `rule`, before the standard settled on its metrics.
_METRICS = {
    "duplicateCount": "duplicateValues",
    "validValues": "invalidValues",
    **{name: name for name in ("nullValues", "missingValues", "invalidValues", "duplicateValues", "rowCount")},
}
_MOST_FAULTS = 20


@dataclass(frozen=True)
class Remark:
    """A mistake, or with `warning` a rule that is not enforced. It reads "what is wrong; what to do"."""

    message: str
    file: Path
    line: int | None = None
    warning: bool = False

    def __str__(self) -> str:
        return f"{self.file}{f':{self.line}' if self.line else ''}: {self.message}"


@dataclass
class Document:
    """A contract, with its errors and warnings. `contract` is None if the file is not valid ODCS."""

    file: Path
    source: YamlFile = field(default_factory=YamlFile)
    contract: OpenDataContractStandard | None = None
    remarks: list[Remark] = field(default_factory=list)

    def refuse(self, location: Location, message: str) -> None:
        self.remarks.append(Remark(message, self.file, self.source.line(location)))

    def not_enforced(self, location: Location, rule: str, why: str) -> None:
        message = f"{rule} is not enforced: {why}"
        self.remarks.append(Remark(message, self.file, self.source.line(location), warning=True))


def read_document(file: Path) -> Document:
    try:
        source, contract, faults = _read(yaml_file.read_text(file))
    except YamlError as error:
        return Document(file, remarks=[Remark(f"the contract {error}", file, error.line)])
    document = Document(file, source, contract)
    for location, message in faults[:_MOST_FAULTS]:
        document.refuse(location, f"{'.'.join(map(str, location)) or 'the contract'}: {message}")
    return document


@lru_cache(maxsize=32)  # each stage of a run reads the contract again, and the schema is slow to apply
def _read(text: str) -> tuple[YamlFile, OpenDataContractStandard | None, list[tuple[Location, str]]]:
    source = yaml_file.parse(text)
    data = source.data
    if not isinstance(data, dict):
        return source, None, [((), "should be a mapping with apiVersion, kind, id, version and schema")]
    if not (version := str(data.get("apiVersion", "missing"))).startswith("v3."):
        return source, None, [(("apiVersion",), f"is {version}; only ODCS 3.x is read, as in apiVersion: v3.1.0")]
    if version.startswith("v3.0"):
        _upgrade(data.get("schema"))
    if faults := schema_faults(data):
        return source, None, faults
    try:
        return source, OpenDataContractStandard.model_validate(data), []
    except ModelError as error:
        return source, None, [(item["loc"], item["msg"]) for item in error.errors()]


def schema_faults(data: dict[str, Any]) -> list[tuple[Location, str]]:
    """Where a document breaks the JSON schema that the standard's package ships."""
    validator = _validator()
    paths = [(tuple(error.absolute_path), error) for error in validator.iter_errors(data)]
    for at, kind, element in _nested(data.get("schema"), ("schema",)):
        errors = validator.evolve(schema={"$ref": f"#/$defs/{kind}"}).iter_errors(element)
        paths += [((*at, *error.absolute_path), error) for error in errors]
    # Once anything in a mapping is wrong, the validator also takes all the mapping's keys for unknown ones.
    faults = [
        fault
        for path, error in paths
        if error.validator != "unevaluatedProperties"
        or not any(p[: len(path)] == path and (p != path or e.validator != error.validator) for p, e in paths)
        for fault in _explain(path, error)
    ]
    return list(dict.fromkeys(faults or [(path, error.message[:300]) for path, error in paths]))


def _nested(value: Any, at: Location) -> Iterator[tuple[Location, str, dict[str, Any]]]:
    """The properties within properties, each with the name of its definition in the schema."""
    if isinstance(value, list):
        for position, item in enumerate(value):
            yield from _nested(item, (*at, position))
    elif isinstance(value, dict):
        if len(at) > 4 and at[-1] != "map":
            yield at, "SchemaProperty" if isinstance(at[-1], int) else "SchemaItemProperty", value
        keys = ("key", "value") if at[-1] == "map" else ("properties", "items", "map")
        for key in keys:
            yield from _nested(value.get(key), (*at, key))


def _explain(path: Location, error: ValidationError) -> Iterator[tuple[Location, str]]:
    found: Any = error.instance
    wanted: Any = error.validator_value
    if error.validator in ("unevaluatedProperties", "additionalProperties"):
        local = error.schema["properties"] if error.validator == "additionalProperties" else None  # type: ignore[index]
        unknown = [key for key in found if repr(key) in error.message]
        for key in [key for key in unknown if key not in _known_keys()] or unknown:
            hint = suggest(key, (local or _known_keys()).keys() - {key})
            yield (*path, key), "the standard has no such key here" + (f"; {hint}" if local or "?" in hint else "")
    elif error.validator == "enum":
        yield path, f"{found!r} is not valid; {suggest(str(found), wanted)}"
    elif error.validator == "type":
        advice = "; put it in quotes" if wanted == "string" and isinstance(found, int | float) else ""
        yield path, f"should be of type {wanted}, found {repr(found)[:80]}{advice}"
    elif error.validator == "oneOf" and "mustBe" in str(wanted):
        yield path, "needs exactly one operator, such as mustBe: 0, with a value of the right type"
    elif error.context:
        yield path, f"{repr(found)[:80]} has none of the forms that the standard allows here"
    else:
        yield path, error.message[-300:]


@cache
def _validator() -> Draft201909Validator:
    schema = json.loads(OpenDataContractStandard.json_schema())  # type: ignore[no-untyped-call]
    # As published, the branch for maps also takes in a property without a logicalType, which the standard allows.
    for branch in schema["$defs"]["SchemaBaseProperty"]["allOf"]:
        if branch.get("then", {}).get("required") == ["map"]:
            branch["if"]["required"] = ["logicalType"]
    # Applied recursively, it takes more than twice as long with each level, so `_nested` does the descending.
    for name in ("SchemaBaseProperty", "SchemaItemProperty"):
        text = re.sub(
            r'"\$ref": "#/\$defs/Schema(Item)?Property"', '"type": "object"', json.dumps(schema["$defs"][name])
        )
        schema["$defs"][name] = json.loads(text)
    return Draft201909Validator(schema)


@cache
def _known_keys() -> dict[str, None]:
    return dict.fromkeys(re.findall(r'"(\w+)": \{', json.dumps(_validator().schema)))


def _upgrade(elements: Any) -> None:
    """Restate 3.0's library rules, which the current schema refuses. One without a metric is kept as text."""
    if not isinstance(elements, list):
        return
    for element in elements:
        if isinstance(element, dict):
            _upgrade(element.get("properties"))
            _upgrade([element.get("items")])
            if isinstance(element.get("quality"), list):
                for rule in element["quality"]:
                    _upgrade_rule(rule)


def _upgrade_rule(rule: Any) -> None:
    if not (isinstance(rule, dict) and isinstance(rule.get("rule"), str)) or "metric" in rule:
        return
    name = rule.pop("rule")
    if name not in _METRICS:
        rule.clear()
        rule.update(type="text", name=name)
        return
    rule["metric"] = _METRICS[name]
    if "validValues" in rule:
        rule["arguments"] = {"validValues": rule.pop("validValues")}
        if not any(key.startswith("must") for key in rule):
            rule["mustBe"] = 0
