"""Finds the rows in a response's JSON, and refuses one that is an error or has another shape."""

from dataclasses import dataclass
from functools import cache
from pathlib import PurePosixPath
from typing import Any

from dlt.common.jsonpath import TJsonPath, compile_path
from dlt.sources.helpers.rest_client.detector import RECORD_KEY_PATTERNS, find_all_lists
from jsonpath_ng import Child, Fields, Index, Root, Slice
from jsonpath_ng.ext.filter import Filter

from dlt_ops_provider.sources.rest.endpoint import Endpoint, ResponseError
from dlt_ops_provider.sources.rest.envelope import ERRORS, MESSAGES, USUAL, Envelope, bare, is_record

_SELECT = "Set endpoint.data_selector to where the rows are"
MEND = "Mend what the API names, and run it again"
_MOST_NAMES = 10
_compiled = cache(compile_path)


@dataclass
class Page:
    rows: list[Any]
    envelope: Envelope
    size: int
    """How many items the API counts on it. A selector may filter them, or take rows from inside them."""
    is_object: bool = False
    """Whether its one row is an object that stood in no list."""
    lacks_list: bool = False
    """Whether the response has no list, or only null, as from an API that leaves out empty fields."""


class PageReader:
    """Reads the responses of one listing. Without a selector, the first that has rows settles where they are."""

    def __init__(self, endpoint: Endpoint, selector: TJsonPath | None) -> None:
        self._endpoint, self._has_had_list = endpoint, False
        self._row_fields: set[str] = set()
        """The fields of a row from a page of several. They tell a lone row from an error in a list of one."""
        self._steps = _steps(_compiled(selector) if isinstance(selector, str) else selector) if selector else None

    def read(self, body: Any, headers: dict[str, str]) -> Page:
        """`headers` count as fields of the envelope."""
        steps = self._detect(body) if self._steps is None else self._steps
        found, around, listed = _follow(steps, body)
        own = [bare(name) for step in steps if isinstance(step, Fields) for name in step.fields]
        enclosing = [each for each in around if not is_record(each)]
        envelope = Envelope([*enclosing, headers], self._endpoint.ignored.union(own))
        self._refuse_error(envelope)
        if found is None:
            if self._endpoint.ignored.isdisjoint(own):
                self._require_blank(around[-1] if around else body, envelope, steps)
            self._refuse_message(envelope)
            return Page([], envelope, 0, lacks_list=True)
        if found != [None] and (not all(map(_finds_one, steps)) or isinstance(found[0], list)):
            page = self._list_page(found, listed, envelope, is_whole_body=not steps)
        else:
            page = self._object_page(found[0], envelope, headers, is_whole_body=not steps)
        if page.size:
            self._steps = steps
        return page

    def _list_page(
        self, found: list[Any], listed: list[Any] | None, envelope: Envelope, *, is_whole_body: bool
    ) -> Page:
        found = [each for each in found if each is not None]
        are_lists = all(isinstance(each, list) for each in found)
        if are_lists and (len(found) == 1 or all(isinstance(row, dict) for each in found for row in each)):
            found = [row for each in found for row in each]
        if is_whole_body and found and isinstance(found[0], dict):
            if len(found) > 1:
                self._row_fields = set(found[0])
            elif found[0].keys() != self._row_fields:
                self._refuse_error(self._as_envelope(found[0], is_expected=True))
        self._has_had_list = True
        return Page(found, envelope, len(found if listed is None else listed))

    def _object_page(self, value: Any, envelope: Envelope, headers: dict[str, str], *, is_whole_body: bool) -> Page:
        if value is None or value == {}:
            self._refuse_message(envelope)
            return Page([], envelope, 0, lacks_list=is_whole_body or not envelope.tells_of_paging)
        if not isinstance(value, dict):
            raise ResponseError("got a single value in place of rows", _SELECT, said=value)
        is_expected = self._steps is not None and not self._has_had_list
        inner, has_key = self._as_envelope(value, is_expected=is_expected), is_record(value, self._endpoint.key)
        self._refuse_error(inner)
        if has_key and self._steps is None and "{" not in self._endpoint.template:
            self._refuse_error_with_id(value)
        if self._is_blank(value) and not has_key:
            self._refuse_message(inner)
            total = inner.total
            has_null_list = any(item is None and bare(name) not in USUAL for name, item in value.items())
            if not is_expected and (has_null_list or inner.more or inner.next or (total and not total.value)):
                return Page([], inner, 0, lacks_list=True)
        if self._steps is None and not has_key:
            advice = f'{_SELECT}, or to "$" if that object is the one row'
            raise ResponseError(f"got no list, but an object with {_fields(value)}", advice, said=inner.said)
        if self._has_had_list:
            raise ResponseError(f"got an object with {_fields(value)}, where earlier pages had a list", _SELECT)
        lists = [each for name, each in value.items() if name in RECORD_KEY_PATTERNS and isinstance(each, list)]
        if lists and is_whole_body and not has_key:  # a whole page, taken for one row
            return Page([value], Envelope([value, headers], self._endpoint.ignored), len(lists[0]))
        return Page([value], envelope, 1, is_object=True)

    def _as_envelope(self, row: dict[str, Any], *, is_expected: bool) -> Envelope:
        """A lone row without a key may be an error. Where a row is expected, only if most of its fields are usual."""
        names = [bare(name) for name, value in row.items() if value not in (None, [], {})]
        is_data = is_expected and 2 * sum(name in USUAL for name in names) < len(names)
        return Envelope([] if is_data or is_record(row, self._endpoint.key) else [row], self._endpoint.ignored)

    def _refuse_error_with_id(self, value: dict[str, Any]) -> None:
        """Where nothing says to expect one row, an `id` beside only usual fields may be the error's or the call's."""
        others = {name: item for name, item in value.items() if name != "id"}
        if self._is_blank(others):
            envelope = Envelope([others], self._endpoint.ignored)
            self._refuse_error(envelope)
            self._refuse_message(envelope)

    def _is_blank(self, fields: dict[str, Any]) -> bool:
        known = USUAL | self._endpoint.ignored
        return all(value is None or (bare(name) in known and not _has_records(value)) for name, value in fields.items())

    def _require_blank(self, last: Any, envelope: Envelope, steps: list[Any]) -> None:
        """The selector has found nothing, which is an empty page only if nothing else is there."""
        is_object = isinstance(last, dict)
        if not (last in (None, []) or (is_object and self._is_blank(last))):
            if is_object:
                has = _fields(last)
            elif isinstance(last, list):
                has = "a list"
            else:
                has = "a single value"
            found = f"got nothing at {'.'.join(map(str, steps))!r}, but {has}"
            raise ResponseError(found, _SELECT, said=envelope.said or (last if isinstance(last, str) else None))

    def _refuse_error(self, envelope: Envelope) -> None:
        if error := envelope.error:
            raise ResponseError("got an error with a status of success", MEND, said=envelope.said, field=error.name)

    def _refuse_message(self, envelope: Envelope) -> None:
        if message := envelope.message:
            raise ResponseError("got a message in place of rows", MEND, said=envelope.said, field=message.name)

    def _detect(self, body: Any) -> list[Any]:
        """Find where the rows are. dlt would take a list with a usual name, or else the first, even `warnings`."""
        lists = dict(find_all_lists(body, result=[])) if isinstance(body, dict) else {}
        endpoint = self._endpoint
        names = {bare(endpoint.resource), bare(PurePosixPath(endpoint.template.partition("?")[0]).stem)}
        paths = [path for path in lists if ERRORS.isdisjoint(map(bare, path))]
        named = [path for path in paths if path[-1] in RECORD_KEY_PATTERNS]
        named += [path for path in lists if bare(path[-1]) in names]
        if named:
            return [Fields(name) for name in named[0]]
        paths = [path for path in paths if MESSAGES.isdisjoint(map(bare, path)) or lists[path]] or paths
        paths = [path for path in paths if USUAL.isdisjoint(map(bare, path))] or paths
        tables = [path for path in paths if all(isinstance(item, dict) for item in lists[path])]
        if any(lists[path] for path in tables[1:]):
            raise ResponseError(f"got several lists: {', '.join(map('.'.join, tables[:_MOST_NAMES]))}", _SELECT)
        if not tables and (not paths or is_record(body, endpoint.key)):  # such as an account, with its tags
            return []
        return [Fields(name) for name in (tables or paths)[0]]


def _steps(path: Any) -> list[Any]:
    if isinstance(path, Child):
        return [*_steps(path.left), *_steps(path.right)]
    return [] if isinstance(path, Root) else [path]


def _finds_one(step: Any) -> bool:
    """Whether a selector's step finds a single value. `[*]` does not: its matches are a list even if it has one."""
    return isinstance(step, Index) or (isinstance(step, Fields) and len(step.fields) == 1 and step.fields[0] != "*")


def _follow(steps: list[Any], body: Any) -> tuple[list[Any] | None, list[dict[str, Any]], list[Any] | None]:
    """What a selector finds (None if its path is not there), the objects on its way, and the list that it runs over."""
    around: list[dict[str, Any]] = []
    found, listed = [body], None
    for step in steps:
        if listed is None and len(found) == 1:
            value = found[0]
            if around and not value:
                return [[] if value == [] else None], around, None
            if isinstance(value, dict):
                around.append(value)
            elif isinstance(value, list) and isinstance(step, Slice | Filter):
                listed = value
        found = [match.value for value in found for match in step.find(value)]
        if not found:
            is_empty = listed == [] or (listed is not None and isinstance(step, Slice | Filter))
            return [] if is_empty else None, around, listed
    return found, around, listed


def _has_records(items: object) -> bool:
    return isinstance(items, list) and any(isinstance(item, dict) and is_record(item) for item in items)


def _fields(value: dict[str, Any]) -> str:
    return f"the fields {', '.join(list(value)[:_MOST_NAMES])}"
