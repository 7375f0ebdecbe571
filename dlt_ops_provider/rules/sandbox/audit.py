"""The audit hook that stops a module's side effects, and notes them in case the module catches the exception."""

import os
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any

from dlt import Pipeline

from dlt_ops_provider.rules.sandbox.facts import Effect
from dlt_ops_provider.rules.spec import Place

_PIPELINE = "dlt.Pipeline"
# Each event, with the position of the argument that says what it is aimed at.
_NETWORK = {
    "socket.connect": 1,
    "socket.sendto": 1,
    "socket.sendmsg": 1,
    "socket.getaddrinfo": 0,
    "socket.gethostbyname": 0,
    "socket.gethostbyaddr": 0,
    "socket.getnameinfo": 0,
}
_SPAWNS = {"subprocess.Popen": 0, "os.system": 0, "os.exec": 0, "os.posix_spawn": 0, "os.spawn": 1}
_WRITES = {
    **dict.fromkeys(("os.remove", "os.rmdir", "os.rename", "os.truncate", "os.chmod", "os.chown", "os.utime"), 0),
    **dict.fromkeys(("os.link", "os.symlink"), 1),
    "shutil.rmtree": 0,
}
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_STDLIB = sysconfig.get_path("stdlib")
# These answer a question about the machine by writing a file or running a program.
_PROBES = {f"{_STDLIB}/{name}.py" for name in ("platform", "uuid", "ctypes/util")}


class BlockedError(RuntimeError):
    """Not an OSError, which HTTP clients would retry."""


class ImportAuditHook:
    """Stays installed for good, but blocks something only inside `importing` or `offline`."""

    def __init__(self, root: Path, *, enabled: bool) -> None:
        self._root = root
        self._effects: list[Effect] | None = None
        self._offline: Callable[[], object] = bool
        self._enabled = enabled
        sys.addaudithook(self._audit)
        Pipeline.__init__ = _audited(Pipeline.__init__)  # type: ignore[method-assign]

    @contextmanager
    def importing(self, effects: list[Effect]) -> Iterator[None]:
        """Block every side effect, and add it to `effects`."""
        self._effects = effects if self._enabled else None
        try:
            yield
        finally:
            self._effects = None

    @contextmanager
    def offline(self, when: Callable[[], object]) -> Iterator[None]:
        """Block the network whenever `when` says so."""
        self._offline = when
        try:
            yield
        finally:
            self._offline = bool

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if self._effects is not None and (action := _action(event, arguments)):
            frames = [(frame.f_code, line) for frame, line in traceback.walk_stack(sys._getframe())]
            if event in _NETWORK or event == _PIPELINE or not _is_housekeeping([code for code, _ in frames]):
                place = innermost(self._root, ((code.co_filename, line) for code, line in frames))
                if not any(effect.place == place for effect in self._effects):
                    self._effects.append(Effect(action=action, place=place))
                raise BlockedError(f"a module that is being imported {action}")
        if event in _NETWORK and self._offline():
            raise BlockedError("validate does not send made-up secrets over the network")


def innermost(root: Path, frames: Iterable[tuple[str, int | None]]) -> Place | None:
    """The first of these files and lines that is the project's own."""
    own = (Place(Path(file), line) for file, line in frames if Path(file).is_relative_to(root))
    return next((place for place in own if not _is_installed(str(place.file))), None)


def _action(event: str, arguments: tuple[Any, ...]) -> str | None:
    """What an event does to the world, in words; None if nothing."""
    if event in _NETWORK:
        return f"uses the network ({arguments[_NETWORK[event]]})"
    if event == "socket.bind":
        return f"opens a port ({arguments[1]})"
    if event in _SPAWNS:
        # The rest of a command line may contain a secret.
        return f"starts a process ({os.fsdecode(arguments[_SPAWNS[event]]).strip().partition(' ')[0]})"
    if event in ("os.fork", "os.forkpty"):
        return "starts a process (fork)"
    if event == _PIPELINE:
        return "builds or runs a dlt pipeline"
    if event in _WRITES:
        return f"writes to disk ({arguments[_WRITES[event]]})"
    if event in ("open", "os.mkdir", "sqlite3.connect") and not isinstance(arguments[0], int):
        path = os.fsdecode(arguments[0])
        if event == "open":
            writes = arguments[2] & _WRITING and not path.startswith(("/dev/null", "/dev/std"))
        else:
            # Making a folder that may exist already is a write wherever it does not.
            is_no_new_file = path in ("", ":memory:") or path.startswith("file:") or os.access(path, os.F_OK)
            writes = event == "os.mkdir" or not is_no_new_file
        return f"writes to disk ({path})" if writes else None
    return None


def _is_housekeeping(stack: list[Any]) -> bool:
    """Whether the effect comes from a library's own import, or from the standard library probing the machine."""
    for code in stack:
        if code.co_filename in _PROBES or code.co_name == "_get_default_tempdir":
            return True
        if code.co_name == "<module>" and not code.co_filename.startswith("<"):
            return _is_installed(code.co_filename) and not code.co_filename.startswith(str(Path(__file__).parent))
    return False


def _is_installed(file: str) -> bool:
    return "/site-packages/" in file or "/dist-packages/" in file or file.startswith(f"{_STDLIB}/")


def _audited(construct: Callable[..., None]) -> Callable[..., None]:
    """Nothing can run a pipeline without building one, so that is the only event needed."""

    @wraps(construct)
    def audited(*arguments: Any, **keywords: Any) -> None:
        sys.audit(_PIPELINE)
        construct(*arguments, **keywords)

    return audited
