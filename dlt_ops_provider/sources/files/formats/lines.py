"""Reads text in blocks of lines."""

import codecs
import io
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from dlt_ops_provider.errors import SourceError
from dlt_ops_provider.sources.files.unpacking import Content

LONGEST = 64 << 20
"""The greatest length of a line, a cell or a JSON value, as each has to be in memory whole."""
SAMPLE = 1 << 16
"""Enough bytes to find a header in."""
_BLOCK = 3 << 20
_LINE_END = re.compile(rb"\n|\r(?=[^\n])")


class Lines:
    """Reads lines, each with its line ending. `options` may have `encoding` and `encoding_errors`."""

    def __init__(self, content: Content, options: Mapping[str, Any]) -> None:
        self.path, self._content = content.path, content
        self._encoding = options.get("encoding", "utf-8")
        self._errors = options.get("encoding_errors", "strict").replace("surrogateescape", "strict")
        self._text = None if codecs.lookup(self._encoding).name == "utf-8" else decoded(content.stream, options)
        self._ahead: bytes | memoryview = b""
        self.count = 0
        """How many lines have been taken, which is also the number of the last one."""

    def take(self, size: int | None = None) -> list[str]:
        """Read about `size` bytes' worth of lines: at least one, unless the file has ended."""
        return self.split(self.take_bytes(size))

    def take_bytes(self, size: int | None = None) -> bytes:
        """The same lines in UTF-8, unchecked. The caller adds them to `count`, or has them `split`."""
        size, content = size or _BLOCK, self._ahead
        while not (found := _LINE_END.search(content, size - 1)) and len(content) - size <= LONGEST:
            if not (more := self._read(abs(size - len(content)))):  # what is missing, or as much again of a long line
                break
            content = bytes(content) + more
        end = found.end() if found else len(content)
        if end - size > LONGEST:
            raise self._content.refusal(f"has a line of over {LONGEST >> 20} MB, which is the limit")
        self._ahead = memoryview(content)[end:]
        return bytes(content[:end])

    def split(self, content: bytes) -> list[str]:
        encoded = content.splitlines(keepends=True)
        try:
            lines = [line.decode("utf-8", self._errors) for line in encoded]
        except UnicodeDecodeError as error:
            raise undecodable(self.path, self.count + encoded.index(error.object) + 1, self._encoding) from None
        if lines and not self.count:
            lines[0] = lines[0].removeprefix("\ufeff")
            if "\0" in lines[0][:2]:
                raise undecodable(self.path, 1, self._encoding)
        self.count += len(lines)
        return lines

    def put_back(self, lines: list[str]) -> None:
        self.put_back_bytes("".join(lines).encode())
        self.count -= len(lines)

    def put_back_bytes(self, content: bytes) -> None:
        if content:
            self._ahead = content + self._ahead

    def skip_to(self, count: int) -> None:
        while self.count < count and (lines := self.take(SAMPLE)):
            self.put_back(lines[len(lines) - max(0, self.count - count) :])

    def _read(self, size: int) -> bytes:
        """Read on to the end of a line, so that as a rule nothing is left over."""
        if self._text is None:
            return self._content.stream.read(size) + self._content.stream.readline(SAMPLE)
        try:
            return (self._text.read(size) + self._text.readline(SAMPLE)).encode(errors="surrogatepass")
        except UnicodeError:
            raise undecodable(self.path, self.count + 1, self._encoding) from None


def line_starts(content: bytes) -> Any:
    """The position at which each line starts, the way that `Lines` splits them."""
    codes = np.frombuffer(content, np.uint8)
    are_ends = codes == ord("\n")
    if b"\r" in content:
        returns = np.flatnonzero(codes[:-1] == ord("\r"))
        are_ends[returns] = ~are_ends[returns + 1]
    return np.append(0, np.flatnonzero(are_ends[:-1]) + 1)


def are_among(codes: Any, characters: str) -> Any:
    """For each byte of an array, whether it is one of some ASCII characters."""
    return np.logical_or.reduce([codes == ord(each) for each in characters])


def decoded(stream: Any, options: Mapping[str, Any]) -> io.TextIOWrapper:
    """Open a stream as text. An undecodable byte becomes a lone surrogate, so that its line can be named."""
    errors = options.get("encoding_errors", "strict").replace("strict", "surrogateescape")
    return io.TextIOWrapper(stream, options.get("encoding", "utf-8"), errors, newline="")


def undecodable(path: str, line: int, encoding: str) -> SourceError:
    advice = 'Name its encoding, as in encoding = "cp1252" for what Excel saves on Windows, or encoding = "utf-16"'
    if encoding != "utf-8":
        advice = 'Correct encoding, or set encoding_errors = "replace" for a CSV file with a few damaged characters'
    return refusal(path, line, f"is not {encoding} text. {advice}")


def refusal(path: str, line: int, problem: str) -> SourceError:
    return SourceError(f"cannot read {path}: line {line:,} {problem}")
