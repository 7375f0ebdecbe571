"""Cuts the XML of a sheet, or of its shared strings, into runs of whole elements."""

import html
import re
from collections.abc import Iterator
from typing import IO

from dlt_ops_provider.sources.files.formats.sheets.area import RefusalError

_DECLARATION = re.compile(rb"(?:\xef\xbb\xbf)?<\?xml[^>]*>")
_COMMENT_OR_CDATA = re.compile(rb"<!--.*?(-->|\Z)|<!\[CDATA\[(.*?)(\]\]>|\Z)", re.DOTALL)
_PREFIXED_ROOT = re.compile(rb"[^<]*(?:<\?[^>]*>[^<]*)*<[\w.-]+:")
_START_PREFIX, _END_PREFIX = re.compile(rb"<[\w.-]+:"), re.compile(rb"</[\w.-]+:")


class Chunks:
    """The `child` elements of a part's `parent` element, in chunks of about `size` bytes.

    A chunk has no comments, CDATA or namespace prefixes, so every `<` in it starts a tag under its plain name.
    """

    def __init__(self, part: IO[bytes], parent: bytes, child: bytes, size: int) -> None:
        self._part, self._parent, self._child, self._size = part, parent, child, size
        self._has_prefixes = False
        self._text = b""
        while not (start := re.search(rb"<(?:[\w.-]+:)?%b(?:\s[^>]*?)?(/?)>" % parent, self._text)):
            self._read()
        self.head, self._text = self._text[: start.start()], self._text[start.end() :]
        """All that comes before `parent`."""
        self._has_prefixes = bool(_PREFIXED_ROOT.match(self.head + start[0]))
        self._is_empty = bool(start[1])

    @property
    def declaration(self) -> bytes:
        """The XML declaration, which names the encoding."""
        return found[0] if (found := _DECLARATION.match(self.head)) else b""

    def __iter__(self) -> Iterator[bytes]:
        closing, parent_end = b"</%b>" % self._child, re.compile(rb"</(?:[\w.-]+:)?%b\s*>" % self._parent)
        while not self._is_empty:
            text = self._text
            if self._has_prefixes:
                text = _END_PREFIX.sub(b"</", _START_PREFIX.sub(b"<", text))
            if self._parent in text and (end := parent_end.search(text)):
                yield text[: end.start()]
                break
            elements, last_tag, self._text = text.rpartition(closing)
            if last_tag:
                yield elements + last_tag
            self._read()
        while self._part.read(self._size):  # zipfile compares the checksum at the end
            pass

    def _read(self) -> None:
        """Read on, to a place that is not inside a comment or CDATA."""
        while True:
            if not (more := self._part.read(max(self._size, len(self._text)))):
                raise RefusalError(f"is cut off or damaged, as its XML has no whole <{self._parent.decode()}>")
            self._text += more
            if b"!" not in self._text:  # one byte is found much faster than a pattern
                return
            self._text = _COMMENT_OR_CDATA.sub(_as_text, self._text)
            if not _COMMENT_OR_CDATA.search(self._text):
                return


def _as_text(found: re.Match[bytes]) -> bytes:
    if not (found[1] or found[3]):
        return found[0]  # its end is still to come
    return html.escape((found[2] or b"").decode("latin-1"), quote=False).encode("latin-1")
