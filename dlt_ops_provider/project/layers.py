"""Where settings come from: config.toml, then a profile's file, then the environment. A later layer wins."""

import ast
import json
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from dlt_ops_provider.errors import ConfigError
from dlt_ops_provider.project.problems import suggest
from dlt_ops_provider.project.settings import ProjectSettings, SourceSettings

CONFIG_FILE = Path(".dlt/config.toml")
PROFILE_VARIABLE = "DLT_OPS_PROFILE"

_VARIABLE = re.compile(r"(?:SOURCES__(?P<source>\w+?)__)?DLT_OPS__(?P<key>.+)")


@dataclass(frozen=True)
class Layer:
    """One file, or one environment variable."""

    name: str
    document: Mapping[str, Any]
    file: Path | None = None

    def has(self, path: Sequence[str]) -> bool:
        return at(self.document, path) is not None


def at(document: Any, path: Sequence[str]) -> Any:
    return reduce(lambda table, key: table.get(key) if isinstance(table, Mapping) else None, path, document)


def merged(*values: Any) -> Any:
    """Tables are merged key by key. Any other value takes the place of the one before it."""
    result = None
    for value in values:
        if value is None:
            continue
        if isinstance(result, Mapping) and isinstance(value, Mapping):
            value = {**result, **{key: merged(result.get(key), each) for key, each in value.items()}}
        result = value
    return result


def profiles_of(root: Path) -> set[str]:
    files = (file.name for kind in ("config", "secrets") for file in (root / ".dlt").glob(f"*.{kind}.toml"))
    return {name.rsplit(".", 2)[0] for name in files}


def read_layers(root: Path, profile: str | None, environment: Mapping[str, str]) -> list[Layer]:
    layers = [_read(root / CONFIG_FILE)]
    if profile and profile not in (known := profiles_of(root)):
        raise ConfigError(
            f"{root} has no profile {profile!r}, as neither .dlt/{profile}.config.toml nor .dlt/{profile}.secrets.toml "
            f"exists; {suggest(profile, known)}"
        )
    if profile and (file := root / f".dlt/{profile}.config.toml").exists():
        layers.append(_read(file))
    files = merged(*(layer.document for layer in layers))
    if "dlt_ops" not in files:
        raise ConfigError(
            f"{root / CONFIG_FILE} has no [dlt_ops] table; add one, or run `dlt-ops init` in an empty folder"
        )
    return [*layers, *_variable_layers(environment, files)]


def _variable_layers(environment: Mapping[str, str], files: Mapping[str, Any]) -> Iterator[Layer]:
    """One layer for each environment variable that sets a `dlt_ops` key. A block's come before its tenants'."""
    found = filter(None, map(_VARIABLE.fullmatch, environment))
    for match in sorted(found, key=lambda match: (len(match["source"] or ""), match["key"])):
        table = ("sources", match["source"].lower(), "dlt_ops") if match["source"] else ("dlt_ops",)
        if match["source"] or not match["key"].startswith("ALERT_SINK__"):  # dlt reads a sink's, as secrets
            keys, model = _keys(match["key"], at(files, table)), SourceSettings if match["source"] else ProjectSettings
            yield Layer(match[0], _nested(table, _nested(keys, _typed(environment[match[0]], keys, model))))


def _read(file: Path) -> Layer:
    try:
        text = file.read_text(encoding="utf-8-sig")
        document = tomllib.loads(text)
    except FileNotFoundError:
        raise ConfigError(f"{file} does not exist; create a project with `dlt-ops init`") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{file} is not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}") from None
    except tomllib.TOMLDecodeError as error:
        reason = str(error).replace("at end of document", f"at line {len(text.splitlines())}, where the file ends")
        raise ConfigError(f"{file}: {reason}") from None
    if not isinstance(document.get("sources", {}), dict):
        raise ConfigError(f"{file}: sources should be tables, one [sources.<name>] for each source")
    return Layer(file.name, document, file)


def _keys(variable: str, table: Any) -> list[str]:
    """A variable's name has no case, so it means the key that the files have, or else the lower-case one."""
    key = variable.partition("__")[0].lower()
    if isinstance(table, dict):
        key = max((each for each in table if f"{variable}__".startswith(f"{each.upper()}__")), key=len, default=key)
    return [key, *_keys(rest, at(table, [key]))] if (rest := variable[len(key) + 2 :]) else [key]


def _typed(text: str, keys: Sequence[str], model: type[BaseModel]) -> Any:
    """Parse a variable's text as a number, boolean, list or table, unless its key takes only text."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError):
            if (value := parse(text)) is not None:
                model.model_validate(_nested(keys, value))  # raises a ValueError if the key takes no such value
                return value
    return text


def _nested(keys: Sequence[str], value: Any) -> Any:
    return reduce(lambda inner, key: {key: inner}, reversed(keys), value)
