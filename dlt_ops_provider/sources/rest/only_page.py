"""Refuses a response that may be the first of several pages, where no paginator is stated and none is found."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from requests import Request

from dlt_ops_provider.sources.rest.endpoint import ResponseError, query_of
from dlt_ops_provider.sources.rest.envelope import bare
from dlt_ops_provider.sources.rest.page import Page
from dlt_ops_provider.sources.rest.progress import PAGINATOR

_USUAL_PAGE_SIZES = (10, 15, 20, 25, 30, 40, 60, 64, 75, 128, 256, 512, 1024)
_ROUND_PAGE_SIZE = 50
_LIMITS = (
    *("limit", "perpage", "pagesize", "pagelimit", "pagelen", "itemsperpage", "resultsperpage"),
    *("maxresults", "maxrecords", "maxitems", "top", "take"),
)
_POSITIONS = ("page", "pagenumber", "pageno", "pageindex", "currentpage", "offset", "skip", "startat", "startindex")
_IN_REQUESTS = {*_LIMITS, *_POSITIONS, "size", "count", "first", "rows", "max"}
"""In a response, the added names tell of the rows that it has."""


def require_only_page(request: Request, page: Page) -> None:
    if page.size and (sign := _sign_of_paging(request, page)):
        found = f"got {page.size:,} rows{sign}, and nothing tells whether there are more"
        raise ResponseError(found, f'{PAGINATOR}, or to "single_page" if it gives all rows at once')


def _sign_of_paging(request: Request, page: Page) -> str | None:
    """Fewer rows than were asked for show nothing, as a server may cap its pages, and still repeat the number."""
    for name, value in _flattened([*query_of(request), ("", request.json), ("", request.data)]):
        if bare(name) in _IN_REQUESTS and str(value).isdecimal():
            return f" for a request with {name!r}"
    limit = page.envelope.number(_LIMITS)
    if limit and page.size < limit.value:
        return None
    if field := limit or page.envelope.number(_POSITIONS):
        return f" in a response with {field.name!r}"
    if page.size % _ROUND_PAGE_SIZE == 0 or page.size in _USUAL_PAGE_SIZES:
        return ", as a full page would have"
    return None


def _flattened(fields: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    for name, value in fields:
        if isinstance(value, Mapping):
            yield from _flattened(value.items())
        else:
            yield str(name), value
