"""Remembers every secret that this process has seen, so that no text leaves it with one inside."""

import json
import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from functools import cache
from typing import Any, TextIO, cast
from urllib.parse import quote, quote_plus, unquote, urlsplit

from dlt_ops_provider.errors import DltOpsError

MASK = "***"
_SHORTEST = 4  # masking shorter strings would blank out ordinary words and numbers

_PUBLIC_FIELDS = {
    "drivername", "host", "database", "username", "project_id", "region_name", "endpoint_url", "type", "warehouse",
    "role", "authenticator", "s3_url_style",
}  # fmt: skip

_LEFT_IN_URLS = ("", "/", "!#$%&'()*+,/:;=?@[]~", "!$%&'()*+,/:;=?@~")  # by urllib, and by requests and urllib3

_secrets: set[str] = set()
_listeners: set[Callable[[str], object]] = set()


def remember(secret: object) -> None:
    """Mask `secret` from now on: whole, by line, by JSON leaf, and in its URL-quoted and escaped forms."""
    _mask_logs()
    for part in _parts(secret):
        escaped = {repr(part)[1:-1], json.dumps(part, ensure_ascii=False)[1:-1], json.dumps(part)[1:-1]}
        quoted = {quote_plus(part), *(quote(part, safe) for safe in _LEFT_IN_URLS)}
        for text in {part, *escaped, *quoted} - _secrets:
            if len(text) >= _SHORTEST:
                _secrets.add(text)
                for listener in _listeners:
                    listener(text)


def remember_setting(key: str, value: object) -> None:
    """Remember a secret setting. Of `credentials`, a DuckDB path is not secret, nor are fields such as the host."""
    if not key.endswith("credentials"):
        remember(value)
        return
    if isinstance(value, str) and value.lstrip().startswith("{"):
        with suppress(ValueError):
            value = json.loads(value)
    if isinstance(value, Mapping) and value.get("type") != "service_account":
        remember([item for name, item in value.items() if name not in _PUBLIC_FIELDS])
    elif not str(value).endswith((".duckdb", ".db")):
        remember(value)


def share_with(listener: Callable[[str], object]) -> None:
    """Pass every secret, past and future, to another masker."""
    _listeners.add(listener)
    for text in tuple(_secrets):
        listener(text)


def redact(text: str) -> str:
    for secret in sorted(_secrets, key=len, reverse=True):
        text = text.replace(secret, MASK)
    return text


@contextmanager
def masking_errors() -> Iterator[None]:
    """Mask the message of one of our errors, and hide its cause, whose text is not masked."""
    try:
        yield
    except DltOpsError as error:
        error.args = (redact(str(error)),)
        raise error from None


@contextmanager
def masking_output() -> Iterator[None]:
    """Mask what is printed. Airflow masks it in the task's log, and copies it as it is to the scheduler's."""
    out, err = _MaskedStream(sys.stdout), _MaskedStream(sys.stderr)
    try:
        with redirect_stdout(cast(TextIO, out)), redirect_stderr(cast(TextIO, err)):
            yield
    finally:
        out.write_rest()
        err.write_rest()


class _MaskedStream:
    """Masks whole lines, as a secret may be written in pieces."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._rest = stream, ""

    def write(self, text: str) -> int:
        lines, end, self._rest = (self._rest + text).rpartition("\n")
        self._stream.write(redact(lines + end))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def write_rest(self) -> None:
        self._stream.write(redact(self._rest))
        self._rest = ""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@cache
def _mask_logs() -> None:
    """Mask records as they are made: any library may log a URL, and Airflow replaces handlers when it is imported."""
    make = logging.getLogRecordFactory()

    def masked(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make(*args, **kwargs)
        with suppress(Exception):  # a record that cannot be formatted is for its handler to report
            if not isinstance(record.msg, Mapping) and (text := redact(record.getMessage())) != record.getMessage():
                record.msg, record.args = text, ()
            trace = logging.Formatter().formatException(record.exc_info) if record.exc_info else ""
            if redact(trace) != trace:
                record.exc_text, record.exc_info = redact(trace), None
        return record

    logging.setLogRecordFactory(masked)


def _parts(secret: object) -> Iterator[str]:
    if isinstance(secret, Mapping) and secret.get("type") == "service_account":  # the rest of Google's key is public
        yield from _parts([secret.get("private_key"), secret.get("private_key_id")])
    elif isinstance(secret, Mapping):
        yield from _parts(list(secret.values()))
    elif isinstance(secret, list):
        for leaf in secret:
            yield from _parts(leaf)
    elif isinstance(secret, str):
        yield secret
        yield from (line.strip() for line in secret.splitlines())
        with suppress(ValueError):
            if password := urlsplit(secret).password:
                yield from (password, unquote(password))
        if secret.lstrip().startswith(("{", "[")):
            with suppress(ValueError):
                yield from _parts(json.loads(secret))
