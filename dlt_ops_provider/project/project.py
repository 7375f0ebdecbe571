"""A project as `.dlt/config.toml` describes it. No user code runs here."""

import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import Any, Self
from zoneinfo import ZoneInfo

from dlt_ops_provider.errors import ConfigError
from dlt_ops_provider.project.checkout import data_folder
from dlt_ops_provider.project.discovery import SourceModule, discover, source_files
from dlt_ops_provider.project.problems import Problem, salvage, suggest
from dlt_ops_provider.project.settings import ProjectSettings, SourceSettings

CONFIG_FILE = Path(".dlt/config.toml")


@dataclass(frozen=True)
class Source:
    """One source's config. Where `problems` is not empty, `settings` holds only the keys that are sound."""

    name: str
    settings: SourceSettings
    destination: str | None
    dataset: str | None
    problems: tuple[Problem, ...]

    @property
    def pipeline_name(self) -> str:
        return f"{self.name}_pipeline"

    @property
    def zone(self) -> ZoneInfo:
        return ZoneInfo(self.settings.timezone)


@dataclass(frozen=True)
class Project:
    """A folder whose `.dlt/config.toml` has a `[dlt_ops]` table."""

    root: Path
    settings: ProjectSettings
    problems: tuple[Problem, ...]
    """Mistakes outside any one source's tables, which stop every source."""
    sections: Mapping[str, Any]
    """Everything under `[sources]`, dlt's own sections included."""
    destinations: Mapping[str, Any]
    """Everything under `[destination]`."""
    data_folder: Path
    """Where its local files go."""

    @classmethod
    def load(cls, root: str | os.PathLike[str]) -> Self:
        """Read the project at `root`. Only a config file that cannot be read at all raises."""
        folder = Path(root).expanduser().resolve()
        file = folder / CONFIG_FILE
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
        if "dlt_ops" not in document:
            raise ConfigError(f"{file} has no [dlt_ops] table; add one, or run `dlt-ops init` in an empty folder")
        settings, problems = salvage(ProjectSettings, document["dlt_ops"], ("dlt_ops",))
        sections = document.get("sources", {})
        if not isinstance(sections, dict):
            raise ConfigError(f"{file}: sources should be tables, one [sources.<name>] for each source")
        stray = document.get("source")
        if isinstance(stray, dict) and any(isinstance(table, dict) and "dlt_ops" in table for table in stray.values()):
            problems.append(Problem(("source",), "unknown table; did you mean 'sources'?"))
        destinations = found if isinstance(found := document.get("destination"), dict) else {}
        return cls(folder, settings, tuple(problems), sections, destinations, data_folder(folder))

    @classmethod
    def find(cls, start: Path) -> Self:
        """Read the nearest project at or above `start`."""
        folders = (start, *start.parents)
        return cls.load(next((folder for folder in folders if (folder / CONFIG_FILE).is_file()), start))

    @cached_property
    def configured(self) -> list[str]:
        """The sources that get a DAG: sections with a `dlt_ops` table, or that were plainly meant to have one."""
        stems = {file.stem for file in source_files(self.root)}
        return [
            name
            for name, section in self.sections.items()
            if isinstance(section, dict) and ("dlt_ops" in section or name in stems or _misspelt_tables(section))
        ]

    @cached_property
    def modules(self) -> list[SourceModule]:
        """Every source that the project's Python files define, found without importing them."""
        return discover(self.root)

    @property
    def names(self) -> list[str]:
        """Every source that is configured or defined."""
        return sorted({*self.configured, *(module.name for module in self.modules)})

    def source(self, name: str) -> Source:
        """A source's config, with its mistakes listed rather than raised."""
        if name not in self.configured and name not in self.names:
            raise ConfigError(f"{self.root} has no source {name!r}; {suggest(name, self.names)}")
        section = self.sections.get(name)
        section = section if isinstance(section, dict) else {}
        path = ("sources", name, "dlt_ops")
        settings, problems = salvage(SourceSettings, section.get("dlt_ops", {}), path)
        problems += [Problem((*path[:2], key), "did you mean 'dlt_ops'?") for key in _misspelt_tables(section)]
        problems += [
            Problem((*path[:2], key), f"has no effect here; move it under [sources.{name}.dlt_ops]")
            for key in ("assertions", "rule_exemptions")
            if key in section
        ]
        if not re.fullmatch(r"[a-z_][a-z0-9_]*", name):
            problems.append(Problem(path[:2], "dlt needs a source's name in lower-case letters, digits and '_'"))
        if settings.uses and any(file.stem == name for file in source_files(self.root)):
            problems.append(Problem((*path, "uses"), f"the source also has a module, source/{name}.py; keep one"))
        destination = settings.destination or self.settings.default_destination
        dataset = settings.dataset or self.settings.default_dataset
        reported = {problem.path for problem in (*problems, *self.problems)}
        for key, value, fix in (
            ("schedule", settings.schedule, 'set a preset such as "@daily" or "@manual", or a cron expression'),
            ("destination", destination, "set it here, or set default_destination under [dlt_ops]"),
            ("dataset", dataset, "set it here, or set default_dataset under [dlt_ops]"),
        ):
            if value is None and not reported & {path, (*path, key), ("dlt_ops", f"default_{key}")}:
                problems.append(Problem((*path, key), f"is missing; {fix}"))
        return Source(name, settings, destination, dataset, tuple(problems))

    def module(self, name: str) -> SourceModule:
        """The one module that defines a source."""
        found = [module for module in self.modules if module.name == name]
        if not found:
            raise ConfigError(
                f'source {name!r} has no module; define @dlt.source(name="{name}") in <pipeline>/source/{name}.py'
            )
        if len(found) > 1:
            places = " and ".join(f"{module.file.relative_to(self.root)}:{module.line}" for module in found)
            raise ConfigError(f"source {name!r} is defined more than once, in {places}; rename or remove one")
        return found[0]


def _misspelt_tables(section: Mapping[str, Any]) -> list[str]:
    return [key for key in section if key != "dlt_ops" and get_close_matches(key.lower(), ["dlt_ops"], cutoff=0.8)]
