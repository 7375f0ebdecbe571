"""A project as it was at a git revision, copied aside without touching the working tree or its index."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dlt_ops_provider.errors import ConfigError
from dlt_ops_provider.project import Project
from dlt_ops_provider.project.discovery import is_project
from dlt_ops_provider.project.layers import profiles_of


@contextmanager
def project_at(project: Project, revision: str) -> Iterator[Project | None]:
    """Yields None if the project did not exist yet. The whole tree is copied, as a contract may lie outside it."""
    root = project.root
    top = Path(_git(root, "rev-parse", "--show-toplevel", or_else=f"{root} is not in a git repository")).resolve()
    missing = f"git has no revision {revision!r}; name a branch, tag or commit, and fetch it if the clone is shallow"
    commit = _git(
        top, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}", or_else=missing
    )
    with tempfile.TemporaryDirectory(prefix="dlt-ops-base-") as folder:
        # An index of our own; `git archive` would leave out whatever is marked export-ignore.
        environment = {"GIT_INDEX_FILE": f"{folder}/index", "GIT_LFS_SKIP_SMUDGE": "1"}
        for command in (("read-tree", commit), ("checkout-index", "--all", f"--prefix={folder}/tree/")):
            _git(top, "-c", "core.splitIndex=false", *command, or_else=f"git cannot copy {revision}", **environment)
        copy = Path(folder, "tree", root.relative_to(top))
        if not is_project(copy):
            yield None
            return
        # With the same secrets, a source that needs them to be built looks the same on both sides.
        for file in (root / ".dlt").glob("*secrets.toml"):
            if not os.path.lexists(copy / ".dlt" / file.name):
                (copy / ".dlt" / file.name).symlink_to(file)
        yield Project.load(copy, project.profile if project.profile in profiles_of(copy) else "")


def _git(folder: Path, *arguments: str, or_else: str, **environment: str) -> str:
    try:
        done = subprocess.run(
            ["git", *arguments], cwd=folder, env={**os.environ, **environment}, capture_output=True, check=False
        )
    except FileNotFoundError:
        raise ConfigError("git is not installed; comparing with a revision needs it") from None
    if done.returncode:
        stderr = done.stderr.decode(errors="replace").strip()
        raise ConfigError(f"{or_else} ({stderr})" if stderr else or_else)
    return os.fsdecode(done.stdout).removesuffix("\n")
