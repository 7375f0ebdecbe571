"""Columns whose values must not be shown: `sensitive_columns`."""

import json
from collections.abc import Iterable
from typing import Any

from dlt_ops_provider.project import Project, Source
from dlt_ops_provider.project.redaction import MASK
from dlt_ops_provider.tables.names import plain


class Sensitive:
    """A name covers that field at any depth, and everything inside it. Names match as dlt normalizes them."""

    def __init__(self, columns: Iterable[str] = (), *, everything: bool = False) -> None:
        self._paths = ["."] if everything else [_path(column) for column in columns]

    @classmethod
    def of(cls, project: Project, source: Source) -> "Sensitive":
        """While the config has a mistake, which may be in `sensitive_columns`, no value is known to be safe."""
        columns = [*project.settings.sensitive_columns, *source.settings.sensitive_columns]
        return cls(columns, everything=bool(project.problems or source.problems))

    def __bool__(self) -> bool:
        return bool(self._paths)

    def covers(self, column: str) -> bool:
        """Whether a column is sensitive, or lies inside one that is."""
        return any(path in _path(column) for path in self._paths)

    def mask(self, value: Any, column: str = "") -> Any:
        """A row, or the value of `column`, with the sensitive parts replaced."""
        if not self:
            return value
        if column and self.covers(column):
            return MASK
        if isinstance(value, dict):
            return {key: self.mask(item, f"{column}.{key}") for key, item in value.items()}
        if isinstance(value, list):
            return [self.mask(item, column) for item in value]
        return self._mask_json(value, column) if isinstance(value, str) and "{" in value else value

    def _mask_json(self, text: str, column: str) -> str:
        try:
            parsed = json.loads(text)
        except (ValueError, RecursionError):  # it may be JSON that was cut short, or an object's repr
            letters = plain(text).replace("_", "")
            return MASK if any(path.split(".")[-2].replace("_", "") in letters for path in self._paths) else text
        masked = self.mask(parsed, column)
        return text if masked == parsed else json.dumps(masked, ensure_ascii=False)


def _path(column: str) -> str:
    parts = (part for part in column.replace("__", ".").split(".") if part.strip())
    return "." + "".join(f"{plain(part)}." for part in parts)
