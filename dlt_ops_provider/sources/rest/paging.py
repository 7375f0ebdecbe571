"""Reads a listing page by page. dlt's paginator makes each request; this sees that they advance to the end."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any, cast
from urllib.parse import urlsplit

from dlt.common.jsonpath import TJsonPath
from dlt.sources.helpers.rest_client.client import PageData
from dlt.sources.helpers.rest_client.detector import single_entity_path
from dlt.sources.helpers.rest_client.paginators import (
    BaseNextUrlPaginator,
    BasePaginator,
    HeaderCursorPaginator,
    OffsetPaginator,
    PageNumberPaginator,
    RangePaginator,
    SinglePagePaginator,
)
from dlt.sources.helpers.rest_client.utils import join_url
from requests import Request, Response

from dlt_ops_provider.sources.rest.endpoint import Endpoint, ResponseError
from dlt_ops_provider.sources.rest.envelope import PAGE_TOTALS, Envelope, Field, bare
from dlt_ops_provider.sources.rest.only_page import require_only_page
from dlt_ops_provider.sources.rest.origins import Origins
from dlt_ops_provider.sources.rest.page import Page, PageReader
from dlt_ops_provider.sources.rest.progress import PAGINATOR, Progress
from dlt_ops_provider.sources.rest.transport import Transport

_MOST_EMPTY_PAGES = 50
_COUNTS = ("x-total", "x-wp-total")


def paginate(
    endpoint: Endpoint,
    *,
    path: str,
    paginator: BasePaginator | None,
    data_selector: TJsonPath | None,
    hooks: dict[str, Any] | None,
    **parts: Any,
) -> Iterator[PageData[Any]]:
    """Stands in for `RESTClient.paginate`. A dependent resource calls it once for each row of its parent."""
    client, path = endpoint.client, endpoint.escape(path)
    url = path if urlsplit(path).scheme in ("http", "https") else join_url(client.base_url, path)
    request = Request(url=url, **parts)
    try:
        listing = Listing(endpoint, request, deepcopy(paginator or client.paginator), data_selector, hooks)
    except ResponseError as error:
        raise endpoint.error(error, path, request, 1) from None
    try:
        yield from listing.pages()
    except ResponseError as error:
        raise endpoint.error(error, path, listing.sent, listing.number) from None


class Listing:
    """All the pages of one request."""

    def __init__(
        self,
        endpoint: Endpoint,
        request: Request,
        paginator: BasePaginator | None,
        selector: TJsonPath | None,
        hooks: dict[str, Any] | None,
    ) -> None:
        self._endpoint, self._request, self._paginator = endpoint, request, paginator
        self._origins, self._reader = Origins(endpoint, request), PageReader(endpoint, selector)
        self._transport = Transport(endpoint.client, self._origins, hooks)
        self._progress = Progress(endpoint)
        # dlt itself gives a single page to a path that ends in a placeholder.
        is_one_page = isinstance(paginator, SinglePagePaginator) and not single_entity_path(endpoint.template)
        is_dlts = paginator is None or type(paginator).__module__ == BasePaginator.__module__
        self._wants_all = is_dlts and not is_one_page
        self._empty_pages = 0
        self._short_by = 0
        """How many rows the last page had fewer than an offset paginator's limit."""
        self.sent, self.number = request, 0

    def pages(self) -> Iterator[PageData[Any]]:
        if self._paginator:
            self._paginator.init_request(self._request)
        while True:
            self.sent, self.number = deepcopy(self._request), self.number + 1
            response, page = self._fetch()
            if page is None:
                self._end_at_ignored(response)
                return
            paginator = self._paginator = self._paginator or self._detect(response, page)
            rows = self._new_rows(page, paginator)
            has_next = self._advance(response, page, paginator)
            if has_next:
                self._request.url = self._origins.next_page(str(self._request.url))
            elif self._wants_all and not _is_at_maximum(paginator):
                self._progress.require_complete(page, paginator)
            yield PageData(rows, self._request, response, paginator, self._endpoint.client.auth)  # type: ignore[arg-type]
            if not has_next:
                return

    def _fetch(self, *, may_renew: bool = True) -> tuple[Response, Page | None]:
        """Get the next response and its page. The page is None if a response action ignores the response."""
        response = self._transport.send(self._request)
        if self._transport.is_ignored:
            return response, None
        headers = {name: value for name, value in response.headers.items() if name.lower().startswith(_COUNTS)}
        if "next" in response.links:
            headers["next link"] = response.links["next"]["url"]
        try:
            return response, self._reader.read(self._transport.body, headers)
        except ResponseError as error:
            if may_renew and self._transport.renews_token(error):
                return self._fetch(may_renew=False)
            raise

    def _end_at_ignored(self, response: Response) -> None:
        """Past the last numbered page, an error is some APIs' way to end. On a page that was announced, it is not."""
        if self.number == 1 or not self._wants_all:
            return
        if not (response.ok or isinstance(self._paginator, RangePaginator)):
            found = f"got status {response.status_code}, and to ignore that would lose the pages from here on"
            raise ResponseError(found, "Run it again")
        self._progress.require_total(self._paginator)

    def _detect(self, response: Response, page: Page) -> BasePaginator:
        """Detect the paginator. dlt alone would take a customer's `next_invoice` for a cursor."""
        if page.is_object and "next" not in response.links and not page.envelope.next:
            return SinglePagePaginator()
        paginator = self._endpoint.client.detect_paginator(response, page.rows)
        is_silent = isinstance(paginator, SinglePagePaginator) and not (page.envelope.tells_of_paging or response.links)
        if is_silent and not page.envelope.next:
            require_only_page(self._request, page)
        return paginator

    def _new_rows(self, page: Page, paginator: BasePaginator) -> list[Any]:
        """A page's rows, without those that the page before had. This also sets how far an offset moves."""
        rows, short_by = self._progress.add(page, paginator, self._total(page, paginator)), self._short_by
        is_repeat = rows is None
        if isinstance(paginator, OffsetPaginator):
            # A short page is the last one, or capped, or filtered after it was cut. Only the last kind can come again.
            paginator.value_step = short_by if is_repeat else min(page.size, paginator.limit) or paginator.limit
            self._short_by = 0 if is_repeat else paginator.limit - paginator.value_step
            paginator.base_index = int(paginator.initial_value == 1)  # or dlt can stop one row before the total
        if rows is not None:
            return rows
        if isinstance(paginator, PageNumberPaginator) and self.number == 2 and paginator.initial_value == 0:
            paginator.base_index = 1  # dlt counts pages from 0, and this API from 1
        elif not short_by:
            raise ResponseError("got the same rows as an earlier page, so paging does not advance", PAGINATOR)
        return []

    def _total(self, page: Page, paginator: BasePaginator) -> Field | None:
        """The total that the paginator names, or else one with a usual name."""
        if path := getattr(paginator, "total_path", None):
            for match in path.find(self._transport.body):
                name = str(match.path)
                if bare(name) not in PAGE_TOTALS:
                    return Envelope([{name: match.value}], self._endpoint.ignored).number([bare(name)])
        return page.envelope.total

    def _advance(self, response: Response, page: Page, paginator: BasePaginator) -> bool:
        """Make the next request. Returns whether there is one."""
        stops_when_empty = getattr(paginator, "stop_after_empty_page", False)
        if page.lacks_list and (stops_when_empty or self.number == 1) and not page.envelope.next:
            return False
        try:
            paginator.update_state(response, page.rows or [None] * page.size)
        except ValueError:  # its message has the whole response
            paths = {name: getattr(paginator, name, None) for name in ("total_path", "has_more_path")}
            if not any(paths.values()):
                raise
            at = " or ".join(f"{name} {str(path)!r}" for name, path in paths.items() if path)
            advice = 'Correct that in endpoint.paginator, or set it to "" to read up to the first empty page'
            raise ResponseError(f"got no usable value at the paginator's {at}", advice) from None
        paginator.update_request(self._request)
        has_next = paginator.has_next_page and not self._leads_nowhere(paginator)
        if page.lacks_list and not has_next and self.number > 1 and response.status_code != 204:
            self._progress.require_end_announced(page, paginator)
        return has_next and self._is_worth_asking(page, paginator)

    def _leads_nowhere(self, paginator: BasePaginator) -> bool:
        """Whether the next link or cursor is empty. dlt takes only null for the end."""
        if isinstance(paginator, HeaderCursorPaginator):
            return not cast(dict[str, Any], self._request.params)[paginator.cursor_param]
        return isinstance(paginator, BaseNextUrlPaginator) and not self._request.url

    def _is_worth_asking(self, page: Page, paginator: BasePaginator) -> bool:
        """Some APIs give a cursor with every page. The same one can still bring new rows, as in a scroll."""
        more, is_same = page.envelope.more, _position(self._request) == _position(self.sent)
        is_last = bool(more and not more.value) and not getattr(paginator, "has_more_path", None)
        if page.size:
            self._empty_pages = 0
            return not (is_last and is_same)
        if is_last or is_same:
            return False
        self._empty_pages += 1
        if self._empty_pages >= _MOST_EMPTY_PAGES and self._wants_all and not _has_bound(paginator):
            found = f"is the last of {_MOST_EMPTY_PAGES} empty pages in a row, and paging still goes on"
            raise ResponseError(found, "If an empty page is the last, set stop_after_empty_page in endpoint.paginator")
        return True


def _position(request: Request) -> list[Any]:
    """What identifies a request's page. The scheme is left out, as an http link may be read over https."""
    return [str(request.url).partition(":")[2], request.params or None, request.json, request.data, request.headers]


def _has_bound(paginator: BasePaginator) -> bool:
    return isinstance(paginator, RangePaginator) and bool(paginator.total_path or paginator.maximum_value)


def _is_at_maximum(paginator: BasePaginator) -> bool:
    """Whether the user's `maximum_page` or `maximum_offset` has ended the listing."""
    if not isinstance(paginator, RangePaginator) or paginator.maximum_value is None:
        return False
    return paginator.current_value >= paginator.maximum_value
