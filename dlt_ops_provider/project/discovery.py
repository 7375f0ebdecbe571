"""Finds projects and their `@dlt.source` functions by reading files, never by running them."""

import ast
import os
from dataclasses import dataclass
from pathlib import Path

from dlt_ops_provider.project.layers import CONFIG_FILE


@dataclass(frozen=True)
class SourceModule:
    """Where a source is defined: `<pipeline>/source/<file>.py`."""

    name: str
    file: Path
    function: str | None
    """None where the file cannot be parsed; importing it gives the reason."""
    line: int
    block: str | None = None
    """For a tenant, the name in the `@dlt.source` decorator, which all tenants share."""

    @property
    def written_name(self) -> str:
        return self.block or self.name

    @property
    def pipeline_dir(self) -> Path:
        return self.file.parent.parent

    @property
    def dotted_path(self) -> str:
        return f"{self.pipeline_dir.name}.source.{self.file.stem}"


def source_files(root: Path) -> list[Path]:
    files = root.glob("*/source/*.py")
    return sorted(f for f in files if not any(part.startswith((".", "_")) for part in f.relative_to(root).parts))


def discover(root: Path) -> list[SourceModule]:
    """Every source of the project. A file that cannot be parsed counts as one source, named as the file is."""
    return [module for file in source_files(root) for module in _sources_in(file)]


def dlt_decorator(function: ast.FunctionDef | ast.AsyncFunctionDef, *names: str) -> ast.expr | None:
    """The decorator `@<name>` or `@<anything>.<name>` of a function, called or bare."""
    for decorator in function.decorator_list:
        target = decorator.func if isinstance(decorator, ast.Call) else decorator
        if getattr(target, "attr", getattr(target, "id", None)) in names:
            return decorator
    return None


def keyword(call: ast.expr, name: str) -> ast.expr | None:
    """The expression passed as `name=` in a call."""
    return next((given.value for given in getattr(call, "keywords", ()) if given.arg == name), None)


def _sources_in(file: Path) -> list[SourceModule]:
    try:
        tree = ast.parse(file.read_bytes(), str(file))
    except (SyntaxError, ValueError, OSError) as error:
        return [SourceModule(file.stem, file, None, getattr(error, "lineno", None) or 1)]
    found = []
    for node in tree.body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and (decorator := dlt_decorator(node, "source")):
            match keyword(decorator, "name"):
                case ast.Constant(str(name)):
                    pass
                case None:
                    name = node.name.removesuffix("_source")
                case _:
                    name = file.stem
            found.append(SourceModule(name, file, node.name, decorator.lineno))
    return found


def is_project(folder: Path) -> bool:
    """Whether a folder's dlt config mentions `dlt_ops`. It is not parsed, so that a broken project is still found."""
    file = folder / CONFIG_FILE
    return file.is_file() and b"dlt_ops" in file.read_bytes()


def projects_under(folder: Path) -> list[Path]:
    """The projects at or below a folder, leaving out hidden folders and virtual environments."""
    found, seen = [], set()
    for parent, folders, files in os.walk(folder, followlinks=True):  # git-sync delivers DAGs through a link
        real = Path(parent).resolve()
        if real in seen or "pyvenv.cfg" in files:
            folders.clear()
        elif is_project(real):
            found.append(real)
        seen.add(real)
        folders[:] = [name for name in folders if not name.startswith(".")]
    return sorted(found)
