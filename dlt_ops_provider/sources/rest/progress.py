"""Counts the rows of one listing, and compares them with what the API says that it has."""

from array import array
from typing import Any

import numpy as np
from dlt.sources.helpers.rest_client.paginators import (
    BasePaginator,
    OffsetPaginator,
    PageNumberPaginator,
    RangePaginator,
)

from dlt_ops_provider.sources.rest.endpoint import Endpoint, ResponseError
from dlt_ops_provider.sources.rest.envelope import PAGE_TOTALS, STATUSES, Field
from dlt_ops_provider.sources.rest.page import MEND, Page

PAGINATOR = "Set endpoint.paginator to the type, paths and parameters that this API uses"
_MOVED = "Rows have moved between pages. Run it again, and if it can, have the API sort by the key"


class Progress:
    def __init__(self, endpoint: Endpoint) -> None:
        # What a dependent resource includes from its parent is the same in all the rows of a listing.
        self._key = [name for name in endpoint.key if name not in endpoint.from_parent]
        self._ignored = endpoint.ignored
        self._digests: set[int] = set()
        self._statuses: dict[str, Any] = {}
        """The status fields of the first page."""
        self._page_total: Field | None = None
        self._last_rows: list[str] = []
        self._last_size = self._pages = self._items = self._overlap = 0
        self._identities = array("q")
        """The hash of each row that has one, once for each page that it was on."""
        self._totals: list[Field] = []

    def add(self, page: Page, paginator: BasePaginator, total: Field | None) -> list[Any] | None:
        """Returns the rows that the page before did not have, or None if all of it has come before."""
        texts = [repr(row) for row in page.rows]
        digest = hash(tuple(texts))
        if texts and digest in self._digests:
            return None
        self._digests.add(digest)
        if not self._pages:
            self._statuses = dict(page.envelope.named(STATUSES))
        self._page_total = page.envelope.number(PAGE_TOTALS) or self._page_total
        self._pages += 1
        self._items += page.size
        if total and (page.size or self._pages == 1):
            self._totals.append(total)
        if isinstance(paginator, RangePaginator) and page.size == len(page.rows):
            self._identities.extend({hash(each) for each in map(self._identity, page.rows) if each})
        rows = self._without_overlap(page.rows, texts, paginator)
        self._overlap += len(page.rows) - len(rows)
        self._last_rows, self._last_size = texts, page.size
        return rows

    def _identity(self, row: Any) -> str | None:
        if not isinstance(row, dict):
            return None
        if self._key and all(row.get(name) is not None for name in self._key):
            return repr([row[name] for name in self._key])
        return repr(row) if row.get("id") is not None else None

    def _without_overlap(self, rows: list[Any], texts: list[str], paginator: BasePaginator) -> list[Any]:
        """Drop the rows that the page before had, as when a row was added meanwhile or a cursor includes its own."""
        earlier = set(self._last_rows)
        if earlier.isdisjoint(texts):
            return rows
        is_resized = isinstance(paginator, OffsetPaginator) and self._last_size != paginator.limit
        has_grown = isinstance(paginator, RangePaginator) and len({each.value for each in self._totals[-2:]}) > 1
        if (is_resized or has_grown) and not self._identity(rows[0]) and _overlaps(self._last_rows, texts):
            found = "begins with rows that ended the page before, and they have no key to tell if they are the same"
            raise ResponseError(found, "Give the resource a primary_key")
        return [row for row, text in zip(rows, texts, strict=True) if not (text in earlier and self._identity(row))]

    def require_complete(self, last: Page, paginator: BasePaginator) -> None:
        envelope, more = last.envelope, last.envelope.more
        if more and more.value:
            found = f"is the last that the paginator finds, and its {more.name!r} says that there are more"
            raise ResponseError(found, PAGINATOR, field=more.name)
        if not last.size:
            self._require_same_status(last)
        self.require_total(paginator)
        knows_end = isinstance(paginator, RangePaginator) or getattr(paginator, "has_more_path", None)
        if self._pages == 1 and last.size and envelope.next and not (knows_end or more or self._totals):
            found = f"has a next page in {envelope.next.name!r}, which the paginator does not follow"
            raise ResponseError(found, PAGINATOR, field=envelope.next.name)

    def _require_same_status(self, last: Page) -> None:
        """Refuse a status code other than the first page's, which has shown what this API uses for success."""
        for name, value in last.envelope.named(STATUSES):
            if isinstance(value, int) and value != self._statuses.get(name, value):
                found = f"got no rows, and another {name!r} than the first page"
                raise ResponseError(found, MEND, said=last.envelope.said, field=name)

    def require_end_announced(self, last: Page, paginator: BasePaginator) -> None:
        """Refuse a page without a list after one that led on, unless a total or a field like `has_more` is there."""
        if self._totals or last.envelope.more or "next" in self._ignored:
            return
        found = "got no list of rows, though the page before had announced more"
        if hasattr(paginator, "stop_after_empty_page"):  # dlt's paginators of links and headers lack it
            advice = "Run it again, or if the API ends like this, set stop_after_empty_page in endpoint.paginator"
            raise ResponseError(found, advice)
        raise ResponseError(found, "Run it again", field="next")

    def require_total(self, paginator: BasePaginator | None) -> None:
        is_range = isinstance(paginator, RangePaginator)
        start = paginator.initial_value if isinstance(paginator, RangePaginator) else 0
        if isinstance(paginator, PageNumberPaginator) and start > 1:
            return
        repeats = len(self._identities) - len(np.unique(np.asarray(self._identities)))
        counts_pages = self._counts_pages(paginator)
        if self._totals and not counts_pages:
            skipped = start if isinstance(paginator, OffsetPaginator) else 0
            self._require_rows(repeats, skipped=skipped, is_range=is_range)
        elif repeats > self._overlap and "total" not in self._ignored:
            found = f"ends a listing that had {repeats - self._overlap:,} key(s) on two pages, so it may lack others"
            raise ResponseError(found, _MOVED, field="total")
        elif not isinstance(paginator, OffsetPaginator):
            self._require_pages(self._totals[-1] if counts_pages else self._page_total)

    def _counts_pages(self, paginator: BasePaginator | None) -> bool:
        """dlt takes a page number paginator's total for a count of pages, and many APIs count rows in it."""
        if not (isinstance(paginator, PageNumberPaginator) and paginator.total_path and self._totals):
            return False
        total: int = max(each.value for each in self._totals)
        return self._pages >= total or self._items > total

    def _require_pages(self, total: Field | None) -> None:
        if total and self._pages < total.value:
            found = f"ends the listing after {self._pages:,} page(s), and {total.name!r} says {total.value:,}"
            raise ResponseError(found, PAGINATOR, field=total.name)

    def _require_rows(self, repeats: int, *, skipped: int, is_range: bool) -> None:
        """Under offsets and page numbers, a row that moves or goes away pushes another onto a page that was read."""
        total = self._totals[0] if is_range else min(self._totals, key=lambda each: each.value)
        if (read := self._items - repeats) + skipped < total.value:
            if repeats or self._totals[-1] != total:
                advice = _MOVED
            else:
                advice = f"{PAGINATOR}, or if it limits a listing, ask for less at once"
            found = f"ends the listing after {read:,} different row(s), and {total.name!r} says {total.value:,}"
            raise ResponseError(found, advice, field=total.name)


def _overlaps(before: list[str], after: list[str]) -> bool:
    return any(text == after[0] and before[at:] == after[: len(before) - at] for at, text in enumerate(before))
