"""Opens a file that is compressed, or is a zip archive, as a stream for each file in it."""

import bz2
import gzip
import io
import lzma
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import pyarrow as pa

from dlt_ops_provider.errors import SourceError
from dlt_ops_provider.process.ahead import read_ahead
from dlt_ops_provider.process.scratch import scratch
from dlt_ops_provider.sources.files.content import BUFFER, SourceFile
from dlt_ops_provider.sources.files.kinds import Kind, kind_of
from dlt_ops_provider.sources.files.paths import in_natural_order, is_temporary, with_any_case_of_ending

_CODECS: dict[Kind, Callable[[Any], Any]] = {
    Kind.GZIP: gzip.open,
    Kind.BZ2: bz2.open,
    Kind.XZ: lzma.open,
    Kind.ZSTD: lambda stream: pa.CompressedInputStream(stream, "zstd"),
}
DAMAGED = (EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
_WORKBOOK_PARTS = {"xl/workbook.xml", "xl/workbook.bin", "META-INF/manifest.xml"}
_MOST_MEMBERS, _HIGHEST_RATIO, _ALWAYS_ALLOWED = 10_000, 500, 32 << 20
_PART, _PARTS_AHEAD = 1 << 20, 4


@dataclass
class Content:
    """What a format reads: a file as it is, or unpacked."""

    file: SourceFile
    path: str
    """For messages. That of a member of an archive is `archive.zip/member.csv`."""
    stream: "io.BufferedReader[Any]"
    is_unpacked: bool = False

    def __post_init__(self) -> None:
        self.head = self.stream.peek()[:BUFFER]
        self.kind = kind_of(self.head)

    @contextmanager
    def on_disk(self) -> Iterator[Path]:
        with scratch() as folder:
            with (folder / "content").open("wb") as copy:
                shutil.copyfileobj(self.stream, copy)
            yield folder / "content"

    def refusal(self, problem: str) -> SourceError:
        return SourceError(f"cannot read {self.path}: it {problem}")


def unpack(file: SourceFile, member_glob: str | None) -> Iterator[Content]:
    with file.stream() as stream:
        content = Content(file, file.path, stream)
        if content.kind in _CODECS:
            with _unpacked_ahead(_limited(_CODECS[content.kind](stream), content)) as unpacked:
                yield Content(file, file.path, unpacked, is_unpacked=True)
        elif content.kind == Kind.ZIP:
            with file.seekable() as raw, zipfile.ZipFile(raw) as archive:
                yield from _members(content, archive, member_glob)
        else:
            yield content


def _members(content: Content, archive: zipfile.ZipFile, member_glob: str | None) -> Iterator[Content]:
    listed = archive.infolist()
    if len(listed) > _MOST_MEMBERS:
        raise content.refusal(f"has {len(listed):,} members, and the limit is {_MOST_MEMBERS:,}. Unpack it first")
    _refuse_expansion(content, sum(each.file_size for each in listed), content.file.size)
    if not _WORKBOOK_PARTS.isdisjoint(archive.namelist()):
        content.kind = Kind.WORKBOOK
        yield content
        return
    files = [each for each in listed if each.file_size and not is_temporary(each.filename)]
    members = [each for each in files if fnmatch(each.filename, with_any_case_of_ending(member_glob or "*"))]
    endings = sorted({PurePosixPath(each.filename).suffix.lower() for each in files})
    if files and not members:
        raise content.refusal(f"has no member that matches member_glob; the first is {files[0].filename}")
    if len(endings) > 1 and not member_glob:
        raise content.refusal(
            f'has members that end in {" and ".join(endings)}. Say which to read, as in member_glob = "*.csv"'
        )
    for member in sorted(members, key=lambda each: in_natural_order(each.filename)):
        # zipfile unpacks the other methods without a bound on memory.
        if member.flag_bits & 1 or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise content.refusal("is encrypted, or is packed with another method than deflate. Unpack it first")
        with archive.open(member) as stream, _unpacked_ahead(iter(partial(stream.read, _PART), b"")) as unpacked:
            yield Content(content.file, f"{content.path}/{member.filename}", unpacked, is_unpacked=True)


def _refuse_expansion(content: Content, unpacked: int, packed: int) -> None:
    if unpacked > max(_ALWAYS_ALLOWED, _HIGHEST_RATIO * packed):
        raise content.refusal(
            f"unpacks to over {_ALWAYS_ALLOWED >> 20} MB and over {_HIGHEST_RATIO} times its size, which is the limit. "
            "If it is what you expect, unpack it first"
        )


def _limited(codec: Any, packed: Content) -> Iterator[bytes]:
    """Pass on a codec's output, for as long as its size is in proportion to the compressed input."""
    parts, count = [], 0
    while part := codec.read(_PART):
        parts.append(part)
        count, taken = count + len(part), packed.stream.raw.tell()
        _refuse_expansion(packed, count, taken)
        if _HIGHEST_RATIO * taken > _ALWAYS_ALLOWED:  # until then they wait, so that a refusal precedes the first row
            yield from parts
            parts.clear()
    yield from parts


@contextmanager
def _unpacked_ahead(parts: Iterator[bytes]) -> Iterator["io.BufferedReader[Any]"]:
    with read_ahead(parts, _PARTS_AHEAD) as ahead:
        yield io.BufferedReader(_Joined(ahead), BUFFER)


class _Joined(io.RawIOBase):
    def __init__(self, parts: Iterator[bytes]) -> None:
        self._parts, self._left = parts, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        left = self._left or memoryview(next(self._parts, b""))
        count = min(len(left), len(buffer))
        buffer[:count], self._left = left[:count], left[count:]
        return count
