"""One file's bytes, up to the size it had when it was listed. What a writer adds later is for the next run."""

import hashlib
import io
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from typing import IO, Any

from dlt_ops_provider.errors import SourceError
from dlt_ops_provider.sources.files.kinds import kind_of

BUFFER = 1 << 16
_BLOCK = 3 << 20
_LINE_ENDS = (b"\n", b"\r", b"\n\0")


@dataclass
class SourceFile:
    """A file to read. `item` is dlt's `FileItemDict`."""

    item: Any
    known_lines: int = 0
    """The number of lines that an earlier run has read."""
    _digest: str | None = None
    _is_text: bool = False
    _ends_in_line: bool = False

    @property
    def path(self) -> str:
        return str(self.item["relative_path"])

    @property
    def size(self) -> int:
        return int(self.item["size_in_bytes"])

    @property
    def stamp(self) -> str:
        return f"{self.size} {self.item['modification_date'].isoformat()}"

    @property
    def digest(self) -> str:
        self._read_through()
        return self._digest or ""

    @property
    def is_text(self) -> bool:
        """Whether it is plain lines, which unlike an archive do not show that they are all there."""
        self._read_through()
        return self._is_text

    @property
    def ends_in_line(self) -> bool:
        """Whether it is plain text whose last line has no line ending."""
        self._read_through()
        return self._ends_in_line

    @property
    def facts(self) -> list[Any]:
        """What reading it has shown, for a task that will not read it."""
        return [self.digest, self.is_text, self.ends_in_line]

    @facts.setter
    def facts(self, facts: list[Any]) -> None:
        self._digest, self._is_text, self._ends_in_line = facts

    def lines_if_it_extends(self, size: int, digest: str, *, in_line: bool = False) -> int | None:
        """If this is the file of `size` and `digest` with whole lines added, return how many lines that one had.

        With `in_line`, do so only if the earlier file's last line was cut off and now goes on.
        """
        if size >= self.size:
            return None
        with self.seekable() as raw:
            start, count, last = _Hashed(raw, size), 0, "\n"
            content = io.BufferedReader(start, BUFFER)
            if not kind_of(content.peek()).has_lines:
                return None
            text = io.TextIOWrapper(content, "latin-1", newline="")
            while lines := text.readlines(_BLOCK):
                count, last = count + len(lines), lines[-1]
            is_whole = last.endswith("\n") or raw.read(1) in b"\r\n"
            # In UTF-16, bytes do not tell where a line ends.
            return count if is_whole != in_line and "\0" not in last and start.finish() == digest else None

    def start(self, size: int, known_lines: int) -> "SourceFile":
        """The file as it was when it had that size."""
        item = copy(self.item)
        item["size_in_bytes"] = size
        return SourceFile(item, known_lines)

    @contextmanager
    def stream(self) -> Iterator["io.BufferedReader[Any]"]:
        """Open the file's bytes. Its digest is computed as they are read."""
        with self.seekable() as raw:
            hashed = _Hashed(raw, self.size)
            content = io.BufferedReader(hashed, BUFFER)
            is_text = kind_of(content.peek()).has_lines
            yield content
            digest = hashed.finish()
        if hashed.tell() < self.size:
            raise SourceError(f"cannot read {self.path}: it has shrunk since it was listed, so it is being written")
        self._digest, self._is_text = digest, is_text
        self._ends_in_line = is_text and self.size > 0 and not hashed.tail.rstrip(b" \t\x1a").endswith(_LINE_ENDS)

    def status(self) -> tuple[int, Any]:
        """Its size and time as they are now. A bucket's objects are replaced whole, and some give no time here."""
        files = self.item.fsspec
        place = self.item.local_file_path if "file" in files.protocol else self.item["file_url"]
        found = files.info(place)
        return found["size"], found.get("mtime")

    def seekable(self) -> IO[bytes]:
        return self.item.open(compression="disable")  # type: ignore[no-any-return]

    def _read_through(self) -> None:
        if self._digest is None:
            with self.stream():
                pass


class _Hashed(io.RawIOBase):
    def __init__(self, raw: IO[bytes], size: int) -> None:
        self._raw, self._size, self._at, self._hash = raw, size, 0, hashlib.sha256()
        self.tail = b""

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._at

    def readinto(self, buffer: Any) -> int:
        content = self._next(len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def finish(self) -> str:
        while self._next(_BLOCK):
            pass
        return self._hash.hexdigest()[:32]

    def _next(self, most: int) -> bytes:
        content = self._raw.read(min(most, self._size - self._at))
        self._at += len(content)
        self._hash.update(content)
        self.tail = (self.tail + content[-16:])[-16:]
        return content
