"""Reads the project's Python files without running them."""

import ast
import os
from collections.abc import Iterator
from pathlib import Path

from dlt_ops_provider.project import Project
from dlt_ops_provider.project.discovery import dlt_decorator

Function = ast.FunctionDef | ast.AsyncFunctionDef


def parse(file: Path) -> ast.Module:
    """A file's tree. One that cannot be parsed is empty; importing it gives the reason."""
    try:
        return ast.parse(file.read_bytes(), str(file))
    except (SyntaxError, ValueError, OSError):
        return ast.Module([], [])


def python_files(folder: Path) -> list[Path]:
    """The Python files under a folder, leaving out hidden folders and virtual environments."""
    found = []
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".") and "pyvenv.cfg" not in files]
        found += [Path(parent, name) for name in files if name.endswith(".py") and not name.startswith(".")]
    return sorted(found)


def decorated(tree: ast.Module, *names: str) -> Iterator[tuple[Function, ast.expr]]:
    """The functions, at any depth, that have one of these decorators, each with the decorator."""
    for node in ast.walk(tree):
        if isinstance(node, Function) and (decorator := dlt_decorator(node, *names)):
            yield node, decorator


def calls(tree: ast.Module, name: str) -> Iterator[ast.Call]:
    """The calls of `name(...)` or `<anything>.name(...)`, under any name that it was imported as."""
    nodes = list(ast.walk(tree))
    names = {name, *(node.asname for node in nodes if isinstance(node, ast.alias) and node.name == name)} - {None}
    for node in nodes:
        if isinstance(node, ast.Call) and getattr(node.func, "attr", getattr(node.func, "id", None)) in names:
            yield node


def mentions(tree: ast.Module, key: str) -> bool:
    """Whether any text in the code is that key of dlt's config, or a path through it."""
    texts = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str))
    return any(key in text.split(".") for text in texts)


def uses_checkpoints(project: Project, source: str) -> bool:
    """Whether `@with_checkpoints` decorates anything in the source's module or in its pipeline's `resource/`."""
    return any(
        next(decorated(parse(file), "with_checkpoints"), None)
        for module in project.modules
        if module.name == source
        for file in (module.file, *python_files(module.pipeline_dir / "resource"))
    )
